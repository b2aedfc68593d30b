"""Adapters against peft, on any device."""

import shutil

import pytest
import torch
import transformers

from monoserve import LLM, LoRARequest, SamplingParams
from tests.checkpoints import edit_json, make_checkpoint, random_tokens
from tests.connectors.states import assert_states
from tests.engines import load, run
from tests.lora.adapters import (
    ATTENTION,
    CONFIG,
    assert_greedy,
    edit_tensors,
    make_adapter,
    reference_for,
    serving,
    write_adapter,
)

SCORED = {"logprobs": 0, "prompt_logprobs": 0}
SMALL = {"dtype": "float32", "block_size": 16, "num_gpu_blocks_override": 64, "max_num_batched_tokens": 32}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
EXPERTS = 4
# Mixtral's gate and up together are square here, so that no shape tells their orientation.
MOE = {
    "Qwen3Moe": {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "head_dim": 16},
    "Mixtral": {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": 32},
}
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def check_agreement(base, folders, device, references=None, lengths=(1, 37, 90), count=10, **settings):
    """Every adapter and the base model run every prompt, all at once. Returns the engine."""
    settings = {"max_loras": len(folders), "max_num_batched_tokens": 64} | settings
    engine = load(base, device=device, **serving(folders, **settings)).engine
    cases = [(name, random_tokens(length, length)) for length in lengths for name in (*folders, None)]
    jobs = [{"prompt": p, "adapter": name and engine.adapters.named(name), "max_tokens": count} for name, p in cases]
    [outputs] = run(engine, [job | SCORED for job in jobs])
    for (name, prompt), output in zip(cases, outputs, strict=True):
        reference = reference_for(base, (folders | (references or {})).get(name))
        assert_greedy(reference, prompt, output.tokens)
        ours = torch.tensor([entry.logprob for entry in output.prompt_logprobs + output.logprobs])
        torch.testing.assert_close(ours, reference.score(prompt + output.tokens), atol=1e-4, rtol=0)
        plain = reference_for(base).score(prompt + output.tokens)
        assert not name or (ours - plain).abs().max() > 0.01, "the adapter does too little to be checked"
    return engine


def test_adapters_and_the_base_model_share_steps(tiny, folders, device):
    check_agreement(tiny, folders, device, lengths=(1, 37, 300))


@pytest.mark.parametrize(("slots", "loop"), [(1, "tests.loops:DeepLoop"), (2, "sync")])
def test_more_adapters_than_slots_with_preemption(tiny, folders, device, slots, loop):
    settings = {"max_loras": slots, "engine_loop": loop, "num_gpu_blocks_override": 9, "max_num_batched_tokens": 24}
    engine = check_agreement(tiny, folders, device, lengths=(9, 14, 30), count=40, **settings)
    assert engine.scheduler.table.num_preemptions > 2


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("Qwen2", {"num_key_value_heads": 1}),
        ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
        ("Gemma3Text", {}),
        ("GraniteMoeHybrid", {}),  # its gate and up projections are one module
    ],
)
def test_dense_architectures(tmp_path, device, architecture, options):
    base = make_checkpoint(tmp_path / "base", architecture, **options)
    folders = {
        "all": make_adapter(tmp_path / "all", base, target_modules="all-linear", stored=torch.bfloat16),
        "some": make_adapter(tmp_path / "some", base, 1, r=24, target_modules=["k_proj", "up_proj"]),
    }
    check_agreement(base, folders, device, max_lora_rank=24)


def test_gemma_3_with_an_image_encoder_that_is_adapted_too(tmp_path, device):
    text, base = make_checkpoint(tmp_path / "text", "Gemma3Text"), tmp_path / "base"
    model = reference_for(text).model
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=model.config, vision_config=vision)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.save_pretrained(base)
    check_agreement(base, {"a": make_adapter(tmp_path / "a", base)}, device, lengths=(50,), tokenizer=str(text))


def test_gemma_4_with_adapters_on_its_experts_and_on_its_layers_inputs(tmp_path, device):
    base, experts = make_checkpoint(tmp_path / "base", "Gemma4Text"), ["experts.gate_up_proj", "experts.down_proj"]
    adapter = make_adapter(tmp_path / "a", base, target_modules="all-linear", target_parameters=experts)
    # Under an older transformers, a layer that shares KV had a k_proj, which it never ran.
    older, unused = shutil.copytree(adapter, tmp_path / "older"), "base_model.model.model.layers.5.self_attn.k_proj"
    extra = {f"{unused}.lora_A.weight": torch.ones(4, 64), f"{unused}.lora_B.weight": torch.ones(32, 4)}
    edit_tensors(older, lambda tensors: tensors | extra)
    check_agreement(base, {"a": older}, device, {"a": adapter}, lengths=(2, 70))


