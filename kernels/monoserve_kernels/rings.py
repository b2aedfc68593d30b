"""Rings of buffers in shared memory, through which the warps of a Gluon kernel pass tiles to each other."""

from __future__ import annotations

from monoserve_kernels.operation import Value, gl, jit

ampere, hopper = gl and gl.nvidia.ampere, gl and gl.nvidia.hopper
# Triton 3.7, 3.8 and 3.9 have each renamed some of these.
barrier = gl and (getattr(gl, "barrier", None) or gl.thread_barrier)
copy_async = gl and (getattr(ampere.async_copy, "async_load", None) or ampere.async_copy.async_copy_global_to_shared)
copy_by_tma = gl and (getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared)
view = gl and (getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret)


@jit(in_gluon=True)
def new_ring(buffers: Value, STAGES: gl.constexpr, READERS: gl.constexpr, WRITERS: gl.constexpr = 1) -> Value:
    """Returns the buffers, barriers that say when one is filled, and barriers that say when its readers are done."""
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        hopper.mbarrier.init(filled.index(stage), count=WRITERS)
        hopper.mbarrier.init(emptied.index(stage), count=READERS)
    return buffers, filled, emptied


@jit(in_gluon=True)
def stage_to_fill(ring: Value, n: Value) -> Value:
    """Waits until the ring has room for its nth entry."""
    STAGES: gl.constexpr = ring[1].shape[0]
    hopper.mbarrier.wait(ring[2].index(n % STAGES), (n // STAGES & 1) ^ 1)
    return n % STAGES


@jit(in_gluon=True)
def stage_to_read(ring: Value, n: Value) -> Value:
    STAGES: gl.constexpr = ring[1].shape[0]
    hopper.mbarrier.wait(ring[1].index(n % STAGES), n // STAGES & 1)
    return n % STAGES


@jit(in_gluon=True)
def done_with(ring: Value, n: Value) -> None:
    hopper.mbarrier.arrive(ring[2].index(n % ring[1].shape[0]))
