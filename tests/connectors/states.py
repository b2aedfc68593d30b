"""Reads saved hidden states, and compares them with transformers'."""

import torch
from safetensors.torch import load_file

from tests.pair.router import PATH

UNSAVED = {"kv_transfer_params": {"save_hidden_states": False}}
WITH_OUTPUT = {"kv_transfer_params": {"include_output_tokens": True}}


def path_of(reply):
    return reply["kv_transfer_params"]["hidden_states_path"]


def assert_states(states, reference, tokens, layers):
    """Compares each row of each layer on its own, so that one wrong row cannot hide among many."""
    expected = reference.hidden_states(tokens)[:, list(layers)]
    assert states.shape == expected.shape and states.dtype == torch.float32
    error = ((states - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    assert error < 1e-4
    return error


def assert_file(path, reference, tokens, layers):
    saved = load_file(path)
    assert saved.keys() == {"hidden_states", "token_ids"}
    assert saved["token_ids"].dtype == torch.int64 and saved["token_ids"].tolist() == tokens
    return assert_states(saved["hidden_states"], reference, tokens, layers)


def assert_saves(server, body, reference, layers):
    """Sends the request, and returns the reply and the worst error."""
    reply = server.post(PATH, body)
    output = reply["choices"][0]["token_ids"]
    with_output = body.get("kv_transfer_params", {}).get("include_output_tokens")
    tokens = body["prompt"] + (output[:-1] if with_output else [])
    return reply, assert_file(path_of(reply), reference, tokens, layers)
