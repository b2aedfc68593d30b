"""Files as people have them, and what the reader remembers and claims."""

import io
import json
import struct
import subprocess
import sys
import warnings
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from monoserve.core.errors import InvalidRequest
from monoserve.core.memory_budget import Claim, MemoryBudget
from monoserve.media import decoding, resizing
from monoserve.media import reader as reading
from monoserve.media.families import Qwen
from monoserve.media.processor import Processor
from monoserve.media.reader import ImageReader

NAME = "messages[0].content[1]"


def new_reader(**limits):
    """Its tokens have one pixel each, so it resizes nothing."""
    family = Qwen(patch_size=1, merge_size=1, min_pixels=1, max_pixels=2**24)
    processor = Processor(family, (0, 0, 0), (1, 1, 1), family.largest())
    return ImageReader(processor, SimpleNamespace(added_tokens={}), **limits)


def noise(channels=3, width=40, height=24, seed=0):
    values = np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)
    return Image.fromarray(values.squeeze())


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(file):
    return Image.open(io.BytesIO(file))


def seen(source):
    image = new_reader().read(source, NAME)
    return np.frombuffer(image.pixels, np.uint8).reshape(image.shape.height, image.shape.width, 3)


def on_white(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth=8, rows=b"", extra=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + extra + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.fixture(params=["whole", "in strips"])
def either_path(request, monkeypatch):
    """Large images take other paths, which free the GIL."""
    if request.param == "in strips":
        monkeypatch.setattr(decoding, "_STRIP", 300)


PALETTE, LATER_FRAMES = noise().quantize(32), {"save_all": True, "append_images": [noise(seed=1)]}
FILES = {
    "JPEG": saved(noise(), "JPEG"),
    "progressive JPEG": saved(noise(), "JPEG", progressive=True),
    "CMYK JPEG": saved(noise().convert("CMYK"), "JPEG"),
    "grey JPEG": saved(noise(1), "JPEG"),
    "JPEG with a second picture": saved(noise(), "MPO", **LATER_FRAMES),
    "JPEG with a video behind it": saved(noise(), "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(500),
    "PNG": saved(noise(), "PNG"),
    "PNG with alpha": saved(noise(4), "PNG"),
    "grey PNG": saved(noise(1), "PNG"),
    "grey PNG with alpha": saved(noise(2), "PNG"),
    "black and white PNG": saved(noise().convert("1"), "PNG"),
    "PNG with a palette": saved(PALETTE, "PNG"),
    "PNG with a transparent entry": saved(PALETTE, "PNG", transparency=3),
    "PNG with alpha in its palette": saved(PALETTE, "PNG", transparency=bytes(range(0, 256, 8))),
    "PNG with a transparent colour": saved(noise(), "PNG", transparency=noise().getpixel((0, 0))),
    "animated PNG": saved(noise(), "PNG", **LATER_FRAMES),
    "WebP": saved(noise(), "WEBP"),
    "WebP with alpha": saved(noise(4), "WEBP"),
    "lossless WebP": saved(noise(4), "WEBP", lossless=True),
    "animated WebP": saved(noise(), "WEBP", **LATER_FRAMES),
    "animated GIF": saved(noise(), "GIF", **LATER_FRAMES),
    "transparent GIF": saved(PALETTE, "GIF", transparency=3),
    "BMP": saved(noise(), "BMP"),
    "BMP with a palette": saved(PALETTE, "BMP"),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_its_first_frame_on_white(kind, either_path):
    expected = on_white(opened(FILES[kind]))
    assert np.array_equal(seen(FILES[kind]), expected)
    assert np.array_equal(seen(opened(FILES[kind])), expected)


def test_every_alpha_blends_as_in_transformers():
    values, alphas = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    image = Image.fromarray(np.dstack([values, values, values, alphas]))
    assert np.array_equal(seen(image), on_white(image))


def test_sixteen_bits_are_scaled_and_not_clipped(either_path):
    colours = np.asarray(noise())
    deep = colours.astype(np.uint16) * 257
    assert np.array_equal(seen(png(40, 24, 16, b"".join(b"\0" + row.tobytes() for row in deep))), colours)
    grey, expected = Image.fromarray(deep[..., 0]), colours[..., [0, 0, 0]]
    assert np.array_equal(seen(saved(grey, "PNG")), expected)
    expected[deep[..., 0] == deep[0, 0, 0]] = 255
    assert np.array_equal(seen(saved(grey, "PNG", transparency=int(deep[0, 0, 0]))), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_a_picture_upright(kind, either_path):
    for orientation in range(10):
        file = saved(noise(), kind, exif=exif(orientation))
        expected = ImageOps.exif_transpose(opened(file))
        assert expected.size == ((24, 40) if 5 <= orientation <= 8 else (40, 24))
        assert np.array_equal(seen(file), expected)
        assert np.array_equal(seen(opened(file)), expected)
        assert np.array_equal(seen(expected), expected)  # it is not turned twice


def test_exif_counts_behind_a_pngs_pixels_and_is_ignored_if_broken():
    late = FILES["PNG"][:-12] + chunk(b"eXIf", exif(6).tobytes()[6:]) + FILES["PNG"][-12:]
    assert np.array_equal(seen(late), np.rot90(np.asarray(noise()), -1))
    assert np.array_equal(seen(saved(noise(), "JPEG", exif=b"Exif\0\0nonsense")), seen(FILES["JPEG"]))


_SCANS = FILES["progressive JPEG"]
REFUSED = {
    "is empty": b"",
    "is not an image of a known format; send a JPEG, PNG, WebP, GIF or BMP file": b"BMW makes cars and motorcycles",
    "is not an image": b"%!PS-Adobe-3.0 EPSF-3.0\n",
    "is a HEIC image": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "is an AVIF image": b"\0\0\0\x1cftypavif\0\0\0\0",
    "is a video": b"\0\0\0\x18ftypmp42\0\0\0\0",
    "is a TIFF image": saved(noise(), "TIFF"),
    "is a PDF document": b"%PDF-1.7\n",
    "is an SVG drawing": b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "is an HTML page": b"\n<!DOCTYPE html><html><svg/>403 Forbidden</html>",
    "has 10000 x 10000 pixels, and the limit is 67,108,864": png(10000, 10000),
    "has 20000 x 20000 pixels, and the limit": b"GIF89a"
    + struct.pack("<HH", 20000, 20000)
    + FILES["animated GIF"][10:],
    "has 12000 x 9000 pixels, and the limit": FILES["JPEG"].replace(b"\x08\0\x18\0\x28", b"\x08\x23\x28\x2e\xe0"),
    "has 1 x 70000 pixels, and the limit is 65,536 on a side": png(1, 70000),
    "has 0 x 5 pixels": png(0, 5),
    "has 402 x 2 pixels, and this model takes an aspect ratio of at most 200": saved(noise(3, 402, 2), "PNG"),
    "is a progressive JPEG file of more than 500 scans": _SCANS[:-2] + _SCANS[_SCANS.rindex(b"\xff\xda") : -2] * 500,
    "is a file of too many tiny parts": FILES["JPEG"][:20] + bytes(2**19) + FILES["JPEG"][20:],
    "must be a Pillow image, the bytes of a file, a URL or a numpy array, not int": 7,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_image_and_the_cause_before_decoding(cause):
    with warnings.catch_warnings(action="error"), pytest.raises(InvalidRequest) as refusal:
        new_reader().open(REFUSED[cause], NAME, field="input")
    assert str(refusal.value).startswith(f"{NAME} {cause}")
    assert refusal.value.field == "input"


def test_the_limit_on_pixels_is_exact_and_holds_for_pillow_images():
    for source in (FILES["WebP"], FILES["BMP"], noise()):
        assert new_reader(max_pixels=960).read(source, NAME).pixels
        with pytest.raises(InvalidRequest, match="40 x 24 pixels, and the limit is 959"):
            new_reader(max_pixels=959).read(source, NAME)


@pytest.mark.parametrize("kind", ["JPEG", "progressive JPEG", "PNG", "WebP", "transparent GIF", "BMP"])
def test_a_truncated_file_is_refused_every_time(kind, either_path):
    reader, file = new_reader(), FILES[kind]
    for length in [20, len(file) // 2, len(file) - 40] * 2:
        with pytest.raises(InvalidRequest, match=f"photo is a broken or truncated {kind.split()[-1]} file"):
            reader.read(file[:length], "photo")


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_whole_or_refused():
    random, reader, outcomes = np.random.default_rng(0), new_reader(max_pixels=2**16), set()
    for file in list(FILES.values()) * 20:
        damaged = np.frombuffer(file, np.uint8).copy()
        damaged[random.integers(random.choice([40, 200, len(file)]).clip(0, len(file)), size=2)] = random.integers(256)
        try:
            image = reader.read(damaged.tobytes(), NAME, salt=str(random.random()))
        except InvalidRequest:
            outcomes.add("refused")
        else:
            assert len(image.pixels) == 3 * image.shape.num_pixels
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def test_a_known_image_is_not_opened_again_but_only_under_its_salt(monkeypatch):
    reader, file = new_reader(), FILES["PNG"]
    first = reader.read(file, NAME, "ours")
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "_FORMATS", ())
        again = reader.read(file, NAME, "ours")
    assert (again.digest, again.shape, again.text, again.pixels) == (first.digest, first.shape, first.text, None)
    assert again.decode() == first.pixels
    other = reader.read(file, NAME, "theirs")
    assert (other.digest, other.pixels) == (first.digest, first.pixels)


def test_the_least_recently_read_image_is_forgotten(monkeypatch):
    monkeypatch.setattr(reading, "MAX_KNOWN", 2)
    reader = new_reader()
    decoded = [
        reader.read(FILES[kind], NAME).pixels is not None for kind in ("PNG", "BMP", "PNG", "JPEG", "PNG", "BMP")
    ]
    assert decoded == [True, True, False, True, False, True]


def test_images_that_differ_in_any_way_have_different_digests():
    reader, other_palette, transparent, turned = new_reader(), PALETTE.copy(), PALETTE.copy(), noise()
    other_palette.putpalette(PALETTE.getpalette()[::-1])
    transparent.info["transparency"], turned.info["exif"] = 3, exif(3).tobytes()
    reshaped = Image.frombytes("RGB", (24, 40), noise().tobytes())
    sources = [noise(), reshaped, turned, PALETTE, other_palette, transparent, *FILES.values()]
    digests = [reader.open(source, NAME).digest for source in sources]
    digests.append(reader.open(noise(), NAME, options={"max_pixels": 100}).digest)
    assert len(set(digests)) == len(digests)
    same = [{"max_pixels": 100}, {"size": {"longest_edge": 100}, "min_pixels": None}]
    assert {reader.open(noise(), NAME, options=options).digest for options in same} == {digests[-1]}


def test_changing_a_pillow_image_afterwards_changes_nothing_that_was_read():
    reader, given = new_reader(), noise()
    first, again = reader.read(given, NAME), reader.read(given, NAME)
    given.paste("red", (0, 0, 9, 9))
    assert again.pixels is None
    assert first.decode() == again.decode() == noise().tobytes()
    assert reader.read(given, NAME).pixels == given.tobytes()


def test_another_server_makes_the_same_image_of_its_file_and_options():
    sent = new_reader().read(FILES["JPEG"], NAME, options={"max_pixels": 200})
    made = new_reader().read(sent.file, NAME, options=json.loads(sent.options))
    assert (made.digest, made.shape, made.pixels) == (sent.digest, sent.shape, sent.pixels)
    assert made.shape.num_pixels <= 200


def test_a_later_decoding_counts_in_the_budget_and_is_never_refused():
    claim = Claim(budget := MemoryBudget(2**13))
    image = new_reader().open(noise(), NAME, claim=claim)
    assert claim.size == 4 * 40 * 24  # for the copy
    assert image.decode() == noise().tobytes()
    assert budget.turnover == image.work_bytes + 3 * 40 * 24 > budget.limit
    assert budget.used == claim.size


def test_pillow_is_not_imported_until_a_reader_is_made():
    program = "import sys, monoserve.media.reader; assert not {'PIL', 'torch'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("resample", range(6))
def test_resizing_in_bands_gives_pillows_pixels(monkeypatch, resample):
    monkeypatch.setattr(resizing, "_BAND_PIXELS", 64)
    random = np.random.default_rng(resample)
    for width, height, new_height in random.integers(1, 300, (20, 3)).tolist():
        image = Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8))
        expected = image.resize((width, new_height), resample)
        assert resizing.resized(image, width, new_height, resample).tobytes() == expected.tobytes()
