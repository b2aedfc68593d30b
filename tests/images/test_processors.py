"""Each family's pixels and tokens, against transformers' processors."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from huggingface_hub import snapshot_download
from PIL import Image

from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.core.files import read_json
from monoserve.media.processor import read_processor
from monoserve.media.reader import ImageReader
from monoserve.text.tokenizer import Tokenizer
from tests.checkpoints import edit_json
from tests.images.checkpoints import picture
from tests.images.reference import reference_processor

KINDS = ("qwen3_vl", "gemma3", "gemma4", "gemma4_unified", "idefics3", "llama4")
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 40, "pan_and_scan_max_num_crops": 3}
CASES = [
    *((family, {}) for family in KINDS),
    ("qwen3_vl", {"size": {"shortest_edge": 2000, "longest_edge": 2000}}),
    ("qwen3_vl", {"min_pixels": 1, "max_pixels": 20000}),
    ("gemma3", CROPS),
    ("gemma4", {"max_soft_tokens": 140}),
    ("idefics3", {"size": {"longest_edge": 150}}),
    ("idefics3", {"size": {"longest_edge": 64}}),
    ("idefics3", {"do_image_splitting": False}),
    ("idefics3", {"do_resize": False, "size": {"longest_edge": 600}}),
    ("llama4", {"max_patches": 16}),
    ("llama4", {"resize_to_max_canvas": True}),
]
_random = np.random.default_rng(0)
SIZES = [(1, 1), (3, 590), (590, 3), (84, 84), (168, 84), (256, 256), (112, 48), (80, 144), (599, 401), (170, 20)]
SIZES += np.exp(_random.uniform(2, 6.3, size=(11, 2))).astype(int).tolist()
PICTURES = [picture(seed, *size) for seed, size in enumerate(SIZES)]

tokenizer_of = functools.cache(Tokenizer)


def processor_of(folder, **options):
    return read_processor(folder, read_json(folder / "config.json"), options)


def reader_of(folder, **options):
    return ImageReader(processor_of(folder, **options), tokenizer_of(folder))


def tower_input(reader, image):
    """Returns [tiles, height, width, RGB]."""
    pixels = np.frombuffer(image.pixels, np.uint8).reshape(-1, image.shape.height, image.shape.width, 3)
    return (pixels / np.float32(255) - np.float32(reader.processor.mean)) / np.float32(reader.processor.std)


def reference_tiles(images, given, **options):
    """Undoes an image processor's cutting into patches."""
    made = images([given], return_tensors="pt", **options)
    values = made["pixel_values"].float().numpy()
    if "image_grid_thw" in made:
        (_, rows, columns), side = made["image_grid_thw"][0].tolist(), images.patch_size
        frame = values.reshape(rows // 2, columns // 2, 2, 2, 3, 2, side, side)[:, :, :, :, :, 0]
        return frame.transpose(0, 2, 5, 1, 3, 6, 4).reshape(1, rows * side, columns * side, 3)
    if "image_position_ids" in made:
        (columns, rows), side = made["image_position_ids"][0].numpy().max(0) + 1, round((values.shape[-1] / 3) ** 0.5)
        patches = values[0, : rows * columns].reshape(rows, columns, side, side, 3)
        return patches.swapaxes(1, 2).reshape(1, rows * side, columns * side, 3)
    return values.reshape(-1, *values.shape[-3:]).transpose(0, 2, 3, 1)


def check_prompt(folder, reader, text, pictures, **options):
    """The text, its ids, and the ids that are expanded already must all give the processor's tokens."""
    tokenizer, placeholders = tokenizer_of(folder), reader.placeholders
    made = reference_processor(folder)(text=[text], images=[pictures], add_special_tokens=False, **options)
    expected, images = list(made["input_ids"][0]), [reader.open(given, "image") for given in pictures]
    prompt = placeholders.widen(tokenizer.encode(placeholders.expand(text, images), False), images)
    assert list(prompt.tokens) == expected
    config = read_json(folder / "config.json")
    token = config.get("image_token_id", config.get("image_token_index"))
    places = [[place for run in placed.runs for place in run] for placed in prompt.images]
    assert [len(each) for each in places] == [image.shape.num_tokens for image in images]
    assert np.concatenate(places).tolist() == [place for place, found in enumerate(expected) if found == token]
    assert placeholders.place(tokenizer.encode(text, False), images) == prompt
    assert placeholders.place(expected, images) == prompt


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
@pytest.mark.parametrize(("family", "options"), CASES, ids=str)
def test_pixels_and_tokens_equal_the_processors(seeing, family, options):
    folder = seeing(family)
    reader, images = reader_of(folder, **options), reference_processor(folder).image_processor
    rest = {"pan_and_scan_min_ratio_to_activate": 1.2} if options is CROPS else {}
    for given in PICTURES[:: 3 if family == "gemma4" and options else 1]:
        image, largest = reader.read(given, "image"), reader.processor.largest
        ours, theirs = tower_input(reader, image), reference_tiles(images, given, **options, **rest)
        assert ours.shape == theirs.shape == (image.shape.tiles, *theirs.shape[1:]), given.size
        assert np.abs(ours - theirs).max() < 1e-5, given.size
        assert image.shape.num_tokens <= largest.num_tokens and image.shape.num_pixels <= largest.num_pixels
    mark = reader.placeholders.in_chat
    text = f"{mark}{mark}What is this?\n{mark}\nAnd {mark} this?\n\n{mark}"
    check_prompt(folder, reader, text, PICTURES[4:9], **options)


@pytest.mark.parametrize("family", ["llama4", "gemma4_unified"])
def test_torchvisions_resizing_is_within_rounding_of_pillows(seeing, family):
    """transformers has no processor for Pillow here. Llama 4's also rounds its result to bf16."""
    pytest.importorskip("torchvision")
    folder = seeing(family)
    reader = reader_of(folder)
    images = getattr(transformers, type(reference_processor(folder).image_processor).__name__).from_pretrained(folder)
    for given in PICTURES:
        ours, theirs = tower_input(reader, reader.read(given, "image")), reference_tiles(images, given)
        assert ours.shape == theirs.shape
        assert (np.abs(ours - theirs) * reader.processor.std * 255).max() < 3


def test_smolvlm_gets_its_own_processors_pixels_and_tokens():
    if not (folder := _smolvlm()):
        pytest.skip("SmolVLM cannot be downloaded")
    reader, given = reader_of(folder), picture(0, 333, 150)
    expected = reference_tiles(reference_processor(folder).image_processor, given)
    assert np.abs(tower_input(reader, reader.read(given, "image")) - expected).max() < 1e-5
    text = "<|im_start|>User:<image>\n<image> Compare them.<end_of_utterance>\nAssistant:"
    check_prompt(folder, reader, text, [given, picture(1, 30, 200)])
    assert {"<image>", "<fake_token_around_image>", "<global-img>"} <= reader.placeholders.spellings


def _smolvlm():
    try:
        return Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json"]))
    except OSError:
        return None


@pytest.mark.parametrize(("family", "options"), [case for case in CASES if "do_resize" not in case[1]], ids=str)
def test_no_size_exceeds_the_largest_shape(seeing, family, options):
    processor = processor_of(seeing(family), **options)
    sizes = np.exp(np.random.default_rng(1).uniform(0, 9, size=(600, 2))).astype(int).tolist()
    shapes = [processor.family.layout(*size).shape for size in sizes if max(size) <= 200 * min(size)]
    assert processor.largest.num_tokens / 2 <= max(shape.num_tokens for shape in shapes) <= processor.largest.num_tokens
    assert max(shape.num_pixels for shape in shapes) <= processor.largest.num_pixels


@pytest.fixture
def copied(seeing, tmp_path):
    return lambda family: shutil.copytree(seeing(family), tmp_path / family)


def test_old_and_new_layouts_of_the_files_mean_the_same(copied):
    folder = copied("qwen3_vl")
    expected, settings = processor_of(folder), read_json(old := folder / "preprocessor_config.json")
    least, most = settings["size"]["shortest_edge"], settings["size"]["longest_edge"]
    edit_json(old, size={"min_pixels": least, "max_pixels": most}, do_resize=None)
    assert processor_of(folder) == expected
    edit_json(old, size={"shortest_edge": 1, "longest_edge": 2, "height": None}, min_pixels=least, max_pixels=most)
    assert processor_of(folder) == expected
    edit_json(old, max_pixels=5)
    (new := folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert processor_of(folder) == expected
    old.unlink()
    new.unlink()
    assert processor_of(folder) is None


@pytest.mark.parametrize(
    "settings",
    [{"do_normalize": False}, {"do_rescale": False}, {"rescale_factor": 0.01, "image_mean": 0.2}, {"resample": 0}],
    ids=str,
)
def test_the_files_other_settings_are_honoured(copied, settings):
    edit_json((folder := copied("gemma3")) / "preprocessor_config.json", **settings)
    reader, expected = reader_of(folder), reference_tiles(reference_processor(folder).image_processor, PICTURES[8])
    assert np.allclose(tower_input(reader, reader.read(PICTURES[8], "image")), expected, atol=1e-4)


def test_gemma3_takes_pan_and_scan_only_as_an_option(copied):
    edit_json((folder := copied("gemma3")) / "preprocessor_config.json", **CROPS)
    check_prompt(folder, reader_of(folder), "<start_of_image>", PICTURES[8:9])


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3_vl", {"patch_size": 14}, "`patch_size` is 14, but the model needs 16"),
        ("qwen3_vl", {"image_std": [1, 0, 1]}, "`image_std` must be positive"),
        ("gemma3", {"do_resize": False}, "`do_resize` is False"),
        ("idefics3", {"size": {"height": 5, "width": 5}}, "height"),
        ("llama4", {"max_patches": "many"}, "max_patches"),
    ],
)
def test_a_file_that_would_be_followed_wrongly_is_refused(copied, family, settings, message):
    edit_json((folder := copied(family)) / "preprocessor_config.json", **settings)
    with pytest.raises(StartupError, match=f"preprocessor_config.json is not usable.*{message}"):
        processor_of(folder)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen3_vl", {"fps": 2}, "no option `fps`; it has min_pixels, max_pixels"),
        ("qwen3_vl", {"patch_size": 8}, "no option `patch_size`"),
        ("qwen3_vl", {"max_pixels": 0}, "max_pixels"),
        ("qwen3_vl", {"max_pixels": 10**400}, "max_pixels"),
        ("qwen3_vl", {"size": 512}, "`size` must be an object"),
        ("gemma4", {"max_soft_tokens": 100}, "must be 70, 140, 280, 560 or 1120, not 100"),
        ("idefics3", {"size": {"shortest_edge": 64}}, "shortest_edge"),
    ],
)
def test_a_bad_option_is_refused_by_name(seeing, family, options, message):
    with pytest.raises(StartupError, match=f"--mm-processor-kwargs is not usable.*{message}"):
        processor_of(seeing(family), **options)
    with pytest.raises(InvalidRequest, match=message) as refusal:
        reader_of(seeing(family)).read(PICTURES[0], "image", options=options)
    assert refusal.value.field == "mm_processor_kwargs"


