"""Applies logit_bias, then the penalties, and then the bans of min_tokens, allowed_token_ids and bad_words.

Penalties and bad words are found afresh in the row's tokens at every step, so there is nothing to restore after a
preemption or a rejected draft token.
"""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, tl
from monoserve_kernels.sampling.mask import keep_allowed
from monoserve_kernels.state import PENALIZED, Batch, RequestTable, members


@jit()
def _penalize(x: Value, uses: Value, table: RequestTable, row: Value) -> Value:
    repetition = tl.load(table.repetition_penalty + row)
    x = tl.where(uses > 0, tl.where(x > 0, x / repetition, x * repetition), x)
    x -= tl.floor(uses) * tl.load(table.frequency_penalty + row)
    return x - tl.where(uses >= 1, tl.load(table.presence_penalty + row), 0.0)


@jit()
def _ban_others(logits: Pointer, scores: Pointer, allowed: Pointer, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        bits = tl.load(allowed + token // 32, mask=token < VOCAB, other=-1)
        x = tl.load(logits + token, mask=token < VOCAB, other=0.0).to(tl.float32)
        tl.store(scores + token, float("-inf"), mask=((bits >> (token % 32)) & 1 == 0) & (x == x))


@jit()
def _ban_words(scores: Pointer, words: Pointer, count: Value, end: Pointer, length: Value, MAX: tl.constexpr) -> None:
    """Compares all words at once, backwards from their last tokens, with the `length` tokens before `end`."""
    at = tl.arange(0, MAX)
    last = tl.load(words + at, mask=at < count, other=0)
    matches = last < 0
    goes_on = matches
    back = 1
    while tl.max(goes_on.to(tl.int32)) > 0:
        wanted = tl.load(words + at - back, mask=goes_on & (at >= back), other=-1)
        said = tl.load(end - back, mask=back <= length, other=-1)
        matches &= (wanted < 0) | (wanted == said)
        goes_on = matches & (wanted >= 0)
        back += 1
    tl.store(scores + (-1 - last), float("-inf"), mask=matches)


@jit()
def _adjust(
    logits: Pointer,
    scores: Pointer,
    batch: Batch,
    table: RequestTable,
    max_tokens: Value,
    PENALIZED: tl.constexpr,
    VOCAB: tl.constexpr,
    MAX_BIASES: tl.constexpr,
    MAX_STOPS: tl.constexpr,
    MASK_WORDS: tl.constexpr,
    MAX_BAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    release_next()
    wait_for_previous()
    member = tl.program_id(0).to(tl.int64)
    if member < tl.load(batch.size):
        row = tl.load(batch.rows + member).to(tl.int64)
        if tl.load(table.adjusted + row) & PENALIZED != 0:
            logits += member * VOCAB
            scores += member * VOCAB
            tokens = table.tokens + row * max_tokens
            num_prompt = tl.load(table.num_prompt + row)
            length = tl.load(batch.lengths + member)
            lane = tl.arange(0, BLOCK)

            # The scores first hold each token's uses: 0.5 for being in the prompt, plus 1 for each time in the output.
            # Threads write each other's elements from phase to phase, hence the barriers, and loads that skip L1.
            for first in range(0, VOCAB, BLOCK):
                tl.store(scores + first + lane, 0.0, mask=first + lane < VOCAB)
            tl.debug_barrier()
            for first in range(0, num_prompt, BLOCK):
                inside = first + lane < num_prompt
                tl.store(scores + tl.load(tokens + first + lane, mask=inside, other=0), 0.5, mask=inside)
            tl.debug_barrier()
            for first in range(num_prompt, length, BLOCK):
                inside = first + lane < length
                tl.atomic_add(scores + tl.load(tokens + first + lane, mask=inside, other=0), 1.0, mask=inside)
            tl.debug_barrier()

            entry = tl.arange(0, MAX_BIASES)
            has_bias = entry < tl.load(table.num_biases + row)
            biased = tl.load(table.bias_tokens + row * MAX_BIASES + entry, mask=has_bias, other=0)
            bias = tl.load(table.bias_values + row * MAX_BIASES + entry, mask=has_bias, other=0.0)
            biased_uses = tl.load(scores + biased, volatile=True)
            biased_scores = _penalize(tl.load(logits + biased).to(tl.float32) + bias, biased_uses, table, row)
            tl.debug_barrier()
            for first in range(0, VOCAB, BLOCK):
                inside = first + lane < VOCAB
                x = tl.load(logits + first + lane, mask=inside, other=0.0).to(tl.float32)
                uses = tl.load(scores + first + lane, mask=inside, other=0.0, cache_modifier=".cg")
                tl.store(scores + first + lane, _penalize(x, uses, table, row), mask=inside)
            tl.debug_barrier()
            tl.store(scores + biased, biased_scores, mask=has_bias)
            tl.debug_barrier()

            if tl.maximum(length - num_prompt, 0) < tl.load(table.min_tokens + row):
                stop = tl.arange(0, MAX_STOPS)
                is_stop = stop < tl.load(table.num_stops + row)
                stops = tl.load(table.stop_tokens + row * MAX_STOPS + stop, mask=is_stop, other=0)
                tl.store(scores + stops, float("-inf"), mask=is_stop)
            if tl.load(table.has_allowed + row) != 0:
                # A whole block would take so many registers that only one program fitted on a multiprocessor.
                _ban_others(logits, scores, table.allowed + row * MASK_WORDS, VOCAB, BLOCK // 2)
            num_bad = tl.load(table.num_bad_tokens + row)
            if num_bad > 0:
                words = table.bad_tokens + row * MAX_BAD
                _ban_words(scores, words, num_bad, tokens + length, length - num_prompt, MAX_BAD)


def _launch(logits: Tensor, scores: Tensor, batch: Batch, table: RequestTable) -> None:
    count, vocab = logits.shape
    launch(
        _adjust,
        (count,),
        logits=logits,
        scores=scores,
        batch=batch,
        table=table,
        max_tokens=table.tokens.shape[1],
        PENALIZED=PENALIZED,
        VOCAB=vocab,
        MAX_BIASES=table.bias_tokens.shape[1],
        MAX_STOPS=table.stop_tokens.shape[1],
        MASK_WORDS=table.allowed.shape[1],
        MAX_BAD=table.bad_tokens.shape[1],
        BLOCK=4096,
        num_warps=16,
    )


def _twin(logits: Tensor, scores: Tensor, batch: Batch, table: RequestTable) -> None:
    """Writes adjusted rows to `scores`, [members, vocabulary] float32. `logits` stay raw, for logprobs.

    A bad word's last token is banned where the output ends with its others. A NaN is kept, to fail its request.
    """
    for member, (row, _, _) in enumerate(members(batch)):
        if not table.adjusted[row] & PENALIZED:
            continue
        x = scores[member].copy_(logits[member])
        biases = int(table.num_biases[row])
        x[table.bias_tokens[row, :biases]] += table.bias_values[row, :biases]
        tokens = table.tokens[row, : max(int(batch.lengths[member]), int(table.num_prompt[row]))]
        output = tokens[int(table.num_prompt[row]) :]
        seen, repetition = x[tokens], table.repetition_penalty[row]
        x[tokens] = torch.where(seen > 0, seen / repetition, seen * repetition)
        uses = torch.bincount(output, minlength=len(x))
        x -= uses * table.frequency_penalty[row] + (uses > 0) * table.presence_penalty[row]
        if len(output) < table.min_tokens[row]:
            x[table.stop_tokens[row, : int(table.num_stops[row])]] = -torch.inf
        if table.has_allowed[row]:
            keep_allowed(x, table.allowed[row])
        word = list[int]()
        for token in table.bad_tokens[row, : int(table.num_bad_tokens[row])].tolist():
            if token < 0 and (not word or output[-len(word) :].tolist() == word):
                x[~token] = -torch.inf
            word = [*word, token] if token >= 0 else []


adjust_logits = Operation(_launch, _twin)
