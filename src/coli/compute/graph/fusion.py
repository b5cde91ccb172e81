"""Joining neighbouring nodes. The bits stay: every value goes through the same steps as before."""

from collections import Counter

from coli.compute.cpu import elementwise
from coli.compute.graph.builder import Buffer, Formula, Node, Tensor, tensors_in
from coli.compute.graph.ops.matrices import Products


def fuse(nodes: list[Node], output: Tensor | None) -> list[Node]:
    uses = Counter(tensor.buffer for tensor in tensors_in([[node.operands for node in nodes], output]))
    ends = {node.target for node in nodes}
    fused, gone = list[Node](), set[Node]()
    producers: dict[Buffer, Node] = {}  # formulas that may move into the only node that uses their result
    for node in nodes:
        if node.operation is elementwise.evaluate:
            formula, out = node.operands
            node.operands[0] = _inlined(formula, out, producers, gone)
            if uses[out.buffer] == 2 and out.fills_buffer:
                producers[out.buffer] = node
        if fused and node not in ends and fused[-1] not in ends and _share_inputs(fused[-1], node):
            fused[-1].operands[-1] += node.operands[-1]
            fused[-1].meta = Products(fused[-1].meta.matrices + node.meta.matrices)
        else:
            fused.append(node)
        if node.whole or node.target or node in ends:
            producers.clear()
    return [node for node in fused if node not in gone]


def _inlined(formula: Formula, out: Tensor, producers: dict[Buffer, Node], gone: set[Node]) -> Formula:
    arguments = list(formula.arguments)
    for n, argument in enumerate(arguments):
        if isinstance(argument, Tensor) and (producer := producers.get(argument.buffer)):
            inner, result = producer.operands
            alike = argument.fills_buffer and argument.shape == result.shape == out.shape
            alike &= len(out.shape) <= 2  # with more, the two may not agree on which axes to join
            if alike and _values(inner) + sum(map(_values, arguments)) <= elementwise.MOST_VALUES:
                arguments[n] = inner
                gone.add(producer)
    if formula.code == elementwise.COPY and isinstance(arguments[0], Formula):
        return arguments[0]
    return Formula(formula.code, tuple(arguments))


def _values(formula: Formula | Tensor) -> int:
    return 1 + sum(map(_values, formula.arguments)) if isinstance(formula, Formula) else 1


def _share_inputs(one: Node, other: Node) -> bool:
    """Whether both multiply the same rows, quantised alike."""
    if not (isinstance(one.meta, Products) and isinstance(other.meta, Products)):
        return False
    matrices = [node.meta.matrices[0] for node in (one, other)]
    kinds = {(each.encoding.group, each.encoding.integer_inputs, each.heads) for each in matrices}
    return one.operands[0].buffer is other.operands[0].buffer and len(kinds) == 1
