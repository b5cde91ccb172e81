"""The model that a plan is about: one that is here, or just a config."""

from dataclasses import dataclass
from pathlib import Path

from coli.checkpoint.colibri import Colibri, ColibriFiles, is_colibri
from coli.checkpoint.container import MANIFEST, Container, read_manifest
from coli.checkpoint.files import read_json
from coli.checkpoint.layout import Layout
from coli.checkpoint.precision import Precision, encodings_named
from coli.checkpoint.store import Store
from coli.models import Family
from coli.progress import Progress
from coli.sources import GIVE_A_CONFIG, config_path, kept_folder


@dataclass(frozen=True)
class Subject:
    family: Family
    layout: Layout
    store: Store | None = None  # if it is ready to run

    @classmethod
    def find(
        cls, name: str, home: Path, progress: Progress, experts: str | None = None, dense: str | None = None
    ) -> "Subject":
        """Asked for another precision than a container's, it is the model converted anew."""
        encodings_named(experts, dense)
        path = config_path(str(kept_folder(name, home) or name), progress)
        family = Family.of(read_json(path, GIVE_A_CONFIG), name)
        folder = None if Path(name).is_file() else path.parent
        table = family.table
        store: Store | None = None
        if folder and not (experts or dense):
            if (folder / MANIFEST).exists():
                manifest = read_manifest(folder)
                if not any((folder / file).exists() for file in manifest.checksums):  # still on the hub
                    layout = Layout(
                        table.without(manifest.omitted), manifest.precision, manifest.stored_experts
                    )
                    return cls(family, layout)
                store = Container(folder, manifest, table)
            elif is_colibri(folder):
                store = Colibri(ColibriFiles(folder, table), table, name, None, None)
        if store:
            return cls(family, store.layout, store)
        return cls(family, Layout(table, Precision.choose(table, experts, dense)))

    @property
    def disk_bytes(self) -> int:
        if self.store:
            return sum(path.stat().st_size for path in self.store.files)
        return sum(record.size for records in self.layout.files.values() for record in records)
