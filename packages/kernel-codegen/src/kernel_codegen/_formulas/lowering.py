"""From an entry's formula to one kernel for each dtype, and to the kernels of its derivatives."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpu_vectorize._internal import (
    CompileError,
    Function,
    GradientError,
    Weak,
    ir,
    simplify,
    translate,
)
from kernel_codegen._formulas import derivatives
from kernel_codegen._formulas.printer import can_print
from kernel_codegen._formulas.reading import ROLES, read_formula, report
from kernel_codegen._schema.dispatcher import Variants, derivative_name, formula_variants
from kernel_codegen._schema.entries import Entry
from kernel_codegen._schema.model import TENSOR, Argument, Schema
from kernel_codegen._schema.names import Namer, python_name
from kernel_codegen._schema.problems import Problems

_FLOATS = (ir.f32, ir.f64)
_INTEGRAL = (ir.boolean, ir.u8, ir.i8, ir.i16, ir.i32, ir.i64)
_NUMBERS = {"float": float, "int": int, "SymInt": int, "bool": bool}


@dataclass(frozen=True)
class Order:
    """The operator for a formula, or for its first or second derivatives.

    `kernels` is keyed by the name of the dtype that all tensor inputs are converted to. None says
    that inputs of that dtype become floats. `summary` is safe in a comment of any language.
    """

    variants: Variants
    kernels: Mapping[str, ir.Kernel | None]
    summary: str
    is_vectorised: bool = True

    @property
    def roles(self) -> list[str]:
        """Each argument's member of `runtime::Role`."""
        return [ROLES.get(str(a.type), "Unused") for a in self.variants.functional.arguments]

    @property
    def operands(self) -> list[Argument]:
        """The arguments that are the kernels' parameters."""
        return [a for a in self.variants.functional.arguments if str(a.type) in ROLES]

    @property
    def results(self) -> dict[str, str | None]:
        """The dtype of each kernel's results."""
        kernels = self.kernels.items()
        return {name: k.results[0].type.dtype.name if k else None for name, k in kernels}


@dataclass(frozen=True)
class Formula:
    """An entry's operator, followed by those of its derivatives if it has any."""

    entry: Entry
    orders: tuple[Order, ...]


def lower(entry: Entry, problems: Problems) -> Formula | None:
    """The formula's kernels, or None if it has mistakes, which are reported."""
    function = read_formula(entry, problems)
    if function is None:
        return None
    text = re.sub(r"[^ -~]|\\", "?", " ".join(str(entry.formula).split()))
    order = Order(formula_variants(entry), {}, f"{entry.name} = {text}")
    try:
        order = replace(order, kernels=_kernels(function, order.operands))
    except CompileError as error:
        report(error, entry, problems)
        return None
    line = entry.lines["formula"]
    if not order.kernels:
        remedy = "A formula gives one real number, and computes in float32, float64 or integers."
        problems.error(line, "bad-formula", "the formula has no C++ form for any dtype", remedy)
        return None
    try:
        return Formula(entry, (order, *_derivatives(order)))
    except GradientError as error:
        remedy = "The operator works, and raises if it is differentiated."
        problems.warning(line, "no-gradient", str(error), remedy)
        return Formula(entry, (order,))


def _kernels(function: Function, operands: Sequence[Argument]) -> dict[str, ir.Kernel | None]:
    """Raises the first `CompileError` if the formula is valid for no dtype."""
    kernels: dict[str, ir.Kernel | None] = {}
    errors = []
    for type_ in (*_FLOATS, *_INTEGRAL):
        try:
            kernel = _kernel(function, operands, type_)
        except CompileError as error:
            errors.append(error)
            continue
        if kernel and type_ in _INTEGRAL and "float32" in kernels and _needs_floats(kernel):
            kernels[type_.dtype.name] = None
        elif kernel and can_print(simplify(kernel)):
            kernels[type_.dtype.name] = kernel
    if errors and not kernels:
        raise errors[0]
    return kernels


def _kernel(function: Function, operands: Sequence[Argument], type_: ir.Type) -> ir.Kernel | None:
    # Promotion has made sure that a `Scalar` is of no higher category than the tensors.
    scalar = {"float": float, "bool": bool}.get(type_.kind, int)
    kinds = [
        type_ if argument.type == TENSOR else Weak(_NUMBERS.get(argument.type.base, scalar))
        for argument in operands
    ]
    translation = translate(function, kinds)
    if translation.is_tuple or len(translation.kernel.results) != 1 or translation.buffers:
        return None
    # The result has the inputs' float type, as in PyTorch, and is of a dtype that PyTorch has.
    found = translation.kernel.results[0].type
    if found.kind == "float":
        wanted = type_ if type_ in _FLOATS else ir.f64
    else:
        wanted = ir.i64 if found.is_integer and found not in _INTEGRAL else found
    kernel = translate(function, kinds, otypes=[wanted]).kernel if wanted != found else None
    return simplify(kernel or translation.kernel, keep_slopes=True)


def _needs_floats(kernel: ir.Kernel) -> bool:
    """Whether PyTorch would convert integers first. NumPy takes `exp` of a byte in float16."""
    types = (result.type for op in kernel.walk() for result in op.results)
    return kernel.results[0].type.kind == "float" or any(t.is_narrow_float for t in types)


def _derivatives(order: Order) -> Iterator[Order]:
    floats = {
        name: kernel
        for name, kernel in order.kernels.items()
        if kernel and name.startswith("float") and kernel.results[0].type.kind == "float"
    }
    if not floats:
        return
    schema = order.variants.functional
    tensors = [at for at, argument in enumerate(order.operands) if argument.type == TENSOR]
    first = {name: derivatives.backward(kernel, tensors) for name, kernel in floats.items()}
    second = {name: derivatives.double_backward(kernel, tensors) for name, kernel in first.items()}

    arguments = [Argument(argument.name, argument.type) for argument in schema.arguments]
    name = Namer(python_name, (argument.name for argument in arguments))
    grad = Argument(name("grad"), TENSOR)
    seeds = [Argument(name(f"grad_of_{order.operands[at].name}"), TENSOR) for at in tensors]

    def variants(number: int, inputs: list[Argument], outputs: int) -> Variants:
        returns = (Argument("", TENSOR),) * outputs
        return Variants(Schema(derivative_name(schema.name, number), tuple(inputs), returns))

    summary = f"The gradients of {schema.name}."
    yield Order(variants(1, [grad, *arguments], len(seeds)), first, summary)
    # Few programs run this one, so it is not worth the time that vectorising it takes.
    summary = f"The gradients of the gradients of {schema.name}."
    yield Order(variants(2, [*seeds, grad, *arguments], 1 + len(seeds)), second, summary, False)
