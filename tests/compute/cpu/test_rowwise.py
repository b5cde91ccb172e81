import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import same_bits
from traced import of_rows

from coli.compute.cpu.rowwise import NEIGHBOURS, UNDO_NEIGHBOURS
from coli.compute.graph.ops import experts
from coli.compute.graph.ops.rowwise import concat, cos_sin, rms_norm, rotate, softmax


@st.composite
def rows(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape, size = (draw(st.integers(1, 40)), draw(st.integers(1, 100))), draw(st.sampled_from([0.01, 1, 30]))
    return size * random.standard_normal(shape, np.float32)


def top_k(x, k):
    def chosen(x, places):
        ids, values = experts.top_k(x, k)
        return concat(experts.gather(places, ids), values)

    return np.split(of_rows(chosen, x, np.indices(x.shape)[1]), 2, axis=1)


@given(rows())
def test_rms_norm(x):
    expected = torch.rms_norm(torch.tensor(x), x.shape[1:], torch.tensor(x[0]), 1e-5)
    assert_allclose(of_rows(lambda h: rms_norm(h, h.graph.constant(x[0]), 1e-5), x), expected, rtol=2e-6)


@given(rows())
def test_rms_norm_with_a_weight_for_each_stream(x):
    heads = np.stack([x, x[::-1]])[None]
    expected = torch.rms_norm(torch.tensor(heads), x.shape[1:], eps=1e-5).numpy() * (x + 1)
    found = of_rows(lambda h: rms_norm(h, h.graph.constant(x), 1e-5, offset=1), heads)
    assert_allclose(found.reshape(heads.shape), expected, rtol=2e-6)


@given(rows())
def test_softmax(x):
    assert_allclose(of_rows(softmax, x), torch.tensor(x).softmax(-1), rtol=2e-6, atol=1e-37)


def test_exp_is_good_to_two_units_in_the_last_place():
    x = np.linspace(-86, -20, 100_000, dtype=np.float32)  # beside a 0 the sum is exactly 1
    assert_allclose(of_rows(softmax, np.c_[x, 0 * x])[:, 0], np.exp(x.astype(float)), rtol=2.0**-22)


@given(rows(), st.data())
def test_top_k_breaks_ties_by_place(x, data):
    x, k = np.rint(x), data.draw(st.integers(1, x.shape[1]))
    chosen, values = top_k(x, k)
    assert np.array_equal(chosen, np.argsort(-x, kind="stable")[:, :k])
    assert np.array_equal(values, np.take_along_axis(x, chosen.astype(int), 1))


def test_top_k_of_damaged_scores_still_gives_distinct_places():
    chosen, _ = top_k(np.float32([[np.nan, -np.inf, 1, np.nan, np.inf]]), 5)
    assert chosen.tolist() == [[4, 2, 0, 1, 3]]


@given(rows())
def test_a_scaled_sum_rounds_twice(x):
    assert same_bits(of_rows(lambda total, x: total + x * 0.22, x[::-1], x), x[::-1] + x * np.float32(0.22))


def turned(pairs, first, frequencies):
    positions = np.arange(first, first + len(pairs), dtype=np.float32)
    return pairs * np.exp(1j * (positions[:, None, None] * frequencies).astype(float))


@given(st.integers(1, 40), st.integers(1, 3), st.integers(1, 20), st.integers(0, 2**20))
def test_rope(half, heads, count, first):
    x = np.random.default_rng(half).standard_normal((count, heads, 2 * half), np.float32)
    frequencies = np.float32(10_000 ** -np.linspace(0, 1, half))
    found = of_rows(lambda x: rotate(x, cos_sin(x.graph, frequencies, first)), x)
    expected = turned(x[..., :half] + 1j * x[..., half:], first, frequencies)
    assert_allclose(found[..., :half] + 1j * found[..., half:], expected, atol=2e-6)


@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(0, 20), st.integers(0, 20))
def test_rope_on_neighbours_in_part_of_a_head_can_be_undone(half, before, after):
    x = np.random.default_rng(half).standard_normal((5, 2, before + 2 * half + after), np.float32)
    frequencies, own = np.float32(10_000 ** -np.linspace(0, 1, half)), slice(before, before + 2 * half)

    def rope(pairing, x):
        return of_rows(lambda x: rotate(x, cos_sin(x.graph, frequencies, 900), pairing, before), x)

    expected, pairs = x.copy(), turned(x[..., own][..., ::2] + 1j * x[..., own][..., 1::2], 900, frequencies)
    expected[..., own] = np.concatenate([pairs.real, pairs.imag], -1)
    assert_allclose(found := rope(NEIGHBOURS, x), expected, atol=2e-6)
    assert_allclose(rope(UNDO_NEIGHBOURS, found), x, atol=2e-6)
