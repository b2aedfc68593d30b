"""Each feature: what it adds to the settings, to the requests and around them, and the evidence that it acted."""

import itertools

from tests.checkpoints import random_tokens
from tests.combinations.story import BLOCK, SUBJECT_TOKENS, Script, counts_of
from tests.combinations.witness import INTERRUPTED, INTERRUPTIONS
from tests.connectors.states import WITH_OUTPUT
from tests.operate.traffic import is_sleeping
from tests.servers import wait_until

SERVING = {
    "block_size": BLOCK,
    "dtype": "float32",
    "enable_prefix_caching": False,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 4,
    "engine_loop": "tests.combinations.witness:Overlap",
}
_places = itertools.count()


class Feature:
    family = None  # a server has one feature of a family at most
    needs_opening = False

    def __init__(self, name, title):
        self.name, self.title, self._place = name, title, next(_places)

    def __lt__(self, other):
        return self._place < other._place

    def __repr__(self):
        return self.name

    def settings(self, case, shelf):
        """Returns settings for the server and its producer."""
        return {}

    def own_settings(self, case, shelf):
        """Returns settings for the server alone."""
        return {}

    def fields(self):
        """Returns request fields for the opening and the subject."""
        return {}

    def before(self, story):
        """Runs before the opening, if there is one."""

    def between(self, story):
        """Runs between the opening and the subject."""

    def during(self, story, reply):
        """Runs during the subject, whose `reply` is a future."""

    def acted(self, story, shelf):
        """Returns whether the feature acted on the subject, whose answer has been checked already."""
        raise NotImplementedError


class PrefixCache(Feature):
    needs_opening = True

    def settings(self, case, shelf):
        return {"enable_prefix_caching": True}

    def acted(self, story, shelf):
        return story.subject.hits == (1 if HOST_TIER in story.features else 3) * BLOCK


class Chunking(Feature):
    def settings(self, case, shelf):
        return {"max_num_batched_tokens": 16}

    def acted(self, story, shelf):
        return story.seen("chunks") + story.producer_growth.get("witness chunks", 0) > 0


class Preemption(Feature):
    def own_settings(self, case, shelf):
        return {"num_gpu_blocks_override": script_for(case).tight_blocks}

    def acted(self, story, shelf):
        return story.subject.growth["num_preemptions_total"] > 0 and story.seen("returns") > story.seen("interruptions")


class Loop(Feature):
    family = "loop"

    def settings(self, case, shelf):
        return {"engine_loop": f"tests.combinations.witness:{self.name.title()}"}

    def acted(self, story, shelf):
        return story.seen("samples") > 0 and (story.seen("overlaps") > 0) == (self.name == "overlap")


class Sleep(Feature):
    """Sleeps at both levels during the subject's output, with steps in flight. A producer sleeps beforehand."""

    def fields(self):
        return {"priority": INTERRUPTED}

    def between(self, story):
        if story.producer:
            story.producer.post("/sleep?level=2")
            story.producer.post("/wake_up")

    def during(self, story, reply):
        server, earlier = story.server, INTERRUPTIONS * story.number
        for level in range(1, INTERRUPTIONS + 1):
            wait_until(
                lambda count=earlier + level: reply.done() or counts_of(server)["witness interruptions"] == count
            )
            server.post(f"/sleep?level={level}")
            assert is_sleeping(server) and not reply.done()
            server.post("/wake_up")

    def acted(self, story, shelf):
        return story.seen("returns") >= story.seen("interruptions") == INTERRUPTIONS


class PrefillDecode(Feature):
    needs_opening = True

    def own_settings(self, case, shelf):
        # A peer that is asked supplies all that the GPU lacks, which would leave the tier nothing to do.
        return {"remote_prefill_min_tokens": 34 if HOST_TIER in case else 0, "kv_load_failure_policy": "fail"}

    def acted(self, story, shelf):
        turns = [story.opening] if HOST_TIER in story.features else [story.opening, story.subject]
        return all(turn.fetched > BLOCK and turn.growth["nixl_bytes_transferred_sum"] > 0 for turn in turns)


class HostTier(Feature):
    needs_opening = True

    def own_settings(self, case, shelf):
        return {"enable_prefix_caching": True, "kv_offload_gb": 0.001}

    def between(self, story):
        """Evicts and overwrites the opening's pages, except for one if the prefix cache is to act too."""
        case, script = story.features, script_for(story.features)
        if case.isdisjoint(STATES):
            blocks = (script.tight_blocks if PREEMPTION in case else script.all_blocks) - (PREFIX_CACHE in case)
            story.send_aside(random_tokens(blocks * BLOCK - 1, 4))
            return
        story.server.post("/reset_prefix_cache")  # with such layers, no one prompt fills the pool
        if PREFIX_CACHE in case:
            story.send_aside(script.opening()["prompt"][: 2 * BLOCK - 1], **LORA.fields() if LORA in case else {})

    def acted(self, story, shelf):
        return story.subject.recalled == (2 if PREFIX_CACHE in story.features else 3) * BLOCK


