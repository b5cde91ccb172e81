"""Finding the fastest of the settings that can't change the output, by trying them in alternation."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coli.checkpoint.store import Store
from coli.compute.cpu.thread_pool import thread_pool
from coli.compute.speeds import prefill_rate
from coli.engine.api import Engine
from coli.engine.loader.profiles import profile_path, save_profile
from coli.memory.direct import UncachedFile
from coli.memory.needs import RING_SLOTS
from coli.memory.plan import LEAST_CTX, MOST_STAGING, Plan
from coli.utils.errors import check_number
from coli.utils.files import writing
from coli.utils.machine import Machine
from coli.utils.progress import Advance, Progress
from coli.utils.settings import READ_THREADS, Settings

DEFAULT_PAIRS, LEAST_PAIRS = 10, 6
SAMPLE_SECONDS = 0.25
LEAST_GAIN = 0.02
_STANDARD_ERRORS = 3  # that a gain must exceed: chance gives that to about one candidate in a hundred

TunedValues = dict[str, Any]


class Comparison(NamedTuple):
    """Speeds as logarithms of the candidate's over the incumbent's."""

    gain: float
    noise: float

    @classmethod
    def of(cls, measure: Callable[[bool], float], pairs: int) -> "Comparison":
        """`measure` gives the speed of the candidate or of the incumbent. They take turns to go first."""
        ratios = []
        for pair in range(pairs):
            speeds = {candidate: measure(candidate) for candidate in (pair % 2 == 0, pair % 2 == 1)}
            ratios.append(math.log(speeds[True] / speeds[False]))
        return cls(statistics.mean(ratios), _STANDARD_ERRORS * statistics.stdev(ratios) / math.sqrt(pairs))

    @property
    def wins(self) -> bool:
        return self.gain > max(self.noise, LEAST_GAIN)


class Trial(NamedTuple):
    change: TunedValues
    decode: Comparison
    prefill: Comparison | None = None  # of the arithmetic, when the change is one of threads and wins

    @property
    def kept(self) -> bool:
        return self.decode.wins and not (self.prefill and -self.prefill.gain > self.decode.gain)


@dataclass(frozen=True)
class Tuning:
    trials: list[Trial]
    profile: TunedValues
    path: Path


def tune(
    settings: Settings,
    progress: Progress,
    pairs: int = DEFAULT_PAIRS,
    announce: Callable[[Engine], None] | None = None,
) -> Tuning:
    """Settings that the user has given stay as they are."""
    check_number("--pairs", pairs, LEAST_PAIRS, 1000, whole=True)
    roomy = replace(settings, tuned=False, read_threads=settings.read_threads or MOST_STAGING)
    with Engine(roomy, progress, announce) as engine, engine.runner.memory.history_frozen():
        path = profile_path(settings, engine.store)
        with writing(path.parent):  # better known now than after the trials
            path.parent.mkdir(parents=True, exist_ok=True)
        changes, trials, profile = list(_changes(settings, engine)), [], dict[str, Any]()
        engine.runner.memory.finish_warming(progress)
        with progress.task("Tuning", 2 * pairs * len(changes)) as advance:
            tuner = _Tuner(engine, settings, pairs, advance)
            for change in changes:
                trials.append(trial := tuner.compare(profile, change))
                profile |= change if trial.kept else {}
    with writing(path.parent):
        save_profile(path, profile)
    return Tuning(trials, profile, path)


def _changes(settings: Settings, engine: Engine) -> Iterator[TunedValues]:
    """One that would run just as the defaults do could win only by chance, so it isn't tried."""
    if settings.threads is None:
        cores, here = engine.threads, Machine.probe()
        with_siblings = cores if here.cpu_quota else len(here.cpus)
        counts = {cores // 2, cores * 3 // 4, cores - 1, with_siblings} - {0, cores}
        yield from ({"threads": count} for count in sorted(counts, reverse=True))
    if engine.plan.reads_weights:
        if settings.read_threads is None:
            most = _most_reads(engine.plan, engine.store)
            counts = {MOST_STAGING, READ_THREADS // 2}
            differing = (count for count in counts if min(count, most) != min(READ_THREADS, most))
            yield from ({"read_threads": count} for count in sorted(differing, reverse=True))
        if settings.direct is None and _allows_direct(engine.store.expert_files[0]):
            yield {"direct": False}


def _most_reads(plan: Plan, store: Store) -> int:
    """That can be under way at once. Without a cache, each expert that is read needs a staging slot."""
    if not plan.experts:
        return RING_SLOTS * len(store.stored(store.layout.dense[0]).pieces)
    return MOST_STAGING if any(plan.quotas) or plan.streamed_bytes else plan.staging_slots


def _allows_direct(path: Path) -> bool:
    with closing(UncachedFile(path)) as file:
        return file.direct


class _Tuner:
    """One loaded engine, switched between settings, so that every trial meets the same cache."""

    def __init__(self, engine: Engine, settings: Settings, pairs: int, advance: Advance) -> None:
        self._engine, self._pairs, self._advance = engine, pairs, advance
        self._random = np.random.default_rng(0)
        self._defaults = {
            "threads": engine.threads,
            "read_threads": settings.read_thread_count,
            "direct": settings.direct_io,
        }
        self._decode_speed({})

    def compare(self, incumbent: TunedValues, change: TunedValues) -> Trial:
        def decode(candidate: bool) -> float:
            speed = self._decode_speed(incumbent | change if candidate else incumbent)
            self._advance(1)
            return speed

        def prefill(candidate: bool) -> float:
            thread_pool.use((self._defaults | incumbent | (change if candidate else {}))["threads"])
            return prefill_rate(self._engine.precision.bulk)

        decoding = Comparison.of(decode, self._pairs)
        may_slow_prefill = decoding.wins and "threads" in change
        return Trial(change, decoding, Comparison.of(prefill, LEAST_PAIRS) if may_slow_prefill else None)

    def _decode_speed(self, values: TunedValues) -> float:
        runner, values = self._engine.runner, self._defaults | values
        runner.threads = values["threads"]
        runner.memory.read_with(values["read_threads"], values["direct"])
        with runner.sequence() as sequence:
            began, longest = time.perf_counter(), min(LEAST_CTX, runner.plan.ctx)
            while (count := len(sequence.tokens)) < longest:
                if count and time.perf_counter() - began > SAMPLE_SECONDS:
                    break
                runner.next_logits(sequence, [int(self._random.integers(self._engine.vocab_size))])
            return count / (time.perf_counter() - began)
