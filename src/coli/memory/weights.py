"""The dense weights in memory, and the embedding, whose rows are read when a token needs them."""

from itertools import accumulate
from types import SimpleNamespace

import numpy as np

from coli.checkpoint.container import Container, Extent
from coli.checkpoint.layout import ALIGNMENT, Part, Record, aligned
from coli.kernels.encodings import TILE
from coli.kernels.jit import Bytes, Floats, Ints, Rows
from coli.kernels.matmul import Matrix
from coli.memory.arena import allocate
from coli.memory.reader import Reader
from coli.progress import Progress


class Weights:
    """Gives a family its tensors by the table's names: a `Matrix` for each matrix, floats for each vector."""

    def __init__(self, container: Container, reader: Reader, progress: Progress) -> None:
        layout = container.layout
        records = [layout.outer, *layout.dense]
        *starts, size = accumulate((record.size for record in records), initial=0)
        memory = allocate(size)
        placed = [(record, memory[start:]) for record, start in zip(records, starts, strict=True)]
        reads = [reader.submit(container.extent(record), buffer) for record, buffer in placed]
        with progress.task("Loading dense weights", size) as advance:
            for record, read in zip(records, reads, strict=True):
                read.result()
                advance(record.size)
        self.outer, *self._layers = (_tensors(record, buffer) for record, buffer in placed)
        self._embedding: Matrix | _StoredRows = (
            _StoredRows(layout.embedding.parts[0], container.extent(layout.embedding), reader)
            if layout.embedding
            else self.outer.head
        )

    def layer(self, index: int) -> SimpleNamespace:
        return self._layers[index]

    def embed(self, tokens: Ints) -> Rows:
        return self._embedding.take(tokens)


def _tensors(record: Record, buffer: Bytes) -> SimpleNamespace:
    def tensor(part: Part) -> Matrix | Floats:
        data = buffer[part.start : part.stop]
        if part.tiled:
            heads, rows, columns = part.tensor.head_shape
            return Matrix(data, part.encoding, rows, columns, heads=heads)
        return data.view(np.float32).reshape(part.shape)

    return SimpleNamespace(**{part.key: tensor(part) for part in record.parts})


class _StoredRows:
    def __init__(self, part: Part, extent: Extent, reader: Reader) -> None:
        self._encoding, self._columns = part.encoding, part.tensor.shape[-1]
        self._extent, self._reader = extent, reader
        self._tile_bytes = part.encoding.size(TILE, self._columns)
        self._buffer = allocate(aligned(self._tile_bytes) + ALIGNMENT)

    def take(self, rows: Ints) -> Rows:
        out = np.empty((len(rows), self._columns), np.float32)
        tiles, lanes = np.divmod(rows, TILE)
        for tile in set(tiles.tolist()):
            start = self._extent.start + tile * self._tile_bytes
            skipped = start % ALIGNMENT
            self._reader.read(
                Extent(self._extent.path, start - skipped, aligned(skipped + self._tile_bytes)), self._buffer
            )
            matrix = Matrix(
                self._buffer[skipped : skipped + self._tile_bytes], self._encoding, TILE, self._columns
            )
            out[tiles == tile] = matrix.take(lanes[tiles == tile])
        return out
