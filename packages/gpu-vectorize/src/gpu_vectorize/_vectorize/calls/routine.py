"""A kernel that can be called on whole arrays, and the plans of its calls."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from gpu_vectorize._ir import ArrayType, Failure, Kernel, Type, Value, format_kernel
from gpu_vectorize._passes.bounds import remove_proven_checks
from gpu_vectorize._passes.overflow import has_exact_ops
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._python.errors import Outgrown
from gpu_vectorize._tensor.ir.launches import CodeCache, CompiledKernel, Launch, Target
from gpu_vectorize._tensor.ir.layout import CoreDims, Layout, broadcast_strides
from gpu_vectorize._tensor.ir.sizes import Ints
from gpu_vectorize._tensor.ir.strides import broadcast_shapes, overlaps_itself
from gpu_vectorize._vectorize.calls.geometry import (
    Geometry,
    dense,
    ufunc_order,
)
from gpu_vectorize._vectorize.calls.memo import Memo
from gpu_vectorize._vectorize.calls.signature import Dims, check_sizes
from gpu_vectorize._vectorize.calls.transforms import cast_results, cast_stores, mask

if TYPE_CHECKING:
    from gpu_vectorize._passes.autodiff import Derived
    from gpu_vectorize._python.control.buffers import Buffer
    from gpu_vectorize._vectorize.calls.raised import Raiser

_MOST_PLANS = 256
_FEWEST_LENGTH_BITS = 12
Geometries = tuple[Geometry | None, ...]


class OutputBuffer(NamedTuple):
    """An array that a launch fills. One with a `buffer` has core dimensions, named by `dims`."""

    type: Type
    buffer: Buffer | None = None
    dims: Dims = ()


class CallPlan(NamedTuple):
    """A launch. It takes the arguments, and then the buffers in `Routine.launch_order`."""

    launch: Launch
    output_buffers: tuple[Geometry, ...]
    outgrown: tuple[str, ...]  # an axis of a buffer, for each time that it has proved too short


@dataclass(frozen=True, eq=False)
class Routine:
    """A function compiled for one set of argument types.

    The kernel takes the arguments and then the buffers. `dims` has an entry per argument.
    `output_buffers` are the outputs and then the scratch buffers. If it `draws` random numbers,
    the function's own arguments are followed by its `Streams`.
    """

    kernel: Kernel
    dims: tuple[Dims, ...]
    output_buffers: tuple[OutputBuffer, ...]
    output_count: int
    is_tuple: bool
    is_current: Callable[[], bool]
    cache: CodeCache
    draws: bool = False
    serial: int = field(default_factory=itertools.count().__next__, init=False)
    _derived: dict[Hashable, Routine] = field(default_factory=dict, init=False)
    _programs: dict[tuple[int, Kernel], _Programs] = field(default_factory=dict, init=False)
    _lowered: dict[int | str, Kernel] = field(default_factory=dict, init=False)
    _plans: Memo[CallPlan] = field(default_factory=lambda: Memo(_MOST_PLANS), init=False)

    @property
    def parameters(self) -> Sequence[Value]:
        return self.kernel.arguments[: len(self.dims)]

    @property
    def outputs(self) -> tuple[OutputBuffer, ...]:
        return self.output_buffers[: self.output_count]

    @functools.cached_property
    def launch_order(self) -> Ints:
        """The positions of `output_buffers` as a launch takes them: buffers, then results."""
        buffers = self.output_buffers
        return tuple(sorted(range(len(buffers)), key=lambda n: buffers[n].buffer is None))

    @functools.cached_property
    def can_outgrow(self) -> bool:
        """Whether a launch may raise `Outgrown`, and have to be repeated with more memory."""
        return any(each.buffer and each.buffer.growing_axes for each in self.output_buffers)

    def casting(self, types: tuple[Type, ...]) -> Routine:
        """This routine with outputs of other types."""

        def make() -> Routine:
            pairs = list(zip(self.outputs, types, strict=True))
            kernel = cast_results(self.kernel, [to for output, to in pairs if not output.buffer])
            outputs = [output._replace(type=to) for output, to in pairs]
            scratch = list(self.output_buffers[len(types) :])
            filled = [(output, to) for output, to in pairs if output.buffer]
            for position, (output, to) in enumerate(filled, len(self.dims)):
                if output.type != to:
                    count, kernel = len(kernel.arguments), cast_stores(kernel, position, to)
                    if len(kernel.arguments) > count:
                        scratch.append(output._replace(dims=()))
            return replace(self, kernel=kernel, output_buffers=(*outputs, *scratch))

        return self._derive(("casting", types), make)

    def masked(self, keeps: tuple[bool, ...]) -> Routine:
        """This routine with more arguments: a mask, and each output that `keeps` its old value."""

        def make() -> Routine:
            if any(output.buffer for output in self.outputs):
                raise TypeError("where= cannot be used when an output has core dimensions")
            kernel = mask(self.kernel, len(self.dims), keeps)
            return replace(self, kernel=kernel, dims=self.dims + ((),) * (1 + sum(keeps)))

        return self._derive(("masked", keeps), make)

    def backward(self, positions: Ints, outputs: Ints) -> Routine:
        """From the arguments and these outputs' gradients, to the gradients at `positions`."""

        def make() -> Routine:
            from gpu_vectorize._passes.autodiff import reverse_mode
            from gpu_vectorize._python.control.buffers import growth_label

            def overflow(place: int) -> Failure:
                return Failure(Outgrown, growth_label(self._next_serial + place, 0))

            seeded = [self._operand_of(n) for n in outputs]
            derived = reverse_mode(self.kernel, len(self.dims), positions, seeded, overflow)
            return self._derivative(derived, positions)

        return self._derive(("backward", positions, outputs), make)

    def tangent(self, positions: Ints) -> Routine:
        """From the arguments and the tangents at `positions`, to each inexact output's tangent."""

        def make() -> Routine:
            from gpu_vectorize._passes.autodiff import forward_mode, is_continuous

            outputs = [
                self._operand_of(n) for n, x in enumerate(self.outputs) if is_continuous(x.type)
            ]
            derived = forward_mode(self.kernel, len(self.dims), positions, outputs)
            return self._derivative(derived, outputs)

        return self._derive(("tangent", positions), make)

    def plan(self, target: Target, arguments: Geometries, outs: Geometries) -> CallPlan:
        """Plan a call. None stands for an argument passed by value, or an output to allocate."""
        key = id(target), arguments, outs  # a target is slow to hash, and `_programs` holds it
        return self._plans.get(key) or self.replan(target, arguments, outs, ())

    def replan(
        self, target: Target, arguments: Geometries, outs: Geometries, outgrown: tuple[str, ...]
    ) -> CallPlan:
        """Plan a call anew, with more room along the axes that it has `outgrown`."""
        key = id(target), arguments, outs
        return self._plans.keep(key, self._plan(target, arguments, outs, outgrown))

    def shapes(
        self, arguments: Geometries, outs: Geometries = (), outgrown: Sequence[str] = ()
    ) -> tuple[Ints, list[Ints]]:
        """The shape that a call runs over, and the shape of each output buffer."""
        split = list(map(_split, self.parameters, arguments))
        cores = [core.shape for _, core in split]
        own = [
            output_buffer.buffer.shape(cores, outgrown) if output_buffer.buffer else ()
            for output_buffer in self.output_buffers
        ]
        labelled = [
            *zip((f"argument {p.name!r}" for p in self.parameters), self.dims, cores, strict=True),
            *(
                ("the result", p.dims, core)
                for p, core in zip(self.output_buffers, own, strict=True)
            ),
        ]
        check_sizes([entry for entry in labelled if entry[1]])
        loops = [loop.shape for loop, _ in split]
        given = [(out.shape, core) for out, core in zip(outs, own, strict=False) if out]
        loops += [shape[: len(shape) - len(core)] for shape, core in given]
        loop = broadcast_shapes(*loops)
        for shape, core in given:
            if shape != loop + core:
                raise ValueError(f"out has shape {shape}, but the result has shape {loop + core}")
        return loop, [loop + core for core in own]

    def order(self, arguments: Geometries, outs: Geometries, ndim: int) -> Ints:
        """The order in memory of the axes of a new output."""
        pairs = zip(self.parameters, arguments, strict=True)
        loops = [_split(x, geometry)[0] for x, geometry in pairs if not x.is_position]
        loops += [Geometry(out.shape[:ndim], out.strides[:ndim]) for out in outs if out]
        return ufunc_order([broadcast_strides(*loop, ndim) for loop in loops], ndim)

    def _operand_of(self, output: int) -> int:
        """The position of an output buffer among the kernel's operands."""
        return len(self.dims) + self.launch_order.index(output)

    @property
    def _next_serial(self) -> int:
        return 1 + max((x.buffer.serial for x in self.output_buffers if x.buffer), default=0)

    def _derivative(self, derived: Derived, operands: Sequence[int]) -> Routine:
        """The routine whose outputs are the derivatives of these operands."""
        from gpu_vectorize._python.control.buffers import buffer_like_argument, tape_buffer

        kernel, arity = derived.kernel, len(derived.kernel.arguments) - len(derived.shapes)
        arrays = []
        for place, (like, x) in enumerate(
            zip(derived.shapes, kernel.arguments[arity:], strict=True)
        ):
            buffer: Buffer | None
            if like is None:
                buffer = tape_buffer(x, self._next_serial + place)
            elif like < len(self.dims):
                buffer = buffer_like_argument(x, like, self._next_serial + place)
            else:
                buffer = self.output_buffers[self.launch_order[like - len(self.dims)]].buffer
            arrays.append(OutputBuffer(x.type, buffer))
        filled, results = iter(arrays), (OutputBuffer(x.type) for x in kernel.results)
        outputs = [next(filled if self.kernel.operands[n].has_core else results) for n in operands]
        dims = self.dims + ((),) * (arity - len(self.dims))
        buffers = (*outputs, *filled)
        return Routine(kernel, dims, buffers, len(outputs), True, self.is_current, self.cache)

    def _derive(self, key: Hashable, make: Callable[[], Routine]) -> Routine:
        """A routine that is made from this one once, and then lives as long as it."""
        return self._derived.get(key) or self._derived.setdefault(key, make())

    @functools.cached_property
    def _has_exact_ops(self) -> bool:
        return has_exact_ops(self.kernel)

    def _kernel_for(self, longest: int) -> Kernel:
        """The kernel without the checks for overflow that arrays of this length cannot fail.

        Lengths go by powers of two, and those that leave the same checks share one kernel.
        """
        if not self._has_exact_ops:
            return self.kernel
        bits = max(longest.bit_length(), _FEWEST_LENGTH_BITS)
        if bits not in self._lowered:
            kernel = simplify(self.kernel, longest=1 << bits)
            self._lowered[bits] = self._lowered.setdefault(format_kernel(kernel), kernel)
        return self._lowered[bits]

    def explain(self, target: Target, arguments: Geometries) -> list[str]:
        """For the user: how a call will run, and then the reasons."""
        layout = self._layout(arguments, (), ())[0]
        programs = self._programs_for(target, layout)
        if not any(self.dims):
            return programs.direct.explain(layout)
        if programs.raiser.preview(layout)[1]:
            return ["a tensor program, in SIMD along or across the rows"]
        way, *reasons = programs.direct.explain(layout)
        return [way, f"not a tensor program, since {programs.raiser.obstacle(layout)}", *reasons]

    def inspect(self, target: Target, arguments: Geometries, stage: str) -> str:
        """The code of the kernel as it stands, for a call with these arguments."""
        layout = self._layout(arguments, (), ())[0]
        return self._programs_for(target, layout).direct.inspect(stage, layout)

    def _programs_for(self, target: Target, layout: Layout) -> _Programs:
        kernel = self._kernel_for(max((n for core in layout.cores for n in core.shape), default=0))
        if (id(target), kernel) not in self._programs:
            self._programs[id(target), kernel] = _Programs(self, kernel, target)
        return self._programs[id(target), kernel]

    def _plan(
        self, target: Target, arguments: Geometries, outs: Geometries, outgrown: tuple[str, ...]
    ) -> CallPlan:
        layout, output_buffers = self._layout(arguments, outs, outgrown)
        programs, launch = self._programs_for(target, layout), None
        # One launch may write an element over an argument's, and several may not.
        elements = (g for g, x in zip(arguments, self.parameters, strict=True) if not x.has_core)
        if any(self.dims) and not (any(outs) and any(elements)):
            launch = programs.raiser.find(layout)
        if launch or not target.is_gpu:
            output_buffers[self.output_count :] = [Geometry((0,), (0,))] * len(layout.scratch)
        return CallPlan(launch or programs.direct.bind(layout), tuple(output_buffers), outgrown)

    def _layout(
        self, arguments: Geometries, outs: Geometries, outgrown: tuple[str, ...]
    ) -> tuple[Layout, list[Geometry]]:
        """That of a launch, and of each output buffer."""
        loop, shapes = self.shapes(arguments, outs, outgrown)
        order = self.order(arguments, outs, len(loop))
        output_buffers = [
            dense(shape, order, output_buffer.type.itemsize)
            for output_buffer, shape in zip(self.output_buffers, shapes, strict=True)
        ]
        for position, out in enumerate(outs):
            itemsize = self.output_buffers[position].type.itemsize
            if out and 0 not in out.shape and overlaps_itself(*out, itemsize):
                raise ValueError("elements of out share memory, as in a broadcast array; copy it")
            output_buffers[position] = out or output_buffers[position]

        strides, cores = [], []
        geometries = [*arguments, *(output_buffers[position] for position in self.launch_order)]
        for operand, geometry in zip(self.kernel.operands, geometries, strict=True):
            outer, core = _split(operand, geometry)
            strides.append(broadcast_strides(*outer, len(loop)) if geometry else None)
            if isinstance(operand.declared, ArrayType):
                cores.append(CoreDims(*core))
        operands = dict(zip(self.launch_order, itertools.count(len(arguments)), strict=False))
        given = {position for position, out in enumerate(outs) if out}
        spare = range(self.output_count, len(output_buffers))
        layout = Layout(
            loop,
            tuple(strides),
            tuple(cores),
            undefined=tuple(operands[n] for n in range(self.output_count) if n not in given),
            scratch=tuple(operands[n] for n in spare),
        )
        return layout, output_buffers


class _Programs:
    """The two ways to run a routine on one target. Each is prepared when it is first needed."""

    def __init__(self, routine: Routine, kernel: Kernel, target: Target) -> None:
        self._kernel = remove_proven_checks(kernel)
        self._arity, self._cache = len(routine.dims), routine.cache
        self._target = target

    @functools.cached_property
    def direct(self) -> CompiledKernel:
        return self._target.compile(self._kernel, self._cache)

    @functools.cached_property
    def raiser(self) -> Raiser:
        # The tensor layer is slow to import, and most functions never need it.
        from gpu_vectorize._vectorize.calls.raised import Raiser

        return Raiser(self._kernel, self._arity, self._target, self._cache)


def _split(operand: Value, geometry: Geometry | None) -> tuple[Geometry, Geometry]:
    """The axes of an operand that the launch runs over, and those that the kernel indexes."""
    shape, strides = geometry or ((), ())
    ndim = operand.declared.ndim if isinstance(operand.declared, ArrayType) else 0
    cut = len(shape) - ndim
    return Geometry(shape[:cut], strides[:cut]), Geometry(shape[cut:], strides[cut:])
