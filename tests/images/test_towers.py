"""Each tower, run by the encoder, against transformers' get_image_features."""

import copy
import json
import threading

import pytest
import torch
import transformers

from monoserve.core.errors import StartupError
from monoserve.core.images import ImageShape
from monoserve.core.plan import Encode, ImageToEncode
from monoserve.device.memory import Arena
from monoserve.media.processor import read_processor
from monoserve.models.vision import read_tower
from monoserve.runner.encoder import ImageEncoder
from monoserve_kernels.launch import compiling
from monoserve_kernels.vision.pages import ImagePages
from tests.images.checkpoints import FAMILIES, picture
from tests.images.reference import reference_processor

PICTURES = [picture(0, 200, 130), picture(1, 40, 170), picture(2, 60, 60)]
PER_PAGE, PAGES = 7, 200


class WeightsOf:
    """Gives a tower the tensors of transformers' model, but only at `fill`, as a server does."""

    def __init__(self, model, dtype, device):
        self._theirs = {name.removeprefix("model."): tensor for name, tensor in model.state_dict().items()}
        self._ours, self._like = {}, {"dtype": dtype, "device": device}

    def declare(self, rows, *columns):
        stacked = torch.full((sum(rows.values()), *columns), torch.nan, **self._like)
        self._ours |= zip(rows, stacked.split(list(rows.values())), strict=True)
        return stacked

    def fill(self):
        for name, tensor in self._ours.items():
            assert tensor.shape == (self._theirs[name].shape or (1,)), name
            tensor.copy_(self._theirs[name])


class Rig:
    def __init__(self, reference, dtype=torch.float32, device="cpu"):
        raw = json.loads((reference.folder / "config.json").read_text())
        self.spec, self.processor = read_tower(raw, reference.folder), read_processor(reference.folder, raw, {})
        weights, arena = WeightsOf(reference.model, dtype, device), Arena(torch.device(device))
        tower = self.spec.build(weights, self.processor.mean, self.processor.std)
        pool = torch.empty(PAGES, PER_PAGE * self.spec.outputs * self.spec.text_width + 16, dtype=dtype, device=device)
        self.pages = ImagePages(pool, PER_PAGE, self.spec.outputs)
        max_pixels = sum(image.shape.num_pixels for image in self.batch(PICTURES))
        self.encoder = ImageEncoder(tower, max_pixels, lambda: self.pages, PER_PAGE, arena)
        if device != "cpu":
            for piece in arena.pieces(2**24):
                piece.fill_(255)  # NaN, and -1
        self.encoder.initialize()
        weights.fill()

    def batch(self, pictures):
        family, free, images = self.processor.family, torch.randperm(PAGES).tolist(), []
        for each in pictures:
            layout = family.layout(*each.size)
            pixels = b"".join(tile.tobytes() for tile in family.tiles(each, layout))
            pages = [free.pop() for _ in range(0, layout.shape.num_tokens, PER_PAGE)]
            images.append(ImageToEncode(layout.shape, pixels, pages))
        return tuple(images)

    def encode(self, pictures, in_slices=False):
        """Returns [outputs, tokens, width], and checks that nothing else of the pool was written."""
        images, blocks = self.batch(pictures), self.spec.num_blocks
        self.pages.pool.fill_(torch.inf)
        for first in range(blocks if in_slices else 1):
            given = tuple(ImageToEncode(each.shape, b"", each.pages) for each in images) if first else images
            staged = self.encoder.stage(Encode(given, first, first + 1 if in_slices else blocks))
            self.encoder.run(staged)
            written = int((self.pages.pool != torch.inf).sum())  # this waits for the device
            self.encoder.done(staged)
        rows = torch.stack([self.pages.rows(output, self.spec.text_width) for output in range(self.spec.outputs)])
        result = torch.cat([rows[:, each.pages].flatten(1, 2)[:, : each.shape.num_tokens] for each in images], 1)
        assert written == result.numel()
        return result.float().cpu()


@torch.no_grad()
def features(model, folder, pictures):
    """Returns transformers' [outputs, tokens, width]."""

    def flat(value):
        return torch.cat([part.flatten(0, -2) for part in ([value] if torch.is_tensor(value) else value)])

    each = []
    for image in pictures:
        inputs = reference_processor(folder).image_processor([image], return_tensors="pt").to(model.device)
        others = {key: inputs[key] for key in ("image_grid_thw", "image_position_ids") if key in inputs}
        pixels = inputs["pixel_values"].to(model.dtype)
        if model.config.model_type == "llama4":  # only later releases project within get_image_features
            each.append(flat(model.multi_modal_projector(model.vision_model(pixels).last_hidden_state))[None])
        else:
            result = model.model.get_image_features(pixels, **others)
            levels = getattr(result, "deepstack_features", None) or []
            each.append(torch.stack([flat(output) for output in (result.pooler_output, *levels)]))
    return torch.cat(each, 1).float().cpu()


