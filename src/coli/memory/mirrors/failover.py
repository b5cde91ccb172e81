"""One read from several copies: split among those that work, and passed on from one that fails."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from coli.kernels.jit import Bytes
from coli.memory.files import OpenFiles
from coli.memory.mirrors.copies import Copy, Mirror, Mirrors, Place
from coli.memory.mirrors.crew import Crew
from coli.memory.mirrors.shares import Dealer, Piece

REST_SECONDS = 60.0
FAILURES_OF_A_DRIVE = 3  # so many in a row, and the fault is taken to be the drive's and not a file's


class Failover:
    def __init__(self, mirrors: Mirrors, files: OpenFiles, remedy: str) -> None:
        self.copies: list[Copy] = [mirrors.primary, *mirrors.others]  # less those that gave wrong bytes
        self.bytes_read = Counter[Copy]()
        self.primary_failures = 0
        self._mirrors, self._files, self._remedy = mirrors, files, remedy
        self._dealer, self._crew, self._lock = Dealer(self.copies), Crew(), threading.Lock()
        self._rests_until: dict[Copy | Path, float] = {}
        self._failures = Counter[Copy]()
        self._noticed: set[tuple[Copy, bool]] = set()

    def read(self, copies: Sequence[Copy], path: Path, start: int, buffer: Bytes, needed: int) -> list[Piece]:
        """Which copy gave each part. One must hold the bytes; if all fail, the first's error is raised."""
        places = {copy: place for copy in copies if (place := copy.locate(path, start, needed))}
        ready = [copy for copy, place in places.items() if not self._rests(copy, place.path)]
        pieces = self._dealer.deal(ready or list(places)[:1], needed)
        jobs = [partial(self._read_piece, piece, places, buffer, piece.stop == needed) for piece in pieces]
        return self._crew.run(jobs)

    def _read_piece(self, piece: Piece, places: dict[Copy, Place], buffer: Bytes, last: bool) -> Piece:
        part, size = buffer[piece.start : None if last else piece.stop], piece.stop - piece.start
        errors: dict[Copy, OSError] = {}
        for copy in sorted(places, key=lambda c: (c is not piece.copy, self._rests(c, places[c].path))):
            place = places[copy]
            try:
                with self._dealer.timing(copy, size):
                    done = self._files.read(place._replace(start=place.start + piece.start), part, size)
            except OSError as error:
                errors[copy] = error
                self._rest(copy, place.path)
                continue
            self.count(copy, done)
            for failed, reason in errors.items():
                self.report_failure(failed, places[failed].path, reason)
            return piece._replace(copy=copy)
        raise errors[next(iter(places))]

    def count(self, copy: Copy, size: int) -> None:
        """A read that succeeded."""
        with self._lock:
            self.bytes_read[copy] += size
            self._failures[copy] = 0

    def _rests(self, copy: Copy, file: Path) -> bool:
        """Whether it failed lately, so that it is tried only when no other copy can help."""
        until = self._rests_until
        return bool(until) and time.monotonic() < max(until.get(copy, 0), until.get(file, 0))

    def _rest(self, copy: Copy, file: Path) -> None:
        self._files.forget(file)
        with self._lock:
            self.primary_failures += copy is self._mirrors.primary
            self._failures[copy] += 1
            self._rests_until[file] = time.monotonic() + REST_SECONDS
            if self._failures[copy] >= FAILURES_OF_A_DRIVE:
                self._rests_until[copy] = self._rests_until[file]

    def report_failure(self, copy: Copy, file: Path, error: OSError) -> None:
        message = f"Can't read {file}: {error.strerror}. Reading from another copy instead; check that drive."
        self._notice(copy, False, message)

    def condemn(self, copy: Copy, file: Path) -> None:
        """It gave wrong bytes. The primary stays, since it may be alone in holding others."""
        if isinstance(copy, Mirror):
            with self._lock:
                self.copies = [other for other in self.copies if other is not copy]
            outcome = f"so the mirror {copy.folder} is no longer used. {copy.remedy}"
        else:
            self._rest(copy, file)
            outcome = f"so it is read from a mirror. {self._remedy}"
        self._notice(copy, True, f"{file} is damaged: a record fails its checksum, {outcome}")

    def _notice(self, copy: Copy, damaged: bool, message: str) -> None:
        with self._lock:
            first = (copy, damaged) not in self._noticed
            self._noticed.add((copy, damaged))
        if first:
            self._mirrors.progress.notice(message)

    def forked(self) -> None:
        self._crew, self._lock = Crew(), threading.Lock()
        self._dealer.forked()

    def close(self) -> None:
        self._crew.dismiss()
        self._crew = Crew()
