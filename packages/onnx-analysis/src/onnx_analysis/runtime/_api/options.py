"""`SessionOptions` and `RunOptions`, and their translation from and to ONNX Runtime's own."""

from __future__ import annotations

import copy
import functools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

from onnx_analysis.runtime import _onnxruntime
from onnx_analysis.runtime._api.devices import warn_of_other_providers
from onnx_analysis.runtime._api.enums import ExecutionMode, ExecutionOrder, GraphOptimizationLevel
from onnx_analysis.runtime._api.values import OrtValue, unwrapped
from onnx_analysis.runtime._errors import Fail, InvalidArgument
from onnx_analysis.runtime._model.weights import Array

EXTERNAL_FOLDER = "session.model_external_initializers_file_folder_path"
DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"
_NO_CPU = "session.disable_cpu_ep_fallback"
# With each of these, ONNX Runtime writes or records something about the whole model.
_WHOLE_MODEL_ATTRIBUTES = "optimized_model_filepath", "enable_profiling"
_WHOLE_MODEL_ENTRIES = """ep.context_enable session.collect_node_memory_stats_to_file
    session.enable_profiling session.optimized_model_filepath
    session.record_ep_graph_assignment_info"""
# ONNX Runtime cannot list an object's entries, so those that matter are asked for by name.
_KNOWN_ENTRIES = f"""{EXTERNAL_FOLDER} {DISABLED_OPTIMIZERS} {_NO_CPU} {_WHOLE_MODEL_ENTRIES}
    mlas.disable_kleidiai mlas.enable_gemm_fastmath_arm64_bfloat16 mlas.qnbit.force_fp32
    mlas.use_lut_gemm optimization.enable_cast_chain_elimination
    optimization.enable_gelu_approximation session.allow_released_opsets_only
    session.disable_aot_function_inlining session.disable_double_qdq_remover
    session.disable_prepacking session.disable_qdq_constant_folding session.disable_quant_qdq
    session.dynamic_block_base session.enable_dq_matmulnbits_fusion
    session.enable_quant_qdq_cleanup session.inter_op.allow_spinning
    session.intra_op.allow_spinning session.intra_op_num_threads session.intra_op_thread_affinities
    session.load_model_format session.qdq_matmulnbits_accuracy_level session.qdqisint8allowed
    session.set_denormal_as_zero session.strict_shape_type_inference
    session.use_device_allocator_for_initializers session.use_env_allocators
    session.x64quantprecision"""


class _Options:
    """Attributes of fixed names and types, and entries of text."""

    _DEFAULTS: ClassVar[Mapping[str, Any]]

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}
        vars(self).update(self._DEFAULTS)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._DEFAULTS:
            value = _converted(name, value, type(self._DEFAULTS[name]))
        elif not name.startswith("_") and type(self).__module__ == __name__:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        super().__setattr__(name, value)

    def _add_entry(self, key: str, value: str) -> None:
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"the key and the value of the entry {key!r} must be strings")
        if not key:
            raise RuntimeError("the key of an entry is empty")
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]


def _converted(name: str, value: Any, kind: Any) -> Any:
    try:
        return os.fspath(value) if kind is str else kind(operator.index(value))
    except (TypeError, ValueError) as error:
        raise TypeError(f"the option {name} takes {kind.__name__}, not {value!r}") from error


@dataclass
class Additions:
    """What options add to a model, or change in it. The sizes are by a dimension's label."""

    initializers: dict[str, Array] = field(default_factory=dict)
    external_initializers: dict[str, Array] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    libraries: list[str] = field(default_factory=list)


