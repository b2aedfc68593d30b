import subprocess
import sys

BAR = """
import multiprocessing.resource_tracker, tqdm
from monoserve.commands.process import prepare_interpreter
multiprocessing.set_start_method("forkserver")  # the default from Python 3.14
prepare_interpreter()
tqdm.tqdm().close()
assert multiprocessing.resource_tracker._resource_tracker._pid is None
"""


def test_a_progress_bar_starts_no_child_process():
    done = subprocess.run([sys.executable, "-c", BAR], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
