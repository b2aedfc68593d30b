"""What the server knows about a model of any family, and the check that two checkpoints compute the same function."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from msgspec import Struct, structs

from monoserve.core.errors import StartupError
from monoserve.media.processor import Processor
from monoserve.models.feed_forward import FeedForwardSpec, Mixture
from monoserve.models.layer_state import AttentionSpec, DeltaNetSpec
from monoserve.models.quantization import Quantization, check_loadable
from monoserve.models.vision import TowerSpec


class Vision(NamedTuple):
    tower: TowerSpec
    processor: Processor


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    norm_eps: float
    tied: bool
    attention: tuple[AttentionSpec, ...]  # one for each layer that is not a delta net
    delta_net: DeltaNetSpec | None
    feed_forward: tuple[FeedForwardSpec, ...]  # one for each layer
    options: Mapping[str, object]  # the family's own settings, such as biases and multipliers
    max_positions: int
    dtype: str | None  # of the checkpoint, if config.json gives it
    overflows_float16: bool
    eos_tokens: frozenset[int]
    quantization: Quantization | None  # of the checkpoint
    family: Struct = field(compare=False)  # the `Family` that builds the model; the fields above hold all its values
    # `with_vision` sets these for the served model. A draft model's config, or an update's, has no vision.
    vision: Vision | None = None
    why_no_images: str = field(default="the model takes only text", compare=False)

    @property
    def num_layers(self) -> int:
        return len(self.feed_forward)

    @property
    def attention_layers(self) -> list[int]:
        """The layer of each entry of `attention`."""
        return [layer for layer in range(self.num_layers) if not (self.delta_net and layer in self.delta_net.layers)]

    @property
    def mixture(self) -> Mixture | None:
        """Returns the shape of the experts, which is the same in every layer that has them."""
        return next((spec.mixture for spec in self.feed_forward if spec.mixture), None)


def arithmetic_of(config: ModelConfig) -> dict[str, Any]:
    """Returns, by name, every setting that decides what given weights compute.

    A field is included unless it is excluded here, so a new field of the config, a spec or a family needs no change.
    """
    excluded = {"dtype", "overflows_float16", "eos_tokens", "quantization", "family", "why_no_images"}
    excluded |= {"attention", "feed_forward", "options", "vision"}  # listed field by field below
    if all(spec.rope.rope_type != "dynamic" for spec in config.attention):  # dynamic scaling begins at that length
        excluded.add("max_positions")
    values = {name: value for name, value in vars(config).items() if name not in excluded}
    layers_with: dict[str, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))  # by name and value
    for layer, settings in (
        *enumerate(map(_settings_of, config.attention)),
        *enumerate(map(vars, config.feed_forward)),
    ):
        for name, value in settings.items():
            layers_with[name][value].append(layer)
    by_layer = {name: _describe(layers) for name, layers in layers_with.items()}
    assert not config.options.keys() & (values | by_layer).keys(), "a family's field would hide a setting"
    if vision := config.vision:
        values |= _arithmetic_of_tower(vision.tower) | {"image processor": vision.processor}
    return {**values, "num_layers": config.num_layers, **by_layer, **config.options}


def _arithmetic_of_tower(tower: TowerSpec) -> dict[str, Any]:
    settings = structs.asdict(tower) | {"rope_theta": tower.rope_base}
    settings.pop("rope_parameters", None)  # releases of transformers spell the same rope differently
    return {"tower": type(tower).__name__} | {f"tower's {name}": value for name, value in settings.items()}


def _settings_of(attention: AttentionSpec) -> dict[str, Any]:
    settings = vars(attention) | structs.asdict(attention.rope)
    del settings["rope"]
    if attention.rope.rope_type not in ("llama3", "yarn"):
        settings["original_max_position_embeddings"] = None
    return settings


def _describe(layers_with: Mapping[object, list[int]]) -> object:
    """Returns the value that all layers share, or else a text that says which layers have which value."""
    if len(layers_with) == 1:
        return next(iter(layers_with))
    return " and ".join(f"{value} in layers {layers}" for value, layers in layers_with.items())


def check_same_model(served: ModelConfig, other: ModelConfig) -> None:
    """Refuses a checkpoint whose weights may fit but are meant for other arithmetic, such as another rope_theta."""
    _check_same(arithmetic_of(replace(served, vision=None)), arithmetic_of(other))
    if new_ends := sorted(token for token in other.eos_tokens - served.eos_tokens if 0 <= token < other.vocab_size):
        raise StartupError(f"the checkpoint's config.json has the eos_token_id {new_ends[0]}, which ends no reply here")
    check_loadable(served.quantization, other.quantization)


def check_same_tower(served: TowerSpec, other: TowerSpec) -> None:
    _check_same(_arithmetic_of_tower(served), _arithmetic_of_tower(other))


def _check_same(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    for name in ours | theirs:  # one architecture may stand for several families, each with its own options
        if (given := theirs.get(name)) != (value := ours.get(name)):
            raise StartupError(f"the checkpoint's config.json gives {name} {given}, and the served one {value}")
