"""Experts computed on the CPU, from the cache, as they arrive."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from coli.checkpoint.layout import Layout, Record
from coli.kernels.jit import Bytes, IntRows, Rows
from coli.kernels.mixture import ExpertLayout, Mixture
from coli.memory.cache import ExpertCache, Wave


class CpuExperts:
    def __init__(self, layout: Layout, cache: ExpertCache, activation: Any) -> None:
        self._cache = cache
        self._layers = {
            index: (_describe(records[0], activation), len(records))
            for index, records in enumerate(layout.experts)
            if records
        }

    def start(self, layer: int, x: Rows, chosen: IntRows, gates: Rows) -> "_Pending":
        mixture = Mixture(*self._layers[layer], x, chosen, gates)
        return _Pending(mixture, self._cache.memory, self._cache.fetch(layer, mixture.experts))


def _describe(record: Record, activation: Any) -> ExpertLayout:
    parts = {part.key: part for part in record.parts}
    width, hidden = parts["gate"].tensor.matrix_shape
    starts = tuple(parts[key].start for key in ("gate", "up", "down"))
    return ExpertLayout(parts["gate"].encoding, hidden, width, starts, activation)


class _Pending(NamedTuple):
    mixture: Mixture
    memory: Bytes
    waves: Iterator[Wave]

    def result(self) -> Rows:
        for experts, offsets in self.waves:
            self.mixture.add(self.memory, experts, offsets)
        return self.mixture.result()
