"""Floats to tiles, with a search for each group's scale.

The search gives a lane to each candidate scale. Once a group is divided by its largest weight, the level
that a candidate gives to a weight is the same in every group, so it comes from a table.
"""

from functools import cache
from typing import Any

import numpy as np

from coli.compute.cpu.intrinsics import address_of, stack, view
from coli.compute.cpu.isa import LANES
from coli.compute.cpu.jit import Bytes, Floats, IntRows, Ints, Rows, helper, kernel
from coli.compute.cpu.thread_pool import ceil_div, parallel_for, task, thread_pool
from coli.compute.cpu.vector import (
    Vector,
    absolute,
    as_half,
    evens_first,
    lane_max,
    load,
    maximum,
    minimum,
    nearest,
    splat,
    store,
    where,
)
from coli.compute.encodings import QUADS, TILE, Encoding
from coli.compute.quant import viterbi

LARGEST_WEIGHT = 1e6  # its scale must fit a float16
_LARGEST_GROUP = 64
# Where the candidates put a group's largest weight, as a share of the outermost level at either end.
# By the size of the codebook.
_REACHES = {64: (0.88, 1.05), 16: (0.80, 1.25), 8: (0.80, 1.55), 4: (0.90, 2.20), 0: (1, 1)}
_CANDIDATES = 2 * LANES


def quantize(weights: Rows, encoding: Encoding, importance: Floats | None = None) -> Bytes:
    """The tiles of a matrix [rows, columns] of finite floats. `importance` weighs each column's error."""
    out = np.zeros(encoding.size(*weights.shape), np.uint8)
    if encoding.only_published:
        raise ValueError(f"{encoding.name} is only read, never written")
    columns = weights.shape[1]
    weighing = np.zeros(columns + -columns % encoding.group, np.float32)
    weighing[:columns] = 1 if importance is None else importance
    if encoding.trellis:
        viterbi.encode(weights, weighing, encoding, out)
    else:
        tables = *_tables(encoding.codebook), packing(encoding)
        _quantize.run(thread_pool.shared, weights, weighing, encoding.bits, encoding.group, *tables, out)
    return out


