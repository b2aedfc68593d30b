"""Turns one choice's deltas into text: incremental detokenising, stop strings, and each token's share of the text.

A streaming reply takes a segment whenever it can, and a non-streaming reply takes one segment at the end.
"""

import bisect
import codecs
import itertools
from collections.abc import Sequence

from msgspec import Struct

from monoserve.core.outputs import Delta, FinishReason, Logprobs
from monoserve.core.request import Request
from monoserve.text.tokenizer import Tokenizer


class Detokenizer:
    """Decodes tokens as they come. A character that spans tokens is returned with the token that completes it."""

    __slots__ = ("_kept", "_skipped", "_tokenizer", "_unfinished")

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, kept: frozenset[int] = frozenset()) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._kept = kept
        self._unfinished = b""

    def add(self, tokens: Sequence[int]) -> list[str]:
        """Returns each token's share of the text."""
        shares = self._tokenizer.token_texts(tokens)
        if self._unfinished or "\ufffd" in "".join(shares) or not self._skipped.isdisjoint(tokens):
            for place, token in enumerate(tokens):
                if token in self._skipped and token not in self._kept:
                    shares[place] = ""
                elif self._unfinished or "\ufffd" in shares[place]:
                    data = self._unfinished + self._tokenizer.token_bytes(token)
                    shares[place], used = codecs.utf_8_decode(data, "replace", False)
                    self._unfinished = data[used:]
        return shares

    def finish(self) -> str:
        """Returns U+FFFD if the tokens ended inside a character, and otherwise an empty string."""
        rest, self._unfinished = self._unfinished, b""
        return rest.decode(errors="replace")


