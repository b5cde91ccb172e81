"""Rows of a table, which is never in memory: a forward pass reads those that it needs, and then drops them.

There is no cache. The reads end while the layers before the lookup run, so hits would save no time.
"""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from functools import partial
from itertools import groupby

import numpy as np

from coli.checkpoint.layout import ALIGNMENT, Layout, aligned
from coli.checkpoint.store import StoredTable
from coli.checkpoint.table_blocks import is_intact
from coli.compute.cpu.aio import DEPTH
from coli.compute.cpu.jit import Bytes, IntRows, Rows
from coli.compute.quant.ggml import dequantize
from coli.memory.arena import HUGE_PAGE
from coli.memory.needs import TABLE_DECODING_BYTES
from coli.memory.reader import Reader
from coli.memory.reads import Priority, ReadQueue

SCRATCH_BYTES = HUGE_PAGE  # of a reading thread
_BATCH_ROWS = DEPTH  # an expert's read may have to wait for so many
_DECODED_VALUES = TABLE_DECODING_BYTES // 32  # at once, since NumPy makes several copies
_COPIED_BYTES = 4 << 20


def load_kernels(layout: Layout) -> None:
    """So that they aren't compiled in the first pass, outside the plan."""
    for blocks in layout.table_blocks.values():
        dequantize(np.zeros((1, blocks.row_bytes), np.uint8), blocks.type, blocks.columns)


class RowReads:
    """Each row is read once, in the order of the files, by all reading threads."""

    def __init__(self, table: StoredTable, reads: ReadQueue, ids: IntRows) -> None:
        self._table, self._reads = table, reads
        wanted, places = np.unique(ids, return_inverse=True)
        self.places = places.reshape(ids.shape)  # of those rows, for `take`
        self._rows = rows = np.empty((len(wanted), table.blocks.row_bytes), np.uint8)
        step = min(_BATCH_ROWS, -(-len(rows) // reads.threads), max(1, SCRATCH_BYTES // _slot_bytes(table)))
        located = table.locate(wanted)
        jobs = [
            partial(_read_rows, table, reads.reader, located[:, at : at + step], rows[at : at + step])
            for at in range(0, len(rows), step)
        ]
        self._under_way = {reads.run(job, Priority.SOON): job for job in jobs}

    def take(self, places: IntRows, out: Rows) -> None:
        """It waits until all have arrived."""
        self._finish()
        blocks, wanted = self._table.blocks, places.ravel()
        out, step = out.reshape(-1, blocks.columns), max(1, _DECODED_VALUES // blocks.columns)
        for at in range(0, len(out), step):
            out[at : at + step] = dequantize(self._rows[wanted[at : at + step]], blocks.type, blocks.columns)

    def _finish(self) -> None:
        # If another pass failed while this one paused, all reads were dropped.
        dropped = [read for read in self._under_way if isinstance(read.error, CancelledError)]
        for job in map(self._under_way.pop, dropped):
            self._under_way[self._reads.run(job)] = job
        for read in [read for read in self._under_way if not read.arrived]:
            self._reads.finish(read)
        self._under_way = {}


def _slot_bytes(table: StoredTable) -> int:
    """Of a row's read. In a GGUF the row may begin anywhere."""
    size = table.blocks.size
    return size if table.has_checksums else aligned(size) + ALIGNMENT


def _read_rows(table: StoredTable, reader: Reader, located: IntRows, out: Bytes) -> None:
    (files, starts, offsets), slot = located, _slot_bytes(table)
    skipped = starts % ALIGNMENT
    starts, sizes, first = starts - skipped, skipped + table.blocks.size, 0
    buffers = reader.scratch(len(out) * slot).reshape(-1, slot)
    for number, run in groupby(files.tolist()):
        own = slice(first, first := first + len(list(run)))
        check = partial(_passes, table, number) if table.has_checksums else None
        reader.read_each(table.files[number].path, starts[own], sizes[own], buffers[own], check)
    windows = np.ndarray(
        (len(out), slot - out.shape[1] + 1, out.shape[1]), np.uint8, buffers, 0, (slot, 1, 1)
    )
    out[:] = windows[np.arange(len(out)), skipped + offsets]


def _passes(table: StoredTable, file: int, start: int, block: Bytes) -> bool:
    return is_intact(block.data, table.seeds[file] + (start - table.files[file].start) // table.blocks.size)


def stored_rows(table: StoredTable, reader: Reader, rows: range) -> Iterator[Bytes]:
    """In pieces, for copying. They must lie in one file, and begin a block."""
    blocks = table.blocks
    step = max(1, _COPIED_BYTES // blocks.size) * blocks.rows
    for first in range(rows.start, rows.stop, step):
        (number,), (start,), _ = table.locate(np.array([first])).tolist()
        count, file = min(step, rows.stop - first), table.files[number]
        content = reader.borrow(file._replace(start=start, size=blocks.count(count) * blocks.size))
        content = content.reshape(-1, blocks.size)
        for n, block in enumerate(content if table.has_checksums else ()):
            if not (check := partial(_passes, table, number))(at := start + n * blocks.size, block):
                reader.read_each(file.path, np.array([at]), np.array([blocks.size]), block[None], check)
        yield content[:, : blocks.rows * blocks.row_bytes].reshape(-1, blocks.row_bytes)[:count]
