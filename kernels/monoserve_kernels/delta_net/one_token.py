"""Takes a head's token from the projection to the recurrence, for the kernels that go token by token."""

from __future__ import annotations

from monoserve_kernels.delta_net.cells import first_columns, held_inputs
from monoserve_kernels.delta_net.pointwise import load_taps, log_decay, slide, with_length
from monoserve_kernels.operation import Value, jit, tl


@jit()
def load_convolution(weights: Value, checkpoint: Value, log: Value, item: Value, head: Value, S: tl.constexpr) -> Value:
    """Returns the weights and the last inputs before the member's tokens, each for the query, the key and the value."""
    columns = first_columns(head, S)
    taps: Value = ()
    windows: Value = ()
    for part in tl.static_range(3):
        channel = tl.arange(0, S.value_size if part == 2 else S.key_size)
        taps += (load_taps(weights.convolution + (columns[part] + channel) * S.taps, S),)
        window: Value = ()
        for tap in tl.static_range(tl.constexpr(S.taps - 1)):
            position = item.begin - (S.taps - 1) + tap
            at = held_inputs(checkpoint, log, item, position, S) + part * S.key_size
            window += (tl.load(at + channel, mask=position >= 0, other=0.0),)
        windows += (window,)
    return taps, windows


@jit()
def take_token(
    inputs: Value,
    taps: Value,
    windows: Value,
    gate: Value,
    log: Value,
    token: Value,
    position: Value,
    head: Value,
    S: tl.constexpr,
) -> Value:
    """Returns the token's query, key, value, decay and beta, and the windows after it. Logs all but its update."""
    K: tl.constexpr = S.key_size
    key, value = tl.arange(0, K), tl.arange(0, S.value_size)
    qkv, columns = inputs.qkv + token * S.qkv_stride, first_columns(head, S)
    new_q, new_k = tl.load(qkv + columns[0] + key), tl.load(qkv + columns[1] + key)
    new_v = tl.load(qkv + columns[2] + value)
    a, b = tl.load(inputs.a + token * S.a_stride + head), tl.load(inputs.b + token * S.b_stride + head)

    q, q_window = slide(taps[0], windows[0], new_q)
    k, k_window = slide(taps[1], windows[1], new_k)
    v, v_window = slide(taps[2], windows[2], new_v)
    q, k = with_length(q, K**-0.5), with_length(k, 1.0).to(log.keys.dtype.element_ty)
    g = log_decay(a, gate)

    entry, slot = position % S.log_entries, log.inputs + position % S.log_inputs * S.channels
    tl.store(log.keys + entry * K + key, k)
    tl.store(log.decays + entry, g)
    tl.store(slot + key, new_q)
    tl.store(slot + K + key, new_k)
    tl.store(slot + 2 * K + value, new_v)
    return q, k.to(tl.float32), v, tl.exp(g), tl.sigmoid(b.to(tl.float32)), (q_window, k_window, v_window)
