"""Codecs: a slice of a stored weight, read from a file and repacked for any format, equals that slice of the whole."""

import pytest
import torch
from safetensors.torch import save_file

from monoserve.models.codecs.codec import VALUES, Encoded, whole
from monoserve.models.codecs.fp8 import Fp8Codec
from monoserve.models.codecs.plain import PLAIN
from monoserve.models.quantization import Quantization, Rule
from monoserve.models.quantization_config import read_quantization
from monoserve.models.shards import Piece, index_shards, read_pieces
from monoserve_kernels.formats.dense import DENSE
from monoserve_kernels.formats.fp8 import Fp8
from monoserve_kernels.fp8 import FP8
from tests.four_bit import FORMS

SHAPE = 300, 400  # the last blocks are partial
ROWS, BLOCKS = Fp8(), Fp8((128, 128))
# The shape of the scales, and the rows and columns that share one.
SCALES = {
    "scalar": ((), SHAPE),
    "one": ((1,), SHAPE),
    "vector": ((300,), (1, 400)),
    "column": ((300, 1), (1, 400)),
    "blocks": ((3, 4), (128, 128)),
}
REGIONS = {
    "whole": (slice(0, 300), slice(0, 400)),
    "aligned": (slice(128, 300), slice(256, 384)),
    "across blocks": (slice(100, 260), slice(120, 390)),
    "inside a block": (slice(130, 131), slice(260, 270)),
}


def store(folder, codec, tensors, shape=SHAPE):
    save_file(tensors, path := folder / "model.safetensors")
    places = index_shards([path])
    return Encoded(codec.check("w", shape, {role: stored.header for role, stored in places.items()}), places)


def store_fp8(folder, form):
    """Returns the stored weight, and the floats that it stands for."""
    shape, block = SCALES[form]
    values, scales = torch.randn(SHAPE).to(FP8), 0.5 + torch.rand(shape)
    spread = torch.kron(scales.reshape(-(-SHAPE[0] // block[0]), -1), torch.ones(block))[: SHAPE[0], : SHAPE[1]]
    return store(folder, Fp8Codec(), {VALUES: values, "scales": scales}), values.float() * spread


def repack(source, region, wanted, shape=SHAPE):
    piece, path = Piece.of(source, region), source.tensors[VALUES].path
    with path.open("rb") as file:
        [given] = read_pieces([piece], memoryview(bytearray(piece.num_bytes)), {path: file.fileno()})
    return given.codec.repack(given.tensors, shape, region, wanted)


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
def test_a_slice_of_plain_floats(tmp_path, region):
    values = torch.randn(SHAPE).bfloat16()
    assert torch.equal(repack(store(tmp_path, PLAIN, {VALUES: values}), region, DENSE).dequantize(), values[region])


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
@pytest.mark.parametrize("form", SCALES)
def test_a_slice_of_fp8_is_exact_for_every_format(tmp_path, form, region):
    source, exact = store_fp8(tmp_path, form)
    for wanted in (DENSE, ROWS, BLOCKS):
        matrix = repack(source, region, wanted)
        assert matrix.shape == exact[region].shape
        assert torch.equal(matrix.dequantize(), exact[region])


@pytest.mark.parametrize(
    ("form", "region", "wanted", "got"),
    [
        ("scalar", "across blocks", ROWS, ROWS),
        ("column", "across blocks", ROWS, ROWS),
        ("blocks", "aligned", BLOCKS, BLOCKS),
        ("blocks", "across blocks", BLOCKS, DENSE),
        ("blocks", "whole", ROWS, DENSE),
        ("column", "whole", BLOCKS, DENSE),
    ],
)
def test_fp8_stays_fp8_unless_it_would_have_to_be_rounded_again(tmp_path, form, region, wanted, got):
    assert repack(store_fp8(tmp_path, form)[0], REGIONS[region], wanted).format == got


@pytest.mark.parametrize("form", FORMS)
def test_a_slice_of_a_packed_weight_is_exact_and_stays_packed_if_it_is_aligned(tmp_path, form):
    (config, encode), shape = FORMS[form], (304, 416)
    codec, (tensors, exact) = read_quantization(config).rules[0].codec, encode(torch.randn(shape))
    by_role = {codec.roles[suffix]: each.contiguous() for suffix, each in tensors.items() if suffix in codec.roles}
    source = store(tmp_path, codec, by_role, shape)
    for name, region in (REGIONS | {"whole": whole(shape), "aligned": (slice(144, 304), slice(128, 416))}).items():
        for wanted in (DENSE, codec.format):
            matrix = repack(source, region, wanted, shape)
            assert matrix.format == (wanted if name in ("whole", "aligned") else DENSE)
            torch.testing.assert_close(matrix.dequantize(), exact[region], rtol=3e-7, atol=0)


@pytest.mark.parametrize("held", [DENSE, ROWS, BLOCKS], ids=lambda held: held.name)
def test_a_view_of_a_device_matrix_is_that_slice_of_its_values(held):
    matrix, region = held.quantize(torch.randn(SHAPE)), REGIONS["aligned"]
    assert torch.equal(matrix.view(region).dequantize(), matrix.dequantize()[region])


def test_a_module_has_the_codec_of_the_first_rule_that_names_it():
    by_block, by_row = Fp8Codec((128, 128)), Fp8Codec()
    quantization = Quantization((Rule(by_block, ("mlp",)), Rule(by_row)), ignored=("model.layers.1",))
    modules = [f"model.layers.{name}" for name in ("0.mlp.up_proj", "0.self_attn.q_proj", "1.mlp.up_proj")]
    assert list(map(quantization.codec_for, modules)) == [by_block, by_row, None]
