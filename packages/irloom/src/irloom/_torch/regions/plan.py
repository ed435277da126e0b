"""The Python that runs a region on one set of shapes: allocate, launch, return.

def run(a0, a1):
    p0 = a0.data_ptr()
    p1 = a1.data_ptr()
    t2 = allocate((8, 64), (64, 1), c0)
    p2 = t2.data_ptr()
    c1(p0, p1 + 256, p2)
    return (t2,)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._C._dynamo import guards

from gpu_vectorize._internal import Layout
from irloom._torch.regions.devices import allocator
from irloom._torch.regions.indexing import extent, is_dense
from irloom._torch.regions.kernels import Kernel, kernel_for
from irloom._torch.regions.loops import Load, Nest
from irloom._torch.regions.scheduling import schedule
from irloom._torch.regions.tensors import Input, Scalar, Source, Spec
from irloom._torch.regions.tracing import Alias, Storage, Trace

_NUMPY_SCALARS = {torch.bool: np.bool_, torch.int64: np.int64, torch.float64: np.float64}


class Plan(NamedTuple):
    run: Callable[..., Any]
    kernels: tuple[Kernel, ...] = ()


def make_plan(trace: Trace, dead: Collection[int], eager: Callable[..., Any]) -> Plan:
    """Compile a trace. The memory of the `dead` arguments may be reused.

    The plan calls `eager` instead if an argument that it writes to turns out to overlap another,
    or to be one that torch refuses to write.
    """
    writer = _Writer(trace, dead, eager)
    exec(compile(writer.source(), "<irloom plan>", "exec"), writer.names)
    return Plan(writer.names.pop("run"), tuple(writer.kernels))


class _Writer:
    def __init__(self, trace: Trace, dead: Collection[int], eager: Callable[..., Any]) -> None:
        self.names: dict[str, Any] = {
            "allocate": allocator(trace.device),
            "eager": eager,
            "in_inference_mode": torch.is_inference_mode_enabled,
            # A tensor on another's memory that autograd does not take for a view of it.
            "reinterpret": guards._reinterpret_tensor,  # type: ignore[attr-defined]
            "touch": torch.autograd.graph.increment_version,
        }
        self.kernels: list[Kernel] = []
        self._trace = trace
        self._parameters = ", ".join(f"a{index}" for index in range(len(trace.inputs)))
        self._returned: defaultdict[Storage, dict[Alias, None]] = defaultdict(dict)
        for alias in trace.outputs:
            self._returned[alias.storage][alias] = None
        self._inputs = {a.storage.input: a.storage for a in trace.inputs if a and a.storage.input}
        self._written = {s.content: source for source, s in self._inputs.items() if s.is_written}
        self._spare = [
            source
            for source, storage in self._inputs.items()
            if source.index in dead and not storage.is_written and storage not in self._returned
        ]
        fresh = [storage.content for storage in self._returned if not storage.input]
        self._nests = schedule([*self._written, *fresh])
        self._tensors: dict[Source | Alias, str] = {
            a: f"a{i}" for i, a in enumerate(trace.inputs) if a
        }
        self._addresses: dict[Source, str] = {source: f"p{source.index}" for source in self._inputs}
        self._lines: list[str] = []

    def source(self) -> str:
        self._lines += (f"p{s.index} = a{s.index}.data_ptr()" for s in self._inputs)
        self._check_writes()
        for index, nest in enumerate(self._nests):
            for write in nest.writes:
                if write.source not in self._addresses:
                    self._place(write.source, index)
            self._launch(nest)
        for content, target in self._written.items():
            if content in self._tensors:
                whole = self._view(f"a{target.index}", content.spec)
                self._lines.append(f"{whole}.copy_({self._tensors[content]})")
            else:
                self._lines.append(f"touch(a{target.index})")
        outputs = "".join(f"{self._output(alias)}, " for alias in self._trace.outputs)
        body = [*self._lines, f"return ({outputs})"]
        return "\n    ".join([f"def run({self._parameters}):", *body])

    def _constant(self, value: object) -> str:
        name = f"c{len(self.names)}"
        self.names[name] = value
        return name

    def _check_writes(self) -> None:
        """Test what no signature shows, such as that two arguments are views of one tensor."""

        def size(source: Input) -> int:
            dtype, shape, layout = source.spec
            return extent(shape, layout.strides) * dtype.itemsize

        for written in self._written.values():
            tests = [f"a{written.index}.is_inference() and not in_inference_mode()"]
            for other in self._inputs:
                if other is not written:
                    distance = f"p{written.index} - p{other.index}"
                    tests.append(f"{-size(written)} < {distance} < {size(other)}")
            self._lines += (f"if {test}: return eager({self._parameters})" for test in tests)

    def _place(self, source: Source, first: int) -> None:
        """Find memory for a tensor that launch number `first` begins to store."""
        target = self._written.get(source)
        if target and self._can_overwrite(target, source, first):
            self._addresses[source] = self._addresses[target]
            return
        number = len(self._trace.inputs) + len(self._addresses)
        tensor, address = f"t{number}", f"p{number}"
        owner = self._sole_owner(source)
        dtype, shape, (_, strides) = owner.spec if owner else source.spec
        self._tensors[owner or source], self._addresses[source] = tensor, address
        if spare := self._take_spare(source, first):
            self._lines.append(f"{tensor} = reinterpret(a{spare.index}, {shape}, {strides}, 0)")
            self._addresses[source] = self._addresses[spare]
        else:
            self._lines.append(f"{tensor} = allocate({shape}, {strides}, {self._constant(dtype)})")
            self._lines.append(f"{address} = {tensor}.data_ptr()")

    def _sole_owner(self, source: Source) -> Alias | None:
        """An output that spans all of `source`, and so can be allocated in its place."""
        for storage, (alias, *others) in self._returned.items():
            if storage.content is source and not (storage.input or others):
                _, shape, (offset, strides) = alias.spec
                if (
                    alias.spec.numel == source.spec.numel
                    and is_dense(shape, strides)
                    and not offset
                ):
                    return alias
        return None

    def _take_spare(self, source: Source, first: int) -> Input | None:
        for spare in self._spare:
            pair = spare.spec, source.spec
            if (
                len({(spec.dtype, spec.numel) for spec in pair}) == 1
                and all(is_dense(spec.shape, spec.layout.strides) for spec in pair)
                and self._can_overwrite(spare, source, first)
            ):
                self._spare.remove(spare)
                return spare
        return None

    def _can_overwrite(self, old: Input, new: Source, first: int) -> bool:
        """Whether from here on, `old` is read only by the very step that stores `new` over it."""
        for nest in self._nests[first:]:
            reads = {load.access for load in nest.loads if load.source is old}
            writes = {write.access for write in nest.writes if write.source is new}
            if reads and not (nest is self._nests[first] and reads <= writes):
                return False
        return True

    def _launch(self, nest: Nest) -> None:
        kernel = kernel_for(nest, self._trace.device)
        operands = [*nest.loads, *nest.writes]
        layout = Layout(nest.loops, tuple(map(_byte_strides, operands)))
        launch = self._constant(kernel._program.bind(layout))
        self.kernels.append(kernel)
        self._lines.append(f"{launch}({', '.join(map(self._operand, operands))})")

    def _operand(self, operand: Load) -> str:
        source, (offset, _) = operand
        if isinstance(source, Scalar):
            return self._constant(_NUMPY_SCALARS[source.spec.dtype](source.value))
        address = self._addresses[source]
        return f"{address} + {offset * source.spec.dtype.itemsize}" if offset else address

    def _output(self, alias: Alias) -> str:
        if alias not in self._tensors:
            storage = alias.storage
            base = f"a{storage.input.index}" if storage.input else self._tensors[storage.content]
            name = f"v{len(self._tensors)}"
            whole = not (storage.input or alias.is_view) and alias.spec == storage.content.spec
            value = base if whole else self._view(base, alias.spec)
            self._lines.append(f"{name} = {value}{'.detach()' * alias.is_detached}")
            self._tensors[alias] = name
        return self._tensors[alias]

    @staticmethod
    def _view(base: str, spec: Spec) -> str:
        offset, strides = spec.layout
        start = f", {base}.storage_offset() + {offset}" if offset else ""
        return f"{base}.as_strided({spec.shape}, {strides}{start})"


def _byte_strides(operand: Load) -> tuple[int, ...] | None:
    if isinstance(operand.source, Scalar):
        return None
    return tuple(stride * operand.source.spec.dtype.itemsize for stride in operand.access.strides)
