"""Adapters in the LLM class and in run-batch."""

import asyncio
import shutil

import pytest

from monoserve import LLM, AsyncLLM, LoRARequest, SamplingParams
from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.models.peft import PeftFolder
from tests.checkpoints import random_tokens
from tests.commands.test_run_batch import batch, request  # noqa: F401
from tests.lora.adapters import assert_greedy, reference_for, serving

SMALL = {"device": "cpu", "block_size": 16, "num_gpu_blocks_override": 64}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
PROMPT = random_tokens(40)


@pytest.fixture
def llm(tiny):
    with LLM(tiny, enable_lora=True, max_cpu_loras=2, **SMALL) as llm:
        yield llm


def test_one_request_for_all_or_one_for_each(llm, tiny, folders):
    asked = [*(LoRARequest(name, number, folders[name]) for number, name in enumerate(folders, 1)), None]
    outputs = llm.generate([PROMPT] * 4, GREEDY, lora_request=asked)
    outputs += llm.chat([[{"role": "user", "content": text}] for text in "xy"], GREEDY, lora_request=asked[1])
    assert [output.lora_request for output in outputs] == [*asked, asked[1], asked[1]]
    for name, output in zip([*folders, None, "b", "b"], outputs, strict=True):
        assert_greedy(reference_for(tiny, folders.get(name)), output.prompt_token_ids, output.outputs[0].token_ids)


def test_when_files_are_read_again(llm, tiny, folders, tmp_path, monkeypatch):
    pack, reads = PeftFolder.pack, []
    monkeypatch.setattr(PeftFolder, "pack", lambda *args: reads.append(1) or pack(*args))

    def check(on_disk, asked, expected):
        shutil.copytree(folders[on_disk], tmp_path, dirs_exist_ok=True)
        for output in llm.generate([PROMPT] * 2, GREEDY, lora_request=asked):
            assert_greedy(reference_for(tiny, folders[expected]), PROMPT, output.outputs[0].token_ids)

    check("a", LoRARequest("x", 1, tmp_path), "a")
    check("b", LoRARequest("x", 1, tmp_path), "a")
    check("b", LoRARequest("x", 2, tmp_path), "b")
    check("c", LoRARequest("x", 2, tmp_path, load_inplace=True), "c")
    check("b", LoRARequest("x", 1, tmp_path), "a")
    check("b", LoRARequest("x", 3, tmp_path), "b")
    check("a", LoRARequest("x", 2, tmp_path), "a")  # only two are kept
    assert len(reads) == 5


def test_adapters_of_an_async_llm(tiny, folders):
    async def main():
        async with AsyncLLM(tiny, enable_lora=True, max_loras=2, **SMALL) as engine:
            assert await engine.add_lora(LoRARequest("a", 1, folders["a"]))
            *_, last = [out async for out in engine.generate(PROMPT, GREEDY, "0", lora_request=asked)]
            assert await engine.list_loras() == {1, 2}
            assert [await engine.remove_lora(1), await engine.remove_lora(1)] == [True, False]
            assert await engine.list_loras() == {2}
        return last

    asked = LoRARequest("b", 2, folders["b"])
    assert_greedy(reference_for(tiny, folders["b"]), PROMPT, asyncio.run(main()).outputs[0].token_ids)


def test_refusals(llm, tiny, folders):
    refused = {
        "monoserve's LoRARequest": {"lora_name": "a"},
        "lora_modules has no 'a'": "a",
        "1 prompts but 2 of lora_request": [None, None],
        "has no adapter_config.json": LoRARequest("a", 1, tiny),
    }
    for message, asked in refused.items():
        with pytest.raises(InvalidRequest, match=message):
            llm.generate("x", lora_request=asked)
    with pytest.raises(InvalidRequest, match="positive integer"):
        LoRARequest("a", 0, "path")
    with pytest.raises(InvalidRequest, match="a name, a number and a path"):
        LoRARequest("a", "path", 1)
    with LLM(tiny, **SMALL) as plain, pytest.raises(InvalidRequest, match="enable_lora=True"):
        plain.generate("x", lora_request=LoRARequest("a", 1, folders["a"]))


def test_run_batch_and_its_resumption(batch, tiny, folders):  # noqa: F811
    fields = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    batch.write(*(request(name, model=name, **fields) for name in ("a", "b", "m")))
    batch.run(**serving({"a": folders["a"]}))
    assert batch.run(**serving(folders)) == 0
    results = batch.results()
    assert sorted(result["custom_id"] for result in results) == ["a", "b", "m"]
    for result in results:
        [choice] = result["response"]["body"]["choices"]
        assert_greedy(reference_for(tiny, folders.get(result["custom_id"])), PROMPT, choice["token_ids"])
    with pytest.raises(StartupError, match="choose another -o"):
        batch.run(**serving(folders | {"a": folders["c"]}))
