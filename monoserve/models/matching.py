"""Matches the tensors of a checkpoint or an update to the model's weights, and refuses those that do not fit.

A tensor does not fit if its name, shape or type is wrong, or if its values would not be finite in the served dtype.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.models.codecs.codec import SCALES, VALUES, Codec, Encoded, Header, QuantizedCodec
from monoserve.models.codecs.fp8 import Fp8Codec
from monoserve.models.codecs.packed import PackedCodec
from monoserve.models.codecs.plain import FLOATS, PLAIN
from monoserve.models.names import EMBEDDING, HEAD, is_bound, listed
from monoserve.models.renaming import rename_pushed, rename_stored
from monoserve.models.shards import Stored, largest_magnitudes
from monoserve.models.weights import Weights
from monoserve_kernels.fp8 import FP8, as_stored

_Matched = tuple[str, Encoded[Tensor]]  # a weight or a KV scale of an update, with our name for it

_CURE = "check that config.json belongs to these weights"
_FOR_UPDATES = Fp8Codec()  # a weight that is not quantised still takes FP8, and dequantises it


def match_stored(weights: Weights, shards: Mapping[str, Stored], *, whole: bool) -> dict[str, Encoded[Stored]]:
    """Returns where each weight lies in a checkpoint. Every tensor must fit, and `whole` demands every weight.

    A whole checkpoint may leave out the tower, but not a part of it.
    """
    found: dict[str, dict[str, Stored]] = defaultdict(dict)
    for tensor_name, stored in rename_stored(weights, shards).items():
        name, role = _owner(weights, tensor_name)
        if found[name].setdefault(role, stored) is not stored:
            raise StartupError(f"the {role} of {name} are given twice")
    needed = weights.of_text if weights.tower.isdisjoint(found) else weights.by_name
    if whole and (lacking := {*needed} - found.keys()):
        raise StartupError(f"the checkpoint lacks {listed(lacking)}; {_CURE}")
    if extra := [name for name in found if _untie(weights, name) not in weights.by_name]:
        raise StartupError(f"the checkpoint has no place in the model for {listed(extra)}; {_CURE}")
    places = {}
    for name in filter(found.__contains__, dict.fromkeys([*weights.by_name, HEAD])):
        headers = {role: stored.header for role, stored in found[name].items()}
        places[name] = Encoded(_checked_codec(weights, _untie(weights, name), headers), found[name])
    if HEAD in places and HEAD not in weights.by_name:
        head = places.pop(HEAD)
        if places.setdefault(EMBEDDING, head) is not head:
            if isinstance(head.codec, PackedCodec) and head.codec != places[EMBEDDING].codec:
                raise _tied_head_differs()
            check_repeat(weights, EMBEDDING, places[EMBEDDING].tensors[VALUES].read(), head.tensors[VALUES].read())
    return {name: places[name] for name in weights.by_name if name in places}


def match_tensors(weights: Weights, pairs: Iterable[object]) -> Iterator[_Matched]:
    """Yields each weight or KV scale as soon as it is complete and fits. A weight's tensors may come in any order."""
    waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for tensor_name, tensor in (part for pair in pairs for part in rename_pushed(weights, pair)):
        if weights.kv_scales.names_of(tensor_name):
            yield tensor_name, Encoded(PLAIN, {VALUES: weights.kv_scales.checked(tensor_name, tensor)})
            continue
        own_name, role = _owner(weights, tensor_name)
        if (name := _untie(weights, own_name)) not in weights.by_name:
            raise StartupError(f"the model has no weight {name}; names are those of its checkpoint")
        codec, tensors = _quantized_codec(weights, name), {role: tensor}
        if isinstance(codec, PackedCodec) and role not in codec.required:
            codec.check_headers(name, weights.by_name[name].shape, {role: Header.of(tensor)})
            codec.check_contents(name, tensors)
            continue
        if not _is_plain(codec, {role: Header.of(tensor)}):
            if own_name != name and not codec.takes_floats:
                raise _tied_head_differs()
            waiting[name][role] = tensor.clone()  # the caller may reuse this memory for its next tensor
            if waiting[name].keys() != codec.required:
                continue
            tensors = waiting.pop(name)
        headers = {role: Header.of(tensor) for role, tensor in tensors.items()}
        given = Encoded(_checked_codec(weights, name, headers), tensors)
        weights.by_name[name].check_contents(given, None)
        yield name, given
    if waiting:
        raise _quantized_codec(weights, min(waiting)).incomplete(listed(waiting))


def named_tensors(places: Mapping[str, Encoded[Stored]]) -> Iterator[tuple[str, Tensor]]:
    """Reads what `match_stored` has found, in the form that `match_tensors` takes."""
    for name, place in places.items():
        roles = place.codec.roles if isinstance(place.codec, QuantizedCodec) else {}
        names = {role: f"{name.removesuffix('.weight')}.{suffix}" for suffix, role in roles.items()}
        yield from ((names.get(role, name), stored.read()) for role, stored in place.tensors.items())


