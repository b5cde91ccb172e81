"""coli against llama.cpp, both with the model in RAM, in alternation."""

import argparse
import json
from statistics import median

from common import coli_json, conclude, machine, output_of, spread

from coli.kernels.isa import NATIVE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("container", help="made with --experts q4 --dense q4")
parser.add_argument("llama_bench", help="the binary, built for this CPU")
parser.add_argument("gguf", help="the same model in Q4_0")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()
work = "-p", 512, "-n", 128, "-t", arguments.threads

print(machine())
prompt, decode = [], []  # a pair of speeds for each round
for _ in range(arguments.rounds):
    ours = coli_json("bench", "-m", arguments.container, *work)
    theirs = json.loads(output_of(arguments.llama_bench, "-m", arguments.gguf, *work, "-r", 1, "-o", "json"))
    prompt.append((ours["prefill_tok_s"], next(run["avg_ts"] for run in theirs if run["n_prompt"])))
    decode.append((ours["decode_tok_s"], next(run["avg_ts"] for run in theirs if run["n_gen"])))

targets = {}
for name, pairs, least in (
    ("prompt", prompt, 2.0 if "vnni" in NATIVE.name else 1.5),
    ("decode", decode, 1.0),
):
    (ours, theirs), ratios = zip(*pairs, strict=True), [a / b for a, b in pairs]
    print(f"{name}: coli {spread(ours)} tok/s, llama.cpp {spread(theirs)} tok/s, ratio {spread(ratios, 2)}")
    targets[f"{name} at least {least} times llama.cpp"] = median(ratios) >= least
conclude(targets)
