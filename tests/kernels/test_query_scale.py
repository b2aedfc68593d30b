"""The position-dependent scaling of queries."""

import math

import pytest
import torch

from monoserve_kernels.attention.query_scale import scale_queries


@pytest.mark.parametrize(("width", "first"), [(40, 0), (4096, 1)])
def test_queries_grow_with_each_period(device, dtype, width, first):
    qkv, positions = torch.randn(5, width + 48).to(dtype), torch.tensor([0, 15, 16, 47, 999, 7], dtype=torch.int32)
    expected = qkv.clone()
    expected[:, :width] *= torch.tensor([1 + 0.3 * math.log(n) for n in (1, 1 + first, 2, 3 + first, 63)])[:, None]
    for operation, where in ((scale_queries.kernel, device), (scale_queries.twin, "cpu")):
        scaled = qkv.to(where, copy=True)
        operation(scaled[:, :width], positions.to(where), 0.3, 16, first)
        torch.testing.assert_close(scaled.cpu(), expected)
