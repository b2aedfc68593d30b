"""Projections: both fused kernels with every tile that the dense format names, and the choice between the kernels."""

import pytest
import torch

from monoserve_kernels.formats import dense as dense_format
from monoserve_kernels.formats.dense import dense
from monoserve_kernels.products.project import project
from monoserve_kernels.products.projection import Norm, Projection, Scratch, Slab, Tile
from tests.kernels.cases import assert_agree

KINDS = ["plain", "gated", "added"]


def make_projection(count, inputs, outputs, kind, dtype, biased=True):
    """Arguments for `project`."""

    def random(*shape):
        return torch.randn(shape).to(dtype)

    rows = outputs * (2 if kind == "gated" else 1)
    norm = None if kind == "added" else Norm(1 + random(inputs) / 4, 1e-2)
    weight, bias = random(rows, inputs) / inputs**0.5 / 2, random(rows) / 2 if biased else None
    projection = Projection(dense(weight), bias, norm, "silu" if kind == "gated" else None, kind == "added")
    scratch = Scratch(torch.full((count + 70, inputs), torch.nan, dtype=dtype), random(min(count, 200), rows))
    return random(count, inputs) * (3 if norm else 1), projection, random(count, outputs), scratch


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [1, 9, 40, 450])
def test_the_twin_is_a_linear_layer(kind, count):
    x, projection, out, scratch = make_projection(count, 40, 64, kind, torch.float32)
    if norm := projection.norm:
        normed = x / (x.square().mean(1, keepdim=True) + norm.eps).sqrt() * norm.weight
    want = (normed if norm else x) @ projection.weight.tensors[0].T + projection.bias
    if kind == "gated":
        want = want[:, :64] * want[:, :64].sigmoid() * want[:, 64:]
    want += out if kind == "added" else 0
    project.twin(x, projection, out, scratch)
    torch.testing.assert_close(out, want)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [1, 3, 9])
def test_matvec_with_ragged_edges(device, dtype, monkeypatch, kind, count):
    monkeypatch.setattr(dense_format, "choose", lambda *_: Slab(1024, 2))
    assert_agree(project, device, *make_projection(count, 100, 37, kind, dtype), dtype=dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("persistent", [False, True])
def test_matmul_with_ragged_edges(device, monkeypatch, kind, persistent):
    monkeypatch.setattr(dense_format, "choose", lambda *_: Tile(16, 32, 64, 3, persistent=persistent))
    count = 300 if persistent else 21  # 300 is more than one band of tiles
    assert_agree(project, device, *make_projection(count, 104, 40, kind, torch.float16), dtype=torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "inputs", "outputs"),
    [
        *[("plain", 1024, 4096), ("gated", 1024, 3072), ("added", 3072, 1024), ("plain", 1024, 151936)],
        *[("plain", 4096, 6144), ("gated", 4096, 12288), ("added", 12288, 4096)],
        *[("gated", 896, 4864), ("added", 18944, 3584)],
        *[("plain", 4096, 12352), ("gated", 2816, 2112), ("plain", 4096, 2816), ("plain", 2048, 1)],
    ],
)
def test_every_row_of_the_tables(kind, inputs, outputs):
    torch.manual_seed(0)
    x, projection, out, scratch = make_projection(1100, inputs, outputs, kind, torch.bfloat16, biased=inputs == 896)
    x, out, scratch = x.cuda(), out.cuda(), Scratch(*(buffer.cuda() for buffer in scratch[:2]))
    weight, bias, norm, *flags = projection

    def on_gpu(dtype):
        moved = dense(weight.tensors[0].to("cuda", dtype)), None if bias is None else bias.to("cuda", dtype)
        return Projection(*moved, norm and Norm(norm.weight.to("cuda", dtype), norm.eps), *flags)

    want, rounded = out.float(), on_gpu(torch.bfloat16)
    project.twin(x.float(), on_gpu(torch.float32), want, Scratch(*(buffer.float() for buffer in scratch[:2])))
    for count in (1, 2, 3, 8, 13, 24, 64, 80, 256, 288, 1100):
        got = out.clone()
        project(x[:count], rounded, got[:count], scratch)
        torch.testing.assert_close(got[:count].float(), want[:count], atol=3e-2, rtol=2e-2)
        assert torch.equal(got[count:], out[count:])


@pytest.mark.parametrize(
    ("hopper", "count", "shape", "dtype", "expected"),
    [
        (True, 16, (4096, 4096), torch.bfloat16, Tile),
        (False, 1, (4096, 4096), torch.bfloat16, Slab),
        (False, 16, (4096, 4096), torch.bfloat16, type(None)),
        (True, 16, (4096, 4096), torch.float32, type(None)),
        (True, 16, (50257, 4096), torch.bfloat16, type(None)),
        (True, 1, (8192, 53248), torch.bfloat16, type(None)),
        (True, 256, (6144, 4096), torch.bfloat16, Tile),
        (True, 256, (4608, 3584), torch.bfloat16, type(None)),
    ],
)
def test_what_the_tables_do_not_suit_is_left_to_cublas(monkeypatch, hopper, count, shape, dtype, expected):
    monkeypatch.setattr(dense_format, "is_hopper", lambda: hopper)
    monkeypatch.setattr(dense_format, "multiprocessors", lambda device: 132)
    assert (
        type(dense_format.choose(count, Projection(dense(torch.empty(shape, dtype=dtype, device="meta"))))) is expected
    )


@pytest.mark.parametrize("shape", [(12288, 2048), (9728, 896), (11264, 2048)])
def test_the_choice_changes_only_at_powers_of_two(monkeypatch, shape):
    monkeypatch.setattr(dense_format, "is_hopper", lambda: True)
    monkeypatch.setattr(dense_format, "multiprocessors", lambda device: 132)
    projection = Projection(dense(torch.empty(shape, dtype=torch.bfloat16, device="meta")), gate="silu")
    for power in range(1, 13):
        assert len({dense_format.choose(count, projection) for count in range(2 ** (power - 1) + 1, 2**power + 1)}) == 1
