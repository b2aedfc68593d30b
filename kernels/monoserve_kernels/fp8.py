"""Converts to and from E4M3, the FP8 type of weights, activations and KV. It has no infinity, so overflows saturate."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.operation import Value, jit, tl

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
BLOCK = 128  # the side of a square of weights, and the length of a run of activations, that share a scale
SMALLEST_SCALE = 1e-12  # so that a block of zeros can be divided by its scale


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def as_stored(tensor: Tensor) -> Tensor:
    """Views an FP8 tensor as bytes, since Triton refuses FP8 on Ampere and torch has few operations for it."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


@jit()
def narrow(x: Value, STORED: tl.constexpr) -> Value:
    """Converts values to STORED, the element type of a tensor from `as_stored`. uint8 means FP8."""
    if tl.uint8 != STORED:
        stored = x.to(STORED)
    elif tl.target_info.cuda_capability_geq(8, 9):
        stored = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        exact = x.to(tl.float32)
        # With this factor, float32's exponent field equals E4M3's, for subnormals too. Ties then round to even.
        bits = (tl.minimum(tl.abs(exact), 448.0) * 2.0**-120).to(tl.int32, bitcast=True)
        stored = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 | exact.to(tl.int32, bitcast=True) >> 24 & 0x80).to(STORED)
    return stored


@jit()
def _shift_to_bfloat16(stored: Value) -> Value:
    """The hardware converts only by way of float16, and slowly. This moves the bits, and then corrects the exponent."""
    code: tl.constexpr = """{ .reg .b32 bias; mov.b32 bias, 0x7B807B80;
        prmt.b32 $0, $2, 0, 0x9180; shl.b32 $0, $0, 4; and.b32 $0, $0, 0x87F087F0; mul.bf16x2 $0, $0, bias;
        prmt.b32 $1, $2, 0, 0xB3A2; shl.b32 $1, $1, 4; and.b32 $1, $1, 0x87F087F0; mul.bf16x2 $1, $1, bias; }"""
    return tl.inline_asm_elementwise(code, "=&r,=&r,r", [stored], tl.bfloat16, is_pure=True, pack=4)


@jit()
def widen(stored: Value, DTYPE: tl.constexpr, IN_FOURS: tl.constexpr) -> Value:
    """IN_FOURS promises that no thread holds an element twice, and that `stored` was loaded, not just narrowed.

    With copies, one of the packed assembly's two results goes unused. ptxas 12.8 then drops the narrowing that feeds
    the other result, which becomes garbage.
    """
    if stored.dtype != tl.uint8:
        x = stored
    elif IN_FOURS and tl.bfloat16 == DTYPE and tl.target_info.cuda_capability_geq(9, 0):
        x = _shift_to_bfloat16(stored)
    elif tl.target_info.cuda_capability_geq(8, 9):
        x = stored.to(tl.float8e4nv, bitcast=True).to(DTYPE)
    else:
        bits = stored.to(tl.uint16)
        x = (((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0).to(DTYPE)
    return x


@jit()
def reciprocal(scale: Value) -> Value:
    """Returns 1 / scale, rounded as in torch. Triton's `/` is approximate, so ties could round differently."""
    return tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.clamp(-LARGEST, LARGEST) if dtype == FP8 else x).to(dtype)


def quantized(x: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Returns a matrix rounded to FP8, and a scale for each block. The last blocks may be partial."""
    (rows, columns), (height, width) = x.shape, block
    padded = torch.nn.functional.pad(x.abs(), (0, -columns % width, 0, -rows % height))
    largest = padded.view(-1, height, padded.shape[1] // width, width).amax((1, 3))
    scales = (largest.float() / LARGEST).clamp(min=SMALLEST_SCALE)
    return narrowed(x / _spread(scales, block, x.shape), FP8), scales


def dequantized(values: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    return values.float() * _spread(scales, block, values.shape)


def _spread(scales: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    by_row = scales.repeat_interleave(block[0], 0)[: shape[0]]
    return by_row if by_row.shape[1] == 1 else by_row.repeat_interleave(block[1], 1)[:, : shape[1]]
