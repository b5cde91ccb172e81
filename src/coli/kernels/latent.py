"""Latent attention: all heads share one row of state a token, which is their key and, in part, their value.

Sixteen heads are the lanes of a vector, so both products are matrix products even for a lone token, and no
sum crosses lanes. A query walks its keys in order, a fixed number at a time, alone or in any batch.
"""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from numba import types
from numpy.typing import NDArray

from coli.kernels.attention import PAGE_TOKENS, Places, clear, write_row
from coli.kernels.blocks import lane_product
from coli.kernels.isa import LANES, NATIVE, Generic
from coli.kernels.jit import Bytes, Float32, Floats, IntRows, Ints, Rows, helper, kernel
from coli.kernels.native import address_of, call, stack, view
from coli.kernels.team import ceil_div, spread, task, team
from coli.kernels.vector import exp, load, maximum, splat, store

MAX_WIDTH = 1024
KEYS = 48  # at a time: a multiple of every block of rows
LANE_VALUES, KEY_VALUES, SCORES = MAX_WIDTH * LANES, KEYS * MAX_WIDTH, KEYS * LANES
ROUTINE, WIDTH, VALUE_BYTES, OFFSET, TOKENS = range(5)

HeadRows: TypeAlias = Annotated[NDArray[np.float32], types.float32[:, :, ::1]]
Positions: TypeAlias = Annotated[NDArray[np.int32], types.int32[:, ::1]]
Selection: TypeAlias = Positions | None  # for each row some positions, ascending; or all of them


