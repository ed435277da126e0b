"""One program for every size: a plan for each class of sizes, bound to each call's own.

    a call's key ─► signature ─► its class ─► numbers filled in ─► `BoundPlan`
                                    └─ none admits them: trace, `compile_plan`, link

The first step down is a dictionary look-up for sizes that were seen lately. For new sizes of a
known class it takes tens of microseconds, and only a new class costs a trace.
"""

from __future__ import annotations

import functools
import logging
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, NamedTuple, TypeVar

from gpu_vectorize._runtime.arenas import HOST_ARENAS, Arenas
from gpu_vectorize._runtime.cache import LruCache, planning_lock
from gpu_vectorize._runtime.profiling import Stopwatch
from gpu_vectorize._runtime.saved import SavedPlan, dump_plans
from gpu_vectorize._runtime.weights import Weights
from gpu_vectorize._tensor.ir.launches import Launch, Linked, Misspeculation
from gpu_vectorize._tensor.ir.sizes import Ints, Size, SizeClass
from gpu_vectorize._tensor.ir.templates import Template, membership, template
from gpu_vectorize._tensor.pipeline import compile_plan
from gpu_vectorize._tensor.schedule.codegen import Compiler, FusedKernel
from gpu_vectorize._tensor.schedule.plan import Plan, Program
from gpu_vectorize._tensor.schedule.work import Work

_Key = TypeVar("_Key", bound=Hashable)
_Bound = TypeVar("_Bound")
Observer = Callable[[Work], AbstractContextManager[Any]]

# A server may see any number of sizes, and a program that fixes one has a class for each.
_MOST_BOUND, _MOST_CLASSES = 256, 512

_log = logging.getLogger("gpu_vectorize.plans")
_current_stopwatch = Stopwatch.current.get


class Signature(NamedTuple):
    """What a plan may depend on: the `kind` of call exactly, and the `numbers` through symbols.

    Numbers of one name are expected to be equal.
    """

    kind: Hashable
    numbers: Ints = ()
    names: tuple[str | None, ...] = ()


class Traced(NamedTuple):
    """`interface` gives what the front end needs to call the plan, such as its results' shapes.

    That is data for a `template`.
    """

    program: Program
    interface: Callable[[Plan], Any]


class Executable(ABC, Generic[_Key, _Bound]):
    """A front end says how to trace its program, and how to call a plan on its own arrays."""

    is_broad = False  # as for `SizeClass`

    def __init__(
        self, compiler: Compiler, weights: Weights | None = None, arenas: Arenas = HOST_ARENAS
    ) -> None:
        self.compiler, self.arenas = compiler, arenas
        self.weights = Weights() if weights is None else weights
        self.kernels: dict[FusedKernel, None] = {}  # an ordered set
        self._bound: LruCache[_Key, _Bound] = LruCache(_MOST_BOUND)
        self._classes: LruCache[_Class, Hashable] = LruCache(_MOST_CLASSES)
        self._saved: list[SavedPlan] = []  # those of another process that no call has needed yet

    @abstractmethod
    def signature(self, key: _Key) -> Signature: ...

    @abstractmethod
    def trace(self, kind: Any, sizes: Sequence[Size]) -> Traced:
        """The program, with a size for each of the signature's numbers."""

    @abstractmethod
    def wrap(self, plan: BoundPlan, interface: Any) -> _Bound:
        """What `find` gives. The interface has numbers in the place of its symbols."""

    def find(self, key: _Key) -> _Bound:
        if (bound := self._bound.get(key)) is None:
            bound = self._bound.put(
                key, self.wrap(*self._bind(self.signature(key), speculate=True))
            )
        return bound

    def preview(self, key: _Key) -> tuple[Sequence[Work], Any]:
        """What the plan for a key would do, and its interface. No machine code is made."""
        _, plan, interface = self._plan(signature := self.signature(key), speculate=True)
        return template((plan.work, interface))(signature.numbers)

    @property
    def classes(self) -> list[SizeClass]:
        """Those that have a plan, from the one that was used last."""
        return [each.sizes for each, _ in self._classes.items()]

    def save(self) -> tuple[str, bytes]:
        """Its plans, and the target that they are for."""
        plans = [
            SavedPlan.of(key, x.sizes, x.plan, x.interface) for x, key in self._classes.items()
        ]
        return repr(self.compiler.target), dump_plans([*plans, *self._saved][:_MOST_CLASSES])

    def restore(self, target: str, plans: bytes) -> None:
        """Take what the same program has saved, with this very source of the compiler."""
        if target == repr(self.compiler.target):
            self._saved = pickle.loads(plans)

    def _bind(self, signature: Signature, *, speculate: bool) -> tuple[BoundPlan, Any]:
        if (found := self._class_of(signature, speculate)) is None:
            with planning_lock():
                found = self._class_of(signature, speculate) or self._compile(signature, speculate)
        arena_bytes, interface = found.fill(signature.numbers)
        careful = functools.partial(self._bind, signature, speculate=False)
        return BoundPlan(found, signature.numbers, arena_bytes, careful), interface

    def _class_of(self, signature: Signature, speculate: bool) -> _Class | None:
        wanted = signature.kind, signature.names, speculate
        for each, key in self._classes.items():
            if key == wanted and each.admits(signature.numbers):
                self._classes.get(each)
                return each
        return None

    def _plan(self, signature: Signature, speculate: bool) -> tuple[SizeClass, Plan, Any]:
        """A trace that shows a symbol to follow from others is repeated without that symbol."""
        sizes, known = SizeClass(signature.numbers, signature.names, is_broad=self.is_broad), -1
        while known < len(sizes.definitions):
            known = len(sizes.definitions)
            traced = self.trace(signature.kind, sizes.inputs)
        plan = compile_plan(self.compiler, traced.program, speculate=speculate)
        return sizes, plan, traced.interface(plan)

    def _compile(self, signature: Signature, speculate: bool) -> _Class:
        start, key = time.perf_counter(), (signature.kind, signature.names, speculate)
        made = self._link_saved(key, signature.numbers)
        if made is not None:
            return made
        made = self._add(key, *self._plan(signature, speculate))
        sizes, plan = made.sizes, made.plan
        if _log.isEnabledFor(logging.INFO):
            seconds, guards = time.perf_counter() - start, ", ".join(map(str, sizes.guards))
            message = "planned %d launches in %.3f s, for %s"
            _log.info(message, len(plan.commands), seconds, guards or "fixed sizes")
        return made

    def _link_saved(self, key: Hashable, numbers: Ints) -> _Class | None:
        for saved in self._saved:
            if saved.key == key and membership(saved.sizes.guards)(numbers):
                made = self._add(key, saved.sizes, saved.plan(self.compiler), saved.interface)
                self._saved = [each for each in self._saved if each is not saved]
                if made.admits(numbers):  # tiles for other threads may have narrowed the class
                    return made
        return None

    def _add(self, key: Hashable, sizes: SizeClass, plan: Plan, interface: Any) -> _Class:
        made = _Class(self, sizes, plan, interface)
        self.kernels.update(dict.fromkeys(plan.kernels))
        self._classes.put(made, key)
        return made


