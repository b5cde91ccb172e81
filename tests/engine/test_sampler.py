import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from numpy_sampler import drawn as numpy_draw
from numpy_sampler import filtered_weights

from coli import ColiError
from coli.compute.cpu.jit import Floats, Ints, kernel
from coli.compute.cpu.sampling import Float64, argmax, curve_of, least_passing, weight
from coli.engine.sampler import Sampler, not_before
from coli.engine.sampling import Sampling
from coli.text.logprobs import logprob_of

NONE = np.array([], np.int64)


@kernel
def native_weights(
    logits: Floats, temperature: Float64, top_k: int, top_p: Float64, min_p: Float64, room: Floats, out: Ints
) -> int:
    """What the kernel draws from. Returns the total that it takes them to have."""
    curve = curve_of(logits[argmax((logits, room))], temperature, len(logits))
    least, total = least_passing((logits, room), curve, top_k, top_p, min_p)
    for token in range(len(logits)):
        out[token] = weight(logits[token], curve) if logits[token] >= least else 0
    return total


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
    options, expected = (temperature, top_k, top_p, min_p**3), expected.numpy()
    weights = filtered_weights(logits, *options)
    assert np.flatnonzero(weights).tolist() == np.flatnonzero(expected).tolist()
    assert weights / weights.sum() == pytest.approx(expected)
    total = native_weights.run(logits, *options, np.empty(1, np.float32), native := np.empty(200, np.int64))
    assert native[expected > 2**-50].all() and not native[expected == 0].any()
    assert native / total == pytest.approx(expected, rel=1e-8, abs=2**-50)


@pytest.mark.parametrize("top_k", [0, 40])
@pytest.mark.parametrize("top_p", [1, 0.5, 0.99])
@pytest.mark.parametrize("min_p", [0, 0.02])
def test_shortcuts_change_no_token(top_k, top_p, min_p):
    random = np.random.default_rng(0)
    for seed in range(100):
        logits = random.standard_normal(2000, np.float32) * random.choice([0, 1, 4]).item()
        logits = logits.round(random.choice([0, 6]))  # with ties, and without
        logits[1:][random.random(1999) < random.choice([0, 0.99])] = -np.inf
        options = (random.uniform(0.2, 2), top_k, top_p, min_p)
        expected = numpy_draw(filtered_weights(logits, *options), seed, 7)
        assert Sampler(Sampling(*options, seed), NONE)(logits.copy(), 7) == expected


@pytest.mark.parametrize("seed", [-(2**63), -2, 2**63 - 1, 2**63, 2**64 - 1])
def test_a_seed_has_64_bits_signed_or_not(seed):
    token = Sampler(Sampling(1, seed=seed), NONE)(np.zeros(5000, np.float32), 3)
    assert token == numpy_draw(np.ones(5000), seed, 3)


def chi_square_tail(counts, shares):
    expected = counts.sum() * shares
    statistic = ((counts - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(shares) - 1) / 2), torch.tensor(statistic / 2)).item()


@pytest.mark.parametrize("varied", ["position", "seed"])
def test_draws_follow_the_probabilities_and_are_independent(varied):
    logits = np.float32([1, 9, 0.5, 0, -0.5, 1.5, -4, -np.inf])
    scores = torch.tensor(logits).double().index_fill(0, torch.tensor([1]), -np.inf)[None]
    shares = transformers.TopPLogitsWarper(0.99)(None, scores / 1.3).softmax(-1)[0].numpy()
    kept = np.flatnonzero(shares)

    def draw(seed, position):
        return Sampler(Sampling(1.3, top_p=0.99, seed=seed), np.array([1]))(logits.copy(), position)

    draws = np.array([draw(0, n) if varied == "position" else draw(n, 0) for n in range(6000)])
    assert set(draws) == set(kept) == {0, 2, 3, 4, 5}
    counts, shares = np.bincount(draws)[kept], shares[kept]
    assert chi_square_tail(counts, shares) > 0.001
    assert chi_square_tail(counts, shares**1.2 / (shares**1.2).sum()) < 0.001  # it sees a wrong temperature
    first, second = np.searchsorted(kept, draws).reshape(-1, 2).T
    assert chi_square_tail(np.bincount(first * len(kept) + second), np.outer(shares, shares).ravel()) > 0.001


@pytest.mark.parametrize("penalty", [0.7, 1.3])
def test_bias_and_repetition_penalty_match_transformers(penalty):
    random, bias, ids = np.random.default_rng(0), {3: 2.5, 7: -1.5, 20: 0.5}, [3, 5, 5, 7, 9]
    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor([[[token], value] for token, value in bias.items()]),
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
        ]
    )
    sampler = Sampler(Sampling(repetition_penalty=penalty, logit_bias=bias), NONE, ids[:3], ids[3:])
    for _ in range(30):
        logits = 2 * random.standard_normal(50, np.float32)
        expected = processors(torch.tensor([ids]), torch.tensor(logits)[None])[0].numpy()
        ids.append(sampler(logits, len(ids)))
        assert logits == pytest.approx(expected) and ids[-1] == expected.argmax()


def test_presence_and_frequency_count_the_answer_but_not_the_prompt():
    sampler = Sampler(Sampling(presence_penalty=0.5, frequency_penalty=0.25), NONE, [0, 0], [1, 2, 2])
    assert sampler(np.float32([0, 0, 0, 1, 0]), 5) == 3
    sampler.adjust(logits := np.zeros(5, np.float32))
    assert logits.tolist() == [0, -0.75, -1, -0.75, 0]


