"""Telling whether the in-place operators of a graph can be read as ordinary ones.

They can if nothing looks at the memory that one wrote to except through its result. That holds
for `relu_` and `+=` in nearly every net, and saves PyTorch's slow rewrite of the graph.
"""

import operator
from collections.abc import Collection

from torch import fx

from stridewise.formats.from_torch.walk import operator_name

UNDECLARED_ALIASES = ("dropout", "type_as", "atleast", "broadcast", "meshgrid", "unsafe", "einsum")
"""Parts of the names of operators that may return their input, though no schema says so."""


def _may_alias(node: fx.Node) -> bool:
    """Whether the result may share memory with the first argument."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return node.target is operator.getitem or "wrap_with" in operator_name(node.target)
    declared = any(result.alias_info for result in schema.returns)
    return declared or any(part in schema.name for part in UNDECLARED_ALIASES)


def written_arguments(node: fx.Node) -> list[int]:
    arguments = getattr(getattr(node.target, "_schema", None), "arguments", ())
    return [i for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]


def has_visible_mutation(module: fx.GraphModule, user_inputs: Collection[object]) -> bool:
    inner = [m for m in module.modules() if m is not module and isinstance(m, fx.GraphModule)]
    if any(written_arguments(node) for body in inner for node in body.graph.nodes):
        return True
    place = {node: i for i, node in enumerate(module.graph.nodes)}
    sharing: dict[fx.Node, set[fx.Node]] = {}
    for node in module.graph.nodes:
        sources = node.all_input_nodes if _may_alias(node) else []
        if written := written_arguments(node):
            if written != [0] or not isinstance(node.args[0], fx.Node):
                return True
            sources = [node.args[0]]
            for alias in sharing[sources[0]]:
                is_state = alias.op == "placeholder" and alias.name not in user_inputs
                if is_state or any(place[user] > place[node] for user in alias.users):
                    return True
        group = {node}.union(*(sharing[source] for source in sources))
        sharing.update(dict.fromkeys(group, group))
    return False
