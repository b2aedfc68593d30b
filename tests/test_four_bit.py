"""Whole models with packed weights against transformers on the dequantised ones, alone and with other features."""

import json
import shutil

import pytest
import torch

from monoserve import LLM
from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.models import shards
from monoserve.models.cost import CostModel
from monoserve.models.registry import read_config
from tests import four_bit
from tests.checkpoints import Reference, edit_json, random_tokens
from tests.engines import load, run, score
from tests.four_bit import FORMS, SIZES, held_packed, is_usual, make_packable, pack_checkpoint, with_head
from tests.pair.conftest import spawn, stack, start  # noqa: F401
from tests.pair.router import Growth, ask, send_prefill_request, tokens
from tests.quantized import read_all, rewrite
from tests.speculation.drafts import make_head
from tests.speculation.steps import JOBS, assert_some_accepted_and_some_rejected, drafting
from tests.test_models import check_half_precision
from tests.test_offload import offloaded  # noqa: F401
from tests.test_together import PROMPT, SMALL, answer
from tests.whole import make_whole

pytestmark = pytest.mark.usefixtures("with_packed")

PROMPTS = [random_tokens(length, length) for length in (1, 5, 150)]
UP = "model.layers.1.mlp.up_proj"
CASES = [
    ("Qwen2", "awq"),
    ("Qwen3_5MoeText", "gptq"),
    ("Mixtral", "gptq-zeros"),
    ("Gemma3Text", "gptq-v2-rows"),
    ("Gemma4Text", "w4a16"),
    ("Qwen3Moe", "w4a16-zeros"),
    ("Llama4Text", "w4a16"),
    ("GraniteMoeHybrid", "nvfp4"),
    ("Ministral3", "mxfp4"),
    ("Qwen3Moe", "modelopt"),
    ("Llama", "fp8-rows"),
    ("Qwen3Moe", "fp8-blocks"),
]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return make_packable(tmp_path_factory.mktemp("llama") / "m")


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return make_packable(tmp_path_factory.mktemp("moe") / "m", "Qwen3Moe")


def assert_agrees(folder, exact, max_tokens=3, **settings):
    engine = load(folder, max_num_batched_tokens=128, max_num_seqs=4, **settings).engine
    texts, ours = score(engine, PROMPTS, max_tokens)
    torch.testing.assert_close(ours, torch.cat(list(map(Reference(exact).score, texts))), atol=2e-4, rtol=0)
    return engine


def assert_holds(folder, exact, **settings):
    """Compares the weights themselves, which is quicker. Returns the names of those that are packed."""
    engine, floats = load(folder, **settings).engine, load(exact).engine.store.weights.by_name
    for name, weight in engine.store.weights.by_name.items():
        torch.testing.assert_close(weight.matrix.dequantize().cpu(), floats[name].values, rtol=3e-7, atol=0)
    return set(held_packed(engine))


def quantized_in(folder):
    return {
        f"{name.rpartition('.')[0]}.weight" for name in read_all(folder) if name.endswith((".scales", ".weight_scale"))
    }


@pytest.mark.parametrize(("architecture", "form"), CASES)
def test_agrees_with_transformers(tmp_path, caplog, device, architecture, form):
    """The head is quantised too, unless it is tied."""
    folder, exact = pack_checkpoint(make_packable(tmp_path / "m", architecture), form, with_head)
    packed = held_packed(assert_agrees(folder, exact, 3 if device == "cpu" else 12, device=device))
    assert packed.keys() == quantized_in(folder)
    assert "dequantised" not in caplog.text and "disagree" not in caplog.text


_ON_GPU = [  # each compiles dozens of kernels, so an encoding has one case, and tests/kernels has its other dtype
    ("Qwen2", "awq", "float16"),
    ("Qwen3_5MoeText", "gptq", "bfloat16"),
    ("Gemma4Text", "w4a16-zeros", "bfloat16"),
    ("Qwen3Moe", "modelopt", "bfloat16"),
    ("Llama", "fp8-blocks", "bfloat16"),
]


