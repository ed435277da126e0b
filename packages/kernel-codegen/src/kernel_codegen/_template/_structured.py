"""The Python half of an operator that is written by hand: the rules in `kernels/<name>.py`."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ._autograd import Derivatives, Tensors, as_tuple, bind, call
from ._registration import Operator, lookup


@dataclass(kw_only=True)
class Structured(Operator):
    """An operator by hand. The module `kernels.<rules>` may have `shape`, `backward` and `jvp`."""

    rules: str

    def register(self, library: torch.library.Library) -> None:
        op = lookup(library, self.functional)
        file = f"kernels/{self.rules}.py"
        exists = Path(__file__).parent.joinpath(file).exists()
        module = importlib.import_module(f".kernels.{self.rules}", __package__) if exists else None
        shape, backward, jvp = (getattr(module, n, None) for n in ("shape", "backward", "jvp"))
        fake = shape and partial(_fake, op, shape)
        self._register(library, _Written(op, file, backward, jvp), fake)


class _Written(Derivatives):
    def __init__(
        self,
        op: Any,
        file: str,
        backward: Callable[..., Any] | None,
        jvp: Callable[..., Any] | None,
    ) -> None:
        super().__init__(op, f"write the rule in {file}")
        self._backward, self._jvp = backward, jvp
        self.saves_results = any(map(_wants_result, filter(None, (backward, jvp))))

    def backward(self, grads: Tensors, arguments: list[Any], results: Tensors) -> list[Any]:
        if self._backward is None:
            return super().backward(grads, arguments, results)
        found = _apply(self._backward, [*grads, *arguments], results)
        positions = self._tensor_positions()
        # A list is one gradient only where the one tensor argument is itself a list.
        is_several = isinstance(found, tuple) or (isinstance(found, list) and len(positions) > 1)
        found = found if is_several else (found,)
        if len(found) != len(positions):
            counts = f"{len(found)} gradients for {len(positions)} tensor arguments"
            raise RuntimeError(f"the backward rule of {self.op.name()} returned {counts}")
        given = dict(zip(positions, found, strict=True))
        return [given.get(at) for at in range(len(arguments))]

    def jvp(self, tangents: list[Any], arguments: list[Any], results: Tensors) -> Tensors:
        if self._jvp is None:
            return super().jvp(tangents, arguments, results)
        given = [_or_zeros(tangents[at], arguments[at]) for at in self._tensor_positions()]
        found = as_tuple(_apply(self._jvp, [*given, *arguments], results))
        if all(tangent is not None for tangent in found):
            return found
        # PyTorch needs a tensor for the tangent of each output that can have one.
        outputs: Any = results or as_tuple(call(self.op, arguments))
        pairs = zip(found, outputs, strict=True)
        return [_or_zeros(t, y) if y.is_floating_point() or y.is_complex() else t for t, y in pairs]

    def _tensor_positions(self) -> list[int]:
        return [at for at, a in enumerate(self.op._schema.arguments) if "Tensor" in str(a.type)]


def _fake(op: Any, shape: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return shape(*bind(op, args, kwargs))


def _wants_result(rule: Callable[..., Any]) -> bool:
    result = inspect.signature(rule).parameters.get("result")
    return result is not None and result.kind is result.KEYWORD_ONLY


def _apply(rule: Callable[..., Any], values: list[Any], results: Tensors) -> Any:
    if _wants_result(rule):
        return rule(*values, result=results[0] if len(results) == 1 else tuple(results))
    return rule(*values)


def _or_zeros(tangent: Any, primal: Any) -> Any:
    if isinstance(primal, list):
        return [_or_zeros(*pair) for pair in zip(tangent, primal, strict=True)]
    return torch.zeros_like(primal) if tangent is None and primal is not None else tangent
