"""The grammars of symbolic sizes and of guards, which torch evaluates as Python.

Each function parses the file's text and prints the tree again. torch edits the text before it
evaluates it, so it must not see comments, line breaks or unusual quoting.
"""

from __future__ import annotations

import ast
import functools
import re

from fx_analysis._archive.errors import NeedsTrust, quoted
from fx_analysis._archive.text import guard_string

_MOST_CHARACTERS = 100_000
# The product of the exponents around a term. `9 ** 9 ** 9` would never finish.
_MOST_DEGREE = 64

_SYMBOL = re.compile(r"[a-z]{1,3}[0-9]{1,9}")
_DECIMAL = re.compile(r"-?[0-9]{1,30}(\.[0-9]{0,30})?(e[-+]?[0-9]{1,3})?")
_SIZE_CONSTANTS = frozenset({"true", "false", "oo", "int_oo", "nan"})
_SIZE_FUNCTIONS = frozenset(
    """
    Abs Add And Max Min Mul Not Or ceiling floor Piecewise ExprCondPair
    Equality Unequality GreaterThan LessThan StrictGreaterThan StrictLessThan
    CeilDiv CleanDiv FloorDiv FloatTrueDiv IntTrueDiv Mod ModularIndexing PythonMod
    CeilToInt FloorToInt RoundToInt ToFloat TruncToFloat TruncToInt
    FloatPow Identity IsNonOverlappingAndDenseIndicator Where
    """.split()  # noqa: SIM905
)
_MATH = "acos asin atan cos cosh exp log log2 sin sinh sqrt tan tanh".split()  # noqa: SIM905
_SIZE_FUNCTIONS |= {f"OpaqueUnaryFn_{name}" for name in _MATH}

_GUARD_CONSTANTS = frozenset({"inf", "math.inf", "math.nan"})
_GUARD_FUNCTIONS = frozenset(
    {"abs", "max", "min", "round", "torch._sym_sqrt", "torch.sym_float", "torch.sym_int"}
    | {"torch.sym_max", "torch.sym_min", "torch.sym_ite", "torch.sym_not"}
    | {"IsNonOverlappingAndDenseIndicator", "cast_symbool_to_symint_guardless"}
    | {f"math.{name}" for name in (*_MATH, "ceil", "floor", "isnan", "trunc")}
)


@functools.lru_cache(4096)
def size_expression(text: str) -> str:
    """SymPy's `srepr` of a size, such as `Mul(Integer(2), Symbol('s0', integer=True))`."""
    tree = _parse(text, "size")
    _check_size(tree, 1)
    return ast.unparse(tree)


def guard(text: str) -> str:
    """A condition on the inputs, such as `L['x'].size()[0] % 2 == 0`."""
    tree = _parse(text, "guard")
    _check_guard(tree, 1)
    return ast.unparse(tree)


def _parse(text: str, kind: str) -> ast.expr:
    if len(text) > _MOST_CHARACTERS:
        raise NeedsTrust(f"a {kind} has more than {_MOST_CHARACTERS:,} characters")
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise NeedsTrust(f"the {kind} {quoted(text)} is not an expression") from error


def _check_size(node: ast.expr, degree: float) -> None:
    """Strings are allowed only where SymPy keeps them. Its functions evaluate any other."""
    match node:
        case ast.Name(name) if name in _SIZE_CONSTANTS:
            pass
        case ast.UnaryOp(ast.USub(), operand):
            _check_size(operand, degree)
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], assumptions) if (
            _SYMBOL.fullmatch(name) and all(map(_is_option, assumptions))
        ):
            pass
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))], precision) if (
            _DECIMAL.fullmatch(digits) and all(map(_is_option, precision))
        ):
            pass
        case ast.Call(ast.Name("Integer" | "Rational"), numbers, []) if all(
            _number(each) is not None for each in numbers
        ):
            pass
        case ast.Call(
            ast.Name("Pow" | "PowByNatural"), [base, ast.Call(ast.Name("Integer"), [power], [])], []
        ):
            _check_size(base, _raised(degree, power))
        case ast.Call(ast.Name("PowByNatural"), [ast.Call(ast.Name("Integer")), _] as operands, []):
            for operand in operands:  # torch makes a large result infinite
                _check_size(operand, degree)
        case ast.Call(ast.Name(name), operands, []) if name in _SIZE_FUNCTIONS:
            for operand in operands:
                _check_size(operand, degree)
        case _:
            raise NeedsTrust(f"a size has {quoted(ast.unparse(node))}, which is not arithmetic")


def _is_option(option: ast.keyword) -> bool:
    """Such as `positive=True` or `precision=53`."""
    value = _number(option.value)
    return option.arg is not None and value is not None and 0 <= value <= 64


def _check_guard(node: ast.expr, degree: float) -> None:
    operands: list[ast.expr] = []
    match node:
        case ast.BinOp(ast.Constant(2), ast.Pow(), exponent) if _is_of_an_input(exponent):
            pass
        case ast.BinOp(base, ast.Pow(), exponent):
            operands, degree = [base], _raised(degree, exponent)
        case ast.BinOp(left, operator, right) if not isinstance(operator, ast.LShift):
            operands = [left, right]
        case ast.UnaryOp(_, operand):
            operands = [operand]
        case ast.BoolOp(_, values):
            operands = values
        case ast.Compare(left, _, others):
            operands = [left, *others]
        case ast.IfExp(test, body, orelse):
            operands = [test, body, orelse]
        case ast.Call(function, arguments, []) if ast.unparse(function) in _GUARD_FUNCTIONS:
            operands = arguments
        case ast.Constant(int() | float()):
            pass
        case _ if not (_is_of_an_input(node) or ast.unparse(node) in _GUARD_CONSTANTS):
            raise NeedsTrust(f"a guard has {quoted(ast.unparse(node))}, which is not arithmetic")
    for operand in operands:
        _check_guard(operand, degree)


def _is_of_an_input(node: ast.expr) -> bool:
    """Whether this is an input, such as `L['batch']['x']`, or a size or stride of one."""
    match node:
        case ast.Name("L"):
            return True
        case ast.Subscript(owner, ast.Constant(str(key))):
            guard_string(key)
            return _is_of_an_input(owner)
        case ast.Subscript(owner, index) if _number(index) is not None:
            return _is_of_an_input(owner)
        case ast.Call(ast.Attribute(owner, "size" | "stride" | "storage_offset"), [], []):
            return _is_of_an_input(owner)
        case ast.Attribute(owner, "_base"):
            return _is_of_an_input(owner)
    return False


def _raised(degree: float, exponent: ast.expr) -> float:
    power = _number(exponent)
    if power is None or degree * abs(power) > _MOST_DEGREE:
        raise NeedsTrust(f"the exponent {quoted(ast.unparse(exponent))} is not a small number")
    return degree * max(abs(power), 1)


def _number(node: ast.expr) -> float | None:
    """The value of a numeric literal."""
    match node:
        case ast.Constant(int(value) | float(value)):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
            return -value
    return None
