"""`RNN`, `GRU` and `LSTM`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpu_vectorize._internal import ShapeError, Tensor, Value, ir, op, ops, quantization, recurrent
from onnx_analysis.runtime._import.ops.layers.products import has_microkernels
from onnx_analysis.runtime._import.ops.table import (
    RULES,
    Floats,
    Strings,
    lowers,
    require_alike,
    with_keywords_of,
)
from onnx_analysis.runtime._import.values import Unsupported

_SHARED = "activations activation_alpha activation_beta clip direction hidden_size layout"
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
# Each activation's name, and its attributes with their defaults.
_ACTIVATIONS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
}


@dataclass(frozen=True)
class _Activation:
    name: str
    attributes: dict[str, float]
    clip: float | None

    def __call__(self, x: Tensor) -> Tensor:
        if self.clip is not None:
            x = ops.map(lambda a, c: op("minimum", op("maximum", a, -c), c), x, self.clip)
        result: Tensor = RULES[self.name].function(x, **self.attributes)
        return result


class _Layer:
    """What the three operators have in common. `defaults` are one direction's activations."""

    def __init__(
        self,
        defaults: Sequence[str],
        *,
        activations: Strings = (),
        activation_alpha: Floats = (),
        activation_beta: Floats = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
        input_forget: int = 0,
    ) -> None:
        self.is_coupled = bool(input_forget)
        self._is_reversed, self._is_batch_first = _DIRECTIONS[direction], bool(layout)
        self._width, count = hidden_size, len(defaults)
        names = {name.lower(): name for name in _ACTIVATIONS}
        given = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
        functions = []
        for name in activations or [*defaults] * len(self._is_reversed):
            if (known := names.get(name.lower())) is None:
                raise Unsupported(f"there is no kernel for its activation {name!r}")
            values = {key: next(given[key], x) for key, x in _ACTIVATIONS[known].items()}
            functions.append(_Activation(known, values, clip))
        if len(functions) < count * len(self._is_reversed):
            raise ShapeError(f"it needs {count} activations for each direction")
        self.activations = functions[:count]
        if len(self._is_reversed) > 1 and functions[count : 2 * count] != self.activations:
            raise Unsupported("its directions have different activations")

    def biases(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Those of the input and of the state."""
        if bias is None:
            return None, None
        halves = ops.reshape(ops.widened(bias), (weight.shape[0], 2, 1, weight.shape[1]))
        return halves.select(1, 0), halves.select(1, 1)

    def run(
        self,
        cell: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        lengths: Tensor | None,
        initial: Sequence[Tensor | None],
    ) -> list[Tensor]:
        require_alike(x, weight, cell.weight, *initial)
        if not has_microkernels(x):
            raise Unsupported(f"there is no kernel for it in {x.type.dtype}")
        directions, sums, width = cell.weight.shape
        fits = weight.shape[:2] == (directions, sums) and self._width in (None, width)
        if not fits or x.ndim != 3:
            raise ShapeError("the weights do not fit each other, the input or `hidden_size`")

        def arranged(y: Tensor) -> Tensor:
            return y.transpose(0, 1) if self._is_batch_first else y

        x = arranged(x)
        zeros = ops.full((directions, x.shape[1], width), 0, ir.f32)
        states = [ops.widened(arranged(y)) if y else zeros for y in initial]
        if lengths is not None:
            lengths = ops.map(_checked_length, lengths, ops.scalar(x.shape[0], lengths.type))
        y, finals = recurrent.layer(cell, x, weight, bias, states, self._is_reversed, lengths)
        if lengths is not None:  # as in ONNX Runtime, an empty sequence ends with zeros
            column = lengths.unsqueeze(1)
            finals = [ops.map(lambda h, n: (n > 0).select(h, 0), h, column) for h in finals]
        y = y.move_axis(2, 0) if self._is_batch_first else y
        return [ops.cast(each, x.type) for each in (y, *map(arranged, finals))]


def _checked_length(length: Value, steps: Value) -> Value:
    is_inside = (length >= 0) & (length <= steps)
    length.builder.check(is_inside, IndexError, "a length in `sequence_lens` is out of range")
    return length


def _total(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first and second and ops.map(Value.__add__, first, second)


@lowers("RNN", since=7, takes=_SHARED)
def _rnn(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    **shared: Any,
) -> list[Tensor]:
    layer = _Layer(["Tanh"], **shared)
    cell = recurrent.Elman(recurrence, *layer.activations)
    return layer.run(cell, x, weight, _total(*layer.biases(weight, bias)), lengths, [hidden])


@lowers("GRU", since=7, takes=_SHARED)
def _gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **shared: Any,
) -> list[Tensor]:
    layer = _Layer(["Sigmoid", "Tanh"], **shared)
    (input_bias, state_bias), (gate, candidate) = layer.biases(weight, bias), layer.activations
    cell = recurrent.Gru(recurrence, state_bias, "zrc", gate, candidate, not linear_before_reset)
    return layer.run(cell, x, weight, input_bias, lengths, [hidden])


@lowers("LSTM", since=7, takes=f"{_SHARED} input_forget")
def _lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    state: Tensor | None = None,
    peepholes: Tensor | None = None,
    **shared: Any,
) -> list[Tensor]:
    layer = _Layer(["Sigmoid", "Tanh", "Tanh"], **shared)
    gate, candidate, output = layer.activations
    peepholes = peepholes and ops.widened(peepholes).unsqueeze(1)
    cell = recurrent.Lstm(
        recurrence,
        "iofc",
        gate,
        candidate,
        replace(output, clip=None),
        peepholes,
        layer.is_coupled,
    )
    return layer.run(cell, x, weight, _total(*layer.biases(weight, bias)), lengths, [hidden, state])


def _quantized_lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    state: Tensor | None = None,
    peepholes: Tensor | None = None,
    weight_scale: Tensor | None = None,
    weight_zero: Tensor | None = None,
    recurrence_scale: Tensor | None = None,
    recurrence_zero: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    """The weights stay in 8 bits. Unlike ONNX Runtime, it rounds neither input nor state."""
    weight = _dequantized(weight, weight_zero, weight_scale)
    recurrence = _dequantized(recurrence, recurrence_zero, recurrence_scale)
    return _lstm(x, weight, recurrence, bias, lengths, hidden, state, peepholes, **attributes)


_quantized_lstm.__signature__ = with_keywords_of(_quantized_lstm, _Layer)  # type: ignore[attr-defined]
lowers("com.microsoft.DynamicQuantizeLSTM")(_quantized_lstm)


def _dequantized(q: Tensor, zero: Tensor | None, scale: Tensor | None) -> Tensor:
    """From (directions, features, sums), with parameters for each direction or each sum."""
    if zero is None or scale is None:
        raise ShapeError("a scale or a zero point is missing")
    directions, _, _ = q.shape
    zero, scale = (ops.reshape(x, (directions, 1, x.size // directions)) for x in (zero, scale))
    return quantization.dequantize(q, zero, scale).transpose(1, 2)
