"""One choice's deltas as text. A stream takes a segment whenever it can, and a plain reply takes one at the end."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from msgspec import Struct

from monoserve.core.outputs import Delta, FinishReason, Logprobs
from monoserve.core.request import Request
from monoserve.text.detokenizer import Detokenizer
from monoserve.text.stops import StopScanner
from monoserve.text.tokenizer import Tokenizer


class Token(Struct, gc=False):
    id: int
    text: str  # its share of the choice's text: less than it spells if a stop cut it, or a character is unfinished
    offset: int  # where that share begins
    logprobs: Logprobs | None
    is_trimmed: bool = False  # it begins the text, which leaves out the space that it may begin with


class Segment(Struct, frozen=True, gc=False):
    text: str
    ids: list[int]  # of the tokens whose share of the text is now out in full
    shares: list[str]
    offset: int  # where the first share begins
    logprobs: list[Logprobs]  # none, or one for each
    is_first: bool
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the request's own stop string or token that ended it
    is_trimmed: bool = False  # as in its first Token

    @property
    def tokens(self) -> list[Token]:
        """Made on demand, since most streams need the text alone."""
        offsets = itertools.accumulate(map(len, self.shares), initial=self.offset)
        logprobs: Iterable[Logprobs | None] = self.logprobs or itertools.repeat(None)
        trimmed = itertools.chain([self.is_trimmed], itertools.repeat(False))
        return list(map(Token, self.ids, self.shares, offsets, logprobs, trimmed))


class Transcript:
    def __init__(
        self, tokenizer: Tokenizer, request: Request, markers: frozenset[int] = frozenset(), starts_text: bool = False
    ) -> None:
        """`markers` are special tokens that stay in the text, for a parser. `starts_text` says that the reply is a text
        of its own, as a chat's is, and not the rest of the prompt's."""
        params = request.params
        self.num_tokens = 0
        self.num_cached = 0
        self.prompt_logprobs: Sequence[Logprobs] = ()
        self.finish_reason: FinishReason | None = None
        self._params = params
        self._prompt_length = len(request.prompt)
        self._is_trimmed = starts_text and tokenizer.adds_first_space  # until the first token is taken
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens, markers)
        self._scanner = StopScanner(params.stop, params.include_stop_str_in_output) if params.stop else None
        self._stop_reason: str | int | None = None
        # Of the tokens that are not yet taken, as in a Segment.
        self._ids: list[int] = []
        self._shares: list[str] = []
        self._offset = 0
        self._logprobs: list[Logprobs] = []
        self._texts: list[str] = []  # safe to show, and not yet taken
        self._taken_length = 0
        self._is_first = True

    @property
    def is_prompt_scored(self) -> bool:
        """Not if that was not asked for, or if the request was aborted before its first token."""
        return self._params.prompt_logprobs is not None and len(self.prompt_logprobs) == self._prompt_length - 1

    def add(self, delta: Delta) -> None:
        """May set `finish_reason` before the engine has: then the request should be aborted, and no more added."""
        self.num_cached, self.finish_reason = delta.num_cached, delta.finish_reason
        self.prompt_logprobs = delta.prompt_logprobs or self.prompt_logprobs
        ids, logprobs, shares = delta.tokens, delta.logprobs, self._detokenize(delta)
        if self._is_trimmed and shares and not self.num_tokens:
            shares[0] = shares[0].removeprefix(" ")
        if self._scanner:
            count = self._scan(self._scanner, shares)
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
        if self._scanner:  # which may have held some of the text back, or cut it off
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
        return Segment(text, ids, shares, offset, logprobs, is_first, self.finish_reason, self._stop_reason, is_trimmed)

    def _detokenize(self, delta: Delta) -> list[str]:
        add = self._detokenizer.add
        if delta.finish_reason not in ("stop", "length") or not delta.tokens:
            return list(map(add, delta.tokens))
        shares = list(map(add, delta.tokens[:-1]))
        hides_last = delta.finish_reason == "stop" and not self._params.include_stop_str_in_output
        return [*shares, ("" if hides_last else add(delta.tokens[-1])) + self._detokenizer.finish()]

    def _scan(self, scanner: StopScanner, shares: list[str]) -> int:
        """Returns how many of them come up to the end of a stop string, if there is one."""
        for count, share in enumerate(shares, 1):
            text, self._stop_reason = scanner.add(share, may_stop=self.num_tokens + count > self._params.min_tokens)
            self._texts.append(text)
            if self._stop_reason is not None:
                self.finish_reason = "stop"
                return count
        if self.finish_reason:
            self._texts.append(scanner.finish())
        return len(shares)