def as_older_peft(tensors):
    """Before 0.19.1, peft adapted the transpose of each expert."""
    for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
        tensors[name] = b.view(len(b), -1, EXPERTS).permute(2, 1, 0).flatten(0, 1)
        tensors[other] = a.view(EXPERTS, -1, a.shape[1]).permute(2, 1, 0).flatten(1, 2)
    return tensors


def module_for_each_expert(folder, architecture):
    """As peft saved them under transformers 4. Today's peft converts that as it loads."""
    block, parts, inner = ("mlp", ["gate_proj", "up_proj", "down_proj"], 48)
    if architecture == "Mixtral":
        block, parts, inner = ("block_sparse_moe", ["w1", "w3", "w2"], 32)
    sides = {"gate": (64, EXPERTS)}
    for expert in range(EXPERTS):
        sides |= {f"experts.{expert}.{part}": (inner, 64) if part == parts[2] else (64, inner) for part in parts}
    torch.manual_seed(5)
    tensors = {}
    for layer in range(2):
        for name, (inputs, outputs) in sides.items():
            tensors[f"model.layers.{layer}.{block}.{name}.lora_A.weight"] = 0.15 * torch.randn(3, inputs)
            tensors[f"model.layers.{layer}.{block}.{name}.lora_B.weight"] = 0.15 * torch.randn(outputs, 3)
    return write_adapter(folder, tensors, r=3, lora_alpha=5, target_modules=["gate", *parts])


@pytest.mark.parametrize("architecture", MOE)
def test_experts_in_every_form(tmp_path, device, architecture):
    base = make_checkpoint(tmp_path / "base", architecture, **MOE[architecture])
    patterns = {"rank_pattern": {"experts.down_proj": 2, "gate.weight": 3}, "alpha_pattern": {"gate_up_proj": 9}}
    options = {
        "fused": {"target_modules": ATTENTION, "target_parameters": [*FUSED, "mlp.gate.weight"], **patterns},
        "gate_up": {"target_modules": [], "target_parameters": FUSED[:1], "use_rslora": True},
        "down": {"target_modules": [], "target_parameters": FUSED[1:]},
        "all": {"target_modules": "all-linear"},
    }
    folders = {name: make_adapter(tmp_path / name, base, i, **each) for i, (name, each) in enumerate(options.items())}
    folders["older"] = shutil.copytree(folders["fused"], tmp_path / "older")
    edit_tensors(folders["older"], as_older_peft)
    edit_json(folders["older"] / CONFIG, peft_version="0.18.1")
    folders["modules"] = module_for_each_expert(tmp_path / "modules", architecture)
    check_agreement(base, folders, device, {"older": folders["fused"]}, lengths=(2, 70), max_loras=4)


def test_gpt_oss_with_adapters_on_attention_router_and_interleaved_experts(tmp_path, device):
    base = make_checkpoint(tmp_path / "base", "GptOss", num_local_experts=EXPERTS)
    targets = {"target_modules": ATTENTION, "target_parameters": [*FUSED, "mlp.router.weight"]}
    folders = {"all": make_adapter(tmp_path / "all", base, **targets)}
    folders["down"] = make_adapter(tmp_path / "down", base, 1, target_modules=[], target_parameters=FUSED[1:])
    edit_json(folders["down"] / CONFIG, peft_version="0.18.1")  # which took these experts as today's does
    folders["transposed"] = shutil.copytree(folders["all"], tmp_path / "transposed")
    edit_tensors(folders["transposed"], as_older_peft)
    check_agreement(base, folders, device, {"transposed": folders["all"]}, lengths=(2, 70))


def test_llama_4_with_adapters_on_attention_shared_and_transposed_experts(tmp_path, device):
    base = make_checkpoint(tmp_path / "base", "Llama4Text", num_local_experts=EXPERTS)
    experts = [name.replace("mlp.", "feed_forward.") for name in FUSED]
    targets = {"target_modules": [*ATTENTION, "gate_proj", "down_proj"], "target_parameters": experts}
    check_agreement(base, {"all": make_adapter(tmp_path / "all", base, **targets)}, device, lengths=(2, 70))


def errors_against(exact, prompt, output, *others):
    """Of our likeliest tokens' logprobs, and of those that each other reference gives the same tokens."""
    top = torch.tensor([entry.top_tokens for entry in output.logprobs])
    truth, *theirs = (r.logprobs(prompt + output.tokens)[len(prompt) - 1 : -1].gather(1, top) for r in (exact, *others))
    return [(each - truth).abs() for each in (torch.tensor([entry.top_logprobs for entry in output.logprobs]), *theirs)]


