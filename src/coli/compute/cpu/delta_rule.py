"""The gated delta rule: each head keeps a matrix from keys to values, which fades and is corrected.

The matrix takes tokens in by blocks, which begin at fixed positions. A token reads it as it was at its
block's start, and adds the corrections since. So prefill multiplies matrices, decode mostly just reads, and
any chunking gives the same bits. The stored matrix stops before the first draft token. Later steps wait in a
history, from which the next pass takes the accepted ones.
"""

from typing import NamedTuple

import numpy as np

from coli.compute.cpu.history import History, earlier_floats
from coli.compute.cpu.intrinsics import address_of, call, copy_bytes, stack, view
from coli.compute.cpu.isa import LANES
from coli.compute.cpu.jit import Floats, IntRows, Ints, Rows, helper, view_helper
from coli.compute.cpu.operation import Category, operation
from coli.compute.cpu.paging import CERTAIN, NEW, OLD, POSITION, SEQUENCE, SNAPSHOT, START, VALID
from coli.compute.cpu.thread_pool import ceil_div, parallel_for, task
from coli.compute.cpu.vector import Vector, absolute, lane_sum, load, multiply_add, splat, store, where

BLOCK, MAX_DIM = 8, 256
L2_EPS = 1e-6  # in the lengths of queries and keys
_FORGOTTEN = 2.0**-60  # less counts as 0, since some CPUs take a hundred times as long over subnormals
_HEADER_BYTES = 64  # how many tokens the matrices after it have taken in
_BAND = 16  # rows of a matrix that its first tokens read at once, while the next arrive from memory
_MATRIX, _ROWS, _PAIRS, _PRODUCTS = MAX_DIM**2, BLOCK * MAX_DIM, 2 * BLOCK * MAX_DIM, 2 * BLOCK**2


class Heads(NamedTuple):
    keys: int  # how many there are for queries and keys
    key_dim: int
    values: int
    value_dim: int
    tiled: int  # whether value heads take the key heads in turn, rather than in groups


class Operand(NamedTuple):
    """Some of each row's floats."""

    address: int
    row_bytes: int


