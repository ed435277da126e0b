"""The options of `vectorize`, checked and put in one form."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._ir import Type, type_named
from gpu_vectorize._python.functions import Function
from gpu_vectorize._vectorize.calls.libraries import type_of_dtype
from gpu_vectorize._vectorize.calls.signature import Signature
from graph_protocol._support import did_you_mean

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Options(NamedTuple):
    """`excluded` has both the name and the position of a parameter, however it was given.

    `dtype` is the keyword of a call: the type that arguments and results are converted to.
    """

    otypes: tuple[Type, ...] | None
    excluded: frozenset[int | str]
    signature: Signature | None
    cache: bool
    fastmath: bool
    dtype: Type | None = None


def parse_type(dtype: Any) -> Type:
    """The type for a dtype of NumPy's or torch's, or for anything that `np.dtype` takes."""
    if isinstance(dtype, Type):
        return dtype
    if dtype is None:
        raise TypeError("None is not a dtype")
    named = type_named(str(dtype).removeprefix("torch."))
    return named or type_of_dtype(np.dtype(dtype).newbyteorder("="))


def parse_otypes(otypes: Any) -> tuple[Type, ...] | None:
    """Takes a string of type codes or a list of dtypes, as NumPy does."""
    if otypes is None:
        return None
    if isinstance(otypes, str):
        if type_named(otypes) or not set(otypes) <= set(np.typecodes["All"]):
            raise ValueError(
                f"invalid otypes {otypes!r}: a string is a type code per output, such as 'fd'; "
                "put names in a list, such as ['float32']"
            )
    elif not isinstance(otypes, Iterable):
        raise ValueError(f"invalid otypes {otypes!r}: give a list, with a dtype per output")
    types = tuple(map(parse_type, otypes))
    if not types:
        raise ValueError("otypes is empty: give a dtype per output, or None")
    return types


def parse_excluded(excluded: Any, function: Function) -> frozenset[int | str]:
    if excluded is None:
        return frozenset()
    parameters = function.signature.parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    positional = [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
    keys: set[Any] = set([excluded] if isinstance(excluded, str | numbers.Integral) else excluded)
    for key in keys:
        if isinstance(key, str):
            known = key in parameters or inspect.Parameter.VAR_KEYWORD in kinds
        elif isinstance(key, numbers.Integral):
            is_open = inspect.Parameter.VAR_POSITIONAL in kinds
            known = int(key) >= 0 and (int(key) < len(positional) or is_open)
        else:
            raise TypeError(f"excluded holds names and positions, not {key!r}")
        if not known:
            hint = did_you_mean(str(key), parameters)
            raise ValueError(f"excluded: {function.name} has no parameter {key!r}{hint}")
    for aliases in enumerate(positional):
        if not keys.isdisjoint(aliases):
            keys.update(aliases)
    return frozenset(keys)


def parse_identity(identity: Any) -> Any:
    if identity is not None and not isinstance(identity, numbers.Number | np.bool_):
        raise TypeError(f"identity must be a number or None, not {identity!r}")
    return identity


def call_keywords(function: Function) -> tuple[str, ...]:
    """The keywords that a call keeps for itself, since the function would not take them."""
    parameters = function.signature.parameters.values()
    if any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters):
        return ()
    own = {p.name for p in parameters if p.kind is not inspect.Parameter.POSITIONAL_ONLY}
    return tuple(name for name in ("axis", "axes", "keepdims", "dim", "dtype") if name not in own)
