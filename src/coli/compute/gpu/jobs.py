"""Tables of jobs for the product kernels, and the launches that run them."""

from collections import defaultdict

import numpy as np

from coli.compute.cpu.jit import IntRows, Ints
from coli.compute.encodings import TILE, Encoding
from coli.compute.gpu import MOST_BLOCKS, Launch, Words
from coli.compute.gpu.allocator import DeviceBuffer
from coli.compute.gpu.kernels.matmul import MANY_ROWS, Product

MOST_WORDS_A_ROW = 2 + 2 * MANY_ROWS  # of a table. The rows of a longer job share its words.
MOST_ROWS = MOST_BLOCKS // 2  # so that gate and up fit one grid
_FEW_ROWS = 3  # up to so many on average, each gets a job of its own


def rows_of_jobs(starts: Ints, counts: Ints) -> tuple[Ints, IntRows]:
    """Cut runs of rows into jobs: each job's run, and its rows. A short job repeats its last row."""
    size = 1 if counts.sum() <= _FEW_ROWS * len(counts) else MANY_ROWS
    jobs = -(-counts // size)
    runs = np.repeat(np.arange(len(jobs)), jobs)
    firsts = (np.arange(len(runs)) - (jobs.cumsum() - jobs)[runs]) * size
    return runs, starts[runs, None] + np.minimum(firsts[:, None] + np.arange(size), counts[runs, None] - 1)


class Jobs:
    """Products that don't depend on each other. Those of one kernel, buffer and shape share a launch."""

    def __init__(self) -> None:
        self._tables = defaultdict[tuple[Product, DeviceBuffer, int, int], list[IntRows]](list)

    def add(
        self,
        encoding: Encoding,
        shape: tuple[int, int],
        base: DeviceBuffer,
        starts: Ints,
        sources: IntRows,
        targets: IntRows,
        biases: Ints | None = None,
    ) -> None:
        """A job for each of the `starts` of a matrix, with the offsets of its rows and their outputs."""
        tiles, groups, block = encoding.tiled_shape(*shape)
        table = [starts, starts + tiles * groups * block // 4, sources, targets]
        table += [] if biases is None else [biases]
        kernel = Product(encoding, sources.shape[1], biases is not None)
        self._tables[kernel, base, shape[0], groups].append(np.column_stack(table))

    def lay_out(self, given: list[Words]) -> list[Launch]:
        """Append the tables to what the device will be given."""
        launches = []
        for (kernel, base, outputs, groups), tables in self._tables.items():
            whole, tiles = np.concatenate(tables, dtype=np.uint32, casting="unsafe"), -(-outputs // TILE)
            for first in range(0, len(whole), MOST_BLOCKS):
                table = whole[first : first + MOST_BLOCKS]
                arguments = sum(map(len, given)), tiles, groups, outputs
                launches.append(Launch(kernel, base.buffer, kernel.columns(tiles), len(table), arguments))
                given.append(table.ravel())
        return launches
