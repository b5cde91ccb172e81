"""A slow disk holds up no step, and what waits for it stays whole and within the budget."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from subprocess import run

import giants
import pytest
from support import random_tokens

import coli
from coli.engine.prefix_cache import saved
from coli.memory import hierarchy

PROMPTS = [random_tokens(150, seed=seed) for seed in range(6)]
PATIENCE = 60  # seconds; only a failing test waits for so long


class Gate:
    """Holds each call of a function until it is opened."""

    def __init__(self, monkeypatch, module, name):
        self.reached, self.open, self.gave_up = threading.Event(), threading.Event(), False
        function = getattr(module, name)

        def held(*arguments):
            self.reached.set()
            self.gave_up = self.gave_up or not self.open.wait(PATIENCE)
            return function(*arguments)

        monkeypatch.setattr(module, name, held)


def answer(engine, prompt, **options):
    done = list(engine.generate(prompt, max_tokens=4, temperature=0, logprobs=0, **options))[-1]
    return done.logprobs, done.stats.cached_tokens


@pytest.fixture(scope="module", params=["granite", "kimi"])
def folder(request, container, tmp_path_factory):
    if request.param == "granite":
        return container
    source = giants.save("kimi", tmp_path_factory.mktemp("source"))
    return coli.convert(source, tmp_path_factory.mktemp("kimi")).folder


@pytest.fixture
def load(folder, tmp_path):
    return lambda **settings: coli.load(folder, home=tmp_path, save_state=True, draft=0, **settings)


def test_answers_go_on_while_the_kv_cache_is_written_and_closing_waits_for_it(load, monkeypatch):
    gate = Gate(monkeypatch, saved, "write_page")
    with load(ctx=512) as engine:
        expected = [answer(engine, prompt)[0] for prompt in PROMPTS[:2]]
        assert gate.reached.wait(PATIENCE) and not gate.gave_up
        threading.Timer(0.1, gate.open.set).start()
    with load() as engine:
        assert [answer(engine, prompt) for prompt in PROMPTS[:2]] == [(each, 149) for each in expected]


def test_pages_that_wait_are_neither_overwritten_nor_uncounted(load, monkeypatch):
    """The pool holds one prompt, and the disk takes a page only when the model has to wait for that."""
    gate = Gate(monkeypatch, saved, "write_page")
    with load(ctx=192, slots=1) as engine:
        pool, transfers = engine.runner.pool, engine.batcher._prefix_cache.transfers
        finish, waits = transfers.finish_a_write, []

        def finish_a_write():
            waits.append(pool.extent)
            assert len(set(map(id, transfers.unwritten))) <= pool.most_states
            gate.open.set()
            finish()
            gate.open.clear()

        monkeypatch.setattr(transfers, "finish_a_write", finish_a_write)
        expected = [answer(engine, prompt)[0] for prompt in PROMPTS]
        assert waits and min(waits) >= 3 and pool.states >= len(transfers.unwritten)
    gate.open.set()
    with load() as engine:
        assert [answer(engine, prompt) for prompt in PROMPTS] == [(each, 149) for each in expected]


def test_answers_go_on_while_the_kv_cache_is_read(load, monkeypatch):
    with load() as engine:
        expected = answer(engine, PROMPTS[0])[0]
    gate = Gate(monkeypatch, saved, "read_page")
    with load(ctx=1024) as engine, ThreadPoolExecutor(2) as threads:
        restored = threads.submit(answer, engine, PROMPTS[0])
        assert gate.reached.wait(PATIENCE)
        twin = threads.submit(answer, engine, PROMPTS[0])
        assert answer(engine, PROMPTS[1])[1] == 0 and not (gate.gave_up or restored.done())
        gate.open.set()
        assert restored.result() == twin.result() == (expected, 149)


def test_a_request_can_be_cancelled_while_its_kv_cache_is_read(load, monkeypatch):
    with load() as engine:
        answer(engine, PROMPTS[0])
    gate, cancel = Gate(monkeypatch, saved, "read_page"), threading.Event()
    with load() as engine, ThreadPoolExecutor(1) as threads:
        pool, cancelled = engine.runner.pool, threads.submit(answer, engine, PROMPTS[0], cancel=cancel)
        assert gate.reached.wait(PATIENCE)
        cancel.set()
        assert cancelled.result() == ([], 0) and not gate.gave_up and pool.available < pool.size
        threading.Timer(0.1, gate.open.set).start()
    assert pool.available == pool.size


def test_answers_go_on_while_the_history_is_written(container, tmp_path, monkeypatch):
    monkeypatch.setattr(hierarchy, "SECONDS_BETWEEN_SAVES", 0)
    gate = Gate(monkeypatch, os, "fsync")
    with coli.load(container, home=tmp_path) as engine:
        answer(engine, PROMPTS[0])
        assert gate.reached.wait(PATIENCE) and not gate.gave_up
        threading.Timer(0.1, gate.open.set).start()
    assert list(tmp_path.glob("history-v1/*.json"))


def test_a_program_that_never_closes_its_engine_saves_its_kv_cache(container, tmp_path):
    program = f"""
import time, coli, coli.engine.prefix_cache.saved as saved
write = saved.write_page
saved.write_page = lambda *arguments: time.sleep(0.1) or write(*arguments)
engine = coli.load({str(container)!r}, home={str(tmp_path)!r}, save_state=True)
list(engine.generate({PROMPTS[0]}, max_tokens=1))
"""
    run([sys.executable, "-P", "-c", program], check=True)
    with coli.load(container, home=tmp_path, save_state=True) as engine:
        assert answer(engine, PROMPTS[0])[1] == 149
