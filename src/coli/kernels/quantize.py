"""Floats to tiles. Each lane works on one row, so sixteen scales are searched at once."""

from typing import Annotated, TypeAlias

import numpy as np
from numba import types

from coli.kernels.encodings import TILE, Encoding
from coli.kernels.isa import LANES
from coli.kernels.jit import Bytes, Floats, Ints, Rows, helper, kernel
from coli.kernels.native import address_of, stack, view
from coli.kernels.team import ceil_div, spread, task, team
from coli.kernels.vector import (
    Vector,
    absolute,
    as_half,
    load,
    maximum,
    minimum,
    nearest,
    splat,
    store,
    where,
)

Sixteen: TypeAlias = Annotated[tuple[float, ...], types.UniTuple(types.float32, 16)]
LARGEST_WEIGHT = 1e6  # its scale must fit a float16
_BLOCK_VALUES = 64 * LANES
_CODES = tuple(np.arange(16, dtype=np.float32))
# Where the search puts a group's largest weight, as a share of the outermost level at either end.
_REACHES = (0.84, 0.90, 0.95, 1.0, 1.05, 1.11, 1.18)


def quantize(weights: Rows, encoding: Encoding) -> Bytes:
    """The tiles of a matrix [rows, columns] of finite floats."""
    out = np.empty(encoding.size(*weights.shape), np.uint8)
    levels = np.array(encoding.levels or _CODES, np.float32)
    edges = (levels + np.roll(levels, 1)) / 2  # a value above edges[i] takes level i or a higher one
    _quantize.run(team.board(), weights, encoding.bits, encoding.group, tuple(levels), tuple(edges), out)
    return out


@helper
def _choose(x: Vector, edges: Sixteen, choices: Sixteen) -> Vector:
    chosen = splat(choices[0])
    for i in range(1, 16):
        chosen = where(edges[i] < x, choices[i], chosen)
    return chosen


@helper
def _inverse(x: Vector) -> Vector:
    return where(absolute(x) < 1e-30, 0, 1 / x)


@helper
def _peak(block: Floats) -> Vector:
    """Each row's value of largest magnitude."""
    peak = splat(0)
    for i in range(0, len(block), LANES):
        x = load(block, i)
        peak = where(absolute(peak) < absolute(x), x, peak)
    return peak


@helper
def _refit(block: Floats, factor: Vector, levels: Sixteen, edges: Sixteen) -> tuple[Vector, Vector]:
    """The least-squares scale for the levels nearest to block * factor, and the energy that it explains."""
    overlap, energy = splat(0), splat(1e-30)
    for i in range(0, len(block), LANES):
        x = load(block, i)
        level = _choose(x * factor, edges, levels)
        overlap, energy = overlap + level * x, energy + level * level
    return overlap / energy, overlap * overlap / energy


@helper
def _search_scale(block: Floats, levels: Sixteen, edges: Sixteen) -> Vector:
    per_peak = _inverse(_peak(block))
    best, best_fit = splat(0), splat(0)
    for outermost in (levels[0], levels[15]):  # a negative scale mirrors the uneven levels
        for reach in _REACHES:
            scale, fit = _refit(block, per_peak * (outermost * reach), levels, edges)
            best, best_fit = where(best_fit < fit, scale, best), maximum(best_fit, fit)
    return _refit(block, _inverse(best), levels, edges)[0]


@helper
def _encode(block: Floats, bits: int, levels: Sixteen, edges: Sixteen, out: int) -> None:
    columns = len(block) // LANES
    scale = as_half(_search_scale(block, levels, edges) if bits == 4 else absolute(_peak(block)) / 127)
    store(view(out + len(block) * bits // 8, LANES, np.uint16), 0, scale)
    factor, codes = _inverse(scale), stack(_BLOCK_VALUES, np.int8)
    for i in range(0, len(block), LANES):
        x = load(block, i) * factor
        store(codes, i, _choose(x, edges, _CODES) if bits == 4 else nearest(minimum(maximum(x, -127), 127)))
    packed = view(out, len(block), np.int8)
    for eight in range(columns // 8):
        for lane in range(LANES):
            for pair in range(4):
                at = (8 * eight + 2 * pair) * LANES + lane
                even, odd = codes[at], codes[at + LANES]
                if bits == 4:
                    packed[64 * eight + 4 * lane + pair] = even | odd << 4
                else:
                    packed[128 * eight + 4 * lane + pair] = even
                    packed[128 * eight + 64 + 4 * lane + pair] = odd


@task
def _quantize_tile(
    tile: int,
    weights: Rows,
    bits: int,
    group: int,
    levels: Sixteen,
    edges: Sixteen,
    out: int,
    block_bytes: int,
) -> None:
    rows, columns = weights.shape
    groups = ceil_div(columns, group)
    scratch = stack(_BLOCK_VALUES, np.float32)
    for index in range(groups):
        address = out + (tile * groups + index) * block_bytes
        block = view(address if bits == 32 else address_of(scratch), group * LANES, np.float32)
        for i in range(0, len(block), LANES):
            store(block, i, splat(0))
        for lane in range(min(TILE, rows - tile * TILE)):
            row = weights[tile * TILE + lane]
            for column in range(min(group, columns - index * group)):
                block[column * LANES + lane] = row[index * group + column]
        if bits < 32:
            _encode(block, bits, levels, edges, address)


@kernel
def _quantize(
    board: Ints, weights: Rows, bits: int, group: int, levels: Sixteen, edges: Sixteen, out: Bytes
) -> None:
    tiles = ceil_div(len(weights), TILE)
    block_bytes = len(out) // (tiles * ceil_div(weights.shape[1], group))
    spread(board, tiles, _quantize_tile(weights, bits, group, levels, edges, address_of(out), block_bytes))