def hold_back_floats(weights: Weights, matched: Iterator[_Matched]) -> Iterator[_Matched]:
    """Keeps a 4-bit model's other weights on the host, until a weight in 4 bits has come or the update ends.

    A 16-bit model is refused only at its first quantised weight. Its embedding comes earlier, and must not be written.
    """
    in_four_bits = {name for name, weight in weights.by_name.items() if weight.codec and not weight.codec.takes_floats}
    held: list[_Matched] = []
    for name, given in matched if in_four_bits else ():
        if name in in_four_bits:
            held.append((name, given))
            break
        copies = {role: tensor.detach().to("cpu", copy=True) for role, tensor in given.tensors.items()}
        held.append((name, Encoded(given.codec, copies)))
    while held:
        yield held.pop(0)
    yield from matched


def check_tensors(weights: Weights, pairs: Iterable[object]) -> None:
    """Checks a whole update in memory, so that it can be refused before any weight is written."""
    seen: dict[str, Tensor] = {}
    for name, given in match_tensors(weights, pairs):
        if name not in weights.by_name:  # a KV scale
            continue
        check_finite(name, given, weights.dtype)
        if given.codec is PLAIN and seen.setdefault(name, values := given.tensors[VALUES]) is not values:
            check_repeat(weights, name, seen[name], values)


def check_repeat(weights: Weights, name: str, first: Tensor, second: Tensor) -> None:
    """Refuses a weight that is given twice with different values."""
    if torch.equal(as_stored(first), as_stored(second.to(first))):
        return
    for tensor in (first, second):  # NaN differs from itself, so a NaN may be the real cause
        check_finite(name, Encoded(PLAIN, {VALUES: tensor}), weights.dtype)
    if name == EMBEDDING and HEAD not in weights.by_name:
        raise _tied_head_differs()
    raise StartupError(f"{name} is given twice, with different values")


def check_finite(name: str, given: Encoded[Tensor], dtype: torch.dtype) -> None:
    """Refuses a weight that is not finite, or that would overflow the served `dtype`."""
    _check_largest(name, given.codec, _largest_by_role(given.tensors), dtype)


def check_stored_values(places: Mapping[str, Encoded[Stored]], dtype: torch.dtype) -> None:
    """Refuses weights in files that are not finite, or that contradict their codec. It reads them on the host."""
    floats = [stored for place in places.values() for stored in place.tensors.values() if stored.dtype in FLOATS]
    largest = largest_magnitudes(floats)
    for name, place in places.items():
        by_role = {role: largest[stored] for role, stored in place.tensors.items() if stored in largest}
        inspected = {role: place.tensors[role].read() for role in place.codec.inspected & place.tensors.keys()}
        place.codec.check_contents(name, inspected)
        _check_largest(name, place.codec, by_role | _largest_by_role(inspected), dtype)


def _check_largest(name: str, codec: Codec, largest: Mapping[str, float], dtype: torch.dtype) -> None:
    if not is_bound(name) or math.isnan(largest[VALUES]):
        codec.check_finite(name, largest, dtype)


def _tied_head_differs() -> StartupError:
    return StartupError(
        f"config.json ties {HEAD} to the embedding, but the checkpoint's differs from it; to use the checkpoint's, add "
        "--hf-overrides.tie_word_embeddings=false"
    )


def _largest_by_role(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Leaves out integers, apart from scales, which MXFP4 stores as bytes."""
    return {role: _largest(each) for role, each in tensors.items() if each.is_floating_point() or role == SCALES}


def _largest(tensor: Tensor) -> float:
    if tensor.dtype == FP8:  # torch cannot compare FP8, but its bits without the sign sort in order, with NaN on top
        return float((as_stored(tensor.detach()) & 0x7F).max().view(FP8))
    return float(torch.stack(tensor.detach().aminmax()).abs().max())


def _quantized_codec(weights: Weights, name: str) -> QuantizedCodec:
    """Returns the codec that reads a weight if it does not come as plain floats."""
    if codec := weights.by_name[name].codec:
        return codec
    return (weights.quantization and weights.quantization.reader_for(name.removesuffix(".weight"))) or _FOR_UPDATES


def _owner(weights: Weights, tensor_name: str) -> tuple[str, str]:
    """Returns the name of the weight that a tensor belongs to, and the tensor's role in it."""
    if tensor_name in weights.by_name:
        return tensor_name, VALUES
    module, _, suffix = tensor_name.rpartition(".")
    name = f"{module}.weight"
    if (held := _untie(weights, name)) in weights.by_name and (
        role := _quantized_codec(weights, held).roles.get(suffix)
    ):
        return name, role
    return tensor_name, VALUES


def _is_plain(codec: QuantizedCodec, headers: Mapping[str, Header]) -> bool:
    return headers.keys() == {VALUES} and headers[VALUES].dtype != codec.packed_dtype


def _checked_codec(weights: Weights, name: str, headers: Mapping[str, Header]) -> Codec:
    """Returns the codec that reads these tensors of a weight, or refuses them."""
    codec, weight = _quantized_codec(weights, name), weights.by_name[name]
    if not _is_plain(codec, headers):
        return codec.check(name, weight.shape, headers)
    if weight.codec and not codec.takes_floats:
        raise StartupError(
            f"{name} is {headers[VALUES].type_name}, but its {codec.description}, and monoserve does not round weights "
            "to 4 bits. Give it in that encoding; or, if the checkpoint leaves it unquantised, add it to the "
            "exceptions in quantization_config"
        )
    return PLAIN.check(name, weight.shape, headers)


def _untie(weights: Weights, name: str) -> str:
    """Maps a tied output head to the embedding, since some checkpoints store that matrix under both names."""
    return EMBEDDING if name == HEAD and HEAD not in weights.by_name else name
