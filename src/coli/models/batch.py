"""Sequences, and the ragged batch that one forward pass runs."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from coli.kernels.attention import PageTable, Places
from coli.memory.pages import PagePool, pages_for
from coli.models.carried import Carried, Piece, Run, without_rows

__all__ = ["Batch", "Carried", "Sequence", "Snapshot", "shared_length"]


class Snapshot(NamedTuple):
    length: int
    carried: Carried


class Sequence:
    """The tokens that a model has taken in, and its state for them.

    Pages only grow, so going back is truncation. State that each token replaces (windows, convolutions,
    recurrences) is in `carried`, and goes back only over a pass's guesses, or to a snapshot. Its arrays are
    never written to, so a snapshot copies nothing.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.tokens: list[int] = []
        self.pages: list[int] = []
        self.carried: Carried = {}
        self.guesses = 0  # how many of the last tokens the carried state can give back
        self.marks: set[int] = set()  # lengths at which a pass is to leave a snapshot in `marked`
        self.marked: list[Snapshot] = []

    def snapshot(self) -> Snapshot:
        return Snapshot(len(self.tokens), dict(self.carried))

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot of this sequence, whose tokens must still be its first ones."""
        self.carried, self.guesses = dict(snapshot.carried), 0
        self.marked = [each for each in self.marked if each.length <= snapshot.length]
        del self.tokens[snapshot.length :]
        while len(self.pages) > pages_for(snapshot.length):
            self.pool.give_back(self.pages.pop())

    def truncate(self, length: int) -> None:
        """If carried state would have to give back more than guesses, nothing is left."""
        if (lost := len(self.tokens) - length) > 0:
            can = lost <= self.guesses or not self.carried
            self.restore(Snapshot(length, without_rows(self.carried, lost)) if can else Snapshot(0, {}))

    def grow(self, length: int) -> None:
        """Take the pages for so many tokens."""
        while len(self.pages) < pages_for(length):
            self.pages.append(self.pool.take())

    def release(self) -> None:
        self.restore(Snapshot(0, {}))


def shared_length(one: Iterable[int], other: Iterable[int]) -> int:
    shared = 0
    for own, theirs in zip(one, other, strict=False):
        if own != theirs:
            break
        shared += 1
    return shared


class Batch:
    """New tokens for any number of sequences, a row for each. They join their sequences at `commit`."""

    def __init__(self, parts: list[tuple[Sequence, list[int]]], guesses: list[int] | None = None) -> None:
        """So many of each sequence's last tokens may be taken back afterwards."""
        for sequence, tokens in parts:
            sequence.grow(len(sequence.tokens) + len(tokens))
        self._place([(sequence, len(sequence.tokens), len(tokens)) for sequence, tokens in parts], None)
        self.parts = parts
        self._guesses: list[int] = guesses or [0] * len(parts)
        self.tokens = np.array([token for _, tokens in parts for token in tokens], np.int64)
        for (sequence, first, count), marked in zip(self._spans, self._marked, strict=True):
            marked |= {mark: {} for mark in sequence.marks if first < mark <= first + count}

    @classmethod
    def at(cls, spans: list[tuple[Sequence, int, int]], states: list[Carried] | None = None) -> "Batch":
        """Only places: for each sequence a first position and a number of rows, in pages that it has.

        It changes `states`, or copies of the sequences' carried state.
        """
        batch = cls.__new__(cls)
        batch._place(spans, states)
        batch.parts, batch.tokens = [], np.zeros_like(batch.positions)
        return batch

    def _place(self, spans: list[tuple[Sequence, int, int]], states: list[Carried] | None) -> None:
        self._spans, self._guesses = spans, [0] * len(spans)
        self._states = states or [dict(sequence.carried) for sequence, _, _ in spans]
        self._marked: list[dict[int, Carried]] = [{} for _ in spans]
        self.positions = np.concatenate([np.arange(first, first + count) for _, first, count in spans])
        self.shared: dict[Any, Any] = {}  # what one layer works out for the later ones

    @cached_property
    def pages(self) -> PageTable:
        pool = self._spans[0][0].pool
        spans = [(first, count, sequence.pages) for sequence, first, count in self._spans]
        return PageTable(pool.memory, pool.page_bytes, spans)

    def places(self, rows: slice) -> Places:
        return Places(self.pages, rows)

    def pieces(self, size: int) -> list[Piece]:
        """The rows, so many at a time. Each use of carried state must go through them all, in order."""
        if size not in self.shared:
            runs: list[list[Run]] = [[] for _ in range(0, len(self.positions), size)]
            row = 0
            for span, guesses, state, marked in zip(
                self._spans, self._guesses, self._states, self._marked, strict=True
            ):
                sequence, start, count = span
                end = start + count
                for stop in sorted({*range(start + size - row % size, end, size), *marked, end}):
                    rows, doubtful = (
                        slice(row % size, row % size + stop - start),
                        max(0, stop + guesses - end),
                    )
                    runs[row // size].append(
                        Run(rows, start, doubtful, state, marked.get(stop), sequence.pool, sequence.pages)
                    )
                    row, start = row + stop - start, stop
            slices = [slice(n * size, (n + 1) * size) for n in range(len(runs))]
            self.shared[size] = [
                Piece(rows, self.positions[rows], own) for rows, own in zip(slices, runs, strict=True)
            ]
        pieces: list[Piece] = self.shared[size]
        return pieces

    def commit(self) -> None:
        for n, (sequence, tokens) in enumerate(self.parts):
            sequence.tokens += tokens
            sequence.carried, sequence.guesses = self._states[n], self._guesses[n]
            sequence.marked += [Snapshot(*mark) for mark in sorted(self._marked[n].items())]
            sequence.marks -= self._marked[n].keys()
