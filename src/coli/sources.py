"""Published checkpoints, in a folder or on the hub, and their conversion."""

import re
from dataclasses import dataclass
from pathlib import Path

import xxhash

from coli.checkpoint.container import MANIFEST, Container, is_container, read_manifest
from coli.checkpoint.conversion import Conversion, require_vacant
from coli.checkpoint.files import read_json
from coli.checkpoint.layout import Layout
from coli.checkpoint.precision import Precision, encodings_named
from coli.checkpoint.published import CONFIG, Checkpoint, read_config
from coli.errors import ColiError
from coli.kernels.selfcheck import check_kernels
from coli.models import Family
from coli.progress import Progress

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


def convert_model(
    name: str, destination: Path, experts: str | None, dense: str | None, progress: Progress
) -> tuple[Container, int]:
    """The container, and how many of its files had to be written."""
    encodings_named(experts, dense)  # mistakes are cheaper before a download
    require_vacant(destination, locked=False)
    source = _Source.find(name, progress)
    if is_container(source.folder):
        raise ColiError(
            f"{name} is already a container. Convert from the original model, for the least error."
        )
    written = source.convert(destination, experts, dense, progress)
    return Container(destination, read_manifest(destination), source.family.table), written


def runnable_folder(name: str, home: Path, progress: Progress) -> Path:
    path = Path(name)
    if path.is_dir() and is_container(path):
        return path
    if path.exists():
        cached = home / "models" / f"{path.resolve().name}-{xxhash.xxh32_hexdigest(bytes(path.resolve()))}"
    else:
        cached = home / "models" / name.replace("/", "--")
        if _HUB_ID.fullmatch(name) and (cached / MANIFEST).exists():
            return cached  # without asking the hub, so that starts are quick and work offline
    source = _Source.find(name, progress)
    if is_container(source.folder):
        return source.folder
    if not ((cached / MANIFEST).exists() and read_manifest(cached).revision == source.checkpoint().revision):
        source.convert(cached, None, None, progress, replace=True)
    return cached


@dataclass(frozen=True)
class _Source:
    name: str
    folder: Path
    revision: str | None
    family: Family

    @classmethod
    def find(cls, name: str, progress: Progress) -> "_Source":
        path = Path(name)
        if path.exists():
            if path.is_dir() and is_container(path):
                read_manifest(path)
            return cls(str(path.resolve()), path, None, Family.of(read_config(path), name))
        if not _HUB_ID.fullmatch(name):
            raise ColiError(
                f"There is no folder {name}. Give a model's folder, or a hub id such as owner/name."
            )
        from coli.checkpoint.hub import Repository  # slow to import, and seldom needed

        repository = Repository(name)
        family = Family.of(read_json(repository.folder / CONFIG), name)  # refuse before the download
        repository.fetch_weights(progress)
        return cls(name, repository.folder, repository.revision, family)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.folder, self.name, self.revision)

    def convert(
        self,
        destination: Path,
        experts: str | None,
        dense: str | None,
        progress: Progress,
        replace: bool = False,
    ) -> int:
        checkpoint = self.checkpoint()
        table = checkpoint.check(self.family.table)
        precision = Precision.choose(table, experts, dense)
        check_kernels(precision.encodings, (), progress)
        return Conversion(checkpoint, Layout(table, precision), destination, progress).run(replace)
