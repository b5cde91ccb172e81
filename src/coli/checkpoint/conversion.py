"""Writing a container: a few rows at a time, and a file at a time into the journal, so it can resume."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

import xxhash
from filelock import FileLock, Timeout

from coli.checkpoint.container import JOURNAL, LOCK, MANIFEST, Manifest
from coli.checkpoint.files import require_space, scratch_name, write_atomically
from coli.checkpoint.layout import ALIGNMENT, Layout, Part
from coli.checkpoint.safetensors import encode_header
from coli.errors import ColiError
from coli.kernels.jit import Bytes
from coli.progress import Advance, Progress

_READ_BYTES = 1 << 20
_NOT_WORK = {LOCK, scratch_name(JOURNAL), ".DS_Store", "lost+found"}


class Source(Protocol):
    name: str  # a hub id or a path
    revision: str  # changes when the weights do
    companions: list[Path]  # config, tokenizer and template

    def encode(self, part: Part) -> Iterator[Bytes]:
        """The part's bytes in the container, in pieces."""


def require_vacant(folder: Path, locked: bool) -> None:
    """Refuse a destination that holds anything but a conversion."""
    if not locked and (folder / LOCK).exists():
        return  # another process may be renaming its files
    if folder.exists() and not folder.is_dir():
        raise ColiError(f"{folder} is a file. Give a new or empty folder to convert into.")
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if names - _NOT_WORK and not names & {MANIFEST, JOURNAL}:
        raise ColiError(f"{folder} already holds other files. Give a new or empty folder to convert into.")


class Conversion:
    def __init__(self, source: Source, layout: Layout, folder: Path, progress: Progress) -> None:
        self._source, self._layout, self._folder, self._progress = source, layout, folder, progress

    def run(self, replace: bool = False) -> int:
        """Write what is missing or damaged, and return how many files that was.

        A different conversion in the folder is refused, unless `replace` says that it is outdated.
        """
        folder = self._folder
        try:
            require_vacant(folder, locked=False)
            folder.mkdir(parents=True, exist_ok=True)
            with self._lock():
                require_vacant(folder, locked=True)
                return self._complete(self._resume(replace))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                remedy = "The disk is full. Free some space and run the same command: it resumes."
            else:
                remedy = (
                    f"{error.strerror}. Choose a folder that you can write to (COLI_HOME moves coli's own)."
                )
            raise ColiError(f"Can't write to {folder}: {remedy}") from error

    def _lock(self) -> ExitStack:
        lock, held = FileLock(self._folder / LOCK), ExitStack()
        with self._progress.task("Waiting for another process that is converting this model", 0) as advance:
            while True:
                try:
                    held.enter_context(lock.acquire(timeout=0.5))
                    return held
                except Timeout:
                    advance(0)

    def _resume(self, replace: bool) -> Manifest:
        wanted = Manifest.of(self._source.name, self._source.revision, self._layout)
        path = next((p for p in (self._folder / MANIFEST, self._folder / JOURNAL) if p.exists()), None)
        found = Manifest.read(path) if path else wanted
        if (found.revision, found.precision) == (wanted.revision, wanted.precision):
            return found
        if not replace:
            what = (
                found.source
                if found.revision == wanted.revision
                else f"another model or revision: {found.source}"
            )
            raise ColiError(
                f"{self._folder} already holds a conversion of {what} ({found.precision}). "
                "Give another folder, or delete that one first."
            )
        self._withdraw_manifest()
        for stale in self._folder.iterdir():
            if stale.name not in (LOCK, JOURNAL):
                stale.unlink()
        return wanted

    def _withdraw_manifest(self) -> None:
        if (self._folder / MANIFEST).exists():
            (self._folder / MANIFEST).replace(self._folder / JOURNAL)

    def _complete(self, manifest: Manifest) -> int:
        folder = self._folder
        claimed = [file for file in self._layout.files if file in manifest.checksums]
        with self._progress.task("Checking converted files", sum(map(self._size, claimed))) as advance:
            intact = [file for file in claimed if self._checksums(file, advance) == manifest.checksums[file]]
        manifest.checksums = {file: manifest.checksums[file] for file in intact}
        files = [file for file in self._layout.files if file not in intact]
        companions = [path for path in self._source.companions if not (folder / path.name).exists()]
        if files or companions:
            self._withdraw_manifest()
            for file in files if (folder / JOURNAL).exists() else ():
                (folder / file).unlink(missing_ok=True)  # not overwritten: a running engine may have it open
            total = sum(map(self._size, files))
            needed = total + sum(path.stat().st_size for path in companions)
            require_space(
                folder, needed, "The conversion", "use another drive (COLI_HOME moves coli's own folder)"
            )
            write_atomically(folder / JOURNAL, manifest.encode())
            for path in companions:
                write_atomically(folder / path.name, path.read_bytes())
            with self._progress.task(f"Converting to {self._layout.precision}", total) as advance:
                for file in files:
                    manifest.checksums[file] = self._write(file, advance)
                    write_atomically(folder / JOURNAL, manifest.encode())
        if not (folder / MANIFEST).exists():
            (folder / JOURNAL).replace(folder / MANIFEST)
        return len(files) + len(companions)

    def _header(self, file: str) -> bytes:
        return encode_header(self._layout.entries(file).items(), ALIGNMENT)

    def _size(self, file: str) -> int:
        return len(self._header(file)) + sum(record.size for record in self._layout.files[file])

    def _checksums(self, file: str, advance: Advance) -> list[str] | None:
        """Those of the file on disk, or None if it isn't even the right shape."""
        path, header = self._folder / file, self._header(file)
        if not path.exists() or path.stat().st_size != self._size(file):
            return None
        checksums = []
        with path.open("rb") as stored:
            if stored.read(len(header)) != header:
                return None
            for record in self._layout.files[file]:
                digest = xxhash.xxh3_64()
                for start in range(0, record.size, _READ_BYTES):
                    digest.update(stored.read(min(_READ_BYTES, record.size - start)))
                checksums.append(digest.hexdigest())
                advance(record.size)
        return checksums

    def _write(self, file: str, advance: Advance) -> list[str]:
        checksums = []
        with (self._folder / file).open("xb") as out:
            advance(out.write(self._header(file)))
            for record in self._layout.files[file]:
                digest = xxhash.xxh3_64()
                for part in record.parts:
                    for piece in self._source.encode(part):
                        digest.update(piece.data)
                        advance(out.write(piece.data))
                padding = bytes(record.size - record.parts[-1].stop)
                digest.update(padding)
                advance(out.write(padding))
                checksums.append(digest.hexdigest())
            out.flush()
            os.fsync(out.fileno())
        return checksums
