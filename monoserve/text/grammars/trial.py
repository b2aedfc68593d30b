"""Compiles a grammar in a short-lived process, to see whether the server can afford to.

llguidance cannot be interrupted, and its own limits have gaps: a long chain of rules overflows the stack, and twenty
lines can take minutes and gigabytes. This file is that process too, so it imports nothing of monoserve.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from

MAY_BE_GBNF = "may_be_gbnf"  # marks a source. Converting it takes quadratic time, so that is part of the trial
MAX_MEMORY = 2**30
_STACK = 3 * 2**19  # a thread of the server has 2 MiB or more


class Unusable(Exception):
    pass


@dataclass
class Tokens:
    """As llguidance wants to be told of a tokenizer."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing would need it


def build(vocabulary: LLTokenizer, text: bytes) -> LLMatcher:
    matcher = LLMatcher(vocabulary, text.decode(), log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # some faults only show here, and copies inherit the states that it builds
    return matcher


def try_out(text: bytes, vocab_size: int, special: dict[int, str], timeout_s: float) -> tuple[bytes, int]:
    """The text to compile, and the memory that takes. Raises Unusable or TimeoutError, but not for every fault."""
    command, pipe, answer = [sys.executable, "-P", __file__], subprocess.PIPE, b""
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError), child:
        child.stdin.write(json.dumps([vocab_size, special, timeout_s]).encode() + b"\n" + text + b"\n")
        child.stdin.flush()
        answer = child.stdout.read()
    if child.returncode == -signal.SIGALRM:
        raise TimeoutError
    if child.returncode == -signal.SIGSEGV:
        raise Unusable("its definitions refer to each other in too long a chain; simplify it")
    if child.returncode == -signal.SIGABRT:
        raise Unusable(f"compiling it takes over {MAX_MEMORY // 2**30} GiB of memory; simplify it")
    if child.returncode or not answer:
        raise RuntimeError(f"a grammar's trial ended with status {child.returncode}")
    size, _, text = answer.partition(b" ")
    if not size:
        raise Unusable(text.decode())
    return text, int(size)


def _main() -> None:
    vocab_size, special, timeout_s = json.loads(sys.stdin.buffer.readline())
    grammar = json.loads(sys.stdin.buffer.readline())
    # Every byte, and the special tokens at their own ids, which a grammar may name.
    tokens = [special.get(str(token), "").encode() for token in range(vocab_size)] + [bytes([i]) for i in range(256)]
    ids = list(map(int, special))
    vocabulary = LLTokenizer(TokenizerWrapper(Tokens(tokens, ids, ids[0])), slices=[])

    def compile_it() -> None:
        try:
            sys.stdout.buffer.write(_measure(grammar, vocabulary))
            sys.stdout.flush()
        finally:
            os._exit(0)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, timeout_s)
    threading.stack_size(_STACK)
    threading.Thread(target=compile_it).start()
    sys.stdin.buffer.read()  # it ends early only if the server has died
    os._exit(1)


def _measure(grammar: dict[str, Any], vocabulary: LLTokenizer) -> bytes:
    for source in grammar["grammars"]:
        if source.pop(MAY_BE_GBNF, False):
            try:
                source["lark_grammar"] = grammar_from("grammar", source["lark_grammar"])
            except ValueError as error:
                return f" it is neither Lark nor GBNF: {error}"[:1000].encode()
    text, before = json.dumps(grammar).encode(), _resident()
    matcher = build(vocabulary, text)
    size = max(_resident() - before, 0)
    del matcher  # freeing it recurses too
    return b"%d %b" % (size, text)


def _resident() -> int:
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * resource.getpagesize()


if __name__ == "__main__":
    _main()
