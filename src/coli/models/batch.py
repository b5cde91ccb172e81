"""Sequences, and the ragged batch that one forward pass runs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coli.kernels.attention import PageTable, Places
from coli.memory.pages import PagePool, pages_for

Carried = dict[str, NDArray[Any]]


class Snapshot(NamedTuple):
    length: int
    carried: Carried


class Sequence:
    """The tokens that a model has taken in, and its state for them.

    Pages only grow, so going back is truncation. State that each token overwrites (rings, convolutions,
    recurrences) is the family's to keep in `carried`, and can go back only to a snapshot.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.tokens: list[int] = []
        self.pages: list[int] = []
        self.carried: Carried = {}

    def snapshot(self) -> Snapshot:
        return Snapshot(len(self.tokens), _copy(self.carried))

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot of this sequence, whose tokens must still be its first ones."""
        self.carried = _copy(snapshot.carried)
        del self.tokens[snapshot.length :]
        while len(self.pages) > pages_for(snapshot.length):
            self.pool.give_back(self.pages.pop())

    def truncate(self, length: int) -> None:
        """With carried state, nothing is left."""
        if length < len(self.tokens):
            self.restore(Snapshot(0 if self.carried else length, {}))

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


def _copy(carried: Carried) -> Carried:
    return {name: array.copy() for name, array in carried.items()}


class Batch:
    """New tokens for any number of sequences, a row for each. They join their sequences at `commit`."""

    def __init__(self, parts: list[tuple[Sequence, list[int]]]) -> None:
        self.parts = parts
        spans = []
        for sequence, tokens in parts:
            sequence.grow(len(sequence.tokens) + len(tokens))
            spans.append((len(sequence.tokens), len(tokens), sequence.pages))
        pool = parts[0][0].pool
        self.pages = PageTable(pool.memory, pool.page_bytes, spans)
        self.tokens = np.array([token for _, tokens in parts for token in tokens], np.int64)
        self.positions = np.concatenate([np.arange(start, start + count) for start, count, _ in spans])
        self.shared: dict[Any, Any] = {}  # what one layer works out for the later ones

    @classmethod
    def at(cls, spans: list[tuple[Sequence, int, int]]) -> "Batch":
        """Only places: for each sequence a first position and a number of rows, in pages that it has."""
        batch, pool = cls.__new__(cls), spans[0][0].pool
        batch.parts, batch.shared = [], {}
        paged = [(first, count, sequence.pages) for sequence, first, count in spans]
        batch.pages = PageTable(pool.memory, pool.page_bytes, paged)
        batch.positions = np.concatenate([np.arange(first, first + count) for _, first, count in spans])
        batch.tokens = np.zeros_like(batch.positions)
        return batch

    def places(self, rows: slice) -> Places:
        return Places(self.pages, rows)

    def commit(self) -> None:
        for sequence, tokens in self.parts:
            sequence.tokens += tokens
