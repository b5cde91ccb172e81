"""The indexer of sparse attention: a cheap score for every earlier token, and the positions of the best."""

import numpy as np

from coli.compute.cpu.attention import clear
from coli.compute.cpu.intrinsics import address_of, stack, view
from coli.compute.cpu.isa import LANES
from coli.compute.cpu.jit import Bytes, Ints, Rows, Vectors, helper
from coli.compute.cpu.latent_attention import (
    KEY_VALUES,
    KEYS,
    LANE_VALUES,
    SCORES,
    Entries,
    Selection,
    fetch,
    heads_to_lanes,
    score,
    visible,
)
from coli.compute.cpu.operation import JUMP, NEXT, Category, operation
from coli.compute.cpu.thread_pool import ceil_div, parallel_for, task
from coli.compute.cpu.vector import lane_sum, load, maximum

SCORES_AT_ONCE = 1 << 20  # bounds the memory, unless one row has more
_SPAN = 16 * KEYS  # entries that a task scores


@task
def _score_some(
    index: int, routine: int, entries: Entries, first_row: int, q: Vectors, weights: Rows, k: int, out: Rows
) -> None:
    n, span = divmod(index, ceil_div(out.shape[1], _SPAN))
    row = first_row + n
    start, stop = span * _SPAN, min((span + 1) * _SPAN, visible(entries, row))
    if start >= stop or visible(entries, row) <= k:
        return
    queries, keys = stack(LANE_VALUES, np.float32), stack(KEY_VALUES, np.float32)
    scores = stack(SCORES, np.float32)
    clear(out[n][start:stop])
    for head in range(0, q.shape[1], LANES):
        heads_to_lanes(q[row][head:], 1, queries)
        for first in range(start, stop, KEYS):
            count = min(KEYS, stop - first)
            for i in range(count):
                fetch(entries, row, first + i, keys, i)
            score(routine, entries.width, keys, count, queries, scores)
            for i in range(count):
                out[n, first + i] += lane_sum(maximum(load(scores, i * LANES), 0) * load(weights[row], head))


@helper
def _count_from(ranks: Ints, least: int) -> int:
    count = 0
    for i in range(len(ranks)):
        count += ranks[i] >= least
    return count


@task
def _choose(n: int, entries: Entries, first_row: int, scores: Rows, out: Selection) -> None:
    row, k = first_row + n, out.shape[1]
    ranks = view(address_of(scores[n]), visible(entries, row), np.int32)
    if len(ranks) <= k:
        return
    for i in range(len(ranks)):  # integers in the order of the floats
        ranks[i] ^= ranks[i] >> 31 & 0x7FFFFFFF
    kth = -(2**31)
    for bit in range(31, -1, -1):
        if _count_from(ranks, kth + (1 << bit)) >= k:
            kth += 1 << bit
    ties, taken = k - _count_from(ranks, kth + 1), 0
    for position in range(len(ranks)):
        if ranks[position] > kth or (ranks[position] == kth and ties > 0):
            ties -= ranks[position] == kth
            out[row, taken] = position
            taken += 1


@helper
def _most_visible(entries: Entries) -> int:
    most = 0
    for row in range(len(entries.slots)):
        most = max(most, visible(entries, row))
    return most


@operation(Category.ATTENTION)
def skip_unless_more(entries: Entries, k: int) -> int:
    """Jump if no row has more than k entries to choose from."""
    return NEXT if _most_visible(entries) > k else JUMP


@operation(Category.ATTENTION)
def select(
    pool: Ints, routine: int, entries: Entries, q: Vectors, weights: Rows, scratch: Bytes, out: Selection
) -> None:
    """For each row the entries with the highest Σ weights[head] * relu(q[head] · key).

    They ascend, and a tie goes to the earlier one. A row with no more to choose from than it takes gets none.
    """
    most = max(1, _most_visible(entries))
    at_once = len(scratch) // (4 * most)
    for first in range(0, len(q), at_once):
        scores = view(address_of(scratch), (min(at_once, len(q) - first), most), np.float32)
        job = _score_some(routine, entries, first, q, weights, out.shape[1], scores)
        parallel_for(pool, len(scores) * ceil_div(most, _SPAN), job)
        parallel_for(pool, len(scores), _choose(entries, first, scores, out))
