"""What keeps recurrent state. Each `name` declares a part of it."""

import numpy as np

from coli.compute.cpu import delta_rule as rule
from coli.compute.cpu import history
from coli.compute.cpu.attention import MAX_HEAD_DIM
from coli.compute.cpu.history import History
from coli.compute.graph.builder import AttentionCost, Graph, Tensor, fields, graph_of


def history_of(name: str, x: Tensor, length: int) -> History:
    """A contiguous x, after its rows for so many earlier tokens. Once it has been read, `remember` it."""
    return _history(name, x.graph, x, x.buffer.size, length)


def _history(name: str, graph: Graph, new_rows: Tensor | int, row_bytes: int, length: int) -> History:
    capacity = max(1, length + graph.state.draft_tokens)
    offset = graph.state.ring(name, row_bytes, capacity)
    return fields(
        History, **graph.batch, new_rows=new_rows, offset=offset, row_bytes=row_bytes, capacity=capacity
    )


def remember(rows: History) -> None:
    graph_of(rows).add(history.remember, rows, stateful=True)


def previous(name: str, x: Tensor) -> Tensor:
    """What x was for the token before, or zeros."""
    rows, out = history_of(name, x.contiguous(), 1), x.graph.empty(*x.shape)
    x.graph.add(history.previous, rows, out)
    remember(rows)
    return out


def recall(name: str, graph: Graph, *shape: int) -> Tensor:
    """The same before x is known, for batches with one row of each sequence. `keep` takes it afterwards."""
    out = graph.empty(*shape)
    graph.add(history.previous, _history(name, graph, 0, out.buffer.size, 1), out)
    return out


def keep(name: str, x: Tensor) -> None:
    remember(history_of(name, x.contiguous(), 1))


def convolve(name: str, x: Tensor, weights: Tensor) -> Tensor:
    """A causal convolution of each channel with its own weights [channels, 1, taps]."""
    if weights.shape[:-1] != (x.size, 1):
        raise ValueError(f"the weights {weights} don't fit {x}")
    rows, out = history_of(name, x.contiguous(), weights.shape[-1] - 1), x.graph.empty(*x.shape)
    x.graph.add(history.convolve, rows, weights, out)
    remember(rows)
    return out


def softmax_pool(name: str, values_and_logits: Tensor, biases: Tensor, width: int) -> Tensor:
    """For a token that ends a group of len(biases), their values' mean, by a softmax for each channel.

    With channels for twice the width, the first half of the group before is pooled too.
    """
    tokens, channels = biases.shape
    if values_and_logits.size != 2 * channels or channels not in (width, 2 * width):
        raise ValueError(f"{values_and_logits} and the biases {biases} don't pool to {width} values")
    rows = history_of(name, values_and_logits.contiguous(), tokens * channels // width - 1)
    biases.graph.add(history.softmax_pool, rows, biases, out := biases.graph.empty(width))
    remember(rows)
    return out


def delta_rule(name: str, q: Tensor, steps: Tensor) -> Tensor:
    """For q [heads, dim]. `steps` are keys, values and decays like q, and then a rate for each head."""
    graph, (heads, dim) = q.graph, q.shape
    if steps.size != heads * (3 * dim + 1) or dim > MAX_HEAD_DIM:
        raise ValueError(f"the steps {steps} don't fit the queries {q}")
    rows, size = history_of(f"{name} steps", steps.contiguous(), 0), rule.state_bytes(heads, dim)
    offset = graph.state.recurrent(name, size)
    runs, out = graph.empty(2, dtype=np.int64), graph.empty(heads, dim)
    graph.add(rule.delta_rule, rows, offset, dim, runs, q.contiguous(), out, stateful=True)
    remember(rows)
    graph.attention_costs.append(AttentionCost(lambda n: 0 * n + 5 * heads * dim**2, lambda n: 0 * n + size))
    return out
