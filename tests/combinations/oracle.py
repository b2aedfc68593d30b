"""Checks a reply against transformers and peft."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, eager_mask, sdpa_mask
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward as attend_with_sinks

from tests.combinations.story import BIAS, PENALTY
from tests.connectors.states import path_of
from tests.operate.traffic import tokens_of
from tests.speculation.steps import LETTERS

_FIRST_CHARACTER = ord("!")  # the tiny tokenizer's token 0


def _attend_to_fp8(module, query, keys, values, *args, **kwargs):
    keys, values = (each.to(torch.float8_e4m3fn).to(query.dtype) for each in (keys, values))
    attend = attend_with_sinks if hasattr(module, "sinks") else sdpa_attention_forward
    return attend(module, query, keys, values, *args, **kwargs)


for kind, mask in {"sdpa": sdpa_mask, "eager": eager_mask}.items():
    transformers.AttentionInterface.register(f"fp8_kv_{kind}", _attend_to_fp8)
    AttentionMaskInterface.register(f"fp8_kv_{kind}", mask)  # or sliding layers would see every token


class Oracle:
    def __init__(self, reference, has_fp8_kv, classes):
        """`classes` are the characters that a grammar allows at each position, in a cycle; or None."""
        self._reference, self._classes = copy.copy(reference), classes
        # A last bit can tip a key or a value to the next FP8 one. Not rounding at all is several times as far off.
        self._tolerance = 0.02 if has_fp8_kv else 2e-4
        if has_fp8_kv:
            self._reference.model = copy.deepcopy(reference.model)
            self._reference.model.set_attn_implementation(f"fp8_kv_{reference.model.config._attn_implementation}")

    def would_give(self, body, reply):
        """Returns whether the reply's tokens are the greedy ones."""
        prompt, output = body["prompt"], tokens_of(reply)
        scores = self._reference.logprobs(prompt + output)[len(prompt) - 1 : -1]
        scores[:, LETTERS] += BIAS
        for place, token in enumerate(output):
            scores[place + 1 :, token] -= PENALTY
            if self._classes:
                allowed = [ord(each) - _FIRST_CHARACTER for each in self._classes[place % len(self._classes)]]
                scores[place, allowed] += 1000
        return scores.argmax(1).tolist() == output

    def assert_logprobs(self, body, reply):
        """Checks everything that the body asks for."""
        if body.get("logprobs") is None:
            return
        [choice], prompt = reply["choices"], body["prompt"]
        tokens, given = prompt + choice["token_ids"], []
        if body["prompt_logprobs"] is not None:
            given = [{key: each["logprob"] for key, each in top.items()} for top in choice["prompt_logprobs"][1:]]
        given += choice["logprobs"]["top_logprobs"]
        first = len(prompt) if body["prompt_logprobs"] is None else 1
        for top, token, row in zip(
            given, tokens[first:], self._reference.logprobs(tokens)[first - 1 : -1], strict=True
        ):
            ids, values = [int(key.removeprefix("token_id:")) for key in top], list(top.values())
            assert token in ids and values == pytest.approx(row[ids].tolist(), abs=self._tolerance)
            assert sorted(values)[:-3:-1] == pytest.approx(row.topk(2).values.tolist(), abs=self._tolerance)

    def assert_states(self, body, reply, layers):
        """Likewise."""
        if (params := body["kv_transfer_params"]).get("save_hidden_states") is False:
            assert not reply.get("kv_transfer_params")
            return
        tokens = body["prompt"] + (tokens_of(reply)[:-1] if params.get("include_output_tokens") else [])
        saved, wanted = load_file(path_of(reply)), self._reference.hidden_states(tokens)[:, list(layers)]
        assert saved["token_ids"].tolist() == tokens and saved["hidden_states"].shape == wanted.shape
        assert ((saved["hidden_states"] - wanted).norm(dim=2) / wanted.norm(dim=2)).max() < self._tolerance
