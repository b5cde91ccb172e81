"""The speed and memory of `coli convert`, and whether it gives the same bytes when it keeps being killed."""

import argparse
import hashlib
import math
import random
import resource
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from common import COLI, conclude, machine, output_of, spread

from coli.checkpoint.safetensors import read_header


def digests(folder: Path) -> dict[str, str]:
    files = (path for path in folder.iterdir() if path.suffix != ".lock")
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def kills_until_done(command: list, longest: float, chance: random.Random) -> int:
    kills = 0
    while True:
        try:
            subprocess.run(command, capture_output=True, check=True, timeout=chance.uniform(0, longest))
            return kills
        except subprocess.TimeoutExpired:  # which sends SIGKILL
            kills += 1


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", type=Path, help="a published checkpoint's folder")
source = parser.parse_args().source
entries = [entry for path in source.glob("*.safetensors") for entry in read_header(path, "").entries.values()]
weights = sum(math.prod(entry.shape) for entry in entries)

with tempfile.TemporaryDirectory() as parent:
    folder = Path(parent) / "container"
    command, seconds = [*COLI, "convert", source, folder], []
    output_of(*command)  # compiles the kernels
    expected = digests(folder)
    for _ in range(3):
        shutil.rmtree(folder)
        start = time.perf_counter()
        output_of(*command)
        seconds.append(time.perf_counter() - start)
    outcomes = []
    for seed in range(3):
        shutil.rmtree(folder)
        kills = kills_until_done(command, median(seconds) / 2, random.Random(seed))
        outcomes.append((kills, digests(folder) == expected))

speeds, peak = [weights / s / 1e6 for s in seconds], resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(f"{machine()}\n{weights:,} weights, {spread(speeds, 0)} million a second; peak RSS {peak / 1e3:.0f} MB")
print(f"kills in each of three conversions: {[kills for kills, _ in outcomes]}")
conclude(
    {
        "100 million weights a second, start-up included": median(speeds) >= 100,
        "the same bytes after kills": all(kills and same for kills, same in outcomes),
    }
)
