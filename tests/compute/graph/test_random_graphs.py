"""Tapes against NumPy, with guard bytes around their memory and noise within it."""

import importlib
import pkgutil
from collections import Counter
from functools import cache

import pytest
from random_graphs import RandomGraph
from random_steps import ALL, OF_FLOATS, STATELESS, routed, weights
from support import same_bits

from coli.compute import cpu
from coli.compute.cpu import matmul
from coli.compute.cpu.operation import Operation
from coli.compute.cpu.thread_pool import thread_pool
from coli.compute.graph import fusion, interpreter, lowering
from coli.compute.graph.builder import tensors_in

UBATCH = 16
ROWS = 1, 2, UBATCH - 1, UBATCH, UBATCH + 1, 2 * UBATCH, 70
SEEDS = range(42)


@pytest.fixture
def small_ubatches(monkeypatch):
    monkeypatch.setattr(lowering, "UBATCH_STEP", UBATCH)
    monkeypatch.setattr(lowering, "MOST_UBATCH_ROWS", UBATCH)


@cache
def random_graph(seed, kinds):
    thread_pool.use(1)
    return RandomGraph(seed, ROWS[seed % len(ROWS)], kinds)


def expect_its_values(graph):
    """In one pass, and then for two sequences that want only some of their outputs."""
    traced, rows = graph.traced(), graph.rows
    thread_pool.use(1 + graph.seed % 2)
    assert same_bits(traced.alone(), graph.expected)
    lengths = rows, int(traced.random.integers(rows)) + 1
    wanted = [int(traced.random.choice([0, 1, length // 2, length])) for length in lengths]
    members = [(traced.sequence(), range(n), {"outputs": k}) for n, k in zip(lengths, wanted, strict=True)]
    for found, length, count in zip(traced.forward(*members), lengths, wanted, strict=True):
        assert same_bits(found, graph.expected[length - count : length])
    for sequence, *_ in members:
        sequence.release()
    return traced


@pytest.mark.parametrize("kinds", [OF_FLOATS, STATELESS, ALL], ids=["floats", "stateless", "all"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_tape_gives_the_bits_of_its_steps(small_ubatches, seed, kinds):
    assert expect_its_values(random_graph(seed, kinds)).tape.sizes.ubatch_rows == UBATCH


@pytest.mark.parametrize("rows", [-1, 0, 1])
def test_around_a_micro_batch_of_the_real_size(rows):
    graph = RandomGraph(rows + 1, lowering.MOST_UBATCH_ROWS + rows, ALL, length=15)
    assert expect_its_values(graph).tape.sizes.ubatch_rows == lowering.MOST_UBATCH_ROWS


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if ROWS[seed % len(ROWS)] == max(ROWS)])
def test_drafts_snapshots_and_other_sequences_change_no_bit(small_ubatches, seed):
    random_graph(seed, ALL).traced().expect_the_same_in_any_schedule(chunks=(1, 2, 7, UBATCH, 40))


@pytest.mark.parametrize("seed", range(8))
def test_an_input_that_is_first_used_after_rows_are_dropped_loses_them_too(seed):
    expect_its_values(RandomGraph(seed, 9, (routed, routed, weights), length=1))


def test_the_graphs_have_every_operation():
    modules = [
        importlib.import_module(each.name) for each in pkgutil.iter_modules(cpu.__path__, f"{cpu.__name__}.")
    ]
    defined = {
        each
        for module in (*modules, interpreter)
        for each in vars(module).values()
        if isinstance(each, Operation)
    }
    assert defined == {each for seed in SEEDS for each in random_graph(seed, ALL).traced().tape.operations}


def lives_end_early(lives):
    def planted(nodes):
        found = lives(nodes)
        for life in set(found.values()):
            life.last = max(life.first, life.last - 1)
        return found

    return planted


def loops_are_ignored(looped):
    def planted(nodes):
        nodes, _ = looped(nodes)
        return nodes, [(n, n) for n in range(len(nodes))]

    return planted


def any_input_gives_its_place(_):
    def planted(node):
        *inputs, out = [None, *tensors_in(node.operands)]
        return [(each, out) for each in inputs[1:]]

    return planted


def nothing_lasts_over_a_pause(_):
    return type("Nothing", (), {})


def a_value_is_used_once_at_most(_):
    return lambda buffers: Counter({buffer: min(2, count) for buffer, count in Counter(buffers).items()})


def matrices_share_any_inputs(share_inputs):
    def planted(one, other):
        own = other.operands[:]
        if one.operation is other.operation is matmul.multiply and one.operands[0].size == own[0].size:
            other.operands[0] = one.operands[0]
        shares, other.operands = share_inputs(one, other), own
        return shares

    return planted


def a_value_keeps_its_unwanted_rows(dropping):
    def planted(*arguments):
        nodes, narrowed = dropping(*arguments)
        for node in nodes:
            if node.operation is interpreter.drop_unwanted:
                del node.operands[-1][0]
        return nodes, narrowed

    return planted


@pytest.mark.parametrize(
    ("module", "name", "bug", "kinds"),
    [
        (lowering, "_lives", lives_end_early, OF_FLOATS),
        (lowering, "_looped", loops_are_ignored, OF_FLOATS),
        (lowering, "_in_place", any_input_gives_its_place, OF_FLOATS),
        (lowering, "EndOfLayer", nothing_lasts_over_a_pause, OF_FLOATS),
        (fusion, "Counter", a_value_is_used_once_at_most, OF_FLOATS),
        (fusion, "_share_inputs", matrices_share_any_inputs, OF_FLOATS),
        (lowering, "_dropping_unwanted_rows", a_value_keeps_its_unwanted_rows, STATELESS),
    ],
    ids=lambda each: getattr(each, "__name__", "") if callable(each) else "",
)
def test_a_planted_bug_is_found(small_ubatches, monkeypatch, module, name, bug, kinds):
    graphs = [random_graph(seed, kinds) for seed in SEEDS]
    monkeypatch.setattr(module, name, bug(getattr(module, name)))
    with pytest.raises(AssertionError):
        for graph in graphs:
            expect_its_values(graph)
