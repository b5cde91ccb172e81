"""The speeds that bound any engine on this machine, as JSON: disk, memory and arithmetic."""

import argparse
import json
import mmap
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np

from coli.kernels.encodings import Q4
from coli.kernels.matmul import Matrix
from coli.kernels.quantize import quantize
from coli.kernels.team import team

READ, READERS, READS = 20_000_768, 8, 40


def huge_pages(size: int) -> np.ndarray:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    array[:] = 1
    return array


def rate(work, amount: float, repeats: int) -> float:
    """The median over some repeats."""
    work()
    ends = [time.perf_counter(), *((work(), time.perf_counter())[1] for _ in range(repeats))]
    return amount / float(np.median(np.diff(ends)))


def disk(folder: Path) -> float:
    """Direct reads of 20 MB from all over the model's files, eight at a time."""
    files = [path for path in folder.glob("*.safetensors") if path.stat().st_size > READ]
    places = [(path, start) for path in files for start in range(0, path.stat().st_size - READ, READ)]

    def read_some(buffer: np.ndarray) -> None:
        for path, start in random.choices(places, k=READS):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            os.preadv(descriptor, [buffer], start)
            os.close(descriptor)

    buffers = [huge_pages(READ) for _ in range(READERS)]
    with ThreadPoolExecutor(READERS) as pool:
        return rate(lambda: list(pool.map(read_some, buffers)), READ * READERS * READS, 2)


@numba.njit(nogil=True)
def read_loop(words: np.ndarray) -> int:
    total = 0
    for i in range(len(words)):
        total ^= words[i]
    return total


def memory(threads: int) -> float:
    parts = np.array_split(huge_pages(1 << 30).view(np.int64), threads)
    with ThreadPoolExecutor(threads) as pool:
        return rate(lambda: list(pool.map(read_loop, parts)), 1 << 30, 9)


def disk_beside_memory(folder: Path, threads: int) -> float:
    """While the read loop runs too. No bound uses it, but it shows whether the two can overlap for free."""
    done = threading.Event()

    def read_on(words: np.ndarray) -> None:
        while not done.is_set():
            read_loop(words)

    with ThreadPoolExecutor(threads) as pool:
        pool.map(read_on, np.array_split(huge_pages(1 << 30).view(np.int64), threads))
        try:
            return disk(folder)
        finally:
            done.set()


def integers(threads: int) -> float:
    """The 4-bit kernel by itself, on weights and inputs that stay in the CPU's cache."""
    x = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    matrix = Matrix(quantize(x, Q4), Q4, *x.shape)
    team.use(threads)
    return rate(lambda: matrix(x[:256]), 2 * 256 * x.size, 100)


def floats() -> float:
    x = np.ones((2048, 2048), np.float32)
    return rate(lambda: x @ x, 2 * 2048**3, 7)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("threads", type=int)
    model, threads = vars(parser.parse_args()).values()
    speeds = {
        "disk": disk(model),
        "memory": memory(threads),
        "integers": integers(threads),
        "floats": floats(),
    }
    print(json.dumps(speeds | {"disk beside memory": disk_beside_memory(model, threads)}))
