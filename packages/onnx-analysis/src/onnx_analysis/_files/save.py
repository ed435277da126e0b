"""Writing a model and its weights."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import starmap
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from graph_protocol import InputError
from graph_protocol._support import atomic_path, check_outputs
from onnx_analysis._files import convert
from onnx_analysis._files.external import MAX_FILE_BYTES
from onnx_analysis._files.load import SOURCES, TEXT_FORMATS, first_cause
from onnx_analysis._files.tensors import (
    SparseTensor,
    attribute_tensors,
    external_damage,
    stored_bytes,
)
from onnx_analysis._graph import OnnxGraph

_CHUNK = 1 << 20
# Runtimes can map a tensor into memory only if it starts on a page.
_PAGE = 1 << 16


def save(model: ir.Model, path: str | os.PathLike[str], *, force: bool = False) -> list[Path]:
    """Write `model` in the format that the suffix of `path` names, and return the files written.

    External weights are copied piece by piece to `<path>.data`. No file is left half written. One
    that exists is refused without `force`, and one that the model was read from always is.
    """
    target = Path(path)
    external = [t for t in convert.all_tensors(model) if isinstance(t, ir.ExternalTensor)]
    files = [target, target.with_name(f"{target.name}.data")] if external else [target]
    check_outputs(files, sources(model), force=force)
    for tensor in external:
        if damage := external_damage(tensor):
            raise InputError(f"cannot copy the weights {tensor.name!r}: {damage.message}")
    proto = to_proto(model)
    with ExitStack() as stack:
        scratch = [stack.enter_context(atomic_path(file)) for file in files]
        if external:
            with scratch[1].open("wb") as data:
                _move_weights(external, proto, data, files[1].name)
        scratch[0].write_bytes(_encode(proto, target))
    return files


def sources(model: ir.Model) -> list[Path]:
    """The files that a model was read from, and those that hold its weights."""
    tensors = convert.all_tensors(model)
    weights = {Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
    return sorted({*model.meta.get(SOURCES, ()), *weights})


def to_proto(model: ir.Model) -> onnx.ModelProto:
    scopes = convert.scopes(model)
    try:
        with convert.quiet(), _without_sparse_data(model, scopes):
            proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise InputError(f"the model cannot be written: {first_cause(error)}") from error
    for scope, body in zip(scopes, list(convert.bodies(proto)), strict=True):
        for node, written in zip(scope.nodes(), body.node, strict=True):
            for name, sparse in _sparse_attributes(node):
                is_constant = node.op_type == "Constant" and name == "value"
                attribute = onnx.helper.make_attribute(
                    "sparse_value" if is_constant else name, sparse
                )
                written.attribute.append(attribute)
        if isinstance(body, onnx.GraphProto):
            _restore_sparse_initializers(scope, body)
            _restore_map_types(scope, body)
    for function, definition in zip(model.functions.values(), proto.functions, strict=True):
        definition.attribute_proto.extend(
            starmap(onnx.helper.make_attribute, _sparse_attributes(function))
        )
    return proto


@contextmanager
def _without_sparse_data(model: ir.Model, scopes: Sequence[OnnxGraph]) -> Iterator[None]:
    """Hide the sparse tensors from onnx-ir, which would write them out dense."""
    with ExitStack() as undo:
        for scope in scopes:
            for value, tensor in _sparse_initializers(scope):
                undo.callback(setattr, value, "const_value", tensor)
                value.const_value = None
        holders: list[ir.Node | ir.Function] = [node for s in scopes for node in s.nodes()]
        holders += model.functions.values()
        for holder in holders:
            for name, _ in list(_sparse_attributes(holder)):
                undo.callback(holder.attributes.__setitem__, name, holder.attributes.pop(name))
        yield


def _sparse_initializers(scope: OnnxGraph) -> Iterator[tuple[ir.Value, SparseTensor]]:
    for value in scope.graph.initializers.values():
        if isinstance(value.const_value, SparseTensor):
            yield value, value.const_value


def _sparse_attributes(holder: ir.Node | ir.Function) -> Iterator[tuple[str, object]]:
    """The name of each sparse attribute, with its proto or its list of them."""
    for name, attribute in holder.attributes.items():
        if protos := [
            t.proto for t in attribute_tensors([attribute]) if isinstance(t, SparseTensor)
        ]:
            yield name, protos[0] if attribute.type == ir.AttributeType.TENSOR else protos


def _restore_sparse_initializers(scope: OnnxGraph, graph: onnx.GraphProto) -> None:
    for value, tensor in _sparse_initializers(scope):
        graph.sparse_initializer.append(tensor.proto)
        graph.sparse_initializer[-1].values.name = str(value.name)
    if names := {sparse.values.name for sparse in graph.sparse_initializer}:
        # onnx-ir has declared them as dense tensors.
        kept = [info for info in graph.value_info if info.name not in names]
        graph.ClearField("value_info")
        graph.value_info.extend(kept)


def _restore_map_types(scope: OnnxGraph, graph: onnx.GraphProto) -> None:
    interface = [*scope.graph.inputs, *scope.graph.outputs]
    for value, info in zip(interface, [*graph.input, *graph.output], strict=True):
        if convert.MAP_TYPE in value.meta:
            info.type.CopyFrom(value.meta[convert.MAP_TYPE])


def _move_weights(
    tensors: Sequence[ir.ExternalTensor], proto: onnx.ModelProto, data: BinaryIO, location: str
) -> None:
    """Copy `tensors` to `data`, and point their entries in `proto` there."""
    entries = [t for t in convert.tensor_protos(proto) if t.data_location == t.EXTERNAL]
    offsets: dict[tuple[str, int, int], int] = {}
    for tensor, entry in zip(tensors, entries, strict=True):
        length = stored_bytes(tensor)
        source = (tensor.path, tensor.offset or 0, length)
        if source not in offsets:
            padding = -data.tell() % (_PAGE if length >= _CHUNK else 64)
            offsets[source] = data.seek(padding, os.SEEK_CUR)
            _copy(*source, data)
        entry.ClearField("external_data")
        for key, value in ("location", location), ("offset", offsets[source]), ("length", length):
            entry.external_data.add(key=key, value=str(value))
    data.truncate()


def _copy(path: str, offset: int, length: int, target: BinaryIO) -> None:
    zeros = bytes(min(length, _CHUNK))
    with Path(path).open("rb") as source:
        source.seek(offset)
        while length:
            if not (chunk := source.read(min(length, _CHUNK))):
                raise InputError(f"{path} became shorter while it was copied")
            if chunk == zeros:  # Leave a hole, so that a sparse file stays sparse.
                target.seek(len(chunk), os.SEEK_CUR)
            else:
                target.write(chunk)
            length -= len(chunk)


def _encode(proto: onnx.ModelProto, path: Path) -> bytes:
    suffix = path.suffix.lower()
    if suffix in TEXT_FORMATS:
        return _encode_text(proto, path, suffix).encode()
    try:
        data: bytes = proto.SerializeToString()
    except (EncodeError, ValueError):
        data = b""
    if not 0 < len(data) <= MAX_FILE_BYTES:
        raise InputError(f"{path}: the model is over 2 GiB without its external weights")
    return data


def _encode_text(proto: onnx.ModelProto, path: Path, suffix: str) -> str:
    format_, parse = TEXT_FORMATS[suffix]
    encoded = onnx.serialization.registry.get(format_).serialize_proto(proto)
    text = encoded.decode() if isinstance(encoded, bytes) else str(encoded)
    try:
        is_faithful = _contents(parse(text)) == _contents(proto)
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError):
        is_faithful = False
    if not is_faithful:
        raise InputError(f"{path}: this format cannot hold the model exactly; write a .onnx file")
    return text


def _contents(proto: onnx.ModelProto) -> list[object]:
    """The numbers in a model that printing may round or leave out."""
    found: list[object] = [
        list(t.external_data) or repr(ir.serde.deserialize_tensor(t).numpy().tolist())
        for t in convert.tensor_protos(proto)
    ]
    for body in convert.bodies(proto):
        found += getattr(body, "sparse_initializer", ())
        attributes = (attribute for node in body.node for attribute in node.attribute)
        found += [
            (repr(a.f), repr(list(a.floats)), a.sparse_tensor, [*a.sparse_tensors])
            for a in attributes
        ]
    return found
