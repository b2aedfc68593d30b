"""An ordinary GRPO script but for its first line. It runs in the clients' environment, and prints what TRL found."""

import monoserve.as_vllm  # noqa: F401, I001

import json
import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation.vllm_client import VLLMClient

folder, lora_rank, options = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
probes = []

# TRL refuses to send weights from a CPU. Its checks of the server still run, and the weights then travel over gloo.
check = VLLMClient._check_weight_transfer
VLLMClient._check_weight_transfer = lambda client, _: check(client, "cuda")


class Probe(TrainerCallback):
    """Scores one text before each step, to show how far stale weights would be off."""

    @torch.no_grad()
    def on_step_begin(self, args, state, control, model, processing_class, **_):
        ids = processing_class("The sea is wide, and the boats are small.", return_tensors="pt").input_ids
        probes.append(model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]))


def count_letters(completions, **_):
    return [float(len(completion[0]["content"])) for completion in completions]


settings = {"max_steps": 3, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 12}
settings |= {"temperature": 1.2, "use_cpu": True, "bf16": False, "model_init_kwargs": {"dtype": "float32"}}
settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "gradient_checkpointing": False}
trainer = GRPOTrainer(
    folder,
    count_letters,
    GRPOConfig("out", use_vllm=True, **settings, **options),
    Dataset.from_list([{"prompt": [{"role": "user", "content": f"Describe {it}."}]} for it in ("rain", "owls", "tea")]),
    callbacks=[Probe()],
    peft_config=LoraConfig(r=lora_rank, target_modules="all-linear") if lora_rank else None,
)
trainer.train()
differences = [entry["sampling/sampling_logp_difference/max"] for entry in trainer.state.log_history[:-1]]
moves = torch.stack(probes).diff(dim=0).abs().amax((1, 2)).tolist()
print(json.dumps({"differences": differences, "moves": moves}))
