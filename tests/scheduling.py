"""The scheduler and the prefix cache with no model: a token's state is a hash of all before it."""

import ctypes
import weakref

import numpy as np

from coli.compute.cpu.paging import NEW, OLD, POSITION, SNAPSHOT, START, Span
from coli.engine.prefix_cache.tree import PrefixCache
from coli.engine.scheduler import Scheduler
from coli.memory.pages import PagePool
from coli.models.batch import Batch

PAGE = 64


def words_at(address):
    return np.ctypeslib.as_array((ctypes.c_int64 * 3).from_address(int(address)))


def states(tokens):
    return np.cumsum((np.array(tokens, np.int64) + 1) * (np.arange(len(tokens)) + 7) ** 3)


def recur(mapping, expected):
    """As a tape does for one sequence, by the addresses in its tables."""
    words = np.array(mapping.words)
    slots, sequence = words[: -mapping.width].reshape(mapping.rows, -1), words[-mapping.width :]
    assert (words_at(sequence[OLD]) == expected[sequence[START] :][:3]).all()
    for position, address in [*slots[:, [POSITION, SNAPSHOT]], (slots[-1, POSITION], sequence[NEW])]:
        if address:
            words_at(address)[:] = expected[position + 1 :][:3]


class World:
    def __init__(
        self, pages, slots, most_idle=5, most_states=0, most_snapshots=4, saved=None, state_bytes=24
    ):
        """With `most_states`, a sequence also has recurrent state: that of its last three tokens."""
        self.pool = PagePool(pages * PAGE, 8 * PAGE, most_states)
        self.memory = self.pool.memory[: pages * 8 * PAGE].view(np.int64)
        self.prefix_cache = PrefixCache(self.pool, most_idle, saved, most_snapshots=most_snapshots)
        self.state_bytes, self.made = state_bytes * bool(most_states), []
        self.scheduler, self.computed = Scheduler(self.pool, self.prefix_cache, slots), 0

    def places(self, sequence, start, stop):
        positions = np.arange(start, stop)
        return np.array(sequence.pages, np.int64)[positions // PAGE] * PAGE + positions % PAGE

    def count_copies(self, sequence):
        """Those that are alive, whoever holds them."""
        if self.state_bytes:
            self.made += map(weakref.ref, [sequence.recurrent, *(each.recurrent for each in sequence.marked)])
            self.made = list({id(ref()): ref for ref in self.made if ref() is not None}.values())
            assert len(self.made) <= self.pool.states

    def step(self, rows):
        scheduler = self.scheduler
        scheduler.admit()
        while scheduler.restoring:
            self.prefix_cache.transfers.wait_for_reads(None)
            scheduler.resume_restored()
        scheduled = scheduler.prefill_chunk(rows) or scheduler.decode_batch(rows, beside_chunk=False)
        assert 0 < sum(count for _, count in scheduled) <= rows and len(scheduler.running) <= scheduler.slots
        for request, count in scheduled:
            sequence, start = request.sequence, len(request.sequence.tokens)
            sequence.grow(start + count)
            span = Span(request.tokens[start : start + count], start, sequence.pages)
            batch = Batch([(sequence, span)], self.state_bytes, marking=True)
            if self.pool.most_states:
                recur(batch.slots, np.append([0, 0, 0], states(request.tokens)))
            batch.commit()
            self.count_copies(sequence)
            self.memory[self.places(sequence, start, start + count)] = states(sequence.tokens)[start:]
            self.computed += count
            self.prefix_cache.publish(sequence)
        assert self.pool.states <= self.pool.most_states
        for request in scheduler.running:
            held = request.sequence.tokens
            assert held == request.tokens[: len(held)]
            assert (self.memory[self.places(request.sequence, 0, len(held))] == states(held)).all()
        for request, _ in scheduled:
            if not request.pending:
                request.tokens.append(request.arrival % 2)
                if len(request.tokens) > request.longest:
                    scheduler.remove(request)

    def finish(self, rows):
        while self.scheduler.running or self.scheduler.waiting:
            self.step(rows)
