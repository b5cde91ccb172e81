"""Matrices against NumPy, bit for bit: every instruction set must do exactly this arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from instruction_sets import RUNNABLE
from support import same_bits

from coli.kernels.encodings import F32, Q2, Q3, Q4, Q8, TILE, Encoding
from coli.kernels.isa import NATIVE
from coli.kernels.matmul import Matrix
from coli.kernels.quantize import quantize
from coli.kernels.retile import retile
from coli.kernels.team import team

WIDEST = Encoding("widest", 4, 32, (-64, *range(-7, 7), 63))
every_isa = pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)
every_encoding = pytest.mark.parametrize("encoding", [Q4, Q8, F32, Q3, Q2, WIDEST], ids=lambda e: e.name)


def grouped(x, group):
    return np.pad(x, ((0, 0), (0, -x.shape[1] % group))).reshape(len(x), -1, group)


def reference(matrix, x):
    encoding, rows = matrix.encoding, np.arange(matrix.rows)
    x = grouped(x, encoding.group)
    if encoding.quantized:
        unit = matrix.tiles.copy()
        scales = encoding.scales(unit)
        weight_scales = scales[rows // TILE, :, rows % TILE].astype(np.float32)
        scales[:] = 1
        levels = grouped(encoding.decode_rows(unit, rows), encoding.group)
        peaks = abs(x).max(-1)
        codes = np.rint(x * (np.float32(127) / np.where(peaks, peaks, 1))[..., None])
        dots = np.einsum("ngc,rgc->nrg", codes.astype(int), levels.astype(int)).astype(np.float32)
        sums = dots * (weight_scales * (peaks / np.float32(127))[:, None])
    else:
        sums = (x[:, None] * grouped(matrix.take(rows), encoding.group)).cumsum(-1)[..., -1]
    return sums.cumsum(-1)[..., -1] + np.float32(0)  # unlike sum, cumsum adds in order


def matrix_of(weights, encoding, isa):
    return Matrix(quantize(weights, encoding), encoding, *weights.shape, isa)


@every_isa
@every_encoding
@settings(max_examples=30)
@given(st.integers(1, 70), st.integers(1, 200), st.integers(1, 80), st.integers(1, 3), st.randoms())
def test_any_shape(isa, encoding, rows, columns, count, threads, seeds):
    random = np.random.default_rng(seeds.getrandbits(32))
    weights, x = (random.standard_t(3, (n, columns)).astype(np.float32) for n in (rows, count))
    x[random.random(count) < 0.1] = 0
    matrix = matrix_of(weights, encoding, isa)
    team.use(threads)
    assert same_bits(matrix(x), reference(matrix, x))
    assert same_bits(matrix(x[:1]), reference(matrix, x[:1]))


@every_isa
@pytest.mark.parametrize("encoding", [Q4, Q8, WIDEST], ids=lambda e: e.name)
def test_the_largest_products_do_not_saturate(isa, encoding):
    matrix = matrix_of(np.ones((3, 128), np.float32), encoding, isa)
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), (13, 128))
    x = np.vstack([np.ones((1, 128), np.float32), -np.ones((1, 128), np.float32), signs])
    for byte in (0x00, 0xFF, 0x0F) if encoding.levels else (127, 256 - 127):
        matrix.tiles[..., : encoding.code_bytes] = byte
        assert np.array_equal(matrix(x), reference(matrix, x))


@every_isa
@every_encoding
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_row_alone(isa, encoding, poison):
    x = np.ones((3, 100), np.float32)
    x[1, 70] = poison
    out = matrix_of(np.ones((5, 100), np.float32), encoding, isa)(x)
    assert np.isfinite(out).tolist() == [[True] * 5, [False] * 5, [True] * 5]


@every_isa
@pytest.mark.parametrize("encoding", [Q4, Q8, Q3], ids=lambda e: e.name)
def test_float_inputs_are_not_rounded(isa, encoding):
    weights, x = np.random.default_rng(0).standard_normal((2, 31, 150), np.float32)
    matrix = matrix_of(weights, replace(encoding, float_inputs=True), isa)
    assert abs(matrix(x) - x.astype(float) @ matrix.take(np.arange(31)).T).max() < 2e-5
    assert same_bits(matrix(x[-1:]), matrix(x)[-1:])


@settings(max_examples=30)
@given(st.integers(2, 5), st.integers(1, 50), st.integers(1, 100), st.integers(1, 70))
def test_each_head_takes_its_own_matrix(heads, rows, columns, count):
    random = np.random.default_rng(count)
    parts = [matrix_of(w, Q4, NATIVE) for w in random.standard_normal((heads, rows, columns), np.float32)]
    x = random.standard_normal((heads, count, columns), np.float32)
    joint = Matrix(np.concatenate([part.tiles.ravel() for part in parts]), Q4, rows, columns, heads=heads)
    assert same_bits(joint(np.hstack(x)), np.hstack([part(own) for part, own in zip(parts, x, strict=True)]))


@every_isa
@pytest.mark.parametrize(("bits", "group"), [(8, 64), (4, 64), (4, 16), (2, 32)])
@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_published_codes_become_tiles_without_loss(isa, bits, group, rows, spans, repeats, per_row):
    random, levels = np.random.default_rng(rows), range(-(2**bits) // 2, 2**bits // 2)
    columns, spans = (spans * 28, 1) if per_row else (spans * repeats * group, spans)
    values, scales = random.choice(levels, (rows, columns)), random.random((rows, spans), np.float32)
    digits = (values % 256 if bits == 8 else values - levels[0]).reshape(rows, -1, 8 // bits)
    codes = (digits << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)
    encoding = Encoding("published", bits, group, tuple(levels) if bits < 8 else (), scale_bytes=4)
    matrix = Matrix(retile(codes, scales, columns, encoding), encoding, rows, columns, isa)
    assert np.array_equal(
        matrix.take(np.arange(rows)), np.float32(values) * scales.repeat(columns // spans, 1)
    )
    x = random.standard_normal((15, columns), np.float32)
    assert same_bits(matrix(x), reference(matrix, x))


def test_sizes_are_checked():
    data = quantize(np.ones((16, 64), np.float32), Q4)
    with pytest.raises(ValueError, match="not a 17 by 64 matrix"):
        Matrix(data, Q4, 17, 64)
    with pytest.raises(ValueError, match="don't fit"):
        Matrix(data, Q4, 16, 64)(np.ones((1, 65), np.float32))
