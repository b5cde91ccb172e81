import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from instruction_sets import RUNNABLE
from numpy.testing import assert_allclose
from support import same_bits
from traced import Traced

from coli.compute.cpu.isa import NATIVE
from coli.compute.cpu.thread_pool import thread_pool
from coli.compute.graph.ops.attention import Blocks, attention, cached, select, write_kv


def inputs(length, heads, kv_heads, dim):
    """Halves hold them exactly. The indexer's are small whole numbers, so its sums are exact, and tie."""
    random = np.random.default_rng(length)
    qkv = [random.standard_normal((length, n, dim)).astype(np.float16) for n in (heads, kv_heads, kv_heads)]
    return [*qkv, random.integers(-2, 3, (length, 3, 5)), random.integers(-2, 3, (length, 5))]


def sparse(tokens, kept, isa=NATIVE, earliest=0):
    def attend(q, k, v, index_q, index_k):
        weights = q.graph.constant([1, 1, 1])
        selection = select(cached("index", index_k, tokens), kept, lambda: (index_q, weights), isa)
        return attention("", q, k, v, 0.3, earliest=earliest, blocks=Blocks(selection, tokens), isa=isa)

    return attend


def by_numpy(row, tokens, kept, earliest, q, k, v, index_q, index_k):
    complete = (row + 1) // tokens
    scores = (index_q[row] @ index_k[tokens - 1 : row + 1 : tokens].T).clip(0).sum(0)
    best = np.argsort(-scores, kind="stable")[:kept]
    seen = [*(best[:, None] * tokens + np.arange(tokens)).ravel(), *range(complete * tokens, row + 1)]
    seen = [position for position in seen if position >= earliest] or [max(seen)]
    keys, values = (x[seen].astype(float).repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    weights = np.exp(0.3 * np.einsum("hd,khd->hk", q[row], keys))
    return np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), values)


@pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)
@settings(max_examples=15)
@given(
    st.tuples(st.integers(2, 200), st.integers(1, 13), st.integers(1, 2), st.integers(1, 70)),
    st.integers(1, 7),
    st.integers(1, 40),
    st.integers(0, 9),
)
@example((150, 12, 2, 256), 4, 20, 1)
@example((90, 35, 1, 16), 4, 3, 0)
def test_a_query_sees_the_best_blocks_and_the_unfinished_one(isa, layer, tokens, kept, earliest):
    length, sharing, kv_heads, dim = layer
    rows = inputs(length, sharing * kv_heads, kv_heads, dim)
    found = Traced(sparse(tokens, kept, isa, earliest), *rows, sequences=1, value_bytes=2).alone()
    expected = [by_numpy(row, tokens, kept, earliest, *rows) for row in range(length)]
    assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize(("tokens", "kept", "value_bytes"), [(4, 18, 2), (3, 2, 4), (70, 1, 2)])
def test_any_schedule_gives_the_same_bits(tokens, kept, value_bytes):
    traced = Traced(sparse(tokens, kept), *inputs(230, 6, 2, 24), value_bytes=value_bytes, draft_tokens=5)
    traced.expect_the_same_in_any_schedule()


def test_threads_that_share_a_selection_give_the_bits_of_one():
    rows, tokens, kept = inputs(2700, 3, 1, 8), 4, 256
    traced = Traced(sparse(tokens, kept), *rows, sequences=1)
    sequence = traced.sequence()
    thread_pool.use(1)
    (whole,) = traced.forward((sequence, traced.tokens))
    thread_pool.use(4)
    for start, stop in [(2699, 2700), (2695, 2699), (1025, 1029)]:
        sequence.truncate(start)
        assert same_bits(traced.forward((sequence, range(start, stop)))[0], whole[start:stop])
        assert_allclose(whole[start], by_numpy(start, tokens, kept, 0, *rows), atol=2e-5)


@pytest.mark.parametrize("tokens", [0, 4], ids=["dense", "sparse"])
def test_keys_may_be_written_without_attending(tokens):
    def write(q, k, v, index_q, index_k):
        if tokens:
            cached("index", index_k, tokens)
        write_kv("", k, v, tokens)
        return q

    rows = inputs(140, 4, 2, 24)
    attend = sparse(tokens, 9) if tokens else lambda q, k, v, *_: attention("", q, k, v)
    traced, writer = Traced(attend, *rows), Traced(write, *rows)
    writer.pages, sequence = traced.pages, traced.sequence()
    writer.forward((sequence, range(130)))
    assert same_bits(traced.forward((sequence, range(130, 140)))[0], traced.alone()[130:])
