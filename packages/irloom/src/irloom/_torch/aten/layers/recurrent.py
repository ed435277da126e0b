"""`nn.RNN`, `nn.GRU` and `nn.LSTM` on the CPU. Packed sequences stay with torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpu_vectorize._internal import Shape, Tensor, Value, composites, ops, recurrent, sizes, strides
from irloom._torch.aten.dtypes import Unsupported
from irloom._torch.aten.layers.products import require_kernels
from irloom._torch.aten.layouts import Arguments
from irloom._torch.aten.table import ALONE_ON_CPU, lowers


class _Weights(NamedTuple):
    """Those of one layer, with its directions along the first axis."""

    input: Tensor
    state: Tensor
    input_bias: Tensor | None = None
    state_bias: Tensor | None = None
    projection: Tensor | None = None

    @property
    def bias(self) -> Tensor | None:
        return self.input_bias and ops.map(Value.__add__, self.input_bias, self.state_bias)


# From a layer's weights to its cell, and the bias of its input's projection.
_MakeCell = Callable[[_Weights], tuple[recurrent.Cell, Tensor | None]]


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    return ops.concat([x.unsqueeze(0) for x in parts], 0)


def _weights(params: Sequence[Tensor], directions: int, has_biases: bool) -> _Weights:
    count = len(params) // directions
    matrices = [_stacked(params[n::count]) for n in range(count)]
    if not has_biases:
        return _Weights(matrices[0], matrices[1], None, None, *matrices[2:])
    input_bias, state_bias = (ops.widened(x).unsqueeze(1) for x in matrices[2:4])
    return _Weights(matrices[0], matrices[1], input_bias, state_bias, *matrices[4:])


def _layers(
    make_cell: _MakeCell,
    x: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    initial = [hx] if isinstance(hx, Tensor) else hx
    require_kernels(x, *initial, *params)
    if train and dropout and num_layers > 1:
        raise Unsupported("it draws from torch's random stream")
    is_reversed, count = [False, True] if bidirectional else [False], len(params) // num_layers
    y, finals, ways = x.transpose(0, 1) if batch_first else x, [], len(is_reversed)
    for n in range(num_layers):
        weights = _weights(params[n * count : (n + 1) * count], ways, has_biases)
        states = [ops.widened(h).slice(0, n * ways, (n + 1) * ways) for h in initial]
        cell, bias = make_cell(weights)
        y, states = recurrent.layer(cell, y, weights.input, bias, states, is_reversed)
        y = ops.reshape(y.transpose(1, 2), (y.shape[0], y.shape[2], ways * y.shape[3]))
        finals.append(states)
    results = [y.transpose(0, 1) if batch_first else y]
    results += (ops.concat(each, 0) for each in zip(*finals, strict=True))
    is_alike = any(sizes.same_sizes(results[0].shape, h.shape) for h in results[1:])
    if batch_first and is_alike and 1 not in x.shape[:2]:
        raise Unsupported("its output and its state have one shape, but other strides")
    return [ops.cast(each, x.type) for each in results]


def _layout(shape: Shape, arguments: Arguments) -> Shape:
    """The output has time first in memory, even with `batch_first`."""
    hx = arguments["hx"]
    is_state = any(
        sizes.same_sizes(shape, h.shape) for h in ([hx] if isinstance(hx, Tensor) else hx)
    )
    is_transposed = arguments["batch_first"] and not is_state
    return strides.dense_strides(shape, (1, 0, 2) if is_transposed else range(3))


def _relu(x: Tensor) -> Tensor:
    return ops.map(composites.relu, x)


_CELLS: dict[str, _MakeCell] = {
    "rnn_tanh": lambda w: (recurrent.Elman(w.state), w.bias),
    "rnn_relu": lambda w: (recurrent.Elman(w.state, _relu), w.bias),
    "gru": lambda w: (recurrent.Gru(w.state, w.state_bias, "rzc"), w.input_bias),
    "lstm": lambda w: (recurrent.Lstm(w.state, "ifco", projection=w.projection), w.bias),
}
for _name, _make_cell in _CELLS.items():
    lowers(f"{_name}.input", layout=_layout, **ALONE_ON_CPU)(functools.partial(_layers, _make_cell))
