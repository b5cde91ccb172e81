"""Random bytes, fast enough to keep a drive busy."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

PIECE_BYTES = 1 << 18  # stays in a core's cache from being made until it is written


def random_bytes(random: np.random.Generator, size: int) -> NDArray[np.uint8]:
    return random.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size]


def random_pieces(random: np.random.Generator, size: int, unit: int = 1) -> Iterator[NDArray[np.uint8]]:
    """`size` bytes, in pieces of whole units."""
    step = max(1, PIECE_BYTES // unit) * unit
    for start in range(0, size, step):
        yield random_bytes(random, min(step, size - start))


def symmetric_int8(piece: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Without -128, which no quantiser gives and which has no negative."""
    piece += (piece == 128).view(np.uint8)
    return piece


def uneven(scale: float, random: np.random.Generator, count: int) -> NDArray[np.float32]:
    """Scales that vary around `scale`, as a quantiser's do."""
    return np.asarray((random.random(count, np.float32) / 2 + 0.75) * scale, np.float32)


def root_mean_square(values: NDArray[np.generic]) -> float:
    return float(np.sqrt(np.mean(values.astype(np.float64) ** 2)))
