"""Defining the operators in PyTorch's dispatcher, and what their writing variants share."""

from __future__ import annotations

import ctypes
import hashlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import torch

from . import _native
from ._autograd import Derivatives, as_tuple, autograd_kernel, bind, call
from ._private import pytree, schemas_named

# A registration lasts only as long as its library object.
_LIBRARIES: list[torch.library.Library] = []


@dataclass(kw_only=True)
class Operator:
    """The schemas of an operator's variants. Those that write to an argument return nothing."""

    functional: str
    in_place: str | None = None
    out: str | None = None
    tags: Sequence[str] = ()

    # Whether a result may be stored in a tensor of another dtype.
    casts = False
    implied_tags: ClassVar[Sequence[str]] = ("pt2_compliant_tag",)

    def schemas(self) -> list[str]:
        return [schema for schema in (self.functional, self.in_place, self.out) if schema]

    def register(self, library: torch.library.Library) -> None:
        """Add the kernels that are written in Python."""
        raise NotImplementedError

    def _register(
        self, library: torch.library.Library, rules: Derivatives, fake: Callable[..., Any] | None
    ) -> None:
        functional = rules.op
        library.impl(functional, autograd_kernel(rules), "AutogradOther")
        if fake:
            torch.library.register_fake(functional, fake, lib=library, allow_override=True)
        for schema in filter(None, (self.in_place, self.out)):
            op = lookup(library, schema)
            copying = partial(self._write, op, functional, True)
            in_place = schema is self.in_place
            library.impl(op, copying if in_place else partial(_refuse, op), "AutogradOther")
            # PyTorch's fallbacks for these keys expect the written tensor to be returned.
            for key in ("Negative", "Conjugate", *["FuncTorchBatched"] * in_place):
                library.impl(op, copying, key)
            if fake:
                checking = partial(self._write, op, functional, False)
                torch.library.register_fake(op, checking, lib=library, allow_override=True)

    def _write(self, op: Any, functional: Any, copies: bool, /, *args: Any, **kwargs: Any) -> None:
        """A writing variant by way of the functional one. Unless it `copies`, it only checks."""
        arguments = bind(op, args, kwargs)
        inputs = len(functional._schema.arguments)
        targets = arguments[inputs:] or arguments[:1]
        # The backward pass needs the old values of what is about to be overwritten.
        arguments = pytree.tree_map(lambda x: x.clone() if x is targets[0] else x, arguments)
        results = as_tuple(call(functional, arguments[:inputs]))
        for target, result in zip(targets, results, strict=True):
            self._check_target(op.name(), target, result)
            if copies:
                target.copy_(result)

    def _check_target(self, name: str, target: torch.Tensor, result: torch.Tensor) -> None:
        fits = self.casts and torch.can_cast(result.dtype, target.dtype)
        if not fits and result.dtype != target.dtype:
            raise RuntimeError(f"{name}: a {result.dtype} result can't be cast to {target.dtype}")
        if target.shape != result.shape:
            shapes = f"{list(result.shape)}, but the tensor to hold it has {list(target.shape)}"
            raise RuntimeError(f"{name}: the result has shape {shapes}")


def register(namespace: str, operators: Sequence[Operator]) -> tuple[Any, dict[str, Any]]:
    """Load the native library, and register the operators.

    Returns `torch.ops.<namespace>`, and the C++ callable that each `name.overload` in it wraps.
    """
    package = Path(__file__).resolve().parent
    native = ctypes.CDLL(str(_native.find_or_build(package)))
    schemas = [schema for operator in operators for schema in operator.schemas()]
    library = torch.library.Library(_free_namespace(namespace, schemas, package), "FRAGMENT")
    _LIBRARIES.append(library)
    for operator in operators:
        # A tag that this version of PyTorch lacks could have no effect in it.
        names = dict.fromkeys((*operator.implied_tags, *operator.tags))
        tags = [torch.Tag.__members__[name] for name in names if name in torch.Tag.__members__]
        for schema in operator.schemas():
            library.define(schema, tags=tags)
    native.register_kernels.restype = ctypes.c_char_p
    if failure := native.register_kernels(library.ns.encode()):
        raise _native.BuildError(failure.decode(errors="replace"))
    for operator in operators:
        operator.register(library)
    overloads = (lookup(library, schema) for schema in schemas)
    return getattr(torch.ops, library.ns), {op.__name__: op._op for op in overloads}


def lookup(library: torch.library.Library, schema: str) -> Any:
    """The overload that has this schema."""
    name, _, overload = schema.partition("(")[0].partition(".")
    return getattr(getattr(getattr(torch.ops, library.ns), name), overload or "default")


def out_keywords(out: torch.Tensor | Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    """The dispatcher's names for what a user passes as `out=`."""
    if isinstance(out, torch.Tensor):
        return {"out": out}
    return {f"out{position}": tensor for position, tensor in enumerate(out)}


def _free_namespace(wanted: str, schemas: Sequence[str], package: Path) -> str:
    """PyTorch cannot replace an operator, so a rebuilt library takes a namespace of its own.

    That name depends on the sources, since `torch.compile` caches graphs by operator names.
    """
    names = {schema.partition("(")[0].partition(".")[0] for schema in schemas}

    def is_free(namespace: str) -> bool:
        return not any(schemas_named(f"{namespace}::{n}") for n in names)

    if is_free(wanted):
        return wanted
    rules = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    version = hashlib.sha256(_native.fingerprint(package).encode() + rules).hexdigest()[:8]
    chosen = next(filter(is_free, (f"{wanted}_{version}_{number}" for number in count())))
    message = f"torch.ops.{wanted} has operators of these names, so these are in torch.ops.{chosen}"
    warnings.warn(message, stacklevel=3)
    return chosen


def _refuse(op: Any, /, *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        f"{op.name()}: functions with out= arguments don't support automatic differentiation, "
        "but one of the arguments requires grad or has a tangent"
    )
