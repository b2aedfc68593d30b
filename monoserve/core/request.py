"""A request as the engine sees it."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from monoserve.core.adapter import Adapter
from monoserve.core.images import PlacedImage
from monoserve.core.sampling import SamplingParams

# These fields cannot alter a choice's first token. Any field that is not listed, such as a new one, is assumed to.
_ENDING = {"max_tokens", "stop", "stop_token_ids", "ignore_eos"}
_SPELLING = {"include_stop_str_in_output", "skip_special_tokens", "detokenize", "output_kind"}
_OTHERS = {"n", "extra_args", "thinking_token_budget"}  # a budget that can is seen in `Request.thinking_budget`
_FIRST_TOKEN_FIELDS = {field.name for field in fields(SamplingParams)} - _ENDING - _SPELLING - _OTHERS
_SLICE = 2**14  # tokens to pack at a time, because packing holds the GIL

# Usually an array, which travels to other ranks as its bytes. msgspec would accept only a list for a sequence.
if TYPE_CHECKING:
    Tokens: TypeAlias = Sequence[int]
else:
    Tokens = Any


def pack_tokens(tokens: Sequence[int]) -> "array[int]":
    """Returns token ids as an array, which has a tenth of a list's memory and nothing for the garbage collector.

    Raises struct.error for an item that is not an integer of 32 bits.
    """
    if isinstance(tokens, array) and tokens.typecode == "i":
        return tokens
    packed = array("i")
    for start in range(0, len(tokens), _SLICE):
        some = tokens[start : start + _SLICE]
        packed.frombytes(struct.Struct(f"{len(some)}i").pack(*some))  # three times as fast as `fromlist`
    return packed


class Bans(NamedTuple):
    """What `allowed_token_ids` and `bad_words` forbid."""

    allowed: bytes  # token t is bit t % 8 of byte t // 8; empty if all are allowed
    bad_words: Tokens  # the tokens of one word after another, with each word's last token t written as ~t


@dataclass(frozen=True, slots=True)
class Request:
    """One choice for one prompt, validated against the model: nothing below `Admission` validates it again."""

    prompt: Sequence[int]
    params: SamplingParams
    max_tokens: int  # fits the context
    seed: int = 0  # 64 bits, unsigned
    stop_tokens: frozenset[int] = frozenset()  # the request's own and the model's EOS ids
    priority: int = 0
    cache_salt: str = ""
    grammar: Any = None  # compiled, and shared among requests; its class is in `text`, above this layer
    adapter: Adapter | None = None
    bans: Bans | None = None
    thinking_budget: Any = None  # None unless it can bind; its class is in `text` too
    images: tuple[PlacedImage, ...] = ()  # in the prompt's order

    @property
    def adapter_digest(self) -> bytes:
        """The adapter's digest, which is empty for the base model."""
        return self.adapter.id.digest if self.adapter else b""

    def first_token_params(self) -> SamplingParams | None:
        """Returns the parameters with which any server can sample the first token, or None if only this one can."""
        params = self.params
        if params.logprobs is not None or params.min_tokens or not self.max_tokens or self.grammar or self.bans:
            return None
        if self.thinking_budget and self.thinking_budget.forces_first_token:
            return None
        values = {name: getattr(params, name) for name in _FIRST_TOKEN_FIELDS}
        values.update(max_tokens=1, seed=self.seed, top_k=min(params.top_k, 2**31))  # a peer takes no huge integers
        return SamplingParams(**values)
