"""From a model and its options to the engine that runs it."""

from __future__ import annotations

import logging
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from graph_protocol import InputError
from graph_protocol._support import collector_paused, progress
from onnx_analysis.runtime import _errors, _onnxruntime
from onnx_analysis.runtime._api import options
from onnx_analysis.runtime._api.options import Additions, SessionOptions
from onnx_analysis.runtime._engines import CompilingEngine, DelegatingEngine
from onnx_analysis.runtime._fallback import probes
from onnx_analysis.runtime._fallback.runtime import RuntimeRefusal, open_session
from onnx_analysis.runtime._model import reading, records, types, weights
from onnx_analysis.runtime._model.reading import Source
from onnx_analysis.runtime._model.records import Model, Tensor
from onnx_analysis.runtime._model.wire import encode

_log = logging.getLogger("onnx_analysis.sessions")


class Opened(NamedTuple):
    """An engine, and what would open it again: a source and the options for it.

    The source is None if it is the engine's own model, which has the options' additions already.
    The options are None if they cannot be read from the caller's.
    """

    engine: CompilingEngine | DelegatingEngine
    source: Path | bytes | None
    options: SessionOptions | None


def open_model(source: Source, own: SessionOptions, given: Any, *, fallback: bool) -> Opened:
    """`own` is the session's copy of the options that were `given`."""
    start = time.perf_counter()
    if isinstance(source, str | os.PathLike):
        source = Path(source).absolute()
    title = source.name if isinstance(source, Path) else "the model"
    _require_wanted(given)
    with progress(f"Loading {title}"), collector_paused():
        opened = _open(source, own, given, fallback)
    _require_wanted(given)
    if _log.isEnabledFor(logging.INFO):
        placed = opened.engine.explain().partition("\n")[0]
        _log.info("loaded %s in %.3f s. %s", title, time.perf_counter() - start, placed)
    return opened


def _require_wanted(given: Any) -> None:
    if isinstance(given, SessionOptions) and given._is_cancelled:
        raise _errors.CLASSES["ModelLoadCanceled"]("the options' load cancellation flag is set")


def _open(source: Source, own: SessionOptions, given: Any, fallback: bool) -> Opened:
    if name := options.whole_model_option(own):
        return _delegated(source, own, given, fallback, f"the option {name} is set")
    if _is_ort_format(source):
        return _delegated(source, own, given, fallback, "the model is in ONNX Runtime's format")
    file = reading.read(source)
    folder = own._entries.get(options.EXTERNAL_FOLDER)
    if folder and not isinstance(source, Path):
        file.folders = Path(folder), None
    if not options.is_foreign(given):
        return _compiled(source, file, own, fallback)
    try:
        own._additions = probes.additions(given, file.model)
        if not folder and any(x.data_location for x in records.tensors(file.model)):
            probes.require_no_files(given)
    except RuntimeRefusal:
        reason = "the options supply weights"
    else:
        try:
            return _compiled(source, file, own, fallback)
        except RuntimeRefusal:
            reason = "the options supply operators"
    return _delegated(source, own, given, fallback, reason)._replace(options=None)


def _is_ort_format(source: Source) -> bool:
    """ONNX Runtime goes by a path's suffix, and by the identifier in bytes."""
    if isinstance(source, Path):
        return source.suffix.lower() == ".ort"
    return isinstance(source, bytes) and source[4:8] == b"ORTM"


def _delegated(
    source: Source, own: SessionOptions, given: Any, fallback: bool, reason: str
) -> Opened:
    if not (fallback and _onnxruntime.is_installed()):
        remedy = "install onnxruntime" if fallback else "pass fallback=True"
        raise _errors.NotImplemented(f"{reason}, which needs ONNX Runtime; {remedy}")
    if not isinstance(source, Path | bytes):
        source = encode(reading.load_model(source))
    session = open_session(source, given if options.is_foreign(given) else options.for_runtime(own))
    return Opened(DelegatingEngine(session, reason), source, own)


def _compiled(
    source: Source, file: reading.ModelFile, own: SessionOptions, fallback: bool
) -> Opened:
    additions = own._additions
    _add_initializers(file.model, additions)
    _fix_sizes(file.model, additions)
    has_other_files = bool(file.load_weights(additions.files))
    if has_other_files and isinstance(source, Path):
        return Opened(CompilingEngine(file.model, own, fallback=fallback), source, own)
    own._additions = Additions(libraries=additions.libraries)
    return Opened(CompilingEngine(file.model, own, fallback=fallback), None, own)


def _add_initializers(model: Model, additions: Additions) -> None:
    external = {x.name for x in model.graph.initializer if x.data_location == Tensor.EXTERNAL}
    for name in additions.external_initializers.keys() - external:
        raise InputError(f"the options supply {name!r}, which is no external weight of the model")
    arrays = additions.external_initializers | additions.initializers
    for body in records.bodies(model) if arrays else ():
        for weight in records.initializers(body):
            if isinstance(weight, Tensor) and weight.name in arrays:
                weights.replace_data(weight, arrays[weight.name])


def _fix_sizes(model: Model, additions: Additions) -> None:
    for info in model.graph.input:
        for dim in types.dimensions(info.type) or ():
            size = additions.sizes_by_denotation.get(dim.denotation.lower())
            size = additions.sizes_by_name.get(dim.dim_param, size)
            if size is None:
                continue
            if dim.has("dim_value") and dim.dim_value not in (size, -1):
                problem = f"a dimension of {info.name!r} is {dim.dim_value}"
                raise _errors.InvalidArgument(f"{problem}, and the options fix it at {size}")
            dim.clear("dim_param")
            dim.dim_value = size
