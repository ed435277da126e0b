"""The kernels that compute a derivative.

A complex value counts as its two parts. For a gradient, that is torch's convention.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate

from gpu_vectorize._ir import ArrayType, Builder, Copier, Kernel, Op, Type, Value
from gpu_vectorize._ir.parts import join_parts, split_parts
from gpu_vectorize._passes.autodiff.activity import GradientError, active_values
from gpu_vectorize._passes.autodiff.derivative import Derivative, working_type
from gpu_vectorize._passes.autodiff.forward import Forward
from gpu_vectorize._passes.autodiff.reverse import Reverse
from gpu_vectorize._passes.simplify import simplify


def is_continuous(type_: Type) -> bool:
    """Whether values of this type can have a derivative."""
    return type_.kind in ("float", "complex")


def vjp(kernel: Kernel, positions: Sequence[int], results: Sequence[int] | None = None) -> Kernel:
    """The backward kernel. Raises `GradientError` if there is none.

    It takes the kernel's parameters, and then a gradient for each of `results` (by default, every
    float or complex one). It gives the gradient of the parameter at each of `positions`, in that
    parameter's type. A branch that is not taken contributes nothing, not even a NaN.
    """
    problem = _Problem(kernel, positions, results, "backward")
    seeds = dict(zip(problem.output_slots, problem.seeds(problem.outputs), strict=True))
    adjoints = Reverse(problem.builder, problem.real, problem.active).block(
        problem.real, problem.arguments, map(seeds.get, range(len(problem.real.results)))
    )
    return problem.finish(map(adjoints.get, problem.real_inputs), problem.inputs)


def jvp(kernel: Kernel, positions: Sequence[int]) -> Kernel:
    """The forward-mode kernel. Raises `GradientError` if there is none.

    It takes the kernel's parameters, and then a tangent for each of `positions`. It gives the
    tangent of every float or complex result.
    """
    problem = _Problem(kernel, positions, None, "tangent")
    forward = Forward(problem.builder, problem.active)
    forward.tangents.update(zip(problem.real_inputs, problem.seeds(problem.inputs), strict=True))
    forward.block(problem.real, problem.arguments)
    return problem.finish(map(forward.tangents.get, problem.real_outputs), problem.outputs)


class _Problem:
    """A new kernel with the parameters of the old one, and the old one in real numbers."""

    def __init__(
        self, kernel: Kernel, positions: Sequence[int], results: Sequence[int] | None, suffix: str
    ) -> None:
        if results is None:
            results = [i for i, result in enumerate(kernel.results) if is_continuous(result.type)]
        self.inputs = [kernel.arguments[position] for position in positions]
        self.outputs = [kernel.results[position] for position in results]
        _refuse_obstacles(kernel, self.inputs)

        self.real = _in_reals(kernel)
        self.output_slots = _slots(kernel.results, results)
        self.real_inputs = [self.real.arguments[i] for i in _slots(kernel.arguments, positions)]
        self.real_outputs = [self.real.results[i] for i in self.output_slots]
        self.active = active_values(self.real, self.real_inputs, self.real_outputs)

        self.builder = Builder(f"{kernel.name}_{suffix}")
        parameters = [self.builder.parameter(old.declared, old.name) for old in kernel.arguments]
        self.arguments = [part for parameter in parameters for part in _parts(parameter)]

    def seeds(self, values: Sequence[Value]) -> list[Derivative]:
        """Add a parameter for the derivative of each value."""
        parameters = [self.builder.parameter(value.type, f"d_{value.name}") for value in values]
        return [Derivative(part.cast(working_type(part.type))) for part in split_parts(parameters)]

    def finish(self, flows: Iterable[Derivative | None], values: Sequence[Value]) -> Kernel:
        """End the kernel with the derivative of each value."""
        types = [value.type.part for value in values for _ in range(_width(value))]
        parts = [
            flow.resolved().cast(type_) if flow else self.builder.const(0, type_)
            for flow, type_ in zip(flows, types, strict=True)
        ]
        kernel = self.builder.finish(join_parts(parts, [value.type for value in values]))
        return simplify(kernel, keep_slopes=True)


def _refuse_obstacles(kernel: Kernel, inputs: Sequence[Value]) -> None:
    for value in inputs:
        if isinstance(value.declared, ArrayType):
            role = "is excluded" if value.declared.shared else "has core dimensions"
            reason = f"{value.name!r} {role}, and only elementwise arguments get gradients"
            raise GradientError(kernel.name, f"{reason}; detach it if it needs none")
        if not is_continuous(value.type):
            raise GradientError(kernel.name, f"{value.name!r} is neither float nor complex")
    if any(op.opcode == "store" for op in kernel.walk()):
        raise GradientError(kernel.name, "it writes to an array")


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
