"""A launch as an operator, so that `torch.compile` and other tracers can put it in a graph.

torch guards nothing that a kernel reads, so the operator itself asks for the current translation
each time that it runs. A backward pass must use the translation of its own forward pass, whatever
has changed since. So the forward pass takes a version token: a tensor that holds the
translation's number.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gpu_vectorize._ir import format_kernel
from gpu_vectorize._vectorize.arrays.torch.library import Tensors, device_of, real_tensors
from gpu_vectorize._vectorize.calls.execute import geometries, launch
from gpu_vectorize._vectorize.calls.geometry import dense
from gpu_vectorize._vectorize.calls.memo import Memo
from gpu_vectorize._vectorize.calls.routine import Routine

_MOST_VERSIONS = 1024
_serial = itertools.count()
_by_key: dict[str, Recorded] = {}  # a graph may run at any time, so these are kept for ever
_by_routine: dict[Routine, Recorded] = {}
_by_version: Memo[Routine] = Memo(_MOST_VERSIONS)


@dataclass(frozen=True)
class Recorded:
    """A launcher that runs through the operator.

    `routine` is as it was when traced. `translate` gives the function's own routine as it is now,
    and `path` leads from there to this one.
    """

    key: str
    routine: Routine
    translate: Callable[[], Routine]
    path: Callable[[Routine], Routine]

    def derive(self, method: Any, *arguments: Any) -> Recorded:
        derived = method(self.routine, *arguments)
        return record(derived, self.translate, lambda root: method(self.path(root), *arguments))

    def version(self) -> torch.Tensor:
        version: torch.Tensor = _version_token(self.key)
        return version

    def run(self, version: torch.Tensor | None, operands: Sequence[Any]) -> Sequence[torch.Tensor]:
        given = geometries(Tensors(device_of(operands)), operands)
        order = self.routine.order(given, (), len(self.routine.shapes(given)[0]))
        outputs: Sequence[torch.Tensor] = _launch(self.key, version, list(operands), list(order))
        return outputs


def record(
    routine: Routine,
    translate: Callable[[], Routine],
    path: Callable[[Routine], Routine] = lambda root: root,
) -> Recorded:
    if routine not in _by_routine:
        # Inductor's disk cache goes by the graph's text, so the key must tell kernels apart.
        output_dims = [buffer.dims for buffer in routine.output_buffers]
        text = f"{format_kernel(routine.kernel)}{routine.dims}{output_dims}"
        key = f"{next(_serial)}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        _by_key[key] = _by_routine[routine] = Recorded(key, routine, translate, path)
    return _by_routine[routine]


def _recorded(key: str) -> Recorded:
    if key not in _by_key:
        raise RuntimeError("a graph that calls a vectorized function runs only where it was traced")
    return _by_key[key]


# A CUDA graph would replay the kernel of the globals as they were when it was captured.
_operator = functools.partial(
    torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)


@_operator("gpu_vectorize::version_token")
def _version_token(key: str) -> torch.Tensor:
    routine = _recorded(key).translate()
    if routine.serial not in _by_version:
        _by_version.keep(routine.serial, routine)
    return torch.tensor(routine.serial, device="cpu")


@_version_token.register_fake
def _fake_version_token(key: str) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


@_operator("gpu_vectorize::launch")
def _launch(
    key: str, version: torch.Tensor | None, operands: list[torch.Tensor], order: list[int]
) -> list[torch.Tensor]:
    recorded, library = _recorded(key), real_tensors(device_of(operands))
    root = recorded.translate() if version is None else _by_version.get(version.item())
    if root is None:
        raise RuntimeError("the function has changed too many times since the forward pass")
    routine, outs = recorded.path(root), _allocate(key, version, operands, order)
    if [out.type for out in routine.outputs] != [library.type_of(out) for out in outs]:
        raise RuntimeError(
            f"a change to a global has changed the result type of {routine.kernel.name} since it "
            "was traced; call torch.compiler.reset()"
        )
    return launch(routine, library, [library.adopt(operand) for operand in operands], outs)[0]


@_launch.register_fake
def _allocate(
    key: str, version: torch.Tensor | None, operands: list[torch.Tensor], order: list[int]
) -> list[torch.Tensor]:
    routine, library = _recorded(key).routine, Tensors(device_of(operands))
    _, shapes = routine.shapes(geometries(library, operands))
    return [
        library.empty(output.type, dense(shape, tuple(order), output.type.itemsize))
        for output, shape in zip(routine.outputs, shapes, strict=False)
    ]
