"""Which heads a layer's projection gives attention, and how they are rotated and normalised."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch import Tensor


class HeadForm(NamedTuple):
    """A token's row of `qkv` has its query heads, then its key heads, and then its value heads.

    Rope turns element i of a head together with element i + `distance`, for each i below `pairs`. A distance of 1
    pairs neighbours instead: element 2i turns with element 2i + 1.
    """

    query_step: int = 1  # 2 if each query head is followed by its gate, which attention passes over
    kv_parts: int = 2  # 1 if the values are made of the raw keys, and 0 if an earlier layer has stored both
    pairs: int = 0  # 0 stands for half of the head, here and in `distance`
    distance: int = 0
    norms_values: bool = False  # by an RMS norm that has no weight, and the epsilon of the QK norm

    @functools.cache  # noqa: B019 (a model has few forms, and this runs in every eager launch)
    def constants(self, head_size: int) -> dict[str, Any]:
        """Returns the form as keywords of a launch."""
        whole = self._replace(pairs=self.pairs or head_size // 2, distance=self.distance or head_size // 2)
        return {name.upper(): value for name, value in whole._asdict().items()}

    def queries(self, qkv: Tensor, kv_heads: int) -> Tensor:
        """Returns a view of the query heads in `qkv`, which is [tokens, heads, head size]."""
        return qkv[:, : qkv.shape[1] - self.kv_parts * kv_heads : self.query_step]


USUAL_FORM = HeadForm()
