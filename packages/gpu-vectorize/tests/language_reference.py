"""What a generated program should give: Python runs its control flow, and NumPy each operation.

An element is an array of one number, or a Python number. Python alone would give a variable
whichever type its path gave it, where a kernel takes the `result_type` of all paths. So the
program is first rewritten with those casts, which are found by running NumPy on samples.
A *kind* is a dtype, or a Python type for a weak number.
"""

import ast
import math
import operator

import numpy as np


class Unspecified(Exception):
    """NumPy's answer for this element depends on the processor."""


class Undecided(Exception):
    """A Python int meets a narrow integer, and its range decides the type. None is kept here."""


class Sized(int):
    """The kind of a Python int that may not fit. A plain `int` is an argument or is small."""


class _Repaired(Exception):
    """An operation that NumPy refuses, or does not round exactly, has been replaced."""


_OPERATORS = {
    "Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv",
    "Mod": "mod", "Pow": "pow", "BitAnd": "and_", "BitOr": "or_", "BitXor": "xor",
    "LShift": "lshift", "RShift": "rshift", "USub": "neg", "UAdd": "pos", "Invert": "invert",
    "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge", "Eq": "eq", "NotEq": "ne",
}  # fmt: skip
_TO_PYTHON = {name: eval(name) for name in ("int", "float", "round", "math.floor", "math.ceil")}


def _is_weak(x):
    return not isinstance(x, np.ndarray)


def _kind(x):
    return type(x) if _is_weak(x) else x.dtype


def _array(x):
    return np.array([x]) if _is_weak(x) else x


def _astype(x, dtype):
    if x.dtype.kind == "c":
        raise TypeError
    if x.dtype.kind == "f" and dtype.kind in "iu":
        info = np.iinfo(dtype)
        if not info.min <= x.item() < info.max:
            raise Unspecified
    return x.astype(dtype)


def _python_operator(name, *operands):
    if name == "pow" and _array(operands[0]).dtype.kind == "c" and operands[1] != 2:
        raise TypeError
    if name == "abs" and _array(operands[0]).dtype.kind == "c":
        raise TypeError
    if not all(map(_is_weak, operands)):
        return getattr(operator, name)(*operands)
    if name == "pow" or any(isinstance(x, complex) for x in operands):
        raise TypeError  # constants get Python's rounding, and variables NumPy's
    if name not in ("and_", "or_", "xor"):
        operands = [int(x) if isinstance(x, bool) else x for x in operands]
    if any(isinstance(x, float) for x in operands):
        return getattr(operator, name)(*map(_array, operands)).item()
    if name == "lshift" and operands[1] > 62:
        raise Unspecified
    if name == "truediv" and max(map(abs, operands)) > 2**53:
        raise Unspecified
    return _within_int64(getattr(operator, name)(*operands))


def _within_int64(x):
    if isinstance(x, int) and not -(2**63) <= x < 2**63:
        raise Unspecified  # whether this raises depends on its uses
    return x


def operation(name, *operands):
    """One operator or function, as the contract defines it."""
    if name in _OPERATORS.values() or name == "abs":
        return _python_operator(name, *operands)
    first = _array(operands[0])
    if name == "bool":
        return bool(first)
    if name.startswith("np."):
        return _numpy(name.removeprefix("np."), *operands)
    if first.dtype.kind == "c":
        raise TypeError
    if name in _TO_PYTHON:
        if first.dtype == np.uint64 and name != "float":
            raise Undecided
        return _within_int64(_TO_PYTHON[name](first.item()))
    result = _math(name.removeprefix("math."), *operands)
    return result.item() if all(map(_is_weak, operands)) or result.dtype == bool else result


def _math(name, *operands):
    """`math.f` of a float is `np.f`, and an integer or a bool is a float64 first."""
    if any(_array(x).dtype.kind == "c" for x in operands):
        raise TypeError
    floats = [
        float(x) if _is_weak(x) else x if x.dtype.kind == "f" else x.astype(float) for x in operands
    ]
    if name == "ldexp":
        return np.ldexp(_array(floats[0]), operands[1])
    return _numpy("square", floats[0]) if name == "pow" else _numpy(name, *floats)


