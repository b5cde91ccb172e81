"""Opening a model's mirrors: each is checked against the primary, and all the drives are measured."""

import random
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from pathlib import Path

from coli.checkpoint.container.container import Container, Manifest
from coli.checkpoint.gguf.store import GgufStore
from coli.checkpoint.layout import ALIGNMENT, MANIFEST
from coli.checkpoint.safetensors import read_at
from coli.checkpoint.store import Extent, Store
from coli.memory.arena import allocate
from coli.memory.direct import UncachedFile
from coli.memory.drives import read_speed
from coli.memory.mirrors.copies import Copy, Mirror, MirroredSpan, Mirrors, PlainMirror, StagedMirror
from coli.memory.mirrors.index import INDEX, RECORDS, MirrorIndex, mend_command, record_file, size_of
from coli.memory.mirrors.watchdog import Heartbeat, WatchedThread
from coli.utils.errors import ColiError
from coli.utils.files import stamp_of, unreadable
from coli.utils.progress import Progress

MEASURE_SECONDS = 0.25
WAKING_SECONDS = 30.0  # a disk that sleeps must spin up
_MEASURED_READ, _MEASURED_FILES = 4 << 20, 200
_SAMPLES_OF_A_FILE, _SAMPLED_RECORDS = 3, 32
_LONGEST_HEADER = 4 << 20
_WEIGHTS = "*.safetensors", "*.gguf", f"{RECORDS}/?/*"


def open_mirrors(
    store: Store, folders: Sequence[str | Path], weights: Sequence[float] | None, progress: Progress
) -> Mirrors:
    """It only reads. `weights`, the primary's first, stand in for measured speeds."""
    if weights and len(weights) != 1 + len(folders):
        raise ColiError(
            f"--disk-weights needs {1 + len(folders)} number{'s' * bool(folders)}, not {len(weights)}. "
            "Give one for the model's own drive, and then one for each folder in --mirror."
        )
    mirrors = Mirrors(Copy(store.expert_files[0].parent, store.stamps), progress=progress)
    answered: list[Path] = []
    for number, folder in enumerate((Path(folder).absolute() for folder in folders), 1):
        try:
            mirror = WatchedThread(
                partial(_open, store, folder, answered.copy(), progress), WAKING_SECONDS
            ).result()
            answered.append(folder)
            if mirror:
                mirror.weight = weights[number] if weights else 1
                mirrors.others.append(mirror)
            else:
                progress.notice(
                    f"The mirror {folder} is absent or holds no weights, so it is left out, which costs only "
                    "speed. Check its drive and its path."
                )
        except OSError as error:
            _leave_out(folder, error, progress)
    if weights:
        mirrors.primary.weight = weights[0]
    elif mirrors.others:
        _measure(store, mirrors)
    if mirrors.others:
        _count_held(store, mirrors)
    return mirrors


def own_folders(store: Store) -> set[Path]:
    return {store.folder, store.expert_files[0].parent}


def _wake(folder: Path) -> None:
    """Past the page cache, which may answer for a dead drive."""
    with suppress(OSError):  # an error is an answer, and opening the mirror will tell of it
        if path := next(chain.from_iterable(map(folder.glob, _WEIGHTS)), None):
            with closing(UncachedFile(path)) as file:
                file.read_into(allocate(ALIGNMENT, huge=False), 0)


def _require_distinct(store: Store, folder: Path, others: list[Path]) -> None:
    if any(same_folder(folder, own) for own in own_folders(store)):
        raise ColiError(f"The mirror {folder} is the model's own folder. Give a copy on another drive.")
    if any(same_folder(folder, other) for other in others):
        raise ColiError(f"The mirror {folder} is given twice. Name each once.")