@cache
def packing(encoding: Encoding) -> IntRows:
    """Each field of a block: its quad, its vector, a mask of its bits in four codes, and their shift."""
    run = QUADS.get(encoding.bits, [[]])
    rows = [
        (
            quad,
            quad // len(run) * len(run) * encoding.bits // 8 + vector,
            (2**width - 1 << low) * 0x01010101,
            shift - low,
        )
        for quad in range(encoding.group // 4)
        for vector, shift, width, low in run[quad % len(run)]
    ]
    return np.array(rows, np.int64).reshape(-1, 4)


@helper
def pack(codes: int, fields: IntRows, lane: int) -> None:
    """Add a row's codes, a byte each and in quads at the address `codes`, to its lane of a zeroed block."""
    quads, words = view(codes, _LARGEST_GROUP // 4, np.uint32), view(lane, _LARGEST_GROUP * LANES, np.uint32)
    for i in range(len(fields)):
        words[fields[i, 1] * LANES] |= (quads[fields[i, 0]] & fields[i, 2]) << fields[i, 3]


@cache
def _tables(codebook: tuple[int, ...]) -> tuple[Floats, Bytes]:
    """By the byte of a signed step: each candidate's level for step / 127 of the largest weight, and
    the code for values from step / 2 to (step + 1) / 2, which never hold a midpoint of two levels."""
    values, steps = np.array(codebook or (0,), np.float32), np.arange(256).astype(np.int8)
    midpoints = (values[:-1] + values[1:]) / 2
    # A negative scale mirrors the uneven codebook.
    targets = np.outer(values[[0, -1]], np.linspace(*_REACHES[len(codebook)], LANES))
    tried = values[np.searchsorted(midpoints, np.outer(steps / 127, targets))]
    return tried.ravel(), np.searchsorted(midpoints, steps / 2 + 0.25).astype(np.uint8)


@helper
def _peak(x: Floats) -> float:
    """The value of largest magnitude."""
    high, low = splat(0), splat(0)
    for i in range(0, len(x), LANES):
        high, low = maximum(high, load(x, i)), maximum(low, 0 - load(x, i))
    return lane_max(high) if lane_max(high) > lane_max(low) else -lane_max(low)


@helper
def _divide(x: Vector, by: Vector) -> Vector:
    return x * where(absolute(by) < 1e-30, 0, 1 / by)


@helper
def _search_scale(x: Floats, importance: Floats, tried: Floats) -> float:
    """Of the candidates' least-squares scales, the one that leaves the least error."""
    peak, steps = splat(_peak(x)), stack(_LARGEST_GROUP, np.int8)
    for i in range(0, len(x), LANES):
        store(steps, i, nearest(_divide(load(x, i), peak) * 127))
    overlap = mirrored_overlap = splat(0)
    energy = mirrored_energy = splat(1e-30)
    for i in range(len(x)):
        row = view(
            address_of(tried) + np.int64(np.uint8(steps[i])) * 4 * _CANDIDATES, _CANDIDATES, np.float32
        )
        level, mirrored = load(row, 0), load(row, LANES)
        weighed, mirrored_weighed = level * importance[i], mirrored * importance[i]
        overlap, mirrored_overlap = overlap + weighed * x[i], mirrored_overlap + mirrored_weighed * x[i]
        energy, mirrored_energy = energy + weighed * level, mirrored_energy + mirrored_weighed * mirrored
    scale, mirrored_scale = overlap / energy, mirrored_overlap / mirrored_energy
    explained, mirrored_explained = scale * overlap, mirrored_scale * mirrored_overlap
    scale = where(explained < mirrored_explained, mirrored_scale, scale)
    explained = maximum(explained, mirrored_explained)
    return lane_max(where(explained < lane_max(explained), -np.inf, scale))


@helper
def _encode(
    x: Floats, importance: Floats, bits: int, tried: Floats, codes: Bytes, fields: IntRows, lane: int
) -> float:
    """Write a row's codes into its lane of a block, which starts at the address `lane`. Returns the scale."""
    scale: Any = _search_scale(x, importance, tried) if bits < 8 else abs(_peak(x)) / np.float32(127)
    stored, steps = as_half(splat(scale)), stack(_LARGEST_GROUP, np.int8)
    for i in range(0, _LARGEST_GROUP, LANES):
        scaled = evens_first(_divide(load(x, i), stored))
        scaled = scaled * 2 - 0.5 if bits < 8 else maximum(scaled, -127)
        store(steps, i, nearest(minimum(maximum(scaled, -128), 127)))
    if bits < 8:
        for i in range(_LARGEST_GROUP):
            steps[i] = codes[np.uint8(steps[i])]
    pack(address_of(steps), fields, lane)
    return scale


@task
def _quantize_tile(
    tile: int,
    weights: Rows,
    importance: Floats,
    bits: int,
    group: int,
    tried: Floats,
    codes: Bytes,
    fields: IntRows,
    out: int,
    block_bytes: int,
) -> None:
    groups, scales = ceil_div(weights.shape[1], group), stack(LANES, np.float32)
    store(scales, 0, splat(0))
    for index in range(groups):
        block = out + (tile * groups + index) * block_bytes
        for lane in range(min(TILE, len(weights) - tile * TILE)):
            x = weights[tile * TILE + lane][index * group : (index + 1) * group]
            if bits < 32:
                scales[lane] = _encode(
                    x, importance[index * group :], bits, tried, codes, fields, block + 4 * lane
                )
            else:
                for column in range(len(x)):
                    view(block, group * LANES, np.float32)[column * LANES + lane] = x[column]
        if bits < 32:
            store(view(block + block_bytes - 2 * LANES, LANES, np.uint16), 0, load(scales, 0))


@kernel
def _quantize(
    pool: Ints,
    weights: Rows,
    importance: Floats,
    bits: int,
    group: int,
    tried: Floats,
    codes: Bytes,
    fields: IntRows,
    out: Bytes,
) -> None:
    tiles = ceil_div(len(weights), TILE)
    block_bytes = len(out) // (tiles * ceil_div(weights.shape[1], group))
    job = _quantize_tile(weights, importance, bits, group, tried, codes, fields, address_of(out), block_bytes)
    parallel_for(pool, tiles, job)
