"""Matrices of weights."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from coli.compute.cpu import embedding, matmul
from coli.compute.encodings import TILE, Encoding
from coli.compute.graph.builder import Graph, Tensor


@dataclass(frozen=True)
class Linear:
    """Weights [rows, columns]. With several `heads` there is one for each, which takes its share of a row.

    The register with that `key` has the address of a `Matrix`'s fields, or 0 if it doesn't lie in RAM.
    """

    graph: Graph
    key: Hashable
    encoding: Encoding
    heads: int
    rows: int
    columns: int

    def __call__(self, x: Tensor) -> Tensor:
        """x times the transpose of the weights: [heads * rows]."""
        if x.size != self.heads * self.columns:
            raise ValueError(f"{x} doesn't fit {self.heads} matrices of {self.columns} columns")
        graph, x = self.graph, x.contiguous()
        out = graph.empty(self.heads, self.rows + -self.rows % TILE)
        activations = graph.empty(self.heads * self.encoding.activation_bytes(self.columns), dtype=np.uint8)
        products = [[graph.register(self.key), out]]
        graph.add(matmul.multiply, x, self.heads, activations, products, meta=Products((self,)))
        return out[:, : self.rows].reshape(-1)

    def embed(self) -> Tensor:
        """The weights' row for each of the batch's tokens."""
        graph, out = self.graph, self.graph.empty(self.columns)
        matrix, routine = graph.register(self.key), partial(embedding.row_reader, self.encoding)
        graph.add(embedding.embed, matrix, self.rows, routine, graph.slots, out, meta=Embed(self))
        return out


class Products(NamedTuple):
    """Of one input. Fusion joins them."""

    matrices: tuple[Linear, ...]


class Embed(NamedTuple):
    matrix: Linear
