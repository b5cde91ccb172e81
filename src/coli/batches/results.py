"""The output of a batch, which is also all that a later run needs to resume it.

Each record carries a stamp: the format's version, and digests of the model, the options and its line.
"""

import errno
import json
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import FileLock, Timeout

from coli.batches.requests import Fields
from coli.checkpoint.files import scratch_name, sync_folder
from coli.errors import ColiError

FORMAT_VERSION = 1
SECONDS_BETWEEN_SYNCS = 1.0
_STAMP = re.compile(r"([0-9]{1,9}):(.*)")
_DIGESTS = re.compile(r"([0-9a-f]+):([0-9a-f]+):([0-9a-f]{16})")
_RECORD_START = b'{"id": '
# JSON lets these through, but terminals obey them, `splitlines` splits at them, or UTF-8 lacks them.
_TO_ESCAPE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_REMEDY = "Give another --output, or delete it to start again."


class Stamp(NamedTuple):
    model: str
    options: str
    line: int

    def __str__(self) -> str:
        return f"{FORMAT_VERSION}:{self.model}:{self.options}:{self.line:016x}"


class Results:
    """Records to a stream, which can't be resumed."""

    resumable = False

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.earlier = self.earlier_failures = 0
        self.on_terminal = stream.isatty()

    def check(self, options: str, digests: Sequence[int], retry_failed: bool) -> None:
        """Find what an earlier run left, and refuse the work of another batch. It changes nothing."""

    def resume(self, model: str) -> None:
        """Get ready to write."""

    def has(self, line: int) -> bool:
        return False

    def write(self, record: Fields, stamp: Stamp) -> None:
        text = json.dumps({**record, "coli": str(stamp)}, ensure_ascii=False)
        self._put(_TO_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n")

    def _put(self, content: bytes) -> None:
        while content:  # a drive that fills up takes only a part
            content = content[self._stream.write(content) :]
        self._stream.flush()


class ResultFile(Results):
    """A file that only grows by whole lines, but for the last, so a kill can tear only that one."""

    resumable = True

    def __init__(self, path: Path) -> None:
        super().__init__(path.open("ab", buffering=0))
        self._path, self._synced = path, time.monotonic()
        self._done = bytearray()
        self._models: set[str] = set()
        self._stale: set[int] = set()  # offsets of records to do again
        self._whole_bytes = 0

    def check(self, options: str, digests: Sequence[int], retry_failed: bool) -> None:
        self._done = bytearray(len(digests))
        with self._path.open("rb") as file:
            for number, content in enumerate(file, 1):
                if _is_torn(content):
                    break
                offset, self._whole_bytes = self._whole_bytes, self._whole_bytes + len(content)
                if content.isspace():
                    continue
                if (
                    b"\0" in content
                    and content.startswith((_RECORD_START, b"\0\0"))
                    and content.endswith(b"}\n")
                ):
                    self._stale.add(offset)  # a power cut left a hole
                    continue
                line, stamp, failed = self._parse(number, content)
                same_line = 0 < line < len(digests) and digests[line] == stamp.line
                if failed and (retry_failed or not same_line or stamp.options != options):
                    self._stale.add(offset)
                elif stamp.options != options:
                    raise ColiError(f"{self._path} was made with other options, so it can't go on. {_REMEDY}")
                elif not same_line:
                    raise ColiError(f"{self._path} answers another input: line {line:,} differs. {_REMEDY}")
                elif not self._done[line]:
                    self._done[line] = True
                    self._models.add(stamp.model)
                    self.earlier += 1
                    self.earlier_failures += failed

    def _parse(self, number: int, content: bytes) -> tuple[int, Stamp, bool]:
        match _json_or_none(content):
            case {"coli": str(stamp), **record} if versioned := _STAMP.fullmatch(stamp):
                if int(versioned[1]) != FORMAT_VERSION:
                    raise ColiError(f"{self._path} is from another version of coli. {_REMEDY}")
                if (parts := _DIGESTS.fullmatch(versioned[2])) and type(line := record.get("line")) is int:
                    return line, Stamp(parts[1], parts[2], int(parts[3], 16)), record.get("error") is not None
        raise ColiError(
            f"Line {number:,} of {self._path} is not a record of `coli batch`, so the file is left as it is. "
            "Give another --output, or remove that line."
        )

    def resume(self, model: str) -> None:
        if self._models - {model}:
            raise ColiError(f"{self._path} was made with another model. {_REMEDY}")
        with _explained(self._path):
            if self._stale:
                self._drop_stale()
            elif self._path.stat().st_size > self._whole_bytes:
                self._stream.truncate(self._whole_bytes)
            sync_folder(self._path.parent)

    def _drop_stale(self) -> None:
        scratch = self._path.with_name(scratch_name(self._path.name))
        try:
            with self._path.open("rb") as old, scratch.open("wb") as new:
                scratch.chmod(self._path.stat().st_mode)
                while (offset := old.tell()) < self._whole_bytes and (content := old.readline()):
                    if offset not in self._stale:
                        new.write(content)
                new.flush()
                os.fsync(new.fileno())
            self._stream.close()
            scratch.replace(self._path)
        finally:
            scratch.unlink(missing_ok=True)
        self._stream = self._path.open("ab", buffering=0)

    def has(self, line: int) -> bool:
        return line < len(self._done) and bool(self._done[line])

    def _put(self, content: bytes) -> None:
        with _explained(self._path):
            super()._put(content)
            if (now := time.monotonic()) - self._synced > SECONDS_BETWEEN_SYNCS:
                os.fsync(self._stream.fileno())
                self._synced = now

    def close(self) -> None:
        if not self._stream.closed:
            with _explained(self._path), self._stream:
                os.fsync(self._stream.fileno())


@contextmanager
def open_results(name: str | None) -> Iterator[Results]:
    if name is None:
        yield Results(sys.stdout.buffer)
        return
    path = Path(name)
    with ExitStack() as held:
        with _explained(path):
            if path.exists() and not path.is_file():
                results = Results(held.enter_context(path.open("wb", buffering=0)))
            else:
                path.parent.stat()  # the lock would make a folder that was only mistyped
                held.enter_context(_sole_writer(path.resolve()))
                results = held.enter_context(closing(ResultFile(path.resolve())))
        yield results


@contextmanager
def _sole_writer(path: Path) -> Iterator[None]:
    lock = path.with_name(f".{path.name}.lock")
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise ColiError(f"Another coli is writing {path}. Wait for it, or give another --output.") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room and run the same command: it resumes." if full else "Give another --output."
        raise ColiError(f"Can't write {path}: {error.strerror}. {remedy}") from error


def _is_torn(content: bytes) -> bool:
    """A last line that is a part of a record. Any other is somebody's data, and is not cut off."""
    if content.endswith(b"\n"):
        return False
    if (whole := _json_or_none(content)) is not None:
        return isinstance(whole, dict) and "coli" in whole
    return _RECORD_START.startswith(content.rstrip(b"\0")[: len(_RECORD_START)])


def _json_or_none(content: bytes) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None
