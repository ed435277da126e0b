"""One entry of the file: its keys, and the mistakes that show without looking at another entry."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from kernel_codegen._schema.document import Node
from kernel_codegen._schema.model import Argument, Constant, OperatorName, Schema, Symbol, Type
from kernel_codegen._schema.parser import (
    BASE_TYPES,
    Report,
    parse_name,
    parse_precomputed,
    parse_schema,
)
from kernel_codegen._schema.problems import Problems, suggest

_KEYS = "func formula structured structured_delegate structured_inherits precomputed dispatch tags"
# These steer the generation of PyTorch's own bindings. They are accepted and have no effect.
_ATEN_KEYS = (
    "autogen category_override cpp_no_default_args device_check device_guard manual_cpp_binding "
    "manual_kernel_registration python_module ufunc_inner_loop "
    "use_const_ref_for_mutable_tensors variants"
)
KEYS = frozenset(f"{_KEYS} {_ATEN_KEYS}".split())

_TAGS = (
    "core cudagraph_unsafe data_dependent_output dynamic_output_shape flexible_layout "
    "maybe_aliasing_or_mutating needs_contiguous_strides needs_exact_strides "
    "needs_fixed_stride_order nondeterministic_bitwise nondeterministic_seeded pointwise "
    "pt2_compliant_tag reduction view_copy"
)
# These describe how one of ATen's variants returns its argument, which those made here never do.
_VARIANT_TAGS = "generated inplace inplace_view out out_variant"

_BACKENDS = "CPU CUDA HIP XLA MPS IPU XPU HPU VE Lazy MTIA PrivateUse1 PrivateUse2 PrivateUse3 Meta"
_LAYOUTS = ("", "Quantized", "Sparse", "SparseCsr", "NestedTensor", "Autograd")
DISPATCH_KEYS = frozenset(
    {layout + backend for layout in _LAYOUTS for backend in _BACKENDS.split()}
    | {"CompositeImplicitAutograd", "CompositeImplicitAutogradNestedTensor"}
    | {"CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"}
    | {"MkldnnCPU", "ZeroTensor", "Autograd", "Vulkan", "Metal"}
)

# The named defaults of each type, with the Python expressions that they stand for.
SYMBOLS = {
    "int": {"Mean": "1"},
    "Layout": {"strided": "torch.strided"},
    "MemoryFormat": {"contiguous_format": "torch.contiguous_format"},
    "ScalarType": {"long": "torch.int64", "float": "torch.float32", "complex": "torch.complex64"},
}
_DEFAULT_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("int", "SymInt", "DeviceIndex"), (int,)),
    **dict.fromkeys(("bool", "SymBool"), (bool,)),
    **dict.fromkeys(("str", "Device"), (str,)),
    "float": (int, float),
    "Scalar": (bool, int, float),
}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_CPP_NAME = re.compile(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*", re.ASCII)


@dataclass(frozen=True)
class Precomputed:
    """What `meta` hands to `impl`: values in place of arguments, and values after them."""

    replace: Mapping[str, tuple[Argument, ...]] = field(default_factory=dict)
    add: tuple[Argument, ...] = ()

    @property
    def values(self) -> tuple[Argument, ...]:
        return (*(value for values in self.replace.values() for value in values), *self.add)


@dataclass(frozen=True, eq=False)
class Entry:
    """One `- func:` item. `lines` has the line of each key, and `dispatch` a kernel per key."""

    schema: Schema
    lines: Mapping[str, int]
    formula: str | None = None
    structured: bool = False
    delegate: OperatorName | None = None
    inherits: str | None = None
    precomputed: Precomputed = Precomputed()
    dispatch: Mapping[str, str] = field(default_factory=dict)
    tags: frozenset[str] = frozenset()

    @property
    def name(self) -> OperatorName:
        return self.schema.name

    @property
    def line(self) -> int:
        return self.lines["func"]


class EntryReader:
    """Reads the keys of one item, and reports each mistake at the line of its key."""

    def __init__(self, item: Node, problems: Problems) -> None:
        self._line = item.line
        self._keys = item.value if isinstance(item.value, dict) else {}
        self._problems = problems

    def entry(self) -> Entry | None:
        """The entry, or None if its schema cannot be made out."""
        for key in sorted(self._keys.keys() - KEYS):
            remedy = suggest(key, sorted(KEYS), f"The keys are {', '.join(_KEYS.split())}.")
            self._report(key)("unknown-key", f"unknown key {key!r}", remedy)
        if "func" not in self._keys:
            remedy = "Start it with `- func: namespace::name(Tensor self) -> Tensor`."
            self._problems.error(self._line, "missing-func", "the entry has no `func`", remedy)
        text = self._text("func")
        schema = parse_schema(text, self._report("func")) if text else None
        formula, structured = self._text("formula"), self._flag("structured")
        delegate, inherits = self._delegate(schema), self._text("structured_inherits")
        precomputed, dispatch = self._precomputed(schema), self._dispatch()
        tags = self._tags()
        self._check_combination(structured)
        if schema is None:
            return None
        _check_schema(schema, structured, self._report("func"))
        lines = {key: node.line for key, node in self._keys.items()}
        return Entry(
            schema, lines, formula, structured, delegate, inherits, precomputed, dispatch, tags
        )

    def name(self) -> OperatorName | None:
        """The operator's name alone, which may be clear though the rest of the schema is not."""
        text = self._keys["func"].value if "func" in self._keys else ""
        return parse_name(text.partition("(")[0], lambda *_: None) if type(text) is str else None

    def _report(self, key: str) -> Report:
        return partial(self._problems.error, self._keys[key].line)

    def _text(self, key: str) -> str | None:
        if key not in self._keys:
            return None
        value = self._keys[key].value
        if value and isinstance(value, str):
            return value
        remedy = "Give it a value, in quotes if that holds `: ` or starts with `[`, `{` or `- `."
        self._report(key)("bad-value", f"`{key}` needs text", remedy)
        return None

    def _flag(self, key: str) -> bool:
        text = (self._text(key) or "false").lower()
        if text not in _BOOLEANS:
            self._report(key)("bad-value", f"`{key}` is not a boolean", "Write True or False.")
        return _BOOLEANS.get(text, True)

    def _delegate(self, schema: Schema | None) -> OperatorName | None:
        if not (text := self._text("structured_delegate")):
            return None
        namespace = schema.name.namespace if schema else "aten"
        return parse_name(text, self._report("structured_delegate"), namespace)

    def _tags(self) -> frozenset[str]:
        """Names from `torch.Tag`. A later PyTorch may have more than are known here."""
        if (node := self._keys.get("tags")) is None:
            return frozenset()
        tags = set()
        for item in node.value if isinstance(node.value, list) else [node]:
            if not isinstance(item.value, str):
                remedy = "Write `tags: pointwise`, or a list such as `[core, pointwise]`."
                self._problems.error(item.line, "bad-value", "`tags` needs names", remedy)
                continue
            names = set(item.value.replace(",", " ").split())
            for tag in sorted(names - set(_VARIANT_TAGS.split())):
                tags.add(tag)
                if tag not in _TAGS.split():
                    remedy = suggest(tag, _TAGS.split(), "It counts only if `torch.Tag` has it.")
                    self._problems.warning(item.line, "unknown-tag", f"unknown tag {tag!r}", remedy)
        return frozenset(tags)

    def _dispatch(self) -> dict[str, str]:
        table = self._keys["dispatch"].value if "dispatch" in self._keys else {}
        if not isinstance(table, dict):
            remedy = "Below it, write lines such as `CPU: name_out_cpu`."
            self._report("dispatch")("bad-value", "`dispatch` needs a mapping", remedy)
            return {}
        kernels: dict[str, str] = {}
        for keys, kernel in table.items():
            report = partial(self._problems.error, kernel.line)
            if not (isinstance(kernel.value, str) and _CPP_NAME.fullmatch(kernel.value)):
                report("bad-value", "the kernel is not a C++ name", "Name it like `name_out_cpu`.")
            for key in map(str.strip, keys.split(",")):
                if key not in DISPATCH_KEYS:
                    remedy = suggest(key.upper(), ("CPU", "CUDA"), "The usual keys are CPU, CUDA.")
                    remedy = suggest(key, sorted(DISPATCH_KEYS), remedy)
                    report("unknown-dispatch-key", f"unknown dispatch key {key!r}", remedy)
                elif key in kernels:
                    report("duplicate-key", f"{key} has two kernels", "Keep one of them.")
                kernels[key] = kernel.value if isinstance(kernel.value, str) else ""
        return kernels

    def _precomputed(self, schema: Schema | None) -> Precomputed:
        if (node := self._keys.get("precomputed")) is None:
            return Precomputed()
        replace: dict[str, tuple[Argument, ...]] = {}
        add: list[Argument] = []
        for line in node.value if isinstance(node.value, list) else [node]:
            report = partial(self._problems.error, line.line)
            if not isinstance(line.value, str):
                report("bad-value", "`precomputed` needs text", "Write `- dim -> int dim`.")
            elif parsed := parse_precomputed(line.value, report):
                name, values = parsed
                if schema:
                    _check_replacement(name, values, schema, replace, report)
                if name:
                    replace[name] = tuple(values)
                else:
                    add += values
        result = Precomputed(replace, tuple(add))
        arguments = {argument.name: argument for argument in schema.arguments} if schema else {}
        if replace.keys() <= arguments.keys():
            kept = (argument for name, argument in arguments.items() if name not in replace)
            _check_distinct([*result.values, *kept], self._report("precomputed"))
        return result

    def _check_combination(self, structured: bool) -> None:
        forms = [key for key in ("formula", "structured_delegate") if key in self._keys]
        clashes = [*forms, *["structured"] * structured]
        if "formula" in forms and "dispatch" in self._keys:
            clashes.append("dispatch")
        if len(clashes) > 1:
            message = f"`{clashes[0]}` and `{clashes[1]}` exclude each other"
            remedy = "An entry has a formula, is a structured out variant, or delegates to one."
            self._report(clashes[0])("conflicting-keys", message, remedy)
        for key in ("precomputed", "structured_inherits"):
            if key in self._keys and not structured:
                remedy = "Put it on the out variant, beside `structured: True`."
                self._report(key)("conflicting-keys", f"`{key}` needs `structured: True`", remedy)


