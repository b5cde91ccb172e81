"""Causal attention over keys and values that are kept in pages.

In a page, one layer's head holds its keys as [head_dim, tokens] and then its values as
[tokens, head_dim], so that neither product sums across lanes. The softmax advances a page at a time,
and pages start at fixed positions: a query meets the same operations alone as in any batch.
"""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from coli.kernels.blocks import state_product
from coli.kernels.isa import LANES, NATIVE, Generic
from coli.kernels.jit import Bytes, Float32, Floats, IntRows, Ints, Rows, helper, kernel
from coli.kernels.native import address_of, call, stack, view
from coli.kernels.rowwise import exponentiate, largest
from coli.kernels.team import ceil_div, spread, task, team
from coli.kernels.vector import exp, lane_max, load, splat, store

PAGE_TOKENS = 64
MAX_HEAD_DIM = 256
_QUERIES = 32  # queries that share one walk over a head's pages
_QUERY_VALUES, _SCORES = _QUERIES * MAX_HEAD_DIM, _QUERIES * PAGE_TOKENS
_ROUTINE, _KV_HEADS, _HEAD_DIM, _PADDED_DIM, _VALUE_BYTES, _HEAD_BYTES, _WINDOW, _EARLIEST = range(8)
_NOTHING = np.empty((0, 0), np.float32)


class PageTable:
    """Where a batch's sequences keep their state. Their rows follow each other in the batch."""

    def __init__(
        self, pool: Bytes | list[Bytes], page_bytes: int, spans: list[tuple[int, int, list[int]]]
    ) -> None:
        """Each span is a sequence's first new position, its number of new rows, and its pages.

        `pool` is one buffer of pages, or a buffer for each.
        """
        self._pool = pool  # the addresses below last as long as it does
        self.page_bytes = page_bytes
        self.pages = np.zeros((len(spans), max(len(pages) for _, _, pages in spans)), np.int64)
        self.rows = 0
        stretches = []  # sequence, first row, first position, rows: runs that lie in one page
        for sequence, (start, count, pages) in enumerate(spans):
            if not 0 <= start < start + count <= len(pages) * PAGE_TOKENS:
                raise ValueError(f"positions {start} to {start + count} don't lie in pages {pages}")
            self.pages[sequence, : len(pages)] = _addresses(pool, page_bytes, pages)
            for page in range(start - start % PAGE_TOKENS, start + count, PAGE_TOKENS):
                first, stop = max(page, start), min(page + PAGE_TOKENS, start + count)
                stretches.append((sequence, self.rows + first - start, first, stop - first))
            self.rows += count
        self.stretches = np.array(stretches[::-1], np.int64)  # the longest walks start first
        self._spans = spans

    @cached_property
    def places(self) -> IntRows:
        """Each row's sequence and position."""
        rows = [(n, start + i) for n, (start, count, _) in enumerate(self._spans) for i in range(count)]
        return np.array(rows, np.int64)


def _addresses(pool: Bytes | list[Bytes], page_bytes: int, pages: list[int]) -> Ints:
    if isinstance(pool, list):
        if all(pool[page].nbytes == page_bytes for page in pages):
            return np.array([pool[page].ctypes.data for page in pages])
    elif min(pages) >= 0 and (max(pages) + 1) * page_bytes <= len(pool):
        return np.array(pages) * page_bytes + pool.ctypes.data
    raise ValueError(f"these positions don't lie in pages of the pool: {pages}")


class Places:
    """Some rows of a batch."""

    def __init__(self, table: PageTable, rows: slice) -> None:
        self.table, self.rows = table, table.places[rows]
        self.longest = int(self.rows[:, 1].max()) + 1

    def entries(self, tokens: int, among: Any = slice(None)) -> "Places":
        """With each row's latest entry of so many tokens, or -1, in the place of its position."""
        places = copy(self)
        places.rows, places.longest = self.rows[among].copy(), self.longest // tokens
        places.rows[:, 1] = (places.rows[:, 1] + 1) // tokens - 1
        return places


