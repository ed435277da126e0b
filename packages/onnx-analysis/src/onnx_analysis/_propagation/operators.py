"""One standard operator at a time, through ONNX's own shape inference and reference evaluator.

Three kinds of rule amend them: `geometry` and `ml` replace the inferred shapes, `symbolic` fills
their gaps, and `requirements` refuses more.
"""

from __future__ import annotations

import functools
import math
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onnx_analysis._propagation import facts, geometry, ml, requirements, symbolic
from onnx_analysis._propagation.facts import SMALL, Array, Fact
from onnx_analysis._propagation.run import MALFORMED, Fault, Step, Unknown
from onnx_analysis._sizes import Dim, Mismatch, differ, dim

T = TypeVar("T")
Outcome = tuple[Sequence[Fact], Fault | None]

RANDOM = {"Bernoulli", "Dropout", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}
# The evaluator places these windows and samples otherwise than runtimes do.
_UNEVALUATED = RANDOM | {"AveragePool", "ConvTranspose", "LpPool", "MaxPool", "Resize", "Upsample"}
_OWN_SHAPES = geometry.RULES | ml.RULES
_SHAPE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
# Inference cannot size their results, but small operands give small results.
_SELECTING = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
# They only rearrange elements: those of every operand for Concat, else those of the first.
_MOVING = {"Concat", "Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_REFUSALS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    IndexError,
    RuntimeError,
)
_GRAPH_TYPES = (onnx.defs.OpSchema.AttrType.GRAPH, onnx.defs.OpSchema.AttrType.GRAPHS)
_NOISE = re.compile(
    r"\[\w+Error\]|Inference error\(s\):|\(op_type:[^)]*\):|==> Context:.*|Node\(\) with schema",
    re.DOTALL,
)


@functools.cache
def schema_of(domain: str, op_type: str, version: int | None) -> onnx.defs.OpSchema | None:
    """The operator's definition in that opset, if the installed `onnx` has one."""
    if version is None or not 0 < version < 2**31 or not onnx.defs.has(op_type, version, domain):
        return None
    return onnx.defs.get_schema(op_type, version, domain)


def schema(step: Step) -> onnx.defs.OpSchema | None:
    return schema_of(step.node.domain, step.node.op_type, step.opsets.get(step.node.domain))


