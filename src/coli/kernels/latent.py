"""Latent attention: all heads share one row of state a token, which is their key and, in part, their value.

Sixteen heads are the lanes of a vector, so both products are matrix products even for a lone token, and no
sum crosses lanes. A query walks its keys in order, a fixed number at a time, alone or in any batch.
"""

from dataclasses import dataclass
from typing import Annotated, TypeAlias

import numpy as np
from numba import types
from numpy.typing import NDArray

from coli.kernels.attention import PAGE_TOKENS, Places, clear, write_row
from coli.kernels.blocks import lane_product
from coli.kernels.isa import LANES, NATIVE, Generic
from coli.kernels.jit import Float32, Floats, IntRows, Ints, Rows, helper, kernel
from coli.kernels.native import address_of, call, stack, view
from coli.kernels.team import ceil_div, spread, task, team
from coli.kernels.vector import exp, load, maximum, splat, store

MAX_WIDTH = 1024
KEYS = 48  # at a time: a multiple of every block of rows
LANE_VALUES, KEY_VALUES, SCORES = MAX_WIDTH * LANES, KEYS * MAX_WIDTH, KEYS * LANES
ROUTINE, WIDTH, VALUE_BYTES, OFFSET = range(4)

HeadRows: TypeAlias = Annotated[NDArray[np.float32], types.float32[:, :, ::1]]
Positions: TypeAlias = Annotated[NDArray[np.int32], types.int32[:, ::1]]
Selection: TypeAlias = Positions | None  # for each row some positions, ascending; or all of them


@dataclass(frozen=True)
class TokenRows:
    """A row of float16 or float32 state for each token, `offset` bytes into the pages."""

    width: int
    value_bytes: int
    offset: int
    isa: type[Generic] = NATIVE

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.width * self.value_bytes

    def fields(self, places: Places, shape: tuple[int, ...]) -> Ints:
        """What kernels need to know, if rows of this shape fit the state."""
        fits = shape[0] == len(places.rows) and shape[-1] == self.width <= MAX_WIDTH
        if not (fits and 0 <= self.offset <= places.table.page_bytes - self.page_bytes):
            raise ValueError(f"rows {shape} or pages of {places.table.page_bytes} bytes don't fit {self}")
        return np.array([lane_product(self.isa).address, self.width, self.value_bytes, self.offset])

    def write(self, places: Places, x: Rows) -> None:
        _write.run(self.fields(places, x.shape), places.table.pages, places.rows, x)


def latent_attention(
    q: HeadRows, state: TokenRows, places: Places, selection: Selection, values: int, scale: float
) -> Rows:
    """For queries [rows, heads, width], weighted means of the state's first `values`, head after head.

    A row attends to all positions up to its own while they are no more than a selection holds.
    """
    fields, (count, heads, width) = state.fields(places, q.shape), q.shape
    if selection is None:
        selection = np.empty((count, 0), np.int32)
    if len(selection) != count or not 0 < values <= width:
        raise ValueError(f"a selection {selection.shape} or {values} values don't fit queries {q.shape}")
    out = np.empty((count, heads, values), np.float32)
    _attend.run(team.board(), fields, places.table.pages, places.rows, selection, q, scale, out)
    return out.reshape(count, -1)


@helper
def _address(state: Ints, pages: Ints, position: int) -> int:
    slot = position % PAGE_TOKENS
    return pages[position // PAGE_TOKENS] + state[OFFSET] + slot * state[WIDTH] * state[VALUE_BYTES]


@kernel
def _write(state: Ints, pages: IntRows, places: IntRows, x: Rows) -> None:
    for row in range(len(x)):
        address = _address(state, pages[places[row, 0]], places[row, 1])
        write_row(address, state[VALUE_BYTES], x[row], state[WIDTH])


@helper
def fetch(state: Ints, pages: Ints, position: int, keys: Floats, index: int) -> None:
    """Put a position's state, as floats, in row `index` of `keys`."""
    address, width = _address(state, pages, position), state[WIDTH]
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
    length, top, total = selection.shape[1] if sparse else position + 1, splat(-np.inf), splat(0)

    for first in range(0, length, KEYS):
        count = min(KEYS, length - first)
        for i in range(count):
            seen = min(max(selection[row, first + i], 0), position) if sparse else first + i
            fetch(state, own_pages, seen, keys, i)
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
        by_key = 4 * state[WIDTH]
        call(
            state[ROUTINE],
            (address_of(keys), 4, by_key, values, address_of(scores), count, address_of(mixes)),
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
    q: HeadRows,
    scale: Float32,
    out: HeadRows,
) -> None:
    tasks = len(q) * ceil_div(q.shape[1], LANES)
    spread(board, tasks, _attend_some(state, pages, places, selection, q, scale, out))
