"""Formats logprobs for completions, for chat, and as vLLM's `prompt_logprobs`, a batch of tokens at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from monoserve.api.encoding import JoinedList, Json, joined_list
from monoserve.core.outputs import FILTERED, Candidates, Logprobs, own_logprobs
from monoserve.text.tokenizer import Tokenizer
from monoserve.text.transcript import TokenRun

_BATCH = 1024  # logprobs to encode at a time


class _Alternative(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class _ChatEntry(_Alternative, gc=False):
    top_logprobs: list[_Alternative]


class _PromptEntry(Struct, gc=False):
    logprob: float
    rank: int
    decoded_token: str


class LogprobsWriter:
    """Each `count` is the number of alternatives to list for a token."""

    def __init__(self, tokenizer: Tokenizer, as_token_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_token_ids = as_token_ids
        self._texts = _id_texts if as_token_ids else tokenizer.token_texts

    def for_completion(self, runs: Sequence[TokenRun], offset: int, count: int) -> Json:
        """Returns a completion's `logprobs`, whose token strings join to the text.

        `offset` is added to every text offset.
        """
        parts = [part for run in runs for part in run.split(_batch(count))]
        return {
            "tokens": joined_list(parts, self._strings),
            "token_logprobs": joined_list(parts, lambda run: own_logprobs(run.logprobs) or [None] * len(run.ids)),
            "top_logprobs": joined_list(parts, lambda run: self._tops(run, count)),
            "text_offset": joined_list(parts, lambda run: run.offsets(offset)),
        }

    def for_chat(self, run: TokenRun, count: int) -> Json:
        return {"content": joined_list(run.split(_batch(count)), lambda part: self._chat_batch(part, count))}

    def chat_entries(self, run: TokenRun, count: int) -> Iterator[object]:
        for part in run.split(_batch(count)):
            yield from self._chat_batch(part, count)

    def for_prompt(self, prompt: Sequence[int], logprobs: Sequence[Logprobs], count: int) -> JoinedList:
        """Returns vLLM's `prompt_logprobs`."""
        size = _batch(count)

        def make_batch(start: int) -> list[Any]:
            candidates = Candidates.of(prompt[start + 1 : start + 1 + size], logprobs[start : start + size])
            ids, values, texts = candidates.tokens, candidates.logprobs, self._texts(candidates.tokens)
            entries = [
                {ids[at]: _PromptEntry(values[at], rank, texts[at]) for at, rank in candidates.ranked(first, count)}
                for first in candidates.firsts
            ]
            return entries if start else [None, *entries]

        return JoinedList(range(0, len(prompt), size), make_batch)

    def _strings(self, run: TokenRun) -> list[str]:
        return _id_texts(run.ids) if self._as_token_ids else list(run.shares)

    def _tops(self, run: TokenRun, count: int) -> list[Any]:
        if not run.logprobs:
            return [None] * len(run.ids)
        if not count:  # as trainers ask for, in replies that all end together
            return [{text: own} for text, own in zip(self._strings(run), own_logprobs(run.logprobs), strict=True)]
        candidates = Candidates.of(run.ids, run.logprobs)
        ids, values, width = candidates.tokens, candidates.logprobs, candidates.width
        if count == 1:  # as evaluations ask for, on whole prompts; the loop below would take a third of their time
            best = ids[1::width]
            columns = run.ids, self._strings(run), values[::width], best, self._keys(best), values[1::width]
            return [
                {string: value} if other == token or key == string else {key: value, string: own}
                for token, string, own, other, key, value in zip(*columns, strict=True)
            ]
        keys, places, tops = self._keys(ids), range(1, count + 1), []
        for first, string in zip(candidates.firsts, self._strings(run), strict=True):
            token, top = ids[first], {}
            for place in places:
                at = first + place
                key = string if ids[at] == token else keys[at]
                if key not in top and values[at] != FILTERED:  # if two tokens have the same text, the likelier one wins
                    top[key] = values[at]
            if string not in top:
                top[string] = values[first]
            tops.append(top)
        return tops

    def _keys(self, tokens: list[int]) -> list[str]:
        """Returns the tokens' keys in `top_logprobs`.

        Partial characters would all decode to U+FFFD and collide, so they are written as escaped bytes, as OpenAI does.
        """
        keys = self._texts(tokens)
        if "\ufffd" in "".join(keys):
            for place, key in enumerate(keys):
                if "\ufffd" in key:
                    data = self._tokenizer.token_bytes(tokens[place])
                    keys[place] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return keys

    def _chat_batch(self, run: TokenRun, count: int) -> list[_ChatEntry]:
        candidates = Candidates.of(run.ids, run.logprobs)
        texts, data = self._texts(candidates.tokens), list(map(self._tokenizer.token_bytes, candidates.tokens))
        if run.is_trimmed and run.ids:
            for at in range(candidates.width):
                texts[at], data[at] = texts[at].removeprefix(" "), data[at].removeprefix(b" ")
        listed, entries = list(map(_Alternative, texts, candidates.logprobs, map(list, data))), []
        for first in candidates.firsts:
            own, top = listed[first], candidates.likeliest(first, count)
            entries.append(_ChatEntry(own.token, own.logprob, own.bytes, listed[top.start : top.stop]))
        return entries


def _id_texts(tokens: Sequence[int]) -> list[str]:
    return [f"token_id:{token}" for token in tokens]


def _batch(num_alternatives: int) -> int:
    return max(_BATCH // (num_alternatives + 1), 1)
