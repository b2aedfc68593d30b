"""The output file, which is also the only record of what is done.

A result's id is a digest of what it answers, so a later run can tell which results still hold. That makes `_id` part of
the format: after a change to it, no older output could be resumed.
"""

import codecs
import fcntl
import hashlib
import os
import shutil
import signal
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from monoserve.commands.batch.lines import Line, Lines
from monoserve.commands.process import STOP_SIGNALS
from monoserve.core.adapter import parse_lora_module
from monoserve.core.errors import StartupError
from monoserve.core.settings import Settings

_ID_PREFIX = "batch_req_"
_OPENING = f'{{"id":"{_ID_PREFIX}'.encode()
_SERVER_ERROR = "server_error"  # the one failure that is not final


class Response(Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class _Error(Struct):
    code: str
    message: str
    line: Annotated[int, Meta(ge=1, lt=2**62)]


class _Result(Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: _Error | None


class Results:
    """Opening it marks the lines that it answers as done, and drops the failures that no longer hold."""

    def __init__(self, path: Path, lines: Lines, settings: Settings) -> None:
        self.path = path
        self.counts = Counter[Literal["succeeded", "failed", "to retry"]]()
        self.first_failure: _Error | None = None
        self._lines = lines
        self._model = os.path.normpath(settings.source.model)
        sources = map(parse_lora_module, settings.adapters.lora_modules)
        self._adapters = {source.name: os.path.normpath(source.path) for source in sources}
        self._flags = hashlib.sha256(ascii(settings).encode()).hexdigest()
        with self._explained():
            if path.exists() and not path.is_file():
                raise StartupError(f"{path} is not a plain file, which resuming needs; choose another -o")
            if path.exists() and path.samefile(lines.path):
                raise StartupError(f"{path} is the input; choose another -o")
            self._file = self._locked(path)
            try:
                if self._take_stock():
                    self._rewrite()
            except BaseException:
                self._file.close()
                raise

    def close(self) -> None:
        with self._explained(), self._file:
            os.fsync(self._file.fileno())

    def add_bad(self, line: Line) -> None:
        self._add(line, None, line.error_code, line.error_message)

    def add_lost(self, line: Line, reason: str) -> None:
        self._add(line, None, _SERVER_ERROR, reason)

    def add_reply(self, line: Line, response: Response) -> None:
        if response.status_code == 200:
            self._add(line, response)
        else:
            code = _SERVER_ERROR if response.status_code >= 500 else "invalid_request"
            self._add(line, response, code, msgspec.json.decode(response.body)["error"]["message"])

    def _add(self, line: Line, response: Response | None, code: str = "", message: str = "") -> None:
        error = _Error(code, f"line {line.number}: {message}", line.number) if code else None
        result = _Result(self._id(line, error), line.custom_id, response, error)
        data = msgspec.json.encode(result) + b"\n"
        for separator in "\x85\u2028\u2029":  # some readers would end a line there
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
        with self._explained():
            end = self._file.seek(0, os.SEEK_END)
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                self._file.truncate(end)  # or a shorter result that still fits would follow half a line
                raise
        self._count(result)

    def _id(self, line: Line, error: _Error | None) -> str:
        # A failure names its line's number, and other flags may cure it; a success outlives a change of either.
        rest = [line.number, line.error_message, self._flags] if error else []
        about = [os.fsencode(self._model), line.custom_id, line.url, hashlib.sha256(line.body).hexdigest(), *rest]
        if (
            self._adapters
            and line.body
            and (path := self._adapters.get(str(msgspec.json.decode(line.body).get("model"))))
        ):
            about.append(os.fsencode(path))
        return _ID_PREFIX + hashlib.sha256(msgspec.json.encode(about)).hexdigest()[:32]

    def _count(self, result: _Result) -> None:
        error = result.error
        self.counts["succeeded" if not error else "to retry" if error.code == _SERVER_ERROR else "failed"] += 1
        if error and (not self.first_failure or error.line < self.first_failure.line):
            self.first_failure = error

    def _answered(self, result: _Result) -> Line | None:
        """The line that this is the final result of."""
        error = result.error
        line = self._lines.numbered(error.line) if error else self._lines.named(result.custom_id)
        is_final = not error or error.code != _SERVER_ERROR
        return line if line and is_final and result.id == self._id(line, error) else None

    def _take_stock(self) -> bool:
        """Returns whether anything must go. No success ever does: one that does not fit has the file refused."""
        needs_rewrite = is_related = has_ids = False
        strays: list[str] = []
        for number, data, result in self._read():
            line = result and self._answered(result)
            needs_rewrite |= not line or not data.endswith(b"\n")
            if line and result and not self._lines.is_done(line):
                self._lines.mark_done(line)
                self._count(result)
            elif result and not line and not result.error and len(strays) <= 10:
                strays.append(str(number) if len(strays) < 10 else "...")
            if result and result.custom_id is not None:  # one without may be of any input, or of a line since mended
                has_ids = True
                is_related = is_related or bool(self._lines.named(result.custom_id))
        if strays:
            raise StartupError(
                f"{self.path} has results of another model, or of requests that are not in {self._lines.path} as it is "
                f"now, on its line{'s' * (len(strays) > 1)} {', '.join(strays)}; choose another -o, or delete those "
                "results to have the edited requests run again"
            )
        if has_ids and not is_related:
            raise StartupError(f"{self.path} is not the output of {self._lines.path}; choose another -o, or delete it")
        return needs_rewrite

    def _read(self) -> Iterator[tuple[int, bytes, _Result | None]]:
        """Each line with its number. A torn last one has no result."""
        decoder = msgspec.json.Decoder(_Result)
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for number, data in enumerate(file, 1):
                if not (data := data.removeprefix(codecs.BOM_UTF8)).strip():
                    continue
                result = None
                with suppress(ValueError, RecursionError):
                    result = decoder.decode(data)
                is_torn = not data.endswith(b"\n") and _OPENING.startswith(data[: len(_OPENING)])
                if not result and not is_torn:
                    raise StartupError(
                        f"{self.path} exists, and its line {number} is not a result of run-batch; choose another -o"
                    )
                yield number, data, result

    def _rewrite(self) -> None:
        """Beside the file and then over it, so that it is whole at every moment."""
        target = self.path.resolve()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # or they would leave the draft behind
        try:
            with tempfile.TemporaryDirectory(prefix=f".{target.name[:50]}.", dir=target.parent) as folder:
                with (draft := Path(folder, "draft")).open("wb") as file:
                    for _, data, result in self._read():
                        if result and self._answered(result):
                            file.write(data.rstrip() + b"\n")
                    file.flush()
                    os.fsync(file.fileno())
                shutil.copymode(target, draft)
                with self._file:
                    self._file = self._locked(draft)
                    draft.replace(target)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _locked(self, path: Path) -> FileIO:
        file = FileIO(path, "a+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
        except OSError:  # this file system has no locks
            return file
        else:
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else another run has just rewritten it
                return file
        file.close()
        raise StartupError(f"another run is writing {self.path}; wait for it, or choose another -o")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(
                f"cannot write {self.path}: {error.strerror}; put that right, and run the same command again"
            ) from None
