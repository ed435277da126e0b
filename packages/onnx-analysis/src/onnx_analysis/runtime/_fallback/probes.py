"""Finding out what ONNX Runtime's own option objects hold, which they give no way to ask for.

So ONNX Runtime runs a tiny model with them. It returns an empty initializer of each name, and those
that come back with elements have been replaced.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_analysis.runtime._api.options import Additions, native_run_options
from onnx_analysis.runtime._fallback.runtime import external_stub, open_session, quiet_options
from onnx_analysis.runtime._model import records, types
from onnx_analysis.runtime._model.records import (
    Dimension,
    Dimensions,
    Graph,
    Model,
    Opset,
    Tensor,
    TensorType,
    Type,
    ValueInfo,
)
from onnx_analysis.runtime._model.weights import Array
from onnx_analysis.runtime._model.wire import encode

_OWN = "irloom probe"  # the start of the names that are not the model's


def additions(options: Any, model: Model) -> Additions:
    """The initializers and the sizes that `SessionOptions` give to a model.

    Raises `RuntimeRefusal` if they hold external initializers, since the probe has none of those.
    """
    names = {x.name: None for body in records.bodies(model) for x in records.initializers(body)}
    dims = [dim for info in model.graph.input for dim in types.dimensions(info.type) or ()]
    labels = [
        *(Dimension(dim_param=name) for name in {dim.dim_param for dim in dims} if name),
        *(Dimension(denotation=text) for text in {dim.denotation for dim in dims} if text),
    ]
    inputs = [_labelled(f"{_OWN} {n}", label) for n, label in enumerate(labels)]
    returned = [_empty(name, types.FLOAT) for name in (_OWN, *names)]
    session = open_session(_probe(inputs, returned), options)

    found, feed = Additions(), {}
    for label, described in zip(labels, session.get_inputs(), strict=True):
        size = described.shape[0]
        if isinstance(size, int) and label.dim_param:
            found.sizes_by_name[label.dim_param] = size
        elif isinstance(size, int):
            found.sizes_by_denotation[label.denotation.lower()] = size
        feed[described.name] = np.empty((size if isinstance(size, int) else 0, 0), np.float32)
    found.initializers = _with_elements(names, session.run(None, feed)[1:])
    return found


def require_no_files(options: Any) -> None:
    """Raise `RuntimeRefusal` if `SessionOptions` hold the contents of files.

    With such options, ONNX Runtime refuses a model that names any other file.
    """
    stub = external_stub(Tensor(name=_OWN, dims=[1], data_type=types.FLOAT), "data")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data").write_bytes(bytes(4))
        Path(folder, "probe.onnx").write_bytes(_probe([], [stub]))
        open_session(Path(folder, "probe.onnx"), options)


class AdapterProbe:
    """Gives the values that the adapters in some `RunOptions` have for inputs with defaults."""

    def __init__(self, element_types: Mapping[str, int]) -> None:
        self._names = list(element_types)
        inputs = [
            ValueInfo(name=name, type=types.tensor_type(code, None))
            for name, code in element_types.items()
        ]
        defaults = [_empty(name, code) for name, code in element_types.items()]
        options = quiet_options(optimize=False)
        options.intra_op_num_threads = 1
        self._session = open_session(_probe(inputs, defaults), options)

    def __call__(self, run_options: Any) -> dict[str, Array]:
        arrays = self._session.run(None, {}, native_run_options(run_options))
        return _with_elements(self._names, arrays)


def _labelled(name: str, label: Dimension) -> ValueInfo:
    shape = Dimensions(dim=[label, Dimension(dim_value=0)])
    return ValueInfo(
        name=name, type=Type(tensor_type=TensorType(elem_type=types.FLOAT, shape=shape))
    )


def _empty(name: str, code: int) -> Tensor:
    return Tensor(name=name, dims=[0], data_type=code)


def _probe(inputs: Sequence[ValueInfo], returned: Sequence[Tensor]) -> bytes:
    outputs = [ValueInfo(name=tensor.name) for tensor in returned]
    graph = Graph(name="probe", input=inputs, output=outputs, initializer=returned)
    return encode(Model(ir_version=8, opset_import=[Opset(version=17)], graph=graph))


def _with_elements(names: Iterable[str], arrays: Iterable[Array]) -> dict[str, Array]:
    return {name: array.copy() for name, array in zip(names, arrays, strict=True) if array.size}
