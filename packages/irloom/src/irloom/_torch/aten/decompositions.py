"""Lowering an op that has no rule, through torch's own definition of it in terms of other ops.

The definition runs on stand-ins that have a shape, strides and a dtype, but no memory. Their sizes
are the compiler's own symbols, so its branches on sizes record guards. Some definitions cannot take
symbols, and run on the hints, which fixes those sizes for the plan.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gpu_vectorize._internal import Tensor
from irloom._torch.aten.aliases import Alias
from irloom._torch.aten.dtypes import Unsupported, is_dynamic, number, type_of
from irloom._torch.aten.symints import from_torch, to_torch
from irloom._torch.private import (
    COMPOSITE,
    OpOverload,
    TorchDispatchMode,
    decomposition_table,
    no_torch_function,
    pre_autograd_decomposition_table,
    pytree,
)

# Definitions that are slower than torch's kernel, or whose results or strides differ from its.
_DECLINED = re.compile(
    r"(lstm|gru|rnn_\w+|grid_sampler\w*|affine_grid\w*|col2im|upsample\w+|_upsample\w+"
    r"|_?embedding_bag\w*|isin|bucketize|searchsorted|_?fft_\w+|empty\w*|new_empty_strided"
    r"|ldexp|multilabel_margin_loss\w*)"
)


def is_composite(op: OpOverload) -> bool:
    """Whether eager itself runs the op as other ops. An unknown library's may do more besides."""
    return op.namespace in ("aten", "torchao") and op.has_kernel_for_dispatch_key(COMPOSITE)


@functools.cache
def definition_of(op: OpOverload) -> Callable[..., Any] | None:
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    if op.namespace != "aten" and not is_composite(op):
        # An elementwise operator of another library, such as a formula, may offer its definition.
        return pre_autograd_decomposition_table.get(op) if torch.Tag.pointwise in op.tags else None
    is_random = torch.Tag.nondeterministic_seeded in op.tags and not is_composite(op)
    if is_random or _DECLINED.fullmatch(op.overloadpacket.__name__):
        return None
    if op is torch.ops.aten.matmul.default:
        return _matmul
    if is_composite(op):
        return functools.partial(op._op_dk, COMPOSITE)
    return decomposition_table.get(op)


def _matmul(left: torch.Tensor, right: torch.Tensor) -> Any:
    """For a vector times a matrix, torch's own changes a shape in place, which no stand-in can."""
    if (left.ndim, right.ndim) == (1, 2):
        return torch.mv(right.t(), left)
    return torch.ops.aten.matmul.default._op_dk(COMPOSITE, left, right)


class _StandIn(torch.Tensor):
    alias: Alias
    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **named: Any) -> Any:
        raise AssertionError("a stand-in has outlived its definition")


class Expansion(TorchDispatchMode):
    """Runs one definition, and passes each op that it calls to `call`."""

    def __init__(self, call: Callable[..., Any], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call, self._device = call, device
        self._stand_ins: dict[Alias, _StandIn] = {}
        self._failure: Exception | None = None
        self._convert: Callable[[Any], Any] = to_torch
        self._has_symbols = self._has_written = False

    def run(
        self, definition: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        self._given = {x.storage for x in leaves if isinstance(x, Alias)}
        try:
            return self._attempt(definition, args, kwargs)
        except Unsupported:
            if self._failure or not self._has_symbols or self._has_written:
                raise
        self._stand_ins, self._convert = {}, _as_plain
        return self._attempt(definition, args, kwargs)

    def _attempt(
        self, definition: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        try:
            args, kwargs = self._outward(args), {k: self._outward(x) for k, x in kwargs.items()}
            with torch.no_grad(), self:
                result = definition(*args, **kwargs)
        except Exception as error:  # torch's definitions check their arguments in many ways
            cause = str(error).partition("\n")[0]
            raise self._failure or Unsupported(f"torch's definition of it fails: {cause}") from None
        if self._failure or result is NotImplemented:
            raise self._failure or Unsupported("torch does not define it for these arguments")
        return pytree.tree_map_only(torch.Tensor, self._unwrap, result)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        try:
            args, kwargs = pytree.tree_map(self._unwrap, (args, kwargs or {}))
            if op._schema.is_mutable and args[0].storage in self._given:
                self._has_written = True  # so the definition cannot be run again
            return pytree.tree_map_only(Alias, self._wrap, self._call(op, args, kwargs))
        except Exception as error:  # kept apart from torch's own, so that a bug of ours shows
            self._failure = error
            raise

    def _outward(self, x: Any) -> Any:
        """An argument as a definition expects it."""
        if isinstance(x, list | tuple):
            return list(map(self._outward, x))
        if is_dynamic(x):
            self._has_symbols = True
            return self._convert(x)
        return self._wrap(x) if isinstance(x, Alias) else x

    def _wrap(self, alias: Alias) -> _StandIn:
        if alias not in self._stand_ins:
            dtype, *layout = alias.spec
            shape, strides, offset = self._outward([*layout, alias.layout.offset])
            self._stand_ins[alias] = _StandIn._make_wrapper_subclass(
                _StandIn, shape, strides, offset, dtype=dtype, device=self._device
            )
            self._stand_ins[alias].alias = alias
        return self._stand_ins[alias]

    def _unwrap(self, x: Any) -> Any:
        if isinstance(x, _StandIn):
            return x.alias
        if not isinstance(x, torch.Tensor):
            return from_torch(x)
        if x.ndim:
            raise Unsupported("torch's definition of it holds a table")
        value: Tensor = number(x.item(), type_of(x.dtype))
        return Alias.new(value, ())


def _as_plain(number: Any) -> Any:
    return float(number) if isinstance(number, float) else int(number)
