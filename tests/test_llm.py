"""The offline `LLM`."""

import _thread
import argparse
import asyncio
import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
import transformers

from monoserve import (
    LLM,
    Counter,
    EngineArgs,
    EngineStopped,
    Gauge,
    Histogram,
    InvalidRequest,
    SamplingParams,
    StartupError,
    TokensPrompt,
    TransferFailed,
    Vector,
    WrongState,
)
from monoserve.core.sampling import StructuredOutputsParams
from monoserve.offline.batch import Ticket
from monoserve.text.encoder import Encoder
from tests.checkpoints import random_tokens
from tests.operate.traffic import in_background
from tests.servers import thread_server, wait_until

PROMPTS = [random_tokens(length, length) for length in (5, 20, 33)]
SIZES = {"dtype": torch.float32, "block_size": 16, "num_gpu_blocks_override": 200, "max_num_seqs": 8}


def greedy(max_tokens=8, **more):
    return SamplingParams(temperature=0, ignore_eos=True, max_tokens=max_tokens, **more)


def tokens_of(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def expected(model, count=8):
    return [model.greedy(prompt, count) for prompt in PROMPTS]


@pytest.fixture
def llm(tiny, device, tmp_path):
    traces = {"profiler": "torch", "torch_profiler_dir": tmp_path}
    with LLM(tiny, device=device, max_num_batched_tokens=64, profiler_config=traces, revision=None, **SIZES) as llm:
        yield llm


@pytest.fixture(scope="module")
def slow(tiny):
    with LLM(tiny, device="cpu", engine_loop="tests.loops:SlowLoop", **SIZES) as llm:
        yield llm


def test_generate(llm, reference, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], greedy(logprobs=2, prompt_logprobs=0))
    assert "Processed prompts: 100%" in capsys.readouterr().err
    assert tokens_of(outputs) == expected(reference)
    first, [choice] = outputs[0], outputs[0].outputs
    assert (first.prompt_token_ids, first.weight_version, choice.finish_reason) == (PROMPTS[0], "default", "length")
    tokens = PROMPTS[0] + choice.token_ids
    entries = [
        entry[token] for token, entry in zip(tokens[1:], first.prompt_logprobs[1:] + choice.logprobs, strict=True)
    ]
    assert [entry.logprob for entry in entries] == pytest.approx(reference.score(tokens).tolist(), abs=1e-4)
    assert choice.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in entries[-8:]))
    assert [entry.rank for entry in choice.logprobs[0].values()] == [1, 2]
    assert tokens_of(llm.generate(np.array(PROMPTS[1]), greedy(), use_tqdm=False)) == expected(reference)[1:2]
    assert (llm.generate([]), capsys.readouterr().err) == ([], "")


