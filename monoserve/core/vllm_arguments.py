"""Arguments of vLLM's Python classes that monoserve lacks, for the scripts that pass them."""

from collections.abc import Mapping
from typing import Any

from monoserve.core.errors import InvalidRequest

_OFF: tuple[Any, ...] = (False, [], {})
_CONSTRAIN = "use structured_outputs=StructuredOutputsParams(...)"
# Each name has the values that cannot change a result, where None stands for all, and what to use instead.
VLLM_ARGUMENTS: dict[str, tuple[tuple[Any, ...] | None, str]] = {
    **dict.fromkeys(["skip_clone", "spaces_between_special_tokens", "trace_headers"], (None, "")),
    **dict.fromkeys(["guided_decoding", "guided_options_request"], (_OFF, _CONSTRAIN)),
    **dict.fromkeys(["prompt_adapter_request", "repetition_detection"], (_OFF, "remove it")),
    "best_of": ((1,), "ask for `n` choices with logprobs=0, and compare their cumulative_logprob"),
    "data_parallel_rank": ((0,), "start one engine for each GPU"),
    "flat_logprobs": (_OFF, "read logprobs as a list of dicts"),
    "logits_processors": (_OFF, "use logit_bias, allowed_token_ids, bad_words or structured_outputs"),
    "logprob_token_ids": (_OFF, "use `logprobs`, or score a prompt that ends in the token with prompt_logprobs=0"),
    "priority": (_OFF, "pass it to generate() or enqueue()"),
    "prompt_token_ids": (_OFF, "pass TokensPrompt(prompt_token_ids=...) as the prompt"),
    "skip_reading_prefix_cache": (_OFF, "give the prompt a cache_salt of its own"),
    "truncate_prompt_tokens": (_OFF, 'pass tokenization_kwargs={"truncate_prompt_tokens": ...} beside the prompts'),
    "use_beam_search": (_OFF, "sample `n` choices"),
}


def refuse_unsupported(arguments: Mapping[str, object]) -> None:
    """Refuses arguments that nothing reads, unless they are None or are vLLM's own and have no effect."""
    for name, value in arguments.items():
        harmless, advice = VLLM_ARGUMENTS.get(name, ((), "remove it"))
        if value is None or harmless is None:
            continue
        if not any(isinstance(value, type(each)) and value == each for each in harmless):
            raise InvalidRequest(f"monoserve does not support `{name}` here; {advice}", name)
