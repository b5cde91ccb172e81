"""Single rows of a tiled matrix, as floats."""

from functools import cache
from typing import NamedTuple

import numpy as np

from coli.compute.cpu.intrinsics import view
from coli.compute.cpu.jit import Floats, IntRows, Ints, Rows, helper
from coli.compute.cpu.matmul import FACTOR, FIELDS, GROUPS, START, TILE_BYTES
from coli.compute.cpu.operation import EXIT, NEXT, operation
from coli.compute.cpu.paging import TOKEN
from coli.compute.cpu.thread_pool import parallel_for, task
from coli.compute.cpu.vector import lane_sum, load
from coli.compute.encodings import QUADS, TILE, Encoding, byte_values

_VECTOR_BYTES = 4 * TILE


class Decoding(NamedTuple):
    """An encoding, as tables."""

    pieces: IntRows  # of codes: a column of the group, a byte from the lane's first, a shift, a mask, a place
    codebook: Floats  # empty for floats
    byte_scales: Floats  # what a scale of one byte stands for
    group: int
    code_bytes: int
    scale_bytes: int
    has_factor: int


@cache
def decoding_of(encoding: Encoding) -> Decoding:
    pieces, quads = [], QUADS.get(encoding.bits, [])
    for column in range(encoding.group if quads else 0):
        run, quad = divmod(column // 8 * 2 + column % 2, len(quads))
        for vector, shift, width, low in quads[quad]:
            byte = (run * len(quads) * encoding.bits // 8 + vector) * _VECTOR_BYTES + column % 8 // 2
            pieces.append((column, byte, shift, 2**width - 1, low))
    codebook = encoding.codebook or np.arange(256 * encoding.quantized).astype(np.int8)
    scales = np.array(byte_values(encoding.byte_scales) / 2 if encoding.byte_scales else [], np.float32)
    sizes = encoding.group, encoding.code_bytes, encoding.scale_bytes, encoding.factor_bytes
    return Decoding(np.array(pieces, np.int64).reshape(-1, 5), np.array(codebook, np.float32), scales, *sizes)


@helper
def _scale(decoding: Decoding, address: int) -> float:
    scale: float
    if decoding.scale_bytes == 1:
        scale = decoding.byte_scales[view(address, 1, np.uint8)[0]]
    elif decoding.scale_bytes == 2:
        scale = lane_sum(load(view(address, 1, np.uint16), 0))
    else:
        scale = view(address, 1, np.float32)[0]
    return scale


@task
def _take_row(row: int, matrix: Ints, decoding: Decoding, slots: IntRows, out: Rows) -> None:
    tile, lane = divmod(slots[row, TOKEN], TILE)
    factor = view(matrix[FACTOR], 1, np.float32)[0] if decoding.has_factor else np.float32(1)
    for group in range(matrix[GROUPS]):
        block = matrix[START] + tile * matrix[TILE_BYTES] + group * (matrix[TILE_BYTES] // matrix[GROUPS])
        own = out[row][group * decoding.group :][: decoding.group]
        if not len(decoding.codebook):
            for column in range(len(own)):
                own[column] = view(block + column * _VECTOR_BYTES + 4 * lane, 1, np.float32)[0]
            continue
        scale = _scale(decoding, block + decoding.code_bytes + lane * decoding.scale_bytes)
        data, code = view(block + 4 * lane, decoding.code_bytes, np.uint8), 0
        for n in range(len(decoding.pieces)):
            column, byte, shift, mask, low = decoding.pieces[n]
            code = (code if low else 0) | (data[byte] >> shift & mask) << low
            if column < len(own):
                own[column] = decoding.codebook[code] * scale * factor


@operation()
def embed(pool: Ints, matrix: int, rows: int, decoding: Decoding, slots: IntRows, out: Rows) -> int:
    """Each token's row. It exits unless the matrix lies in RAM, and has such rows."""
    for row in range(len(out)):
        if not (matrix and 0 <= slots[row, TOKEN] < rows):
            return EXIT
    parallel_for(pool, len(out), _take_row(view(matrix, FIELDS, np.int64), decoding, slots, out))
    return NEXT
