"""One standard operator at a time, through ONNX's own shape inference and reference evaluator."""

from __future__ import annotations

import functools
import math
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onnx_analysis._propagation import facts
from onnx_analysis._propagation.facts import SMALL, Dim, Fact
from onnx_analysis._propagation.run import Fault, Step

T = TypeVar("T")
Outcome = tuple[Sequence[Fact], Fault | None]

_RANDOM = {"Bernoulli", "Dropout", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}
# Inference cannot size their results, but small operands give small results.
_SELECTING = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
# They only rearrange elements: those of every operand for Concat, else those of the first.
_MOVING = {"Concat", "Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_REFUSALS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    IndexError,
    RuntimeError,
)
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
        operator = self._operator(step)
        results, fault = operator.apply(step.operands)
        if step.op in _MOVING and not fault and results[0].data is None:
            return [self._move_symbols(step, results[0])], None
        return results, fault

    def move(self, step: Step, elements: Sequence[Sequence[T]]) -> list[T] | None:
        """The result of a rearranging step whose leading operands have these elements.

        The evaluator runs on the elements' positions, so the elements can be anything.
        """
        operands, table = list(step.operands), list[T]()
        for index, own in enumerate(elements):
            positions = np.arange(len(table), len(table) + len(own), dtype=np.int64)
            operands[index] = facts.of_array(positions.reshape(step.shape(index)))
            table += own
        moved = self._operator(step).apply(operands)[0][0].data
        return None if moved is None else [table[position] for position in moved.flat]

    def _move_symbols(self, step: Step, result: Fact) -> Fact:
        if result.dtype != ir.DataType.INT64 or result.sizes is None or len(result.sizes) > 1:
            return result
        sources = step.operands if step.op == "Concat" else step.operands[:1]
        elements = [own for fact in sources if fact and (own := _elements(fact)) is not None]
        moved = self.move(step, elements) if len(elements) == len(sources) else None
        return result if moved is None else facts.of_elements(moved, result.sizes)

    def _operator(self, step: Step) -> _Operator:
        node = step.node
        attributes = [
            ir.serde.serialize_attribute(_in_memory(attribute))
            for name, attribute in step.attributes.items()
            if name not in step.bodies and attribute.value is not None
        ]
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

    def apply(self, operands: Sequence[Fact | None]) -> Outcome:
        key = tuple(fact and fact.key() for fact in operands)
        if key not in self._outcomes:
            self._outcomes[key] = self._apply({f"x{i}": f for i, f in enumerate(operands) if f})
        return self._outcomes[key]

    def _apply(self, operands: dict[str, Fact]) -> Outcome:
        if self._invalid or any(fact.dtype == facts.UNDEFINED for fact in operands.values()):
            return self._nothing, self._invalid
        errors = []
        for read in (lambda fact: fact, _SECOND_READINGS.get(self._node.op_type, _as_present)):
            reading = {name: read(fact) for name, fact in operands.items()}
            try:
                results = self._infer(reading)
                if self._node.op_type == "Reshape":
                    _require_same_count(reading["x0"], results[0])
            except _REFUSALS as error:
                errors.append(error)
            else:
                return self._evaluate(reading, results) or results, None
        return self._diagnose(operands, errors[0])

    def _verify(self) -> Fault | None:
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, self._opsets
        try:
            onnx.checker.check_node(self._node, context)
        except _REFUSALS as error:
            return Fault("invalid-node", _tidy(error))
        return None

    def _infer(self, operands: dict[str, Fact]) -> list[Fact]:
        model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
        for domain, version in self._opsets.items():
            model.opset_import.add(domain=domain, version=version)
        for name, fact in operands.items():
            _add_operand(model.graph, name, fact)
        model.graph.node.append(self._node)
        partial = len(model.graph.node) > 1
        inferred = onnx.shape_inference.infer_shapes(
            model, check_type=True, strict_mode=True, data_prop=partial
        )
        types = {info.name: info.type for info in inferred.graph.value_info}
        # Inference invents names for sizes that it cannot tell, which mean nothing elsewhere.
        dims = (dim for f in operands.values() for dim in (*(f.shape or ()), *(f.partial or ())))
        symbols: dict[str, Dim] = {dim: dim for dim in dims if isinstance(dim, str)}
        return [facts.substitute(_of_proto(types.get(name)), symbols) for name in self._node.output]

    def _diagnose(self, operands: dict[str, Fact], error: Exception) -> Outcome:
        """Tell a fault of types, which no input escapes, from a fault of these shapes."""
        try:
            results = self._infer({name: fact.type_only() for name, fact in operands.items()})
        except _REFUSALS as type_error:
            types = ", ".join(str(fact.type_name) for fact in operands.values())
            return self._nothing, Fault("type-mismatch", f"{types}: {_tidy(type_error)}")
        shapes = ", ".join(facts.show_shape(fact.shape) for fact in operands.values())
        fault = Fault("shape-mismatch", f"{shapes}: {_tidy(error)}")
        return [result.type_only() for result in results], fault

    def _evaluate(self, operands: dict[str, Fact], inferred: list[Fact]) -> list[Fact] | None:
        op = self._node.op_type
        wanted = {name: f for name, f in zip(self._node.output, inferred, strict=True) if name}
        if op in _RANDOM or any(fact.data is None for fact in operands.values()):
            return None
        if op not in _SELECTING and not all(map(_is_small, wanted.values())):
            return None
        feeds = {name: np.array(fact.data) for name, fact in operands.items()}
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                arrays = self._evaluator.run(list(wanted), feeds)
        except Exception:  # The evaluator lacks some operators, and may raise anything.
            return None
        found = dict(zip(wanted, map(np.asarray, arrays), strict=True))
        if any(f.sizes not in (None, found[name].shape) for name, f in wanted.items()):
            return None
        pairs = zip(self._node.output, inferred, strict=True)
        return [_with_data(fact, found[name]) if name else fact for name, fact in pairs]

    @functools.cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        graph = onnx.GraphProto(node=[self._node])
        return ReferenceEvaluator(graph, opsets=self._opsets)


