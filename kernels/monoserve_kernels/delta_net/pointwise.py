"""What the kernels compute for each token apart from the recurrence: the convolution, gates and norms, in float32."""

from __future__ import annotations

from monoserve_kernels.operation import Pointer, Value, jit, tl


@jit()
def _silu(x: Value) -> Value:
    return x / (1.0 + tl.exp(-x))


@jit()
def load_taps(at: Pointer, S: tl.constexpr) -> Value:
    """Returns the convolution's weights for `slide`. `at` points to the first of each column."""
    weights: Value = ()
    for tap in tl.static_range(tl.constexpr(S.taps)):
        weights += (tl.load(at + tap),)
    return weights


@jit()
def slide(weights: Value, window: Value, new: Value) -> Value:
    """Returns the convolution's activated output for the input `new`, and the window of inputs after it."""
    window += (new,)
    mixed = 0.0
    for tap in tl.static_range(tl.constexpr(len(weights))):
        mixed += weights[tap].to(tl.float32) * window[tap].to(tl.float32)
    return _silu(mixed), window[1:]


@jit()
def with_length(x: Value, length: Value) -> Value:
    """Scales a query or a key, which lies along the last axis."""
    return x * (length * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) + 1e-6))


@jit()
def load_gate(weights: Value, head: Value) -> Value:
    """Returns a head's constants for `log_decay`."""
    return -tl.exp(tl.load(weights.a_log + head)), tl.load(weights.dt_bias + head)


@jit()
def log_decay(a: Value, gate: Value) -> Value:
    x = a.to(tl.float32) + gate[1]
    small = tl.exp(-tl.abs(x))
    # The second term restores what the sum rounded away, which is all that a head with a long memory has.
    rounded = 1.0 + small
    return gate[0] * (tl.maximum(x, 0.0) + (tl.log(rounded) + (small - (rounded - 1.0)) / rounded))


@jit()
def gated_norm(x: Value, z: Value, gain: Value, eps: Value, S: tl.constexpr) -> Value:
    """A head's outputs lie along the last axis."""
    scale = tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) / S.value_size + eps)
    return x * scale * (gain * _silu(z.to(tl.float32)))