def same_folder(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return one == other


def _leave_out(folder: Path, error: OSError, progress: Progress) -> None:
    progress.notice(
        f"The mirror {folder} can't be read ({error.strerror}), so it is left out. Check its drive."
    )


def _open(
    store: Store, folder: Path, others: list[Path], progress: Progress, beat: Heartbeat
) -> Mirror | None:
    _wake(folder)
    beat()
    _require_distinct(store, folder, others)
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise ColiError(f"The mirror {folder} is a file. Give the folder that holds the copy.")
    if (folder / INDEX).exists():
        return _open_staged(store, folder, progress, beat)
    return open_plain(store, folder, beat)


def open_plain(store: Store, folder: Path, beat: Heartbeat = lambda: None) -> PlainMirror | None:
    """None for a folder without weights, such as the mount point of a drive that is unplugged."""

    def stale(cause: str) -> ColiError:
        own = store.expert_files[0].parent
        return ColiError(f"The mirror {folder} is no copy of {own}: {cause}. {PlainMirror.remedy}")

    stamps = {path: stamp_of(folder / path.name) for path in store.files if (folder / path.name).exists()}
    if not stamps:
        if any(folder.glob("*.safetensors")):
            raise stale("it holds another model's files")
        if any(folder.glob("*.gguf")):
            raise stale(f"none of its files is named {store.files[0].name}")
        return None
    if isinstance(store, Container) and (folder / MANIFEST).exists():
        try:
            theirs, ours = Manifest.read(folder / MANIFEST), store.manifest
        except ColiError as error:
            raise stale(f"its {MANIFEST} can't be read") from error
        if theirs.revision != ours.revision:
            raise stale("it is another model or revision")
        if any(theirs.checksums.get(path.name) != ours.checksums.get(path.name) for path in stamps):
            raise stale("it has another precision, or other weights")
    for path, (size, _) in stamps.items():
        beat()
        if size != (own := path.stat().st_size):
            cause = "was cut off, or is another model's" if size < own else "is another model's"
            raise stale(f"{path.name} has {size:,} bytes and not {own:,}, so it {cause}")
        with path.open("rb", buffering=0) as original, (folder / path.name).open("rb", buffering=0) as copy:
            samples = [*_telling_bytes(store, path), *((start, ALIGNMENT) for start in _sample_starts(size))]
            for sample in samples:
                beat()
                if read_at(original, *sample) != read_at(copy, *sample):
                    raise stale(f"{path.name} has other bytes")
    return PlainMirror(folder, stamps, whole=len(stamps) == len(store.files))


def _telling_bytes(store: Store, path: Path) -> list[tuple[int, int]]:
    """The starts and sizes of what tells that file from another model's."""
    if isinstance(store, GgufStore):
        return [(0, _LONGEST_HEADER), *((e.start, e.size) for e in store.samples if e.path == path)]
    with path.open("rb", buffering=0) as file:
        return [(0, min(8 + int.from_bytes(file.read(8), "little"), _LONGEST_HEADER))]


def _sample_starts(size: int) -> list[int]:
    """The end is among them: a copy that reserved its space and was stopped has zeros there."""
    last = max(0, size - ALIGNMENT)
    return [last * number // _SAMPLES_OF_A_FILE for number in range(1, _SAMPLES_OF_A_FILE + 1)]


def _open_staged(store: Store, folder: Path, progress: Progress, beat: Heartbeat) -> StagedMirror | None:
    index, remedy = MirrorIndex.read(folder, store), f"Run `{mend_command(store, folder)}`, which mends it."
    if changed := index.changed_files(store):
        raise ColiError(f"{changed[0]} has changed since the mirror {folder} was written. {remedy}")
    paths = {path.name: path for path in store.files}
    spans, missing = defaultdict[Path, list[MirroredSpan]](list), 0
    step = max(1, len(index.checksums) // _SAMPLED_RECORDS)
    for number, (ranges, checksum) in enumerate(index.checksums.items()):
        beat()
        name, offset = record_file(checksum), 0
        try:
            if (stamp := stamp_of(folder / name))[0] != size_of(ranges):
                raise ColiError(f"{folder / name} was cut off or changed, so the mirror is stale. {remedy}")
            if ranges and number % step == 0:
                with paths[ranges[0].file].open("rb") as original, (folder / name).open("rb") as copy:
                    if not copy.read(ALIGNMENT).startswith(read_at(original, ranges[0].start, ALIGNMENT)):
                        raise ColiError(f"{folder / name} has other bytes than the model. {remedy}")
        except FileNotFoundError:  # `coli mirror` may be dropping it at this moment
            missing += 1
            continue
        for file, start, size in ranges:
            span = MirroredSpan(start, start + size, name, offset)
            watched = paths[file] in store.stamps
            spans[paths[file]].append(span._replace(stamp=stamp, checksum=checksum) if watched else span)
            offset += size
    if missing and spans:
        progress.notice(f"The mirror {folder} lacks {missing:,} of its files. {remedy}")
    return StagedMirror(folder, spans, remedy) if spans else None


def _measure(store: Store, mirrors: Mirrors) -> None:
    """All at once, so that folders on one device or one bus share its speed, as they will in use."""

    def speed(files: list[Path], _beat: Heartbeat) -> float:
        some = random.sample(files, min(len(files), _MEASURED_FILES))
        return max(1.0, read_speed(some, size, MEASURE_SECONDS))

    size = min(_MEASURED_READ, max(record.size for record in store.layout.streamable))
    files = {mirrors.primary: store.expert_files} | {mirror: mirror.files for mirror in mirrors.others}
    trials = {copy: WatchedThread(partial(speed, its), WAKING_SECONDS) for copy, its in files.items()}
    speeds = dict[Copy, float]()
    for copy, trial in trials.items():
        try:
            speeds[copy] = trial.result()
        except OSError as error:
            if isinstance(copy, Mirror):
                _leave_out(copy.folder, error, mirrors.progress)
                mirrors.others.remove(copy)
            elif not isinstance(error, TimeoutError):
                raise unreadable(Path(error.filename or store.folder), error, store.remedy) from error
    if mirrors.primary in speeds:  # if not, all weigh the same, and its stalled reads go to the mirrors
        for copy, found in speeds.items():
            copy.speed = copy.weight = found


def _count_held(store: Store, mirrors: Mirrors) -> None:
    def holds(mirror: Mirror, extents: list[Extent]) -> bool:
        return all(mirror.locate(extent.path, extent.start, extent.size) for extent in extents)

    records = store.layout.streamable
    anywhere: set[int] = set()
    for mirror in mirrors.others:
        held = [n for n, r in enumerate(records) if mirror.whole or holds(mirror, store.stored(r).extents)]
        mirror.share = len(held) / len(records)
        anywhere.update(held)
    mirrors.share = len(anywhere) / len(records)
