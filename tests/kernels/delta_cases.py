"""A small engine for one delta net layer: sequences with known answers, and a pool of garbage to run them in."""

import itertools
from types import SimpleNamespace

import torch

from monoserve_kernels.delta_net.copy_pages import copy_pages
from monoserve_kernels.delta_net.cut import cut_delta_work
from monoserve_kernels.delta_net.layer import delta_net
from monoserve_kernels.delta_net.layout import TAPS, DeltaInputs, DeltaRows, DeltaWeights, LayerState
from monoserve_kernels.delta_net.twin import Cells
from monoserve_kernels.delta_net.work import DeltaWork
from monoserve_kernels.state import Batch, Drafts
from tests.kernels.cases import ints, map_tensors

LAYERS = 3  # of which the middle one runs
GARBAGE = 255  # any float made of these bytes is NaN


def widths(shape):
    values = shape.value_heads * shape.value_size
    return [2 * shape.key_heads * shape.key_size + values, values, shape.value_heads, shape.value_heads]


def make_weights(shape):
    """The first head hardly forgets, and the last one forgets within a few tokens."""
    return DeltaWeights(
        (torch.randn(widths(shape)[0], TAPS) / 2).to(shape.dtype),
        torch.linspace(-6, 1, shape.value_heads),
        torch.randn(shape.value_heads) / 2,
        (1 + torch.randn(shape.value_size) / 4).to(shape.dtype),
        1e-3,  # with less, the norm would magnify the rounding of a head whose outputs happen to be small
    )


def make_tokens(shape, count):
    return torch.randn(count, sum(widths(shape))).to(shape.dtype)


def garbage(shape, dtype):
    return torch.full(shape, torch.nan if dtype.is_floating_point else -7, dtype=dtype)


