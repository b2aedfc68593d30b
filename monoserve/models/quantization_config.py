"""Reads a checkpoint's `quantization_config`, and refuses by name an encoding that no codec recognises.

This file reads each tool's way of naming the modules that it has quantised. Each codec recognises its own settings.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from monoserve.core.errors import StartupError
from monoserve.models.codecs.codec import QuantizedCodec, Scheme, Unsupported
from monoserve.models.codecs.fp4 import GptOssCodec, Mxfp4Codec, Nvfp4Codec
from monoserve.models.codecs.fp8 import Fp8Codec
from monoserve.models.codecs.fp8_weights import Fp8WeightsCodec, weight_only
from monoserve.models.codecs.int4 import AwqCodec, CompressedInt4Codec, GptqCodec
from monoserve.models.names import HEAD_MODULE, is_beside_text, is_in_tower
from monoserve.models.quantization import EVERY, Quantization, Rule

CODECS: tuple[type[QuantizedCodec], ...] = (
    Fp8Codec,
    Fp8WeightsCodec,
    AwqCodec,
    GptqCodec,
    CompressedInt4Codec,
    Nvfp4Codec,
    Mxfp4Codec,
    GptOssCodec,
)

_SERVED = "monoserve serves FP8, 4-bit AWQ, GPTQ and W4A16, NVFP4, MXFP4, bfloat16, float16 and float32"
_MODELOPT_SERVED = "FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO, NVFP4 and W4A16_NVFP4 are, alone or mixed"


class _Exceptions(msgspec.Struct):
    modules_to_not_convert: tuple[str, ...] | None = None
    ignored_layers: tuple[str, ...] | None = None


class _Gptq(msgspec.Struct):
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any]] | None = None  # by regex: other settings, or with `-:` before it, none
    modules_in_block_to_quantize: list[str | list[str]] | None = None


class _Group(msgspec.Struct):
    weights: Scheme | None = None
    input_activations: dict[str, Any] | None = None
    targets: tuple[str, ...] = (EVERY,)
    format: str | None = None


class _Compressed(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    ignore: tuple[str, ...] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    moe_sparsity_config: None = None


class _Layer(msgspec.Struct):
    quant_algo: str
    group_size: int | None = None


class _ModelOpt(msgspec.Struct):
    quant_algo: str | None  # None if only the KV cache was calibrated
    exclude_modules: tuple[str, ...] | None = None  # the name in hf_quant_config.json
    ignore: tuple[str, ...] | None = None  # the name in config.json
    quantized_layers: dict[str, _Layer] | None = None


def read_quantization(raw: object) -> Quantization | None:
    if not raw:
        return None
    problem = "quantization_config is not usable"
    try:
        given = msgspec.convert(raw, dict[str, Any])
        guessed = "modelopt" if given.keys() & {"quant_algo", "quantization"} else ""
        if not (method := str(given.get("quant_method") or guessed).lower()):
            raise StartupError(f"quantization_config has no quant_method, as in a checkpoint for MLX; {_SERVED}")
        problem = f"the checkpoint is quantised with {method}, and its settings are not usable"
        found = _READERS[method](given) if method in _READERS else _read_other(method, given)
    except msgspec.ValidationError as error:
        raise StartupError(f"{problem}: {error}") from None
    except Unsupported as error:
        what, instead = error.args
        raise StartupError(
            f"the checkpoint is quantised with {f'{method} {what}'.strip()}, which is not supported; {instead}"
        ) from None
    if found and found.four_bit_codecs:  # beside 4-bit layers, FP8 ones keep 16-bit activations too
        found = replace(found, rules=tuple(Rule(weight_only(codec), targets) for codec, targets in found.rules))
    return found and replace(found, method=method)


def _recognize(method: str, settings: Mapping[str, Any], what: str = "", instead: str = _SERVED) -> QuantizedCodec:
    for codec in filter(None, (each.recognize(method, settings) for each in CODECS)):
        return codec
    raise Unsupported(what, instead)


def _read_other(method: str, given: Mapping[str, Any]) -> Quantization:
    codec, fields = _recognize(method, given), msgspec.convert(given, _Exceptions)
    return Quantization((Rule(codec),), (*(fields.modules_to_not_convert or ()), *(fields.ignored_layers or ())))


def _read_awq(given: Mapping[str, Any]) -> Quantization:
    found = _read_other("awq", given)
    texts = "|".join(map(re.escape, found.ignored))  # AutoAWQ looks for each anywhere in a module's name
    return replace(found, ignored=(*found.ignored, f"re:.*({texts})") if texts else ())


def _read_mxfp4(given: Mapping[str, Any]) -> Quantization:
    found = _read_other("mxfp4", given)
    return replace(found, rules=(Rule(found.rules[0].codec, ("experts",)),))  # nothing else is ever quantised so


def _read_gptq(given: Mapping[str, Any]) -> Quantization:
    found, fields, rules = _read_other("gptq", given), msgspec.convert(given, _Gptq), []
    ignored = [*found.ignored, *(() if fields.lm_head else (HEAD_MODULE,))]
    for pattern, changes in (fields.dynamic or {}).items():
        if pattern.startswith("-:"):
            ignored.append(f"re:{pattern[2:]}")
        else:
            rules.append(Rule(_recognize("gptq", {**given, **changes}), (f"re:{pattern.removeprefix('+:')}",)))
    rules.append(Rule(found.rules[0].codec, (EVERY, HEAD_MODULE)))
    steps = fields.modules_in_block_to_quantize or [EVERY]
    only = [module for step in steps for module in ([step] if isinstance(step, str) else step)]
    return Quantization(tuple(rules), tuple(ignored), (*only, HEAD_MODULE))


def _read_modelopt(given: Mapping[str, Any]) -> Quantization | None:
    fields = msgspec.convert(settings := given.get("quantization", given), _ModelOpt)
    if fields.quant_algo is None:
        return None
    layers, in_tower = {EVERY: settings}, {}
    if fields.quant_algo.upper() == "MIXED_PRECISION":
        if not fields.quantized_layers:
            raise Unsupported("to MIXED_PRECISION without quantized_layers", "that key gives each layer's algorithm")
        layers = {name: each for name, each in settings["quantized_layers"].items() if not is_beside_text(f"{name}.")}
        in_tower = {name: each for name, each in settings["quantized_layers"].items() if is_in_tower(f"{name}.")}
    targets = defaultdict(list)
    for name, layer in layers.items():
        targets[_recognize("modelopt", layer, f"to {layer['quant_algo']}", _MODELOPT_SERVED)].append(name)
    for name, layer in in_tower.items():  # an algorithm that the tower alone has must not keep text from being served
        with suppress(Unsupported):
            targets.get(_recognize("modelopt", layer), []).append(name)
    rules = tuple(Rule(codec, tuple(names)) for codec, names in targets.items())
    return Quantization(rules, (*(fields.exclude_modules or ()), *(fields.ignore or ())))


def _read_compressed(given: Mapping[str, Any]) -> Quantization | None:
    fields, targets, blocks = msgspec.convert(given, _Compressed), defaultdict(list), set()
    if fields.transform_config or (fields.sparsity_config or {}).get("format", "dense") != "dense":
        raise Unsupported("and has a transform_config or sparse storage", _SERVED)
    for name, group in (fields.config_groups or {}).items():
        if not (scheme := group.weights):
            continue
        settings = given["config_groups"][name] | {"format": group.format or fields.format}
        codec = _recognize("compressed-tensors", settings, f"to {scheme.type}{scheme.num_bits} by {scheme.strategy}")
        blocks |= {codec.block} if isinstance(codec, Fp8Codec) else set()
        for target in group.targets:
            # A module's name comes before a regex, and that before a class, whatever the order of the groups.
            rank = 2 if target == EVERY else 1 if target.startswith("re:") else 0
            pattern = "re:.*embed_tokens" if target == "Embedding" else target
            targets[rank, codec if group.input_activations else weight_only(codec)].append(pattern)
    if len(blocks) > 1:
        raise Unsupported("in blocks of several shapes", "all FP8 must have the same")
    rules = tuple(Rule(key[1], tuple(targets[key])) for key in sorted(targets, key=lambda key: key[0]))
    return Quantization(rules, fields.ignore or ()) if rules else None


_READERS = {
    "awq": _read_awq,
    "gptq": _read_gptq,
    "modelopt": _read_modelopt,
    "compressed-tensors": _read_compressed,
    "mxfp4": _read_mxfp4,
}
