"""Running two models on the same inputs, and measuring how far apart their tensors are."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from graph_protocol import InputError
from graph_protocol._support import did_you_mean
from irloom._commands.comparing.pairing import (
    Array,
    Recorded,
    Trace,
    boundary_pairs,
    inner_pairs,
    similar_pairs,
    without_wrappers,
)
from irloom._commands.inputs import Dtypes, by_name, fitted
from irloom._commands.trials.racing import TOLERANCES

Feed: TypeAlias = dict[str, Array]
# The outputs, and in running order the fields of each value's `Recorded`.
Recording: TypeAlias = tuple[dict[str, Array], Mapping[str, tuple[Any, ...]]]

# Tensors that are closer than this part of the tolerance differ by rounding alone.
_ROUNDING = 1 / 32
# A relative error from which two tensors may have nothing to do with each other.
_UNRELATED = 0.5
_REMEDY = "Choose other inputs with --shape, --value or --inputs."


class Recorder(Protocol):
    """A model. `inputs` need values, and `names` are all that the user may give something for."""

    inputs: list[str]
    names: set[str]
    open_dimensions: int

    def complete(
        self, arrays: Mapping[str, Array], shapes: Mapping[str, Any], values: Mapping[str, Any]
    ) -> Feed:
        """A value for every input: its array if it has one, and otherwise an example."""

    def record(self, feed: Mapping[str, Array]) -> Recording: ...


class Model(NamedTuple):
    path: Path
    recorder: Recorder
    dtypes: Dtypes


class Difference(NamedTuple):
    """`relative_error` is against the largest finite magnitude in either tensor.

    The errors are None where they cannot be measured, and `reason` then says why. `name` is the
    first model's, and `partner` the second's.
    """

    name: str
    matches: bool
    largest_error: float | None = None
    relative_error: float | None = None
    reason: str | None = None
    node: str | None = None
    partner: str | None = None


class Comparison(NamedTuple):
    """`tensors` are those that the models have in common, in the order in which the first runs."""

    feeds: list[Feed]
    outputs: list[Difference]
    tensors: list[Difference]
    first: Difference | None  # to diverge

    @property
    def matches(self) -> bool:
        return all(output.matches for output in self.outputs)


def compare(
    models: Sequence[Model], arrays: Feed, pins: Mapping[str, Any], tolerance: float | None
) -> Comparison:
    """`pins` has the user's `shapes` and `values`. Without a tolerance, each dtype has its own."""
    feeds, recordings = _feeds(models, arrays, **pins), []
    for model, feed in zip(models, feeds, strict=True):
        with blaming(model.path, feed):
            recordings.append(model.recorder.record(feed))
    ours, theirs = (outputs for outputs, _ in recordings)
    traces = [{name: Recorded(*x) for name, x in values.items()} for _, values in recordings]

    partners = _pairs(ours, theirs)
    outputs = [
        _difference(a, ours[a], theirs[b], tolerance)._replace(partner=b)
        for a, b in partners.items()
    ]
    for model, names in zip(
        models, (ours.keys() - partners, theirs.keys() - partners.values()), strict=True
    ):
        outputs += [Difference(x, False, reason=f"only in {model.path}") for x in sorted(names)]
    is_one_format = type(models[0].recorder) is type(models[1].recorder)
    tensors = _compare_tensors(traces[0], traces[1], tolerance, is_one_format=is_one_format)
    return Comparison(feeds, outputs, tensors, _first(traces[0], tensors, outputs, tolerance))


def _compare_tensors(
    first: Trace, second: Trace, tolerance: float | None, *, is_one_format: bool
) -> list[Difference]:
    """Each tensor with the closest of its candidates.

    Several may match one tensor, as a copy and its original do. Two count as a pair that differs
    only if neither has a better partner.
    """

    def measure(ours: str, theirs: str) -> Difference:
        found = _closest(ours, first[ours].readings, second[theirs].readings, tolerance)
        return found._replace(node=first[ours].node, partner=theirs)

    first, second = without_wrappers(first, second)
    pairs = dict.fromkeys(boundary_pairs(first, second))
    candidates = [measure(*pair) for pair in pairs]
    inner = dict.fromkeys(pair for pair in inner_pairs(first, second) if pair not in pairs)
    for each in itertools.starmap(measure, inner):
        # An exporter's own steps may look like the program's, and hold something else.
        if is_one_format or _distance(each) < _UNRELATED:
            candidates.append(each)
    # Similar contents alone show only that nothing has changed.
    similar = (measure(*pair) for pair in similar_pairs(first, second) if pair not in inner)
    candidates += (each for each in similar if _is_unchanged(first, each, None))
    chosen: dict[str, Difference] = {}
    taken = set()
    for each in sorted(candidates, key=lambda x: (not x.matches, _distance(x))):
        if each.name not in chosen and (each.matches or each.partner not in taken):
            chosen[each.name] = each
            taken.add(each.partner)
    return [chosen[name] for name in first if name in chosen]


