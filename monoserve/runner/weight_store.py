"""Loads and updates the weights, and tracks their origin, their version, and which of them have no values.

An update that fails part-way marks the weights that it touched as missing, so a mix of old and new is never served. The
checks only read, and may run on any thread. The writes block, and must not run while a step is in flight.

A trainer may send the decoder alone, so a tower without values does not keep steps from running. After a sleep has
dropped the tower, it is read again from its checkpoint. Where that cannot be, `why_no_tower` says so.

Rank 0 has the other ranks make each write too, and a write has failed if it has on any of them.
"""

import hashlib
import logging
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from monoserve.core.errors import StartupError
from monoserve.device.collectives import Collective
from monoserve.device.streams import Stream
from monoserve.models.checkpoint import Checkpoint
from monoserve.models.codecs.codec import VALUES, Encoded
from monoserve.models.codecs.plain import PLAIN
from monoserve.models.config import ModelConfig, check_same_model
from monoserve.models.find_vision import check_tower_of_update
from monoserve.models.kv_scales import NamedScales
from monoserve.models.matching import (
    check_finite,
    check_repeat,
    check_stored_values,
    hold_back_floats,
    match_stored,
    match_tensors,
    named_tensors,
)
from monoserve.models.names import EMBEDDING, HEAD, listed
from monoserve.models.raw_config import RawConfig
from monoserve.models.registry import read_config
from monoserve.models.shards import DTYPES, Stored, index_shards, read_into
from monoserve.models.weight import Fingerprint
from monoserve.models.weights import Weights
from monoserve.ranks.others import ALONE, OtherRanks
from monoserve.runner.weight_transfer import Arriving, NamedTensors, relayed

log = logging.getLogger(__name__)

_NO_ROOM = "there is no GPU memory left to convert the weights in; free some"


