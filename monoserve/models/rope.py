"""Rotary position embeddings and their scalings."""

import math
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor

Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True):
    """The fields of config.json's `rope_parameters`."""

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"]
    rope_theta: Positive
    original_max_position_embeddings: Annotated[int, Meta(gt=0)]
    factor: Positive | None = None
    low_freq_factor: Positive | None = None  # llama3
    high_freq_factor: Positive | None = None
    beta_fast: float = 32  # yarn
    beta_slow: float = 1
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0
    mscale_all_dim: float = 0
    partial_rotary_factor: Annotated[float, Meta(ge=1, le=1)] = 1

    def __post_init__(self) -> None:
        if self.rope_type != "default" and self.factor is None:
            raise ValueError(f"{self.rope_type} scaling needs a `factor`")
        if self.rope_type == "llama3" and not (self.low_freq_factor and self.high_freq_factor):
            raise ValueError("llama3 scaling needs `low_freq_factor` and `high_freq_factor`")

    def max_positions(self, declared: int) -> int:
        """How far positions reach, given the config's max_position_embeddings."""
        if self.factor and self.rope_type in ("linear", "yarn"):
            return max(declared, int(self.original_max_position_embeddings * self.factor))
        # Dynamic scaling starts only past the declared length, and would change the angles of keys already cached.
        return declared

    def cos_sin(self, head_size: int, positions: int) -> Tensor:
        """[positions, head size], the cosines first. Angles are float32, as they were when the models were trained."""
        angles = torch.arange(positions).float()[:, None] * self._frequencies(head_size)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self._amplitude()

    def _frequencies(self, head_size: int) -> Tensor:
        pairs = torch.arange(head_size // 2).float()
        plain = 1 / self.rope_theta ** (2 * pairs / head_size)
        stretched = plain / (self.factor or 1)
        full_turns = self.original_max_position_embeddings / (2 * math.pi)  # of a frequency of 1, over the old context
        if self.rope_type == "linear":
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

    def _amplitude(self) -> float:
        if self.rope_type != "yarn":
            return 1
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor or 1, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth
