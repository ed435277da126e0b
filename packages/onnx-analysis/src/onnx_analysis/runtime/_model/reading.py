"""Reading a model from anything that a session takes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from graph_protocol import InputError
from onnx_analysis._files.external import MAX_FILE_BYTES
from onnx_analysis.runtime._errors import InvalidProtobuf
from onnx_analysis.runtime._model import records, weights
from onnx_analysis.runtime._model.records import Graph, Model, Tensor
from onnx_analysis.runtime._model.wire import DecodeError, decode

if TYPE_CHECKING:
    import onnx
    import onnx_ir

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | onnx_ir.Model"
# A folder of external data, and the one that links in it may lead to.
_Folders: TypeAlias = tuple[Path, Path | None]


@dataclass
class ModelFile:
    """A model whose weights are not loaded yet. Some tensors may have `own_folders`."""

    model: Model
    folders: _Folders = field(default_factory=lambda: (Path.cwd(), None))
    own_folders: Mapping[Tensor, _Folders] = field(default_factory=dict)

    def load_weights(self, in_memory: Mapping[str, bytes] = {}) -> list[Path]:
        """Give every tensor its data, and list the other files that were needed."""
        files, inline = weights.ExternalFiles(in_memory), []
        for tensor in records.tensors(self.model):
            if tensor.data_location == Tensor.EXTERNAL:
                files.attach(tensor, *self.own_folders.get(tensor, self.folders))
            else:
                inline.append(tensor)
        weights.keep(inline)
        return list(files.mapped)


def read(source: Source) -> ModelFile:
    if isinstance(source, bytes):
        return ModelFile(model) if (model := _binary(source)) else _through_load(source)
    if not isinstance(source, str | os.PathLike):
        return _from_object(source)
    path = Path(source)
    if path.stat().st_size <= MAX_FILE_BYTES and (model := _binary(path.read_bytes())):
        return ModelFile(model, (path.absolute().parent, path.resolve().parent))
    return _through_load(path)


def load_model(source: Source) -> Model:
    """The model with its weights."""
    file = read(source)
    file.load_weights()
    return file.model


def _binary(data: bytes) -> Model | None:
    try:
        model = decode(Model, data)
    except DecodeError:
        return None
    return model if model.has("graph") else None


def _through_load(source: Path | bytes) -> ModelFile:
    """`load` knows the text formats, and can say what a file is that holds no model."""
    from onnx_analysis._files.load import load

    try:
        return _from_object(load(source))
    except InputError as error:
        raise InvalidProtobuf(str(error)) from error


def _from_object(source: Any) -> ModelFile:
    """Whoever made the object has imported its package already."""
    import onnx

    if isinstance(source, onnx.ModelProto):
        return ModelFile(_from_proto(source))
    import onnx_ir

    from onnx_analysis._files import convert, save, tensors

    if not isinstance(source, onnx_ir.Model):
        raise TypeError(f"a model is a path, bytes or a model object, not {type(source).__name__}")
    model = _from_proto(save.to_proto(source))
    copies = [x for x in records.tensors(model) if x.data_location == Tensor.EXTERNAL]
    folders = [
        (Path(x.base_dir), x.meta.get(tensors.LINKED_FOLDER))
        for x in convert.all_tensors(source)
        if isinstance(x, onnx_ir.ExternalTensor)
    ]
    return ModelFile(model, own_folders=dict(zip(copies, folders, strict=True)))


def _from_proto(proto: onnx.ModelProto) -> Model:
    """Protobuf cannot write over 2 GiB at once, so the weights are converted one by one."""
    if not proto.HasField("graph"):
        raise InvalidProtobuf("the model has no graph")
    try:
        model = decode(Model, _serialized(proto, but="graph"))
        model.graph = decode(Graph, _serialized(proto.graph, but="initializer"))
    except DecodeError as error:
        raise InvalidProtobuf(f"the model cannot be read: {error}") from error
    model.graph.initializer = [
        decode(Tensor, tensor.SerializeToString()) for tensor in proto.graph.initializer
    ]
    return model


def _serialized(message: Any, but: str) -> bytes:
    fields = {each.name: value for each, value in message.ListFields() if each.name != but}
    return bytes(type(message)(**fields).SerializeToString())
