from tests.commands.test_run_batch import batch  # noqa: F401
