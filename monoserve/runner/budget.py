"""Turns the capacity settings and the memory that there is into sizes."""

import logging
from dataclasses import replace

import torch

from monoserve.core.capacity import Capacity
from monoserve.core.errors import StartupError
from monoserve.core.settings import CapacitySettings
from monoserve.device.collectives import Mesh
from monoserve.device.memory import GIB, Arena, free_and_total
from monoserve.runner.cache_layout import PoolLayout

log = logging.getLogger(__name__)

_LATER = 3 * GIB // 2  # kept out of a pool that is not given a size: graphs and cuBLAS's workspaces come later
_CPU_POOL = 4 * GIB
_LONGEST_DEFAULT = 2**20  # every row has room for a whole context, which at Llama 4's 10 million would take 40 GiB


class Budget:
    def __init__(
        self, settings: CapacitySettings, max_positions: int, layout: PoolLayout, device: torch.device, mesh: Mesh
    ) -> None:
        """All ranks settle on the smallest sizes that any of them allows."""
        if settings.max_model_len and settings.max_model_len > max_positions:
            raise StartupError(
                f"--max-model-len {settings.max_model_len} is beyond the model's {max_positions} positions; lower it, "
                "or give a rope scaling in --hf-overrides"
            )
        self.arenas: list[Arena] = []
        self._settings, self._layout, self._device, self._mesh = settings, layout, device, mesh
        self._wanted_length = settings.max_model_len or min(max_positions, _LONGEST_DEFAULT)
        _, self._total = free_and_total(device)

    def new_arena(self, exportable: bool = False) -> Arena:
        """Returns an arena whose tensors count against the server's share of the card."""
        self.arenas.append(Arena(self._device, exportable))
        return self.arenas[-1]

    def release(self) -> None:
        for arena in self.arenas:
            arena.release()

    def estimate(self, max_depth: int, max_unbroken: int = 0) -> Capacity:
        """Returns upper bounds, from which the step's buffers are sized. The weights must have their memory."""
        settings = self._settings
        if self._device.type == "cpu":
            seqs, tokens = 64, 512
        else:
            seqs, tokens = (1024, 8192) if self._total >= 70 * GIB else (256, 2048)
        seqs, tokens = self._mesh.least([seqs, tokens])
        tokens = settings.max_num_batched_tokens or max(tokens, settings.max_num_seqs or 0)
        wanted = Capacity(
            max_model_len=self._wanted_length,
            num_blocks=0,
            block_size=settings.block_size * self._mesh.turns.size,
            max_num_seqs=min(settings.max_num_seqs or seqs, tokens),
            max_num_batched_tokens=tokens,
            max_logprobs=settings.max_logprobs,
            max_depth=max_depth,
            groups=self._layout.groups,
            num_stages=self._mesh.onward.size,
            stage_ranks=self._mesh.stage.size,
            max_unbroken=min(max_unbroken, tokens),
        )
        return self._fit_pool(wanted)

    def settle(self, estimate: Capacity) -> Capacity:
        """Returns the final sizes. All but the KV pool must have its memory."""
        capacity = self._fit_pool(estimate)
        if capacity.max_model_len < self._wanted_length:
            log.warning(
                "The context length is %s tokens, not the model's %s, because the KV pool holds no more",
                f"{capacity.max_model_len:,}",
                f"{self._wanted_length:,}",
            )
        return capacity

    def _fit_pool(self, capacity: Capacity) -> Capacity:
        """Gives it the largest pool that the settings and the memory now allow, and a context length that fits."""
        settings, layout = self._settings, self._layout
        if settings.num_gpu_blocks_override:  # that many blocks of every layer, and room for one recurrent state
            pages = settings.num_gpu_blocks_override * layout.num_tables + capacity.state_pages
        else:
            pages = (settings.kv_cache_memory_bytes or max(self._spare_bytes(), 0)) // layout.page_bytes
        [pages] = self._mesh.least([min(pages, layout.max_pages)])
        capacity = replace(capacity, num_blocks=pages)
        [room] = self._mesh.least([capacity.longest_context])
        if room < (settings.max_model_len or 1):
            asked = settings.max_model_len
            need = f"--max-model-len {asked}; lower that, or" if asked else "any request;"
            raise StartupError(
                f"the KV pool would hold {room:,} tokens, too few for {need} give it more memory "
                "(--gpu-memory-utilization, --kv-cache-memory-bytes, --num-gpu-blocks-override)"
                + ("; --language-model-only frees the image tower's" if capacity.fixed else "")
            )
        return replace(capacity, max_model_len=room)

    def _spare_bytes(self) -> int:
        free, _ = free_and_total(self._device)
        if self._device.type == "cpu":
            return min(_CPU_POOL, free // 2) // self._mesh.everyone.size
        taken = sum(arena.num_bytes for arena in self.arenas)
        return min(int(self._settings.gpu_memory_utilization * self._total) - taken, free - _LATER)