@dataclass(frozen=True)
class Update:
    """Files that have been found to fit the model."""

    places: Mapping[str, Encoded[Stored]]  # by the weight's name
    kv_scales: NamedScales
    stamps: Mapping[Path, tuple[int, int]]  # each file's size and modification time, from before the check
    checkpoint: Checkpoint | None  # None if the files were pushed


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
        self._origin: Update | int | None = None  # what can refill all weights: files, or a random seed
        self._lacking_in_tower = frozenset[str]()  # these have no values either, but text is served without them
        self._tower_origin: Update | None = None  # has the tower's weights that are still as a checkpoint gave them
        self._is_tower_dropped = False
        self._highest_number = 0
        self._sums: dict[str, dict[str, int]] | None = {} if summed else None  # as `Weight.checksums`, of all ranks
        self._others, self._everyone = ALONE, Collective()
        self.checksum = ""  # if `summed`: tells two sets of weights apart, whatever their versions are called
        self._fingerprinted = fingerprinted
        self.fingerprints: dict[str, Fingerprint] = {}  # if `fingerprinted`: of the embedding and the head

    def lead(self, others: OtherRanks, everyone: Collective) -> None:
        """Is called on rank 0, once every rank has read its share."""
        self._others, self._everyone = others, everyone
        self._add_others_sums(self.weights.by_name)
        self._publish_checksum()

    @property
    def why_no_tower(self) -> str | None:
        """Why no image may be encoded now, although text is served."""
        if self.missing or not (lacking := self._lacking_in_tower):
            return None
        return f"the weight updates have left the tower without {listed(lacking)}; send those too"

    @property
    def max_update_bytes(self) -> int:
        """More than all the weights take in any type."""
        return 8 * self.weights.num_parameters + 2**24

    def check_checkpoint(self, checkpoint: Checkpoint) -> Update:
        """Checks the checkpoint at start-up. The values are not checked, since there are no served weights to spoil."""
        update = self._check(checkpoint.weight_files(), checkpoint)
        if self._config.quantization:
            self._report_conversions(update)
        return update

    def check_named(self, name: str | None) -> Update:
        """Checks a folder or a Hugging Face name. None means the last checkpoint loaded, as its files are now."""
        checkpoint = self._checkpoint.other(name) if name else self._checkpoint
        with self._others.alongside("weights.check", checkpoint.address):
            return self._check_values(self._check_whole(checkpoint))

    def check_address(self, address: tuple[str, str | None]) -> Update:
        """Checks the checkpoint whose values rank 0 checks."""
        return self._check_whole(self._checkpoint.other(*address))

    def _check_whole(self, checkpoint: Checkpoint) -> Update:
        if has_config := (checkpoint.folder / "config.json").exists():
            check_same_model(self._config, read_config(checkpoint.folder, self._overrides))
        update = self._check(checkpoint.weight_files(), checkpoint)
        if has_config and not self.weights.tower.isdisjoint(update.places):
            check_tower_of_update(self._config, checkpoint.folder, self._overrides)
        return update

    def check_pushed(self, file: Path) -> Update:
        return self._check_values(self._check([file], None))

    def randomize(self, seed: int) -> None:
        with self._others.alongside("weights.randomize", seed % 2**64):
            self._stream.run(lambda: self.weights.randomize(seed)).synchronize()
        self._sum(self.weights.by_name)
        self._origin, self.missing, self._lacking_in_tower = seed, frozenset(), frozenset()

    def read(self, update: Update) -> None:
        started, targets = time.monotonic(), [(at, self.weights.by_name[name]) for name, at in update.places.items()]
        _check_unchanged(update)
        try:
            self._restore_tower(but_for=update.places)
            with self._writing() as touched, self._others_reading(update):
                touched.update(update.places)
                read_into(targets, self._stream)
                _check_unchanged(update)
                self._fill_kv_scales(update.kv_scales, keep_others=not update.checkpoint)
        except torch.OutOfMemoryError:  # pieces are converted on the card, which a trainer may have filled
            raise StartupError(_NO_ROOM) from None
        if update.checkpoint:
            self._origin, self._checkpoint = update, update.checkpoint
            self._tower_origin = _part_of(update, self.weights.tower) or self._tower_origin
        gigabytes = sum(target.values.nbytes for _, target in targets if target.is_held) / 1e9
        log.info("Read %.1f GB of weights at %.1f GB/s", gigabytes, gigabytes / (time.monotonic() - started))

    def write(self, tensors: NamedTensors, is_checked: bool = False) -> set[str]:
        """Writes tensors on the caller's thread and CUDA stream, which made them. Returns the weights' names.

        `is_checked` says that the tensors have passed `check_tensors`, so their values are not checked again.
        """
        self._restore_tower()
        kv_scales: NamedScales = []
        with self._writing() as touched, self._on_all_ranks(tensors, is_checked) as own:
            matched = match_tensors(self.weights, own)
            for name, given in matched if is_checked else hold_back_floats(self.weights, matched):
                if not (weight := self.weights.by_name.get(name)):
                    kv_scales.append((name, given.tensors[VALUES]))
                    continue
                if not is_checked:
                    check_finite(name, given, self.weights.dtype)
                with torch.inference_mode():  # not around the loop: the caller's iterator runs in its own mode
                    if name in touched and not weight.codec and given.codec is PLAIN:  # rounded values would differ
                        for region in weight.regions():
                            held = weight.place_of(region).tensors[0]
                            check_repeat(self.weights, name, held, given.tensors[VALUES][region])
                    touched.add(name)
                    weight.fill(given)
                if weight.values.is_cuda:
                    torch.cuda.current_stream(weight.values.device).synchronize()
            if not touched and not kv_scales:
                raise StartupError("the update holds no weights")
            self._fill_kv_scales(kv_scales, keep_others=True)
        return touched

    def write_part(self, tensors: NamedTensors, is_checked: bool = False) -> set[str]:
        """Does what `write` does, but the weights count as missing until `confirm`."""
        try:
            written = self.write(tensors, is_checked)
        except torch.OutOfMemoryError:
            raise StartupError(_NO_ROOM) from None
        self.missing |= written
        return written

    def confirm(self, names: set[str]) -> None:
        self.missing -= names
        self._lacking_in_tower -= names
        if self.missing <= self.weights.tower:
            self._lacking_in_tower, self.missing = self._lacking_in_tower | self.missing, frozenset()

    def forget(self) -> None:
        """Marks all weights as missing, after a sleep has dropped their memory."""
        self.missing, self._is_tower_dropped = frozenset(self.weights.by_name), True

    def refill(self) -> None:
        """Restores the weights after `forget`. Weights that were pushed cannot be restored, and stay missing."""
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
        if self.why_no_tower:
            log.warning("Images are refused, because %s", self.why_no_tower)
        if self.version.isdecimal():  # trainers name versions by their step, and a number must not be reused
            self._highest_number = max(self._highest_number, int(self.version))

    def own_sums(self, names: Collection[str]) -> dict[str, dict[str, int]]:
        return {name: self._sums[name] for name in names if name in self._sums} if self._sums else {}

    def _restore_tower(self, but_for: Collection[str] = ()) -> None:
        """Is called before a write, since nothing tells whether a trainer is going to send the tower."""
        was_dropped, self._is_tower_dropped = self._is_tower_dropped, False
        origins = self._origin, self._tower_origin
        part = _part_of(self._tower_origin, self.weights.tower.difference(but_for))
        if was_dropped and part and _is_unchanged(part):
            self.write(named_tensors(part.places), is_checked=True)
            self._origin, self._tower_origin = origins

    def _on_all_ranks(self, tensors: NamedTensors, is_checked: bool) -> AbstractContextManager[NamedTensors]:
        if isinstance(tensors, Arriving):
            return tensors.on_all_ranks()
        if not self._others.count:
            return nullcontext(tensors)
        return relayed(tensors, is_checked, self._others, self._everyone, self.weights.device)

    @contextmanager
    def _others_reading(self, update: Update) -> Iterator[None]:
        if update.checkpoint:
            with self._others.alongside("weights.read", update.checkpoint.address):
                yield
            return
        yield
        if self._others.count:  # no other process can open a file that was pushed
            shards = index_shards(list(update.stamps))
            pushed = (
                (name, stored.read()) for name, stored in shards.items() if stored.dtype in DTYPES and all(stored.shape)
            )
            with self._on_all_ranks(pushed, is_checked=True) as passing:
                deque(passing, 0)

    def _check(self, files: Sequence[Path], checkpoint: Checkpoint | None) -> Update:
        stamps, shards = _stamp(files), index_shards(files)
        places = match_stored(self.weights, shards, whole=checkpoint is not None)
        if not (kv_scales := self.weights.kv_scales.read(shards)) and not places:
            raise StartupError("the update holds no weights")
        return Update(places, kv_scales, stamps, checkpoint)

    def _check_values(self, update: Update) -> Update:
        check_stored_values(update.places, self.weights.dtype)
        return update

    def _report_conversions(self, update: Update) -> None:
        """Warns of weights whose encoding contradicts config.json, by which their memory was laid out."""
        held = self.weights.by_name
        differ = (name for name, at in update.places.items() if (at.codec is PLAIN) != (held[name].codec is None))
        if names := [name for name in differ if name not in self.weights.always_dense]:
            log.warning(
                "quantization_config and the files disagree on whether %d weights, such as %s, are quantised. They are "
                "converted as the config says; to keep one from being rounded, add it to the config's ignore list",
                len(names),
                names[0],
            )

    def _fill_kv_scales(self, given: NamedScales, keep_others: bool) -> None:
        """Writes the KV scales to the device. Every update must, since a sleep may have dropped the device's copy."""
        self._stream.run(lambda: self.weights.kv_scales.fill(given, keep_others)).synchronize()
        if given:
            self._origin = None

    def _take_fingerprints(self, names: Collection[str]) -> None:
        held = self.weights.by_name
        new = {name: Fingerprint(held[name], self.weights.dtype) for name in (EMBEDDING, HEAD) if name in names}
        if new and HEAD not in held:
            new[HEAD] = new[EMBEDDING]
        self.fingerprints |= new

    def _sum(self, names: Collection[str]) -> None:
        if self._fingerprinted:
            self._stream.run(lambda: self._take_fingerprints(names)).synchronize()
        if (sums := self._sums) is not None:
            by_name, dtype = self.weights.by_name, self.weights.dtype
            self._stream.run(
                lambda: sums.update({name: by_name[name].checksums(dtype) for name in names})
            ).synchronize()
            self._add_others_sums(names)
            if not self.checksum:  # later checksums change together with the version, so that the two always agree
                self._publish_checksum()

    def _add_others_sums(self, names: Collection[str]) -> None:
        if self._sums is not None:
            for theirs in self._others.call("weights.sums", list(names), returns=dict[str, dict[str, int]]).result():
                for name, parts in theirs.items():
                    self._sums[name] |= parts

    def _publish_checksum(self) -> None:
        if self._sums:
            totals = sorted((name, sum(parts.values()) % 2**64) for name, parts in self._sums.items())
            # A peer with other scales would misread this server's KV.
            scales = sorted((name, each.tolist()) for name, each in self.weights.kv_scales.by_name.items())
            self.checksum = hashlib.sha256(repr((totals, scales)).encode()).hexdigest()[:16]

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
            self.confirm(touched)
        finally:
            if touched:
                if isinstance(self._origin, int):  # a random tower is of no use to real weights
                    self._lacking_in_tower |= self.weights.tower - touched
                self._origin, self._tower_origin = None, _part_of(self._tower_origin, self.weights.tower - touched)


def _part_of(update: Update | None, names: Collection[str]) -> Update | None:
    """Returns None if the update has none of these weights."""
    if not update or not (places := {name: at for name, at in update.places.items() if name in names}):
        return None
    files = {stored.path for at in places.values() for stored in at.tensors.values()}
    return Update(places, [], {file: update.stamps[file] for file in files}, update.checkpoint)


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
