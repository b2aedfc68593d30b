"""Compiles every kernel through its own launcher for a GPU that need not be present: compile_for.py CAPABILITY.

Prints each kernel's name and shared memory as JSON. It must be its own process, with the interpreter off.
"""

import itertools
import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from monoserve_kernels.attention.cut import cut_attention_work
from monoserve_kernels.attention.decode import decode_attention
from monoserve_kernels.attention.form import HeadForm
from monoserve_kernels.attention.layer_kv import Interleave, MRope
from monoserve_kernels.attention.merge import merge_ranks
from monoserve_kernels.attention.paged import paged_attention
from monoserve_kernels.attention.query_scale import scale_queries
from monoserve_kernels.attention.rope import QKNorm, rope_and_store
from monoserve_kernels.copy_rows import copy_rows
from monoserve_kernels.delta_net.copy_pages import copy_pages
from monoserve_kernels.delta_net.cut import cut_delta_work
from monoserve_kernels.delta_net.layer import delta_net
from monoserve_kernels.delta_net.layout import DeltaInputs, DeltaShape
from monoserve_kernels.experts.mix import mix_experts
from monoserve_kernels.experts.routing import Weighing
from monoserve_kernels.formats.dense import choose, dense
from monoserve_kernels.gather import gather_inputs
from monoserve_kernels.operation import Operation
from monoserve_kernels.products.activation import activate
from monoserve_kernels.products.gate import apply_gates
from monoserve_kernels.products.layer_inputs import blend_inputs
from monoserve_kernels.products.norm import rms_norm
from monoserve_kernels.products.partial import add_onto, embed_slice
from monoserve_kernels.products.project import feed_forward, project, project_adapted
from monoserve_kernels.products.projection import Norm, Projection, Scratch
from monoserve_kernels.sampling.adjust import adjust_logits
from monoserve_kernels.sampling.cap import cap_logits
from monoserve_kernels.sampling.drafting import aim_pass, carry_over
from monoserve_kernels.sampling.logprobs import top_logprobs
from monoserve_kernels.sampling.lookup import look_up_drafts
from monoserve_kernels.sampling.mask import mask_logits
from monoserve_kernels.sampling.process import process_scores
from monoserve_kernels.sampling.sample import Segments, sample
from monoserve_kernels.sampling.verify import accept_drafts, list_verified
from monoserve_kernels.scatter import scatter
from monoserve_kernels.state import Drafts, ImageInputs
from monoserve_kernels.tails import advance_rows, read_tails, tail_width, write_tails
from monoserve_kernels.upload import upload
from monoserve_kernels.vision.attention import attend_fully
from monoserve_kernels.vision.embed import sum_rows
from monoserve_kernels.vision.layer_norm import Affine, layer_norm
from monoserve_kernels.vision.pages import ImagePages, store_output
from monoserve_kernels.vision.patches import PatchForm, cut_patches
from monoserve_kernels.vision.pool import Pooling, pool_rows
from monoserve_kernels.vision.rope import HeadNorms, rotate_heads
from tests.kernels.cases import head_forms, ints, make_attention, make_step
from tests.kernels.delta_cases import Layer, make_tokens, make_weights, widths
from tests.kernels.projections import (
    make_case,
    make_experts,
    make_norm,
    make_packed_case,
    make_scratch,
    make_weight,
    with_biases,
)


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launch_everything(dtype, normed):
    _, table = make_step([(70, 45), (9, 1)], 64)
    qkv, kv, batch, work, out = make_attention([(70, 45), (9, 1)], 32, 8, 128, 64, dtype)
    x, logits, scores = torch.empty(2, 4096, dtype=dtype), torch.empty(2, 151936, dtype=dtype), torch.empty(2, 151936)
    scatter.kernel(ints(8), ints(8).long(), ints(8))
    upload.kernel(ints(256), ints(256))
    gather_inputs.kernel(batch.tokens, batch, table, 64)
    cut_attention_work.kernel(batch.tokens, batch, work)
    rms_norm.kernel(x, Norm(x[0], 1e-6), x, factor=x[0] if normed else None)
    copy_rows.kernel(x, x)
    scale_queries.kernel(x, batch.positions, 0.1, 16384)
    norm = QKNorm(x[0], x[1], 1e-6) if normed else None
    rope_and_store.kernel(qkv, scores, norm, batch, kv)
    for count in (1, 256):
        decode_attention.kernel(qkv, scores, norm, kv, batch, work, out.new_empty(count, 32, 128))
    paged_attention.kernel(qkv, kv, batch, work, out)
    activate.kernel(x, "silu", x[:, :2048])
    apply_gates.kernel(x, x.view(2, 32, 128), "sigmoid", x, normed)
    blend_inputs.kernel(x, Norm(x[0], 1e-6), x, ints(2), 16.0, x.view(16, 2, 256))
    cap_logits.kernel(logits, 30.0)
    adjust_logits.kernel(logits, scores, batch, table)
    mask_logits.kernel(logits, scores, batch, table, ints(2, 4748))
    segments = Segments(scores[:, :2048], ints(2, 2048), scores[0, :2])
    sample.kernel(logits, scores, batch, table, segments, ints(2), ints(2))
    process_scores.kernel(logits, scores, batch, table, segments.floors, ints(2))
    top_logprobs.kernel(logits, ints(2), ints(2), ints(2, 2, 21), normed)


