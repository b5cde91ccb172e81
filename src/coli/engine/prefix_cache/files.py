"""One page of the KV cache as a file, which only those who know its tokens can find or read.

The first layer's rows depend on little but their tokens, so a page in the clear would give the text away.
A file holds a signature, a nonce, and then the page and any recurrent state under AES-256-GCM, with its tag.
"""

import hashlib
import hmac
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from coli.compute.cpu.paging import PAGE_TOKENS

FORMAT_VERSION = 2
PAGES, SCRATCH = "pages", ".writing"
NAME_BYTES = 20
_SIGNATURE = f"coli state {FORMAT_VERSION}\n".encode()
_NONCE_BYTES, _TAG_BYTES, _LARGEST_HEADER = 12, 16, 1 << 22
FRAME_BYTES = len(_SIGNATURE) + _NONCE_BYTES + _TAG_BYTES  # of a file, besides its content
_CHUNK_BYTES = 1 << 17  # go through the cipher at a time
_WORTH_UNCACHING = 256_000  # for less, waiting for the disk costs more than the memory is worth
_TOKEN = np.dtype("<u4")

Ids = Sequence[int] | NDArray[np.uint32]


class DamagedPage(Exception):
    """A file is not as it was written, or is another's."""


class PageKey(NamedTuple):
    """A page's place in a chain. Of all this only `name` and `depth` may go to disk."""

    parent: bytes  # a digest of the model and of all earlier tokens
    depth: int
    tokens: bytes

    @property
    def positions(self) -> range:
        start = self.depth * PAGE_TOKENS
        return range(start, start + len(self.tokens) // _TOKEN.itemsize)

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.parent + self.tokens).digest()

    @property
    def name(self) -> bytes:
        return hmac.digest(self.digest, b"name", "sha256")[:NAME_BYTES]

    def cipher(self, nonce: bytes) -> Cipher[modes.GCM]:
        return Cipher(algorithms.AES(hmac.digest(self.digest, b"key", "sha256")), modes.GCM(nonce))

    def cut(self, count: int) -> "PageKey":
        """With only so many of its tokens."""
        return self._replace(tokens=self.tokens[: count * _TOKEN.itemsize])

    def beginnings(self) -> Iterator["PageKey"]:
        """Itself, and then with ever fewer tokens."""
        return map(self.cut, range(len(self.positions), 0, -1))

    def with_snapshot(self) -> "PageKey":
        """Where the page is kept together with the recurrent state at its end."""
        return self._replace(parent=hashlib.sha256(self.parent + b"carried").digest())


def chain_of(root: bytes, tokens: Ids) -> list[PageKey]:
    ids, chain = np.asarray(tokens, _TOKEN), list[PageKey]()
    for depth, start in enumerate(range(0, len(ids), PAGE_TOKENS)):
        own = ids[start : start + PAGE_TOKENS].tobytes()
        chain.append(PageKey(chain[-1].digest if chain else root, depth, own))
    return chain


def path_of(folder: Path, name: bytes) -> Path:
    return folder.joinpath(PAGES, name[:1].hex(), name[1:].hex())


def write_page(folder: Path, key: PageKey, content: Iterable[memoryview]) -> None:
    """The caller holds the lock, so one scratch name serves, and a kill leaves no litter for long."""
    path, scratch, nonce = path_of(folder, key.name), folder / PAGES / SCRATCH, os.urandom(_NONCE_BYTES)
    for parent in (scratch.parent, path.parent):
        parent.mkdir(0o700, exist_ok=True)
    encryptor = key.cipher(nonce).encryptor()
    try:
        with open(scratch, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            _avoid_cache(file)
            file.write(_SIGNATURE + nonce)
            for part in content:
                for start in range(0, len(part), _CHUNK_BYTES):
                    file.write(encryptor.update(part[start : start + _CHUNK_BYTES]))
            file.write(encryptor.finalize() + encryptor.tag)
            file.flush()
            if file.tell() >= _WORTH_UNCACHING:
                _leave_cache(file, written=True)
        scratch.replace(path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise


def read_page(folder: Path, key: PageKey, most: int) -> memoryview:
    """The page and the recurrent state's bytes after it. `most` bounds the file's size."""
    with path_of(folder, key.name).open("rb") as file:
        _avoid_cache(file)
        size = os.fstat(file.fileno()).st_size
        if not FRAME_BYTES <= size <= most or file.read(len(_SIGNATURE)) != _SIGNATURE:
            raise DamagedPage
        content = np.empty(size - FRAME_BYTES, np.uint8).data
        try:
            decryptor = key.cipher(file.read(_NONCE_BYTES)).decryptor()
            for start in range(0, len(content), _CHUNK_BYTES):
                part = content[start : start + _CHUNK_BYTES]
                part[:] = decryptor.update(file.read(len(part)))
            decryptor.finalize_with_tag(file.read(_TAG_BYTES))
        except (InvalidTag, ValueError):  # the latter: it was cut off meanwhile
            raise DamagedPage from None
        if size >= _WORTH_UNCACHING:
            _leave_cache(file, written=False)
    return content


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
