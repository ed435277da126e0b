"""Finding a function's source, noticing what has changed, pickling, errors and limits."""

import importlib.util
import linecache
import math
import pickle
import statistics
import subprocess
import sys
import traceback
import types

import numpy as np
import pytest

from gpu_vectorize import from_source, numba_compat, vectorize
from gpu_vectorize._ir import ArrayType, f32, f64, format_kernel, i64
from gpu_vectorize._python.errors import CompileError
from gpu_vectorize._python.functions import parse
from gpu_vectorize._python.syntax.text import parse_formula, parse_source
from gpu_vectorize._python.translate import translate
from graph_protocol import InputError

ONE = np.array([1])


def load(path, text):
    path.write_bytes(text.encode())
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_lambdas_on_one_line_are_told_apart():
    functions = [
        lambda x: x + 1,
        lambda x: x + 1.0,
        lambda x: x - 1,
        (lambda k: lambda x: x * k)(5),
    ]
    assert [repr(vectorize(f)(ONE).item()) for f in functions] == ["2", "2.0", "0", "5"]


def test_source_as_people_save_it(tmp_path):
    text = '\ufeffé = 2\n\x0c\nif é:\n\tdef f(x):\n\t\t"""a\nb"""\n# note\n\t\treturn (x *\né)\n'
    text += 'g = {"é": lambda x:\n  x + é}\n'
    module = load(tmp_path / "saved.py", text.replace("\n", "\r\n"))
    assert vectorize(module.f)(ONE) == [2]
    assert vectorize(module.g["é"])(ONE) == [3]


def test_an_edited_file_never_gives_the_new_code(tmp_path):
    path = tmp_path / "edited.py"
    module = load(path, "def moved(x):\n    return x + 1\ndef changed(x):\n    return x + 1\n")
    path.write_text("def changed(x):\n    return x + 2\n\n\ndef moved(x):\n    return x + 1\n")
    assert vectorize(module.moved)(ONE) == [2]
    with pytest.raises(CompileError, match="changed since it was imported"):
        vectorize(module.changed)(ONE)
    assert vectorize(load(path, "def changed(x):\n    return x + 300\n").changed)(ONE) == [301]


def test_a_notebook_cell_has_source_and_exec_does_not(monkeypatch):
    text, scope = "def f(x):\n    return x + 1\n", {}
    exec(text, scope)
    with pytest.raises(CompileError, match=r"no source for `f`\n.*from_source"):
        vectorize(scope["f"])(ONE)
    monkeypatch.setitem(
        linecache.cache, "<cell>", (len(text), None, text.splitlines(True), "<cell>")
    )
    exec(compile(text, "<cell>", "exec"), scope)
    assert vectorize(scope["f"])(ONE) == [2]


STATEFUL = """
import numpy as np, types
K, ITEMS, TABLE, OPTIONS = 1, [1, [2]], np.array([1, 2]), {"a": 1}
config, module = types.SimpleNamespace(k=1), types.ModuleType("module")
module.k = 1
def helper(x, d=1, *, e=1):
    return x + d + e
def other(x, d=1, *, e=1):
    return x - d
def make(c):
    return lambda x: (abs(helper(x)) + K + ITEMS[1][0] + TABLE[x] + OPTIONS["a"]
        + config.k + module.k + c)
f = make(1)
"""


@pytest.mark.parametrize(
    "change",
    [
        *(
            "K = 2",
            "K = 1.0",
            "ITEMS[1][0] = 5",
            "TABLE[1] = 5",
            "OPTIONS['a'] = 5",
            "config.k = 5",
        ),
        *(
            "module.k = 5",
            "f.__closure__[0].cell_contents = 5",
            "helper = other",
            "abs = np.negative",
        ),
        *("helper.__defaults__ = (5,)", "helper.__kwdefaults__['e'] = 5"),
        "helper.__code__ = other.__code__",
    ],
)
def test_whatever_was_read_is_guarded(tmp_path, change):
    module = load(tmp_path / "stateful.py", STATEFUL)
    function = parse(module.f)
    before = translate(function, [i64])
    assert before.is_current()
    exec(change, vars(module))
    assert not before.is_current()
    after = translate(function, [i64])
    assert after.is_current()
    assert format_kernel(after.kernel) != format_kernel(before.kernel)


def test_a_changed_global_changes_the_answer(tmp_path):
    module = load(tmp_path / "changing.py", "K = 1\nf = lambda x: x + K\n")
    f = vectorize(module.f)
    assert f(ONE) == [2]
    module.K = 2
    assert f(ONE) == [3]
    del module.K
    with pytest.raises(CompileError, match="`K` is not defined"):
        f(ONE)


def test_an_equal_number_is_no_change_but_the_other_zero_is():
    config = types.SimpleNamespace(k=0.0)
    translation = translate(parse(lambda x: x * config.k), [f64])
    config.k = float("0")
    assert translation.is_current()
    config.k = -0.0
    assert not translation.is_current()


