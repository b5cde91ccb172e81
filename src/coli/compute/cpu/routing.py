"""What routers do with their scores."""

import numpy as np

from coli.compute.cpu.isa import LANES
from coli.compute.cpu.jit import Floats, IntRows, Ints, Rows, helper
from coli.compute.cpu.operation import EXIT, NEXT, operation
from coli.compute.cpu.paging import TOKEN
from coli.compute.cpu.rowwise import LEAST_ROWS, largest
from coli.compute.cpu.thread_pool import ceil_div, parallel_for, task
from coli.compute.cpu.vector import first_lane, load, maximum, splat, store, where

_LOWEST = np.finfo(np.float32).min  # out here, or loading the kernel would import much of Numba, and SciPy


@helper
def _take_largest(left: Floats) -> int:
    """Its index. A tie goes to the lower one."""
    top, at = largest(left), 0
    for i in range(0, len(left), LANES):
        at = i + first_lane(where(load(left, i) < top, 1, 0) < 1)
        if at < i + LANES:
            break
    left[at] = -np.inf
    return at


@task
def _top_k_some(index: int, scores: Rows, scratch: Rows, ids: IntRows, values: Rows) -> None:
    left = scratch[index]
    for row in range(index * LEAST_ROWS, min((index + 1) * LEAST_ROWS, len(scores))):
        for i in range(0, len(left), LANES):  # a NaN ranks last, and the choices stay distinct
            store(left, i, maximum(_LOWEST, load(scores[row], i)))
        for rank in range(ids.shape[1]):
            ids[row, rank] = _take_largest(left)
            values[row, rank] = scores[row, ids[row, rank]]


@operation()
def top_k(pool: Ints, scores: Rows, scratch: Rows, ids: IntRows, values: Rows) -> None:
    """The indices and values of each row's largest, best first."""
    parallel_for(pool, ceil_div(len(scores), LEAST_ROWS), _top_k_some(scores, scratch, ids, values))


@operation()
def keep_groups(scores: Rows, kept: int, summed: int, left: Rows, ratings: Rows, out: Rows) -> None:
    """-inf for all but the `kept` groups whose `summed` largest scores add up to the most."""
    size = scores.shape[1] // ratings.shape[1]
    for row in range(len(scores)):
        for i in range(0, scores.shape[1], LANES):
            store(left[row], i, maximum(_LOWEST, load(scores[row], i)))
            store(out[row], i, splat(-np.inf))
        for group in range(ratings.shape[1]):
            first, total = group * size, np.float32(0)
            for _ in range(summed):
                total += scores[row, first + _take_largest(left[row][first : first + size])]
            ratings[row, group] = total if total > _LOWEST else _LOWEST
        for _ in range(kept):
            first = size * _take_largest(ratings[row])
            for i in range(first, first + size):
                out[row, i] = scores[row, i]


@operation()
def gather(x: Rows, ids: IntRows, out: Rows) -> None:
    for row in range(len(ids)):
        for rank in range(ids.shape[1]):
            out[row, rank] = x[row, ids[row, rank]]


@operation()
def normalize(x: Rows, total: float, factor: Floats, out: Rows) -> None:
    """Scale each row so that it sums to total * factor[0]."""
    wanted = np.float32(total * factor[0])
    for row in range(len(x)):
        found = np.float32(1e-20)
        for i in range(x.shape[1]):
            found += x[row, i]
        for i in range(x.shape[1]):
            out[row, i] = x[row, i] / found * wanted


@operation()
def look_up_ids(slots: IntRows, table: Rows, limit: int, ids: IntRows) -> int:
    """Each token's row of a table of whole numbers. It exits at one that isn't below the limit."""
    for row in range(len(ids)):
        for rank in range(ids.shape[1]):
            if not (0 <= slots[row, TOKEN] < len(table) and 0 <= table[slots[row, TOKEN], rank] < limit):
                return EXIT
            ids[row, rank] = np.int64(table[slots[row, TOKEN], rank])
    return NEXT


@operation()
def shift_ids(ids: IntRows, by: int, out: IntRows) -> None:
    for row in range(len(ids)):
        for rank in range(ids.shape[1]):
            out[row, rank] = ids[row, rank] + by
