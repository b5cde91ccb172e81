"""The gated delta rule: each head keeps a matrix from keys to values, which fades and is corrected.

A task takes 16 value channels of a head through all of a sequence's tokens, so its share of the matrix stays
in the cache, and no sum crosses lanes. The state stops before the first draft token. The steps of those wait
in a history, and the accepted ones enter with the next tokens.
"""

import numpy as np

from coli.compute.cpu.attention import MAX_HEAD_DIM
from coli.compute.cpu.history import History, earlier_floats
from coli.compute.cpu.intrinsics import address_of, copy_bytes, stack, view
from coli.compute.cpu.isa import LANES
from coli.compute.cpu.jit import IntRows, Ints, Rows, view_helper
from coli.compute.cpu.operation import Category, operation
from coli.compute.cpu.paging import CERTAIN, NEW, OLD, POSITION, SEQUENCE, SNAPSHOT, START
from coli.compute.cpu.thread_pool import ceil_div, parallel_for, task
from coli.compute.cpu.vector import load, splat, store

_STRIP_VALUES = MAX_HEAD_DIM * LANES
_HEADER_BYTES = 64  # how many tokens the matrices after it have taken in


def state_bytes(heads: int, dim: int) -> int:
    return _HEADER_BYTES + 4 * heads * -(-dim // LANES) * dim * LANES


@view_helper
def _length(address: int) -> Ints:
    length: Ints = view(address, 1, np.int64)
    return length


@task
def _recur_strip(
    index: int, steps: History, offset: int, dim: int, runs: IntRows, q: Rows, out: Rows
) -> None:
    strips, width = ceil_div(dim, LANES), q.shape[1]
    run, index = divmod(index, width // dim * strips)
    (head, strip), (first_row, stop) = divmod(index, strips), runs[run]
    sequence, start = steps.sequences[steps.slots[first_row, SEQUENCE]], steps.slots[first_row, POSITION]
    before = sequence[OLD if start == sequence[START] else NEW] + offset
    length, settled = _length(before)[0], min(start + stop - first_row, sequence[CERTAIN])
    first, matrix, size = head * dim, stack(_STRIP_VALUES, np.float32), 4 * dim * LANES
    own = _HEADER_BYTES + index * size
    copy_bytes(address_of(matrix), before + own, size)
    if length == settled:
        copy_bytes(sequence[NEW] + offset + own, address_of(matrix), size)
    for row in range(first_row + length - start, stop):
        waited = row < first_row
        step = earlier_floats(steps, first_row, first_row - row) if waited else earlier_floats(steps, row, 0)
        keys, decays, query = step[first:], step[2 * width + first :], q[max(row, first_row)][first:]
        recalled, read = splat(0), splat(0)
        for i in range(dim):
            recalled += load(matrix, i * LANES) * decays[i] * keys[i]
        values = load(step[width + first : width + first + dim], strip * LANES)
        correction = (values - recalled) * step[3 * width + head]
        for i in range(dim):
            corrected = load(matrix, i * LANES) * decays[i] + correction * keys[i]
            store(matrix, i * LANES, corrected)
            read += corrected * query[i]
        if start + row - first_row + 1 == settled:
            copy_bytes(sequence[NEW] + offset + own, address_of(matrix), size)
        if not waited:
            store(out[row][first : first + dim], strip * LANES, read)
            if steps.slots[row, SNAPSHOT]:
                copy_bytes(steps.slots[row, SNAPSHOT] + offset + own, address_of(matrix), size)


@operation(Category.ATTENTION)
def delta_rule(pool: Ints, steps: History, offset: int, dim: int, runs: IntRows, q: Rows, out: Rows) -> None:
    """What the queries read after each step. The matrices lie `offset` bytes into the recurrent state.

    A token's step is its keys, values and decays [heads * dim] each, and its rates [heads].
    """
    slots, count = steps.slots, 0
    for row in range(len(slots)):
        if not row or slots[row, SEQUENCE] != slots[row - 1, SEQUENCE]:
            runs[count, 0], count = row, count + 1
        runs[count - 1, 1] = row + 1
    tasks = count * (q.shape[1] // dim) * ceil_div(dim, LANES)
    parallel_for(pool, tasks, _recur_strip(steps, offset, dim, runs, q, out))
    for row in range(len(slots)):
        sequence, length = steps.sequences[slots[row, SEQUENCE]], slots[row, POSITION] + 1
        _length(sequence[NEW] + offset)[0] = min(length, sequence[CERTAIN])
        if slots[row, SNAPSHOT]:
            _length(slots[row, SNAPSHOT] + offset)[0] = length
