"""Tiny checkpoints of Qwen3.5 and Gemma 4 in their published form, and a load that strains their caches."""

import torch
import transformers

from bench.checkpoint import write_tokenizer
from tests.checkpoints import VOCAB, Reference, make_checkpoint, random_tokens
from tests.quantized import read_all, rewrite

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# Each has its name in transformers, changes to its usual text model, and its encoders.
FAMILIES = {
    "qwen3.5": (
        "Qwen3_5Moe",
        {"linear_num_key_heads": 2, "linear_num_value_heads": 6},
        {"vision_config": _TOWER | {"depth": 1, "num_heads": 2}},
    ),
    "gemma4": ("Gemma4", {}, {"vision_config": _TOWER | {"num_key_value_heads": 2}, "audio_config": _TOWER}),
}

CROWD = [[*random_tokens(150, seed % 2)[: 20 + 21 * seed], seed] for seed in range(7)] + [[1], [2], [3]]
CROWDED = {"num_gpu_blocks_override": 36, "max_num_batched_tokens": 64, "max_num_seqs": 10}
CROWDED["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}


def make_whole(parent, family, **changes):
    """Returns the whole checkpoint, and one of its text model alone."""
    name, options, towers = FAMILIES[family]
    text = make_checkpoint(parent / "text", f"{name}Text", **options | changes)
    model = Reference(text).model
    config = getattr(transformers, f"{name}Config")(text_config=model.config, tie_word_embeddings=False, **towers)
    whole = getattr(transformers, f"{name}ForConditionalGeneration")(config)
    whole.model.language_model, whole.lm_head = model.model, model.lm_head
    whole.save_pretrained(saved := parent / "saved")
    write_tokenizer(saved, VOCAB)
    tensors, layer = read_all(saved), "model.language_model.layers.1."
    if family == "qwen3.5":  # transformers has no MTP head, which is a layer with attention and a projection before it
        own = {key.replace(layer, "mtp.layers.0."): each.clone() for key, each in tensors.items() if layer in key}
        tensors |= own | {"mtp.fc.weight": torch.ones(64, 128)}
    return rewrite(saved, parent / "whole", tensors), text
