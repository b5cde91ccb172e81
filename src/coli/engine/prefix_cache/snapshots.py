"""Recurrent state where later requests may start from, and the account of all its copies."""

from collections import OrderedDict

from coli.engine.prefix_cache.transfers import Transfers
from coli.memory.pages import PagePool
from coli.memory.plan import RUNNING_STATES
from coli.models.batch import RecurrentState, Sequence, Snapshot


class Snapshots:
    """With the sequences in progress and what waits to be saved, they stay within `most_states`."""

    def __init__(self, pool: PagePool, most_idle: int, transfers: Transfers | None) -> None:
        self._pool, self._most_idle, self._transfers = pool, most_idle, transfers
        self._kept = OrderedDict[tuple[int, ...], RecurrentState | None]()  # the least recently used first
        self._running: set[Sequence] = set()

    @property
    def _promised(self) -> int:
        return sum(RUNNING_STATES + len(each.marks) + len(each.marked) for each in self._running)

    @property
    def room_for_sequence(self) -> bool:
        """One copy is left over, for a beginning that all may share."""
        return self._promised + RUNNING_STATES < self._pool.most_states

    def within(self, tokens: list[int]) -> list[Snapshot]:
        """Those of a beginning of the tokens, the shortest first."""
        wanted = tuple(tokens)
        found = sorted((name for name in self._kept if wanted[: len(name)] == name), key=len)
        return [Snapshot(len(name), self._kept[name]) for name in found]

    def enter(self, sequence: Sequence) -> None:
        """It begins at a snapshot, or at nothing."""
        if (name := tuple(sequence.tokens)) in self._kept:
            self._kept.move_to_end(name)
        self._running.add(sequence)
        self.settle()

    def mark(self, sequence: Sequence, length: int) -> None:
        """Have the forward pass that reaches this length leave a snapshot, if there is room for one."""
        if length > len(sequence.tokens) and self._promised < self._pool.most_states:
            sequence.marks.add(length)
            self.settle()

    def collect(self, sequence: Sequence) -> None:
        """Take what its forward passes have left."""
        if sequence.marked:
            while sequence.marked:
                self._keep(sequence, sequence.marked.pop(0))
            self.settle()

    def leave(self, sequence: Sequence, may_go_on: bool) -> None:
        self._running.discard(sequence)
        if may_go_on and sequence.recurrent is not None:
            self._keep(sequence, sequence.snapshot())
        self.settle()

    def _keep(self, sequence: Sequence, snapshot: Snapshot) -> None:
        self._kept[name := tuple(sequence.tokens[: snapshot.length])] = snapshot.recurrent
        self._kept.move_to_end(name)

    def settle(self) -> None:
        promised = self._promised
        while len(self._kept) > min(self._most_idle, self._pool.most_states - promised):
            self._kept.popitem(last=False)
        room = self._pool.most_states - promised - len(self._kept)
        while self._transfers and self._only_unwritten > max(0, room):
            self._transfers.finish_a_write()
        self._pool.states = promised + len(self._kept) + self._only_unwritten

    @property
    def _only_unwritten(self) -> int:
        """How many are in memory just because they wait to be saved."""
        unwritten = self._transfers.unwritten if self._transfers else []
        return len({*map(id, unwritten)} - {*map(id, self._kept.values())}) if unwritten else 0
