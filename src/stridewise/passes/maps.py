"""Turns each chain of elementwise operators into one `Map`."""

from collections.abc import Sequence
from typing import cast

from stridewise.base.dtypes import BYTES, FLOATS
from stridewise.graph import Cast, Elementwise, Graph, Node, Value
from stridewise.graph.operators.fused import Formula, Instruction, LookUp, Map, StoredCast
from stridewise.passes.editor import layers_of

MOST_NODES = 24
"""The most nodes in one formula, since an epilogue is emitted for every register of a tile."""


def merge_elementwise(graph: Graph) -> Graph:
    """Merges each elementwise node into the chain of its readers, unless that repeats work.

    A float that is rounded to 8 bits ends its chain, since it is then cheap to store. It goes on
    only towards more bytes or a model's output, and only along one branch of a sum. A chain that
    makes bytes may run over its length, to reach the bytes that it starts from.
    """
    consumers, outputs = graph.consumers(), set(graph.outputs)
    chain_of: dict[Node, list[Node]] = {}
    roundings: dict[Node, int] = {}  # how many lie between a node and its chain's result
    most_roundings: dict[Node, int] = {}  # for the last node of each chain
    for node in reversed(graph.nodes):
        if not isinstance(node.op, Elementwise | Cast | LookUp):
            continue
        first, *others = [chain_of.get(reader) for reader in consumers[node.output]] or [None]
        is_rounding = node.output.dtype in BYTES and node.inputs[0].dtype in FLOATS
        is_rounding |= isinstance(node.op, LookUp)
        runs_over = first is not None and first[0].output.dtype in BYTES and not is_rounding
        joins = (
            first is not None
            and not isinstance(node.op, StoredCast)
            and all(other is first for other in others)
            and node.output not in outputs
            and node.output.shape == first[0].output.shape
            and len(first) < MOST_NODES * (1 + runs_over)
        )
        roundings[node] = max(map(roundings.__getitem__, consumers[node.output])) if joins else 0
        if first and joins and is_rounding:
            last = first[0]
            is_wanted = last.output.dtype in BYTES or last.output in outputs
            joins = is_wanted and roundings[node] == most_roundings.get(last, 0)
            roundings[node] = joins * (roundings[node] + 1)
            most_roundings[last] = most_roundings.get(last, 0) + joins
        chain_of[node] = first if first and joins else []
        chain_of[node].append(node)
    nodes = [
        as_map(chain_of[node][::-1]) if node in chain_of else node
        for node in graph.nodes
        if node not in chain_of or chain_of[node][0] is node
    ]
    return Graph(graph.inputs, graph.outputs, nodes)


def as_map(chain: Sequence[Node]) -> Node:
    """One node for a chain, of which only the last result is needed."""
    made = {node.output for node in chain}
    outside = list(dict.fromkeys(x for node in chain for x in node.inputs if x not in made))
    tensors = [x for x in outside if x.data is None or x.data.size != 1]
    rank = max((len(x.shape) for x in tensors), default=-1)
    # A constant of one element becomes a literal, unless the result has its axes from it.
    inputs = [x for x in outside if x in tensors or len(x.shape) > rank]
    numbers = {value: number for number, value in enumerate(inputs)}
    steps: list[Instruction] = []

    def append(value: Value, step: Instruction) -> None:
        numbers[value] = len(inputs) + len(steps)
        steps.append(step)

    for node in chain:
        for value in node.inputs:
            if value not in numbers and value.data is not None:
                number = (float if value.dtype in FLOATS else int)(value.data.item())
                append(value, Instruction("literal", (), value.dtype, repr(number)))
        append(node.output, _instruction(node, tuple(numbers[value] for value in node.inputs)))
    op = Map(Formula(len(inputs), tuple(steps)))
    return Node(op, tuple(inputs), chain[-1].outputs, layers_of(*chain))


def _instruction(node: Node, arguments: tuple[int, ...]) -> Instruction:
    if isinstance(node.op, LookUp):
        return Instruction("look_up", arguments, node.op.dtype, node.op.table)
    function = node.op.function if isinstance(node.op, Elementwise) else "cast"
    return Instruction(function, arguments, node.output.dtype)


def with_first_input(node: Node, leader: Value) -> tuple[Formula, tuple[Value, ...]]:
    """A map's formula and inputs, rearranged so that `leader` is the first."""
    formula, position = cast(Map, node.op).formula, node.inputs.index(leader)
    swap = {0: position, position: 0}
    steps = (
        step._replace(arguments=tuple(swap.get(number, number) for number in step.arguments))
        for step in formula.steps
    )
    inputs = tuple(node.inputs[swap.get(number, number)] for number in range(formula.inputs))
    return Formula(formula.inputs, tuple(steps)), inputs