def test_a_function_pickles_with_what_it_needs_and_no_more(tmp_path):
    path = tmp_path / "gone.py"
    module = load(
        path,
        STATEFUL.replace("+ module.k", "+ sum(unneeded for unneeded in (x,))")
        + "unneeded = breakpoint\nx = lambda: 0\n",
    )
    data, expected = pickle.dumps(parse(module.f)), translate(parse(module.f), [i64]).kernel
    path.unlink()
    again = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert format_kernel(translate(again, [i64]).kernel) == format_kernel(expected)
    assert list(again.signature.parameters) == ["x"]
    assert b"breakpoint" not in data and b"other" not in data


def test_text_imports_the_modules_that_kernels_know():
    pytest.importorskip("scipy")
    text = "import scipy.special\nlambda x: scipy.special.ndtr(x)"
    code = f"from gpu_vectorize import from_source; assert from_source({text!r})(0.0) == 0.5"
    subprocess.run([sys.executable, "-c", code], check=True)
    with pytest.raises(CompileError, match="has not been imported"):
        from_source("import this\nlambda x: x")


def test_text_may_have_constants_imports_and_helpers():
    f = from_source(
        """
        from math import pi as PI
        SCALE, TABLE = 2 * PI, np.array([1.0, 2.0])
        half = lambda x: x / 2
        def f(x, k=-SCALE, *, i=1):
            "Doc."
            return half(x) * k * TABLE[i]
        """
    )
    assert (f.__name__, f.__doc__) == ("f", "Doc.")
    assert f(ONE) == pickle.loads(pickle.dumps(f))(ONE) == [-2 * math.pi]


@pytest.mark.parametrize(
    "text", ["open({!r}, 'w')", "k = open({!r}, 'w')", "lambda x, k=open({!r}, 'w'): x"]
)
def test_text_is_never_run(tmp_path, text):
    with pytest.raises(CompileError):
        from_source(text.format(str(tmp_path / "made")))
    assert not list(tmp_path.iterdir())


def test_a_formula_has_bare_names_and_places_of_its_own():
    formula = parse_formula("where(x > 0, floor(x), erf(x) * pi)", ["x"])
    assert translate(formula, [f32]).outputs == (f32,)
    for text, place in [("x +\n  expp(x)", (2, 3)), ("x + * 2", (1, 5))]:
        with pytest.raises(CompileError) as caught:
            translate(parse_formula(text, ["x"]), [f32])
        assert (caught.value.line, caught.value.column) == place


def test_an_error_shows_the_file_the_line_a_caret_and_a_remedy(tmp_path):
    path = tmp_path / "wrong.py"
    module = load(path, "def f(x):\n    é = 1; print(x)\n    return x\n")
    with pytest.raises(InputError) as caught:
        vectorize(module.f)(ONE)
    assert str(pickle.loads(pickle.dumps(caught.value))).splitlines() == [
        f"{path}:2: kernels do not have `print`",
        "    é = 1; print(x)",
        "           ^^^^^^^^",
        "Remove it, or return the value.",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return x & 1", "no `bitwise_and` for float64 and Python int"),
        ("return np.sqr(x)", "did you mean 'sqrt'"),
        ("return np.fft.fft(t)", "do not have `fft`"),
        ("return np.add(x)", "takes 2 operands"),
        ("return math.sin(x, x)", "too many positional"),
        ("return np.sum(t, out=x)", "`out=`"),
        ("return x[0]", "excluded"),
        ("return t[x]", "must be an integer"),
        ("return t[x > 0]", "mask"),
        ("return np.where(x, None, 1)", "not None"),
        ("return math.erf(x * 1j)", "real number"),
        ("return (0.0,) * x", "np.zeros"),
        ("return t[0, 0]", "too many indices"),
        ("return t", "signature"),
        ("return 'a'", "`str`"),
        ("return x + 'a'", "`str`"),
        ("return {1: x}", "dictionaries"),
        ("return f(x, t)", "calls itself"),
        ("return (x, x) if x else x", "a tuple of 2 or a number"),
        ("return 1 if t else 0", "np.any"),
        ("return 10 ** 10 ** 10", "too large"),
        ("return tuple(t)[0]", "only at run time"),
        ("return x is x", "None"),
        ("x += 1", "returns nothing"),
        ("a, b = x, x, x", "3 values into 2"),
        ("t[0] = x", "cannot change an argument"),
        ("a = [t]; a[0] = t", "np.empty"),
        ("a = (x,); a[0] = 1", "an item of a tuple"),
        ("a = np.zeros(2, int); a /= 2", "float64 into an array of int64"),
        ("while x: t = t[None]\n return len(t)", "dimensions"),
        ("a = ()\n while x: a = (a, x)\n return len(a)", "changes in a loop"),
        ("a = ()\n while x: a += (x,)\n return len(a)", "only the run decides"),
        ("try: return x\n except Exception: pass", "`try`"),
        ("global k; k = x", "cannot change a global"),
        ("return np.finfo(x).eps", "x.dtype"),
        ("yield x", "`yield`"),
        ("break", "outside loop"),
        ("return (x", "never closed"),
    ],
)
def test_unsupported_code_is_explained(body, message):
    with pytest.raises(CompileError, match=message) as caught:
        translate(parse_source(f"def f(x, t):\n {body}"), [f64, ArrayType(f64, 1, shared=True)])
    lines = str(caught.value).splitlines()
    assert lines[0].startswith("<source>:") and "^" in lines[2] and len(lines) <= 4


