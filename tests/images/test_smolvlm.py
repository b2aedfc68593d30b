"""A real model that sees, through the official client, against transformers, in fp32."""

from pathlib import Path

import huggingface_hub
import pytest
from PIL import Image, ImageDraw

from tests.images.checkpoints import user
from tests.images.reference import ImageReference
from tests.servers import thread_server

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def drawing(shape, colour, width, height):
    image = Image.new("RGB", (width, height), "white")
    getattr(ImageDraw.Draw(image), shape)([width / 2 - 60, height / 2 - 60, width / 2 + 60, height / 2 + 60], colour)
    return image


@pytest.mark.interop  # each of its tiles takes a core several seconds
def test_one_picture_and_several():
    folder = Path(huggingface_hub.snapshot_download(SMOLVLM, ignore_patterns="onnx/*"))
    red, blue = drawing("ellipse", "red", 640, 160), drawing("rectangle", "blue", 150, 330)
    chats = {"red": [user(red, "What colour is the shape?")], "blue": [user(red, blue, "Describe the second image.")]}
    reference = ImageReference(folder)
    with thread_server(SMOLVLM, block_size=64, num_gpu_blocks_override=32) as server:
        for word, messages in chats.items():
            reply = server.client().chat.completions.create(
                model="m", messages=messages, max_tokens=16, temperature=0, extra_body={"return_token_ids": True}
            )
            [choice] = reply.choices
            assert reply.prompt_token_ids == reference.prompt(messages)
            logprobs = reference.logprobs(messages, choice.token_ids)
            assert choice.token_ids == logprobs[-len(choice.token_ids) - 1 : -1].argmax(-1).tolist()
            assert word in choice.message.content.lower()
        assert server.metrics()["encoded_images_total"] == 2
