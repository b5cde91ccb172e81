"""Routers and activations against the modules of transformers that have them."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from traced import of_rows
from transformers.activations import ACT2FN
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts, GptOssTopKRouter

from coli.compute.cpu.activations import clamped_swiglu, geglu, reglu
from coli.compute.graph.builder import Graph
from coli.compute.graph.ops.experts import Groups, gather, top_k
from coli.compute.graph.ops.rowwise import concat, gated, rms_norm
from coli.models.layers import sigmoid_router, softmax_router

ROWS = 40


@st.composite
def configs(draw):
    """The hidden size is the number of experts, so that a router's matrix can be the identity."""
    groups, size = draw(st.integers(1, 8)), draw(st.integers(2, 35))
    kept = draw(st.integers(1, groups))
    k = draw(st.integers(1, min(8, kept * size)))
    return SimpleNamespace(
        **dict.fromkeys(("hidden_size", "num_experts", "num_local_experts"), groups * size),
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), k),
        n_group=groups,
        topk_group=kept,
        topk_method="group_limited_greedy",
        norm_topk_prob=draw(st.booleans()),
        routed_scaling_factor=2.5,
        rms_norm_eps=1e-6,
    )


def expect_routing(module, route):
    """`route` takes the rows and the module's vectors, as tensors."""
    generator, vectors = torch.Generator().manual_seed(0), {}
    for name, weights in module.state_dict().items():
        noise = torch.randn(weights.shape, generator=generator)
        weights.copy_(noise / 3 if weights.ndim == 1 else torch.eye(len(weights)))
        vectors |= {name: weights.numpy()} if weights.ndim == 1 else {}
        count = len(weights)
    x = torch.randn(ROWS, count, generator=generator)

    def trace(x):
        ids, weights = route(x, **{name: x.graph.constant(values) for name, values in vectors.items()})
        return concat(gather(x.graph.constant(range(count)), ids), weights)

    with torch.no_grad():
        _, weights, ids = module(x)
    own_ids, own_weights = np.split(of_rows(trace, x.numpy()), 2, 1)
    assert np.array_equal(np.sort(own_ids), np.sort(ids))
    found = np.take_along_axis(own_weights, own_ids.argsort(), 1)
    np.testing.assert_allclose(found, weights.gather(1, ids.argsort()), 1e-5)


@settings(max_examples=20)
@given(configs())
def test_deepseek_v3_rates_a_group_by_its_top_two_with_their_biases(config):
    k, groups = config.num_experts_per_tok, Groups(config.n_group, config.topk_group, summed=2)

    def route(x, e_score_correction_bias):
        return sigmoid_router(x, e_score_correction_bias, k, config.norm_topk_prob, 2.5, groups)

    expect_routing(DeepseekV3TopkRouter(config), route)


@settings(max_examples=20)
@given(configs())
def test_deepseek_v2_rates_a_group_by_its_largest(config):
    def route(x):
        groups = Groups(config.n_group, config.topk_group)
        ids, weights = softmax_router(x, config.num_experts_per_tok, False, groups)
        return ids, weights * 2.5

    expect_routing(DeepseekV2TopkRouter(config), route)


@settings(max_examples=5)
@given(configs())
def test_gpt_oss_has_a_bias_in_the_logits(config):
    expect_routing(
        GptOssTopKRouter(config), lambda x, bias: softmax_router(x + bias, config.top_k_experts, True)
    )


@settings(max_examples=5)
@given(configs())
def test_gemma_4_has_a_scale_for_each_expert(config):
    def route(x, scale, per_expert_scale):
        logits = rms_norm(x, scale, config.rms_norm_eps) * config.hidden_size**-0.5
        ids, weights = softmax_router(logits, config.top_k_experts, True)
        return ids, weights * gather(per_expert_scale, ids)

    expect_routing(Gemma4TextRouter(config), route)


def test_a_tie_goes_to_the_lower_group_and_one_with_a_nan_ranks_last():
    scores = np.array([[1, 1, 1, 1, 1, 1], [9, np.nan, 1, 2, 3, 4], [np.nan] * 6], np.float32)
    chosen = of_rows(lambda x: gather(x.graph.constant(range(6)), top_k(x, 3, Groups(3, 2, 2))[0]), scores)
    assert chosen.tolist() == [[0, 1, 2], [5, 4, 3], [0, 1, 2]]


@pytest.mark.parametrize(
    ("k", "groups"), [(1, Groups(5, 1)), (4, Groups(4, 1)), (1, Groups(4, 5)), (1, Groups(12, 2, 2))]
)
def test_groups_must_fit_the_experts(k, groups):
    with pytest.raises(ValueError, match="can't choose"):
        top_k(Graph().empty(12), k, groups)


def gpt_oss(gate, up):
    own = SimpleNamespace(alpha=1.702, limit=7.0)
    return GptOssExperts._apply_gate(own, torch.stack([gate, up], -1).flatten(-2))


@pytest.mark.parametrize(
    ("activation", "reference"),
    [
        (clamped_swiglu(7.0, 1.702, 1.0), gpt_oss),
        (geglu(), lambda gate, up: ACT2FN["gelu_pytorch_tanh"](gate) * up),
        (reglu(), lambda gate, up: ACT2FN["relu"](gate) * up),
    ],
    ids=["gpt-oss", "GELU", "ReLU"],
)
def test_activations_of_every_size(activation, reference):
    random = np.random.default_rng(0)
    gate, up = (random.standard_normal((2, ROWS, 70)) * 10 ** random.uniform(-4, 4, (2, ROWS, 70))).astype(
        "f4"
    )
    gate[0, :3], up[0, 2:4] = (0, np.nan, 1), np.nan
    expected = reference(torch.tensor(gate).double(), torch.tensor(up).double()).numpy()
    found = of_rows(partial(gated, activation=activation), gate, up)
    size = abs(gate) * (abs(up) + activation.shift)  # far out, the sigmoid's error is only small beside 1
    assert np.array_equal(np.isnan(found), np.isnan(expected))
    assert not (abs(found - expected) > 4e-7 * size).any()