@dataclass(frozen=True)
class TokenRows:
    """A row of float16 or float32 state for each token, `offset` bytes into the pages.

    Or one for every so many `tokens`, kept in the page of their last. `Places.entries` numbers those.
    """

    width: int
    value_bytes: int
    offset: int
    isa: type[Generic] = NATIVE
    tokens: int = 1

    @property
    def page_bytes(self) -> int:
        return -(-PAGE_TOKENS // self.tokens) * self.width * self.value_bytes

    def fields(self, places: Places, shape: tuple[int, ...]) -> Ints:
        """What kernels need to know, if rows of this shape fit the state."""
        fits = shape[0] == len(places.rows) and shape[-1] == self.width <= MAX_WIDTH
        if not (fits and 0 <= self.offset <= places.table.page_bytes - self.page_bytes):
            raise ValueError(f"rows {shape} or pages of {places.table.page_bytes} bytes don't fit {self}")
        return np.array(
            [lane_product(self.isa).address, self.width, self.value_bytes, self.offset, self.tokens]
        )

    def write(self, places: Places, x: Rows) -> None:
        _write.run(self.fields(places, x.shape), places.table.pages, places.rows, x)


class Window(NamedTuple):
    """Keys outside the pages, of which each query sees a stretch before any others."""

    keys: NDArray[Any]  # [n, width], of the state's type
    stretches: IntRows  # for each query, the first and how many
    sinks: Floats  # for each head, one more score, which has no value


def latent_attention(
    q: HeadRows,
    state: TokenRows,
    places: Places,
    selection: Selection,
    values: int,
    scale: float,
    window: Window | None = None,
) -> Rows:
    """For queries [rows, heads, width], weighted means of the state's first `values`, head after head.

    A row attends to all positions up to its own while they are no more than a selection holds.
    """
    return _attention(
        q, state.fields(places, q.shape), places.table.pages, places.rows, selection, values, scale, window
    )


def window_attention(q: HeadRows, window: Window, scale: float) -> Rows:
    """The same without any pages."""
    fields = np.array([lane_product(NATIVE).address, q.shape[2], window.keys.itemsize, 0, 1])
    nowhere = np.tile(np.array([0, -1]), (len(q), 1))
    return _attention(q, fields, np.zeros((1, 1), np.int64), nowhere, None, q.shape[2], scale, window)


def _attention(
    q: HeadRows,
    fields: Ints,
    pages: IntRows,
    places: IntRows,
    selection: Selection,
    values: int,
    scale: float,
    window: Window | None,
) -> Rows:
    count, heads, width = q.shape
    if selection is None:
        selection = np.empty((count, 0), np.int32)
    if len(selection) != count or not 0 < values <= width <= MAX_WIDTH:
        raise ValueError(f"a selection {selection.shape} or {values} values don't fit queries {q.shape}")
    recent, stretches, sinks = np.empty(0, np.uint8), np.zeros((count, 2), np.int64), np.empty(0, np.float32)
    if window:
        keys, stretches, sinks = window
        inside = stretches.min() >= 0 and stretches.sum(axis=1).max() <= len(keys)
        found = keys.shape[1], keys.itemsize, stretches.shape, len(sinks)
        if not inside or found != (width, fields[VALUE_BYTES], (count, 2), heads):
            raise ValueError(f"a window over {keys.shape} doesn't fit queries {q.shape}")
        recent = keys.reshape(-1).view(np.uint8)
    out = np.empty((count, heads, values), np.float32)
    _attend.run(team.board(), fields, pages, places, selection, recent, stretches, sinks, q, scale, out)
    return out.reshape(count, -1)


@helper
def _address(state: Ints, pages: Ints, entry: int) -> int:
    position, slot = entry, entry % PAGE_TOKENS
    if state[TOKENS] > 1:
        position = (entry + 1) * state[TOKENS] - 1
        slot = position % PAGE_TOKENS // state[TOKENS]
    return pages[position // PAGE_TOKENS] + state[OFFSET] + slot * state[WIDTH] * state[VALUE_BYTES]


@kernel
def _write(state: Ints, pages: IntRows, places: IntRows, x: Rows) -> None:
    for row in range(len(x)):
        address = _address(state, pages[places[row, 0]], places[row, 1])
        write_row(address, state[VALUE_BYTES], x[row], state[WIDTH])


@helper
def fetch(state: Ints, pages: Ints, position: int, keys: Floats, index: int) -> None:
    """Put a position's state, as floats, in row `index` of `keys`."""
    _fetch_from(state, _address(state, pages, position), keys, index)


@helper
def _fetch_from(state: Ints, address: int, keys: Floats, index: int) -> None:
    width = state[WIDTH]
    key = keys[index * width : (index + 1) * width]
    for i in range(0, width, LANES):
        if state[VALUE_BYTES] == 2:
            store(key, i, load(view(address, width, np.uint16), i))
        else:
            store(key, i, load(view(address, width, np.float32), i))


@helper
def heads_to_lanes(q: Rows, scale: float, lanes: Floats) -> None:
    """Up to 16 heads [heads, width], scaled, as [width, 16]."""
    clear(lanes[: q.shape[1] * LANES])
    for head in range(min(LANES, len(q))):
        for i in range(q.shape[1]):
            lanes[i * LANES + head] = q[head, i] * scale


@helper
def score(state: Ints, keys: Floats, count: int, lanes: Floats, scores: Floats) -> None:
    """scores[key, head] = keys[key] · lanes[:, head]."""
    width = state[WIDTH]
    clear(scores[: count * LANES])
    call(
        state[ROUTINE], (address_of(keys), 4 * width, 4, count, address_of(lanes), width, address_of(scores))
    )


@task
def _attend_some(
    index: int,
    state: Ints,
    pages: IntRows,
    places: IntRows,
    selection: Positions,
    recent: Bytes,
    stretches: IntRows,
    sinks: Floats,
    q: HeadRows,
    scale: float,
    out: HeadRows,
) -> None:
    row, group = divmod(index, ceil_div(q.shape[1], LANES))
    row = len(q) - 1 - row  # the longest walks start first
    own_pages, position, values = pages[places[row, 0]], places[row, 1], out.shape[2]
    queries, mixes = stack(LANE_VALUES, np.float32), stack(LANE_VALUES, np.float32)[: values * LANES]
    keys, scores = stack(KEY_VALUES, np.float32), stack(SCORES, np.float32)
    heads_to_lanes(q[row][group * LANES :], scale, queries)
    clear(mixes)
    sparse = 0 < selection.shape[1] <= position
    by_key, near = state[WIDTH] * state[VALUE_BYTES], stretches[row, 1]
    window = address_of(recent) + stretches[row, 0] * by_key
    length, top, total = near + (selection.shape[1] if sparse else position + 1), splat(-np.inf), splat(0)
    if len(sinks):
        top, total = load(sinks, group * LANES), splat(1)

    for first in range(0, length, KEYS):
        count = min(KEYS, length - first)
        for i in range(count):
            far = first + i - near
            if first + i < near:
                address = window + (first + i) * by_key
            else:
                address = _address(
                    state, own_pages, min(max(selection[row, far], 0), position) if sparse else far
                )
            _fetch_from(state, address, keys, i)
        score(state, keys, count, queries, scores)
        earlier_top = top
        for i in range(count):
            top = maximum(top, load(scores, i * LANES))
        fade = exp(earlier_top - top)
        total = total * fade
        for i in range(0, len(mixes), LANES):
            store(mixes, i, load(mixes, i) * fade)
        for i in range(0, count * LANES, LANES):
            weight = exp(load(scores, i) - top)
            store(scores, i, weight)
            total += weight
        call(
            state[ROUTINE],
            (address_of(keys), 4, 4 * state[WIDTH], values, address_of(scores), count, address_of(mixes)),
        )

    for i in range(0, len(mixes), LANES):
        store(mixes, i, load(mixes, i) / total)
    for head in range(min(LANES, q.shape[1] - group * LANES)):
        for i in range(values):
            out[row, group * LANES + head, i] = mixes[i * LANES + head]


@kernel
def _attend(
    board: Ints,
    state: Ints,
    pages: IntRows,
    places: IntRows,
    selection: Positions,
    recent: Bytes,
    stretches: IntRows,
    sinks: Floats,
    q: HeadRows,
    scale: Float32,
    out: HeadRows,
) -> None:
    tasks = len(q) * ceil_div(q.shape[1], LANES)
    spread(
        board, tasks, _attend_some(state, pages, places, selection, recent, stretches, sinks, q, scale, out)
    )
