"""Requests take memory from the weights and give it back, which changes no output."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support import random_tokens, same_bits

import coli
from coli.memory.executor import Run
from coli.memory.needs import REQUEST_BYTES
from coli.memory.plan import make_plan
from coli.memory.reserve import NoRoom
from coli.utils.errors import ContextOverflow

TOKENS = random_tokens(100)
SPARE, CONTEXT = 2_000_000, 15_000_000


@pytest.fixture
def tight(container, monkeypatch):
    """All weights fit while the context is empty. Its rows are made large, and stand for a context."""

    def plan(needs, _budget, cache, _ctx, _slots):
        roomy = make_plan(replace(needs, ubatch_row=0, row=CONTEXT // 512, grammars=0), 10**12, cache, 1024)
        return replace(roomy, budget_bytes=roomy.budget_bytes - roomy.spare_bytes + SPARE)

    monkeypatch.setattr("coli.engine.loader.planner.make_plan", plan)
    with coli.load(container, history="off") as engine:
        yield engine


def cached(engine):
    return sum(policy.quota for policy in engine.runner.cache.policies)


def test_the_weights_leave_at_once_and_return_with_the_next_pass(tight):
    reserve, expected = tight.runner.reserve, tight.logits(TOKENS)
    assert cached(tight) == 14
    with reserve.briefly(REQUEST_BYTES + tight.runner.memory.room_for_requests, "It"):
        assert cached(tight) == 0
    assert same_bits(tight.logits(TOKENS), expected) and cached(tight) == 14
    reserve.hold("all", REQUEST_BYTES + SPARE, "It")
    whole = tight.logits(random_tokens(1024))
    assert cached(tight) == 0
    reserve.release("all")
    assert same_bits(tight.logits(random_tokens(1024)), whole) and cached(tight) == 14


def test_a_refusal_says_whether_waiting_helps(tight):
    reserve = tight.runner.reserve
    with pytest.raises(NoRoom, match="It would take 11 MB of memory, but the budget leaves 10 MB"):
        reserve.hold("it", 11_000_000, "It")
    reserve.hold("other", 6_000_000, "It")
    with pytest.raises(NoRoom, match="other requests are using"):
        reserve.hold("it", 6_000_000, "It")
    with pytest.raises(NoRoom, match=r"Grammars and tools would take .* Raise --ram"):
        tight.generate("sky", grammar=coli.Grammar.regex("a+"))


def test_an_idle_engine_blames_no_other_request(tight):
    reserve = tight.runner.reserve
    tight.logits(random_tokens(500))
    most = REQUEST_BYTES + tight.plan.room_for_requests()
    with reserve.briefly(most - CONTEXT // 4, "It"):
        pass
    with reserve.briefly(1_000_000, "Its body"), pytest.raises(NoRoom, match="the budget leaves"):
        reserve.briefly(most, "It").__enter__()


def test_no_pass_runs_while_the_contexts_room_is_taken(tight, monkeypatch):
    ran, advance = threading.Event(), Run.advance
    monkeypatch.setattr(Run, "advance", lambda *given, **named: ran.set() or advance(*given, **named))
    with ThreadPoolExecutor() as pool:
        with tight.runner.reserve.briefly(REQUEST_BYTES + SPARE + CONTEXT // 2, "It"):
            waiting = pool.submit(tight.logits, TOKENS)
            assert not ran.wait(0.3)
        with tight.runner.reserve.briefly(1_000_000, "It"):
            assert len(waiting.result(300)) == len(TOKENS) and ran.is_set()


def test_a_text_without_room_is_refused_for_its_length(tight, monkeypatch):
    monkeypatch.setattr("coli.text.tokenizer._BYTES_A_CHARACTER", 1)
    monkeypatch.setattr(tight.tokenizer, "encode_chat", None)
    with pytest.raises(ContextOverflow, match="over 201,024 tokens"):
        tight.chat([{"role": "user", "content": "the sky " * 2_000_000}])


def test_answers_that_end_or_are_dropped_hold_nothing(tight):
    def scoring():
        return tight.generate(random_tokens(1000), max_tokens=0, logprobs=20, prompt_logprobs=True)

    first = scoring()
    with pytest.raises(NoRoom):
        scoring()
    list(first)
    scoring()
    gc.collect()
    scoring().close()
    scoring()


def test_a_batch_runs_fewer_at_once_rather_than_fail(tight):
    request = {"prompt": random_tokens(600), "max_tokens": 0, "logprobs": 20, "prompt_logprobs": True}
    tight.runner.reserve.hold("other", 3_000_000, "It")
    requests = [(0, request | {"logprobs": 10}), (1, request | {"prompt": random_tokens(1020)}), (2, request)]
    assert [type(outcome) for _, outcome in tight.batch(requests)] == [coli.Done] * 3
