"""A tape's embedding has the bits of `Matrix.take`."""

import numpy as np
import pytest
from support import same_bits
from traced import Traced

from coli.compute.cpu.matmul import Matrix
from coli.compute.encodings import ENCODINGS, F32, Encoding, byte_values
from coli.compute.graph.standalone import linear

OTHERS = [
    Encoding("plain-q3", 3, codebook=(-63, -38, -22, -9, 3, 15, 29, 49)),  # as in older containers
    Encoding("published", 8, 64, scale_bytes=4),
    Encoding("published", 4, 16, tuple(range(-8, 8)), scale_bytes=4),
    Encoding("published", 2, 32, tuple(range(-2, 2)), scale_bytes=4),
]


def embedding(encoding, rows, columns):
    """Of random bytes, so with all codes and scales. Some bytes are those of zeros, of either sign."""
    random, size = np.random.default_rng(columns), encoding.size(rows, columns)
    data = random.integers(256, size=size, dtype=np.uint8)
    data.view(np.uint16)[random.random(size // 2) < 0.2] &= 0x8000
    matrix = Matrix(data, encoding, rows, columns)
    data[size - encoding.factor_bytes :].view(np.float32)[:] = 0.3
    if encoding.byte_scales:
        scales = encoding.scales(matrix.tiles)
        scales[~(abs(byte_values(encoding.byte_scales)[scales]) < 2.0**113)] = 0  # overflow or NaN
    return matrix, Traced(lambda x: linear(x.graph, matrix).embed(), np.zeros((rows + 1, 1)))


@pytest.mark.parametrize("encoding", [*ENCODINGS.values(), *OTHERS], ids=lambda e: f"{e.name}-{e.bits}")
def test_any_bytes_give_the_same_bits(encoding):
    for rows, columns in (1, 1), (40, 64), (17, 299):
        matrix, traced = embedding(encoding, rows, columns)
        tokens = np.random.default_rng(rows).permutation(rows)
        with np.errstate(all="ignore"):
            both = traced.alone(tokens.tolist()), matrix.take(tokens)
        assert same_bits(*(np.where(np.isnan(each), np.float32(np.nan), each) for each in both))


@pytest.mark.parametrize("token", [-1, 20])
def test_a_token_outside_the_matrix_makes_the_tape_exit(token):
    with pytest.raises(AssertionError, match="exits for Embed"):
        embedding(F32, 20, 64)[1].alone([3, token])
