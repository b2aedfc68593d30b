"""Checks that two servers agree on everything that decides the meaning of their KV."""

from collections.abc import Mapping
from dataclasses import dataclass

from monoserve.connectors.protocol import EngineView, WeightsId
from monoserve.core.cache import DRAFTER
from monoserve.core.errors import PeerError

_FIRST_VERSION = "default"
_MOST_NAMED = 4


class Mismatch(PeerError):
    """The peer serves another model. A `passing` mismatch is to be expected while weights are updated."""

    def __init__(self, url: str, differences: list[tuple[str, object, object]], passing: bool = False) -> None:
        named = "; ".join(f"{name} is {theirs} there and {ours} here" for name, theirs, ours in differences)
        super().__init__(f"the prefill server at {url} does not match this server: {named}")
        self.passing = passing


@dataclass(frozen=True)
class Model:
    name: str  # only for messages: one checkpoint may lie at two paths
    vocab_size: int
    arithmetic: Mapping[str, object]

    def traits(self, engine: EngineView) -> dict[str, str]:
        """Returns the settings that decide the meaning of a page, under the names that a mismatch error gives."""
        groups = [group for group in engine.capacity.groups if group.name != DRAFTER and group.tables]  # of KV
        pool = engine.rank_pool
        if engine.capacity.keeps_everything:
            blocks = {"block size": str(pool.page_map.block_size)}
        else:  # windows and snapshots begin where pages do
            blocks = {"the product of -dcp and the block size": str(pool.page_map.page_tokens)}
        return blocks | {
            "dtype": str(pool.pages.dtype).removeprefix("torch."),
            **{f"the model's {name}": str(value) for name, value in self.arithmetic.items()},
            **{f"the KV that {group.name} keeps": str(group.policy) for group in groups},
        }


def compare_traits(url: str, theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    if differing := [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]:
        raise Mismatch(url, [(name, theirs.get(name), ours.get(name)) for name in differing[:_MOST_NAMED]])


def compare_weights(url: str, theirs: WeightsId, ours: WeightsId, their_model: str, our_model: str) -> None:
    if theirs.version != ours.version:
        raise Mismatch(url, [("the weights version", theirs.version, ours.version)], passing=True)
    if theirs.checksum != ours.checksum:
        models = f"{their_model} (checksum {theirs.checksum})", f"{our_model} (checksum {ours.checksum})"
        raise Mismatch(url, [("the model", *models)], passing=ours.version != _FIRST_VERSION)
