"""Trying the numba functions of public packages, unchanged, against numba itself.

The packages are imported with numba's decorators recorded. A function under `vectorize` or
`guvectorize` gets the same decorator from `numba_compat`, and one under `njit` is passed to
`gpu_vectorize.vectorize`. Arguments follow from its signatures, or else from how it uses them.

A function counts if numba runs it on those arguments, and it gives numbers or arrays. So an `njit`
function that returns nothing, or takes other objects, does not. It is right if every result has
numba's dtype and values. Arguments pick packages.
"""

import argparse
import ast
import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import pickle
import re
import sys
import textwrap
import warnings
import zlib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ["NUMBA_BOUNDSCHECK"] = "1"  # guessed arguments may be out of range

import numba
import numpy as np

from gpu_vectorize import CompileError, numba_compat, vectorize

TARGET = 0.87
MODULES = {
    "choclo": ["dipole", "point", "prism", "distance", "legendre"],
    "dspeed": [
        f"processors.{name}"
        for name in (
            *("get_multi_local_extrema", "kernels", "moving_windows", "linear_slope_fit"),
            *("trap_filters", "min_max", "fixed_time_pickoff", "pole_zero", "pulse_injector"),
            *("histogram", "time_point_thresh", "upsampler", "presum"),
        )
    ],
    "fastdist": ["fastdist"],
    "fastjmd95": ["jmd95numba"],
    "librosa": ["util.utils", "util.matching", "beat", "core.pitch", "core.audio", "core.spectrum"],
    "numbagg": ["funcs", "moving", "moving_exp", "moving_matrix"],
    "properscoring": ["_gufuncs"],
    "pynndescent": ["distances"],
    "quantecon": ["util.numba", "util.array", "util.combinatorics", "_inequality", "quad"],
    "scoringrules": [f"core.{name}._gufuncs" for name in ("crps", "energy", "variogram", "dss")],
    "stumpy": ["core"],
    "xgcm": ["transform"],
}
NEEDS_ORDER = {"xgcm.transform._interp_1d_linear"}  # `np.interp` is undefined on unsorted points
LENGTH, ROWS, SECONDS = 8, 3, 120


class Record(NamedTuple):
    """One use of one of numba's decorators."""

    decorator: str
    function: Any
    args: tuple
    options: dict
    decorated: Any = None

    @property
    def name(self):
        return f"{self.function.__module__}.{self.function.__qualname__}"

    def apply(self, module):
        return getattr(module, self.decorator)(*self.args, **self.options)(self.function)


def gather(package):
    """The package's functions, in an order that is fixed but says nothing about them."""
    records = []

    def recording(name, original):
        def decorator(*args, **options):
            if args and inspect.isfunction(args[0]):
                return decorator(**options)(args[0])

            def decorate(function):
                # Without its signatures, a gufunc is not compiled while its package is imported.
                given = args[-1:] if name == "guvectorize" else args
                decorated = original(*given, **options)(function)
                records.append(Record(name, function, args, options, decorated))
                return decorated

            return decorate

        return decorator

    names = [f"{package}.{module}" for module in MODULES[package]]
    decorators = ("vectorize", "guvectorize", "jit", "njit")
    with mock.patch.multiple(numba, **{d: recording(d, getattr(numba, d)) for d in decorators}):
        modules = [*map(importlib.import_module, names)]
    for lazy in (x for module in modules for x in vars(module).values() if package == "numbagg"):
        if hasattr(lazy, "signature") and isinstance(getattr(lazy, "layout", None), str):
            records.append(Record("guvectorize", lazy.func, (lazy.signature, lazy.layout), {}))
    own = {each.name: each for each in records if each.function.__module__.startswith((*names,))}
    return sorted(own.values(), key=lambda each: zlib.crc32(each.name.encode()))


def sample(dtype, ndim, is_wild, random):
    """Some rows of an argument. Tame ones increase from 0 to 1, and wild ones have a NaN."""
    shape, kind = (ROWS, *[LENGTH] * ndim), np.dtype(dtype).kind
    if kind in "biu":
        values = random.integers(0, 2 if kind == "b" else LENGTH - 1, shape) if ndim else 2
        values = np.broadcast_to(values * (30 if ndim and dtype == np.uint8 else 1), shape)
    elif not is_wild:
        values = random.uniform(0.1, 0.9, shape)
    elif ndim:
        values = np.round(random.normal(2, 4, shape)) / 2
        values[-1, ..., 1] = np.nan
    else:
        values = random.integers(1, 4, shape)
    return (np.sort(values) if ndim and not is_wild else values).astype(dtype)


def declared(signature):
    types = numba.core.sigutils.normalize_signature(signature)[0]
    as_dtype = numba.np.numpy_support.as_dtype
    return [(as_dtype(getattr(each, "dtype", each)), getattr(each, "ndim", 0)) for each in types]


def guessed(function, dtype, other_ndim):
    """The parameters of a function that has no signature, from how its source uses each."""
    source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].body)
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is not parameter.empty:
            return
        if re.search(rf"\b{name}(\[[^]\[]*,|\[\w+\]\[|\.shape\[1\])", source):
            yield dtype, 2
        elif re.search(rf"\b{name}(\[|\.shape|\.size)|len\({name}\)| in {name}:", source):
            yield dtype, 1
        elif re.search(rf"(range|zeros|empty|ones)\([^)]*\b{name}\b|\[{name}\]", source):
            yield "int64", 0
        else:
            yield dtype, other_ndim


