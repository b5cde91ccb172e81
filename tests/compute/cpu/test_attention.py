from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from instruction_sets import RUNNABLE
from numpy.testing import assert_allclose
from support import same_bits
from traced import GUARD, NAN_BYTE, Traced
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss

from coli.compute.cpu.attention import SEGMENT_PAGES, scratch_bytes
from coli.compute.cpu.kv_cache import MAX_HEAD_DIM
from coli.compute.cpu.paging import PAGE_TOKENS, SlotMapping, Span
from coli.compute.cpu.thread_pool import thread_pool
from coli.compute.graph.execution import Execution
from coli.compute.graph.ops.attention import Relative, attention
from coli.compute.graph.ops.rowwise import sigmoid

SEGMENT = SEGMENT_PAGES * PAGE_TOKENS


def inputs(length, heads, kv_heads, dim):
    random = np.random.default_rng(length)
    return [random.standard_normal((length, n, dim), np.float32) for n in (heads, kv_heads, kv_heads)]


def by_head(x, stored=torch.float32):
    return torch.tensor(x).to(stored).double().transpose(0, 1)


@pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)
@pytest.mark.parametrize("state", [torch.float16, torch.float32], ids=str)
@settings(max_examples=20)
@given(st.integers(1, 2), st.integers(1, 5), st.integers(1, 130), st.integers(2, 200), st.data())
def test_matches_torch_and_any_chunking(isa, state, kv_heads, sharing, dim, length, data):
    def second_layer(q, k, v):
        q.graph.state.in_pages("first", 1000, None)
        return attention("second", q, k, v, 0.3, isa=isa)

    q, k, v = inputs(length, kv_heads * sharing, kv_heads, dim)
    traced = Traced(second_layer, q, k, v, sequences=1, value_bytes=state.itemsize)
    thread_pool.use(1)
    whole = traced.alone()
    expected = torch.nn.functional.scaled_dot_product_attention(
        by_head(q), by_head(k, state), by_head(v, state), is_causal=True, scale=0.3, enable_gqa=True
    )
    assert_allclose(whole, expected.transpose(0, 1), atol=2e-5)

    thread_pool.use(2)
    assert same_bits(traced.alone(cuts=data.draw(st.sets(st.integers(1, length - 1)))), whole)
    first_layer = traced.pages.memory[:, GUARD : GUARD + 1000]
    assert (first_layer == NAN_BYTE).all(), "another layer's state was touched"


@settings(max_examples=30)
@given(
    st.integers(1, 5),
    st.integers(1, 150),
    st.integers(1, 150),
    st.integers(0, 9),
    st.integers(2, 250),
    st.data(),
)
def test_windows_and_relative_logits_match_torch_in_any_chunks(heads, window, reach, earliest, length, data):
    random, (q, k, v) = np.random.default_rng(reach), inputs(length, heads, 1, 9)
    features, profiles = (
        random.standard_normal(shape, np.float32) for shape in [(length, 2 * heads), (2, reach)]
    )

    def attend(q, k, v, features):
        relative = Relative(features, q.graph.constant(profiles))
        return attention("", q, k, v, 0.3, window=window, relative=relative, earliest=earliest)

    distance = torch.arange(length)[:, None] - torch.arange(length)
    seen = (distance == 0) | (distance > 0) & (distance < window) & (torch.arange(length) >= earliest)
    by_distance = torch.tensor(np.pad(profiles, [(0, 0), (0, length)]))[:, distance.abs()]
    bias = torch.einsum("qhn,nqk->hqk", torch.tensor(features).view(length, heads, 2), by_distance)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *map(by_head, (q, k, v)), bias.double().masked_fill(~seen, -torch.inf), scale=0.3, enable_gqa=True
    )
    traced = Traced(attend, q, k, v, features)
    assert_allclose(whole := traced.alone(), expected.transpose(0, 1), atol=2e-5)
    assert same_bits(traced.alone(cuts=data.draw(st.sets(st.integers(1, length - 1)))), whole)


def eager(modeling, q, k, v, window, sinks=None, **options):
    """transformers' own attention of a family."""
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    mask = torch.where((distance >= 0) & (distance < (window or len(q))), 0, -torch.inf)[None, None]
    module = SimpleNamespace(
        num_key_value_groups=q.shape[1] // k.shape[1], head_dim=q.shape[2], training=False, sinks=sinks
    )
    return modeling.eager_attention_forward(module, *(by_head(x)[None] for x in (q, k, v)), mask, **options)[
        0
    ][0]


layers = st.tuples(
    st.integers(2, 200),
    st.integers(1, 4),
    st.integers(1, 2),
    st.sampled_from([8, 64, 100, 256, MAX_HEAD_DIM]),
)
windows = st.none() | st.integers(1, 140)


@settings(max_examples=15)
@given(layers, windows)
@example((SEGMENT + 70, 2, 1, MAX_HEAD_DIM), None)
def test_sinks_are_those_of_gpt_oss(layer, window):
    length, sharing, kv_heads, dim = layer
    q, k, v = inputs(length, sharing * kv_heads, kv_heads, dim)
    sinks = np.float32([3, -2, 0, 90, -90, 1, 5, -np.inf])[: q.shape[1]]
    traced = Traced(
        lambda q, k, v: attention("", q, k, v, window=window, sinks=q.graph.constant(sinks)), q, k, v
    )
    expected = eager(modeling_gpt_oss, q, k, v, window, torch.tensor(sinks).double(), scaling=dim**-0.5)
    assert_allclose(traced.alone(), expected, atol=2e-5)


