"""Which KV pages are on disk, how large, and when last used.

It knows pages by their files' names alone, and only says where to look: whatever happens to it, no page
passes for another. A row is committed before its file is written and deleted after its file, so a kill leaves
no file that isn't counted.
"""

import os
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from coli.engine.prefix_cache.files import FORMAT_VERSION, PAGES, SCRATCH, path_of
from coli.utils.progress import Progress

STATE_FOLDER = f"state-v{FORMAT_VERSION}"
INDEX = "index.sqlite"
LOCK_SECONDS = 10.0
_PAGE = re.compile("[0-9a-f]{38}")

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE models (root BLOB PRIMARY KEY, name TEXT NOT NULL, bytes INT NOT NULL CHECK (bytes >= 0));
CREATE TABLE pages (
    file BLOB PRIMARY KEY, root BLOB NOT NULL, depth INT NOT NULL, bytes INT NOT NULL, used INT NOT NULL
);
CREATE INDEX leaving ON pages (used, depth DESC);
CREATE TRIGGER added AFTER INSERT ON pages BEGIN
    UPDATE models SET bytes = bytes + new.bytes WHERE root = new.root;
END;
CREATE TRIGGER removed AFTER DELETE ON pages BEGIN
    UPDATE models SET bytes = bytes - old.bytes WHERE root = old.root;
    DELETE FROM models WHERE root = old.root AND bytes = 0;
END;
PRAGMA user_version = 2;
COMMIT;
"""
_CIRCUMSTANCES = (
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_NOMEM, sqlite3.SQLITE_FULL),
    *(sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM),
)


class DamagedIndex(Exception):
    pass


class SavedModel(NamedTuple):
    name: str
    bytes: int
    used: float  # seconds since the epoch


@contextmanager
def locked(folder: Path, seconds: float = LOCK_SECONDS) -> Iterator[None]:
    """Whoever changes the store holds this. Raises `TimeoutError` if another process keeps it."""
    from filelock import FileLock

    folder.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(folder / "lock", mode=0o600).acquire(seconds, poll_interval=0.005):
        yield


def erase(folder: Path) -> None:
    """With the lock held. The index goes first, since a new one begins by removing what pages are left."""
    for name in (INDEX, f"{INDEX}-journal"):
        (folder / name).unlink(missing_ok=True)
    for path in page_files(folder):
        path.unlink(missing_ok=True)
    for group in _groups(folder):
        with suppress(OSError):
            group.rmdir()


def erase_format_1(home: Path, progress: Progress) -> None:
    """Its files hold prompts' tokens, and its KV cache is for arithmetic that no later coli has."""
    folder = home / "state-v1"
    try:
        if folder.is_dir():
            with locked(folder):
                erase(folder)
            with suppress(OSError):  # files that aren't coli's stay
                (folder / "lock").unlink(missing_ok=True)
                if (folder / PAGES).exists():
                    (folder / PAGES).rmdir()
                folder.rmdir()
    except (OSError, NotImplementedError) as error:  # the latter: a file system without locks
        if any(map(os.path.exists, [folder / INDEX, *folder.glob(f"{PAGES}/*/*")])):
            cause = getattr(error, "strerror", None) or error
            progress.notice(f"Can't remove {folder} ({cause}). It holds earlier prompts, so delete it.")


def page_files(folder: Path) -> list[Path]:
    """By a scan, without the index."""
    files = [path for group in _groups(folder) for path in group.iterdir() if _PAGE.fullmatch(path.name)]
    return [*files, folder / PAGES / SCRATCH]


def _groups(folder: Path) -> list[Path]:
    return [
        path for path in folder.glob(f"{PAGES}/[0-9a-f][0-9a-f]") if path.is_dir() and not path.is_symlink()
    ]