class _Class:
    """A plan, linked, and the test of whether a call's numbers lie in its class of sizes."""

    def __init__(
        self, owner: Executable[Any, Any], sizes: SizeClass, plan: Plan, interface: Any
    ) -> None:
        self.sizes, self.plan, self.interface, self.arenas = sizes, plan, interface, owner.arenas
        self._target = owner.compiler.target
        self.linked = self._target.link(plan.commands, plan.arguments)
        self.prepared = owner.weights.for_plan(owner.compiler, plan.preparations)
        self.fill = template((plan.arena_bytes, interface))
        self.admits = membership(sizes.guards)  # last, since linking may record some too

    @functools.cached_property
    def steps(self) -> list[Linked]:
        """Each command on its own, for a profiler."""
        with planning_lock():
            return [self._target.link([x], self.plan.arguments) for x in self.plan.commands]

    @functools.cached_property
    def work(self) -> Template[Sequence[Work]]:
        return template(self.plan.work)


class BoundPlan:
    """A plan for one call's sizes. Several threads may run it at once."""

    __slots__ = ("_arena_bytes", "_careful", "_class", "_launch", "numbers", "plan")

    def __init__(
        self,
        of: _Class,
        numbers: Ints,
        arena_bytes: int,
        careful: Callable[[], tuple[BoundPlan, Any]],
    ) -> None:
        self._class, self.numbers, self.plan = of, numbers, of.plan
        self._launch: Launch = of.linked(numbers)
        self._arena_bytes, self._careful = arena_bytes, careful

    def __call__(
        self, operands: Sequence[Any], inputs: Sequence[Any] = (), observer: Observer | None = None
    ) -> None:
        """`operands` are the inputs and then the outputs, as a `Launch` takes them.

        `inputs` are the front end's own arrays, of which only the frozen ones are looked at.
        """
        plan, launch = self.plan, self._launch
        if stopwatch := _current_stopwatch():
            observer = stopwatch.lap
        if observer:
            launch = functools.partial(self._observed, observer)
        prepared = self._class.prepared(inputs) if plan.preparations else ()
        arena = self._class.arenas.take(self._arena_bytes) if self._arena_bytes else None
        try:
            return launch(*operands, *plan.constants, *prepared, arena.address if arena else 0)
        except Misspeculation:
            pass
        finally:
            if arena:
                self._class.arenas.give_back(arena)
        return self._careful()[0](operands, inputs, observer)

    def __deepcopy__(self, memo: object) -> BoundPlan:
        return self  # it never changes

    def _observed(self, observer: Observer, *arguments: Any) -> None:
        for work, step in zip(self._class.work(self.numbers), self._class.steps, strict=True):
            launch = step(self.numbers)
            with observer(work):
                launch(*arguments)