class Relative(NamedTuple):
    """Adds features[row, head] · profiles[:, distance] to a score, as far as the profiles reach."""

    features: Rows  # [rows, heads * n]
    profiles: Rows  # [n, distances]

    def by_slot(self) -> Rows:
        """The profiles with the farthest first, as in a page, and a page of zeros at either end."""
        padded = np.zeros((len(self.profiles), self.profiles.shape[1] + 2 * PAGE_TOKENS), np.float32)
        padded[:, PAGE_TOKENS:-PAGE_TOKENS] = self.profiles[:, ::-1]
        return padded


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention of one shape. State is float16 or float32, by `value_bytes`."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    value_bytes: int
    isa: type[Generic] = NATIVE
    window: int = 2**62  # how many keys a query sees, its own included

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.head_dim > MAX_HEAD_DIM or self.value_bytes not in (2, 4):
            raise ValueError(f"no kernel computes {self}")

    @cached_property
    def _padded_dim(self) -> int:
        return -(-self.head_dim // LANES) * LANES

    @cached_property
    def layer_bytes(self) -> int:
        """What one layer takes of a page."""
        return self.kv_heads * (self.head_dim + self._padded_dim) * PAGE_TOKENS * self.value_bytes

    @cached_property
    def _fields(self) -> Ints:
        routine = state_product(self.value_bytes, self.isa).address
        sizes = self.head_dim, self._padded_dim, self.value_bytes, self.layer_bytes // self.kv_heads
        return np.array([routine, self.kv_heads, *sizes, self.window, 0])

    def __call__(
        self,
        q: Rows,
        k: Rows,
        v: Rows,
        table: PageTable,
        offset: int,
        relative: Relative | None = None,
        earliest: int = 0,
    ) -> Rows:
        """Add the rows' keys and values to the pages, `offset` bytes in, and attend to those so far.

        A key before the position `earliest` is seen by its own query alone.
        """
        fits = q.shape == (table.rows, self.heads * self.head_dim)
        if not (fits and k.shape == v.shape == (table.rows, self.kv_heads * self.head_dim)):
            raise ValueError(f"{q.shape}, {k.shape} and {v.shape} don't fit {table.rows} rows of {self}")
        if not 0 <= offset <= table.page_bytes - self.layer_bytes:
            raise ValueError(f"a layer at {offset} doesn't lie in a page of {table.page_bytes} bytes")
        if relative and relative.features.shape != (len(q), self.heads * len(relative.profiles)):
            raise ValueError(f"features {relative.features.shape} don't fit {len(q)} rows of {self}")
        fields = np.append(self._fields[:_EARLIEST], earliest) if earliest > 0 else self._fields
        bias = (relative.features, relative.by_slot()) if relative else (_NOTHING, _NOTHING)
        out = np.empty(q.shape, np.float32)
        _attend.run(
            team.board(), fields, table.stretches, table.pages, offset, q, k, v, self.scale, *bias, out
        )
        return out


@helper
def write_row(address: int, value_bytes: int, x: Floats, length: int) -> None:
    for i in range(0, length, LANES):
        if value_bytes == 2:
            store(view(address, length, np.uint16), i, load(x, i))
        else:
            store(view(address, length, np.float32), i, load(x, i))


@helper
def _set_column(keys: Any, slot: int, key: Any) -> None:
    for d in range(len(key)):
        keys[d * PAGE_TOKENS + slot] = key[d]


@task
def _remember(
    index: int, shape: Ints, stretches: IntRows, pages: IntRows, offset: int, k: Rows, v: Rows
) -> None:
    stretch, head = divmod(index, shape[_KV_HEADS])
    sequence, first_row, position, rows = stretches[stretch]
    dim, padded, size = shape[_HEAD_DIM], shape[_PADDED_DIM], shape[_VALUE_BYTES]
    keys = pages[sequence, position // PAGE_TOKENS] + offset + head * shape[_HEAD_BYTES]
    values = keys + dim * PAGE_TOKENS * size
    key = address_of(stack(MAX_HEAD_DIM, np.float32))
    for i in range(rows):
        slot = position % PAGE_TOKENS + i
        write_row(
            values + slot * padded * size, size, v[first_row + i][head * dim : (head + 1) * dim], padded
        )
        write_row(key, size, k[first_row + i][head * dim : (head + 1) * dim], padded)
        if size == 2:
            _set_column(view(keys, dim * PAGE_TOKENS, np.uint16), slot, view(key, dim, np.uint16))
        else:
            _set_column(view(keys, dim * PAGE_TOKENS, np.uint32), slot, view(key, dim, np.uint32))


@helper
def clear(x: Floats) -> None:
    for i in range(0, len(x), LANES):
        store(x, i, splat(0))


@helper
def _scale(x: Floats, factor: float, out: Floats) -> None:
    for i in range(0, len(out), LANES):
        store(out, i, load(x, i) * factor)


@helper
def _first_key(shape: Ints, position: int) -> int:
    return min(position, max(shape[_EARLIEST], position + 1 - shape[_WINDOW]))


@helper
def _add_relative(scores: Floats, features: Floats, profiles: Rows, distance: int) -> None:
    """`distance` is that of the page's first key."""
    start = profiles.shape[1] - PAGE_TOKENS - 1 - distance
    if start > 0:
        for i in range(0, PAGE_TOKENS, LANES):
            bias = splat(0)
            for n in range(len(profiles)):
                bias += load(profiles[n], start + i) * features[n]
            store(scores, i, load(scores, i) + bias)


@helper
def _weigh(
    scores: Floats, hidden: int, visible: int, top: float, total: float, mix: Floats
) -> tuple[float, float]:
    """Turn a page's scores into weights, and return the query's new highest score and sum of weights."""
    seen = scores[hidden:visible]
    new_top = max(top, largest(seen))
    if new_top > top:
        fade = lane_max(exp(splat(top - new_top)))
        _scale(mix, fade, mix)
        total *= fade
    clear(scores[:hidden])
    clear(scores[visible:])
    return new_top, total + exponentiate(seen, new_top, seen)


@task
def _attend_some(
    index: int,
    shape: Ints,
    stretches: IntRows,
    pages: IntRows,
    offset: int,
    q: Rows,
    scale: float,
    features: Rows,
    profiles: Rows,
    out: Rows,
) -> None:
    dim, padded, size = shape[_HEAD_DIM], shape[_PADDED_DIM], shape[_VALUE_BYTES]
    stretch, kv_head = divmod(index, shape[_KV_HEADS])
    sequence, first_row, position, rows = stretches[stretch]
    sharing = q.shape[1] // (dim * shape[_KV_HEADS])  # query heads to a key head
    offset += kv_head * shape[_HEAD_BYTES]
    queries, mixes = stack(_QUERY_VALUES, np.float32), stack(_QUERY_VALUES, np.float32)
    scores = stack(_SCORES, np.float32)
    tops, totals = stack(_QUERIES, np.float32), stack(_QUERIES, np.float32)
    query_rows, columns = stack(_QUERIES, np.int64), stack(_QUERIES, np.int64)

    for first in range(0, rows * sharing, _QUERIES):
        count = min(_QUERIES, rows * sharing - first)
        for i in range(count):
            row, head = divmod(first + i, sharing)
            query_rows[i], columns[i] = row, (kv_head * sharing + head) * dim
            _scale(q[first_row + row][columns[i] :], scale, queries[i * dim : (i + 1) * dim])
            tops[i], totals[i] = -np.inf, 0
        clear(mixes[: count * padded])
        length = position + query_rows[count - 1] + 1
        last_page = ceil_div(length, PAGE_TOKENS) - 1
        for page in range(_first_key(shape, position + query_rows[0]) // PAGE_TOKENS, last_page + 1):
            keys = pages[sequence, page] + offset
            next_keys = pages[sequence, min(page + 1, last_page)] + offset
            values = keys + dim * PAGE_TOKENS * size
            clear(scores[: count * PAGE_TOKENS])
            a, b = address_of(queries), address_of(scores)
            call(shape[_ROUTINE], (a, 4 * dim, count, keys, dim, PAGE_TOKENS // LANES, b, values))
            for i in range(count):
                distance = position + query_rows[i] - page * PAGE_TOKENS
                hidden = max(0, _first_key(shape, position + query_rows[i]) - page * PAGE_TOKENS)
                own = scores[i * PAGE_TOKENS : (i + 1) * PAGE_TOKENS]
                mix = mixes[i * padded : (i + 1) * padded]
                if len(profiles):
                    head_features = features[first_row + query_rows[i]][columns[i] // dim * len(profiles) :]
                    _add_relative(own, head_features, profiles, distance)
                tops[i], totals[i] = _weigh(own, hidden, distance + 1, tops[i], totals[i], mix)
            depth, c = min(PAGE_TOKENS, length - page * PAGE_TOKENS), address_of(mixes)
            call(shape[_ROUTINE], (b, 4 * PAGE_TOKENS, count, values, depth, padded // LANES, c, next_keys))
        for i in range(count):
            result = out[first_row + query_rows[i]][columns[i] : columns[i] + dim]
            _scale(mixes[i * padded :], np.float32(1) / totals[i], result)


@kernel
def _attend(
    board: Ints,
    shape: Ints,
    stretches: IntRows,
    pages: IntRows,
    offset: int,
    q: Rows,
    k: Rows,
    v: Rows,
    scale: Float32,
    features: Rows,
    profiles: Rows,
    out: Rows,
) -> None:
    tasks = len(stretches) * shape[_KV_HEADS]
    spread(board, tasks, _remember(shape, stretches, pages, offset, k, v))
    spread(board, tasks, _attend_some(shape, stretches, pages, offset, q, scale, features, profiles, out))
