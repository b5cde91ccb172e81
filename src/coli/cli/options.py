"""The flags that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

from typer import Option

from coli.errors import check_number
from coli.settings import Settings, flag_name, variable_name

Command = Callable[..., None]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
System = Annotated[str | None, Option("--system", metavar="TEXT", help="A system message to begin with.")]

_GENERATION = {
    "temperature": (float, "--temp", "Temperature; 0 takes the likeliest token. Default: the model's."),
    "top_p": (float, "--top-p", "Keep the likeliest tokens that together reach this probability."),
    "top_k": (int, "--top-k", "Keep this many of the likeliest tokens; 0 keeps all."),
    "min_p": (float, "--min-p", "Drop tokens less likely than this share of the likeliest."),
    "seed": (int, "--seed", "The same seed gives the same answer."),
    "max_tokens": (int, "--max-tokens", "Cut an answer off after this many tokens."),
}


def _flag_group(
    target: str, flags: dict[str, Any], gather: Callable[[dict[str, Any]], Any]
) -> Callable[[Command], Command]:
    """A decorator that replaces a command's parameter `target` with flags, and fills it from their values."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            group = gather({name: arguments.pop(name) for name in flags})
            command(**arguments, **{target: group})

        own = [p for p in inspect.signature(command).parameters.values() if p.name != target]
        kind = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, kind, default=None, annotation=flag) for name, flag in flags.items()]
        wrapper.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in own + added}
        return wrapper

    return decorate


def _setting_flags() -> dict[str, Any]:
    flags = {}
    for setting in fields(Settings):
        about = setting.metadata
        names = filter(None, (flag_name(setting.name), about["short"]))
        help = f"{about['help']} [{variable_name(setting.name)}]"
        flags[setting.name] = Annotated[str | None, Option(*names, metavar=about["metavar"], help=help)]
    return flags


def _checked_generation(options: dict[str, Any]) -> dict[str, Any]:
    from coli.decoding.sampler import Sampling

    # A mistake here shouldn't wait for a model to load.
    Sampling(**{name: value for name, value in options.items() if name != "max_tokens"})
    check_number("max-tokens", options["max_tokens"], 0, 2**62, whole=True)
    return options


with_settings = _flag_group("settings", _setting_flags(), lambda given: Settings.resolve(given, os.environ))
with_generation = _flag_group(
    "generation",
    {
        name: Annotated[kind | None, Option(flag, help=help)]
        for name, (kind, flag, help) in _GENERATION.items()
    },
    _checked_generation,
)
