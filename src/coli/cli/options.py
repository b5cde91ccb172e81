"""The flags that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

from typer import Option

from coli import aliases
from coli.errors import ColiError, check_number
from coli.settings import Settings, flag_name, variable_name
from coli.terminal import note

Command = Callable[..., None]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
System = Annotated[str | None, Option("--system", metavar="TEXT", help="A system message to begin with.")]
Thinking = Annotated[
    bool | None, Option("--think/--no-think", help="Reason before answering. Default: the model's way.")
]
Effort = Annotated[
    str | None, Option("--effort", metavar="LEVEL", help="How hard to reason; GLM has high and max.")
]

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
        flag, help = flag_name(setting.name), f"{about['help']} [{variable_name(setting.name)}]"
        if not about["metavar"]:
            flags[setting.name] = Annotated[bool | None, Option(f"{flag}/--no-{flag[2:]}", help=help)]
        else:
            names = filter(None, (flag, about["short"]))
            flags[setting.name] = Annotated[str | None, Option(*names, metavar=about["metavar"], help=help)]
    for flag in aliases.FALSE_FRIENDS:
        flags[flag[2:]] = Annotated[str | None, Option(flag, hidden=True)]
    return flags


def _generation_flags() -> dict[str, Any]:
    flags: dict[str, Any] = {
        name: Annotated[kind | None, Option(flag, help=help)]
        for name, (kind, flag, help) in _GENERATION.items()
    }
    for flag, name in aliases.FLAGS.items():
        flags[flag[2:]] = Annotated[_GENERATION[name][0] | None, Option(flag, hidden=True)]
    return flags


def _checked_settings(given: dict[str, Any]) -> Settings:
    for flag, ours in aliases.FALSE_FRIENDS.items():
        if given.pop(flag[2:]) is not None:
            raise ColiError(
                f"colibri's {flag} drops experts, which coli never does. "
                f"Leave it out; to narrow the choice of tokens, use {ours}."
            )
    return Settings.resolve(given, os.environ, note)


def _checked_generation(options: dict[str, Any]) -> dict[str, Any]:
    from coli.decoding.sampler import Sampling

    for flag, name in aliases.FLAGS.items():
        if (value := options.pop(flag[2:])) is not None and options[name] is None:
            options[name] = value
            note(f"Taking colibri's {flag} {value} as {_GENERATION[name][1]} {value}.")
    # A mistake here shouldn't wait for a model to load.
    Sampling(**{name: value for name, value in options.items() if name != "max_tokens"})
    check_number("max-tokens", options["max_tokens"], 0, 2**62, whole=True)
    return options


with_settings = _flag_group("settings", _setting_flags(), _checked_settings)
with_generation = _flag_group("generation", _generation_flags(), _checked_generation)
