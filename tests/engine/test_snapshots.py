"""Which snapshots a conversation leaves, and which survive a flood of other requests. There is no model."""

import threading
import time
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scheduling import PAGE, World
from support import Notices

from coli.engine.prefix_cache import saved
from coli.engine.prefix_cache.index import STATE_FOLDER, open_index
from coli.engine.scheduler import Request
from coli.models.batch import shared_length
from coli.text.turns import find_turns

STATE_BYTES = 200_000  # as with real models, a snapshot is as large as thousands of tokens' pages
START, END, THINK, *ROLES = range(7)
ROLE = dict(zip(("system", "user", "assistant", "tool"), ROLES, strict=True))
NUMBERS = count(100_000)


def encode(messages):
    """As Qwen's template does, it drops the reasoning before the user's last message."""
    asked = max(n for n, message in enumerate(messages) if message["role"] == "user")
    for n, message in enumerate(messages):
        thinks = message["role"] == "assistant" and n > asked
        yield from [START, ROLE[message["role"]], *[THINK] * thinks, *map(ord, message["content"]), END]
    yield from [START, ROLE["assistant"], THINK]


def said(role, length=40):
    return {"role": role, "content": chr(next(NUMBERS)) * length}


def looped(messages, steps):
    return [*messages, *(said(role) for _ in range(steps) for role in ("assistant", "tool"))]


class Server:
    def __init__(self, states, idle, home=None, cap=None):
        self.home, self.notices = home, Notices()
        store = home and saved.SavedPrefixes(home, "key", "m", 8 * PAGE, lambda *_: None, cap, self.notices)
        self.world = World(600, 4, 600, states, idle, store, STATE_BYTES)

    def submit(self, messages, answer=3):
        prompt = list(encode(messages))
        request = Request(list(prompt), len(prompt) + answer - 1)
        request.persistent, request.turns = True, find_turns(prompt, messages, encode, thinks=True)
        request.begin = lambda: setattr(request, "cached", len(request.sequence.tokens))
        self.world.scheduler.add(request)
        return request

    def ask(self, messages, answer=3):
        """How many tokens it reuses."""
        request = self.submit(messages, answer)
        self.world.finish(512)
        return request.cached

    def flush(self):
        self.world.prefix_cache.transfers.flush()
        assert not self.notices.said

    def snapshots_on_disk(self):
        self.flush()
        return {path for path in self.home.glob("*/pages/*/*") if path.stat().st_size > STATE_BYTES}


def start_of_answer(messages):
    return len(list(encode(messages))) - 1


def titles(server, _messages):
    for _ in range(14):
        server.ask([said("system"), said("user")], answer=40)


def sub_agent(server, messages):
    own = [messages[0], said("user")]
    for _ in range(14):
        server.ask(own)
        own = looped(own, 1)


def forked_agent(server, messages):
    own = [*messages, said("assistant"), said("user")]
    for _ in range(14):
        server.ask(own)
        own = looped(own, 1)


@pytest.mark.parametrize("flood", [titles, sub_agent, forked_agent])
@pytest.mark.parametrize("place", ["RAM", "disk"])
def test_the_system_prompt_the_loops_start_and_the_latest_turn_survive(place, flood, tmp_path):
    """There is room for nine snapshots, and the flood makes far more."""
    server = Server(14, 9) if place == "RAM" else Server(3, 3, tmp_path, cap=10 * STATE_BYTES + 200_000)
    messages = asked = [said("system", 100), said("user")]
    for _ in range(12):
        server.ask(messages)
        last, messages = messages, looped(messages, 1)
    flood(server, last)
    assert server.ask(messages) == start_of_answer(last)
    flood(server, messages)
    assert server.ask([*messages, said("assistant"), said("user")]) >= start_of_answer(asked)
    assert server.ask([asked[0], said("user")]) == 105


@pytest.mark.parametrize("place", ["RAM", "disk"])
def test_a_first_turn_survives_the_sub_agent_that_it_starts(place, tmp_path):
    server = Server(14, 9) if place == "RAM" else Server(3, 3, tmp_path, cap=6 * STATE_BYTES)
    server.ask(messages := [said("system", 100), said("user")])
    sub_agent(server, messages)
    assert server.ask(looped(messages, 1)) == start_of_answer(messages)


def test_a_backdated_snapshot_does_not_backdate_its_models_last_use(tmp_path):
    began, server = time.time(), Server(14, 9, tmp_path)
    server.ask([said("system", 100), said("user")])
    server.flush()
    with open_index(tmp_path / STATE_FOLDER) as index:
        (model,) = index.models()
    assert began - 2 < model.used <= time.time()  # a file's date is coarse


