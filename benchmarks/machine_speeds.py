"""The speeds that bound any engine on this machine, as JSON: disk, memory and arithmetic at their best."""

import argparse
import json
from pathlib import Path

import torch

from coli.compute.cpu.thread_pool import thread_pool
from coli.compute.encodings import Q4
from coli.compute.speeds import float_products, memory_bandwidth, prefill_rate, timed
from coli.memory.drives import peak_read_speed

GIGABYTE = 1 << 30


def disk(folder: Path) -> float:
    files = [*folder.glob("*.safetensors"), *folder.glob("*.gguf")]
    return max(peak_read_speed(files, 0.75, GIGABYTE) for _ in range(2))


def integers(threads: int) -> float:
    """On matrices that stay in the CPU's cache: oneDNN's int8 product, unless coli's own kernel is faster."""
    thread_pool.use(threads)
    torch.set_num_threads(threads)
    x = torch.ones((2048, 2048), dtype=torch.int8)
    theirs = 256 * x.numel() / timed(lambda: torch._int_mm(x[:256], x), 1, min)
    return 2 * max(theirs, *(prefill_rate(Q4, min) for _ in range(4)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("threads", type=int)
    model, threads = vars(parser.parse_args()).values()
    speeds = {
        "disk": disk(model),
        "memory": memory_bandwidth(threads, 0.5, GIGABYTE),
        "integers": integers(threads),
        "floats": 2 * float_products(1),
    }
    print(json.dumps(speeds))
