"""The Python half of a formula: its fake, vmap, decomposition and derivative rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch

from ._autograd import Derivatives, Tensors, as_tuple, bind, call
from ._private import (
    FunctionalTensorMode,
    compute_elementwise_output_strides,
    pre_autograd_decomposition_table,
)
from ._registration import Operator, lookup

_NARROW = (torch.float16, torch.bfloat16)
_OPTIONAL = "Optional[Tensor]"


@dataclass(kw_only=True)
class Elementwise(Operator):
    """An operator by formula.

    `results` maps the common dtype of the inputs to the formula's, or to None if those inputs
    become the default float type. `scalars` are the positions of the `Scalar` arguments that take
    part in promotion. `backward` is the operator for the gradients, with its own in turn.
    `decompositions` compute it in PyTorch's operators, from the arguments at `operands`.
    """

    results: Mapping[torch.dtype, torch.dtype | None]
    scalars: Sequence[int] = ()
    backward: Elementwise | None = None
    decompositions: Mapping[torch.dtype, Callable[..., Any]] = field(default_factory=dict)
    operands: Sequence[int] = ()

    casts = True
    implied_tags = (*Operator.implied_tags, "pointwise")

    def schemas(self) -> list[str]:
        return [*super().schemas(), *(self.backward.schemas() if self.backward else ())]

    def register(self, library: torch.library.Library) -> None:
        op = lookup(library, self.functional)
        if not (self.backward and self.backward.backward):
            self._add_rules(library, Derivatives(op, "its formula cannot be differentiated"))
            return
        first = lookup(library, self.backward.functional)
        second = lookup(library, self.backward.backward.functional)
        self._add_rules(library, _FirstOrder(op, first))
        self.backward._add_rules(library, _SecondOrder(first, second))
        third = Derivatives(second, "a formula has derivatives up to the second order")
        self.backward.backward._add_rules(library, third)

    def _add_rules(self, library: torch.library.Library, rules: Derivatives) -> None:
        op = rules.op
        self._register(library, rules, partial(self._fake, op))
        # `register_vmap` refuses keyword-only tensors. For those PyTorch loops over the batch.
        if not any(op._schema.arguments[at].kwarg_only for at in _tensor_slots(op)):
            torch.library.register_vmap(op, partial(self._vmap, op), lib=library)
        if self.decompositions:
            # In the usual table, a decomposition would also replace the fake rule, and make
            # Inductor refuse the operator wherever the variable CI is set.
            pre_autograd_decomposition_table[op] = partial(self._decompose, op)
            _export_as(library, op, partial(self._decompose, op))
            for writer in (lookup(library, s) for s in (self.in_place, self.out) if s):
                _export_as(library, writer, partial(self._write, writer, op, True))

    def _types(
        self, op: Any, arguments: list[Any]
    ) -> tuple[torch.device, torch.dtype, torch.dtype]:
        """The device, the dtype to which the inputs are converted, and that of the results."""
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        devices = {x.device for x in tensors if x.ndim or x.device.type != "cpu"}
        if len(devices) > 1:
            raise RuntimeError(f"{op.name()}: expected all tensors on one device, not {devices}")
        device = devices.pop() if devices else tensors[0].device
        common = self._common_dtype(op, arguments, [x.ndim for x in tensors])
        dtype = self.results[_computed(common)]
        assert dtype is not None
        if dtype.is_floating_point:
            dtype = common if common.is_floating_point else torch.get_default_dtype()
        return device, common, dtype

    def _decompose(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = bind(op, args, kwargs)
        device, common, dtype = self._types(op, arguments)
        if (function := self.decompositions.get(_computed(common))) is None:
            return NotImplemented
        operands = [arguments[at] for at in self.operands]
        stand_in = next(x for x in operands if isinstance(x, torch.Tensor))
        declared = (op._schema.arguments[at].type for at in self.operands)
        flags = [
            x is not None
            for x, kind in zip(operands, declared, strict=True)
            if str(kind) == _OPTIONAL
        ]
        operands = [*(stand_in if x is None else x for x in operands), *flags]
        positions = _tensor_positions(operands)
        shape = torch.broadcast_shapes(*(operands[at].shape for at in positions))
        for at in positions:
            operands[at] = operands[at].to(device, common).to(_computed(common))
        found = function(
            lambda x, kind: torch.scalar_tensor(x, dtype=kind, device=device), *operands
        )
        results = [_new(x.to(dtype), shape, [*arguments, *found[:n]]) for n, x in enumerate(found)]
        return results[0] if len(results) == 1 else tuple(results)

    def _fake(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = bind(op, args, kwargs)
        device, common, dtype = self._types(op, arguments)
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        tensors = torch.broadcast_tensors(*(x.to(device, common) for x in tensors))
        shape, strides = tensors[0].shape, compute_elementwise_output_strides(*tensors)
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for _ in op._schema.returns
        ]
        return results[0] if len(results) == 1 else tuple(results)

    def _vmap(self, op: Any, _: Any, dims: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = bind(op, args, kwargs)
        positions = _tensor_positions(arguments)
        ranks = [arguments[at].ndim - (dims[at] is not None) for at in positions]
        # A batch of scalars has a dimension, but must be promoted as the scalars would be.
        common = self._common_dtype(op, arguments, ranks)
        for at, rank in zip(positions, ranks, strict=True):
            tensor = arguments[at].to(common)
            if dims[at] is not None:
                tensor = tensor.movedim(dims[at], 0)[(slice(None), *[None] * (max(ranks) - rank))]
            arguments[at] = tensor
        results = call(op, arguments)
        return results, (0,) * len(results) if isinstance(results, tuple) else 0

    def _common_dtype(self, op: Any, arguments: list[Any], ranks: list[int]) -> torch.dtype:
        """PyTorch's promotion: a lower tier counts only if it is of a higher category."""
        dtypes = [x.dtype for x in arguments if isinstance(x, torch.Tensor)]
        tiers = (
            [dtype for dtype, rank in zip(dtypes, ranks, strict=True) if rank],
            [dtype for dtype, rank in zip(dtypes, ranks, strict=True) if not rank],
            [_scalar_dtype(arguments[at]) for at in self.scalars],
        )
        common = max((reduce(torch.promote_types, tier) for tier in tiers if tier), key=_category)
        computed = _computed(common)
        if computed not in self.results:
            raise NotImplementedError(f"{op.name()} is not implemented for {common}")
        return common if self.results[computed] else torch.get_default_dtype()


