"""The open files of a model and its mirrors, and the reads that are under way in them."""

import errno
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from coli.checkpoint.layout import aligned
from coli.errors import ColiError
from coli.kernels.jit import Bytes
from coli.memory.arena import allocate
from coli.memory.direct import UncachedFile
from coli.memory.mirrors.copies import Place, stamp_of

CHUNK = 4 << 20
READ_AT_ONCE = 32 << 20  # so that even a slow drive shows signs of life
STALL_SECONDS = 60.0


class CutOff(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EIO, "it was cut off")


class Damaged(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EIO, "a record fails its checksum")


def checksum(data: Bytes) -> str:
    return xxhash.xxh3_64(data.data).hexdigest()


class OpenFiles:
    """Threads share it."""

    def __init__(self, direct: bool) -> None:
        self.direct, self.bytes_read = direct, 0
        self._files: dict[Path, UncachedFile] = {}
        self._under_way: dict[int, tuple[Path, float]] = {}  # by thread, with the time when it began
        self._lock = threading.Lock()

    def read(self, place: Place, buffer: Bytes, needed: int) -> int:
        """Fill the buffer, of which the file may end after `needed` bytes. It raises OSError."""
        done, thread, file = 0, threading.get_ident(), self._files.get(place.path)
        try:
            while done < needed:
                self._under_way[thread] = place.path, time.monotonic()
                file = file or self._open(place)
                count = file.read_into(buffer[done : done + READ_AT_ONCE], place.start + done)
                if not count:
                    raise CutOff
                done += count
        finally:
            self._under_way.pop(thread, None)
        with self._lock:
            self.bytes_read += done
        return done

    def chunks(self, place: Place, size: int) -> Iterator[Bytes]:
        """From an aligned place. Each lasts until the next."""
        buffer = allocate(CHUNK)
        for done in range(0, size, CHUNK):
            count = min(CHUNK, size - done)
            self.read(place._replace(start=place.start + done), buffer[: aligned(count)], count)
            yield buffer[:count]

    def checksum(self, place: Place, size: int) -> str:
        digest = xxhash.xxh3_64()
        for chunk in self.chunks(place, size):
            digest.update(chunk.data)
        return digest.hexdigest()

    def _open(self, place: Place) -> UncachedFile:
        file = UncachedFile(place.path, self.direct)
        if place.stamp and stamp_of(place.path) != place.stamp:
            raise OSError(errno.ESTALE, "it has changed since it was checked")
        return self._files.setdefault(place.path, file) if place.keep_open else file

    def forget(self, path: Path) -> None:
        """The next read opens it anew, as a drive that was plugged in again needs."""
        self._files.pop(path, None)

    def refuse_if_stalled(self) -> None:
        for path, since in list(self._under_way.values()):
            if time.monotonic() - since > STALL_SECONDS:
                raise ColiError(
                    f"{path} has not answered a read for {STALL_SECONDS:.0f} s. "
                    "Check the drive and its connection, and try again."
                )

    def forked(self) -> None:
        self._lock, self._under_way = threading.Lock(), {}

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
