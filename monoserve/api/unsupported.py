"""Fields of other servers or other routes that are refused, because ignoring them would change the result.

Each field is listed with the values that have no effect, which are accepted. A body struct that declares one of these
fields supports it.
"""

from typing import Any

UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "enable_thinking": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "reasoning": ({},),
    "reasoning_effort": (),
    "repetition_detection": (),
    "return_assistant_tokens_mask": (False,),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "system": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "web_search_options": (),
}
# These extra fields cannot change a prompt's tokens, so /tokenize ignores them and accepts a whole chat body.
UNSUPPORTED_IN_GENERATION = UNSUPPORTED | {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "background": (False,),
    "context_management": ([],),
    "conversation": (),
    "ec_transfer_params": ({},),
    "echo": (False,),
    "ebnf": (),
    "enable_response_messages": (False,),
    "grammar": ("",),
    "image": ({},),
    "include": ([],),
    "input": ("", []),
    "instructions": ("",),
    "json_schema": ({},),
    "logprobs": (False,),
    "lora_path": (),
    "max_completion_tokens": (),
    "max_new_tokens": (),
    "max_output_tokens": (),
    "messages": ([],),
    "min_new_tokens": (0,),
    "moderation": (),
    "previous_input_messages": ([],),
    "previous_response_id": (),
    "prompt": ("",),
    "regex": (),
    "repeat_penalty": (1,),
    "stop_sequences": ([],),
    "text": ({}, {"format": {"type": "text"}}),
    "thinking": ({},),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
    "typical_p": (1,),
}

_LENGTH = "send max_tokens, or max_output_tokens to /v1/responses"
_EFFORT = "a chat takes reasoning_effort, and /v1/responses takes reasoning.effort"
INSTEAD = {
    **dict.fromkeys(["max_completion_tokens", "max_new_tokens", "max_output_tokens"], _LENGTH),
    **dict.fromkeys(["reasoning", "reasoning_effort", "thinking"], _EFFORT),
    **{name: f"send structured_outputs.{name.removeprefix('guided_')}" for name in UNSUPPORTED if "guided_" in name},
    **dict.fromkeys(["ebnf", "grammar", "json_schema", "regex"], "send structured_outputs"),
    "enable_thinking": "send it in chat_template_kwargs",
    "stop_sequences": "send stop",
    "text": "send response_format",
}
