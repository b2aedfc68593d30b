"""The delta net in plain torch.

For each token, a head's matrix S, of [value size, key size], decays and then learns the token's value for its key:

    S = exp(g) S,   u = beta (v - S k),   S = S + u k^T,   output = S q

u is the token's *update*. The updates of a run of tokens solve one triangular system, so S changes once for each run.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from monoserve_kernels.delta_net.layout import (
    FOLD,
    TAPS,
    DeltaInputs,
    DeltaWeights,
    Fields,
    LayerState,
    cell_bytes,
    field_bounds,
)
from monoserve_kernels.delta_net.work import DeltaWork, Item


class Cells:
    """A copy of one layer's cells in one list of pages. Each of `fields` has the heads first."""

    def __init__(self, state: LayerState, pages: Tensor, fields: Fields) -> None:
        size, heads = cell_bytes(fields), state.shape.value_heads
        each = state.usable // size
        cell = state.layer * heads + torch.arange(heads, device=pages.device)
        self._pool = state.pool[:, : each * size].unflatten(1, (each, size))
        self._at = pages[cell // each].long(), cell % each
        self._bytes = self._pool[self._at]
        self.fields = [
            self._bytes[:, low:high].view(dtype).unflatten(1, shape)
            for (shape, dtype), (low, high) in zip(fields, itertools.pairwise(field_bounds(fields)), strict=True)
        ]

    def write_back(self) -> None:
        self._pool[self._at] = self._bytes


def _by_head(x: Tensor, state: LayerState) -> Tensor:
    """Turns [n, the width of `qkv`] into [value heads, n, channels]."""
    shape = state.shape
    q, k, v = x.tensor_split([shape.key_heads * shape.key_size, 2 * shape.key_heads * shape.key_size], 1)
    group = shape.value_heads // shape.key_heads
    q, k = (part.unflatten(1, (shape.key_heads, -1)).repeat_interleave(group, 1) for part in (q, k))
    return torch.cat([q, k, v.unflatten(1, (shape.value_heads, -1))], 2).transpose(0, 1)


def _run(matrix: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, known: Tensor) -> tuple[Tensor, ...]:
    """Returns a run's outputs, its updates and the matrix after it. A token with no beta has a `known` update."""
    total = g.double().cumsum(1)
    between = (total[:, :, None] - total[:, None, :]).tril().exp().tril().float()
    since = total.exp().float()[:, :, None]
    errors = known + beta * (v - since * (k @ matrix.mT))
    updates = torch.linalg.solve_triangular(beta * between * (k @ k.mT), errors, upper=False, unitriangular=True)
    outputs = since * (q @ matrix.mT) + (between * (q @ k.mT)) @ updates
    return outputs, updates, since[:, -1:] * matrix + (updates.mT * between[:, -1:]) @ k


def _member(item: Item, inputs: DeltaInputs, weights: DeltaWeights, state: LayerState) -> Tensor:
    """Returns [value heads, tokens, value size], before the norm. `inputs` has only this member's tokens."""
    shape, rows, (row, _, begin, end, old, new, snapshot) = state.shape, state.rows, item
    checkpoint = Cells(state, rows.checkpoint_pages[row], shape.checkpoint_fields)
    log = Cells(state, rows.log_pages[row], shape.log_fields)
    matrix, history = (field if old else torch.zeros_like(field) for field in checkpoint.fields)
    log_keys, log_updates, log_inputs, log_decays = log.fields
    position, logged = torch.arange(old, end, device=matrix.device), begin - old
    entry, slot = position % shape.log_entries, position % shape.log_inputs

    # From here on, tokens count from the old checkpoint. Of the logged inputs, only the recent ones are right or used.
    raw = torch.cat([history, log_inputs[:, slot[:logged]], _by_head(inputs.qkv, state)], 1)
    taps = _by_head(weights.convolution.T, state).float()
    mixed = torch.stack([raw[:, logged + t :][:, : end - begin] * taps[:, t, None] for t in range(TAPS)]).sum(0)
    q, k, v = silu(mixed).tensor_split([shape.key_size, 2 * shape.key_size], 2)
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    g = -weights.a_log.exp() * softplus(inputs.a.float() + weights.dt_bias)
    beta = inputs.b.float().sigmoid().T[:, :, None]
    q, v, beta = (pad(x, (0, 0, logged, 0)) for x in (q * shape.key_size**-0.5, v, beta))
    k = torch.cat([log_keys[:, entry[:logged]], k.to(shape.operand_dtype)], 1).float()
    g = torch.cat([log_decays[:, entry[:logged]], g.T], 1)
    updates = pad(log_updates[:, entry[:logged]].float(), (0, 0, 0, end - begin))

    outputs = torch.empty_like(v)
    for low in range(0, end - old, FOLD):
        run, high = slice(low, low + FOLD), low + FOLD
        outputs[:, run], updates[:, run], matrix = _run(matrix, *(x[:, run] for x in (q, k, v, g, beta, updates)))
        for at, pages in ((new, rows.checkpoint_pages), (snapshot, rows.snapshot_pages)):
            if at == old + high:
                saved = Cells(state, pages[row], shape.checkpoint_fields)
                saved.fields[0][:], saved.fields[1][:] = matrix, raw[:, high : high + TAPS - 1]
                saved.write_back()

    kept = slice(max(new, begin) - old, None)
    for target, source in ((log_keys, k), (log_updates, updates), (log_decays, g)):
        target[:, entry[kept]] = source[:, kept].to(target.dtype)
    recent = min(shape.log_inputs, end - begin)
    log_inputs[:, slot[-recent:]] = raw[:, -recent:]
    log.write_back()
    return outputs[:, logged:]


def delta_net_twin(
    out: Tensor, inputs: DeltaInputs, weights: DeltaWeights, state: LayerState, work: DeltaWork, decoding: bool = False
) -> None:
    """Writes the members' rows of `out`, which is [tokens, value heads * value size] and contiguous.

    `cut_delta_work` must have run. `decoding` is a promise that each member has one token.
    """
    short, long, _ = work.counts.tolist()
    for item in map(Item._make, work.short[:short].tolist() + work.long[:long].tolist()):
        tokens = slice(item.start, item.start + item.end - item.begin)
        x = _member(item, DeltaInputs(*(part[tokens] for part in inputs)), weights, state).transpose(0, 1)
        normed = x * (x.square().mean(2, keepdim=True) + weights.eps).rsqrt() * weights.norm
        out[tokens] = normed.flatten(1) * silu(inputs.z[tokens].float())