@pytest.mark.parametrize(
    ("architecture", "form", "dtype", "where"),
    [
        *(("Qwen2", "awq", dtype, "cpu") for dtype in ("bfloat16", "float16")),
        *(pytest.param(*case, "cuda", marks=pytest.mark.gpu) for case in _ON_GPU),
    ],
)
def test_half_precision(tmp_path, architecture, form, where, dtype):
    folder, exact = pack_checkpoint(
        make_packable(tmp_path / "m", architecture, stored=getattr(torch, dtype)), form, with_head
    )
    lengths = (3, 30) if where == "cpu" else (3, 90, 400, 20, 45, 150, 7, 250)
    check_half_precision(folder, dtype, where, [random_tokens(length, length) for length in lengths], exact)


@pytest.mark.parametrize("form", ["awq", "gptq-zeros", "w4a16-zeros", "nvfp4", "fp8-blocks"])
def test_large_weights_are_read_and_pushed_in_pieces(tmp_path, monkeypatch, device, form):
    folder, exact = pack_checkpoint(
        make_packable(tmp_path / "m", intermediate_size=416, num_hidden_layers=1), form, with_head
    )
    with monkeypatch.context() as patch:
        patch.setattr(shards, "_PIECE", 2**12)
        assert len(assert_holds(folder, exact, device=device, **SMALL)) == 8
    monkeypatch.setattr("monoserve.models.weight.MOST_WEIGHTS", 2**13)
    assert len(assert_holds(folder, exact, device=device, **SMALL)) == 8


@pytest.mark.parametrize("form", ["awq", "w4a16-zeros", "modelopt", "fp8-blocks"])
def test_a_cpu_decodes_them_as_they_load(sparse, tmp_path, monkeypatch, caplog, form):
    monkeypatch.undo()
    assert not assert_holds(*pack_checkpoint(sparse, form, with_head, parent=tmp_path))
    assert "dequantised, and save no memory: this device has no" in caplog.text


def test_what_the_kernels_cannot_take_is_decoded(tmp_path, caplog, device):
    """Those are odd shapes, routers, a delta net's rates, the embedding, and what is stacked with floats."""
    source = make_packable(tmp_path / "m", "Qwen3_5MoeText", shared_expert_intermediate_size=40)
    folder, exact = pack_checkpoint(source, "w4a16-zeros", lambda module: "k_proj" not in module)
    packed = assert_holds(folder, exact, device=device, **SMALL)
    decoded = {name.split(".")[-2] for name in quantized_in(folder) - packed if "shared_expert." not in name}
    assert decoded == {"embed_tokens", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "q_proj", "v_proj"}
    assert "11 of 64 4-bit weights are dequantised" in caplog.text and "disagree" not in caplog.text


def test_gptq_settings_by_module(plain, tmp_path, device):
    """Stacked modules whose groups or zero points differ share the format that holds them all."""
    dynamic = {r"+:.*\.k_proj": {"group_size": 32}, r".*\.v_proj": {"sym": False}, r"-:.*\.1\.mlp\.down": {}}
    config = FORMS["gptq"][0] | {"dynamic": dynamic | {"lm_head": {}}}

    def encode(module, weight):
        tensors, exact = four_bit.gptq(weight, 32 if "k_proj" in module else 128, sym="v_proj" not in module)
        return tensors | {"bias": torch.zeros(len(weight))}, exact  # as AutoGPTQ writes

    chosen = lambda module: is_usual(module) and "1.mlp.down" not in module  # noqa: E731
    folder, exact = pack_checkpoint(plain, "gptq", chosen, config, encode, tmp_path)
    assert held_packed(assert_agrees(folder, exact, device=device)).keys() == quantized_in(folder)
    assert held_packed(load(folder, load_format="dummy").engine).keys() == quantized_in(folder)


