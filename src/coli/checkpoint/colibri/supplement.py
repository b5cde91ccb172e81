"""What colibri's GLM containers lack, fetched from the source repository into coli's own folder."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock

from coli.checkpoint.colibri.container import ColibriFiles, stored_bytes
from coli.checkpoint.colibri.packed import SCALES
from coli.checkpoint.hf.checkpoint import Checkpoint
from coli.checkpoint.safetensors import Entry, encode_header
from coli.checkpoint.sidecars import CONFIG
from coli.checkpoint.weight_spec import DRAFT_INDEXER, INDEXER, Role, TensorSpec, WeightSpec
from coli.utils.errors import ColiError
from coli.utils.files import read_json, require_space, write_atomically
from coli.utils.progress import Advance, Progress

if TYPE_CHECKING:
    from coli.checkpoint.hf.hub import Repository

SOURCES = "zai-org/GLM-5.2-FP8", "zai-org/GLM-5.3"  # their shapes are the same
TEMPLATE, INDEXER_FILE, NORM_FILE = "chat_template.jinja", "indexer.safetensors", "norm.safetensors"
_VERSION = 1


class Supplement(NamedTuple):
    indexer: Path | None = None
    template: Path | None = None


def supplement_folder(home: Path, source: str = SOURCES[0]) -> Path:
    return home / f"supplements-v{_VERSION}" / source.replace("/", "--")


class Release:
    """What is kept of one source repository. Unless `online`, what is missing stays so."""

    def __init__(
        self,
        source: str,
        home: Path,
        spec_of: Callable[[dict[str, Any]], WeightSpec],
        progress: Progress,
        online: bool,
    ) -> None:
        self.source, self._folder = source, supplement_folder(home, source)
        self._spec_of, self._progress, self._online = spec_of, progress, online

    @cached_property
    def spec(self) -> WeightSpec:
        return self._spec_of(read_json(self._copied(CONFIG)))

    def template(self) -> Path:
        return self._copied(TEMPLATE)

    def distance(self, files: ColibriFiles) -> float:
        """Between its final norm and a container's, which is never quantised: 0 for this very model."""
        norm, path = self.spec.outer["norm"], self._folder / INDEXER_FILE
        if not self._has_indexer and not (path := self._folder / NORM_FILE).exists():
            values = self._checkpoint.read(norm, norm.rows)
            write_atomically(path, _file([(norm.name, values)]))
        ours, theirs = (
            np.frombuffer(stored_bytes(each, norm.name), np.float32)
            for each in (path, files.found[norm.name].extent.path)
        )
        return float(abs(ours - theirs).sum())

    def indexer(self) -> Path:
        path = self._folder / INDEXER_FILE
        if self._has_indexer:
            return path
        checkpoint, spec = self._checkpoint, self.spec
        with FileLock(self._folder / ".lock"):
            if not _is_intact(path):  # or another process has fetched it meanwhile
                tensors = [*spec.optional(INDEXER), *spec.optional(DRAFT_INDEXER), spec.outer["norm"]]
                weights = sum(len(tensor.rows) * tensor.shape[-1] for tensor in tensors)
                require_space(self._folder, weights, "The indexer", "set COLI_HOME to another drive")
                with self._progress.task(f"Fetching the indexer from {self.source}", weights) as advance:
                    content = _file(_packed(checkpoint, tensors, advance))
                write_atomically(path.with_suffix(".xxh3"), xxhash.xxh3_64_hexdigest(content).encode())
                write_atomically(path, content)
        return path

    @cached_property
    def _has_indexer(self) -> bool:
        return _is_intact(self._folder / INDEXER_FILE)

    def _copied(self, name: str) -> Path:
        if not (path := self._folder / name).exists():
            write_atomically(path, (self._repository.folder / name).read_bytes())
        return path

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint.on_hub(self._repository)

    @cached_property
    def _repository(self) -> "Repository":
        from coli.checkpoint.hf.hub import Repository  # slow to import, and seldom needed

        if not self._online:
            raise ColiError(f"{self.source} has not been fetched.")
        repository = Repository(self.source, progress=self._progress, long_waits=False)
        self._folder.mkdir(parents=True, exist_ok=True)
        return repository


def supplement(
    files: ColibriFiles,
    spec: WeightSpec,
    releases: Iterable[Release],
    agrees: Callable[[Path], bool],
    progress: Progress,
) -> Supplement:
    """From the release whose weights are nearest. A failure costs only a notice.

    `agrees` tells whether a release's template could be the container's, which decides between equals.
    """
    found, template = [], None
    try:
        for release in (each for each in releases if each.spec.layers == spec.layers):
            found.append(((release.distance(files), not agrees(release.template())), release))
            if found[-1][0] == (0, False):
                break
        if not found:
            return Supplement()
        (distance, _), release = min(found, key=itemgetter(0))
        template = release.template()
        indexer = release.indexer() if INDEXER in files.spec.omitted else None
    except (ColiError, OSError) as error:
        progress.notice(f"What this container lacks can't be fetched now: {error}")
        return Supplement(None, template)
    if indexer and distance:
        progress.notice(
            f"The indexer comes from {release.source}, but these weights differ from that model's. "
            "If answers get worse in long contexts, try --no-dsa."
        )
    return Supplement(indexer, template)


def _is_intact(path: Path) -> bool:
    if not (path.exists() and (checksum := path.with_suffix(".xxh3")).exists()):
        return False
    with path.open("rb") as file:
        return checksum.read_bytes() == hashlib.file_digest(file, xxhash.xxh3_64).hexdigest().encode()


def _packed(source: Checkpoint, tensors: list[TensorSpec], advance: Advance) -> Iterator[tuple[str, Any]]:
    """As colibri would store them: matrices as int8 with a scale for each row."""
    for tensor in tensors:
        values = source.read(tensor, tensor.rows)
        if tensor.role is Role.VECTOR:
            yield tensor.name, values
        else:
            scales = np.maximum(abs(values).max(axis=1, keepdims=True) / 127, 1e-8)
            yield tensor.name, np.rint(values / scales).astype(np.int8)
            yield tensor.name + SCALES, scales
        advance(values.size)


def _file(arrays: Iterable[tuple[str, Any]]) -> bytes:
    entries, content = [], bytearray()
    for name, array in arrays:
        dtype = "F32" if array.itemsize == 4 else "U8"
        entries.append((name, Entry(dtype, (array.size,), len(content), len(content) + array.nbytes)))
        content += array.tobytes()
    return encode_header(entries, 8) + content
