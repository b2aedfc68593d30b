"""EAGLE-3 from end to end, small enough for a CPU: extract hidden states, train a head on them, and serve with it.

Run it with a Python that has `speculators`, such as the one that `make interop` installs:

    .venv-interop/bin/python examples/eagle3.py /tmp/head --monoserve .venv/bin/monoserve
"""

import argparse
import itertools
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.data import CollateFn
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution
from transformers import AutoConfig, LlamaConfig, PretrainedConfig

DEPTH = 3
BATCH = 2
LEARNING_RATE = 1e-3
QUESTIONS = [
    "Explain {} to a child.",
    "Why should anyone care about {}?",
    "Give me three facts about {}.",
    "How can I start learning about {}?",
    "Write a short story about {}.",
    "What do people get wrong about {}?",
    "Describe the history of {}.",
    "Write an email to a friend about {}.",
]
TRAINING_TOPICS = """volcanoes, chess, coffee, electricity, gardening, jazz, vaccines, databases, whales, democracy,
cycling, the Moon, poetry, banking, bread, robots, deserts, sleep, football, algebra, railways, painting, recycling,
ancient Egypt, friendship, the internet, forests, cinema, nutrition, bridges, languages, the weather"""
HELD_OUT_TOPICS = "glaciers, photography, honeybees, taxes, sailing, libraries, gravity, tea"

Answer = dict[str, Any]
Sample = dict[str, torch.Tensor]


def make_prompts(topics: str, count: int) -> list[str]:
    prompts = [question.format(topic.strip()) for topic in topics.split(",") for question in QUESTIONS]
    if not 0 < count <= len(prompts):
        sys.exit(f"Ask for 1 to {len(prompts)} prompts, not {count}.")
    return random.Random(0).sample(prompts, count)