@pytest.mark.parametrize("family", FAMILIES)
def test_mixed_sizes_equal_transformers_whole_and_in_slices(image_reference, family):
    reference = image_reference(family)
    rig, expected = Rig(reference), features(reference.model, reference.folder, PICTURES)
    torch.testing.assert_close(rig.encode(PICTURES), expected, atol=1e-4, rtol=1e-4)
    later = rig.encode(PICTURES[1:], in_slices=True)
    torch.testing.assert_close(later, expected[:, -later.shape[1] :], atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_and_slices_equal_transformers_on_a_gpu(image_reference, monkeypatch, family, dtype):
    reference = image_reference(family)
    expected, rounded = features(reference.model, reference.folder, PICTURES), copy.deepcopy(reference.model)
    for tensor in rounded.state_dict(keep_vars=True).values():  # `to` would also round the rope's frequencies
        tensor.data = tensor.data.to(dtype)
    allowed = max(2 * (features(rounded, reference.folder, PICTURES) - expected).square().mean().sqrt(), 1e-5)
    with torch.cuda.stream(torch.cuda.Stream()):
        rig = Rig(reference, dtype, "cuda")
        [graphed] = rig.encoder.graphs
        with compiling():
            graphed.try_sizes()
        graphed.enable(torch.cuda.graph_pool_handle(), threading.Lock())
        sizes = len(graphed.missing)
        monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **_: pytest.fail("a kernel was compiled"))
        for first, in_slices in ((2, False), (0, False), (1, False), (0, True), (2, True)):
            result = rig.encode(PICTURES[first:], in_slices)
            assert (result - expected[:, -result.shape[1] :]).square().mean().sqrt() < allowed
        assert len(graphed.missing) < sizes

        staged = rig.encoder.stage(Encode(rig.batch(PICTURES), 0, rig.spec.num_blocks))
        graphed.enable(torch.cuda.graph_pool_handle(), threading.Lock())  # a capture shows what an eager run allocates
        allocations = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
        rig.encoder.run(staged)
        torch.cuda.synchronize()
        assert torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - allocations <= 1024  # the graph's seeds


@pytest.mark.parametrize("side", [26, 27, 32])  # Idefics3, SmolVLM-2B and SmolVLM-256M
def test_smolvlm_rounds_its_positions_as_transformers_does(side):
    sizes = {"image_size": 2 * side, "patch_size": 2, "hidden_size": 8, "num_attention_heads": 1}
    theirs = transformers.models.idefics3.modeling_idefics3.Idefics3VisionEmbeddings(
        transformers.Idefics3VisionConfig(**sizes)
    )
    seen = []
    theirs.position_embedding.register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten().tolist()))
    theirs(torch.zeros(1, 3, 2 * side, 2 * side), torch.ones(1, side, side, dtype=torch.bool))
    spec = read_tower(
        {"architectures": ["Idefics3ForConditionalGeneration"], "vision_config": sizes, "scale_factor": 1}, ""
    )
    y, x = divmod(torch.arange(side**2).numpy(), side)
    [(indices, _)] = spec.position_terms(y, x, side, side)
    assert [indices.tolist()] == seen


def read(name, text_width=3584, **vision):
    raw = {"architectures": [f"{name}ForConditionalGeneration"], "text_config": {"hidden_size": text_width}}
    return read_tower(raw | {"vision_config": vision}, "config.json")


@pytest.mark.parametrize(
    ("name", "needed"),
    [
        *(
            (name, {})
            for name in ("Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe", "Gemma4", "Gemma4Unified", "Llama4")
        ),
        *((name, {"image_size": 896, "patch_size": 14}) for name in ("Gemma3", "Idefics3", "SmolVLM")),
    ],
)
def test_missing_keys_have_the_defaults_of_transformers(name, needed):
    whole = getattr(transformers, f"{name}Config")(vision_config=dict(needed)).vision_config.to_dict()
    sparse, spelled = read(name, **needed), read(name, **whole)
    assert sparse.rope_base == spelled.rope_base
    differing = {key for key in sparse.__struct_fields__ if getattr(sparse, key) != getattr(spelled, key)}
    assert differing <= {"rope_parameters"}


@pytest.mark.parametrize(
    ("name", "vision", "named"),
    [
        ("Qwen3VL", {"hidden_act": "silu"}, "hidden_act"),
        ("Qwen3VL", {"out_hidden_size": 64}, "out_hidden_size"),
        ("Qwen3VL", {"depth": 20}, "deepstack_visual_indexes"),
        ("Qwen3VL", {"num_heads": 32}, "size 36"),
        ("Qwen3_5", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        ("Gemma3", {"image_size": 400}, "mm_tokens_per_image"),
        ("Gemma4", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("Idefics3", {"image_size": 96}, "image_size"),
        ("Llama4", {"pixel_shuffle_ratio": 0.4}, "pixel_shuffle_ratio"),
    ],
)
def test_settings_that_would_be_computed_wrongly_are_refused(name, vision, named):
    with pytest.raises(StartupError, match=named):
        read(name, **vision)


def test_other_models_have_no_tower():
    assert read("Mistral3") is None
    assert read_tower({"architectures": ["Gemma4ForConditionalGeneration"], "vision_config": None}, "") is None


def test_work_of_a_picture_at_the_published_size():
    spec, shape = read("Qwen3VL", 4096, out_hidden_size=4096), ImageShape(1, 1024, 1280, 32 * 40)
    products, attention = 2 * 5120 * 27 * 15.2e6 + 2 * 1280 * 4 * 40.1e6, 4 * 5120**2 * 1152 * 27
    assert spec.token_grid(shape) == (32, 40)
    assert spec.flops(shape) == pytest.approx(products + attention, rel=0.05)
