"""Turns packed words into weights in the model's dtype, two at a time.

At the speed of Hopper's memory there is time for about three instructions a weight. So no code is converted: its bits
are moved to where they read as a tiny float, and one fused multiply-add applies the scale and takes off the zero point.
A weight is rounded once, as if the checkpoint had been dequantised into that dtype.

In bfloat16 the results are 2 ** 30 times too small, or the scales would have to grow out of range. `factors_of` undoes
that in the sums.
"""

from __future__ import annotations

from typing import NamedTuple

from monoserve_kernels.fp8 import widen
from monoserve_kernels.operation import Value, jit, tl

_TWO_HALVES = tl and tl.constexpr((tl.uint16, tl.uint16))


class Encoding(NamedTuple):
    """What the kernels know of a packed format. The first fields are those of its `Code`."""

    code: str
    turns: tuple[int, ...]
    masks: tuple[int, ...]
    strays: int
    planes: int
    group: int
    run: int
    has_zeros: bool
    has_factors: bool


@jit()
def _pair_of(planes: Value, PAIR: tl.constexpr, E: tl.constexpr) -> Value:
    IN_WORD: tl.constexpr = 4 // E.planes
    TURN: tl.constexpr = E.turns[PAIR % IN_WORD]
    MASK: tl.constexpr = E.masks[PAIR % IN_WORD] * 0x10001
    STRAYS: tl.constexpr = E.strays * 0x10001 if PAIR % IN_WORD == IN_WORD - 1 else 0
    bits = planes[PAIR // IN_WORD].to(tl.uint32, bitcast=True)
    if STRAYS:  # none of this pair's bits wraps around
        pair = bits << TURN & (MASK - STRAYS) | bits >> TURN & STRAYS
    elif TURN:
        pair = (bits << TURN | bits >> (32 - TURN)) & MASK
    else:
        pair = bits & MASK
    return pair


@jit()
def _halves(pair: Value, DTYPE: tl.constexpr) -> Value:
    """Reads the halves of a word as floats. For float32, they are bfloat16."""
    if tl.float32 == DTYPE:
        halves = pair << 16, pair >> 16 << 16
    elif tl.target_info.cuda_capability_geq(8, 0):  # ptxas can drop this split and a later join, but not a shift
        halves = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], _TWO_HALVES, True, 1)
    else:
        halves = pair.to(tl.uint16), (pair >> 16).to(tl.uint16)
    return halves[0].to(DTYPE, bitcast=True), halves[1].to(DTYPE, bitcast=True)


@jit()
def _fma(pair: Value, factor: Value, term: Value, DTYPE: tl.constexpr) -> Value:
    """Returns pair * factor + term, for both halves of a word of 16-bit floats."""
    factor, term = tl.cast(factor, DTYPE), tl.cast(term, DTYPE)
    if tl.target_info.cuda_capability_geq(8, 0):
        TYPE: tl.constexpr = "f16x2" if tl.float16 == DTYPE else "bf16x2"
        DOUBLED: tl.constexpr = "{ .reg .b32 b, c; mov.b32 b, {$2, $2}; mov.b32 c, {$3, $3};"
        CODE: tl.constexpr = DOUBLED + "fma.rn." + TYPE + " $0, $1, b, c; }"
        result = tl.inline_asm_elementwise(CODE, "=r,r,h,h", [pair, factor, term], tl.uint32, True, 1)
    else:
        halves, result = _halves(pair, DTYPE), 0
        for i in tl.static_range(2):
            rounded = (halves[i].to(tl.float32) * factor + term).to(DTYPE)
            result = rounded.to(tl.uint16, bitcast=True).to(tl.uint32) << 16 * i | result
    return result


