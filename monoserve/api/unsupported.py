"""Fields of OpenAI's, vLLM's and other routes' that would change the result, and so are refused and not ignored.

Each is listed with the values that ask for nothing. A body that declares one supports it.
"""

from typing import Any

UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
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
    "thinking_token_budget": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "web_search_options": (),
}
# The further ones cannot change a prompt's tokens, so /tokenize takes a whole chat's body.
UNSUPPORTED_IN_GENERATION = UNSUPPORTED | {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "background": (False,),
    "best_of": (1,),
    "context_management": ([],),
    "conversation": (),
    "ec_transfer_params": ({},),
    "echo": (False,),
    "enable_response_messages": (False,),
    "image": ({},),
    "include": ([],),
    "input": ("", []),
    "instructions": ("",),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_new_tokens": (),
    "max_output_tokens": (),
    "messages": ([],),
    "moderation": (),
    "previous_input_messages": ([],),
    "previous_response_id": (),
    "prompt": ("",),
    "stop_sequences": ([],),
    "text": ({}, {"format": {"type": "text"}}),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}

_LENGTH = "send max_tokens, or max_output_tokens to /v1/responses"
_EFFORT = "a chat takes reasoning_effort, and /v1/responses takes reasoning.effort"
INSTEAD = {
    **dict.fromkeys(["max_completion_tokens", "max_new_tokens", "max_output_tokens"], _LENGTH),
    **dict.fromkeys(["reasoning", "reasoning_effort"], _EFFORT),
    **{name: f"send structured_outputs.{name.removeprefix('guided_')}" for name in UNSUPPORTED if "guided_" in name},
    "enable_thinking": "send it in chat_template_kwargs",
    "stop_sequences": "send stop",
    "text": "send response_format",
}
