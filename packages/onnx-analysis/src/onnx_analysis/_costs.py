"""Work and memory, summed through branches, loops and calls."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

import graph_protocol as gp
from onnx_analysis import _formulas, _sizes
from onnx_analysis._files.tensors import (
    attribute_tensors,
    packed_bytes,
    stored_bytes,
    stored_tensors,
)
from onnx_analysis._macs import symbolic_macs, why_open
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation.control import carried_count
from onnx_analysis._propagation.facts import SMALL, Fact, total
from onnx_analysis._propagation.run import Nested, Run, Step, Unknown
from onnx_analysis._sizes import Size

# A stored tensor, or a node of `ai.onnx.ml`, which holds its weights in its attributes.
Weight: TypeAlias = ir.Value | ir.Node

# A peak that is the largest of more sums than this gets no formula.
_MOST_CANDIDATES = 64


class Amount(NamedTuple):
    """A number, a formula in the named dimensions, or None. `unknown` is why it is no number."""

    size: Size
    unknown: str | None = None

    @property
    def value(self) -> int | None:
        return _sizes.number(self.size)

    @property
    def formula(self) -> str | None:
        """A Python expression such as `768*B*S**2`, for an amount that is not a number."""
        shown = _sizes.show(self.size)
        return str(shown) if isinstance(shown, str) else None


class Costs:
    """The costs of the runs of one program.

    `parameters` has the size of each stored weight.
    """

    def __init__(self, program: ModelIndex) -> None:
        self._program = program
        self.parameters: dict[Weight, int] = {
            value: stored_bytes(tensor)
            for _, value, tensor in stored_tensors(program.scopes)
            if value is not None and (value.producer() is None or not _is_literal(tensor))
        }
        self.parameters |= {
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
        return Amount(self._peak_formula(run), next(filter(None, reasons), None))

    def _peak_formula(self, run: Run) -> Size:
        """The largest of the sums of live sizes, without those that another sum always exceeds.

        Of the sums `4*N`, `8*N + 4*N*M` and `12*N`, this gives `max(12*N, 4*M*N + 8*N)`.
        """
        ranges = gp.live_ranges(self._program.flat[run.scope])
        blocks = [(span, self._size(run, value)) for value, span in ranges.items() if span]
        for index, node in enumerate(self.profile(run).timeline):
            blocks.append((range(index, index + 1), self._extra(run, node)))
        if any(nbytes is None for _, nbytes in blocks):
            return None
        changes: defaultdict[int, Counter[Size]] = defaultdict(Counter)
        for span, nbytes in blocks:
            changes[span.start].update(terms := _formulas.terms(nbytes))
            changes[span.stop].subtract(terms)
        live: Counter[Size] = Counter()
        candidates: list[Counter[Size]] = []
        for index in sorted(changes)[:-1]:
            live.update(changes[index])
            live = Counter({term: count for term, count in live.items() if count})
            if not any(_formulas.covers(other, live) for other in candidates):
                candidates = [other for other in candidates if not _formulas.covers(live, other)]
                candidates.append(live.copy())
            if len(candidates) > _MOST_CANDIDATES:
                return None
        sums = [_sizes.add(term * count for term, count in each.items()) for each in candidates]
        return _sizes.largest_of(sums)

    def around(self, run: Run, step: Step) -> int | None:
        """The memory that `run` holds while the graphs of `step` run, apart from theirs."""
        live = self.profile(run).timeline[step.node]
        theirs = _sizes.number(total([self._extra(run, step.node), self._shared(run, step)]))
        return None if live is None or theirs is None else live - theirs

    def at_peak(self, run: Run) -> Iterator[tuple[Run, Sequence[ir.Value]]]:
        """The runs in progress at the peak of `run`, outermost first, with their live values."""
        profile = self.profile(run)
        node = profile.peak_node
        if node is None or not self._extra(run, node):
            yield run, profile.peak_values
            return
        theirs = shared_results(run.steps[node])
        yield run, [value for value in profile.peak_values if value not in theirs]
        yield from self.at_peak(
            max(counted(run.nested[node]), key=lambda r: self.peak(r).value or 0)
        )

    def _size(self, run: Run, value: ir.Value) -> Size:
        """The working memory of a value. An undecided If's result counts as its larger side."""
        node = value.producer()
        if node is None:
            is_argument = run.call is not None and run.scope.parent is None
            return 0 if is_argument or value.is_initializer() else _nbytes(run.fact(value))
        if node.op_type == "Constant" and not node.domain:
            return 0
        nbytes, nested = _nbytes(run.fact(value)), run.nested.get(node)
        if nbytes is None and nested is not None and nested.kind in ("branch", "function"):
            sizes = [self._returned_size(side, value.index() or 0) for side in counted(nested)]
            return _largest(map(Amount, sizes)).size
        return nbytes

    def _returned_size(self, run: Run, index: int) -> Size:
        for value in run.scope.outputs()[index : index + 1]:
            return _nbytes(run.fact(value)) or self._size(run, value)
        return None

    def total_macs(self, steps: Iterable[Step]) -> Amount:
        return _sum(map(self.step_macs, steps))

    def _macs(self, run: Run) -> Amount:
        return self.total_macs(run.steps.values())

    def _step_macs(self, step: Step) -> Amount:
        if step.nested is not None and step.nested.kind != "graph":
            return self._nested_macs(step.nested)
        try:
            own = _amount(symbolic_macs(step), lambda: why_open(step))
        except Unknown as reason:
            return Amount(None, str(reason))
        return own if step.nested is None else _sum([own, self._nested_macs(step.nested)])

    def _nested_macs(self, nested: Nested) -> Amount:
        if nested.passes:
            return _sum(map(self.macs, nested.passes))
        once = _largest(map(self.macs, counted(nested)))
        if nested.kind in ("branch", "function") or once.size in (None, 0):
            return once
        count = _sizes.size(nested.iterations or nested.symbolic_iterations)
        return _amount(once.size * count, lambda: once.unknown or nested.unknown)

    def _profile(self, run: Run) -> gp.MemoryProfile[ir.Node, ir.Value]:
        return gp.memory_profile(
            self._program.flat[run.scope],
            lambda value: _sizes.number(self._size(run, value)),
            extra=lambda node: _sizes.number(self._extra(run, node)),
        )

    def _nested_peak(self, nested: Nested) -> Amount:
        return _largest(map(self.peak, counted(nested)))

    def _extra(self, run: Run, node: ir.Node) -> Size:
        if node not in run.nested:
            return 0
        peak = self._nested_peak(run.nested[node]).size
        shared = self._shared(run, run.steps[node])
        return None if peak is None or shared is None else _sizes.maximum(peak - shared, 0)

    def _shared(self, run: Run, step: Step) -> Size:
        return total(self._size(run, value) for value in shared_results(step))

    def _why_unsized(self, run: Run, value: ir.Value) -> str:
        fact = run.fact(value)
        return fact.origin.reason_unknown or f"the elements of {value.name!r} have no known size"


