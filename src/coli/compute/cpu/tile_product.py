"""The generator of products of tiles and rows, in register blocks, for any encoding and instruction set.

A block's shape decides only how many outputs are worked on at once. Each output sees the same
operations in the same order in all of them.
"""

from dataclasses import replace
from typing import Any

from llvmlite import ir

from coli.compute.cpu import panels, short_sums
from coli.compute.cpu.group_products import MOST_TILES, Fetch, FloatProduct, IntegerProduct, fetch
from coli.compute.cpu.isa import FLOATS, LANES, NATIVE, Avx2, Generic, i64
from coli.compute.cpu.jit import TARGET, routine
from coli.compute.cpu.unpacking import in_units
from coli.compute.encodings import Encoding

KEPT, PASSING = 3, 0  # how long the CPU's first cache should hold what is fetched


def _read_ahead(encoding: Encoding) -> tuple[int, int]:
    """For a lone row: how many bytes hide the latency of memory, and the hint. Each Zen's were measured."""
    if TARGET[1] == "znver4" and not encoding.grid:  # a grid's block isn't read in order
        return 1024, panels.SECOND_CACHE
    # It needs its weights once. On Zen the hint spares the interpreter's lines; elsewhere it is untried.
    hint = PASSING if TARGET[1].startswith("znver") else KEPT
    return {"znver2": 832, "znver5": 6144}.get(TARGET[1], 3072), hint


def _streams(encoding: Encoding) -> int:
    """Zen 3 reads several places at once a third faster than one, if its own prefetcher is left to it."""
    return MOST_TILES if TARGET[1] == "znver3" and not (encoding.grid or encoding.trellis) else 1


def _panel_product(isa: Generic, encoding: Encoding) -> panels.PanelProduct:
    if type(isa) is Avx2 and short_sums.suit(encoding):
        return short_sums.ShortSums(isa, encoding)
    return panels.PanelProduct(isa, encoding)


def tile_product(encoding: Encoding, instructions: type[Generic] = NATIVE) -> Any:
    """The routine (weights, tiles, groups, addresses of quantised rows, rows, out, its stride, following).

    It leaves out any factor. The last is the address of the weights that will probably be multiplied next.
    """

    def emit(
        b: ir.IRBuilder,
        weights: ir.Value,
        tiles: ir.Value,
        groups: ir.Value,
        addresses: ir.Value,
        rows: ir.Value,
        out: ir.Value,
        out_stride: ir.Value,
        following: ir.Value,
    ) -> None:
        isa = instructions(b)
        product = (IntegerProduct if encoding.integer_inputs else FloatProduct)(isa, encoding)
        tile_bytes = b.mul(groups, i64(encoding.block_bytes))
        end = isa.at(weights, tiles, tile_bytes)

        def upcoming(address: ir.Value) -> ir.Value:
            return b.select(b.icmp_signed("<", address, end), address, b.add(address, b.sub(following, end)))

        def block(indices: list[ir.Value], first_row: ir.Value, count: int, ahead: Fetch) -> None:
            row_indices = [isa.at(first_row, row) for row in range(count)]
            inputs = [isa.load(isa.at(addresses, row, 8), i64) for row in row_indices]
            starts = [isa.at(weights, tile, tile_bytes) for tile in indices]
            results = product.over(groups, starts, inputs, [[FLOATS(None)] * len(starts)] * count, ahead)
            for row, values in zip(row_indices, results, strict=True):
                for tile, value in zip(indices, values, strict=True):
                    address = isa.at(isa.at(out, row, out_stride), tile, 4 * LANES)
                    isa.store(address, in_units(isa, encoding, value))

        def one_tile(tile: ir.Value) -> None:
            distance, hint = _read_ahead(encoding)
            start, size = isa.at(isa.at(weights, tile, tile_bytes), distance), encoding.block_bytes

            def ahead(group: ir.Value, step: ir.Value, steps: int) -> None:
                fetch(isa, upcoming(isa.at(start, group, size)), size, hint, step, steps)

            block([tile], i64(0), 1, ahead)

        def lone_row() -> None:
            """Memory is the limit, and likes long, straight streams."""
            streams = _streams(encoding)
            length = b.udiv(tiles, i64(streams)) if streams > 1 else i64(0)
            if streams > 1:
                with isa.loop(0, length) as tile:
                    block([isa.at(tile, length, n) for n in range(streams)], i64(0), 1, lambda *_: None)
            with isa.loop(b.mul(length, i64(streams)), tiles) as tile:
                one_tile(tile)

        def many_rows(first: ir.Value) -> None:
            start = upcoming(isa.at(weights, isa.at(first, isa.tiles), tile_bytes))
            indices, size = isa.next_tiles(first, tiles), isa.tiles * encoding.block_bytes

            def ahead(group: ir.Value, step: ir.Value, steps: int) -> None:
                fetch(isa, isa.at(start, group, size), size, KEPT, step, steps)

            isa.cover(rows, isa.rows, lambda row, count: block(indices, row, count, ahead))

        if least := panels.least_rows(encoding, instructions):
            many = b.icmp_signed(">=", rows, i64(least))
            with b.if_then(many):
                _panel_product(isa, encoding).emit(weights, tiles, groups, addresses, rows, out, out_stride)
            tiles = b.select(many, i64(0), tiles)
        with b.if_then(b.icmp_signed("==", rows, i64(1))):
            lone_row()
        if least != 2:
            with b.if_then(b.icmp_signed(">", rows, i64(1))), isa.loop(0, tiles, isa.tiles) as first:
                many_rows(first)

    return routine(f"tiles {replace(encoding, name='')} {instructions.name}", emit)
