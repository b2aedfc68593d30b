"""Images in `LLM`, `AsyncLLM` and run-batch."""

import asyncio
import base64
import json
import signal
from functools import partial

import numpy as np
import pytest

from monoserve import LLM, AsyncLLM, SamplingParams
from monoserve.api.service import Service
from monoserve.commands import run_batch
from monoserve.commands.process import STOP_SIGNALS
from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.core.flags import make_settings
from monoserve.engine.build import load_model
from monoserve.offline import images as offline_images
from monoserve.offline.inputs import Tokenization, tokenize_prompts
from tests.chats import says
from tests.images.checkpoints import data_url, picture, user
from tests.images.hosts import file_host

SETTINGS = {"device": "cpu", "block_size": 16, "num_gpu_blocks_override": 256}
A, B = picture(10), picture(11, 90, 200)
GREEDY = SamplingParams(temperature=0, max_tokens=5)
CHAT = [user("Look", A, B)]
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
TEXT = f"<|im_start|>user\nLook{IMAGE}{IMAGE}<|end|>\n<|im_start|>assistant\n"


def file_of(image):
    return base64.b64decode(data_url(image).partition(",")[2])


def with_images(*images, prompt=TEXT):
    return {"prompt": prompt, "multi_modal_data": {"image": list(images)}}


def tokens_of(output):
    return output.prompt_token_ids, list(output.outputs[0].token_ids)


@pytest.fixture(scope="module")
def llm(seeing):
    with LLM(seeing("qwen3_vl"), allowed_media_domains=["127.0.0.1"], **SETTINGS) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(image_reference):
    return image_reference("qwen3_vl").prompt(CHAT), image_reference("qwen3_vl").greedy(CHAT, 5)


def test_every_way_to_give_images_has_transformers_tokens(llm, expected):
    media = {"multi_modal_data": {"image": [A, B], "video": []}}
    ids = llm.get_tokenizer().encode(TEXT)
    prompts = [with_images(A, B), with_images(np.asarray(A), file_of(B)), {"prompt_token_ids": ids} | media]
    prompts += [{"prompt_token_ids": expected[0], "multi_modal_uuids": {"image": ["a", "b"]}} | media, "Text alone"]
    assert [*map(tokens_of, llm.generate(prompts, GREEDY))][:4] == [expected] * 4

    async def in_a_notebook():
        with file_host({"b": file_of(B)}) as host:
            parts = [{"type": "image_pil", "image_pil": A}, {"type": "image_url", "image_url": f"{host.url}/b"}]
            return llm.chat([CHAT, [says("user", ["Look", *parts])], [says("user", "Text alone")]], GREEDY)

    assert [*map(tokens_of, asyncio.run(in_a_notebook()))][:2] == [expected] * 2


def test_options_come_from_the_call_or_the_prompt(llm, image_reference):
    options = {"size": {"shortest_edge": 32**2, "longest_edge": 6 * 32**2}}
    outputs = llm.chat(CHAT, GREEDY, mm_processor_kwargs=options)
    outputs += llm.generate(with_images(A, B), GREEDY, mm_processor_kwargs=options)
    outputs += llm.generate([with_images(A, B), with_images(A, B) | {"mm_processor_kwargs": options}], GREEDY)[1:]
    assert [each.prompt_token_ids for each in outputs] == [image_reference("qwen3_vl").prompt(CHAT, **options)] * 3


def test_a_large_call_keeps_the_pixels_of_its_first_images_alone(llm, monkeypatch):
    monkeypatch.setattr(offline_images, "_KEPT_BYTES", 2 * 3 * 160 * 128)
    pictures = [picture(40 + number) for number in range(4)]
    prompts = [with_images(each, prompt=IMAGE) for each in (*pictures, file_of(picture(44)), pictures[0])]
    tokenized = tokenize_prompts(prompts, llm._model, Tokenization.of(None, llm._model))
    *images, again = (prompt.images[0].image for prompt in tokenized)
    assert [image.pixels is not None for image in images] == [True, True, False, False, False] and again is images[0]
    assert [len(each.outputs[0].token_ids) for each in llm.generate(prompts, GREEDY)] == [5] * 6


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        (with_images(A), "2 of the placeholder .* for 1 image.*at index 1"),
        (with_images(A, 7), r"multi_modal_data\['image'\]\[1\] must be a Pillow image"),
        (with_images(A, np.zeros((3, 8, 8))), "give uint8"),
        (with_images(A, file_of(picture(45))[:-2000]), r"\[1\] is a broken or truncated PNG"),
        (with_images(A, B) | {"mm_processor_kwargs": {"fps": 1}}, "no option `fps`"),
        ({"prompt": TEXT, "multi_modal_data": {"audio": b"a"}}, "cannot have 'audio'"),
        ({"prompt": TEXT, "multi_modal_data": A}, "must be a dict"),
        ({"prompt_token_ids": [2**40], "multi_modal_data": {"image": A}}, "token id"),
    ],
)
def test_refusals(llm, prompt, words):
    with pytest.raises(InvalidRequest, match=words):
        llm.generate(["a", prompt], GREEDY)


def test_async_llm(seeing, expected):
    async def run():
        async with AsyncLLM(seeing("qwen3_vl"), **SETTINGS) as engine:
            return [output async for output in engine.generate(with_images(A, B), GREEDY, "a")][-1]

    assert tokens_of(asyncio.run(run())) == expected


def test_a_batch_ties_only_its_lines_with_images_to_the_options_for_them(
    seeing, expected, tmp_path, monkeypatch, request
):
    def settings(**flags):
        return make_settings({"model": str(seeing("qwen3_vl"))} | SETTINGS | flags)

    def write(*chats):
        bodies = [{"messages": chat, "max_tokens": 5, "temperature": 0, "return_token_ids": True} for chat in chats]
        lines = [{"custom_id": f"c{at}", "url": "/v1/chat/completions", "body": body} for at, body in enumerate(bodies)]
        source.write_text("\n".join(map(json.dumps, lines)))

    def load(settings):
        return Service(load_model(settings), settings.model_names, "m", settings.server)

    monkeypatch.setattr(run_batch, "load_service", load)
    for number in STOP_SIGNALS:
        request.addfinalizer(partial(signal.signal, number, signal.getsignal(number)))
    source, output, smaller = tmp_path / "in", tmp_path / "out", {"mm_processor_kwargs": {"max_pixels": 9 * 32**2}}
    write([says("user", "Hi")])
    run_batch.run(settings(**smaller, limit_mm_per_prompt={"image": 1}), source, output)
    write([says("user", "Hi")], CHAT)
    run_batch.run(settings(), source, output)
    reply = json.loads(output.read_text().splitlines()[1])["response"]["body"]
    assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == expected
    with pytest.raises(StartupError, match=r"--mm-processor-kwargs\), on its line 2;"):
        run_batch.run(settings(**smaller), source, output)
