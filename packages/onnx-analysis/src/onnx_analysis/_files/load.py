"""Reading a model from a file."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf import json_format, message, text_format

from graph_protocol import InputError
from graph_protocol._support import collector_paused
from onnx_analysis._files.convert import all_tensors, from_proto
from onnx_analysis._files.external import MAX_FILE_BYTES
from onnx_analysis._files.tensors import (
    LINKED_FOLDER,
    SparseTensor,
    external_damage,
)

# The key in a model's `meta` for the files that it was read from, which `save` must not replace.
SOURCES = "onnx_analysis.sources"
# And the key for the name of its file.
TITLE = "onnx_analysis.title"

_HEAD_BYTES = 4096
_MAX_BRACKETS = 200
_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*"|#.*|=>|([({<])|([)}>])')
_TEXT_HEADER = re.compile(r"(?:\s|#.*\n)*<\s*\w+\s*:")
_FOREIGN = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model; fetch it with `git lfs pull`",
    b"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint, not an ONNX model",
    b"\x1f\x8b": "is a gzip archive, not an ONNX model; unpack it first",
    b"GGUF": "is a GGUF file, not an ONNX model",
}


@collector_paused()
def load(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> ir.Model:
    """Read a binary or text model. External weights are located but not read.

    A model that is merely invalid loads, so that `check` can describe it. Raises `InputError` for a
    file that holds no model, or a model whose external data lies outside its folder. For
    serialised bytes, or a `ModelProto`, which is left alone, that is the working folder.
    """
    if isinstance(source, onnx.ModelProto):
        path, proto = Path("the model"), onnx.ModelProto()
        proto.CopyFrom(source)
    elif isinstance(source, bytes):
        path = Path("the model")
        proto = _parse(source, path)
    else:
        path = Path(source)
        proto = _read(path)
    if not proto.HasField("graph"):
        raise InputError(f"{path} has no graph: it is truncated, or not an ONNX model")
    try:
        model = from_proto(proto)
        _locate_weights(model, path)
    except InputError:
        raise
    except (ir.serde.SerdeError, ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise InputError(f"{path} is not a usable ONNX model: {first_cause(error)}") from error
    if isinstance(source, str | os.PathLike):
        model.meta[TITLE] = path.name
    return model


def _read(path: Path) -> onnx.ModelProto:
    if path.stat().st_size <= MAX_FILE_BYTES:
        return _parse(path.read_bytes(), path)
    with path.open("rb") as file:
        _refuse_foreign(file.read(_HEAD_BYTES), path)
    raise InputError(f"{path} is over 2 GiB, the most that an ONNX model file can be")


def _refuse_foreign(head: bytes, path: Path) -> None:
    for start, complaint in _FOREIGN.items():
        if head.removeprefix(codecs.BOM_UTF8).startswith(start):
            raise InputError(f"{path} {complaint}")


def _parse(data: bytes, path: Path) -> onnx.ModelProto:
    head = data[:_HEAD_BYTES]
    _refuse_foreign(head, path)
    if not (text := data.removeprefix(codecs.BOM_UTF8)) or text.isspace():
        raise InputError(f"{path} is empty")
    encoding = "utf-16" if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    _, parse = TEXT_FORMATS.get(path.suffix.lower(), (None, None))
    if parse is None and _TEXT_HEADER.match(head.decode(encoding, "replace")):
        parse = _parse_onnx_text
    try:
        return parse(data.decode(encoding)) if parse else onnx.ModelProto.FromString(data)
    except message.DecodeError as error:
        raise InputError(f"{path} is truncated, nested too deep, or not an ONNX model") from error
    except (
        onnx.parser.ParseError,
        text_format.ParseError,
        json_format.ParseError,
        ValueError,
        IndexError,
        RuntimeError,
    ) as error:
        raise InputError(f"{path} is not valid ONNX text: {first_cause(error)}") from error


def _parse_onnx_text(text: str) -> onnx.ModelProto:
    # The parser recurses in C++, where too much nesting ends the process.
    steps = (bool(opening) - bool(closing) for opening, closing in _BRACKETS.findall(text))
    if max(accumulate(steps), default=0) > _MAX_BRACKETS:
        raise ValueError(f"its brackets nest more than {_MAX_BRACKETS} deep")
    return onnx.parser.parse_model(text)


def _parse_pb(text: str) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    text_format.Parse(text, proto)
    return proto


def _parse_json(text: str) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    json_format.Parse(text, proto)
    return proto


# By suffix: the format's name in `onnx.serialization`, and its parser.
TEXT_FORMATS: dict[str, tuple[str, Callable[[str], onnx.ModelProto]]] = {
    **dict.fromkeys([".onnxtxt", ".onnxtext"], ("onnxtxt", _parse_onnx_text)),
    **dict.fromkeys([".textproto", ".txtpb", ".prototxt", ".pbtxt"], ("textproto", _parse_pb)),
    **dict.fromkeys([".json", ".onnxjson"], ("json", _parse_json)),
}


def _locate_weights(model: ir.Model, path: Path) -> None:
    folder, real = path.absolute().parent, path.resolve()
    sources = model.meta[SOURCES] = {real}
    for tensor in all_tensors(model):
        if tensor.dtype == ir.DataType.UNDEFINED or min(tensor.shape.numpy(), default=0) < 0:
            raise ValueError(f"the tensor {tensor.name!r} has no type, or a negative size")
        parts = tensor.parts() if isinstance(tensor, SparseTensor) else []
        if any(isinstance(part, ir.ExternalTensor) for part in parts):
            raise ValueError(f"the sparse tensor {tensor.name!r} has external data")
        if isinstance(tensor, ir.ExternalTensor):
            tensor.base_dir, tensor.meta[LINKED_FOLDER] = folder, real.parent
            damage = external_damage(tensor)
            if damage and damage.code == "external-data-outside":
                raise InputError(f"{path}: refused the weights {tensor.name!r}: {damage.message}")
            sources.add(Path(tensor.path))


def first_cause(error: BaseException) -> str:
    """The message at the bottom of a chain of exceptions, as one short line."""
    while error.__cause__ is not None:
        error = error.__cause__
    raw = error.args[0] if len(error.args) == 1 else error
    text = " ".join((raw.decode(errors="replace") if isinstance(raw, bytes) else str(raw)).split())
    text = "".join(filter(str.isprintable, text))
    return text if len(text) <= 240 else f"{text[:120]} ... {text[-115:]}"
