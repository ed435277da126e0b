"""The kernels that compute a derivative.

A complex value counts as its two parts. For a gradient, that is torch's convention.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from gpu_vectorize._ir import ArrayType, Builder, Copier, Failure, Kernel, Op, Type, Value, boolean
from gpu_vectorize._ir.parts import join_parts, split_parts
from gpu_vectorize._passes.autodiff.activity import GradientError, active_values
from gpu_vectorize._passes.autodiff.derivative import Derivative, working_type
from gpu_vectorize._passes.autodiff.forward import Forward
from gpu_vectorize._passes.autodiff.reverse import Reverse
from gpu_vectorize._passes.autodiff.shadows import Shadow
from gpu_vectorize._passes.autodiff.tape import Plan, Tape
from gpu_vectorize._passes.dataflow import needed
from gpu_vectorize._passes.simplify import simplify

# Gives the failure by which the array at some place in `Derived.shapes` asks for more room.
Overflow = Callable[[int], Failure]


class Derived(NamedTuple):
    """A derivative's kernel. It takes the old arguments, then the seeds, and then arrays to fill.

    The first of those arrays are the derivatives of arrays, and the others are scratch. For each,
    `shapes` has the position of the old parameter whose shape it has, or None if it is a tape.
    """

    kernel: Kernel
    shapes: Sequence[int | None]


def is_continuous(type_: Type) -> bool:
    """Whether values of this type can have a derivative."""
    return type_.kind in ("float", "complex")


def vjp(kernel: Kernel, positions: Sequence[int], results: Sequence[int] | None = None) -> Kernel:
    """The backward kernel of one that fills no array. Raises `GradientError` if there is none.

    It takes the kernel's parameters, and then a gradient for each of `results` (by default, every
    float or complex one). It gives the gradient of the parameter at each of `positions`, in that
    parameter's type. A branch that is not taken contributes nothing, not even a NaN.
    """
    arity = len(kernel.arguments)
    outputs = _continuous_results(kernel) if results is None else [arity + n for n in results]
    return reverse_mode(kernel, arity, positions, outputs, _no_room).kernel


def jvp(kernel: Kernel, positions: Sequence[int]) -> Kernel:
    """The forward-mode kernel of one that fills no array. Raises `GradientError` if there is none.

    It takes the kernel's parameters, and then a tangent for each of `positions`. It gives the
    tangent of every float or complex result.
    """
    return forward_mode(
        kernel, len(kernel.arguments), positions, _continuous_results(kernel)
    ).kernel


def _continuous_results(kernel: Kernel) -> list[int]:
    results = enumerate(kernel.results, len(kernel.arguments))
    return [position for position, result in results if is_continuous(result.type)]


def _no_room(_: int) -> Failure:
    return Failure(MemoryError, "the tape is full")


def reverse_mode(
    kernel: Kernel, arity: int, inputs: Sequence[int], outputs: Sequence[int], overflow: Overflow
) -> Derived:
    """From a gradient for each of `outputs` to one for each of `inputs`.

    Both are positions among the kernel's operands. Its parameters after the first `arity` are the
    arrays that it fills.
    """
    problem = _Problem(kernel, arity, inputs, outputs)
    plan = Plan(problem.real, problem.active)

    def attempt() -> tuple[Derived, dict[Value, Value]]:
        new = _NewKernel(problem, "backward", problem.outputs, problem.inputs, is_reverse=True)

        def new_stack(type_: Type) -> tuple[Value, Failure]:
            return new.add_array(type_, None), overflow(len(new.shapes) - 1)

        for array, shadow in new.shadows.items():
            shadow.fill(new.array_seeds.get(array))
        tape = Tape(new.builder, new_stack)
        reverse = Reverse(new.builder, problem.real, problem.active, new.shadows, plan, tape)
        seeds = dict(zip(problem.result_slots, new.scalar_seeds, strict=True))
        adjoints = reverse.run(new.arguments, [*map(seeds.get, range(len(problem.real.results)))])
        return new.finish(map(adjoints.get, problem.real_scalars(problem.inputs))), reverse.popped

    derived, popped = attempt()
    if popped:  # the first attempt has taped everything, and shows what is needed
        used = needed(derived.kernel)
        plan.wanted = {old for old, new in popped.items() if new in used}
        derived, _ = attempt()
    return derived._replace(kernel=simplify(derived.kernel, keep_slopes=True))


def forward_mode(
    kernel: Kernel, arity: int, inputs: Sequence[int], outputs: Sequence[int]
) -> Derived:
    """From a tangent for each of `inputs` to one for each of `outputs`; see `reverse_mode`."""
    problem = _Problem(kernel, arity, inputs, outputs)
    new = _NewKernel(problem, "tangent", problem.inputs, problem.outputs, is_reverse=False)
    for shadow in new.shadows.values():
        shadow.fill()
    forward = Forward(new.builder, problem.active, new.shadows | new.array_seeds)
    forward.tangents.update(
        zip(problem.real_scalars(problem.inputs), new.scalar_seeds, strict=True)
    )
    forward.block(problem.real, new.arguments)
    derived = new.finish(map(forward.tangents.get, problem.real_scalars(problem.outputs)))
    return derived._replace(kernel=simplify(derived.kernel, keep_slopes=True))


class _Problem:
    """A kernel, and the same in real numbers. `inputs` and `outputs` are positions of operands."""

    def __init__(
        self, kernel: Kernel, arity: int, inputs: Sequence[int], outputs: Sequence[int]
    ) -> None:
        self.kernel, self.arity, self.inputs, self.outputs = kernel, arity, inputs, outputs
        _refuse_obstacles(kernel, [kernel.operands[n] for n in (*inputs, *outputs)])
        self.real = _in_reals(kernel)
        count = len(kernel.arguments)
        self.result_slots = _slots(kernel.results, [n - count for n in outputs if n >= count])
        self.active = active_values(self.real, self.real_values(inputs), self.real_values(outputs))

    def real_values(self, positions: Sequence[int]) -> list[Value]:
        return [self.real.operands[slot] for slot in _slots(self.kernel.operands, positions)]

    def real_scalars(self, positions: Sequence[int]) -> list[Value]:
        return [value for value in self.real_values(positions) if not value.has_core]


class _NewKernel:
    """The parameters of a derivative, which goes from the `seeded` operands to the `derived` ones.

    `arguments` stand for the real kernel's parameters, and are also the keys of the shadows.
    """

    def __init__(
        self,
        problem: _Problem,
        suffix: str,
        seeded: Sequence[int],
        derived: Sequence[int],
        *,
        is_reverse: bool,
    ) -> None:
        self._operands = operands = problem.kernel.operands
        self._derived, self.builder = derived, Builder(f"{problem.kernel.name}_{suffix}")
        self.shapes: list[int | None] = []
        self.scalar_seeds: list[Derivative] = []
        self.array_seeds: dict[Value, Shadow] = {}
        b, arrays = self.builder, [n for n, x in enumerate(operands) if x.has_core]
        real = dict(zip(arrays, problem.real_values(arrays), strict=True))

        parameters = [b.parameter(old.declared, old.name) for old in operands[: problem.arity]]
        for position in seeded:
            seed = self._parameter(
                operands[position].type, position, f"d_{operands[position].name}"
            )
            if seed.has_core:
                self.array_seeds[real[position]] = Shadow(seed)
            else:
                self.scalar_seeds += (
                    Derivative(x.cast(working_type(x.type))) for x in _parts(seed)
                )

        # Adjoints are sums, so they are held in the working type.
        filled = range(problem.arity, len(problem.kernel.arguments))
        active = [n for n in filled if real[n] in problem.active and n not in derived]
        self.shadows: dict[Value, Shadow] = {}
        for n in *(n for n in derived if n in real), *active:
            type_ = working_type(operands[n].type) if is_reverse else operands[n].type
            self.shadows[real[n]] = Shadow(self.add_array(type_, n))
        for n in filled:
            parameters.append(self.add_array(operands[n].type, n))
            if shadow := self.shadows.get(real[n]):
                self.shadows[real[n]] = shadow._replace(flags=self.add_array(boolean, n))
        self.arguments = [part for parameter in parameters for part in _parts(parameter)]

    def add_array(self, type_: Type, like: int | None) -> Value:
        """An array to fill, with the shape of an old parameter or else as a tape."""
        self.shapes.append(like)
        if like is None:
            return self.builder.parameter(ArrayType(type_, 1, shared=False), "tape")
        return self._parameter(type_, like, self._operands[like].name)

    def _parameter(self, type_: Type, like: int, name: str) -> Value:
        old = self._operands[like].declared
        declared = ArrayType(type_, old.ndim, shared=False) if isinstance(old, ArrayType) else type_
        return self.builder.parameter(declared, name)

    def finish(self, flows: Iterable[Derivative | None]) -> Derived:
        """End the kernel with the derivative of each derived operand that is a number."""
        values = [self._operands[n] for n in self._derived if not self._operands[n].has_core]
        types = [value.type.part for value in values for _ in range(_width(value))]
        parts = [
            flow.resolved().cast(type_) if flow else self.builder.const(0, type_)
            for flow, type_ in zip(flows, types, strict=True)
        ]
        kernel = self.builder.finish(join_parts(parts, [value.type for value in values]))
        return Derived(kernel, self.shapes)


def _refuse_obstacles(kernel: Kernel, differentiated: Sequence[Value]) -> None:
    for value in differentiated:
        if not is_continuous(value.type):
            raise GradientError(kernel.name, f"{value.name!r} is neither float nor complex")
    written = [op.operands[0] for op in kernel.walk() if op.opcode == "store"]
    if any(x.has_core and x.type.kind == "complex" for x in (*differentiated, *written)):
        reason = "gradients do not pass through arrays of complex numbers; use their two parts"
        raise GradientError(kernel.name, reason)


def _in_reals(kernel: Kernel) -> Kernel:
    """The kernel with two parameters or results for each complex one."""
    builder = Builder(kernel.name)
    made_of: dict[Value, Sequence[Value]] = {}

    def pair(parts: Sequence[Value]) -> Value:
        whole = builder.op("complex", *parts)
        made_of[whole] = parts
        return whole

    def rule(_: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.opcode in ("real", "imag") and operands[0] in made_of:
            return [made_of[operands[0]][op.opcode == "imag"]]
        return [pair(operands)] if op.opcode == "complex" else None

    arguments = [
        pair([builder.parameter(old.type.part, old.name) for _ in range(2)])
        if _width(old) == 2
        else builder.parameter(old.declared, old.name)
        for old in kernel.arguments
    ]
    results = Copier(builder, rule).block(kernel, arguments)
    parts = [part for result in results for part in made_of.get(result) or _parts(result)]
    return simplify(builder.finish(parts), keep_slopes=True)


def _width(value: Value) -> int:
    return 2 if isinstance(value.declared, Type) and value.type.kind == "complex" else 1


def _parts(value: Value) -> list[Value]:
    return split_parts([value]) if _width(value) == 2 else [value]


def _slots(values: Sequence[Value], positions: Sequence[int]) -> list[int]:
    """Where the values at these positions stand, once complex ones are split."""
    starts = [0, *accumulate(map(_width, values))]
    return [slot for i in positions for slot in range(starts[i], starts[i + 1])]
