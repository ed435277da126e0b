"""Running an exported program, and keeping every tensor that it computes."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from graph_protocol import InputError
from irloom._commands.comparing.comparison import Recording
from irloom._commands.comparing.pairing import Array, Recorded
from irloom._commands.torch_inputs import as_array, choose_inputs, torch_dtypes, traced_inputs
from irloom._torch.private import pytree


class TorchRecorder:
    """A `Recorder`. An input that is not given is the program's own example."""

    # An example has no open dimension, and comes before an input that is made up.
    open_dimensions = -1

    def __init__(self, program: ExportedProgram) -> None:
        self._program, self.inputs = program, list(torch_dtypes(program))
        self.names = set(self.inputs)
        if program.example_inputs is None:
            self.open_dimensions = sys.maxsize

    def complete(
        self, arrays: Mapping[str, Array], shapes: Mapping[str, Any], values: Mapping[str, Any]
    ) -> dict[str, Array]:
        if pinned := [name for name in (*shapes, *values) if name not in arrays]:
            raise InputError(
                f"--shape and --value are for ONNX models; give {pinned[0]!r} in --inputs"
            )
        leaves = choose_inputs(self._program, dict(arrays), {})
        chosen = dict(zip(traced_inputs(self._program), leaves, strict=True))
        return {name: as_array(chosen[name]) for name in self.inputs}

    def record(self, feed: Mapping[str, Array]) -> Recording:
        leaves = choose_inputs(self._program, dict(feed), {})
        interpreter = _Interpreter(self._program.module())
        with torch.no_grad():
            torch.manual_seed(0)
            results = pytree.tree_leaves(interpreter.run(*leaves, enable_io_processing=False))
        returned = pytree.tree_leaves(interpreter.graph.output_node().args)
        outputs: dict[str, Array] = {}
        for result, node in zip(results, returned, strict=True):
            if isinstance(result, torch.Tensor | int | float):
                name, sources = f"output {len(outputs)}", (getattr(node, "name", ""),)
                outputs[name] = as_array(result)
                interpreter.trace[name] = Recorded([], name, "", (), sources)
        return outputs, interpreter.trace


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.trace: dict[str, Recorded] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node.op == "call_function":
            layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
            operator = getattr(node.target, "__name__", str(node.target))
            self.trace[node.name] = Recorded(
                readings=[as_array(result)] if isinstance(result, torch.Tensor) else [],
                node=" in ".join([operator, *layers[-1:]]),
                op=operator.partition(".")[0].strip("_"),
                module=tuple(layers[-1].split(".")) if layers else (),
                sources=tuple(source.name for source in node.all_input_nodes),
            )
        return result
