"""Where the time of some forward passes goes, and the least that each part could take on this machine."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coli.checkpoint.layout import Part
from coli.compute import speeds
from coli.compute.cpu.operation import Category
from coli.compute.encodings import Encoding
from coli.engine.runner import Runner
from coli.memory.drives import peak_read_speed
from coli.memory.traffic import Traffic
from coli.models.base import FORWARD, HEAD

DISK, EXPERTS, ATTENTION, DENSE = "disk wait", "experts", "attention", "dense matrices"
SMALL, SAMPLING, PYTHON = "norms and gates", "sampling", "Python"
WORKERS, GPUS = "workers", "GPUs and Python"
_PARTS = {Category.SMALL: SMALL, Category.DENSE: DENSE, Category.ATTENTION: ATTENTION}


class PartTime(NamedTuple):
    name: str
    seconds: float
    bound_seconds: float | None  # None if nothing bounds it


@dataclass
class Cost:
    touched_bytes: float = 0
    products: Counter[Encoding] = field(default_factory=Counter)  # of weights
    float_products: float = 0

    def add(self, matrices: Iterable[Part], rows: int, steps: int) -> None:
        for part in matrices:
            self.touched_bytes += (part.stop - part.start) * steps
            self.products[part.encoding] += rows * math.prod(part.tensor.head_shape)


class PeakSpeeds(NamedTuple):
    """All for each second."""

    disk_bytes: float | None  # not measured if nothing was read
    memory_bytes: float
    products: dict[Encoding, float]  # of coli's kernels, on a matrix in the CPU's cache
    float_products: float

    @classmethod
    def measure(cls, profiles: list["Profile"], files: list[Path], threads: int, budget: int) -> "PeakSpeeds":
        """It takes up to half of the budget, so close the engine first."""
        reads = any(profile.missed_bytes for profile in profiles)
        encodings = {each for profile in profiles for work in profile.work.values() for each in work.products}
        seconds = speeds.TRIAL_SECONDS
        return cls(
            peak_read_speed(files, 2 * seconds, budget // 2) if reads else None,
            speeds.memory_bandwidth(threads, seconds / 2, min(speeds.STREAMED_BYTES, budget // 2)),
            {each: speeds.prefill_rate(each, min) for each in encodings},
            speeds.float_products(seconds),
        )

    def least_seconds(self, work: Cost) -> float:
        weights = sum(count / self.products[encoding] for encoding, count in work.products.items())
        return max(
            work.touched_bytes / self.memory_bytes, weights + work.float_products / self.float_products
        )


class Profile:
    """Of one sequence's forward passes."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys([DISK, EXPERTS, ATTENTION, DENSE, SMALL, SAMPLING], 0)
        self.work = {name: Cost() for name in (EXPERTS, ATTENTION, DENSE, SAMPLING)}
        self.missed_bytes = 0

    @contextmanager
    def watching(self, runner: Runner, steps: int, rows: int, depth: int) -> Iterator[None]:
        """`rows` are those of all steps together, and follow `depth` tokens."""
        traffic, reads = runner.cache.traffic, runner.memory.reads
        before, waited, began = replace(traffic), reads.waited, time.perf_counter()
        native = list(runner.model.executor.nanoseconds)
        yield
        total, added = time.perf_counter() - began, traffic - before
        for category, name in _PARTS.items():
            self.seconds[name] += (runner.model.executor.nanoseconds[category] - native[category]) / 1e9
        self.seconds[EXPERTS] = added.arithmetic_seconds  # also of those that Python has brought
        self.seconds[DISK], self.missed_bytes = reads.waited - waited, added.missed_bytes
        if added.by_node:
            self.seconds[WORKERS] = added.awaited_seconds
        self.seconds[GPUS if runner.memory.vram.gpus else PYTHON] = total - sum(self.seconds.values())
        self._count(runner, steps, rows, depth, added)
        if not runner.plan.experts:
            del self.seconds[EXPERTS]

    @contextmanager
    def sampling(self, logits: int) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[SAMPLING] += time.perf_counter() - began
        self.work[SAMPLING].touched_bytes += 4 * logits

    def _count(self, runner: Runner, steps: int, rows: int, depth: int, traffic: Traffic) -> None:
        cpu_experts = traffic.by_tier["cpu"]
        cpu_share = cpu_experts / max(1, traffic.hits + traffic.misses)
        tapes, layout, on_gpus = runner.model.tapes, runner.memory.layout, runner.memory.vram.dense
        forward, keys = tapes[FORWARD], depth + np.arange(1.0, rows + 1)
        for tape, own_rows in ((forward, rows), (tapes[HEAD], steps)):
            for record, part in runner.model.matrices(tape):
                if record.name not in on_gpus:
                    self.work[DENSE].add([part], own_rows, steps)
        for layer, k in forward.experts:
            choices = round((steps if layer == forward.narrowed else rows) * k * cpu_share)
            self.work[EXPERTS].add(
                layout.experts[layer.number][0].parts, choices, cpu_experts // len(forward.experts)
            )
        self.work[ATTENTION].float_products = float(forward.attention_products(keys).sum())
        # The rows of a step share what they read, which is the most for its last.
        self.work[ATTENTION].touched_bytes = float(
            forward.attention_bytes(keys[rows // steps - 1 :: rows // steps]).sum()
        )

    def parts(self, peaks: PeakSpeeds) -> list[PartTime]:
        """And last their total, whose bound is that of a machine which overlaps them perfectly."""
        bounds = {name: peaks.least_seconds(work) for name, work in self.work.items()}
        together = Cost(
            sum(work.touched_bytes for work in self.work.values()),
            sum((work.products for work in self.work.values()), Counter[Encoding]()),
            self.work[ATTENTION].float_products,
        )
        bounds[DISK] = self.missed_bytes / peaks.disk_bytes if peaks.disk_bytes else 0
        total = PartTime(
            "total", sum(self.seconds.values()), max(bounds[DISK], peaks.least_seconds(together))
        )
        return [*(PartTime(name, seconds, bounds.get(name)) for name, seconds in self.seconds.items()), total]
