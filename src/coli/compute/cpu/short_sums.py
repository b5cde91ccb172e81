"""AVX2's panels, which add products up in 16 bits for as long as the inputs prove that to be exact.

Widening a sum costs as much as the products in it. So a group's quads go in runs, and only a run's sum is
widened. That sum may wrap round on its way, if its end fits: it does while the sizes of its inputs, times the
largest weight, stay within 16 bits. Any inputs allow runs of two quads, and most allow four or eight.
"""

from functools import reduce

from llvmlite import ir

from coli.compute.cpu.group_products import Cells, GroupProduct
from coli.compute.cpu.isa import BYTES, CACHE_LINE, FLOATS, INTS, SHORTS, Avx2, f32, filled, i32, i64
from coli.compute.cpu.panels import MOST_ROWS, SECOND_CACHE, Panel, PanelProduct
from coli.compute.cpu.unpacking import VECTOR, Meanwhile
from coli.compute.encodings import Encoding

QUADS, BIAS = 16, 64  # of a group; added to each weight
RUNS = (2, 4, 8)
# After a group's values and scale come more words: its longest run, and from word QUADS / n on, for each run
# of n quads, the two sums that it starts from. They undo the weights' bias.
_LONGEST, _INPUT_BYTES = VECTOR + 4, 2 * VECTOR


def suit(encoding: Encoding) -> bool:
    """Smaller weights have long runs whatever the inputs."""
    plain = encoding.group == 4 * QUADS and not encoding.minimum
    return plain and 16 < max(map(abs, encoding.codebook)) <= BIAS


class ShortSums(PanelProduct):
    isa: Avx2

    def __init__(self, isa: Avx2, encoding: Encoding) -> None:
        super().__init__(isa, encoding)
        self.heights, self.bias, self.product = (2, 1), BIAS, _Product(isa, Panel(isa, encoding))
        self._inputs = isa.scratch(MOST_ROWS * self.strip_groups * _INPUT_BYTES)

    def inputs(self, addresses: ir.Value, row: ir.Value, first: ir.Value) -> ir.Value:
        return self.isa.at(self._inputs, row, self.strip_groups * _INPUT_BYTES)

    def fetch(
        self, ahead: list[ir.Value], rows: list[ir.Value], group: ir.Value, step: ir.Value, steps: int
    ) -> None:
        isa, size = self.isa, self.encoding.block_bytes
        for row in rows:  # the first few rows fetch the next strip, a line each
            offset = isa.call("llvm.smin.i64", i64, self.b.mul(row, i64(CACHE_LINE)), i64(size))
            isa.prefetch(isa.at(isa.at(ahead[0], group, size), offset), SECOND_CACHE)

    def gather(self, addresses: ir.Value, rows: ir.Value, first: ir.Value, count: ir.Value) -> None:
        isa = self.isa
        with isa.loop(0, rows) as row, isa.loop(0, count) as group:
            source = super().inputs(addresses, row, isa.at(first, group))
            target = isa.at(self.inputs(addresses, row, first), group, _INPUT_BYTES)
            self._keep(target, isa.load(source, BYTES))
            isa.store(isa.at(target, VECTOR), isa.load(isa.at(source, VECTOR), f32))

    def _keep(self, target: ir.Value, values: ir.Value) -> None:
        isa, b = self.isa, self.b
        isa.store(target, values)
        room = (2**15 - 1) // max(map(abs, self.encoding.codebook))
        sizes = isa.pairs(isa.call("llvm.abs.v64i8", BYTES, values, ir.IntType(1)(0)), filled(BYTES, 1))
        starts, longest = b.neg(isa.pairs(filled(BYTES, self.bias), values)), i32(RUNS[0])
        for run in RUNS:
            sizes, starts = self._joined(sizes), self._joined(starts)
            isa.store(isa.at(target, VECTOR + 4 * QUADS // run), starts)
            if run > RUNS[0]:
                over = b.icmp_signed(">", sizes, filled(sizes.type, room))
                bits = b.bitcast(over, ir.IntType(over.type.count))
                longest = b.select(b.icmp_unsigned("==", bits, bits.type(0)), i32(run), longest)
        isa.store(isa.at(target, _LONGEST), longest)

    def _joined(self, sums: ir.Value) -> ir.Value:
        """From two sums for each run, those for runs of twice the length."""
        even = [lane for lane in range(sums.type.count) if lane % 4 < 2]
        return self.b.add(self.isa.pick(sums, even), self.isa.pick(sums, [lane + 2 for lane in even]))


class _Product(GroupProduct):
    isa: Avx2

    def __init__(self, isa: Avx2, panel: Panel) -> None:
        super().__init__(isa, panel.block_bytes, _INPUT_BYTES)
        self._panel = panel

    def emit(self, w: list[ir.Value], x: list[ir.Value], meanwhile: Meanwhile) -> Cells:
        isa, b, (weights,) = self.isa, self.b, w
        meanwhile(i64(0), 1)
        sums = [isa.variable(INTS(None)) for _ in x]
        self._add_dots(sums, weights, x)
        scales = self._panel.scales(weights)
        return [
            [
                b.fmul(
                    b.sitofp(b.load(own), FLOATS),
                    b.fmul(scales, isa.splat(isa.load(isa.at(row, VECTOR), f32))),
                )
            ]
            for row, own in zip(x, sums, strict=True)
        ]

    def _add_dots(self, sums: list[ir.Value], weights: ir.Value, rows: list[ir.Value]) -> None:
        isa, b = self.isa, self.b
        allowed = (isa.load(isa.at(row, _LONGEST), i32) for row in rows)
        longest = reduce(lambda one, other: isa.call("llvm.umin.i32", i32, one, other), allowed)
        for run in RUNS:
            with b.if_then(b.icmp_unsigned("==", longest, i32(run))):
                for first in range(0, QUADS, run):
                    for total, shorts in zip(sums, self._run(weights, rows, first, run), strict=True):
                        b.store(b.add(b.load(total), isa.widened(shorts)), total)

    def _run(self, weights: ir.Value, rows: list[ir.Value], first: int, run: int) -> list[ir.Value]:
        isa, b = self.isa, self.b
        sums = [b.bitcast(isa.quad(row, QUADS + (QUADS + first) // run), SHORTS) for row in rows]
        for quad in range(first, first + run):
            vector = isa.load(isa.at(weights, quad, VECTOR), BYTES)
            for n, row in enumerate(rows):
                sums[n] = b.add(sums[n], isa.pairs(vector, isa.quad(row, quad)))
        return sums
