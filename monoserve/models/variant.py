from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Variant:
    """How an architecture departs from the plain decoder."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: int | None = None  # of sliding attention, in any layer
    head_size: int | None = None  # when config.json has no head_dim; None divides the hidden size among the heads


RawConfig = dict[str, Any]
