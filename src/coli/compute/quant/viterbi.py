"""Floats to trellis codes: Viterbi's search for the best chain, with a lane for each row of a tile."""

from functools import cache
from typing import Any

import numpy as np

from coli.compute.cpu.intrinsics import address_of, stack, view
from coli.compute.cpu.isa import LANES
from coli.compute.cpu.jit import Bytes, Float32, Floats, Ints, Rows, helper, kernel
from coli.compute.cpu.thread_pool import ceil_div, parallel_for, task, thread_pool
from coli.compute.cpu.vector import Vector, absolute, load, minimum, root, splat, store, where
from coli.compute.encodings import TILE, Encoding
from coli.compute.trellis import MEMORY, STATES, low_bits

_GROUP = 64
_BLOCK, _BY_STATE, _BY_SUBSET = _GROUP * LANES, STATES * LANES, 4 * LANES
# A first estimate of a scale weighs the group's largest weight against its root mean square.
_PEAK_PART = 0.65
_USUAL_PEAK = 2.6  # of 64 normal values
_REACH = {16: 0.9, 8: 1.1}  # by the codebook's size: where that peak falls, as a share of the outermost
_TRIALS = (0.91, 1.09, -1.0)  # multiples of the estimate. A negative scale mirrors the uneven codebook.
# The low bits of a code, which name its subset of the codebook: each a table of bits, by the chain's latest.
_BIT_0, _BIT_1 = (sum((low_bits(n) >> bit & 1) << n for n in range(2 * STATES)) for bit in (0, 1))
# By its step in the chain, a weight's column.
_COLUMNS = np.array([step & 32 | step % 4 * 8 | step % 32 // 4 for step in range(_GROUP)])


def encode(weights: Rows, importance: Floats, encoding: Encoding, out: Bytes) -> None:
    """`out` is zeroed, and `importance` has a value for every column of every group."""
    codebook = _padded_codebook(encoding.codebook)
    reach = _REACH[len(encoding.codebook)] * -encoding.codebook[0]
    _encode.run(thread_pool.shared, weights, importance, codebook, encoding.bits, reach, out)


@cache
def _padded_codebook(codebook: tuple[int, ...]) -> Floats:
    """Always 16: the last four repeat."""
    return np.array([*codebook, *codebook[-4:] * 2][:16], np.float32)


@helper
def _subset(latest: int) -> int:
    return _BIT_0 >> latest & 1 | (_BIT_1 >> latest & 1) << 1


@helper
def _search(
    x: Floats, importance: Floats, codebook: Floats, scale: Vector, backpointers: Floats
) -> tuple[Any, Any]:
    """The least error at this scale, and the state that it ends in.

    Bit s of a weight's `backpointers` is the oldest bit of the best way into state s.
    """
    costs, later = stack(_BY_STATE, np.float32), stack(_BY_STATE, np.float32)
    errors, inverse = stack(_BY_SUBSET, np.float32), where(absolute(scale) < 1e-30, 0, 1 / scale)
    for state in range(STATES):
        store(costs, state * LANES, splat(0))
    for step in range(_GROUP):
        value, taken = load(x, step * LANES) * inverse, splat(0)
        for subset in range(4):
            error = absolute(value - codebook[subset])
            for top in range(1, 4):
                error = minimum(error, absolute(value - codebook[4 * top + subset]))
            store(errors, subset * LANES, error * error * importance[step])
        for state in range(STATES):
            zero = load(costs, state // 2 * LANES) + load(errors, _subset(state) * LANES)
            one = load(costs, (STATES + state) // 2 * LANES) + load(errors, _subset(STATES + state) * LANES)
            store(later, state * LANES, minimum(zero, one))
            taken += where(one < zero, 1 << state, 0)
        for state in range(STATES):
            store(costs, state * LANES, load(later, state * LANES))
        store(backpointers, step * LANES, taken)
    least, end = load(costs, 0), splat(0)
    for state in range(1, STATES):
        cost = load(costs, state * LANES)
        least, end = minimum(least, cost), where(cost < least, state, end)
    return least * scale * scale, end


@helper
def _best_trial(
    x: Floats, importance: Floats, codebook: Floats, reach: float, backpointers: Floats
) -> tuple[Any, Any]:
    """The scale, and the state that its chain ends in."""
    peak, energy, tried = splat(0), splat(0), stack(_BLOCK, np.float32)
    for i in range(0, _BLOCK, LANES):
        value = load(x, i)
        peak, energy = where(absolute(peak) < absolute(value), value, peak), energy + value * value
    size = absolute(peak) * _PEAK_PART + root(energy / _GROUP) * (_USUAL_PEAK * (1 - _PEAK_PART))
    estimate = where(peak < 0, size, 0 - size) / reach
    least, scale, end = splat(np.inf), splat(0), splat(0)
    for multiple in _TRIALS:
        error, own_end = _search(x, importance, codebook, estimate * multiple, tried)
        better = error < least
        least, end = minimum(least, error), where(better, own_end, end)
        scale = where(better, estimate * multiple, scale)
        for i in range(0, _BLOCK, LANES):
            store(backpointers, i, where(better, load(tried, i), load(backpointers, i)))
    return scale, end


@helper
def _trace(backpointers: Floats, states: Any, subsets: Floats, chains: Any, bits: int) -> None:
    """Follow each lane's backpointers, from its last state to its first."""
    for step in range(_GROUP - 1, -1, -1):
        chain = chains[step // 32 * bits * LANES :]
        for lane in range(LANES):
            state = states[lane]
            latest = state | (np.int32(backpointers[step * LANES + lane]) >> state & 1) << MEMORY
            chain[lane] |= (state & 1) << step % 32
            subsets[step * LANES + lane], states[lane] = _subset(latest), latest >> 1


@helper
def _choose_tops(x: Floats, importance: Floats, codebook: Floats, scale: Vector, codes: Floats) -> Vector:
    """Replace each subset by the rest of its nearest level's code. Returns the scale that suits those levels.

    Least squares would shrink every matrix, and an expert has three in a row. So the error is made
    orthogonal to the weights instead.
    """
    energy, overlap, inverse = splat(0), splat(0), where(absolute(scale) < 1e-30, 0, 1 / scale)
    for step in range(_GROUP):
        weight, subset = load(x, step * LANES), load(codes, step * LANES)
        value, nearest, best = weight * inverse, splat(np.inf), splat(0)
        for top in range(4):
            level = splat(codebook[4 * top])
            for other in range(1, 4):
                level = where(subset < other, level, codebook[4 * top + other])
            closer = absolute(value - level) < absolute(value - nearest)
            nearest, best = where(closer, level, nearest), where(closer, top, best)
        store(codes, step * LANES, best)
        energy += weight * weight * importance[step]
        overlap += weight * nearest * importance[step]
    return where(absolute(overlap) < 1e-30, 0, energy / overlap)


@helper
def _pack_tops(tops: Floats, words: Any, bits: int) -> None:
    for step in range(_GROUP):
        word, shift = 1, step % 32
        if bits == 3:
            word, shift = 1 + step % 2, step % 32 // 2 * 2 ^ 2
        own = words[(step // 32 * bits + word) * LANES :]
        for lane in range(LANES):
            own[lane] |= np.int32(tops[step * LANES + lane]) << shift


@helper
def _with_state(half: int, state: int) -> int:
    """The nearest float16 that ends in the state's bits, the oldest lowest. Zero stays zero."""
    size, ending = int(half) & 0x7FFF, 0
    for back in range(MEMORY):
        ending = 2 * ending + (state >> back & 1)
    return half & 0x8000 | max(0, size - ending + STATES // 2) // STATES * STATES + ending if size else 0


@task
def _encode_tile(
    tile: int, weights: Rows, importance: Floats, codebook: Floats, bits: int, reach: float, out: int
) -> None:
    groups, code_words = ceil_div(weights.shape[1], _GROUP), 2 * bits * LANES
    x, backpointers, codes = stack(_BLOCK, np.float32), stack(_BLOCK, np.float32), stack(_BLOCK, np.float32)
    by_step, ends, states = stack(_GROUP, np.float32), stack(LANES, np.float32), stack(LANES, np.int32)
    for group in range(groups):
        for step in range(_GROUP):
            column = group * _GROUP + _COLUMNS[step]
            by_step[step] = importance[column]
            store(x, step * LANES, splat(0))
            for lane in range(min(TILE, len(weights) - tile * TILE) if column < weights.shape[1] else 0):
                x[step * LANES + lane] = weights[tile * TILE + lane, column]
        block = out + (tile * groups + group) * (4 * code_words + 2 * LANES)
        words, halves = view(block, code_words, np.int32), view(block + 4 * code_words, LANES, np.uint16)
        scale, end = _best_trial(x, by_step, codebook, reach, backpointers)
        store(ends, 0, end)
        for lane in range(LANES):
            states[lane] = ends[lane]
        _trace(backpointers, states, codes, words, bits)
        store(halves, 0, _choose_tops(x, by_step, codebook, scale, codes))
        _pack_tops(codes, words, bits)
        for lane in range(LANES):
            halves[lane] = _with_state(halves[lane], states[lane])


@kernel
def _encode(
    pool: Ints, weights: Rows, importance: Floats, codebook: Floats, bits: int, reach: Float32, out: Bytes
) -> None:
    job = _encode_tile(weights, importance, codebook, bits, reach, address_of(out))
    parallel_for(pool, ceil_div(len(weights), TILE), job)