class Operators:
    """Applies operators to facts. Models repeat themselves, so every answer is remembered."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Operator] = {}

    def apply(self, step: Step) -> Outcome:
        """The results of a step that has a schema, and what is wrong with it."""
        return self._operator(step).apply(step)

    def move(self, step: Step, elements: Sequence[Sequence[T]]) -> list[T] | None:
        """The result of a rearranging step whose leading operands have these elements."""
        return self._operator(step).move(step, elements)

    def evaluate(self, step: Step, operands: Sequence[Array | None]) -> list[Array] | None:
        """The named results of a step for these operands, however large, if they can be found."""
        return self._operator(step).evaluate(operands, step.results)

    def is_misjudged(self, step: Step) -> bool:
        """Whether ONNX's own inference contradicts the sizes of a step's first result."""
        return step.op in geometry.RULES and self._operator(step).is_misjudged(step)

    def _operator(self, step: Step) -> _Operator:
        node = step.node
        attributes = _attribute_protos(step)
        inputs = tuple("" if fact is None else f"x{i}" for i, fact in enumerate(step.operands))
        outputs = tuple(f"y{i}" if value.name else "" for i, value in enumerate(node.outputs))
        version = step.opsets[node.domain]
        key = (step.op, version, inputs, outputs, *(a.SerializeToString() for a in attributes))
        if key not in self._known:
            proto = onnx.helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
            proto.attribute.extend(attributes or _DEFAULTS.get(step.op, []))
            self._known[key] = _Operator(proto, {"": 1, **step.opsets})
        return self._known[key]


class _Operator:
    """An operator with its attributes, as a node that reads `x0, x1...` and defines `y0, y1...`."""

    def __init__(self, node: onnx.NodeProto, opsets: dict[str, int]) -> None:
        self._node = node
        self._opsets = {domain: opsets[domain] for domain in ("", node.domain)}
        self._outcomes: dict[Hashable, Outcome] = {}
        self._nothing = [Fact()] * len(node.output)
        self._invalid = self._verify()

    def apply(self, step: Step) -> Outcome:
        key = tuple(fact and fact.key() for fact in step.operands)
        if key not in self._outcomes:
            self._outcomes[key] = self._apply(step)
        return self._outcomes[key]

    def move(self, step: Step, elements: Sequence[Sequence[T]]) -> list[T] | None:
        """The evaluator runs on the elements' positions, so the elements can be anything."""
        operands, table = list(step.operands), list[T]()
        for index, own in enumerate(elements):
            positions = np.arange(len(table), len(table) + len(own), dtype=np.int64)
            operands[index] = facts.of_array(positions.reshape(step.sizes(index)))
            table += own
        moved = self.apply(replace(step, operands=operands))[0][0].data
        return None if moved is None else [table[position] for position in moved.flat]

    def evaluate(
        self, operands: Sequence[Array | None], expected: Sequence[Fact]
    ) -> list[Array] | None:
        wanted = {name: f for name, f in zip(self._node.output, expected, strict=True) if name}
        feeds = {f"x{i}": np.array(data) for i, data in enumerate(operands) if data is not None}
        if self._node.op_type in _UNEVALUATED or any(f.wrappers for f in wanted.values()):
            return None
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                arrays = list(map(np.asarray, self._evaluator.run(list(wanted), feeds)))
        except Exception:  # The evaluator lacks some operators, and may raise anything.
            return None
        pairs = zip(wanted.values(), arrays, strict=True)
        return arrays if all(fact.sizes in (None, array.shape) for fact, array in pairs) else None

    def is_misjudged(self, step: Step) -> bool:
        with suppress(*_REFUSALS):
            theirs = self._infer(step.operands)[0].shape
            return any(map(differ, theirs or (), step.results[0].shape or ()))
        return False

    def _apply(self, step: Step) -> Outcome:
        if self._invalid or any(fact and fact.dtype == facts.UNDEFINED for fact in step.operands):
            return self._nothing, self._invalid
        step = self._inferred(step)
        if step.fault:
            return step.results, step.fault
        try:
            if step.op in _OWN_SHAPES:
                step.results = _merge(attempt(_OWN_SHAPES[step.op], step), step.results)
            elif step.op in symbolic.SHAPES and not all(fact.is_static for fact in step.results):
                step.results = _merge(step.results, attempt(symbolic.SHAPES[step.op], step))
            attempt(requirements.verify, step)
        except Mismatch as error:
            return [fact.type_only() for fact in step.results], step.mismatch(error)
        step.results = step.results[: len(self._nothing)]
        return self._contents(step) or self._partial_contents(step) or step.results, None

    def _inferred(self, step: Step) -> Step:
        """A copy of `step` with what ONNX infers, and the reading of the operands that it took."""
        second = _SECOND_READINGS.get(step.op, _as_present)
        errors = []
        for operands in (step.operands, [fact and second(fact) for fact in step.operands]):
            try:
                results = self._infer(_types(operands) if step.op in _OWN_SHAPES else operands)
            except _REFUSALS as error:
                errors.append(error)
            else:
                return replace(step, operands=operands, results=results)
        # Tell a fault of types, which no input escapes, from a fault of these shapes.
        try:
            results = [fact.type_only() for fact in self._infer(_types(step.operands))]
        except _REFUSALS as error:
            types = ", ".join(str(fact.type_name) for fact in step.operands if fact)
            fault = Fault("type-mismatch", f"{types}: {_tidy(error)}")
            return replace(step, results=self._nothing, fault=fault)
        return replace(step, results=results, fault=step.mismatch(_tidy(errors[0])))

    def _contents(self, step: Step) -> list[Fact] | None:
        """The results with their elements, if all operands' are known."""
        pairs = list(zip(self._node.output, step.results, strict=True))
        if any(fact and fact.data is None for fact in step.operands):
            return None
        if step.op not in _SELECTING and not all(_is_small(fact) for name, fact in pairs if name):
            return None
        arrays = self.evaluate(
            [fact.data if fact else None for fact in step.operands], step.results
        )
        if arrays is None:
            return None
        return [_with_data(fact, arrays.pop(0)) if name else fact for name, fact in pairs]

    def _partial_contents(self, step: Step) -> list[Fact] | None:
        """The result of arithmetic on a shape in which some sizes are names, or not known."""
        result = step.results[0] if len(step.results) == 1 else Fact()
        if result.dtype not in _SHAPE_TYPES or not _is_small(result):
            return None
        sources = step.operands if step.op == "Concat" else step.operands[:1]
        elements: Sequence[Dim] | None = None
        with suppress(Unknown, *MALFORMED):
            if step.op in _MOVING and any(fact and fact.data is None for fact in sources):
                elements = self.move(step, [_elements(fact) for fact in sources if fact])
            elif step.op in symbolic.ELEMENTS and any(f and f.partial for f in step.operands):
                elements = list(map(dim, symbolic.ELEMENTS[step.op](step)))
            if elements is not None:
                return [facts.of_elements(elements, result.shape or (), result.dtype)]
        return None

    def _verify(self) -> Fault | None:
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, self._opsets
        try:
            onnx.checker.check_node(self._node, context)
        except _REFUSALS as error:
            return Fault("invalid-node", _tidy(error))
        return None

    def _infer(self, operands: Sequence[Fact | None]) -> list[Fact]:
        model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
        for domain, version in self._opsets.items():
            model.opset_import.add(domain=domain, version=version)
        for index, fact in enumerate(operands):
            if fact is not None:
                _add_operand(model.graph, f"x{index}", fact)
        model.graph.node.append(self._node)
        inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        types = {info.name: info.type for info in inferred.graph.value_info}
        # Inference invents names for sizes that it cannot tell, which mean nothing elsewhere.
        dims = (each for fact in operands if fact for each in fact.shape or ())
        symbols: dict[str, Dim] = {each: each for each in dims if isinstance(each, str)}
        return [facts.substitute(_of_proto(types.get(name)), symbols) for name in self._node.output]

    @functools.cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        graph = onnx.GraphProto(node=[self._node])
        return ReferenceEvaluator(graph, opsets=self._opsets)


