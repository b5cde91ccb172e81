"""Opening a container of colibri's, together with what it lacks."""

from pathlib import Path
from typing import Any

from coli.checkpoint.colibri import Colibri, ColibriFiles
from coli.checkpoint.published import is_synthetic
from coli.checkpoint.supplement import SOURCE, TEMPLATE, Supplement, supplement
from coli.checkpoint.table import INDEXER, Table
from coli.models import Family
from coli.progress import Progress


def open_colibri(
    folder: Path, name: str, family: Family, home: Path, progress: Progress
) -> tuple[Colibri, Path | None]:
    """The container, and the chat template that was fetched for it."""

    def table_of(config: dict[str, Any]) -> Table:
        return Family.of(config, SOURCE).table

    files, extras = ColibriFiles(folder, family.table), Supplement()
    needs_indexer = INDEXER in files.table.omitted
    if (needs_indexer or not (folder / TEMPLATE).exists()) and not is_synthetic(folder):
        extras = supplement(files, family.table, table_of, home, progress)
    return Colibri(files, family.table, name, *extras), extras.template
