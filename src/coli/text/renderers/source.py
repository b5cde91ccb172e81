"""Where a format's fixed texts come from: a checkpoint's Python file, or a GGUF's template."""

import ast
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from coli.text.template import ChatTemplate
from coli.utils.errors import ColiError
from coli.utils.files import read_text
from coli.utils.units import format_size

MAX_SOURCE_BYTES = 500_000
Gapped = tuple[str, ...]  # the fixed parts of an f-string: a value goes between each two


class TemplateSource:
    """The texts are cut out of what it renders."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def lacks(self, what: str) -> ColiError:
        return ColiError(
            f"The model's chat template doesn't give {what} in the form that coli knows. "
            "Get a conversion with llama.cpp's template, or upgrade coli."
        )

    def between(self, start: str, end: str, what: str, **variables: Any) -> str:
        """In the prompt for one question."""
        prompt = self._template.render([{"role": "user", "content": "?"}], None, variables)
        text, found, _ = prompt.partition(start)[2].partition(end)
        if not found:
            raise self.lacks(what)
        return text


class PythonSource:
    """The file is parsed, and nothing in it is ever run."""

    def __init__(self, path: Path, name: str) -> None:
        """`name` is its path in the model's repository."""
        self._path = path
        self._remedy = (
            f"It holds the fixed text of this model's prompts: copy {name} from the model's repository."
        )
        if path.is_file() and path.stat().st_size > MAX_SOURCE_BYTES:
            raise ColiError(f"{path} is over the limit of {format_size(MAX_SOURCE_BYTES)}. {self._remedy}")
        text = read_text(path, self._remedy)
        try:
            with warnings.catch_warnings(action="ignore"):  # about its escapes, which are not ours to mend
                self._tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ColiError(f"{path} is not valid Python ({error}). {self._remedy}") from None

    def lacks(self, what: str) -> ColiError:
        return ColiError(
            f"{self._path} doesn't give {what} in the form that coli knows. {self._remedy} "
            "If it came from there, the format has changed, and needs a newer coli."
        )

    def constant(self, name: str) -> object:
        """A literal at the top level, or None."""
        for node in reversed(self._tree.body):
            match node:
                case ast.Assign([ast.Name(own)], value) | ast.AnnAssign(
                    ast.Name(own), _, ast.expr() as value
                ) if own == name:
                    with suppress(ValueError, TypeError, RecursionError):
                        return ast.literal_eval(value)
                    break
        return None

    def texts(self) -> Iterator[Gapped]:
        return filter(None, map(_gapped, ast.walk(self._tree)))

    def texts_after(self, label: str) -> Iterator[Gapped]:
        """The second argument of each call whose first is the label."""
        for node in ast.walk(self._tree):
            match node:
                case ast.Call(args=[ast.Constant(first), second]) if first == label and _gapped(second):
                    yield _gapped(second)


def _gapped(node: ast.AST) -> Gapped:
    """Empty for what is no string."""
    parts = [""]
    for value in node.values if isinstance(node, ast.JoinedStr) else [node]:
        match value:
            case ast.Constant(str(text)):
                parts[-1] += text
            case ast.FormattedValue(conversion=-1, format_spec=None):
                parts.append("")
            case _:
                return ()
    return tuple(parts)