def test_symmetric_gptq_may_store_its_zero_points_as_they_are(tmp_path):
    """Qwen3.5's does, under this config, which does not say gptq_v2."""
    dynamic = ["lm_head", "model.language_model.embed_tokens", "-:.*attn.*", "-:.*shared_expert.*", "-:.*mtp.*"]
    config = FORMS["gptq"][0] | {"dynamic": {pattern: {} for pattern in dynamic}, "modules_to_not_convert": []}
    source = make_packable(tmp_path / "m", "Qwen3_5MoeText")
    folder, exact = pack_checkpoint(
        source, "gptq", lambda module: ".experts." in module, config, lambda _, weight: four_bit.gptq(weight, offset=0)
    )
    assert assert_holds(folder, exact, **SMALL) == quantized_in(folder)


@pytest.mark.parametrize("where", ["config.json", "hf_quant_config.json"])
def test_mixed_precision_in_a_whole_checkpoint(tmp_path, device, where):
    """As NVIDIA publishes Qwen3.6. Its FP8 layers leave the activations unrounded too."""
    source, text = make_whole(tmp_path, "qwen3.5", **SIZES)
    layers = {"mtp.fc": {"quant_algo": "INT8"}}

    def encode(module, weight):
        is_fp8 = "attn" in module
        layers[module.partition(".experts.")[0] + ".experts" * (".experts." in module)] = (
            {"quant_algo": "FP8"} if is_fp8 else {"quant_algo": "W4A16_NVFP4", "group_size": 16}
        )
        return four_bit.fp8(weight, weight.shape) if is_fp8 else four_bit.nvfp4(weight, of_modelopt=True)

    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "ignore": ["mtp*"]}
    chosen = lambda module: with_head(module) and not module.startswith(("mtp", "model.visual"))  # noqa: E731
    folder, exact = pack_checkpoint(source, "mixed", chosen, config, encode)
    if where == "config.json":
        edit_json(folder / where, quantization_config=config | {"quantized_layers": layers})
    else:
        (folder / where).write_text(json.dumps({"quantization": config | {"quantized_layers": layers}}))
    of_text = {name.replace("language_model.", ""): each for name, each in read_all(exact).items()}
    exact = rewrite(
        text, tmp_path / "exact", {k: v for k, v in of_text.items() if "visual" not in k and "mtp" not in k}
    )
    bits = held_packed(assert_agrees(folder, exact, device=device, quantization="modelopt_fp4"))
    assert all((size > 8) == ("attn" in name) for name, size in bits.items()) and "lm_head.weight" in bits
    assert len(bits) == len(quantized_in(folder))
    assert held_packed(load(folder, load_format="dummy").engine) == bits


@pytest.mark.parametrize(("form", "joint"), [("w4a16-zeros", "_"), ("nvfp4", ".weight_"), ("modelopt", "_weight_")])
def test_stacked_experts(sparse, tmp_path, form, joint):
    folder, exact = pack_checkpoint(sparse, form, parent=tmp_path)
    tensors = read_all(folder)
    for first in [name for name in tensors if ".experts.0." in name and "up_proj" not in name]:
        module, matrix, suffix = first.replace(".0.gate", ".gate_up").replace(".0.down", ".down").rsplit(".", 2)
        parts = ["gate_proj", "up_proj"] if "gate" in matrix else [matrix]
        experts = [[torch.atleast_1d(tensors.pop(f"{module}.{i}.{part}.{suffix}")) for part in parts] for i in range(5)]
        ending = (
            "" if suffix == "weight" else suffix.replace("weight_", joint) if "weight" in suffix else joint[0] + suffix
        )
        tensors[f"{module}.{matrix}{ending}"] = torch.stack(list(map(torch.cat, experts)))
    stacked = rewrite(folder, tmp_path / "stacked", tensors)
    assert assert_holds(stacked, exact) == quantized_in(folder)
    with LLM(stacked, device="cpu", load_format="dummy", **SMALL) as pushed, LLM(folder, device="cpu", **SMALL) as read:
        pushed.update_weights(tensors)
        assert answer(pushed) == answer(read)


