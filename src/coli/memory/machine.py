"""What this machine has, and what this process uses of it."""

import os
import resource
import sys
from pathlib import Path

import psutil

_SYSTEM_SHARE = 0.15  # of free memory: a cache that starves the system is several times slower


def default_threads() -> int:
    """Physical cores: the kernels keep a core's vector units full, so its second thread adds nothing."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def default_budget() -> int:
    return int(psutil.virtual_memory().available * (1 - _SYSTEM_SHARE))


def rss_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_rss_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would count the peak of the parent that forked us
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
