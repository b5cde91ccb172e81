"""Running a small graph on plain arrays, without a model: for checks."""

from collections.abc import Callable, Sequence

import numpy as np

from coli.compute.cpu.jit import Rows
from coli.compute.cpu.matmul import Matrix
from coli.compute.cpu.paging import PAGE_TOKENS, SlotMapping, Span
from coli.compute.graph.builder import Buffer, Graph, Tensor
from coli.compute.graph.execution import Execution
from coli.compute.graph.lowering import lower
from coli.compute.graph.ops.matrices import Linear
from coli.compute.graph.state import StateLayout


def given(graph: Graph, rows: Rows) -> Tensor:
    """The array has a row for each of the batch's."""
    array = np.array(rows, np.float32, order="C")
    return Tensor(graph, Buffer(array[0].nbytes, base=array), array.shape[1:])


def linear(graph: Graph, matrix: Matrix) -> Linear:
    return Linear(graph, matrix, matrix.encoding, matrix.heads, matrix.rows, matrix.columns)


def evaluate(trace: Callable[[Graph], Tensor], tokens: Sequence[int], value_bytes: int = 4) -> Rows:
    """For one new sequence."""
    tape = lower(graph := Graph(StateLayout(value_bytes)), trace(graph))
    pages = np.zeros((-(-len(tokens) // PAGE_TOKENS), graph.state.page_bytes), np.uint8)
    state = np.zeros(graph.state.recurrent_bytes, np.uint8)
    span = Span(tokens, 0, range(len(pages)), old=state.ctypes.data, new=state.ctypes.data)
    slots = SlotMapping([span], pages.ctypes.data, graph.state.page_bytes)
    execution = Execution(tape, np.empty(tape.sizes.total(len(tokens)), np.uint8), slots)
    for matrix, register in graph.registers.items():
        assert isinstance(matrix, Matrix)
        execution.registers[register] = matrix.fields.ctypes.data
    if node := execution.run():
        raise ValueError(f"{node.operation} can't run by itself")
    return execution.output