def attempt(rule: Callable[[Step], Sequence[Fact] | None], step: Step) -> Sequence[Fact]:
    """What a rule says, which is nothing if it lacks a size or does not understand the node."""
    try:
        return rule(step) or ()
    except Mismatch:
        raise
    except (Unknown, *MALFORMED):
        return ()


def _merge(first: Sequence[Fact], second: Sequence[Fact]) -> list[Fact]:
    return [facts.fill(*pair) for pair in zip_longest(first, second, fillvalue=Fact())]


def _types(operands: Sequence[Fact | None]) -> list[Fact | None]:
    return [fact and fact.type_only() for fact in operands]


def _attribute_protos(step: Step) -> list[onnx.AttributeProto]:
    """All but the graphs that the operator takes. For any other, the checker gets an empty one."""
    definition = schema(step)
    protos = []
    for name, attribute in step.attributes.items():
        declared = definition.attributes.get(name) if definition else None
        if attribute.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
            protos.append(ir.serde.serialize_attribute(_in_memory(attribute)))
        elif declared is None or declared.type not in _GRAPH_TYPES:
            protos.append(onnx.helper.make_attribute(name, onnx.GraphProto(name=name)))
    return protos


def _in_memory(attribute: ir.Attr) -> ir.Attr:
    """ONNX would look for an external tensor in the working folder."""
    tensor = attribute.value
    if isinstance(tensor, ir.ExternalTensor) and (data := facts.of_tensor(tensor).data) is not None:
        return ir.AttrTensor(attribute.name, ir.Tensor(data, tensor.dtype))
    return attribute


