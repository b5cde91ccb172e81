"""Measuring a run."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from coli.engine.runner import Runner
from coli.text.events import Stats
from coli.utils.machine import peak_rss_bytes


@dataclass
class Phase:
    tokens: int = 0
    seconds: float = 0.0
    missed_bytes: int = 0
    steps: int = 0

    def add(self, tokens: int, seconds: float, missed_bytes: int) -> None:
        self.tokens, self.steps = self.tokens + tokens, self.steps + 1
        self.seconds, self.missed_bytes = self.seconds + seconds, self.missed_bytes + missed_bytes

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds if self.tokens else 0.0


class Meter:
    """Counts from its creation. Time between steps, which is the caller's, is left out.

    Reads and hits are the engine's: they include those of sequences that were in the same batches.
    """

    def __init__(self, runner: Runner, synthetic: bool = False) -> None:
        self._synthetic, self._vram = synthetic, runner.memory.vram
        self._has_experts = runner.memory.layout.has_experts
        self._traffic, self._reader = runner.cache.traffic, runner.reader
        self._before, self._bytes_before = replace(self._traffic), self._reader.bytes_read
        self._drives_before = self._reader.bytes_by_drive
        self.prefill, self.decode = Phase(), Phase()
        self.drafted, self.accepted = Counter[str](), Counter[str]()

    @contextmanager
    def step(self, phase: Phase, tokens: int) -> Iterator[None]:
        start, missed = time.perf_counter(), self._traffic.missed_bytes
        yield
        phase.add(tokens, time.perf_counter() - start, self._traffic.missed_bytes - missed)

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        """The cache's traffic meanwhile is left out, and so is each drive's."""
        so_far, drives = self._traffic - self._before, self._reader.bytes_by_drive
        yield
        self._before = self._traffic - so_far
        for folder, size in self._reader.bytes_by_drive.items():
            self._drives_before[folder] += size - drives[folder]

    def count_draft(self, source: str, drafted: int, accepted: int) -> None:
        self.drafted[source] += drafted
        self.accepted[source] += accepted

    def stats(self, prompt_tokens: int, cached_tokens: int, generated_tokens: int) -> Stats:
        traffic = self._traffic - self._before
        hits, misses = traffic.hits, traffic.misses
        return Stats(
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            generated_tokens=generated_tokens,
            prefill_tok_s=self.prefill.speed,
            decode_tok_s=self.decode.speed,
            tokens_per_forward=self.decode.tokens / self.decode.steps if self.decode.steps else 1.0,
            hit_rate=hits / max(1, hits + misses) if self._has_experts else None,
            bytes_read=self._reader.bytes_read - self._bytes_before + traffic.workers_bytes_read,
            decode_bytes_per_token=self.decode.missed_bytes / max(1, self.decode.tokens),
            peak_rss_bytes=peak_rss_bytes() + self._vram.driver_bytes,
            experts_by_tier=traffic.by_tier,
            synthetic=self._synthetic,
            prefetch_recall=traffic.predicted / traffic.predictable if traffic.predictable else None,
            prefetched_bytes=traffic.prefetched_bytes,
            wasted_bytes=traffic.wasted_bytes,
            bytes_by_drive={
                folder: size - self._drives_before[folder]
                for folder, size in self._reader.bytes_by_drive.items()
            },
            drafted=dict(self.drafted),
            accepted=dict(self.accepted),
            experts_by_node=dict(traffic.by_node),
        )
