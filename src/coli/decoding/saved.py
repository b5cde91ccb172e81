"""Attention state on disk. Losing it costs only time, so it never stops a run.

Pages form chains: each is known by its tokens and by a digest of the model and of all tokens before it.
State with carried arrays has chains of its own, which can be entered only at the snapshots that end them.
"""

import hashlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coli.checkpoint.layout import aligned
from coli.decoding.saved_files import Damaged, Link, pack, read_page, unpack, write_page
from coli.decoding.saved_index import (
    LOCK_SECONDS,
    STATE_FOLDER,
    DamagedIndex,
    Index,
    erase,
    locked,
    open_index,
)
from coli.decoding.saved_key import state_key
from coli.kernels.attention import PAGE_TOKENS
from coli.kernels.jit import Bytes
from coli.models.batch import Carried
from coli.progress import Progress

__all__ = ["SavedPrefixes", "state_key"]

DEFAULT_CAP = 10_000_000_000
RESERVE = 4_000_000_000  # of the disk stays free; of a small one, a tenth
_TOKEN = np.dtype("<u4")
_ROW_BYTES = 1024  # a page's share of the index
_BRIEFLY = 0.2  # seconds that a restored prompt waits for the lock, only to note the use


@dataclass
class _Restoring:
    pages: Sequence[Bytes]
    length: int
    carried: Carried = field(default_factory=dict)
    used: list[Link] = field(default_factory=list)
    bad: list[Link] = field(default_factory=list)


