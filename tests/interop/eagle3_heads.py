"""Runs beside `speculators`: makes random EAGLE-3 heads, and saves what its model drafts with any head.

The one argument is a torch file of `test_eagle3.ask_speculators`. Each head's folder gains a `drafts.pt`.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.train.cli import create_transformer_layer_config
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution


def make_head(folder, target, kind="llama", layers=1, window=None, sizes=None, embeddings="copied", **options):
    full_attention = [] if window else list(range(layers))
    config = create_transformer_layer_config(target, layers, kind, "silu", window, full_attention)
    config.update(sizes or {})
    options = {"draft_vocab_size": 150, "norm_before_residual": False, "target_layer_ids": [0, 1, 2]} | options
    stored = options.pop("stored", torch.float32)
    torch.manual_seed(0)
    counts = dict(enumerate(torch.randperm(config.vocab_size).tolist()))
    d2t, t2d = build_vocab_mappings_from_distribution(counts, options["draft_vocab_size"], config.vocab_size)
    options |= {"verifier_name_or_path": target, "ttt_steps": 3, "embed_requires_grad": embeddings == "own"}
    head = Eagle3DraftModel.from_training_args(config, t2d, d2t, **options)
    # Norms start at one and lm_head as the target's, which would hide a skipped norm or the wrong lm_head.
    for name, weight in head.named_parameters():
        if weight.requires_grad or name == "lm_head.weight":
            spread = 0.2 if weight.dim() == 1 else 1.3 / weight.shape[-1] ** 0.5
            weight.data.normal_(1 if weight.dim() == 1 and name.endswith("weight") else 0, spread)
    head.to(stored).save_pretrained(folder)
    if embeddings == "absent":
        weights = load_file(folder / "model.safetensors")
        del weights["embed_tokens.weight"]
        save_file(weights, folder / "model.safetensors", {"format": "pt"})


def load_head(folder):
    config = Eagle3SpeculatorConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    head = Eagle3DraftModel.from_pretrained(folder, config=config, dtype=torch.float32)
    if "embed_tokens.weight" not in load_file(folder / "model.safetensors"):
        # It takes the target's only if its own has a NaN, but loading leaves it as whatever the memory held.
        head.embed_tokens.weight.fill_(torch.nan)
        head.load_verifier_weights()
    return head


@torch.no_grad()
def draft(head, tokens, states, depth):
    """Logits over the target's vocabulary for the token after `tokens`, whose last `depth` are drafts.

    Training's step `depth` at a row is fed the tokens that follow the row, so the drafts go there.
    """
    known = len(tokens) - depth - 1
    features = torch.cat([states[:known, head.target_layer_ids].flatten(1), torch.zeros(depth, head.fc.in_features)])
    ids, caught = torch.tensor([tokens[1:]]), []
    with head.lm_head.register_forward_hook(lambda _module, _inputs, logits: caught.append(logits)):
        head(features[None], ids, document_ids=torch.zeros_like(ids), ttt_steps=depth + 1)
    logits = torch.full([head.verifier_vocab_size], -torch.inf)
    logits[head.t2d if head.use_draft_vocab else ...] = caught[depth][0, known - 1]
    return logits


def draft_everywhere(head, texts, depths):
    """By (tokens, depth), for a greedy draft from each generated token: which ones begin a step is not known here."""
    found = {}
    for text in texts:
        for end in range(len(text["prompt"]) + 1, len(text["tokens"]) + 1):
            tokens = tuple(text["tokens"][:end])
            for depth in range(depths):
                found[tokens, depth] = logits = draft(head, tokens, text["states"], depth)
                tokens += (int(logits.argmax()),)
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other make small passes far slower
    job = torch.load(sys.argv[1])
    for name, variant in job["heads"].items():
        if variant is not None:
            make_head(Path(name), job["target"], **variant)
        torch.save(draft_everywhere(load_head(Path(name)), job["texts"], job["depths"]), Path(name, "drafts.pt"))
