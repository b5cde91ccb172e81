"""Rows of packed integers, as others publish them, to tiles. No value changes."""

import numpy as np

from coli.kernels.encodings import TILE, Encoding
from coli.kernels.isa import LANES
from coli.kernels.jit import Bytes, Rows, helper, kernel
from coli.kernels.native import address_of, view

Word = np.int64


def retile(codes: Bytes, scales: Rows, columns: int, encoding: Encoding, out: Bytes | None = None) -> Bytes:
    """`codes` [rows, bytes] have the first column in their lowest bits; `scales` [rows, n] cut a row evenly.

    It runs on the calling thread alone, which is a reader's.
    """
    rows, span = len(codes), columns // scales.shape[1]
    tiles, groups, block = encoding.tiled_shape(rows, columns)
    out = np.empty(tiles * groups * block, np.uint8) if out is None else out[: tiles * groups * block]
    whole_groups = span == columns or (span % encoding.group == 0 and columns % span == 0)
    known = encoding.bits in (2, 4, 8) and encoding.scale_bytes == 4 and len(out) == tiles * groups * block
    if not (known and whole_groups and codes.shape == (len(scales), -(-columns * encoding.bits // 8))):
        raise ValueError(
            f"codes {codes.shape} and scales {scales.shape} aren't {columns} columns of {encoding}"
        )
    padding = tiles * TILE - rows, groups * encoding.code_bytes // TILE - codes.shape[1]
    if any(padding):
        codes, scales = np.pad(codes, [(0, n) for n in padding]), np.pad(scales, [(0, padding[0]), (0, 0)])
    _retile.run(codes.reshape(-1), scales, encoding.bits, encoding.group, span, groups, out)
    return out


@helper
def _every_other_byte(low: Word, high: Word) -> Word:
    return low & 0xFF | low >> 8 & 0xFF00 | high << 16 & 0xFF0000 | high << 8 & 0xFF000000


@helper
def _nibbles_to_bytes(half: Word) -> Word:
    pairs = (half & 0xFF) | (half & 0xFF00) << 8
    return (pairs | pairs << 4) & 0x0F0F0F0F


@kernel
def _retile(codes: Bytes, scales: Rows, bits: int, group: int, span: int, groups: int, out: Bytes) -> None:
    vectors = group * bits // 32
    row_words, block_words = groups * vectors, (vectors + 1) * LANES
    for tile in range(len(scales) // TILE):
        for index in range(groups):
            address = address_of(out) + 4 * (tile * groups + index) * block_words
            block, source = (
                view(address, block_words, np.uint32),
                address_of(codes) + 4 * tile * TILE * row_words,
            )
            for vector in range(vectors):
                column = source + 4 * (index * vectors + vector)
                for lane in range(LANES):
                    word = view(column + 4 * lane * row_words, 1, np.uint32)[0]
                    view(address + 4 * vector * LANES, LANES, np.uint32)[lane] = word
            scale = np.uint32(index * group) // np.uint32(span)
            for lane in range(LANES):
                view(address + 4 * vectors * LANES, LANES, np.float32)[lane] = scales[
                    tile * TILE + lane, scale
                ]
            # Four-bit codes are in quads already.
            for i in range(vectors * LANES if bits == 2 else 0):
                block[i] = _nibbles_to_bytes(Word(block[i])) | _nibbles_to_bytes(Word(block[i]) >> 16) << 4
            for first in range(0, vectors * LANES if bits == 8 else 0, 2 * LANES):
                pair = block[first:]
                for lane in range(LANES):
                    low, high = Word(pair[lane]), Word(pair[LANES + lane])
                    pair[lane], pair[LANES + lane] = (
                        _every_other_byte(low, high),
                        _every_other_byte(low >> 8, high >> 8),
                    )
