"""KV pages on their way between the pool and the disk, while the model runs."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from coli.compute.cpu.jit import Bytes
from coli.engine.prefix_cache.marks import Marks, Priority
from coli.engine.prefix_cache.saved import SavedPrefixes
from coli.memory.pages import PagePool, pages_for
from coli.models.batch import RecurrentState, Sequence, Snapshot
from coli.utils.background import Background

_MOST_WAITING_TOKENS = 250_000  # a megabyte of ids


class _Write(NamedTuple):
    done: Future[None]
    tokens: NDArray[np.uint32]
    pages: list[int]
    recurrent: RecurrentState | None


class Transfers:
    """For the thread that runs the model. What waits is not copied, but stays in place and is counted."""

    def __init__(self, saved: SavedPrefixes, pool: PagePool) -> None:
        self.saved, self._pool = saved, pool
        self._writer, self._reader = Background("coli-save"), Background("coli-restore")
        self._writes = deque[_Write]()
        self._reads: dict[Sequence, Future[tuple[int, RecurrentState | None]]] = {}

    def save(
        self,
        sequence: Sequence,
        snapshot: Snapshot,
        prompt_end: int = 0,
        priority: Priority = Priority.CURRENT,
        outdated: int = 0,
    ) -> None:
        """As far as the snapshot. The one after `outdated` tokens, unless that is 0, is deleted."""
        saved, (length, recurrent), contents = self.saved, snapshot, self._contents(sequence)

        def write(tokens: NDArray[np.uint32]) -> None:
            saved.save(tokens, contents, recurrent, prompt_end, priority)
            if outdated:
                saved.forget_snapshot(tokens[:outdated])

        self._submit(write, sequence.tokens[:length], sequence.pages[: pages_for(length)], recurrent)

    def rank(self, tokens: list[int], needed: Marks, superseded: set[int]) -> None:
        """`SavedPrefixes.rank`, after the writes that wait."""
        self._submit(partial(self.saved.rank, needed=needed, superseded=superseded), tokens, [], None)

    def _submit(
        self,
        write: Callable[[NDArray[np.uint32]], None],
        tokens: list[int],
        pages: list[int],
        recurrent: RecurrentState | None,
    ) -> None:
        while sum(len(waiting.tokens) for waiting in self._writes) > _MOST_WAITING_TOKENS:
            self.finish_a_write()
        ids = np.array(tokens, np.uint32)
        self._pool.pin(pages)
        self._writes.append(_Write(self._writer.submit(partial(write, ids)), ids, pages, recurrent))

    @property
    def unwritten(self) -> list[RecurrentState]:
        return [write.recurrent for write in self._writes if write.recurrent is not None]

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

    def has_more(self, tokens: list[int], have: int) -> bool:
        """Whether the disk has more than `have` of the tokens, or is about to."""
        return bool(self._snapshots_under_way(tokens, have)) or self.saved.has_more(tokens, have)

    def _snapshots_under_way(self, tokens: list[int], have: int) -> list[Future[None]]:
        later = [each for each in self._writes if each.recurrent is not None and len(each.tokens) > have]
        return [each.done for each in later if each.tokens.tolist() == tokens[: len(each.tokens)]]

    def begin_read(self, sequence: Sequence, tokens: list[int]) -> None:
        """Nothing else may use the sequence until `end_read` has given its result."""
        saved, contents, have = self.saved, self._contents(sequence), len(sequence.tokens)
        under_way = self._snapshots_under_way(tokens, have)

        def read() -> tuple[int, RecurrentState | None]:
            wait(under_way)
            return saved.restore(tokens, contents, have)

        self._reads[sequence] = self._reader.submit(read)

    def end_read(self, sequence: Sequence) -> tuple[int, RecurrentState | None] | None:
        """What `SavedPrefixes.restore` gave, or None while it is under way."""
        return self._reads.pop(sequence).result() if self._reads[sequence].done() else None

    def wait_for_reads(self, seconds: float | None) -> None:
        wait(self._reads.values(), seconds)

    def _contents(self, sequence: Sequence) -> list[Bytes]:
        return list(map(self._pool.content, sequence.pages))
