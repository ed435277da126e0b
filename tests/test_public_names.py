"""The public names, their signatures and the commands' flags are those in `public_names.txt`.

Whatever is in that file stays supported. Add a line to it for a new name, and remove none.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import pytest

from command_tree import commands_of

PINNED = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8").splitlines()
MODULES = [
    "irloom",
    "fx_analysis",
    "gpu_vectorize",
    "gpu_vectorize.numba_compat",
    "graph_protocol",
    "graph_protocol.testing",
    "kernel_codegen",
    "libdevice_lowering",
    "onnx_analysis",
    "onnx_analysis.runtime",
]
NUMBA = "libdevice_lowering.numba"
SCRIPTS = ["irloom", "kernel-codegen", "onnx-analysis"]
# Users get these from a function or catch them. Only their members are public.
NOT_CONSTRUCTED = {
    "Assembly", "Binding", "CompileError", "CycleError", "Effects", "FusedModule", "Graph",
    "Library", "MemoryProfile", "ModelMetadata", "NodeArg", "OrtEpDevice", "OrtHardwareDevice",
    "OrtValue", "Parameter", "Resources", "Signature", "Slice", "StructuredGroup", "Transfer",
}  # fmt: skip
# For the package's own use, and not in the manual.
INTERNAL = {"kernel_codegen: Library.formulas", "irloom: FusedModule.__call__(*args, **kwargs)"}


def parameters(function):
    """A signature with no annotations and no `self`."""
    listed = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(listed))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (parameters(value) if callable(value) else "")
        return
    constructed = value.__name__ not in NOT_CONSTRUCTED and not issubclass(value, enum.Enum)
    yield name + (parameters(value.__init__) if constructed else "")
    fields = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    if not constructed:
        yield from (f"{name}.{field}" for field in fields or getattr(value, "_fields", ()))
    for member, definition in vars(value).items():
        public = member == "__call__" or not member.startswith("_")
        if public and (inspect.isfunction(definition) or isinstance(definition, property)):
            yield from describe(f"{name}.{member}", definition)


def names_of(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        lines = describe(f"{module_name}: {name}", getattr(module, name))
        yield from (line for line in lines if line not in INTERNAL)


def flags_of(script):
    cli = importlib.import_module(f"{script.replace('-', '_')}._cli")
    for command, parser in commands_of(cli).items():
        words = [
            "|".join(action.option_strings) or action.metavar or action.dest.upper()
            for action in parser._actions
            if not isinstance(action, argparse._HelpAction)
        ]
        yield " ".join([f"$ {script}", command, *words])


def pinned(prefix):
    return {line for line in PINNED if line.startswith(prefix)}


@pytest.mark.parametrize("module", MODULES)
def test_the_names_are_the_pinned_ones(module):
    assert set(names_of(module)) == pinned(f"{module}: ")


def test_the_numba_functions_are_those_of_the_table():
    pytest.importorskip("numba")
    table = importlib.import_module("libdevice_lowering").functions
    assert {f"__nv_{name}" for name in importlib.import_module(NUMBA).__all__} == set(table)


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_flags_are_the_pinned_ones(script):
    assert set(flags_of(script)) == pinned(f"$ {script} ")


@pytest.mark.parametrize("module", MODULES)
def test_every_function_and_class_has_a_docstring(module):
    module = importlib.import_module(module)
    values = {name: getattr(module, name) for name in module.__all__}
    # A dataclass with no docstring is given its signature as one.
    assert not [
        name
        for name, value in values.items()
        if callable(value) and (value.__doc__ or f"{name}(").startswith(f"{name}(")
    ]


def test_every_other_module_is_private(repository):
    packages = list(repository.glob("packages/*/src/*"))
    modules = {
        f"{package.name}.{path.stem}"
        for package in packages
        for path in package.glob("[!_]*")
        if path.suffix == ".py" or path.is_dir()
    }
    assert modules | {package.name for package in packages} == {*MODULES, NUMBA}