def test_texts_chats_choices_and_stops(slow, tiny, reference):
    tokenizer, chat = transformers.AutoTokenizer.from_pretrained(tiny), [{"role": "user", "content": "Hi"}]
    [reply], rendered = (
        slow.chat(chat, greedy()),
        tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True),
    )
    assert (reply.prompt, reply.outputs[0].token_ids) == (rendered, reference.greedy(tokenizer.encode(rendered), 8))
    assert [output.outputs for output in slow.chat([chat, chat], greedy())] == [reply.outputs] * 2
    params = SamplingParams(n=2, seed=np.int64(1), ignore_eos=True)
    params.max_tokens = 30
    [plain] = slow.generate("Hi", params)
    assert [(choice.index, len(choice.token_ids)) for choice in plain.outputs] == [(0, 30), (1, 30)]
    text = plain.outputs[0].text
    params.stop = stop = text[len(text) // 2 :][:4]
    [stopped, short] = slow.generate(["Hi", {"prompt": "Hi"}], [params, greedy(1)])
    assert (stopped.outputs[0].text, stopped.outputs[0].stop_reason) == (text[: text.index(stop)], stop)
    assert (short.prompt, len(short.outputs[0].token_ids)) == ("Hi", 1)


def test_bad_input_is_refused_whole(slow, tiny):
    changed = greedy()
    changed.top_k = 1.5
    for prompts, params, words in [
        (["a", ""], None, "zero tokens.*index 1"),
        ([[1], [10**30]], None, "token id"),
        ([[1.5]], None, "a prompt is"),
        ([None], None, "a prompt is"),
        (b"ab", None, "a prompt is"),
        ("\ud800", None, "a prompt is"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, None, "multi_modal_data"),
        (["a"], [greedy()] * 2, "1 prompts but 2"),
        ("a", {"temperature": 0}, "SamplingParams"),
        ("a", changed, "top_k cannot be 1.5"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            slow.enqueue(prompts, params)
    with pytest.raises(InvalidRequest, match="tokenization_kwargs"):
        slow.enqueue("a", tokenization_kwargs={"do_lower_case": True})
    assert slow.wait_for_completion() == []
    assert len(slow.generate(["a", "b"], greedy(1), priority=np.arange(2), tokenization_kwargs=None)) == 2
    for fields in ({"temperature": "1"}, {"stop": [1]}, {"seed": 0.5}, {"logit_bias": {"1": 1}}, {"n": None}):
        with pytest.raises(InvalidRequest, match="cannot be"):
            SamplingParams(**fields)
    with pytest.raises(InvalidRequest, match="role"):
        slow.chat([{"content": "a"}])
    with pytest.raises(InvalidRequest, match="surrogate"):
        slow.chat([{"role": "user", "content": "\ud800"}])
    with pytest.raises(StartupError, match="did you mean --max-model-len"):
        LLM(tiny, max_model_length=5)
    with pytest.raises(StartupError, match="not a folder"):
        LLM(tiny / "typo")


def test_a_batch_enqueued_asleep_starts_in_one_step(llm, reference, monkeypatch):
    runner, plans = llm._model.engine.executor, []
    launch = runner.launch
    monkeypatch.setattr(runner, "launch", lambda plan, *a, **k: (plans.append(plan), launch(plan, *a, **k))[1])
    llm.sleep(level=0)
    ids = [name for prompt in PROMPTS for name in llm.enqueue(prompt, greedy())]
    for wait in (llm.wait_for_completion, lambda: llm.generate("a")):
        with pytest.raises(WrongState, match=r"asleep.*wake_up\(\)"):
            wait()
    assert (plans, llm.is_sleeping()) == ([], True)
    assert llm.wake_up(tags=["scheduling"])
    outputs = llm.wait_for_completion()
    assert plans[0].num_tokens == (5, 20, 33)
    assert ([output.request_id for output in outputs], tokens_of(outputs)) == (ids, expected(reference))
    assert llm.wait_for_completion() == []


@pytest.mark.parametrize(("mode", "reason"), [("wait", "length"), ("abort", "abort")])
def test_what_ended_before_a_sleep_can_be_collected_during_it(slow, mode, reason):
    slow.enqueue(PROMPTS, greedy(100))
    wait_until(lambda: len(slow._model.engine.scheduler.table.running) == 3)
    slow.sleep(mode=mode)
    assert [output.outputs[0].finish_reason for output in slow.wait_for_completion()] == [reason] * 3
    assert (slow.wake_up("weights"), slow.wake_up()) == (False, True)


def test_a_sleep_from_another_thread_ends_the_wait_and_loses_nothing(slow, reference):
    waiting = in_background(slow.generate, PROMPTS, greedy(150))
    wait_until(lambda: slow._model.engine.scheduler.table.running)
    slow.sleep(2)
    with pytest.raises(WrongState, match="requests are kept"):
        waiting.result()
    slow.wake_up()
    assert tokens_of(slow.wait_for_completion()) == expected(reference, 150)


def test_ctrl_c_aborts_the_batch_and_the_llm_goes_on(slow, reference):
    scheduler, finished = slow._model.engine.scheduler, slow._model.engine.meter.metrics.finished
    before = finished["abort"]
    in_background(
        lambda: (wait_until(lambda: any(len(s.output) > 9 for s in scheduler.table.running)), _thread.interrupt_main())
    )
    with pytest.raises(KeyboardInterrupt):
        slow.generate(PROMPTS, greedy(900))
    assert finished["abort"] == before + 3
    assert tokens_of(slow.generate(PROMPTS, greedy())) == expected(reference)


@pytest.mark.parametrize("method", ["generate", "chat", "enqueue"])
def test_ctrl_c_while_prompts_are_queued_leaves_none_running(slow, reference, monkeypatch, method):
    start, started, is_interrupted = Ticket.start, [], threading.Event()

    def interrupt(*_):
        if not is_interrupted.is_set():
            is_interrupted.set()
            raise KeyboardInterrupt

    def start_and_interrupt(job):
        started.append(job)
        start(job)
        while len(started) == 100 and not is_interrupted.wait(0.01):  # a thread that is about to block can miss one
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    prompts = [[{"role": "user", "content": "a"}] if method == "chat" else [5]] * 200
    usual = signal.signal(signal.SIGINT, interrupt)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Ticket, "start", start_and_interrupt)
            getattr(slow, method)(prompts, greedy(900))
    finally:
        signal.signal(signal.SIGINT, usual)
    assert slow._engine_thread.call(lambda: list(slow._model.engine._subscribers)) == [] and len(started) == 200
    assert slow.wait_for_completion() == []
    assert tokens_of(slow.generate(PROMPTS, greedy())) == expected(reference)


def test_max_tokens_above_the_context_is_cut_to_fit(slow):
    [output] = slow.generate([5] * 1021, greedy(10**6))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (3, "length")


def test_what_would_change_a_result_is_honoured_or_refused_by_name(slow):
    assigned, constrained = greedy(), greedy(structured_outputs=StructuredOutputsParams(regex="a"))
    assigned.guided_json, constrained.structured_outputs.disable_fallback = ["a"], True
    for name, call in {
        "guided_json": lambda: slow.generate("a", assigned),
        "disable_fallback": lambda: slow.generate("a", constrained),
        "add_special_tokens": lambda: slow.generate("a", add_special_tokens=False),
        "enable_thinking": lambda: slow.chat([{"role": "user", "content": "a"}], enable_thinking=False),
    }.items():
        with pytest.raises(InvalidRequest, match=name):
            call()
    assigned.guided_json = None
    [plain], [bare] = (each.outputs for each in slow.generate(["a", "a"], [assigned, greedy(detokenize=False)]))
    assert plain.text and (bare.text, bare.token_ids) == ("", plain.token_ids)
    assert slow.generate("a", greedy(1), tokenization_kwargs=False)


def test_bans_that_leave_one_prompt_no_token_lose_no_other_output(slow, reference, caplog):
    [a] = slow.get_tokenizer().encode("a", add_special_tokens=False)
    stuck, other = slow.generate(PROMPTS[:2], [greedy(allowed_token_ids=[a], bad_words=["aaa"]), greedy()])
    assert (stuck.outputs[0].finish_reason, stuck.metrics.is_corrupted) == ("error", True)
    assert tokens_of([other]) == expected(reference)[1:2] and "no token was left" in caplog.text


def test_a_prompts_error_is_raised_once_and_the_other_outputs_can_be_collected(slow, reference, monkeypatch):
    async def conclude(generation, *_):
        if list(generation.sequences[0].request.prompt) == PROMPTS[1]:
            raise TransferFailed("the peer has gone")

    monkeypatch.setattr(slow._model.engine, "conclude", conclude)
    slow.enqueue(PROMPTS, greedy())
    with pytest.raises(TransferFailed):
        slow.wait_for_completion()
    assert tokens_of(slow.wait_for_completion()) == expected(reference)[::2]


def test_a_text_that_cannot_fit_is_refused_before_it_is_tokenised_whole(slow, monkeypatch):
    encode, sizes, text = Encoder._encode, [], "1" * 2**22
    monkeypatch.setattr(Encoder, "_encode", lambda _, text, *rest: (sizes.append(len(text)), encode(_, text, *rest))[1])
    for call in (lambda: slow.generate(text), lambda: slow.chat([{"role": "user", "content": text}])):
        with pytest.raises(InvalidRequest, match="maximum context length"):
            call()
    assert sum(sizes) < len(text) // 8


def test_samples_differ_without_a_seed_and_agree_with_one(tiny):
    def of_an_llm(**seed):
        with LLM(tiny, device="cpu", **SIZES, **seed) as llm:
            return tokens_of(llm.generate([5], SamplingParams(ignore_eos=True)))[0]

    def of_a_server(**seed):
        with thread_server(tiny, **seed) as server:
            body = {"prompt": [5], "ignore_eos": True, "return_token_ids": True}
            return server.post("/v1/completions", body)["choices"][0]["token_ids"]

    for sample in (of_an_llm, of_a_server):
        assert sample() != sample() and sample(seed=0) == sample(seed=0)


def test_a_seed_of_minus_one_is_none_as_in_vllm(slow):
    first, second = tokens_of(slow.generate([[5], [5]], SamplingParams(seed=-1, ignore_eos=True)))
    assert first != second


def test_update_weights(llm, device, reference, trained_reference):
    def through_one_buffer(model):
        buffer = torch.empty(2**16, device=device)
        for name, weight in model.model.named_parameters():
            assert (threading.current_thread(), torch.is_inference_mode_enabled()) == (threading.main_thread(), False)
            yield name, buffer[: weight.numel()].view_as(weight).copy_(weight.detach())

    llm.generate(PROMPTS, greedy())
    assert llm.update_weights(dict(trained_reference.model.named_parameters())) == llm.weight_version == "1"
    outputs = llm.generate(PROMPTS, greedy())
    assert (tokens_of(outputs), outputs[2].num_cached_tokens) == (expected(trained_reference), 0)
    llm.sleep(2)
    assert not llm.wake_up()
    with pytest.raises(WrongState, match="update_weights"):
        llm.generate("a")
    llm.update_weights(through_one_buffer(reference), weight_version="back")
    outputs = llm.generate(PROMPTS, greedy())
    assert (tokens_of(outputs), outputs[0].weight_versions) == (expected(reference), ["back"])


def test_an_update_that_is_refused_or_breaks_off(llm, reference, trained_reference):
    good, name = list(trained_reference.model.state_dict().items()), "model.norm.weight"
    for bad in [("x", torch.ones(1)), (name, torch.ones(3)), (name, torch.ones(64)), (name, [1.0]), name]:
        with pytest.raises(InvalidRequest, match="No weight has changed"):
            llm.update_weights([*good, bad])
    with pytest.raises(InvalidRequest, match="holds no weights"):
        llm.update_weights({})
    assert (tokens_of(llm.generate(PROMPTS, greedy())), llm.weight_version) == (expected(reference), "default")
    with pytest.raises(InvalidRequest, match="3 weights must be sent again"):
        llm.update_weights(iter([*good[:3], ("x", torch.ones(1))]))
    with pytest.raises(ZeroDivisionError):
        llm.update_weights(pair for i, pair in enumerate(good) if 1 / (5 - i))
    with pytest.raises(WrongState, match="inside the iterator"):
        llm.update_weights(llm.sleep() for _ in good)
    with pytest.raises(WrongState, match="new_weights"):
        llm.generate("a")
    llm.update_weights(iter(good))
    assert tokens_of(llm.generate(PROMPTS, greedy())) == expected(trained_reference)


def test_profile(llm, tmp_path):
    assert llm.stop_profile() is None
    llm.start_profile("offline", max_iterations=3)
    llm.generate(PROMPTS, greedy())
    report = llm.stop_profile()
    assert (report["summary"]["steps"], bool(report["summary"]["top_kernels"])) == (3, True)
    with torch.profiler.profile(), pytest.raises(WrongState, match="another torch profiler"):
        llm.start_profile()
    llm.start_profile("unfinished")
    llm.close()
    assert sorted(path.name.split("_")[0] for path in tmp_path.glob("*.gz")) == ["offline", "unfinished"]


def test_it_works_inside_a_running_loop_and_closing_ends_its_threads(tiny, reference):
    async def cell():
        with LLM(tiny, device="cpu", **SIZES) as llm:
            outputs = llm.generate(PROMPTS, greedy(), use_tqdm=False)
            llm.sleep()
            llm.enqueue("a")
        return llm, outputs

    before = set(threading.enumerate())
    llm, outputs = asyncio.run(cell())
    assert tokens_of(outputs) == expected(reference)
    assert {thread.name for thread in set(threading.enumerate()) - before if not thread.daemon} == set()
    for call in (llm.wait_for_completion, llm.wake_up, lambda: llm.generate("a")):
        with pytest.raises(EngineStopped, match="closed"):
            call()


def test_a_dead_engine_is_an_error_and_no_hang(tiny):
    with LLM(tiny, device="cpu", engine_loop="tests.loops:BrokenLoop", **SIZES) as llm:
        for call in (lambda: llm.generate("a"), llm.sleep, lambda: llm.update_weights(iter([]))):
            with pytest.raises(EngineStopped, match="broken on purpose"):
                call()


HOST = """
import asyncio, gc, json, logging, os, random, signal, sys, torch
def state():
    return [
        gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval(), random.getstate(),
        [signal.getsignal(number) for number in signal.Signals], signal.set_wakeup_fd(-1), dict(os.environ),
        asyncio.get_event_loop_policy(), logging.root.handlers[:], torch.get_num_threads(), torch.is_grad_enabled(),
        torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.get_rng_state().tolist(),
        torch.cuda.is_available() and (torch.cuda.current_stream(), torch.cuda.get_rng_state().tolist()),
    ]
torch.set_default_dtype(torch.bfloat16)
before = state()
from monoserve import LLM, SamplingParams
with torch.device("meta"), torch.inference_mode():
    llm = LLM(sys.argv[1], device=sys.argv[2], dtype="float32", num_gpu_blocks_override=20, max_num_seqs=2)
[output] = llm.generate([5, 6], SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
llm.sleep(), llm.wake_up()
changed = [str(new)[:2000] for old, new in zip(before, state()) if old != new]
unused = [name for name in ("aiohttp", "monoserve.observe.recorders") if name in sys.modules]
print(json.dumps([output.outputs[0].token_ids, changed, unused]))
if sys.argv[2] == "cpu" and not os.fork():
    try:
        llm.generate("a")
    except RuntimeError as error:
        os._exit("fork" not in str(error))
assert sys.argv[2] != "cpu" or os.wait()[1] == 0
llm.start_profile(), llm.enqueue("never collected", SamplingParams(max_tokens=900, ignore_eos=True))
"""


def test_it_leaves_its_host_alone_and_lets_it_exit(tiny, reference, device, tmp_path):
    command, environment = [sys.executable, "-c", HOST, tiny, device], os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert json.loads(done.stdout) == [reference.greedy([5, 6], 8), [], []]
    assert len(list(tmp_path.glob("monoserve/traces/*.gz"))) == 1


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
def test_logprobs_modes(tiny, reference, device, mode):
    prompt, bias = PROMPTS[0], {7: 4.0}
    asked = {"max_tokens": 1, "logprobs": 5, "prompt_logprobs": 0, "logit_bias": bias}
    cases = [{"temperature": 0}, {"temperature": 0.5}, {"temperature": 0.7, "top_k": 3}, {"top_p": 0.3}]
    with LLM(tiny, device=device, logprobs_mode=mode, max_num_batched_tokens=32, **SIZES) as llm:
        outputs = llm.generate([prompt] * len(cases), [SamplingParams(**asked | case) for case in cases])
    raw = reference.model(torch.tensor([prompt])).logits[0].detach()
    finish = (lambda x: x.log_softmax(-1)) if mode.endswith("logprobs") else (lambda x: x)
    for case, output in zip(cases, outputs, strict=True):
        scores = raw[-1:].clone()
        if mode.startswith("processed"):
            scores[0, 7] += bias[7]
            scores /= case.get("temperature") or 1
            scores = transformers.TopKLogitsWarper(case.get("top_k", 400))(None, scores)
            scores = transformers.TopPLogitsWarper(case.get("top_p", 1.0))(None, scores)
        scores, [choice] = finish(scores[0]), output.outputs
        tokens = [*choice.token_ids, *(token for token in scores.topk(5).indices.tolist() if scores[token].isfinite())]
        got = {token: entry.logprob for token, entry in choice.logprobs[0].items()}
        assert got == pytest.approx({token: scores[token].item() for token in tokens}, abs=1e-4)
        assert output.prompt_logprobs[1][prompt[1]].logprob == pytest.approx(finish(raw[0])[prompt[1]].item(), abs=1e-4)


def test_sampling_params_take_vllms_calls():
    params = SamplingParams.from_optional(n=None, top_p=0.5, max_tokens=None, logit_bias={1: 2}, guided_decoding=None)
    assert params == SamplingParams(top_p=0.5, max_tokens=None, logit_bias={1: 2}, best_of=1, logits_processors=[])
    params.clone().logit_bias[1] = 3
    assert params.clone() == params and params.logit_bias == {1: 2}
    for name, value, advice in [("guided_decoding", object(), "structured_outputs"), ("best_of", 2, "`n` choices")]:
        with pytest.raises(InvalidRequest, match=f"{name}.*{advice}"):
            SamplingParams(**{name: value})
    with pytest.raises(TypeError, match="temprature"):
        SamplingParams(temprature=0)


def test_tokenization_kwargs(slow):
    tokenizer, text, chat = slow.get_tokenizer(), "One two three four", [{"role": "user", "content": "Hi"}]
    ids, chat_ids = tokenizer.encode(text), slow.chat(chat, greedy(1))[0].prompt_token_ids
    assert tokenizer is slow.get_tokenizer() and tokenizer.decode(ids).endswith(text)
    for given, part in [
        ({"truncate_prompt_tokens": 3}, slice(-3, None)),
        ({"truncation": True, "max_length": 2, "truncation_side": "right", "padding": False}, slice(2)),
        ({"truncate_prompt_tokens": -1}, slice(None)),
    ]:
        prompts = [text, TokensPrompt(prompt_token_ids=ids, multi_modal_data=None)]
        outputs = slow.generate(prompts, greedy(1), tokenization_kwargs=given)
        outputs += slow.chat(chat, greedy(1), tokenization_kwargs=given)
        assert [output.prompt_token_ids for output in outputs] == [ids[part], ids[part], chat_ids[part]]
    [long] = slow.generate("a " * 3000, greedy(), tokenization_kwargs={"truncation": True})
    assert (len(long.prompt_token_ids), len(long.outputs[0].token_ids)) == (slow.max_model_len - 1, 1)
    for given in ({"max_length": 2}, {"padding": True}, {"truncate_prompt_tokens": 0}, {"truncation_side": "up"}):
        with pytest.raises(InvalidRequest, match="tokenization_kwargs"):
            slow.generate(text, tokenization_kwargs=given)


def test_metrics_of_a_request_and_of_the_engine(tiny):
    with LLM(tiny, device="cpu", speculative_config={"method": "ngram", "num_speculative_tokens": 3}, **SIZES) as llm:
        wall, started = time.time(), time.monotonic()
        [output] = llm.generate(PROMPTS[0], greedy(n=2))
        found = {each.name.removeprefix("vllm:"): each for each in llm.get_metrics()}
    stats, labels = output.metrics, {"model_name": str(tiny), "engine": "0"}
    assert started < stats.queued_ts < stats.scheduled_ts < stats.first_token_ts < stats.last_token_ts
    assert stats.first_token_ts - stats.queued_ts < stats.first_token_latency < stats.first_token_ts - started
    assert (wall <= stats.arrival_time <= time.time(), stats.num_generation_tokens) == (True, 16)
    assert found["generation_tokens"] == Counter("vllm:generation_tokens", labels, 16)
    assert found["num_requests_running"] == Gauge("vllm:num_requests_running", labels, 0)
    lengths, drafts = found["request_generation_tokens"], found["spec_decode_num_accepted_tokens_per_pos"]
    assert lengths == Histogram(lengths.name, labels, 2, 16, lengths.buckets | {"5.0": 0, "10.0": 2, "+Inf": 2})
    assert (type(drafts), drafts.labels, len(drafts.values)) == (Vector, labels, 3)


def test_what_is_missing_says_what_to_use(slow, monkeypatch):
    assert not hasattr(slow, "beam_search") and getattr(slow, "llm_engine", 5) == 5
    with pytest.raises(AttributeError, match=r"collective_rpc.*update_weights"):
        slow.collective_rpc("x")
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(vars(slow), "_tokenizer", raising=False)
    with pytest.raises(ImportError, match="pip install transformers"):
        slow.get_tokenizer()


def test_engine_args_come_from_a_scripts_own_parser(tiny):
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=3)
    EngineArgs.add_cli_args(parser).set_defaults(model=str(tiny))
    parser.add_argument("-n", "--port")
    flags = "--max-model-len 64 --device cpu --num-gpu-blocks-override 8 --tensor-parallel-size 1 -n 5"
    args = EngineArgs.from_cli_args(parser.parse_args(flags.split()))
    assert (args.seed, args.dtype, EngineArgs(**dataclasses.asdict(args))) == (3, None, args)
    with LLM.from_engine_args(args) as llm:
        assert llm.max_model_len == 64
    with pytest.raises(StartupError, match="name a model"):
        LLM.from_engine_args(EngineArgs())


def test_a_chat_may_bring_its_template(slow):
    chat, template = [{"role": "user", "content": "Hi"}], "{% for m in messages %}{{ m.content }}{{ mark }}{% endfor %}"
    [usual], options = slow.chat(chat, greedy(1)), {"chat_template": template, "chat_template_kwargs": {"mark": "!"}}
    slow.enqueue_chat(chat, greedy(1), **options)
    outputs = slow.chat(chat, greedy(1), chat_template_content_format="string", **options) + slow.wait_for_completion()
    ids = slow.get_tokenizer().encode("Hi!", add_special_tokens=False)
    assert [(output.prompt, output.prompt_token_ids) for output in outputs] == [("Hi!", ids)] * 2
    assert slow.chat(chat, greedy(1))[0].prompt == usual.prompt != "Hi!"
    for words, given in {
        "broken at line 1": {"chat_template": "{% for"},
        "text of a Jinja template": {"chat_template": "template.jinja"},
        "as one string": {"chat_template_content_format": "openai"},
        "does not support `documents`": {"documents": [1]},
    }.items():
        with pytest.raises(InvalidRequest, match=words):
            slow.enqueue_chat(chat, **given)
