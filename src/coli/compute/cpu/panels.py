"""Products for many rows, on CPUs whose registers hold too few of them to make unpacking worth its while.

A strip of a tile is unpacked once, into a panel that stays in the first cache, and all rows pass over it.
The sums go on from strip to strip, so each output sees the operations of `tile_product.py`, in their order.
"""

from llvmlite import ir

from coli.compute.cpu.isa import BYTES, CACHE_LINE, FLOATS, INTS, LANES, Dots, Generic, f32, i64
from coli.compute.cpu.unpacking import Unpacker
from coli.compute.encodings import Encoding

MOST_ROWS = 64
QUADS, VECTOR = 16, 4 * LANES  # of a group; in bytes
_GROUPS = 8  # in a strip
_GROUP_BYTES = (QUADS + 1) * VECTOR  # with the scales


def suits(encoding: Encoding, instructions: type[Generic]) -> bool:
    return encoding.integer_inputs and encoding.group == 64 and instructions.wants_panels(encoding.codebook)


class PanelProduct:
    bias = 0  # added to each weight
    input_bytes = VECTOR + 8  # of a group of inputs, as gathered: its values, its scale, and any more

    def __init__(self, isa: Generic, encoding: Encoding) -> None:
        self.isa, self.b, self.encoding, self._unpacker = isa, isa.b, encoding, Unpacker(isa, encoding)
        self._panel = isa.scratch(_GROUPS * _GROUP_BYTES)
        self._row_bytes = _GROUPS * self.input_bytes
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
            isa.store(isa.at(isa.at(out, row, out_stride), tile, VECTOR), FLOATS(None))
        with isa.loop(0, groups, _GROUPS) as first:
            count = isa.call("llvm.smin.i64", i64, b.sub(groups, first), i64(_GROUPS))
            self._gather(addresses, rows, first, count)
            with isa.loop(0, tiles) as tile:
                strip = isa.at(weights, isa.at(first, tile, groups), size)
                is_last = b.icmp_signed("==", isa.at(tile, 1), tiles)
                ahead = b.select(
                    is_last, isa.at(weights, isa.at(first, _GROUPS), size), isa.at(strip, groups, size)
                )
                self._unpack(strip, count)
                target = isa.at(out, tile, VECTOR)
                isa.cover(
                    rows, isa.panel_rows, lambda row, n: self._block(row, n, count, target, out_stride, ahead)
                )

    def _gather(self, addresses: ir.Value, rows: ir.Value, first: ir.Value, count: ir.Value) -> None:
        isa, size = self.isa, self.encoding.input_bytes
        with isa.loop(0, rows) as row, isa.loop(0, count) as group:
            source = isa.at(isa.load(isa.at(addresses, row, 8), i64), isa.at(first, group), size)
            target = isa.at(isa.at(self._inputs, row, self._row_bytes), group, self.input_bytes)
            self.keep(target, isa.load(source, BYTES))
            isa.store(isa.at(target, VECTOR), isa.load(isa.at(source, VECTOR), f32))

    def keep(self, target: ir.Value, values: ir.Value) -> None:
        self.isa.store(target, values)

    def add_dots(self, sums: list[ir.Value], weights: ir.Value, rows: list[ir.Value]) -> None:
        """Add a group's products to each row's variable."""
        isa, b = self.isa, self.b
        with isa.loop(0, QUADS) as quad:
            vector = isa.load(isa.at(weights, quad, VECTOR), BYTES)
            for row, total in zip(rows, sums, strict=True):
                b.store(isa.dot(b.load(total), vector, isa.quad(row, quad), Dots()), total)

    def _unpack(self, strip: ir.Value, count: ir.Value) -> None:
        isa = self.isa
        with isa.loop(0, count) as group:
            block = isa.at(strip, group, self.encoding.block_bytes)
            target = isa.at(self._panel, group, _GROUP_BYTES)
            for quad, (weights,) in self._unpacker.quads([block], self.bias):
                isa.store(isa.at(target, quad, VECTOR), weights)
            isa.store(isa.at(target, QUADS, VECTOR), self._unpacker.scales(block))

    def _block(
        self, first: ir.Value, height: int, count: ir.Value, out: ir.Value, stride: ir.Value, ahead: ir.Value
    ) -> None:
        isa, b, encoding = self.isa, self.b, self.encoding
        rows = [isa.at(first, row) for row in range(height)]
        cells = [isa.at(out, row, stride) for row in rows]
        totals = [isa.variable(isa.load(cell, FLOATS)) for cell in cells]
        with isa.loop(0, count) as group:
            w = isa.at(self._panel, group, _GROUP_BYTES)
            x = [isa.at(isa.at(self._inputs, row, self._row_bytes), group, self.input_bytes) for row in rows]
            for line in range(height):  # the first few rows fetch the next strip, a line each
                offset = isa.call(
                    "llvm.smin.i64", i64, b.mul(rows[line], i64(CACHE_LINE)), i64(encoding.block_bytes)
                )
                isa.prefetch(isa.at(isa.at(ahead, group, encoding.block_bytes), offset), 2)
            sums = [isa.variable(INTS(None)) for _ in rows]
            self.add_dots(sums, w, x)
            scales = isa.load(isa.at(w, QUADS, VECTOR), FLOATS)
            for row, own, total in zip(x, sums, totals, strict=True):
                scale = b.fmul(scales, isa.splat(isa.load(isa.at(row, VECTOR), f32)))
                b.store(b.fadd(b.load(total), b.fmul(b.sitofp(b.load(own), FLOATS), scale)), total)
        for cell, total in zip(cells, totals, strict=True):
            isa.store(cell, b.load(total))
