"""Random blocks of GGUF's types, for synthetic models: any codes, under scales that are chosen."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.random import Generator

from coli.compute.cpu.jit import Bytes
from coli.compute.encodings import byte_values
from coli.compute.quant.ggml import GgmlType, dequantize
from coli.compute.quant.ggml_blocks import BLOCKS
from coli.compute.quant.transpose import INVERTED, ZERO, Positions

_SAMPLE_COLUMNS = 1 << 16
_PIECE_BYTES = 1 << 20


def random_rows(
    kind: GgmlType, rows: int, columns: int, deviation: float, random: Generator
) -> Iterator[Bytes]:
    """The `random_blocks` of any number of rows, a few at a time."""
    step = max(_PIECE_BYTES // kind.row_bytes(columns), 1)
    for start in range(0, rows, step):
        yield random_blocks(kind, min(step, rows - start), columns, deviation, random)


def random_blocks(kind: GgmlType, rows: int, columns: int, deviation: float, random: Generator) -> Bytes:
    """[rows, row bytes], with a mean of zero and that standard deviation, as far as its scales reach."""
    encoding, count = kind.encoding, rows * columns // kind.block_columns
    if not encoding.quantized:
        values = deviation * random.standard_normal((rows, columns), np.float32)
        stored = values.view(np.uint16)[:, 1::2] if encoding.bfloat else values.astype(f"f{kind.block_bytes}")
        return np.ascontiguousarray(stored).view(np.uint8)
    scale = deviation / _unit_deviation(kind)
    if encoding.byte_scales:  # they are coarse, so two neighbours take turns
        sizes = _byte_scales(encoding.byte_scales)
        place = float(np.interp(scale**2, sizes**2, np.arange(len(sizes))))
        scales, chance = (sizes[int(place)], sizes[int(np.ceil(place))]), place % 1
    else:
        scales, chance = (scale, -scale), 0.5
    return _blocks(kind, scales, random.random(count) < chance, random).reshape(rows, -1)


def _byte_scales(dtype: str) -> np.ndarray:
    """By their byte, up to the first that is no number."""
    values = byte_values(dtype)
    return values[: np.isnan(values).argmax()].astype(np.float64)


@cache
def _unit_deviation(kind: GgmlType) -> float:
    """Of weights whose scale is 1."""
    firsts = np.zeros(_SAMPLE_COLUMNS // kind.block_columns, bool)
    blocks = _blocks(kind, (1.0,), firsts, np.random.default_rng(0))
    return float(np.sqrt(np.mean(dequantize(blocks, kind, kind.block_columns) ** 2)))


def _blocks(kind: GgmlType, scales: tuple[float, ...], which: np.ndarray, random: Generator) -> Bytes:
    """A block for each item of `which`, with that one of the scales."""
    block, encoding = BLOCKS[kind.name], kind.encoding
    assert block.scales is not None
    chosen, free = np.zeros((len(scales), 8 * block.size), np.uint8), np.ones(8 * block.size, np.uint8)

    def put(positions: Positions, numbers: np.ndarray) -> None:
        for place in positions:
            (bits,) = np.nonzero(place != ZERO)
            chosen[:, place[bits] % INVERTED] = (numbers[:, None] >> bits & 1) ^ (place[bits] >= INVERTED)
            free[place[bits] % INVERTED] = 0

    if encoding.byte_scales:
        put(block.scales, np.searchsorted(_byte_scales(encoding.byte_scales), scales))
    else:
        put(block.scales, np.array(scales, np.float16).view(np.uint16))
    if block.minimum is not None:  # it centres the levels
        put(
            block.minimum, (-np.mean(encoding.codebook) * np.array(scales)).astype(np.float16).view(np.uint16)
        )
    size = len(which) * block.size
    blocks = random.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size].reshape(-1, block.size)
    kept, given = np.packbits(free, bitorder="little"), np.packbits(chosen, axis=1, bitorder="little")
    for byte in np.flatnonzero(kept != 255):  # NumPy is slow on short rows
        blocks[:, byte] = blocks[:, byte] & kept[byte] | given[:, byte].take(which)
    return np.asarray(blocks, np.uint8)
