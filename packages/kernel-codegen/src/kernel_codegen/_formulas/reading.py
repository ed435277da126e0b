"""Whether a formula and its schema suit each other. gpu-vectorize's front end judges the rest."""

from __future__ import annotations

import ast
import builtins
import keyword
import re
from collections.abc import Iterator, Sequence, Set
from functools import partial

from gpu_vectorize._internal import (
    FORMULA_NAMES,
    CompileError,
    Function,
    parse_formula,
    parse_source,
)
from kernel_codegen._formulas.activations import ACTIVATIONS
from kernel_codegen._schema.dispatcher import with_python_names
from kernel_codegen._schema.entries import Entry
from kernel_codegen._schema.model import TENSOR, Argument, Schema
from kernel_codegen._schema.parser import BASE_TYPES, MAX_LENGTH
from kernel_codegen._schema.problems import Problems, suggest

# The types that a formula can read, each with its member of `runtime::Role`.
ROLES = {"Tensor": "Tensor", "Tensor?": "Optional", "Scalar": "Scalar"} | dict.fromkeys(
    ("float", "int", "SymInt", "bool"), "Number"
)
# With more, the second derivative's operands overflow the 4 KB of a CUDA kernel's parameters.
MAX_TENSORS = MAX_NUMBERS = 16
# A formula is compiled for each way to leave some optional tensors out.
MAX_OPTIONAL, MAX_RESULTS = 4, 8

_SCOPE = {**FORMULA_NAMES, **ACTIVATIONS}
_FUNCTIONS = (
    "The functions are those of `math`, NumPy's ufuncs, most of `scipy.special`, and PyTorch's "
    "activations, such as `gelu`."
)
_EXPRESSION_KEYWORDS = {"and", "or", "not", "if", "else", "for", "in", "is"}
_EXPRESSION_KEYWORDS |= {"False", "None", "True"}


def read_formula(entry: Entry, problems: Problems) -> Function | None:
    """The formula as a function, or None after reporting mistakes.

    It takes the tensors and numbers, and then whether each optional tensor is given.
    """
    errors = problems.errors
    for message, remedy in _unsuitable(entry.schema):
        problems.error(entry.line, "bad-variant", message, remedy)
    arguments = with_python_names(entry.schema.arguments)
    text = str(entry.formula)
    # An argument called `lambda` may be written so, though Python knows it as `lambda_`.
    for old, new in zip(entry.schema.arguments, arguments, strict=True):
        if keyword.iskeyword(old.name) and old.name not in _EXPRESSION_KEYWORDS:
            text = re.sub(rf"\b{old.name}\b", new.name, text)
    if len(text) > MAX_LENGTH:
        message = f"the formula is longer than {MAX_LENGTH} characters"
        problems.error(entry.lines["formula"], "too-large", message, "Split the operator.")
        return None
    operands = [argument.name for argument in arguments if str(argument.type) in ROLES]
    parameters = list(dict.fromkeys(operands))
    try:
        parse_formula(text, parameters)  # It checks that this is one expression.
        function = parse_source(f"lambda {', '.join(parameters)}: (\n{text}\n)", _SCOPE)
        if optional := {argument.name for argument in arguments if is_optional(argument)}:
            function = _with_flags(function, parameters, optional)
    except CompileError as error:
        report(error, entry, problems)
        return None
    tree = ast.parse(f"(\n{text}\n)")
    _check_names(tree, entry, problems)
    _check_attributes(tree, entry, problems)
    is_sound = parameters == operands and all(
        argument.type.base in BASE_TYPES for argument in arguments
    )
    return function if is_sound and problems.errors == errors else None


def is_optional(argument: Argument) -> bool:
    return str(argument.type) == "Tensor?"


def _with_flags(function: Function, parameters: Sequence[str], optional: Set[str]) -> Function:
    """For `(x, bias)`, this is `lambda x0, x1, has1: f(x0, x1) if has1 else f(x0, None)`."""
    names = [f"x{n}" for n in range(len(parameters))]
    positions = [n for n, name in enumerate(parameters) if name in optional]

    def choose(given: list[str], open_positions: Sequence[int]) -> str:
        if not open_positions:
            return f"f({', '.join(given)})"
        n, *rest = open_positions
        without = [*given[:n], "None", *given[n + 1 :]]
        return f"({choose(given, rest)} if has{n} else {choose(without, rest)})"

    header = ", ".join([*names, *(f"has{n}" for n in positions)])
    return parse_source(f"lambda {header}: {choose(names, positions)}", {"f": function.target})


