"""Where a model's graphs keep what later tokens need: in KV pages, and in a sequence's recurrent state.

An operation declares its part by name, and another graph that uses the name shares it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from coli.compute.cpu.jit import Bytes, IntRows

_ALIGNMENT = 64


class _Part(NamedTuple):
    offset: int
    size: int


@dataclass
class StateLayout:
    value_bytes: int = 4  # of keys and values
    draft_tokens: int = 0  # the most that a sequence may have to take back
    longest: int = 2**20  # sequence
    page_bytes: int = 0
    recurrent_bytes: int = 0
    _in_pages: dict[str, _Part] = field(default_factory=dict)
    _recurrent: dict[str, _Part] = field(default_factory=dict)
    _erasers: dict[str, Callable[[Bytes, range], None]] = field(default_factory=dict)
    _rings: dict[str, tuple[int, int, int, int]] = field(default_factory=dict)

    def in_pages(self, name: str, size: int, erase_others: Callable[[Bytes, range], None]) -> int:
        """The offset of so many bytes in every page."""
        if name not in self._in_pages:
            self._in_pages[name], self._erasers[name] = _Part(self.page_bytes, size), erase_others
            self.page_bytes += size
        return _offset(name, self._in_pages[name], size)

    def recurrent(self, name: str, size: int) -> int:
        """The offset of bytes that every forward pass writes anew. They begin as zeros."""
        if name not in self._recurrent:
            self._recurrent[name] = _Part(self.recurrent_bytes, size)
            self.recurrent_bytes += size + -size % _ALIGNMENT
        return _offset(name, self._recurrent[name], size)

    def ring(self, name: str, row_bytes: int, capacity: int, tokens: int = 1) -> int:
        """The offset of rows that take turns, one for every so many tokens."""
        offset = self.recurrent(name, row_bytes * capacity)
        self._rings[name] = offset, row_bytes, capacity, tokens
        return offset

    def rings(self) -> IntRows:
        return np.array(list(self._rings.values()), np.int64).reshape(-1, 4)

    def erase_others(self, page: Bytes, positions: range) -> None:
        """Zero all but the KV of a page's first positions. The rest may be another prompt's."""
        for name, (offset, size) in self._in_pages.items():
            self._erasers[name](page[offset : offset + size], positions)


def _offset(name: str, part: _Part, size: int) -> int:
    if part.size != size:
        raise ValueError(f"the state {name!r} has {part.size} bytes in one place, and {size} in another")
    return part.offset
