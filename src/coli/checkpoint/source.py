"""What a conversion asks of the weights that it converts."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple, Protocol

from coli.checkpoint.importance import Importance
from coli.checkpoint.layout import Part
from coli.kernels.jit import Bytes


class Cost(NamedTuple):
    seconds: float | None = None
    download_bytes: int = 0


class Source(Protocol):
    """A subclass need only supply the attributes and `encode`."""

    name: str  # a hub id or a path
    revision: str  # changes when the weights do
    companions: list[Path]  # config, tokenizer and template
    importance: Importance | None = None  # what the quantiser is guided by

    def encode(self, part: Part) -> Iterator[Bytes]:
        """The part's bytes in the container, in pieces."""

    def cost(self, parts: list[Part]) -> Cost:
        """What encoding the parts will take. Those that can't be had are refused now."""
        return Cost()

    def reading(self, parts: list[Part]) -> AbstractContextManager[None]:
        """Within it, just these parts are encoded, and in this order."""
        return nullcontext()
