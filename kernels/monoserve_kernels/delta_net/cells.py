"""How kernels find, read and write a head's cells. layout.py says what a cell holds."""

from __future__ import annotations

from typing import NamedTuple

from monoserve_kernels.delta_net.layout import FOLD, TAPS, DeltaInputs, LayerState, field_bounds
from monoserve_kernels.delta_net.work import CHUNK, Item
from monoserve_kernels.launch import prefetch
from monoserve_kernels.operation import Pointer, Value, jit, power_of_2, tl


class Sizes(NamedTuple):
    """What the kernels are compiled for. It is the same for all layers and steps of a model."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    channels: int
    channel_tile: int
    log_entries: int
    log_inputs: int
    page_stride: int  # in bytes, like the next seven
    usable: int
    checkpoint_bytes: int
    log_bytes: int
    history_offset: int
    updates_offset: int
    inputs_offset: int
    decays_offset: int
    checkpoint_pages: int  # of a row, like the next one
    log_pages: int
    qkv_stride: int
    z_stride: int
    b_stride: int
    a_stride: int
    fold: int = FOLD
    taps: int = TAPS
    chunk: int = CHUNK
    item: int = len(Item._fields)

    @classmethod
    def of(cls, state: LayerState, inputs: DeltaInputs) -> Sizes:
        shape, rows = state.shape, state.rows
        sizes = [
            *(shape.key_heads, shape.value_heads, shape.key_size, shape.value_size),
            *(shape.channels, power_of_2(shape.channels), shape.log_entries, shape.log_inputs),
            *(state.pool.stride(0), state.usable, shape.checkpoint_bytes, shape.log_bytes),
            *field_bounds(shape.checkpoint_fields)[1:-1],
            *field_bounds(shape.log_fields)[1:-1],
            *(rows.checkpoint_pages.shape[1], rows.log_pages.shape[1]),
            *(part.stride(0) for part in inputs),
        ]
        return cls(*sizes)


class Checkpoint(NamedTuple):
    """Pointers to the fields of a cell of a checkpoint or a snapshot."""

    matrix: Pointer
    history: Pointer


class Log(NamedTuple):
    keys: Pointer
    updates: Pointer
    inputs: Pointer
    decays: Pointer


@jit()
def load_item(items: Pointer, index: Value, S: tl.constexpr) -> Value:
    at = items + index * S.item
    start = tl.load(at + 1).to(tl.int64)  # times a stride, it can pass 32 bits
    return Item(tl.load(at), start, tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5), tl.load(at + 6))


@jit()
def _find(pool: Pointer, pages: Pointer, cell: Value, BYTES: tl.constexpr, S: tl.constexpr) -> Value:
    EACH: tl.constexpr = S.usable // BYTES
    page = tl.load(pages + cell // EACH).to(tl.int64)
    return pool.to(tl.pointer_type(tl.uint8)) + (page * S.page_stride + cell % EACH * BYTES)


@jit()
def find_checkpoint(pool: Pointer, pages: Pointer, item: Value, cell: Value, S: tl.constexpr) -> Value:
    """`pool` points to the activations' type. `pages` has every row's checkpoint pages, or its snapshot pages."""
    at = _find(pool, pages + item.row * S.checkpoint_pages, cell, S.checkpoint_bytes, S)
    return Checkpoint(at.to(tl.pointer_type(tl.float32)), (at + S.history_offset).to(pool.dtype))


@jit()
def find_log(pool: Pointer, pages: Pointer, item: Value, cell: Value, S: tl.constexpr) -> Value:
    at = _find(pool, pages + item.row * S.log_pages, cell, S.log_bytes, S)
    keys = at.to(tl.pointer_type(tl.float32 if pool.dtype.element_ty == tl.float32 else tl.float16))
    updates, inputs = (at + S.updates_offset).to(keys.dtype), (at + S.inputs_offset).to(pool.dtype)
    return Log(keys, updates, inputs, (at + S.decays_offset).to(tl.pointer_type(tl.float32)))


@jit()
def find_short(pool: Pointer, rows: Value, work: Value, layer: Value, index: Value, S: tl.constexpr) -> Value:
    """Returns the member, head, cell, checkpoint and log for an `index` that counts every short member's heads."""
    item, head = load_item(work.short, index // S.value_heads, S), index % S.value_heads
    cell = layer * S.value_heads + head
    checkpoint = find_checkpoint(pool, rows.checkpoint_pages, item, cell, S)
    return item, head, cell, checkpoint, find_log(pool, rows.log_pages, item, cell, S)


@jit()
def matrix_rows(checkpoint: Value, value: Value, S: tl.constexpr) -> Value:
    """Returns pointers to the matrix's rows `value`."""
    return checkpoint.matrix + value[:, None] * S.key_size + tl.arange(0, S.key_size)[None, :]


@jit()
def load_matrix(checkpoint: Value, item: Value, value: Value, S: tl.constexpr) -> Value:
    return tl.load(matrix_rows(checkpoint, value, S), mask=item.old > 0, other=0.0, eviction_policy="evict_first")


@jit()
def prefetch_matrix(checkpoint: Value, item: Value, S: tl.constexpr) -> None:
    EACH: tl.constexpr = S.key_size * S.value_size // 16
    prefetch(checkpoint.matrix + tl.arange(0, 16) * EACH, 4 * EACH, tl.full([16], item.old, tl.int32) > 0)


@jit()
def load_entries(log: Value, low: Value, high: Value, value: Value, S: tl.constexpr) -> Value:
    """Returns the log's entries from position `low` to `high`, but at most FOLD of them, for the matrix's rows `value`.

    They come as keys, updates, the decay of each update until `high`, and the decay of the checkpoint.
    """
    position = low + tl.arange(0, S.fold)
    entry, held = position % S.log_entries, position < high
    key = tl.arange(0, S.key_size)
    decays = tl.load(log.decays + entry, mask=held, other=0.0)
    updates = tl.load(log.updates + entry[:, None] * S.value_size + value[None, :], mask=held[:, None], other=0.0)
    keys = tl.load(log.keys + entry[:, None] * S.key_size + key[None, :], mask=held[:, None], other=0.0)
    until = tl.exp(tl.sum(tl.where(position[None, :] > position[:, None], decays[None, :], 0.0), 1))
    return keys, updates, until, tl.exp(tl.sum(decays))


@jit()
def replay(matrix: Value, log: Value, low: Value, high: Value, value: Value, S: tl.constexpr) -> Value:
    """Adds what `load_entries` returns to the matrix's rows `value`."""
    keys, updates, until, decay = load_entries(log, low, high, value, S)
    faded = (updates * until[:, None]).to(keys.dtype)
    return tl.dot(faded.T, keys, matrix * decay, input_precision="ieee")


@jit()
def held_inputs(checkpoint: Value, log: Value, item: Value, position: Value, S: tl.constexpr) -> Value:
    """Returns where the convolution's inputs lie for a position shortly before the member's, if not negative."""
    in_history = checkpoint.history + (position - item.old + S.taps - 1) * S.channels
    return tl.where(position < item.old, in_history, log.inputs + position % S.log_inputs * S.channels)


@jit()
def first_columns(head: Value, S: tl.constexpr) -> Value:
    """Returns where a value head's query, key and value begin in `qkv`."""
    query = head // (S.value_heads // S.key_heads) * S.key_size
    return query, query + S.key_heads * S.key_size, 2 * S.key_heads * S.key_size + head * S.value_size


@jit()
def new_inputs(qkv: Pointer, item: Value, head: Value, position: Value, channel: Value, S: tl.constexpr) -> Value:
    """Returns where a cell's channels lie in `qkv`, for positions of the member."""
    query, key, value = first_columns(head, S)
    shift = tl.where(channel < S.key_size, query, key - S.key_size)
    shift = tl.where(channel < 2 * S.key_size, shift, value - 2 * S.key_size)
    return qkv + (item.start + position - item.begin) * S.qkv_stride + (channel + shift)


@jit()
def save_history(target: Value, at: Value, qkv: Pointer, log: Value, item: Value, head: Value, S: tl.constexpr) -> None:
    """Copies the inputs before position `at`, which is past the old checkpoint, to a checkpoint or a snapshot."""
    channel = tl.arange(0, S.channel_tile)
    for tap in tl.static_range(tl.constexpr(S.taps - 1)):
        position = at - (S.taps - 1) + tap
        logged = log.inputs + position % S.log_inputs * S.channels + channel
        source = tl.where(position < item.begin, logged, new_inputs(qkv, item, head, position, channel, S))
        inside = channel < S.channels
        tl.store(target.history + tap * S.channels + channel, tl.load(source, mask=inside), mask=inside)
