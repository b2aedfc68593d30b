"""How each family of models resizes an image and cuts it into tiles, and which text stands for those tiles.

The sizes must equal those of transformers' processors. So the order of floating-point operations matters here, and
simplifying one can move a side by a whole patch.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from monoserve.core.images import ImageShape
from monoserve.media.resizing import resized

if TYPE_CHECKING:
    from PIL.Image import Image as Bitmap

_Count = Annotated[int, Meta(ge=1, le=2**40)]
_Filter = Annotated[int, Meta(ge=0, le=5)]
_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3  # as Pillow and the processors' files number them


class Unusable(Exception):
    """An image is refused. The message continues a sentence that begins with the image's name."""


class Layout(NamedTuple):
    """What an image of some size becomes. Without a grid it is one tile, and with one it has an overview besides."""

    shape: ImageShape
    rows: int = 0
    columns: int = 0


class _Sides(Struct, frozen=True, forbid_unknown_fields=True):
    height: _Count
    width: _Count


class _Edge(Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: _Count


class Family(Struct, frozen=True, kw_only=True):
    """The settings that decide an image's pixels, under the names that they have in the processor's file."""

    OPTIONS: ClassVar[tuple[str, ...]]  # the settings that mm_processor_kwargs may change
    ONLY_OPTIONS: ClassVar[tuple[str, ...]] = ()  # those of them that transformers does not take from the file
    NORMALIZATION: ClassVar[dict[str, Any]] = {}  # where the defaults differ from a mean and a deviation of 0.5
    PLACEHOLDER: ClassVar[str]  # the token that a chat template writes for an image
    AROUND: ClassVar[tuple[str, str]] = ("", "")  # what it writes before and after that token
    TOKEN: ClassVar[str]  # the token whose embedding the tower's output replaces

    resample: _Filter = _BICUBIC

    @staticmethod
    def required(config: dict[str, Any], vision: dict[str, Any]) -> dict[str, Any]:
        """Returns the settings that follow from config.json and its vision_config, since the tower needs them."""
        raise NotImplementedError

    @staticmethod
    def renamed(settings: dict[str, Any]) -> dict[str, Any]:
        """Rewrites the settings that have several spellings."""
        return settings

    def largest(self) -> ImageShape:
        """Returns a shape that no image exceeds, in pixels or in tokens."""
        raise NotImplementedError

    def layout(self, width: int, height: int) -> Layout:
        raise NotImplementedError

    def tiles(self, bitmap: "Bitmap", layout: Layout) -> Iterator["Bitmap"]:
        """Yields the tiles in the order of their tokens."""
        yield self._resized(bitmap, layout.shape.width, layout.shape.height)

    def text(self, layout: Layout) -> str:
        """Returns the text that replaces the placeholder. It has TOKEN once for each tile."""
        return self.TOKEN

    def work_bytes(self, width: int, height: int, layout: Layout) -> int:
        """Returns the most memory that an image takes from its bitmap to the bytes of its tiles."""
        return _resizing_bytes(width, height, layout.shape.width * (layout.columns or 1), layout.shape.num_pixels)

    def _resized(self, bitmap: "Bitmap", width: int, height: int) -> "Bitmap":
        return resized(bitmap, width, height, self.resample)


class Qwen(Family, frozen=True, kw_only=True):
    """Qwen3-VL and Qwen3.5 keep an image's size, rounded to whole tokens, if its area is within bounds."""

    OPTIONS = ("min_pixels", "max_pixels", "size", "do_resize")
    NORMALIZATION: ClassVar[dict[str, Any]] = {
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    }
    PLACEHOLDER = TOKEN = "<|image_pad|>"
    AROUND = ("<|vision_start|>", "<|vision_end|>")
    MAX_RATIO: ClassVar[int] = 200

    patch_size: _Count
    merge_size: _Count
    min_pixels: _Count = 3136
    max_pixels: _Count = 1003520
    do_resize: bool = True

    @staticmethod
    def required(config: dict[str, Any], vision: dict[str, Any]) -> dict[str, Any]:
        return {"patch_size": vision.get("patch_size", 16), "merge_size": vision.get("spatial_merge_size", 2)}

    @staticmethod
    def renamed(settings: dict[str, Any]) -> dict[str, Any]:
        names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # despite their names, they are areas
        size = settings.get("size", {})
        if not isinstance(size, dict) or size.keys() - {*names, *names.values()}:
            raise ValueError("`size` must be an object with shortest_edge or longest_edge")
        return {str(names.get(key, key)): value for key, value in size.items()} | settings

    def largest(self) -> ImageShape:
        side = self.patch_size * self.merge_size
        least, most = self.min_pixels / side**2, self.max_pixels / side**2
        # Enlarging rounds both sides up, and shrinking leaves the short side at least one token.
        enlarged = (math.sqrt(least * self.MAX_RATIO) + 1) * (math.sqrt(least / self.MAX_RATIO) + 1)
        return _squarest(int(max(most, enlarged, math.sqrt(most * self.MAX_RATIO))), side)

    def layout(self, width: int, height: int) -> Layout:
        side = self.patch_size * self.merge_size
        if not self.do_resize:
            if width % side or height % side:
                raise Unusable(f"has {width} x {height} pixels, but with do_resize off each side must divide by {side}")
            return _whole(height // side, width // side, side)
        if max(width, height) / min(width, height) > self.MAX_RATIO:
            limit = f"this model takes an aspect ratio of at most {self.MAX_RATIO}"
            raise Unusable(f"has {width} x {height} pixels, and {limit}; crop or pad it")
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            excess = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(length / excess / side)) for length in (height, width))
        elif rows * columns * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(length * growth / side) for length in (height, width))
        return _whole(rows, columns, side)


