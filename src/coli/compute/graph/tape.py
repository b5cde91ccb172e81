"""A lowered graph, and what it says of itself: its memory, its work, and the operations that it needs."""

from array import array
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import types

from coli.compute.cpu import elementwise, matmul
from coli.compute.cpu.jit import IntRows
from coli.compute.cpu.operation import Category, Operation, flattened, float_word, word_count
from coli.compute.graph import interpreter
from coli.compute.graph.builder import Buffer, Counts, Formula, Graph, Node, Tensor
from coli.compute.graph.interpreter import ALL_ROWS, COUNT, LOCAL, ROWS, UBATCH, WHOLE, WORDS, ZERO, Register
from coli.compute.graph.ops.experts import ExpertLayer, Join
from coli.compute.graph.ops.matrices import Linear

Terms = tuple[int, int, int, int, int]  # of a word


class ArenaSizes(NamedTuple):
    """In bytes. The arena begins with the part of the whole batch."""

    fixed: int
    ubatch_row: int
    row: int
    kept_row: int  # the start of `row`: what lasts from one layer to the next
    ubatch_rows: int  # the most

    def total(self, rows: int) -> int:
        return self.fixed + min(rows, self.ubatch_rows) * self.ubatch_row + rows * self.row


class Tape:
    def __init__(
        self,
        graph: Graph,
        nodes: list[Node],
        output: Tensor | None,
        places: dict[Buffer, tuple[Register, int]],
        sizes: ArenaSizes,
        narrowed: object,
    ) -> None:
        """`narrowed` is the `on_exit` of the experts that get only the wanted rows, if there are any."""
        self.graph, self.nodes, self.output, self.sizes, self.narrowed = graph, nodes, output, sizes, narrowed
        self._places = places

    @property
    def operations(self) -> set[Operation]:
        return {node.operation for node in self.nodes if isinstance(node.operation, Operation)}

    @cached_property
    def matrices(self) -> list[Linear]:
        """One for each product that every pass makes: a prediction's and an indexer's are left out."""
        found, skipped_to = list[Linear](), None
        for node in self.nodes:
            if node.operation is matmul.multiply and not skipped_to:
                found += node.on_exit
            if node.target and node.operation != interpreter.NEXT_UBATCH:
                skipped_to = node.target
            skipped_to = None if node is skipped_to else skipped_to
        return found

    @cached_property
    def experts(self) -> list[tuple[ExpertLayer, int]]:
        """Each use of a layer's, and how many a row chooses."""
        joins = (node.on_exit for node in self.nodes if isinstance(node.on_exit, Join))
        return [(join.layer, join.k) for join in joins]

    def attention_products(self, tokens: Counts) -> Counts:
        """The multiplications outside matrices, for queries that have so many tokens each."""
        return sum((cost.products(tokens) for cost in self.graph.attention_costs), 0 * tokens)

    def attention_bytes(self, tokens: Counts) -> Counts:
        """What those read of the KV cache and the recurrent state."""
        return sum((cost.bytes_read(tokens) for cost in self.graph.attention_costs), 0 * tokens)

    @cached_property
    def linked(self) -> "Linked":
        """This compiles or loads its operations."""
        return Linked(self.nodes, self._places, len(self.graph.registers))


