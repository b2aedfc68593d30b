"""A batch's output file, which is also the only record of which lines are done.

Results are appended as they finish, and sorted into input order once all are there. A result's id consists of digests
of its request, the weights and the flags, so a later run can tell which results are still valid. `_id` is therefore
part of the file format: changing it would make older outputs impossible to resume.
"""

import codecs
import fcntl
import hashlib
import logging
import os
import signal
import sqlite3
import stat
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from io import BufferedReader, FileIO
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from monoserve.commands.batch.lines import Line, Lines
from monoserve.commands.batch.provenance import Provenance, digest
from monoserve.commands.process import STOP_SIGNALS
from monoserve.core.errors import StartupError
from monoserve.core.private_files import open_private
from monoserve.core.settings import Settings

log = logging.getLogger(__name__)

_ID_PREFIX = "batch_req_"
_OPENING = f'{{"id":"{_ID_PREFIX}'.encode()
_SERVER_ERROR = "server_error"  # the only failure that the next run retries
_MOST_NAMED = 10  # line numbers that an error message lists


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


class _Stored(NamedTuple):
    number: int
    offset: int
    data: bytes
    result: _Result | None  # None for a partly written last line


class Results:
    """The open output file. Opening marks the lines that already have results as done, and drops stale failures."""

    def __init__(self, path: Path, lines: Lines, settings: Settings) -> None:
        self.path = path
        self.counts = Counter[Literal["succeeded", "failed", "to retry"]]()
        self.first_failure: _Error | None = None
        self.provenance = Provenance(settings)
        self._lines = lines
        self._model = os.path.normpath(settings.source.model)
        with self._explained():
            if path.exists() and not path.is_file():
                raise StartupError(f"{path} is not a plain file, which resuming needs; choose another -o")
            if path.exists() and path.samefile(lines.path):
                raise StartupError(f"{path} is the input; choose another -o")
            self._file = self._locked(path)
            try:
                if self._check_stored():
                    self._replace(each.data for each in self._read() if each.result and self._answered(each.result))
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

    def add_reply(self, line: Line, response: Response, fills_context: bool) -> None:
        if response.status_code == 200:
            self._add(line, response, fills_context=fills_context)
        else:
            code = _SERVER_ERROR if response.status_code >= 500 else "invalid_request"
            self._add(line, response, code, msgspec.json.decode(response.body)["error"]["message"])

    def sort(self) -> None:
        """Sorts the results into input order. Their offsets are sorted on disk, because there may be millions."""
        with self._explained(), closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE places (line, offset, PRIMARY KEY (line, offset)) WITHOUT ROWID")
            is_sorted, previous = True, 0
            for each in self._read():
                line = each.result and self._line_of(each.result)
                assert line, "whatever answers no line was dropped when the file was opened"
                database.execute("INSERT INTO places VALUES (?, ?)", (line.number, each.offset))
                is_sorted, previous = is_sorted and line.number >= previous, line.number
            if not is_sorted:
                places = database.execute("SELECT offset FROM places ORDER BY line, offset")
                self._replace(self._read_at(offset for (offset,) in places))

    def _add(
        self, line: Line, response: Response | None, code: str = "", message: str = "", fills_context: bool = False
    ) -> None:
        error = _Error(code, f"line {line.number}: {message}", line.number) if code else None
        result = _Result(self._id(line, error, fills_context), line.custom_id, response, error)
        data = msgspec.json.encode(result) + b"\n"
        for separator in "\x85\u2028\u2029":  # some readers would end a line there
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
        with self._explained():
            end = self._file.seek(0, os.SEEK_END)
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                self._file.truncate(end)  # otherwise a shorter result that still fits would be appended to half a line
                raise
        self._count(result)

    def _id(self, line: Line, error: _Error | None, fills_context: bool = False) -> str:
        provenance, request = self.provenance, [line.custom_id, line.url, hashlib.sha256(line.body).hexdigest()]
        if line.error_code:  # the line never reached the model
            return _ID_PREFIX + digest([line.number, line.custom_id, line.error_message], 24)
        if error:  # a failure's message names its line number, and a change to any flag may fix it
            request, flags = [*request, str(line.number)], provenance.all_flags
        else:
            flags = provenance.for_line(provenance.flags_and_context if fills_context else provenance.flags, line)
        return f"{_ID_PREFIX}{digest(request, 24)}_{provenance.weights(line)}_{flags}"

    def _version_1_id(self, line: Line) -> str:
        """Returns a success's id in version 1 of the format, which recorded only the paths of the model and the
        adapter.
        """
        about = [os.fsencode(self._model), line.custom_id, line.url, hashlib.sha256(line.body).hexdigest()]
        if path := self.provenance.adapter_path(line):
            about.append(os.fsencode(os.path.normpath(path)))
        return _ID_PREFIX + hashlib.sha256(msgspec.json.encode(about)).hexdigest()[:32]

    def _count(self, result: _Result) -> None:
        error = result.error
        self.counts["succeeded" if not error else "to retry" if error.code == _SERVER_ERROR else "failed"] += 1
        if error and (not self.first_failure or error.line < self.first_failure.line):
            self.first_failure = error

    def _line_of(self, result: _Result) -> Line | None:
        return self._lines.numbered(result.error.line) if result.error else self._lines.named(result.custom_id)

    def _answered(self, result: _Result) -> Line | None:
        """Returns the input line for which `result` is a valid, final result, or None."""
        if not (line := self._line_of(result)):
            return None
        if result.error:
            holds = result.error.code != _SERVER_ERROR and result.id == self._id(line, result.error)
        elif line.error_code:
            holds = False
        elif _is_version_1(result):
            holds = result.id == self._version_1_id(line)
        else:
            holds = any(result.id == self._id(line, None, fills_context) for fills_context in (False, True))
        return line if holds else None

    def _mismatch(self, success: _Result) -> str:
        """Returns the reason why a stored success is not valid for any input line."""
        edited = f"requests that are not in {self._lines.path} as it is now"
        if not (line := self._line_of(success)) or line.error_code:
            return edited
        if _is_version_1(success):
            return f"another model, or of {edited}"
        theirs, ours = (name.removeprefix(_ID_PREFIX).split("_") for name in (success.id, self._id(line, None)))
        if theirs[:1] != ours[:1]:
            return edited
        if theirs[1:2] != ours[1:2]:
            return "another model or adapter, going by the contents of its files"
        counted = ", ".join(self.provenance.counted_flags) or "none"
        return f"another context length, or of other flags that change results (this run sets {counted})"

    def _check_stored(self) -> bool:
        """Marks finished lines as done, and returns whether the file has results to drop.

        A success is never dropped: if one does not match the input, the whole file is refused.
        """
        needs_rewrite = is_related = has_ids = has_version_1 = False
        strays: dict[str, list[str]] = defaultdict(list)
        for number, _, data, result in self._read():
            line = result and self._answered(result)
            needs_rewrite |= not line or not data.endswith(b"\n")
            if line and result and not self._lines.is_done(line):
                self._lines.mark_done(line)
                self._count(result)
                has_version_1 |= not result.error and _is_version_1(result)
            elif result and not line and not result.error:
                numbers = strays[self._mismatch(result)]
                if len(numbers) <= _MOST_NAMED:
                    numbers.append(str(number) if len(numbers) < _MOST_NAMED else "...")
            # A result without an id may belong to any input, or to a line that was fixed since.
            if result and result.custom_id is not None:
                has_ids = True
                is_related = is_related or bool(self._lines.named(result.custom_id))
        if strays:
            found = "; and of ".join(
                f"{mismatch}, on its line{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
                for mismatch, numbers in strays.items()
            )
            raise StartupError(
                f"{self.path} has results of {found}; choose another -o, or delete those results to have their "
                "requests run again"
            )
        if has_ids and not is_related:
            raise StartupError(f"{self.path} is not the output of {self._lines.path}; choose another -o, or delete it")
        if has_version_1:
            log.info("%s has results of an older release. They are kept, though it recorded no weights", self.path)
        return needs_rewrite

    def _read(self) -> Iterator[_Stored]:
        decoder, end = msgspec.json.Decoder(_Result), 0
        with self._reader() as file:
            file.seek(0)
            for number, data in enumerate(file, 1):
                end += len(data)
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
                yield _Stored(number, end - len(data), data, result)

    def _read_at(self, offsets: Iterable[int]) -> Iterator[bytes]:
        with self._reader() as file:
            for offset in offsets:
                file.seek(offset)
                yield file.readline()

    def _reader(self) -> BufferedReader:
        return open(self._file.fileno(), "rb", closefd=False)

    def _replace(self, contents: Iterable[bytes]) -> None:
        """Replaces the file's contents atomically, by writing a temporary file beside it and renaming that."""
        target, old = self.path.resolve(), os.fstat(self._file.fileno())
        # The name is fixed, so that the next run removes a temporary file that a killed run left behind.
        temporary = target.with_name(f".{target.name[:50]}.{digest(target.name)}.partial")
        # A stop signal would leave the temporary file behind.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            temporary.unlink(missing_ok=True)
            with open(temporary, "xb", opener=open_private) as file:
                file.writelines(data.rstrip() + b"\n" for data in contents)
                file.flush()
                os.fsync(file.fileno())
                for owner in [(-1, old.st_gid), (old.st_uid, -1)]:
                    with suppress(OSError):  # changing the owner needs privileges
                        os.fchown(file.fileno(), *owner)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            new = self._locked(temporary)
            with self._file:
                self._file = new
                temporary.replace(target)
            _sync_folder(target.parent)
        finally:
            temporary.unlink(missing_ok=True)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _locked(self, path: Path) -> FileIO:
        file = FileIO(path, "a+", opener=open_private)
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
        except sqlite3.Error as error:
            raise StartupError(f"cannot sort {self.path}: {error}; set TMPDIR to a roomy folder") from None


def _is_version_1(success: _Result) -> bool:
    return "_" not in success.id.removeprefix(_ID_PREFIX)


def _sync_folder(folder: Path) -> None:
    """Syncs a rename. Otherwise a power cut could restore the replaced file, whose last lines were never synced."""
    with suppress(OSError):  # some file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
