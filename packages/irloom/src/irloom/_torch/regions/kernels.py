"""From a nest's terms to kernel IR, and from there to machine code, once for each distinct kernel.

A kernel depends on formulas and dtypes alone. Shapes and strides reach it as data.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch

from gpu_vectorize._internal import CompiledKernel, ir
from irloom._torch.regions.devices import target_for
from irloom._torch.regions.loops import Load, Nest
from irloom._torch.regions.tensors import Argument, Formula


class Kernel:
    """One compiled kernel, which every region that computes the same thing shares.

    `ops` names the ATen ops that it stands for, in order, and `device` is where it runs.
    """

    def __init__(self, code: ir.Kernel, ops: tuple[str, ...], device: torch.device) -> None:
        self.name, self.ops, self.device = code.name, ops, device
        self._code = code
        self._program: CompiledKernel = target_for(device).compile(code)

    def inspect(self, stage: str = "ir") -> str:
        """The kernel as text: `ir`, `llvm`, and `asm` on the CPU or `ptx` on CUDA."""
        stages = ("ir", "llvm", "asm" if self.device.type == "cpu" else "ptx")
        if stage not in stages:
            raise ValueError(f"stage must be one of {', '.join(stages)}, not {stage!r}")
        return ir.format_kernel(self._code) if stage == "ir" else self._program.inspect(stage)

    def __repr__(self) -> str:
        return f"<Kernel {self.name} on {self.device}>"


# A kernel is entered under its terms, which are quick to compare, and under its text, since terms
# that differ only in a dynamic size give the same IR.
_KERNELS: WeakValueDictionary[Hashable, Kernel] = WeakValueDictionary()


@functools.cache
def kernel_type(dtype: torch.dtype) -> ir.Type | None:
    """The IR's type for a dtype that the fuser handles."""
    type_ = ir.type_named(str(dtype).removeprefix("torch."))
    unsupported = type_ is None or type_.kind == "complex" or type_ in (ir.u16, ir.u32, ir.u64)
    return None if unsupported else type_


def kernel_for(nest: Nest, device: torch.device) -> Kernel:
    """The kernel whose parameters are the nest's loads, and whose results are its writes."""
    terms = tuple(t.source.spec.dtype if isinstance(t, Load) else t for t in nest.terms)
    key = terms, nest.results, device
    kernel = _KERNELS.get(key)
    if kernel is None:
        names = tuple(t.formula.name for t in nest.terms if not isinstance(t, Load))
        code = _lower(nest, "_".join(list(dict.fromkeys(names))[:6]) or "copy")
        text = ir.format_kernel(code), device
        kernel = _KERNELS.get(text) or Kernel(code, names, device)
        _KERNELS[key] = _KERNELS[text] = kernel
    return kernel


def _lower(nest: Nest, name: str) -> ir.Kernel:
    builder = ir.Builder(name)
    values: list[ir.Value] = []
    for term in nest.terms:
        if isinstance(term, Load):
            values.append(builder.parameter(_type(term.source.spec.dtype)))
        else:
            values.append(_emit(builder, term.formula, (values[i] for i in term.operands)))
    return builder.finish(values[position] for position in nest.results)


def _emit(builder: ir.Builder, formula: Formula, operands: Iterator[ir.Value]) -> ir.Value:
    def value(argument: Any) -> Any:
        if not isinstance(argument, Argument):
            return argument
        rounded, widened = _type(argument.rounded), _type(argument.widened)
        number = argument.constant
        if number is None:
            return next(operands).cast(rounded).cast(widened)
        if rounded != widened:
            number = torch.tensor(number, dtype=argument.rounded, device="cpu").item()
        return builder.const(number, widened)

    result = formula.emit(*map(value, formula.arguments))
    picked: ir.Value = result[formula.result] if isinstance(result, tuple) else result
    return picked.cast(_type(formula.dtype))


def _type(dtype: torch.dtype) -> ir.Type:
    type_ = kernel_type(dtype)
    assert type_ is not None
    return type_