@contextmanager
def serve(args: argparse.Namespace, *flags: str) -> Iterator[str]:
    """Yields the server's URL."""
    # In half precision, verifying several tokens in one pass rounds differently enough to change a greedy choice.
    command = [args.monoserve, "serve", args.model, "--port=0", "--dtype=float32", f"--device={args.device}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            urls = (found[1] for line in process.stdout if (found := re.search(r"(http://\S+)/v1", line)))
            yield next(urls, None) or sys.exit("The server did not start.")
        finally:
            process.terminate()


def ask(url: str, prompts: list[str], **fields: Any) -> list[Answer]:
    def ask_one(prompt: str) -> Answer:
        # A saved request takes nothing from the prefix cache, so a short system prompt replaces the template's long
        # one.
        messages = [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": prompt}]
        body = json.dumps({"messages": messages, "temperature": 0, "return_token_ids": True} | fields).encode()
        request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    with ThreadPoolExecutor(64) as pool:
        return list(pool.map(ask_one, prompts))


def tokens_of(answers: list[Answer]) -> list[list[int]]:
    return [answer["choices"][0]["token_ids"] for answer in answers]


def load_sample(answer: Answer) -> Sample:
    saved = load_file(answer["kv_transfer_params"]["hidden_states_path"])
    states, positions = saved["hidden_states"], torch.arange(len(saved["token_ids"]))
    return {
        "input_ids": saved["token_ids"],
        "hidden_states": states[:, :-1].flatten(1),
        "verifier_last_hidden_states": states[:, -1],
        "loss_mask": positions >= len(answer["prompt_token_ids"]),
        "position_ids": positions,
        "lengths": torch.tensor([len(positions)]),
    }


def make_head(
    args: argparse.Namespace, target: PretrainedConfig, layers: list[int], counts: Counter[int]
) -> Eagle3DraftModel:
    shared = ["vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps"]
    shared += ["max_position_embeddings", "rope_parameters"]
    sizes = {name: getattr(target, name) for name in shared if hasattr(target, name)}
    d2t, t2d = build_vocab_mappings_from_distribution(counts, args.draft_vocab_size, target.vocab_size)
    return Eagle3DraftModel.from_training_args(
        LlamaConfig(**sizes, num_hidden_layers=1, intermediate_size=target.hidden_size),
        t2d=t2d,
        d2t=d2t,
        verifier_name_or_path=args.model,
        target_layer_ids=layers,
        draft_vocab_size=args.draft_vocab_size,
        ttt_steps=DEPTH,
        norm_before_residual=True,
        fc_norm=True,
        norm_output=True,
        draft_attn_impl="sdpa",  # the default, flex attention, has no backward pass on a CPU
    )


def train(head: Eagle3DraftModel, samples: list[Sample], epochs: int) -> None:
    """Trains the head. `speculators train` needs an accelerator, so this loop replaces it."""
    weights = [weight for weight in head.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    starts = range(0, len(samples), BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, epochs * len(starts), pct_start=0.1, anneal_strategy="linear", cycle_momentum=False
    )
    loss_config = resolve_loss_config("kl_div", "eager")  # the fused one is a Triton kernel
    for epoch in range(epochs):
        order, total = random.Random(epoch).sample(samples, len(samples)), 0.0
        for start in starts:
            chosen = [shift_batch(sample) for sample in order[start : start + BATCH]]
            length = sum(len(sample["input_ids"]) for sample in chosen)
            batch = CollateFn(length, head.hidden_size, dtype=torch.float32)(chosen)
            _, loss, _ = head(**batch, ttt_steps=DEPTH, loss_config=loss_config)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            total += loss.item()
        print(f"  epoch {epoch + 1}: loss {total / len(starts):.2f}", flush=True)


def read_acceptance(url: str) -> list[float]:
    """Returns, for each position, the share of the drafts that were accepted at least that far."""
    with urllib.request.urlopen(f"{url}/metrics") as response:
        metrics = response.read().decode()

    def count(name: str, label: str = "") -> float:
        [value] = re.findall(rf"^vllm:spec_decode_num_{name}_total{{.*{label}.*}} (\S+)$", metrics, re.MULTILINE)
        return float(value)

    drafts, drafted, accepted = map(count, ["drafts", "draft_tokens", "accepted_tokens"])
    print(f"{drafts:.0f} drafts held {drafted:.0f} tokens, of which {accepted:.0f} were accepted.")
    return [count("accepted_tokens_per_pos", f'position="{position}"') / drafts for position in range(DEPTH)]


def replay_acceptance(guess: Callable[[int], int], outputs: list[list[int]]) -> list[float]:
    """Returns the acceptance by position of a drafter that guesses from the last token alone.

    The replay steps as the server does. Scoring every token would overstate it, since drafts begin after a rejection.
    """
    runs = []
    for tokens in outputs:
        last = 0
        while last + 1 < len(tokens):
            pairs = itertools.pairwise(tokens[last : last + DEPTH + 1])
            runs.append(len(list(itertools.takewhile(lambda pair: guess(pair[0]) == pair[1], pairs))))
            last += runs[-1] + 1
    return [sum(run > position for run in runs) / len(runs) for position in range(DEPTH)]


def baselines(taught: list[list[int]], held_out: list[list[int]]) -> dict[str, list[float]]:
    [(commonest, _)] = Counter(itertools.chain(*taught)).most_common(1)
    followers: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for token, follower in itertools.chain(*map(itertools.pairwise, taught)):
        followers[token][follower] += 1
    bigrams = {token: counts.most_common(1)[0][0] for token, counts in followers.items()}
    return {
        "commonest bigram": replay_acceptance(lambda token: bigrams.get(token, commonest), held_out),
        "commonest token": replay_acceptance(lambda _: commonest, held_out),
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("head", type=Path, help="the folder to save the head in")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the target")
    parser.add_argument("--monoserve", default="monoserve", help="the server's command")
    parser.add_argument("--device", default="cpu", help="the server's device; training is on the CPU")
    parser.add_argument("--prompts", type=int, default=256, help="how many answers to train on")
    parser.add_argument("--held-out", type=int, default=24, help="how many answers to measure on, about other topics")
    parser.add_argument("--max-tokens", type=int, default=64, help="the most tokens in each answer")
    parser.add_argument("--epochs", type=int, default=5, help="passes over the answers")
    parser.add_argument("--draft-vocab-size", type=int, default=2048, help="how many tokens the head can propose")
    args = parser.parse_args()
    if not shutil.which(args.monoserve):
        parser.error(f"there is no command {args.monoserve}; give its path with --monoserve")
    return args


def main() -> None:
    args, began = parse_arguments(), time.monotonic()
    prompts, held_out = make_prompts(TRAINING_TOPICS, args.prompts), make_prompts(HELD_OUT_TOPICS, args.held_out)
    target = AutoConfig.from_pretrained(args.model)
    last = target.num_hidden_layers
    layers = [2, last // 2, last - 3]

    def say(text: str) -> None:
        print(f"[{time.monotonic() - began:3.0f} s] {text}", flush=True)

    say(f"Answering {len(prompts)} prompts, and saving the states after layers {layers}.")
    # The head never sees the last layer. Training makes the target's logits from it.
    extracted = "--hidden-states-layers=" + ",".join(map(str, [*layers, last]))
    with tempfile.TemporaryDirectory() as states, serve(args, f"--hidden-states-dir={states}", extracted) as url:
        answers = ask(url, prompts, max_tokens=args.max_tokens, kv_transfer_params={"include_output_tokens": True})
        samples, taught = list(map(load_sample, answers)), tokens_of(answers)
        unsaved = {"save_hidden_states": False}
        plain = tokens_of(ask(url, held_out, max_tokens=args.max_tokens, kv_transfer_params=unsaved))

    counts = Counter(itertools.chain(*taught))
    say(f"Training on {counts.total()} generated tokens.")
    torch.manual_seed(0)
    head = make_head(args, target, layers, counts)
    train(head, samples, args.epochs)
    head.save_pretrained(args.head)

    say(f"Answering {len(held_out)} held-out prompts with the head in {args.head}.")
    config = {"method": "eagle3", "model": str(args.head), "num_speculative_tokens": DEPTH, "adaptive": False}
    with serve(args, f"--speculative-config={json.dumps(config)}") as url:
        drafted = tokens_of(ask(url, held_out, max_tokens=args.max_tokens))
        rows = {"EAGLE-3 head": read_acceptance(url)} | baselines(taught, plain)

    print(f"{'Accepted at position':20}", *(f"{position:6}" for position in range(DEPTH)), " Tokens a step")
    for name, shares in rows.items():
        print(f"{name:20}", *(f"{share:6.1%}" for share in shares), f"{1 + sum(shares):14.2f}")
    same = sum(ours == theirs for ours, theirs in zip(drafted, plain, strict=True))
    say(f"{same} of {len(plain)} answers are the same as without the head.")
    sys.exit(same < len(plain))


if __name__ == "__main__":
    main()