def test_a_request_may_ask_for_less_than_the_server_allows_but_not_for_more(seeing):
    folder, given = seeing("gemma4"), PICTURES[8]
    less = reader_of(folder, max_soft_tokens=140).read(given, "image", options={"max_soft_tokens": 70})
    plain = reader_of(folder).read(given, "image")
    assert (less.digest, less.pixels) == (plain.digest, plain.pixels)
    with pytest.raises(InvalidRequest, match="allows images of 140 tokens, and this server takes at most 70"):
        reader_of(folder).read(given, "image", options={"max_soft_tokens": 140})


def test_an_image_that_is_not_resized_must_fit_as_it_is(seeing):
    read = functools.partial(reader_of(seeing("qwen3_vl")).read, name="photo", options={"do_resize": False})
    assert read(given := picture(0, 64, 32)).pixels == given.tobytes()
    with pytest.raises(InvalidRequest, match=r"photo has 65 x 32 pixels, .* must divide by 32"):
        read(picture(0, 65, 32))
    with pytest.raises(InvalidRequest, match="photo would take 400 tokens"):
        read(Image.new("RGB", (640, 640)))


def test_placeholders_must_match_the_images(seeing):
    folder = seeing("llama4")
    reader, encode = reader_of(folder), functools.partial(tokenizer_of(folder).encode, add_special_tokens=False)
    placeholders, images = reader.placeholders, [reader.open(PICTURES[0], "image")] * 2
    for text, count in (("none", 0), ("<|image|>" * 3, 3)):
        with pytest.raises(InvalidRequest, match=f"has {count} of the placeholder .* for 2 image"):
            placeholders.expand(text, images)
        with pytest.raises(InvalidRequest, match=f"has {count} of the placeholder .* for 2 image"):
            placeholders.place(encode(text), images)
    with pytest.raises(InvalidRequest, match="belongs to no image"):
        placeholders.widen(encode(placeholders.expand("<|image|><|patch|><|image|>", images)), images)
    with pytest.raises(InvalidRequest, match=r"has 17 of .*, and its images take 18"):
        placeholders.place(encode("<|patch|>" * 17), images)
    with pytest.raises(InvalidRequest, match="image 0 takes runs of 9"):
        placeholders.place(encode("<|patch|>" * 8 + "a" + "<|patch|>" * 10), images)


def test_a_tokenizer_without_the_image_token_refuses_only_images(seeing):
    reader = ImageReader(processor_of(seeing("gemma3")), tokenizer_of(seeing("llama4")))
    with pytest.raises(InvalidRequest, match="tokenizer lacks <image_soft_token>"):
        reader.placeholders.widen([1, 2], [reader.open(PICTURES[0], "image")])