def launch_projections(dtype, counts):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    kinds = [(4, False, False), (3, True, False), (1, False, True), (64, False, False)]
    for count, inputs, (widening, gated, added) in itertools.product(counts, (1024, 4096), kinds):
        x, out = empty(count, inputs), empty(count, widening * 1024 if widening == 64 else widening * inputs)
        norm = None if added else Norm(x[0], 1e-6)
        weight = dense(empty(out.shape[1] * (1 + gated), inputs))
        projection = Projection(weight, None, norm, "silu" if gated else None, added)
        if choose(count, projection):
            project.kernel(x, projection, out, Scratch(x, out))


def launch_formats(dtype, forms, counts, ranks=(16, 512)):
    """Everything that experts, FP8 and adapters are made of."""
    for count, form in itertools.product(counts, forms):
        x, *rest = make_experts(count, 512, 256, 16, 4, dtype, form)
        mix_experts(x, *rest, ints(1), None, x)
        if form != "plain":
            up = make_weight([512, 512], 256, dtype, form, norm=make_norm(256, dtype), gate="gelu")
            down, x = make_weight([256], 512, dtype, form, added=True), torch.empty(count, 512, dtype=dtype)
            feed_forward(x[:, :256], up, down, x, x[:, :256], make_scratch(count, 256, 512, dtype), None)
    for count in (1, counts[-1]):
        x, experts, *rest = make_experts(count, 512, 256, 16, 4, dtype, forms[0])
        mix_experts(x, with_biases(experts), *rest, ints(1), None, x)
        mix_experts(x, experts._replace(weighing=Weighing(False, on_inputs=True)), *rest, ints(1), None, x)
    for count, rank in zip((counts[-1], 8), ranks, strict=False):
        x, *rest = make_experts(count, 512, 256, 4, 2, dtype, rank=rank)
        mix_experts(x, *rest, None, ints(count), x)
        for kind in ("stacked", "gated"):
            project_adapted(*make_case(kind, count, dtype, rank, inputs=1024))


def launch_packed(dtype, form, counts, expert_counts):
    for count in counts:
        kind = "gated" if count in (1, 64) else "added"
        project(*make_packed_case(kind, count, 1024, 512, dtype, form))
    for count in expert_counts:
        x, *rest = make_experts(count, 512, 256, 4, 2, dtype, form)
        mix_experts(x, with_biases(rest[0]), *rest[1:], None, None, x)


