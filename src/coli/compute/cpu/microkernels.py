"""The generator of attention's inner loops: register-blocked products, for any instruction set.

A block's shape decides only how many outputs are worked on at once. Each output sees the same
operations in the same order in all of them.
"""

from functools import partial
from typing import Any

from llvmlite import ir

from coli.compute.cpu.isa import CACHE_LINE, FLOATS, HALF_BITS, INTS, LANES, NATIVE, Generic, f32, i32, i64
from coli.compute.cpu.jit import routine
from coli.compute.cpu.paging import PAGE_TOKENS

_TO_L1, _TO_L2 = 3, 2  # a prefetch's locality. Gathered rows come from far, and L1 can wait for only a few.


def _read(isa: Generic, value_bytes: int, address: ir.Value, mask: ir.Value | None = None) -> ir.Value:
    """A vector of float16 or float32. The lanes outside the mask are zeros."""
    kind, suffix = (FLOATS, "f32") if value_bytes == 4 else (HALF_BITS, "i16")
    if mask is None:
        values = isa.load(address, kind)
    else:
        pointer = isa.b.inttoptr(address, kind.as_pointer())
        values = isa.call(f"llvm.masked.load.v16{suffix}.p0", kind, pointer, i32(1), mask, kind(None))
    return values if value_bytes == 4 else isa.from_halves(values)


def kv_product(value_bytes: int, instructions: type[Generic] = NATIVE, gathered: bool = False) -> Any:
    """The routine for out[query] += factors[query, :depth] @ kv[:depth], with `kv` in float16 or float32.

    A row of `kv` or `out` is `vectors` vectors long. The rows at `ahead` are fetched meanwhile.
    If they are `gathered`, `kv` and `ahead` are tables of their rows' addresses.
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

        def row_of(rows: ir.Value, k: ir.Value) -> ir.Value:
            if gathered:
                return isa.load(isa.at(rows, k, 8), i64)
            return isa.at(rows, b.mul(k, vectors), value_bytes * LANES)

        def block(first_query: ir.Value, height: int, first_vector: ir.Value, width: int) -> None:
            rows = [isa.at(first_query, query) for query in range(height)]
            columns = [isa.at(first_vector, vector) for vector in range(width)]
            cells = [[isa.at(out, isa.at(c, row, vectors), 4 * LANES) for c in columns] for row in rows]
            totals = [[isa.variable(isa.load(cell, FLOATS)) for cell in row] for row in cells]
            with isa.loop(0, depth) as k:
                own, following = row_of(kv, k), row_of(ahead, k)
                for column in columns[:: CACHE_LINE // (value_bytes * LANES)]:
                    isa.prefetch(
                        isa.at(following, column, value_bytes * LANES), _TO_L2 if gathered else _TO_L1
                    )
                values = [_read(isa, value_bytes, isa.at(own, c, value_bytes * LANES)) for c in columns]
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

    return routine(f"state {value_bytes} {instructions.name} {gathered}", emit)


def _lane_sums(isa: Generic, vectors: list[ir.Value]) -> ir.Value:
    """Lane n has the sum of vector n's lanes. Each round adds halves, and packs two vectors into one."""
    for half in (8, 4, 2, 1):
        own = [lane + LANES * bool(lane & half) for lane in range(LANES)]
        other = [lane ^ half for lane in own]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [isa.b.fadd(isa.pick(one, own, two), isa.pick(one, other, two)) for one, two in pairs]
    return vectors[0]


def gathered_dots(value_bytes: int, instructions: type[Generic] = NATIVE) -> Any:
    """The routine for out[query, key] = q[query] · keys[key], of `width` values. A row of `out` is a page's.

    `keys` is a table of the addresses of rows in float16 or float32, and is filled up to a multiple of 16.
    So is `ahead`, whose rows are fetched meanwhile.
    """

    def emit(
        b: ir.IRBuilder,
        q: ir.Value,
        queries: ir.Value,
        width: ir.Value,
        keys: ir.Value,
        count: ir.Value,
        out: ir.Value,
        ahead: ir.Value,
    ) -> None:
        isa = instructions(b)
        room, whole = isa.scratch(max(isa.attention_blocks) * LANES * 4 * LANES), b.and_(width, i64(-LANES))
        tail = b.icmp_signed("<", INTS(list(range(LANES))), isa.splat(b.trunc(b.sub(width, whole), i32)))

        def products(query: int, key: ir.Value) -> ir.Value:
            return isa.at(room, isa.at(key, query, LANES), 4 * LANES)

        def block(rows: list[ir.Value], first: ir.Value, keys_of_block: list[ir.Value]) -> None:
            own, following = (
                [isa.load(isa.at(table, b.add(first, key), 8), i64) for key in keys_of_block]
                for table in (keys, ahead)
            )
            totals = [[isa.variable(FLOATS(None)) for _ in own] for _ in rows]

            def step(i: ir.Value, mask: ir.Value | None = None) -> None:
                for address in following:
                    isa.prefetch(isa.at(address, i, value_bytes), _TO_L2)
                values = [_read(isa, value_bytes, isa.at(address, i, value_bytes), mask) for address in own]
                for row, row_totals in zip(rows, totals, strict=True):
                    factors = _read(isa, 4, isa.at(row, i, 4), mask)
                    for value, total in zip(values, row_totals, strict=True):
                        b.store(isa.multiply_add(factors, value, b.load(total)), total)

            with isa.loop(0, whole, LANES) as i:
                step(i)
            with b.if_then(b.icmp_signed("<", whole, width), likely=False):
                step(whole, tail)
            for query, row_totals in enumerate(totals):
                for key, total in zip(keys_of_block, row_totals, strict=True):
                    isa.store(products(query, key), b.load(total))

        def band(first: ir.Value, query: ir.Value, height: int) -> None:
            indices, size = [isa.at(query, n) for n in range(height)], isa.attention_blocks[height]
            rows = [isa.at(q, b.mul(index, width), 4) for index in indices]
            with isa.loop(0, LANES, size) as key:
                block(rows, first, [isa.at(key, n) for n in range(size)])
            for n, index in enumerate(indices):
                sums = _lane_sums(isa, [isa.load(products(n, i64(key)), FLOATS) for key in range(LANES)])
                isa.store(isa.at(out, isa.at(first, index, PAGE_TOKENS), 4), sums)

        with isa.loop(0, count, LANES) as first:
            isa.cover(queries, list(isa.attention_blocks), partial(band, first))

    return routine(f"dots {value_bytes} {instructions.name}", emit)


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
