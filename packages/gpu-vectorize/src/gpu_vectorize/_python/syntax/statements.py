"""Translating statements. Each gives the `Flow` after it, or None if it simply goes on."""

from __future__ import annotations

import ast
import functools
import importlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_vectorize._ir import Type, Value
from gpu_vectorize._python.arrays.array import Array, as_array, assign, checked
from gpu_vectorize._python.arrays.carried import loop
from gpu_vectorize._python.arrays.constructors import astype, type_of
from gpu_vectorize._python.arrays.indexing import store
from gpu_vectorize._python.arrays.lists import List, append, is_list, repeat_in_place
from gpu_vectorize._python.arrays.sequences import items_of, iterate, reduce_items, unpacked
from gpu_vectorize._python.arrays.temporaries import settled
from gpu_vectorize._python.arrays.zero_dimensional import note_name, sites_of
from gpu_vectorize._python.control.branches import (
    RESULT,
    ExitKind,
    Flow,
    Variables,
    leave,
    redirect,
    resume,
)
from gpu_vectorize._python.control.context import Flag, Unreachable
from gpu_vectorize._python.control.values import Choice, ListDisplay, definite
from gpu_vectorize._python.errors import library_of
from gpu_vectorize._python.library.attributes import attribute
from gpu_vectorize._python.source import bound_names
from gpu_vectorize._python.syntax.expressions import Arm, Expressions
from gpu_vectorize._python.ufuncs import Unsupported, convert, describe, is_numeric

_KNOWN_MODULES = (
    *("cmath", "math", "operator", "random"),
    *("numba", "numpy.linalg", "numpy.random", "scipy", "scipy.special"),
)


