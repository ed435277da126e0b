"""One trace of a call: `torch.export` runs a replica of the module, and its reads are recorded."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from irloom._torch import private
from irloom._torch.aten import Unsupported
from irloom._torch.capture.shapes import Dynamism
from irloom._torch.capture.state.guard import StateGuard
from irloom._torch.capture.state.patterns import Number, Pattern
from irloom._torch.capture.state.recorder import Recorder, Unfollowed
from irloom._torch.capture.state.replica import Assignment, Replica
from irloom._torch.capture.state.watcher import Watcher
from irloom._torch.capture.structure import Flattener, builder
from irloom._torch.capture.tracing import encoder, isolation, windows
from irloom._torch.capture.tracing.inputs import Inputs
from irloom._torch.capture.tracing.operands import Operands
from irloom._torch.capture.tracing.replay import Replay
from irloom._torch.capture.tracing.shortcuts import Shortcuts
from irloom._torch.capture.tracing.signals import HeldSignals
from irloom._torch.capture.tracing.tape import Recording, Tape
from irloom._torch.private import pytree


class Call(NamedTuple):
    """A call of a module's `forward`, or of `override` if the module has a `forward` of its own."""

    module: nn.Module
    override: Callable[..., Any] | None
    skeleton: Any
    flat: Flattener


def run_forward(module: Any, override: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if override is not None:
        return override(*args, **kwargs)
    return type(module).forward.__get__(module)(*args, **kwargs)


class Trace:
    """What is known of a trace, whether or not it has got to the end.

    `results` is the skeleton of the result, the caches and the values of `assignments`.
    `reads_layout` tells whether the call has looked at strides or offsets.
    """

    def __init__(
        self, call: Call, dynamism: Dynamism, shortcuts: Shortcuts, with_gradients: bool
    ) -> None:
        self.call, self.dynamism, self.with_gradients = call, dynamism, with_gradients
        self.recorder = Recorder(shortcuts.uncopied)
        self.inputs = Inputs(call.flat, dynamism, shortcuts)
        self.results: Any = None
        self.assignments: list[Assignment] = []
        self.numbers: dict[str, Number] = {}
        self.reads_layout = False
        self._shortcuts, self._signals = shortcuts, HeldSignals()
        self._registered = [*call.module.parameters(), *call.module.buffers()]
        self._module: Pattern = self.recorder.describe(call.module, "self")
        self._override: Pattern = self.recorder.describe(call.override, "self.forward")

    def export(self) -> Recording:
        examples, dynamic_shapes = self.inputs.examples()
        with (
            self._signals.holding(),
            isolation.exporting(),
            _as_kernels_run(self.with_gradients),
            private.sizes_may_be_one(self.dynamism.sizes_may_be_one),
        ):
            try:
                torch.export.export(_Root(self._run), examples, dynamic_shapes=dynamic_shapes)
            except _Ended as ended:
                outcome = ended.args[0]
            finally:
                self._forget_fake_results()
            if isinstance(outcome, Tape):
                return outcome.finish(self.inputs.nodes, self.with_gradients)
        raise outcome

    def guard(self, fetched: Sequence[Pattern] = ()) -> StateGuard:
        self.recorder.finish()
        return StateGuard(self._module, self._override, self.recorder.roots, fetched)

    def _run(self, given: Sequence[Any]) -> Tape:
        flat, recorder, tape = self.call.flat, self.recorder, Tape()
        replay = Replay(tape, self._shortcuts)
        self.inputs.begin(given, tape, replay)
        count = len(flat.leaves)
        leaves, numbers = self.inputs.traced[:count], self.inputs.traced[count:]
        args, kwargs = builder(self.call.skeleton)(leaves, ())
        before = Flattener()
        before.flatten((args, kwargs))
        containers = _outline((args, kwargs))

        operands = Operands(recorder, self._signals, self.inputs, tape, replay)
        operands.add_weights(self._registered)
        attributes = dict(zip(self.dynamism.attributes, numbers, strict=True))
        replica = Replica(recorder, dict(operands.traced), attributes, encoder.forward_for)
        self.numbers = replica.inputs
        with private.plain_tensors():
            for code in flat.code:
                recorder.read_root(code, code.__name__)
            module, override = replica.copy(self._module), replica.copy(self._override)
        watcher = Watcher(
            recorder, {encoder.CODE: encoder.refuse_nesting}, operands.before_control_flow
        )
        with operands:
            with windows.without_branches(before.objects), watcher.watching():
                call = module, override or encoder.forward_for(module), args, kwargs
                try:
                    self._signals.is_in_model = True
                    self._signals.deliver()
                    result = sys.call_tracing(run_forward, call)  # even at a debugger's prompt
                finally:
                    self._signals.is_in_model = False
            if watcher.has_asked_class and self._has_symbolic_arguments():
                raise TypeError("forward may ask for the class of a symbolic number")
            if _outline((args, kwargs)) != containers:
                raise Unfollowed("forward changes a container among its arguments")
            self.assignments = replica.assignments()
            outputs = self._outputs(result, before.objects, operands)
        self.reads_layout = operands.reads_layout
        tape.return_(outputs)
        return tape

    def _has_symbolic_arguments(self) -> bool:
        flat, specs = self.call.flat, self.dynamism.leaves
        numbers = [n for n, x in enumerate(flat.leaves) if not isinstance(x, torch.Tensor)]
        return bool(self.numbers) or any(specs[n] and n not in flat.cached for n in numbers)

    def _outputs(self, result: Any, caches: list[Any], operands: Operands) -> tuple[Any, ...]:
        after = Flattener(caches)
        try:
            self.results = after.flatten((result, caches, [x.value for x in self.assignments]))
        except Unsupported as reason:
            raise Unfollowed(str(reason)) from None
        if any(getattr(code, "__closure__", None) for code in after.code):
            raise Unfollowed("forward returns a closure")
        outputs = tuple(map(operands.stand_in, after.leaves))
        for each in self.assignments:
            if each.table in self.recorder.live:
                raise Unfollowed(f"forward changes {each.old.name}")
            real = id(self.recorder.values[each.old])
            if real not in operands.traced and each.old.values is None:
                each.old.signature = None
        return outputs

    def _forget_fake_results(self) -> None:
        """A function under `lru_cache` that ran in the trace may have kept a fake tensor."""
        for function, misses in self.recorder.memoized.items():
            if function.cache_info().misses != misses:
                function.cache_clear()


class _Ended(BaseException):
    """Carries the tape out of export, or the model's error, for which torch would print a graph."""


class _Root(nn.Module):
    """What torch exports. It has no state, so torch finds nothing to change."""

    def __init__(self, run: Callable[[Sequence[Any]], Tape]) -> None:
        super().__init__()
        self._run = run

    def forward(self, *given: Any) -> NoReturn:
        try:
            tape = self._run(given)
        except Exception as error:
            raise _Ended(error) from None
        raise _Ended(tape)


def _outline(arguments: Any) -> tuple[Any, list[int]]:
    """The containers among the arguments, and what they hold. Caches are left shut."""
    leaves, spec = pytree.tree_flatten(arguments)
    return spec, list(map(id, leaves))


@contextlib.contextmanager
def _as_kernels_run(with_gradients: bool) -> Iterator[None]:
    """Turn off gradients and autocast, since a graph keeps the modes that it was traced in."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(with_gradients))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
