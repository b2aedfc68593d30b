import pytest

from tests.lora.adapters import ATTENTION, make_adapter
from tests.pair.conftest import stack, start  # noqa: F401


@pytest.fixture(scope="session")
def folders(tiny, tmp_path_factory):
    """Adapters of `tiny` that no test may change, by name."""
    root = tmp_path_factory.mktemp("adapters")
    patterns = {
        # The first match wins. These are in sorted order, since some releases of peft sort them as they save.
        "rank_pattern": {r"layers\.1.*_proj": 2, "v_proj": 7},
        "alpha_pattern": {"0.mlp.up_proj": 1, "proj": 99},
    }
    options = {
        "a": {},
        "b": {"r": 16, "lora_alpha": 3, "use_rslora": True, "target_modules": ATTENTION, "layers_to_transform": [0]},
        "c": patterns,
    }
    return {name: make_adapter(root / name, tiny, seed, **each) for seed, (name, each) in enumerate(options.items())}
