"""What colibri's GLM-5.2 containers lack, fetched from the source repository into coli's own folder."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock

from coli.checkpoint.colibri import ColibriFiles, stored_bytes
from coli.checkpoint.files import read_json, require_space, write_atomically
from coli.checkpoint.packed import SCALES
from coli.checkpoint.published import CONFIG, Checkpoint
from coli.checkpoint.safetensors import Entry, encode_header
from coli.checkpoint.table import DRAFT_INDEXER, INDEXER, Role, Table, Tensor
from coli.errors import ColiError
from coli.progress import Advance, Progress

SOURCE = "zai-org/GLM-5.2-FP8"
TEMPLATE, INDEXER_FILE = "chat_template.jinja", "indexer.safetensors"
_VERSION = 1


class Supplement(NamedTuple):
    indexer: Path | None = None
    template: Path | None = None


def supplement_folder(home: Path) -> Path:
    return home / f"supplements-v{_VERSION}" / SOURCE.replace("/", "--")


def supplement(
    files: ColibriFiles,
    table: Table,
    table_of: Callable[[dict[str, Any]], Table],
    home: Path,
    progress: Progress,
) -> Supplement:
    """What is there or can be fetched for a model with this table. A failure costs only a notice."""
    if not table.optional(INDEXER):
        return Supplement()
    folder, needs_indexer = supplement_folder(home), INDEXER in files.table.omitted
    indexer, template = folder / INDEXER_FILE, folder / TEMPLATE

    def fits() -> bool:
        return (folder / CONFIG).exists() and table_of(read_json(folder / CONFIG)).layers == table.layers

    try:
        if needs_indexer and indexer.exists() and not _is_intact(indexer):
            indexer.unlink()
        complete = template.exists() and (indexer.exists() or not needs_indexer)
        if not (folder / CONFIG).exists() or (not complete and fits()):
            _fetch(folder, table, needs_indexer, table_of, progress)
        if not fits():
            return Supplement()
    except (ColiError, OSError) as error:
        progress.notice(f"What this container lacks can't be fetched from {SOURCE} now: {error}")
        return Supplement(None, template if template.exists() else None)
    norm = table.outer["norm"].name
    if needs_indexer and stored_bytes(files.found[norm].extent.path, norm) != stored_bytes(indexer, norm):
        progress.notice(
            f"The indexer comes from {SOURCE}, but these weights differ from that model's. "
            "If answers get worse in long contexts, try --no-dsa."
        )
    return Supplement(indexer if needs_indexer else None, template)


def _is_intact(path: Path) -> bool:
    checksum = path.with_suffix(".xxh3")
    with path.open("rb") as file:
        found = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    return checksum.exists() and checksum.read_bytes() == found.encode()


def _fetch(
    folder: Path,
    table: Table,
    needs_indexer: bool,
    table_of: Callable[[dict[str, Any]], Table],
    progress: Progress,
) -> None:
    from coli.checkpoint.hub import Repository  # slow to import, and seldom needed

    repository = Repository(SOURCE, progress=progress, patient=False)
    published = table_of(read_json(repository.folder / CONFIG))
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        write_atomically(folder / CONFIG, (repository.folder / CONFIG).read_bytes())
        if published.layers != table.layers:
            return
        write_atomically(folder / TEMPLATE, (repository.folder / TEMPLATE).read_bytes())
        if needs_indexer and not (path := folder / INDEXER_FILE).exists():
            # The final norm tells whether a container is of this very model.
            tensors = [
                *published.optional(INDEXER),
                *published.optional(DRAFT_INDEXER),
                published.outer["norm"],
            ]
            weights = sum(len(tensor.rows) * tensor.shape[-1] for tensor in tensors)
            require_space(folder, weights, "The indexer", "set COLI_HOME to another drive")
            with progress.task(f"Fetching the indexer from {SOURCE}", weights) as advance:
                content = _file(_packed(repository.checkpoint(), tensors, advance))
            write_atomically(path.with_suffix(".xxh3"), xxhash.xxh3_64_hexdigest(content).encode())
            write_atomically(path, content)


def _packed(source: Checkpoint, tensors: list[Tensor], advance: Advance) -> Iterator[tuple[str, Any]]:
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


def _file(arrays: Iterator[tuple[str, Any]]) -> bytes:
    entries, content = [], bytearray()
    for name, array in arrays:
        dtype = "F32" if array.itemsize == 4 else "U8"
        entries.append((name, Entry(dtype, (array.size,), len(content), len(content) + array.nbytes)))
        content += array.tobytes()
    return encode_header(entries, 8) + content
