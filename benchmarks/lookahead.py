"""Lookahead off, left to itself, and on: three engines that take turns at each token of the same text."""

import argparse
import time
from statistics import median

import numpy as np
from common import conclude, machine, spread

import coli
from coli.decoding.meter import Meter
from coli.memory.lookahead import Lookahead
from coli.models.batch import Sequence

MODES = {"off": False, "default": None, "on": True}
QUESTIONS = (
    "Explain how vaccines work, in detail.",
    "Write a Python class for a bounded queue, with tests.",
    "Tell a long story about a lighthouse keeper.",
    "Compare the causes of the two world wars.",
    "Describe how to bake sourdough bread, step by step.",
)


def texts(engine, tokens: int) -> list[tuple[list[int], list[int]]]:
    """Prompts, and the model's own answers. A synthetic model gets random tokens."""
    if engine.synthetic:
        drawn = np.random.default_rng(0).integers(engine.vocab_size, size=(len(QUESTIONS), 1 + tokens))
        return [(row[:1], row[1:]) for row in drawn.tolist()]
    asked = (engine.chat([{"role": "user", "content": text}], max_tokens=tokens) for text in QUESTIONS)
    return [(done.prompt, done.tokens) for *_, done in asked]


def seconds_for(engines, prompt: list[int], answer: list[int]) -> dict[str, float]:
    """Each answer starts with a lookahead that has learned nothing, as a new process does."""
    sequences, seconds = {}, dict.fromkeys(MODES, 0.0)
    for mode, engine in engines.items():
        engine.runner.memory.lookahead = Lookahead(MODES[mode], engine.plan.needs.slot)
        engine.runner.next_logits(sequences.setdefault(mode, Sequence(engine.runner.pool)), prompt)
    for token in answer:
        for mode in random.permutation(list(MODES)):
            began = time.perf_counter()
            engines[mode].runner.next_logits(sequences[mode], [token])
            seconds[mode] += time.perf_counter() - began
    for sequence in sequences.values():
        sequence.release()
    return seconds


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--shares", type=float, nargs="+", default=[0.125, 0.25, 0.5, 0.875, 1], help="cached")
parser.add_argument("--tokens", type=int, default=128)
arguments, random, targets = parser.parse_args(), np.random.default_rng(0), {}
with coli.load(arguments.model, history="off", ram="2GB") as engine:
    everything, work = engine.plan.experts * engine.plan.needs.slot, texts(engine, arguments.tokens)
    print(f"{machine()}{'; synthetic weights' * engine.synthetic}")

for share in arguments.shares:
    settings = {"history": "off", "expert_cache": int(share * everything), "ctx": 1024}
    engines = {mode: coli.load(arguments.model, **settings) for mode in MODES}
    for engine in engines.values():
        engine.runner.memory.finish_warming(coli.Progress())
    meter = Meter(engines["on"].runner)
    rounds = [seconds_for(engines, *text) for text in work]
    stats = meter.stats(0, 0, 0)
    gains = {mode: [100 * (each["off"] / each[mode] - 1) for each in rounds] for mode in ("default", "on")}
    speed = sum(len(answer) for _, answer in work) / sum(each["off"] for each in rounds)
    print(
        f"{share:.1%} cached, {speed:.1f} tok/s without: default {spread(gains['default'])}%, "
        f"on {spread(gains['on'])}%; recall {stats.prefetch_recall:.1%}, "
        f"{stats.wasted_bytes / max(1, stats.bytes_read):.1%} of the bytes wasted",
        flush=True,
    )
    targets[f"the default costs at most 2% with {share:.1%} cached"] = median(gains["default"]) >= -2
    for engine in engines.values():
        engine.close()
conclude(targets)
