"""coli against its peers with mmap, in alternation, on a GGUF five times the free RAM."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from bound import against_the_bound
from common import COLI, against_the_best, conclude, machine

import coli

CONFIG = {
    "model_type": "olmoe",
    "vocab_size": 50_304,
    "hidden_size": 6144,
    "num_attention_heads": 48,
    "num_hidden_layers": 4,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "intermediate_size": 2048,
    "max_position_embeddings": 4096,
}
# ik_llama.cpp has no OLMoE.
SAME_SIZES_IN_QWEN = CONFIG | {"model_type": "qwen3_moe", "moe_intermediate_size": 2048}
HELD_AT_ONCE = 100_000_000


def make_models(folder: Path, content: dict, container: bool) -> tuple[Path, Path]:
    """coli's, and its peers'."""
    (folder := folder / content["model_type"]).mkdir(parents=True, exist_ok=True)
    (config := folder / "config.json").write_text(json.dumps(content))
    kind = "Q4_0" if container else "Q4_K"
    gguf = coli.synth(config, folder / kind, layout="gguf", experts=kind, dense=kind).folder / "model.gguf"
    return coli.synth(config, folder / "container", dense="q4").folder if container else gguf, gguf


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(*command: object):
    """Its JSON, and the bytes that Linux saw it read."""
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=errors)
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read().decode())
    return json.loads(output), usage.ru_inblock * 512


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a GGUF, or a folder in which to keep synthetic ones of 22 GB")
parser.add_argument("llama_bench", help="the binary, built for this CPU")
parser.add_argument("--ik", metavar="LLAMA_BENCH", help="ik_llama.cpp's too; the model is then a Qwen3-MoE")
parser.add_argument("--container", action="store_true", help="coli runs its own q4, and its peers Q4_0")
parser.add_argument("--least", type=float, nargs=2, default=(3, 2.2), help="ratios: prefill, decode")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--tokens", type=int, default=128)
arguments = parser.parse_args()
model = gguf = arguments.model
if not gguf.is_file():
    model, gguf = make_models(model, SAME_SIZES_IN_QWEN if arguments.ik else CONFIG, arguments.container)
files, work = (
    [gguf, *model.glob("*.safetensors")],
    ("-p", 512, "-n", arguments.tokens, "-t", arguments.threads),
)
# Repacking would copy every weight into memory.
peers = {"llama.cpp": (arguments.llama_bench, "--repack", 0)}
peers |= {"ik_llama.cpp": (arguments.ik, "-rtr", 0)} if arguments.ik else {}

drop_from_page_cache(files)
held, free = [], gguf.stat().st_size / 5
while psutil.virtual_memory().available > free + HELD_AT_ONCE / 2:
    held.append(np.ones(HELD_AT_ONCE, np.uint8))
print(f"{machine()}; {gguf}; {psutil.virtual_memory().available / 1e9:.2f} GB free", flush=True)

speeds = {name: [] for name in ("coli", *peers)}
for _ in range(arguments.rounds):
    for name, rounds in speeds.items():
        drop_from_page_cache(files)
        if name == "coli":
            result, read = run(*COLI, "bench", "-m", model, *work, "--history=off", "--json")
            rounds.append((result["prefill_tok_s"], result["decode_tok_s"]))
        else:
            result, read = run(*peers[name], "-m", gguf, *work, "-r", 1, "-o", "json")
            rounds.append((result[0]["avg_ts"], result[1]["avg_ts"]))
        hits = f", at a hit rate of {result['hit_rate']:.0%}" if name == "coli" else ""
        print(f"{name} read {read / 1e9:.1f} GB{hits}; tok/s {np.round(rounds[-1], 2).tolist()}", flush=True)
targets = against_the_best(speeds, *arguments.least)
drop_from_page_cache(files)
with coli.load(model, history="off", threads=arguments.threads) as engine:
    targets |= against_the_bound(engine, [("decode", arguments.tokens, 1, 0), ("prefill", 1, 512, 0)])
conclude(targets)
