"""AVX2's panels, which add products up in 16 bits for as long as the inputs prove that to be exact.

Widening a sum costs as much as the products in it. So a group's quads go in runs, and only a run's sum is
widened. That sum may wrap round on its way, if its end fits: it does while the sizes of its inputs, times the
largest weight, stay within 16 bits. Any inputs allow runs of two quads, and most allow four or eight.
"""

from functools import reduce

from llvmlite import ir

from coli.compute.cpu.isa import BYTES, SHORTS, Avx2, filled, i32
from coli.compute.cpu.panels import QUADS, VECTOR, PanelProduct

RUNS = (2, 4, 8)
# After a group's values and scale come more words: its longest run, and from word QUADS / n on, for each run
# of n quads, the two sums that it starts from. They undo the weights' bias.
_LONGEST = VECTOR + 4


class ShortSums(PanelProduct):
    isa: Avx2
    bias, input_bytes = 64, 2 * VECTOR

    def keep(self, target: ir.Value, values: ir.Value) -> None:
        isa, b = self.isa, self.b
        super().keep(target, values)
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

    def add_dots(self, sums: list[ir.Value], weights: ir.Value, rows: list[ir.Value]) -> None:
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
