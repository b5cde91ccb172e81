"""Whether `coli batch` keeps its memory flat and its time linear, from 1,000 prompts to 10,000."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import COLI, conclude, machine, spread

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("container", nargs="?", type=Path, help="default: the tests' tiny Granite")
parser.add_argument("--tokens", type=int, default=8, help="the most in an answer")
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--repeats", type=int, default=3)
arguments = parser.parse_args()


def tiny_checkpoint(folder: Path) -> Path:
    """Made in another process, since a child's peak memory starts at its parent's size."""
    script = "import sys, tiny; tiny.save(tiny.model('granite'), sys.argv[1])"
    subprocess.run(
        [sys.executable, "-c", script, folder], cwd=Path(__file__).parent.parent / "tests", check=True
    )
    return folder


def measure(model: Path, prompts: int, folder: Path) -> tuple[float, float]:
    """Seconds and peak megabytes of the whole command."""
    source, output, log = folder / "prompts.jsonl", folder / "answers.jsonl", folder / "log"
    with source.open("w") as file:
        for n in range(prompts):
            print(json.dumps({"id": f"q{n}", "prompt": f"{n * 7919 % 10**5:05}: why is it blue?"}), file=file)
    output.unlink(missing_ok=True)
    flags = ["-m", model, "-t", arguments.threads, "--max-tokens", arguments.tokens]
    command = list(map(str, [*COLI, "batch", source, "-o", output, *flags, "--home", folder / "home"]))
    start = time.perf_counter()
    with log.open("w") as stderr:
        process = subprocess.Popen(command, stderr=stderr)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    with output.open("rb") as records:
        if status or sorted(json.loads(record)["line"] for record in records) != [*range(1, prompts + 1)]:
            sys.exit(log.read_text())
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


seconds, megabytes = {}, {}
with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    model = arguments.container or tiny_checkpoint(folder / "tiny")
    measure(model, 10, folder)  # converts and compiles
    for prompts in (1000, 10_000):
        times, peaks = zip(*(measure(model, prompts, folder) for _ in range(arguments.repeats)), strict=True)
        seconds[prompts], megabytes[prompts] = statistics.median(times), statistics.median(peaks)
        print(f"{prompts:,} prompts: {spread(times)} s, peak {spread(peaks)} MB", flush=True)
print(machine())
memory, duration = (figures[10_000] / figures[1000] for figures in (megabytes, seconds))
conclude(
    {
        f"at most 1.1 times the memory: {memory:.3f}": memory <= 1.1,
        f"at most 11 times the time: {duration:.1f}": duration <= 11,
    }
)