class Inputs(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    decays: Operand  # one for each value head, or for each of its key channels
    rates: Operand


class _Block(NamedTuple):
    """A head's latest tokens. All rows are padded with zeros to whole vectors."""

    fading: Floats  # of the matrix, since the block began
    keys: Rows  # each has faded since its token
    corrections: Rows
    probes: Rows  # the key and the query of each new token, as they meet the matrix
    overlaps: Rows  # their products with the `keys`
    reads: Rows  # and with the matrix


def state_bytes(heads: Heads) -> int:
    height, width = (dim + -dim % LANES for dim in (heads.key_dim, heads.value_dim))
    return _HEADER_BYTES + 4 * heads.values * height * width


@view_helper
def _length(address: int) -> Ints:
    length: Ints = view(address, 1, np.int64)
    return length


@view_helper
def _head(operand: Operand, row: int, head: int, dim: int) -> Floats:
    floats: Floats = view(operand.address + row * operand.row_bytes + 4 * head * dim, dim, np.float32)
    return floats


@helper
def _at(address: int, index: int) -> Vector:
    """A `load` that needs no check for the row's end."""
    return load(view(address + 4 * index, LANES, np.float32), 0)


@helper
def _put(address: int, index: int, vector: Vector) -> None:
    store(view(address + 4 * index, LANES, np.float32), 0, vector)


@helper
def _set_length(x: Floats, length: float, out: Floats) -> None:
    squares = splat(0)
    for i in range(0, len(x), LANES):
        squares = multiply_add(load(x, i), load(x, i), squares)
    factor = np.float32(length) / np.sqrt(lane_sum(squares) + np.float32(L2_EPS))
    for i in range(0, len(x), LANES):
        store(out, i, load(x, i) * factor)


@helper
def _faded(x: Vector, decay: Vector) -> Vector:
    return where(absolute(x * decay) < _FORGOTTEN, 0, x * decay)


@helper
def _enter(block: _Block, token: int, key: Floats, decays: Floats) -> None:
    fading, keys, width = address_of(block.fading), address_of(block.keys), len(block.fading)
    for i in range(0, width, LANES):
        decay = load(decays, i) if len(decays) > 1 else splat(decays[0])
        _put(fading, i, _faded(_at(fading, i) if token else splat(1), decay))
        for earlier in range(i, token * width, width):
            _put(keys, earlier, _faded(_at(keys, earlier), decay))
        _put(keys, token * width + i, load(key, i))


@helper
def _probe(block: _Block, token: int) -> None:
    """Its query waits in its place among the probes."""
    keys, width = address_of(block.keys), len(block.fading)
    key, query = address_of(block.keys[token]), address_of(block.probes[2 * token + 1])
    for other in range(token + 1):
        by_key, by_query = splat(0), splat(0)
        for i in range(0, width, LANES):
            by_key = multiply_add(_at(key, i), _at(keys, other * width + i), by_key)
            by_query = multiply_add(_at(query, i), _at(keys, other * width + i), by_query)
        block.overlaps[2 * token, other] = lane_sum(by_key)
        block.overlaps[2 * token + 1, other] = lane_sum(by_query)
    for i in range(0, width, LANES):
        fading = _at(address_of(block.fading), i)
        _put(address_of(block.probes[2 * token]), i, _at(key, i) * fading)
        _put(query, i, _at(query, i) * fading)
    for i in range(0, 2 * block.reads.shape[1], LANES):
        _put(address_of(block.reads[2 * token]), i, splat(0))


@helper
def _correct(block: _Block, token: int, value: Floats, rate: float, correction: Floats, out: Floats) -> None:
    corrections, width = address_of(block.corrections), block.corrections.shape[1]
    reads, by_key, by_query = block.reads[2 * token], block.overlaps[2 * token], block.overlaps[2 * token + 1]
    for i in range(0, width, LANES):
        recalled, read = _at(address_of(reads), i), _at(address_of(reads), width + i)
        for other in range(token):
            earlier = _at(corrections, other * width + i)
            recalled = multiply_add(by_key[other], earlier, recalled)
            read = multiply_add(by_query[other], earlier, read)
        own = (load(value, i) - recalled) * rate
        _put(corrections, token * width + i, own)
        store(correction, i, own)
        store(out, i, multiply_add(by_query[token], own, read))


@helper
def _take_in(block: _Block, matrix: int, out: int) -> None:
    """Four rows at a time, which share each load of a correction."""
    fading, keys, width = block.fading, block.keys, block.corrections.shape[1]
    for row in range(0, len(fading), 4):
        for column in range(0, width, LANES):
            i = row * width + column
            a, b = _at(matrix, i) * fading[row], _at(matrix, i + width) * fading[row + 1]
            c, d = _at(matrix, i + 2 * width) * fading[row + 2], _at(matrix, i + 3 * width) * fading[row + 3]
            for token in range(BLOCK):
                correction = _at(address_of(block.corrections), token * width + column)
                key = view(address_of(keys[token]) + 4 * row, 4, np.float32)
                a, b = multiply_add(key[0], correction, a), multiply_add(key[1], correction, b)
                c, d = multiply_add(key[2], correction, c), multiply_add(key[3], correction, d)
            _put(out, i, a)
            _put(out, i + width, b)
            _put(out, i + 2 * width, c)
            _put(out, i + 3 * width, d)


@helper
def _settled(sequence: Ints, length: int) -> int:
    """How many of so many tokens the stored matrices take in."""
    return min(length, sequence[CERTAIN]) // BLOCK * BLOCK


@task
def _recur_head(
    index: int,
    product: int,
    heads: Heads,
    inputs: Inputs,
    steps: History,
    offset: int,
    runs: IntRows,
    out: Rows,
) -> None:
    dk, dv, step_size = heads.key_dim, heads.value_dim, steps.row_bytes // 4 // heads.values
    height, width = ceil_div(dk, LANES) * LANES, ceil_div(dv, LANES) * LANES
    block = _Block(
        view(address_of(stack(MAX_DIM, np.float32)), height, np.float32),
        view(address_of(stack(_ROWS, np.float32)), (BLOCK, height), np.float32),
        view(address_of(stack(_ROWS, np.float32)), (BLOCK, width), np.float32),
        view(address_of(stack(_PAIRS, np.float32)), (2 * BLOCK, height), np.float32),
        view(address_of(stack(_PRODUCTS, np.float32)), (2 * BLOCK, BLOCK), np.float32),
        view(address_of(stack(_PAIRS, np.float32)), (2 * BLOCK, width), np.float32),
    )
    run, head = divmod(index, heads.values)
    key_head = head % heads.keys if heads.tiled else head // (heads.values // heads.keys)
    (first_row, stop_row), slots = runs[run], steps.slots
    sequence, start = steps.sequences[slots[first_row, SEQUENCE]], slots[first_row, POSITION]
    stop, size = start + stop_row - first_row, 4 * height * width
    before, own = sequence[OLD if start == sequence[START] else NEW] + offset, _HEADER_BYTES + head * size
    length, settled = _length(before)[0], _settled(sequence, stop)
    matrix, home = before + own, sequence[NEW] + offset + own
    has_it = _length(sequence[NEW] + offset)[0] == length <= sequence[VALID]  # as on most steps of decode
    if length == settled and matrix != home and not has_it:
        copy_bytes(home, matrix, size)

    for first in range(length, stop, BLOCK):
        count, base = min(BLOCK, stop - first), first_row + first - start
        waited = min(count, max(0, start - first))
        for token in range(count):
            row = base + token
            step = earlier_floats(steps, max(row, first_row), max(0, first_row - row))[head * step_size :]
            key, correction, decays = step[:dk], step[dk : dk + dv], step[dk + dv : step_size]
            if token < waited:
                _enter(block, token, key, decays)
                for i in range(0, width, LANES):
                    store(block.corrections[token], i, load(correction, i))
                continue
            given = _head(inputs.decays, row, head, len(decays))
            for i in range(0, len(decays), LANES):
                store(decays, i, load(given, i))
            _set_length(_head(inputs.k, row, key_head, dk), 1.0, key)
            _set_length(_head(inputs.q, row, key_head, dk), 1 / np.sqrt(dk), block.probes[2 * token + 1])
            _enter(block, token, key, decays)
            _probe(block, token)
        probes, reads = address_of(block.probes[2 * waited :]), address_of(block.reads[2 * waited :])
        rows, band = 2 * (count - waited), _BAND if first == length else height
        for top in range(0, height, band):
            part, ahead = matrix + 4 * top * width, matrix + 4 * (top + _BAND) * width
            call(product, (probes + 4 * top, 4 * height, rows, part, band, width // LANES, reads, ahead))
        for token in range(waited, count):
            row = base + token
            correction = earlier_floats(steps, row, 0)[head * step_size + dk :][:dv]
            value, rate = _head(inputs.v, row, head, dv), _head(inputs.rates, row, head, 1)[0]
            _correct(block, token, value, rate, correction, out[row][head * dv :][:dv])
            if slots[row, SNAPSHOT] and token < BLOCK - 1:
                copy_bytes(slots[row, SNAPSHOT] + offset + own, matrix, size)
        if count == BLOCK:
            after = home if first + BLOCK <= settled else address_of(stack(_MATRIX, np.float32))
            _take_in(block, matrix, after)
            matrix, row = after, base + BLOCK - 1
            if row >= first_row and slots[row, SNAPSHOT]:
                copy_bytes(slots[row, SNAPSHOT] + offset + own, matrix, size)


@operation(Category.ATTENTION)
def delta_rule(
    pool: Ints,
    product: int,
    heads: Heads,
    inputs: Inputs,
    steps: History,
    offset: int,
    runs: IntRows,
    out: Rows,
) -> None:
    """What the queries read after each step. The matrices lie `offset` bytes into the recurrent state.

    It writes the batch's `steps`: for each value head its key, its correction and its decays.
    """
    slots, count = steps.slots, 0
    for row in range(len(slots)):
        if not row or slots[row, SEQUENCE] != slots[row - 1, SEQUENCE]:
            runs[count, 0], count = row, count + 1
        runs[count - 1, 1] = row + 1
    parallel_for(pool, count * heads.values, _recur_head(product, heads, inputs, steps, offset, runs, out))
    for row in range(len(slots)):
        sequence, length = steps.sequences[slots[row, SEQUENCE]], slots[row, POSITION] + 1
        _length(sequence[NEW] + offset)[0] = _settled(sequence, length)
        if slots[row, SNAPSHOT]:
            _length(slots[row, SNAPSHOT] + offset)[0] = _settled(sequence, length)
