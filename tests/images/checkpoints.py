"""Tiny random checkpoints that can see, written by transformers, and pictures to show them."""

import base64
import io
import json
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw

from bench.checkpoint import write_tokenizer
from tests.checkpoints import EOS, GEMMA4, USUAL, VOCAB, edit_json

_FIRST_SPECIAL = 340  # the id of a family's first special token
_HALF = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}
_UNEVEN = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}  # so that swapped channels show


def picture(seed, width=160, height=120):
    """Returns an RGB picture of smooth colours, with shapes and some noise on them."""
    random = np.random.default_rng(seed)
    colours = (random.integers(256, size=(3, 4, 3)) + random.integers(256, size=3)) // 2
    image = Image.fromarray(colours.astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for shape in (draw.ellipse, draw.rectangle) * 3:
        corner = random.random(2) * (width, height) * 0.8
        shape(
            [*corner, *(corner + random.random(2) * (width, height) / 2)], tuple(random.integers(256, size=3).tolist())
        )
    noisy = np.asarray(image) + random.integers(-12, 13, size=(height, width, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def data_url(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def user(*parts):
    """Returns a user's message of texts and pictures, as the chat API spells it."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def _content(image, *, takes_strings=True):
    """Returns the part of a template that writes a message's content."""
    parts = (
        "{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'text' %}}{{{{ part.text }}}}{{% endif %}}"
        "{% endfor %}"
    )
    strings = "{% if message.content is string %}{{ message.content }}{% elif message.content %}"
    return strings + parts + "{% endif %}" if takes_strings else parts


_QWEN_CONTENT = _content("<|vision_start|><|image_pad|><|vision_end|>")
_QWEN_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools:{% for tool in tools %}{{ ' ' + tool.function.name }}{% endfor %}"
    '. Call one as <tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call><|end|>\n{% endif %}'
    "{% for message in messages %}{% if message.role == 'tool' %}"
    "<|im_start|>user\n<tool_response>" + _QWEN_CONTENT + "</tool_response>"
    "{% else %}{{ '<|im_start|>' + message.role + '\n' }}"
    + _QWEN_CONTENT
    + "{% for call in message.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def _gemma_template(turn, image):
    return (
        "{{ bos_token }}{% for message in messages %}"
        f"{turn}{{{{ ('model' if message.role == 'assistant' else message.role) + '\n' }}}}{_content(image)}<|end|>\n"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{turn}{{{{ 'model\n' }}}}{{% endif %}}"
    )


# Like SmolVLM's, it writes nothing for content that is a string.
_SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}" + _content("<image>", takes_strings=False) + "<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_LLAMA4_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|header_start|>{{ message.role }}<|header_end|>\n\n"
    + _content("<|image|>")
    + "<|end|>{% endfor %}{% if add_generation_prompt %}<|header_start|>assistant<|header_end|>{{ '\n\n' }}{% endif %}"
)


class _Recipe(NamedTuple):
    name: str  # in transformers
    text: dict
    vision: dict
    outer: dict  # the other keys of config.json, in which a special token stands for its id
    tokens: dict  # the special tokens, each with its key in tokenizer_config.json if it has one
    template: str
    files: dict  # the processor's


def _qwen(name, text, **vision):
    tower = {"depth": 3, "hidden_size": 144, "num_heads": 2, "intermediate_size": 104, "out_hidden_size": 64}
    ids = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
    ids |= {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
    processor = {"image_processor_type": "Qwen2VLImageProcessorFast", "processor_class": "Qwen3VLProcessor", **_UNEVEN}
    processor |= {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    processor["size"] = {"shortest_edge": 8 * 32**2, "longest_edge": 96 * 32**2}  # a token for 32 by 32 pixels
    tokens, files = dict.fromkeys([*ids.values(), "<|im_start|>"]), {"preprocessor_config.json": processor}
    return _Recipe(name, text, tower | {"num_position_embeddings": 36} | vision, ids, tokens, _QWEN_TEMPLATE, files)


def _mrope(*section, **others):
    rope = {"rope_type": "default", "rope_theta": 200.0, "mrope_section": list(section), "mrope_interleaved": True}
    return {"head_dim": 32, "rope_parameters": rope | others}


def _gemma4(name, text, vision):
    """A picture is scaled to nearly 70 tokens, which is the least that the processor allows."""
    tokens = {"<|image|>": "image_token", "<|image>": "boi_token", "<image|>": "eoi_token", "<|audio|>": "audio_token"}
    tokens |= {"<|audio>": "boa_token", "<audio|>": "eoa_token"}
    ids = {f"{key}_id": token for token, key in tokens.items()} | {"video_token_id": "<|video|>"}
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    tokens |= {"<|video|>": None, "<|turn>": None, "<bos>": "bos_token", "<pad>": "pad_token"}
    images = {"image_processor_type": f"{name}ImageProcessor", "max_soft_tokens": 70}
    images |= {"patch_size": vision["patch_size"], "pooling_kernel_size": 3}
    processor = {"processor_class": f"{name}Processor", "image_processor": images, "image_seq_length": 70}
    template = _gemma_template("<|turn>", "<|image|>")
    return _Recipe(name, text, vision, ids, tokens, template, {"processor_config.json": processor})


_TOWER = {"hidden_size": 144, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 104}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 72, "patch_size": 16, "position_embedding_size": 256}
_GEMMA4_LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4_SEEING = GEMMA4 | _GEMMA4_LAYERS | {"use_bidirectional_attention": "vision"}
_TILE_NAMES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_LLAMA4_TOKENS = ["image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator"]

_RECIPES = {
    # With two pipeline stages, the first has the three layers that the embeddings and both DeepStack levels enter.
    "qwen3_vl": _qwen("Qwen3VL", _mrope(6, 5, 5) | {"num_hidden_layers": 6}, deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": _qwen(
        "Qwen3VLMoe",
        _mrope(8, 4, 4) | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
        depth=2,
        hidden_size=72,
        num_heads=1,
        deepstack_visual_indexes=[0],
    ),
    "qwen3_5": _qwen("Qwen3_5", USUAL["Qwen3_5Text"] | _mrope(3, 3, 2, partial_rotary_factor=0.5), depth=2),
    # An image's 16 tokens are fewer than the window's 40.
    "gemma3": _Recipe(
        "Gemma3",
        USUAL["Gemma3Text"] | {"tie_word_embeddings": False},
        _TOWER | {"image_size": 112, "patch_size": 14, "vision_use_head": False},
        {
            "mm_tokens_per_image": 16,
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
        {"<start_of_image>": "boi_token", "<end_of_image>": "eoi_token", "<image_soft_token>": "image_token"}
        | {"<start_of_turn>": None, "<bos>": "bos_token"},
        _gemma_template("<start_of_turn>", "<start_of_image>"),
        {
            "preprocessor_config.json": _HALF
            | {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 112, "width": 112}, "resample": 2},
            "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        },
    ),
    # As 26B and 31B. An image's tokens are more than the window's 40.
    "gemma4": _gemma4(
        "Gemma4", _GEMMA4_SEEING | {"hidden_size_per_layer_input": 0}, _GEMMA4_TOWER | {"standardize": True}
    ),
    # As E2B and E4B, whose images are causal.
    "gemma4_e": _gemma4(
        "Gemma4",
        USUAL["Gemma4Text"] | {"enable_moe_block": False, "attention_k_eq_v": False},
        _GEMMA4_TOWER | {"hidden_size": 128, "head_dim": 64, "patch_size": 8, "use_clipped_linears": True},
    ),
    "gemma4_unified": _gemma4(
        "Gemma4Unified",
        _GEMMA4_SEEING | {"sliding_window": 96},
        {"patch_size": 8, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 80},
    ),
    # A tile has 4 tokens, and a picture up to 16 tiles and an overview.
    "idefics3": _Recipe(
        "Idefics3",
        {"model_type": "llama"},
        _TOWER | {"hidden_size": 128, "image_size": 64, "patch_size": 16},
        {"scale_factor": 2, "image_token_id": "<image>"},
        dict.fromkeys(["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILE_NAMES])
        | {"<|im_start|>": "bos_token"},
        _SMOLVLM_TEMPLATE,
        {
            "preprocessor_config.json": _HALF
            | {"image_processor_type": "Idefics3ImageProcessor", "resample": 1}
            | {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 64}},
            "processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        },
    ),
    # A tile has 9 tokens, and a picture up to 6 tiles and an overview. Odd layers have experts, and layer 3 no rope.
    "llama4": _Recipe(
        "Llama4",
        {"num_hidden_layers": 4, "head_dim": 32, "attention_chunk_size": 48, "floor_scale": 32, "attn_scale": 0.3}
        | {
            "num_local_experts": 4,
            "interleave_moe_layer_step": 2,
            "intermediate_size": 48,
            "intermediate_size_mlp": 96,
        },
        _TOWER
        | {"hidden_size": 176, "intermediate_size": 4 * 176, "image_size": 84, "patch_size": 14}
        | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 80),
        {"boi_token_index": "<|image_start|>", "eoi_token_index": "<|image_end|>", "image_token_index": "<|patch|>"},
        dict.fromkeys(f"<|{name}|>" for name in (*_LLAMA4_TOKENS, "header_start", "header_end"))
        | {"<|begin_of_text|>": "bos_token"},
        _LLAMA4_TEMPLATE,
        {
            "preprocessor_config.json": _HALF
            | {
                "image_processor_type": "Llama4ImageProcessorFast",
                "size": {"height": 84, "width": 84},
                "max_patches": 6,
            },
            "processor_config.json": {"processor_class": "Llama4Processor", "patch_size": 14},
        },
    ),
}
FAMILIES = tuple(_RECIPES)


def make_seeing(folder, family, stored=torch.float32, seed=0, text=None, vision=None):
    """Writes a checkpoint of one of `FAMILIES`. `text` and `vision` change keys of its two configs.

    Greedy decoding never chooses a special token, EOS included.
    """
    recipe = _RECIPES[family]
    ids = {token: _FIRST_SPECIAL + index for index, token in enumerate(recipe.tokens)}
    sizes = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    sizes |= {"bos_token_id": None, "eos_token_id": EOS, "pad_token_id": ids.get("<pad>"), "tie_word_embeddings": False}
    text = sizes | recipe.text | (text or {})
    config = getattr(transformers, f"{recipe.name}Config")(
        text_config=json.loads(json.dumps(text)),  # transformers changes the dicts that it is given
        vision_config=recipe.vision | (vision or {}),
        tie_word_embeddings=text["tie_word_embeddings"],
        **{key: ids.get(value, value) for key, value in recipe.outer.items()},
    )
    model = getattr(transformers, f"{recipe.name}ForConditionalGeneration")(config)
    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        _randomize(name, tensor, family)
    if not text["tie_word_embeddings"]:
        model.get_output_embeddings().weight.data[_FIRST_SPECIAL:] *= 0.01
    for tensor in model.state_dict(keep_vars=True).values():  # `to` would also make Llama 4's complex rope real
        tensor.data = tensor.data.to(stored)
    model.save_pretrained(folder)
    _write_tokenizer(folder, recipe, ids)
    for name, content in recipe.files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _randomize(name, tensor, family):
    """transformers starts norms at one, and biases and some projectors at zero, which would hide a mistake."""
    module, _, last = name.rpartition(".")
    is_text = "language_model" in name or "text_model" in name
    if last.endswith(("_min", "_max")):  # a clipped linear's bounds, which cut off about a tenth of the values
        tensor.uniform_(1.2, 2.2).mul_(-1 if last.endswith("_min") else 1)
    elif last == "layer_scalar":
        tensor.uniform_(0.6, 1.1)
    elif tensor.dim() > 1:
        is_transposed = last == "mm_input_projection_weight" or (family == "llama4" and module.endswith("experts"))
        inputs = tensor.shape[-2] if is_transposed else tensor[0].numel() if tensor.dim() > 3 else tensor.shape[-1]
        tensor.normal_(0, 0.5 if "pos" in name and "post" not in name else 1.3 / inputs**0.5)
    else:
        adds_one = (family == "qwen3_5" and is_text and "linear_attn" not in name) or (
            family == "gemma3" and "vision_tower" not in name
        )
        tensor.normal_(float(last.endswith(("weight", "scale")) and not adds_one), 0.2)
    if last == "A_log":  # a state that forgot within a few tokens would forget the picture
        tensor -= 4
    elif module.endswith("k_norm") and family.startswith("gemma4"):  # nothing else scales the scores
        tensor /= len(tensor) ** 0.5
    elif module.endswith("q_norm") and is_text:  # even attention would hide the order of an image's tokens
        tensor += 1.5


def _write_tokenizer(folder, recipe, ids):
    """As in real ones, newlines merge, so those that a processor puts around an image join their neighbours."""
    write_tokenizer(folder, VOCAB)
    definition = json.loads((folder / "tokenizer.json").read_text())
    new = ids | {"ĊĊ": 256, "ĊĊĊ": 257, "<|end|>": EOS}
    kept = {token: index for token, index in definition["model"]["vocab"].items() if index not in new.values()}
    definition["model"] |= {"vocab": kept | new, "merges": [["Ċ", "Ċ"], ["ĊĊ", "Ċ"]]}
    definition["pre_tokenizer"]["use_regex"] = False
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    tokenizer.add_special_tokens(list(ids))
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {key: token for token, key in recipe.tokens.items() if key}
    extra = {key: token for key, token in named.items() if key not in ("bos_token", "pad_token")}
    edit_json(folder / "tokenizer_config.json", **named, extra_special_tokens=extra, chat_template=...)
    if recipe.name == "Idefics3":
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": recipe.template}))
    else:
        (folder / "chat_template.jinja").write_text(recipe.template)
