"""From an entry's formula to one kernel for each dtype, and to the kernels of its derivatives."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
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
from kernel_codegen._formulas.reading import ROLES, is_optional, read_formula, report
from kernel_codegen._schema.dispatcher import Variants, derivative_name, formula_variants
from kernel_codegen._schema.entries import Entry
from kernel_codegen._schema.model import TENSOR, Argument, Schema, Type
from kernel_codegen._schema.names import Namer, python_name
from kernel_codegen._schema.problems import Problems

_FLOATS = (ir.f32, ir.f64)
_INTEGRAL = (ir.boolean, ir.u8, ir.i8, ir.i16, ir.i32, ir.i64)
_OPTIONAL = Type("Tensor", ("?",))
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
        """The kernels' parameters: arguments, and then whether each optional tensor is given."""
        read = [a for a in self.variants.functional.arguments if str(a.type) in ROLES]
        return read + [Argument(f"has_{a.name}", Type("bool")) for a in read if is_optional(a)]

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
        order = replace(order, kernels=_kernels(function, order))
    except CompileError as error:
        report(error, entry, problems)
        return None
    line = entry.lines["formula"]
    if not order.kernels:
        remedy = (
            "A formula gives one real number for each result of its schema, all of one type. It "
            "computes in float32, float64 or integers."
        )
        problems.error(line, "bad-formula", "the formula has no C++ form for any dtype", remedy)
        return None
    try:
        return Formula(entry, (order, *_derivatives(order)))
    except GradientError as error:
        remedy = "The operator works, and raises if it is differentiated."
        problems.warning(line, "no-gradient", str(error), remedy)
        return Formula(entry, (order,))


def _kernels(function: Function, order: Order) -> dict[str, ir.Kernel | None]:
    """Raises the first `CompileError` if the formula is valid for no dtype."""
    kernels: dict[str, ir.Kernel | None] = {}
    errors = []
    for type_ in (*_FLOATS, *_INTEGRAL):
        try:
            kernel = _kernel(function, order, type_)
        except CompileError as error:
            errors.append(error)
            continue
        if kernel and type_ in _INTEGRAL and "float32" in kernels and _needs_floats(kernel):
            kernels[type_.dtype.name] = None
        elif kernel and len({x.type for x in kernel.results}) == 1 and can_print(simplify(kernel)):
            kernels[type_.dtype.name] = kernel
    if errors and not kernels:
        raise errors[0]
    return kernels


def _kernel(function: Function, order: Order, type_: ir.Type) -> ir.Kernel | None:
    # Promotion has made sure that a `Scalar` is of no higher category than the tensors.
    scalar = {"float": float, "bool": bool}.get(type_.kind, int)
    kinds = [
        type_ if x.type.base == "Tensor" else Weak(_NUMBERS.get(x.type.base, scalar))
        for x in order.operands
    ]
    translation, count = translate(function, kinds), len(order.variants.functional.returns)
    found = [result.type for result in translation.kernel.results]
    if translation.is_tuple != (count > 1) or len(found) != count or translation.buffers:
        return None
    wanted = [_result_type(each, type_) for each in found]
    kernel = translate(function, kinds, otypes=wanted).kernel if wanted != found else None
    return simplify(kernel or translation.kernel, keep_slopes=True)


def _result_type(found: ir.Type, given: ir.Type) -> ir.Type:
    """A result has the inputs' float type, as in PyTorch, and is of a dtype that PyTorch has."""
    if found.kind == "float":
        return given if given in _FLOATS else ir.f64
    return ir.i64 if found.is_integer and found not in _INTEGRAL else found


def _needs_floats(kernel: ir.Kernel) -> bool:
    """Whether PyTorch would convert integers first. NumPy takes `exp` of a byte in float16."""
    types = (result.type for op in kernel.walk() for result in op.results)
    has_floats = any(result.type.kind == "float" for result in kernel.results)
    return has_floats or any(t.is_narrow_float for t in types)


def _derivatives(order: Order) -> Iterator[Order]:
    floats = {
        name: kernel
        for name, kernel in order.kernels.items()
        if kernel and name.startswith("float") and kernel.results[0].type.kind == "float"
    }
    if not floats:
        return
    schema = order.variants.functional
    tensors = [at for at, argument in enumerate(order.operands) if argument.type.base == "Tensor"]
    count, flags = len(schema.returns), sum(map(is_optional, schema.arguments))
    first = {name: derivatives.backward(kernel, tensors, flags) for name, kernel in floats.items()}
    differentiated = [*range(count), *(count + at for at in tensors)]
    second = {name: derivatives.double_backward(k, differentiated) for name, k in first.items()}

    arguments = [Argument(argument.name, argument.type) for argument in schema.arguments]
    name = Namer(python_name, (argument.name for argument in arguments))
    grads = [Argument(name("grad"), _OPTIONAL if count > 1 else TENSOR) for _ in range(count)]
    seeds = [Argument(name(f"grad_of_{order.operands[at].name}"), TENSOR) for at in tensors]

    def variants(number: int, inputs: list[Argument], outputs: int) -> Variants:
        returns = (Argument("", TENSOR),) * outputs
        return Variants(Schema(derivative_name(schema.name, number), tuple(inputs), returns))

    summary = f"The gradients of {schema.name}."
    yield Order(variants(1, [*grads, *arguments], len(seeds)), first, summary)
    # Few programs run this one, so it is not worth the time that vectorising it takes.
    summary = f"The gradients of the gradients of {schema.name}."
    yield Order(
        variants(2, [*seeds, *grads, *arguments], count + len(seeds)), second, summary, False
    )
