"""GGUF's types of block, each as where its numbers lie. What the numbers mean is in the type's `Encoding`."""

from typing import NamedTuple

import numpy as np

from coli.compute.quant.transpose import INVERTED, ZERO, Positions, bits_at, packed_at


class Block(NamedTuple):
    id: int
    columns: int
    size: int
    codes: Positions  # one for each column, or for each entry of a grid
    scales: Positions | None = None
    minimum: Positions | None = None
    sub_scales: Positions | None = None  # and then any sub-minimums
    signs: Positions | None = None  # for each eight columns: seven, eight, or one for all


def _joined(*parts: Positions) -> Positions:
    """Numbers whose bits lie in several places, the lowest first."""
    return np.hstack(parts)


def _zeros(count: int, width: int) -> Positions:
    return np.full((count, width), ZERO)


def _half(byte: int, negated: bool = False) -> Positions:
    return _top_inverted(packed_at(byte, 16)) if negated else packed_at(byte, 16)


def _top_inverted(numbers: Positions) -> Positions:
    return _joined(numbers[:, :-1], numbers[:, -1:] + INVERTED)


def _striped(byte: int, width: int, stripe: int, count: int) -> Positions:
    """Numbers that fill the lowest bits of `stripe` bytes, then their next bits, then the next stripe."""
    layers = 8 // width
    return bits_at(byte, width, (count // (stripe * layers), 8 * stripe), (layers, width), (stripe, 8))


# Eight scales and eight minimums of six bits. The first four of each lend their top bits to the others.
_K_SUB_SCALES = np.vstack(
    [
        bits_at(4, 6, (4, 8)),
        _joined(bits_at(12, 4, (4, 8)), bits_at(4, 2, (4, 8), shift=6)),
        bits_at(8, 6, (4, 8)),
        _joined(bits_at(12, 4, (4, 8), shift=4), bits_at(8, 2, (4, 8), shift=6)),
    ]
)
_K_SCALES = _half(0), _half(2, negated=True), _K_SUB_SCALES  # a K-quant's minimum is subtracted

BLOCKS = {
    "F32": Block(0, 1, 4, packed_at(0, 32)),
    "F16": Block(1, 1, 2, packed_at(0, 16)),
    "BF16": Block(30, 1, 2, packed_at(0, 16)),
    "Q8_0": Block(8, 32, 34, packed_at(2, 8, 32), _half(0)),
    "Q5_0": Block(6, 32, 22, _joined(_striped(6, 4, 16, 32), packed_at(2, 1, 32)), _half(0)),
    "Q5_1": Block(7, 32, 24, _joined(_striped(8, 4, 16, 32), packed_at(4, 1, 32)), _half(0), _half(2)),
    "Q4_0": Block(2, 32, 18, _striped(2, 4, 16, 32), _half(0)),
    "Q4_1": Block(3, 32, 20, _striped(4, 4, 16, 32), _half(0), _half(2)),
    "Q2_0": Block(42, 64, 18, packed_at(2, 2, 64), _half(0)),
    "IQ4_NL": Block(20, 32, 18, _striped(2, 4, 16, 32), _half(0)),
    "MXFP4": Block(39, 32, 17, _striped(1, 4, 16, 32), packed_at(0, 8)),
    "NVFP4": Block(40, 64, 36, _striped(4, 4, 8, 64), packed_at(0, 8, 4)),
    "Q6_K": Block(
        14,
        256,
        210,
        _joined(_striped(0, 4, 64, 256), _striped(128, 2, 32, 256)),
        _half(208),
        sub_scales=_top_inverted(packed_at(192, 8, 16)),
    ),
    "Q5_K": Block(13, 256, 176, _joined(_striped(48, 4, 32, 256), _striped(16, 1, 32, 256)), *_K_SCALES),
    "Q4_K": Block(12, 256, 144, _striped(16, 4, 32, 256), *_K_SCALES),
    "Q3_K": Block(
        11,
        256,
        110,
        _joined(_striped(32, 2, 32, 256), _striped(0, 1, 32, 256)),
        _half(108),
        sub_scales=_joined(_striped(96, 4, 8, 16), _striped(104, 2, 4, 16)),
    ),
    "Q2_K": Block(
        10, 256, 84, _striped(16, 2, 32, 256), _half(80), _half(82, negated=True), _striped(0, 4, 16, 32)
    ),
    "IQ4_XS": Block(
        23,
        256,
        136,
        _striped(8, 4, 16, 256),
        _half(0),
        sub_scales=_joined(packed_at(4, 4, 8), packed_at(2, 2, 8), _zeros(8, 2)),
    ),
    "IQ3_S": Block(
        21,
        256,
        110,
        _joined(packed_at(2, 8, 64), packed_at(66, 1, 64)),
        _half(0),
        sub_scales=packed_at(106, 4, 8),
        signs=packed_at(74, 8, 32),
    ),
    "IQ3_XXS": Block(
        18,
        256,
        98,
        packed_at(2, 8, 64),
        _half(0),
        sub_scales=bits_at(66, 4, (8, 32), shift=28),
        signs=bits_at(66, 7, (8, 32), (4, 7)),
    ),
    "IQ2_S": Block(
        22,
        256,
        82,
        _joined(packed_at(2, 8, 32), packed_at(66, 2, 32)),
        _half(0),
        sub_scales=packed_at(74, 4, 16),
        signs=packed_at(34, 8, 32),
    ),
    "IQ2_XS": Block(
        17,
        256,
        74,
        bits_at(2, 9, (32, 16)),
        _half(0),
        sub_scales=packed_at(66, 4, 16),
        signs=bits_at(2, 7, (32, 16), shift=9),
    ),
    "IQ2_XXS": Block(
        16,
        256,
        66,
        bits_at(2, 8, (8, 64), (4, 8)),
        _half(0),
        sub_scales=bits_at(6, 4, (8, 64), shift=28),
        signs=bits_at(6, 7, (8, 64), (4, 7)),
    ),
    "IQ1_M": Block(
        29,
        256,
        56,
        _joined(packed_at(0, 8, 32), bits_at(32, 3, (32, 4))),
        bits_at(48, 4, (4, 16), shift=12).reshape(1, 16),
        sub_scales=_joined(bits_at(48, 3, (4, 16), (4, 3)), _zeros(16, 1)),
        signs=bits_at(32, 1, (32, 4), shift=3),
    ),
    "IQ1_S": Block(
        19,
        256,
        50,
        _joined(packed_at(2, 8, 32), bits_at(34, 3, (8, 16), (4, 3))),
        _half(0),
        sub_scales=_joined(bits_at(34, 3, (8, 16), shift=12), _zeros(8, 1)),
        signs=bits_at(34, 1, (8, 16), (4, 0), shift=15),
    ),
}
