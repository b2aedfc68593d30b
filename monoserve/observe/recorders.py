"""The torch and CUDA profilers. This module is imported only when the first profile starts."""

import gzip
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch

from monoserve.core.errors import ProfileFailed, WrongState
from monoserve.core.private_files import make_private_folder, open_private
from monoserve.observe import labels
from monoserve.observe.profile_options import ProfileOptions, ProfilerConfig
from monoserve.observe.trace import Trace, as_table
from monoserve.ranks.answering import in_line
from monoserve.ranks.others import OtherRanks

_TEARDOWN_S = 0.05
_EXPORT = "export.json"
_PROBE_BYTES = 2**16


class Recorder(Protocol):
    def begin(self) -> None: ...

    def label(self, name: str) -> AbstractContextManager[object]: ...

    def end(self) -> None:
        """Stops recording. Call it on the thread that called `begin`."""

    def export(self) -> None:
        """Exports the recording. Like `end`, it holds the GIL throughout."""

    def write(self) -> dict[str, Any]:
        """Writes the files, on any thread, and returns a dict with `trace` and `summary`."""


def make_recorder(config: ProfilerConfig, options: ProfileOptions, on_gpu: bool, others: OtherRanks) -> Recorder:
    own = _recorder_of(0, config, options, on_gpu)
    return _AllRanks(own, config, options, others) if others.count else own


def _recorder_of(rank: int, config: ProfilerConfig, options: ProfileOptions, on_gpu: bool) -> Recorder:
    return _CudaRecorder() if config.profiler == "cuda" else _TorchRecorder(config, options, on_gpu, rank)


class _AllRanks:
    """Has every rank record the same steps. Each writes a trace of its own, on its own machine."""

    def __init__(self, own: Recorder, config: ProfilerConfig, options: ProfileOptions, others: OtherRanks) -> None:
        self._own, self._config, self._options, self._others = own, config, options, others

    def begin(self) -> None:
        self._own.begin()
        self._begun = self._others.call("recorder.begin", self._config, self._options)

    def label(self, name: str) -> AbstractContextManager[object]:
        return self._own.label(name)

    def end(self) -> None:
        self._others.tell("recorder.end")
        self._own.end()

    def export(self) -> None:
        self._traces = self._others.call("recorder.write", returns=str | None)
        self._own.export()

    def write(self) -> dict[str, Any]:
        written = self._own.write()
        self._begun.result()
        return written | {"traces": [written["trace"], *self._traces.result()]}


class RankRecorder:
    """The recorder of a rank other than 0."""

    def __init__(self, rank: int, on_gpu: bool, synchronize: Callable[[], None]) -> None:
        self._rank, self._on_gpu, self._synchronize = rank, on_gpu, synchronize
        self._recorder: Recorder | None = None

    @in_line
    def begin(self, config: ProfilerConfig, options: ProfileOptions) -> None:
        self._recorder = None
        self._synchronize()
        (recorder := _recorder_of(self._rank, config, options, self._on_gpu)).begin()
        self._recorder, labels.labeller = recorder, recorder.label

    @in_line
    def end(self) -> None:
        self._synchronize()
        labels.labeller = None
        if self._recorder:
            self._recorder.end()

    def write(self) -> str | None:
        recorder, self._recorder = self._recorder, None
        if not recorder:
            return None
        recorder.export()
        trace: str | None = recorder.write()["trace"]
        return trace


class _CudaRecorder:
    """Tells an external profiler, such as Nsight Systems, when to record."""

    def begin(self) -> None:
        torch.cuda.profiler.start()

    def label(self, name: str) -> AbstractContextManager[object]:
        marked: AbstractContextManager[object] = torch.cuda.nvtx.range(name)
        return marked

    def end(self) -> None:
        torch.cuda.profiler.stop()

    def export(self) -> None:
        pass

    def write(self) -> dict[str, Any]:
        return {"trace": None, "summary": None}


class _TorchRecorder:
    def __init__(self, config: ProfilerConfig, options: ProfileOptions, on_gpu: bool, rank: int) -> None:
        self._on_gpu, self._gzip = on_gpu, config.torch_profiler_use_gzip
        self._folder, self._name = config.folder, f"{options.prefix}_rank{rank}".removeprefix("_")
        with self._explained():
            make_private_folder(self._folder)
            tempfile.TemporaryFile(dir=self._folder).close()
        _check_alone()
        # torch.profiler.profile is avoided because its first start imports the compiler, which takes over a second.
        self._profile = torch.autograd.profiler.profile(
            use_device="cuda" if on_gpu else None,
            use_kineto=True,
            record_shapes=options.record_shapes,
            with_flops=options.with_flops,
            # On a CPU the streams are threads, and torch has no public option that records all threads.
            experimental_config=torch._C._profiler._ExperimentalConfig(profile_all_threads=not on_gpu),
        )
        self._stem = f"{self._name}.{time.time_ns()}.pt.trace.json"

    def begin(self) -> None:
        _check_alone()
        self._profile.__enter__()

    def label(self, name: str) -> AbstractContextManager[object]:
        return torch.profiler.record_function(name)

    def end(self) -> None:
        self._profile.__exit__(None, None, None)
        if self._on_gpu and os.getenv("TEARDOWN_CUPTI") == "1":
            # CUPTI detaches inside the first CUDA call after one of torch's threads has prepared the teardown. Make
            # that call now, while no other thread is inside CUDA.
            time.sleep(_TEARDOWN_S)
            torch.cuda.synchronize()

    def export(self) -> None:
        with self._explained(), ExitStack() as undo:
            # torch chooses its own file names and modes, so it writes to a private folder that is removed afterwards.
            self._drafts = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=self._folder)))
            self._profile.export_chrome_trace(str(self._drafts / _EXPORT))
            del self._profile
            if not (self._drafts / _EXPORT).exists():
                # torch gives no reason when a write fails. Appending to its partial file raises the same error.
                with next(self._drafts.iterdir(), self._drafts / _EXPORT).open("ab") as file:
                    file.write(bytes(_PROBE_BYTES))
                raise ProfileFailed(f"torch could not export the trace to {self._folder}; its own log has the cause")
            self._cleanup = undo.pop_all()

    def write(self) -> dict[str, Any]:
        name = self._stem + ".gz" * self._gzip
        with self._explained(), self._cleanup:
            trace = Trace((self._drafts / _EXPORT).read_bytes())
            (self._drafts / _EXPORT).unlink()
            text, summary = trace.with_named_rows(), trace.summary()
            contents = {
                f"{self._name}.profiler_out.txt": as_table(summary).encode(),
                name: gzip.compress(text, compresslevel=3) if self._gzip else text,
            }
            for each, content in contents.items():
                with open(self._drafts / each, "wb", opener=open_private) as file:
                    file.write(content)
            for each in contents:
                (self._drafts / each).rename(self._folder / each)
        return {"trace": str(self._folder / name), "summary": summary}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ProfileFailed(
                f"cannot write traces to {self._folder}: {error.strerror}; name another folder with "
                "--profiler-config.torch_profiler_dir"
            ) from None


def _check_alone() -> None:
    # torch has no public way to ask this, and two of its profilers cannot run at once.
    if torch.autograd.profiler._is_profiler_enabled:
        raise WrongState("another torch profiler is running in this process; stop it first")
