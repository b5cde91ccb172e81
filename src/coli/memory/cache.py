"""The expert cache: one buffer of slots, a policy for each layer, and staging for what isn't admitted."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from coli.checkpoint.store import Stored
from coli.memory.arena import allocate
from coli.memory.policy import LayerPolicy
from coli.memory.reads import Read, ReadQueue

Wave = tuple[list[int], list[int]]  # experts that are in memory, and their offsets there


@dataclass
class Traffic:
    """An expert counts once for a pass, however many rows chose it."""

    hits: int = 0
    misses: int = 0
    missed_bytes: int = 0


class ExpertCache:
    def __init__(
        self, records: Sequence[Sequence[Stored]], quotas: Sequence[int], staging: int, reader: ReadQueue
    ) -> None:
        """`records` are by layer and expert; `quotas` and `staging` count slots."""
        self._records, self._reader = records, reader
        self._sizes = [max((record.size for record in layer), default=0) for layer in records]
        *self._starts, end = accumulate(
            (n * size for n, size in zip(quotas, self._sizes, strict=True)), initial=0
        )
        self._staging = [end + slot * max(self._sizes) for slot in range(staging)]
        self._policies = [LayerPolicy(quota) for quota in quotas]
        self._unfinished: _Fetch | None = None
        self.memory = allocate(end + staging * max(self._sizes))
        self.traffic = Traffic()

    def fetch(self, layer: int, experts: list[int]) -> Iterator[Wave]:
        """Start reading the misses now. The hits come first, and then the misses as they arrive.

        A wave stays in place until the next one is asked for. One fetch runs at a time.
        """
        if self._unfinished:  # it failed or was interrupted, so its slots may hold anything
            self._reader.abandon(self._unfinished.reads)
            self._policies[self._unfinished.layer].clear()
        self._unfinished = fetch = _Fetch(layer)
        hits, misses = self._policies[layer].request(experts)
        start, size = self._starts[layer], self._sizes[layer]
        self.traffic.hits += len(hits)
        if misses:
            self.traffic.misses += len(misses)
            self.traffic.missed_bytes += sum(self._records[layer][expert].disk_bytes for expert in misses)
            for expert, slot in misses.items():
                if slot is None:
                    fetch.waiting.append(expert)
                else:
                    self._read(fetch, expert, start + slot * size)
            self._stage(fetch, self._staging)
        return self._waves(fetch, (list(hits), [start + slot * size for slot in hits.values()]))

    def _read(self, fetch: "_Fetch", expert: int, offset: int) -> None:
        read = self._reader.submit(self._records[fetch.layer][expert], self.memory[offset:])
        fetch.reads[read] = expert, offset

    def _stage(self, fetch: "_Fetch", free: list[int]) -> None:
        for offset in free[: len(fetch.waiting)]:
            self._read(fetch, fetch.waiting.popleft(), offset)

    def _waves(self, fetch: "_Fetch", wave: Wave) -> Iterator[Wave]:
        while self._unfinished is fetch:
            if wave[0]:
                yield wave
            if not fetch.reads and not fetch.waiting:
                self._unfinished = None
                return
            self._stage(fetch, [offset for offset in wave[1] if offset in self._staging])
            wave = [], []
            for read in self._reader.wait(fetch.reads):
                read.check()
                expert, offset = fetch.reads.pop(read)
                wave[0].append(expert)
                wave[1].append(offset)
        raise RuntimeError("another fetch began before this one ended")


class _Fetch:
    __slots__ = ("layer", "reads", "waiting")

    def __init__(self, layer: int) -> None:
        self.layer = layer
        self.reads: dict[Read, tuple[int, int]] = {}  # the expert and offset of each
        self.waiting: deque[int] = deque()  # experts that wait for a staging slot