def nested(header, depth, innermost):
    lines = [" " * (n + 1) + header.format(n=n) for n in range(depth)]
    return "\n".join(["def f(x):", " s = 0", *lines, " " * (depth + 1) + innermost, " return s"])


def depth_of(block):
    return max((1 + depth_of(inner) for op in block.ops for inner in op.blocks), default=0)


LONG = {
    "sum": "def f(x):\n return " + " + ".join(f"{n} * x" for n in range(900)),
    "elif": "def f(x):\n if x < 0: y = 0\n"
    + "".join(f" elif x < {n}: y = x * {n}\n" for n in range(200))
    + " else: y = 1\n return y",
    "returns": "def f(x):\n"
    + "".join(f" x -= 1\n if x < 0: return x * {n}\n" for n in range(200))
    + " return x",
    "conditional": "def f(x):\n return "
    + "".join(f"{n}.5 if x < {n} else " for n in range(200))
    + "x",
    "or": "def f(x):\n return " + " or ".join(f"x == {n}.5" for n in range(300)),
    "ifs": nested("if x > {n}:", 40, "s = x * 2"),
    "loops": nested("for i{n} in range(1 + ({n} < 3)):", 19, "s += x"),
    "calls": "g0 = lambda x: x\n"
    + "".join(f"g{n + 1} = lambda x: g{n}(x) + 1\n" for n in range(30))
    + "f = lambda x: g30(x)",
}


@pytest.mark.parametrize("source", LONG.values(), ids=LONG)
def test_long_code_works_and_stays_shallow(source):
    scope, x = {}, np.array([-1, 0.5, 7.5, 150.5, 1000])
    exec(source, scope)
    assert from_source(source)(x).tolist() == [scope["f"](each) for each in x.tolist()]
    assert depth_of(translate(parse_source(source), [f64]).kernel) <= 40


OVERSIZED = {
    "ifs": nested("if x > {n}:", 90, "s = x * 2"),
    "signs": "lambda x: " + "-" * 2000 + "x",
    "sum": "lambda x: " + "x + " * 100_000 + "x",
    "text": "lambda x: x" + " " * 2**20,
    "calls": "g0 = lambda x: x + 1\n"
    + "".join(f"g{n + 1} = lambda x: g{n}(g{n}(x))\n" for n in range(40)),
    "tuples": "def f(x):\n" + " x = x, x\n" * 60 + " return x",
    "list": "lambda x: [x for _ in range(10**9)][0]",
}


@pytest.mark.parametrize("source", OVERSIZED.values(), ids=OVERSIZED)
def test_oversized_code_is_refused(source):
    with pytest.raises(CompileError, match=r"too (large|long|deeply)") as caught:
        translate(parse_source(source), [f64])
    assert len(str(caught.value)) < 500


def error_of(call):
    with pytest.raises(CompileError) as caught:
        call()
    return caught.value


@pytest.mark.parametrize(
    "call",
    [
        lambda: vectorize(lambda x: np.fft.fft(x))(1.0),
        lambda: vectorize(lambda x: x[0.5], signature="(n)->()")([1.0], axis=0),
        lambda: vectorize(lambda x, y: x[y]).reduce([1, 2]),
        lambda: vectorize(lambda x: print(x)).inspect("f8"),
        lambda: numba_compat.vectorize(lambda x: print(x))(1.0),
        lambda: vectorize(lambda x: np.median(x, axis=0.5) + np.sort(x, x))(1.0),
        lambda: vectorize(lambda x: statistics.NormalDist().cdf(x))(1.0),
        lambda: vectorize(lambda x: statistics.fmean((x, x)))(1.0),
        lambda: vectorize(statistics.fmean, signature="(n)->()")([1.0]),
    ],
)
def test_an_error_is_at_the_users_line_with_a_short_traceback(call):
    error = error_of(call)
    assert (error.filename, error.line) == (__file__, call.__code__.co_firstlineno)
    assert len(traceback.extract_tb(error.__traceback__)) <= 3
    assert error.__suppress_context__
