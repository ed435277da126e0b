"""Functions that are given as text. The text is only ever translated, and never run."""

from __future__ import annotations

import ast
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpu_vectorize._python.control.context import Context, Unreachable
from gpu_vectorize._python.control.facts import Facts
from gpu_vectorize._python.errors import CompileError, Place
from gpu_vectorize._python.functions import Definition, Function
from gpu_vectorize._python.library.operations import is_constant
from gpu_vectorize._python.source import (
    FLATTEN,
    TOO_DEEP,
    FunctionNode,
    Syntax,
    compile_quietly,
    parse_quietly,
    split_lines,
)
from gpu_vectorize._python.syntax.expressions import Scope
from gpu_vectorize._python.syntax.frame import Frame
from gpu_vectorize._python.ufuncs import ELEMENTWISE, UFUNCS, Unsupported

MAX_TEXT = 1 << 20

_EXAMPLE = 'Write a `lambda` or a `def`, such as "lambda x: x + 1".'

# What a formula may name. Where NumPy and `math` share a name, NumPy's keeps a float a float.
FORMULA_NAMES: dict[str, Any] = {
    **{name: x for name, x in vars(math).items() if callable(x) and x in ELEMENTWISE},
    **{
        name: x
        for name, x in vars(np).items()
        if callable(x)
        and isinstance(x, np.ufunc | type(np.where))
        and (x in UFUNCS or x in ELEMENTWISE)
    },
    **{name: getattr(math, name) for name in ("pi", "e", "tau", "inf", "nan")},
}


def parse_source(text: str, namespace: Mapping[str, Any] | None = None) -> Function:
    """The last function in some text, which may follow imports, constants and other functions."""
    if not isinstance(text, str):
        raise TypeError(f"expected source text, not {type(text).__name__}")
    lines = split_lines(textwrap.dedent("\n".join(split_lines(text.removeprefix("\ufeff")))))
    tree = _parse("\n".join(lines), "<source>")
    top = _TopLevel("<source>", lines, {"np": np, "numpy": np, "math": math, **(namespace or {})})
    function = None
    for statement in tree.body:
        try:
            function = top.execute(statement) or function
        except RecursionError:
            raise top.frame.error(statement, TOO_DEEP, FLATTEN) from None
    if function is None:
        raise CompileError("this text has no function", _EXAMPLE, Place("<source>", 1, lines[0]))
    return function


def parse_formula(expression: str, parameters: Sequence[str], name: str = "formula") -> Function:
    """A function of these parameters. Its errors give lines and columns within the expression."""
    lines = split_lines(expression.rstrip())
    tree = _parse("(\n" + "\n".join(lines) + "\n)", "<formula>", offset=-1, lines=lines)
    if not any(map(str.strip, lines)) or len(tree.body) != 1:
        raise CompileError("this is not one expression", None, Place("<formula>", 1, lines[0]))
    header = f"lambda {', '.join(parameters)}: ("
    syntax = Syntax("<formula>", 0, (header, *lines, ")"), 0, 1, is_lambda=True)
    _parse(syntax.enclosed("if 1:"), "<formula>", offset=-2, lines=lines)
    return Function(Definition(syntax, {"np": np, "math": math, **FORMULA_NAMES}), name, None)


def _parse(text: str, filename: str, offset: int = 0, lines: Sequence[str] = ()) -> ast.Module:
    if len(text) > MAX_TEXT:
        reason = f"this text is too long: over {MAX_TEXT:,} characters"
        raise CompileError(reason, "Use loops for repeated code.", Place(filename, 1))
    try:
        tree = parse_quietly(text)
        compile_quietly(text)  # the parser alone lets through such things as a stray `break`
    except SyntaxError as error:
        lines = lines or split_lines(text)
        line = min(max((error.lineno or 1) + offset, 1), len(lines))
        raise CompileError(
            error.msg, None, Place(filename, line, lines[line - 1], error.offset or 1)
        ) from None
    except (RecursionError, MemoryError):
        raise CompileError(TOO_DEEP, FLATTEN, Place(filename, 1)) from None
    except ValueError as error:  # a null character or a lone surrogate
        raise CompileError(str(error), None, Place(filename, 1)) from None
    return tree


class _ConstantFrame(Frame):
    def visit_Call(self, node: ast.Call) -> Any:
        """`np.array` of constants gives a real array here, which functions read as a global."""
        if self.operand(node.func) is not np.array:
            return super().visit_Call(node)
        args = self.spread(node.args)
        kwargs: dict[Any, Any] = {each.arg: self.operand(each.value) for each in node.keywords}
        try:
            return np.array(*args, **kwargs)
        except (OverflowError, TypeError, ValueError) as error:
            raise Unsupported(str(error)) from None


class _TopLevel:
    """The statements outside any function. Only constants can be computed there."""

    def __init__(self, filename: str, lines: list[str], namespace: dict[str, Any]) -> None:
        self._filename, self._lines, self._namespace = filename, lines, namespace
        # A `Syntax` expects nodes to count lines from 2, so line 1 is at its index -1.
        whole = Syntax(filename, 2, (*lines[1:], lines[0]), 0, 0, is_lambda=False)
        self.frame = _ConstantFrame(Context("", Facts()), Scope(whole, namespace), ())

    def execute(self, statement: ast.stmt) -> Function | None:
        value = getattr(statement, "value", None)
        if isinstance(statement, ast.FunctionDef):
            if statement.decorator_list:
                raise self.frame.error(
                    statement.decorator_list[0], "text cannot have decorators", "Remove it."
                )
            return self._define(statement, statement.name, ast.get_docstring(statement))
        if isinstance(statement, ast.Expr) and isinstance(value, ast.Lambda):
            return self._define(value, "<lambda>", None)
        if isinstance(statement, ast.Assign) and isinstance(value, ast.Lambda):
            return self._define(value, ast.unparse(statement.targets[0]), None)
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.Import | ast.ImportFrom):
            self.frame.variables = {}
            self._constant(statement)
            self._namespace.update(self.frame.variables)
        elif not (isinstance(value, ast.Constant) and isinstance(value.value, str)):
            raise self.frame.error(
                statement, "this is not a function, a constant or an import", _EXAMPLE
            )
        return None

    def _define(self, node: FunctionNode, name: str, doc: str | None) -> Function:
        given = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        self._namespace[name] = definition = Definition(
            Syntax.of(node, self._filename, self._lines),
            self._namespace,
            tuple(map(self._constant, node.args.defaults)),
            {parameter.arg: self._constant(value) for parameter, value in given if value},
        )
        return Function(definition, name, doc)

    def _constant(self, node: ast.AST) -> Any:
        try:
            value = self.frame.visit(node)
            if all(map(is_constant, [value, *self.frame.variables.values()])):
                return value
        except Unreachable:
            pass
        remedy = "Use numbers and tuples of them, or compute it inside the function."
        raise self.frame.error(node, "this is not a constant", remedy)
