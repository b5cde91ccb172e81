"""How fast one core turns GGUF's blocks into tiles, from memory to memory, in turns with a plain copy."""

import argparse
import statistics
import time
from functools import partial

import numpy as np
from common import conclude, machine, spread

from coli.compute.quant.ggml import BY_NAME, I32, repack

COMMON, LEAST_RATE = ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0", "IQ4_XS", "MXFP4"), 5.0  # GB/s
SOURCE_BYTES, ROUNDS = 256 << 20, 5


def rate(size: int, work: partial) -> float:
    began = time.thread_time()
    work()
    return size / (time.thread_time() - began) / 1e9


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("types", nargs="*", default=[name for name in BY_NAME if name != I32.name])
parser.add_argument("--columns", type=int, default=2048)
arguments = parser.parse_args()
print(machine(), flush=True)
source = np.random.default_rng(0).bit_generator.random_raw(SOURCE_BYTES // 8).view(np.uint8)
out, columns, targets = np.ones(2 * SOURCE_BYTES, np.uint8), arguments.columns, {}
out = out[-out.ctypes.data % 64 :]
for name in arguments.types:
    kind = BY_NAME[name]
    size = kind.row_bytes(columns)
    rows = source[: len(source) // size * size].reshape(-1, size)
    growth = len(repack(rows, kind, columns, out)) / rows.size
    ways = partial(repack, rows, kind, columns, out), partial(np.copyto, out[: rows.size], rows.ravel())
    repacks, copies = zip(*([rate(rows.size, way) for way in ways] for _ in range(ROUNDS)), strict=True)
    print(f"{name}: {spread(repacks)} GB/s, a copy {spread(copies)}; {growth:.2f} times the size", flush=True)
    if name in COMMON:
        targets[f"{name}: at least {LEAST_RATE} GB/s"] = statistics.median(repacks) >= LEAST_RATE
conclude(targets)