def test_conversations_that_have_ended_leave_room_for_new_ones():
    server = Server(14, 9)
    for _ in range(6):
        server.ask(looped([said("system"), said("user")], 2))
    server.ask(messages := [said("system"), said("user")])
    assert server.ask([messages[0], said("user")]) == 45
    assert server.ask(looped(messages, 1)) == start_of_answer(messages)


@pytest.mark.parametrize(("states", "snapshots"), [(3, 3), (4, 3), (20, 6)])
def test_a_long_history_gets_the_snapshots_that_it_needs_and_a_few_more_if_there_is_room(
    states, snapshots, tmp_path
):
    history = [said("system", 100), *(said(role) for _ in range(50) for role in ("user", "assistant"))]
    messages = looped(asked := [*history, said("user")], 3)
    (first := Server(states, 3, tmp_path)).ask(messages)
    assert len(first.snapshots_on_disk()) == snapshots and first.world.computed < len([*encode(messages)]) + 3
    server = Server(states, 3, tmp_path)
    assert server.ask(looped(messages, 1)) == start_of_answer(messages)
    assert server.ask([*messages, said("assistant"), said("user")]) == start_of_answer(asked)
    within_a_quarter = [start_of_answer(history[:stop]) for stop in range(46, 71, 2)]
    assert server.ask([*history[:71], said("user")]) in (within_a_quarter if snapshots > 3 else [105])


def test_a_turn_writes_one_snapshot_and_another_only_for_an_answer_that_will_come_back(tmp_path):
    server, messages = Server(20, 3, tmp_path), looped([said("system"), said("user")], 1)
    server.ask(messages)
    for reasoning, answer, writes in (("", 50, 1), ("", 50, 1), ("hm", 5, 1), ("hm", 50, 2)):
        before, messages = server.snapshots_on_disk(), looped(messages, 1)
        messages[-2]["reasoning_content"] = reasoning
        server.ask(messages, answer)
        assert len(server.snapshots_on_disk() - before) == writes


def test_an_answer_that_was_cut_off_is_saved_even_if_its_reasoning_will_be_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(Request, "cut_off", True)
    server, messages = Server(20, 3, tmp_path), looped([said("system"), said("user")], 1)
    server.ask(messages)
    before = server.snapshots_on_disk()
    server.ask(looped(messages, 1), answer=50)
    assert len(server.snapshots_on_disk() - before) == 2


def test_a_client_that_clears_old_results_resumes_where_it_last_did_so():
    server, messages = Server(14, 9), looped([said("system"), said("user")], 4)
    server.ask(messages)
    for oldest in range(3, 17, 2):
        messages = looped(messages, 1)
        messages[oldest] = said("tool")
        reused = server.ask(messages)
        assert oldest == 3 or reused >= start_of_answer(messages[: oldest - 2])


def test_a_snapshot_is_found_on_its_way_from_memory_to_disk(tmp_path, monkeypatch):
    opened, write = threading.Event(), saved.write_page
    monkeypatch.setattr(saved, "write_page", lambda *arguments: opened.wait(60) and write(*arguments))
    server, messages = Server(20, 1, tmp_path), [said("user")]
    for asked in ([said("user")], messages, [said("user")]):
        server.ask(asked)
    request = server.submit(looped(messages, 1))
    server.world.scheduler.admit()
    opened.set()
    server.world.finish(512)
    assert request.cached == start_of_answer(messages)


@settings(max_examples=12)
@given(
    st.sampled_from([3, 4, 5, 6, 9]),
    st.lists(st.lists(st.integers(0, 3), min_size=3, max_size=3), max_size=5),
)
def test_conversations_at_the_same_time_lose_nothing_however_few_states_there_are(
    tmp_path_factory, states, rounds
):
    server, system = Server(states, 3, tmp_path_factory.mktemp("home")), said("system")
    conversations, before = [looped([system, said("user")], steps) for steps in range(3)], [[]] * 3
    for steps in [*rounds, [0] * 3]:
        requests, prompts = [*map(server.submit, conversations)], [[*encode(each)] for each in conversations]
        server.world.finish(100)
        for request, prompt, earlier in zip(requests, prompts, before, strict=True):
            assert request.cached >= shared_length(prompt, earlier) - 1
        before = prompts
        conversations = [
            looped(each, count) if count else [*each, said("assistant"), said("user")]
            for each, count in zip(conversations, steps, strict=True)
        ]
    server.flush()
