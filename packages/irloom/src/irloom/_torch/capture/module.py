"""`irloom.fuse` and the module that it returns."""

from __future__ import annotations

import copy
import io
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.export import ExportedProgram

from graph_protocol import InputError
from irloom import _pickles
from irloom._torch.aten import Unsupported
from irloom._torch.capture import saving
from irloom._torch.capture.export import generates
from irloom._torch.capture.program import FusedProgram
from irloom._torch.capture.record import Record
from irloom._torch.capture.shapes import given_shapes
from irloom._torch.capture.structure import Flattener
from irloom._torch.capture.tracing import failures, isolation
from irloom._torch.capture.tracing.trace import Call
from irloom._torch.capture.twins import Family, Twin
from irloom._torch.quantization import BITS, quantized_module, quantized_program
from irloom._torch.regions.calling.kernels import Kernel
from irloom._torch.regions.choosing.selection import Unfused
from irloom._torch.regions.explain import explain
from irloom._torch.regions.rewrite import Region

_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training")


def fuse(
    model: ExportedProgram | nn.Module,
    example_inputs: Sequence[Any] | torch.Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    freeze: bool = False,
    quantize: Literal["int8", "int4"] | None = None,
) -> FusedModule:
    """Compile a model for inference.

    `model` is an exported program, or a module to export with the other arguments, which are
    those of `torch.export.export`. The result shares the model's weights. With `freeze`, you
    promise not to change them in place, and they may be packed once. Kernels run when no gradient
    is being recorded, as under `torch.no_grad()`; other calls run as they did before.

    With `quantize`, the result is a frozen copy of the model, whose linear layers have weights of
    8 or 4 bits. It needs no calibration data, and does not keep the layers' float weights alive.
    """
    if quantize not in (None, *BITS):
        raise ValueError(f"quantize must be 'int8', 'int4' or None, not {quantize!r}")
    freeze = freeze or quantize is not None
    has_examples = example_inputs is not None or example_kwargs is not None
    if isinstance(model, ExportedProgram):
        if has_examples or dynamic_shapes is not None:
            raise TypeError("an exported program takes no example inputs or dynamic shapes")
        program = quantized_program(model, BITS[quantize]) if quantize else model
        return FusedModule(FusedProgram(program, Record(freeze)))
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an ExportedProgram or an nn.Module, not {type(model).__name__}")
    if not has_examples:
        raise TypeError("fusing a module needs example inputs: fuse(module, (x,))")
    args = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else example_inputs or ()
    if not isinstance(args, tuple | list):
        raise TypeError(f"example_inputs must be a tuple, not {type(args).__name__}")
    fused = _wrap(quantized_module(model, BITS[quantize]) if quantize else model, freeze)
    _export_example(fused, tuple(args), dict(example_kwargs or {}), dynamic_shapes)
    return fused


class FusedModule(nn.Module):
    """A model that runs on fused kernels. `irloom.fuse` makes one.

    One made from a module is also an instance of that module's class, and shares all its state. Its
    methods, such as `generate`, run `forward` and the submodules fused.
    """

    def __init__(self, program: FusedProgram) -> None:
        nn.Module.__init__(self)
        # Sharing the tables keeps the names of the weights, and lets `to` reach them.
        vars(self).update({name: vars(program.unlifted)[name] for name in _TABLES})
        self._program = program

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct kernels compiled so far."""
        _record(self).fusion()
        return _record(self).fuser.kernels

    @property
    def regions(self) -> list[Region]:
        """The distinct fused regions of the latest graph."""
        return _record(self).fusion().regions

    @property
    def unfused(self) -> list[Unfused]:
        """The latest graph's ops that are left to torch, with the reasons. Views are not listed."""
        return list(_record(self).fusion().unfused)

    def explain(self) -> str:
        """What was fused, what was not, and why any calls so far ran eagerly."""
        return explain(self.regions, self.unfused, _record(self).fallbacks)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._program.unlifted(*args, **kwargs)
        return self._program.call(args, kwargs)

    def train(self, mode: bool = True) -> Self:
        if isinstance(self, Twin):
            return super().train(mode)
        self.training = mode  # a program keeps the mode that it was exported in
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The graph is fused again where it is loaded, and its regions then find their plans."""
        torch.export.save(self._program.program(), file := io.BytesIO())
        record = _record(self)
        saved = file.getvalue(), self.state_dict(), record.freeze, saving.save(record.fuser)
        return _pickles.load_fused_model, (_pickles.VERSION, *saved)


def _record(fused: FusedModule) -> Record:
    return fused._irloom[2].record if isinstance(fused, Twin) else fused._program.record


def _export_example(fused: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
    """Raises `InputError` if torch cannot trace the call."""
    (module, cache, _), flat = fused._irloom, Flattener()
    try:
        call = Call(module, vars(module).get("forward"), flat.flatten((args, kwargs)), flat)
    except Unsupported as reason:
        raise InputError(failures.explanation(type(module).__name__, reason)) from None
    is_strided = all(getattr(x, "layout", torch.strided) == torch.strided for x in flat.leaves)
    if isolation.refusal() or not is_strided:
        return  # each call will say why it runs unfused
    given = None
    if dynamic_shapes is not None:
        given = given_shapes(dynamic_shapes, module, args, kwargs, flat)
    if failure := cache.prepare(call, given):
        if failure.error:
            raise InputError(failure.refusal.reason) from failure.error
        cache.record.fallbacks[failure.refusal.reason] = None
    elif not generates(module):  # which calls `forward` with other arguments than the example's
        cache.record.fusion()


# Pickles without a version name these two functions.
def _wrap(model: nn.Module, freeze: bool, programs: bytes | None = None) -> FusedModule:
    module = model._irloom[0] if isinstance(model, Twin) else model
    family = Family(Record(freeze))
    family.restore(module, programs)
    fused: FusedModule = family.twin(module, (FusedModule,))
    return fused


def _load_program(
    saved: bytes, weights: Mapping[str, torch.Tensor], freeze: bool, programs: bytes | None = None
) -> FusedModule:
    record = Record(freeze)
    record.fuser = saving.load(programs) or record.fuser
    fused = FusedModule(FusedProgram(torch.export.load(io.BytesIO(saved)), record))
    fused.load_state_dict(weights, assign=True)
    return fused
