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


class Answers(NamedTuple):
    opening: dict
    subject: dict
    companion: dict


def _altering(case):
    return frozenset(feature for feature in case if isinstance(feature, f.Altering))


class Shelf:
    layers = (0, 1, 2)

    def __init__(self, folder):
        self.folder = folder
        for name in ("checkpoint", "adapter", "drafter", "_oracle", "_plain"):
            setattr(self, name, cache(getattr(self, name)))

    def checkpoint(self, has_experts):
        if has_experts:  # with a seed under which FP8 KV shows in the text
            return make_checkpoint(self.folder / "experts", "Qwen3Moe", seed=1, num_experts=4, num_experts_per_tok=2)
        return make_checkpoint(self.folder / "dense")

    def adapter(self, has_experts):
        folder = self.folder / f"adapter-{has_experts}"
        return make_adapter(folder, self.checkpoint(has_experts), target_modules="all-linear")

    def drafter(self, method, has_experts):
        return make_drafter(method, self.checkpoint(has_experts), self.folder / f"{method}-{has_experts}")

    def oracle(self, case):
        return self._oracle(_altering(case))

    def plain(self, case):
        """Returns the replies to one request at a time, from a server with only the features that alter answers."""
        return self._plain(_altering(case))

    def _oracle(self, case):
        has_experts = f.EXPERTS in case
        reference = reference_for(self.checkpoint(has_experts), self.adapter(has_experts) if f.LORA in case else None)
        return Oracle(reference, f.FP8_KV in case, f.GRAMMAR.classes if f.GRAMMAR in case else None)

    def _plain(self, case):
        settings, fields = f.settings_for(case, self)[0] | {"engine_loop": "sync"}, f.fields_for(case)
        with thread_server(self.checkpoint(f.EXPERTS in case), **settings) as server:
            opening = server.post(PATH, first := story.opening(**fields))
            subject = server.post(PATH, second := story.subject(tokens_of(opening), **fields))
            answers = Answers(opening, subject, server.post(PATH, story.COMPANION))
        assert self.oracle(case).would_give(first, opening) and self.oracle(case).would_give(second, subject)
        return answers
