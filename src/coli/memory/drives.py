"""A drive's speed as the engine reads it: whole records, from all over, past the page cache."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from coli.checkpoint.layout import ALIGNMENT, aligned
from coli.memory.arena import allocate
from coli.memory.direct import UncachedFile


def read_speed(
    files: Sequence[Path], size: int, seconds: float, threads: int = 4, direct: bool = True
) -> float:
    """Bytes a second, in reads of `size` from random places. It raises OSError if a file can't be read."""
    lengths = [path.stat().st_size for path in files]

    def read_some(seed: int) -> float:
        dice, buffer, done = random.Random(seed), allocate(aligned(size)), 0
        buffer[::ALIGNMENT] = 0  # page faults are no part of a drive's speed
        began = time.perf_counter()
        while not done or time.perf_counter() - began < seconds:
            ((path, length),) = dice.choices(list(zip(files, lengths, strict=True)), lengths)
            file = UncachedFile(path, direct)
            try:
                done += file.read_into(buffer, dice.randrange(0, max(1, length - size), ALIGNMENT))
            finally:
                file.close()
        return done / (time.perf_counter() - began)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(read_some, random.sample(range(1 << 30), threads)))
