"""Random adapters, written by peft, and peft as the reference for them."""

import functools
import json
import warnings

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import Reference

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LINEAR = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"


def make_adapter(folder, base, seed=0, stored=torch.float32, with_copies="auto", **options):
    options = {"r": 4, "lora_alpha": 6, "target_modules": LINEAR, "task_type": "CAUSAL_LM"} | options
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**options))
        torch.manual_seed(seed)
        for name, parameter in model.named_parameters():
            if ".lora_" in name:  # peft starts B at zero, which would hide its being skipped
                parameter.data = torch.randn_like(parameter).mul(0.13).to(stored)
        model.save_pretrained(folder, save_embedding_layers=with_copies)
    return folder


def edit_tensors(folder, change):
    """`change` takes the tensors by name, and returns those to store."""
    tensors = change({name: tensor.clone() for name, tensor in load_file(folder / TENSORS).items()})
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / TENSORS)


def write_adapter(folder, tensors, **config):
    folder.mkdir()
    save_file({f"base_model.model.{name}": tensor for name, tensor in tensors.items()}, folder / TENSORS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "task_type": "CAUSAL_LM"} | config))
    return folder


def serving(folders, **settings):
    """Settings for a model with these adapters, by name."""
    return {"enable_lora": True, "lora_modules": [f"{name}={path}" for name, path in folders.items()]} | settings


@functools.cache
def reference_for(base, adapter=None, dtype=torch.float32, device="cpu"):
    reference = Reference(base, dtype, device)
    if adapter:  # peft puts its layers into the model that it is given
        with warnings.catch_warnings(action="ignore"):
            peft.PeftModel.from_pretrained(reference.model, adapter, autocast_adapter_dtype=False)
    return reference


def assert_greedy(reference, prompt, tokens):
    """In one forward pass, where generating would take one for each token."""
    assert tokens
    assert reference.logprobs(prompt + tokens)[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens
