"""Work stops when it is no longer wanted, and memory is freed without waiting for the garbage collector."""

import gc
import signal
import sys
import threading
import weakref
from contextlib import nullcontext

import giants
import pytest
from answers import ending, plainly
from support import random_tokens, same_bits

import coli
from coli.compute.graph.execution import Execution
from coli.compute.graph.ops.control import EndOfLayer
from coli.engine.runner import ForwardPass
from coli.memory.arena import allocate
from coli.memory.reader import Reader

TOKENS = random_tokens(200)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("how", ["cancel", "Ctrl-C", "Ctrl-C outside the scheduler"])
def test_a_prefill_that_only_hits_stops_within_a_layer(glm_container, monkeypatch, how):
    cancel, exits, run = threading.Event(), [], Execution.run

    def stopping(execution):
        exits.append((node := run(execution)) and node.meta)
        if len(exits) == 2:
            cancel.set() if how == "cancel" else signal.raise_signal(signal.SIGINT)
        return node

    with coli.load(glm_container, draft=0) as engine:
        engine.runner.memory.finish_warming(coli.Progress())
        expected = plainly(engine, TOKENS, 3)
        stopped = nullcontext() if how == "cancel" else pytest.raises(KeyboardInterrupt)
        with monkeypatch.context() as patch, stopped:
            patch.setattr(Execution, "run", stopping)
            if how == "Ctrl-C outside the scheduler":
                plainly(engine, TOKENS, 3)
            assert ending(engine.generate(TOKENS, max_tokens=3, cancel=cancel)).reason == "cancelled"
        assert exits == [EndOfLayer(1), EndOfLayer(2)]
        assert ending(engine.generate(TOKENS, max_tokens=3, logprobs=0)).logprobs == expected


def test_a_prefills_arena_goes_when_it_ends_fails_or_is_abandoned(container, monkeypatch, no_collector):
    arenas = []

    def noted(size):
        arenas.append(weakref.ref((arena := allocate(size)).base))
        return arena

    def failing_read(*_):
        raise coli.ColiError("The drive has gone.")

    monkeypatch.setattr("coli.memory.executor.allocate", noted)
    with coli.load(container, expert_cache=0, draft=0) as engine, engine.runner.sequence() as sequence:
        runner = engine.runner
        runner.forward([(sequence, TOKENS)])
        assert [arena() for arena in arenas] == [None]

        (paused := ForwardPass(runner, [(sequence, TOKENS)])).run(lambda _: False, whole=False)
        assert arenas[1]() is not None
        paused.abandon()
        assert arenas[1]() is None

        with monkeypatch.context() as patch:
            patch.setattr(Reader, "read", failing_read)
            with pytest.raises(coli.ColiError) as kept:
                runner.forward([(sequence, TOKENS)])
        assert kept.traceback and (sys.platform != "linux" or not arenas[2]().any())
        for token in TOKENS[:10]:
            runner.next_logits(sequence, [token])
        assert len(arenas) == 4


def test_weights_that_have_moved_leave_their_old_memory(container_of, no_collector):
    with coli.load(container_of("glm"), draft=2) as engine:
        memory, expected = engine.runner.memory, engine.logits(TOKENS)
        assert ending(engine.generate(TOKENS, max_tokens=5)).stats.drafted["layer"]
        old = weakref.ref(memory.weights), weakref.ref(memory.weights.memory.base)
        memory.reads.stalled = True
        assert same_bits(engine.logits(TOKENS), expected)
        assert [each() is None for each in old] == [True, True]


@pytest.mark.parametrize("family", giants.FAMILIES)
def test_a_closed_engine_keeps_no_memory(container_of, family, no_collector):
    with coli.load(container_of(family), draft=2) as engine:
        ending(engine.generate(TOKENS[:70], max_tokens=5))
        memory, spare = engine.runner.memory, engine.runner.model.executor.spare_arena
        buffers = {"dense": memory.weights.memory, "experts": memory.cache.memory, "KV": memory.pool.memory}
        buffers = {name: weakref.ref(each.base) for name, each in (buffers | {"arena": spare}).items()}
    del engine, memory, spare
    assert [name for name, each in buffers.items() if each() is not None] == []
