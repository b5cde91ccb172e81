import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from coli import ColiError
from coli.decoding.sampler import Sampler, Sampling

NONE = np.array([], np.int64)


@given(st.floats(0.2, 3), st.integers(1, 250), st.floats(0.01, 1), st.floats(0, 1), st.integers(0, 999))
def test_filters_match_transformers(temperature, top_k, top_p, min_p, seed):
    logits = 2 * np.random.default_rng(seed).standard_normal(200, np.float32)
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p**3),
    ]
    expected = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits).double()[None]).softmax(
        -1
    )[0]
    tokens, weights = Sampler(Sampling(temperature, top_k, top_p, min_p**3), NONE).candidates(logits)
    assert tokens.tolist() == expected.nonzero().ravel().tolist()
    assert weights / weights.sum() == pytest.approx(expected[tokens].numpy())


def test_draws_follow_the_probabilities_and_skip_banned_rows():
    sampler, shares = Sampler(Sampling(1, seed=0), np.array([1])), np.float32([0.5, 9, 0.3, 0.15, 0.05])
    draws = np.bincount([sampler(np.log(shares), position) for position in range(10_000)])
    assert draws[1] == 0 and draws / 10_000 == pytest.approx([0.5, 0, 0.3, 0.15, 0.05], abs=0.015)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0},
        {"temperature": 1e-320},
        {"top_k": 1},
        {"top_p": 0},
        {"min_p": 1},
        {"top_k": 0, "top_p": 1, "min_p": 0},
    ],
    ids=str,
)
def test_the_edges_are_greedy(options):
    sampler = Sampler(Sampling(**options), np.array([0]))
    assert {sampler(np.float32([9, 1, 1.1, 1]), position) for position in range(50)} == {2}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_p": 2},
        {"top_k": 1.5},
        {"min_p": "1"},
        {"seed": 2**64},
    ],
    ids=str,
)
def test_values_out_of_range(options):
    with pytest.raises(ColiError, match=r"Give a (whole )?number from"):
        Sampling(**options)
