"""How weights are stored.

A matrix is cut into tiles of 16 rows, and a tile into blocks of `group` columns. A block is a run of
64-byte vectors in which each row has a 32-bit lane to itself, so that no sum crosses lanes:

- f32: a vector a column.
- 4 bits: a vector for 8 columns, even columns in the low nibbles; then 16 float16 scales.
- 8 bits: two vectors for 8 columns, even columns in the first; then the scales.

Rows and columns that don't fill a block are padding, which the products ignore.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

TILE = 16


@dataclass(frozen=True)
class Encoding:
    name: str
    bits: int
    group: int = 64
    levels: tuple[int, ...] = ()  # what each 4-bit code stands for, ascending, within 7 bits

    def __post_init__(self) -> None:
        ascending = list(self.levels) == sorted(set(self.levels) & set(range(-64, 64)))
        known = (self.bits, len(self.levels)) in ((4, 16), (8, 0), (32, 0)) and self.group in (16, 32, 64)
        if not (known and ascending):
            raise ValueError(f"no kernel reads {self}")

    @property
    def quantized(self) -> bool:
        return self.bits < 32

    @property
    def code_bytes(self) -> int:
        return TILE * self.group * self.bits // 8

    @property
    def block_bytes(self) -> int:
        return self.code_bytes + (2 * TILE if self.quantized else 0)

    @property
    def input_bytes(self) -> int:
        """The size of a group of inputs: floats, or int8 values, their scale, and -bias times their sum."""
        return self.group + 8 if self.quantized else 4 * self.group

    def prepared_bytes(self, columns: int) -> int:
        return -(-columns // self.group) * self.input_bytes

    def tiled_shape(self, rows: int, columns: int) -> tuple[int, int, int]:
        return -(-rows // TILE), -(-columns // self.group), self.block_bytes

    def size(self, rows: int, columns: int) -> int:
        tiles, groups, block = self.tiled_shape(rows, columns)
        return tiles * groups * block

    def decode_rows(self, tiles: NDArray[np.uint8], rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """The values of some rows of `tiles` [tiles, groups, block], padding columns included."""
        tile, lane = np.divmod(rows, TILE)
        words = tiles[..., : self.code_bytes].view(np.uint32).reshape(*tiles.shape[:2], -1, TILE)
        codes = np.ascontiguousarray(words[tile, :, :, lane]).view(np.uint8)  # [rows, groups, bytes]
        if not self.quantized:
            return codes.view(np.float32).reshape(len(rows), -1)
        if self.levels:
            values = np.array(self.levels, np.int8)[np.stack([codes & 15, codes >> 4], axis=-1)]
        else:
            values = codes.view(np.int8).reshape(*codes.shape[:2], -1, 2, 4).swapaxes(-1, -2)
        scales = tiles[..., self.code_bytes :].view(np.float16)[tile, :, lane].astype(np.float32)
        return (values.reshape(*scales.shape, -1) * scales[..., None]).reshape(len(rows), -1)


F32 = Encoding("f32", 32)
Q8 = Encoding("q8", 8)
Q4 = Encoding("q4", 4, levels=(-64, -47, -36, -28, -21, -15, -9, -4, 1, 7, 13, 19, 26, 34, 44, 57))
ENCODINGS = {encoding.name: encoding for encoding in (Q4, Q8, F32)}
