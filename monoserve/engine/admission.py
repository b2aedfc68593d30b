"""Validates requests at the edge of the engine, so that none can harm the scheduler or the device."""

import random
import struct
from array import array
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np

from monoserve.core.adapter import Adapter
from monoserve.core.capacity import Capacity
from monoserve.core.errors import InvalidRequest, PromptTooLong, StartupError
from monoserve.core.images import PlacedImage
from monoserve.core.request import Request, pack_tokens
from monoserve.core.sampling import MAX_CHOICES, MAX_STOP_TOKENS, SamplingParams
from monoserve.scheduler.encodes import TowerTraits
from monoserve.text.bans import BanList
from monoserve.text.grammars.grammar import Grammar
from monoserve.text.replies.reply_format import ReplyFormat
from monoserve.text.replies.spec import Thinking
from monoserve.text.replies.thinking_budget import ReasoningFormat, ThinkingBudget
from monoserve.text.tokenizer import Tokenizer

_FEW_IDS = 1024  # on an idle server, numpy's code is out of the CPU's cache, and its call takes as long as so many


class Admission:
    """Turns prompts and parameters into `Request`s. It touches no engine state, so any thread may use it."""

    def __init__(
        self,
        capacity: Capacity,
        vocab_size: int,
        eos_tokens: Collection[int],
        seed: int | None,
        tokenizer: Tokenizer,
        reply_format: ReplyFormat,
        tower: TowerTraits | None = None,
    ) -> None:
        self._tower = tower
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._tokenizer = tokenizer
        self._reasoning = ReasoningFormat(reply_format, tokenizer, vocab_size) if reply_format.reasons else None
        self._ban_list = lru_cache(1)(self._make_ban_list)  # an `LLM` admits its prompts one by one
        self.eos_tokens = frozenset(eos_tokens)
        self._seeds = random.Random(seed)  # None takes its state from the system's entropy
        if len(self.eos_tokens) > MAX_STOP_TOKENS:
            raise StartupError(
                f"the model names {len(self.eos_tokens)} EOS tokens; at most {MAX_STOP_TOKENS} can be used"
            )

    def admit(
        self,
        prompts: Sequence[Sequence[int]],
        params: SamplingParams,
        *,
        priority: int = 0,
        cache_salt: str = "",
        adapter: Adapter | None = None,
        field: str = "prompt",
        thinking: Thinking | None = None,
        is_raw: bool = False,
        images: tuple[PlacedImage, ...] = (),
    ) -> list[Request]:
        """Returns `n` requests for each prompt in turn. Errors about a prompt name `field`.

        `thinking` is the state of the reasoning after a chat's prompt, and None for a raw prompt. `is_raw` says that a
        grammar would cover even a chat's reply from its first token. With `images`, there must be one prompt.
        """
        self.check_choices(len(prompts), params.n)
        stop_tokens = self._check_params(params)
        has_bans = params.allowed_token_ids or params.bad_words
        ban_list = self._ban_list(params.allowed_token_ids, params.bad_words) if has_bans else None
        if ban_list:
            ban_list.check_leaves_a_token(stop_tokens if params.min_tokens else frozenset())
        bans, requests = ban_list.bans if ban_list else None, []
        for tokens in prompts:
            limit = self._check_images(images, tokens, adapter, field) if images else self._capacity.max_model_len
            max_tokens = self._fit(tokens, params, limit, field)
            prompt = self.check_prompt(tokens, field)
            budget = self._thinking_budget(prompt, params, max_tokens, thinking, is_raw)
            if budget:
                _check_ending(budget, ban_list, stop_tokens if params.min_tokens else frozenset())
            for choice in range(params.n):
                seed = self._seeds.getrandbits(64) if params.seed is None else (params.seed + choice) % 2**64
                common = priority, cache_salt, None, adapter, bans, budget, images
                requests.append(Request(prompt, params, max_tokens, seed, stop_tokens, *common))
        return requests

    def constrain(self, requests: list[Request], grammar: Grammar) -> list[Request]:
        """Adds a grammar. EOS then stops a request even under `ignore_eos`, since nothing else can follow its end."""
        if any(request.thinking_budget and request.thinking_budget.is_raw for request in requests):
            message = "here the grammar covers the whole reply, so thinking_token_budget cannot end its reasoning"
            advice = "leave the budget out, or use a server's chat route"
            raise InvalidRequest(f"{message}; {advice}", "thinking_token_budget")
        stop_tokens = requests[0].stop_tokens | self.eos_tokens
        return [replace(request, grammar=grammar, stop_tokens=stop_tokens) for request in requests]

    def check_choices(self, num_prompts: int, n: int) -> None:
        if num_prompts * n > MAX_CHOICES:
            message = f"{num_prompts} prompts times n={n} is over the limit of {MAX_CHOICES} choices; split the request"
            raise InvalidRequest(message, "n" if n > 1 else "prompt")

    def check_prompt(self, prompt: Sequence[int], field: str) -> "array[int]":
        if not prompt:
            raise InvalidRequest(f"{field} comes to zero tokens; send at least one", field)
        return self.check_tokens(prompt, field)

    def check_tokens(self, tokens: Sequence[int], field: str) -> "array[int]":
        """Returns the tokens as an array, if all are in the vocabulary."""
        with suppress(struct.error):
            ids = memoryview(packed := pack_tokens(tokens)).cast("B").cast("I")  # a negative id is read as huge
            if (max(ids, default=0) if len(ids) <= _FEW_IDS else np.asarray(ids).max()) < self._vocab_size:
                return packed
        culprit = next(token for token in tokens if not 0 <= token < self._vocab_size)
        raise InvalidRequest(f"{field} has token id {culprit}; ids run from 0 to {self._vocab_size - 1}", field)

    def _check_params(self, params: SamplingParams) -> frozenset[int]:
        """Checks the settings against the model, and returns the stop tokens."""
        for field, tokens in (("logit_bias", params.logit_bias), ("stop_token_ids", params.stop_token_ids)):
            if tokens:
                self.check_tokens(list(tokens), field)
        most = min(self._capacity.max_logprobs, self._vocab_size)
        for field, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
            if count and count > most:
                raise InvalidRequest(f"{field} must be at most {most}; --max-logprobs raises the limit", field)
        stop_tokens = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.eos_tokens)
        if params.min_tokens and len(stop_tokens) == self._vocab_size:
            raise InvalidRequest(
                "min_tokens cannot be met when every token stops; send fewer stop_token_ids", "min_tokens"
            )
        return stop_tokens

    def _make_ban_list(self, allowed: Sequence[int] | None, bad_words: Sequence[str]) -> BanList:
        if len(allowed or ()) > self._vocab_size:
            message = f"allowed_token_ids is longer than the vocabulary, which has {self._vocab_size} tokens"
            raise InvalidRequest(message, "allowed_token_ids")
        ids = self.check_tokens(allowed or (), "allowed_token_ids")
        return BanList(ids, bad_words, self._tokenizer, self._vocab_size)

    def _thinking_budget(
        self, prompt: Sequence[int], params: SamplingParams, max_tokens: int, thinking: Thinking | None, is_raw: bool
    ) -> ThinkingBudget | None:
        """Returns None if the budget cannot bind."""
        if not self._reasoning or (count := params.thinking_token_budget) is None or count >= max_tokens:
            return None
        is_raw = is_raw or thinking is None
        if thinking is None:
            ends = np.flatnonzero(np.isin(prompt, list(self.eos_tokens)))
            thinking = self._reasoning.state_after(prompt[ends[-1] if len(ends) else 0 :])
        return None if thinking == "closed" else ThinkingBudget(self._reasoning, count, thinking == "open", is_raw)

    def _check_images(
        self, images: tuple[PlacedImage, ...], prompt: Sequence[int], adapter: Adapter | None, field: str
    ) -> int:
        """Returns the length of the longest sequence that has room in the pool beside the tower's output."""
        capacity, runs = self._capacity, [run for each in images for run in each.runs]
        if not self._tower:
            raise InvalidRequest("this server takes no images", field)
        if len(prompt) > capacity.max_model_len:
            raise PromptTooLong(len(prompt), capacity.max_model_len, field)
        for number, (image, _) in enumerate(images, 1):
            if not self._tower.takes(shape := image.shape):
                size = f"{shape.tiles} tile(s) of {shape.width} x {shape.height} pixels"
                raise InvalidRequest(f"image {number} comes to {size}, which the model's tower cannot take", field)
        if adapter and adapter.changes_tower:
            message = f"the adapter {adapter.id.name} has weights for the image tower, which monoserve does not apply"
            raise InvalidRequest(f"{message}; for images, merge it into the model", "model")
        bounds = [0, *(bound for run in runs for bound in (run.start, run.stop)), len(prompt)]
        if (
            bounds != sorted(bounds)
            or not all(runs)
            or any(sum(map(len, it)) != of.shape.num_tokens for of, it in images)
        ):
            raise InvalidRequest(f"the images do not fit their places in {field}", field)
        if runs[-1].stop == len(prompt):  # the scheduler takes a last token for one that decodes
            raise InvalidRequest(f"{field} ends with an image's token; add the marker that closes an image", field)
        if capacity.max_unbroken and (most := max(map(len, runs))) > capacity.max_num_batched_tokens:
            message = f"this model computes an image's {most} tokens in one step"
            raise InvalidRequest(f"{message}, so the server needs --max-num-batched-tokens {most} or more", field)
        longest = capacity.longest_beside(capacity.image_pages(images))
        if longest <= len(prompt) < capacity.max_model_len:
            message = (
                f"the KV pool has room for {longest:,} tokens beside these images, and {field} has {len(prompt):,}"
            )
            raise InvalidRequest(f"{message}; send fewer or smaller images, or give the pool more memory", field)
        return longest

    def _fit(self, prompt: Sequence[int], params: SamplingParams, longest: int, field: str) -> int:
        """Returns max_tokens, cut to the room that the prompt leaves in a sequence of `longest` tokens."""
        limit, room = self._capacity.max_model_len, longest - len(prompt)
        context = f"This model's maximum context length is {limit} tokens"
        if room < (0 if params.max_tokens == 0 else 1):
            raise PromptTooLong(len(prompt), limit, field)
        if params.max_tokens is not None and params.max_tokens > limit:
            raise InvalidRequest(f"{context}, but max_tokens is {params.max_tokens}; lower it", "max_tokens")
        if params.min_tokens > room:
            raise InvalidRequest(f"{context}, and the prompt leaves {room}; lower min_tokens", "min_tokens")
        return room if params.max_tokens is None else min(params.max_tokens, room)


def _check_ending(budget: ThinkingBudget, ban_list: BanList | None, early_stops: frozenset[int]) -> None:
    for token in sorted(budget.format.ending_tokens()):
        if field := "min_tokens" if token in early_stops else ban_list and ban_list.field_against(token):
            message = f"{field} can forbid token {token}, which thinking_token_budget needs to end the reasoning"
            raise InvalidRequest(f"{message}; allow that token, or leave the budget out", field)
