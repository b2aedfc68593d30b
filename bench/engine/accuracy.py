"""Measures the logprob error of requests that share prefixes, with real weights, against transformers in float32.

  python -m bench accuracy HuggingFaceTB/SmolLM2-135M-Instruct docs/architecture.md

Prompts are cut from the text. Each of two system prompts has three tasks, with eight samples each. The samples of one
system prompt come as `n`, and those of the other as separate requests. Replies differ in length, so members leave.
With --settings, a small `max_num_seqs` makes them join late, and a small `num_gpu_blocks_override` preempts them.

The bound is twice the error of transformers in the same type. The command fails if that is exceeded.
"""

import argparse
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from bench.harness.arguments import positive
from monoserve import LLM, SamplingParams
from monoserve.core.plan import Plan

_SYSTEMS, _TASKS, _SAMPLES = 2, 3, 8


def _grow_tree(tokens: list[int], args: argparse.Namespace) -> list[tuple[list[int], SamplingParams]]:
    rng, jobs = random.Random(args.seed), []

    def passage(length: int) -> list[int]:
        return tokens[(start := rng.randrange(len(tokens) - length)) : start + length]

    for number in range(_SYSTEMS):
        system, n = passage(args.system), 1 if number else _SAMPLES
        for _ in range(_TASKS):
            prompt = system + passage(args.task)
            for _ in range(_SAMPLES // n):
                length, seed = rng.randint(args.reply // 2, args.reply), rng.getrandbits(32)
                params = SamplingParams(n=n, temperature=0.8, seed=seed, max_tokens=length, ignore_eos=True, logprobs=0)
                jobs.append((prompt, params))
    rng.shuffle(jobs)
    return jobs


@torch.no_grad()
def _score(name: str, dtype: torch.dtype, device: torch.device, texts: Sequence[tuple[list[int], list[int]]]) -> Tensor:
    """Returns transformers' logprob of each token of each reply."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model, scores = model.to(device), []
    for prompt, reply in texts:
        logits = model(torch.tensor([prompt + reply[:-1]], device=device), logits_to_keep=len(reply)).logits[0]
        scores.append(logits.float().log_softmax(-1)[range(len(reply)), reply].cpu())
    return torch.cat(scores)


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    add = parser.add_argument
    add("model")
    add("text", type=Path, help="a file")
    for name, default in (("system", 2000), ("task", 600), ("reply", 128)):
        add(f"--{name}", type=positive, default=default, help="tokens (%(default)s)")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--seed", type=int, default=0)
    add("--settings", type=json.loads, default={}, metavar="JSON", help="keyword arguments for LLM")
    args = parser.parse_args(arguments)
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    with LLM(args.model, dtype=args.dtype, **args.settings) as llm:
        model, shares = llm._engine_thread.model, []
        if len(tokens := model.tokenizer.encode(args.text.read_text(), False)) <= max(args.system, args.task):
            parser.error(f"{args.text} has only {len(tokens)} tokens")
        engine, jobs = model.engine, _grow_tree(tokens, args)
        launch = engine.launch

        def counting(plan: Plan) -> Any:
            shares.append(bool(plan.shared))
            return launch(plan)

        engine.launch = counting  # type: ignore[method-assign]
        outputs = llm.generate([{"prompt_token_ids": p} for p, _ in jobs], [each for _, each in jobs], use_tqdm=False)
        device, preemptions = engine.executor.device, engine.scheduler.table.num_preemptions
    choices = [(prompt, choice) for (prompt, _), output in zip(jobs, outputs, strict=True) for choice in output.outputs]
    ours = [top[t].logprob for _, each in choices for t, top in zip(each.token_ids, each.logprobs or (), strict=True)]
    texts = [(prompt, list(choice.token_ids)) for prompt, choice in choices]
    exact, peer = (_score(args.model, each, device, texts) for each in (torch.float32, getattr(torch, args.dtype)))
    our_errors, peer_errors = (torch.tensor(ours) - exact).abs(), (peer - exact).abs()
    print(f"{len(ours)} tokens in {len(shares)} steps, {sum(shares)} with shared runs; {preemptions} preemptions")
    for name, errors in (("monoserve", our_errors), ("transformers", peer_errors)):
        print(f"{name}: mean error {errors.mean():.4f}, largest {errors.max():.4f}")
    return int(bool(our_errors.mean() > 2 * peer_errors.mean() or our_errors.max() > 2 * peer_errors.max()))
