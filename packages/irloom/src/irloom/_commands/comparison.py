"""Running two models on the same inputs, and measuring how far apart their tensors are."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from graph_protocol import InputError
from graph_protocol._support import did_you_mean
from irloom._commands.racing import TOLERANCES

Array: TypeAlias = "np.ndarray[Any, Any]"
Feed: TypeAlias = dict[str, Array]
# The outputs, and in running order each computed tensor with the node that gives it. A tensor may
# have a second reading: its value after an activation that a rewrite may have merged into it.
Recording: TypeAlias = tuple[dict[str, Array], dict[str, tuple[list[Array], str]]]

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


class Difference(NamedTuple):
    """`relative_error` is against the largest finite magnitude in either tensor.

    The errors are None where they cannot be measured, and `reason` then says why.
    """

    name: str
    matches: bool
    largest_error: float | None = None
    relative_error: float | None = None
    reason: str | None = None
    node: str | None = None


class Comparison(NamedTuple):
    """`tensors` are those of one name in both models, in the order in which the first runs."""

    feeds: list[Feed]
    outputs: list[Difference]
    tensors: list[Difference]

    @property
    def matches(self) -> bool:
        return all(output.matches for output in self.outputs)

    @property
    def first(self) -> Difference | None:
        return next((each for each in (*self.tensors, *self.outputs) if not each.matches), None)


def compare(
    models: Sequence[Model], arrays: Feed, pins: Mapping[str, Any], tolerance: float | None
) -> Comparison:
    """`pins` has the user's `shapes` and `values`. Without a tolerance, each dtype has its own."""
    feeds, recordings = _feeds(models, arrays, **pins), []
    for model, feed in zip(models, feeds, strict=True):
        with blaming(model.path, feed):
            recordings.append(model.recorder.record(feed))
    (ours, our_tensors), (theirs, their_tensors) = recordings

    partners = _pairs(ours, theirs)
    outputs = [_difference(a, ours[a], theirs[b], tolerance) for a, b in partners.items()]
    for model, names in zip(
        models, (ours.keys() - partners, theirs.keys() - partners.values()), strict=True
    ):
        outputs += [Difference(x, False, reason=f"only in {model.path}") for x in sorted(names)]
    # Names mean nothing from one format to the other.
    is_one_format = type(models[0].recorder) is type(models[1].recorder)
    tensors = [
        _closest(name, readings, their_tensors[name][0], tolerance)._replace(node=node)
        for name, (readings, node) in our_tensors.items()
        if is_one_format and name in their_tensors
    ]
    return Comparison(feeds, outputs, tensors)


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
        path, recorder = models[index]
        with blaming(path):
            feeds[index] = recorder.complete(*(own(x, recorder) for x in (arrays, shapes, values)))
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
    return min(found, key=lambda each: math.inf if each.reason else each.relative_error or 0)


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