def test_the_tensors_names_correct_the_configs_exceptions(tmp_path, caplog):
    """AWQ's `gate` would except every gate_proj, and nothing says that o_proj and the experts were left alone."""
    source = make_packable(tmp_path / "m", "Qwen3Moe", mlp_only_layers=[0])
    config = FORMS["awq"][0] | {"modules_to_not_convert": ["gate"]}
    chosen = lambda module: is_usual(module) and "o_proj" not in module and "experts" not in module  # noqa: E731
    folder, exact = pack_checkpoint(source, "awq", chosen, config)
    assert assert_holds(folder, exact) == quantized_in(folder)
    fused = {name: each.data for name, each in Reference(exact).model.named_parameters() if ".experts." in name}
    tensors = {name: each for name, each in read_all(folder).items() if ".experts." not in name}
    assert assert_holds(rewrite(folder, tmp_path / "fused", tensors | fused), exact) == quantized_in(folder)
    assert "disagree" not in caplog.text


@pytest.mark.parametrize(
    ("form", "suffix", "change", "message"),
    [
        ("gptq", "g_idx", lambda _: torch.arange(128, dtype=torch.int32) % 2, "g_idx of .*up_proj.* act-order"),
        ("gptq", "qzeros", lambda zeros: zeros + 1, "zero points of .*up_proj.* not all 8"),
        ("gptq", "bias", lambda _: torch.ones(192), "bias that is not zero"),
        ("gptq", "qweight", lambda words: words.T, r"up_proj.qweight is I32 \[192, 16\].* int32 \[16, 192\]"),
        ("awq", "qzeros", None, "qweight and scales and qzeros must come together"),
        ("awq", "scales", lambda scales: scales[:1], r"up_proj.scales is float16 \[1, 192\].* in groups of 64"),
        ("w4a16", "weight_zero_point", lambda _: torch.ones(24, 4).int(), "up_proj.weight_zero_point"),
        ("mxfp4", "weight_scale", lambda scales: scales | 255, r"scales of .*up_proj.* reach 2 \*\* 128"),
        ("modelopt", "weight_scale_2", lambda _: torch.ones(2), r"weight_scale_2 is float32 \[2\]"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(plain, tmp_path, form, suffix, change, message):
    """That holds at start-up, and for an update, which then changes nothing."""
    folder, _ = pack_checkpoint(plain, form, parent=tmp_path)
    tensors, name = read_all(folder), f"{UP}.{suffix}"
    old = tensors.pop(name, None)
    tensors |= {name: change(old)} if change else {}
    with pytest.raises(StartupError, match=message):
        load(broken := rewrite(folder, tmp_path / "broken", tensors))
    with pytest.raises(StartupError, match=message):
        load(folder).engine.store.check_named(str(broken))
    refusal = pytest.raises(InvalidRequest, match=message.replace("I32", "int32") + ".* No weight has changed")
    with LLM(folder, device="cpu", **SMALL) as llm, refusal:
        llm.update_weights(tensors)


@pytest.mark.parametrize(("form", "suffix"), [("awq", "scales"), ("nvfp4", "weight_global_scale")])
def test_an_update_with_scales_that_are_not_finite_is_refused(plain, tmp_path, form, suffix):
    folder, _ = pack_checkpoint(plain, form, parent=tmp_path)
    tensors = read_all(folder)
    tensors[f"{UP}.{suffix}"][0] = torch.nan
    with pytest.raises(StartupError, match=r"up_proj.* nan"):
        load(folder).engine.store.check_named(str(rewrite(folder, tmp_path / "broken", tensors)))


def test_an_update_in_mxfp4_must_fit_the_served_dtype(plain, tmp_path):
    folder, _ = pack_checkpoint(plain, "mxfp4", parent=tmp_path)
    tensors, message = read_all(folder), r"up_proj.weight reaches 9.83e\+04, which is not finite in float16"
    tensors[f"{UP}.weight_scale"][3, 1] = 127 + 14
    large = str(rewrite(folder, tmp_path / "large", tensors))
    load(folder, dtype="bfloat16").engine.store.check_named(large)
    store = load(folder, dtype="float16").engine.store
    with pytest.raises(StartupError, match=message):
        store.check_named(large)
    with pytest.raises(StartupError, match=message):
        store.write(tensors.items())


def test_a_quantised_head_cannot_be_tied(plain, tmp_path):
    folder, _ = pack_checkpoint(plain, "nvfp4", with_head, parent=tmp_path)
    with pytest.raises(StartupError, match="tie_word_embeddings=false"):
        load(folder, hf_overrides={"tie_word_embeddings": True})


@pytest.mark.parametrize("form", ["gptq", "modelopt"])
def test_sleep_offload_and_new_weights(sparse, tmp_path, offloaded, device, form):  # noqa: F811
    first, floats = pack_checkpoint(sparse, form, with_head, parent=tmp_path)
    second, other_floats = pack_checkpoint(make_packable(tmp_path / "b", "Qwen3Moe", seed=1), form, with_head)
    with LLM(second, device=device, **SMALL) as llm:
        after = answer(llm)
    with LLM(first, device=device, cpu_offload_gb=70_000 / 2**30, **SMALL) as llm:
        before = answer(llm)
        assert before != after and {tensor.dtype for tensor in offloaded} == {torch.int32}
        llm.sleep(2)
        assert llm.wake_up()
        with pytest.raises(InvalidRequest, match=r"weight is bfloat16, but its encoding is .*4-bit.* No weight has"):
            llm.update_weights({name: tensor.bfloat16() for name, tensor in read_all(floats).items()})
        with pytest.raises(InvalidRequest, match="does not round weights to 4 bits"):
            llm.update_weights(Reference(other_floats).model.named_parameters())  # the embedding comes first
        assert answer(llm) == before
        llm.sleep(1)
        llm.update_weights((name, tensor.to(device)) for name, tensor in sorted(read_all(second).items(), reverse=True))
        assert llm.wake_up()
        assert answer(llm) == after


def test_an_iterator_may_reuse_its_buffer_and_bring_no_quantised_weight(plain, tmp_path):
    store = load(pack_checkpoint(plain, "awq", parent=tmp_path)[0]).engine.store
    names, buffer = [f"model.layers.{layer}.input_layernorm.weight" for layer in (0, 1)], torch.empty(128)
    store.write((name, buffer.fill_(value)) for value, name in enumerate(names, 2))
    assert [store.weights.by_name[name].values.unique().tolist() for name in names] == [[2], [3]]


def test_updates_from_disk_must_have_the_servers_encoding(plain, tmp_path, start):  # noqa: F811
    (awq, floats), (gptq, _) = (pack_checkpoint(plain, form, parent=tmp_path) for form in ("awq", "gptq"))
    server = start(awq, load_format="dummy")
    for folder, named in [(floats, "does not round weights to 4 bits"), (gptq, "4-bit GPTQ in groups of 128")]:
        config_alone = shutil.copytree(folder, tmp_path / named, ignore=shutil.ignore_patterns("model*"))
        status, message = server.refusal("/update_weights_from_disk", {"model_path": str(config_alone)})
        assert status == 400 and named in message
    status, message = server.refusal("/update_weights", (floats / "model.safetensors").read_bytes())
    assert status == 400 and "is float32, but its encoding is 4-bit AWQ in groups of 64" in message
    server.post("/update_weights_from_disk", {"model_path": str(awq)})
    assert tokens(server, ask(PROMPT, 3)) == Reference(floats).greedy(PROMPT, 3)


def test_weight_only_fp8_rounds_the_floats_that_it_is_given(plain, tmp_path):
    folder, _ = pack_checkpoint(plain, "fp8-rows", parent=tmp_path)
    with LLM(folder, device="cpu", **SMALL) as read, LLM(folder, device="cpu", load_format="dummy", **SMALL) as pushed:
        pushed.update_weights(read_all(plain))
        (ours, our_sum), (theirs, their_sum) = answer(pushed), answer(read)
    assert ours == theirs and our_sum == pytest.approx(their_sum, abs=1e-3)


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_drafts(plain, tmp_path, device, method):
    """The draft model is the same model in another 4-bit encoding."""
    folder, exact = pack_checkpoint(plain, "nvfp4", with_head, parent=tmp_path)
    drafter = (
        make_head(folder, tmp_path / "h") if method == "eagle3" else pack_checkpoint(plain, "awq", parent=tmp_path)[0]
    )
    engine = load(folder, device=device, **drafting({"model": str(drafter)})).engine
    [ours], [theirs] = run(engine, JOBS[:3]), run(load(exact).engine, JOBS[:3])
    assert [output.tokens for output in ours] == [output.tokens for output in theirs]
    assert_some_accepted_and_some_rejected(engine)


def test_a_pair(plain, tmp_path, start, spawn, device):  # noqa: F811
    """A peer whose weights differ in one zero point is refused."""
    folder, exact = pack_checkpoint(plain, "awq", with_head, parent=tmp_path)
    begin, settings = spawn if device == "cuda" else start, {"device": device, **SMALL}
    producer = begin(folder, kv_role="producer", **settings)
    consumer = begin(folder, prefill_peer=producer.url, remote_prefill_min_tokens=0, **settings)
    growth = Growth(consumer)
    assert tokens(consumer, ask(PROMPT, 3)) == Reference(exact).greedy(PROMPT, 3) and growth.fetched == len(PROMPT)
    tensors = read_all(folder)
    tensors[f"{UP}.qzeros"][1, 1] ^= 1
    other = begin(
        rewrite(folder, tmp_path / "other", tensors), kv_role="consumer", kv_load_failure_policy="fail", **settings
    )
    assert "checksum" in other.refusal("/v1/completions", send_prefill_request(producer, ask(PROMPT)))[1]


@pytest.mark.parametrize("form", ["awq", "modelopt", "mxfp4", "fp8-blocks"])
def test_dummy_weights(sparse, monkeypatch, device, form):
    monkeypatch.setattr("monoserve.models.weights.MOST_WEIGHTS", 2**14)
    engine = load(
        sparse, device=device, load_format="dummy", hf_overrides={"quantization_config": FORMS[form][0]}
    ).engine
    assert len(held_packed(engine)) == 2 * (4 + 3 * 5)
    for name in held_packed(engine):
        assert 0.018 < engine.store.weights.by_name[name].matrix.dequantize().std() < 0.022
    assert score(engine, PROMPTS[:1], 2)[1].isfinite().all()


def test_a_step_costs_the_bytes_that_it_reads(sparse, tmp_path):
    """The attention is in floats here, and the experts and the head are in 4 bits."""
    folder, _ = pack_checkpoint(
        sparse, "nvfp4", lambda module: with_head(module) and "attn" not in module, parent=tmp_path
    )
    weights = load(folder).engine.store.weights
    sizes = {name: sum(each.nbytes for each in weight.matrix.tensors) for name, weight in weights.by_name.items()}
    read = sum(size * (3 / 5 if "experts" in name else 1) for name, size in sizes.items() if "_proj" in name)
    cost = CostModel(read_config(folder, {}), 4, weights.bytes_per_weight)
    activations = cost.of_step(1, 1, 0, 0).write_bytes - 2 * 2 * 2 * 32 * 4  # less the token's KV
    assert cost.of_step(1, 1, 0, 0).read_bytes - activations == pytest.approx(read + sizes["lm_head.weight"])