@jit()
def _scale_of(word: Value, INDEX: tl.constexpr, POWER: tl.constexpr, E: tl.constexpr, DTYPE: tl.constexpr) -> Value:
    """Returns a word's scale of this index, times 2 ** POWER. Only bfloat16 has a POWER other than 0."""
    if E.code != "e2m1":
        bits = word if tl.float32 == DTYPE else word.to(tl.uint16)
        scale = bits.to(DTYPE, bitcast=True) * tl.cast(2.0**POWER, DTYPE)
    elif tl.bfloat16 != DTYPE:
        byte = word >> 8 * INDEX & 0xFF
        scale = widen(byte.to(tl.uint8), DTYPE, False) if E.has_factors else (byte << 23).to(tl.float32, bitcast=True)
    elif E.has_factors:  # this and the next make two scales at once, and the compiler shares them
        pair = word >> 8 * (INDEX % 2) << 8 & 0x80008000 | word >> 8 * (INDEX % 2) << 4 & 0x07F007F0
        scale = _halves(_fma(_fma(pair, 2.0**120, 0.0, DTYPE), 2.0**POWER, 0.0, DTYPE), DTYPE)[INDEX // 2]
    else:
        raised = word + POWER * 0x01010101  # no byte carries, since larger exponents are refused
        scale = _halves((raised >> 1 if INDEX % 2 else raised << 7) & 0x7F807F80, DTYPE)[INDEX // 2]
    return scale.to(DTYPE)


@jit()
def widen_pair(
    planes: Value, group: Value, INDEX: tl.constexpr, PAIR: tl.constexpr, E: tl.constexpr, DTYPE: tl.constexpr
) -> Value:
    """Returns the weights of a pair of each word, in a new last side.

    `group` has the words of scales, of which the one of INDEX applies, and of any zero points, with that in front.
    """
    pair = _pair_of(planes, PAIR, E)
    zero = (group[1] & 0xFF).to(tl.float32) if E.has_zeros else 8.0 if E.code == "int4" else 0.0
    POWER: tl.constexpr = (133 - 4 * (PAIR % 2) if E.code == "int4" else 126 if E.code == "e2m1" else 120) - 30
    if tl.float32 == DTYPE:
        values, scale = _halves(pair, DTYPE), _scale_of(group[0], INDEX, 0, E, DTYPE)
        weights = (values[0] * 2.0**POWER * 2.0**30 - zero) * scale, (values[1] * 2.0**POWER * 2.0**30 - zero) * scale
    elif tl.float16 == DTYPE:  # its range has no room for a scale that also enlarges the tiny float
        if E.code == "int4":
            STEP: tl.constexpr = 1 / 16 ** (PAIR % 2)
            exact = _fma(pair | 0x64006400, STEP, -1024 * STEP - zero, DTYPE)  # 0x6400 is 1024
        else:
            pair += 7 * (pair & 0x7FFF7FFF)  # float16's exponent ends three bits further left
            exact = _fma(pair, 2.0**14 if E.code == "e2m1" else 2.0**8, 0.0, DTYPE)
        weights = _halves(_fma(exact, _scale_of(group[0], INDEX, 0, E, DTYPE), 0.0, DTYPE), DTYPE)
    elif E.has_zeros:  # in one operation, the zero point times the scale would have to be rounded
        exact = _fma(pair, 2.0**POWER, zero * -(2.0**-30), DTYPE)
        weights = _halves(_fma(exact, _scale_of(group[0], INDEX, 0, E, DTYPE), 0.0, DTYPE), DTYPE)
    else:
        term = _scale_of(group[0], INDEX, 0, E, DTYPE) * tl.cast(-8 * 2.0**-30, DTYPE) if E.code == "int4" else 0.0
        weights = _halves(_fma(pair, _scale_of(group[0], INDEX, POWER, E, DTYPE), term, DTYPE), DTYPE)
    return tl.join(weights[0], weights[1])


@jit()
def factors_of(weight: Value, rows: Value, E: tl.constexpr, DTYPE: tl.constexpr) -> Value:
    """Returns what turns the sums of these rows' widened weights into those of the true ones."""
    factor = 2.0**30 if tl.bfloat16 == DTYPE else 1.0
    if E.has_factors:
        factor *= tl.load(weight[2] + rows)
    return factor
