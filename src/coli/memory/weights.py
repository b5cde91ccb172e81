"""The dense weights in memory, and the embedding, whose rows are read when a token needs them."""

from itertools import accumulate
from types import SimpleNamespace

import numpy as np

from coli.checkpoint.layout import Part, Record
from coli.checkpoint.store import Extent, Store
from coli.kernels.encodings import TILE
from coli.kernels.jit import Bytes, Floats, Ints, Rows
from coli.kernels.matmul import Matrix
from coli.memory.arena import allocate
from coli.memory.reads import ReadQueue
from coli.progress import Progress


class Weights:
    """Gives a family its tensors by the table's names: a `Matrix` for each matrix, floats for each vector."""

    def __init__(self, store: Store, reader: ReadQueue, progress: Progress) -> None:
        self._store, self._reader, layout = store, reader.reader, store.layout
        records = [layout.outer, *layout.dense]
        *starts, size = accumulate((record.size for record in records), initial=0)
        memory = allocate(size)
        placed = [(record, memory[start:]) for record, start in zip(records, starts, strict=True)]
        reads = []
        if layout.embedding and isinstance(embedding := store.stored(layout.embedding), Extent):
            reads.append((reader.run(lambda: reader.reader.verify(embedding)), embedding.size))
        reads += [(reader.submit(store.stored(record), buffer), record.size) for record, buffer in placed]
        with progress.task("Loading dense weights", sum(size for _, size in reads)) as advance:
            for read, size in sorted(
                reads, key=lambda pair: pair[1] > layout.dense[0].size
            ):  # the long ones last
                reader.finish(read)
                advance(size)
        self.outer, *self._layers = (_tensors(record, buffer) for record, buffer in placed)

    def layer(self, index: int) -> SimpleNamespace:
        return self._layers[index]

    def embed(self, tokens: Ints) -> Rows:
        if not (record := self._store.layout.embedding):
            rows: Rows = self.outer.head.take(tokens)
            return rows
        encoding, columns = record.parts[0].encoding, record.parts[0].tensor.shape[-1]
        out, (tiles, lanes) = np.empty((len(tokens), columns), np.float32), np.divmod(tokens, TILE)
        for tile in set(tiles.tolist()):
            data = self._store.embedding_tile(self._reader, tile).reshape(encoding.tiled_shape(TILE, columns))
            out[tiles == tile] = encoding.decode_rows(data, lanes[tiles == tile])[:, :columns]
        return out


def _tensors(record: Record, buffer: Bytes) -> SimpleNamespace:
    def tensor(part: Part) -> Matrix | Floats:
        data = buffer[part.start : part.stop]
        if part.tiled:
            heads, rows, columns = part.tensor.head_shape
            return Matrix(data, part.encoding, rows, columns, heads=heads)
        return data.view(np.float32).reshape(part.shape)

    return SimpleNamespace(**{part.key: tensor(part) for part in record.parts})
