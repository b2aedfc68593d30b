"""The helper process, which compiles each grammar in a forked child to test whether the server can afford it.

llguidance cannot be interrupted, and its own limits have gaps: a long chain of rules overflows the stack, and twenty
lines can take minutes and gigabytes. The helper has one thread and has finished its imports, so forking is safe and
fast.

The server passes the helper a socket for each trial. On that socket, the server sends one line with the `Limits` and
one with the grammar. The child answers with a line of JSON. If the child dies first, the helper sends its exit code
instead. A child exits as soon as the server closes its end of the socket, and so does the helper, so both die with the
server.
"""

import gc
import json
import os
import resource
import select
import signal
import socket
import threading
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from llguidance import LLTokenizer, grammar_from

from monoserve.core.heap import trim_heap
from monoserve.text.grammars.diagnose import relax_or_explain
from monoserve.text.grammars.inputs import INPUT, InputSource, translate
from monoserve.text.grammars.matchers import build, byte_vocabulary, growth_of, reason_of
from monoserve.text.grammars.probes import with_probes
from monoserve.text.grammars.schemas import ORIGIN, Origin

MAY_BE_GBNF = "may_be_gbnf"  # a key in a source; converting GBNF takes quadratic time, so the trial does it
HEADER_BYTES = 8  # the size of the length prefix of the vocabulary's description, which the server sends first
_STACK = 3 * 2**19  # less than the 2 MiB or more that a server thread has
_COPIES = 8  # several copies of a matcher are measured together, because memory is counted in whole pages
_WARM_UP = b'{"grammars": [{"json_schema": {"properties": {"a": {"type": "string", "format": "date"}}}}]}'


class Limits(NamedTuple):
    wall_s: float
    cpu_s: float  # 0 for no limit
    num_bytes: int
    niceness: int = 0


class TrialResult(NamedTuple):
    """The grammar that the server should compile, and the memory that it took in the trial."""

    text: str
    probed_text: str | None  # the second grammar, if there are sets
    peak_bytes: int  # during compilation
    kept_bytes: int
    lexer_bytes: int  # the part of `kept_bytes` that `growth_of` reports too
    copy_bytes: int  # for each copy of the matcher


class Unusable(Exception):
    """The grammar does not compile, for the reason given."""


def main() -> None:
    control = socket.socket(fileno=0)
    length = int.from_bytes(control.recv(HEADER_BYTES, socket.MSG_WAITALL))
    vocab_size, special = json.loads(control.recv(length, socket.MSG_WAITALL))
    vocabulary = byte_vocabulary(vocab_size, dict(special))
    _compile(json.loads(_WARM_UP), vocabulary)
    gc.disable()  # in a child, a collection would copy every page that it walks
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Undo the signal handling inherited from the server.
    for number in (signal.SIGALRM, signal.SIGPROF, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    children: dict[int, tuple[int, socket.socket]] = {}  # keyed by a pipe that closes when the child ends
    while True:
        for ready in select.select([0, *children], [], [])[0]:
            if ready in children:
                pid, connection = children.pop(ready)
                os.close(ready)
                with connection, suppress(OSError):
                    connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                continue
            if not (descriptors := socket.recv_fds(control, 1, 1)[1]):
                return
            connection, (ended, alive) = socket.socket(fileno=descriptors[0]), os.pipe()
            if not (pid := os.fork()):
                for other in (control, *(each for _, each in children.values())):
                    other.close()
                _run_child(connection, vocabulary)
            os.close(alive)
            children[ended] = pid, connection


def _run_child(connection: socket.socket, vocabulary: LLTokenizer) -> NoReturn:
    try:
        threading.stack_size(_STACK)
        threading.Thread(target=_answer, args=(connection, vocabulary)).start()
        watcher = select.poll()
        watcher.register(connection, select.POLLRDHUP)
        watcher.poll()
    finally:
        os._exit(1)


def _answer(connection: socket.socket, vocabulary: LLTokenizer) -> None:
    try:
        lines = connection.makefile("rb")
        if not select.select([connection], [], [], 0)[0]:
            # Warm up while idle: a new child's page faults take longer than a typical compilation.
            _compile(json.loads(_WARM_UP), vocabulary)
        limits, text = Limits(*json.loads(lines.readline())), lines.readline()
        with suppress(ValueError):  # a lower limit is already set
            resource.setrlimit(resource.RLIMIT_DATA, (_memory().data + limits.num_bytes,) * 2)
        os.nice(limits.niceness)
        signal.setitimer(signal.ITIMER_REAL, limits.wall_s)
        signal.setitimer(signal.ITIMER_PROF, limits.cpu_s)
        try:
            outcome: Any = _compile(json.loads(text), vocabulary)
        except Unusable as error:
            outcome = str(error)
        signal.setitimer(signal.ITIMER_REAL, 0)  # a signal would cut the answer short
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(json.dumps(outcome).encode() + b"\n")
    except MemoryError:
        os.abort()  # as Rust does
    finally:
        os._exit(1)


def _compile(grammar: dict[str, Any], vocabulary: LLTokenizer) -> TrialResult:
    sources = grammar["grammars"]
    for source in sources:
        convert(source, vocabulary)
    try:
        return _measure(sources, vocabulary)
    except Unusable:
        schemas = [source for source in sources if "json_schema" in source]
        for source in schemas:
            if reason := relax_or_explain(source["json_schema"], Origin(*source.get(ORIGIN, ()))):
                raise Unusable(reason) from None
        if not schemas:
            raise
    return _measure(sources, vocabulary)


def convert(source: dict[str, Any], vocabulary: LLTokenizer) -> None:
    """Turns a source that llguidance cannot read into its Lark, in place."""
    if source.pop(MAY_BE_GBNF, False):
        try:
            source["lark_grammar"] = grammar_from("grammar", source["lark_grammar"])
        except ValueError as error:
            raise Unusable(f"it is neither Lark nor GBNF: {error}"[:1000]) from None
    elif INPUT in source:
        tool_input = InputSource(*source.pop(INPUT))
        try:
            source["lark_grammar"] = translate(tool_input, vocabulary)
        except ValueError as error:
            raise Unusable(f"in the grammar of the tool {tool_input.tool!r}, {error}"[:1000]) from None


def _measure(sources: list[dict[str, Any]], vocabulary: LLTokenizer) -> TrialResult:
    probed = with_probes(sources)
    texts = [json.dumps({"grammars": each}) for each in (sources, probed) if each]
    trim_heap()
    before = _memory().private
    matchers = [build(vocabulary, text) for text in texts]
    if reasons := [reason_of(matcher) for matcher in matchers if matcher.is_error()]:
        raise Unusable(reasons[0])
    trim_heap()
    built = _memory()
    kept = max(built.private - before, 0)
    peak = max(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - built.shared - before, kept)
    copies = [matcher.deep_copy() for matcher in matchers * _COPIES]
    each_copy = max(_memory().private - built.private, 0) // _COPIES
    lexer_bytes = growth_of(*matchers).lexer_bytes
    del matchers, copies  # freeing them recurses too, and may overflow the stack
    return TrialResult(texts[0], texts[1] if probed else None, peak, kept, lexer_bytes, each_copy)


class _Memory(NamedTuple):
    private: int  # resident, and not backed by a file
    shared: int
    data: int  # what RLIMIT_DATA counts


def _memory() -> _Memory:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, _, _, data, _ = (int(pages) * resource.getpagesize() for pages in file.read().split())
    return _Memory(resident - shared, shared, data)
