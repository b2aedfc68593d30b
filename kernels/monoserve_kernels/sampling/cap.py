"""The soft cap of the logits."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, ceil_div, jit, tl

_BLOCK = 2048


@jit()
def _cap_logits(logits: Pointer, CAP: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    release_next()
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + tl.program_id(0).to(tl.int64) * VOCAB + column
    wait_for_previous()
    values = tl.load(at, mask=column < VOCAB, other=0.0).to(tl.float32)
    tl.store(at, (2 * tl.sigmoid(values * (2 / CAP)) - 1) * CAP, mask=column < VOCAB)  # tanh z = 2 sigmoid(2z) - 1


def _launch(logits: Tensor, cap: float) -> None:
    rows, vocab = logits.shape
    launch(_cap_logits, (rows, ceil_div(vocab, _BLOCK)), logits=logits, CAP=float(cap), VOCAB=vocab, BLOCK=_BLOCK)


def _twin(logits: Tensor, cap: float) -> None:
    """Replaces each logit x by cap * tanh(x / cap)."""
    logits.copy_((logits.float() / cap).tanh_() * cap)


cap_logits = Operation(_launch, _twin)
