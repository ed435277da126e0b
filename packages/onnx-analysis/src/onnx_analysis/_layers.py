"""The layers of the model that a graph was exported from.

ONNX graphs are flat, but exporters leave a trail. `torch.onnx.export` lists each node's modules in
its metadata, and older exporters name a node by a path, such as `/encoder/layer.0/MatMul`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile, zip_longest
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

_MAX_DEPTH = 32
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")


class Layer(NamedTuple):
    """A module's full name, and its class if the exporter recorded that."""

    name: str
    kind: str | None = None


Stack: TypeAlias = tuple[Layer, ...]


def layers_of(nodes: Sequence[ir.Node], *, nested: bool) -> dict[ir.Node, Stack]:
    """The layers around each of one graph's nodes, outermost first. `nodes` is in running order.

    A `nested` graph already lies inside the layers that all of its nodes name, so these are left
    out. A node that names none, as those that an optimiser adds, joins the nodes that use it.
    """
    named = {node: stack for node in nodes if (stack := _stack(node)) is not None}
    outer = len(_shared(named.values())) if nested else 0
    stacks = {node: _inside(stack, outer) for node, stack in named.items()}
    for node in reversed(nodes if named else ()):
        if node not in stacks:
            users = (use.node for value in node.outputs for use in value.uses())
            stacks[node] = _shared(stacks.get(user, ()) for user in users)
    return stacks


def module_path(stack: Stack) -> tuple[str, ...]:
    """The innermost layer's path in torch, such as `mlp`, `0` for `/mlp/mlp.0/Gemm`."""
    path: list[str] = []
    outer = ""
    for step in stack[-1].name.split("/") if stack else ():
        path += step.removeprefix(f"{outer}.").split(".")
        outer = step
    return tuple(path)


def exported_op(node: ir.Node, result: str) -> str:
    """The ATen op whose `result` this node gives, as far as its metadata says, or else its own."""
    names = _listed(node, "pkg.torch.onnx.name_scopes")
    if names and names[-1] == result:
        return result.rstrip("_0123456789")
    return node.op_type.lower()


def _stack(node: ir.Node) -> Stack | None:
    if names := _listed(node, "pkg.torch.onnx.name_scopes"):
        # Each list starts with the model itself, and ends with the operator.
        kinds = (
            kind.rpartition(".")[2] for kind in _listed(node, "pkg.torch.onnx.class_hierarchy")
        )
        layers = [Layer(name, kind) for name, kind in zip_longest(names[:-1], kinds) if name]
        return tuple(layers[:_MAX_DEPTH])
    # TensorFlow's converters join the names of the nodes that they merge with semicolons.
    path = (node.name or "").partition(";")[0]
    if "/" not in path:
        return None
    steps = [step for step in path.split("/")[:-1] if step][:_MAX_DEPTH]
    return tuple(Layer("/".join(steps[: depth + 1])) for depth in range(len(steps)))


def _listed(node: ir.Node, key: str) -> list[str]:
    """The strings of a metadata entry that is the text of a Python list."""
    return ["".join(found) for found in _QUOTED.findall(node.metadata_props.get(key, ""))]


def _shared(stacks: Iterable[Stack]) -> Stack:
    levels = zip(*stacks, strict=False)
    return tuple(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _inside(stack: Stack, outer: int) -> Stack:
    prefix = f"{stack[outer - 1].name}/" if outer else ""
    return tuple(Layer(layer.name.removeprefix(prefix), layer.kind) for layer in stack[outer:])