def _numpy(name, *operands):
    function, arrays = getattr(np, name), [*map(_array, operands)]
    if isinstance(function, type):
        whole = type(operands[0]) is int
        if type(operands[0]) is float and np.dtype(function).kind != "f":
            raise TypeError
        return np.array(operands, function) if whole else _astype(arrays[0], np.dtype(function))
    if name in ("sqrt", "sign") and arrays[0].dtype.kind == "c":
        raise TypeError
    if name == "where":  # a kernel refuses a Python int that does not fit, where NumPy may wrap it
        np.array([x for x in operands[1:] if type(x) is int], np.result_type(*operands[1:]))
    result = function(*operands)
    if name == "copysign" and np.isnan(arrays[1]):
        raise Unspecified
    if name in ("minimum", "maximum", "fmin", "fmax", "nextafter") and result == 0:
        signs = {bool(np.signbit(x.real.astype(float))) for x in arrays}
        if len(signs) > 1 and result.dtype.kind == "f":
            raise Unspecified
    return result if name == "real" else np.atleast_1d(result)


def _sample(kind):
    return (1 if kind is Sized else kind(1)) if isinstance(kind, type) else np.ones(1, kind)


def joined(kinds):
    dtype = np.result_type(*(_sample(kind) for kind in kinds))
    is_sized = any(kind is Sized for kind in kinds)
    if all(isinstance(kind, type) for kind in kinds):
        return Sized if is_sized and dtype.kind == "i" else type(dtype.type(1).item())
    if is_sized and dtype.kind in "iu" and dtype != np.int64:
        raise Undecided
    return dtype


def read(x):
    """A variable's value. A variable may hold an error instead, which is raised once it is read."""
    if isinstance(x, Exception):
        raise x
    return x


def cast(x, kind):
    if isinstance(kind, type):
        return int(x) if kind is Sized else kind(x)
    return np.array([x], kind) if _is_weak(x) else x.astype(kind)


def carry(x, kind):
    """A variable as it crosses from one iteration of a loop to the next."""
    try:
        return x if isinstance(x, Exception) else cast(x, kind)
    except OverflowError as error:
        return error


class _Kinds(frozenset):
    """A set of kinds. They are held by name, since a dtype compares equal to a Python type."""

    @classmethod
    def of(cls, kind):
        return cls([kind.__name__ if isinstance(kind, type) else f"np.dtype('{kind}')"])

    @property
    def name(self):
        (name,) = self.of(self.kind)
        return name

    @property
    def kind(self):
        return joined([eval(name) for name in self])


def _merge(*states):
    """The kinds of each variable where paths meet. None is a path that never gets there."""
    states = [state for state in states if state is not None]
    names = {name for state in states for name in state}
    merged = {n: _Kinds().union(*(state.get(n, ()) for state in states)) for n in names}
    return {name: _Kinds(kinds) for name, kinds in merged.items()} if states else None


def _carried(header, state, assigned):
    """The one kind that each variable has in every iteration of a loop. It never narrows."""
    merged = _merge(header, {name: state[name] for name in assigned & state.keys()})
    return {name: _Kinds.of(kinds.kind) for name, kinds in merged.items()}


