"""Every setting, once. Flags, COLI_* variables and the keywords of `load` all come from this class."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from coli.aliases import Notice, aliased
from coli.errors import ColiError, check_number
from coli.units import parse_size

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MAX_THREADS = 1024


def _size(name: str, value: Any) -> int:
    if isinstance(value, str):
        try:
            return parse_size(value)
        except ColiError as error:
            raise ColiError(f"{name}: {error}") from None
    check_number(name, value, 0, 2**62)
    return int(value)


def _count(most: int) -> Callable[[str, Any], int]:
    def parse(name: str, value: Any) -> int:
        if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
            value = int(value)
        check_number(name, value, 1, most, whole=True)
        return int(value)

    return parse


def _switch(name: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "on", "true", "0", "off", "false"):
        raise ColiError(f"{name} is {value!r}. Give 1 or 0.")
    return word in ("1", "on", "true")


def _name(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ColiError(f"{name} is {value!r}. Give a path or a name.")
    return os.path.expanduser(value)  # noqa: PTH111 - a Path would drop the "./" that says "not a hub id"


def _setting(
    parse: Callable[[str, Any], Any],
    metavar: str,
    help: str,
    *,
    default: Any = None,
    short: str | None = None,
) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help, "short": short})


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to coli."""

    model: str = _setting(
        _name, "FOLDER|HUB_ID", "The model. Default: Granite 3.1 1B-A400M.", default=DEFAULT_MODEL, short="-m"
    )
    ram: int | None = _setting(
        _size, "SIZE", "Memory for everything, such as 4GB. Default: 85% of what is free."
    )
    expert_cache: int | None = _setting(
        _size, "SIZE", "Memory for experts; 0 is valid. Default: what is left."
    )
    threads: int | None = _setting(
        _count(MAX_THREADS), "N", "Threads for arithmetic. Default: one a core.", short="-t"
    )
    ctx: int | None = _setting(
        _count(2**31), "TOKENS", "Longest sequence. Default: up to 32,768, as memory allows."
    )
    home: str | None = _setting(
        _name, "FOLDER", "Where converted models are kept. Default: your cache folder."
    )

    float_inputs: bool = _setting(
        _switch, "", "Don't round inputs to 8 bits: slower, and changes the output.", default=False
    )
    dsa: bool = _setting(_switch, "", "Sparse attention; off changes the output.", default=True)
    dsa_topk: int | None = _setting(
        _count(2**31), "N", "Keys that sparse attention keeps; changes the output. Default: the model's."
    )

    @classmethod
    def resolve(
        cls, given: Mapping[str, Any], environment: Mapping[str, str], notice: Notice = lambda _message: None
    ) -> Self:
        """What was given, else its variable, else colibri's variable, else its default."""
        if unknown := given.keys() - {setting.name for setting in fields(cls)}:
            raise TypeError(f"unknown setting {min(unknown)!r}")
        values = {}
        for setting in fields(cls):
            parse, variable = setting.metadata["parse"], variable_name(setting.name)
            if given.get(setting.name) is not None:
                values[setting.name] = parse(flag_name(setting.name), given[setting.name])
            elif environment.get(variable):
                values[setting.name] = parse(variable, environment[variable])
        parsers = {setting.name: setting.metadata["parse"] for setting in fields(cls)}
        for alias, value in aliased(environment, parsers, set(values), notice):
            values[alias.setting] = parsers[alias.setting](alias.variable, value)
            theirs = f"{alias.variable}={environment[alias.variable]}"
            notice(f"Taking colibri's {theirs} as {variable_name(alias.setting)}={value}.")
        return cls(**values)

    @property
    def home_folder(self) -> Path:
        import platformdirs

        return Path(self.home) if self.home else platformdirs.user_cache_path("coli")


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def variable_name(setting: str) -> str:
    return "COLI_" + setting.upper()
