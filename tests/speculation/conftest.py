import pytest

from tests.speculation.drafts import make_head, make_near_copy


@pytest.fixture(scope="session")
def near_copy(tiny, tmp_path_factory):
    return make_near_copy(tiny, tmp_path_factory.mktemp("near_copy"))


@pytest.fixture(scope="session")
def head(tiny, tmp_path_factory):
    return make_head(tiny, tmp_path_factory.mktemp("head"))


@pytest.fixture(scope="session", params=["ngram", "draft_model", "eagle3"])
def method(request):
    return request.param


@pytest.fixture(scope="session")
def drafter(method, near_copy, head):
    """The part of --speculative-config that says what drafts for `tiny`."""
    return {"method": method, "model": str({"draft_model": near_copy, "eagle3": head}.get(method, ""))}
