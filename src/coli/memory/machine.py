"""What this machine has, and what this process uses of it."""

import ctypes
import gc
import os
import resource
import sys
from pathlib import Path

import psutil

from coli.progress import Progress
from coli.units import format_size

_SYSTEM_SHARE = 0.15  # of free memory: a cache that starves the system is several times slower


def default_threads() -> int:
    """Physical cores: the kernels keep a core's vector units full, so its second thread adds nothing."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def default_budget() -> int:
    return int(psutil.virtual_memory().available * (1 - _SYSTEM_SHARE))


def memory_budget(ram: int | None, progress: Progress) -> int:
    """What was asked for, if the machine has that much."""
    installed, free = psutil.virtual_memory().total, default_budget()
    if ram is None:
        return free
    if ram <= installed:
        return ram
    progress.notice(
        f"--ram is {format_size(ram)} (a bare number means gigabytes), but this machine has "
        f"{format_size(installed)}. Planning with {format_size(free)} of what is free."
    )
    return free


def return_free_memory() -> None:
    """What compiling and converting have freed would otherwise count against the budget."""
    gc.collect(1)
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def rss_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_rss_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would count the peak of the parent that forked us
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
