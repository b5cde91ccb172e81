"""That no command's peak memory grows with an n-gram table, and how long passes wait for its rows."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import COLI, conclude, machine, spread

import coli
from coli.memory.tables import RowReads
from coli.utils.units import format_size

# Synthetic and narrow, but with Qwen3.8-Flash-Next's 16 rows of 160 values for each token.
MODEL = {"model_type": "qwen4_exp", "vocab_size": 4096, "hidden_size": 256, "max_position_embeddings": 4096}
MODEL |= {"num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 64, "mtp_num_hidden_layers": 0}
MODEL |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "eos_token_id": 0}
MODEL |= {"shared_expert_intermediate_size": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MODEL |= {"indexer_n_heads": 4, "indexer_head_dim": 64, "indexer_compress_ratio": 4, "indexer_budget": 2048}
MODEL |= {"ple_layer_ids": [2], "ple_embed_dim": 2560, "split_ngram_parts": 2}
HEADS, MOST_GROWTH = 16, 0.02  # of the bytes that the table grows by, in its smallest form


def peak_of(*arguments: object) -> int:
    command = list(map(str, [*COLI, *arguments]))
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return usage.ru_maxrss * 1024


def peaks(rows: int, parent: Path) -> dict[str, int]:
    config, published, container, gguf = (parent / name for name in ("config.json", "a", "b", "c"))
    config.write_text(json.dumps(MODEL | {"ngram_vocab_size_base": rows // HEADS}))
    run = "run", "Hello " * 50, "--max-tokens=16", "--ram=600MB", "--history=off", "-m"
    found = {
        "synth, BF16": peak_of("synth", config, published, "--layout=published"),
        "convert": peak_of("convert", published, container, "--delete-source"),
        "run": peak_of(*run, container),
        "doctor --deep": peak_of("doctor", "--deep", "-m", container),
    }
    shutil.rmtree(container)
    found |= {
        "synth, GGUF": peak_of("synth", config, gguf, "--layout=gguf"),
        "run, GGUF": peak_of(*run, gguf / "model.gguf"),
        "convert, GGUF": peak_of("convert", gguf / "model.gguf", container),
    }
    for folder in (published, container, gguf):
        shutil.rmtree(folder)
    return found


def memory(rows: int) -> dict[str, bool]:
    with tempfile.TemporaryDirectory() as parent:
        os.environ["COLI_HOME"] = parent
        # The first round compiles the kernels.
        _, small, large = (peaks(size, Path(parent)) for size in (rows // 10, rows // 10, rows))
    print(f"peak RSS with tables of {rows // 10 * 160:,} and {rows * 160:,} values")
    for name in small:
        print(f"  {name:14} {format_size(small[name]):>8} {format_size(large[name]):>8}")
    most = MOST_GROWTH * 0.9 * rows * 90
    return {f"{name} grows by under {format_size(most)}": large[name] - small[name] < most for name in small}


def waiting(model: str, tokens: int) -> dict[str, bool]:
    def timed(rows: RowReads, finish=RowReads._finish) -> None:
        began = time.perf_counter()
        finish(rows)
        waits.append(time.perf_counter() - began)

    RowReads._finish, dice, targets = timed, np.random.default_rng(0), {}
    with coli.load(model, save_state=False, history="off", draft=0) as engine:
        for name, chunk, passes in (("prefill", tokens, 3), ("decode", 1, 64)):
            waits, seconds = [], []
            for _ in range(passes):
                prompt = dice.integers(engine.runner.model.config.vocab_size, size=chunk).tolist()
                with engine.runner.sequence() as sequence:
                    began = time.perf_counter()
                    engine.runner.next_logits(sequence, prompt)
                    seconds.append(time.perf_counter() - began)
            share, each = sum(waits) / sum(seconds), [1e3 * took / chunk for took in seconds]
            print(f"{name}: {spread(each, 2)} ms a token, of which {share:.1%} is waiting for rows")
            targets[f"{name} waits for under 5% of its time"] = share < 0.05
    return targets


parser = argparse.ArgumentParser(description=__doc__, epilog="It needs Linux.")
parser.add_argument("model", nargs="?", help="times this model's waits, instead of measuring memory")
parser.add_argument("--rows", type=int, default=4_000_000, help="of the larger table; each takes 500 bytes")
parser.add_argument("--tokens", type=int, default=512, help="of a prefill")
arguments = parser.parse_args()
print(machine())
conclude(waiting(arguments.model, arguments.tokens) if arguments.model else memory(arguments.rows))
