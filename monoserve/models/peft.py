"""Reads a LoRA adapter as PEFT saves it, and packs it into the model's layout. Nothing of PEFT is imported."""

import hashlib
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from msgspec import Meta, Struct
from torch import Tensor

from monoserve.core.adapter import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_TENSORS
from monoserve.core.errors import AdapterMissing, StartupError
from monoserve.core.files import read_json
from monoserve.core.flags import read_json_flag
from monoserve.core.settings import SourceSettings
from monoserve.models.adapters import AdapterLayout
from monoserve.models.checkpoint import HubFailed, find_folder
from monoserve.models.codecs.plain import FLOATS
from monoserve.models.feed_forward import Mixture
from monoserve.models.names import EMBEDDING, HEAD, is_beside_text, is_in_tower, without_image_prefix
from monoserve.models.shards import Stored, index_shards
from monoserve.models.weight import Fingerprint
from monoserve.models.weights import Weights

_MERGE = "merge it into the model with PEFT's merge_and_unload, and serve that"

# Options that matter only in training, or that only choose the modules, which the tensors' names show anyway. Every
# other option must be unset, so an option from a later PEFT is refused until it is listed here.
_INERT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "runtime_config", "fan_in_fan_out"),
    *("lora_dropout", "eva_config", "megatron_config", "megatron_core", "qalora_group_size"),
    *("astra_config", "corda_config", "loftq_config", "lora_ga_config"),  # unused unless init_lora_weights says so
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "merge_weights", "unsloth_version"),  # from other trainers
}
_CHANGING = {
    *("use_dora", "use_qalora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication"),
    "alora_invocation_tokens",
}
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # The other initialisations, such as PiSSA, change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_TENSOR_NAME = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")  # torch.compile's and FSDP's
_HEAD_OR_EMBEDDING = re.compile(r"\b(lm_head|embed_tokens)\b")
_WHOLE_MATRIX = re.compile(r"(\.base_layer|\.original_module|\.modules_to_save(\.default)?)?\.weight")
_EXPERT_PARTS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_UPRIGHT_SINCE = [0, 19, 1]  # before this release, PEFT swapped an expert's inputs and outputs

_Rank = Annotated[int, Meta(ge=1)]
_Pair = tuple[Stored, Stored]  # A and B


class _Config(Struct):
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []
    peft_version: str = ""


class _Use(NamedTuple):
    """The modules that one pair of A and B matrices adapts, and how."""

    modules: list[list[str]]  # the modules that share A and divide B's rows: one list for each expert, or a single list
    rank: int
    scale: float
    is_transposed: bool = False
    is_interleaved: bool = False  # the modules take B's rows in turn


class _Stacking(NamedTuple):
    """What the shapes of an adapter for stacked experts do not tell."""

    transposes_squares: bool | None  # None if that cannot be known
    is_interleaved: bool


class Packing(NamedTuple):
    digest: bytes  # of the decoder's weights. It depends on no server setting
    changes_tower: bool


