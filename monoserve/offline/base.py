"""What `LLM` and `AsyncLLM` have in common: the members that never wait for the engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from torch import Tensor

from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.core.sampling import SamplingParams
from monoserve.engine.build import LoadedModel
from monoserve.models.matching import check_tensors
from monoserve.observe.profile_options import ProfileOptions, read_profile_options
from monoserve.offline.engine_args import EngineArgs

NewWeights = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

INSTEAD_OF_INTERNALS = "use max_model_len, get_tokenizer(), get_metrics() or update_weights(), and AsyncLLM to stream"
INSTEAD_OF_BEAMS = "sample `n` choices with logprobs=0, and compare their cumulative_logprob"
_NO_POOLING = "monoserve only generates text"
_INSTEAD = {
    **dict.fromkeys(["embed", "encode"], f"{_NO_POOLING}; for a text's tokens use get_tokenizer().encode()"),
    **dict.fromkeys(["classify", "score", "reward"], f"{_NO_POOLING}; ask for the labels' `logprobs`"),
    **dict.fromkeys(["llm_engine", "engine", "engine_core", "model_config", "vllm_config"], INSTEAD_OF_INTERNALS),
    **dict.fromkeys(
        ["collective_rpc", "apply_model", "init_weight_transfer_engine", "start_weight_update", "finish_weight_update"],
        "the model runs in this process, so pass new weights to update_weights() as tensors",
    ),
    **dict.fromkeys(["add_request", "step"], "use AsyncLLM.generate(), or LLM.enqueue()"),
    "beam_search": INSTEAD_OF_BEAMS,
    "from_vllm_config": "use from_engine_args()",
    "set_tokenizer": "pass tokenizer=FOLDER when you make it",
}


class Update(NamedTuple):
    """The arguments of `WeightStore.write`."""

    tensors: Iterable[tuple[str, Tensor]]
    is_checked: bool


class BaseLLM(ABC):
    @property
    @abstractmethod
    def _model(self) -> LoadedModel: ...

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, *, usage_context: object = None) -> Self:
        """`usage_context` is accepted because vLLM has it; monoserve reports no usage."""
        return cls(**vars(engine_args))

    @property
    def max_model_len(self) -> int:
        return self._model.max_model_len

    @property
    def weight_version(self) -> str:
        return self._model.engine.store.version

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the defaults from the model's generation_config.json, which apply when no parameters are given."""
        return self._model.generation_config.sampling_params({}, 16, self.max_model_len)

    def get_tokenizer(self) -> Any:
        """Returns the model's tokenizer as transformers loads it. Changing it does not affect the engine's own."""
        if "_tokenizer" not in vars(self):
            try:
                from transformers import AutoTokenizer
            except ImportError as error:
                raise ImportError("get_tokenizer() needs transformers: pip install transformers") from error
            self._tokenizer = AutoTokenizer.from_pretrained(self._model.text_folder, trust_remote_code=False)
        return self._tokenizer

    if not TYPE_CHECKING:  # a type checker that saw it would let any misspelt name pass

        def __getattr__(self, name: str) -> Any:
            advice = f"; {_INSTEAD[name]}" if name in _INSTEAD else ""
            raise AttributeError(f"monoserve's {type(self).__name__} has no {name!r}{advice}", name=name, obj=self)

    def _check_update(self, weights: NewWeights) -> Update:
        """Checks a dict or a list whole, which blocks. An iterator is checked as it is written."""
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        if is_checked := isinstance(weights, Mapping | Sequence):
            try:
                check_tensors(self._model.engine.store.weights, pairs)
            except StartupError as error:
                raise InvalidRequest(f"{error}. No weight has changed") from None
        return Update(pairs, is_checked)

    def _profile_options(
        self, prefix: str | None, delay: int | None, most: int | None, kwargs: dict[str, Any] | None
    ) -> ProfileOptions:
        given = {"profile_prefix": prefix, "delay_iterations": delay, "max_iterations": most, "profiler_kwargs": kwargs}
        return read_profile_options(given, self._model.engine.profiler.config)


def listed(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