class HiddenStates(Feature):
    def own_settings(self, case, shelf):
        return {"hidden_states_layers": list(shelf.layers), "hidden_states_dir": str(shelf.folder / "states")}

    def fields(self):
        return WITH_OUTPUT

    def acted(self, story, shelf):
        saved = len(story.subject.body["prompt"]) + SUBJECT_TOKENS - 1
        return story.subject.growth["hidden_states_saved_tokens_total"] == saved


class Logprobs(Feature):
    def fields(self):
        return {"logprobs": 2, "prompt_logprobs": 2, "return_tokens_as_token_ids": True}

    def acted(self, story, shelf):
        [choice] = story.subject.reply["choices"]
        return bool(choice["logprobs"] and choice.get("prompt_logprobs"))


class Speculation(Feature):
    family = "drafter"

    def settings(self, case, shelf):
        drafter = shelf.drafter(self.name, model_of(case))
        return {"speculative_config": drafter | {"num_speculative_tokens": 3, "adaptive": False}}

    def acted(self, story, shelf):
        accepted = SUBJECT_TOKENS - story.seen("samples")
        return 0 < accepted < 3 * story.seen("drafts")


class Altering(Feature):
    """A feature that changes the answer by design, so the plain run has it too."""

    def acted(self, story, shelf):
        return not shelf.oracle(story.features - {self}).would_give(story.subject.body, story.subject.reply)


class Grammar(Altering):
    # What is allowed depends on the position, so a matcher that is a token ahead or behind gives another text.
    classes = ("abc", "abc", "abc", "abc", "0123456789")

    def fields(self):
        return {"structured_outputs": {"regex": "(" + "".join(f"[{each}]" for each in self.classes) + ")+"}}


class Lora(Altering):
    def settings(self, case, shelf):
        return {"enable_lora": True, "lora_modules": [f"tuned={shelf.adapter(model_of(case))}"]}

    def fields(self):
        return {"model": "tuned"}

    def before(self, story):
        """Leaves the base model's KV of the same tokens in every cache."""
        story.send_aside(script_for(story.features).opening()["prompt"])


class Fp8Kv(Altering):
    def settings(self, case, shelf):
        return {"kv_cache_dtype": "fp8"}


class State(Altering):
    """Layers that keep something other than all tokens. A story then needs other lengths to show the same things."""

    family = "state"

    def __init__(self, name, title, script):
        super().__init__(name, title)
        self.script = script


FEATURES = [
    PREFIX_CACHE := PrefixCache("prefix_cache", "Prefix cache"),
    CHUNKING := Chunking("chunking", "Chunked prompts"),
    PREEMPTION := Preemption("preemption", "Preemption"),
    OVERLAP := Loop("overlap", "`overlap` loop"),
    SYNC := Loop("sync", "`sync` loop"),
    SLEEP := Sleep("sleep", "[Sleep](sleep.md)"),
    PREFILL_DECODE := PrefillDecode("prefill_decode", "[Prefill and decode](disaggregation.md)"),
    HOST_TIER := HostTier("host_tier", "[Host tier](kv-cache.md)"),
    HIDDEN_STATES := HiddenStates("hidden_states", "[Hidden states](hidden-states.md)"),
    GRAMMAR := Grammar("grammar", "[Grammar](structured-output.md)"),
    LOGPROBS := Logprobs("logprobs", "[Logprobs](api.md#logprobs)"),
    LORA := Lora("lora", "[LoRA](lora.md)"),
    NGRAM := Speculation("ngram", "[Drafts](speculation.md) by `ngram`"),
    DRAFT_MODEL := Speculation("draft_model", "Drafts by `draft_model`"),
    EAGLE3 := Speculation("eagle3", "Drafts by `eagle3`"),
    FP8_KV := Fp8Kv("fp8_kv", "[FP8 KV](models.md#fp8)"),
    EXPERTS := Altering("experts", "[Experts](models.md)"),  # the shelf picks the checkpoint
    WINDOWS := State("windows", "[Sliding windows](kv-cache.md#cache-groups)", Script(36, 28, 6, 11)),
    RECURRENT := State("recurrent", "[Recurrent state](kv-cache.md#recurrent-state)", Script(56, 30, 10, 14)),
]
DRAFTERS = (NGRAM, DRAFT_MODEL, EAGLE3)
STATES = (WINDOWS, RECURRENT)


def model_of(case):
    """Returns the name of the case's checkpoint."""
    return "+".join(feature.name for feature in (EXPERTS, *STATES) if feature in case) or "dense"


def script_for(case):
    return next((feature.script for feature in STATES if feature in case), Script())


def settings_for(case, shelf):
    """Returns the settings of a producer or a plain server, and the further ones of the server under test."""
    shared, own = SERVING | {"num_gpu_blocks_override": script_for(case).all_blocks}, {}
    for feature in sorted(case):
        shared |= feature.settings(case, shelf)
        own |= feature.own_settings(case, shelf)
    return shared, own


def fields_for(case):
    return {name: value for feature in sorted(case) for name, value in feature.fields().items()}
