"""A model's bytes, from its files into memory, checked against their checksums."""

import threading
import time
from pathlib import Path

import xxhash

from coli.checkpoint.files import unreadable
from coli.checkpoint.layout import ALIGNMENT, aligned
from coli.checkpoint.store import Extent
from coli.errors import ColiError
from coli.kernels.jit import Bytes
from coli.memory.arena import allocate
from coli.memory.direct import UncachedFile

VERIFIED_AT_ONCE = 4 << 20
READ_AT_ONCE = 32 << 20  # so that even a slow drive shows signs of life
STALL_SECONDS = 60.0


class Reader:
    """A `Disk` that threads share. `remedy` is what to say when a file is damaged."""

    def __init__(self, remedy: str, direct: bool = True) -> None:
        self.bytes_read = 0
        self._remedy, self._direct = remedy, direct
        self._files: dict[Path, UncachedFile] = {}
        self._verified: set[Extent] = set()
        self._under_way: dict[int, tuple[Path, float]] = {}  # by thread, with the time when it began
        self._lock = threading.Lock()
        self._scratch = threading.local()

    def verify(self, extent: Extent) -> None:
        """Compare the checksum of an extent that is never read whole."""
        digest = xxhash.xxh3_64()
        for start in range(0, extent.size, VERIFIED_AT_ONCE):
            size = min(VERIFIED_AT_ONCE, extent.size - start)
            digest.update(self.borrow(Extent(extent.path, extent.start + start, size)).data)
        self._compare(extent, digest.hexdigest())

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

    def refuse_if_stalled(self) -> None:
        """A read can't be taken back, and may still write to its buffer, so nothing may go on without it."""
        for path, since in list(self._under_way.values()):
            if time.monotonic() - since > STALL_SECONDS:
                raise ColiError(
                    f"{path} has not answered a read for {STALL_SECONDS:.0f} s. "
                    "Check the drive and its connection, and try again."
                )

    def _read(self, path: Path, start: int, buffer: Bytes, needed: int) -> None:
        """Fill the buffer, of which the file may end after `needed` bytes."""
        done, thread = 0, threading.get_ident()
        try:
            while done < needed:
                self._under_way[thread] = path, time.monotonic()
                count = self._file(path).read_into(buffer[done : done + READ_AT_ONCE], start + done)
                if not count:
                    raise ColiError(f"{path} was cut off while in use. {self._remedy}")
                done += count
        except OSError as error:
            raise unreadable(path, error, self._remedy) from error
        finally:
            self._under_way.pop(thread, None)
        with self._lock:
            self.bytes_read += done

    def _compare(self, extent: Extent, checksum: str) -> None:
        if checksum != extent.checksum:
            raise ColiError(f"{extent.path} is damaged: a record fails its checksum. {self._remedy}")
        self._verified.add(extent)

    def _file(self, path: Path) -> UncachedFile:
        with self._lock:
            if path not in self._files:
                self._files[path] = UncachedFile(path, self._direct)
            return self._files[path]

    def forked(self) -> None:
        """Forget the parent's threads, which a child doesn't have."""
        self._lock, self._under_way = threading.Lock(), {}

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
