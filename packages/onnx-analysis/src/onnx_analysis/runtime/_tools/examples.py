"""Inputs on which to try a model, for the commands."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graph_protocol import InputError
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation import facts
from onnx_analysis._propagation.pins import Pins, Shapes, Values
from onnx_analysis.runtime._import.values import Array

_MOST_ELEMENTS = 1 << 28


def input_dtypes(model: ir.Model) -> dict[str, np.dtype[Any] | None]:
    """None for what is no numeric tensor. The inputs that have a default come last."""
    inputs = sorted(model.graph.inputs, key=lambda value: value.const_value is not None)
    dtypes: dict[str, np.dtype[Any] | None] = {}
    for value in inputs:
        fact = facts.declared(value)
        is_numeric = not fact.wrappers and fact.dtype not in (facts.UNDEFINED, ir.DataType.STRING)
        dtypes[str(value.name)] = fact.dtype.numpy() if is_numeric else None
    return dtypes


def example_feed(
    model: ir.Model, arrays: Mapping[str, Array], shapes: Shapes, values: Values
) -> dict[str, Array]:
    """`arrays` and `values`, and for the other inputs seeded normal floats, or ones."""
    pins = Pins(ModelIndex(model), {**{k: x.shape for k, x in arrays.items()}, **shapes}, values)
    feed, random = dict(arrays), np.random.default_rng(0)
    for value in model.graph.inputs:
        name, fact = str(value.name), pins.input_fact(value)
        if name in feed or (value.const_value is not None and value not in pins):
            continue
        if fact.wrappers or fact.dtype in (facts.UNDEFINED, ir.DataType.STRING):
            raise InputError(f"the input {name!r} is not a numeric tensor, so it cannot be made up")
        if (sizes := fact.sizes) is None:
            shape = facts.show_shape(fact.shape)
            raise InputError(
                f"the input {name!r} has the open shape {shape}; give --shape or --inputs"
            )
        if math.prod(sizes) > _MOST_ELEMENTS:
            raise InputError(f"the input {name!r} would have over {_MOST_ELEMENTS:,} elements")
        made = random.standard_normal(sizes) if fact.dtype.is_floating_point() else np.ones(sizes)
        feed[name] = np.asarray(made, fact.dtype.numpy()) if fact.data is None else fact.data
    return feed
