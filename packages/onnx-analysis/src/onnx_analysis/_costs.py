"""Work and memory, summed through branches, loops and calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

import graph_protocol as gp
from onnx_analysis._files.tensors import attribute_tensors, stored_bytes, stored_tensors
from onnx_analysis._macs import own_macs
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation.control import carried_count
from onnx_analysis._propagation.facts import SMALL, total
from onnx_analysis._propagation.run import Nested, Run, Step, Unknown


class Amount(NamedTuple):
    """A number, or None and the reason."""

    value: int | None
    unknown: str | None = None


class Costs:
    """The costs of the runs of one program.

    `parameters` has the size of each stored weight, and `attribute_bytes` that of the weights which
    a node of `ai.onnx.ml` holds in its attributes.
    """

    def __init__(self, program: ModelIndex) -> None:
        self._program = program
        self.parameters = {
            value: stored_bytes(tensor)
            for _, value, tensor in stored_tensors(program.scopes)
            if value is not None and (value.producer() is None or not _is_literal(tensor))
        }
        self.attribute_bytes = {
            node: sum(map(_stored_in, node.attributes.values()))
            for _, node in program.nodes()
            if node.domain == "ai.onnx.ml" and node.op_type != "ZipMap"
        }
        self.macs = functools.cache(self._macs)
        self.step_macs = functools.cache(self._step_macs)
        self.profile = functools.cache(self._profile)
        self.peak = functools.cache(self._peak)

    def _peak(self, run: Run) -> Amount:
        """The most memory that the run's own values, and those nested in it, hold at once."""
        profile = self.profile(run)
        if profile.peak_bytes is not None:
            return Amount(profile.peak_bytes)
        reasons: list[str | None]
        reasons = [self._why_unsized(run, value) for value in profile.unknown[:1]]
        reasons += [self._nested_peak(nested).unknown for nested in run.nested.values()]
        return Amount(None, next(filter(None, reasons), None))

    def around(self, run: Run, step: Step) -> int | None:
        """The memory that `run` holds while the graphs of `step` run, apart from theirs."""
        live = self.profile(run).timeline[step.node]
        theirs = total([self._extra(run, step.node), self._shared(run, step)])
        return None if live is None or theirs is None else live - theirs

    def at_peak(self, run: Run) -> Iterator[tuple[Run, Sequence[ir.Value]]]:
        """The runs in progress at the peak of `run`, outermost first, with their live values."""
        profile = self.profile(run)
        node = profile.peak_node
        if node is None or not self._extra(run, node):
            yield run, profile.peak_values
            return
        theirs = handed_over(run.steps[node])
        yield run, [value for value in profile.peak_values if value not in theirs]
        yield from self.at_peak(
            max(counted(run.nested[node]), key=lambda r: self.peak(r).value or 0)
        )

    def size(self, run: Run, value: ir.Value) -> int | None:
        """The working memory of a value. An undecided If's result counts as its larger side."""
        node = value.producer()
        if node is None:
            is_argument = run.call is not None and run.scope.parent is None
            return 0 if is_argument or value.is_initializer() else run.fact(value).nbytes
        if node.op_type == "Constant" and not node.domain:
            return 0
        nbytes, nested = run.fact(value).nbytes, run.nested.get(node)
        if nbytes is None and nested is not None and nested.kind in ("branch", "function"):
            sizes = [self._returned_size(side, value.index() or 0) for side in counted(nested)]
            return _largest(map(Amount, sizes)).value
        return nbytes

    def _returned_size(self, run: Run, index: int) -> int | None:
        for value in run.scope.outputs()[index : index + 1]:
            return run.fact(value).nbytes or self.size(run, value)
        return None

    def _macs(self, run: Run) -> Amount:
        return _combine(sum, map(self.step_macs, run.steps.values()))

    def _step_macs(self, step: Step) -> Amount:
        if step.nested is not None and step.nested.kind != "graph":
            return self._nested_macs(step.nested)
        try:
            own = Amount(own_macs(step))
        except Unknown as reason:
            return Amount(None, str(reason))
        return own if step.nested is None else _combine(sum, [own, self._nested_macs(step.nested)])

    def _nested_macs(self, nested: Nested) -> Amount:
        if nested.passes:
            return _combine(sum, map(self.macs, nested.passes))
        once = _largest(map(self.macs, counted(nested)))
        if nested.kind in ("branch", "function") or not once.value:
            return once
        if nested.iterations is None:
            return Amount(None, nested.unknown)
        return Amount(once.value * nested.iterations)

    def _profile(self, run: Run) -> gp.MemoryProfile[ir.Node, ir.Value]:
        size, extra = functools.partial(self.size, run), functools.partial(self._extra, run)
        return gp.memory_profile(self._program.flat[run.scope], size, extra=extra)

    def _nested_peak(self, nested: Nested) -> Amount:
        return _largest(map(self.peak, counted(nested)))

    def _extra(self, run: Run, node: ir.Node) -> int | None:
        if node not in run.nested:
            return 0
        peak = self._nested_peak(run.nested[node]).value
        shared = self._shared(run, run.steps[node])
        return None if peak is None or shared is None else max(peak - shared, 0)

    def _shared(self, run: Run, step: Step) -> int | None:
        return total(self.size(run, value) for value in handed_over(step))

    def _why_unsized(self, run: Run, value: ir.Value) -> str:
        fact = run.fact(value)
        return fact.origin.doubt or f"the elements of {value.name!r} have no known size"


def handed_over(step: Step) -> list[ir.Value]:
    """The node's results that are its graph's own values, and must not count twice."""
    assert step.nested is not None
    kind = step.nested.kind
    count = carried_count(step) if kind == "loop" else 0 if kind == "graph" else None
    return [value for value in step.node.outputs[:count] if value.name]


def counted(nested: Nested) -> Sequence[Run]:
    if nested.iterations == 0:
        return ()
    return nested.passes or [nested.runs[key] for key in nested.possible]


def _stored_in(attribute: ir.Attr) -> int:
    """Lists and tensors are weights. A single number or word is a setting."""
    if attribute.value is None:
        return 0
    if attribute.type == ir.AttributeType.STRINGS:
        return sum(len(x.encode() if isinstance(x, str) else x) for x in attribute.value)
    if attribute.type in (ir.AttributeType.FLOATS, ir.AttributeType.INTS):
        return len(attribute.value) * (8 if attribute.type == ir.AttributeType.INTS else 4)
    return sum(map(stored_bytes, attribute_tensors([attribute])))


def _is_literal(tensor: ir.TensorProtocol) -> bool:
    """Whether a Constant is a scalar, a shape or a list of axes, and so not a weight."""
    shape = tensor.shape.numpy()
    return not shape or (
        len(shape) == 1 and tensor.dtype == ir.DataType.INT64 and shape[0] <= SMALL
    )


def _largest(amounts: Iterable[Amount]) -> Amount:
    return _combine(lambda values: max(values, default=0), amounts)


def _combine(reduce: Callable[[list[int]], int], amounts: Iterable[Amount]) -> Amount:
    values = []
    for amount in amounts:
        if amount.value is None:
            return amount
        values.append(amount.value)
    return Amount(reduce(values))