def _check_replacement(
    name: str, values: list[Argument], schema: Schema, replaced: Iterable[str], report: Report
) -> None:
    names = [argument.name for argument in schema.inputs]
    if name and name not in names:
        remedy = suggest(name, names, f"The arguments are {', '.join(names)}.")
        report("unknown-name", f"`precomputed` replaces {name!r}, which is no argument", remedy)
    elif name in replaced:
        report("duplicate-name", f"{name!r} is replaced twice", "List its values on one line.")
    if any(value.default or value.alias for value in values):
        message = "a precomputed value has a default or an alias annotation"
        report("bad-value", message, "Give only its type and name.")


def _check_schema(schema: Schema, structured: bool, report: Report) -> None:
    _check_distinct(schema.arguments, report)
    _check_distinct(schema.returns, report)
    positional = [argument for argument in schema.arguments if not argument.keyword_only]
    written = [a for a in positional if a.is_written and not schema.name.is_in_place]
    # A few of ATen's own operators take `out` by position on purpose.
    says_out = "out" in (schema.name.overload, *(argument.name for argument in written))
    wants_out = structured or (says_out and schema.name.namespace != "aten")
    if written and wants_out and not schema.outs:
        message = f"the out argument {written[0].name!r} is not keyword-only"
        report("missing-star", message, f"Put `*, ` before `{written[0]}`.")
        positional = [argument for argument in positional if not argument.is_written]
    for before, argument in pairwise(positional):
        if before.default and not argument.default:
            message = f"{argument.name!r} has no default, but follows an argument that has one"
            report("missing-star", message, f"Give it one, or put `*, ` before `{argument}`.")
    for argument in schema.arguments:
        if argument.default and not _fits(argument.default.value, argument.type):
            message = f"{argument.default} is no default for `{argument.type} {argument.name}`"
            report("bad-default", message, _default_remedy(argument))