def launch_window(dtype, size, fp8=False, **options):
    qkv, kv, batch, work, out = make_attention([(9, 1)], 8, 4, size, 64, dtype, window=5, fp8=fp8, **options)
    norm, angles = QKNorm(qkv, qkv, 1e-6, 1.0), torch.empty(1)
    kv = kv._replace(scales=torch.empty(2, 4) if fp8 else None)
    cut_attention_work(batch.tokens, batch, work)
    rope_and_store(qkv, angles, norm, batch, kv)
    decode_attention(qkv, angles, norm, kv, batch, work, out)
    paged_attention(qkv, kv, batch, work, out)


def launch_images_and_chunks():
    """No model has all of these at once, but one variant of each kernel then covers them."""
    options = {"window": 5, "chunked": True, "images": [], "form": HeadForm(distance=1)}
    qkv, kv, batch, work, out = make_attention([(9, 1)], 5, 1, 64, 64, torch.bfloat16, **options)
    images, norm = ImageInputs(ints(1), ints(4), ints(4), work.ahead, ints(3, 4)), QKNorm(None, None, 1e-5, 1.0)
    kv = kv._replace(mrope=MRope(images.positions, 11, 10))
    gather_inputs(batch.tokens, batch, make_step([(9, 1)], 64)[1], 64, images)
    cut_attention_work(batch.tokens, batch, work)
    rope_and_store(qkv, torch.empty(1), norm, batch, kv)
    decode_attention(qkv, torch.empty(1), norm, kv, batch, work, out)
    paged_attention(qkv, kv, batch, work, out)


def launch_drafts():
    _, table = make_step([(9, 8)], 64)
    qkv, kv, batch, work, out = make_attention([(9, 8)], 32, 4, 128, 64, torch.bfloat16, most=8)
    paged_attention(qkv, kv, batch, work, out)
    drafts = Drafts(ints(1), ints(1))
    look_up_drafts(batch.rows, drafts, table, 1, 5, 4)
    aim_pass(ints(1), batch, drafts, table, table, 1)
    list_verified(batch.last, batch, batch, drafts)
    accept_drafts(ints(4), batch, drafts, table, 4)
    carry_over(out.flatten(1), batch, table, ints(4), out.flatten(1))


def launch_across_ranks():
    _, table = make_step([(9, 8)], 64)
    qkv, kv, batch, work, out = make_attention([(9, 8)], 32, 1, 128, 64, torch.bfloat16)
    kv, x = kv._replace(interleave=Interleave(2, 1)), out.flatten(1)
    rope_and_store(qkv, torch.empty(1), None, batch, kv)
    paged_attention(qkv, kv, batch, replace(work, in_gluon=False, wide_rows=64, totals=torch.empty(1)), out)
    merge_ranks(out, work.parts, ints(4), ints(1))
    read_tails(ints(2, tail_width(4)), batch, table)
    write_tails(ints(2, tail_width(4)), table)
    advance_rows(batch.rows, batch, table)
    embed_slice(x, x, ints(2), 16)
    add_onto(x, x)


def launch_delta_net(dtype):
    shape = DeltaShape(16, 32, 128, 128, dtype, max_depth=4)
    layer, (batch, _) = Layer(shape, make_weights(shape), 1, max_tokens=64), make_step([(0, 64)])
    inputs = DeltaInputs(*make_tokens(shape, 64).split(widths(shape), 1))
    copy_pages(layer.state.pool, layer.state.usable, ints(1, 2))
    cut_delta_work(batch.tokens, batch, Drafts(ints(1), ints(1)), layer.rows, layer.work)
    delta_net(inputs.z.contiguous(), inputs, layer.weights, layer.state, layer.work)
    without_drafts = Layer(DeltaShape(16, 32, 128, 128, dtype), layer.weights, 1)
    delta_net(inputs.z.contiguous(), inputs, layer.weights, without_drafts.state, without_drafts.work, True)


