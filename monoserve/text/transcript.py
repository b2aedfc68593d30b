"""One choice's deltas as text. A stream takes a segment whenever it can, and a plain reply takes one at the end."""

from collections.abc import Sequence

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


class Segment(Struct, frozen=True, gc=False):
    text: str
    tokens: list[Token]  # those whose share of the text is now out in full
    is_first: bool
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the request's own stop string or token that ended it


class Transcript:
    def __init__(self, tokenizer: Tokenizer, request: Request, markers: frozenset[int] = frozenset()) -> None:
        """`markers` are special tokens that stay in the text, for a parser."""
        params = request.params
        self.num_tokens = 0
        self.num_cached = 0
        self.prompt_logprobs: Sequence[Logprobs] = ()
        self.finish_reason: FinishReason | None = None
        self._params = params
        self._prompt_length = len(request.prompt)
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens, markers)
        self._scanner = StopScanner(params.stop, params.include_stop_str_in_output) if params.stop else None
        self._stop_reason: str | int | None = None
        self._tokens: list[Token] = []  # not yet taken
        self._texts: list[str] = []  # safe to show, and not yet taken
        self._decoded_length = 0
        self._taken_length = 0
        self._is_first = True

    @property
    def is_prompt_scored(self) -> bool:
        """Not if that was not asked for, or if the request was aborted before its first token."""
        return self._params.prompt_logprobs is not None and len(self.prompt_logprobs) == self._prompt_length - 1

    def add(self, delta: Delta) -> None:
        """May set `finish_reason` before the engine has: then the request should be aborted, and no more added."""
        params = self._params
        self.num_cached = delta.num_cached
        self.prompt_logprobs = delta.prompt_logprobs or self.prompt_logprobs
        for i, token in enumerate(delta.tokens):
            is_last = delta.finish_reason is not None and i == len(delta.tokens) - 1
            is_stop = is_last and delta.finish_reason == "stop"
            text = "" if is_stop and not params.include_stop_str_in_output else self._detokenizer.add(token)
            if is_last:
                text += self._detokenizer.finish()
            self._tokens.append(Token(token, text, self._decoded_length, delta.logprobs[i] if delta.logprobs else None))
            self._decoded_length += len(text)
            self.num_tokens += 1
            if self._scanner:
                text, self._stop_reason = self._scanner.add(text, may_stop=self.num_tokens > params.min_tokens)
            self._texts.append(text)
            if self._stop_reason is not None:
                self.finish_reason = "stop"
                return
            if is_stop and token in params.stop_token_ids:
                self._stop_reason = token
        self.finish_reason = delta.finish_reason
        if self.finish_reason and self._scanner:
            self._texts.append(self._scanner.finish())

    def take(self) -> Segment:
        text, self._texts = "".join(self._texts), []
        self._taken_length = end = self._taken_length + len(text)
        count = len(self._tokens)
        if end < self._decoded_length:
            if self.finish_reason:
                for token in self._tokens:
                    token.text, token.offset = token.text[: max(end - token.offset, 0)], min(token.offset, end)
            else:
                count = sum(token.offset + len(token.text) <= end for token in self._tokens)
        tokens, self._tokens = self._tokens[:count], self._tokens[count:]
        is_first, self._is_first = self._is_first, False
        return Segment(text, tokens, is_first, self.finish_reason, self._stop_reason)
