"""Copying a model, with chosen branches and calls spliced into the graphs around them."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from graph_protocol import InputError
from onnx_analysis._calls import Argument, bind_attributes, bind_operands, resolve_attributes
from onnx_analysis._files.convert import HAS_TRAINING_INFO, as_attribute_of
from onnx_analysis._graph import OnnxGraph, default_attributes, graphs_of
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation.run import Run
from onnx_analysis._rewrite.tidy import Names


class _Home(NamedTuple):
    """The graphs of the node or function that has an attribute, and the frame that they capture."""

    bodies: Mapping[str, OnnxGraph]
    frame: Frame | None


_Argument: TypeAlias = Argument[ir.Attr, _Home]


@dataclass
class Frame:
    """One copy of one scope. `values` maps the originals to their copies, or None if omitted.

    `arguments` are what attribute references stand for, if the scope is part of an inlined call.
    """

    scope: OnnxGraph
    run: Run | None
    arguments: Mapping[str, _Argument] | None
    values: dict[ir.Value, ir.Value | None] = field(default_factory=dict)

    def find(self, value: ir.Value | None) -> ir.Value | None:
        if value is not None and value not in self.values:
            self.values[value] = fresh(value)
        return None if value is None else self.values[value]

    def get(self, value: ir.Value) -> ir.Value:
        if (found := self.find(value)) is None:
            raise InputError(f"{self.scope.path()}: {value.name!r} is needed, but a call omits it")
        return found


@dataclass
class Body:
    """The contents of a graph that is being built."""

    nodes: list[ir.Node] = field(default_factory=list)
    initializers: list[ir.Value] = field(default_factory=list)


@dataclass
class Copier:
    """Copies come out sorted, share their tensors with the original, and return no outer value.

    The copy follows the runs in `visit`. Of those, the branches and calls in `inline` replace their
    node, and the graphs in `hoist` are also copied in front of theirs, with open inputs. Wherever a
    run reads a value in `given`, it reads the replacement.
    """

    program: ModelIndex
    visit: Collection[Run] = ()
    inline: Collection[Run] = ()
    hoist: Collection[Run] = ()
    given: Mapping[tuple[Run | None, ir.Value], ir.Value] = field(default_factory=dict)
    # The frames whose nodes went into the main graph.
    frames: dict[Run | None, Frame] = field(default_factory=dict)
    _inlined_opsets: dict[str, int] = field(default_factory=dict)

    def main(self, run: Run | None) -> tuple[Frame, Body]:
        body = Body()
        frame = self.frames[run] = self._enter(self.program.main, run, None)
        self._fill(frame, body, is_main=True)
        return frame, body

    def model(
        self, body: Body, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
    ) -> ir.Model:
        """A model with this main graph, and the original's opsets, functions and metadata."""
        original = self.program.model
        if original.meta.get(HAS_TRAINING_INFO) or getattr(original, "device_configurations", ()):
            raise InputError(
                "a rewrite would lose the model's training or multi-device information"
            )
        graph = _graph(self.program.main, body, inputs, outputs)
        graph.opset_imports.update(original.opset_imports)
        for domain in sorted(self._inlined_opsets.keys() - self.program.opsets(self.program.main)):
            graph.opset_imports[domain] = self._inlined_opsets[domain]
        fields = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
        model = ir.Model(
            graph,
            ir_version=original.ir_version,
            functions=[self._function(function) for function in self.program.functions],
            metadata_props=dict(original.metadata_props),
            **{name: getattr(original, name) for name in fields},
        )
        model.meta.update(original.meta)
        return model

    @cached_property
    def _names(self) -> Names:
        return Names(value.name for scope in self.program.scopes for value in scope.values())

    def _function(self, function: ir.Function) -> ir.Function:
        graph = self._copy(self._enter(self.program.functions[function], None, None))
        graph.opset_imports.update(function.opset_imports)
        home = _Home(self.program.defaults[function], None)
        defaults = [
            self._attribute(name, Argument(attribute, home), None)
            for name, attribute in function.attributes.items()
        ]
        return ir.Function(
            function.domain,
            function.name,
            function.overload,
            graph=graph,
            attributes=defaults,
        )

    def _enter(self, scope: OnnxGraph, run: Run | None, outer: Frame | None) -> Frame:
        frame = Frame(scope, run, None if outer is None else outer.arguments)
        if outer is not None:
            frame.values = {value: outer.find(value) for value in self.program.captures[scope]}
        if self.given and run is not None:
            own = (value for value in scope.values() if (run, value) in self.given)
            frame.values.update({value: self.given[run, value] for value in own})
        return frame

    def _copy(self, frame: Frame) -> ir.Graph:
        body = Body()
        self._fill(frame, body, is_main=False)
        own = {*body.initializers, *(value for node in body.nodes for value in node.outputs)}
        inputs = [frame.get(value) for value in frame.scope.graph.inputs]
        own.update(inputs)
        outputs = [frame.get(value) for value in frame.scope.outputs()]
        for index, value in enumerate(outputs):
            if value not in own and frame.scope.parent is not None:
                outputs[index] = fresh(frame.scope.graph.outputs[index])
                outputs[index].name = self._names.like(value.name)
                body.nodes.append(identity(value, outputs[index]))
        return _graph(frame.scope, body, inputs, outputs)

    def _fill(self, frame: Frame, body: Body, *, is_main: bool) -> None:
        for value in frame.scope.graph.initializers.values():
            if (frame.run, value) not in self.given:
                body.initializers.append(frame.get(value))
                body.initializers[-1].const_value = value.const_value
        for node in self.program.order(frame.scope):
            nested = frame.run.nested.get(node) if frame.run is not None else None
            runs = {} if nested is None else nested.runs
            runs = {key: run for key, run in runs.items() if run in self.visit}
            home = _Home(frame.scope.bodies.get(node, {}), frame)
            arguments = resolve_attributes(node.attributes.values(), home, frame.arguments)
            if inlined := [(key, run) for key, run in runs.items() if run in self.inline]:
                inner = self._open(frame, node, arguments, *inlined[0])
                self._splice(frame, node, inner, body, is_main=is_main)
                continue
            for key, run in runs.items():
                if is_main and run in self.hoist:
                    self.frames[run] = self._open(frame, node, arguments, key, run)
                    self._fill(self.frames[run], body, is_main=True)
            body.nodes.append(self._node(frame, node, arguments, runs))

    def _open(
        self, frame: Frame, node: ir.Node, arguments: Mapping[str, _Argument], key: str, run: Run
    ) -> Frame:
        """The frame of a graph that `node` holds or calls."""
        if (function := self.program.callee(node)) is None:
            return self._enter(run.scope, run, arguments[key.partition("[")[0]].home.frame)
        inner = self._enter(run.scope, run, None)
        home = _Home(self.program.defaults[function], None)
        inner.arguments = bind_attributes(default_attributes(function), home, arguments)
        for parameter, operand in bind_operands(function.inputs, node.inputs).items():
            inner.values.setdefault(parameter, frame.find(operand))
        self._inlined_opsets.update(self.program.opsets(run.scope))
        return inner

    def _splice(
        self, frame: Frame, node: ir.Node, inner: Frame, body: Body, *, is_main: bool
    ) -> None:
        pairs = zip(inner.scope.outputs(), node.outputs, strict=False)
        results = [
            (returned, self._result(frame, value)) for returned, value in pairs if value.name
        ]
        for returned, result in results:
            if returned.producer() is not None:
                # The inner node can define the result itself, unless its value is spoken for.
                inner.values.setdefault(returned, result)
        if is_main:
            self.frames[inner.run] = inner
        self._fill(inner, body, is_main=is_main)
        for returned, result in results:
            if inner.get(returned) is not result:
                body.nodes.append(identity(inner.get(returned), result))

    def _node(
        self,
        frame: Frame,
        node: ir.Node,
        arguments: Mapping[str, _Argument],
        runs: Mapping[str, Run],
    ) -> ir.Node:
        # What is given for a loop body's value holds for one iteration, not inside the loop.
        is_loop = bool(runs) and frame.run is not None and frame.run.nested[node].kind != "branch"
        followed = {} if is_loop and self.given else runs
        copies = (self._attribute(name, a, followed.get(name)) for name, a in arguments.items())
        attributes = [as_attribute_of(node, attribute) for attribute in copies]
        return ir.Node(
            node.domain,
            node.op_type,
            [frame.find(value) for value in node.inputs],
            attributes,
            overload=node.overload,
            outputs=[self._result(frame, value) for value in node.outputs],
            name=node.name or "",
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )

    def _result(self, frame: Frame, value: ir.Value) -> ir.Value:
        return fresh(value) if (frame.run, value) in self.given else frame.get(value)

    def _attribute(self, name: str, argument: _Argument, run: Run | None) -> ir.Attr:
        attribute, (bodies, frame) = argument
        value = attribute.value
        if keys := [key for key, _ in graphs_of(attribute)]:
            graphs = [self._copy(self._enter(bodies[key], run, frame)) for key in keys]
            value = graphs[0] if attribute.type == ir.AttributeType.GRAPH else graphs
        return ir.Attr(
            name, attribute.type, value, attribute.ref_attr_name, doc_string=attribute.doc_string
        )


def fresh(value: ir.Value) -> ir.Value:
    """An unconnected value with the same name and declarations."""
    result = ir.Value(
        name=value.name,
        type=copy.copy(value.type),
        shape=None if value.shape is None else value.shape.copy(),
        doc_string=value.doc_string,
    )
    if value.metadata_props:
        result.metadata_props.update(value.metadata_props)
    if value.meta:
        result.meta.update(value.meta)
    return result


def identity(source: ir.Value, result: ir.Value) -> ir.Node:
    return ir.Node("", "Identity", [source], outputs=[result], name="")


def _graph(
    scope: OnnxGraph, body: Body, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> ir.Graph:
    return ir.Graph(
        inputs,
        outputs,
        nodes=body.nodes,
        initializers=_distinctly_named(body.initializers),
        name=scope.graph.name,
        doc_string=scope.graph.doc_string,
        metadata_props=dict(scope.graph.metadata_props),
    )


def _distinctly_named(initializers: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """A graph keeps its initializers by name, and those of spliced graphs may share one."""
    names = Names(value.name for value in initializers)
    seen = set()
    for value in initializers:
        if value.name in seen:
            names.rename(value)
        seen.add(value.name)
    return initializers
