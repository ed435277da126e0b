"""The data of a model's tensors: where it is kept, and reading it as arrays.

Once a model is loaded, each tensor of numbers has all its data in `raw_data`. That of a large one
is a view of a mapped file, so it takes memory only while it is read: a weight that has been packed
does not stay resident, and neither do the rows of an embedding that no call looks up.
"""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnx_analysis._files.external import ExternalData
from onnx_analysis.runtime._errors import InvalidArgument, InvalidGraph
from onnx_analysis.runtime._model import types
from onnx_analysis.runtime._model.records import SparseTensor, Tensor, Weight

Array: TypeAlias = NDArray[Any]

# No analysis reads the elements of a tensor that has more than these.
MOST_SMALL = 1024
_LEAST_MAPPED_BYTES = 4 << 20
_ALIGNMENT = 64
_DATA_FIELDS = "float_data", "int32_data", "int64_data", "double_data", "uint64_data"


def elements(weight: Weight) -> Array:
    """The array is read-only. Types of under 8 bits are unpacked to a byte for each element."""
    if isinstance(weight, SparseTensor):
        return _dense(weight)
    if weight.data_type == types.STRING:
        texts = [text.decode(errors="replace") for text in weight.string_data]
        return np.array(texts, object).reshape(weight.dims)
    data: Array = np.frombuffer(weight.raw_data, np.uint8)
    bits = _element_type(weight).bits
    if bits == 6:
        fields = np.unpackbits(data, count=weight.size * bits, bitorder="little").reshape(-1, bits)
        data = np.packbits(fields, axis=1, bitorder="little")
    elif bits < 8:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        data = (data[:, None] >> shifts & (1 << bits) - 1).ravel()[: weight.size]
    return data.view(types.dtype_of(weight.data_type)).reshape(weight.dims)


def _dense(sparse: SparseTensor) -> Array:
    if sparse.values is None:
        raise ValueError("a sparse tensor has no values")
    values = elements(sparse.values)
    indices = elements(sparse.indices) if sparse.indices else np.empty(0, int)
    if indices.ndim == 2:
        indices = np.ravel_multi_index(tuple(indices.T), sparse.dims)
    if indices.dtype.kind != "i" or indices.shape != values.shape or (indices < 0).any():
        raise ValueError(f"the sparse indices of {sparse.name!r} do not match its values")
    dense = np.zeros(sparse.dims, values.dtype)
    dense.reshape(-1)[indices] = values
    return dense


def nbytes(tensor: Tensor) -> int:
    return (tensor.size * _element_type(tensor).bits + 7) // 8


def without_data(tensor: Tensor) -> Tensor:
    return Tensor(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)


def _element_type(tensor: Tensor) -> types.ElementType:
    if tensor.data_type not in types.ELEMENT_TYPES or min(tensor.dims, default=0) < 0:
        raise _damaged(tensor, "it has no known type, or a negative size")
    return types.ELEMENT_TYPES[tensor.data_type]


def _damaged(tensor: Tensor, cause: str) -> InvalidGraph:
    return InvalidGraph(f"cannot read the tensor {tensor.name!r}: {cause}")


def _set_data(tensor: Tensor, data: Any) -> None:
    tensor.clear(*_DATA_FIELDS, "external_data", "data_location")
    tensor.raw_data = memoryview(data)


def replace_data(tensor: Tensor, array: Array) -> None:
    """Give a tensor the elements of an array, which `keep` then copies."""
    code = types.code_of(array.dtype)
    if (code, array.shape) != (tensor.data_type, tuple(tensor.dims)):
        new, old = (types.element_name(x).upper() for x in (code, tensor.data_type))
        raise InvalidArgument(
            f"the added initializer {tensor.name!r} is {new}{list(array.shape)},"
            f" and the model's is {old}{list(tensor.dims)}"
        )
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if (bits := _element_type(tensor).bits) < 8:
        fields = np.unpackbits(data[:, None], axis=1, count=bits, bitorder="little")
        data = np.packbits(fields, bitorder="little")
    _set_data(tensor, data)


