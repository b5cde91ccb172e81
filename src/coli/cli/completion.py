"""What the shell offers for a value. Where this offers nothing, the shell completes files and folders."""

import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import get_args

from typer import Context
from typer.models import ParameterInfo

from coli.utils.errors import ColiError
from coli.utils.model_names import hub_id_of
from coli.utils.progress import Progress
from coli.utils.settings import DEFAULT_MODEL, Settings

_OF_A_FOLDER = re.compile(r".*-[0-9a-f]{8}-[0-9a-f]{8}")  # the converted copy of a local checkpoint


def completing(command: Callable[..., None]) -> Callable[..., None]:
    """The command, whose values now complete as their names in its help say."""
    for annotation in command.__annotations__.values():
        for about in get_args(annotation):
            if isinstance(about, ParameterInfo) and about.metavar and not about.autocompletion:
                if about.metavar == "PATH|HUB_ID":
                    about.autocompletion = models
                elif re.fullmatch(r"[a-z0-9]+(\|[a-z0-9]+)+", about.metavar):
                    about.autocompletion = one_of(*about.metavar.split("|"))
    return command


def one_of(*words: str) -> Callable[[], list[str]]:
    return lambda: list(words)


def models(context: Context, incomplete: str) -> list[str]:
    """Hub ids that have run here, unless a path begins like this: an offer would hide the shell's paths."""
    if not incomplete or glob.glob(glob.escape(incomplete) + "*"):  # noqa: PTH207 - it may be absolute
        return []
    names = {DEFAULT_MODEL}
    with suppress(ColiError, OSError):
        kept = (folder.name for folder in (_settings(context).home_folder / "models").glob("*--*"))
        names |= {hub_id_of(name) for name in kept if not _OF_A_FOLDER.fullmatch(name)}
    return sorted(names)


def conversations(context: Context) -> list[str]:
    from coli.text.conversations.store import Conversations

    with suppress(ColiError, OSError):
        return list(Conversations(_settings(context), Progress(), writable=False).files())
    return []


def _settings(context: Context) -> Settings:
    return Settings.resolve({"home": context.params.get("home")}, os.environ)
