"""Projections in every format, with adapters and with experts."""

import torch

from monoserve_kernels import fp8
from monoserve_kernels.experts.mix import Experts, ExpertScratch
from monoserve_kernels.experts.routing import Weighing
from monoserve_kernels.formats.dense import dense
from monoserve_kernels.formats.fp8 import Fp8
from monoserve_kernels.formats.packed import Fp8Weights, Int4, Mxfp4, Nvfp4
from monoserve_kernels.pairs import Routing
from monoserve_kernels.products import lora
from monoserve_kernels.products.projection import Adapters, Norm, Projection, Scratch

SLOTS = 4
FP8_FORMATS = {"rows": Fp8(), "blocks": Fp8((fp8.BLOCK, fp8.BLOCK))}
PACKED_FORMATS = {
    "int4": Int4(128),
    "int4-64": Int4(64),
    "int4-zeros": Int4(32, has_zeros=True),
    "int4-16-zeros": Int4(16, has_zeros=True),
    "nvfp4": Nvfp4(),
    "mxfp4": Mxfp4(),
    "fp8-weights": Fp8Weights(),
}
KINDS = {"stacked": [200, 24, 24], "gated": [136, 136], "added": [72], "router": [6]}


def make_packed(values, dtype, form):
    """Every 16 inputs of a row have a size of their own, so that a wrong scale shows."""
    held, sizes = (
        PACKED_FORMATS[form],
        2 ** (2 * torch.rand(len(values), values.shape[1] // 16, device=values.device) - 1.3),
    )
    codes = held.encode((values * sizes.repeat_interleave(16, 1)).to(dtype))
    if form == "fp8-weights":
        codes = codes._replace(scales=codes.scales * (0.5 + torch.rand_like(codes.scales)))
    if held.has_zeros:
        codes.zeros[::5] = 15  # rounding seldom reaches the end of the range
    if held.has_factors:
        codes = codes._replace(factors=codes.factors * (0.5 + torch.rand_like(codes.factors)))
    packed = held.pack(codes)
    tensors = (tensor.to(cell.dtype or dtype) for tensor, cell in zip(packed.tensors, held.cells(1), strict=True))
    return packed._replace(tensors=tuple(tensor.contiguous() for tensor in tensors))


def make_weight(parts, inputs, dtype, form, experts=(), rank=0, **fields):
    """`form` is plain, or names a format. FP8's rows and blocks differ in size, so that a wrong scale shows."""
    values, adapters = torch.randn(*experts, sum(parts), inputs).view(-1, inputs) / inputs**0.5, None
    weight = dense(values.to(dtype))
    if form in PACKED_FORMATS:
        weight = make_packed(values, dtype, form)
    elif form != "plain":
        weight = FP8_FORMATS[form].quantize(values)
        weight.tensors[1].mul_(0.5 + torch.rand_like(weight.tensors[1]))
    if rank:
        a, b = torch.randn(SLOTS, *experts, len(parts) * rank, inputs), torch.randn(SLOTS, *experts, sum(parts), rank)
        adapters = Adapters((a / inputs**0.5).to(dtype), (b / rank**0.5 / 2).to(dtype), tuple(parts))
    return Projection(weight.as_experts(*experts) if experts else weight, adapters=adapters, **fields)


def make_norm(width, dtype):
    return Norm((torch.randn(width) / 4).to(dtype), 1e-2, 1.0)


def poison(*shape, dtype):
    return torch.full(shape, torch.nan).to(dtype)


def poison_or_zero(shape, dtype):
    return poison(*shape, dtype=dtype) if dtype.is_floating_point else torch.zeros(shape, dtype=dtype)


def make_scratch(count, hidden, inner, dtype, rank=16, pairs=0, form="plain"):
    inputs = [(max(count, pairs), max(hidden, inner))]
    shrunk, partial = lora.room(count, rank)
    return Scratch(
        *(poison(count + 1, width, dtype=dtype) for width in (hidden, 2 * inner)),
        {
            each.name: each.allocate_scratch(poison_or_zero, inputs)
            for each in ([PACKED_FORMATS[form]] if form in PACKED_FORMATS else FP8_FORMATS.values())
        },
        poison(shrunk, dtype=dtype),
        poison(partial, dtype=torch.float32),
    )


def make_slots(count):
    """A mixed run, as of tokens that decode, then one adapter's prompt and one with none. Slot 2 is in none."""
    mixed = torch.tensor([0, 3, -1, 1])[torch.arange(count) % 4]
    return torch.where(torch.arange(count) < 20, mixed, torch.where(torch.arange(count) < 90, 1, -1)).int()


def make_case(kind, count, dtype, rank=16, form="plain", inputs=144, widening=1):
    parts, norm = [part * widening for part in KINDS[kind]], None if kind == "added" else make_norm(inputs, dtype)
    fields = {"norm": norm, "gate": "silu" if kind == "gated" else None, "added": kind == "added"}
    projection = make_weight(parts, inputs, dtype, form, rank=rank, **fields)
    out = torch.randn(count, parts[0] if kind == "gated" else sum(parts)).to(dtype)
    scratch = make_scratch(count, inputs, parts[0], dtype, rank, form=form)
    return torch.randn(count, inputs).to(dtype), projection, out, scratch, make_slots(count)


def make_packed_case(kind, count, inputs, outputs, dtype, form):
    """Arguments for `project`."""
    parts, norm = [outputs] * (2 if kind == "gated" else 1), None if kind == "added" else make_norm(inputs, dtype)
    fields = {"norm": norm, "gate": "silu" if kind == "gated" else None, "added": kind == "added"}
    projection = make_weight(parts, inputs, dtype, form, bias=(torch.randn(sum(parts)) / 2).to(dtype), **fields)
    x, out = torch.randn(count, inputs).to(dtype), torch.randn(count, outputs).to(dtype)
    return x, projection, out, make_scratch(count, inputs, outputs, dtype, form=form)


def make_experts(count, hidden, inner, experts, top_k, dtype, form="plain", rank=0, renormalize=True):
    """The first four arguments of `mix_experts`. The router reads its logits off the inputs, so no choice is close."""
    norm = Norm(torch.ones(hidden).to(dtype), 1e-2)
    router = Projection(dense(torch.eye(experts, hidden).to(dtype)), norm=norm)
    up = make_weight([inner, inner], hidden, dtype, form, (experts,), rank, norm=norm, gate="silu")
    down = make_weight([hidden], inner, dtype, form, (experts,), rank, added=True)
    x, pairs = torch.randn(count, hidden), count * top_k
    crowding = torch.arange(experts) / experts  # so that some experts take several tiles, and some none
    x[:, :experts] = 3 * 0.9 ** (torch.rand(count, experts) + crowding).argsort(1).argsort(1).clamp(max=30)
    routing = Routing.allocate(lambda shape, dtype: torch.zeros(shape, dtype=dtype), count, experts, top_k)
    shapes = [(count, experts), (pairs, inner), (pairs, hidden), (pairs, 2 * inner)]
    own = ExpertScratch(routing, *(poison(*shape, dtype=dtype) for shape in shapes))
    return (
        x.to(dtype),
        Experts(router, up, down, Weighing(renormalize)),
        own,
        make_scratch(count, hidden, inner, dtype, pairs=pairs),
    )


def with_biases(experts):
    """The experts of gpt-oss. The biases of `up` are so large that many values pass the gate's limit on either side."""

    def bias(projection, size):
        return (size * torch.randn(projection.weight.shape[:2])).to(experts.router.norm.weight.dtype)

    up, down = experts.up._replace(bias=bias(experts.up, 6), gate="clamped"), experts.down
    return experts._replace(up=up, down=down._replace(bias=bias(down, 8)))


def assert_near(got, want, dtype, form="plain"):
    """By each token's relative error. In FP8, an input that rounds the other way moves a result a little."""
    assert want.isfinite().all()
    error = (got.float() - want.float()).norm(dim=1) / want.float().norm(dim=1)
    limit = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}[dtype]
    assert error.max() <= (max(3e-2, 3 * limit) if form in FP8_FORMATS else limit), error
