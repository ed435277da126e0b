"""Weights from their raw bytes, and example inputs from a pickle of plain values."""

from __future__ import annotations

import io
import itertools
import mmap
import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fx_analysis._archive.container import Archive
from fx_analysis._archive.errors import ArchiveError, NeedsTrust, inside, quoted
from fx_analysis._archive.program import decode
from fx_analysis._archive.text import MOST_LEVELS, guard_string
from fx_analysis._private import serde

_EXAMPLES = "data/sample_inputs/model.pt"
_MOST_EXAMPLE_ITEMS = 100_000
_REFUSED_GLOBAL = re.compile(r"GLOBAL (\S+)")
_PLAIN = (Tensor, nn.Parameter, torch.Size, int, float, bool, type(None))


def read_tensors(archive: Archive, kind: str) -> dict[str, Tensor]:
    """The "weights" or the "constants". Those that were views of one storage still are."""
    config = f"data/{kind}/model_{kind}_config.json"
    if config not in archive and f"data/{kind}/model.pt" in archive:
        raise NeedsTrust(f"data/{kind}/model.pt is a pickle, as torch 2.8 wrote them")
    listed = archive.json(config)
    storages: dict[tuple[str, int], Tensor] = {}
    tensors = {}
    with inside(config):
        for name, payload in decode("PayloadConfig", listed).config.items():
            meta, entry = payload.tensor_meta, f"data/{kind}/{payload.path_name}"
            if payload.use_pickle or meta is None:
                raise NeedsTrust(f"{quoted(name)} is a pickled object, not a plain tensor")
            tensor = _read_tensor(archive, entry, meta, storages)
            if payload.is_param and kind == "weights":
                tensor = nn.Parameter(tensor, requires_grad=False)
            tensors[name] = tensor.requires_grad_(bool(meta.requires_grad))
    return tensors


def _read_tensor(
    archive: Archive, entry: str, meta: Any, storages: dict[tuple[str, int], Tensor]
) -> Tensor:
    read = serde()
    dtype, device = read.deserialize_scalar_type(meta.dtype), read.deserialize_device(meta.device)
    shape, strides = read.deserialize_size(meta.sizes), read.deserialize_stride(meta.strides)
    offset = read.deserialize_storage_offset(meta.storage_offset)
    size = archive.size(entry)
    if size == 0:  # as for a fake or meta tensor, which reads as zeros
        span = torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage()
        size = span.nbytes() + offset * dtype.itemsize
    if (entry, size) not in storages:
        storages[entry, size] = _read_bytes(archive, entry, size, device)
    return storages[entry, size].view(dtype).as_strided(shape, strides, offset).detach()


def _read_bytes(archive: Archive, entry: str, size: int, device: torch.device) -> Tensor:
    if size == 0 or device.type == "meta":
        return torch.empty(size, dtype=torch.uint8, device=device)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # zeros that take no room until written
    archive.copy(entry, memory)
    if memory.tell() != archive.size(entry):
        raise ArchiveError(f"{quoted(entry)} is truncated")
    return torch.frombuffer(memory, dtype=torch.uint8).to(device)


def read_examples(archive: Archive) -> Any:
    """The arguments and keyword arguments that the program was saved with, or None."""
    if archive.size(_EXAMPLES) == 0:
        return None
    archive.copy(_EXAMPLES, file := io.BytesIO())
    file.seek(0)
    with inside(_EXAMPLES):
        try:
            examples = torch.load(file, weights_only=True)
        except pickle.UnpicklingError as error:
            named = _REFUSED_GLOBAL.search(str(error))
            what = quoted(named[1]) if named else "more than tensors"
            raise NeedsTrust(f"the example inputs are a pickle that uses {what}") from error
        match _plain(examples, 0, itertools.count()):
            case (tuple() as args, dict() as kwargs):
                return args, kwargs
        raise ArchiveError("the example inputs are not arguments and keyword arguments")


def _plain(value: Any, depth: int, count: Iterator[int]) -> Any:
    """A copy without cycles, and without the attributes that a pickle can give a container."""
    if depth > MOST_LEVELS or next(count) > _MOST_EXAMPLE_ITEMS:
        raise ArchiveError(
            f"the example inputs have over {_MOST_EXAMPLE_ITEMS:,} items or {MOST_LEVELS} levels"
        )
    kind = type(value)
    if kind in (tuple, list):
        return kind(_plain(item, depth + 1, count) for item in value)
    if kind in (dict, OrderedDict):
        return kind(_plain(item, depth + 1, count) for item in kind.items(value))
    if kind is str:
        return guard_string(value)
    if kind not in _PLAIN:
        raise NeedsTrust(f"an example input is a {kind.__module__}.{kind.__qualname__}")
    return value