def test_a_continued_answer_is_the_uncut_one():
    sampling = Sampling(1, seed=3, repetition_penalty=1.5, presence_penalty=1, frequency_penalty=0.5)
    logits = np.random.default_rng(0).standard_normal((40, 12), np.float32)

    def answer(earlier):
        sampler = Sampler(sampling, NONE, [1, 2], earlier)
        return earlier + [sampler(logits[n].copy(), n) for n in range(len(earlier), 40)]

    assert answer(answer([])[:15]) == answer([])


@pytest.mark.parametrize("temperature", [0, 1000])
def test_a_mask_beats_the_bias_and_a_ban_beats_the_model(temperature):
    def drawn(logits, bias):
        sampler = Sampler(Sampling(temperature, seed=0, logit_bias=bias), NONE)
        return {sampler(np.float32(logits), position) for position in range(30)}

    assert drawn([-np.inf, 500, 0], {0: 100, "1": -100}) == {2}
    assert drawn([-np.inf, 0, -np.inf], {0: 100, "1": -100}) == {1}


def test_a_ban_gives_way_when_only_padding_is_left():
    sampler = Sampler(Sampling(logit_bias={0: -100}), np.array([1]))
    assert sampler(np.float32([0, 5, -np.inf]), 0) == 0


@pytest.mark.parametrize("other", range(1, 5))
def test_a_stop_is_put_off_while_any_other_token_is_allowed(other):
    choose, logits = not_before(Sampler(Sampling(), NONE), [0], 1), np.float32([9, *[-np.inf] * 4])
    assert choose(logits.copy(), 0) == 0
    logits[other] = 0
    assert (choose(logits.copy(), 0), choose(logits.copy(), 1)) == (other, 0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_no_token_is_left(temperature):
    with pytest.raises(ColiError, match="Every token is ruled out"):
        Sampler(Sampling(temperature), np.array([1]))(np.float32([-np.inf, 0]), 0)


@pytest.mark.parametrize("bias", [[1], {"the": 1}, {-1: 1}, {1.5: 1}, {True: 1}, {1: 101}, {1: "1"}, {9: 1}])
def test_bad_biases(bias):
    with pytest.raises(ColiError, match=r"logit_bias.*Give"):
        Sampler(Sampling(logit_bias=bias), NONE, vocab_size=9)


def test_a_greedy_model_keeps_its_repetition_penalty():
    config = {"do_sample": False, "temperature": 0.7, "repetition_penalty": 1.1}
    assert Sampling.recommended(config) == Sampling(repetition_penalty=1.1)


def test_all_of_a_models_defaults_apply_unless_a_request_has_its_own():
    stated = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1}
    stated |= {"presence_penalty": 1.5, "frequency_penalty": 0.5}
    defaults = Sampling.recommended({"do_sample": True, **stated})
    assert Sampling(frequency_penalty=0).over(defaults) == Sampling(**stated | {"frequency_penalty": 0})


@pytest.mark.parametrize("top", [0, 1, 20])
def test_logprobs_match_torch(top):
    logits = 100 + 5 * np.random.default_rng(0).standard_normal(1000, np.float32)
    original = logits.copy()
    expected = torch.tensor(logits).double().log_softmax(0)
    token, logprob, likeliest = logprob_of(logits, 17, top)
    assert (token, logprob) == (17, pytest.approx(expected[17].item(), abs=1e-6))
    values, tokens = (column.tolist() for column in expected.topk(top))
    assert likeliest == [(t, pytest.approx(v, abs=1e-6)) for t, v in zip(tokens, values, strict=True)]
    assert (logits == original).all()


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
        {"repetition_penalty": 0},
        {"presence_penalty": 3},
        {"frequency_penalty": -np.inf},
    ],
    ids=str,
)
def test_values_out_of_range(options):
    with pytest.raises(ColiError, match=r"Give a (whole )?number from"):
        Sampling(**options)


def test_minus_one_is_a_random_seed_and_no_top_k():
    def drawn(seed):
        sampler = Sampler(Sampling(temperature=1, top_k=-1, seed=seed), NONE)
        return [sampler(np.zeros(1000, np.float32), position) for position in range(8)]

    assert drawn(-1) != drawn(-1) and drawn(-2) == drawn(-2)
    assert Sampler(Sampling(top_k=-1), NONE)(np.linspace(0, 1, 1000, dtype=np.float32), 0) == 999


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.integers(-1, 15), st.integers(0, 99))
def test_a_window_counts_the_latest_tokens_of_prompt_and_answer(tokens, window, seed):
    random = np.random.default_rng(seed)
    sampling = Sampling(repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=0.25)
    sampler = Sampler(sampling, NONE, list(tokens), repeat_last_n=window)
    for position in range(6):
        logits = random.standard_normal(10, np.float32)
        counts = np.bincount(np.array(tokens if window < 0 else tokens[::-1][:window], int), minlength=10)
        penalised = np.where(logits < 0, logits * 1.5, logits / 1.5) - 0.5 - 0.25 * counts
        expected = np.where(counts, penalised, logits)
        tokens.append(sampler(logits, position))
        assert logits == pytest.approx(expected, abs=1e-6)
