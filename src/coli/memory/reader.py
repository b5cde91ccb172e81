"""Reads that bypass the page cache, which would hold a second copy of every expert outside the budget."""

import errno
import os
import sys
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import xxhash

from coli.checkpoint.files import unreadable
from coli.checkpoint.layout import ALIGNMENT, aligned
from coli.checkpoint.store import Extent, Stored
from coli.errors import ColiError
from coli.kernels.jit import Bytes
from coli.memory.arena import allocate

READ_THREADS = 4
VERIFIED_AT_ONCE = 4 << 20


class Reader:
    """A `Disk` with a pool of threads. `remedy` is what to say when a file is damaged."""

    def __init__(self, remedy: str) -> None:
        self.bytes_read = 0
        self._remedy = remedy
        self._descriptors: dict[Path, int] = {}
        self._verified: set[Extent] = set()
        self._lock = threading.Lock()
        self._scratch = threading.local()
        self._pool: ThreadPoolExecutor | None = None
        self._process = os.getpid()
        weakref.finalize(self, _close_all, self._descriptors).atexit = False

    def submit(self, record: Stored, buffer: Bytes) -> Future[None]:
        return self._threads().submit(record.fill, self, buffer)

    def verify(self, extent: Extent) -> Future[None]:
        """Compare the checksum of an extent that is never read whole."""

        def compare() -> None:
            digest = xxhash.xxh3_64()
            for start in range(0, extent.size, VERIFIED_AT_ONCE):
                size = min(VERIFIED_AT_ONCE, extent.size - start)
                digest.update(self.borrow(Extent(extent.path, extent.start + start, size)).data)
            self._compare(extent, digest.hexdigest())

        return self._threads().submit(compare)

    def read(self, extent: Extent, buffer: Bytes) -> None:
        """An extent's checksum is compared the first time."""
        self._read(extent.path, extent.start, buffer[: extent.size], extent.size)
        if extent.checksum and extent not in self._verified:
            self._compare(extent, xxhash.xxh3_64(buffer[: extent.size].data).hexdigest())

    def borrow(self, extent: Extent) -> Bytes:
        skipped = extent.start % ALIGNMENT
        size = aligned(skipped + extent.size)
        if len(getattr(self._scratch, "buffer", ())) < size:
            self._scratch.buffer = allocate(size)
        buffer: Bytes = self._scratch.buffer
        self._read(extent.path, extent.start - skipped, buffer[:size], skipped + extent.size)
        return buffer[skipped : skipped + extent.size]

    def _read(self, path: Path, start: int, buffer: Bytes, needed: int) -> None:
        """Fill the buffer, of which the file may end after `needed` bytes."""
        target, done = buffer.data, 0
        try:
            while done < needed:
                count = os.preadv(self._descriptor(path), [target[done:]], start + done)
                if not count:
                    raise ColiError(f"{path} was cut off while in use. {self._remedy}")
                done += count
        except OSError as error:
            raise unreadable(path, error, self._remedy) from error
        with self._lock:
            self.bytes_read += done

    def _compare(self, extent: Extent, checksum: str) -> None:
        if checksum != extent.checksum:
            raise ColiError(f"{extent.path} is damaged: a record fails its checksum. {self._remedy}")
        self._verified.add(extent)

    def _threads(self) -> ThreadPoolExecutor:
        if not self._pool or self._process != os.getpid():  # a fork inherits the pool, but not its threads
            self._pool, self._process = ThreadPoolExecutor(READ_THREADS, "coli-reader"), os.getpid()
        return self._pool

    def drain(self) -> None:
        """Drop the reads that haven't begun, and wait for the rest."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def close(self) -> None:
        self.drain()
        _close_all(self._descriptors)

    def _descriptor(self, path: Path) -> int:
        with self._lock:
            if path not in self._descriptors:
                self._descriptors[path] = _open_uncached(path)
            return self._descriptors[path]


def _close_all(descriptors: dict[Path, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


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
