"""Products for many rows, on CPUs whose registers hold too few of them to make unpacking worth its while.

A stretch of a tile is unpacked once, into a panel that stays in the first cache, and all rows pass over it.
The sums go on from stretch to stretch, so each output sees the operations of `blocks.py`, in their order.
"""

from llvmlite import ir

from coli.kernels.encodings import Encoding
from coli.kernels.isa import BYTES, CACHE_LINE, FLOATS, INTS, LANES, Generic, f32, filled, i32, i64
from coli.kernels.unpacking import Unpacker

MOST_ROWS = 64
_GROUPS = 8  # in a stretch
_VECTOR = 4 * LANES


def suits(encoding: Encoding, instructions: type[Generic]) -> bool:
    return encoding.integer_inputs and encoding.group == 64 and instructions.wants_panels(encoding.levels)


class PanelProduct:
    def __init__(self, isa: Generic, encoding: Encoding) -> None:
        self.isa, self.b, self.encoding, self._unpacker = isa, isa.b, encoding, Unpacker(isa, encoding)
        self._pair_bytes = isa.pair_vectors * _VECTOR
        self._group_bytes = 8 * self._pair_bytes + _VECTOR  # eight pairs of quads, and the scales
        self._panel = isa.scratch(_GROUPS * self._group_bytes)
        self._row_bytes = _GROUPS * encoding.input_bytes
        self._inputs = isa.scratch(MOST_ROWS * self._row_bytes)

    def emit(
        self,
        weights: ir.Value,
        tiles: ir.Value,
        groups: ir.Value,
        addresses: ir.Value,
        rows: ir.Value,
        out: ir.Value,
        out_stride: ir.Value,
    ) -> None:
        isa, b, size = self.isa, self.b, self.encoding.block_bytes
        with isa.loop(0, rows) as row, isa.loop(0, tiles) as tile:
            isa.store(isa.at(isa.at(out, row, out_stride), tile, _VECTOR), FLOATS(None))
        with isa.loop(0, groups, _GROUPS) as first:
            count = isa.call("llvm.smin.i64", i64, b.sub(groups, first), i64(_GROUPS))
            self._gather(addresses, rows, first, count)
            with isa.loop(0, tiles) as tile:
                stretch = isa.at(weights, isa.at(first, tile, groups), size)
                is_last = b.icmp_signed("==", isa.at(tile, 1), tiles)
                ahead = b.select(
                    is_last, isa.at(weights, isa.at(first, _GROUPS), size), isa.at(stretch, groups, size)
                )
                self._unpack(stretch, count)
                target = isa.at(out, tile, _VECTOR)
                isa.cover(
                    rows, isa.panel_rows, lambda row, n: self._block(row, n, count, target, out_stride, ahead)
                )

    def _gather(self, addresses: ir.Value, rows: ir.Value, first: ir.Value, count: ir.Value) -> None:
        isa, size = self.isa, self.encoding.input_bytes
        with isa.loop(0, rows) as row, isa.loop(0, count) as group:
            source = isa.at(isa.load(isa.at(addresses, row, 8), i64), isa.at(first, group), size)
            target = isa.at(isa.at(self._inputs, row, self._row_bytes), group, size)
            isa.store(target, self.b.add(isa.load(source, BYTES), filled(BYTES, isa.panel_input_bias)))
            isa.store(isa.at(target, _VECTOR), isa.load(isa.at(source, _VECTOR), f32))

    def _unpack(self, stretch: ir.Value, count: ir.Value) -> None:
        isa, pair = self.isa, list[ir.Value]()
        with isa.loop(0, count) as group:
            block = isa.at(stretch, group, self.encoding.block_bytes)
            target = isa.at(self._panel, group, self._group_bytes)
            for quad, weights in self._unpacker.quads([block], 0):
                pair += weights
                if len(pair) == 2:
                    start = isa.at(target, self.b.lshr(quad, i64(1)), self._pair_bytes)
                    for number, vector in enumerate(isa.panel_pair(*pair)):
                        isa.store(isa.at(start, number, _VECTOR), vector)
                    pair = []
            isa.store(isa.at(target, 8 * self._pair_bytes), self._unpacker.scales(block))

    def _block(
        self, first: ir.Value, height: int, count: ir.Value, out: ir.Value, stride: ir.Value, ahead: ir.Value
    ) -> None:
        isa, b, encoding = self.isa, self.b, self.encoding
        rows = [isa.at(first, row) for row in range(height)]
        with isa.loop(0, count) as group:
            w = isa.at(self._panel, group, self._group_bytes)
            x = [
                isa.at(isa.at(self._inputs, row, self._row_bytes), group, encoding.input_bytes)
                for row in rows
            ]
            for line in range(height):  # the first few rows fetch the next stretch, a line each
                offset = isa.call(
                    "llvm.smin.i64", i64, b.mul(rows[line], i64(CACHE_LINE)), i64(encoding.block_bytes)
                )
                isa.prefetch(isa.at(isa.at(ahead, group, encoding.block_bytes), offset), 2)
            sums = [isa.variable(INTS(None)) for _ in rows]
            with isa.loop(0, 8) as pair:
                start = isa.at(w, pair, self._pair_bytes)
                weights = [isa.load(isa.at(start, n, _VECTOR), BYTES) for n in range(isa.pair_vectors)]
                for row, total in zip(x, sums, strict=True):
                    quads = (isa.load(isa.at(isa.at(row, pair, 8), at), i32) for at in (0, 4))
                    inputs = [b.bitcast(isa.splat(quad), BYTES) for quad in quads]
                    b.store(isa.panel_dots(b.load(total), weights, inputs), total)
            scales = isa.load(isa.at(w, 8 * self._pair_bytes), FLOATS)
            for number, row, total in zip(rows, x, sums, strict=True):
                scale = b.fmul(scales, isa.splat(isa.load(isa.at(row, _VECTOR), f32)))
                cell, term = isa.at(out, number, stride), b.fmul(b.sitofp(b.load(total), FLOATS), scale)
                isa.store(cell, b.fadd(isa.load(cell, FLOATS), term))
