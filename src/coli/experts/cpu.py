"""Experts computed on the CPU, from the cache, as they arrive."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from coli.checkpoint.layout import Record
from coli.checkpoint.table import Expert
from coli.experts import Pending
from coli.kernels.jit import IntRows, Rows
from coli.kernels.mixture import ExpertLayout, Mixture
from coli.memory.cache import ExpertCache, Wave
from coli.memory.hierarchy import Hierarchy


class CpuExperts:
    def __init__(self, memory: Hierarchy, activation: Any) -> None:
        self._memory, self._cache = memory, memory.cache
        self._layers = {
            index: _describe(records, activation) for index, records in enumerate(memory.experts) if records
        }

    def start(self, layer: int, x: Rows, chosen: IntRows, gates: Rows) -> Pending:
        mixture, waves = self._fetch(layer, x, chosen, gates)
        return _Pending(mixture, self._cache, waves)

    def _fetch(self, layer: int, x: Rows, chosen: IntRows, gates: Rows) -> tuple[Mixture, Iterator[Wave]]:
        mixture = Mixture(self._layers[layer], x, chosen, gates)
        rows = np.bincount(chosen.ravel())[mixture.experts].tolist() if len(x) > 1 else None
        if self._memory.trace:
            self._memory.trace.add(layer, mixture.experts, rows)
        return mixture, self._cache.fetch(layer, mixture.experts, rows)

    def wants_guess(self, layer: int) -> bool:
        return self._memory.guessing and layer in self._layers

    def expect(self, layer: int, chosen: IntRows, certain: bool = False) -> None:
        self._cache.guess(layer, list(dict.fromkeys(chosen.T.ravel().tolist())), certain)


def _describe(records: list[Record], activation: Any) -> ExpertLayout:
    experts = [{part.key: part for part in record.parts} for record in records]
    forms = [tuple((parts[key].encoding, parts[key].start) for key in Expert._fields) for parts in experts]
    width, hidden = experts[0]["gate"].tensor.matrix_shape
    return ExpertLayout(forms, hidden, width, activation)


class _Pending(NamedTuple):
    mixture: Mixture
    cache: ExpertCache
    waves: Iterator[Wave]

    def result(self) -> Rows:
        for experts, offsets in self.waves:
            began = time.perf_counter()
            self.mixture.add(self.cache.memory, experts, offsets)
            self.cache.traffic.arithmetic_seconds += time.perf_counter() - began
        return self.mixture.result()
