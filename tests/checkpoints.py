"""Tiny random checkpoints, written by transformers, and transformers as the reference for them."""

import json
from threading import Lock, get_ident

import tokenizers
import torch
import transformers

from bench.checkpoint import write_tokenizer

VOCAB = 400
EOS = VOCAB - 1
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.4, "residual_multiplier": 0.6, "logits_scaling": 1.5}
QWEN35 = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rms_norm_eps": 1e-4,  # a first token's output can be near zero, and the norm would then magnify its rounding
}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 40,
    "final_logit_softcapping": 5.0,
}
USUAL = {
    "Qwen3_5Text": QWEN35,
    "Qwen3_5MoeText": QWEN35
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 56},
    "Granite": GRANITE,
    "GraniteMoeHybrid": {
        **GRANITE,
        "num_local_experts": 0,
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 80,
    },
    "Ministral3": {
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 5000.0,
            "factor": 32.0,
            "original_max_position_embeddings": 32,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "Qwen3Moe": {"num_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "norm_topk_prob": True},
    # Each kind of attention meets both kinds of feed-forward.
    "Llama4Text": {
        "head_dim": 32,
        "num_hidden_layers": 4,
        "no_rope_layers": [1, 0, 0, 1],
        "attention_chunk_size": 40,
        "floor_scale": 24,
        "attn_scale": 0.4,
        "interleave_moe_layer_step": 2,
        "num_local_experts": 4,
        "intermediate_size": 48,
        "intermediate_size_mlp": 96,
    },
    "Mixtral": {"num_local_experts": 4},
    # The matrices are square, as in the real model, so a transpose that is left out breaks no shape.
    "GptOss": {
        "head_dim": 32,
        "intermediate_size": 64,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "sliding_window": 40,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 5000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 256,
            "truncate": False,
        },
    },
    "Gemma3Text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "tie_word_embeddings": True,
        "num_hidden_layers": 3,
        "sliding_window": 40,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    # No published Gemma 4 has all of these at once. Three sliding layers and a full one store KV, and two share it.
    "Gemma4Text": GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": VOCAB,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 48,
    },
    "Gemma4UnifiedText": GEMMA4 | {"layer_types": ["sliding_attention", "full_attention"]},
}


def make_checkpoint(folder, architecture="Llama", stored=torch.float32, seed=0, **overrides):
    sizes = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    sizes |= {"bos_token_id": None, "eos_token_id": EOS, "tie_word_embeddings": False}
    torch.manual_seed(seed)
    config = getattr(transformers, f"{architecture}Config")(**sizes | USUAL.get(architecture, {}) | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # transformers starts norms at one and biases at zero, which would hide their being skipped.
    for name, parameter in model.named_parameters():
        spread = 0.2 if parameter.dim() == 1 else 1.3 / parameter.shape[-1] ** 0.5
        adds_one = architecture.startswith(("Gemma", "Qwen3_5")) and "linear_attn" not in name
        parameter.data.normal_(1 if name.endswith("norm.weight") and not adds_one else 0, spread)
        if name.endswith("A_log"):  # a state that forgot within a few tokens would hide a wrong snapshot
            parameter.data -= 4
        elif architecture.startswith("Qwen3_5") and name.endswith("q_norm.weight"):
            parameter.data += 2  # or its few, gated attention layers would add little, and hide an error in the KV
        elif name.endswith("sinks"):  # they then take a good share of the softmax even on a long context
            parameter.data.normal_(4, 2)
        elif name.endswith("gate_up_proj_bias"):  # some values then pass the limits of the clamped gate
            parameter.data[:, :8] *= 60
    if architecture.startswith("Gemma4"):
        _give_gemma_4_its_gains(model)
    model.to(stored).save_pretrained(folder, max_shard_size="150KB")
    write_tokenizer(folder, VOCAB)
    return folder


def _give_gemma_4_its_gains(model):
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and not name.endswith("bias"):
            parameter.data += 1
        if "k_norm" in name:  # nothing else scales the scores
            parameter.data /= len(parameter) ** 0.5
    for index, layer in enumerate(model.model.layers):  # a buffer, which training leaves as it is
        layer.layer_scalar.fill_(0.6 + 0.1 * index)


def write_sentencepiece(folder):
    """Writes a tokenizer like Llama 2's: it adds a BOS and a space in front, and falls back to bytes."""
    spellings = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b", "ab"]
    vocab, merges = {text: i for i, text in enumerate(spellings)}, [("▁", "a"), ("▁", "b"), ("a", "b")]
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.add_special_tokens(spellings[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for message in messages %}{{ message.content + greeting }}{% endfor %}"
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def edit_json(path, **changes):
    """Changes keys of a JSON file. A value of ... removes its key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def random_tokens(count, seed=0, vocab=EOS):
    return torch.randint(vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


class Reference:
    def __init__(self, name, dtype=torch.float32, device="cpu"):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        self._lock = Lock()

    @torch.no_grad()
    def logprobs(self, tokens):
        """Returns the logprobs of the token after each position, as [position, vocabulary]."""
        return self.model(torch.tensor([tokens], device=self.model.device)).logits[0].float().log_softmax(-1).cpu()

    @torch.no_grad()
    def hidden_states(self, tokens):
        """Returns [token, layer id, hidden size]. The last entry is before the final norm, unlike transformers'."""
        inner = self.model.model
        with self._lock:  # hooks see every thread's calls
            taken = []
            hook = inner.norm.register_forward_pre_hook(lambda _, inputs: taken.append((get_ident(), inputs[0])))
            states = inner(torch.tensor([tokens]), output_hidden_states=True).hidden_states
            hook.remove()
        return torch.stack([*states[:-1], dict(taken)[get_ident()]], dim=2)[0]

    def score(self, tokens):
        """Returns the logprob of each token except the first."""
        return self.logprobs(tokens)[range(len(tokens) - 1), tokens[1:]]

    def greedy(self, prompt, count, **options):
        ids = torch.tensor([prompt], device=self.model.device)
        options = {"eos_token_id": None, "pad_token_id": 0, "attention_mask": torch.ones_like(ids)} | options
        return self.model.generate(ids, max_new_tokens=count, do_sample=False, **options)[0, len(prompt) :].tolist()
