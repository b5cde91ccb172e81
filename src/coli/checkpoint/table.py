"""A family's tensor table: what a checkpoint must hold, and what each tensor is for."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Role(Enum):
    """Decides a tensor's encoding."""

    VECTOR = auto()  # float32, not tiled
    ROUTER = auto()
    DENSE = auto()
    VOCABULARY = auto()  # embedding and head, which stay at 8 bits or more
    EXPERT = auto()


@dataclass(frozen=True, slots=True)
class Tensor:
    """A published tensor, or some of its rows, counted across all but the last dimension."""

    name: str
    shape: tuple[int, ...]
    role: Role
    part: range | None = None

    @property
    def rows(self) -> range:
        return range(math.prod(self.shape[:-1])) if self.part is None else self.part

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return len(self.rows), self.shape[-1]


class Expert(NamedTuple):
    gate: Tensor
    up: Tensor
    down: Tensor


@dataclass(frozen=True)
class LayerTable:
    dense: dict[str, Tensor]  # by the names that the family's forward pass uses
    experts: list[Expert]


@dataclass(frozen=True)
class Table:
    embedding: Tensor
    outer: dict[str, Tensor]  # dense weights outside the layers; "head" is among them
    layers: list[LayerTable]

    @property
    def tied(self) -> bool:
        return self.outer["head"] == self.embedding

    def dense_tensors(self) -> list[Tensor]:
        inner = [tensor for layer in self.layers for tensor in layer.dense.values()]
        return [*([] if self.tied else [self.embedding]), *self.outer.values(), *inner]

    def tensors(self) -> list[Tensor]:
        experts = [tensor for layer in self.layers for expert in layer.experts for tensor in expert]
        return self.dense_tensors() + experts
