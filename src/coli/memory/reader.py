"""A model's bytes, from its files or its mirrors into memory, checked against their checksums."""

import threading
from pathlib import Path

from coli.checkpoint.files import unreadable
from coli.checkpoint.layout import ALIGNMENT, aligned
from coli.checkpoint.store import Extent
from coli.errors import ColiError
from coli.kernels.jit import Bytes
from coli.memory.arena import allocate
from coli.memory.files import CutOff, Damaged, OpenFiles, checksum
from coli.memory.mirrors.checked import MirroredReads
from coli.memory.mirrors.copies import Mirrors, Place


class Reader:
    """A `Disk` that threads share. `remedy` is what to say when a file is damaged."""

    def __init__(self, remedy: str, direct: bool = True, mirrors: Mirrors | None = None) -> None:
        self._remedy, self._mirrors, self._files = remedy, mirrors, OpenFiles(direct)
        self._mirrored = MirroredReads(mirrors, self._files, remedy) if mirrors and mirrors.others else None
        self._verified: set[Extent] = set()
        self._scratch = threading.local()

    @property
    def bytes_read(self) -> int:
        return self._files.bytes_read

    @property
    def bytes_by_drive(self) -> dict[str, int]:
        """By folder, the primary first. Empty without `mirrors`, since the reader then knows no folder."""
        if not self._mirrors:
            return {}
        counts = self._mirrored.failover.bytes_read if self._mirrored else {}
        others = {str(mirror.folder): counts[mirror] for mirror in self._mirrors.others}
        return {str(self._mirrors.primary.folder): self.bytes_read - sum(others.values()), **others}

    def verify(self, extent: Extent) -> None:
        """Compare the checksum of an extent that is never read whole."""
        try:
            if self._mirrored:
                self._mirrored.verify(extent)
            elif self._files.checksum(Place(extent.path, extent.start), extent.size) != extent.checksum:
                raise Damaged
        except OSError as error:
            raise self._explained(extent.path, error) from error

    def read(self, extent: Extent, buffer: Bytes) -> None:
        """An extent's checksum is compared the first time, and whenever a mirror gave some of it."""
        buffer = buffer[: extent.size]
        try:
            if self._mirrored:
                self._mirrored.read(extent, buffer)
                return
            self._files.read(Place(extent.path, extent.start), buffer, extent.size)
            if extent.checksum and extent not in self._verified:
                if checksum(buffer) != extent.checksum:
                    raise Damaged
                self._verified.add(extent)
        except OSError as error:
            raise self._explained(extent.path, error) from error

    def borrow(self, extent: Extent) -> Bytes:
        skipped = extent.start % ALIGNMENT
        start, needed = extent.start - skipped, skipped + extent.size
        if len(getattr(self._scratch, "buffer", ())) < aligned(needed):
            self._scratch.buffer = allocate(aligned(needed))
        buffer: Bytes = self._scratch.buffer[: aligned(needed)]
        try:
            if self._mirrored:
                self._mirrored.read(Extent(extent.path, start, needed), buffer)
            else:
                self._files.read(Place(extent.path, start), buffer, needed)
        except OSError as error:
            raise self._explained(extent.path, error) from error
        return buffer[skipped:needed]

    def _explained(self, path: Path, error: OSError) -> ColiError:
        if isinstance(error, Damaged):
            return ColiError(f"{path} is damaged: a record fails its checksum. {self._remedy}")
        if isinstance(error, CutOff):
            return ColiError(f"{path} was cut off while in use. {self._remedy}")
        return unreadable(path, error, self._remedy)

    def refuse_if_stalled(self) -> None:
        """A read can't be taken back, and may still write to its buffer, so nothing may go on without it."""
        self._files.refuse_if_stalled()

    def use_direct(self, direct: bool) -> None:
        """Only while no read is under way."""
        self._files.close()
        self._files.direct = direct

    def forked(self) -> None:
        """Forget the parent's threads, which a child doesn't have."""
        self._files.forked()
        if self._mirrored:
            self._mirrored.failover.forked()

    def close(self) -> None:
        if self._mirrored:
            self._mirrored.failover.close()
        self._files.close()