class SessionOptions(_Options):
    """As in ONNX Runtime. A session copies them, and never changes them."""

    enable_cpu_mem_arena: bool
    enable_mem_pattern: bool
    enable_mem_reuse: bool
    enable_profiling: bool
    execution_mode: ExecutionMode
    execution_order: ExecutionOrder
    graph_optimization_level: GraphOptimizationLevel
    inter_op_num_threads: int
    intra_op_num_threads: int
    log_severity_level: int
    log_verbosity_level: int
    logid: str
    optimized_model_filepath: str
    profile_file_prefix: str
    use_deterministic_compute: bool
    use_per_session_threads: bool

    _DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "enable_cpu_mem_arena": True,
        "enable_mem_pattern": True,
        "enable_mem_reuse": True,
        "enable_profiling": False,
        "execution_mode": ExecutionMode.ORT_SEQUENTIAL,
        "execution_order": ExecutionOrder.DEFAULT,
        "graph_optimization_level": GraphOptimizationLevel.ORT_ENABLE_ALL,
        "inter_op_num_threads": 0,
        "intra_op_num_threads": 0,
        "log_severity_level": -1,
        "log_verbosity_level": 0,
        "logid": "",
        "optimized_model_filepath": "",
        "profile_file_prefix": "onnxruntime_profile_",
        "use_deterministic_compute": False,
        "use_per_session_threads": True,
    }

    def __init__(self) -> None:
        super().__init__()
        self._additions = Additions()
        self._has_providers = self._is_cancelled = False

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._add_entry(key, value)

    def get_session_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        """Replace the model's weight of this name."""
        self._additions.initializers[name] = _array_of(value)

    def add_external_initializers(
        self, names: Sequence[str], values: Sequence[OrtValue], /
    ) -> None:
        """Supply weights that the model has in other files, which are then not read."""
        self._additions.external_initializers |= zip(names, map(_array_of, values), strict=True)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> None:
        """Supply the contents of the model's other files."""
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._additions.files[name] = bytes(memoryview(buffer).cast("B")[:length])

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        """Fix the size of the inputs' dimensions that have this name."""
        self._additions.sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        """Fix the size of the inputs' dimensions that have this denotation."""
        self._additions.sizes_by_denotation[denotation.lower()] = operator.index(size)

    def register_custom_ops_library(self, path: str, /) -> None:
        """A library of operators, which ONNX Runtime then runs."""
        self._additions.libraries.append(os.fspath(path))

    def add_provider(self, name: str, options: Mapping[str, str], /) -> None:
        warn_of_other_providers([name])
        self._has_providers = True

    def add_provider_for_devices(
        self, devices: Sequence[Any], options: Mapping[str, str], /
    ) -> None:
        warn_of_other_providers([device.ep_name for device in devices])
        self._has_providers = True

    def set_provider_selection_policy(self, policy: int, /) -> None:
        self._has_providers = True

    def set_provider_selection_policy_delegate(self, delegate: Callable[..., Any], /) -> None:
        """It is never called, since there is only the CPU to choose."""
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers

    def set_ep_context_data_read_func(self, read: Callable[..., Any], most_bytes: int, /) -> None:
        """It is never called, since the CPU has no such data."""

    def clear_ep_context_data_read_func(self) -> None:
        """There is none."""

    def set_load_cancellation_flag(self, is_cancelled: bool, /) -> None:
        """Make the sessions that are made or being made with these options fail."""
        self._is_cancelled = is_cancelled


def _array_of(value: OrtValue) -> Array:
    if not hasattr(value, "is_tensor"):
        raise TypeError(f"an initializer must be an OrtValue, not {type(value).__name__}")
    return OrtValue(unwrapped(value)).numpy()


def is_foreign(options: Any) -> bool:
    """Whether they are ONNX Runtime's own, from which not everything can be read."""
    return hasattr(options, "get_session_config_entry") and not isinstance(options, _Options)


def copied(options: Any) -> SessionOptions:
    """A session's own copy of either runtime's options, or the defaults for None."""
    own = SessionOptions()
    for name in own._DEFAULTS:
        setattr(own, name, getattr(options, name, own._DEFAULTS[name]))
    if isinstance(options, SessionOptions):
        own._entries = dict(options._entries)
        own._additions = Additions(*map(copy.copy, vars(options._additions).values()))
    elif is_foreign(options):
        for key in _KNOWN_ENTRIES.split():
            with suppress(RuntimeError):  # it is not set
                own._entries[key] = options.get_session_config_entry(key)
    elif options is not None:
        raise TypeError(f"the options must be SessionOptions, not {type(options).__name__}")
    if own._entries.get(_NO_CPU) == "1":
        raise InvalidArgument(f"the option {_NO_CPU} is set, and models run only on the CPU")
    return own


def as_data(options: SessionOptions) -> dict[str, Any]:
    """What a pickle holds of them, in Python's and NumPy's types."""
    attributes = {name: getattr(options, name) for name in options._DEFAULTS}
    return {
        "attributes": {name: getattr(x, "value", x) for name, x in attributes.items()},
        "entries": options._entries,
        "additions": vars(options._additions),
    }


def from_data(data: Mapping[str, Any]) -> SessionOptions:
    options = SessionOptions()
    for name, value in data["attributes"].items():
        setattr(options, name, value)
    options._entries, options._additions = dict(data["entries"]), Additions(**data["additions"])
    return options


