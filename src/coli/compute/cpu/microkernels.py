"""The generator of attention's inner loops: register-blocked products, for any instruction set.

A block's shape decides only how many outputs are worked on at once. Each output sees the same
operations in the same order in all of them.
"""

from typing import Any

from llvmlite import ir

from coli.compute.cpu.isa import CACHE_LINE, FLOATS, HALF_BITS, LANES, NATIVE, Generic, f32, i64
from coli.compute.cpu.jit import routine


def kv_product(value_bytes: int, instructions: type[Generic] = NATIVE) -> Any:
    """The routine for out[query] += factors[query, :depth] @ kv[:depth], with `kv` in float16 or float32.

    A row of `kv` or `out` is `vectors` vectors long.
    """

    def emit(
        b: ir.IRBuilder,
        factors: ir.Value,
        factor_stride: ir.Value,
        queries: ir.Value,
        kv: ir.Value,
        depth: ir.Value,
        vectors: ir.Value,
        out: ir.Value,
        ahead: ir.Value,
    ) -> None:
        isa = instructions(b)

        def read(address: ir.Value) -> ir.Value:
            if value_bytes == 4:
                return isa.load(address, FLOATS)
            return isa.from_halves(isa.load(address, HALF_BITS))

        def block(first_query: ir.Value, height: int, first_vector: ir.Value, width: int) -> None:
            rows = [isa.at(first_query, query) for query in range(height)]
            columns = [isa.at(first_vector, vector) for vector in range(width)]
            cells = [[isa.at(out, isa.at(c, row, vectors), 4 * LANES) for c in columns] for row in rows]
            totals = [[isa.variable(isa.load(cell, FLOATS)) for cell in row] for row in cells]
            with isa.loop(0, depth) as k:
                offsets = [b.mul(isa.at(c, k, vectors), i64(value_bytes * LANES)) for c in columns]
                for offset in offsets[:: CACHE_LINE // (value_bytes * LANES)]:
                    isa.prefetch(isa.at(ahead, offset))
                values = [read(isa.at(kv, offset)) for offset in offsets]
                for row, row_totals in zip(rows, totals, strict=True):
                    factor = isa.splat(isa.load(isa.at(isa.at(factors, row, factor_stride), k, 4), f32))
                    for value, total in zip(values, row_totals, strict=True):
                        b.store(isa.multiply_add(factor, value, b.load(total)), total)
            for row_cells, row_totals in zip(cells, totals, strict=True):
                for cell, total in zip(row_cells, row_totals, strict=True):
                    isa.store(cell, b.load(total))

        def band(query: ir.Value, height: int) -> None:
            widths = sorted({isa.attention_blocks[height], 1}, reverse=True)
            isa.cover(vectors, widths, lambda vector, width: block(query, height, vector, width))

        isa.cover(queries, list(isa.attention_blocks), band)

    return routine(f"state {value_bytes} {instructions.name}", emit)


def lane_product(instructions: type[Generic] = NATIVE) -> Any:
    """The routine for out[row] += Σ factors[row, k] * vectors[k], where `factors` has any byte strides."""

    def emit(
        b: ir.IRBuilder,
        factors: ir.Value,
        by_row: ir.Value,
        by_k: ir.Value,
        rows: ir.Value,
        vectors: ir.Value,
        depth: ir.Value,
        out: ir.Value,
    ) -> None:
        isa = instructions(b)

        def block(first: ir.Value, height: int) -> None:
            indices = [isa.at(first, row) for row in range(height)]
            totals = [isa.variable(isa.load(isa.at(out, row, 4 * LANES), FLOATS)) for row in indices]
            with isa.loop(0, depth) as k:
                vector = isa.load(isa.at(vectors, k, 4 * LANES), FLOATS)
                for row, total in zip(indices, totals, strict=True):
                    factor = isa.splat(isa.load(isa.at(isa.at(factors, row, by_row), k, by_k), f32))
                    b.store(isa.multiply_add(factor, vector, b.load(total)), total)
            for row, total in zip(indices, totals, strict=True):
                isa.store(isa.at(out, row, 4 * LANES), b.load(total))

        isa.cover(rows, isa.lane_rows, block)

    return routine(f"lanes {instructions.name}", emit)