def report(error: CompileError, entry: Entry, problems: Problems) -> None:
    """Report one of the front end's complaints at the formula's line."""
    # The front end's own remedies are about `vectorize`.
    remedy = "A formula is one Python expression of numbers and math functions."
    message = f"{error.reason}, at column {error.column} of the formula"
    problems.error(entry.lines["formula"], "bad-formula", message, remedy)


def _unsuitable(schema: Schema) -> Iterator[tuple[str, str]]:
    if schema.kind != "functional" or any(argument.alias for argument in schema.arguments):
        remedy = "Give only the functional variant. The in-place and out ones come with it."
        yield f"{schema.name} has a formula, but writes to an argument or aliases one", remedy
    elif {(result.type, result.alias) for result in schema.returns} != {(TENSOR, "")}:
        remedy = "End the schema with `-> Tensor`, or `-> (Tensor, Tensor)` for a tuple."
        yield "a formula gives new tensors", remedy
    roles = [ROLES.get(str(argument.type)) for argument in schema.arguments]
    if all(a.type.base in BASE_TYPES and a.type != TENSOR for a in schema.arguments):
        yield (
            "a formula needs a tensor argument that is not optional",
            "Start the arguments with `Tensor self`.",
        )
    numbers = roles.count("Number") + roles.count("Scalar")
    if roles.count("Optional") > MAX_OPTIONAL or len(schema.returns) > MAX_RESULTS:
        message = f"a formula has at most {MAX_OPTIONAL} optional tensors and {MAX_RESULTS} results"
        yield message, "Split the operator."
    # A result counts as a tensor in the derivatives, which take its gradient.
    tensors = roles.count("Tensor") + roles.count("Optional") + len(schema.returns[1:])
    if tensors > MAX_TENSORS or numbers > MAX_NUMBERS:
        message = f"a formula takes at most {MAX_TENSORS} tensors and {MAX_NUMBERS} numbers"
        yield message, "Split the operator."


def _check_names(tree: ast.AST, entry: Entry, problems: Problems) -> None:
    """The front end stops at its first complaint, so names are checked here, all at once."""
    line = entry.lines["formula"]
    error = partial(problems.error, line)
    arguments = {a.name: a for a in with_python_names(entry.schema.arguments)}
    nodes = list(ast.walk(tree))
    names = sorted((n for n in nodes if isinstance(n, ast.Name)), key=lambda n: n.col_offset)
    known = {*arguments, *FORMULA_NAMES, "np", "math"}
    known.update(name.id for name in names if isinstance(name.ctx, ast.Store))
    known.update(node.arg for node in nodes if isinstance(node, ast.arg))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    for name in names:
        is_function = name.id in ACTIVATIONS or hasattr(builtins, name.id)
        if name.id not in known and not (name in called and is_function):
            near = _SCOPE if name in called else arguments
            remedy = _FUNCTIONS if name in called else f"The arguments are {', '.join(arguments)}."
            message = f"the formula uses {name.id!r}, which is no argument and no math function"
            error("unknown-name", message, suggest(name.id, near, remedy))
    used = {name.id for name in names}
    for key, argument in arguments.items():
        type_ = argument.type
        # A tensor is never ignored, since it takes part in broadcasting.
        is_read = key in used or type_.base == "Tensor"
        if is_read and str(type_) not in ROLES and type_.base in BASE_TYPES:
            remedy = "A formula reads Tensor, Scalar, float, int and bool arguments, and `Tensor?`."
            error("unsupported-type", f"a formula cannot take `{type_} {key}`", remedy)
        elif key not in used:
            message = f"the formula does not use {key!r}"
            problems.warning(line, "unused-argument", message, "Use it, or remove it.")


def _check_attributes(tree: ast.AST, entry: Entry, problems: Problems) -> None:
    """On one element, `self.sum()` and `np.mean(self)` would be valid, and would mislead."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute):
            continue
        in_module = isinstance(node.value, ast.Name) and node.value.id in ("np", "math")
        if not in_module or node.attr not in FORMULA_NAMES:
            remedy = "A formula sees one element. For anything else, write a structured kernel."
            if node.attr in _SCOPE:
                remedy = f"Call it as a function: `{node.attr}(x)`."
            message = f"a formula cannot use `.{node.attr}`"
            problems.error(entry.lines["formula"], "bad-formula", message, remedy)
