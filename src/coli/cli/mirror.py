"""`coli mirror`: the hottest experts, copied to another drive."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from coli.cli.options import AsJson, HomeFlag, ModelFlag
from coli.cli.output import print_json
from coli.utils.progress import StderrProgress
from coli.utils.settings import Settings
from coli.utils.terminal import note
from coli.utils.units import counted, format_size, parse_size


def mirror(
    dest: Annotated[str, Argument(help="A new or empty folder on another drive, or an earlier mirror.")],
    model: ModelFlag = None,
    home: HomeFlag = None,
    size: Annotated[
        str | None,
        Option("--disk", metavar="SIZE", help="Stay within this. Default: what fits the drive."),
    ] = None,
    pin: Annotated[
        str | None, Option("--pin", metavar="FILE", help="A .coli_usage file that says what is hot.")
    ] = None,
    verify: Annotated[
        bool, Option("--verify", help="Read all of an existing mirror, and mend a staged one.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Copy the most-read weights to another drive. Run again, it resumes or updates."""
    limit = None if size is None else parse_size(size, "--disk")
    settings = Settings.of_command({"model": model, "home": home, "pin": pin}, os.environ, note)
    progress = StderrProgress()

    from coli.engine.loader.assembly import open_history
    from coli.engine.loader.opening import open_model
    from coli.memory.mirrors.staging import stage_mirror

    store = open_model(settings, progress).store
    history = open_history(store, replace(settings, history="frozen"), progress)
    usage = history.usage[: len(store.layout.experts)]  # the MTP head isn't staged
    staged = stage_mirror(store, Path(dest).expanduser().absolute(), usage, limit, progress, verify)
    if settings.pin:  # its counts are lifted above the history's, so a share of their sum says nothing
        staged = staged._replace(usage_share=None)
    if as_json:
        figures = staged._asdict() | {"folder": str(staged.folder)}
        print_json({"held_experts": figures.pop("experts"), **figures})
    use = "" if staged.usage_share is None else f" with {staged.usage_share:.0%} of past use"
    held = f"{staged.experts:,} of {staged.expert_count:,} experts{use}, " * bool(staged.expert_count)
    mended = f", mended {counted(staged.mended, 'file')}" if staged.mended else ""
    note(
        f"{staged.folder}: {held}"
        f"{format_size(staged.size_bytes)}; wrote {format_size(staged.written_bytes)}, "
        f"dropped {format_size(staged.dropped_bytes)}, verified {format_size(staged.verified_bytes)}"
        f"{mended}\nUse it with --mirror {shlex.quote(str(staged.folder))}"
    )
