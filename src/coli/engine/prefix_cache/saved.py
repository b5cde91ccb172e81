"""The KV cache on disk. Losing it costs only time, so it never stops a run.

Pages form chains: each is found and opened by a digest of the model and of all tokens up to its end. A page
serves only a prompt that has all its tokens: if a part of them could match, they could be guessed one by one.
A model with recurrent state has chains of its own, which can be entered only at the snapshots that end them.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import numpy as np

from coli.checkpoint.layout import aligned
from coli.compute.cpu.jit import Bytes
from coli.compute.cpu.paging import PAGE_TOKENS
from coli.engine.prefix_cache.files import (
    FRAME_BYTES,
    DamagedPage,
    Ids,
    PageKey,
    chain_of,
    path_of,
    read_page,
    write_page,
)
from coli.engine.prefix_cache.index import (
    LOCK_SECONDS,
    STATE_FOLDER,
    DamagedIndex,
    Index,
    erase,
    locked,
    open_index,
)
from coli.engine.prefix_cache.marks import Marks, Priority
from coli.models.batch import RecurrentState
from coli.utils.progress import Progress

DEFAULT_CAP = 10_000_000_000
RESERVE = 4_000_000_000  # of the disk stays free; of a small one, a tenth
_ROW_BYTES = 1024  # a page's share of the index
_BRIEFLY = 0.2  # seconds that a restored prompt waits for the lock, only to note the use
# Seconds by which a snapshot's last use is backdated. The least recently used are evicted first.
_AGES = {Priority.CURRENT: 0, Priority.NEW: 15 * 60, Priority.SPARE: 24 * 3600}


@dataclass
class _Restoring:
    pages: Sequence[Bytes]
    length: int
    recurrent: RecurrentState | None = None
    used: list[PageKey] = field(default_factory=list)
    bad: list[PageKey] = field(default_factory=list)


class SavedPrefixes:
    def __init__(
        self,
        home: Path,
        key: str,
        name: str,
        page_bytes: int,
        erase_others: Callable[[Bytes, range], None],
        cap: int | None,
        progress: Progress,
    ) -> None:
        """`key` is the `kv_key`, and `name` is for `coli cache`. `cap` covers all models."""
        self._folder, self._page_bytes, self._progress = home / STATE_FOLDER, page_bytes, progress
        self._erase_others = erase_others
        self._name = name.encode(errors="backslashreplace").decode()
        self._cap = DEFAULT_CAP if cap is None else cap
        self._root, self._recurrent_root = (
            hashlib.sha256(repr((key, page_bytes, recurs)).encode()).digest() for recurs in (False, True)
        )
        self._noticed: set[str] = set()

    def save(
        self,
        tokens: Ids,
        pages: Sequence[Bytes],
        recurrent: RecurrentState | None = None,
        prompt_end: int = 0,
        priority: Priority = Priority.CURRENT,
    ) -> None:
        """`pages` hold those tokens, the last perhaps partly. Only what is missing is written.

        Without `recurrent`, a prompt that has only the tokens before `prompt_end` gets all their pages too.
        """
        if not len(tokens):
            return
        root = self._root if recurrent is None else self._recurrent_root
        chain, packed = chain_of(root, tokens), [] if recurrent is None else [recurrent.data]
        if packed:
            chain[-1] = chain[-1].with_snapshot()
        elif prompt_end < len(tokens) and prompt_end % PAGE_TOKENS:
            chain.append(chain[prompt_end // PAGE_TOKENS].cut(prompt_end % PAGE_TOKENS))

        def attempt() -> None:
            with open_index(self._folder, create=True) as index:
                assert index
                self._save(index, root, chain, pages, packed, _AGES[priority])

        with self._forgiving(), locked(self._folder):
            try:
                attempt()
            except DamagedIndex:
                self._damaged()
                erase(self._folder)
                attempt()

    def _save(
        self,
        index: Index,
        root: bytes,
        chain: list[PageKey],
        pages: Sequence[Bytes],
        packed: list[memoryview],
        age: int,
    ) -> None:
        limit, last = self._limit(index), len(chain) - 1
        sizes = [FRAME_BYTES + self._page_bytes] * len(chain)
        sizes[last] += sum(map(len, packed))
        costs = [aligned(size) + _ROW_BYTES for size in sizes]
        fitting = int(np.searchsorted(np.cumsum(costs), limit, "right"))
        if fitting <= last and limit < self._cap:
            self._cannot_save("the disk is nearly full")
        if packed and fitting <= last:
            fitting = 0  # a beginning is of no use without a snapshot
        kept, missing = chain[:fitting], []
        for key, size, cost in zip(kept, sizes, costs, strict=False):
            if index.size(key.name) is not None and self._file_size(key) == size:
                continue
            index.remove(key.name)  # a snapshot's size depends on the draft tokens before it
            if not packed:  # ends that lie close together would let the tokens between them be guessed
                for shorter in _held(index, key.beginnings()):
                    if shorter not in kept:
                        index.remove(shorter.name)
            index.add(key.name, root, self._name, key.depth, cost)
            missing.append(key)
        index.touch((key.name for key in kept), age)
        index.shrink_to(limit)
        if missing and index.size(missing[-1].name) is None:  # all that fills the store is worth more
            while missing:
                index.remove(missing.pop().name)
        index.commit()
        for done, key in enumerate(missing):
            try:
                self._write(key, pages[key.depth], packed * (key == chain[last]))
            except OSError:
                for unwritten in missing[done:]:
                    index.remove(unwritten.name)
                index.commit()
                raise

    def _write(self, key: PageKey, page: Bytes, packed: list[memoryview]) -> None:
        self._erase_others(own := page.copy(), key.positions)
        write_page(self._folder, key, [own.data, *packed])

    def rank(self, tokens: Ids, needed: Marks, superseded: set[int]) -> None:
        """Change the priorities of the snapshots after so many of the tokens, as far as they are here."""
        chain = chain_of(self._recurrent_root, tokens)

        def snapshot_at(length: int) -> PageKey:
            depth, last = divmod(length - 1, PAGE_TOKENS)
            return chain[depth].cut(last + 1).with_snapshot()

        with self._forgiving(), locked(self._folder), open_index(self._folder) as index:
            if index:
                index.backdate((snapshot_at(length).name for length in superseded), _AGES[Priority.SPARE])
                for length in sorted(needed, reverse=True):  # the shorter serve more, so they leave later
                    end = snapshot_at(length)
                    index.touch((key.name for key in (*chain[: end.depth], end)), _AGES[needed[length]])

    def forget_snapshot(self, tokens: Ids) -> None:
        with self._forgiving(), locked(self._folder), open_index(self._folder) as index:
            if index:
                index.remove(chain_of(self._recurrent_root, tokens)[-1].with_snapshot().name)

    def _limit(self, index: Index) -> int:
        disk = shutil.disk_usage(self._folder)
        return max(0, min(self._cap, index.total() + disk.free - min(RESERVE, disk.total // 10)))

    def _file_size(self, key: PageKey) -> int | None:
        with suppress(OSError):
            return path_of(self._folder, key.name).stat().st_size
        return None

    def has_more(self, tokens: Ids, have: int) -> bool:
        """Whether the index has pages for more than `have` of the tokens. It reads no page."""
        with self._forgiving(saving=False), open_index(self._folder) as index:
            if index and index.has_model(self._recurrent_root):
                return any(_snapshots_beyond(index, chain_of(self._recurrent_root, tokens), have))
            if index:
                return any(_pages_beyond(index, chain_of(self._root, tokens), have))
        return False

    def restore(self, tokens: Ids, pages: Sequence[Bytes], have: int) -> tuple[int, RecurrentState | None]:
        """How many leading tokens `pages` hold afterwards, and the recurrent state there.

        They have room for all the tokens, and hold `have` of them. Full ones among these are never written.
        If nothing is gained, the result is `have` and no arrays: the caller's own are still the right ones.
        """
        found = _Restoring(pages, have)
        if have < len(tokens):
            with self._forgiving(saving=False), open_index(self._folder) as index:
                if index and index.has_model(self._recurrent_root):
                    self._restore_snapshot(index, chain_of(self._recurrent_root, tokens), found)
                elif index:
                    self._restore_pages(index, chain_of(self._root, tokens), found)
        if found.used or found.bad:
            with self._forgiving(saving=False):
                self._note_use(found)
        return found.length, found.recurrent

    def pages_held(self, tokens: Ids) -> int:
        """How many leading tokens have whole pages here, on the way to any snapshot."""
        with self._forgiving(saving=False), open_index(self._folder) as index:
            if index:
                return PAGE_TOKENS * _unbroken(index, chain_of(self._recurrent_root, tokens))
        return 0

    def _restore_pages(self, index: Index, chain: list[PageKey], found: _Restoring) -> None:
        for key in _pages_beyond(index, chain, found.length):
            if self._load(index, key, found) is None:
                return
            found.length, found.used = key.positions.stop, [*chain[: key.depth], key]

    def _restore_snapshot(self, index: Index, chain: list[PageKey], found: _Restoring) -> None:
        """The latest whose pages are all whole. Snapshots are large, so no other is read."""
        loaded, reach = found.length // PAGE_TOKENS, len(chain)
        for key in _snapshots_beyond(index, chain, found.length):
            while loaded < key.depth <= reach and self._load(index, chain[loaded], found) is not None:
                loaded += 1
            if loaded < key.depth:
                reach = loaded
            elif (packed := self._load(index, key, found)) is not None:
                found.length, found.recurrent = key.positions.stop, np.array(packed, np.uint8)
                found.used = [*chain[: key.depth], key]
                return

    def _load(self, index: Index, key: PageKey, found: _Restoring) -> memoryview | None:
        """Fill a page if its file is sound, and return the bytes after the page."""
        if (size := index.size(key.name)) is None:
            return None
        try:
            content = read_page(self._folder, key, size)
        except (DamagedPage, OSError) as error:
            if not isinstance(error, FileNotFoundError):  # it has just left, or has yet to be written
                self._damaged()
            found.bad.append(key)
            return None
        found.pages[key.depth][:] = np.frombuffer(content, np.uint8, self._page_bytes)
        return content[self._page_bytes :]

    def _note_use(self, found: _Restoring) -> None:
        with locked(self._folder, LOCK_SECONDS if found.bad else _BRIEFLY), open_index(self._folder) as index:
            if index:
                for key in found.bad:
                    try:  # another process may have written it since
                        read_page(self._folder, key, index.size(key.name) or 0)
                    except (DamagedPage, OSError):
                        index.remove(key.name)
                index.touch(key.name for key in found.used)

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
        self._notice("damage", f"Some saved KV cache in {self._folder} is damaged, so it is computed again.")

    def _cannot_save(self, cause: str) -> None:
        self._notice(
            "writing",
            f"Can't save the KV cache in {self._folder}: {cause}. Only the speed of later prompts is "
            "affected. COLI_HOME moves the folder, and --no-save-state ends this notice.",
        )

    def _notice(self, subject: str, message: str) -> None:
        if subject not in self._noticed:
            self._noticed.add(subject)
            self._progress.notice(message)


def _held(index: Index, keys: Iterator[PageKey]) -> Iterator[PageKey]:
    return (key for key in keys if index.size(key.name) is not None)


def _unbroken(index: Index, chain: list[PageKey]) -> int:
    """How many of its first pages are there."""
    return len(list(takewhile(lambda key: index.size(key.name), chain)))


def _pages_beyond(index: Index, chain: list[PageKey], have: int) -> Iterator[PageKey]:
    """Those that go on from `have` tokens, in order. The last may hold a beginning of the chain's page."""
    for page in chain[have // PAGE_TOKENS :]:
        longest = next(_held(index, page.beginnings()), None)
        if longest and longest.positions.stop > have:
            yield longest
        if longest != page:
            return


def _snapshots_beyond(index: Index, chain: list[PageKey], have: int) -> Iterator[PageKey]:
    """Those after `have` tokens that saved pages lead to, the latest first."""
    rest = chain[have // PAGE_TOKENS :]
    for page in reversed(rest[: _unbroken(index, rest) + 1]):
        ends = takewhile(lambda key: key.positions.stop > have, page.with_snapshot().beginnings())
        yield from _held(index, ends)
