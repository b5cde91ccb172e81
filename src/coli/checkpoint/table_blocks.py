"""How a table's rows lie in a file: one after another, each in a type of GGUF's, and not in tiles.

A container groups them in blocks that each end in a checksum, so that one small read gives a checked row.
That is a stored format: changing it needs a new format version.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from coli.compute.cpu.jit import Bytes, Rows
from coli.compute.encodings import F32, GGUF_ENCODINGS, Encoding
from coli.compute.quant.ggml import BY_NAME, GgmlType

MOST_FILE_ROWS = 1 << 22  # a file is what a conversion waits for, redoes, and frees its source by
_PAGE_BYTES, _CHECKSUM_BYTES = 4096, 8
_Q8_0 = GGUF_ENCODINGS["Q8_0"]


class RowBlocks(NamedTuple):
    type: GgmlType
    columns: int
    rows: int  # of a block
    size: int

    @classmethod
    def packed(cls, kind: GgmlType, columns: int) -> "RowBlocks":
        """As in a GGUF."""
        return cls(kind, columns, 1, kind.row_bytes(columns))

    @property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.columns)

    def count(self, rows: int) -> int:
        return -(-rows // self.rows)

    def sealed(self, pieces: Iterable[Bytes], seed: int) -> Iterator[Bytes]:
        """A container's file, from the bytes of its rows."""
        full, rest = self.rows * self.row_bytes, np.empty(0, np.uint8)
        for piece in pieces:
            rest = np.concatenate([rest, piece.ravel()])
            whole, rest = np.split(rest, [len(rest) - len(rest) % full])
            yield self._sealed(whole.reshape(-1, full), seed)
            seed += len(whole) // full
        if len(rest):
            yield self._sealed(rest[None], seed)

    def _sealed(self, contents: Bytes, seed: int) -> Bytes:
        blocks = np.zeros((len(contents), self.size), np.uint8)
        blocks[:, : contents.shape[1]] = contents
        sums = [_checksum(block.data, seed + number) for number, block in enumerate(blocks)]
        blocks.view("<u8")[:, -1] = np.array(sums, np.uint64)
        return blocks.ravel()


@cache
def container_blocks(encoding: Encoding, columns: int) -> RowBlocks:
    kind = BY_NAME[next(name for name, each in GGUF_ENCODINGS.items() if each == encoding)]
    least = kind.row_bytes(columns) + _CHECKSUM_BYTES
    size = least + -least % _PAGE_BYTES
    return RowBlocks(kind, columns, (size - _CHECKSUM_BYTES) // kind.row_bytes(columns), size)


def seed_of(revision: str, record: str) -> int:
    """Of a file's first block, and counting up from there: so a block passes only in its own place."""
    return xxhash.xxh3_64_intdigest(f"{revision} {record}".encode()) >> 1


def _checksum(block: memoryview, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(block[:-_CHECKSUM_BYTES], seed)


def is_intact(block: memoryview, seed: int) -> bool:
    return _checksum(block, seed) == int.from_bytes(block[-_CHECKSUM_BYTES:], "little")


def table_encoding(widths: Iterable[int], quantized: bool) -> Encoding:
    """Eight bits, as for an embedding: fewer would save only disk, and no time."""
    return _Q8_0 if quantized and not any(width % _Q8_0.group for width in widths) else F32


def encode_rows(values: Rows, encoding: Encoding) -> Bytes:
    """In an encoding that `table_encoding` gives."""
    if encoding == F32:
        return values.view(np.uint8)
    groups = values.reshape(-1, _Q8_0.group)
    peaks = np.abs(groups).ravel()
    while len(peaks) > len(groups):  # NumPy is slow to reduce short rows
        peaks = np.maximum(peaks[::2], peaks[1::2])
    scales = (peaks / 127).astype("<f2")[:, None]
    steps = groups * (1 / np.where(scales, scales, np.inf).astype(np.float32))
    codes = np.clip(np.rint(steps, out=steps), -127, 127, out=steps).astype(np.int8)
    return np.hstack([scales.view(np.uint8), codes.view(np.uint8)]).reshape(len(values), -1)
