"""Device states for kernel tests, and a way to run a kernel and its twin on copies of one."""

import dataclasses
import itertools

import torch

from monoserve_kernels.attention.cut import cut_attention_work
from monoserve_kernels.attention.form import USUAL_FORM, HeadForm
from monoserve_kernels.attention.layer_kv import LayerKV, PageLayout
from monoserve_kernels.attention.work import AttentionWork
from monoserve_kernels.fp8 import FP8
from monoserve_kernels.gather import gather_inputs
from monoserve_kernels.products.projection import Scratch
from monoserve_kernels.sampling.sample import Segments
from monoserve_kernels.state import FLOAT_FIELDS, Batch, RequestTable, SharedPrefixes

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def head_forms(size):
    """The ways in which Qwen3.5's and Gemma 4's heads differ from the usual."""
    return {
        "gated": HeadForm(query_step=2, pairs=size // 8, distance=size // 8),
        "normed-values": HeadForm(norms_values=True),
        "keys-as-values": HeadForm(kv_parts=1, pairs=size // 8, norms_values=True),
        "shared-kv": HeadForm(kv_parts=0, pairs=size // 8),
    }


def ints(*shape, fill=0):
    return torch.full(shape, fill, dtype=torch.int32)


def make_step(runs, block_size=16, vocab=100, padding=0, tables=2):
    """A batch with a member for each (computed, new) pair, on shuffled rows and pages, with its inputs gathered."""
    rows, longest = len(runs) + 3, max(computed + new for computed, new in runs)
    max_blocks = -(-longest // block_size)
    widths = {"tokens": longest + 1, "bias_tokens": 16, "bias_values": 16, "stop_tokens": 8, "bad_tokens": 32}
    widths["allowed"] = 157  # for the vocabulary of the sampling tests
    table = RequestTable(
        *(
            torch.zeros(
                (rows, widths[name]) if name in widths else rows,
                dtype=torch.float32 if name in FLOAT_FIELDS else torch.int32,
            )
            for name in RequestTable._fields
        )
    )
    table = table._replace(pages=ints(tables, rows, max_blocks))
    table.tokens.random_(vocab)
    table.adapter_slot.random_(-1, 3)
    table.top_p.fill_(1)
    table.repetition_penalty.fill_(1)
    starts = [0, *itertools.accumulate(new for _, new in runs)]
    tokens = starts[-1] + padding
    batch = Batch(
        ints(1, fill=len(runs)),
        torch.randperm(rows).int(),
        ints(rows + 1),
        *(ints(size, fill=-7) for size in (rows, rows, tokens, tokens)),
        *(ints(*shape, fill=-7) for shape in ([tables, tokens], [tokens], [1])),
    )
    batch.starts[: len(starts)] = torch.tensor(starts)
    needs = [-(-(computed + new) // block_size) for computed, new in runs]
    pages = torch.stack([torch.randperm(sum(needs)) + 1 for _ in range(tables)])  # page 0 is nobody's
    for row, (computed, new), own in zip(batch.rows, runs, pages.split(needs, 1), strict=False):
        table.num_computed[row] = computed
        table.num_tokens[row] = table.num_prompt[row] = computed + new
        table.pages[:, row, : own.shape[1]] = own
    gather_inputs.twin(batch.tokens, batch, table, block_size)
    return batch, table


def make_attention(
    runs,
    heads,
    kv_heads,
    head_size,
    block_size,
    dtype,
    padding=3,
    window=0,
    fp8=False,
    most=0,
    scales=None,
    shared=(),
    form=USUAL_FORM,
    sinks=False,
    most_splits=64,
    chunked=False,
    images=None,
):
    """Arguments for `paged_attention`, with NaN in every place of the pool that it must not depend on.

    The layer is the second of two in its pages, which begin with another model's rows. Blocks wholly behind the
    window have been given back, so their entries lead to NaN too. `shared` has runs of (first member, end member,
    first block, end block), whose pages only the first member's table has. `images` has the first and the
    end token, in the batch, of each image that is seen both ways.
    """
    batch, table = make_step(runs, block_size, padding=padding)
    tokens, pages = len(batch.tokens), table.pages[1].clone()
    layout = PageLayout(kv_heads, block_size, (4 * kv_heads + 1) * block_size, 4 * block_size, block_size)
    pool = torch.full(((int(pages.max()) + 1) * layout.page_stride, head_size), torch.nan, dtype=dtype)
    kv = LayerKV(pool, layout, 3 * block_size, pages, batch.kv_indices[1].clone(), scales, form)
    if sinks:  # from ones that hardly count to ones that outweigh a thousand keys
        kv = kv._replace(sinks=torch.linspace(-2, 8, heads)[torch.randperm(heads)].to(dtype))
    for row, (computed, new) in zip(batch.rows, runs, strict=False):
        at = torch.arange(computed + new)
        filling = torch.randn(len(at), 2, kv_heads, head_size).to(dtype)
        pool[kv.rows_of(pages[row, at // block_size], at % block_size)] = filling
        pages[row, : max(computed - window + 1, 0) // block_size if window else 0] = 0
    prefixes = SharedPrefixes(ints(1, fill=len(shared)), ints(len(batch.rows), 4), ints(len(batch.rows)))
    for index, (first, end, low, high) in enumerate(shared):
        prefixes.runs[index], prefixes.blocks[first:end] = torch.tensor([first, end, low, high]), high
        pages[batch.rows[first + 1 : end], low:high] = 0
    ahead = None if images is None else ints(tokens)
    for first, end in images or ():
        ahead[first:end] = torch.arange(end - first).flip(0)
    work = AttentionWork.allocate(
        lambda shape, dtype: torch.full(shape, torch.nan if dtype.is_floating_point else -7, dtype=dtype),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        block_size=block_size,
        dtype=dtype,
        kv_dtype=FP8 if fp8 else dtype,
        max_members=len(batch.rows),
        max_tokens=tokens,
        multiprocessors=132,
        scale=0.11 if window else None,
        window=window,
        chunked=chunked,
        ahead=ahead,
        most_tokens=most,
        shared=prefixes if shared else None,
        max_sharing=tokens,
        max_shared=sum(new for first, end, *_ in shared for _, new in runs[first:end]),
        most_splits=most_splits,
    )
    cut_attention_work.twin(batch.tokens, batch, work)
    qkv = torch.randn(tokens, form.query_step * heads + form.kv_parts * kv_heads, head_size).to(dtype)
    out = torch.full((tokens, heads, head_size), 99, dtype=dtype)
    return qkv, kv._replace(pool=pool.to(FP8)) if fp8 else kv, batch, work, out


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: map_tensors(function, item) for name, item in vars(value).items()})
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return value


def run_both(operation, device, *args):
    """The arguments as the kernel left them, and as the twin did."""

    def copy_to(where):
        copies = {}  # an argument that is also a field of another stays one tensor
        return map_tensors(lambda tensor: copies.setdefault(id(tensor), tensor.to(where, copy=True)), args)

    by_kernel, by_twin = copy_to(device), copy_to("cpu")
    operation.kernel(*by_kernel)
    operation.twin(*by_twin)
    return map_tensors(torch.Tensor.cpu, by_kernel), by_twin


def assert_fp8_close(a, b):
    """A value near the middle between two may go to either."""
    torch.testing.assert_close(a.float(), b.float(), atol=2**-9, rtol=2**-3, equal_nan=True)
    assert (a.float().nan_to_num() != b.float().nan_to_num()).float().mean() < 0.01


def assert_agree(operation, device, *args, dtype=torch.float32):
    """Compares every argument, but for scratch space, so that a stray write fails too. Returns the kernel's."""
    by_kernel, by_twin = run_both(operation, device, *args)
    got, want = [], []
    for tensors, arguments in ((got, by_kernel), (want, by_twin)):
        map_tensors(tensors.append, tuple(a for a in arguments if not isinstance(a, Scratch | Segments)))
    for a, b in zip(got, want, strict=True):
        if a.dtype == FP8:
            assert_fp8_close(a, b)
            continue
        tolerance = TOLERANCE[dtype] if a.is_floating_point() else 0
        torch.testing.assert_close(a, b, atol=tolerance, rtol=tolerance, equal_nan=True)
    return by_kernel
