"""Says what lies where in one rank's pages, so that a server whose ranks divide the model otherwise can read them.

Offsets and sizes are in bytes, and layers and heads are counted in the whole model.
"""

from msgspec import Struct


class LayerKV(Struct, frozen=True, array_like=True):
    """A rank's heads of one attention layer. Each head has one block's keys, and then its values."""

    layer: int
    table: int
    heads: tuple[int, int]  # the first, and the end
    offset: int
    head_stride: int
    token_bytes: int  # of one key


class States(Struct, frozen=True):
    """A rank's part of a snapshot: a cell for each of its heads, layer after layer, with `cells` in each page."""

    layers: tuple[int, int]  # counted among the recurrent ones
    heads: tuple[int, int]
    cell_bytes: int
    cells: int


class PageMap(Struct, frozen=True):
    block_size: int  # tokens of one layer in a page
    turn: tuple[int, int]  # how many ranks hold the blocks in turns, and this one's place among them
    lookbacks: tuple[int | None, ...]  # for each page table: as `Window.lookback`, or None if it keeps all tokens
    snapshot_pages: int
    layers: tuple[LayerKV, ...]
    states: States | None
    served_bytes: int  # at the front of a page
    head_bytes: int  # of an EAGLE head's KV, which follows those in the first table's pages

    @property
    def page_tokens(self) -> int:
        """The tokens that an entry of a page table stands for."""
        return self.block_size * self.turn[0]
