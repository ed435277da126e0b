"""The containers around a program's inputs and outputs, which the file gives as pytree specs."""

from __future__ import annotations

import contextlib
import importlib
import json
import re
from typing import Any

from fx_analysis._archive.errors import ArchiveError, NeedsTrust, quoted
from fx_analysis._archive.text import guard_string, parse_json, variable
from fx_analysis._private import pytree

# Defining one of these classes registers it. No other module is imported for a file's sake.
_TRANSFORMERS_OUTPUT = re.compile(
    r"(transformers\.(modeling_outputs|cache_utils|models\.[a-z]\w*\.modeling_\w+))\.[A-Z]\w*",
    re.ASCII,
)


def output_spec(text: str) -> str:
    protocol, root = _parse(text)
    _check(root, in_guards=False)
    return json.dumps([protocol, root])


def input_spec(text: str) -> str:
    protocol, root = _parse(text)
    _check(root, in_guards=True)
    match root:
        case {"children_spec": [{"type": "builtins.tuple"}, {"type": "builtins.dict"} as kwargs]}:
            for name in parse_json(kwargs["context"]):
                variable(str(name))
    return json.dumps([protocol, root])


def missing_type(name: str) -> ArchiveError:
    return ArchiveError(
        f"the program takes or returns a {name}, which cannot be found; install the package that "
        "defines it and register it as a pytree node, or export a model that uses plain tuples"
    )


def is_registered(name: str) -> bool:
    # torch files all types that were registered without a name under one placeholder.
    is_placeholder = name == pytree.NO_SERIALIZED_TYPE_NAME_FOUND
    return name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE and not is_placeholder


def _parse(text: str) -> tuple[int, Any]:
    match parse_json(text):
        case [1, root]:
            return 1, root
    raise ArchiveError(f"{quoted(text)} is not a pytree spec")


def _check(spec: Any, *, in_guards: bool) -> None:
    match spec:
        case {"type": None, "context": None, "children_spec": []}:
            return
        case {"type": "collections.namedtuple", "context": str(name), "children_spec": list()}:
            _find_type(name)
        case {"type": str(name), "context": context, "children_spec": list()}:
            # A type with a reader of its own can do anything: `defaultdict`'s imports a module.
            reader = pytree.SUPPORTED_SERIALIZED_TYPES[_find_type(name)].from_dumpable_context
            if reader is not None or not isinstance(context, str):
                raise NeedsTrust(f"the program takes or returns a {quoted(name)}")
            _check_context(parse_json(context), in_guards=in_guards)
        case _:
            raise ArchiveError(f"{quoted(spec)} is not a pytree spec")
    for child in spec["children_spec"]:
        _check(child, in_guards=in_guards)


def _find_type(name: str) -> type:
    """A type that this process has registered, or one of transformers' outputs."""
    if not is_registered(name):
        known = _TRANSFORMERS_OUTPUT.fullmatch(name)
        if known is None:
            raise NeedsTrust(
                f"the program takes or returns a {quoted(name)}, which needs an import"
            )
        with contextlib.suppress(ImportError):
            importlib.import_module(known[1])
        if not is_registered(name):
            raise missing_type(name)
    return pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name]


def _check_context(context: Any, *, in_guards: bool) -> None:
    """Keys and field names. A JSON object stands for an enum or a class, which is imported."""
    if isinstance(context, dict):
        raise NeedsTrust(f"a container's keys have the object {quoted(context)}")
    if isinstance(context, list):
        for item in context:
            _check_context(item, in_guards=in_guards)
    elif isinstance(context, str) and in_guards:
        guard_string(context)
