"""Products for many rows, where the registers hold too few of them to make unpacking worth its while.

A strip of some tiles is unpacked once, into panels that stay in the first cache, and all rows pass over them.
The sums go on from strip to strip, so each output sees the operations of `tile_product.py`, in their order.
"""

from collections.abc import Iterator
from functools import partial

from llvmlite import ir

from coli.compute.cpu.group_products import GroupProduct, IntegerProduct, fetch
from coli.compute.cpu.isa import BYTES, FLOATS, SHORTS, Generic, i64
from coli.compute.cpu.unpacking import VECTOR, Reader, Unpacker, in_units
from coli.compute.encodings import Encoding

MOST_ROWS = 64
STRIP = 512  # in columns
SECOND_CACHE = 2  # where the next strip waits


def least_rows(encoding: Encoding, instructions: type[Generic]) -> int | None:
    """From how many on they pay, if ever."""
    if not (encoding.integer_inputs and encoding.codebook):
        return None
    return 2 if encoding.grid else instructions.least_panel_rows


class Panel(Reader):
    """A group, unpacked: a vector for each quad, then the scales and each pair, then the same of minimums."""

    def __init__(self, isa: Generic, encoding: Encoding, least_quads: int = 2) -> None:
        super().__init__(isa, encoding, least_quads)
        self._pairs = encoding.group // encoding.sub_scales.group // 2 if encoding.sub_scales else 0
        self._scales, self._minimums = encoding.group // 4, encoding.group // 4 + 1 + self._pairs
        self.block_bytes = VECTOR * (self._minimums + (1 + self._pairs) * encoding.minimum)

    def fill(self, target: ir.Value, block: ir.Value, bias: int) -> None:
        isa, stored = self.isa, Unpacker(self.isa, self.encoding)
        for quad, (weights,) in stored.quads([block], bias):
            isa.store(isa.at(target, quad, VECTOR), weights)
        scales, minimums = stored.sub_scales(block)
        of_minimums = [stored.minimums(block), *minimums] if self.encoding.minimum else []
        for n, vector in enumerate([stored.scales(block), *scales, *of_minimums], self._scales):
            isa.store(isa.at(target, n, VECTOR), vector)

    def _vector(self, block: ir.Value, n: int, kind: ir.Type) -> ir.Value:
        return self.isa.load(self.isa.at(block, n, VECTOR), kind)

    def step(self, block: ir.Value, step: ir.Value, bias: int) -> Iterator[ir.Value]:
        start = self.isa.at(block, step, self.step_quads * VECTOR)
        return (self._vector(start, quad, BYTES) for quad in range(self.step_quads))

    def sub_scales(self, block: ir.Value) -> tuple[list[ir.Value], list[ir.Value]]:
        def after(first: int) -> list[ir.Value]:
            return [self._vector(block, first + 1 + n, SHORTS) for n in range(self._pairs)]

        return after(self._scales), after(self._minimums) if self.encoding.minimum else []

    def scales(self, block: ir.Value) -> ir.Value:
        return self._vector(block, self._scales, FLOATS)

    def minimums(self, block: ir.Value) -> ir.Value:
        return self._vector(block, self._minimums, FLOATS)


class PanelProduct:
    def __init__(self, isa: Generic, encoding: Encoding) -> None:
        self.isa, self.b, self.encoding, self._panel = isa, isa.b, encoding, Panel(isa, encoding)
        self.strip_groups, self.bias = STRIP // encoding.group, isa.dots(encoding.codebook).bias
        self.heights = isa.rows if encoding.sub_scales else isa.panel_rows  # those need more registers
        self.product: GroupProduct = IntegerProduct(isa, encoding, Panel)
        self._panels = [isa.scratch(self.strip_groups * self._panel.block_bytes) for _ in range(isa.tiles)]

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

        def start(tile: ir.Value, group: ir.Value) -> ir.Value:
            return isa.at(weights, isa.at(group, tile, groups), size)

        def block(first_row: ir.Value, height: int) -> None:
            own = [isa.at(first_row, row) for row in range(height)]
            cells = [[isa.at(isa.at(out, row, out_stride), tile, VECTOR) for tile in indices] for row in own]
            so_far = [[isa.load(cell, FLOATS) for cell in row] for row in cells]
            inputs = [self.inputs(addresses, row, first) for row in own]
            totals = self.product.over(count, self._panels, inputs, so_far, partial(self.fetch, ahead, own))
            complete = b.icmp_signed("==", b.add(first, count), groups)
            for row, row_totals in zip(cells, totals, strict=True):
                for cell, total in zip(row, row_totals, strict=True):
                    isa.store(cell, b.select(complete, in_units(isa, self.encoding, total), total))

        with isa.loop(0, rows) as row, isa.loop(0, tiles) as tile:
            isa.store(isa.at(isa.at(out, row, out_stride), tile, VECTOR), FLOATS(None))
        with isa.loop(0, groups, self.strip_groups) as first:
            count = isa.call("llvm.smin.i64", i64, b.sub(groups, first), i64(self.strip_groups))
            self.gather(addresses, rows, first, count)
            with isa.loop(0, tiles, isa.tiles) as tile:
                indices, following = isa.next_tiles(tile, tiles), isa.at(tile, isa.tiles)
                is_last = b.icmp_signed(">=", following, tiles)
                upcoming = b.select(
                    is_last, start(i64(0), isa.at(first, self.strip_groups)), start(following, first)
                )
                ahead = [isa.at(upcoming, b.mul(groups, i64(n)), size) for n in range(isa.tiles)]
                for index, panel in zip(indices, self._panels, strict=True):
                    with isa.loop(0, count) as group:
                        target = isa.at(panel, group, self._panel.block_bytes)
                        self._panel.fill(target, start(index, isa.at(first, group)), self.bias)
                isa.cover(rows, self.heights, block)

    def gather(self, addresses: ir.Value, rows: ir.Value, first: ir.Value, count: ir.Value) -> None:
        """Prepare the rows' inputs for a strip, if `product` doesn't take them as they are."""

    def inputs(self, addresses: ir.Value, row: ir.Value, first: ir.Value) -> ir.Value:
        """The address of a row's, in the strip that begins with that group."""
        return self.isa.at(
            self.isa.load(self.isa.at(addresses, row, 8), i64), first, self.encoding.input_bytes
        )

    def fetch(
        self, ahead: list[ir.Value], rows: list[ir.Value], group: ir.Value, step: ir.Value, steps: int
    ) -> None:
        size = self.encoding.block_bytes
        for strip in ahead:
            fetch(self.isa, self.isa.at(strip, group, size), size, SECOND_CACHE, step, steps)
