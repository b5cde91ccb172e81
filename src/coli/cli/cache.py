"""`coli cache`: what is stored in the home folder."""

import os
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from coli.cli.completion import one_of
from coli.cli.options import AsJson, Home
from coli.cli.output import print_json
from coli.errors import ColiError
from coli.progress import StderrProgress
from coli.settings import Settings
from coli.terminal import printable
from coli.units import format_size

if TYPE_CHECKING:
    from coli.stored import Item

# Spelled out, since `coli.stored` takes too long to import for help and completion.
KIND_NAMES = "models", "state", "conversations", "history", "profiles", "supplements", "kernels", "typed"
_WORDS = Argument(
    metavar="[clear] KIND...",
    help=f"Of {', '.join(KIND_NAMES)}. Default: list all kinds, but clear only state.",
    autocompletion=one_of("clear", *KIND_NAMES),
)


def cache(
    words: Annotated[list[str] | None, _WORDS] = None,
    *,
    only: Annotated[
        str | None, Option("--only", metavar="NAME", help="One model or conversation, as it is listed.")
    ] = None,
    home: Home = None,
    as_json: AsJson = False,
) -> None:
    """List or clear what coli has stored."""
    from coli.stored import KINDS, clear, stored

    folder, words = Settings.resolve({"home": home}, os.environ).home_folder, words or []
    clearing = words[:1] == ["clear"]
    kinds = words[words[:1] in (["clear"], ["list"]) :] or (["state"] if clearing else list(KINDS))
    items = [item for item in stored(folder, kinds, StderrProgress()) if only in (None, item.name)]
    if only is not None and not items:
        raise ColiError(
            f"Nothing in {', '.join(kinds)} is called {only[:100]!r}. `coli cache` lists the names."
        )
    for item in items if clearing else []:
        clear(item)
    total = sum(item.bytes for item in items)
    if as_json:
        described = [
            {
                "kind": i.kind,
                "name": i.name,
                "size_bytes": i.bytes,
                "bytes": i.bytes,
                "modified": _date(i).isoformat(),
                "about": i.about,
            }
            for i in items
        ]
        sizes = {"size_bytes": total, "bytes": total}
        print_json({"home": str(folder), **sizes, "cleared" if clearing else "items": described})
        return
    for item in items:
        when, size = f"{_date(item):%Y-%m-%d %H:%M}", format_size(item.bytes)
        line = f"{item.kind:<13} {size:>8}  {when}  {item.name}  {item.about}"
        print(printable(line.replace("\n", " ").rstrip()))
    print(printable(f"{'Cleared ' * clearing}{format_size(total)} in {folder}"))


def _date(item: "Item") -> datetime:
    return datetime.fromtimestamp(int(item.modified)).astimezone()
