"""A launch that autograd and `torch.func` can see through. Each derivative is one more launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from gpu_vectorize._ir import ArrayType
from gpu_vectorize._passes.autodiff import GradientError, is_continuous
from gpu_vectorize._vectorize.arrays.torch.library import device_of, real_tensors
from gpu_vectorize._vectorize.arrays.torch.private import count_forward_modes, is_transformed
from gpu_vectorize._vectorize.calls.execute import launch
from gpu_vectorize._vectorize.calls.routine import Routine
from gpu_vectorize._vectorize.calls.streams import Streams


class Launcher(Protocol):
    """A routine, and a way to run it. The `version` token picks the function's translation."""

    @property
    def routine(self) -> Routine: ...

    def derive(self, method: Any, *arguments: Any) -> Launcher:
        """The launcher for `method(routine, *arguments)`."""

    def run(
        self, version: torch.Tensor | None, operands: Sequence[Any]
    ) -> Sequence[torch.Tensor]: ...


class Eager(NamedTuple):
    """A launcher that runs at once, on tensors that have memory."""

    routine: Routine

    def derive(self, method: Any, *arguments: Any) -> Eager:
        return Eager(method(self.routine, *arguments))

    def run(self, version: torch.Tensor | None, operands: Sequence[Any]) -> Sequence[torch.Tensor]:
        library = real_tensors(device_of(operands))
        adopted = [x if isinstance(x, np.generic | Streams) else library.adopt(x) for x in operands]
        return launch(self.routine, library, adopted)[0]


def needs_gradient(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, torch.Tensor) and value.requires_grad for value in values
    )


def apply(
    launcher: Launcher, version: torch.Tensor | None, operands: Sequence[Any]
) -> Sequence[torch.Tensor]:
    """Run the launcher on tensors and NumPy scalars, and tell autograd if it needs to know."""
    is_wrapped = is_transformed()
    if not (is_wrapped or needs_gradient(operands)):
        return launcher.run(version, operands)
    function: Any = Transformable if is_wrapped else Vectorized
    outputs: Sequence[torch.Tensor] = function.apply(launcher, version, *operands)
    return outputs


def attach(routine: Routine, operands: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Any:
    """Tell autograd of a launch that has been made, and give the call's result."""
    function: Any = Launched
    results = function.apply(Eager(routine), outputs, *operands)
    return results if routine.is_tuple else results[0]


class Transformable(torch.autograd.Function):
    """Saves only the inputs, since the backward kernel recomputes the rest."""

    @staticmethod
    def forward(
        launcher: Launcher, version: torch.Tensor | None, *operands: Any
    ) -> tuple[torch.Tensor, ...]:
        return tuple(launcher.run(version, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        ctx.launcher, *saved = inputs
        tensors = [value if isinstance(value, torch.Tensor) else None for value in saved]
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in saved]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)  # a zero for an unused output could turn into NaN
        ctx.mark_non_differentiable(
            *[
                tensor
                for tensor in output
                if not (tensor.is_floating_point() or tensor.is_complex())
            ]
        )

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        version, *operands = _saved(ctx)
        positions = tuple(i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed)
        seeds = {i: gradient for i, gradient in enumerate(gradients) if gradient is not None}
        found = {}
        if seeds:
            launcher = ctx.launcher.derive(Routine.backward, positions, tuple(seeds))
            full = apply(launcher, version, [*operands, *seeds.values()])
            for position, gradient in zip(positions, full, strict=True):
                found[position] = gradient.sum_to_size(operands[position].shape)
        return None, None, *map(found.get, range(len(operands)))

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        routine = ctx.launcher.routine
        if count_forward_modes() > 1:
            # torch hides the outer level from this method, which would silently give zeros.
            reason = "forward mode cannot be nested; use reverse mode for one of the two levels"
            raise GradientError(routine.kernel.name, reason)
        version, *operands = _saved(ctx)
        seeds = {i: tangent for i, tangent in enumerate(tangents[2:]) if tangent is not None}
        if not any(is_continuous(output.type) for output in routine.outputs):
            return tuple(None for _ in routine.outputs)
        launcher = ctx.launcher.derive(Routine.tangent, tuple(seeds))
        found = iter(apply(launcher, version, [*operands, *seeds.values()]))
        return tuple(next(found) if is_continuous(each.type) else None for each in routine.outputs)

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], launcher: Launcher, version: Any, *operands: Any
    ) -> tuple[tuple[torch.Tensor, ...], int]:
        """The batch is one more axis to broadcast over, in front of all the others."""
        loop_ndims = []
        for parameter, operand, dim in zip(
            launcher.routine.parameters, operands, in_dims[2:], strict=True
        ):
            declared = parameter.declared
            if isinstance(declared, ArrayType) and declared.shared and dim is not None:
                raise ValueError(f"vmap cannot batch {parameter.name!r}, which is excluded")
            core_ndim = declared.ndim if isinstance(declared, ArrayType) else 0
            loop_ndims.append(operand.ndim - core_ndim - (dim is not None))
        batched = [
            x if dim is None else x.movedim(dim, 0)[:, *[None] * (max(loop_ndims) - ndim)]
            for x, dim, ndim in zip(operands, in_dims[2:], loop_ndims, strict=True)
        ]
        if launcher.routine.draws and info.randomness == "error":
            raise RuntimeError("the function draws random numbers; give vmap its randomness=")
        for n, x in enumerate(batched):
            if isinstance(x, Streams) and info.randomness == "different":
                padding = [1] * (max(loop_ndims) - x.ndim)
                batched[n] = Streams(x.seed, (info.batch_size, *padding, *x.shape))
        return tuple(apply(launcher, version, batched)), 0


class Vectorized(Transformable):
    """The same in the older form, which `torch.func` refuses but which is far quicker to apply."""

    setup_context = torch.autograd.Function.setup_context  # type: ignore[assignment]

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        outputs = Transformable.forward(*inputs)
        Transformable.setup_context(ctx, inputs, outputs)
        return outputs


class Launched(Vectorized):
    """For a launch that has been made. Its outputs come in the place of the version."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        launcher, outputs, *operands = inputs
        Transformable.setup_context(ctx, (launcher, None, *operands), outputs)
        return tuple(outputs)


def _saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    return [other if tensor is None else tensor for tensor, other in pairs]
