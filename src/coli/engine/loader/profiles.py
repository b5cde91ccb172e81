"""What `coli tune` found, kept for one model in one place on one machine."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from coli.checkpoint.store import Store
from coli.compute.cpu.jit import TARGET
from coli.utils import machine
from coli.utils.errors import ColiError
from coli.utils.files import read_json, replace_privately
from coli.utils.progress import Progress
from coli.utils.settings import Settings, flag_name

FORMAT_VERSION = 1
TUNABLE = ("threads", "read_threads", "direct")  # none of them can change a bit of the output


def profile_path(settings: Settings, store: Store) -> Path:
    model = store.revision, str(store.layout.precision), str(store.path), sorted(settings.mirror)
    digest = xxhash.xxh3_64_hexdigest(json.dumps([model, TARGET, machine.default_threads()]).encode())
    return settings.home_folder / "profiles" / f"{digest}.json"


def save_profile(path: Path, values: Mapping[str, Any]) -> None:
    replace_privately(
        path, json.dumps({"format_version": FORMAT_VERSION, "settings": values}).encode() + b"\n"
    )


def read_profile(path: Path) -> dict[str, Any]:
    content = read_json(path, "", optional=True)
    if not content:
        return {}
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise ColiError(f"{path} has format version {version!r}, not {FORMAT_VERSION}.")
    if not isinstance(values := content.get("settings"), dict) or not values.keys() <= set(TUNABLE):
        raise ColiError(f"{path} holds something other than the settings that are tuned.")
    checked = Settings.resolve(values, {})
    return {name: getattr(checked, name) for name in values if values[name] is not None}


def tuned(settings: Settings, store: Store, progress: Progress) -> Settings:
    """The settings, with the profile's where the user has left the choice to coli."""
    if not settings.tuned:
        return settings
    try:
        profile = read_profile(profile_path(settings, store))
    except (ColiError, OSError) as error:
        progress.notice(f"Ignoring a damaged profile: {str(error).strip()} `coli tune` makes a new one.")
        return settings
    if taken := {name: value for name, value in profile.items() if getattr(settings, name) is None}:
        progress.notice(f"Using what `coli tune` found: {as_flags(taken)}. --no-tuned ignores it.")
    return replace(settings, **taken)


def as_flags(values: Mapping[str, Any]) -> str:
    def flag(name: str, value: Any) -> str:
        return (
            flag_name("no_" * (not value) + name) if isinstance(value, bool) else f"{flag_name(name)} {value}"
        )

    return " ".join(flag(name, value) for name, value in values.items())
