"""The arrays that plans prepare from frozen weights. A model's plans share them.

A prepared array lives while some plan has a use for it, and the weights that it came from exist.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpu_vectorize._runtime.arenas import aligned_bytes, side_by_side
from gpu_vectorize._runtime.cache import planning_lock
from gpu_vectorize._tensor.ir.interpreter import MOST_ELEMENTS
from gpu_vectorize._tensor.pipeline import compile_preparation
from gpu_vectorize._tensor.schedule.codegen import Compiler
from gpu_vectorize._tensor.schedule.plan import Preparation

Array: TypeAlias = NDArray[Any]


class Source(NamedTuple):
    """One weight. `identity` finds what was prepared from it, which holds while `state` stays.

    That is dropped when `owner` is, if there is one. Without one, the source itself is kept.
    """

    address: int
    identity: Hashable
    state: Hashable = None
    owner: Any = None


class FrozenInputs(Protocol):
    """How a front end whose weights are arguments tells them apart."""

    def fingerprint(self, arrays: Sequence[Any]) -> Hashable:
        """It is asked for in each call, and must differ wherever a `source` would."""

    def source(self, array: Any) -> Source: ...


class _Entry(NamedTuple):
    array: Array
    states: tuple[Hashable, ...]
    constants: Sequence[Array]  # kept, so that no other array takes one's address


class _Recipe:
    """One way to prepare an array, and the arrays that it has given."""

    def __init__(self, compiler: Compiler, preparation: Preparation) -> None:
        self._compiler, self._preparation = compiler, preparation
        self.entries: dict[tuple[Hashable, ...], _Entry] = {}

    @functools.cached_property
    def _compiled(self) -> tuple[Callable[..., None], int]:
        plan = compile_preparation(self._compiler, self._preparation)
        return self._compiler.target.link(plan.commands, plan.arguments)(()), plan.arena_bytes

    def run(self, addresses: Sequence[int], array: Array) -> None:
        launch, arena_bytes = self._compiled
        launch(*addresses, array, aligned_bytes(arena_bytes))


class _Request(NamedTuple):
    """An array that a plan needs."""

    recipe: _Recipe
    preparation: Preparation
    sources: Sequence[Source]
    key: tuple[Hashable, ...]
    states: tuple[Hashable, ...]

    @property
    def is_met(self) -> bool:
        entry = self.recipe.entries.get(self.key)
        return entry is not None and entry.states == self.states


class Weights:
    """The prepared arrays of one model."""

    def __init__(self, inputs: FrozenInputs | None = None) -> None:
        self.inputs = inputs
        self._recipes: weakref.WeakValueDictionary[Hashable, _Recipe] = (
            weakref.WeakValueDictionary()
        )
        self._users: weakref.WeakSet[PreparedArrays] = weakref.WeakSet()
        self._owners: dict[int, tuple[weakref.ref[Any], list[tuple[Hashable, Any]]]] = {}

    def __len__(self) -> int:
        return sum(len(recipe.entries) for recipe in self._recipes.values())

    def __deepcopy__(self, memo: object) -> Weights:
        return self  # it tells weights apart by their identity

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self.inputs,)  # the arrays are prepared again

    def for_plan(self, compiler: Compiler, preparations: Sequence[Preparation]) -> PreparedArrays:
        recipes = [self._recipes.setdefault(x.key, _Recipe(compiler, x)) for x in preparations]
        self._users.add(arrays := PreparedArrays(self, preparations, recipes))
        return arrays

    def prepare(
        self, work: Sequence[tuple[_Recipe, Preparation]], inputs: Sequence[Any]
    ) -> list[Array]:
        """New arrays lie in the order of their use, so that prefetching runs on into the next."""
        requests = []
        for recipe, preparation in work:
            sources = [self._source(each, inputs) for each in preparation.sources]
            key, states = tuple(x.identity for x in sources), tuple(x.state for x in sources)
            requests.append(_Request(recipe, preparation, sources, key, states))
        missing = {(x.recipe, x.key): x for x in requests if not x.is_met}.values()
        arrays = side_by_side([x.preparation.nbytes for x in missing])
        for request, array in zip(missing, arrays, strict=True):
            self._meet(request, array)
        return [x.recipe.entries[x.key].array for x in requests]

    def _meet(self, request: _Request, array: Array) -> None:
        recipe, preparation, sources, key, states = request
        if key in recipe.entries:
            self._forget_addresses()
        else:
            for owner in (x.owner for x in sources if x.owner is not None):
                self._watch(owner).append((preparation.key, key))
        constants = [each for each in preparation.sources if not isinstance(each, int)]
        recipe.run([x.address for x in sources], array)
        recipe.entries[key] = _Entry(array, states, constants)
        for constant in constants:
            release_pages(constant)

    def _source(self, source: int | Array, inputs: Sequence[Any]) -> Source:
        if isinstance(source, int):
            assert self.inputs is not None
            return self.inputs.source(inputs[source])
        # A small constant may have been folded, and so be a new array in each plan.
        address = source.ctypes.data
        return Source(address, source.tobytes() if source.size <= MOST_ELEMENTS else address)

    def _watch(self, owner: Any) -> list[tuple[Hashable, Any]]:
        """The list of the entries to drop when `owner` is gone."""
        if id(owner) not in self._owners:
            forget = functools.partial(_forget_owner, weakref.ref(self), id(owner))
            self._owners[id(owner)] = weakref.ref(owner, forget), []
        return self._owners[id(owner)][1]

    def _forget_addresses(self) -> None:
        for user in list(self._users):
            user.known.clear()


def release_pages(array: Array) -> None:
    """Give back the memory of an array that is a view of a mapped file. A read brings it back."""
    owner: Any = array
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    if owner is None or not array.size or not hasattr(mmap, "MADV_DONTNEED"):
        return
    whole = np.frombuffer(owner, np.uint8)
    if not whole.flags.writeable:  # a private mapping would lose what was written to it
        start, end = (n - whole.ctypes.data for n in np.lib.array_utils.byte_bounds(array))
        start -= start % mmap.PAGESIZE
        with contextlib.suppress(OSError):  # the process has locked its pages
            owner.madvise(mmap.MADV_DONTNEED, start, end - start)


def _forget_owner(reference: weakref.ref[Weights], owner: int, _: object) -> None:
    if (weights := reference()) is not None:
        weights._forget_addresses()
        for recipe_key, key in weights._owners.pop(owner)[1]:
            if recipe := weights._recipes.get(recipe_key):
                recipe.entries.pop(key, None)


class PreparedArrays:
    """Those of one plan. Layers that share the plan each have their own."""

    def __init__(
        self, weights: Weights, preparations: Sequence[Preparation], recipes: Sequence[_Recipe]
    ) -> None:
        self._weights, self._work = weights, list(zip(recipes, preparations, strict=True))
        sources = (x for each in preparations for x in each.sources)
        self._frozen = sorted({x for x in sources if isinstance(x, int)})
        self.known: dict[Hashable, list[Array]] = {}

    def __call__(self, inputs: Sequence[Any]) -> list[Array]:
        key = None
        if self._frozen:
            assert self._weights.inputs is not None
            key = self._weights.inputs.fingerprint([inputs[n] for n in self._frozen])
        if (arrays := self.known.get(key)) is None:
            with planning_lock():
                arrays = self.known[key] = self._weights.prepare(self._work, inputs)
        return arrays
