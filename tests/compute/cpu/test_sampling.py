import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy_sampler import drawn, filtered_weights, noise

from coli.compute.cpu.jit import kernel
from coli.compute.cpu.sampling import all_finite, sample, uniform

NONE = np.array([], np.int64)
SEEDS, POSITIONS = st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**62)
LENGTHS = st.sampled_from([1, 2, 15, 16, 17, 255, 256, 257, 1025, 5000, 70_001])
TEMPERATURES = st.sampled_from([1e-320, 1e-20, 1e-3, 1.0, 1000.0]) | st.floats(0.1, 3)
TOP_KS = st.sampled_from([0, 0, 1, 2, 40, 273, 4999, 5000, 2**31])
TOP_PS = st.sampled_from([1.0, 1.0, 0.0, 1e-300, 1 - 1e-9, 1 - 2**-53]) | st.floats(0.01, 1)
MIN_PS = st.sampled_from([0.0, 0.0, 1e-300, 1.0]) | st.floats(0, 1).map(lambda share: share**4)


def expect_the_same_tokens(logits, options, seed, draws=20):
    weights = filtered_weights(logits, *options)
    for position in range(draws):
        assert sample.run(logits, NONE, *options, seed, position) == drawn(weights, seed, position)


@kernel
def _uniform(seed: int, position: int) -> float:
    return uniform(seed, position)


@given(SEEDS, POSITIONS)
def test_the_noise_is_numpys_philox(seed, position):
    assert _uniform.run(seed, position) == noise(seed, position)


@pytest.mark.parametrize("spread", [0, 1e-4, 1, 5, 1e4])
@given(LENGTHS, st.tuples(TEMPERATURES, TOP_KS, TOP_PS, MIN_PS), SEEDS)
def test_tokens_match_numpy(spread, length, options, seed):
    random = np.random.default_rng(abs(seed))
    logits = spread * random.standard_normal(length, np.float32) + random.choice([0, -30, 1000]).item()
    logits = logits.round(random.choice([0, 2, 6]))  # with ties, and without
    masked = random.random(length) < random.choice([0, 0, 0.5, 0.999, 1])
    masked[random.integers(length)] = False
    logits[masked] = -np.inf
    assert sample.run(logits, NONE, 0.0, *options[1:], seed, 0) == logits.argmax()
    expect_the_same_tokens(logits, options, seed, draws=5)


@pytest.mark.parametrize("top_k", [0, 7, 5000])
@pytest.mark.parametrize("top_p", [1.0, 0.9])
@pytest.mark.parametrize("length", [152_000, 1_100_000])
def test_large_vocabularies(length, top_k, top_p):
    logits = np.random.default_rng(0).standard_normal(length, np.float32)
    logits[-3] = 8
    expect_the_same_tokens(logits, (1.0, top_k, top_p, 0.0), seed=1, draws=8)


@pytest.mark.parametrize("temperature", [1e-9, 1.0, 1000.0])
@pytest.mark.parametrize("middle", [-3, -1, 1e-20, 1, 1e6])
def test_top_k_tells_neighbouring_floats_apart(middle, temperature):
    bits = np.float32(middle).view(np.int32) + np.random.default_rng(0).permutation(12) - 6
    for top_k in range(1, 12):
        expect_the_same_tokens(bits.astype(np.int32).view(np.float32), (temperature, top_k, 1.0, 0.0), top_k)


EDGES = st.sampled_from([-np.inf, 0.0, -0.0, 1e-45, -1e-45, *np.finfo(np.float32).max * np.array([1, -1])])


@given(
    arrays(np.float32, st.integers(1, 40), elements=EDGES.map(np.float32) | st.floats(width=32)),
    st.tuples(TEMPERATURES, TOP_KS, TOP_PS, MIN_PS),
)
def test_any_floats_give_a_token_that_is_allowed(logits, options):
    allowed = np.flatnonzero(logits > -np.inf).tolist() or [-1]
    assert all(sample.run(logits, NONE, *options, 0, position) in allowed for position in range(20))


@pytest.mark.parametrize("largest", [-1e-45, 0, np.finfo(np.float32).max, np.finfo(np.float32).min])
@pytest.mark.parametrize("temperature", [1e-320, 1.0, 1000.0])
def test_ties_at_the_ends_of_the_floats(largest, temperature):
    logits = np.float32([-np.inf, largest, -np.inf, largest, largest])
    expect_the_same_tokens(logits, (temperature, 2, 0.5, 0.0), seed=0)


@pytest.mark.parametrize("length", [5, 16, 256, 300])
def test_only_the_banned_logits_change_and_none_past_the_end_counts(length):
    room = np.full(length + 300, 50, np.float32)
    room[:length] = -1 - np.arange(length)
    expected = room.copy()
    expected[[0, 2]] = -np.inf
    tokens = {sample.run(room[:length], np.array([0, 2, length]), 1.0, 2, 0.99, 0.0, 0, n) for n in range(50)}
    assert tokens == {1, 3} and (room == expected).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_all_finite_sees_each_place(bad):
    logits = np.full(40, np.finfo(np.float32).max)
    for place in range(40):
        logits[place] = bad
        assert all_finite.run(logits[:place]) and not all_finite.run(logits[: place + 1])
        assert not all_finite.run(logits)
        logits[place] = logits[place - 1]