@contextmanager
def open_index(folder: Path, create: bool = False) -> Iterator["Index | None"]:
    """None if nothing is saved. Raises `OSError` or `DamagedIndex`. To create, hold the lock.

    Every use connects anew, so that any thread may call, and the store can be cleared under a running engine.
    """
    path = folder / INDEX
    if create and not (path.exists() and path.stat().st_size):
        erase(folder)
        path.touch(0o600)
    if not path.exists():
        yield None
        return
    address = f"{path.absolute().as_uri()}?mode=rw"
    try:
        with closing(sqlite3.connect(address, timeout=LOCK_SECONDS, uri=True)) as db:
            db.execute("PRAGMA synchronous = OFF")  # safe against a kill; a power cut may cost the pages
            ready = db.execute("PRAGMA user_version").fetchone()[0]
            if create and not ready:
                db.executescript(_SCHEMA)
            yield Index(db, folder) if create or ready else None
            db.commit()
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        writable = os.access(path, os.W_OK) and os.access(folder, os.W_OK)
        if code in _CIRCUMSTANCES or (code == sqlite3.SQLITE_READONLY and not writable):
            raise OSError(str(error)) from error
        raise DamagedIndex from error
    except (TypeError, ValueError, OverflowError) as error:  # a flipped bit can change a value's type
        raise DamagedIndex from error


class Index:
    def __init__(self, db: sqlite3.Connection, folder: Path) -> None:
        self._db, self._folder = db, folder

    def has_model(self, root: bytes) -> bool:
        return bool(self._db.execute("SELECT 1 FROM models WHERE root = ?", (root,)).fetchone())

    def size(self, file: bytes) -> int | None:
        row = self._db.execute("SELECT bytes FROM pages WHERE file = ?", (file,)).fetchone()
        return int(row[0]) if row else None

    def add(self, file: bytes, root: bytes, name: str, depth: int, size: int) -> None:
        self._db.execute("INSERT OR IGNORE INTO models VALUES (?, ?, 0)", (root, name))
        self._db.execute("INSERT OR IGNORE INTO pages VALUES (?, ?, ?, ?, 0)", (file, root, depth, size))

    def touch(self, chain: Iterable[bytes], age: int = 0) -> None:
        """A chain gets one date, the latest even if the clock went back, so that its tail leaves first.

        With an `age` in seconds, it counts as used so long ago, unless it was used since.
        """
        self._date("max", chain, age)

    def backdate(self, files: Iterable[bytes], age: int) -> None:
        """They count as unused for so many seconds at least."""
        self._date("min", files, age)

    def _date(self, choice: Literal["min", "max"], files: Iterable[bytes], age: int) -> None:
        (latest,) = self._db.execute("SELECT max(used) FROM pages").fetchone()
        date = max(time.time_ns(), (latest or 0) + 1) - age * 10**9
        update = f"UPDATE pages SET used = {choice}(used, ?) WHERE file = ?"
        self._db.executemany(update, ((date, file) for file in files))

    def remove(self, file: bytes) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            path_of(self._folder, b"" + file).unlink()
        self._db.execute("DELETE FROM pages WHERE file = ?", (file,))

    def remove_model(self, name: str) -> None:
        query = "SELECT file FROM pages JOIN models USING (root) WHERE name = ?"
        for (file,) in self._db.execute(query, (name,)).fetchall():
            self.remove(file)

    def total(self) -> int:
        return int(self._db.execute("SELECT total(bytes) FROM models").fetchone()[0])

    def shrink_to(self, limit: int) -> None:
        while (total := self.total()) > limit:
            query = "SELECT file FROM pages ORDER BY used, depth DESC LIMIT 1"
            if row := self._db.execute(query).fetchone():
                self.remove(row[0])
            if self.total() >= total:
                raise DamagedIndex

    def commit(self) -> None:
        self._db.commit()

    def models(self) -> list[SavedModel]:
        """A date may be backdated, so a model counts as used when its newest file was written, at least."""
        rows = self._db.execute(
            "SELECT name, sum(pages.bytes), max(used), max(pages.rowid) "
            "FROM pages JOIN models USING (root) GROUP BY name"
        )
        return [
            SavedModel(str(name), int(size), max(used / 1e9, self._written(newest)))
            for name, size, used, newest in rows.fetchall()
        ]

    def _written(self, row: int) -> float:
        for (file,) in self._db.execute("SELECT file FROM pages WHERE rowid = ?", (row,)):
            with suppress(OSError):
                return path_of(self._folder, b"" + file).stat().st_mtime
        return 0
