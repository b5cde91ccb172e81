"""Simulated drives, over a quicker real one. As a Dask worker's --preload, it slows its reads."""

import os
import threading
import time
from pathlib import Path

from coli.memory.direct import UncachedFile


class SlowDrive:
    """It serves one read at a time, and saves up nothing while it is idle."""

    def __init__(self, speed: float) -> None:
        self.speed, self._free_at, self._lock = speed, 0.0, threading.Lock()

    def finish(self, size: int) -> float:
        with self._lock:
            self._free_at = max(self._free_at, time.perf_counter()) + size / self.speed
            return self._free_at


def throttle(drives: dict[Path, SlowDrive]) -> None:
    def read_into(self, buffer, start, real=UncachedFile.read_into):
        drive = next(drive for folder, drive in drives.items() if self.path.is_relative_to(folder))
        due = drive.finish(min(len(buffer), self.path.stat().st_size - start))
        count = real(self, buffer, start)
        time.sleep(max(0, due - time.perf_counter()))
        return count

    UncachedFile.read_into = read_into


def dask_setup(_worker: object) -> None:
    throttle({Path("/"): SlowDrive(float(os.environ["SIMULATED_BYTES_A_SECOND"]))})