def _check_distinct(arguments: Iterable[Argument], report: Report) -> None:
    for name, count in Counter(argument.name for argument in arguments).items():
        if name and count > 1:
            report("duplicate-name", f"the name {name!r} is used {count} times", "Rename one.")


def _fits(value: Constant, type_: Type) -> bool:
    if type_.base not in BASE_TYPES:
        return True  # The type has been reported.
    if type_.is_optional:
        return value is None or _fits(value, type_.inner)
    if type_.is_list:
        if isinstance(value, tuple):
            return all(_fits(item, type_.inner) for item in value)
        return bool(type_.size) and type(value) is int and type_.base in ("int", "SymInt")
    if isinstance(value, Symbol):
        return value.name in SYMBOLS.get(type_.base, ())
    return type(value) in _DEFAULT_TYPES.get(type_.base, ())


def _default_remedy(argument: Argument) -> str:
    value = argument.default and argument.default.value
    if value is None:
        return f"Make the type optional: `{argument.type}?`."
    if argument.type.base == "str":
        return "Put the text in quotes."
    names = ("True", "False") if argument.type.base == "bool" else SYMBOLS.get(argument.type.base)
    remedy = f"Write a value of type {argument.type}."
    return suggest(value.name, names, remedy) if isinstance(value, Symbol) and names else remedy