def decode_prompt(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """Decodes a prompt that came as token ids into one piece of text for each token."""
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
    pieces = detokenizer.add(tokens)
    pieces[-1] += detokenizer.finish()
    if not tokenizer.decode(tokens[:1]).startswith(pieces[0]):  # SentencePiece drops the space that a text begins with
        pieces[0] = pieces[0].removeprefix(" ")
    return pieces


class StopScanner:
    """Finds stop strings in streamed text, however it is split.

    Only a tail that could begin a stop string is held back.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self._matched = [0] * len(stops)  # the length of each stop string's prefix that the held text ends with

    def add(self, piece: str, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is now safe to send, and the stop string that matched, if any."""
        text = self._held + piece
        firsts = [(len(self._held) - matched, stop) for matched, stop in zip(self._matched, self._stops, strict=True)]
        if may_stop:
            # The stop that ends first wins, and then the longest.
            found = [(text.find(stop, first), stop) for first, stop in firsts]
            if matches := [(start + len(stop), start, stop) for start, stop in found if start >= 0]:
                end, start, stop = min(matches)
                self._held = ""
                return text[: end if self._include_stop else start], stop
        self._matched = [len(text) - _partial_start(text, stop, first) for first, stop in firsts]
        safe = len(text) - max(self._matched)
        self._held = text[safe:]
        return text[:safe], None

    def finish(self) -> str:
        """Returns the text that was held back. No stop string then spans it and later text."""
        held, self._held, self._matched = self._held, "", [0] * len(self._stops)
        return held


def _partial_start(text: str, stop: str, first: int) -> int:
    """Returns the start of the longest suffix of `text` that is a proper prefix of `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, first))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)


class TokenRun(Struct, frozen=True, gc=False):
    """Consecutive tokens of a text."""

    ids: Sequence[int]
    # Each token's share of the text; shortened if a stop string cut it, or if a character is unfinished.
    shares: Sequence[str]
    offset: int  # where the first share begins
    logprobs: Sequence[Logprobs]  # empty, or one for each token
    is_trimmed: bool  # the first token begins the text, so its leading space, if any, is left out

    def offsets(self, shift: int = 0) -> list[int]:
        """Returns where each share begins, in a text that has `shift` more characters before it."""
        offsets = list(itertools.accumulate(map(len, self.shares), initial=self.offset + shift))
        offsets.pop()
        return offsets

    def split(self, size: int) -> list["TokenRun"]:
        """Returns runs of at most `size` tokens."""
        if len(self.ids) <= size:
            return [self]
        runs, offset = [], self.offset
        for start in range(0, len(self.ids), size):
            part = slice(start, start + size)
            shares = self.shares[part]
            runs.append(TokenRun(self.ids[part], shares, offset, self.logprobs[part], self.is_trimmed and not start))
            offset += len("".join(shares))
        return runs


class Segment(TokenRun, frozen=True, gc=False):
    """The text that has become safe to show, with the tokens whose text has now been released in full."""

    text: str
    is_first: bool
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the request's own stop string or token that ended it


class Markers(Struct, frozen=True):
    """The special tokens that stay in a reply's text, for a parser."""

    tokens: frozenset[int]
    # In a reply whose messages have headers, this marker ends a header, and any other begins one or is part of it.
    header_end: int | None = None


NO_MARKERS = Markers(frozenset())


class Transcript:
    def __init__(
        self, tokenizer: Tokenizer, request: Request, markers: Markers = NO_MARKERS, starts_text: bool = False
    ) -> None:
        """`starts_text` is True if the reply starts a new text, as in a chat, instead of continuing the prompt."""
        params = request.params
        self.num_tokens = 0
        self.num_cached = 0
        self.prompt_logprobs: Sequence[Logprobs] = ()
        self.finish_reason: FinishReason | None = None
        self._params = params
        self._prompt_length = len(request.prompt)
        self._is_trimmed = starts_text and tokenizer.adds_first_space  # until the first token is taken
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens, markers.tokens)
        self._markers, self._is_in_header = markers, False
        self._scanner = StopScanner(params.stop, params.include_stop_str_in_output) if params.stop else None
        self._stop_reason: str | int | None = None
        # The tokens that have not been taken yet, stored as in a Segment.
        self._ids: list[int] = []
        self._shares: list[str] = []
        self._offset = 0
        self._logprobs: list[Logprobs] = []
        self._texts: list[str] = []  # safe to show, and not yet taken
        self._taken_length = 0
        self._is_first = True

    @property
    def is_prompt_scored(self) -> bool:
        """Whether the prompt has logprobs: False if none were requested, or if the request was aborted before its first
        token.
        """
        return self._params.prompt_logprobs is not None and len(self.prompt_logprobs) == self._prompt_length - 1

    def add(self, delta: Delta) -> None:
        """Adds a delta.

        A stop string sets `finish_reason` before the engine does; the caller must then abort the request and add no
        more deltas.
        """
        self.num_cached, self.finish_reason = delta.num_cached, delta.finish_reason
        self.prompt_logprobs = delta.prompt_logprobs or self.prompt_logprobs
        ids, logprobs = delta.tokens, delta.logprobs
        is_last = ids and self.finish_reason in ("stop", "length")
        shares = self._last_shares(ids) if is_last else self._detokenizer.add(ids)
        if self._is_trimmed and shares and not self.num_tokens:
            shares[0] = shares[0].removeprefix(" ")
        if self._scanner:
            count = self._scan(self._scanner, ids, shares)
            ids, logprobs, shares = ids[:count], logprobs[:count], shares[:count]
        else:
            self._texts += shares
        self._ids += ids
        self._logprobs += logprobs
        self._shares += shares
        self.num_tokens += len(ids)
        if self.finish_reason == "stop" and self._stop_reason is None and ids[-1] in self._params.stop_token_ids:
            self._stop_reason = ids[-1]

    def take(self) -> Segment:
        text, self._texts = "".join(self._texts), []
        self._taken_length += len(text)
        offset, ids, shares, logprobs = self._offset, self._ids, self._shares, self._logprobs
        self._offset, self._ids, self._shares, self._logprobs = self._taken_length, [], [], []
        if self._scanner:  # the scanner may have held back or cut off some of the text
            end, starts = self._taken_length, list(itertools.accumulate(map(len, shares), initial=offset))
            if self.finish_reason:
                shares = [share[: max(end - start, 0)] for share, start in zip(shares, starts, strict=False)]
            else:
                count = bisect.bisect_right(starts, end) - 1
                self._offset, self._ids = starts[count], ids[count:]
                self._shares, self._logprobs = shares[count:], logprobs[count:]
                del ids[count:], shares[count:], logprobs[count:]
        is_first, self._is_first = self._is_first, False
        is_trimmed, self._is_trimmed = self._is_trimmed, self._is_trimmed and not ids
        return Segment(ids, shares, offset, logprobs, is_trimmed, text, is_first, self.finish_reason, self._stop_reason)

    def pass_through(self, tokens: Sequence[int]) -> str:
        """Returns what `add` and `take` would give as the text of these tokens, which are neither first nor last.

        It is for a request without stop strings and logprobs, once all earlier tokens have been taken.
        """
        return self.pass_shares(tokens)[1]

    def pass_shares(self, tokens: Sequence[int]) -> tuple[list[str], str]:
        """Does what `pass_through` does, and returns the tokens' shares too."""
        text = "".join(shares := self._detokenizer.add(tokens))
        self.num_tokens += len(tokens)
        self._offset = self._taken_length = self._taken_length + len(text)
        return shares, text

    def _last_shares(self, ids: Sequence[int]) -> list[str]:
        hides_last = self.finish_reason == "stop" and not self._params.include_stop_str_in_output
        shares = [*self._detokenizer.add(ids[:-1]), ""] if hides_last else self._detokenizer.add(ids)
        shares[-1] += self._detokenizer.finish()
        return shares

    def _scan(self, scanner: StopScanner, ids: Sequence[int], shares: list[str]) -> int:
        """Scans the shares for stop strings. Headers are left out, because the client never sees them.

        Returns how many tokens to keep, which is all of them unless a stop matched.
        """
        markers = self._markers
        for count, (token, share) in enumerate(zip(ids, shares, strict=True), 1):
            if is_marker := markers.header_end is not None and token in markers.tokens:
                self._is_in_header = token != markers.header_end
            if is_marker or self._is_in_header:
                self._texts.append(scanner.finish() + share)
                continue
            text, self._stop_reason = scanner.add(share, self.num_tokens + count > self._params.min_tokens)
            self._texts.append(text)
            if self._stop_reason is not None:
                self.finish_reason = "stop"
                return count
        if self.finish_reason:
            self._texts.append(scanner.finish())
        return len(shares)
