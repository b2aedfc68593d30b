"""Drafters for tiny checkpoints, and a look at what they draft."""

import json
import shutil
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file


def make_near_copy(target, folder, noise=0.15):
    """A draft model that often agrees with the target, and often does not."""
    shutil.copytree(target, folder, dirs_exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    for path in sorted(folder.glob("*.safetensors")):
        weights = load_file(path)
        for weight in (each for each in weights.values() if each.numel() > 1):
            weight += noise * weight.std() * torch.randn(weight.shape, generator=generator)
        save_file(weights, path, {"format": "pt"})
    return folder


def make_head(target, folder, draft_vocab=300, layers=None, **options):
    """A random EAGLE-3 head. `layers` has changes to the config of its layers."""
    served = json.loads((target / "config.json").read_text())
    served = served.get("text_config", served)
    hidden, vocab, generator = served["hidden_size"], served["vocab_size"], torch.Generator().manual_seed(0)
    layer = {"model_type": "llama", "vocab_size": vocab, "hidden_size": hidden, "intermediate_size": 80}
    layer |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    layer |= {"max_position_embeddings": 1024, "rms_norm_eps": 1e-6, "rope_theta": 10000} | (layers or {})
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer, "draft_vocab_size": draft_vocab}
    config |= {"eagle_aux_hidden_state_layer_ids": [0, 1], "norm_before_residual": True} | options
    queries, keys = (layer[name] * layer["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    count, inner = len(config["eagle_aux_hidden_state_layer_ids"]), layer["intermediate_size"]
    shapes = {"fc": (hidden, count * hidden), "lm_head": (draft_vocab, hidden), "embed_tokens": (vocab, hidden)}
    shapes |= {"norm": (hidden,), "layers.0.hidden_norm": (hidden,)}
    for index in range(layer["num_hidden_layers"]):
        inputs = hidden if index else 2 * hidden
        own = {"q_proj": (queries, inputs), "k_proj": (keys, inputs), "v_proj": (keys, inputs)}
        own = {f"self_attn.{name}": shape for name, shape in (own | {"o_proj": (hidden, queries)}).items()}
        own |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
        own |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
    weights = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        weights[f"{name}.weight"] = 1 + 0.2 * noise if len(shape) == 1 else 1.3 * noise / shape[1] ** 0.5
    if draft_vocab != vocab:
        weights["d2t"] = torch.randperm(vocab, generator=generator)[:draft_vocab].sort().values - torch.arange(
            draft_vocab
        )
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@contextmanager
def record_drafts(engine):
    """For each draft of an eager engine: the tokens before it, the drafter's logits, and its place in its step."""
    step, passes, seen = engine.executor._worker.model, engine.executor._worker.drafter.passes, []
    table, draw = step.state.table, passes.sample

    def draw_and_record(logits):
        draw(logits)
        for member, row in enumerate(step.state.batch.rows[: int(step.state.drafts.members)].tolist()):
            depth = int(table.num_drafted[row]) - 1
            tokens = table.tokens[row, : int(table.num_tokens[row]) + depth].tolist()
            seen.append((tokens, step.logits[member].float().cpu().clone(), depth))

    passes.sample = draw_and_record
    try:
        yield seen
    finally:
        del passes.sample
