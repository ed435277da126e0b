"""From whatever the user passes to a graph and a fake for each of its placeholders."""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from fx_analysis._analyze.kernels import Fakes
from fx_analysis._load import first_line, quiet
from fx_analysis._nodes import example, tensors_in
from fx_analysis._private import pytree
from graph_protocol import InputError

_EXPORTABLE = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def prepare(program: Any, inputs: Any, fakes: Fakes) -> tuple[fx.Graph, list[Any]]:
    if isinstance(program, fx.GraphModule):
        fakes.weights_of(program)
        return program.graph, _traced_arguments(program.graph, inputs, fakes)
    if isinstance(program, nn.Module):
        program, inputs = _export(program, inputs), None
    if not isinstance(program, ExportedProgram):
        kind = type(program).__name__
        raise TypeError(f"expected an ExportedProgram or an nn.Module, not {kind}")
    return program.graph, _exported_arguments(program, inputs, fakes)


def _split(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def _export(module: nn.Module, inputs: Any) -> ExportedProgram:
    name = type(module).__name__
    if inputs is None:
        raise TypeError(f"a {name} needs example inputs: analyze(module, example_inputs)")
    try:
        with quiet(), module.register_forward_hook(lambda _, args, result: _plain(result)):
            return torch.export.export(module, *_split(inputs))
    except Exception as error:  # The module's own code may raise anything.
        raise InputError(f"torch.export cannot trace {name}: {first_line(error)}") from error


def _plain(result: Any) -> Any:
    """A result with each object that export would refuse, such as a cache, as its tensors."""

    def opened(leaf: Any) -> Any:
        is_object = hasattr(leaf, "__dict__") and not isinstance(leaf, _EXPORTABLE)
        return _tensors_within(leaf) if is_object else leaf

    return pytree.tree_map(opened, result)


def _tensors_within(root: Any) -> list[torch.Tensor]:
    found, seen = [root], {id(root)}
    for each in found:
        if not isinstance(each, (*_EXPORTABLE, nn.Module, type, types.ModuleType)):
            for leaf in pytree.tree_leaves(list(getattr(each, "__dict__", {}).values())):
                found += [] if id(leaf) in seen else [leaf]
                seen.add(id(leaf))
    return tensors_in(found)


def _exported_arguments(program: ExportedProgram, inputs: Any, fakes: Fakes) -> list[Any]:
    recorded = None if fakes.sizes else program.example_inputs
    given = recorded if inputs is None else _split(inputs)
    try:
        leaves = iter(program.call_spec.in_spec.flatten_up_to(given) if given else ())
    except ValueError as error:
        raise InputError(f"the inputs do not fit the program: {first_line(error)}") from error
    state = {**program.constants, **program.state_dict}
    placeholders = program.graph.find_nodes(op="placeholder")
    arguments = []
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        value = state.get(spec.target, example(node))
        if spec.kind == InputKind.USER_INPUT:
            value = next(leaves, value)
            _require_fit(node, value)
            arguments.append(fakes.like(value))
        elif isinstance(value, torch.Tensor):
            constant = spec.kind == InputKind.CONSTANT_TENSOR
            arguments.append(fakes.weight(value, spec.target or node.name, constant=constant))
        else:
            arguments.append(value)
    return arguments


def _require_fit(node: fx.Node, value: Any) -> None:
    """An exported program has its static sizes built into its nodes."""
    traced = example(node)
    if not isinstance(traced, torch.Tensor) or value is traced:
        return
    shape = tuple(value.shape) if isinstance(value, torch.Tensor) else None
    if (
        shape is None
        or len(shape) != traced.dim()
        or any(
            isinstance(fixed, int) and fixed != size
            for fixed, size in zip(traced.shape, shape, strict=True)
        )
    ):
        found = type(value).__name__ if shape is None else shape
        raise InputError(f"{node} was exported with the shape {tuple(traced.shape)}, not {found}")


def _traced_arguments(graph: fx.Graph, inputs: Any, fakes: Fakes) -> list[Any]:
    placeholders = graph.find_nodes(op="placeholder")
    args, kwargs = ((), {}) if inputs is None else _split(inputs)
    if inputs is not None and hasattr(graph._codegen, "pytree_info"):
        # Such a module flattens its arguments before the graph sees them.
        args, kwargs = tuple(pytree.tree_leaves((args, kwargs))), {}
    given = _match(placeholders, args, kwargs)
    arguments = []
    for node in placeholders:
        recorded = [example(node)] if inputs is None and example(node) is not None else []
        choices = [given[node]] if node in given else [*recorded, *node.args]
        if not choices:
            raise InputError(f"{node.target} needs an example: analyze(module, example_inputs)")
        # Dynamo passes the weights as arguments, and marks the buffers among them.
        is_buffer = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
        is_weight = is_buffer or isinstance(choices[0], nn.Parameter)
        value = choices[0]
        arguments.append(fakes.weight(value, node.name) if is_weight else fakes.like(value))
    return arguments


def _match(
    placeholders: list[fx.Node], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[fx.Node, Any]:
    """Pair arguments with placeholders as a call would."""
    given: dict[fx.Node, Any] = {}
    for node in placeholders:
        name = str(node.target)
        if name.startswith("**"):
            given[node], kwargs = kwargs, {}
        elif name.startswith("*"):
            given[node], args = args, ()
        elif args:
            given[node], args = args[0], args[1:]
        elif name in kwargs:
            given[node] = kwargs.pop(name)
    if args or kwargs:
        expected = ", ".join(str(node.target) for node in placeholders)
        raise InputError(f"the inputs do not fit the graph, which takes ({expected})")
    return given
