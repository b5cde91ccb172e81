"""A file that is read past the page cache, which would hold a second copy of it outside the budget."""

import ctypes
import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from coli.compute.cpu.jit import Bytes, Ints
from coli.compute.cpu.lookup import read_each
from coli.utils.files import Stamp, stamp_of


@cache
def _c_function(name: str) -> int:
    if sys.platform == "win32":
        function = ctypes.CDLL("ucrtbase")[{"lseek": "_lseeki64", "read": "_read"}[name]]
    else:
        function = ctypes.CDLL(None)[name]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class UncachedFile:
    """Threads may share one. While it is `direct`, starts, lengths and buffers must be aligned."""

    def __init__(self, path: Path, direct: bool = True) -> None:
        """Without direct reads, by choice or because they are refused, pages are dropped once read."""
        self.path, self.direct = path, direct and hasattr(os, "O_DIRECT")
        flags = os.O_RDONLY | getattr(os, "O_BINARY", 0)
        try:
            descriptor = os.open(path, flags | (getattr(os, "O_DIRECT", 0) if self.direct else 0))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            descriptor, self.direct = os.open(path, flags), False
        self._file = io.FileIO(descriptor)
        if not self.direct and hasattr(os, "posix_fadvise"):  # or the system reads far beyond what is asked
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self._idle: list[io.FileIO] = []  # further handles, on Windows
        if sys.platform == "darwin" and direct:
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
            self.direct = True

    def read_into(self, buffer: Bytes, start: int) -> int:
        """One read, which may be short. 0 is the end of the file."""
        if not hasattr(os, "preadv"):
            with self._own_handle() as file:
                file.seek(start)
                return file.readinto(buffer.data) or 0
        count = os.preadv(self._file.fileno(), [buffer.data], start)
        self._drop(start, count)
        return count

    def read_each(self, buffers: Bytes, starts: Ints, sizes: Ints) -> int:
        """Into the rows of `buffers`, in one native call. Returns how many came before a short or failed one.

        The starts must be in order.
        """
        reads = starts, sizes, buffers.ctypes.data, buffers.strides[0]
        if not hasattr(os, "preadv"):
            with self._own_handle() as file:
                return read_each.run(_c_function("lseek"), _c_function("read"), file.fileno(), *reads)
        count = read_each.run(0, _c_function("pread"), self._file.fileno(), *reads)
        self._drop(int(starts[0]), int(starts[-1] - starts[0]) + buffers.shape[1])
        return count

    def _drop(self, start: int, size: int) -> None:
        if size and not self.direct and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), start, size, os.POSIX_FADV_DONTNEED)

    @contextmanager
    def _own_handle(self) -> Iterator[io.FileIO]:
        """On Windows a handle has one position, and the system lets its reads take turns."""
        try:
            file = self._idle.pop()
        except IndexError:
            file = io.FileIO(self.path)  # the same file: one that is open can't be replaced there
        try:
            yield file
        finally:
            self._idle.append(file)

    @property
    def stamp(self) -> Stamp:
        return stamp_of(self._file.fileno())

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        self._file.close()

    def __del__(self) -> None:
        # A file that failed is only let go: closed under another thread, its number could name another file.
        if hasattr(self, "_idle"):
            self.close()
