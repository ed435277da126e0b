"""Ops that only move elements: views, copies, casts, fills and concatenation."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gpu_vectorize._internal import ir
from irloom._torch.aten.table import Arguments, Call, Rule, pointwise, register
from irloom._torch.regions.indexing import Ints, contiguous
from irloom._torch.regions.tensors import Argument, Compute, Concat, Formula, Source, Spec, View

# Each part of a concatenation is a launch of its own.
_MOST_PARTS = 8

# A view needs no lowering: the strides of eager's result say all.
register(
    """
    alias chunk detach diagonal expand expand_as broadcast_to movedim.int movedim.intlist mT narrow
    numpy_T permute select.int slice.Tensor split.Tensor split.sizes split_with_sizes squeeze
    squeeze.dim squeeze.dims swapaxes t transpose.int unbind.int unflatten.int unfold unsafe_chunk
    unsafe_split.Tensor unsqueeze view view_as _unsafe_view moveaxis.int moveaxis.intlist positive
    swapdims tensor_split.sections tensor_split.indices
    """,
    Rule(None, may_alias=True),
)


def _identity(x: ir.Value) -> ir.Value:
    return x


def copied(view: View, spec: Spec) -> Compute:
    """The elements of a view in another layout or type."""
    formula = Formula("copy", _identity, (Argument(spec.dtype, spec.dtype),), spec.dtype)
    return Compute(spec, formula, (view.broadcast(spec.shape),))


def _filled(spec: Spec, number: ir.Number) -> Compute:
    argument = Argument(spec.dtype, spec.dtype, number)
    return Compute(spec, Formula("fill", _identity, (argument,), spec.dtype), ())


def _copy(call: Call) -> list[Source]:
    return [copied(call.arguments["self"], call.result)]


def _reshape(call: Call) -> list[Source]:
    view: View = call.arguments["self"]
    return [copied(view, _packed(call.result.dtype, view.shape))]


def _packed(dtype: torch.dtype, shape: Ints) -> Spec:
    return Spec(dtype, shape, contiguous(shape))


def _refuse_pinning(arguments: Arguments) -> str | None:
    return "it pins memory" if arguments.get("pin_memory") else None


RESHAPE = Rule(_reshape, may_alias=True)
register("reshape reshape_as ravel flatten.using_ints", RESHAPE)
register(
    "clone contiguous _to_copy to.dtype to.dtype_layout to.device to.other type_as",
    Rule(_copy, may_alias=True, refuse=_refuse_pinning),
)
register("copy", Rule(lambda call: [copied(call.arguments["src"], call.result)]))

for _names, _number in (("zero zeros zeros_like new_zeros", 0), ("ones ones_like new_ones", 1)):
    register(
        _names,
        Rule(lambda call, n=_number: [_filled(call.result, n)], refuse=_refuse_pinning),  # type: ignore[misc]
    )
pointwise(
    "full full_like new_full fill.Scalar fill.Tensor scalar_tensor",
    ignore="self size",
    refuse=_refuse_pinning,
)(_identity)


def _joined(spec: Spec, axis: int, parts: Sequence[View]) -> list[Source]:
    alike = [
        part
        if part.source.spec.dtype == spec.dtype
        else View.whole(copied(part, _packed(spec.dtype, part.shape)))
        for part in parts
        if 0 not in part.shape
    ]
    return [Concat(spec, axis, tuple(alike))]


def _cat(call: Call) -> list[Source]:
    axis = call.arguments["dim"] % len(call.result.shape)
    return _joined(call.result, axis, call.arguments["tensors"])


def _stack(call: Call) -> list[Source]:
    axis = call.arguments["dim"] % len(call.result.shape)
    return _joined(call.result, axis, [part.unsqueeze(axis) for part in call.arguments["tensors"]])


def _refuse_many_parts(arguments: Arguments) -> str | None:
    many = len(arguments["tensors"]) > _MOST_PARTS
    return f"it joins more than {_MOST_PARTS} tensors" if many else None


register("cat concat concatenate", Rule(_cat, refuse=_refuse_many_parts))
register("stack", Rule(_stack, refuse=_refuse_many_parts))


def _scatter(call: Call, part: View, start: int | None, around: View) -> list[Source]:
    """`around`, with `part` in the place of its slice from `start` along `dim`."""
    axis = call.arguments["dim"] % len(around.shape)
    size = around.shape[axis]
    first = slice(start, None).indices(size)[0]
    after = around.narrow(axis, first + part.shape[axis], size)
    return _joined(call.result, axis, [around.narrow(axis, 0, first), part, after])


def _slice_backward(call: Call) -> list[Source]:
    zeros = View.whole(_filled(call.result, 0))
    return _scatter(call, call.arguments["grad_output"], call.arguments["start"], zeros)


def _slice_scatter(call: Call) -> list[Source]:
    return _scatter(call, call.arguments["src"], call.arguments["start"], call.arguments["self"])


def _select_backward(call: Call) -> list[Source]:
    part = call.arguments["grad_output"].unsqueeze(call.arguments["dim"] % len(call.result.shape))
    return _scatter(call, part, call.arguments["index"], View.whole(_filled(call.result, 0)))


def _refuse_steps(arguments: Arguments) -> str | None:
    return None if arguments["step"] == 1 else "its slice has a step"


register("slice_backward", Rule(_slice_backward, refuse=_refuse_steps))
register("slice_scatter", Rule(_slice_scatter, refuse=_refuse_steps))
register("select_backward", Rule(_select_backward))
