"""Measuring a run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from coli.decoding.events import Stats
from coli.decoding.runner import Runner
from coli.memory.machine import peak_rss_bytes


@dataclass
class Phase:
    tokens: int = 0
    seconds: float = 0.0
    missed_bytes: int = 0

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds if self.tokens else 0.0


class Meter:
    """Counts from its creation. Time between steps, which is the caller's, is left out."""

    def __init__(self, runner: Runner, synthetic: bool = False) -> None:
        self._synthetic = synthetic
        self._traffic, self._reader = runner.cache.traffic, runner.reader
        self._before, self._bytes_before = replace(self._traffic), self._reader.bytes_read
        self._drives_before = self._reader.bytes_by_drive
        self.prefill, self.decode = Phase(), Phase()

    @contextmanager
    def step(self, phase: Phase, tokens: int) -> Iterator[None]:
        start, missed = time.perf_counter(), self._traffic.missed_bytes
        yield
        phase.tokens += tokens
        phase.seconds += time.perf_counter() - start
        phase.missed_bytes += self._traffic.missed_bytes - missed

    def stats(self, prompt_tokens: int, cached_tokens: int, generated_tokens: int) -> Stats:
        traffic = self._traffic - self._before
        hits, misses = traffic.hits, traffic.misses
        return Stats(
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            generated_tokens=generated_tokens,
            prefill_tok_s=self.prefill.speed,
            decode_tok_s=self.decode.speed,
            tokens_per_forward=1.0,  # nothing drafts, so a pass gives one token
            hit_rate=hits / max(1, hits + misses),
            bytes_read=self._reader.bytes_read - self._bytes_before,
            decode_bytes_per_token=self.decode.missed_bytes / max(1, self.decode.tokens),
            peak_rss_bytes=peak_rss_bytes(),
            experts_by_tier={"cpu": hits + misses, "cuda": 0, "wgpu": 0, "cluster": 0},
            synthetic=self._synthetic,
            prefetch_recall=traffic.foreseen / traffic.foreseeable if traffic.foreseeable else None,
            prefetched_bytes=traffic.prefetched_bytes,
            wasted_bytes=traffic.wasted_bytes,
            bytes_by_drive={
                folder: size - self._drives_before[folder]
                for folder, size in self._reader.bytes_by_drive.items()
            },
        )
