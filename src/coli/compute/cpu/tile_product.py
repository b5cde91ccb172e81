"""The generator of products of tiles and rows, in register blocks, for any encoding and instruction set.

A block's shape decides only how many outputs are worked on at once. Each output sees the same
operations in the same order in all of them.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from llvmlite import ir

from coli.compute.cpu import panels
from coli.compute.cpu.group_products import Cells, FloatProduct, IntegerProduct
from coli.compute.cpu.isa import CACHE_LINE, FLOATS, LANES, NATIVE, Avx2, Generic, i64
from coli.compute.cpu.jit import TARGET, routine
from coli.compute.cpu.short_sums import ShortSums
from coli.compute.cpu.unpacking import finished
from coli.compute.encodings import Encoding

# Bytes: enough to hide the latency of memory from a lone row. Zen 2 measures best with less.
READ_AHEAD = 832 if TARGET[1] == "znver2" else 3072
KEPT, PASSING = 3, 0  # how long the CPU's caches should hold what is fetched
# A lone row needs its weights once. On Zen the hint spares the interpreter's lines; elsewhere it is untried.
READ_ONCE = PASSING if TARGET[1].startswith("znver") else KEPT


class _TileProduct:
    """Emits out[row, 16 * tile + lane] = weights[tile, lane] · inputs[row]."""

    def __init__(self, isa: Generic, encoding: Encoding, groups: ir.Value) -> None:
        self.isa, self.b, self.encoding, self.groups = isa, isa.b, encoding, groups
        self._group = (IntegerProduct if encoding.integer_inputs else FloatProduct)(isa, encoding)

    def block(self, tiles: list[ir.Value], inputs: list[ir.Value], ahead: ir.Value, locality: int) -> Cells:
        """The products [row][tile]. Meanwhile as many bytes are fetched from `ahead`."""
        isa, b, encoding = self.isa, self.b, self.encoding
        totals, size = (
            [[isa.variable(FLOATS(None)) for _ in tiles] for _ in inputs],
            len(tiles) * encoding.block_bytes,
        )
        with isa.loop(0, self.groups) as group:
            w = [isa.at(tile, group, encoding.block_bytes) for tile in tiles]
            x = [isa.at(row, group, encoding.input_bytes) for row in inputs]
            sums = self._group.emit(w, x, partial(self._fetch, isa.at(ahead, group, size), size, locality))
            for row_totals, row_sums in zip(totals, sums, strict=True):
                for total, value in zip(row_totals, row_sums, strict=True):
                    b.store(b.fadd(b.load(total), value), total)
        return [[b.load(total) for total in row] for row in totals]

    def _fetch(self, upcoming: ir.Value, size: int, locality: int, step: ir.Value, steps: int) -> None:
        for offset in range(0, size // steps, CACHE_LINE):
            self.isa.prefetch(self.isa.at(self.isa.at(upcoming, step, size // steps), offset), locality)


def tile_product(encoding: Encoding, instructions: type[Generic] = NATIVE) -> Any:
    """The routine (weights, tiles, groups, addresses of quantised rows, rows, out, its stride, factor)."""

    def emit(
        b: ir.IRBuilder,
        weights: ir.Value,
        tiles: ir.Value,
        groups: ir.Value,
        addresses: ir.Value,
        rows: ir.Value,
        out: ir.Value,
        out_stride: ir.Value,
        factor: ir.Value,
    ) -> None:
        isa = instructions(b)
        product = _TileProduct(isa, encoding, groups)
        tile_bytes = b.mul(groups, i64(encoding.block_bytes))

        def block(
            indices: list[ir.Value], first_row: ir.Value, count: int, distance: Any, locality: int
        ) -> None:
            row_indices = [isa.at(first_row, row) for row in range(count)]
            inputs = [isa.load(isa.at(addresses, row, 8), i64) for row in row_indices]
            starts = [isa.at(weights, tile, tile_bytes) for tile in indices]
            results = product.block(starts, inputs, isa.at(starts[0], distance), locality)
            for row, values in zip(row_indices, results, strict=True):
                for tile, value in zip(indices, values, strict=True):
                    address = isa.at(isa.at(out, row, out_stride), tile, 4 * LANES)
                    isa.store(address, finished(isa, encoding, value, factor))

        if panels.suits(encoding, instructions):
            many = b.icmp_signed(">=", rows, i64(isa.least_panel_rows))
            with b.if_then(many):
                kind = ShortSums if isinstance(isa, Avx2) else panels.PanelProduct
                kind(isa, encoding).emit(weights, tiles, groups, addresses, rows, out, out_stride)
            tiles = b.select(many, i64(0), tiles)
        with b.if_else(b.icmp_signed("==", rows, i64(1))) as (one_row, many_rows):
            with one_row, isa.loop(0, tiles) as tile:  # memory is the limit, and likes one straight stream
                block([tile], i64(0), 1, READ_AHEAD, READ_ONCE)
            with many_rows, isa.loop(0, tiles, isa.tiles) as first:
                last = b.sub(tiles, i64(1))  # a block that overhangs computes the last tile again
                indices = [isa.call("llvm.smin.i64", i64, isa.at(first, i), last) for i in range(isa.tiles)]
                next_block = b.mul(tile_bytes, i64(isa.tiles))
                isa.cover(rows, isa.rows, lambda row, count: block(indices, row, count, next_block, KEPT))

    return routine(f"tiles {replace(encoding, name='')} {instructions.name}", emit)