class PeftFolder:
    """An adapter's folder. The constructor fetches the files and checks the options, and needs no model."""

    def __init__(self, path: str, source: SourceSettings) -> None:
        self._folder = _fetch(path, source)
        self.address = str(self._folder) if os.path.isdir(os.path.expanduser(path)) else path  # for other processes
        self._config = config = _read_config(self._folder / ADAPTER_CONFIG)
        try:
            self._ranks = [(_pattern(key), rank) for key, rank in config.rank_pattern.items()]
            self._alphas = [(_pattern(key), alpha) for key, alpha in config.alpha_pattern.items()]
        except (re.error, OverflowError) as error:
            raise StartupError(f"a key of rank_pattern or alpha_pattern is no regular expression: {error}") from None

    def pack(
        self, layout: AdapterLayout, max_rank: int, served: Mapping[str, Fingerprint], weights: Weights, packed: Tensor
    ) -> Packing:
        """Fills `packed`, which must hold zeros. `served` has the fingerprints of the model's embedding and head."""
        digest, filled = hashlib.sha256(), set[str]()
        pairs = _pairs(index := index_shards([self._folder / ADAPTER_TENSORS]), served)
        stacking = self._stacking(pairs, weights.mixture)
        for name, stored in sorted(pairs.items()):
            if without_image_prefix(name) in weights.unused:
                continue
            use = self._use_of(name, stored, layout, max_rank, stacking)
            a, b = map(Stored.read, stored)
            digest.update(repr((use, a.dtype, b.dtype)).encode())
            for matrix in (a, b):
                digest.update(_bytes_of(matrix))
            a, b = _unstack(a, b, use, packed.dtype)
            if not all(bound.isfinite() for matrix in (a, b) for bound in matrix.aminmax()):
                dtype = str(packed.dtype).removeprefix("torch.")
                raise StartupError(f"its weights for {name} are not all finite in {dtype}")
            for modules, its_a, its_b in zip(use.modules, a, b, strict=True):
                shares = (
                    its_b.unflatten(0, (-1, len(modules))).unbind(1)
                    if use.is_interleaved
                    else its_b.chunk(len(modules))
                )
                for module, rows in zip(modules, shares, strict=True):
                    if module in filled:
                        raise StartupError(f"it adapts {module} twice")
                    filled.add(module)
                    layout.write(packed, module, its_a, rows)
        if not filled:
            raise StartupError("it has no weights for the language model")
        return Packing(digest.digest(), _changes_tower(index))

    def _stacking(self, pairs: Mapping[str, _Pair], mixture: Mixture | None) -> _Stacking:
        if mixture and mixture.transposed and not mixture.interleaved:  # it depends on the release of transformers
            return _Stacking(None, False)
        if not mixture or not mixture.interleaved:
            version = [int(part) for part in re.findall(r"\d{1,9}", self._config.peft_version)[:3]]
            return _Stacking(version < _UPRIGHT_SINCE, False)
        # PEFT takes gpt-oss's experts upright, unless transformers is too old to tell it how they lie. Where down_proj
        # is square, only the shapes of gate_up_proj can show that.
        sides = {(a.shape[1], b.shape[0]) for name, (a, b) in pairs.items() if ".experts" in name}
        return _Stacking((2 * mixture.inner_size, mixture.inner_size) in sides, True)

    def _use_of(self, name: str, stored: _Pair, layout: AdapterLayout, max_rank: int, stacking: _Stacking) -> _Use:
        name = name.removesuffix(".base_layer")  # PEFT wraps a module once for each adapted parameter
        module = without_image_prefix(name)
        if module not in layout.modules and not _experts_of(module, layout):  # transformers 5 renames Mixtral's
            module = module.replace(".mlp.", ".block_sparse_moe.")
        if experts := _experts_of(module, layout):
            return self._use_for_experts(name, stored, experts, layout, max_rank, stacking)
        if module not in layout.modules:
            raise StartupError(f"it adapts {name}, which is no linear layer of this model; is it for another?")
        place, (rank, scale) = layout.modules[module], self._rank_and_scale(self._target_of(name), max_rank)
        _check_shapes(name, stored, (rank, place.inputs.size), (place.outputs.size, rank))
        return _Use([[module]], rank, scale)

    def _use_for_experts(
        self,
        name: str,
        stored: _Pair,
        experts: list[list[str]],
        layout: AdapterLayout,
        max_rank: int,
        stacking: _Stacking,
    ) -> _Use:
        """Handles a parameter that stacks a layer's experts. Only its shape tells gate_up_proj from down_proj."""
        gate, sides = layout.modules[experts[0][0]], (stored[0].shape[1], stored[1].shape[0])
        hidden, inner = gate.inputs.size, gate.outputs.size
        if sorted(sides) == sorted((hidden, inner)):
            name, parts, inputs, outputs = f"{name}.down_proj", slice(2, 3), inner, hidden
        else:
            name, parts, inputs, outputs = f"{name}.gate_up_proj", slice(2), hidden, 2 * inner
        rank, scale = self._rank_and_scale(name, max_rank)
        is_transposed = stacking.transposes_squares if inputs == outputs else sides == (outputs, inputs)
        if is_transposed is None:
            raise StartupError(f"its matrices for the square {name} may be meant either way round; {_MERGE}")
        if is_transposed:
            inputs, outputs = outputs, inputs
        _check_shapes(name, stored, (len(experts) * rank, inputs), (outputs, rank * len(experts)))
        return _Use([modules[parts] for modules in experts], rank, scale, is_transposed, stacking.is_interleaved)

    def _target_of(self, name: str) -> str:
        """Returns the name that patterns must match: the module's, or its weight's if that is a target parameter."""
        weight = f"{name}.weight"
        return weight if any(f".{weight}".endswith(f".{each}") for each in self._config.target_parameters) else name

    def _rank_and_scale(self, target: str, max_rank: int) -> tuple[int, float]:
        config = self._config
        rank = next((rank for pattern, rank in self._ranks if pattern.match(target)), config.r)
        alpha = next((alpha for pattern, alpha in self._alphas if pattern.match(target)), config.lora_alpha)
        if rank > max_rank:
            raise StartupError(f"its rank for {target} is {rank}, but --max-lora-rank is {max_rank}; raise that")
        return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)


def _fetch(path: str, source: SourceSettings) -> Path:
    try:
        folder = find_folder(path, ADAPTER_FILES, source)
    except HubFailed as error:
        raise AdapterMissing(f"{path} is not a folder, and could not be fetched from Hugging Face: {error}") from None
    if folder is None:
        raise AdapterMissing(f"{path} is not a folder; give an adapter's folder, or its name on Hugging Face")
    if not os.path.isfile(folder / ADAPTER_CONFIG):
        raise AdapterMissing(f"{path} has no {ADAPTER_CONFIG}; name the folder that PEFT's save_pretrained wrote")
    if not os.path.isfile(folder / ADAPTER_TENSORS):
        raise StartupError(
            f"{path} has no {ADAPTER_TENSORS}; monoserve reads weights from safetensors files only. Convert an "
            "adapter_model.bin with safetensors.torch.save_file(torch.load(OLD, weights_only=True), NEW)"
        )
    return folder.absolute()


