"""The decoder of Idefics3 and SmolVLM, which is a Llama."""

from pathlib import Path

from monoserve.core.errors import StartupError
from monoserve.core.settings import Count
from monoserve.models.families.llama import Llama
from monoserve.models.raw_config import RawConfig


class Idefics3(Llama, frozen=True, kw_only=True):
    # transformers 4 saved only the values of a text_config that differ from these.
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6


def read(raw: RawConfig, path: Path) -> Idefics3:
    if (kind := raw.get("text_model_type", "llama")) != "llama":
        raise StartupError(f"the text_config of {path} is a {kind}, and must be a llama")
    return Idefics3.read(raw, path)


ARCHITECTURES = {"Idefics3ForConditionalGeneration": read, "SmolVLMForConditionalGeneration": read}
