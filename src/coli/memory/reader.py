"""Reads that bypass the page cache, which would hold a second copy of every expert outside the budget."""

import errno
import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import xxhash

from coli.checkpoint.container import Extent
from coli.checkpoint.files import unreadable
from coli.errors import ColiError
from coli.kernels.jit import Bytes

READ_THREADS = 4


class Reader:
    """Fills aligned buffers from aligned extents. `remedy` is what to say when a file is damaged."""

    def __init__(self, remedy: str) -> None:
        self.bytes_read = 0
        self._remedy = remedy
        self._descriptors: dict[Path, int] = {}
        self._verified: set[Extent] = set()
        self._lock = threading.Lock()
        self._pool: ThreadPoolExecutor | None = None

    def submit(self, extent: Extent, buffer: Bytes) -> Future[None]:
        self._pool = self._pool or ThreadPoolExecutor(READ_THREADS, "coli-reader")
        return self._pool.submit(self.read, extent, buffer)

    def read(self, extent: Extent, buffer: Bytes) -> None:
        """Read into the start of `buffer`. An extent's checksum is compared the first time."""
        target, done = buffer[: extent.size].data, 0
        try:
            while done < extent.size:
                count = os.preadv(self._descriptor(extent.path), [target[done:]], extent.start + done)
                if not count:
                    raise ColiError(f"{extent.path} was cut off while in use. {self._remedy}")
                done += count
        except OSError as error:
            raise unreadable(extent.path, error, self._remedy) from error
        with self._lock:
            self.bytes_read += done
        if extent.checksum and extent not in self._verified:
            if xxhash.xxh3_64(target).hexdigest() != extent.checksum:
                raise ColiError(f"{extent.path} is damaged: a record fails its checksum. {self._remedy}")
            self._verified.add(extent)

    def drain(self) -> None:
        """Drop the reads that haven't begun, and wait for the rest."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def close(self) -> None:
        self.drain()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _descriptor(self, path: Path) -> int:
        with self._lock:
            if path not in self._descriptors:
                self._descriptors[path] = _open_uncached(path)
            return self._descriptors[path]


def _open_uncached(path: Path) -> int:
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        descriptor = os.open(path, os.O_RDONLY)  # this file system has no direct reads
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    return descriptor
