"""Runs the benchmark that the first argument names. Only that benchmark's module is imported."""

import argparse
import importlib
import sys

from bench.harness.servers import InTheWay, signals_as_interrupts

# Each module has `main(parser, arguments)`, which returns an exit status, or None for success.
COMMANDS = {
    "checkpoint": ("checkpoint", "Write a checkpoint of random weights in a real model's shape"),
    "adapters": ("adapters", "Write random LoRA adapters for such a checkpoint"),
    "compare": ("compare.command", "Run the speed table against several server commands"),
    "load": ("serving.load", "Run the table's workloads against a server that is already up"),
    "offline": ("compare.offline", "Run the agents' workloads through monoserve's or vLLM's LLM class"),
    "streams": ("compare.streams", "Run many streams through monoserve's or vLLM's AsyncLLM"),
    "cpu": ("serving.cpu", "Compare monoserve with transformers on a CPU"),
    "features": ("serving.features", "Time experts, FP8, adapters and weight offload"),
    "speculation": ("serving.speculation", "Time speculative decoding on random weights"),
    "acceptance": ("serving.acceptance", "Count accepted draft tokens with real models"),
    "controls": ("serving.controls", "Time sleep, wake and profiling"),
    "pair": ("serving.pair", "Time a prefill and a decode server against one server"),
    "pipeline": ("serving.pipeline", "Time two stages on a CPU, and the handing of plans to other ranks"),
    "contexts": ("serving.contexts", "Count the long contexts that a running server's KV pool holds"),
    "connectors": ("serving.connectors", "Time servers with each connector against servers without"),
    "apis": ("serving.apis", "Time chat, Responses and Messages against completions"),
    "grammar": ("serving.grammar", "Time requests under a JSON schema against plain requests"),
    "responsive": ("serving.responsive", "Time /health and a stream beside one heavy request"),
    "images": ("serving.images", "Time requests with images on servers that are up"),
    "step": ("engine.step", "Time whole steps, and each kernel's part in them"),
    "share": ("engine.share", "Time one rank's share of a model, without its collectives"),
    "kernels": ("engine.kernels", "Time each kernel alone, against the roofline"),
    "delta": ("engine.delta_net", "Time a gated delta net layer, and other tile sizes for its kernels"),
    "accuracy": ("engine.accuracy", "Measure the logprob error of shared prefixes, with real weights"),
    "experts": ("engine.experts", "Count the distinct experts that a layer reads in a step"),
    "soak": ("soak.command", "Check servers under overload and faults"),
    "scaling": ("soak.scaling", "Check the host's cost at ten times the load"),
}


def main(arguments: list[str]) -> int:
    listing = "\n".join(f"  {name:<13}{summary}" for name, (_, summary) in COMMANDS.items())
    description = f"`python -m bench NAME --help` describes each of these:\n\n{listing}"
    chooser = _parser("python -m bench", description)
    chooser.add_argument("name", nargs="?", choices=COMMANDS, metavar="NAME", help="followed by its own arguments")
    if (name := chooser.parse_args(arguments[:1]).name) is None:
        chooser.print_help()
        return 0
    module = importlib.import_module(f"bench.{COMMANDS[name][0]}")
    try:
        with signals_as_interrupts():
            return module.main(_parser(f"python -m bench {name}", module.__doc__), arguments[1:]) or 0
    except InTheWay as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _parser(command: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(command, None, description, formatter_class=argparse.RawDescriptionHelpFormatter)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
