"""The pinned host memory of one step in flight: the changes that go down, and the results that come up."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from monoserve.core.capacity import Capacity
from monoserve.core.outputs import Logprobs
from monoserve.core.plan import MAX_ARRIVING_TOKENS
from monoserve.device.memory import host_empty


class Staging:
    """Writes to the device state. No address may be written twice in a step."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        self._count = 0
        self._allocate(size)

    def __len__(self) -> int:
        return self._count

    def clear(self) -> None:
        self._count = 0

    def write_one(self, address: int, value: int) -> None:
        at = self._reserve(1)
        self._address_array[at], self._value_array[at] = address, value

    def write(self, address: int, values: Sequence[int]) -> None:
        if count := len(values):
            at = self._reserve(count)
            self._address_array[at : at + count] = np.arange(address, address + count)
            self._value_array[at : at + count] = values

    def write_each(self, addresses: Sequence[int], values: Sequence[int]) -> None:
        at = self._reserve(len(values))
        self._address_array[at : self._count], self._value_array[at : self._count] = addresses, values

    def writes(self) -> tuple[Tensor, Tensor]:
        return self._addresses[: self._count], self._values[: self._count]

    def _reserve(self, count: int) -> int:
        at = self._count
        self._count += count
        if self._count > len(self._value_array):  # rare: many arrivals with long lists of biases
            addresses, values = self._address_array[:at], self._value_array[:at]
            self._allocate(2 * self._count)
            self._address_array[:at], self._value_array[:at] = addresses, values
        return at

    def _allocate(self, size: int) -> None:
        self._addresses = host_empty((size,), torch.int64, self._device)
        self._values = host_empty((size,), torch.int32, self._device)
        self._address_array, self._value_array = self._addresses.numpy(), self._values.numpy()


class HostBuffers:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        rows, tokens, width = capacity.max_sampled, capacity.max_num_batched_tokens, capacity.max_logprobs + 1
        self.staging = Staging(MAX_ARRIVING_TOKENS + 2 * (capacity.max_model_len + tokens) + 32 * rows, device)
        self.sampled = host_empty((rows,), torch.int32, device)
        self.drafts = host_empty((capacity.max_checks,), torch.int32, device)  # the batch's first tokens, for grammars
        self.logprobs = host_empty((rows, 2, width), torch.int32, device)
        self.prompt_logprobs = host_empty((tokens, 2, width), torch.int32, device)


def read_logprobs(rows: Tensor, start: int, count: int, num_logprobs: int) -> list[Logprobs]:
    """From a host copy of what `top_logprobs` wrote."""
    part = rows.numpy()[start : start + count, :, : num_logprobs + 1]
    values, entries = part[:, 1].view(np.float32), []
    for row, rank, (logprob, *top) in zip(part, part[:, 0, 0].tolist(), values.tolist(), strict=True):
        num_left = len(top) - top.count(-math.inf)  # filters may have left fewer tokens than were asked for
        # JSON has no infinity; -9999 is what OpenAI sends for a token that is all but impossible.
        entries.append(Logprobs(-9999.0 if logprob == -math.inf else logprob, rank, row[:, 1 : num_left + 1].tobytes()))
    return entries
