"""A file that is read past the page cache, which would hold a second copy of it outside the budget."""

import errno
import io
import os
import sys
from pathlib import Path

from coli.compute.cpu.jit import Bytes, Ints
from coli.memory.aio import read_together
from coli.utils.files import Stamp, stamp_of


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
            return self._read_with_own_handle(buffer, start)
        count = os.preadv(self._file.fileno(), [buffer.data], start)
        self._drop(start, count)
        return count

    def read_each(self, buffers: Bytes, starts: Ints, sizes: Ints) -> int:
        """Into the rows of `buffers`, from starts in order. Returns how many came before a short one."""
        if done := read_together(self._file.fileno(), buffers, starts, sizes):
            self._drop(int(starts[0]), int(starts[done - 1] + sizes[done - 1] - starts[0]))
        for start, size in zip(starts[done:].tolist(), sizes[done:].tolist(), strict=True):
            if self.read_into(buffers[done, :size], start) < size:
                break
            done += 1
        return done

    def _drop(self, start: int, size: int) -> None:
        if size and not self.direct and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), start, size, os.POSIX_FADV_DONTNEED)

    def _read_with_own_handle(self, buffer: Bytes, start: int) -> int:
        """On Windows a handle has one position, and the system lets its reads take turns."""
        try:
            file = self._idle.pop()
        except IndexError:
            file = io.FileIO(self.path)  # the same file: one that is open can't be replaced there
        try:
            file.seek(start)
            return file.readinto(buffer.data) or 0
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
