"""The generator that moves the bits of rows into tiles, from a description of where each bit goes.

Words of 16 rows are transposed, which gives each row its lane. Within a lane, all the bits that move as far
from one word to another do so together, by a shift and a mask.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from coli.compute.cpu.isa import BYTES, CACHE_LINE, INTS, LANES, STREAMED, Generic, filled, i32, i64
from coli.compute.cpu.jit import Bytes, routine
from coli.compute.encodings import QUADS, TILE

# [numbers, bits]: which bit of a row's block each bit of each number is, the lowest first.
Positions = NDArray[np.int64]
ZERO, INVERTED = -1, 1 << 20  # in place of a position; added to one
Mend = Callable[[ir.IRBuilder, ir.Value], ir.Value]  # does to a vector of words what moving bits can't

_CHUNK = 16  # bytes of each row that are transposed together: the width within which any CPU shuffles fast
_AS_STORED, _EVENS_FIRST = tuple(range(_CHUNK)), (0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15)
_CHUNK_COST = 16  # in shifts and masks
_WRITE_AHEAD = 2048


def bits_at(byte: int, width: int, *runs: tuple[int, int], shift: int = 0) -> Positions:
    """Numbers of `width` bits from that byte on, in nested runs (count, stride in bits), outermost first."""
    starts = np.array(8 * byte + shift)
    for count, stride in runs:
        starts = np.add.outer(starts, stride * np.arange(count))
    return starts.reshape(-1, 1) + np.arange(width)


def packed_at(byte: int, width: int, count: int = 1) -> Positions:
    return bits_at(byte, width, (count, width))


def in_quads(codes: Positions) -> Positions:
    """The words of a lane that holds these codes."""
    bits = codes.shape[1]
    run = QUADS[bits]
    quads = codes.reshape(-1, 4, 2, bits).swapaxes(1, 2).reshape(-1, len(run), 4, bits)
    words = np.empty((len(quads), len(run) * bits // 8, 4, 8), np.int64)
    for quad, fields in enumerate(run):
        for vector, shift, width, low in fields:
            words[:, vector, :, shift : shift + width] = quads[:, quad, :, low : low + width]
    return words.reshape(-1, 32)


class Vector(NamedTuple):
    """What each lane of a vector takes from its row: 8, 16 or 32 bits."""

    start: int
    positions: tuple[int, ...]
    mend: Mend | None = None

    @property
    def stop(self) -> int:
        return self.start + LANES * len(self.positions) // 8


def vectors_from(start: int, lanes: Positions, mend: Mend | None = None) -> list[Vector]:
    size = LANES * lanes.shape[1] // 8
    return [Vector(start + n * size, tuple(lane), mend) for n, lane in enumerate(lanes.tolist())]


class Moves(NamedTuple):
    """How a block of each of 16 rows becomes vectors in `target_bytes` of a tile."""

    source_bytes: int
    target_bytes: int
    vectors: tuple[Vector, ...]
    shared: bool = False  # whether several blocks of a tile may take the same one of a row

    def times(self, count: int) -> "Moves":
        """For so many blocks that follow each other."""
        vectors = [
            Vector(
                start + n * self.target_bytes,
                tuple(bit if bit == ZERO else bit + 8 * n * self.source_bytes for bit in positions),
                mend,
            )
            for n in range(count)
            for start, positions, mend in self.vectors
        ]
        return Moves(count * self.source_bytes, count * self.target_bytes, tuple(vectors))


class Transposer:
    """Fills tiles from one or two arrays of rows, each with its `Moves`."""

    def __init__(self, *moves: Moves) -> None:
        self.moves = moves

    def __call__(self, sources: Sequence[Bytes], blocks: int, out: Bytes, sharing: int = 1) -> None:
        """`sources` are [rows, bytes], whose rows may lie apart, and what they lack of whole tiles is zero.

        A tile has so many `blocks`, of which `sharing` take one that is shared. This runs on the calling
        thread, without the GIL, and copies only what needs padding.
        """
        (whole, rest), tile_bytes = divmod(len(sources[0]), TILE), blocks * self.moves[0].target_bytes
        if (
            out.nbytes != (whole + bool(rest)) * tile_bytes
            or not out.flags.carray
            or out.ctypes.data % STREAMED
        ):
            raise ValueError(
                f"the tiles of {len(sources[0])} rows can't be written to these {out.nbytes} bytes"
            )
        if whole and rest:
            self([rows[:-rest] for rows in sources], blocks, out[:-tile_bytes], sharing)
            return self([rows[-rest:] for rows in sources], blocks, out[-tile_bytes:], sharing)
        tiles, arrays, places = whole + bool(rest), [], [0] * 4
        for number, (rows, moves) in enumerate(zip(sources, self.moves, strict=True)):
            length = (-(-blocks // sharing) if moves.shared else blocks) * moves.source_bytes
            arrays.append(_padded(rows, tiles * TILE, length))
            places[2 * number : 2 * number + 2] = arrays[-1].ctypes.data, arrays[-1].strides[0]
        self.routine.ctypes(tiles, blocks, sharing, out.ctypes.data, *places)

    @cached_property
    def routine(self) -> Any:
        def emit(
            b: ir.IRBuilder,
            tiles: ir.Value,
            blocks: ir.Value,
            sharing: ir.Value,
            out: ir.Value,
            first: ir.Value,
            first_stride: ir.Value,
            second: ir.Value,
            second_stride: ir.Value,
        ) -> None:
            isa, places = Generic(b), ((first, first_stride), (second, second_stride))
            with isa.loop(0, tiles) as tile:
                target = isa.at(out, b.mul(tile, blocks), self.moves[0].target_bytes)
                for moves, (start, stride) in zip(self.moves, places, strict=False):
                    rows = isa.at(start, b.mul(tile, i64(TILE)), stride)
                    _move_tile(isa, moves, rows, stride, blocks, sharing, target, len(self.moves) == 1)
            b.fence("seq_cst")  # or another thread might not see what was streamed

        sizes = [moves._replace(vectors=()) for moves in self.moves]
        vectors = [(*v[:2], v.mend and v.mend.__name__) for moves in self.moves for v in moves.vectors]
        return routine(f"transpose {sizes} {vectors}", emit)


def _padded(array: Bytes, rows: int, length: int) -> Bytes:
    if array.shape == (rows, length) and array.strides[1] == 1:
        return array
    whole = np.zeros((rows, length), np.uint8)
    whole[: len(array), : array.shape[1]] = array
    return whole


def _move_tile(
    isa: Generic,
    moves: Moves,
    rows: ir.Value,
    stride: ir.Value,
    blocks: ir.Value,
    sharing: ir.Value,
    out: ir.Value,
    alone: bool,
) -> None:
    """If these moves `alone` fill the tile, its cache lines needn't be read first."""
    b = isa.b

    def step(first: ir.Value, count: int) -> None:
        own, target = moves.times(count), isa.at(out, first, moves.target_bytes)
        block = b.udiv(first, sharing) if moves.shared else first
        reader = _Reader(isa, own, isa.at(rows, block, moves.source_bytes), stride)
        # Sixteen short rows at once defeat the CPU's own prefetching, so the next tile is fetched in order.
        passed = b.trunc(b.mul(block, i64(TILE)), i32), b.trunc(blocks, i32)
        row, column = b.zext(b.udiv(*passed), i64), b.zext(b.urem(*passed), i64)
        ahead = isa.at(isa.at(rows, isa.at(row, TILE), stride), column, moves.source_bytes)
        shares = np.array_split(np.arange(0, TILE * own.source_bytes, CACHE_LINE), len(own.vectors))
        for vector, lines in zip(own.vectors, shares, strict=True):
            for line in lines.tolist():
                isa.prefetch(isa.at(ahead, line), 2)
            if alone:
                isa.stream(isa.at(target, vector.start), reader.lanes(vector))
            else:
                isa.prefetch(isa.at(target, vector.start + _WRITE_AHEAD))
                isa.store(isa.at(target, vector.start), reader.lanes(vector))

    together = 1 if moves.shared else -(-_CHUNK // moves.source_bytes)
    isa.cover(blocks, sorted({together, 1}, reverse=True), step)


class _Cut(NamedTuple):
    """A way to cut a block of `size` bytes into chunks, and to order their bytes before the transposition."""

    size: int
    phase: int = 0
    order: tuple[int, ...] = _AS_STORED

    @property
    def chunk_bytes(self) -> int:
        return next(width for width in (_CHUNK, 4, 1) if width <= self.size)

    def locate(self, positions: Positions) -> tuple[Positions, Positions]:
        """Where the chunk of each bit starts, and which bit of the chunk it is."""
        byte, bit = np.divmod(positions % INVERTED, 8)
        starts = np.clip(byte - (byte - self.phase) % self.chunk_bytes, 0, self.size - self.chunk_bytes)
        return starts, 8 * np.argsort(self.order)[byte - starts] + bit

    def terms(self, vector: Vector) -> dict[tuple[int, int, int], int]:
        """The mask of the bits that come from each (chunk, word) by each shift to the left."""
        positions, masks = np.array(vector.positions), defaultdict[tuple[int, int, int], int](int)
        (targets,) = np.nonzero(positions != ZERO)
        for target, chunk, bit in np.stack([targets, *self.locate(positions[targets])], 1).tolist():
            masks[chunk, bit // 32, target - bit % 32] |= 1 << target
        return masks

    def cost(self, vectors: Sequence[Vector]) -> int:
        terms = [term for vector in vectors for term in self.terms(vector)]
        return len(terms) + (_CHUNK_COST + 2 * (self.order != _AS_STORED)) * len({term[0] for term in terms})


class _Reader:
    """Emits the loads of a block of 16 rows, each as late as it can be."""

    def __init__(self, isa: Generic, moves: Moves, address: ir.Value, stride: ir.Value) -> None:
        self.isa, self.b, size = isa, isa.b, moves.source_bytes
        cuts = [_Cut(size, phase, order) for order in (_AS_STORED, _EVENS_FIRST) for phase in range(_CHUNK)]
        self._cut = min(cuts, key=lambda cut: cut.cost(moves.vectors)) if size >= _CHUNK else _Cut(size)
        self._rows = [isa.at(address, row, stride) for row in range(LANES)]
        self._words = cache(self._transposed if size >= _CHUNK else self._gathered)

    def lanes(self, vector: Vector) -> ir.Value:
        b, parts = self.b, []
        for (chunk, word, shift), mask in self._cut.terms(vector).items():
            moved = (b.shl if shift > 0 else b.lshr)(self._words(chunk)[word], filled(INTS, abs(shift)))
            parts.append(b.and_(moved, filled(INTS, mask)))
        inverted = sum(1 << bit for bit, position in enumerate(vector.positions) if position >= INVERTED)
        words = b.xor(reduce(b.or_, parts), filled(INTS, inverted))
        words = vector.mend(b, words) if vector.mend else words
        return b.trunc(words, ir.VectorType(ir.IntType(len(vector.positions)), LANES))

    def _gathered(self, start: int) -> list[ir.Value]:
        kind = ir.IntType(8 * self._cut.chunk_bytes)
        vector = ir.VectorType(kind, LANES)(None)
        for lane, row in enumerate(self._rows):
            vector = self.b.insert_element(vector, self.isa.load(self.isa.at(row, start), kind), i32(lane))
        return [self.b.zext(vector, INTS)]

    def _transposed(self, start: int) -> list[ir.Value]:
        isa, order = self.isa, [row + byte for row in range(0, 4 * LANES, _CHUNK) for byte in self._cut.order]

        def every_fourth_row(first: int) -> ir.Value:
            a, b, c, d = (isa.load(isa.at(row, start), ir.VectorType(i32, 4)) for row in self._rows[first::4])
            words = isa.pick(isa.pick(a, range(8), b), range(LANES), isa.pick(c, range(8), d))
            return self.b.bitcast(isa.pick(self.b.bitcast(words, BYTES), order), INTS)

        def mixed(left: ir.Value, right: ir.Value, *lanes: int) -> ir.Value:
            return isa.pick(left, [four + lane for four in range(0, LANES, 4) for lane in lanes], right)

        a, b, c, d = map(every_fourth_row, range(4))
        pairs = [
            [mixed(*two, n, LANES + n, n + 1, LANES + n + 1) for two in ((a, b), (c, d))] for n in (0, 2)
        ]
        return [
            mixed(left, right, n, n + 1, LANES + n, LANES + n + 1) for left, right in pairs for n in (0, 2)
        ]
