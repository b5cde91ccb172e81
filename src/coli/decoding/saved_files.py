"""One page of attention state as a file, which proves by itself whose state it is.

It holds a signature, the digest of all that came before the page, the page's tokens, the page, any carried
arrays, and an XXH3-128 of all these.
"""

import hashlib
import json
import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

FORMAT_VERSION = 1
PAGES, SCRATCH = "pages", ".writing"
_SIGNATURE = f"coli state {FORMAT_VERSION}\n".encode()
_CHECKSUM_BYTES, _LARGEST_TABLE = 16, 1 << 22
_WORTH_UNCACHING = 256_000  # for less, waiting for the disk costs more than the memory is worth


class Damaged(Exception):
    """A file is not as it was written, or is another's."""


class Link(NamedTuple):
    """A page's place in a chain."""

    parent: bytes  # a digest of the model and of all earlier tokens
    tokens: bytes

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.parent + self.tokens).digest()

    def path(self, folder: Path) -> Path:
        name = self.digest.hex()
        return folder.joinpath(PAGES, name[:2], name[2:40])

    @property
    def header(self) -> bytes:
        return _SIGNATURE + self.parent + len(self.tokens).to_bytes(4, "little") + self.tokens

    def file_size(self, content_bytes: int) -> int:
        return len(self.header) + content_bytes + _CHECKSUM_BYTES


def write_page(folder: Path, link: Link, page: NDArray[np.uint8], carried: list[memoryview]) -> None:
    """The caller holds the lock, so one scratch name serves, and a kill leaves no litter for long."""
    path, scratch, checksum = link.path(folder), folder / PAGES / SCRATCH, xxhash.xxh3_128()
    for parent in (scratch.parent, path.parent):
        parent.mkdir(0o700, exist_ok=True)
    try:
        with open(scratch, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            _avoid_cache(file)
            for part in (memoryview(link.header), page.data, *carried):
                checksum.update(part)
                file.write(part)
            file.write(checksum.digest())
            file.flush()
            if file.tell() >= _WORTH_UNCACHING:
                _leave_cache(file, written=True)
        scratch.replace(path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise


def read_page(folder: Path, link: Link, most: int) -> memoryview:
    """The page and the carried bytes after it. `most` bounds the file's size."""
    with link.path(folder).open("rb") as file:
        _avoid_cache(file)
        content = memoryview(file.read(max(0, min(most, os.fstat(file.fileno()).st_size))))
        if len(content) >= _WORTH_UNCACHING:
            _leave_cache(file, written=False)
    body, header = content[:-_CHECKSUM_BYTES], link.header
    if body[: len(header)] != header or xxhash.xxh3_128_digest(body) != content[-_CHECKSUM_BYTES:]:
        raise Damaged
    return body[len(header) :]


def pack(carried: Mapping[str, NDArray[Any]]) -> list[memoryview]:
    """Bytes in pieces, and no copy: the arrays can be a good part of the memory budget."""
    table = json.dumps([(name, array.dtype.name, array.shape) for name, array in carried.items()])
    return [memoryview(table.encode() + b"\n"), *(a.ravel().view(np.uint8).data for a in carried.values())]


def unpack(packed: memoryview) -> dict[str, NDArray[Any]]:
    table = bytes(packed[:_LARGEST_TABLE]).partition(b"\n")[0]
    values = packed[len(table) + 1 :]
    carried, start = {}, 0
    for name, dtype, shape in json.loads(table):
        carried[name] = np.frombuffer(values, dtype, math.prod(shape), start).reshape(shape).copy()
        start += carried[name].nbytes
    return carried


def _avoid_cache(file: BinaryIO) -> None:
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)


def _leave_cache(file: BinaryIO, written: bool) -> None:
    """The system's page cache would hold a second copy, outside the memory budget."""
    if sys.platform == "linux":
        if written:
            os.fdatasync(file)  # only clean pages are dropped
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
