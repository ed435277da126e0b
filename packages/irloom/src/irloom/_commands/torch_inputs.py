"""Choosing the inputs that a saved program runs on."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from fx_analysis._internal import Shapes, bind_sizes, size_at
from graph_protocol import InputError
from irloom._commands.inputs import Arrays, Dtypes
from irloom._torch.private import pytree
from irloom._torch.regions.examples import example

_MOST_ELEMENTS = 1 << 28


def traced_inputs(program: ExportedProgram) -> dict[str, Any]:
    """What export recorded for each of the user's inputs: a fake tensor, or a number."""
    placeholders = program.graph.find_nodes(op="placeholder")
    pairs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    return {node.name: example(node) for node, spec in pairs if spec.kind == InputKind.USER_INPUT}


def torch_dtypes(program: ExportedProgram) -> Dtypes:
    traced = traced_inputs(program).items()
    tensors = {name: x for name, x in traced if isinstance(x, torch.Tensor)}
    return {name: as_array(torch.empty(0, dtype=x.dtype)).dtype for name, x in tensors.items()}


def with_shapes_of(arrays: Arrays, shapes: Shapes) -> Shapes:
    """`shapes`, and those of the arrays."""
    if both := sorted(arrays.keys() & shapes.keys()):
        raise InputError(f"{both[0]!r} is in --inputs, so it cannot have a --shape too")
    return {**shapes, **{name: array.shape for name, array in arrays.items()}}


def choose_inputs(program: ExportedProgram, arrays: Arrays, shapes: Shapes) -> list[Any]:
    """A value for each input: its array, or else its example at the sizes that the others imply."""
    shapes, traced = with_shapes_of(arrays, shapes), traced_inputs(program)
    sizes = bind_sizes(program, shapes) if shapes else {}
    examples = {}
    if program.example_inputs is not None:
        leaves = program.call_spec.in_spec.flatten_up_to(program.example_inputs)
        examples = dict(zip(traced, leaves, strict=True))
    chosen = []
    for name, fake in traced.items():
        if name in arrays:
            chosen.append(_as_tensor(arrays[name], fake))
        elif not isinstance(fake, torch.Tensor):
            chosen.append(examples.get(name, size_at(fake, sizes)))
        elif name not in examples:
            reason = "the program was saved without example inputs"
            raise InputError(f"{reason}; give {name!r} in --inputs")
        elif sizes:
            chosen.append(_resized(name, examples[name], [size_at(n, sizes) for n in fake.shape]))
        else:
            chosen.append(examples[name])
    return chosen


def set_examples(program: ExportedProgram, arrays: Arrays, shapes: Shapes) -> None:
    """Make the chosen inputs the program's example."""
    leaves = choose_inputs(program, arrays, shapes)
    program.example_inputs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)


def as_array(value: torch.Tensor | float) -> np.ndarray[Any, Any]:
    """A copy, since the program may write to the tensor later."""
    tensor = torch.as_tensor(value).to_dense()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy(force=True).astype(ml_dtypes.bfloat16)
    is_tiny = tensor.is_floating_point() and tensor.element_size() == 1
    return np.array((tensor.half() if is_tiny else tensor).numpy(force=True))


def _as_tensor(array: np.ndarray[Any, Any], like: torch.Tensor) -> torch.Tensor:
    plain = array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array
    return torch.tensor(plain.copy("C")).to(like.device, like.dtype)


def _resized(name: str, tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """An example that is cut or repeated, so that any indices in it stay valid."""
    if math.prod(shape) > max(_MOST_ELEMENTS, tensor.numel()):
        raise InputError(f"the input {name!r} would have over {_MOST_ELEMENTS:,} elements")
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            picks = torch.arange(size, device=tensor.device) % tensor.shape[axis]
            tensor = tensor.index_select(axis, picks)
    return tensor
