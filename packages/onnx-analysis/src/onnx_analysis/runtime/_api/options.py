"""What a session takes from ONNX Runtime's `SessionOptions`, which it never changes or keeps."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from onnx_analysis.runtime._import.values import Array

_ATTRIBUTES = """enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse execution_mode
    execution_order graph_optimization_level inter_op_num_threads intra_op_num_threads
    log_severity_level log_verbosity_level logid use_deterministic_compute"""
# ONNX Runtime cannot list an object's entries, so these are asked for by name.
_ENTRIES = """optimization.disable_specified_optimizers optimization.enable_gelu_approximation
    session.disable_double_qdq_remover session.disable_prepacking session.disable_quant_qdq
    session.dynamic_block_base session.enable_quant_qdq_cleanup session.inter_op.allow_spinning
    session.intra_op.allow_spinning session.qdq_matmulnbits_accuracy_level session.qdqisint8allowed
    session.set_denormal_as_zero session.use_device_allocator_for_initializers
    session.use_env_allocators session.x64quantprecision"""
# Each of these writes a file that describes the whole model as ONNX Runtime runs it.
_WHOLE_MODEL_OPTIONS = "optimized_model_filepath", "enable_profiling"


class NeedsRuntime(Exception):
    """Only ONNX Runtime can honour the options, on the whole model. The message says why."""


class SuppliedByOptions(NeedsRuntime):
    """The options hold a part of the model that cannot be read from them."""


@dataclass(frozen=True)
class Settings:
    """Plain data, which can be pickled. `initializers` take the place of the model's own."""

    attributes: Mapping[str, Any] = field(default_factory=dict)
    entries: Mapping[str, str] = field(default_factory=dict)
    initializers: Mapping[str, Array] = field(default_factory=dict)

    @property
    def threads(self) -> int:
        """The most threads to use, or 0 for the default."""
        return max(int(self.attributes.get("intra_op_num_threads", 0)), 0)


def read_settings(options: Any) -> Settings:
    """The settings of a `SessionOptions`, but for the initializers."""
    attributes, entries = {}, {}
    for name in _ATTRIBUTES.split():
        if hasattr(options, name):
            value = getattr(options, name)
            attributes[name] = getattr(value, "value", value)
    for key in _ENTRIES.split() if hasattr(options, "get_session_config_entry") else ():
        with suppress(RuntimeError):  # it is not set
            entries[key] = options.get_session_config_entry(key)
    return Settings(attributes, entries)


def added_initializers(options: Any, names: Collection[str]) -> dict[str, Array]:
    """The values that `add_initializer` has given to any of `names`. Raises `NeedsRuntime`.

    There is no way to ask for them. So ONNX Runtime runs a model that returns an empty initializer
    of each name, and those that come back with elements have been replaced.
    """
    for name in _WHOLE_MODEL_OPTIONS:
        if getattr(options, name, None):
            raise NeedsRuntime(f"the option {name} is set")
    if not (names and hasattr(options, "add_initializer")):
        return {}
    import onnxruntime

    empty = [onnx.numpy_helper.from_array(np.empty(0, np.float32), name) for name in names]
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in names]
    probe = onnx.helper.make_model(
        onnx.helper.make_graph([], "probe", [], outputs, empty),
        opset_imports=[onnx.helper.make_opsetid("", 17)],
        ir_version=8,
    )
    try:
        arrays = onnxruntime.InferenceSession(probe.SerializeToString(), options).run(None, {})
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise SuppliedByOptions("the options supply weights") from error
    return {name: array.copy() for name, array in zip(names, arrays, strict=True) if array.size}