def _as_scalar(fact: Fact) -> Fact:
    if fact.shape != (1,) or fact.wrappers:
        return fact
    return Fact(fact.dtype, (), None if fact.data is None else fact.data.reshape(()))


def _as_real_signal(fact: Fact) -> Fact:
    is_bare = fact.shape is not None and len(fact.shape) == 2
    return Fact(fact.dtype, (*(fact.shape or ()), 1)) if is_bare else fact


def _as_empty(fact: Fact) -> Fact:
    """Only the zeros in the shape of an empty tensor."""
    if 0 not in (shape := fact.shape or ()):
        return fact
    return Fact(fact.dtype, tuple(0 if size == 0 else None for size in shape))


def _as_open_list(fact: Fact) -> Fact:
    is_empty_list = fact.dtype.is_integer() and fact.shape == (0,)
    return Fact(fact.dtype, (None,)) if is_empty_list else fact


def _as_optional(fact: Fact) -> Fact:
    return replace(fact, wrappers=("optional", *fact.wrappers), items=None)


def _as_present(fact: Fact) -> Fact:
    is_optional = fact.wrappers[:1] == ("optional",)
    return replace(fact, wrappers=fact.wrappers[1:], items=None) if is_optional else fact


# Where ONNX's inference refuses operands that runtimes accept, it gets a second reading of them.
_SECOND_READINGS: dict[str, Callable[[Fact], Fact]] = {
    "Concat": _as_empty,
    "OptionalGetElement": _as_optional,
    "OptionalHasElement": _as_optional,
    "STFT": lambda fact: _as_scalar(fact) if fact.dtype.is_integer() else _as_real_signal(fact),
    **dict.fromkeys(["CumSum", "DFT", "Dropout", "OneHot", "Range", "Trilu"], _as_scalar),
    **dict.fromkeys(["Split", "SplitToSequence"], _as_open_list),
}

# Each has one attribute, whose default onnx 1.18's inference forgets.
_DEFAULTS = {
    "MeanVarianceNormalization": [onnx.helper.make_attribute("axes", [0, 2, 3])],
    "STFT": [onnx.helper.make_attribute("onesided", 1)],
}


def _add_operand(graph: onnx.GraphProto, name: str, fact: Fact) -> None:
    if fact.data is not None and fact.data.size <= SMALL:
        graph.initializer.append(ir.serde.serialize_tensor(ir.Tensor(fact.data, name=name)))
    else:
        graph.input.add(name=name, type=fact.type_proto())


def _of_proto(proto: onnx.TypeProto | None) -> Fact:
    if proto is None:
        return Fact()
    try:
        shape = ir.serde.deserialize_type_proto_for_shape(proto)
        type_ = ir.serde.deserialize_type_proto_for_type(proto)
    except ir.serde.SerdeError:  # A map.
        return Fact()
    if shape is not None and any(isinstance(size, int) and size < 0 for size in shape):
        raise ValueError(f"the result would have the shape {shape}")
    return facts.of_type(type_, shape)


def _with_data(fact: Fact, array: facts.Array) -> Fact:
    if array.size > SMALL or fact.dtype in (facts.UNDEFINED, ir.DataType.STRING):
        return replace(fact, shape=array.shape)
    return facts.of_array(array.astype(fact.dtype.numpy()), fact.dtype)


def _is_small(fact: Fact) -> bool:
    return not fact.wrappers and fact.sizes is not None and math.prod(fact.sizes) <= SMALL


def _elements(fact: Fact) -> Sequence[Dim]:
    if fact.sizes is None or not _is_small(fact):
        raise Unknown
    if fact.data is not None:
        return list(map(int, fact.data.flat))
    return fact.partial or [None] * math.prod(fact.sizes)


def _tidy(error: Exception) -> str:
    return " ".join(_NOISE.sub("", str(error)).split())