class Layer:
    """Runs steps by the `kernel` or the `twin` of each operation. Layers made with one seed have the same pages."""

    def __init__(self, shape, weights, rows, by="twin", device="cpu", max_tokens=512, pool_bytes=0):
        self.shape, self.by, self.device = shape, by, device
        usable = 2 * max(shape.checkpoint_bytes, shape.log_bytes) + 48
        cells = LAYERS * shape.value_heads
        saved, logged = (-(-cells // (usable // size)) for size in (shape.checkpoint_bytes, shape.log_bytes))
        pages = torch.randperm(rows * (2 * saved + logged), generator=torch.Generator().manual_seed(0)).int()
        lists = [part.contiguous() for part in pages.view(rows, -1).split([saved, logged, saved], 1)]
        stride = max(usable + 80, pool_bytes // len(pages) // 16 * 16)
        pool = torch.empty((len(pages), stride), dtype=torch.uint8, device=device)[:, : usable + 80].fill_(GARBAGE)
        self.rows = self.moved(DeltaRows(*lists, ints(rows), ints(rows)))
        self.state = LayerState(shape, pool, usable, self.rows, 1)
        self.weights = self.moved(weights)
        self.work = self.moved(DeltaWork.allocate(garbage, shape, max_members=rows, max_tokens=max_tokens))

    def moved(self, value):
        return map_tensors(lambda tensor: tensor.to(self.device), value)

    def arrive(self, row, at=0, source=None):
        """Starts a row afresh, or from the snapshot that row `source` took after `at` tokens."""
        own = self.rows.checkpoint_pages[row]
        self.state.pool[torch.cat([own, self.rows.log_pages[row]]).long()] = GARBAGE
        if at:
            pairs = torch.stack([self.rows.snapshot_pages[source], own], 1)
            getattr(copy_pages, self.by)(self.state.pool, self.state.usable, pairs)
        self.rows.checkpoint_at[row], self.rows.snapshot_at[row] = at, 0

    def saved(self, row):
        """Returns the fields of the row's checkpoint and of its snapshot."""
        lists, fields = (self.rows.checkpoint_pages, self.rows.snapshot_pages), self.shape.checkpoint_fields
        return [field.cpu() for pages in lists for field in Cells(self.state, pages[row], fields).fields]

    def all_but(self, rows):
        """Returns a copy of the pool with zeros in this layer's cells of these rows."""
        state, saved = self.state._replace(pool=self.state.pool.clone()), self.shape.checkpoint_fields
        for row in rows:
            for pages, fields in zip(self.rows, (saved, self.shape.log_fields, saved), strict=False):
                cells = Cells(state, pages[row], fields)
                for field in cells.fields:
                    field.zero_()
                cells.write_back()
        return state.pool

    def step(self, members, drafting=0, depth=0, padding=3, decoding=False):
        """Returns the outputs of each member, which is a row, its number of computed tokens, and its new tokens."""
        rows = len(self.rows.checkpoint_at)
        starts = [0, *itertools.accumulate(len(tokens) for *_, tokens in members)]
        batch = Batch(ints(1, fill=len(members)), *(ints(rows + (n == 1), fill=-7) for n in range(9)))
        batch.starts[: len(starts)] = torch.tensor(starts)
        for member, (row, computed, tokens) in enumerate(members):
            batch.rows[member], batch.lengths[member] = row, computed + len(tokens)
        drafts = Drafts(ints(1, fill=drafting), ints(1, fill=depth)) if self.shape.max_depth else None
        pad = garbage((padding, sum(widths(self.shape))), self.shape.dtype)
        projected = torch.cat([*(tokens for *_, tokens in members), pad]).to(self.device)
        wide, gates = (part.contiguous() for part in projected.tensor_split([-2 * self.shape.value_heads], 1))
        inputs = DeltaInputs(*wide.split(widths(self.shape)[:2], 1), *gates.chunk(2, 1))
        out = torch.full_like(inputs.z, 99).contiguous()
        others = self.all_but(row for row, *_ in members)
        getattr(cut_delta_work, self.by)(out, *self.moved((batch, drafts)), self.rows, self.work)
        getattr(delta_net, self.by)(out, inputs, self.weights, self.state, self.work, decoding)
        assert (out[starts[-1] :] == 99).all()
        assert torch.equal(self.all_but(row for row, *_ in members), others)
        return [out[low:high].cpu() for low, high in itertools.pairwise(starts)]


def play(layers, random, steps, sizes):
    """Runs one random schedule on every layer. Yields, for each step, each member's sequence and its outputs by layer.

    A sequence is all its tokens so far, and ends with the member's. Now and then a draft token is NaN. That member then
    yields nothing and does not advance, as in the engine.
    """
    shape, count = layers[0].shape, len(layers[0].rows.checkpoint_at)
    rows = [SimpleNamespace(row=row, tokens=make_tokens(shape, 0), wanted=0, snapshot=None) for row in range(count)]
    for _ in range(steps):
        for r in rows:
            if random.random() < 0.1:
                source = random.choice([other for other in rows if other.snapshot is not None] or [None])
                r.tokens, r.wanted = source.snapshot if source else r.tokens[:0], 0
                for layer in layers:
                    layer.arrive(r.row, len(r.tokens), source and source.row)
        for r in rows:
            if not r.wanted and random.random() < 0.5:
                r.wanted, r.snapshot = (len(r.tokens) // 16 + random.choice([1, 1, 2, 5])) * 16, None
                for layer in layers:
                    layer.rows.snapshot_at[r.row] = r.wanted

        chosen, decoding = random.sample(rows, random.randint(1, count)), random.random() < 0.3
        depth = 0 if decoding else random.choice([shape.max_depth, random.randint(0, shape.max_depth)])
        drafting = random.randint(0, len(chosen)) if depth else 0
        drafts = [depth * (member < drafting) for member in range(len(chosen))]
        new = [make_tokens(shape, own + (1 if own or decoding else random.choice(sizes))) for own in drafts]
        spoiled = [bool(own) and random.random() < 0.2 for own in drafts]
        for tokens in itertools.compress(new, spoiled):
            tokens[random.randint(1, depth)] = torch.nan
        members = [(r.row, len(r.tokens), tokens) for r, tokens in zip(chosen, new, strict=True)]
        padding = random.randint(0, 9)
        outputs = [layer.step(members, drafting, depth, padding, decoding) for layer in layers]
        sequences = [torch.cat([r.tokens, tokens]) for r, tokens in zip(chosen, new, strict=True)]
        yield [member for member, bad in zip(zip(sequences, *outputs, strict=True), spoiled, strict=True) if not bad]
        for r, sequence, own, bad in zip(chosen, sequences, drafts, spoiled, strict=True):
            if 0 < r.wanted <= len(r.tokens if own else sequence):
                r.wanted, r.snapshot = 0, sequence[: r.wanted]
            r.tokens = r.tokens if bad else sequence[: len(sequence) - random.choice([0, random.randint(0, own)])]
