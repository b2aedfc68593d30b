"""Everything that a forward pass reads and writes, except the weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from monoserve.models.across import Stage
from monoserve.models.kv_cache import KVCache
from monoserve_kernels.experts.mix import ExpertScratch
from monoserve_kernels.products.projection import Scratch
from monoserve_kernels.vision.pages import ImagePages, overlay_output


@dataclass
class Context:
    kv: KVCache
    # Activations, with a row for each token of the largest step. A layer that needs less width uses `narrowed`.
    residual: Tensor
    qkv: Tensor
    attended: Tensor  # attention's result, before the output projection
    activated: Tensor  # the MLP's inner values
    branch: Tensor  # a block's output before it is added to the residual. It shares memory with `qkv`
    layer_inputs: Tensor | None  # [layers, tokens, width], if each layer has an embedding of its own
    scratch: Scratch
    experts: ExpertScratch | None
    # Copies for the tokens that need logits, with a row for each row of the logits buffer.
    picked_residual: Tensor
    picked_attended: Tensor
    picked_inputs: Tensor | None  # the last layer's
    picked_slots: Tensor
    taps: Mapping[int, Tensor]  # by layer: a copy of that layer's input, for a connector or an EAGLE head
    stage: Stage | None  # None if this rank computes whole layers
    # Set in a pass that may have tokens of images. It is a function, since a pool that peers read may move at a wake.
    image_pages: Callable[[], ImagePages] | None = None

    def add_images(self, residual: Tensor, output: int) -> None:
        """Puts the tower's output 0 in place of the embeddings of images' tokens, or adds a later one, if it has it."""
        if self.image_pages and self.kv.images and output < (pages := self.image_pages()).outputs:
            overlay_output(residual, self.kv.images.places, pages, output)

    def sum(self, compute: Callable[[Tensor], None], out: Tensor, added: bool) -> None:
        """Runs the end of a block, of which each rank of the stage computes a part.

        A rank that is alone has `compute` work on `out` itself, so its last kernel must then do the adding.
        """
        if self.stage:
            self.stage.sum(compute, out, added)
        else:
            compute(out)


class Rows(NamedTuple):
    """The tokens that a part of the pass runs on."""

    residual: Tensor
    live: Tensor | None  # [1]: the number of tokens before the padding; None if there is no padding
    adapter_slots: Tensor | None  # each token's LoRA slot; None if the step uses no adapter
    layer_inputs: Tensor | None = None  # a layer finds its own from the end, since there may be only the last layer's


def narrowed(buffer: Tensor, rows: int, width: int) -> Tensor:
    """Returns a contiguous matrix on a buffer's first elements."""
    return buffer[:rows] if width == buffer.shape[1] else buffer.view(-1)[: rows * width].view(rows, width)