class Statements(Expressions):
    def block(self, statements: Sequence[ast.stmt]) -> Flow:
        remaining = iter(statements)
        ended = False

        def run_to_jump(variables: Variables) -> Flow:
            nonlocal ended
            self.variables = variables
            for statement in remaining:
                self.note_line(statement)
                flow: Flow | None = self.visit(statement)
                if flow is not None and flow.keys() != {ExitKind.NEXT}:
                    ended = statement is statements[-1]
                    return flow
                self.variables = flow[ExitKind.NEXT].variables if flow else self.variables
            ended = True
            return leave(ExitKind.NEXT, self.variables)

        flow = leave(ExitKind.NEXT, self.variables)
        while ExitKind.NEXT in flow and not ended:
            flow = resume(self.context, flow, ExitKind.NEXT, run_to_jump)
        return flow

    def note_line(self, node: ast.stmt | ast.expr) -> None:
        syntax = self.scope.syntax
        if library_of(syntax.filename) != "gpu_vectorize":
            self.context.line = f"{syntax.filename}:{syntax.first_line + node.lineno - 2}"

    def bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            if type_ := self.scope.declared.get(target.id):
                value = self.placed(target, astype, self.placed(target, definite, value), type_)
            note_name(self.context, value, (self, target.id))
            self.variables[target.id] = value
        elif isinstance(target, ast.Subscript):
            owner, key = self.owner(target.value), self.operand(target.slice)
            self.placed(target, store, owner, key, definite(self.context, value))
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(
                target, definite(self.context, value) if isinstance(value, Choice) else value
            )
        elif _is_component(target) and isinstance(part := self.owner(target), Array):
            assign(self.context, part, as_array(self.context, definite(self.context, value)))
        else:
            raise self.error(target, "a kernel cannot change an attribute", "Return the value.")

    def _unpack(self, target: ast.Tuple | ast.List, value: Any) -> None:
        targets = target.elts
        star = next((n for n, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
        items = list(unpacked(self.context, value, len(targets) if star is None else None))
        if star is not None and len(items) >= len(targets) - 1:
            end = star + len(items) - len(targets) + 1
            items[star:end] = [ListDisplay(items[star:end])]
        if len(items) != len(targets):
            raise self.error(target, f"cannot unpack {len(items)} values into {len(targets)}")
        for each, item in zip(targets, items, strict=True):
            self.bind(each.value if isinstance(each, ast.Starred) else each, item)

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Global(self, node: ast.Global) -> None:
        if any(name in self.own for name in node.names):
            raise Unsupported("a kernel cannot change a global", "Return the new value instead.")

    def visit_Expr(self, node: ast.Expr) -> None:
        if isinstance(unused := self.evaluate(node.value), Array):
            checked(self.context, unused)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._assign(node.targets, node.value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._assign([node.target], node.value)

    def _assign(self, targets: Sequence[ast.expr], node: ast.expr) -> None:
        value = self.evaluate(node)
        if len(targets) > 1 or not isinstance(targets[0], ast.Subscript):
            value = settled(self.context, value)
        for target in targets:
            self.bind(target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        context, target = self.context, node.target
        if isinstance(target, ast.Subscript):
            owner, key = self.owner(target.value), self.operand(target.slice)
            old = definite(context, self.item(owner, key), by_reference=True)
        else:
            old = self.owner(target)
        right = self.operand(node.value)
        if is_list(old) and isinstance(node.op, ast.Add) and _has_numbers(right):
            with context.within(node):
                reduce_items(context, right, None, lambda _, item: append(context, old, item))
            return
        if is_list(old) and isinstance(node.op, ast.Mult):
            with context.within(node):
                repeat_in_place(context, old, right)
            return
        new = self.arithmetic(node, old, right)
        if isinstance(old, Array):
            self._require_same_kind(type_of(new), old.type)
            if isinstance(new, Array) and new.ndim > old.ndim:
                raise Unsupported(f"an array of {new.ndim} dimensions does not fit into {old.ndim}")
            apart = not (isinstance(right, Array) and right.sources & old.sources)
            if old.is_new:  # an advanced subscript gave a copy
                store(context, owner, key, new)
            else:
                assign(context, old, new, in_step=apart)
        elif isinstance(target, ast.Subscript):
            store(context, owner, key, new)
        elif sites_of(old) and is_numeric(new):
            self._require_same_kind(type_of(new), old.type)
            for site in old.array_sites:
                context.hazards.update(site)
            self.bind(target, replace(convert(context, new, old.type), array_sites=old.array_sites))
        else:
            self.bind(target, settled(context, self.made_by(node, new)))

    def _require_same_kind(self, new: Type, old: Type) -> None:
        wraps = self.context.rules.wraps_in_place and new.is_integer and old.is_integer
        if not (wraps or np.can_cast(new.dtype, old.dtype, "same_kind") or new.kind == old.kind):
            reason = f"cannot put {describe(new)} into an array of {describe(old)}"
            raise Unsupported(reason, "Assign to a new name, as in `y = x / 2`.")

    def visit_Return(self, node: ast.Return) -> Flow:
        return leave(ExitKind.RETURN, {RESULT: node.value and self.evaluate(node.value)})

    def visit_Break(self, node: ast.Break) -> Flow:
        return leave(ExitKind.BREAK, self.variables)

    def visit_Continue(self, node: ast.Continue) -> Flow:
        return leave(ExitKind.CONTINUE, self.variables)

    def visit_If(self, node: ast.If) -> Flow:
        arms: list[Arm] = []
        rest: list[ast.stmt] = [node]
        while len(rest) == 1 and isinstance(first := rest[0], ast.If):
            arms.append(
                (
                    functools.partial(self._test_at, first.test),
                    functools.partial(self.block, first.body),
                )
            )
            rest = first.orelse
        return self.chain(arms, functools.partial(self.block, rest))

    def _test_at(self, node: ast.expr) -> Flag:
        self.note_line(node)
        return self.test(node)

    def visit_While(self, node: ast.While) -> Flow:
        # The test of the IR's loop can change no variable, so one with `:=` moves into the body.
        in_body = bool(bound_names([node.test]))

        def test(variables: Variables, _: Value) -> Flag:
            self.variables = variables
            return in_body or self._test_at(node.test)

        def body(variables: Variables, _: Value) -> Flow:
            self.variables = variables
            arm = lambda: not in_body or self._test_at(node.test), lambda: self.block(node.body)
            return self.chain([arm], lambda: leave(ExitKind.UNMATCHED, self.variables))

        assigned = bound_names([node.test, *node.body])
        return self._after_loop(
            node, loop(self.context, node, self.variables, assigned, test, body)
        )

    def visit_For(self, node: ast.For) -> Flow:
        def body(item: Any, variables: Variables) -> Flow:
            self.variables = variables
            self.bind(node.target, item)
            return self.block(node.body)

        items = self.placed(node.iter, items_of, settled(self.context, self.operand(node.iter)))
        assigned = bound_names([node.target, *node.body])
        return self._after_loop(
            node, iterate(self.context, node, items, self.variables, assigned, body)
        )

    def _after_loop(self, node: ast.For | ast.While, flow: Flow) -> Flow:
        if node.orelse:
            flow = resume(
                self.context,
                flow,
                ExitKind.NEXT,
                lambda known: self.starting(known, self.block, node.orelse),
            )
        return redirect(self.context, flow, ExitKind.BROKEN, ExitKind.NEXT)

    def visit_With(self, node: ast.With) -> Flow:
        for item in node.items:
            call = item.context_expr
            if not isinstance(call, ast.Call) or self.evaluate(call.func) is not np.errstate:
                raise self.error(
                    call, "kernels support `with` only for `np.errstate`", "Remove it."
                )
        return self.block(node.body)

    def visit_Assert(self, node: ast.Assert) -> None:
        if __debug__ and (holds := self.test(node.test)) is not True:
            message = self._message(node.msg) if node.msg else ast.unparse(node.test)
            self.context.check(self.context.value(holds), AssertionError, message)
            if holds is False:
                raise Unreachable

    def visit_Raise(self, node: ast.Raise) -> None:
        call = node.exc if isinstance(node.exc, ast.Call) else None
        exception = node.exc and self.evaluate(call.func if call else node.exc)
        if not (isinstance(exception, type) and issubclass(exception, Exception)):
            raise Unsupported("this is not an exception class", 'Write `raise ValueError("why")`.')
        self.context.fail(exception, self._message(call.args[0]) if call and call.args else "")

    def _message(self, node: ast.expr) -> str:
        """The text of an error. A kernel cannot format its numbers, so their source stands in."""
        if isinstance(node, ast.JoinedStr):
            return "".join(map(self._message, node.values))
        if isinstance(node, ast.FormattedValue):
            return f"{{{ast.unparse(node.value)}}}"
        simple = isinstance(node, ast.Constant | ast.Name | ast.Attribute)
        return (
            text if simple and isinstance(text := self.evaluate(node), str) else ast.unparse(node)
        )

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            module, root = loaded_module(alias.name), alias.name.partition(".")[0]
            self.variables[alias.asname or root] = module if alias.asname else sys.modules[root]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = loaded_module("." * node.level + (node.module or ""))
        for alias in node.names:
            value = attribute(self.context, module, alias.name)
            self.variables[alias.asname or alias.name] = value


def _has_numbers(x: Any) -> bool:
    return isinstance(x, List) or (isinstance(x, tuple) and all(map(is_numeric, x)))


def _is_component(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and node.attr in ("real", "imag")


def loaded_module(name: str) -> Any:
    """A module that kernels know, or that is imported already. Translating runs no other code."""
    if name not in sys.modules and name not in _KNOWN_MODULES:
        raise Unsupported(f"`{name}` has not been imported", "Import it in Python first.")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unsupported(f"`{name}` cannot be imported: {error}") from None
