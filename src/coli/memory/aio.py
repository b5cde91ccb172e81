"""Linux's asynchronous reads, by which one thread gives a drive a deep queue of small ones.

Unlike io_uring they are allowed in containers. C has no functions for them, and libaio is often missing.
"""

import ctypes
import errno
import os
import platform
import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from coli.compute.cpu.jit import Bytes, Ints

DEPTH = 128


class _Numbers(NamedTuple):
    io_setup: int
    io_destroy: int
    io_submit: int
    io_getevents: int


_BY_MACHINE = {"x86_64": _Numbers(206, 207, 209, 208), "aarch64": _Numbers(0, 1, 2, 4)}
_CALLS = _BY_MACHINE.get(platform.machine()) if sys.platform == "linux" and sys.maxsize > 2**32 else None
# The words of an iocb and of an io_event. Those that stay 0 ask for a plain read.
_REQUEST_WORDS, _TAG, _FILE, _BUFFER, _SIZE, _START = 8, 0, 2, 3, 4, 5
_EVENT_WORDS, _RESULT = 4, 2

_idle: list[int] = []  # contexts, which are kept since destroying one takes milliseconds
if _CALLS:
    os.register_at_fork(after_in_child=_idle.clear)


@cache
def _libc() -> Any:
    return ctypes.CDLL(None, use_errno=True)


def _call(*words: int) -> int:
    """A system call's result, or -1."""
    while (result := _libc().syscall(*map(ctypes.c_long, words))) < 0 and ctypes.get_errno() == errno.EINTR:
        pass
    return int(result)


def _take_context(calls: _Numbers) -> int:
    try:
        return _idle.pop()
    except IndexError:
        context = ctypes.c_long(0)  # which it stays if the system refuses
        _call(calls.io_setup, DEPTH, ctypes.addressof(context))
        return context.value


def read_together(file: int, buffers: Bytes, starts: Ints, sizes: Ints) -> int:
    """Into the rows of `buffers`. Returns how many came before one that was short, failed or wasn't begun.

    That is `DEPTH` at most, and 0 where the system has no such reads.
    """
    if not (_CALLS and (context := _take_context(_CALLS))):
        return 0
    count = min(len(starts), DEPTH)
    requests, events = np.zeros((count, _REQUEST_WORDS), np.int64), np.zeros((count, _EVENT_WORDS), np.int64)
    requests[:, _TAG] = numbers = np.arange(count)
    requests[:, _FILE], requests[:, _BUFFER] = file << 32, buffers.ctypes.data + numbers * buffers.strides[0]
    requests[:, _SIZE], requests[:, _START] = sizes[:count], starts[:count]
    pointers, ended = requests.ctypes.data + numbers * requests.strides[0], 0
    begun = count
    try:
        begun = max(0, _call(_CALLS.io_submit, context, count, pointers.ctypes.data))
        while ended < begun:
            left = begun - ended
            if (more := _call(_CALLS.io_getevents, context, left, left, events[ended:].ctypes.data, 0)) < 0:
                return 0
            ended += more
    finally:
        if ended == begun:
            _idle.append(context)
        else:  # this waits until none can write to its buffer
            _call(_CALLS.io_destroy, context)
    whole, tags = np.zeros(count + 1, bool), events[:ended, _TAG]
    whole[tags] = events[:ended, _RESULT] == sizes[tags]
    return int(whole.argmin())
