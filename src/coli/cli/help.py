"""One form for every command's help: flags under headings, with their defaults and variables."""

import re
from typing import Any

from typer.core import TyperCommand

_KINDS = {"int": "N", "float": "X", "str": "TEXT"}


class Command(TyperCommand):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._arguments: list[Any] = [each for each in self.params if each.param_type_name == "argument"]
        for each in self._arguments:
            each.metavar = each.metavar or each.name.upper()

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        named = (each.metavar if each.required else f"[{each.metavar}]" for each in self._arguments)
        return ["[OPTIONS]", *named]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = {
            "Arguments": [(each.metavar, _described(each)) for each in self._arguments],
            "Options": [],
        }
        parameters: list[Any] = self.get_params(ctx)
        for each in parameters:
            if each not in self._arguments and (record := each.get_help_record(ctx)):
                flags = re.sub(r"<(.*)>", lambda kind: _KINDS.get(kind[1].split()[0], kind[1]), record[0])
                sections.setdefault(each.rich_help_panel or "Options", []).append((flags, _described(each)))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _described(parameter: Any) -> str:
    text, default = parameter.help or "", parameter.default
    if default is not None and not isinstance(default, bool) and "Default: " not in text:
        text += f" Default: {default}."
    return f"{text} [{parameter.envvar}]" if parameter.envvar else text
