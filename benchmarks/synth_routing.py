"""Whether a synthetic model routes as hard as real ones: cache hits, and recall of early routing."""

import argparse
import sys
from pathlib import Path
from statistics import mean

import numpy as np
from common import QUESTION, conclude

import coli

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from routing import Routing

SLOTS = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("container", type=Path)
parser.add_argument("--tokens", type=int, default=128)
parser.add_argument("--ram", help="as for coli run")
parser.add_argument("--temp", type=float, help="route the model's own answer, in place of random tokens")
arguments = parser.parse_args()

with coli.load(arguments.container, ram=arguments.ram, expert_cache=0, ctx=arguments.tokens + 256) as engine:
    if arguments.temp is None:
        tokens = np.random.default_rng(0).integers(engine.vocab_size, size=arguments.tokens).tolist()
    else:
        *_, done = engine.generate(QUESTION, temperature=arguments.temp, seed=0, max_tokens=arguments.tokens)
        tokens = done.tokens
    routing = Routing.observe(engine, tokens if arguments.temp is None else done.prompt + tokens)
routing = routing.last(len(tokens))
hits, recalls, touched = routing.hit_rates(SLOTS), routing.recalls(), routing.touched()
if not recalls:
    print("Early routing is measured only between two layers with experts, and with one residual stream.")

print(f"synthetic, {len(tokens)} tokens, {len(hits)} layers with experts: mean (range over layers)")
for label, rates in (
    (f"LRU with {SLOTS} slots hits", hits),
    ("the next router, run early, recalls", recalls),
):
    if rates:
        print(f"{label} {mean(rates):.1%} ({min(rates):.1%} to {max(rates):.1%})")
print(f"experts touched: {mean(touched):.0f} ({min(touched)} to {max(touched)})")
conclude(
    {
        "LRU hits 25 to 46%": 0.25 <= mean(hits) <= 0.46,
        **({"early routing recalls at most 77%": mean(recalls) <= 0.77} if recalls else {}),
    }
)
