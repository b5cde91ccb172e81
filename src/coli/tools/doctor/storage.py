"""Checks of the drives: room in coli's home, what the model lies on, and how fast that reads."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from coli.memory.drives import LARGE_READ_BYTES, Drive, read_speed
from coli.memory.mirrors.opening import open_mirrors
from coli.tools.doctor.context import Context
from coli.tools.doctor.findings import Finding, Notices, failure, ok, warning
from coli.utils.errors import ColiError
from coli.utils.files import existing_parent, require_space
from coli.utils.units import format_size

BENCHMARK_SECONDS = 1.0
SLOW_DRIVE = 1e9  # bytes a second: above any SATA drive, and below any NVMe one
_LOW_SPACE = 1e9
_MOVE = "Move the model to an internal NVMe drive (COLI_HOME moves the converted ones)."


def home(context: Context) -> Iterator[Finding]:
    folder, model = context.settings.home_folder.absolute(), context.model
    nearest = existing_parent(folder)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        loss = "the model can't be converted" if model.converts else "history and profiles aren't kept"
        yield (failure if model.converts else warning)(
            f"{folder} can't be written to, so {loss}.", "Set COLI_HOME to a folder that you can write to."
        )
        return
    require_space(folder, model.bytes_to_write, "The conversion", "set COLI_HOME to another drive")
    free = shutil.disk_usage(nearest).free
    if free < _LOW_SPACE:
        yield warning(
            f"{folder} has only {format_size(free)} free.", "Free some space, or move it with COLI_HOME."
        )
    else:
        yield ok(f"{folder} is writable, with {format_size(free)} free.")


def mounts(context: Context) -> Iterator[Finding]:
    """Of the weights that a run would read. Their files may be links to several drives."""
    later = context.model.streams_from_home
    places = [context.settings.home_folder] if later else list(context.model.files)
    for drive in dict.fromkeys(map(Drive.of, places)):
        yield judge(drive, "would lie" if later else "lie")


def judge(drive: Drive, verb: str = "lie") -> Finding:
    where = f"The weights {verb} on {drive}"
    if drive.in_memory:
        return warning(f"{where}, where they take memory beside coli's own cache.", _MOVE)
    if drive.file_system == "drvfs":
        return warning(
            f"{where}: every read crosses from WSL to Windows.",
            "Move the model into the Linux file system, such as your home folder there.",
        )
    if drive.network or drive.from_host or drive.fuse or drive.rotational or drive.usb:
        return warning(f"{where}, which is usually slow for streaming.", _MOVE)
    return ok(f"{where}.")


def speed(context: Context) -> Iterator[Finding]:
    model = context.model
    if not (files := _files_of_experts(context)):
        return
    sizes = [record.size for layer in model.layout.experts for record in layer[:1]] if model.layout else []
    size = max(sizes, default=LARGE_READ_BYTES)
    rate = read_speed(files, size, BENCHMARK_SECONDS, context.read_threads, context.settings.direct_io)
    message = (
        f"{format_size(rate)}/s in random reads of {format_size(size)}, {context.read_threads} at a time"
    )
    if Drive.of(files[0]).in_memory:
        yield ok(f"{message}. That is the speed of RAM, not of a drive.")
    elif rate < SLOW_DRIVE and _streams(context):
        yield warning(
            f"{message}, and not all weights fit in memory, so the drive sets the pace.",
            f"{_MOVE} Or raise --ram, so that fewer are read.",
        )
    else:
        yield ok(f"{message}, past the page cache.")


def mirrors(context: Context) -> Iterator[Finding]:
    if not (context.settings.mirror and (store := context.model.store)):
        return
    found = open_mirrors(store, context.settings.mirror, None, notices := Notices())
    yield from notices.warnings
    kind = "experts" if store.layout.has_experts else "layers"
    for mirror in found.others:
        speed = format_size(mirror.speed or 0)
        yield ok(f"{mirror.folder} holds {mirror.share:.0%} of the {kind}, and adds {speed}/s.")
        if mirror.folder.stat().st_dev == store.expert_files[0].stat().st_dev:
            yield warning(
                f"{mirror.folder} is on the model's own drive.", "Put it on another, or it only costs time."
            )


def _files_of_experts(context: Context) -> list[Path]:
    files = context.model.store.expert_files if context.model.store else list(context.model.files)
    return [path for path in files if path.name.startswith("experts-")] or files


def _streams(context: Context) -> bool:
    with suppress(ColiError):  # the check of the budget reports it
        return not context.plan or context.plan.reads_weights
    return True
