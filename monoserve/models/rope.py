"""Rotary position embeddings and their scalings."""

import math
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct, structs
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.models.raw_config import RawConfig, convert

Positive = Annotated[float, Meta(gt=0)]
One = Annotated[float, Meta(ge=1, le=1)]

_INERT = {"type", "finetuned", "max_position_embeddings", "interleaved"}  # keys that change nothing


class Rope(Struct, frozen=True):
    """The fields of config.json's `rope_parameters`."""

    rope_type: Literal["default", "proportional", "linear", "dynamic", "llama3", "yarn"]
    rope_theta: Positive
    original_max_position_embeddings: Annotated[int, Meta(gt=0)]
    factor: Positive | None = None
    low_freq_factor: Positive | None = None  # llama3
    high_freq_factor: Positive | None = None
    beta_fast: Positive = 32  # yarn
    beta_slow: Positive = 1
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0
    mscale_all_dim: float = 0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1  # the share of each head that is rotated
    # M-RoPE: the pairs that turn by a token's time, height and width. For text those are equal, as in ordinary rope.
    mrope_section: tuple[int, ...] | None = None
    mrope_interleaved: bool | None = True

    def __post_init__(self) -> None:
        if self.rope_type not in ("default", "proportional") and self.factor is None:
            raise ValueError(f"{self.rope_type} scaling needs a `factor`")
        if self.rope_type == "llama3" and not (self.low_freq_factor and self.high_freq_factor):
            raise ValueError("llama3 scaling needs `low_freq_factor` and `high_freq_factor`")

    def max_positions(self, declared: int) -> int:
        """Returns the longest context that the rope allows, given the config's max_position_embeddings."""
        if self.factor and self.rope_type in ("linear", "yarn"):
            return max(declared, int(self.original_max_position_embeddings * self.factor))
        # Dynamic scaling starts only past the declared length, and would change the angles of keys already cached.
        return declared

    def rotated(self, head_size: int) -> int:
        """Returns how many elements of a head are rotated."""
        return int(head_size * self.partial_rotary_factor)

    def span(self, head_size: int) -> int:
        """Returns the size of the head that decides the frequencies, and whose two halves are paired.

        Partial rope treats a head's first elements as a smaller head. Proportional rope keeps the whole head, and
        rotates only its fastest pairs.
        """
        return head_size if self.rope_type == "proportional" else self.rotated(head_size)

    def image_pairs(self) -> tuple[int, int] | None:
        """Returns how many pairs turn by an image token's height and by its width, or None without M-RoPE."""
        if not (section := self.mrope_section):
            return None
        if len(section) != 3 or min(section) < 0 or self.mrope_interleaved is False:
            raise StartupError(
                f"images need an interleaved M-RoPE of three sections, but config.json has mrope_section "
                f"{list(section)} and mrope_interleaved {self.mrope_interleaved}; --language-model-only serves text"
            )
        return section[1], section[2]

    def cos_sin(self, head_size: int, positions: int, first: int = 0) -> Tensor:
        """Returns [positions, rotated elements], with the cosines first. Angles are float32, as in training."""
        frequencies = self._frequencies(self.span(head_size))[: self.rotated(head_size) // 2]
        angles = torch.arange(first, first + positions).float()[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude()

    def _frequencies(self, head_size: int) -> Tensor:
        pairs = torch.arange(head_size // 2).float()
        plain = 1 / self.rope_theta ** (2 * pairs / head_size)
        stretched = plain / (self.factor or 1)
        full_turns = self.original_max_position_embeddings / (2 * math.pi)  # of frequency 1 in the original context
        if self.rope_type in ("linear", "proportional"):
            return stretched
        if self.rope_type == "llama3":
            assert self.low_freq_factor and self.high_freq_factor
            kept = (full_turns * plain - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
            return torch.lerp(stretched, plain, kept.clamp(0, 1))
        if self.rope_type == "yarn":
            low, high = (
                head_size / 2 * math.log(full_turns / turns, self.rope_theta)
                for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, head_size - 1)
            return torch.lerp(plain, stretched, ((pairs - low) / (high - low or 0.001)).clamp(0, 1))
        return plain

    def amplitude(self) -> float:
        """Returns the factor by which both queries and keys are multiplied."""
        if self.rope_type != "yarn":
            return 1
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor or 1, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


class _OtherYarnKeys(Struct):
    """The keys of YaRN's own code and of vLLM, which transformers ignores."""

    attn_factor: Positive = 1  # multiplies the amplitude, whereas `attention_factor` replaces it
    apply_yarn_scaling: bool = True  # if false, the amplitude is `attn_factor` alone
    extrapolation_factor: One = 1


def read_rope(given: RawConfig, problem: str) -> Rope:
    """Converts `rope_parameters`. An unknown key is refused, since nearly every key there changes the angles."""
    rope = convert(given, Rope, f"{problem} (the kinds are default, proportional, linear, dynamic, llama3 and yarn)")
    known = {*Rope.__struct_fields__, *_OtherYarnKeys.__struct_fields__, *_INERT}
    if unknown := sorted(key for key, value in given.items() if value and key not in known):
        raise StartupError(
            f"{problem}: monoserve does not apply {', '.join(unknown)}. If that changes nothing, give the rope_scaling "
            "without it in --hf-overrides"
        )
    if rope.rope_type != "yarn" or (other := convert(given, _OtherYarnKeys, problem)) == _OtherYarnKeys():
        return rope
    usual = structs.replace(rope, attention_factor=None).amplitude()
    amplitude = other.attn_factor * (usual if other.apply_yarn_scaling else 1)
    if rope.attention_factor is not None and not math.isclose(rope.attention_factor, amplitude, rel_tol=1e-4):
        raise StartupError(
            f"{problem}: attention_factor is {rope.attention_factor}, but attn_factor and apply_yarn_scaling make it "
            f"{amplitude:.6g}. Give the rope_scaling with only one of them in --hf-overrides"
        )
    return structs.replace(rope, attention_factor=amplitude)