def test_bfloat16_is_at_most_twice_as_far_from_float32_as_peft(tiny, folders, device):
    engine = load(tiny, device=device, dtype="bfloat16", **serving(folders, max_loras=3)).engine
    cases = [(name, random_tokens(20 + 9 * seed, seed)) for seed, name in enumerate([*folders, None] * 3)]
    jobs = [{"prompt": p, "adapter": name and engine.adapters.named(name), "logprobs": 5} for name, p in cases]
    [outputs] = run(engine, [job | {"max_tokens": 30 - 2 * place} for place, job in enumerate(jobs)])
    errors = []
    for (name, prompt), output in zip(cases, outputs, strict=True):
        peer = reference_for(tiny, folders.get(name), torch.bfloat16, device)
        errors.append(errors_against(reference_for(tiny, folders.get(name)), prompt, output, peer))
    ours, theirs = map(torch.cat, zip(*errors, strict=True))
    assert ours.mean() <= 2 * theirs.mean()
    assert ours.max() <= 2 * theirs.max()


@pytest.mark.parametrize("settings", [{"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}], ids=str)
@pytest.mark.parametrize("architecture", ["Llama", "Qwen3Moe"])
def test_over_fp8_the_output_is_far_nearer_to_the_adapter_than_to_the_base(tmp_path, device, architecture, settings):
    sizes = {"hidden_size": 128, "intermediate_size": 128}
    if architecture in MOE:
        sizes |= MOE[architecture] | {"moe_intermediate_size": 128, "head_dim": 32}
    base = make_checkpoint(tmp_path / "base", architecture, **sizes)
    folder, prompt = make_adapter(tmp_path / "a", base, target_modules="all-linear"), random_tokens(45)
    engine = load(base, device=device, dtype="bfloat16", **serving({"a": folder}, **settings)).engine
    jobs = [{"prompt": prompt, "adapter": adapter, "logprobs": 5} for adapter in (engine.adapters.named("a"), None)]
    [[output, _]] = run(engine, jobs)
    ours, unadapted = errors_against(reference_for(base, folder), prompt, output, reference_for(base))
    assert ours.mean() < unadapted.mean() / 4


def test_a_step_without_an_adapter_runs_the_plain_graphs_and_a_slot_is_filled_once(tiny, folders, device):
    engine = load(tiny, device=device, **serving(folders)).engine
    launch, launches = engine.executor.launch, []
    engine.executor.launch = lambda *args, **options: launches.append(launch(*args, **options)) or launches[-1]
    adapted = {"prompt": [1, 2], "adapter": engine.adapters.named("a"), "max_tokens": 2}
    run(engine, [adapted, {"prompt": [3], "max_tokens": 4}], [{"prompt": [3], "max_tokens": 1}], [adapted])
    assert [each.step.is_adapted for each in launches] == [True, True, False, False, False, True, True]
    assert [len(each.step.adapter_copies) for each in launches] == [1, 0, 0, 0, 0, 0, 0]


def test_sleep_and_new_weights(tiny, trained, folders, device):
    prompt, asked = random_tokens(40), [LoRARequest("a", 1, folders["a"]), "b", None]

    def check(base, outputs):
        for name, output in zip(["a", "b", None], outputs, strict=True):
            assert_greedy(reference_for(base, folders.get(name)), prompt, output.outputs[0].token_ids)

    with LLM(tiny, device=device, **SMALL, **serving(folders, max_loras=2)) as llm:
        check(tiny, llm.generate([prompt] * 3, GREEDY, lora_request=asked))
        for level in (1, 2):
            llm.sleep(level)
            llm.enqueue([prompt] * 3, GREEDY, [LoRARequest("a", 1 + level, folders["a"]), *asked[1:]])
            assert llm.wake_up()
            check(tiny, llm.wait_for_completion())
        llm.update_weights(reference_for(trained).model.state_dict())
        check(trained, llm.generate([prompt] * 3, GREEDY, lora_request=asked))


def test_hidden_states(tiny, folders, device):
    prompt, names = random_tokens(70), ["a", None, "c"]
    with LLM(tiny, device=device, hidden_states_layers=[0, 1, 2], **SMALL, **serving(folders, max_loras=2)) as llm:
        outputs = llm.generate([prompt] * 3, GREEDY, lora_request=names)
    for name, output in zip(names, outputs, strict=True):
        assert_states(output.hidden_states, reference_for(tiny, folders.get(name)), prompt, [0, 1, 2])
