"""What the scheduler asks of the engine. Every call that changes the scheduler returns a list of these, in order."""

from dataclasses import dataclass, field
from typing import NamedTuple

from monoserve.core.cache import BlockKey, Kind
from monoserve.core.images import Image, TowerOutput
from monoserve.core.outputs import FinishReason
from monoserve.scheduler.hidden_ring import HiddenSpan
from monoserve.scheduler.sequence import Sequence


@dataclass(slots=True)
class Deliver:
    """Tell the readers of these sequences that their output has grown or ended."""

    sequences: list[Sequence] = field(default_factory=list)
    finished: dict[Sequence, FinishReason] = field(default_factory=dict)
    num_tokens: int = 0  # that all of them have gained


class PagesChanged(NamedTuple):
    """Pages have entered or left the prefix cache. The next step may overwrite evicted ones, so copy them first."""

    kind: Kind
    pages: dict[int, BlockKey]
    are_spare: bool = False  # few requests will ever resume from them


class PoolMoved:
    """Pages were taken or released, so the next evictions may be other pages."""


class PageToFill(NamedTuple):
    page: int
    block: int  # in the sequence
    place: int  # in the list of all pages that the sequence resumes from, which is the order of `Export.pages`
    hash: bytes  # empty if the source is remote


@dataclass(frozen=True, eq=False)
class Load:
    """Fill these pages from outside the pool, and then call `Scheduler.finish_load`, exactly once.

    A copy cannot be taken back, so the load holds its pages until then, even if the sequence leaves.
    """

    sequence: Sequence
    is_remote: bool  # a connector has promised the whole prompt; otherwise the tiers have these pages
    pages: list[PageToFill]
    num_tokens: int  # that have KV once the pages are filled
    hits_end: int  # the number of tokens up to the end of the last page that the pool had already


class Export(NamedTuple):
    """Give connectors a computed prompt's pages, and then release the one hold that comes with them."""

    sequence: Sequence
    pages: list[int]


class HiddenStates(NamedTuple):
    """Give connectors these spans, and then release the one hold that comes with each."""

    spans: list[tuple[Sequence, HiddenSpan]]


class Decode(NamedTuple):
    """Make this image's pixels, and then call `Scheduler.finish_decode`, exactly once."""

    sequence: Sequence
    image: Image
    output: TowerOutput


class Starved:
    """Requests wait for nothing but pages that connectors hold."""


Effect = Deliver | PagesChanged | PoolMoved | Load | Export | HiddenStates | Decode | Starved
