"""The decoders of Qwen3-VL: Qwen3 and Qwen3-MoE with M-RoPE, and without a sliding window."""

from dataclasses import replace
from pathlib import Path
from typing import Self

from monoserve.core.errors import StartupError
from monoserve.models.families.qwen3 import Qwen3
from monoserve.models.families.qwen3_moe import Qwen3Moe
from monoserve.models.family import InSpecs
from monoserve.models.feed_forward import FeedForwardSpec
from monoserve.models.raw_config import RawConfig, with_rope_defaults


def _with_defaults(raw: RawConfig, path: Path) -> RawConfig:
    if raw.get("use_sliding_window"):  # vLLM would honour it, and transformers would not
        raise StartupError(f"{path} has use_sliding_window, but Qwen3-VL has no sliding window")
    return with_rope_defaults(raw, mrope_section=(24, 20, 20))


class Qwen3Vl(Qwen3, frozen=True, kw_only=True):
    default_rope_theta = 5e5

    @classmethod
    def read(cls, raw: RawConfig, path: Path) -> Self:
        return super().read(_with_defaults(raw, path), path)


class Qwen3VlMoe(Qwen3Moe, frozen=True, kw_only=True):
    norm_topk_prob: InSpecs[bool] = True

    default_rope_theta = 5e5

    @classmethod
    def read(cls, raw: RawConfig, path: Path) -> Self:
        family = super().read(_with_defaults(raw, path), path)
        if not family.norm_topk_prob:  # vLLM would honour it, and transformers would not
            raise StartupError(f"{path} has norm_topk_prob false, but Qwen3-VL always renormalises")
        return family

    def feed_forward_specs(self) -> list[FeedForwardSpec]:
        specs = super().feed_forward_specs()
        return [replace(spec, mixture=spec.mixture and replace(spec.mixture, transposed=True)) for spec in specs]


ARCHITECTURES = {
    "Qwen3VLForConditionalGeneration": Qwen3Vl.read,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VlMoe.read,
}
