"""SSA values. Python's operators on them emit ops, so that a formula reads as a formula."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from gpu_vectorize._ir.types import ArrayType, Declared, IndexType, PointerType, Type

if TYPE_CHECKING:
    from gpu_vectorize._ir.builder import Builder

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Value | Number"
_INDEXED = (ArrayType, PointerType)


def _operator(opcode: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.builder.op(opcode, self, other)


def _reflected(opcode: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.builder.op(opcode, other, self)


class Value:
    """A block argument or an op's result.

    A Python number beside a value becomes a constant of the value's type. `==` is identity, since
    values are dictionary keys; `eq` and `ne` emit the comparisons.
    """

    __slots__ = ("builder", "constant", "declared", "has_core", "name", "type")
    __array_ufunc__ = None  # so that `np.float64(2) * value` reaches `__rmul__`

    def __init__(self, builder: Builder, declared: Declared, name: str = "") -> None:
        self.builder = builder
        self.declared = declared
        self.type = declared if isinstance(declared, Type) else declared.element
        self.has_core = isinstance(declared, _INDEXED)  # a parameter that the kernel indexes itself
        self.name = name  # a hint for printers, which need not be unique
        self.constant: Number | None = None  # set if a `const` defines this value

    @property
    def is_position(self) -> bool:
        """Whether this is a parameter whose place matters, and not what is stored there."""
        return isinstance(self.declared, IndexType | PointerType)

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.declared}>"

    def __bool__(self) -> bool:
        raise TypeError("a kernel value has no truth while the kernel is being built")

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __and__, __rand__ = _operator("and"), _reflected("and")
    __or__, __ror__ = _operator("or"), _reflected("or")
    __xor__, __rxor__ = _operator("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _operator("shl"), _reflected("shl")
    __rshift__, __rrshift__ = _operator("shr"), _reflected("shr")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Value:
        return self.builder.op("neg", self)

    def __abs__(self) -> Value:
        return self.builder.op("abs", self)

    def __invert__(self) -> Value:
        return self.builder.op("not", self)

    def cast(self, to: Type) -> Value:
        """Convert between real types, as NumPy's `astype` does.

        A float that does not fit an integer type gives what x86 gives: it goes through int32 (or
        int64, for uint32 and wider), where NaN and values out of range become the minimum.
        """
        return self if to == self.type else self.builder.emit("cast", [self], [to])[0]

    def bitcast(self, to: Type) -> Value:
        """Read the same bits as an integer or float type of the same width."""
        return self if to == self.type else self.builder.emit("bitcast", [self], [to])[0]

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Choose by this boolean. At least one of the choices is a value."""
        choices = self.builder.alike(if_true, if_false)
        return self.builder.emit("select", [self, *choices], [choices[0].type])[0]
