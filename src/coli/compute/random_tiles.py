"""Matrices for checks of the kernels, which need no quantiser."""

import numpy as np
from numpy.typing import NDArray

from coli.compute.encodings import E4M3, Encoding


def random_tiles(
    encoding: Encoding, rows: int, columns: int, random: np.random.Generator
) -> NDArray[np.uint8]:
    """Any codes, with scales over several powers of two that give weights of about 0.1."""
    size, shape = encoding.size(rows, columns), encoding.tiled_shape(rows, columns)
    if not encoding.quantized:
        floats = 0.1 * random.standard_normal(8 * size // encoding.bits, np.float32)
        if encoding.bfloat:
            return (floats.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        return floats.astype(f"f{encoding.bits // 8}").view(np.uint8)
    data, end = random.integers(256, size=size, dtype=np.uint8), size - encoding.factor_bytes
    scales, sub = encoding.scales(data[:end].reshape(shape)), encoding.sub_scales
    if encoding.byte_scales:
        scales[:] = random.integers(*((0, 40) if encoding.byte_scales == E4M3 else (119, 124)), scales.shape)
    else:
        largest = max(map(abs, encoding.codebook), default=128) * (2**sub.bits * sub.unit if sub else 1)
        scales[:] = random.standard_normal(scales.shape) ** 3 / 30 / largest
    data[end:].view(np.float32)[:] = 0.7
    return data
