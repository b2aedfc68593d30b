import functools

import pytest


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the folder of a family's checkpoint, which no test may change. Another seed gives other weights."""
    from tests.images.checkpoints import make_seeing

    return functools.cache(lambda family, seed=0: make_seeing(tmp_path_factory.mktemp(family), family, seed=seed))


@pytest.fixture(scope="session")
def image_reference(seeing):
    """Gives transformers' model of a family's checkpoint, in fp32."""
    from tests.images.reference import ImageReference

    return functools.cache(lambda family, seed=0: ImageReference(seeing(family, seed) if seed else seeing(family)))
