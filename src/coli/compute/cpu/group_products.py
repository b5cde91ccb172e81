"""The generator of the products of some tiles and some rows of inputs, group by group."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice

from llvmlite import ir

from coli.compute.cpu.columns import Columns
from coli.compute.cpu.isa import CACHE_LINE, FLOATS, INTS, SHORTS, Generic, f32, filled, i32, i64
from coli.compute.cpu.unpacking import VECTOR, Meanwhile, Quad, Reader, Unpacker, in_order
from coli.compute.encodings import SUB_SUMS, Encoding

MOST_TILES = 4  # in a block

Cells = list[list[ir.Value]]  # [row][tile]
Fetch = Callable[[ir.Value, ir.Value, int], None]  # is told a group, a step in it, and how many there are


def fetch(isa: Generic, start: ir.Value, size: int, locality: int, step: ir.Value, steps: int) -> None:
    """Prefetch a step's share of so many bytes."""
    for offset in range(0, size // steps, CACHE_LINE):
        isa.prefetch(isa.at(isa.at(start, step, size // steps), offset), locality)


class GroupProduct(ABC):
    def __init__(self, isa: Generic, block_bytes: int, input_bytes: int) -> None:
        self.isa, self.b, self._block_bytes, self._input_bytes = isa, isa.b, block_bytes, input_bytes

    @abstractmethod
    def emit(self, w: list[ir.Value], x: list[ir.Value], meanwhile: Meanwhile) -> Cells:
        """For one group, whose blocks and inputs lie at those addresses."""

    def over(
        self, groups: ir.Value, tiles: list[ir.Value], inputs: list[ir.Value], so_far: Cells, meanwhile: Fetch
    ) -> Cells:
        """`so_far`, with each group's products added in turn."""
        isa, b = self.isa, self.b
        totals = [[isa.variable(total) for total in row] for row in so_far]
        with isa.loop(0, groups) as group:
            w = [isa.at(tile, group, self._block_bytes) for tile in tiles]
            x = [isa.at(row, group, self._input_bytes) for row in inputs]
            for row_totals, row_sums in zip(totals, self.emit(w, x, partial(meanwhile, group)), strict=True):
                for total, value in zip(row_totals, row_sums, strict=True):
                    b.store(b.fadd(b.load(total), value), total)
        return [[b.load(total) for total in row] for row in totals]


class FloatProduct(GroupProduct):
    """Of float inputs. Multiplies and adds are rounded separately, as on a GPU."""

    def __init__(self, isa: Generic, encoding: Encoding) -> None:
        super().__init__(isa, encoding.block_bytes, encoding.input_bytes)
        self._columns = Columns(isa, encoding)

    def emit(self, w: list[ir.Value], x: list[ir.Value], meanwhile: Meanwhile) -> Cells:
        isa, b = self.isa, self.b
        sums = [[isa.variable(FLOATS(None)) for _ in w] for _ in x]
        for column, weights in self._columns.levels(w, meanwhile):
            for row, row_sums in zip(x, sums, strict=True):
                value = isa.splat(isa.load(isa.at(row, column, 4), f32))
                for weight, total in zip(weights, row_sums, strict=True):
                    b.store(b.fadd(b.load(total), b.fmul(weight, value)), total)
        return [[self._columns.scaled(w[n], b.load(total)) for n, total in enumerate(row)] for row in sums]


class IntegerProduct(GroupProduct):
    """Of int8 inputs. Sums are exact over the whole group, sub-scales included, before they become floats."""

    def __init__(self, isa: Generic, encoding: Encoding, reader: type[Reader] = Unpacker) -> None:
        self.encoding, self._sub = encoding, encoding.sub_scales
        self._dots = isa.dots(encoding.codebook or (-128, 127))
        quads = (self._sub or encoding).group // 4
        # So many quads' products are added up before they join the group's sum.
        self._run = min(self._dots.short_run or (quads if self._sub else 1), quads)
        self._reader = reader(isa, encoding, max(self._run, 4 if encoding.group < 64 else 2))
        super().__init__(isa, self._reader.block_bytes, encoding.input_bytes)
        if self._sub:
            self._table_bytes = encoding.group // self._sub.group * VECTOR
            self._tables = isa.scratch(MOST_TILES * self._table_bytes)  # each tile's sub-scales

    def emit(self, w: list[ir.Value], x: list[ir.Value], meanwhile: Meanwhile) -> Cells:
        isa, b = self.isa, self.b
        pairs = [self._reader.sub_scales(block) for block in w]
        for tile, (scales, _) in enumerate(pairs):
            for n, (pair, half) in enumerate(in_order(scales)):
                isa.store(self._sub_scale(tile, i64(n)), isa.sub_scale(pair, half))
        bias = filled(INTS, self._dots.bias)
        starts = [
            [b.mul(self._minus_sum(row, own), bias) if self._dots.bias else bias for own, _ in pairs]
            for row in x
        ]
        sums = [[isa.variable(start) for start in row] for row in starts]
        quads = self._reader.quads(w, self._dots.bias, meanwhile)
        for first in quads:
            self._add_run(sums, x, first, islice(quads, self._run - 1))
        return self._floats(w, x, sums)

    def _sub_scale(self, tile: int, number: ir.Value) -> ir.Value:
        return self.isa.at(self.isa.at(self._tables, tile, self._table_bytes), number, VECTOR)

    def _minus_sum(self, row: ir.Value, factors: list[ir.Value]) -> ir.Value:
        """Of a row's inputs. With sub-groups, each counts as often as its factor says."""
        isa = self.isa
        if not self._sub:
            return isa.splat(isa.load(isa.at(row, self.encoding.group + 4), i32))
        sums = isa.quads(isa.at(row, SUB_SUMS[self._sub.group]), len(factors))
        return isa.pair_dots(factors, [self.b.bitcast(pair, SHORTS) for pair in sums])

    def _add_run(self, sums: Cells, x: list[ir.Value], first: Quad, rest: Iterator[Quad]) -> None:
        isa, b, dots = self.isa, self.b, self._dots
        direct = not (self._sub or dots.short_run)
        runs = [[b.load(total) if direct else dots.zero for total in row] for row in sums]
        rows = [isa.quads(isa.at(row, first[0], 4), self._run) for row in x]
        for count, (_, weights) in enumerate(chain([first], rest), 1):
            ends = count == self._run  # and each sum joins its total at once, which frees its register
            scales = [self._run_scale(tile, first[0]) for tile in range(len(weights) * ends)]
            for inputs, own, totals in zip(map(next, rows), runs, sums, strict=True):
                own[:] = [
                    isa.dot(run, weight, inputs, dots) for run, weight in zip(own, weights, strict=True)
                ]
                for scale, run, total in zip(scales, own, totals, strict=False):
                    b.store(run if direct else b.add(b.load(total), isa.widened(run, scale)), total)

    def _run_scale(self, tile: int, quad: ir.Value) -> ir.Value | None:
        if not self._sub:
            return None
        return self.isa.load(self._sub_scale(tile, self.b.udiv(quad, i64(self._sub.group // 4))), INTS)

    def _floats(self, w: list[ir.Value], x: list[ir.Value], sums: Cells) -> Cells:
        isa, b, reader = self.isa, self.b, self._reader
        input_scales = [isa.splat(isa.load(isa.at(row, self.encoding.group), f32)) for row in x]
        cells: Cells = [[] for _ in x]
        for tile, block in enumerate(w):
            scales = reader.scales(block)
            if self.encoding.minimum:
                minimums, factors = (
                    reader.minimums(block),
                    reader.sub_scales(block)[1],
                )
            for row, totals, input_scale, own in zip(x, sums, input_scales, cells, strict=True):
                total = b.sitofp(b.load(totals[tile]), FLOATS)
                if self.encoding.minimum:
                    offset = b.fmul(b.sitofp(self._minus_sum(row, factors), FLOATS), minimums)
                    own.append(b.fmul(b.fsub(b.fmul(total, scales), offset), input_scale))
                else:
                    own.append(b.fmul(total, b.fmul(scales, input_scale)))
        return cells