def shared_results(step: Step) -> list[ir.Value]:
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


def _nbytes(fact: Fact) -> Size:
    """`fact.nbytes`, or else a formula for it."""
    if fact.is_static or fact.wrappers or fact.shape is None or None in fact.shape:
        return fact.nbytes
    if (eight := packed_bytes(fact.dtype, 8)) is None:
        return None
    count = math.prod(map(_sizes.size, fact.shape))
    return _sizes.ceil_divide(count * eight, 8) if eight % 8 else count * (eight // 8)


def _amount(size: Size, why: Callable[[], str | None]) -> Amount:
    if (count := _sizes.number(size)) is not None:
        return Amount(count)
    return Amount(size if _sizes.is_known(size) else None, why())


def _sum(amounts: Iterable[Amount]) -> Amount:
    return _combine(_sizes.add, amounts)


def _largest(amounts: Iterable[Amount]) -> Amount:
    return _combine(lambda sizes: _sizes.maximum(*sizes or [0]), amounts)


def _combine(reduce: Callable[[list[Size]], Size], amounts: Iterable[Amount]) -> Amount:
    sizes, reason = [], None
    for amount in amounts:
        if amount.size is None:
            return amount
        sizes.append(amount.size)
        reason = reason or amount.unknown
    return _amount(reduce(sizes), lambda: reason)
