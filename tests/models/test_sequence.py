"""Sequences, their pages, and the two slots of their recurrent state."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import random_tokens, same_bits

from coli import ColiError
from coli.compute.cpu.paging import Span
from coli.compute.graph.builder import Graph
from coli.compute.graph.execution import Execution
from coli.compute.graph.lowering import lower
from coli.compute.graph.ops.recurrent import convolve, delta_rule
from coli.compute.graph.state import StateLayout
from coli.memory.pages import PagePool
from coli.models.batch import Batch, Sequence

HEADS, DIM, MOST_DRAFT_TOKENS = 2, 5, 30
STEP = HEADS * (3 * DIM + 1)
BY_TOKEN = np.random.default_rng(0).random((2, STEP), np.float32) / 2


def batch_of(sequence, tokens, state_bytes=0, draft_tokens=0):
    start = len(sequence.tokens)
    sequence.grow(start + len(tokens))
    span = Span(tokens, start, sequence.pages, draft_tokens=draft_tokens)
    return Batch([(sequence, span)], state_bytes, marking=True)


def filled(pool, count, state_bytes=0):
    batch_of(sequence := Sequence(pool), list(range(count)), state_bytes).commit()
    return sequence


@cache
def recurrent_tape():
    graph = Graph(StateLayout(draft_tokens=MOST_DRAFT_TOKENS))
    steps = convolve("steps", graph.input(STEP), graph.constant(np.full((STEP, 1, 3), 0.3)))
    k, v, decays = steps[: 3 * HEADS * DIM].reshape(3, HEADS, DIM)
    return lower(graph, delta_rule("memory", v, k, v, decays, steps[3 * HEADS * DIM :]))


def outputs(sequence, tokens, draft_tokens=0, ubatch_rows=512, ending=Batch.commit):
    tape = recurrent_tape()
    tape.sizes = tape.sizes._replace(ubatch_rows=ubatch_rows)
    batch = batch_of(sequence, tokens, tape.graph.state.recurrent_bytes, draft_tokens)
    arena = np.empty(tape.sizes.total(len(tokens)), np.uint8)
    execution = Execution(tape, arena, batch.slots, [BY_TOKEN[tokens]])
    assert not execution.run()
    ending(batch)
    return execution.output


def new_sequence():
    return Sequence(PagePool(2048, 8))


def token_by_token(tokens):
    sequence = new_sequence()
    return np.concatenate([outputs(sequence, [token]) for token in tokens])


def test_recurrent_state_comes_back_with_a_snapshot_any_number_of_times():
    outputs(sequence := new_sequence(), [1, 0] * 5)
    snapshot, before, found = sequence.snapshot(), sequence.recurrent.copy(), []
    for _ in range(2):
        found.append(np.concatenate([outputs(sequence, [1] * 25) for _ in range(4)]))
        assert not same_bits(sequence.recurrent, before)
        sequence.restore(snapshot)
        assert (len(sequence.tokens), len(sequence.pages)) == (10, 1)
        assert same_bits(sequence.recurrent, before)
    assert same_bits(*found)


@pytest.mark.parametrize(("state_bytes", "kept"), [(0, [0, 1]), (8, [])])
def test_only_the_kv_cache_can_be_truncated(state_bytes, kept):
    sequence = filled(PagePool(64, 8), 10, state_bytes)
    sequence.truncate(2)
    assert sequence.tokens == kept


def test_another_models_recurrent_state_is_refused():
    with pytest.raises(ValueError, match="not this model's"):
        batch_of(filled(PagePool(64, 8), 10, 8), [1], 16)


def test_sequences_share_the_pool():
    pool = PagePool(192, 8)
    first, second = filled(pool, 65), filled(pool, 64)
    assert sorted(first.pages + second.pages) == [0, 1, 2]
    with pytest.raises(ColiError, match="raise --ctx"):
        filled(pool, 1)
    first.release()
    assert filled(pool, 128).pages == [0, 1]


@given(
    st.lists(
        st.tuples(st.integers(1, 70), st.integers(0, 15), st.integers(0, 15), st.booleans(), st.booleans()),
        max_size=8,
    ),
    st.integers(1, 40),
)
def test_draft_tokens_and_failed_passes_leave_no_trace_in_the_state_or_its_snapshots(passes, ubatch_rows):
    sequence, snapshots = new_sequence(), []
    kept = [outputs(sequence, [1])]
    for n, (known, accepted, lost, fails_first, leaves_snapshot) in enumerate(passes):
        tokens = random_tokens(known + accepted + lost, 2, seed=n)
        if fails_first:
            outputs(sequence, tokens[::-1], ubatch_rows=ubatch_rows, ending=lambda _batch: None)
        kept.append(outputs(sequence, tokens, accepted + lost, ubatch_rows)[: known + accepted])
        sequence.truncate(len(sequence.tokens) - lost)
        if leaves_snapshot:
            snapshots.append((sequence.snapshot(), sequence.recurrent.copy()))
    tokens, expected = [*sequence.tokens, 1], outputs(new_sequence(), [*sequence.tokens, 1])
    assert same_bits(np.concatenate(kept), expected[:-1])
    for snapshot, content in reversed(snapshots):
        assert same_bits(snapshot.recurrent, content)
        sequence.restore(snapshot)
        assert same_bits(outputs(sequence, tokens[snapshot.length :]), expected[snapshot.length :])


@given(st.sets(st.integers(1, 99), max_size=5), st.integers(0, 50), st.integers(1, 40))
def test_marks_amid_micro_batches_leave_the_state_that_single_tokens_would(marks, first, ubatch_rows):
    sequence, tokens = new_sequence(), random_tokens(100, 2)
    sequence.marks, expected = set(marks), token_by_token(tokens)
    found = [outputs(sequence, part, 0, ubatch_rows) for part in (tokens[:first], tokens[first:]) if part]
    assert same_bits(np.concatenate(found), expected)
    assert [each.length for each in sequence.marked] == sorted(marks) and not sequence.marks
    for snapshot in reversed(sequence.marked):
        sequence.restore(snapshot)
        assert same_bits(outputs(sequence, tokens[snapshot.length :]), expected[snapshot.length :])
