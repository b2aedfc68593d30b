"""What cases share, each made when it is first needed: checkpoints, adapters, drafters, and the right answers."""

from functools import cache
from typing import NamedTuple

from tests.checkpoints import make_checkpoint
from tests.combinations import features as f
from tests.combinations import story
from tests.combinations.oracle import Oracle
from tests.lora.adapters import make_adapter, reference_for
from tests.operate.traffic import tokens_of
from tests.pair.router import PATH
from tests.servers import thread_server
from tests.speculation.steps import make_drafter

_SHARING_KV = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARING_KV |= {"num_kv_shared_layers": 1}
_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_CHECKPOINTS = {  # with seeds under which FP8 KV shows in the text
    "dense": ("Llama", {}),
    "experts": ("Qwen3Moe", {"seed": 1, "num_experts": 4, "num_experts_per_tok": 2}),
    "windows": ("Gemma4Text", _SHARING_KV | {"enable_moe_block": False}),
    "experts+windows": ("Gemma4Text", _SHARING_KV),
    "recurrent": ("Qwen3_5Text", _TWO_LAYERS | {"seed": 2}),
    "experts+recurrent": ("Qwen3_5MoeText", _TWO_LAYERS | {"seed": 3}),
}


class Answers(NamedTuple):
    opening: dict
    subject: dict
    companion: dict


def _altering(case):
    return frozenset(feature for feature in case if isinstance(feature, f.Altering))


class Shelf:
    layers = (0, 1, 2)

    def __init__(self, folder, checkpoints=_CHECKPOINTS):
        self.folder, self._checkpoints = folder, checkpoints
        for name in ("checkpoint", "adapter", "drafter", "_oracle", "_plain"):
            setattr(self, name, cache(getattr(self, name)))

    def checkpoint(self, model):
        architecture, options = self._checkpoints[model]
        return make_checkpoint(self.folder / model, architecture, **options)

    def adapter(self, model):
        return make_adapter(self.folder / f"adapter-{model}", self.checkpoint(model), target_modules="all-linear")

    def drafter(self, method, model):
        imitated = "dense" if method == "draft_model" and "recurrent" in model else model  # which no draft model may be
        return make_drafter(method, self.checkpoint(imitated), self.folder / f"{method}-{model}")

    def oracle(self, case):
        return self._oracle(_altering(case))

    def plain(self, case):
        """Returns the replies to one request at a time, from a server with only the features that alter answers."""
        return self._plain(_altering(case))

    def _oracle(self, case):
        model = f.model_of(case)
        reference = reference_for(self.checkpoint(model), self.adapter(model) if f.LORA in case else None)
        return Oracle(reference, f.FP8_KV in case, f.GRAMMAR.classes if f.GRAMMAR in case else None)

    def _plain(self, case):
        settings, fields = f.settings_for(case, self)[0] | {"engine_loop": "sync"}, f.fields_for(case)
        script = f.script_for(case)
        with thread_server(self.checkpoint(f.model_of(case)), **settings) as server:
            opening = server.post(PATH, first := script.opening(**fields))
            subject = server.post(PATH, second := script.subject(tokens_of(opening), **fields))
            answers = Answers(opening, subject, server.post(PATH, story.COMPANION))
        assert self.oracle(case).would_give(first, opening) and self.oracle(case).would_give(second, subject)
        return answers
