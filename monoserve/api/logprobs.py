"""The three wire forms of logprobs."""

from collections.abc import Sequence
from typing import Any

from monoserve.core.outputs import Logprobs
from monoserve.text.tokenizer import Tokenizer
from monoserve.text.transcript import Token


class LogprobsWriter:
    def __init__(self, tokenizer: Tokenizer, as_token_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_token_ids = as_token_ids

    def for_completion(self, tokens: Sequence[Token], offset: int, count: int) -> dict[str, Any]:
        """`offset` is added to each token's own. The strings join to the text."""
        strings = [self._text(token.id) if self._as_token_ids else token.text for token in tokens]
        return {
            "tokens": strings,
            "token_logprobs": [token.logprobs and token.logprobs.logprob for token in tokens],
            "top_logprobs": [self._top(token, string, count) for token, string in zip(tokens, strings, strict=True)],
            "text_offset": [offset + token.offset for token in tokens],
        }

    def for_chat(self, tokens: Sequence[Token]) -> dict[str, Any]:
        content = []
        for token in tokens:
            assert token.logprobs
            top = zip(token.logprobs.top_tokens, token.logprobs.top_logprobs, strict=True)
            entry = self._chat_entry(token.id, token.logprobs.logprob, token.is_trimmed)
            content.append(entry | {"top_logprobs": [self._chat_entry(*other, token.is_trimmed) for other in top]})
        return {"content": content}

    def for_prompt(self, prompt: Sequence[int], logprobs: Sequence[Logprobs], count: int) -> list[Any]:
        """vLLM's `prompt_logprobs`."""
        positions: list[Any] = [None]
        for token, entry in zip(prompt[1:], logprobs, strict=True):
            positions.append(
                {
                    str(candidate): {"logprob": logprob, "rank": rank, "decoded_token": self._text(candidate)}
                    for candidate, logprob, rank in entry.candidates(token, count)
                }
            )
        return positions

    def _top(self, token: Token, string: str, count: int) -> dict[str, float] | None:
        if token.logprobs is None:
            return None
        top: dict[str, float] = {}
        for other, logprob in zip(token.logprobs.top_tokens[:count], token.logprobs.top_logprobs, strict=False):
            top.setdefault(string if other == token.id else self._key(other), logprob)  # of two alike, the likelier
        top.setdefault(string, token.logprobs.logprob)
        return top

    def _key(self, token: int) -> str:
        """Parts of characters would all read U+FFFD and collide, so they are written as OpenAI writes them."""
        text = self._text(token)
        if "\ufffd" not in text:
            return text
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._tokenizer.token_bytes(token))

    def _chat_entry(self, token: int, logprob: float, is_trimmed: bool) -> dict[str, Any]:
        text, data = self._text(token), self._tokenizer.token_bytes(token)
        if is_trimmed:
            text, data = text.removeprefix(" "), data.removeprefix(b" ")
        return {"token": text, "logprob": logprob, "bytes": list(data)}

    def _text(self, token: int) -> str:
        return (
            f"token_id:{token}" if self._as_token_ids else self._tokenizer.token_bytes(token).decode(errors="replace")
        )