class _Rewriter:
    """Turns each function into the reference's source. Each method gives code and kinds."""

    def __init__(self, parameters):
        self.parameters, self.results, self.headers = parameters, {}, {}

    def function(self, node):
        self.returns, self.jumps = [], []
        self.state = {
            name: _Kinds.of(kind) for name, kind in zip("xyn", self.parameters, strict=True)
        }
        body = self.block(node.body)
        self.results[node.name] = [
            _Kinds(_Kinds().union(*k)) for k in zip(*self.returns, strict=True)
        ]
        return [f"def {node.name}(x, y, n):", "    c, leaving = UnboundLocalError(), None", *body]

    def block(self, statements):
        lines = []
        for statement in statements:
            if self.state is not None:
                lines += getattr(self, type(statement).__name__)(statement)
        return ["    " + line for line in lines or ["pass"]]

    def Pass(self, node):
        return []

    def Assign(self, node):
        def leaves(tree):
            return (
                [x for part in tree.elts for x in leaves(part)]
                if isinstance(tree, ast.Tuple)
                else [tree]
            )

        names, values = (
            [x.id for x in leaves(node.targets[0])],
            [*map(self.loose, leaves(node.value))],
        )
        self.state = self.state | {
            name: kinds for name, (_, kinds) in zip(names, values, strict=True)
        }
        return [f"{', '.join(names)} = {', '.join(code for code, _ in values)}"]

    def AugAssign(self, node):
        name = node.target.id
        if name not in self.state:
            node.target.id = "a"
            raise _Repaired
        code, kinds = self.apply(
            node, _OPERATORS[type(node.op).__name__], [node.target, node.value]
        )
        self.state = self.state | {name: kinds}
        return [f"{name} = {code}"]

    def Return(self, node):
        values = [
            *map(self.loose, node.value.elts if isinstance(node.value, ast.Tuple) else [node.value])
        ]
        self.returns.append([kinds for _, kinds in values])
        self.state = None
        return [f"return (leaving := [{', '.join(code for code, _ in values)}])"]

    def Break(self, node):
        self.jumps.append((type(node), self.state))
        self.state = None
        return [ast.unparse(node)]

    Continue = Break

    def If(self, node):
        test, before = self.loose(node.test)[0], self.state
        then = self.block(node.body)
        after, self.state = self.state, before
        otherwise = self.block(node.orelse)
        self.state = _merge(after, self.state)
        return [f"if {test}:", *then, "else:", *otherwise]

    def While(self, node):
        entry, outer_jumps, returns = self.state, self.jumps, len(self.returns)
        inside = [
            x
            for part in (getattr(node, "target", None), *node.body)
            if part
            for x in ast.walk(part)
        ]
        assigned = {
            x.id
            for x in inside
            if isinstance(getattr(x, "ctx", None), ast.Store) and isinstance(x, ast.Name)
        }
        header = self.headers.get(node, {})
        header = _carried(header, entry, assigned)
        while True:
            start = entry | header
            self.state, self.jumps = start, []
            del self.returns[returns:]
            if isinstance(node, ast.For):
                span = ", ".join(f"_array({self.firm(x)[0]}).item()" for x in node.iter.args)
                head = f"for {node.target.id} in range({span}):"
                self.state = start | {node.target.id: _Kinds.of(Sized)}
            else:
                head = f"while {self.loose(node.test)[0]}:"
            body = self.block(node.body)
            end = _merge(self.state, *(state for _, state in self.jumps)) or {}
            wider = _carried(header, end, assigned)
            if wider == header:
                break
            header = wider
        self.headers[node], broke = header, any(way is ast.Break for way, _ in self.jumps)
        casts = [f"{name} = carry({name}, {header[name].name})" for name in header if name in "abc"]
        start = start | {name: _Kinds.of(Sized) for name in header if header[name].kind is int}
        endless = isinstance(getattr(node, "test", None), ast.Constant)
        self.state, self.jumps = None if endless else start, outer_jumps
        otherwise = self.block(node.orelse)
        self.state = _merge(self.state, start if broke else None)
        # `finally` runs after a `continue` or a `break` too. On the way out it must not.
        finish = [
            "finally:",
            "    if not leaving:",
            *(f"        {line}" for line in [*casts, "pass"]),
        ]
        iteration = ["try:", *body, "except Exception:", "    leaving = True", "    raise", *finish]
        return [*casts, head, *(f"    {line}" for line in iteration), "else:", *otherwise]

    For = While

    def firm(self, node):
        code, kinds = self.loose(node)
        return (f"cast({code}, {kinds.name})" if len(kinds) > 1 else code), kinds.kind

    def apply(self, node, name, operands):
        codes, kinds = zip(*map(self.firm, operands), strict=True)
        try:
            kind = _kind(
                operation(name, *map(_sample, kinds)) if name != "pow" else self.power(node, kinds)
            )
        except TypeError:
            self.repair(node, operands)
        return f"operation({name!r}, {', '.join(codes)})", _Kinds.of(Sized if kind is int else kind)

    def power(self, node, kinds):
        try:
            return operation("pow", _sample(kinds[0]), ast.literal_eval(node.right))
        except (OverflowError, ValueError):
            return _sample(kinds[0]) ** 1

    def repair(self, node, operands):
        if isinstance(node, ast.AugAssign) and not isinstance(node.op, ast.Add):
            node.op = ast.Add()
        elif isinstance(node, ast.AugAssign):
            node.value = ast.Name("x")
        else:
            mended = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)
            node.__class__, node.op, node.left = ast.BinOp, ast.Add(), operands[0]
            node.right = operands[1] if len(operands) > 1 and not mended else ast.Name("x")
        raise _Repaired

    def loose(self, node):
        """An expression whose kinds have not been joined yet."""
        match node:
            case (
                ast.Constant()
                | ast.Attribute()
                | ast.UnaryOp(ast.USub(), ast.Constant(int() | float()))
            ):
                literal = eval(ast.unparse(node))
                is_sized = type(literal) is int and not 0 <= literal < 128
                return ast.unparse(node), _Kinds.of(Sized if is_sized else type(literal))
            case ast.Name(name):
                if name not in self.state:
                    node.id = "x"
                    raise _Repaired
                return f"read({name})", self.state[name]
            case ast.UnaryOp(ast.Not(), operand):
                return f"(not {self.loose(operand)[0]})", _Kinds.of(bool)
            case ast.UnaryOp(op, operand):
                return self.apply(node, _OPERATORS[type(op).__name__], [operand])
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self.apply(node, _OPERATORS[type(op).__name__], [left, right])
            case ast.Compare(left, [first, second], [middle, right]):
                links = ast.Compare(left, [first], [middle]), ast.Compare(middle, [second], [right])
                return self.loose(ast.BoolOp(ast.And(), links))
            case ast.BoolOp(op, values):
                codes, kinds = zip(*map(self.loose, values), strict=True)
                return f"({f' {type(op).__name__.lower()} '.join(codes)})", _Kinds(
                    _Kinds().union(*kinds)
                )
            case ast.IfExp(test, body, orelse):
                (a, p), (b, q) = self.loose(body), self.loose(orelse)
                return f"({a} if {self.loose(test)[0]} else {b})", _Kinds(p | q)
            case ast.Call(ast.Name("g")):
                return "g(x, y, n)[0]", self.results["g"][0]
            case ast.Call(ast.Name("min" | "max" as name), operands):
                codes, kinds = zip(*map(self.firm, operands), strict=True)
                return f"{name}({', '.join(codes)})", _Kinds(_Kinds().union(*map(_Kinds.of, kinds)))
            case ast.Call(function, operands):
                return self.apply(node, ast.unparse(function), operands)


class Reference:
    """`source` is the program once it is well typed, and `dtypes` are those of its results."""

    def __init__(self, source, kinds):
        tree, lines = ast.parse(source), None
        while lines is None:
            rewriter = _Rewriter(kinds)
            try:
                with np.errstate(all="ignore"):
                    lines = [line for node in tree.body for line in rewriter.function(node)]
            except _Repaired:
                continue
        self.source = ast.unparse(tree)
        self._kinds = [kinds.kind for kinds in rewriter.results["f"]]
        self.dtypes = [np.dtype(int if kind is Sized else kind) for kind in self._kinds]
        self._scope = {**globals(), "math": math}
        exec("\n".join(lines), self._scope)

    def __call__(self, *element):
        with np.errstate(all="ignore"):
            results = self._scope["f"](*element)
            return [_array(cast(x, kind))[0] for x, kind in zip(results, self._kinds, strict=True)]
