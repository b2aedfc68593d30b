"""transformers as the reference for images: its processors, which are made to resize with Pillow, and its models."""

import base64
import functools
import importlib.util
import io
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

# By model_type: the processor's class, and the module and the class of its image processor.
_PROCESSORS = {
    "gemma3": ("Gemma3Processor", "gemma3", "Gemma3ImageProcessorPil"),
    "gemma4": ("Gemma4Processor", "gemma4", "Gemma4ImageProcessorPil"),
    "gemma4_unified": ("Gemma4UnifiedProcessor", "gemma4_unified", "Gemma4UnifiedImageProcessor"),
    "idefics3": ("Idefics3Processor", "idefics3", "Idefics3ImageProcessorPil"),
    "llama4": ("Llama4Processor", "llama4", "Llama4ImageProcessor"),
} | dict.fromkeys(
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), ("Qwen3VLProcessor", "qwen2_vl", "Qwen2VLImageProcessorPil")
)


def _resize(images, size, interpolation, antialias=True):
    planes = images.reshape(-1, *images.shape[-2:]).numpy()
    resized = np.stack([Image.fromarray(plane).resize(size[::-1], interpolation) for plane in planes])
    return torch.from_numpy(resized).view(*images.shape[:-2], *size)


def _pad(images, padding, fill):
    left, top, right, bottom = map(int, padding)
    assert not any(fill)
    return torch.nn.functional.pad(images, (left, right, top, bottom))


class _WithoutTorchvision:
    def resize(self, image, size, resample, **_):
        return _resize(image, (int(size.height), int(size.width)), resample)

    def rescale_and_normalize(self, images, do_rescale, rescale_factor, do_normalize, image_mean, image_std):
        """Works in fp32. Llama 4's own rounds each step to bf16, which no fp32 model could be compared with."""
        images = images.float() * (rescale_factor if do_rescale else 1)
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (image_mean, image_std))
        return (images - mean) / std if do_normalize else images


@functools.cache
def _image_processor_class(family, name):
    if name.endswith("Pil"):
        return getattr(importlib.import_module(f"transformers.models.{family}.image_processing_pil_{family}"), name)
    # transformers has this one for torchvision alone, of which PyPI has no build for a CPU's torch. A private copy of
    # its module gets Pillow's resizing in torchvision's place, and still makes every decision itself.
    importlib.import_module("transformers.image_processing_backends")
    spec = importlib.util.find_spec(f"transformers.models.{family}.image_processing_{family}")
    module, functional = importlib.util.module_from_spec(spec), {"InterpolationMode": int, "resize": _resize}
    with pytest.MonkeyPatch.context() as patch:
        stand_in = SimpleNamespace(functional=SimpleNamespace(**functional, pad=_pad))
        patch.setitem(sys.modules, "torchvision.transforms.v2", stand_in)
        patch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
    return type(name, (_WithoutTorchvision, getattr(module, name)), {})


@functools.cache
def reference_processor(folder):
    """Returns transformers' processor of a checkpoint's folder. It takes no video and no audio."""
    name, *image_processor = _PROCESSORS[json.loads((folder / "config.json").read_text())["model_type"]]
    kind = getattr(transformers, name)
    settings = kind.get_processor_dict(folder)[0]
    parts = dict.fromkeys(kind.get_attributes())  # those of video need torchvision
    parts["image_processor"] = _image_processor_class(*image_processor).from_pretrained(folder)
    parts["tokenizer"] = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    settings["chat_template"] = settings.get("chat_template") or parts["tokenizer"].chat_template
    settings.pop("processor_class", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "check_argument_for_proper_class", lambda *_: None)
        return kind(**settings | parts)


def _picture_of(part):
    if part["type"] != "image_url":
        return part[part["type"]]  # an `image` or an `image_pil`
    return Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))


def reference_inputs(folder, messages, tools=None, **options):
    """Returns the model's inputs for a chat. A picture is a part with a data URL, or an `image` or `image_pil` part.

    The options go to the image processor.
    """
    processor, pictures, chat = reference_processor(folder), [], []
    for message in messages:
        content = message.get("content") or ""
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        pictures += [_picture_of(part) for part in parts if part["type"] != "text"]
        chat.append(message | {"content": [part if part["type"] == "text" else {"type": "image"} for part in parts]})
    text = processor.apply_chat_template(chat, tools=tools, add_generation_prompt=True, tokenize=False)
    images = [pictures] if pictures else None
    return processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt", **options)


@functools.cache
def _keep_full_layers_causal():
    """transformers has two masks for Gemma4Unified. The one for a static cache lets only the sliding layers see an
    image both ways, and says that this is the model's rule. Its other paths let all layers.
    """
    module = importlib.import_module("transformers.models.gemma4_unified.modeling_gemma4_unified")
    create = module.create_masks_for_generate

    def for_windows_alone(block_sequence_ids=None, **others):
        causal = {"full_attention": create(**others)["full_attention"]}
        return create(block_sequence_ids=block_sequence_ids, **others) | causal

    module.create_masks_for_generate = for_windows_alone


class ImageReference:
    """A checkpoint's whole model. `tools` and the image processor's options may follow the arguments of any method."""

    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        self.folder = folder
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device)
        if self.model.config.model_type == "gemma4_unified":
            _keep_full_layers_causal()

    def inputs(self, messages, **options):
        return reference_inputs(self.folder, messages, **options).to(self.model.device, dtype=self.model.dtype)

    def prompt(self, messages, **options):
        return self.inputs(messages, **options)["input_ids"][0].tolist()

    @torch.no_grad()
    def logprobs(self, messages, output=(), **options):
        """Returns the logprobs of the token after each position of prompt and output, as [position, vocabulary]."""
        inputs = dict(self.inputs(messages, **options))
        added = torch.tensor([output], dtype=torch.long, device=self.model.device)
        for key, values in (
            ("input_ids", added),
            ("attention_mask", 1),
            ("token_type_ids", 0),
            ("mm_token_type_ids", 0),
        ):
            if key in inputs:
                inputs[key] = torch.cat([inputs[key], torch.zeros_like(added) + values], 1)
        return self.model(**inputs).logits[0].float().log_softmax(-1).cpu()

    def greedy(self, messages, count, **options):
        """Returns `count` tokens, without stopping at an EOS."""
        inputs = self.inputs(messages, **options)
        tokens = self.model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None, pad_token_id=0)
        return tokens[0, -count:].tolist()
