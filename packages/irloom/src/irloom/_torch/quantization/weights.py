"""A tensor that looks like a float matrix, and holds integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from irloom import _pickles
from irloom._torch.aten.layers import quantized
from irloom._torch.private import is_exporting, plain_subclasses, pytree, wrapper_tensor
from irloom._torch.quantization.rounding import round_weight

aten = torch.ops.aten

_TRANSPOSES = frozenset({"H", "T", "mH", "mT"})


class QuantizedWeight(torch.Tensor):
    """A linear layer or an embedding takes its integers. Any other function gets it as floats.

    The `codes` have a row for each output of the layer, even if the weight `is_transposed`.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    is_transposed: bool

    def __new__(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor,
        shape: torch.Size,
        dtype: torch.dtype,
        is_transposed: bool,
    ) -> QuantizedWeight:
        weight: QuantizedWeight = wrapper_tensor(cls, shape, dtype=dtype, device=codes.device)
        weight.codes, weight.scales, weight.is_transposed = codes, scales, is_transposed
        return weight

    def dequantize(self) -> torch.Tensor:
        size = self.shape[0 if self.is_transposed else 1]
        rows: torch.Tensor = quantized.dequantize(self.codes, self.scales, size, self.dtype)
        return rows.T if self.is_transposed else rows

    def as_parameter(self) -> torch.Tensor:
        return torch.nn.Parameter(self, requires_grad=False)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scales"], (self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(parts: Any, context: Any, shape: Any, strides: Any) -> QuantizedWeight:
        return QuantizedWeight(parts["codes"], parts["scales"], shape, *context)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        fields = self.codes, self.scales, self.shape, self.dtype, self.is_transposed
        is_parameter = isinstance(self, torch.nn.Parameter)
        return _pickles.load_quantized_weight, (_pickles.VERSION, is_parameter, *fields)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (layer := _LAYERS.get(func)) and (result := layer(*args, **kwargs)) is not None:
            return result
        if func is torch.Tensor.__setitem__ and isinstance(args[0], QuantizedWeight):
            raise _read_only("An assignment")  # which would write to a copy in floats
        # Export records an op before it is dispatched, and a graph takes only plain tensors.
        if is_exporting() and _reads_elements(func):
            return _on_floats(func, args, kwargs)
        with plain_subclasses():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if op in (aten.detach.default, aten.alias.default):
            return first._with(torch.Tensor.detach, first.dtype)
        if op in (aten.clone.default, aten._to_copy.default):
            dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device")
            if dtype.is_floating_point:
                return first._with(lambda x: x.to(device, copy=True), dtype)
        if op._schema.is_mutable and isinstance(first, QuantizedWeight):
            if op is not aten.copy_.default:
                raise _read_only(op)
            return first._assign(args[1])
        return _on_floats(op, args, kwargs)

    def _with(self, convert: Callable[[Any], torch.Tensor], dtype: torch.dtype) -> QuantizedWeight:
        parts = convert(self.codes), convert(self.scales)
        return QuantizedWeight(*parts, self.shape, dtype, self.is_transposed)

    def _layout(self) -> tuple[Any, ...]:
        return self.shape, self.codes.dtype, self.is_transposed

    def _assign(self, source: torch.Tensor) -> QuantizedWeight:
        """As `load_state_dict` does."""
        if isinstance(source, QuantizedWeight) and source._layout() == self._layout():
            parts = source.codes, source.scales
        else:
            matrix = source.expand(self.shape)
            if not matrix.float().isfinite().all():
                raise RuntimeError("a quantised weight cannot hold an infinity or a NaN")
            bits = 8 if self.codes.dtype == torch.int8 else 4
            parts = round_weight(matrix.T if self.is_transposed else matrix, bits)
        self.codes.copy_(parts[0])
        self.scales.copy_(parts[1])
        return self


def _read_only(writer: object) -> RuntimeError:
    return RuntimeError(f"{writer} cannot change a quantised weight. Quantise the model again")


def _reads_elements(function: Any) -> bool:
    """Whether a function may do that, and no more. Most attributes do not."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "") in _TRANSPOSES
    is_in_place = name.startswith(("__i", "__set")) or (name.endswith("_") and name[-2] != "_")
    return not (is_in_place or name in ("__hash__", "stride"))


def _on_floats(function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = pytree.tree_map_only(QuantizedWeight, QuantizedWeight.dequantize, (args, kwargs))
    return function(*args, **kwargs)


def _multiplies(x: torch.Tensor, weight: Any, *, is_transposed: bool) -> bool:
    """If not, torch is given the floats, and raises its own errors."""
    return (
        isinstance(weight, QuantizedWeight)
        and weight.is_transposed == is_transposed
        and not isinstance(x, QuantizedWeight)
        and x.dtype == weight.dtype
        and x.shape[-1:] == (weight.shape[0 if is_transposed else 1],)
    )


def _linear(input: torch.Tensor, weight: Any, bias: Any = None) -> Any:
    if _multiplies(input, weight, is_transposed=False):
        return quantized.linear(input, weight.codes, weight.scales, bias)
    return None


def _addmm(input: torch.Tensor, mat1: torch.Tensor, mat2: Any, **factors: Any) -> Any:
    if not factors and input.ndim == 1 and _multiplies(mat1, mat2, is_transposed=True):
        return quantized.linear(mat1, mat2.codes, mat2.scales, input)
    return None


def _embedding(input: torch.Tensor, weight: Any, *others: Any, **options: Any) -> Any:
    if others or options.get("max_norm") is not None or weight.is_transposed:
        return None
    codes, scales = (functional.embedding(input, x) for x in (weight.codes, weight.scales))
    return quantized.dequantize(codes, scales, weight.shape[1], weight.dtype)


_LAYERS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    functional.embedding: _embedding,
}