def _require_same_count(operand: Fact, result: Fact) -> None:
    """ONNX's inference takes a Reshape's target on trust."""
    before, after = operand.sizes, result.sizes
    if before is not None and after is not None and (has := math.prod(before)) != math.prod(after):
        raise ValueError(f"{has:,} elements do not fill {facts.show_shape(result.shape)}")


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


def _as_int64(fact: Fact) -> Fact:
    is_narrow = fact.dtype == ir.DataType.INT32 and fact.data is not None and fact.data.ndim == 1
    return facts.of_array(np.asarray(fact.data, np.int64)) if is_narrow else fact


def _as_real_signal(fact: Fact) -> Fact:
    is_bare = fact.shape is not None and len(fact.shape) == 2
    return Fact(fact.dtype, (*(fact.shape or ()), 1)) if is_bare else fact


def _as_optional(fact: Fact) -> Fact:
    return replace(fact, wrappers=("optional", *fact.wrappers), items=None)


def _as_present(fact: Fact) -> Fact:
    is_optional = fact.wrappers[:1] == ("optional",)
    return replace(fact, wrappers=fact.wrappers[1:], items=None) if is_optional else fact


# Where ONNX's inference refuses operands that runtimes accept, it gets a second reading of them.
_SECOND_READINGS: dict[str, Callable[[Fact], Fact]] = {
    "OptionalGetElement": _as_optional,
    "OptionalHasElement": _as_optional,
    "Pad": _as_int64,
    "STFT": _as_real_signal,
    **dict.fromkeys(["CumSum", "Dropout", "OneHot", "Range", "Trilu"], _as_scalar),
}

# Each has one attribute, whose default onnx 1.18's inference forgets.
_DEFAULTS = {
    "MeanVarianceNormalization": [onnx.helper.make_attribute("axes", [0, 2, 3])],
    "STFT": [onnx.helper.make_attribute("onesided", 1)],
}


def _add_operand(graph: onnx.GraphProto, name: str, fact: Fact) -> None:
    if fact.data is not None and fact.data.size <= SMALL:
        graph.initializer.append(ir.serde.serialize_tensor(ir.Tensor(fact.data, name=name)))
    elif fact.partial is not None and fact.shape:
        # Inference takes partly known contents only as the shape of something.
        source = Fact(ir.DataType.FLOAT, fact.partial)
        graph.input.add(name=f"{name}_source", type=source.type_proto())
        graph.node.add(op_type="Shape", input=[f"{name}_source"], output=[name])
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
    if shape is not None and any(isinstance(dim, int) and dim < 0 for dim in shape):
        raise ValueError(f"the result would have the shape {shape}")
    return facts.of_type(type_, shape)


def _with_data(fact: Fact, array: facts.Array) -> Fact:
    if array.size > SMALL or fact.dtype in (facts.UNDEFINED, ir.DataType.STRING):
        return replace(fact, shape=array.shape)
    return facts.of_array(array.astype(fact.dtype.numpy()), fact.dtype)


def _is_small(fact: Fact) -> bool:
    return not fact.wrappers and fact.sizes is not None and math.prod(fact.sizes) <= SMALL


def _elements(fact: Fact) -> Sequence[Dim] | None:
    if fact.partial is not None or fact.sizes is None or not _is_small(fact):
        return fact.partial
    return [None] * math.prod(fact.sizes) if fact.data is None else fact.data.ravel().tolist()


def _tidy(error: Exception) -> str:
    return " ".join(_NOISE.sub("", str(error)).split())
