"""Running an exported program, and keeping every tensor that it computes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from graph_protocol import InputError
from irloom._commands.comparison import Array, Recording
from irloom._torch.private import pytree


class TorchRecorder:
    """A `Recorder`. An input that is not given is the program's own example."""

    # An example has no open dimension, and comes before an input that is made up.
    open_dimensions = -1

    def __init__(self, program: ExportedProgram) -> None:
        if program.example_inputs is None:
            raise InputError("the program was saved without example inputs")
        self._module = program.module()
        specs = (s for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT)
        leaves = pytree.tree_leaves(program.example_inputs)
        self._examples = {spec.arg.name: leaf for spec, leaf in zip(specs, leaves, strict=True)}
        self.inputs = [name for name, x in self._examples.items() if isinstance(x, torch.Tensor)]
        self.names = set(self.inputs)

    def complete(
        self, arrays: Mapping[str, Array], shapes: Mapping[str, Any], values: Mapping[str, Any]
    ) -> dict[str, Array]:
        if pinned := [name for name in (*shapes, *values) if name not in arrays]:
            raise InputError(
                f"--shape and --value are for ONNX models; give {pinned[0]!r} in --inputs"
            )
        return {name: _as_array(self._examples[name]) for name in self.inputs} | dict(arrays)

    def record(self, feed: Mapping[str, Array]) -> Recording:
        leaves = [
            _like(feed[name], example) if name in feed else example
            for name, example in self._examples.items()
        ]
        interpreter = _Interpreter(self._module)
        with torch.no_grad():
            torch.manual_seed(0)
            results = pytree.tree_leaves(interpreter.run(*leaves, enable_io_processing=False))
        kept = (x for x in results if isinstance(x, torch.Tensor | int | float))
        outputs = {f"output {index}": _as_array(x) for index, x in enumerate(kept)}
        return outputs, interpreter.tensors


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.tensors: dict[str, tuple[list[Array], str]] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node.op == "call_function" and isinstance(result, torch.Tensor):
            layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
            operator = getattr(node.target, "__name__", str(node.target))
            self.tensors[node.name] = [_as_array(result)], " in ".join([operator, *layers[-1:]])
        return result


def _as_array(value: torch.Tensor | float) -> Array:
    """A copy, since the program may write to the tensor later."""
    tensor = torch.as_tensor(value).to_dense()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy(force=True).astype(ml_dtypes.bfloat16)
    is_tiny = tensor.is_floating_point() and tensor.element_size() == 1
    return np.array((tensor.half() if is_tiny else tensor).numpy(force=True))


def _like(array: Array, example: torch.Tensor) -> torch.Tensor:
    plain = array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array
    return torch.tensor(plain).to(example)
