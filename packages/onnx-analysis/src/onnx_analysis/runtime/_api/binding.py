"""Binding a session's inputs and outputs to memory of the caller's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from onnx_analysis.runtime._api.devices import require_cpu
from onnx_analysis.runtime._api.values import (
    OrtValue,
    OrtValueVector,
    at_address,
    refusal,
    unwrapped,
)
from onnx_analysis.runtime._model.weights import Array

# By name, the array that was last run on, and the addresses that it lies between.
Spans: TypeAlias = dict[str, tuple[Array, tuple[int, int]]]


class IOBinding:
    """The inputs and outputs for `run_with_iobinding`. Kernels use bound memory where it is.

    An output that is bound without a buffer gets a new array in each run.
    """

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, Array] = {}
        # In the order of binding: a buffer, or the last result.
        self._outputs: dict[str, OrtValue] = {}
        self._input_spans: Spans = {}
        self._output_spans: Spans = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue if isinstance(ortvalue, OrtValue) else unwrapped(ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """The memory at `buffer_ptr` must last until the input is bound again or cleared."""
        require_cpu(device_type)
        self._inputs[name] = at_address(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """The memory at `buffer_ptr` must last until the output is bound again or cleared."""
        require_cpu(device_type)
        if buffer_ptr is None:
            self._buffers.pop(name, None)
            self._outputs[name] = OrtValue(None)
        elif element_type is None or shape is None:
            raise ValueError(f"the buffer for {name!r} needs its `element_type` and `shape`")
        else:
            self.bind_ortvalue_output(name, OrtValue(at_address(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        array = unwrapped(ortvalue)
        if not (isinstance(array, np.ndarray) and array.flags.writeable):
            raise refusal(f"the output {name!r} can only be bound to a tensor that can be written")
        self._buffers[name], self._outputs[name] = array, OrtValue(array)

    def get_outputs(self) -> list[OrtValue]:
        """The results of the last run, in the order in which they were bound."""
        return list(self._outputs.values())

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        return OrtValueVector(self.get_outputs())

    def copy_outputs_to_cpu(self) -> list[Any]:
        """The results as arrays of their own."""
        results = map(unwrapped, self._outputs.values())
        return [x.copy() if isinstance(x, np.ndarray) else x for x in results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._input_spans.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._outputs.clear()
        self._output_spans.clear()

    def synchronize_inputs(self) -> None:
        """The CPU has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """The CPU has nothing to wait for."""
