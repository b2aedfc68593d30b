"""Times a monoserve process on the CPU, over HTTP, against transformers' `generate`, for one stream and for sixteen.

Both run in float32, greedily, on random prompts of the same length, and write the same number of tokens. A rate counts
the time for the prompts too. The two take turns, so that noise on the machine falls on both, and medians are shown.
"""

import argparse
import socket
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from bench.arguments import positive
from bench.client import FIRST_PROMPT_ID, Target, Workload
from bench.load import measure
from bench.server import InTheWay, Server, signals_as_interrupts

_STREAMS = (1, 16)
_START_TIMEOUT_S = 600


class _Transformers:
    """Its imports are not at the top, where every client process would load them."""

    def __init__(self, name: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        self._generate = (model := AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).generate
        self.vocab_size: int = model.config.vocab_size

    def output_rate(self, workload: Workload) -> float:
        import torch

        prompts = torch.randint(FIRST_PROMPT_ID, self.vocab_size, (workload.streams, workload.tokens_in))
        options = {"max_new_tokens": workload.tokens_out, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        started = time.monotonic()
        with torch.inference_mode():
            tokens = self._generate(prompts, attention_mask=torch.ones_like(prompts), repetition_penalty=1.0, **options)
        seconds = time.monotonic() - started
        if (written := tokens.shape[1] - workload.tokens_in) != workload.tokens_out:
            raise RuntimeError(f"asked transformers for {workload.tokens_out} tokens, but it wrote {written}")
        return workload.streams * workload.tokens_out / seconds


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _compare(target: Target, peer: _Transformers, workload: Workload, repeat: int) -> str:
    def rates(workload: Workload) -> tuple[float, float]:
        return measure(target, workload)["output_tokens_per_s"], peer.output_rate(workload)

    rates(replace(workload, tokens_out=min(workload.tokens_out, 4)))  # warm-up
    runs = []
    for _ in range(repeat):
        runs.append(rates(workload))
        print("monoserve {:.1f}, transformers {:.1f}".format(*runs[-1]), file=sys.stderr)
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    return f"monoserve {ours:.1f}, transformers {theirs:.1f} output tokens/s; ratio {ours / theirs:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(%(default)s)")
    parser.add_argument("--tokens-in", type=positive, default=128, help="(%(default)s)")
    parser.add_argument("--tokens-out", type=positive, default=64, help="(%(default)s)")
    parser.add_argument("--repeat", type=positive, default=5, help="timed runs of each (%(default)s)")
    args = parser.parse_args()
    port = _free_port()
    url = f"http://127.0.0.1:{port}/v1"
    command = [sys.executable, "-m", "monoserve", "serve", args.model, "--device", "cpu", "--port", str(port)]
    with signals_as_interrupts(), tempfile.NamedTemporaryFile("r", suffix=".log") as log:
        server = Server(command, url, Path(log.name))
        try:
            server.start(_START_TIMEOUT_S)
            peer = _Transformers(args.model)
            target = Target(url, server.model, {}, peer.vocab_size)
            for streams in _STREAMS:
                workload = Workload(streams, args.tokens_in, args.tokens_out, requests=streams)
                print(f"Batch of {streams}: {_compare(target, peer, workload, args.repeat)}", flush=True)
        except (InTheWay, RuntimeError) as error:
            sys.exit(f"{log.read()}{error}")
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