def signatures_of(record):
    listed = record.args[0] if len(record.args) > (record.decorator == "guvectorize") else []
    is_one = isinstance(listed, tuple) and record.decorator.endswith("jit")
    return (
        [*listed] if isinstance(listed, list | tuple) and not is_one else [listed] if listed else []
    )


def candidates(record):
    """Lists of parameters to try. numba decides which of them the function takes."""
    if listed := signatures_of(record):
        return [declared(each) for each in (listed[0], listed[-1])[: len(listed)]]
    if record.decorator == "guvectorize":
        return [[("float64", 1)] * len(re.findall(r"\(.*?\)", record.args[-1]))]
    ranks = [0] if record.decorator == "vectorize" else [0, 1]
    guesses = [(*guessed(record.function, t, n),) for t in ("float32", "float64") for n in ranks]
    return [*dict.fromkeys(guesses)]


def run(record, module, compiled, arguments, expected=None):
    """A function's results on copies of the arguments, and then whatever it leaves in them."""
    arguments = [x.copy() for x in arguments]
    if record.decorator == "guvectorize":
        compiled(*arguments)
        return arguments
    if record.decorator == "vectorize":
        return [compiled(*arguments)]
    if module is numba:
        rows = [compiled(*row) for row in zip(*arguments, strict=True)]
        rows = [row if isinstance(row, tuple) else (row,) for row in rows]
        first = numba.np.numpy_support.from_dtype(arguments[0].dtype)
        known = compiled.nopython_signatures
        used = [each for each in known if getattr(each.args[0], "dtype", each.args[0]) == first]
        types = (used or known)[-1].return_type
        types = [*types] if isinstance(types, numba.types.BaseTuple) else [types]
        dtypes = [numba.types.unliteral(getattr(each, "dtype", each)) for each in types]
        dtypes = map(numba.np.numpy_support.as_dtype, dtypes)
        return [*map(np.array, zip(*rows, strict=True), dtypes)]
    sides = ([str(x.shape[1:]) for x in side] for side in (arguments, expected))
    results = vectorize(compiled, signature="->".join(map(",".join, sides)))(*arguments)
    return [*results] if isinstance(results, tuple) else [results]


def trials_of(record):
    """Arguments that numba takes, each with what it gives."""
    options = {key: x for key, x in record.options.items() if key not in ("target", "parallel")}
    compile_once = functools.cache(record._replace(options=options | {"cache": False}).apply)
    # numba's fastmath leaves NaNs and infinities undefined.
    is_delicate = options.get("fastmath") or record.name in NEEDS_ORDER
    trials = []
    for parameters in candidates(record):
        with contextlib.suppress(Exception):
            if record.decorator == "guvectorize":
                ranks = [
                    len(re.findall(r"\w+", d)) for d in re.findall(r"\(.*?\)", record.args[-1])
                ]
                parameters = [(t, rank) for (t, _), rank in zip(parameters, ranks, strict=True)]
            compiled = compile_once(numba)
            for is_wild in (False,) if is_delicate else (False, True):
                with contextlib.suppress(Exception):
                    random = np.random.default_rng(0)
                    arguments = [sample(*each, is_wild, random) for each in parameters]
                    trials.append((arguments, run(record, numba, compiled, arguments)))
        if trials and not signatures_of(record):
            break
    return [each for each in trials if all(x.dtype.kind in "biufc" for x in each[1])]


def judge(record, trials):
    """The verdict, and the reason for any but "right"."""
    is_ufunc = record.decorator.endswith("vectorize")
    try:
        compiled = record.apply(numba_compat) if is_ufunc else record.decorated
        for arguments, expected in trials:
            results = run(record, numba_compat, compiled, arguments, expected)
            is_single = any(x.dtype in ("f4", "c8") for x in (*arguments, *expected))
            tolerance = 1e-4 if is_single else 1e-9
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(result, wanted, tolerance, tolerance / 10, strict=True)
    except CompileError as error:
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception as error:
        return "raised", repr(error)
    return "right", ""


def apart(function, *args):
    """The result of a call in another process, or None if that crashes or takes too long."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=lambda: writer.send(function(*args)))
    process.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(SECONDS) else None
    except EOFError:
        return None
    finally:
        process.kill()
        process.join()


def remembered(folder, record):
    """numba takes far longer to compile than we do, so its answers can be kept between runs."""
    path = folder and folder / re.sub(r"[<>]", "", record.name)
    if path and path.exists():
        return pickle.loads(path.read_bytes())
    trials = apart(trials_of, record)
    if path:
        path.write_bytes(pickle.dumps(trials))
    return trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", default=[*MODULES], help=", ".join(MODULES))
    parser.add_argument("--most", type=int, default=20, help="functions to try from each package")
    parser.add_argument("--skip", type=int, default=0, help="functions to pass over in each first")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep numba's answers")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    numba.njit(lambda x: x + 1)(1)  # load numba's tables once, and not in each process
    total = Counter()
    for package in options.packages:
        tally = Counter()
        for record in gather(package)[options.skip :][: options.most]:
            verdict, reason = "not counted", ""
            if trials := remembered(options.keep, record):
                verdict, reason = apart(judge, record, trials) or ("crashed", "or it did not end")
            tally[verdict] += 1
            if reason:
                print(f"{verdict}: {record.name}\n{textwrap.indent(reason.strip()[:500], '    ')}")
        print(package, dict(tally), flush=True)
        total += tally
    counted = total.total() - total["not counted"]
    print(f"{total['right']} of {counted} right ({total['right'] / counted:.0%}): {dict(total)}")
    return int(total["right"] < TARGET * counted or total["wrong"] + total["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
