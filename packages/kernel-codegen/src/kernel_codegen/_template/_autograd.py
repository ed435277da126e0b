"""Derivatives in reverse and forward mode, which compose with each other and with `torch.func`.

The C++ gate sends a call here only if one of its tensors is being differentiated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch.autograd import forward_ad

from . import _private

Tensors = Sequence[torch.Tensor | None]


class Derivatives:
    """The rules of one functional operator. These raise: a missing rule must never pass for zero.

    `arguments` has every argument, in the schema's order. A gradient or tangent that is None is
    zero. `results` is empty unless `saves_results` is set.
    """

    saves_results = False

    def __init__(self, op: Any, remedy: str) -> None:
        self.op = op
        self._remedy = remedy

    def backward(self, grads: Tensors, arguments: list[Any], results: Tensors) -> list[Any]:
        """A gradient for each argument: a list for a list, and None for what has none."""
        raise self.missing("gradient")

    def jvp(self, tangents: list[Any], arguments: list[Any], results: Tensors) -> Tensors:
        """A tangent for each result, given tangents laid out like `arguments`."""
        raise self.missing("forward-mode derivative")

    def missing(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{self.op.name()} has no {what}: {self._remedy}")


def bind(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument in order. The dispatcher leaves out those that equal their defaults."""
    defaults, _ = _signature(op)
    return [*args, *(kwargs.get(name, default) for name, default in defaults[len(args) :])]


def call(op: Any, arguments: Sequence[Any]) -> Any:
    """The opposite of `bind`: call with those arguments by keyword that have to be."""
    _, keywords = _signature(op)
    split = len(arguments) - len(keywords)
    return op(*arguments[:split], **dict(zip(keywords, arguments[split:], strict=True)))


@cache
def _signature(op: Any) -> tuple[list[tuple[str, Any]], list[str]]:
    """Each argument's name and default, and the names that are keyword-only."""
    arguments = op._schema.arguments
    defaults = [(a.name, a.default_value) for a in arguments]
    return defaults, [a.name for a in arguments if a.kwarg_only]


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def autograd_kernel(rules: Derivatives) -> Callable[..., Any]:
    """The kernel that records a call of `rules.op`."""
    function: Any = type(rules.op.name().replace("::", "_").replace(".", "_"), (_Record,), {})

    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = bind(rules.op, args, kwargs)
        lengths = [len(x) if isinstance(x, list) else None for x in arguments]
        site = _Site(rules, lengths, torch.is_grad_enabled(), _private.is_forward_mode_enabled())
        with _private.enable_single_level_autograd_function():
            return function.apply(site, *site.flat(arguments))

    return kernel


@dataclass
class _Site:
    """One call: the length of each argument that is a list, and the modes that held on entry."""

    rules: Derivatives
    lengths: list[int | None]
    reverse_mode: bool
    forward_mode: bool

    def flat(self, values: list[Any]) -> list[Any]:
        """Lists are spread out, so that autograd sees their tensors. None may stand for a list."""
        leaves: list[Any] = []
        for value, length in zip(values, self.lengths, strict=True):
            leaves += [value] if length is None else value or [None] * length
        return leaves

    def nested(self, leaves: Sequence[Any]) -> list[Any]:
        rest = iter(leaves)
        return [next(rest) if n is None else list(islice(rest, n)) for n in self.lengths]


class _Record(_private.SingleLevelFunction):
    """Acts on one level of differentiation, as the autograd kernels of ATen do.

    `apply` turns both modes off around `forward` and `jvp`. They are turned back on, or the outer
    levels of nested `torch.func` transforms would see constants and give zeros.
    """

    @staticmethod
    def forward(ctx: Any, site: _Site, *leaves: Any) -> Any:
        # `apply` restores both modes.
        _private.set_modes(reverse=site.reverse_mode, forward=site.forward_mode)
        with _private.below_autograd():
            results = call(site.rules.op, site.nested(leaves))
        saved = [*leaves, *(as_tuple(results) if site.rules.saves_results else ())]
        tensors = [item if isinstance(item, torch.Tensor) else None for item in saved]
        ctx.site = site
        ctx.others = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        needed = ctx.needs_input_grad[1:]
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(needed))
        rules = ctx.site.rules
        found = ctx.site.flat(rules.backward(grads, *_restored(ctx, ctx.saved_tensors)))
        return None, *(grad if need else None for need, grad in zip(needed, found, strict=True))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> Any:
        with _private.forward_mode(True):
            primals = [t if t is None else _primal(t) for t in ctx.saved_tensors]
            found = ctx.site.rules.jvp(ctx.site.nested(tangents), *_restored(ctx, primals))
        return found[0] if len(found) == 1 else tuple(found)


def _restored(ctx: Any, tensors: Tensors) -> tuple[list[Any], Tensors]:
    pairs = zip(ctx.others, tensors, strict=False)
    leaves = [other if tensor is None else tensor for other, tensor in pairs]
    return ctx.site.nested(leaves), tensors[len(leaves) :]


def _primal(tensor: torch.Tensor) -> Any:
    return forward_ad.unpack_dual(tensor, level=0).primal
