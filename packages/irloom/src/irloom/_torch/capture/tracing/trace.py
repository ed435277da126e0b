"""One trace of a call: `torch.export` runs a replica of the module, and its reads are recorded."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram

from irloom._torch import private
from irloom._torch.aten import Unsupported
from irloom._torch.capture.shapes import Dynamism
from irloom._torch.capture.state.guard import StateGuard
from irloom._torch.capture.state.patterns import Number, Pattern
from irloom._torch.capture.state.recorder import Recorder, Unfollowed
from irloom._torch.capture.state.replica import Assignment, Replica
from irloom._torch.capture.state.watcher import Watcher
from irloom._torch.capture.structure import Flattener, builder
from irloom._torch.capture.tracing import encoder, isolation
from irloom._torch.capture.tracing.operands import Operands
from irloom._torch.capture.tracing.signals import HeldSignals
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

    `traced` are the values that it was given: the leaves of the call, and then the attributes that
    are inputs. `results` is the skeleton of the result, the caches and the values of `assignments`.
    `weights` are the real tensors that the program has as its own, by their names there.
    """

    def __init__(
        self, call: Call, dynamism: Dynamism, uncopied: set[int], with_gradients: bool
    ) -> None:
        self.call, self.dynamism, self.with_gradients = call, dynamism, with_gradients
        self.recorder = Recorder(uncopied)
        self.traced = [*call.flat.leaves, *dynamism.attributes.values()]
        self.results: Any = None
        self.assignments: list[Assignment] = []
        self.numbers: dict[str, Number] = {}
        self._signals = HeldSignals()
        self.operands = Operands(self.recorder, self._signals)
        registered = [*call.module.parameters(), *call.module.buffers()]
        self.weights = {f"w{n}": x for n, x in enumerate({id(x): x for x in registered}.values())}
        self._module: Pattern = self.recorder.describe(call.module, "self")
        self._override: Pattern = self.recorder.describe(call.override, "self.forward")

    def export(self) -> ExportedProgram:
        specs = [*self.dynamism.leaves, *[torch.export.Dim.AUTO] * len(self.dynamism.attributes)]
        examples = tuple(map(_example, self.traced, specs))
        specs = [None if type(x) is float else s for x, s in zip(self.traced, specs, strict=True)]
        with (
            self._signals.holding(),
            isolation.exporting(),
            _as_kernels_run(self.with_gradients),
            private.sizes_may_be_one(self.dynamism.sizes_may_be_one),
        ):
            try:
                return torch.export.export(
                    _Root(self.weights, self._run),
                    examples,
                    dynamic_shapes=(tuple(specs),) if any(specs) else None,
                )
            except _Raised as raised:
                error = raised.args[0]
            finally:
                self._forget_fake_results()
        raise error

    def guard(self, fetched: Sequence[Pattern] = ()) -> StateGuard:
        self.recorder.finish()
        return StateGuard(self._module, self._override, self.recorder.roots, fetched)

    def _run(self, weights: Mapping[str, torch.Tensor], given: Sequence[Any]) -> tuple[Any, ...]:
        flat, recorder = self.call.flat, self.recorder
        self.traced = [
            x.item() if type(real) is float and isinstance(x, torch.Tensor) else x
            for real, x in zip(self.traced, given, strict=True)
        ]
        leaves, numbers = self.traced[: len(flat.leaves)], self.traced[len(flat.leaves) :]
        _equate_cache_sizes([(leaves[n], flat.leaves[n]) for n in sorted(flat.cached)])
        args, kwargs = builder(self.call.skeleton)(leaves, ())
        before = Flattener()
        before.flatten((args, kwargs))
        containers = _outline((args, kwargs))

        self.operands.traced = {id(self.weights[name]): x for name, x in weights.items()}
        attributes = dict(zip(self.dynamism.attributes, numbers, strict=True))
        replica = Replica(recorder, self.operands.traced, attributes, encoder.forward_for)
        self.numbers = replica.inputs
        with private.plain_tensors():
            for code in flat.code:
                recorder.read_root(code, code.__name__)
            module, override = replica.copy(self._module), replica.copy(self._override)
        watcher = Watcher(recorder, {encoder.CODE: encoder.refuse_nesting})
        with self.operands:
            with watcher.watching():
                call = module, override or encoder.forward_for(module), args, kwargs
                try:
                    self._signals.is_in_model = True
                    self._signals.deliver()
                    result = sys.call_tracing(run_forward, call)  # even at a debugger's prompt
                finally:
                    self._signals.is_in_model = False
            if _outline((args, kwargs)) != containers:
                raise Unfollowed("forward changes a container among its arguments")
            self.assignments = replica.assignments()
            return self._outputs(result, before.objects)

    def _outputs(self, result: Any, caches: list[Any]) -> tuple[Any, ...]:
        after = Flattener(caches)
        try:
            self.results = after.flatten((result, caches, [x.value for x in self.assignments]))
        except Unsupported as reason:
            raise Unfollowed(str(reason)) from None
        if any(getattr(code, "__closure__", None) for code in after.code):
            raise Unfollowed("forward returns a closure")
        outputs = tuple(map(self.operands.stand_in, after.leaves))
        for each in self.assignments:
            if each.table in self.recorder.live:
                raise Unfollowed(f"forward changes {each.old.name}")
            real = id(self.recorder.values[each.old])
            if (
                real not in self.operands.traced
                and real not in self.operands.used
                and each.old.values is None
            ):
                each.old.signature = None
        return outputs

    def _forget_fake_results(self) -> None:
        """A function under `lru_cache` that ran in the trace may have kept a fake tensor."""
        for function, misses in self.recorder.memoized.items():
            if function.cache_info().misses != misses:
                function.cache_clear()


