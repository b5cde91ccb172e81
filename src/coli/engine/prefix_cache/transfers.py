"""KV pages on their way between the pool and the disk, while the model runs."""

from collections import deque
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

import numpy as np

from coli.compute.cpu.jit import Bytes
from coli.engine.prefix_cache.saved import SavedPrefixes
from coli.memory.pages import PagePool
from coli.models.batch import RecurrentState, Sequence, Snapshot
from coli.utils.background import Background

_MOST_WAITING_TOKENS = 250_000  # a megabyte of ids


class _Write(NamedTuple):
    done: Future[None]
    length: int
    pages: list[int]
    recurrent: list[RecurrentState]


class Transfers:
    """For the thread that runs the model. What waits is not copied, but stays in place and is counted."""

    def __init__(self, saved: SavedPrefixes, pool: PagePool) -> None:
        self.saved, self._pool = saved, pool
        self._writer, self._reader = Background("coli-save"), Background("coli-restore")
        self._writes = deque[_Write]()
        self._reads: dict[Sequence, Future[tuple[int, RecurrentState | None]]] = {}

    def save(self, sequence: Sequence, earlier: list[Snapshot], prompt_end: int, outdated: int) -> None:
        """With its `earlier` snapshots. The one after `outdated` tokens, unless that is 0, is deleted."""
        while sum(write.length for write in self._writes) > _MOST_WAITING_TOKENS:
            self.finish_a_write()
        saved, tokens, contents = self.saved, np.array(sequence.tokens, np.uint32), self._contents(sequence)
        recurrent = sequence.snapshot().recurrent

        def write() -> None:
            saved.save(tokens, contents, recurrent, prompt_end)
            if outdated:
                saved.forget_snapshot(tokens[:outdated])
            for length, state in earlier:
                saved.save(tokens[:length], contents, state)

        states = [each for each in (recurrent, *(state for _, state in earlier)) if each is not None]
        self._pool.pin(pages := list(sequence.pages))
        self._writes.append(_Write(self._writer.submit(write), len(tokens), pages, states))

    @property
    def unwritten(self) -> list[RecurrentState]:
        return [recurrent for write in self._writes for recurrent in write.recurrent]

    def finish_a_write(self) -> None:
        """Wait for the oldest, and give its memory back."""
        wait([self._writes[0].done])
        write = self._writes.popleft()
        self._pool.unpin(write.pages)
        write.done.result()

    def collect_writes(self) -> bool:
        """Give back the memory of those that are done. Says whether there were any."""
        before = len(self._writes)
        while self._writes and self._writes[0].done.done():
            self.finish_a_write()
        return len(self._writes) < before

    def flush(self) -> None:
        while self._writes:
            self.finish_a_write()

    def begin_read(self, sequence: Sequence, tokens: list[int]) -> None:
        """Nothing else may use the sequence until `end_read` has given its result."""
        read = partial(self.saved.restore, tokens, self._contents(sequence), len(sequence.tokens))
        self._reads[sequence] = self._reader.submit(read)

    def end_read(self, sequence: Sequence) -> tuple[int, RecurrentState | None] | None:
        """What `SavedPrefixes.restore` gave, or None while it is under way."""
        return self._reads.pop(sequence).result() if self._reads[sequence].done() else None

    def wait_for_reads(self, seconds: float | None) -> None:
        wait(self._reads.values(), seconds)

    def _contents(self, sequence: Sequence) -> list[Bytes]:
        return list(map(self._pool.content, sequence.pages))
