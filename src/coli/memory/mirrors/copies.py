"""The copies of a model, and where in each a byte of the model's files lies."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from coli.memory.files import Location
from coli.utils.files import Stamp
from coli.utils.progress import Progress


class MirroredSpan(NamedTuple):
    """Bytes of one of the model's files, which a mirror has in `file` at `offset`."""

    start: int
    stop: int
    file: str
    offset: int = 0
    # Of `file`, where the model's own has no checksums:
    stamp: Stamp | None = None
    checksum: str | None = None


class Copy:
    """The primary: the model's own folder, which holds everything."""

    def __init__(self, folder: Path, stamps: Mapping[Path, Stamp] | None = None) -> None:
        """Files that have `stamps` are watched for change."""
        self.folder, self._stamps = folder, stamps or {}
        self.speed: float | None = None  # in bytes a second; None if it wasn't measured
        self.weight = 1.0  # what reads are split by
        self.share = 1.0  # of the streamable records

    def locate(self, path: Path, start: int, size: int) -> Location | None:
        """Where it has those bytes of the model's file, if it has them all."""
        return Location(path, start, self._stamps.get(path))


class Mirror(Copy, ABC):
    remedy: str  # what to say when it is damaged
    whole = False  # whether it has all of the model's weight files

    @property
    @abstractmethod
    def files(self) -> list[Path]: ...


class PlainMirror(Mirror):
    """Some or all of the model's files, under their own names."""

    remedy = "Copy the model's files there again, or leave it out of --mirror."

    def __init__(self, folder: Path, stamps: Mapping[Path, Stamp], whole: bool) -> None:
        """`stamps` are those of the copies, by the model's own file."""
        super().__init__(folder)
        self.whole = whole
        self._files = {path: (folder / path.name, stamp) for path, stamp in stamps.items()}

    def locate(self, path: Path, start: int, size: int) -> Location | None:
        found = self._files.get(path)
        return Location(found[0], start, found[1]) if found else None

    @property
    def files(self) -> list[Path]:
        return [path for path, _ in self._files.values()]


class StagedMirror(Mirror):
    """What `coli mirror` wrote. It has too many files to keep them open."""

    def __init__(self, folder: Path, spans: Mapping[Path, Iterable[MirroredSpan]], remedy: str) -> None:
        super().__init__(folder)
        self.remedy = remedy
        self._spans = {path: _outermost(its) for path, its in spans.items()}

    def locate(self, path: Path, start: int, size: int) -> Location | None:
        spans = self._spans.get(path, [])
        after = bisect_right(spans, start, key=attrgetter("start"))
        if not after or (span := spans[after - 1]).stop < start + size:
            return None
        return Location(
            self.folder / span.file, span.offset + start - span.start, span.stamp, False, span.checksum
        )

    @property
    def files(self) -> list[Path]:
        names = {span.file for spans in self._spans.values() for span in spans}
        return [self.folder / name for name in sorted(names)]


def _outermost(spans: Iterable[MirroredSpan]) -> list[MirroredSpan]:
    """In order, and none within another: so the last to start before a byte reaches furthest past it."""
    kept: list[MirroredSpan] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.stop)):
        if not kept or span.stop > kept[-1].stop:
            kept.append(span)
    return kept


@dataclass
class Mirrors:
    primary: Copy
    others: list[Mirror] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)
    share: float = 0.0  # of the streamable records, that some mirror holds

    @property
    def combined_speed(self) -> float | None:
        """For experts that are chosen evenly. None unless the drives were measured."""
        if self.primary.speed is None:
            return None
        total = self.primary.speed + sum(mirror.speed or 0 for mirror in self.others)
        return min(total, self.primary.speed / (1 - self.share)) if self.share < 1 else total