class _Raised(BaseException):
    """Carries the model's error past torch, which would print the graph so far."""


class _Root(nn.Module):
    """What torch exports. It has the weights and nothing else, so torch finds nothing to change."""

    def __init__(self, weights: Mapping[str, torch.Tensor], run: Callable[..., Any]) -> None:
        super().__init__()
        for name, x in weights.items():
            table: Any = self._parameters if isinstance(x, nn.Parameter) else self._buffers
            table[name] = x
        self._run = run

    def forward(self, *given: Any) -> Any:
        try:
            return self._run({**self._parameters, **self._buffers}, given)
        except Exception as error:
            raise _Raised(error) from None


def _example(value: Any, spec: Any) -> Any:
    """Export marks the tensors that it is given, and takes a symbolic float only in a tensor."""
    if type(value) is float and spec is not None:
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    if not isinstance(value, torch.Tensor):
        return value
    example = value
    if spec and value.is_contiguous() and 1 in value.shape:  # such an axis may have any stride
        example = value.flatten().view(value.shape)
    return example.detach().requires_grad_(value.requires_grad)


def _outline(arguments: Any) -> tuple[Any, list[int]]:
    """The containers among the arguments, and what they hold. Caches are left shut."""
    leaves, spec = pytree.tree_flatten(arguments)
    return spec, list(map(id, leaves))


def _equate_cache_sizes(pairs: Sequence[tuple[Any, Any]]) -> None:
    """The layers of a cache grow together. With one symbol for all, tracing is much faster."""
    firsts: dict[torch.Size, torch.Tensor] = {}
    for traced, example in pairs:
        if isinstance(example, torch.Tensor):
            first = firsts.setdefault(example.shape, traced)
            for size, same in zip(traced.shape, first.shape, strict=True):
                private.assume(size == same)


@contextlib.contextmanager
def _as_kernels_run(with_gradients: bool) -> Iterator[None]:
    """Turn off gradients and autocast, since a graph keeps the modes that it was traced in."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(with_gradients))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
