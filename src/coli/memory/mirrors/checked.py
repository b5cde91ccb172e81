"""Reads with mirrors, such that no copy's damage reaches a buffer unseen."""

from pathlib import Path

from coli.checkpoint.store import Extent
from coli.kernels.jit import Bytes
from coli.memory.files import Damaged, OpenFiles, checksum
from coli.memory.mirrors.copies import Copy, Mirrors
from coli.memory.mirrors.failover import Failover
from coli.memory.mirrors.shares import Piece


class MirroredReads:
    """When no copy can help, the primary's OSError is raised."""

    def __init__(self, mirrors: Mirrors, files: OpenFiles, remedy: str) -> None:
        self.failover = Failover(mirrors, files, remedy)
        self._primary, self._checksummed, self._files = mirrors.primary, mirrors.checksummed, files
        self._unchecked = mirrors.unchecked
        # In the primary, and only until it next fails: its files are then opened anew.
        self._verified: dict[Extent, int] = {}
        self._vouching: dict[Extent, Copy] = {}  # for each extent that is never read whole, a sound copy

    def read(self, extent: Extent, buffer: Bytes) -> None:
        if extent.checksum:
            self._read_record(extent, buffer)
        elif self._checksummed and extent.path not in self._unchecked:
            self._read_part(extent, buffer)
        else:
            self._read_from(self.failover.copies, extent, buffer)

    def _read_from(self, copies: list[Copy], extent: Extent, buffer: Bytes) -> list[Piece]:
        return self.failover.read(copies, extent.path, extent.start, buffer, extent.size)

    def _read_record(self, extent: Extent, buffer: Bytes) -> None:
        """Splits differ from read to read, and a mirror can be written over: so it is always checked."""
        pieces = self._read_from(self.failover.copies, extent, buffer)
        from_primary = all(piece.copy is self._primary for piece in pieces)
        if from_primary and self._verified.get(extent) == self.failover.primary_failures:
            return
        if checksum(buffer) != extent.checksum:
            self._mend(extent, buffer, pieces)
        elif from_primary:
            self._verified[extent] = self.failover.primary_failures

    def _mend(self, extent: Extent, buffer: Bytes, pieces: list[Piece]) -> None:
        """Try each copy alone. The one that passes shows whose pieces were wrong."""
        suspects = {piece: checksum(buffer[piece.start : piece.stop]) for piece in pieces}
        guilty: list[Copy] = []
        errors: dict[Copy, OSError] = {}
        for copy in self._holders(extent):
            try:
                self._read_from([copy], extent, buffer)
            except OSError as error:
                errors[copy] = error
                continue
            if checksum(buffer) == extent.checksum:
                guilty += [p.copy for p, was in suspects.items() if was != checksum(buffer[p.start : p.stop])]
                self._blame(extent, errors | dict.fromkeys(guilty, Damaged()))
                return
            errors[copy] = Damaged()
        raise errors[self._primary]

    def _read_part(self, part: Extent, buffer: Bytes) -> None:
        """A part has no checksum, so it comes only from a copy in which the whole has passed."""
        whole = next((whole for whole in list(self._vouching) if _within(part, whole)), None)
        if whole is None:
            self._read_from([self._primary], part, buffer)
            return
        errors: dict[Copy, OSError] = {}
        while True:
            copy = self._vouching[whole]
            try:
                if copy in self.failover.copies:
                    self._read_from([copy], part, buffer)
                    return
            except OSError as error:
                errors[copy] = error
            self._find_sound_copy(whole, errors)

    def verify(self, extent: Extent) -> None:
        self._find_sound_copy(extent, {})

    def _find_sound_copy(self, extent: Extent, errors: dict[Copy, OSError]) -> None:
        """Among those that are not in `errors`, to which it adds."""
        for copy in self._holders(extent):
            if copy not in errors and (place := copy.locate(extent.path, extent.start, extent.size)):
                try:
                    found = self._files.checksum(place, extent.size)
                    self.failover.count(copy, extent.size)
                    if found != extent.checksum:
                        raise Damaged
                except OSError as error:
                    errors[copy] = error
                else:
                    self._vouching[extent] = copy
                    self._blame(extent, errors)
                    return
        raise errors[self._primary]

    def _holders(self, extent: Extent) -> list[Copy]:
        return [copy for copy in self.failover.copies if _file_of(copy, extent)]

    def _blame(self, extent: Extent, errors: dict[Copy, OSError]) -> None:
        for copy, error in errors.items():
            file = _file_of(copy, extent) or extent.path
            if isinstance(error, Damaged):
                self.failover.condemn(copy, file)
            else:
                self.failover.report_failure(copy, file, error)


def _file_of(copy: Copy, extent: Extent) -> Path | None:
    place = copy.locate(extent.path, extent.start, extent.size)
    return place.path if place else None


def _within(part: Extent, whole: Extent) -> bool:
    return part.path == whole.path and whole.start <= part.start <= whole.start + whole.size - part.size