def launch_towers(dtype, size):
    x, qkv = torch.empty(4, 1152, dtype=dtype), torch.empty(4, 3, 16, size, dtype=dtype)
    cut_patches(torch.empty(1, dtype=torch.uint8), ints(4, 2), PatchForm(14, (0.5,) * 3, (0.5,) * 3), x)
    sum_rows(x, ints(4, 4), torch.empty(4, 4), x)
    layer_norm(x, Affine(x[0], x[1], 1e-6), x, x, keeps_sum=True)
    rotate_heads(qkv, torch.empty(1), size // 4, HeadNorms(x[0], 1e-6))
    attend_fully(qkv, ints(2, 3), 1.0)
    pool_rows(x, Pooling(1e-6, 2.0, x[0], x[1]), x[:1])
    store_output(x, ints(4), ImagePages(x, 1, 1), 0)


def launch_on_hopper():
    launch_everything(torch.bfloat16, normed=True)
    launch_projections(torch.bfloat16, [2**power for power in range(10)])
    launch_formats(torch.bfloat16, ["plain", "rows", "blocks"], [1, 16, 256, 2048])
    launch_packed(torch.bfloat16, "int4", [1, 16, 64, 128], [])
    launch_packed(torch.bfloat16, "mxfp4", [], [1, 256])
    launch_packed(torch.float16, "int4-zeros", [32], [])
    launch_window(torch.bfloat16, 256, form=head_forms(256)["gated"])
    launch_window(torch.bfloat16, 128, fp8=True)
    launch_window(torch.bfloat16, 512, fp8=True, form=head_forms(512)["keys-as-values"])
    launch_window(torch.bfloat16, 64, sinks=True)
    launch_images_and_chunks()
    launch_drafts()
    launch_across_ranks()
    launch_delta_net(torch.bfloat16)
    launch_towers(torch.bfloat16, 72)


def launch_on_ampere():
    """It has the least shared memory, so float32, whose tiles are the largest, is tried here."""
    for dtype in (torch.float16, torch.float32):
        launch_everything(dtype, normed=dtype == torch.float16)
        launch_projections(dtype, [1, 2, 4] if dtype == torch.float16 else [1])
    launch_formats(torch.bfloat16, ["plain"], [1, 256])
    launch_formats(torch.float32, ["plain"], [256], ranks=[16])
    launch_packed(torch.bfloat16, "fp8-weights", [1, 128], [])
    launch_packed(torch.bfloat16, "nvfp4", [8], [1, 256])
    launch_packed(torch.float16, "int4-16-zeros", [2, 64], [])
    launch_packed(torch.float32, "mxfp4", [1], [])
    launch_window(torch.bfloat16, 256, form=head_forms(256)["shared-kv"])
    launch_window(torch.bfloat16, 128, fp8=True, sinks=True)
    launch_drafts()
    launch_across_ranks()
    launch_delta_net(torch.float16)
    launch_delta_net(torch.float32)
    launch_towers(torch.float16, 88)
    attend_fully(torch.empty(4, 3, 16, 88), ints(2, 3), 1.0)


def launch_on_ada():
    """It differs from Ampere only in having FP8 products."""
    launch_formats(torch.bfloat16, ["rows", "blocks"], [1, 256], ranks=[])


def main():
    shared = {}
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        assert options["enable_fp_fusion"], "left to Triton, this depends on its release"
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        assert kernel.asm["cubin"]
        shared[kernel.name] = max(shared.get(kernel.name, 0), kernel.metadata.shared)

    triton.runtime.driver.set_active(AbsentGpu())
    triton.JITFunction.run = compile_only
    Operation.__call__ = lambda self, *args, **kwargs: self.kernel(*args, **kwargs)
    {"80": launch_on_ampere, "89": launch_on_ada, "90": launch_on_hopper}[sys.argv[1]]()
    print(json.dumps(shared))


if __name__ == "__main__":
    main()
