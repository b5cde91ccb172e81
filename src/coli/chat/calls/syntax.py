"""The ways in which models write calls. A tag may hold markers, plain text, or both."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class JsonCalls:
    """A call is `{"name": ..., "arguments": {...}}`."""

    opener: str
    closer: str = ""
    listed: bool = False  # all calls share one opener and one JSON list; the opener may then be left out
    other_openers: tuple[str, ...] = ()  # that the model also writes, though its template doesn't

    @property
    def openers(self) -> tuple[str, ...]:
        return self.opener, *self.other_openers

    @property
    def tags(self) -> tuple[str, ...]:
        return *self.openers, self.closer

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """For a template that leaves past calls out."""
        functions = (call.get("function", call) for call in calls)
        texts = [
            json.dumps({key: f[key] for key in ("name", "arguments")}, ensure_ascii=False) for f in functions
        ]
        return "".join(
            self.opener + text + self.closer for text in ([f"[{', '.join(texts)}]"] if self.listed else texts)
        )


@dataclass(frozen=True)
class TaggedCalls:
    """A call is a name, and then keys and values between tags. A string stands as it is; the rest is JSON."""

    opener: str
    closer: str
    key: tuple[str, str]
    value: tuple[str, str]

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener,)

    @property
    def tags(self) -> tuple[str, ...]:
        return self.opener, self.closer, *self.key, *self.value


CallSyntax = JsonCalls | TaggedCalls
