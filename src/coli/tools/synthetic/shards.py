"""Writing a folder of safetensors shards, so that it can resume and is no model until it is whole."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from coli.checkpoint.safetensors import ITEM_BYTES, Entry, encode_header
from coli.checkpoint.sidecars import CONFIG
from coli.utils.errors import ColiError
from coli.utils.files import atomic_file, require_space, scratch_name, write_atomically, writing
from coli.utils.progress import Advance, Progress

LARGEST_SHARD_BYTES = 5 * 10**9
UNFINISHED = "config.unfinished.json"  # the config, until everything else is there
FEWER_LAYERS = "keep fewer --layers"
_LOCK = ".coli-synth.lock"
_NOT_WORK = {_LOCK, scratch_name(UNFINISHED), ".DS_Store", "lost+found"}
_CACHED_BYTES = 1 << 26  # then the drive starts on them, and doesn't idle until the page cache is full


class ShardTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[bytes]]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class SyntheticShard:
    def __init__(self, tensors: Iterable[ShardTensor]) -> None:
        # The order of the safetensors library: the widest types first, then by type and name.
        self.tensors = sorted(
            tensors, key=lambda tensor: (-ITEM_BYTES[tensor.dtype], tensor.dtype, tensor.name)
        )
        entries, end = [], 0
        for tensor in self.tensors:
            entries.append((tensor.name, Entry(tensor.dtype, tensor.shape, end, end + tensor.size)))
            end += tensor.size
        self.header = encode_header(entries, 8)
        self.size = len(self.header) + end

    def write(self, path: Path, advance: Advance) -> None:
        pieces = (piece for tensor in self.tensors for piece in tensor.pieces())
        write_pieces(path, chain([self.header], pieces), advance)


def write_pieces(path: Path, pieces: Iterable[bytes], advance: Advance) -> None:
    released = 0
    with atomic_file(path) as out:
        for piece in pieces:
            advance(out.write(piece))
            if out.tell() - released >= _CACHED_BYTES and sys.platform == "linux":
                os.posix_fadvise(out.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                released = out.tell()


def sharded(groups: list[list[ShardTensor]]) -> list[SyntheticShard]:
    """Keeps each group in one shard. Even a tiny model gets several shards, like those it stands for."""
    sizes = [sum(tensor.size for tensor in group) for group in groups]
    limit = room = min(LARGEST_SHARD_BYTES, sum(sizes) // 3)
    shards: list[list[ShardTensor]] = [[]]
    for group, size in zip(groups, sizes, strict=True):
        if size > room and shards[-1]:
            shards.append([])
            room = limit
        shards[-1] += group
        room -= size
    return list(map(SyntheticShard, shards))


def write_folder(
    folder: Path, shards: Mapping[str, SyntheticShard], small: Mapping[str, bytes], progress: Progress
) -> int:
    """Write what is missing, and return how many files that was. The config tells one model from another."""

    def is_own(names: set[str]) -> bool:
        return {(folder / name).read_bytes() for name in names & {CONFIG, UNFINISHED}} == {small[CONFIG]}

    with claimed(folder, is_own):
        return _complete(folder, shards, small, progress)


@contextmanager
def claimed(folder: Path, is_own: Callable[[set[str]], bool]) -> Iterator[None]:
    """Lock a folder that is new or empty, or whose files, by those names, are an earlier try's."""

    def require_own() -> None:
        if folder.exists() and not folder.is_dir():
            raise ColiError(f"{folder} is a file. Give a new or empty folder.")
        names = {path.name for path in folder.iterdir()} - _NOT_WORK if folder.exists() else set()
        if names and not is_own(names):
            raise ColiError(
                f"{folder} already holds other files, or another model. Give a new or empty folder."
            )

    with writing(folder):
        require_own()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder / _LOCK, timeout=0):
                require_own()
                yield
        except Timeout as error:
            raise ColiError(f"Another process is writing {folder}. Wait until it has finished.") from error


def _complete(
    folder: Path, shards: Mapping[str, SyntheticShard], small: Mapping[str, bytes], progress: Progress
) -> int:
    missing = [name for name in small if not (folder / name).exists()]
    to_write = {
        folder / name: shard
        for name, shard in shards.items()
        if not (folder / name).exists() or (folder / name).stat().st_size != shard.size
    }
    if not missing and not to_write:
        return 0
    if (folder / CONFIG).exists():
        (folder / CONFIG).replace(folder / UNFINISHED)
    for path in to_write:
        path.with_name(scratch_name(path.name)).unlink(missing_ok=True)  # its space counts as free
    total = sum(shard.size for shard in to_write.values())
    needed = total + sum(len(small[name]) for name in missing)
    require_space(folder, needed, "The synthetic model", FEWER_LAYERS)
    write_atomically(folder / UNFINISHED, small[CONFIG])
    with progress.task("Writing random weights", total) as advance:
        for path, shard in to_write.items():
            shard.write(path, advance)
    for name in missing:
        if name != CONFIG:
            (folder / name).parent.mkdir(exist_ok=True)
            write_atomically(folder / name, small[name])
    (folder / UNFINISHED).replace(folder / CONFIG)
    return len(to_write) + len(missing)
