"""The private modules and functions of torch that the fuser uses. Look here when torch changes."""

from __future__ import annotations

import builtins
import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._C._dynamo import guards
from torch._decomp import decomposition_table, pre_autograd_decomposition_table
from torch._ops import OperatorBase, OpOverload
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad, profiler
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "OpOverload",
    "OperatorBase",
    "TorchDispatchMode",
    "decomposition_table",
    "pre_autograd_decomposition_table",
    "pytree",
]

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())
_guards: Any = guards  # whose stubs are wrong

count_dispatch_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
enter_autocast = torch.amp.autocast_mode._enter_autocast
has_storage = torch._C._has_storage
no_torch_function: Any = torch._C._disabled_torch_function_impl
# A graph module that writes its Python code only if it is run.
lazy_module: Callable[[Any, fx.Graph], fx.GraphModule] = _LazyGraphModule
write_code: Callable[[fx.GraphModule], None] = _LazyGraphModule.force_recompile
# Within it, looking at a real tensor is no part of a trace.
plain_tensors: Any = torch._C.DisableTorchFunction
set_grad_enabled = torch._C._set_grad_enabled
# Half the cost of `torch.empty_strided`, since it goes around the dispatcher.
empty_strided_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu
# A tensor on another's memory that autograd does not take for a view of it.
reinterpret: Callable[..., torch.Tensor] = _guards._reinterpret_tensor

# Within it, a tensor subclass's own `__torch_function__` is not called.
plain_subclasses: Any = torch._C.DisableTorchFunctionSubclass
calls_subclasses = torch._C._is_torch_function_enabled
# A tensor of a subclass that has a shape and a dtype, but no memory of its own.
wrapper_tensor: Callable[..., Any] = torch.Tensor._make_wrapper_subclass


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


def is_only_user(storage: torch.UntypedStorage) -> bool:
    """Whether one tensor alone is on this memory, which is torch's own and not shared or mapped."""
    return torch._C._storage_Use_Count(storage._cdata) == 2 and storage.resizable()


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


def is_wrapper_type(kind: type) -> bool:
    """Whether it is a tensor subclass that keeps its elements in other tensors, and names them."""
    return hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")


def is_wrapper(value: Any) -> bool:
    return is_wrapper_type(type(value))


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def is_plain_fake(value: Any) -> bool:
    """Whether it is a strided fake tensor of which torch knows the layout, and no element."""
    if type(value) is not FakeTensor or value.layout != torch.strided:
        return False
    return value.constant is None or not value.constant.numel()


def dispatch_keys(tensor: torch.Tensor) -> int:
    """They tell, among much else, whether it is a lazy conjugate or negation."""
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def fake_of(real: torch.Tensor, mode: Any) -> torch.Tensor:
    """A fake tensor with the static layout of a real one."""
    if type(real) not in (torch.Tensor, torch.nn.Parameter) or real.layout != torch.strided:
        fake: Any = mode.from_tensor(real, static_shapes=True)
        fake.constant = None  # which would keep the real one alive
        return fake  # type: ignore[no-any-return]
    meta = torch.empty(0, dtype=real.dtype, device="meta")
    meta.set_(meta.untyped_storage(), real.storage_offset(), real.shape, real.stride())
    fake = FakeTensor(mode, meta.requires_grad_(real.requires_grad), real.device)
    if isinstance(real, torch.nn.Parameter):
        fake._is_param = True
    return fake  # type: ignore[no-any-return]


def copy_fake(fake: Any) -> torch.Tensor:
    """Another fake tensor of the same layout, without any arithmetic on its symbolic sizes."""
    with plain_tensors(), torch._C._DisableTorchDispatch():
        options = {"dispatch_device": True, "device_for_backend_keys": fake.fake_device}
        copied = torch.Tensor._make_subclass(FakeTensor, fake, fake.requires_grad, **options)
    vars(copied).update(vars(fake))
    return copied


def has_unbacked_sizes(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return value is not None and bool(free_unbacked_symbols(value))


def current_tracer() -> Any:
    """What records the graph of the export that is running."""
    return proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]


def current_fake_mode() -> Any:
    return torch._guards.detect_fake_mode()


def node_of(fake: torch.Tensor, tracer: Any) -> fx.Node | None:
    slot = proxy_tensor.get_proxy_slot(fake, tracer, None)
    return None if slot is None else slot.proxy.node


def bind_fake(fake: torch.Tensor, node: fx.Node, tracer: Any) -> None:
    """Make a node the source of a fake tensor for all later ops."""
    slot = proxy_tensor._ProxyTensor(fx.Proxy(node, tracer), None)
    proxy_tensor.set_proxy_slot(fake, tracer, slot)