class SavedPrefixes:
    def __init__(
        self, home: Path, key: str, name: str, page_bytes: int, cap: int | None, progress: Progress
    ) -> None:
        """`key` is the `state_key`, and `name` is for `coli cache`. `cap` covers all models."""
        self._folder, self._page_bytes, self._progress = home / STATE_FOLDER, page_bytes, progress
        self._name = name.encode(errors="backslashreplace").decode()
        self._cap = DEFAULT_CAP if cap is None else cap
        self._root, self._carrying_root = (
            hashlib.sha256(repr((key, page_bytes, carries)).encode()).digest() for carries in (False, True)
        )
        self._noticed: set[str] = set()

    def save(
        self,
        tokens: Sequence[int],
        pages: Sequence[Bytes],
        carried: Mapping[str, NDArray[Any]] = MappingProxyType({}),
    ) -> None:
        """`pages` hold exactly those tokens, the last perhaps partly. Only what is missing is written."""
        if not len(tokens):
            return
        root = self._carrying_root if carried else self._root
        chain, packed = _chain(root, tokens), pack(carried) if carried else []
        if carried:
            chain[-1] = _snapshot(chain[-1])

        def attempt() -> None:
            with open_index(self._folder, create=True) as index:
                assert index
                self._save(index, root, chain, pages, packed)

        with self._forgiving(), locked(self._folder):
            try:
                attempt()
            except DamagedIndex:
                self._damaged()
                erase(self._folder)
                attempt()

    def _save(
        self, index: Index, root: bytes, chain: list[Link], pages: Sequence[Bytes], packed: list[memoryview]
    ) -> None:
        limit, last = self._limit(index), len(chain) - 1
        contents = [self._page_bytes + sum(map(len, packed)) * (depth == last) for depth in range(len(chain))]
        sizes = [link.file_size(content) for link, content in zip(chain, contents, strict=True)]
        costs = [aligned(size) + _ROW_BYTES for size in sizes]
        fitting = int(np.searchsorted(np.cumsum(costs), limit, "right"))
        if fitting <= last and limit < self._cap:
            self._cannot_save("the disk is nearly full")
        if packed and fitting <= last:
            fitting = 0  # a beginning is of no use without a snapshot
        kept, missing = chain[:fitting], []
        for depth, link in enumerate(kept):
            if index.size(link) is not None and self._file_size(link) == sizes[depth]:
                continue
            if packed:
                index.remove(link)  # a snapshot's size depends on the guesses before it
            else:
                if longer := self._longer(index, link):
                    kept[depth] = longer
                    continue
                if (shorter := index.before(link)) and link.tokens.startswith(shorter.tokens):
                    index.remove(shorter)
            index.add(link, root, self._name, depth, costs[depth])
            missing.append(depth)
        index.touch(kept)
        index.shrink_to(limit)
        index.commit()
        for done, depth in enumerate(missing):
            try:
                write_page(self._folder, chain[depth], pages[depth], packed * (depth == last))
            except OSError:
                for unwritten in missing[done:]:
                    index.remove(chain[unwritten])
                index.commit()
                raise

    def forget_snapshot(self, tokens: Sequence[int]) -> None:
        with self._forgiving(), locked(self._folder), open_index(self._folder) as index:
            if index:
                index.remove(_snapshot(_chain(self._carrying_root, tokens)[-1]))

    def _limit(self, index: Index) -> int:
        disk = shutil.disk_usage(self._folder)
        return max(0, min(self._cap, index.total() + disk.free - min(RESERVE, disk.total // 10)))

    def _longer(self, index: Index, link: Link) -> Link | None:
        """A saved page that begins with the link's tokens."""
        other = index.at_or_after(link)
        if other and other != link and other.tokens.startswith(link.tokens):
            if self._file_size(other) == other.file_size(self._page_bytes):
                return other
            index.remove(other)
        return None

    def _file_size(self, link: Link) -> int | None:
        with suppress(OSError):
            return link.path(self._folder).stat().st_size
        return None

    def restore(self, tokens: Sequence[int], pages: Sequence[Bytes], have: int) -> tuple[int, Carried]:
        """How many leading tokens `pages` hold afterwards, and the carried state there.

        They have room for all the tokens, and hold `have` of them. Full ones among these are never written.
        If nothing is gained, the result is `have` and no arrays: the caller's own are still the right ones.
        """
        found = _Restoring(pages, have)
        if have < len(tokens):
            with self._forgiving(saving=False), open_index(self._folder) as index:
                if index and index.has_model(self._carrying_root):
                    self._restore_snapshot(index, _chain(self._carrying_root, tokens), found)
                if index and not found.carried:
                    self._restore_pages(index, _chain(self._root, tokens), found)
        if found.used or found.bad:
            with self._forgiving(saving=False):
                self._note_use(found)
        return found.length, found.carried

    def pages_held(self, tokens: Sequence[int]) -> int:
        """How many leading tokens have whole pages here, on the way to any snapshot."""
        with self._forgiving(saving=False), open_index(self._folder) as index:
            if index:
                held = takewhile(lambda link: index.size(link), _chain(self._carrying_root, tokens))
                return min(len(tokens), PAGE_TOKENS * len(list(held)))
        return 0

    def _restore_pages(self, index: Index, chain: list[Link], found: _Restoring) -> None:
        for depth in range(found.length // PAGE_TOKENS, len(chain)):
            wanted = chain[depth]
            neighbours = filter(None, (index.at_or_after(wanted), index.before(wanted)))
            if not (best := max(neighbours, key=lambda link: _shared(link, wanted), default=None)):
                return
            length = depth * PAGE_TOKENS + _shared(best, wanted)
            if length <= found.length or self._load(index, best, depth, found) is None:
                return
            found.length, found.used = length, [*chain[:depth], best]
            if length % PAGE_TOKENS:
                return

    def _restore_snapshot(self, index: Index, chain: list[Link], found: _Restoring) -> None:
        """The latest whose pages are all whole. Snapshots are large, so no other is read."""
        loaded, reach = found.length // PAGE_TOKENS, len(chain)
        for depth in reversed(range(loaded, len(chain))):
            for link in _snapshots_within(index, chain[depth]):
                length = depth * PAGE_TOKENS + len(link.tokens) // _TOKEN.itemsize
                while loaded < depth <= reach and self._load(index, chain[loaded], loaded, found) is not None:
                    loaded += 1
                if loaded < depth:
                    reach = loaded
                elif length > found.length and (packed := self._load(index, link, depth, found)) is not None:
                    found.length, found.carried, found.used = length, unpack(packed), [*chain[:depth], link]
                    return

    def _load(self, index: Index, link: Link, depth: int, found: _Restoring) -> memoryview | None:
        """Fill a page, once its file is known to be right. Returns the carried bytes, or None if it isn't."""
        if (size := index.size(link)) is None:
            return None
        try:
            content = read_page(self._folder, link, size)
        except (Damaged, OSError) as error:
            if not isinstance(error, FileNotFoundError):  # it has just left, or has yet to be written
                self._damaged()
            found.bad.append(link)
            return None
        found.pages[depth][:] = np.frombuffer(content, np.uint8, self._page_bytes)
        return content[self._page_bytes :]

    def _note_use(self, found: _Restoring) -> None:
        with locked(self._folder, LOCK_SECONDS if found.bad else _BRIEFLY), open_index(self._folder) as index:
            if index:
                for link in found.bad:
                    try:  # another process may have written it since
                        read_page(self._folder, link, index.size(link) or 0)
                    except (Damaged, OSError):
                        index.remove(link)
                index.touch(found.used)

    @contextmanager
    def _forgiving(self, saving: bool = True) -> Iterator[None]:
        try:
            yield
        except DamagedIndex:
            self._damaged()
            with suppress(OSError, NotImplementedError), locked(self._folder):
                erase(self._folder)
        except (TimeoutError, MemoryError):
            pass
        except (OSError, NotImplementedError) as error:  # the latter: a file system without locks
            if saving:
                self._cannot_save(getattr(error, "strerror", None) or str(error))

    def _damaged(self) -> None:
        self._notice("damage", f"Some saved state in {self._folder} is damaged, so it is computed again.")

    def _cannot_save(self, cause: str) -> None:
        self._notice(
            "writing",
            f"Can't save attention state in {self._folder}: {cause}. Only the speed of later prompts is "
            "affected. COLI_HOME moves the folder, and --no-save-state ends this notice.",
        )

    def _notice(self, subject: str, message: str) -> None:
        if subject not in self._noticed:
            self._noticed.add(subject)
            self._progress.notice(message)


def _chain(root: bytes, tokens: Sequence[int]) -> list[Link]:
    ids, chain = np.array(tokens, _TOKEN), list[Link]()
    for start in range(0, len(ids), PAGE_TOKENS):
        chain.append(Link(chain[-1].digest if chain else root, ids[start : start + PAGE_TOKENS].tobytes()))
    return chain


def _snapshot(link: Link) -> Link:
    """Where the page is kept together with the carried state at its end."""
    return Link(hashlib.sha256(link.parent + b"carried").digest(), link.tokens)


def _snapshots_within(index: Index, page: Link) -> Iterator[Link]:
    """Those that end inside the page, the longest first."""
    parent, tokens = _snapshot(page)
    if index.at_or_after(Link(parent, b"")):
        links = (Link(parent, tokens[:stop]) for stop in range(len(tokens), 0, -_TOKEN.itemsize))
        yield from (link for link in links if index.size(link) is not None)


def _shared(one: Link, other: Link) -> int:
    """How many leading tokens they have in common."""
    pairs = enumerate(zip(one.tokens, other.tokens, strict=False))
    same = next((n for n, (a, b) in pairs if a != b), min(len(one.tokens), len(other.tokens)))
    return same // _TOKEN.itemsize
