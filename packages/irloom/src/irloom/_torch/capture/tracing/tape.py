"""The graph that `torch.export` is recording, which gains inputs and is taken as the trace ends.

Export would make a fake tensor for each weight and each tensor of a cache, and afterwards spend
seconds on naming, checking and printing a program that is never saved. So it is given only the
inputs that differ, and is stopped when `forward` returns.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from irloom._torch import private
from irloom._torch.capture.state.recorder import Unfollowed


class Recording(NamedTuple):
    """A graph that takes `tensors`, which are real, and then the values that were traced."""

    module: fx.GraphModule
    tensors: list[torch.Tensor]


class Tape:
    """It is made inside a trace. `given` are the placeholders that export has made."""

    def __init__(self) -> None:
        self.tracer, self.fake_mode = private.current_tracer(), private.current_fake_mode()
        self.graph: fx.Graph = self.tracer.graph
        self.tracer.record_stack_traces = False
        self.given = self.graph.find_nodes(op="placeholder")
        self._tensors: dict[fx.Node, torch.Tensor] = {}
        self._serials = itertools.count()

    def add_weight(self, real: torch.Tensor) -> torch.Tensor:
        """A fake tensor that stands for a real one, as an input of the graph."""
        fake = private.fake_of(real, self.fake_mode)
        self._tensors[self.add_input(fake, "weight")] = real
        return fake

    def add_input(self, value: Any, name: str) -> fx.Node:
        with self.graph.inserting_before():
            node = self.graph.placeholder(f"{name}{next(self._serials)}")
        if isinstance(value, torch.Tensor):
            private.bind_fake(value, node, self.tracer)
            value = private.copy_fake(value)
        node.meta["val"] = value
        return node

    def return_(self, outputs: Sequence[Any]) -> None:
        self.graph.output(
            tuple(self.tracer.create_arg(self.tracer.unwrap_proxy(x)) for x in outputs)
        )

    def finish(self, inputs: Sequence[fx.Node], with_gradients: bool) -> Recording:
        """Call it once export has been left. `inputs` are the placeholders that are no weights."""
        graph, root = self.graph, self.tracer.root
        _erase_idle_nodes(graph, with_gradients)
        self._lift_constants()
        used = [node for node in self._tensors if node.users]
        for node in self._tensors.keys() - used:
            graph.erase_node(node)
        for node in reversed([*used, *inputs]):
            if node is not (first := next(iter(graph.nodes))):
                first.prepend(node)
        module = private.finish_trace(root, graph, self.fake_mode)
        return Recording(module, [self._tensors[node] for node in used])

    def _lift_constants(self) -> None:
        placeholders: dict[int, fx.Node] = {}
        for node in self.graph.find_nodes(op="get_attr"):
            constant = getattr(self.tracer.root, str(node.target))
            if not isinstance(constant, torch.Tensor):
                continue
            if private.is_wrapper(constant):
                kind = type(constant).__name__
                raise Unfollowed(f"forward gives a tensor subclass ({kind}) to one of torch's ops")
            if id(constant) not in placeholders:
                fake = private.fake_of(constant, self.fake_mode)
                placeholders[id(constant)] = self.add_input(fake, "constant")
                self._tensors[placeholders[id(constant)]] = constant
            node.replace_all_uses_with(placeholders[id(constant)])
            self.graph.erase_node(node)


def _erase_idle_nodes(graph: fx.Graph, with_gradients: bool) -> None:
    """Erase the profiler's marks, and switches of modes that leave them as kernels run."""
    idle = [node for node in graph.nodes if private.is_profiler_mark(node.target)]
    grad_switches = graph.find_nodes(op="call_function", target=private.set_grad_enabled)
    if all(node.args[0] == with_gradients for node in grad_switches):
        idle += grad_switches
    autocasts = graph.find_nodes(op="call_function", target=private.enter_autocast)
    if not any(node.args[2] for node in autocasts):  # its argument `enabled`
        idle += [*autocasts, *(end for node in autocasts for end in node.users)]
    for node in reversed(idle):
        graph.erase_node(node)
