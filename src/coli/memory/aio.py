"""Linux's asynchronous reads, by which one thread gives a drive a deep queue of small ones.

Unlike io_uring they are allowed in containers. C has no functions for them, and libaio is often missing.
"""

import ctypes
import os
import platform
import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from coli.compute.cpu import aio
from coli.compute.cpu.aio import DEPTH
from coli.compute.cpu.jit import Bytes, Ints


class _Numbers(NamedTuple):
    io_setup: int
    io_destroy: int
    io_submit: int
    io_getevents: int


_BY_MACHINE = {"x86_64": _Numbers(206, 207, 209, 208), "aarch64": _Numbers(0, 1, 2, 4)}
_CALLS = _BY_MACHINE.get(platform.machine()) if sys.platform == "linux" and sys.maxsize > 2**32 else None

_idle: list[int] = []  # contexts, which are kept since destroying one takes milliseconds
if _CALLS:
    os.register_at_fork(after_in_child=_idle.clear)


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)


@cache
def _for_kernel(calls: _Numbers) -> Ints:
    names = "syscall", "__errno_location"
    addresses = (ctypes.cast(_libc()[name], ctypes.c_void_p).value for name in names)
    return np.array([*addresses, calls.io_submit, calls.io_getevents])


def load_kernel() -> None:
    _ = _CALLS and aio.read_together.run


def _take_context(calls: _Numbers) -> int:
    try:
        return _idle.pop()
    except IndexError:
        context = ctypes.c_long(0)  # which it stays if the system refuses
        _libc().syscall(ctypes.c_long(calls.io_setup), ctypes.c_long(DEPTH), ctypes.byref(context))
        return context.value


def read_together(file: int, buffers: Bytes, starts: Ints, sizes: Ints) -> int:
    """Into the rows of `buffers`. Returns how many came before one that was short, failed or wasn't begun.

    That is `DEPTH` at most, and 0 where the system has no such reads.
    """
    if not (_CALLS and (context := _take_context(_CALLS))):
        return 0
    if (whole := aio.read_together.run(_for_kernel(_CALLS), context, file, buffers, starts, sizes)) < 0:
        # This waits until none can write to its buffer.
        _libc().syscall(ctypes.c_long(_CALLS.io_destroy), ctypes.c_long(context))
        return 0
    _idle.append(context)
    return whole