class ExternalFiles:
    """The other files of a model, which are mapped at once and never opened again.

    So every partition sees the same weights, even if a file is replaced or deleted later.
    `in_memory` has the contents of some files by name, which are then not looked for.
    """

    def __init__(self, in_memory: Mapping[str, bytes]) -> None:
        self._in_memory = {Path(name): memoryview(data) for name, data in in_memory.items()}
        self.mapped: dict[Path, memoryview] = {}

    def attach(self, tensor: Tensor, folder: Path, linked_folder: Path | None) -> None:
        """Give an external tensor its data."""
        place, size = _place(tensor), nbytes(tensor)
        if (contents := self._in_memory.get(Path(place.location))) is not None:
            damage = place.misfit(len(contents), size)
        else:
            damage = place.damage(folder, linked_folder, size)
        if damage:
            raise _damaged(tensor, damage.message)
        if contents is None:
            contents = self._map(folder / place.location) if size else memoryview(b"")
        _set_data(tensor, contents[place.offset : place.offset + size])

    def _map(self, path: Path) -> memoryview:
        if path not in self.mapped:
            with path.open("rb") as file:
                self.mapped[path] = _mapping(file.fileno())
        return self.mapped[path]


def _mapping(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))


def _place(tensor: Tensor) -> ExternalData:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset, length = entries.get("offset", "0"), entries.get("length")
    if not (entries.get("location") and offset.isdecimal() and (length or "0").isdecimal()):
        raise _damaged(tensor, "its external data has no location, or a bad offset or length")
    return ExternalData(entries["location"], int(offset), int(length) if length else None)


def keep(inline: Sequence[Tensor]) -> None:
    """Check the tensors whose data came in the model itself, and move it to aligned memory.

    The model's own file cannot be mapped, since a program may write over it while a session lives.
    So the large tensors go to a temporary file that has no name.
    """
    numeric = [tensor for tensor in inline if _check(tensor)]
    large = [tensor for tensor in numeric if tensor.size > MOST_SMALL]
    is_worth_a_file = sum(map(nbytes, large)) >= _LEAST_MAPPED_BYTES
    mapped = _in_temporary_file(large) if is_worth_a_file else {}
    for tensor in numeric:
        _set_data(tensor, mapped.get(tensor) or tensor.raw_data.tobytes())


def _in_temporary_file(tensors: Sequence[Tensor]) -> dict[Tensor, memoryview]:
    """Where there is no room for the file, nothing: the weights then stay in memory."""
    spans = {}
    try:
        with tempfile.TemporaryFile() as file:
            for tensor in tensors:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                spans[tensor] = slice(file.tell(), file.tell() + len(tensor.raw_data))
                file.write(tensor.raw_data)
            file.flush()
            contents = _mapping(file.fileno())
    except OSError:
        return {}
    return {tensor: contents[span] for tensor, span in spans.items()}


def _check(tensor: Tensor) -> bool:
    """Raise unless a tensor has all its data, and say whether that is now in `raw_data`."""
    element_type = _element_type(tensor)
    if tensor.data_type == types.STRING:
        if len(tensor.string_data) != tensor.size:
            has = len(tensor.string_data)
            raise _damaged(tensor, f"it has {has:,} strings, but its shape is for {tensor.size:,}")
        return False
    if not tensor.has("raw_data"):
        data = b"".join(getattr(tensor, element_type.field))
        if "int" in element_type.field:
            data = _fixed_width(data, element_type.bits)
        _set_data(tensor, data)
    if (has := len(tensor.raw_data)) != nbytes(tensor):
        raise _damaged(tensor, f"it has {has:,} bytes, but its shape is for {nbytes(tensor):,}")
    return True


def _fixed_width(varints: bytes, bits: int) -> bytes:
    """Elements of 2 or 4 bits share a varint, as they share a byte."""
    digits = np.frombuffer(varints, np.uint8)
    ends = np.flatnonzero(digits < 0x80) + 1
    if not ends.size:
        return b""
    lengths = np.diff(ends, prepend=0)
    shifts = 7 * (np.arange(ends[-1]) - np.repeat(ends - lengths, lengths))
    parts = (digits[: ends[-1]] & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
    numbers = np.bitwise_or.reduceat(parts, ends - lengths).astype(f"<u{max(bits // 8, 1)}")
    if bits == 6:
        fields = np.unpackbits(numbers[:, None], axis=1, count=bits, bitorder="little")
        numbers = np.packbits(fields, bitorder="little")
    return bytes(numbers.tobytes())
