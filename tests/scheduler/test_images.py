"""Images in the scheduler. The pretend tower writes an image's digest to its pages, and the pretend device reads it."""

import dataclasses

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from monoserve.core.cache import CacheGroup, Fixed, Window
from monoserve.core.images import EncoderLimits, Image, ImageShape, PlacedImage
from monoserve.scheduler.effects import Decode
from monoserve.scheduler.encodes import TowerTraits
from tests.scheduler.harness import ALL, BLOCK, Harness, make_request, undisturbed_output
from tests.scheduler.machine import RECURRENT, SchedulerMachine

BLOCKS, TOKENS_PER_PAGE = 6, 3
# The tokens of each picture. Two are of one size, and the last takes the tower several steps.
PICTURES = {b"dot": 1, b"cat": 4, b"dog": 4, b"map": 7}


def placed(digest, start, gap=0, has_pixels=True):
    count = PICTURES[digest]
    image = Image(digest, ImageShape(1, count, 1, count), lambda: digest, digest if has_pixels else None)
    runs = (range(start, start + 1), range(start + 1 + gap, start + gap + count))
    return PlacedImage(image, runs if gap and count > 1 else (range(start, start + count),))


class ImageHarness(Harness):
    tower = TowerTraits(EncoderLimits(BLOCKS, 8, 3), lambda shape: 0.5 if shape.num_tokens > 4 else 0.01)
    more_groups = (CacheGroup("the tower", Fixed(TOKENS_PER_PAGE), range(0)),)

    def __init__(self, **options):
        self.decodes, self.encoded, self.in_tower = [], [], None
        super().__init__(**options)

    def apply(self, effects):
        self.decodes += [each for each in effects if isinstance(each, Decode)]
        super().apply(effects)

    def end_decode(self):
        decode = self.decodes.pop()
        self.apply(self.scheduler.finish_decode(decode, decode.image.decode()))

    def image_holds(self):
        outputs = [output for each in self.sequences for output in self.scheduler.cache.images.of(each).values()]
        outputs += [image for plan, _ in self.in_flight if plan.encode for image in plan.encode.images]
        return [page for each in outputs for page in each.pages]

    def step(self, depth=2):
        while self.decodes and not self.in_flight:
            self.end_decode()
        if not self.in_flight and not self.plan() and self.decodes:
            return self.step(depth)
        return super().step(depth)

    def drain(self):
        super().drain()
        while self.decodes:
            self.end_decode()
            super().drain()

    def run(self, plan):
        if plan.encode:
            self.encode(plan.encode.images, plan.encode.first_block, plan.encode.end_block)
        chunks = {chunk.member: chunk for chunk in plan.image_chunks}
        for member, (number, count) in enumerate(zip(plan.rows, plan.num_tokens, strict=True)):
            row = self.rows[number]
            if row.request.images and row.num_computed < row.request.images[-1].end:
                self.read_images(row, count, chunks.pop(member))
        assert not chunks
        return super().run(plan)

    def encode(self, images, first, end):
        limits = self.tower.limits
        assert first < end and len(images) <= limits.max_images
        assert sum(each.shape.num_pixels for each in images) <= limits.max_pixels
        assert not first or self.in_tower[1:] == (first, [each.pages for each in images])
        digests = self.in_tower[0] if first else [each.pixels for each in images]
        self.in_tower = digests, end, [each.pages for each in images]
        self.encoded += digests if end == BLOCKS else []
        for digest, image in zip(digests, images, strict=True):
            for index, page in enumerate(image.pages):
                assert self.pool.holders[page]
                self.kv.update({(page, offset): (digest, index, end) for offset in range(BLOCK)})

    def read_images(self, row, count, chunk):
        start, end = row.num_computed, row.num_computed + count
        assert chunk.start == start
        for number, (image, runs) in enumerate(row.request.images):
            assert not (self.max_unbroken and any(run.start < end < run.stop for run in runs))
            for index, position in enumerate(position for run in runs for position in run):
                if start <= position < end:
                    page = chunk.pages[number][index // TOKENS_PER_PAGE]
                    assert self.pool.holders[page]
                    assert self.kv[page, 0] == (image.digest, index // TOKENS_PER_PAGE, BLOCKS)


class WholeImageHarness(ImageHarness):
    max_unbroken = max(PICTURES.values())

    def __init__(self, budget=16, **options):
        super().__init__(budget=max(budget, self.max_unbroken), **options)


class ImageMachine(SchedulerMachine):
    make_harness, more_blocks = ImageHarness, 6
    layouts = ((ALL,), (ALL, Window(5)), RECURRENT[0])

    def with_images(self, request, data):
        """As admission does, it leaves room in the pool for the tower's output."""
        images, start, capacity = [], 0, self.harness.capacity
        draws = st.tuples(st.sampled_from(list(PICTURES)), st.sampled_from([0, 2, 4]), st.integers(0, 1), st.booleans())
        for digest, skip, gap, has_pixels in data.draw(st.lists(draws, max_size=3)):
            new = placed(digest, start + skip, gap, has_pixels)
            if new.end < len(request.prompt) <= capacity.longest_beside(capacity.image_pages([*images, new])):
                images, start = [*images, new], new.end
        room = capacity.longest_beside(capacity.image_pages(images)) - len(request.prompt)
        return dataclasses.replace(request, images=tuple(images), max_tokens=min(request.max_tokens, room))

    @precondition(lambda self: self.harness.decodes)
    @rule()
    def end_decode(self):
        self.harness.end_decode()


class WholeImageMachine(ImageMachine):
    make_harness, layouts = WholeImageHarness, ((ALL,), (ALL, Window(2)), (ALL, Window(9)))


TestImages, TestWholeImages = ImageMachine.TestCase, WholeImageMachine.TestCase
TestImages.settings = TestWholeImages.settings = settings(max_examples=100, stateful_step_count=40)


def serve(harness, prompt, *images, **fields):
    sequence = harness.add(make_request(prompt, images=images, **fields))
    harness.drain()
    assert harness.delivered[sequence] == undisturbed_output(sequence.request)
    return sequence


def test_a_picture_that_comes_again_is_neither_decoded_nor_encoded_again():
    harness = ImageHarness(blocks=32)
    serve(harness, [1] * 13, placed(b"cat", 2))
    again = placed(b"cat", 5, has_pixels=False)
    again.image.decode = None
    assert serve(harness, [2] * 13, again).num_cached == 0
    assert harness.encoded == [b"cat"]
    serve(harness, [2] * 13, placed(b"cat", 5, has_pixels=False), cache_salt="another tenant")
    assert harness.encoded == [b"cat", b"cat"]


def test_a_prefix_hit_ends_at_the_block_in_which_another_picture_begins():
    harness = ImageHarness(blocks=32)
    serve(harness, [1] * 21, placed(b"cat", 2), placed(b"cat", 9))
    assert serve(harness, [1] * 21, placed(b"cat", 2), placed(b"dog", 9)).num_cached == 8
    assert serve(harness, [1] * 21, placed(b"cat", 2), placed(b"dog", 9)).num_cached == 20
    assert serve(harness, [1] * 21).num_cached == 0


def test_streams_go_on_and_text_passes_while_a_large_picture_is_encoded():
    harness = ImageHarness(blocks=32)
    stream = harness.add(make_request([3], max_tokens=40))
    harness.step(depth=1)
    large = harness.add(make_request([1] * 9, images=(placed(b"map", 0),)))
    text = harness.add(make_request([2] * 9, max_tokens=1))
    for _ in range(BLOCKS - 1):
        harness.step(depth=1)
    assert len(stream.output) == BLOCKS and text.output and not harness.encoded
    harness.step(depth=1)
    assert large.output and harness.encoded == [b"map"]


def test_an_image_that_fills_a_step_waits_for_no_stream_to_end():
    harness = WholeImageHarness(blocks=64, budget=PICTURES[b"map"])
    stream = harness.add(make_request([3], max_tokens=100))
    harness.step()
    later = [harness.add(make_request([1] * 9, images=(placed(b"map", 0),))), harness.add(make_request([2] * 9))]
    for _ in range(20):
        harness.step()
    assert all(each in harness.finished for each in later) and 10 < len(stream.output) < 100


def test_prompts_take_no_pages_only_to_wait_for_the_tower_and_text_passes_them():
    harness = ImageHarness(blocks=128, seqs=32)
    images = [harness.add(make_request([1] * 9, images=(placed(b"map", 0),), cache_salt=str(n))) for n in range(20)]
    text = harness.add(make_request([2] * 9))
    harness.step(depth=1)
    assert text.output and sum(each.row >= 0 for each in images) == 1
    harness.drain()
    assert all(harness.delivered[each] == undisturbed_output(each.request) for each in images)