def _read_config(path: Path) -> _Config:
    given: dict[str, Any] = read_json(path)
    if isinstance(saved := given.get("modules_to_save"), list):  # the head and the embedding are judged by value
        given["modules_to_save"] = [module for module in saved if not _HEAD_OR_EMBEDDING.search(str(module))]
    for name in sorted(given.keys() - _INERT - set(_Config.__struct_fields__), key=lambda name: name != "peft_type"):
        if (value := given[name]) and value not in _ALLOWED.get(name, ()):
            is_known = name in _CHANGING or name in _ALLOWED
            raise StartupError(
                f"its {ADAPTER_CONFIG} sets {name} to {value!r:.100}, and monoserve serves plain LoRA only; "
                + ("" if is_known else "remove that if it changes nothing in inference, or else ")
                + _MERGE
            )
    if unset := [name for name in ("r", "lora_alpha") if given.get(name, 1) is None]:
        raise StartupError(f"its {ADAPTER_CONFIG} has null for {unset[0]}, which scales the adapter")
    return read_json_flag(given, _Config, f"its {ADAPTER_CONFIG}")


def _pattern(key: str) -> re.Pattern[str]:
    """Compiles a key by PEFT's rule: the key must match the end of a name, from a dot on."""
    return re.compile(rf"(.*\.)?({key})$")


def _pairs(index: dict[str, Stored], served: Mapping[str, Fingerprint]) -> dict[str, _Pair]:
    """Returns the A and B matrices of each adapted module, by the module's name in transformers."""
    halves: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, stored in index.items():
        name = _WRAPPERS.sub("", name).removeprefix("base_model.model.")
        if is_beside_text(name):
            continue
        if found := _HEAD_OR_EMBEDDING.search(name):
            _check_untouched(found[0], name[found.end() :], stored, served)
            continue
        if not (found := _TENSOR_NAME.fullmatch(name)):
            raise StartupError(f"it holds {name}, which is neither a lora_A nor a lora_B matrix")
        if stored.dtype not in FLOATS or len(stored.shape) != 2:
            raise StartupError(f"its {name} is {stored.dtype} {list(stored.shape)}, and not a matrix of floats")
        if halves[found[1]].setdefault(found[2], stored) is not stored:
            raise StartupError(f"it adapts {found[1]} twice")
    for module, half in halves.items():
        if len(half) == 1:
            raise StartupError(f"it has only one of lora_A and lora_B for {module}")
    return {module: (half["A"], half["B"]) for module, half in halves.items()}


def _changes_tower(index: Mapping[str, Stored]) -> bool:
    """Training on text alone leaves each of the tower's B matrices at zero, and such a pair changes nothing."""
    for name, stored in index.items():
        if is_in_tower(name):
            if not (found := _TENSOR_NAME.fullmatch(name)) or stored.dtype not in FLOATS:
                return True
            if found[2] == "B" and stored.read().float().any():
                return True
    return False


def _check_untouched(module: str, suffix: str, stored: Stored, served: Mapping[str, Fingerprint]) -> None:
    """Refuses an embedding or head that differs from the model's. PEFT may save both even if they are unchanged."""
    original = served[HEAD if module == "lm_head" else EMBEDDING]
    if not _WHOLE_MATRIX.fullmatch(suffix):
        reason = f"it holds {module}{suffix}"
    elif stored.shape != original.shape:
        reason = f"its copy is {list(stored.shape)}, and the model's {list(original.shape)}"
    elif stored.dtype not in FLOATS or not original.matches(stored.read()):
        reason = "its copy has other values than the served model's"
    else:
        return
    raise StartupError(f"it changes {module}: {reason}. monoserve adapts neither the head nor the embedding; {_MERGE}")


def _experts_of(module: str, layout: AdapterLayout) -> list[list[str]]:
    """Returns the gate, up and down modules of each expert under `module`."""
    for parts in _EXPERT_PARTS:
        names = ([f"{module}.{expert}.{part}" for part in parts] for expert in itertools.count())
        if experts := list(itertools.takewhile(lambda each: each[0] in layout.modules, names)):
            return experts
    return []


def _check_shapes(name: str, stored: _Pair, a_shape: tuple[int, int], b_shape: tuple[int, int]) -> None:
    a, b = stored
    if (a.shape, b.shape) != (a_shape, b_shape):
        raise StartupError(
            f"its matrices for {name} are {list(a.shape)} and {list(b.shape)}, but this model and the rank in its "
            f"{ADAPTER_CONFIG} need {list(a_shape)} and {list(b_shape)}; is it for another model?"
        )


def _bytes_of(matrix: Tensor) -> memoryview:
    return matrix.view(torch.uint8).numpy().data


def _unstack(a: Tensor, b: Tensor, use: _Use, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns A as [expert, rank, inputs], and B as [expert, outputs, rank] with the scale applied."""
    a, b = a.unflatten(0, (-1, use.rank)), b.unflatten(1, (use.rank, -1)).permute(2, 0, 1)
    if use.is_transposed:
        a, b = b.mT, a.mT
    return a.contiguous().to(dtype), (b.contiguous().float() * use.scale).to(dtype)
