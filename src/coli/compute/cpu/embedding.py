"""Single rows of a tiled matrix, as floats."""

from dataclasses import replace

import numpy as np
from llvmlite import ir

from coli.compute.cpu.columns import Columns
from coli.compute.cpu.intrinsics import address_of, call, view
from coli.compute.cpu.isa import NATIVE, i64
from coli.compute.cpu.jit import IntRows, Ints, Rows, routine
from coli.compute.cpu.matmul import FIELDS, apply_factor, tile_address
from coli.compute.cpu.operation import EXIT, NEXT, operation
from coli.compute.cpu.paging import TOKEN
from coli.compute.cpu.thread_pool import parallel_for, task
from coli.compute.cpu.unpacking import in_units
from coli.compute.encodings import TILE, Encoding


def row_reader(encoding: Encoding) -> int:
    """The address of the routine (tile, lane, out, columns)."""

    def emit(b: ir.IRBuilder, tile: ir.Value, lane: ir.Value, out: ir.Value, count: ir.Value) -> None:
        isa = NATIVE(b)
        columns = Columns(isa, encoding)
        with isa.loop(0, count, encoding.group) as first:
            block = isa.at(tile, b.udiv(first, i64(encoding.group)), encoding.block_bytes)
            for column, (levels,) in columns.levels([block]):
                weights = in_units(isa, encoding, columns.scaled(block, levels))
                with b.if_then(b.icmp_signed("<", b.add(first, column), count)):
                    isa.store(isa.at(out, b.add(first, column), 4), b.extract_element(weights, lane))

    address: int = routine(f"row {replace(encoding, name='', float_inputs=False)}", emit).address
    return address


@task
def _take_row(row: int, matrix: Ints, reader: int, slots: IntRows, out: Rows) -> None:
    tile, lane = divmod(slots[row, TOKEN], TILE)
    call(reader, (tile_address(matrix, 0, tile), lane, address_of(out[row]), out.shape[1]))
    apply_factor(matrix, 0, out[row])


@operation()
def embed(pool: Ints, matrix: int, rows: int, reader: int, slots: IntRows, out: Rows) -> int:
    """Each token's row. It exits unless the matrix lies in RAM, and has such rows."""
    for row in range(len(out)):
        if not (matrix and 0 <= slots[row, TOKEN] < rows):
            return EXIT
    parallel_for(pool, len(out), _take_row(view(matrix, FIELDS, np.int64), reader, slots, out))
    return NEXT
