"""Calls. Each call of a Python function is inlined, in a frame of its own."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np

from gpu_vectorize._ir import Type
from gpu_vectorize._python import library
from gpu_vectorize._python.arrays.array import Array, as_array
from gpu_vectorize._python.arrays.constructors import astype, type_from, type_of
from gpu_vectorize._python.arrays.lists import new_list
from gpu_vectorize._python.arrays.sequences import Generator, items_of, iterate
from gpu_vectorize._python.arrays.temporaries import settled
from gpu_vectorize._python.arrays.zero_dimensional import note_name
from gpu_vectorize._python.control.branches import (
    RESULT,
    ExitKind,
    Flow,
    Variables,
    branch,
    leave,
    redirect,
    resume,
)
from gpu_vectorize._python.control.context import Context, Unreachable
from gpu_vectorize._python.control.guards import ABSENT, Keywords
from gpu_vectorize._python.control.values import (
    Choice,
    Composite,
    converted,
    definite,
    noun,
    options_of,
    present,
    without_none,
)
from gpu_vectorize._python.errors import CompileError, library_of, seen_from
from gpu_vectorize._python.functions import (
    Definition,
    Vectorized,
    cells_of,
    is_users,
    signature_of,
    unwrap,
)
from gpu_vectorize._python.generators import is_generator, random_name
from gpu_vectorize._python.library.attributes import (
    Method,
    is_named_tuple_class,
    named_tuple,
    replace_fields,
)
from gpu_vectorize._python.library.prelude import along, is_in_bounds, stand_in
from gpu_vectorize._python.library.reductions import reduction
from gpu_vectorize._python.library.views import flat
from gpu_vectorize._python.numba.calls import call_jitted
from gpu_vectorize._python.numba.jitted import Gufunc, Jitted
from gpu_vectorize._python.source import FunctionNode, bound_names, syntax_of
from gpu_vectorize._python.syntax.expressions import Scope
from gpu_vectorize._python.syntax.recursion import check_depth
from gpu_vectorize._python.syntax.statements import Statements
from gpu_vectorize._python.ufuncs import (
    NUMPY_RULES,
    PRELUDE_RULES,
    Unsupported,
    is_numeric,
)

_CALL_WORK = 20

_DRAWS = (
    "Use `np.random`'s `random`, `uniform`, `normal`, `randint`, `exponential`, `gamma` or "
    "`poisson`, and call `np.random.seed` to repeat them."
)
_INSTEAD = {
    "print": "Remove it, or return the value.",
    "map": "Use a generator expression.",
    "filter": "Use a generator expression.",
}


@dataclass(frozen=True, eq=False)
class Closure(Composite):
    """A Python function that is ready to inline."""

    noun = "a function"

    node: FunctionNode
    scope: Scope
    defaults: tuple[Any, ...]
    keyword_defaults: tuple[tuple[str, Any], ...]


class Frame(Statements):
    def visit_Call(self, node: ast.Call) -> Any:
        callee, args = self.operand(node.func), self.spread(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg is None and not isinstance(value, dict):
                raise self.error(keyword, f"`**` needs a dictionary, not {noun(value)}")
            for name in [keyword.arg] if keyword.arg else self.context.guards.contents(value):
                kwargs[name] = value if keyword.arg else self.item(value, name)
        line = self.context.line
        try:
            with self.context.within(node):
                result = call(self.context, callee, args, kwargs)
        except CompileError as error:
            caller, callee = library_of(self.scope.syntax.filename), library_of(error.filename)
            is_generated = caller and error.filename.startswith("<")  # as by a library's `exec`
            if callee in (None, caller) and not is_generated:
                raise
            raise seen_from(self.scope.syntax.place(node), error) from None
        self.context.line = line
        return result

    def visit_Lambda(self, node: FunctionNode) -> Closure:
        given = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        named = tuple((name.arg, self.evaluate(value)) for name, value in given if value)
        return Closure(node, self._inner_scope(), tuple(self.spread(node.args.defaults)), named)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            raise self.error(node.decorator_list[0], "an inner function cannot have a decorator")
        self.variables[node.name] = self.visit_Lambda(node)

    def visit_GeneratorExp(self, node: ast.GeneratorExp | ast.ListComp) -> Generator:
        context, first = self.context, node.generators[0]
        own = bound_names(clause.target for clause in node.generators)
        inner = Frame(context, self._inner_scope(), own)

        def visit(depth: int, item: Any, state: Variables, use: Callable[..., Flow]) -> Flow:
            clause = node.generators[depth]
            inner.bind(clause.target, item)

            def proceed() -> Flow:
                if clause is node.generators[-1]:
                    return use(inner.evaluate(node.elt), state)
                items = items_of(context, inner.operand(node.generators[depth + 1].iter))
                deeper = functools.partial(visit, depth + 1, use=use)
                flow = iterate(context, clause, items, state, list(state), deeper)
                return redirect(context, flow, ExitKind.BROKEN, ExitKind.BREAK)

            wanted = not clause.ifs or inner.test(ast.BoolOp(ast.And(), clause.ifs))
            return branch(context, wanted, proceed, lambda: leave(ExitKind.NEXT, state))

        if bound_names([node.elt, *(test for clause in node.generators for test in clause.ifs)]):
            raise Unsupported("kernels do not support `:=` in a comprehension", "Use a `for` loop.")
        items = self.placed(first.iter, items_of, self.operand(first.iter))
        is_filtered = bool(first.ifs or node.generators[1:])
        return Generator(items, functools.partial(visit, 0), is_filtered)

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        with self.context.within(node):
            return new_list(self.context, self.visit_GeneratorExp(node))

    def _inner_scope(self) -> Scope:
        return Scope(self.scope.syntax, self.scope.namespace, parent=self)

    def run(self, node: FunctionNode) -> Any:
        """The result of a function whose parameters are bound."""
        if not isinstance(node.body, list):
            self.note_line(node.body)
            return self.evaluate(node.body)
        flow = self.block(node.body)
        flow = resume(
            self.context, flow, ExitKind.NEXT, lambda _: leave(ExitKind.RETURN, {RESULT: None})
        )
        if not flow:
            raise Unreachable
        return flow[ExitKind.RETURN].variables[RESULT]


def call(context: Context, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Translate a call of anything."""
    if (constant := library.call_on_constants(callee, args, kwargs)) is not ABSENT:
        return constant
    if isinstance(callee, Method):
        return call(context, callee.function, [callee.owner, *args], kwargs)
    if isinstance(ufunc := getattr(callee, "__self__", None), np.ufunc):
        return call(context, getattr(np.ufunc, callee.__name__), [ufunc, *args], kwargs)
    if function := library.find(context, callee):
        given = _library_arguments(context, callee, args, kwargs)
        return library.call_library(context, function, *given)
    if function := stand_in(callee):
        given = _library_arguments(context, callee, args, kwargs)
        with context.using(PRELUDE_RULES):
            return _inline(context, function, *given)
    if member := random_name(callee):
        raise Unsupported(f"kernels do not have `{'.'.join(member)}`", _DRAWS)
    if is_generator(getattr(callee, "__self__", None)):
        raise Unsupported("kernels cannot draw from a generator object", _DRAWS)
    if is_named_tuple_class(callee):
        return library.adopt(context, named_tuple(callee, args, kwargs))
    if callee is replace_fields:
        return replace_fields(*args, **kwargs)
    if callee is along:
        return _along(context, *args, **kwargs)
    if is_in_bounds(callee):
        with context.using(replace(context.rules, trusts_indices=True)):
            return _inline(context, callee, args, kwargs)
    if isinstance(callee, Closure | Definition) or is_users(callee):
        return _inline(context, callee, args, kwargs)
    if isinstance(callee, Jitted):
        inline = functools.partial(_inline, context, callee.function, declared=callee.locals)
        return call_jitted(context, callee, args, kwargs, inline)
    if isinstance(callee, Vectorized):
        with context.using(NUMPY_RULES):
            draws, result = context.draws, call(context, callee.function.target, args, kwargs)
            if callee.is_elementwise:
                _refuse_shared_draws(context, draws, result)
            is_filled = isinstance(callee.function.target, Gufunc)
            return result if is_filled else as_results(context, result, callee.result_types)
    if callable(callee) and (partial := unwrap(callee)) is not None:
        if partial.func is type(callee).__call__:  # which a snapshot has pinned
            partial = functools.partial(context.guards.attribute(type(callee), "__call__"), callee)
        draws, result = context.draws, _call_partial(context, partial, args, kwargs)
        if isinstance(callee, np.vectorize):
            _refuse_shared_draws(context, draws, result)
            return as_results(context, result, [*map(type_from, callee.otypes or "")] or None)
        return result
    if not callable(callee):
        raise Unsupported(f"{noun(callee)} cannot be called")
    name = getattr(callee, "__name__", type(callee).__name__)
    remedy = "Write it in Python, with `math` and NumPy's elementwise functions."
    raise Unsupported(f"kernels do not have `{name}`", _INSTEAD.get(name, remedy))


