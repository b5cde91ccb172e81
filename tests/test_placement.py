"""Placement changes speed, never output."""

import multiprocessing
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from support import random_tokens, same_bits

import coli
from coli.memory.reader import Reader
from coli.models.batch import Sequence

TOKENS = random_tokens(140)


@pytest.fixture(
    scope="module",
    params=[
        ("granite", "q4", "q8"),
        ("olmoe", "q4", "q4"),
        ("olmoe", "q8", "q8"),
        ("granite", "f32", "f32"),
        ("glm", "q4", "q4"),
        ("glm", "q3", "q8"),
        ("glm", "f32", "f32"),
    ],
    ids="-".join,
)
def folder(request, tmp_path_factory):
    family, experts, dense = request.param
    source = tiny.save(
        tiny.model(family, num_hidden_layers=3 + (family == "glm")), tmp_path_factory.mktemp("source")
    )
    return coli.convert(source, tmp_path_factory.mktemp("out"), experts=experts, dense=dense).folder


@pytest.fixture(scope="module")
def expected(folder):
    with coli.load(folder, threads=1) as engine:
        return engine.logits(TOKENS)


def in_chunks(engine, size):
    runner = engine.runner
    with runner.sequence() as sequence:
        parts = [runner.forward([(sequence, TOKENS[i : i + size])]) for i in range(0, len(TOKENS), size)]
    return np.concatenate([runner.logits(hidden) for hidden in parts])


def cache_of(folder, slots):
    with coli.load(folder) as engine:
        return slots * engine.plan.expert_cache_bytes // engine.plan.experts


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("slots", [0, 1, 4, 11, 21])
def test_any_cache_threads_and_chunks(folder, expected, slots, threads):
    with coli.load(folder, expert_cache=cache_of(folder, slots), threads=threads) as engine:
        assert sum(engine.plan.quotas) == slots
        assert same_bits(engine.logits(TOKENS), expected)
        for size in (1, 3, 65):
            assert same_bits(in_chunks(engine, size), expected)


def test_any_order_of_reads(folder, expected, monkeypatch):
    delays, started, finished = random.Random(0), [], []

    def late_read(self, extent, buffer, read=Reader.read):
        started.append(extent)
        buffer[: extent.size] = 0xFF  # a slot that is used too early gives NaNs
        time.sleep(delays.random() / 500)
        read(self, extent, buffer)
        finished.append(extent)

    monkeypatch.setattr(Reader, "read", late_read)
    with coli.load(folder, expert_cache=cache_of(folder, 7), prefetch=True) as engine:
        assert same_bits(in_chunks(engine, 5), expected)
    assert started != finished


def test_sequences_in_one_ragged_batch(folder, expected):
    with coli.load(folder, expert_cache=0) as engine:
        runner = engine.runner
        early, other, late = (Sequence(runner.pool) for _ in range(3))
        runner.forward([(other, TOKENS[::-1]), (late, TOKENS[:100])])
        hidden = runner.forward([(early, TOKENS[:70]), (other, [5]), (late, TOKENS[100:101])])
        logits = runner.logits(hidden)
    assert same_bits(logits[:70], expected[:70]) and same_bits(logits[71], expected[100])


def test_a_restored_snapshot(folder, expected):
    with coli.load(folder) as engine, engine.runner.sequence() as sequence:
        engine.runner.next_logits(sequence, TOKENS[:50])
        snapshot = sequence.snapshot()
        engine.runner.next_logits(sequence, TOKENS[::-1])
        sequence.restore(snapshot)
        assert same_bits(engine.runner.next_logits(sequence, TOKENS[50:]), expected[-1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_go_on(folder, expected):
    with coli.load(folder, expert_cache=0) as engine:
        engine.logits(TOKENS[:9])
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(not same_bits(engine.logits(TOKENS), expected)), daemon=True
        )
        child.start()
        child.join(60)
    assert child.exitcode == 0


def test_threads_that_share_an_engine(folder, expected):
    lengths = [140, 3, 77, 64] * 3
    with coli.load(folder, expert_cache=cache_of(folder, 6)) as engine, ThreadPoolExecutor(4) as pool:
        for length, logits in zip(
            lengths, pool.map(lambda n: engine.logits(TOKENS[:n]), lengths), strict=True
        ):
            assert same_bits(logits, expected[:length])


@pytest.mark.parametrize("error", [KeyboardInterrupt, coli.ColiError])
def test_a_pass_that_fails_halfway_leaves_nothing_behind(folder, expected, error, monkeypatch):
    def failing_read(self, extent, buffer, read=Reader.read):
        if extent.path.name == "experts-001.safetensors":
            buffer[: extent.size] = 0xFF
            raise error
        read(self, extent, buffer)

    with coli.load(folder, ctx=len(TOKENS)) as engine:
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(Reader, "read", failing_read)
            engine.logits(TOKENS)
        assert same_bits(engine.logits(TOKENS), expected)