def _is_unchanged(trace: Trace, difference: Difference, tolerance: float | None) -> bool:
    array = trace[difference.name].readings[0]
    allowed = TOLERANCES.get(array.real.itemsize, 0) if tolerance is None else tolerance
    return difference.matches and _distance(difference) <= allowed * _ROUNDING


def _first(
    trace: Trace,
    tensors: Sequence[Difference],
    outputs: Sequence[Difference],
    tolerance: float | None,
) -> Difference | None:
    """The first difference that reaches an output.

    One that is gone further on, as where a scale is applied at another step, causes nothing.
    """
    failing = [output for output in outputs if not output.matches]
    seen = {each.name for each in tensors if _is_unchanged(trace, each, tolerance)}
    pending = [output.name for output in failing or outputs]
    for name in pending:
        if name in trace and name not in seen:
            seen.add(name)
            pending += trace[name].sources
    reaching = set(pending)
    differing = [each for each in tensors if not each.matches]
    causes = [each for each in differing if each.name in reaching]
    return next(iter(causes or (failing and differing) or failing), None)


def _distance(difference: Difference) -> float:
    return math.inf if difference.reason else difference.relative_error or 0


@contextmanager
def blaming(path: Path, feed: Feed | None = None) -> Iterator[None]:
    """Name the model in any error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except Exception as error:  # a model may hold any op, which may raise anything
        if feed is None:
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in feed.items())
        raise InputError(
            f"{path}: the model fails on the inputs {shapes}: {cause}\n{_REMEDY}"
        ) from error


def _pairs(first: Collection[str], second: Collection[str]) -> dict[str, str]:
    """Partners by name. Those that are left go by position, as far as both have some."""
    rest = zip(
        (name for name in first if name not in second),
        (name for name in second if name not in first),
        strict=False,
    )
    partners = {name: name for name in first if name in second} | dict(rest)
    return {name: partners[name] for name in first if name in partners}


def _feeds(
    models: Sequence[Model], arrays: Feed, shapes: Mapping[str, Any], values: Mapping[str, Any]
) -> list[Feed]:
    """The inputs of each model. The one that says more about them chooses first."""
    first, second = (model.recorder for model in models)
    arrays = by_name(arrays, first.inputs)
    _require_known([*arrays, *shapes, *values], first.names | second.names)
    partners = _pairs(first.inputs, second.inputs)
    partners |= {theirs: ours for ours, theirs in partners.items()}

    def own(given: Mapping[str, Any], recorder: Recorder) -> dict[str, Any]:
        named = {n if n in recorder.names else partners.get(n): x for n, x in given.items()}
        return {name: x for name, x in named.items() if name is not None and name in recorder.names}

    def precedence(index: int) -> float:
        count = models[index].recorder.open_dimensions
        return math.inf if count < 0 and (shapes or values) else count

    feeds: list[Feed] = [{}, {}]
    for index in sorted(range(2), key=precedence):
        path, recorder, dtypes = models[index]
        with blaming(path):
            given = fitted(own(arrays, recorder), dtypes)
            feeds[index] = recorder.complete(given, own(shapes, recorder), own(values, recorder))
        arrays = arrays | feeds[index]
    return feeds


def _require_known(names: Iterable[str], known: set[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"neither model has an input {name!r}{did_you_mean(name, known)}")


def _closest(
    name: str, first: Sequence[Array], second: Sequence[Array], tolerance: float | None
) -> Difference:
    """At most one of the two is read in its second way."""
    pairs = [*((x, second[0]) for x in first), *((first[0], x) for x in second[1:])]
    found = (_difference(name, *pair, tolerance) for pair in pairs)
    return min(found, key=_distance)


def _difference(name: str, first: Array, second: Array, tolerance: float | None) -> Difference:
    if first.shape != second.shape:
        return Difference(name, False, reason=f"{list(first.shape)} against {list(second.shape)}")
    if {first.dtype.kind, second.dtype.kind} & set("OSU"):
        is_same = np.array_equal(first, second)
        return Difference(name, is_same, reason=None if is_same else "the strings differ")
    wide = complex if "c" in (first.dtype.kind, second.dtype.kind) else float
    widths = [x.real.itemsize for x in (first, second) if x.dtype.kind not in "biu"]
    if widths:
        first, second = first.astype(wide), second.astype(wide)
    differs = (first != second) & ((first == first) | (second == second))
    if not differs.any():
        return Difference(name, True, 0.0, 0.0)
    first, second = first.astype(wide, copy=False), second.astype(wide, copy=False)
    with np.errstate(all="ignore"):
        error = float(abs(first[differs] - second[differs]).max())
    if not math.isfinite(error):
        return Difference(name, False, reason="a NaN or an infinity is in only one")
    relative = error / max(float(abs(x[np.isfinite(x)]).max()) for x in (first, second))
    is_close = bool(widths) and relative <= (
        TOLERANCES[min(widths)] if tolerance is None else tolerance
    )
    return Difference(name, is_close, error, relative)