def thread_limit(options: SessionOptions) -> int:
    """The most threads to use, or 0 for the default."""
    entry = options._entries.get("session.intra_op_num_threads", "")
    return int(entry) if entry.isdecimal() else max(options.intra_op_num_threads, 0)


def whole_model_option(options: SessionOptions) -> str | None:
    """The name of an option that only ONNX Runtime can honour, by running the whole model."""
    names = [name for name in _WHOLE_MODEL_ATTRIBUTES if getattr(options, name)]
    names += [key for key in _WHOLE_MODEL_ENTRIES.split() if options._entries.get(key, "0") != "0"]
    if options._entries.get("session.load_model_format") == "ORT":
        names.append("session.load_model_format")
    return names[0] if names else None


def for_partition(options: SessionOptions, *, shares_cores: bool, is_parallel: bool = True) -> Any:
    """ONNX Runtime's own options, for a model that has its additions already.

    With `shares_cores` its threads rest between calls.
    """
    own = copied(options)
    own._entries["session.force_spinning_stop"] = str(int(shares_cores))
    own._entries.pop(EXTERNAL_FOLDER, None)
    own._additions = Additions(libraries=own._additions.libraries)
    if not is_parallel:
        own.intra_op_num_threads = own.inter_op_num_threads = 1
        own._entries.pop("session.intra_op_thread_affinities", None)
        own._entries.pop("session.intra_op_num_threads", None)
    return for_runtime(own)


def for_runtime(options: SessionOptions) -> Any:
    """ONNX Runtime's own options. `options` must outlive the session that is made with them."""
    runtime, additions = _onnxruntime.load(), options._additions
    theirs = runtime.native.SessionOptions()
    for name in options._DEFAULTS.keys() - {"use_per_session_threads"}:
        value = getattr(options, name)
        setattr(theirs, name, type(getattr(theirs, name))(getattr(value, "value", value)))
    for key, text in options._entries.items():
        theirs.add_session_config_entry(key, text)
    for name, array in additions.initializers.items():
        theirs.add_initializer(name, OrtValue(array))
    if external := additions.external_initializers:
        theirs.add_external_initializers(list(external), list(map(OrtValue, external.values())))
    if files := additions.files:
        contents = list(files.values())
        lengths = list(map(len, contents))
        theirs.add_external_initializers_from_files_in_memory(list(files), contents, lengths)
    for name, size in additions.sizes_by_name.items():
        theirs.add_free_dimension_override_by_name(name, size)
    for denotation, size in additions.sizes_by_denotation.items():
        theirs.add_free_dimension_override_by_denotation(denotation, size)
    for path in additions.libraries:
        theirs.register_custom_ops_library(path)
    return theirs


class RunOptions(_Options):
    """As in ONNX Runtime. Set `terminate` to make the calls that have these options fail."""

    log_severity_level: int
    log_verbosity_level: int
    logid: str
    only_execute_path_to_fetches: bool
    terminate: bool

    _DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "log_severity_level": -1,
        "log_verbosity_level": 0,
        "logid": "",
        "only_execute_path_to_fetches": False,
        "terminate": False,
    }
    _has_adapters = False

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._DEFAULTS and "_theirs" in vars(self):
            setattr(self._theirs, name, value)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        """The entries concern memory and other devices, and have no effect."""
        self._add_entry(key, value)

    def get_run_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def add_active_adapter(self, adapter: Any, /) -> None:
        """Feed the weights of ONNX Runtime's `LoraAdapter` to the inputs of their names."""
        self._theirs.add_active_adapter(adapter)
        self._has_adapters = True

    @functools.cached_property
    def _theirs(self) -> Any:
        """It follows every change, so that `terminate` stops a loop that ONNX Runtime runs."""
        theirs = _onnxruntime.load().native.RunOptions()
        for name in self._DEFAULTS:
            setattr(theirs, name, getattr(self, name))
        return theirs


def native_run_options(options: Any) -> Any:
    """Either runtime's, or None, as ONNX Runtime takes them."""
    return options._theirs if isinstance(options, RunOptions) else options


def may_have_adapters(options: Any) -> bool:
    return options._has_adapters if isinstance(options, RunOptions) else options is not None


def require_running(options: Any) -> None:
    """Raise if a call with these options has been told to stop."""
    if not hasattr(options, "terminate"):
        raise TypeError(f"the run options must be RunOptions, not {type(options).__name__}")
    if options.terminate:
        raise Fail("Exiting due to terminate flag being set to true.")