def is_profiler_mark(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.namespace == "profiler"


def finish_trace(root: torch.nn.Module, graph: fx.Graph, fake_mode: Any) -> fx.GraphModule:
    """Those of export's passes that decide what a graph computes.

    They assert what was assumed of sizes that depend on data, take other sizes from the inputs, and
    turn the blocks under `autocast` or `enable_grad` into calls of subgraphs.
    """
    from torch._export.passes.replace_autocast_with_hop_pass import replace_autocast_with_hop_pass
    from torch._export.passes.replace_set_grad_with_hop_pass import replace_set_grad_with_hop_pass
    from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

    has_autocast = bool(graph.find_nodes(op="call_function", target=enter_autocast))
    module = lazy_module(root, graph)
    insert_deferred_runtime_asserts(module, fake_mode.shape_env, "irloom", export=True)
    if graph.find_nodes(op="call_function", target=set_grad_enabled):
        module, _ = replace_set_grad_with_hop_pass(module, None)
    if has_autocast:
        module, _ = replace_autocast_with_hop_pass(module, None)
    return module


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """A context in which ops run on real tensors, even in the middle of a trace."""
    with plain_tensors(), _disable_current_modes():
        yield


def is_control_flow(module: str) -> bool:
    """Whether a module is one of those of `torch.cond` and the like, which call Dynamo."""
    return module.startswith("torch._higher_order_ops")


def is_exporting() -> bool:
    """Whether this thread's ops are being recorded by `torch.export`."""
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def is_tracing() -> bool:
    has_mode = any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
    return torch._C._is_tracing() or has_mode or is_exporting()


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or is_forward_mode()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def aot_backend(**steps: Any) -> Callable[..., Any]:
    """A backend that lowers a graph to ATen, splits off its backward pass and compiles both."""
    # Dynamo takes seconds to import, and a loaded model runs without it.
    from torch._dynamo.backends.common import aot_autograd

    # Writes to inputs stay in the graph, where a kernel makes them in place.
    return aot_autograd(**steps, keep_inference_input_mutations=True)


def min_cut_partition(*args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """It saves few tensors for the backward pass, by recomputing what is cheap once fused."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return min_cut_rematerialization_partition(*args, **kwargs)


def forward_metadata() -> Any:
    """What AOTAutograd knows of the graph that is being compiled, or None."""
    context = torch._guards.TracingContext.try_get()
    return context and context.fw_metadata


def with_weights(program: Any, weights: Mapping[str, torch.Tensor]) -> Any:
    """An exported program like this one, with another state dict."""
    changed = copy.copy(program)
    changed._state_dict = dict(weights)
    return changed


def with_graph(
    program: Any, graph: fx.Graph, inputs: Sequence[Any], weights: Mapping[str, torch.Tensor]
) -> Any:
    """An exported program like this one, with another graph, input specs and state dict."""
    signature = type(program.graph_signature)(inputs, program.graph_signature.output_specs)
    module = fx.GraphModule(program.graph_module, graph)
    module.meta.update(program.graph_module.meta)
    return program._update(module, signature, state_dict=dict(weights))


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
def numbers_as_text(applies: Callable[[], bool]) -> Iterator[None]:
    """Where it `applies`, a symbolic number prints as its value, to which that ties the trace."""

    def text_of(plain: type, symbol_text: Callable[[Any], str]) -> Callable[[Any], str]:
        return lambda number: repr(plain(number)) if applies() else symbol_text(number)

    with contextlib.ExitStack() as stack:
        for kind, plain in (torch.SymInt, int), (torch.SymFloat, float), (torch.SymBool, bool):
            stack.enter_context(_replaced(kind, "__repr__", text_of(plain, kind.__repr__)))
        yield


def _remove_exports_hook() -> None:
    """An export of torch 2.11 that is cut short leaves a global hook, which holds its module."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    for key, hook in list(hooks.items()):
        if getattr(hook, "__name__", "") == "_map_assigned_buffer_to_proxy":
            del hooks[key]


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

    extremes = max, min

    def either(traced: Any, plain: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            # torch's `max` of an int and a float is a float, and Python's is one of the two.
            is_mixed = len({isinstance(x, float | torch.SymFloat) for x in args}) > 1
            is_traced = is_here() and not (is_mixed and plain in extremes)
            return (traced if is_traced else plain)(*args, **kwargs)

        return call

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
        stack.callback(_remove_exports_hook)
        stack.enter_context(_replaced(_symbolic_trace, "_Patcher", Patcher))
        stack.enter_context(_replaced(_trace, "_override_builtin_ops", override_builtins_here))
        # The functions stay the same objects, since Dynamo and `from` imports hold on to them.
        for function in torch.compiler.is_compiling, torch.compiler.is_exporting:
            stack.enter_context(_replaced(function, "__defaults__", ask.__defaults__))
            stack.enter_context(_replaced(function, "__code__", ask.__code__))
        yield
