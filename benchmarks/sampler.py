"""The time to choose a token, for each kind of setting, on peaked logits and on flat ones."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from common import QUESTION, conclude, machine

import coli
from coli.engine.sampler import Sampler
from coli.engine.sampling import Sampling

ROWS, MOST_TOP_P = 32, 150  # microseconds
SETTINGS = {
    "greedy": {"temperature": 0},
    "temperature 1": {"temperature": 1},
    "top-p 0.95": {"top_p": 0.95},
    "top-k 40": {"top_k": 40},
    "top-k 5,000": {"top_k": 5000},
    "min-p 0.05": {"min_p": 0.05},
    "0.7, top-k 20, top-p 0.8": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "top-k 40, penalties": {"top_k": 40, "repetition_penalty": 1.1, "presence_penalty": 0.5},
}


def logits_of(container: Path) -> np.ndarray:
    """Along a sampled answer. Copies of a row's tail, all but its 50 largest, widen it to the vocabulary."""
    with coli.load(container, ctx=256, save_state=False, history="off", progress=coli.Progress()) as engine:
        sampler, rows = Sampler(Sampling(1, top_p=0.95, seed=0), engine.tokenizer.padding_rows), []
        tokens = list(engine.tokenizer.encode_raw(QUESTION))
        with engine.runner.sequence() as sequence:
            for position in range(ROWS):
                row = engine.runner.next_logits(sequence, tokens)
                tail = np.resize(np.delete(row, row.argsort()[-50:]), arguments.vocabulary)
                rows.append(np.concatenate([row, tail])[: arguments.vocabulary])
                tokens = [sampler(row, position)]
    return np.array(rows)


def microseconds(options: dict, rows: np.ndarray) -> float:
    """The median. Each row is written just before, as by the head."""
    sampler = Sampler(Sampling(seed=0, **options), np.empty(0, np.int64), prompt=range(0, 2000, 2))
    logits, times = np.empty_like(rows[0]), []
    for position in range(arguments.draws):
        logits[:] = rows[position % ROWS]
        began = time.perf_counter()
        sampler(logits, position)
        times.append(time.perf_counter() - began)
    return 1e6 * statistics.median(times)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("container", type=Path, nargs="?", help="a real model, for a column of its own logits")
parser.add_argument("--vocabulary", type=int, default=152_000)
parser.add_argument("--draws", type=int, default=500, help="for each figure")
arguments = parser.parse_args()
flat = np.random.default_rng(0).standard_normal((ROWS, arguments.vocabulary), np.float32)
kinds = {"synthetic, flat": flat, "synthetic, peaked": 5 * flat}
if arguments.container:
    kinds[arguments.container.name] = logits_of(arguments.container)

print(f"{machine()}\n{f'µs for {arguments.vocabulary:,} logits':26}", *(f"{kind:>18}" for kind in kinds))
table = {}
for name, options in SETTINGS.items():
    table[name] = {kind: microseconds(options, rows) for kind, rows in kinds.items()}
    print(f"{name:26}", *(f"{each:18.0f}" for each in table[name].values()), flush=True)
conclude({f"top-p in {MOST_TOP_P} µs: {kind}": us <= MOST_TOP_P for kind, us in table["top-p 0.95"].items()})
