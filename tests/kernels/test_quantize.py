import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coli.kernels.encodings import F32, Q2, Q3, Q4, Q8
from coli.kernels.matmul import Matrix
from coli.kernels.quantize import LARGEST_WEIGHT, quantize

with_levels = pytest.mark.parametrize("encoding", [Q4, Q3, Q2], ids=lambda e: e.name)


def round_trip(weights, encoding):
    return Matrix(quantize(weights, encoding), encoding, *weights.shape).take(np.arange(len(weights)))


def nearest_levels(weights, scales, encoding):
    levels = np.array(encoding.levels)
    return levels[abs((weights / scales)[..., None] - levels).argmin(-1)] * scales


@st.composite
def matrices(draw, columns=st.integers(1, 200)):  # noqa: B008
    random, size = np.random.default_rng(draw(st.integers(0, 2**32))), 10 ** draw(st.floats(-2, 3))
    return (size * random.standard_t(5, (draw(st.integers(1, 40)), draw(columns)))).astype(np.float32)


@given(matrices())
def test_f32_is_lossless(weights):
    assert np.array_equal(round_trip(weights, F32), weights)


@given(matrices())
def test_q8_is_within_half_a_step(weights):
    error = abs(round_trip(weights, Q8) - weights)
    for first in range(0, weights.shape[1], 64):
        step = abs(weights[:, first : first + 64]).max(1, keepdims=True) / 127
        rounding_of_the_scale = 127 * np.maximum(step * 2.0**-11, 2.0**-25)
        assert (error[:, first : first + 64] <= step / 2 + rounding_of_the_scale).all()


@with_levels
@given(matrices(st.integers(8, 64)))
def test_each_weight_takes_the_nearest_level(encoding, weights):
    tiles = quantize(weights, encoding).reshape(-1, encoding.block_bytes)
    scales = tiles[:, encoding.code_bytes :].view(np.float16).reshape(-1, 1)[: len(weights)].astype(float)
    least = abs(nearest_levels(weights, scales, encoding) - weights)
    assert (abs(round_trip(weights, encoding) - weights) <= least + 1e-4 * abs(scales)).all()


@with_levels
def test_the_search_is_close_to_trying_every_scale(encoding):
    weights = np.random.default_rng(0).standard_normal((200, 64), np.float32)
    shares = np.linspace(0.3, 1.6, 500)
    peaks = abs(weights).max(1, keepdims=True)
    errors = [
        ((nearest_levels(weights, peaks * s / 64, encoding) - weights) ** 2).sum(1)
        for s in (*shares, *-shares)
    ]
    assert ((round_trip(weights, encoding) - weights) ** 2).sum() < 1.02 * np.min(errors, 0).sum()


@pytest.mark.parametrize("encoding", [Q4, Q8], ids=lambda e: e.name)
@pytest.mark.parametrize("value", [0, 1e-38, 1e-12, -3.5, LARGEST_WEIGHT, -LARGEST_WEIGHT])
def test_extreme_groups(encoding, value):
    weights = np.full((2, 70), value, np.float32)
    weights[1, 1:] = 0
    assert abs(round_trip(weights, encoding) - weights).max() <= 0.1 * abs(value) + 1e-7
