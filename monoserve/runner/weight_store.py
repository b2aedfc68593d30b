"""What the weights hold: where their values came from, their version, and which of them have no value.

An update that breaks off leaves the weights that it touched missing, so that no mixture is served. Checks only read, on
any thread. Writes block, and need no step to be in flight.
"""

import hashlib
import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.device.streams import Stream
from monoserve.models.checkpoint import Checkpoint
from monoserve.models.config import ModelConfig, check_same_model
from monoserve.models.fingerprint import Fingerprint
from monoserve.models.finite import check_finite, check_stored_finite
from monoserve.models.kv_scales import NamedScales
from monoserve.models.matching import check_repeat, match_stored, match_tensors
from monoserve.models.names import EMBEDDING, HEAD
from monoserve.models.raw_config import RawConfig
from monoserve.models.registry import read_config
from monoserve.models.shards import Stored, index_shards, read_into
from monoserve.models.weights import Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    """Files that have been found to fit the model."""

    places: Mapping[str, Stored]  # by weight
    kv_scales: NamedScales
    stamps: Mapping[Path, tuple[int, int]]  # each file's size and time, from before it was looked into
    checkpoint: Checkpoint | None  # None if they were pushed


class WeightStore:
    def __init__(
        self,
        weights: Weights,
        stream: Stream,
        checkpoint: Checkpoint,
        config: ModelConfig,
        overrides: RawConfig,
        summed: bool,
        fingerprinted: bool,
    ) -> None:
        self.weights = weights
        self.version = "default"
        self.missing = frozenset(weights.by_name)
        self._stream = stream
        self._checkpoint = checkpoint  # the last one loaded
        self._config, self._overrides = config, overrides
        self._origin: Update | int | None = None  # what can fill them all again: files, or the seed of random ones
        self._highest_number = 0
        self._sums: dict[str, bytes] | None = {} if summed else None  # by weight
        self.checksum = ""  # if `summed`: tells two sets of weights apart, whatever their versions are called
        self._fingerprinted = fingerprinted
        self.fingerprints: dict[str, Fingerprint] = {}  # if `fingerprinted`: of the embedding and the head

    def check_checkpoint(self, checkpoint: Checkpoint) -> Update:
        """Looks at names and shapes alone, as befits a start, which has no served weights to spoil."""
        return self._check(checkpoint.weight_files(), checkpoint)

    def check_named(self, name: str | None) -> Update:
        """Of a folder or a Hugging Face name; or, for None, of the last checkpoint as it is now."""
        checkpoint = self._checkpoint.other(name) if name else self._checkpoint
        if (checkpoint.folder / "config.json").exists():
            check_same_model(self._config, read_config(checkpoint.folder, self._overrides))
        return self._check_values(self.check_checkpoint(checkpoint))

    def check_pushed(self, file: Path) -> Update:
        return self._check_values(self._check([file], None))

    def randomize(self, seed: int) -> None:
        self._stream.run(lambda: self.weights.randomize(seed)).synchronize()
        self._sum(self.weights.by_name)
        self._origin, self.missing = seed, frozenset()

    def read(self, update: Update) -> None:
        started, targets = time.monotonic(), [(at, self.weights.by_name[name]) for name, at in update.places.items()]
        _check_unchanged(update)
        try:
            with self._writing() as touched:
                touched.update(update.places)
                read_into(targets, self._stream)
                _check_unchanged(update)
                self._fill_kv_scales(update.kv_scales, keep_others=not update.checkpoint)
        except torch.OutOfMemoryError:  # pieces are converted on the card, which a trainer may have filled
            raise StartupError("there is no GPU memory left to convert the weights in; free some") from None
        if update.checkpoint:
            self._origin, self._checkpoint = update, update.checkpoint
        gigabytes = sum(target.values.nbytes for _, target in targets) / 1e9
        log.info("Read %.1f GB of weights at %.1f GB/s", gigabytes, gigabytes / (time.monotonic() - started))

    def write(self, tensors: Iterable[tuple[str, Tensor]], is_checked: bool = False) -> None:
        """On the caller's thread and CUDA stream, which are the ones that made the tensors.

        `is_checked` says that they have passed `check_tensors`, so that their values need no second look.
        """
        kv_scales: NamedScales = []
        with self._writing() as touched:
            for name, tensor, scales in match_tensors(self.weights, tensors):
                if not (weight := self.weights.by_name.get(name)):
                    kv_scales.append((name, tensor))
                    continue
                if not is_checked:
                    check_finite(name, tensor, scales, self.weights.dtype)
                with torch.inference_mode():  # not around the loop: the caller's iterator runs in its own mode
                    if name in touched and not weight.block and scales is None:  # only those can be compared
                        check_repeat(self.weights, name, weight.values, tensor)
                    touched.add(name)
                    weight.fill(tensor, scales)
                if weight.values.is_cuda:
                    torch.cuda.current_stream(weight.values.device).synchronize()
            if not touched and not kv_scales:
                raise StartupError("the update holds no weights")
            self._fill_kv_scales(kv_scales, keep_others=True)

    def forget(self) -> None:
        """Their memory has been dropped."""
        self.missing = frozenset(self.weights.by_name)

    def refill(self) -> None:
        """After `forget`, puts back what was there, unless that was pushed."""
        origin = self._origin
        if not self.missing or origin is None:
            return
        if isinstance(origin, int):
            self.randomize(origin)
            return
        update = origin if _is_unchanged(origin) else self.check_named(None)
        try:
            self.read(update)
        except BaseException:
            self._origin = origin  # so that the wake can be tried again
            raise
        if update is not origin:
            self.advance(None)
            log.warning("The checkpoint has changed since it was loaded, so this is weight version %s", self.version)

    def advance(self, version: str | None) -> None:
        self.version = version or str(self._highest_number + 1)
        self._publish_checksum()
        if self.version.isdecimal():  # trainers name versions by their step, and no number may come twice
            self._highest_number = max(self._highest_number, int(self.version))

    def _check(self, files: Sequence[Path], checkpoint: Checkpoint | None) -> Update:
        stamps, shards = _stamp(files), index_shards(files)
        places = match_stored(self.weights, shards, whole=checkpoint is not None)
        if not (kv_scales := self.weights.kv_scales.read(shards)) and not places:
            raise StartupError("the update holds no weights")
        return Update(places, kv_scales, stamps, checkpoint)

    def _check_values(self, update: Update) -> Update:
        check_stored_finite(update.places, self.weights.dtype)
        return update

    def _fill_kv_scales(self, given: NamedScales, keep_others: bool) -> None:
        """Every write ends with this, even one that brings no scales: the device's copy may have been dropped."""
        self._stream.run(lambda: self.weights.kv_scales.fill(given, keep_others)).synchronize()
        if given:
            self._origin = None

    def _take_fingerprints(self, names: Collection[str]) -> None:
        held = self.weights.by_name
        new = {name: Fingerprint(held[name].values) for name in (EMBEDDING, HEAD) if name in names}
        if new and HEAD not in held:
            new[HEAD] = new[EMBEDDING]
        self.fingerprints |= new

    def _sum(self, names: Collection[str]) -> None:
        if self._fingerprinted:
            self._stream.run(lambda: self._take_fingerprints(names)).synchronize()
        if (sums := self._sums) is not None:
            self._stream.run(
                lambda: sums.update({name: self.weights.by_name[name].checksum() for name in names})
            ).synchronize()
            # A peer with other scales would misread this server's KV.
            sums |= {name: scales.numpy().tobytes() for name, scales in self.weights.kv_scales.by_name.items()}
            if not self.checksum:  # later ones change with the version, or a peer could see the old with the new
                self._publish_checksum()

    def _publish_checksum(self) -> None:
        if self._sums:
            self.checksum = hashlib.sha256(repr(sorted(self._sums.items())).encode()).hexdigest()[:16]

    @contextmanager
    def _writing(self) -> Iterator[set[str]]:
        touched: set[str] = set()
        try:
            yield touched
            self._sum(touched)
        except BaseException:
            self.missing |= touched
            raise
        else:
            self.missing -= touched
        finally:
            if touched:
                self._origin = None


def _stamp(files: Sequence[Path]) -> dict[Path, tuple[int, int]]:
    try:
        return {path: ((status := path.stat()).st_size, status.st_mtime_ns) for path in files}
    except OSError as error:
        raise StartupError(f"{error.filename} could not be read ({error.strerror})") from None


def _is_unchanged(update: Update) -> bool:
    try:
        return _stamp(list(update.stamps)) == update.stamps
    except StartupError:
        return False


def _check_unchanged(update: Update) -> None:
    if not _is_unchanged(update):
        raise StartupError("the checkpoint was written to while it was being loaded; load it once it is complete")