@settings(max_examples=15)
@given(layers, windows, st.sampled_from([0.5, 5.0, 50.0]))
@example((SEGMENT + 70, 2, 1, MAX_HEAD_DIM), 128, 50.0)
def test_soft_caps_are_those_of_gemma_and_a_gate_scales_the_result(layer, window, cap):
    length, sharing, kv_heads, dim = layer
    q, k, v = inputs(length, sharing * kv_heads, kv_heads, dim)
    scale, gates = (
        3 * dim**-0.5,
        q[::-1, :, : 1 if length % 2 else None].copy(),
    )  # for each head, or each value

    def gated(q, k, v, gates):
        return attention("", q, k, v, scale, window=window, soft_cap=cap) * sigmoid(gates)

    expected = eager(modeling_gemma2, q, k, v, window, scaling=scale, softcap=cap)
    assert_allclose(
        Traced(gated, q, k, v, gates).alone(), expected * torch.tensor(gates).sigmoid(), atol=2e-5
    )


def test_a_half_precision_kv_cache_rounds_as_numpy_does():
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    between = (exact[:-1] + exact[1:]) / 2
    values = np.concatenate([exact, between, -between, np.nextafter(between, 0), np.nextafter(between, 1e9)])
    v = np.resize(values, (len(values) // 256 + 1, 1, 256))
    traced = Traced(lambda v: attention("", v * 0, v * 0, v), v, sequences=64, value_bytes=2)
    found = traced.forward(*((traced.sequence(), [token]) for token in traced.tokens))
    assert np.array_equal(np.concatenate(found), v.astype(np.float16))


@pytest.mark.parametrize(
    ("start", "rows", "pages"), [(0, 65, [0]), (64, 1, [0]), (0, 1, []), (-1, 2, [0]), (0, 0, [0])]
)
def test_kv_outside_the_pages_is_refused(start, rows, pages):
    tape = Traced(partial(attention, ""), *inputs(1, 1, 1, 8)).tape
    with pytest.raises(ValueError, match=r"don't lie in its pages|0 rows"):
        Execution(
            tape, np.empty(tape.sizes.total(rows), np.uint8), SlotMapping([Span([0] * rows, start, pages)])
        )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "sinks"), [(3, 2, 8, 3), (2, 2, MAX_HEAD_DIM + 1, 2), (2, 2, 8, 3)]
)
def test_heads_that_no_kernel_takes_are_refused(heads, kv_heads, dim, sinks):
    with pytest.raises(ValueError, match="no kernel attends"):
        Traced(
            lambda q, k, v: attention("", q, k, v, sinks=q.graph.constant([0] * sinks)),
            *inputs(1, heads, kv_heads, dim),
        )


@settings(max_examples=10)
@given(st.integers(1, 3), st.integers(500, 1700), st.integers(1, 4), st.integers(0, 700))
@example(1, 8 * SEGMENT + 2, 4, 0)
@example(2, 11 * SEGMENT, 3, 10 * SEGMENT + 5)
def test_threads_that_share_a_long_context_give_the_bits_of_one(heads, length, last, earliest):
    assert scratch_bytes(1, 20) < 4 * 4 * 9 * 22, "the examples' segments must need two rounds"
    q, k, v = inputs(length, heads, 1, 20)
    traced = Traced(partial(attention, "", scale=0.5, earliest=earliest), q, k, v, sequences=1)
    sequence = traced.sequence()
    thread_pool.use(1)
    (whole,) = traced.forward((sequence, traced.tokens))
    sequence.truncate(length - last)
    thread_pool.use(4)
    assert same_bits(traced.forward((sequence, traced.tokens[-last:]))[0], whole[-last:])
    seen = slice(min(earliest, length - 1), None)
    weights = (0.5 * torch.tensor(q[-1]) @ torch.tensor(k[seen, 0]).T).softmax(-1)
    assert_allclose(whole[-1], weights @ torch.tensor(v[seen, 0]), atol=2e-5)


def test_short_sequences_may_share_the_rounds_of_a_long_one():
    """A sink must be counted once, and most of a short sequence's segments are empty."""
    lengths = [1, 9 * SEGMENT, SEGMENT + 1, 70]
    traced = Traced(
        lambda q, k, v: attention("", q, k, v, sinks=q.graph.constant([8])), *inputs(max(lengths), 1, 1, 8)
    )
    sequences = [traced.sequence() for _ in lengths]
    thread_pool.use(1)
    wholes = traced.forward(*zip(sequences, map(range, lengths), strict=True))
    for sequence in sequences:
        sequence.truncate(len(sequence.tokens) - 1)
    thread_pool.use(4)
    lasts = traced.forward(*((sequence, [len(sequence.tokens)]) for sequence in sequences))
    assert all(same_bits(last, whole[-1:]) for last, whole in zip(lasts, wholes, strict=True))
