"""What the benchmarks share. Each prints its figures, and exits with 1 if one misses its target."""

import json
import platform
import re
import statistics
import subprocess
import sys
from pathlib import Path

COLI = [sys.executable, "-P", "-m", "coli"]
QUESTION = "Why is the sky blue?"


def machine() -> str:
    from coli.compute.cpu.isa import NATIVE, TARGET

    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{name[1] if name else platform.processor()} ({TARGET[1]}), {NATIVE.name} kernels"


def output_of(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def coli_json(*arguments: object) -> dict:
    return json.loads(output_of(*COLI, *arguments, "--json"))


def spread(values: list[float], digits: int = 1) -> str:
    median, least, most = (f"{pick(values):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({least} to {most})"


def compared(
    name: str, pairs: list[tuple[float, float]], least: float, peer: str = "llama.cpp"
) -> dict[str, bool]:
    """Each pair is a round's speeds: coli's, and the peer's."""
    (ours, theirs), ratios = zip(*pairs, strict=True), [a / b for a, b in pairs]
    speeds = f"coli {spread(ours, 2)} tok/s, {peer} {spread(theirs, 2)} tok/s"
    print(f"{name}: {speeds}, ratio {spread(ratios, 2)}", flush=True)
    return {f"{name} at least {least} times {peer}": statistics.median(ratios) >= least}


def against_the_best(speeds: dict[str, list[tuple[float, float]]], *least: float) -> dict[str, bool]:
    """By engine, each round's prefill and decode. The peer with the best median is the one to beat."""
    targets = {}
    for index, work in enumerate(("prefill", "decode")):
        peers = {name: [pair[index] for pair in rounds] for name, rounds in speeds.items()}
        ours, best = peers.pop("coli"), max(peers, key=lambda name: statistics.median(peers[name]))
        for name, theirs in peers.items():
            met = compared(work, list(zip(ours, theirs, strict=True)), least[index], name)
            targets |= met if name == best else {}
    return targets


def conclude(targets: dict[str, bool]) -> None:
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    sys.exit(not all(targets.values()))