class Gemma3(Family, frozen=True, kw_only=True):
    """Gemma 3 squeezes an image into one square. With pan and scan, crops of a long image follow that overview."""

    OPTIONS = ONLY_OPTIONS = (
        *("do_pan_and_scan", "pan_and_scan_min_crop_size"),
        *("pan_and_scan_max_num_crops", "pan_and_scan_min_ratio_to_activate"),
    )
    PLACEHOLDER, TOKEN = "<start_of_image>", "<image_soft_token>"

    size: _Sides
    image_seq_length: _Count
    resample: _Filter = _BILINEAR
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: _Count = 256
    pan_and_scan_max_num_crops: _Count = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    @staticmethod
    def required(config: dict[str, Any], vision: dict[str, Any]) -> dict[str, Any]:
        size = dict.fromkeys(("height", "width"), vision.get("image_size", 224))
        return {"size": size, "image_seq_length": config.get("mm_tokens_per_image", 256), "do_resize": True}

    def largest(self) -> ImageShape:
        return self._grid(1, self.pan_and_scan_max_num_crops if self.do_pan_and_scan else 0).shape

    def layout(self, width: int, height: int) -> Layout:
        short, long = sorted((width, height))
        if self.do_pan_and_scan and long / short >= self.pan_and_scan_min_ratio_to_activate:
            fitting = min(math.floor(long / short + 0.5), long // self.pan_and_scan_min_crop_size)
            crops = min(max(fitting, 2), self.pan_and_scan_max_num_crops)
            if min(short, math.ceil(long / crops)) >= self.pan_and_scan_min_crop_size:
                return self._grid(1, crops) if width >= height else self._grid(crops, 1)
        return self._grid(0, 0)

    def tiles(self, bitmap: "Bitmap", layout: Layout) -> Iterator["Bitmap"]:
        yield self._resized(bitmap, self.size.width, self.size.height)
        if layout.rows:
            width, height = math.ceil(bitmap.width / layout.columns), math.ceil(bitmap.height / layout.rows)
            for left, top, right, bottom in _boxes(layout, width, height):
                crop = bitmap.crop((left, top, min(right, bitmap.width), min(bottom, bitmap.height)))
                yield self._resized(crop, self.size.width, self.size.height)

    def text(self, layout: Layout) -> str:
        tile = f"\n\n{self.PLACEHOLDER}{self.TOKEN}<end_of_image>\n\n"
        if crops := " ".join([tile] * (layout.shape.tiles - 1)):
            return f"Here is the original image {tile} and here are some crops to help you see better {crops}"
        return tile

    def work_bytes(self, width: int, height: int, layout: Layout) -> int:
        return super().work_bytes(width, height, layout) + (4 * width * height if layout.rows else 0)  # for crops

    def _grid(self, rows: int, columns: int) -> Layout:
        return _tiled(rows, columns, self.size.width, self.image_seq_length)


class Gemma4(Family, frozen=True, kw_only=True):
    """Gemma 4 scales an image, up or down, to the most tokens that max_soft_tokens allows."""

    OPTIONS = ("max_soft_tokens",)
    NORMALIZATION: ClassVar[dict[str, Any]] = {"do_normalize": False, "image_mean": 0.0, "image_std": 1.0}
    PLACEHOLDER = TOKEN = "<|image|>"

    patch_size: _Count
    pooling_kernel_size: _Count
    max_soft_tokens: int = 280

    def __post_init__(self) -> None:
        if self.max_soft_tokens not in (70, 140, 280, 560, 1120):
            raise ValueError(f"`max_soft_tokens` must be 70, 140, 280, 560 or 1120, not {self.max_soft_tokens}")

    @staticmethod
    def required(config: dict[str, Any], vision: dict[str, Any]) -> dict[str, Any]:
        patch, pooling = vision.get("patch_size", 16), vision.get("pooling_kernel_size", 3)
        return {"patch_size": patch, "pooling_kernel_size": pooling, "do_resize": True}

    def largest(self) -> ImageShape:
        return _squarest(self.max_soft_tokens, self.patch_size * self.pooling_kernel_size)

    def layout(self, width: int, height: int) -> Layout:
        side, most = self.patch_size * self.pooling_kernel_size, self.max_soft_tokens
        scale = math.sqrt(most * side**2 / (height * width))
        rows, columns = (math.floor(scale * length / side) for length in (height, width))
        if not rows:
            rows, columns = 1, min(width // height, most)
        elif not columns:
            rows, columns = min(height // width, most), 1
        return _whole(rows, columns, side)

    def text(self, layout: Layout) -> str:
        return f"<|image>{self.TOKEN}<image|>"


class Idefics3(Family, frozen=True, kw_only=True):
    """SmolVLM and Idefics3 scale the longest side to `size`, and then stretch the result to whole tiles."""

    OPTIONS = ("size", "do_resize", "do_image_splitting")
    PLACEHOLDER = TOKEN = "<image>"
    MAX_SIDE: ClassVar[int] = 4096

    max_image_size: _Edge
    image_seq_len: _Count
    size: _Edge = _Edge(1456)
    resample: _Filter = _LANCZOS
    do_resize: bool = True
    do_image_splitting: bool = True

    @staticmethod
    def required(config: dict[str, Any], vision: dict[str, Any]) -> dict[str, Any]:
        side = vision.get("image_size", 224)
        tokens = (side // vision.get("patch_size", 32)) ** 2 // config.get("scale_factor", 2) ** 2
        return {"max_image_size": {"longest_edge": side}, "image_seq_len": tokens}

    def largest(self) -> ImageShape:
        return self._grid(*self._scaled(1, 1, self.size.longest_edge)).shape

    def layout(self, width: int, height: int) -> Layout:
        return self._grid(*self._first_size(width, height))

    def tiles(self, bitmap: "Bitmap", layout: Layout) -> Iterator["Bitmap"]:
        side = self.max_image_size.longest_edge
        bitmap = self._resized(bitmap, *self._first_size(*bitmap.size))
        if layout.rows:
            bitmap = self._resized(bitmap, layout.columns * side, layout.rows * side)
            yield from map(bitmap.crop, _boxes(layout, side, side))
        yield self._resized(bitmap, side, side)

    def text(self, layout: Layout) -> str:
        border = "<fake_token_around_image>"
        grid = "".join(
            "".join(f"{border}<row_{row + 1}_col_{column + 1}>{self.TOKEN}" for column in range(layout.columns)) + "\n"
            for row in range(layout.rows)
        )
        return (grid and grid + "\n") + f"{border}<global-img>{self.TOKEN}{border}"

    def work_bytes(self, width: int, height: int, layout: Layout) -> int:
        first = self._first_size(width, height)
        scaling = _resizing_bytes(width, height, first[0], math.prod(first))
        return max(scaling, 4 * width * height + super().work_bytes(*first, layout))

    def _first_size(self, width: int, height: int) -> tuple[int, int]:
        return self._scaled(width, height, self.size.longest_edge) if self.do_resize else (width, height)

    def _scaled(self, width: int, height: int, longest: int) -> tuple[int, int]:
        """Scales the longest side to `longest`, with the other side even, and then down to MAX_SIDE."""
        is_wide = width >= height
        other = _other_side(width, height, longest)
        other = max(other + other % 2, 1)
        width, height = (longest, other) if is_wide else (other, longest)
        if max(width, height) <= self.MAX_SIDE:
            return width, height
        other = max(_other_side(width, height, self.MAX_SIDE), 1)
        return (self.MAX_SIDE, other) if width >= height else (other, self.MAX_SIDE)

    def _grid(self, width: int, height: int) -> Layout:
        side = self.max_image_size.longest_edge
        along = math.ceil(max(width, height) / side)
        if along == 1 or not self.do_image_splitting:
            return _tiled(0, 0, side, self.image_seq_len)
        across = max(math.ceil(_other_side(width, height, along * side) / side), 1)
        rows, columns = (across, along) if width >= height else (along, across)
        return _tiled(rows, columns, side, self.image_seq_len)


class Llama4(Family, frozen=True, kw_only=True):
    """Llama 4 lays an image, undistorted, on the black canvas of tiles that fits it best."""

    OPTIONS = ("max_patches", "resize_to_max_canvas")
    PLACEHOLDER, TOKEN = "<|image|>", "<|patch|>"

    size: _Sides
    tokens_per_tile: _Count
    resample: _Filter = _BILINEAR
    max_patches: _Count = 16  # tiles, despite its name
    resize_to_max_canvas: bool = False

    @staticmethod
    def required(config: dict[str, Any], vision: dict[str, Any]) -> dict[str, Any]:
        side, merged = vision.get("image_size", 448), round(vision.get("pixel_shuffle_ratio", 0.5) ** -2)
        tokens = (side // vision.get("patch_size", 14)) ** 2 // merged
        return {"size": {"height": side, "width": side}, "tokens_per_tile": tokens, "do_resize": True}

    def largest(self) -> ImageShape:
        return self._grid(1, self.max_patches).shape

    def layout(self, width: int, height: int) -> Layout:
        side, most = self.size.width, self.max_patches
        # The reference scales in float32, which decides between canvases that fit almost equally well.
        by_height, by_width = np.float32(height), np.float32(width)
        scales = {
            (rows, columns): float(min(np.float32(rows * side) / by_height, np.float32(columns * side) / by_width))
            for rows in range(1, most + 1)
            for columns in range(1, most // rows + 1)
        }
        enlarging = [scale for scale in scales.values() if scale >= 1]
        best = min(enlarging) if enlarging and not self.resize_to_max_canvas else max(scales.values())
        return self._grid(*min((grid for grid, scale in scales.items() if scale == best), key=math.prod))

    def tiles(self, bitmap: "Bitmap", layout: Layout) -> Iterator["Bitmap"]:
        side, (width, height) = self.size.width, bitmap.size
        canvas = layout._replace(rows=layout.rows or 1, columns=layout.columns or 1)
        room_x, room_y = canvas.columns * side, canvas.rows * side
        if not self.resize_to_max_canvas:  # then an image is enlarged only as far as one tile
            room_x, room_y = min(room_x, max(width, side)), min(room_y, max(height, side))
        # The reference has float32 wherever the canvas decides the scale, and its rounding can cost a pixel.
        real: Any = np.float32 if self.resize_to_max_canvas or room_x < width or room_y < height else float
        scale_x, scale_y = real(room_x) / real(width), real(room_y) / real(height)
        if scale_x < scale_y:
            room_y = min(room_y, max(math.floor(real(height) * scale_x), 1))
        else:
            room_x = min(room_x, max(math.floor(real(width) * scale_y), 1))
        yield from map(self._resized(bitmap, room_x, room_y).crop, _boxes(canvas, side, side))  # crop pads with black
        if layout.rows:
            yield self._resized(bitmap, side, side)

    def text(self, layout: Layout) -> str:
        row = "<|tile_x_separator|>".join([self.TOKEN] * layout.columns) + "<|tile_y_separator|>"
        return f"<|image_start|>{row * layout.rows}{self.PLACEHOLDER}{self.TOKEN}<|image_end|>"

    def _grid(self, rows: int, columns: int) -> Layout:
        grid = (rows, columns) if rows * columns > 1 else (0, 0)
        return _tiled(*grid, self.size.width, self.tokens_per_tile)


FAMILIES: dict[str, type[Family]] = {  # by config.json's model_type
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
    "gemma3": Gemma3,
    **dict.fromkeys(("gemma4", "gemma4_unified"), Gemma4),
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    "llama4": Llama4,
}


def _whole(rows: int, columns: int, side: int) -> Layout:
    """Returns the layout of one tile, in which each token is a square of `side` pixels."""
    return Layout(ImageShape(1, rows * side, columns * side, rows * columns))


def _squarest(num_tokens: int, side: int) -> ImageShape:
    rows = next(rows for rows in range(math.isqrt(num_tokens), 0, -1) if num_tokens % rows == 0)
    return _whole(rows, num_tokens // rows, side).shape


def _tiled(rows: int, columns: int, side: int, tokens_per_tile: int) -> Layout:
    tiles = rows * columns + 1
    return Layout(ImageShape(tiles, side, side, tiles * tokens_per_tile), rows, columns)


def _resizing_bytes(width: int, height: int, new_width: int, new_pixels: int) -> int:
    """Pillow has 4 bytes for a pixel. It resizes the rows first, and the result is then copied once."""
    return 4 * (width * height + new_width * height + 2 * new_pixels)


def _boxes(layout: Layout, width: int, height: int) -> list[tuple[int, int, int, int]]:
    """Returns the left, top, right and bottom of each cell of the grid, row by row."""
    corners = [(column * width, row * height) for row in range(layout.rows) for column in range(layout.columns)]
    return [(left, top, left + width, top + height) for left, top in corners]


def _other_side(width: int, height: int, longest: int) -> int:
    """Returns the shorter side, rounded down, once the longer one is scaled to `longest`."""
    ratio = width / height
    return int(longest / ratio) if width >= height else int(longest * ratio)