class _FirstOrder(Derivatives):
    """The rules of `y... = f(x...)`, from the operator `(g..., x...) -> (g . df/dx)...`.

    With several results, a `g` may be None. Autograd itself sums a gradient over the broadcast
    dimensions, and casts it.
    """

    def __init__(self, op: Any, backward: Any) -> None:
        super().__init__(op, "")
        self._backward, self._slots = backward, _tensor_slots(op)

    def backward(self, grads: Tensors, arguments: list[Any], results: Tensors) -> list[Any]:
        found = dict(zip(self._slots, as_tuple(self._backward(*grads, *arguments)), strict=True))
        return [None if x is None else found.get(at) for at, x in enumerate(arguments)]

    def jvp(self, tangents: list[Any], arguments: list[Any], results: Tensors) -> Tensors:
        # The Jacobian of one result by one argument is diagonal, so it is its own transpose.
        count, found = len(self.op._schema.returns), []
        for result in range(count):
            terms = []
            for number, at in enumerate(self._slots):
                if tangents[at] is not None:
                    grads = [tangents[at] if n == result else None for n in range(count)]
                    terms.append(as_tuple(self._backward(*grads, *arguments))[number])
            found.append(reduce(torch.add, terms))
        return found


class _SecondOrder(_FirstOrder):
    """That operator's rules, from `(c..., g..., x...) -> (c . df/dx..., g . c . d2f/dx2...)`."""

    def backward(self, grads: Tensors, arguments: list[Any], results: Tensors) -> list[Any]:
        return super().backward(_filled(grads), arguments, results)

    def jvp(self, tangents: list[Any], arguments: list[Any], results: Tensors) -> Tensors:
        count = len(self._slots) - len(self.op._schema.returns)
        of_grads, of_inputs = tangents[:count], [tangents[at] for at in self._slots[count:]]
        parts = []
        if any(tangent is not None for tangent in of_grads):
            parts.append(as_tuple(self.op(*of_grads, *arguments[count:])))
        if any(tangent is not None for tangent in of_inputs):
            # The Hessian is symmetric, so it too is its own transpose.
            parts.append(self._backward(*_filled(of_inputs), *arguments)[count:])
        return [reduce(torch.add, terms) for terms in zip(*parts, strict=True)]


def _export_as(library: torch.library.Library, op: Any, definition: Callable[..., Any]) -> None:
    """Replace `op` where the ONNX exporter functionalises a graph. Other tracers keep it."""

    def rule(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        with mode:
            found = (
                definition(*args, **kwargs) if torch.onnx.is_in_onnx_export() else NotImplemented
            )
        return (
            mode.__torch_dispatch__(op, types, args, kwargs) if found is NotImplemented else found
        )

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)


def _computed(common: torch.dtype) -> torch.dtype:
    return torch.float32 if common in _NARROW else common


def _new(result: torch.Tensor, shape: torch.Size, others: Sequence[Any]) -> torch.Tensor:
    """A formula may ignore an input, or just pass one on. Its result is still whole and its own."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    is_whole = statically_known_true(sym_eq(result.shape, shape))
    return (
        result
        if is_whole and not any(result is x for x in others)
        else result.expand(shape).clone()
    )


def _tensor_slots(op: Any) -> list[int]:
    """The positions of the arguments that are tensors, or may be."""
    declared = enumerate(op._schema.arguments)
    return [at for at, argument in declared if str(argument.type) in ("Tensor", _OPTIONAL)]


def _tensor_positions(arguments: list[Any]) -> list[int]:
    return [at for at, value in enumerate(arguments) if isinstance(value, torch.Tensor)]


def _filled(tensors: Tensors) -> list[torch.Tensor]:
    present = next(tensor for tensor in tensors if tensor is not None)
    return [present.new_zeros(()) if tensor is None else tensor for tensor in tensors]


def _scalar_dtype(number: object) -> torch.dtype:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    if isinstance(number, complex):
        return torch.complex64
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.get_default_dtype()


def _category(dtype: torch.dtype) -> tuple[bool, ...]:
    return dtype.is_complex, dtype.is_floating_point, dtype != torch.bool
