"""The private modules and functions of torch that the fuser uses. Look here when torch changes."""

from __future__ import annotations

import builtins
import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo import guards
from torch._decomp import decomposition_table, pre_autograd_decomposition_table
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad, profiler
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "decomposition_table",
    "pre_autograd_decomposition_table",
    "pytree",
]

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())
_guards: Any = guards  # whose stubs are wrong

assume: Callable[..., None] = torch._check
count_dispatch_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
has_storage = torch._C._has_storage
no_torch_function: Any = torch._C._disabled_torch_function_impl
# Within it, looking at a real tensor is no part of a trace.
plain_tensors: Any = torch._C.DisableTorchFunction
# Half the cost of `torch.empty_strided`, since it goes around the dispatcher.
empty_strided_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu
# A tensor on another's memory that autograd does not take for a view of it.
reinterpret: Callable[..., torch.Tensor] = _guards._reinterpret_tensor


def _versions_show_stores() -> bool:
    """Python 3.13.0 does not tell of a store to an attribute that an object keeps inline."""
    probe: Any = type("Probe", (), {})()
    probe.value = 0
    before = _guards.dict_version(vars(probe))
    probe.value = 1
    return bool(_guards.dict_version(vars(probe)) != before)


def _identities(table: dict[Any, Any]) -> object:
    # Numbers and strings are kept, since a new one would often take the id of the last.
    kept = [x for x in dict.values(table) if type(x) in (int, float, str)]
    return [*map(id, dict.keys(table)), *map(id, dict.values(table))], kept


# What it gives for a dictionary changes whenever the dictionary does.
dict_version: Callable[[dict[Any, Any]], object] = (
    _guards.dict_version if _versions_show_stores() else _identities
)


def likeness(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A test, in C++, that other tensors have these types, layouts and dispatch keys.

    The keys include the thread's own, so it also notices autocast and function transforms. It
    overlooks tracing modes, and fails if a tensor is given twice.
    """
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def likeness_but_for_sizes(*tensors: torch.Tensor) -> Callable[..., bool]:
    """`likeness`, for any sizes and strides of the same rank."""
    free: Any = [[None] * x.ndim for x in tensors]
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free).check


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def forget_value(fake: Any) -> None:
    """Export leaves each constant in its fake tensor, which would keep it alive."""
    fake.constant = None


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """A context in which ops run on real tensors, even in the middle of a trace."""
    with plain_tensors(), _disable_current_modes():
        yield


def is_control_flow(module: str) -> bool:
    """Whether a module is one of those of `torch.cond` and its kin, which call Dynamo."""
    return module.startswith("torch._higher_order_ops")


def is_tracing() -> bool:
    return (
        torch._C._is_tracing()
        or any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or is_forward_mode()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def aot_backend(**compilers: Any) -> Callable[..., Any]:
    """A backend that lowers a graph to ATen, splits off its backward pass and compiles both."""
    # Dynamo takes seconds to import, and a loaded model runs without it.
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return aot_autograd(
        **compilers,
        # Saves fewer tensors for the backward pass, by recomputing what is cheap once fused.
        partition_fn=min_cut_rematerialization_partition,
        # Writes to inputs stay in the graph, where a kernel makes them in place.
        keep_inference_input_mutations=True,
    )


def forward_metadata() -> Any:
    """What AOTAutograd knows of the graph that is being compiled, or None."""
    context = torch._guards.TracingContext.try_get()
    return context and context.fw_metadata


def with_weights(program: Any, weights: Mapping[str, torch.Tensor]) -> Any:
    """An exported program like this one, with another state dict."""
    changed = copy.copy(program)
    changed._state_dict = dict(weights)
    return changed


def sizes_may_be_one(enabled: bool) -> Any:
    """A context in which tracing does not take a dynamic size to be at least 2."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=enabled)  # type: ignore[attr-defined]


def without_guards(fake: Any) -> Any:
    """A context in which what is asked of a fake tensor's sizes does not limit the graph."""
    return fake.fake_mode.shape_env.suppress_guards()


def symbol_of(number: Any) -> Any:
    """The SymPy expression that a symbolic number began as, and what tracing has found it to be."""
    return number.node._expr, number.node.expr


def assumptions(number: Any) -> tuple[Sequence[Any], Mapping[Any, Any]]:
    """The guards of the trace that a symbolic number is from, and the ranges of its symbols."""
    env = number.node.shape_env
    return [env.replace(guard.expr) for guard in env.guards], env.var_to_range


def python_source(expression: Any) -> str:
    """A SymPy expression over sizes, as Python that needs `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    old = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, old)


@contextlib.contextmanager
def export_confined(
    is_here: Callable[[], bool], is_compiling: Callable[[], bool]
) -> Iterator[None]:
    """Keep `torch.export` from changing how the rest of the process runs.

    `is_here` tells whether the current thread is the one that exports, and `is_compiling` answers
    for `torch.compiler.is_compiling` and `is_exporting`, which read a flag of the whole process.
    """
    from torch.export import _trace
    from torch.fx import _symbolic_trace

    class Patcher(_symbolic_trace._Patcher):
        """FX replaces methods of `nn.Module`, which export needs only for naming nodes."""

        def patch(self, *args: Any, **kwargs: Any) -> None:
            if not is_here():
                super().patch(*args, **kwargs)

        def patch_method(self, *args: Any, **kwargs: Any) -> None:
            if not is_here():
                super().patch_method(*args, **kwargs)

    def either(traced: Any, plain: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: (traced if is_here() else plain)(*args, **kwargs)

    # Export replaces three builtins with ones that treat tensors and ints in other ways.
    overridden = (builtins, "max"), (builtins, "min"), (math, "pow")
    override_builtins = _trace._override_builtin_ops  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def override_builtins_here() -> Iterator[None]:
        plain = [getattr(owner, name) for owner, name in overridden]
        with override_builtins():
            for (owner, name), function in zip(overridden, plain, strict=True):
                setattr(owner, name, either(getattr(owner, name), function))
            yield

    def ask(answer: Callable[[], bool] = is_compiling) -> bool:
        return answer()

    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(_symbolic_trace, "_Patcher", Patcher))
        stack.enter_context(_replaced(_trace, "_override_builtin_ops", override_builtins_here))
        # The functions stay the same objects, since Dynamo and `from` imports hold on to them.
        for function in torch.compiler.is_compiling, torch.compiler.is_exporting:
            stack.enter_context(_replaced(function, "__defaults__", ask.__defaults__))
            stack.enter_context(_replaced(function, "__code__", ask.__code__))
        yield
