"""Formats logprobs for completions, for chat, and as vLLM's `prompt_logprobs`."""

from collections.abc import Sequence

from monoserve.api.encoding import Json, LazyList
from monoserve.core.outputs import Logprobs
from monoserve.text.tokenizer import Tokenizer
from monoserve.text.transcript import Token

_BATCH = 512  # logprobs to encode at a time


class LogprobsWriter:
    def __init__(self, tokenizer: Tokenizer, as_token_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_token_ids = as_token_ids

    def for_completion(self, tokens: Sequence[Token], offset: int, count: int) -> Json:
        """Returns a completion's `logprobs`, whose token strings join to the text.

        `offset` is added to every text offset.
        """
        return {
            "tokens": LazyList(tokens, self._string),
            "token_logprobs": LazyList(tokens, lambda token: token.logprobs and token.logprobs.logprob),
            "top_logprobs": LazyList(tokens, lambda token: self._top(token, count), _batch(count)),
            "text_offset": LazyList(tokens, lambda token: offset + token.offset),
        }

    def for_chat(self, tokens: Sequence[Token], count: int) -> Json:
        return {"content": LazyList(tokens, self.for_chat_token, _batch(count))}

    def for_chat_token(self, token: Token) -> Json:
        assert token.logprobs
        top = zip(token.logprobs.top_tokens, token.logprobs.top_logprobs, strict=True)
        entry = self._chat_entry(token.id, token.logprobs.logprob, token.is_trimmed)
        return entry | {"top_logprobs": [self._chat_entry(*other, token.is_trimmed) for other in top]}

    def for_prompt(self, prompt: Sequence[int], logprobs: Sequence[Logprobs], count: int) -> LazyList:
        """Returns vLLM's `prompt_logprobs`."""

        def make_entry(position: int) -> Json | None:
            if not position:
                return None
            return {
                str(candidate): {"logprob": logprob, "rank": rank, "decoded_token": self._text(candidate)}
                for candidate, logprob, rank in logprobs[position - 1].candidates(prompt[position], count)
            }

        return LazyList(range(len(prompt)), make_entry, _batch(count))

    def _string(self, token: Token) -> str:
        return self._text(token.id) if self._as_token_ids else token.text

    def _top(self, token: Token, count: int) -> dict[str, float] | None:
        if token.logprobs is None:
            return None
        string, top = self._string(token), dict[str, float]()
        for other, logprob in zip(token.logprobs.top_tokens[:count], token.logprobs.top_logprobs, strict=False):
            # If two tokens have the same text, the likelier one wins.
            top.setdefault(string if other == token.id else self._key(other), logprob)
        top.setdefault(string, token.logprobs.logprob)
        return top

    def _key(self, token: int) -> str:
        """Returns a token's key in `top_logprobs`.

        Partial characters would all decode to U+FFFD and collide, so they are written as escaped bytes, as OpenAI does.
        """
        text = self._text(token)
        if "\ufffd" not in text:
            return text
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._tokenizer.token_bytes(token))

    def _chat_entry(self, token: int, logprob: float, is_trimmed: bool) -> Json:
        text, data = self._text(token), self._tokenizer.token_bytes(token)
        if is_trimmed:
            text, data = text.removeprefix(" "), data.removeprefix(b" ")
        return {"token": text, "logprob": logprob, "bytes": list(data)}

    def _text(self, token: int) -> str:
        return (
            f"token_id:{token}" if self._as_token_ids else self._tokenizer.token_bytes(token).decode(errors="replace")
        )


def _batch(num_alternatives: int) -> int:
    return max(_BATCH // (num_alternatives + 1), 1)
