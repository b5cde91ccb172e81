"""A whole model's forward passes beside the bound that this machine's disk, memory and arithmetic set."""

import json
import math
import sys
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from common import machine, output_of, spread

from coli.engine.meter import Meter
from coli.models.base import FORWARD, HEAD
from coli.utils.machine import peak_rss_bytes

random = np.random.default_rng(0)


def feed(engine, sequence, steps: int, rows: int):
    """Seconds for each step on random tokens, missed bytes for each, and the hit rate."""
    meter = Meter(engine.runner)
    for tokens in random.integers(engine.vocab_size, size=(steps, rows)).tolist():
        with meter.step(meter.decode, 1):
            engine.runner.next_logits(sequence, tokens)
    stats = meter.stats(0, 0, steps)
    return 1 / stats.decode_tok_s, stats.decode_bytes_per_token, stats.hit_rate


def operations(engine, rows: int) -> tuple[float, float]:
    """Integer and float operations of a forward pass over so many rows from an empty context."""
    model, counts = engine.runner.model, {True: 0, False: 0}
    forward = model.tapes[FORWARD]
    uses = [(part, rows) for _, part in model.matrices(forward)]
    uses += [(part, 1) for _, part in model.matrices(model.tapes[HEAD])]
    for layer, k in forward.experts:
        own = 1 if layer == forward.narrowed and not model.drafts else rows
        uses += [(part, own * k) for part in model.layout.experts[layer.number][0].parts if part.tiled]
    for part, times in uses:
        counts[part.encoding.quantized] += times * math.prod(part.tensor.head_shape)
    return 2 * counts[True], 2 * (counts[False] + forward.attention_products(np.arange(1.0, rows + 1)).sum())


def speed_while_busy(before) -> float:
    """By the kernel's counters. A shared disk's speed drifts, so the probes may have met a slower one."""
    now = psutil.disk_io_counters()
    return 1000 * (now.read_bytes - before.read_bytes) / max(1, now.busy_time - before.busy_time)


def describe(engine) -> None:
    print(f"{machine()}{'; synthetic weights' * engine.synthetic}\nmemory {engine.plan}", flush=True)


def within_budget(engine) -> dict[str, bool]:
    peak, budget = peak_rss_bytes(), engine.plan.budget_bytes
    return {f"peak RSS within the budget ({peak / 1e9:.2f} of {budget / 1e9:.2f} GB)": peak <= budget}


def against_the_bound(
    engine, runs: list[tuple[str, int, int, float]], files: Path | None = None
) -> dict[str, bool]:
    """A run is a name, its steps, their rows, and the least share of the bound. Names may repeat."""

    def probe() -> dict[str, float]:  # in a process of its own, to keep it out of this one's RSS
        script = Path(__file__).with_name("machine_speeds.py")
        return json.loads(output_of(sys.executable, script, files or engine.folder, engine.threads))

    shares, before = {}, probe()
    with engine.runner.sequence() as sequence:
        feed(engine, sequence, 3, 1)
        # Until the cache has filled.
        while engine.runner.cache.traffic.misses < 1.5 * sum(engine.plan.quotas):
            feed(engine, sequence, 1, 1)
    for name, steps, rows, least in runs:
        with engine.runner.sequence() as sequence:
            psutil.cpu_times_percent()
            counters = psutil.disk_io_counters()
            seconds, missed, hit_rate = feed(engine, sequence, steps, rows)
            stolen, while_busy = psutil.cpu_times_percent().steal, speed_while_busy(counters)
        after = probe()
        speed, before = {key: max(before[key], after[key]) for key in after}, after
        print(
            f"disk: {speed['disk'] / 1e9:.2f} GB/s when probed, {while_busy / 1e9:.2f} while busy in the run"
        )
        speed["disk"] = max(speed["disk"], while_busy)
        integers, floats = operations(engine, rows)
        experts = (missed - engine.plan.streamed_bytes) / (1 - hit_rate)
        times = {
            "disk": missed / speed["disk"],
            "memory": (engine.plan.needs.dense + experts) / speed["memory"],
            "arithmetic": integers / speed["integers"] + floats / speed["floats"],
        }
        share = max(times.values()) / seconds
        print(f"{name}: {rows / seconds:.3f} tok/s, {seconds:.2f} s a step, hit rate {hit_rate:.1%}")
        print(f"  the host took {stolen:.0f}% of the CPUs' time")
        print("  least seconds:", {key: round(float(value), 2) for key, value in times.items()})
        print(
            "  billions a second:", {key: round(value / 1e9, 1) for key, value in speed.items()}, flush=True
        )
        shares.setdefault((name, least), []).append(100 * share)
    return {
        f"{name} at {least:.0%} of the bound: {spread(own, 0)}": median(own) >= 100 * least
        for (name, least), own in shares.items()
    } | {"no run passes the bound, which would prove a probe wrong": max(map(max, shares.values())) <= 100}