def _along(
    context: Context, function: Any, a: Any, axis: Any, keepdims: Any, *more: Any, order: str = "K"
) -> Any:
    """A reduction of the prelude, which takes its axis as the front end's own do."""

    def whole(context: Context, array: Array) -> Any:
        return definite(context, call(context, function, [flat(context, array), *more], {}))

    return reduction(whole, keeps_order=order == "K")(context, a, axis, keepdims=keepdims)


def _refuse_shared_draws(context: Context, before: int, result: Any) -> None:
    """A function of elements is inlined on whole arrays, whose elements would share each draw."""
    items = result if isinstance(result, tuple) else (result,)
    if context.draws > before and any(isinstance(x, Array) for x in items):
        reason = "a vectorized function that draws random numbers cannot take arrays in a kernel"
        raise Unsupported(reason, "Call it on each element, in a loop.")


def _library_arguments(
    context: Context, callee: Any, args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a library's function, each with the one type that the rules give it."""
    referenced = library.referenced_argument(callee)
    args = [definite(context, x, by_reference=n == referenced) for n, x in enumerate(args)]
    kwargs = {name: definite(context, x, by_reference=name == "out") for name, x in kwargs.items()}
    if args and not isinstance(callee, Type) and callee in context.rules.widening:
        wider = context.rules.widening[callee](type_of(as_array(context, args[0])))
        args[0] = astype(context, args[0], wider)
    return args, kwargs


def _call_partial(
    context: Context, partial: functools.partial[Any], args: list[Any], kwargs: dict[str, Any]
) -> Any:
    guards, given = context.guards, partial.keywords
    named = {key: library.adopt(context, guards.item(given, key)) for key in given}
    return call(
        context,
        library.adopt(context, partial.func),
        [*library.adopt(context, partial.args), *args],
        named | kwargs,
    )


def _closure(context: Context, callee: Any) -> Closure:
    if isinstance(callee, Closure):
        return callee
    if isinstance(callee, Definition):
        scope = Scope(callee.syntax, callee.namespace)
        defaults, named = callee.defaults, callee.keyword_defaults
    else:
        guards = context.guards
        guards.attribute(callee, "__code__")
        scope = Scope(syntax_of(callee), callee.__globals__, cells_of(callee))
        defaults = guards.attribute(callee, "__defaults__") if callee.__defaults__ else ()
        named = guards.attribute(callee, "__kwdefaults__") if callee.__kwdefaults__ else {}
        named = {name: guards.item(named, name) for name in named}
    return Closure(scope.syntax.node, scope, defaults, tuple(named.items()))


def _inline(
    context: Context,
    callee: Any,
    args: list[Any],
    kwargs: dict[str, Any],
    declared: Mapping[str, Type] = MappingProxyType({}),
) -> Any:
    closure = _closure(context, callee)
    node, name = closure.node, getattr(closure.node, "name", "<lambda>")
    # A function that is given another function to call is not recursive for being called by it.
    key = id(callee), *(id(x) for x in args if isinstance(x, Closure) or is_users(x))
    check_depth(context, key, node)
    context.spend(_CALL_WORK)
    signature = signature_of(node, closure.defaults, dict(closure.keyword_defaults))
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise Unsupported(f"{name.lstrip('_')}(): {error}") from None
    given = set(bound.arguments)
    bound.apply_defaults()
    body = node.body if isinstance(node.body, list) else [node.body]
    scope = replace(closure.scope, declared=declared)
    frame = Frame(context, scope, {*bound.arguments, *bound_names(body)})
    for parameter, x in bound.arguments.items():
        if node.args.kwarg and parameter == node.args.kwarg.arg:
            x = Keywords(x)
        x = settled(context, x if parameter in given else library.adopt(context, x))
        note_name(context, x, (frame, parameter))
        frame.variables[parameter] = (
            astype(context, x, declared[parameter]) if parameter in declared else x
        )
    context.active.append((key, context.depth))
    try:
        return frame.run(node)
    finally:
        context.active.pop()
        frame.finished = True


def as_results(context: Context, result: Any, types: Sequence[Type] | None) -> Any:
    """What a vectorized function gives: numbers and arrays that have NumPy's types."""
    result = without_none(context, present(context, result), "the function returned None")
    if isinstance(result, Choice) and any(isinstance(x, tuple) for _, x in result.options):
        definite(context, result)  # this explains that the paths return different things
    items = result if isinstance(result, tuple) else (result,)
    if types is not None and len(types) != len(items):
        raise Unsupported(
            f"`otypes` has {len(types)} types, but the function returns {noun(result)}"
        )
    typed = [_as_result(context, x, types[n] if types else None) for n, x in enumerate(items)]
    return tuple(typed) if isinstance(result, tuple) else typed[0]


def _as_result(context: Context, x: Any, type_: Type | None) -> Any:
    options = options_of(x)
    if type_ and all(is_numeric(option) for _, option in options):
        return converted(context, options, type_)  # each path's number goes straight to this type
    x = as_array(context, definite(context, x, by_reference=True))
    if not is_numeric(x) and type_ in (None, x.type):
        return x
    return astype(context, x, type_ or type_of(x))