class Linked:
    """The tables that the interpreter reads, and the registers that every run starts from."""

    def __init__(self, nodes: list[Node], places: dict[Buffer, tuple[Register, int]], own: int) -> None:
        self._places, self._arrays = places, list[Any]()
        after = {node: n + 1 for n, node in enumerate(nodes)}
        instructions, terms, category = [], list[Terms](), Category.SMALL
        for node in nodes:
            words = self._words(node)
            function = node.operation
            if isinstance(function, Operation):
                function, category = function.entry.address, function.category
            target = after[node.target] if node.target else 0
            instructions.append((function, len(terms), len(words), target, category))
            terms += words
        self.instructions: IntRows = np.array(instructions, np.int64).reshape(
            -1, interpreter.INSTRUCTION_COLUMNS
        )
        self._terms = np.array(terms, np.int64)
        self.first_word = interpreter.FREE + own  # the words lie after the registers
        self.registers = registers = array("q", [0]) * (
            self.first_word + self.instructions[:, 2].max(initial=0)
        )
        registers[interpreter.INSTRUCTIONS] = self.instructions.ctypes.data
        registers[interpreter.TERMS], registers[interpreter.LENGTH] = self._terms.ctypes.data, len(nodes)
        registers[interpreter.CLOCK], registers[interpreter.GOES_ON] = interpreter.clock(), 1

    def _words(self, node: Node) -> list[Terms]:
        self._rows = ROWS if node.whole else COUNT
        if not isinstance(node.operation, Operation):
            return [self._word(operand) for operand in node.operands]
        operands = self._program(*node.operands) if node.operation is elementwise.evaluate else node.operands
        kinds = [kind for _, kind in node.operation.operands]
        words, tables, count = (
            list[Terms](),
            list[Terms](),
            sum(map(word_count, kinds)),
        )
        for kind, given in zip(kinds, flattened(operands), strict=True):
            operand = given() if callable(given) else given
            if isinstance(kind, types.Float):
                words.append(self._word(float_word(operand)))
            elif not isinstance(kind, types.Array):
                words.append(self._word(operand))
            elif isinstance(operand, list):  # its words follow the parameters'
                words.append((WORDS, 8 * (count + len(tables)), ZERO, 0, 0))
                words += map(self._word, (len(operand), len(operand[0])))
                tables += [self._word(item) for row in operand for item in row]
            elif isinstance(operand, tuple):
                words += map(self._word, operand)
            else:
                words += map(self._word, (operand, *self._shape(operand, kind, node)))
        return words + tables

    def _shape(self, operand: Any, kind: Any, node: Node) -> tuple[int, ...]:
        """As the operation's parameter takes it: the last axes may be joined."""
        by_row = isinstance(operand, Tensor) and operand.buffer.by_row
        if isinstance(operand, Tensor):
            dense = operand.fills_buffer if by_row else operand.is_dense
        else:
            dense = operand.flags.c_contiguous
        shape = (self._rows, *operand.shape) if by_row else operand.shape
        if not (dense and operand.dtype == kind.dtype.name and len(shape) >= kind.ndim > by_row):
            raise ValueError(f"{node.operation} takes a contiguous {kind}, not {operand}")
        return *shape[: kind.ndim - 1], int(np.prod(shape[kind.ndim - 1 :]))

    def _word(self, operand: Any) -> Terms:
        if isinstance(operand, Register):
            return operand, 0, ZERO, 0, 0
        if isinstance(operand, np.ndarray):
            self._arrays.append(operand)
            return ZERO, operand.ctypes.data, ZERO, 0, 0
        if not isinstance(operand, Tensor):
            return ZERO, operand, ZERO, 0, 0
        buffer = operand.buffer
        by_first = buffer.size * buffer.by_row  # FIRST is 0 outside a loop
        if buffer.base is not None:
            base, start, *_ = self._word(buffer.base)
            return base, start + operand.offset, ZERO, 0, by_first
        part, offset = self._places[buffer]
        if part is WHOLE:
            return part, operand.offset, ALL_ROWS, offset, by_first
        if part is LOCAL:
            return part, operand.offset, UBATCH, offset, 0
        return part, operand.offset + offset, ZERO, 0, 0

    def _program(self, formula: Formula, out: Tensor) -> list[Any]:
        """The operands of `elementwise.evaluate`."""
        inputs, steps = list[Tensor](), list[list[int]]()

        def value(item: Formula | Tensor) -> int:
            """Inputs count from 0 up, and steps from -1 down, until it is known how many inputs there are."""
            if isinstance(item, Tensor):
                inputs.append(item if item.shape == out.shape else item.broadcast_to(*out.shape))
                return len(inputs) - 1
            arguments = [value(argument) for argument in item.arguments]
            steps.append([item.code, arguments[0], arguments[-1]])
            return -len(steps)

        value(formula)
        numbered = [[code, *(n if n >= 0 else len(inputs) - n - 1 for n in pair)] for code, *pair in steps]
        tensors = [*inputs, out]
        (lines, by_line), (columns, by_column) = _two_axes(tensors)
        table = [
            [tensor, tensor.buffer.size * tensor.buffer.by_row, *strides]
            for tensor, *strides in zip(tensors, by_line, by_column, strict=True)
        ]
        return [self._rows, lines, columns, table, np.array(numbered, np.int64)]


def _two_axes(tensors: list[Tensor]) -> list[tuple[int, list[int]]]:
    """The length of each, and every tensor's stride. Axes that follow each other in all of them are one."""
    sizes = [tensor.dtype.itemsize for tensor in tensors]
    axes: list[tuple[int, list[int]]] = []
    for axis, length in enumerate(tensors[-1].shape):
        strides = [tensor.strides[axis] for tensor in tensors]
        if length == 1:
            continue
        if axes and axes[-1][1] == [stride * length for stride in strides]:
            length *= axes.pop()[0]
        axes.append((length, strides))
    if not axes or any(stride not in (0, size) for stride, size in zip(axes[-1][1], sizes, strict=True)):
        axes.append((1, sizes))
    if len(axes) > 2:
        raise ValueError(f"arithmetic on {tensors} has more than two axes that can't be joined")
    return [(1, sizes), *axes][-2:]
