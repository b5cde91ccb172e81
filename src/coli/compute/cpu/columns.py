"""The generator's reader of tiles as floats, a column at a time."""

from collections.abc import Iterator

from llvmlite import ir

from coli.compute.cpu.isa import FLOATS, HALF_BITS, INTS, Generic, filled, i64
from coli.compute.cpu.unpacking import VECTOR, Meanwhile, Unpacker, idle, in_order
from coli.compute.encodings import Encoding

Column = tuple[ir.Value, list[ir.Value]]  # its number in the group, and each tile's weights


class Columns:
    def __init__(self, isa: Generic, encoding: Encoding) -> None:
        self.isa, self.b, self.encoding = isa, isa.b, encoding
        # Whether `levels` leaves out the scale, which can then be applied to their sum.
        self._unscaled = encoding.quantized and not (encoding.minimum or encoding.sub_scales)
        if encoding.quantized:
            self._unpacker = Unpacker(isa, encoding)

    def levels(self, blocks: list[ir.Value], meanwhile: Meanwhile = idle) -> Iterator[Column]:
        """Emits the loop over a group. What it yields is a weight once `scaled` and `in_units`."""
        return (self._of_codes if self.encoding.quantized else self._of_floats)(blocks, meanwhile)

    def scaled(self, block: ir.Value, value: ir.Value) -> ir.Value:
        return self.b.fmul(value, self._unpacker.scales(block)) if self._unscaled else value

    def _of_floats(self, blocks: list[ir.Value], meanwhile: Meanwhile) -> Iterator[Column]:
        isa, count = self.isa, 32 // self.encoding.bits
        with isa.loop(0, self.encoding.group // count) as word:
            meanwhile(word, self.encoding.group // count)
            words = [isa.load(isa.at(block, word, VECTOR), INTS) for block in blocks]
            for n in range(count):
                yield isa.at(i64(n), word, count), [self._float(own, n) for own in words]

    def _float(self, words: ir.Value, n: int) -> ir.Value:
        b = self.b
        if self.encoding.bits == 32:
            return b.bitcast(words, FLOATS)
        half = b.lshr(words, filled(INTS, 16 * n))
        if self.encoding.bfloat:
            return b.bitcast(b.shl(half, filled(INTS, 16)), FLOATS)
        return self.isa.from_halves(b.trunc(half, HALF_BITS))

    def _of_codes(self, blocks: list[ir.Value], meanwhile: Meanwhile) -> Iterator[Column]:
        isa, b, sub = self.isa, self.b, self.encoding.sub_scales
        tables = [] if self._unscaled else [self._table(block) for block in blocks]
        for quad, quads in self._unpacker.quads(blocks, 0, meanwhile):
            first = isa.at(b.and_(quad, i64(1)), b.lshr(quad, i64(1)), 8)
            sub_group = b.udiv(first, i64((sub or self.encoding).group))
            for byte in range(4):
                on_top = (b.shl(b.bitcast(codes, INTS), filled(INTS, 24 - 8 * byte)) for codes in quads)
                weights = [b.sitofp(b.ashr(codes, filled(INTS, 24)), FLOATS) for codes in on_top]
                for tile, table in enumerate(tables):
                    entry = isa.at(table, sub_group, 2 * VECTOR)
                    weights[tile] = b.fmul(weights[tile], isa.load(entry, FLOATS))
                    if self.encoding.minimum:
                        weights[tile] = b.fadd(weights[tile], isa.load(isa.at(entry, VECTOR), FLOATS))
                yield isa.at(first, 2 * byte), weights

    def _table(self, block: ir.Value) -> ir.Value:
        """The address of each sub-group's scale and minimum."""
        isa, b, unpacker, sub = self.isa, self.b, self._unpacker, self.encoding.sub_scales
        table = isa.scratch(2 * VECTOR * (self.encoding.group // sub.group if sub else 1))
        wholes = [unpacker.scales(block), *([unpacker.minimums(block)] if self.encoding.minimum else [])]
        for which, (whole, pairs) in enumerate(zip(wholes, unpacker.sub_scales(block), strict=False)):
            parts = [b.fmul(whole, b.sitofp(isa.half_of(*own), FLOATS)) for own in in_order(pairs)]
            for n, value in enumerate(parts or [whole]):
                isa.store(isa.at(table, 2 * n + which, VECTOR), value)
        return table
