"""Chats with pictures as jobs for `tests.engines.run`, and the check of their outputs against transformers."""

import io
from itertools import chain

import torch

from tests.engines import run
from tests.images.checkpoints import picture, user
from tests.images.reference import _picture_of

WIDE, TALL, SMALL, OTHER = (1, 230, 90), (2, 100, 260), (3, 40, 50), (4, 230, 90)
WORDS = "Look at these, and say what is odd about them. "


def chat(*pictures, before=WORDS, after="Well?"):
    """Each picture is the arguments of `picture`."""
    return [user(before, *(part for each in pictures for part in (picture(*each), " and ")), after)]


def job(served, reference, messages, max_tokens=6, **fields):
    """Takes the tokens from transformers' processor, and the pixels from ours."""
    images = [served.images.read(_file(each), "a picture") for each in _pictures(messages)]
    prompt = reference.prompt(messages)
    placed = served.images.placeholders.place(prompt, images).images if images else ()
    return {"prompt": prompt, "images": placed, "max_tokens": max_tokens, "logprobs": 0} | fields


def check(reference, messages, output, atol=3e-4):
    logprobs, prompt = reference.logprobs(messages, output.tokens), reference.prompt(messages)
    assert output.tokens and output.tokens == logprobs[len(prompt) - 1 : -1].argmax(-1).tolist()
    got = torch.tensor([entry.logprob for entry in output.prompt_logprobs + output.logprobs])
    torch.testing.assert_close(got, own_logprobs(logprobs, prompt + output.tokens)[-len(got) :], atol=atol, rtol=0)


def crowd_with_hits(served, reference):
    """Runs and checks four rounds, which have five pictures between them."""
    crowd = [chat(WIDE), chat(TALL, SMALL, before=""), chat(), chat(SMALL, before="Hm"), chat(OTHER, SMALL, SMALL)]
    turn = chat(WIDE, TALL, after="Which of the two do you like better, and why is that?")
    rounds = crowd, [turn], [turn, chat(WIDE, SMALL), chat(OTHER, TALL)], [chat(TALL, (5,), before="So. ")]
    jobs = [[job(served, reference, each, 24 if one is crowd else 3) for each in one] for one in rounds]
    jobs[0][1]["prompt_logprobs"] = 0
    outputs = run(served.engine, *jobs)
    for messages, output in zip(chain(*rounds), chain(*outputs), strict=True):
        check(reference, messages, output)
    assert outputs[2][0].num_cached > jobs[2][0]["images"][0].end
    assert outputs[2][1].num_cached <= jobs[2][1]["images"][1].start


def own_logprobs(logprobs, tokens):
    return logprobs[:-1].gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def _pictures(messages):

    parts = (part for message in messages if not isinstance(message["content"], str) for part in message["content"])
    return [_picture_of(part) for part in parts if part["type"] != "text"]


def _file(image):
    image.save(file := io.BytesIO(), "bmp")
    return file.getvalue()
