"""Computes the logprob and rank of a given token, and finds the likeliest alternatives."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.sampling.sample import best_of_lanes

_BLOCK = 4096


@jit()
def _load(logits: Pointer, tokens: Value, VOCAB: tl.constexpr) -> Value:
    return tl.load(logits + tokens, mask=tokens < VOCAB, other=float("-inf")).to(tl.float32)


@jit()
def _top_logprobs(
    logits: Pointer,
    targets: Pointer,
    wanted: Pointer,
    out: Pointer,
    NORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,  # tokens of a lane
) -> None:
    wait_for_previous()
    i = tl.program_id(0).to(tl.int64)
    count = tl.load(wanted + i)
    if count >= 0:
        logits += i * VOCAB
        out += i * 2 * WIDTH
        lane = tl.arange(0, BLOCK)
        target = tl.load(logits + tl.load(targets + i)).to(tl.float32)
        peaks = tl.full([BLOCK], -1e30, tl.float32)
        sums = tl.zeros([BLOCK], tl.float32)
        higher = tl.zeros([BLOCK], tl.int32)
        best = tl.full([BLOCK], float("-inf"), tl.float32)
        best_tokens = tl.zeros([BLOCK], tl.int32)
        for first in range(0, VOCAB, BLOCK):
            x = _load(logits, first + lane, VOCAB)
            best_tokens = tl.where(x > best, first + lane, best_tokens)
            best = tl.maximum(best, x)
            new_peaks = tl.maximum(peaks, x)
            sums = sums * tl.exp(peaks - new_peaks) + tl.exp(x - new_peaks)
            peaks = new_peaks
            higher += (x > target).to(tl.int32)
        peak = tl.max(peaks)
        log_total = tl.log(tl.sum(sums * tl.exp(peaks - peak)))
        if not NORMALIZE:
            peak, log_total = 0.0, log_total * 0  # a NaN anywhere in the row must still show
        tl.store(out, tl.sum(higher) + 1)
        tl.store(out + WIDTH, (target - peak - log_total).to(tl.int32, bitcast=True))

        for place in range(1, count + 1):  # the lane that has the best token is read again, for its next best
            value, token = best_of_lanes(best, best_tokens, VOCAB)
            tl.store(out + place, token)
            tl.store(out + WIDTH + place, (value - peak - log_total).to(tl.int32, bitcast=True))
            others = token % BLOCK + tl.arange(0, DEPTH) * BLOCK
            x = _load(logits, others, VOCAB)
            x = tl.where((x < value) | ((x == value) & (others > token)), x, float("-inf"))
            next_value, next_token = best_of_lanes(x, others, VOCAB)
            best = tl.where(lane == token % BLOCK, next_value, best)
            best_tokens = tl.where(lane == token % BLOCK, next_token, best_tokens)


def _launch(logits: Tensor, targets: Tensor, wanted: Tensor, out: Tensor, normalize: bool) -> None:
    count, vocab = logits.shape
    launch(
        _top_logprobs,
        (count,),
        logits=logits,
        targets=targets,
        wanted=wanted,
        out=out,
        NORMALIZE=normalize,
        WIDTH=out.shape[2],
        VOCAB=vocab,
        BLOCK=_BLOCK,
        DEPTH=power_of_2(ceil_div(vocab, _BLOCK)),
        num_warps=16,
    )


def _twin(logits: Tensor, targets: Tensor, wanted: Tensor, out: Tensor, normalize: bool) -> None:
    """For each row of `logits` whose `wanted` is not -1, fills that row of `out`, [rows, 2, 1 + max wanted] int32.

    out[row, 0]: the target's rank, then the `wanted` likeliest tokens, the lower id first among equals
    out[row, 1]: float32 bits of the target's logprob, then of theirs; without `normalize`, of their logits

    If fewer than `wanted` logits are above -inf, the rest of the list has -inf, with arbitrary tokens.
    """
    for i, count in enumerate(wanted[: len(logits)].tolist()):
        if count < 0:
            continue
        x, target = logits[i].float(), int(targets[i])
        ranked = x.nan_to_num(-torch.inf)
        contenders = (ranked >= ranked.topk(max(count, 1)).values[-1]).nonzero()[:, 0]
        best = contenders[ranked[contenders].sort(descending=True, stable=True).indices[:count]]
        logprobs = (x.log_softmax(0) if normalize else x + x.logsumexp(0) * 0).view(torch.int32)
        out[i, 0, 0], out[i, 0, 1 : count + 1] = (x > x[target]).sum() + 1, best
        out[i, 1, 0], out[i, 1, 1 : count + 1] = logprobs[target], logprobs[best]


top_logprobs = Operation(_launch, _twin)
