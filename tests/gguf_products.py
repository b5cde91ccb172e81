"""GGUF's encodings against NumPy on their decoded values, bit for bit."""

import numpy as np
from support import same_bits

from coli.compute.cpu.isa import NATIVE
from coli.compute.cpu.matmul import Matrix
from coli.compute.encodings import GGUF_ENCODINGS, TILE
from coli.compute.random_tiles import random_tiles

ALL = [encoding for encoding in GGUF_ENCODINGS.values() if encoding.only_in_gguf]
ROWS, COLUMNS = 40, 768


def named(value):
    return value.name


def decoded_with(matrix, scale, minimum):
    """[rows, groups, columns], were all scales and minimums these."""
    tiles = matrix.tiles.copy()
    matrix.encoding.scales(tiles)[..., :TILE] = scale
    matrix.encoding.scales(tiles)[..., TILE:] = minimum
    return matrix.encoding.decode_rows(tiles, np.arange(matrix.rows)).reshape(matrix.rows, tiles.shape[1], -1)


def reference(matrix, x):
    encoding, rows = matrix.encoding, np.arange(matrix.rows)
    x = x.reshape(len(x), -1, encoding.group)
    if not encoding.quantized:
        sums = (x[:, None] * matrix.take(rows).reshape(len(rows), *x.shape[1:])).cumsum(-1)[..., -1]
        return sums.cumsum(-1)[..., -1] + np.float32(0)  # unlike sum, cumsum adds in order
    peaks, stored = abs(x).max(-1), encoding.scales(matrix.tiles).astype(np.float32)
    codes = np.rint(x * (np.float32(127) / peaks)[..., None]).astype(float)
    dots, sums = (
        np.einsum("ngc,rgc->nrg", codes, decoded_with(matrix, *factors)).astype(np.float32)
        for factors in ((1, 0), (0, 1))
    )
    scales, input_scales = stored[rows // TILE, :, rows % TILE], (peaks / np.float32(127))[:, None]
    if encoding.minimum:
        terms = (dots * scales + sums * stored[rows // TILE, :, TILE + rows % TILE]) * input_scales
    else:
        terms = dots * (scales * input_scales)
    return terms.cumsum(-1)[..., -1] + np.float32(0)


def random_matrix(encoding, isa=NATIVE, rows=ROWS, seed=0):
    data = random_tiles(encoding, rows, COLUMNS, np.random.default_rng(seed))
    return Matrix(data, encoding, rows, COLUMNS, isa)


def inputs(count):
    return np.random.default_rng(count).standard_t(3, (count, COLUMNS)).astype(np.float32)


def expect_the_products_of_the_decoded_values(encoding, isa):
    matrix, x = random_matrix(encoding, isa), inputs(79)  # a chunk, and then every size of block
    x[:2] = [[1], [-1]]
    for rows in (x, x[-1:], x[-5:]):
        assert same_bits(matrix(rows), reference(matrix, rows))
    exact = x.astype(float) @ matrix.take(np.arange(ROWS)).T
    assert np.linalg.norm(matrix(x) - exact) < 0.03 * np.linalg.norm(exact)

    for byte in (0x00, 0x77, 0x7F, 0x80, 0xFF) if encoding.quantized else ():  # nothing saturates
        matrix.tiles[..., : encoding.scales_start] = byte
        for rows in (x[:3], x[:6]):
            assert np.array_equal(matrix(rows), reference(matrix, rows))
