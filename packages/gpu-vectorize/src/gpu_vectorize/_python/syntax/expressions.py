"""Translating expressions. Each kind of node has a method that is named after it."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

from gpu_vectorize._ir import Type
from gpu_vectorize._python import library
from gpu_vectorize._python.arrays.indexing import subscript
from gpu_vectorize._python.arrays.lists import is_list, new_list
from gpu_vectorize._python.arrays.sequences import Slice, unpacked
from gpu_vectorize._python.arrays.temporaries import made_at, settled
from gpu_vectorize._python.control.branches import (
    RESULT,
    ExitKind,
    Flow,
    Variables,
    branch,
    leave,
    resume,
    variables_after,
)
from gpu_vectorize._python.control.context import Context, Flag
from gpu_vectorize._python.control.guards import ABSENT, same
from gpu_vectorize._python.control.loops import Uncarried
from gpu_vectorize._python.control.values import (
    Missing,
    definite,
    flag_of,
    is_none,
    options_of,
    present,
    python_bool,
)
from gpu_vectorize._python.errors import CompileError
from gpu_vectorize._python.library import operations
from gpu_vectorize._python.library.attributes import attribute
from gpu_vectorize._python.library.reductions import matmul
from gpu_vectorize._python.numba.stencils import Window
from gpu_vectorize._python.source import Syntax
from gpu_vectorize._python.ufuncs import Scalar, Unsupported, Weak, is_numeric, kind_of
from graph_protocol._support import did_you_mean

# One test of a chain, and what to do if it is the first that holds.
Arm: TypeAlias = tuple[Callable[[], Flag], Callable[[], Flow]]

# A chain of tests nests this deep, and then starts again at the depth where it began.
_GROUP = 6

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.LShift: "left_shift",
    ast.RShift: "right_shift",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.UAdd: "positive",
    ast.USub: "negative",
    ast.Invert: "invert",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}

# For each kind of node that kernels lack: what to call it, and what to write instead.
_REFUSED = {
    "Dict": ("dictionaries", "Use a tuple, or a global dictionary with constant keys."),
    "DictComp": ("dictionaries", "Use a tuple."),
    "SetComp": ("sets", "Use a tuple."),
    "JoinedStr": ("strings", "Return numbers, and format them outside the kernel."),
    "Yield": ("`yield`", "Return a tuple, or fill an array and give a `signature`."),
    "YieldFrom": ("`yield`", "Return a tuple, or fill an array and give a `signature`."),
    "Try": ("`try`", "Test for the case with `if`. Arithmetic gives inf or NaN, and never raises."),
    "Match": ("`match`", "Use `if` and `elif`."),
    "ClassDef": ("classes", "Use tuples and functions."),
    "Delete": ("`del`", "Remove the statement."),
    "Nonlocal": ("`nonlocal`", "Return the new value instead."),
}


@dataclass
class Scope:
    """Where the names of a function come from, if they are not its own."""

    syntax: Syntax
    namespace: Mapping[str, Any]
    cells: Mapping[str, Any] = field(default_factory=dict)
    parent: Expressions | None = None
    declared: Mapping[str, Type] = field(default_factory=dict)  # numba's `locals`


class Expressions(ABC):
    """One call of a function. `variables` are those at the point being translated."""

    def __init__(self, context: Context, scope: Scope, own: Collection[str]) -> None:
        self.context, self.scope, self.own = context, scope, own
        self.variables: Variables = {}
        self.finished = False

    @abstractmethod
    def bind(self, target: ast.expr, value: Any) -> None:
        """Assign a value to a target."""

    def visit(self, node: ast.AST) -> Any:
        """Translate a node, and give any error its place."""
        try:
            self.context.spend(1)
            return getattr(self, f"visit_{type(node).__name__}", self._refuse)(node)
        except Unsupported as error:
            raise self.error(node, error.reason, error.remedy) from None

    def error(self, node: ast.AST, reason: str, remedy: str | None = None) -> CompileError:
        return CompileError(reason, remedy, self.scope.syntax.place(node))

    def _refuse(self, node: ast.AST) -> NoReturn:
        what, remedy = _REFUSED.get(type(node).__name__, ("this syntax", None))
        raise Unsupported(f"kernels do not support {what}", remedy)

    def evaluate(self, node: ast.expr) -> Any:
        """The value of an expression, which may be a `Choice`."""
        return self.made_by(node, self.visit(node))

    def made_by(self, node: ast.AST, result: Any) -> Any:
        return self.placed(node, made_at, result, (self.context.site, node))

    def operand(self, node: ast.expr) -> Any:
        """The value of an expression that is about to be used."""
        return self.placed(node, definite, self.evaluate(node))

    def owner(self, node: ast.expr) -> Any:
        """As `operand`, for a use that may write into the value or take a view of it."""
        return self.placed(
            node, functools.partial(definite, by_reference=True), self.evaluate(node)
        )

    def placed(self, node: ast.AST, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function on the context, and blame a node if it refuses."""
        try:
            return function(self.context, *arguments)
        except Unsupported as error:
            raise self.error(node, error.reason, error.remedy) from None

    def test(self, node: ast.expr) -> Flag:
        """The truth of an expression. Unlike its value, this needs no common type."""
        if isinstance(node, ast.BoolOp):
            parts = [lambda part=part: python_bool(self.test(part)) for part in node.values]
            return flag_of(self.context, self._short_circuit(parts, isinstance(node.op, ast.Or)))
        flag: Flag = self.placed(node, flag_of, self.evaluate(node))
        return flag

    def starting(self, variables: Variables, run: Callable[..., Flow], *arguments: Any) -> Flow:
        self.variables = variables
        return run(*arguments)

    def chain(self, arms: Sequence[Arm], otherwise: Callable[[], Flow]) -> Flow:
        """`if`, any number of `elif`, and `else`."""

        def group(start: int) -> Flow:
            if start == len(arms):
                return otherwise()
            test, run = arms[start]
            condition, before = test(), self.variables
            if (start + 1) % _GROUP or start + 1 == len(arms):
                rest = functools.partial(group, start + 1)
            else:
                rest = functools.partial(leave, ExitKind.UNMATCHED, before)
            return branch(
                self.context,
                condition,
                lambda: self.starting(dict(before), run),
                lambda: self.starting(before, rest),
            )

        flow = group(0)
        for start in range(_GROUP, len(arms), _GROUP):
            go_on = functools.partial(lambda n, known: self.starting(known, group, n), start)
            flow = resume(self.context, flow, ExitKind.UNMATCHED, go_on)
        return flow

    def _first_of(
        self, arms: Sequence[tuple[Callable[[], Flag], Callable[[], Any]]], last: Callable[[], Any]
    ) -> Any:
        """`chain` for expressions."""

        def giving(compute: Callable[[], Any]) -> Callable[[], Flow]:
            def run() -> Flow:
                value = compute()
                return leave(ExitKind.NEXT, self.variables | {RESULT: value})

            return run

        flow = self.chain([(test, giving(compute)) for test, compute in arms], giving(last))
        self.variables = variables_after(flow)
        return self.variables.pop(RESULT)

    def _short_circuit(self, parts: Sequence[Callable[[], Any]], stop_at: bool) -> Any:
        latest: list[Any] = []

        def stops(part: Callable[[], Any]) -> Flag:
            latest.append(part())
            flag = flag_of(self.context, latest[-1])
            return flag if stop_at else self.context.negate(flag)

        arms = [(functools.partial(stops, part), lambda: latest[-1]) for part in parts[:-1]]
        return self._first_of(arms, parts[-1]) if arms else parts[-1]()

    def lookup(self, name: str) -> Any:
        context, scope = self.context, self.scope
        if name in self.own:
            value = self.variables.get(name, Missing.unbound(name))
            if self.finished:
                reason = f"`{name}` belongs to a call that has already returned"
                raise Unsupported(reason, "Make the closure outside the kernel.")
            for _, option in options_of(value):
                if isinstance(option, Uncarried):
                    raise option.refuse(context, name)
            return present(context, value)
        if scope.parent:
            return scope.parent.lookup(name)
        if name in scope.cells:
            value = context.guards.attribute(scope.cells[name], "cell_contents")
        elif (value := context.guards.item(scope.namespace, name)) is ABSENT:
            value = context.guards.item(vars(builtins), name)
        if value is ABSENT:
            known = [*self.own, *scope.namespace, *scope.cells]
            raise Unsupported(f"`{name}` is not defined{did_you_mean(name, known)}")
        return library.adopt(context, value)

    def spread(self, nodes: Sequence[ast.expr]) -> list[Any]:
        """The values of items or arguments, some of which may be starred."""
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self.placed(node, unpacked, self.operand(node.value))
            else:
                values.append(self.evaluate(node))
        return values

    def binary(self, op: ast.AST, left: Any, right: Any) -> Any:
        if isinstance(op, ast.MatMult):
            return matmul(self.context, left, right)
        return operations.operator(self.context, OPERATORS[type(op)], left, right)

    def arithmetic(self, node: ast.BinOp | ast.AugAssign, left: Any, right: Any) -> Any:
        """`binary`, or the joining or repeating of lists."""
        is_joined = isinstance(node.op, ast.Add) and is_list(left) and is_list(right)
        if is_joined or (isinstance(node.op, ast.Mult) and is_list(left) != is_list(right)):
            items, other = (left, right) if is_list(left) else (right, left)
            with self.context.within(node):
                if is_joined:
                    return new_list(self.context, left, right)
                if is_numeric(other):
                    return new_list(self.context, items, copies=other)
        return self.binary(node.op, left, right)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        return self.lookup(node.id)

    def visit_Tuple(self, node: ast.Tuple | ast.Set) -> Any:
        return tuple(self.spread(node.elts))

    visit_Set = visit_Tuple

    def visit_List(self, node: ast.List) -> Any:
        items = tuple(self.spread(node.elts))
        with self.context.within(node):
            return new_list(self.context, items)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        value = settled(self.context, self.evaluate(node.value))
        self.bind(node.target, value)
        return value

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return attribute(self.context, self.owner(node.value), node.attr)

    def visit_Slice(self, node: ast.Slice) -> Any:
        return Slice(*(end and self.operand(end) for end in (node.lower, node.upper, node.step)))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.owner(node.value), self.operand(node.slice)
        with self.context.within(node) if is_list(owner) else contextlib.nullcontext():
            return self.item(owner, key)

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Window):
            return owner.item(self.context, key)
        if not isinstance(owner, Mapping):
            return subscript(self.context, owner, key)
        if not operations.is_constant(key):
            raise Unsupported("a dictionary's key must be a constant", "Use a tuple or an array.")
        value = self.context.guards.item(owner, key)
        self.context.require(value is not ABSENT, KeyError, repr(key))
        return library.adopt(self.context, value)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return python_bool(self.context.negate(self.test(node.operand)))
        return operations.operator(
            self.context, OPERATORS[type(node.op)], self.operand(node.operand)
        )

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        spine = [node]  # a long sum leans left, and would overflow the stack
        while isinstance(spine[-1].left, ast.BinOp):
            spine.append(spine[-1].left)
        value = self.operand(spine[-1].left)
        for step in reversed(spine):
            right = self.operand(step.right)
            value = self.placed(step, lambda _, *both: self.arithmetic(*both), step, value, right)
            value = self.made_by(step, value)
        return value

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        parts = [functools.partial(self.evaluate, part) for part in node.values]
        return self._short_circuit(parts, isinstance(node.op, ast.Or))

    def visit_IfExp(self, node: ast.expr) -> Any:
        arms = []
        while isinstance(node, ast.IfExp):
            arms.append(
                (
                    functools.partial(self.test, node.test),
                    functools.partial(self.evaluate, node.body),
                )
            )
            node = node.orelse
        return self._first_of(arms, functools.partial(self.evaluate, node))

    def visit_Compare(self, node: ast.Compare) -> Any:
        operands = [self.evaluate(node.left)]

        def link(op: ast.cmpop, right: ast.expr) -> Any:
            operands.append(self.evaluate(right))
            with self.context.within(right):
                return self.made_by(node, self._compare(op, *operands[-2:]))

        if len(node.ops) > _GROUP:  # an operand would be out of scope in the next group
            raise Unsupported("this chain of comparisons is too long", "Split it with `and`.")
        pairs = zip(node.ops, node.comparators, strict=True)
        return self._short_circuit([functools.partial(link, *pair) for pair in pairs], False)

    def _compare(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        context = self.context
        if isinstance(op, ast.Is | ast.IsNot):
            flag = self._identical(left, right)
        elif isinstance(op, ast.In | ast.NotIn):
            flag = operations.contains(context, *definite(context, (right, left)))
        else:
            return self.binary(op, *definite(context, (left, right)))
        return python_bool(context.negate(flag) if isinstance(op, ast.IsNot | ast.NotIn) else flag)

    def _identical(self, left: Any, right: Any) -> Flag:
        if left is None or right is None:
            return is_none(self.context, right if left is None else left)
        if operations.is_constant(left) and operations.is_constant(right):
            return same(left, right)
        if isinstance(left, Scalar) and kind_of(left) == Weak(bool) and isinstance(right, bool):
            return left.value if right else ~left.value
        raise Unsupported("`is` can only test for None here", "Use `==`.")
