"""Quantising an exported program. Each weight becomes two parameters: its codes and its scales."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import TensorArgument

from irloom._torch import private
from irloom._torch.aten.layers import quantized
from irloom._torch.quantization.rounding import Rounded, round_layers
from irloom._torch.regions.choosing.support import writes
from irloom._torch.regions.examples import example

aten = torch.ops.aten


def quantized_program(program: ExportedProgram, bits: int) -> ExportedProgram:
    graph, signature = fx.Graph(), program.graph_signature
    graph.output(graph.graph_copy(program.graph, {}))
    for node, original in zip(graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # which the signature goes by. A copy avoids those of builtins
    inputs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    state = dict(program.state_dict)
    weights = {node: state[spec.target] for node, spec in inputs.items() if spec.target in state}
    layers = {node: flag for node in weights if (flag := _is_transposed(node)) is not None}
    embeddings = graph.find_nodes(op="call_function", target=aten.embedding.default)
    rounded = round_layers(
        {node: weights[node].T if flag else weights[node] for node, flag in layers.items()},
        bits,
        {weights[x.args[0]].shape for x in embeddings if x.args[0] in weights},
    )

    specs = []
    for node, spec in inputs.items():
        if node not in rounded:
            specs.append(spec)
            continue
        parts = []
        for field, tensor in zip(Rounded._fields, rounded[node], strict=True):
            with graph.inserting_before(node):
                parts.append(part := graph.placeholder(f"{node.name}_{field}"))
            part.target, target = part.name, f"{spec.target}_{field}"
            part.meta["val"] = example(node).fake_mode.from_tensor(tensor, static_shapes=True)
            state[target] = torch.nn.Parameter(tensor, requires_grad=False)
            specs.append(dataclasses.replace(spec, arg=TensorArgument(part.name), target=target))
        for user in list(node.users):
            _rewrite(user, node, parts, layers[node])
        del state[spec.target]
        graph.erase_node(node)
    result: ExportedProgram = private.with_graph(program, graph, specs, state)
    return result


def _is_transposed(weight: fx.Node) -> bool | None:
    """Whether a weight is (inputs, outputs). It is None for one that is no linear layer's."""
    if example(weight).ndim != 2 or any(map(writes, weight.users)):
        return None
    for user in weight.users:
        if user.target is aten.linear.default and user.args[1] is weight:
            return False
        if _multiplies_by(user, weight):
            return True
        if _is_transpose(user) and any(_multiplies_by(each, user) for each in user.users):
            return False
    return None


def _multiplies_by(node: fx.Node, matrix: fx.Node) -> bool:
    is_product = node.target in (aten.mm.default, aten.addmm.default, aten.matmul.default)
    return (
        is_product and node.args[-1] is matrix and matrix not in node.args[:-1] and not node.kwargs
    )


def _is_transpose(node: fx.Node) -> bool:
    if node.target is aten.permute.default:
        return list(node.args[1]) == [1, 0]  # type: ignore[arg-type]
    return node.target in (aten.t.default, aten.numpy_T.default)


def _rewrite(user: fx.Node, weight: fx.Node, parts: list[fx.Node], is_transposed: bool) -> None:
    """Make one user of a weight take its codes and scales."""
    args, old = user.args, example(weight)

    def call(op: Any, *arguments: Any) -> fx.Node:
        with user.graph.inserting_before(user):
            node = user.graph.call_function(op, arguments)
        node.meta = user.meta | {"val": op(*fx.node.map_arg(arguments, example))}
        return node

    if user.target is aten.linear.default and args[1] is weight and not is_transposed:
        user.target, user.args = quantized.linear, (args[0], *parts, (*args, None)[2])
    elif is_transposed and _multiplies_by(user, weight):
        bias = args[0] if user.target is aten.addmm.default else None
        user.target, user.args = quantized.linear, (args[-2], *parts, bias)
    elif (
        not is_transposed
        and _is_transpose(user)
        and all(_multiplies_by(x, user) for x in user.users)
    ):
        for product in list(user.users):
            _rewrite(product, user, parts, is_transposed=True)
        user.graph.erase_node(user)
    elif user.target is aten.embedding.default and not is_transposed:
        rows = [call(aten.embedding.default, part, args[1]) for part in parts]
        user.target, user.args = quantized.dequantize, (*rows, old.shape[1], old.dtype)
    else:
        floats = call(quantized.dequantize, *parts, old.shape[not is_transposed], old.dtype)
        user.replace_input_with(weight, call(aten.t.default, floats) if is_transposed else floats)
