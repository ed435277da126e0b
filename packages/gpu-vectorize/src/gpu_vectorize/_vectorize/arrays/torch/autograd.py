"""A launch that autograd and `torch.func` can see through. Each derivative is one more launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from gpu_vectorize._ir import ArrayType
from gpu_vectorize._passes.autodiff import GradientError, is_continuous
from gpu_vectorize._tensor.ir.sizes import Ints
from gpu_vectorize._vectorize.arrays.torch.library import device_of, real_tensors
from gpu_vectorize._vectorize.arrays.torch.private import count_forward_modes, is_transformed
from gpu_vectorize._vectorize.calls.execute import launch
from gpu_vectorize._vectorize.calls.routine import Routine
from gpu_vectorize._vectorize.calls.streams import Streams, loop_shape

_MOST_UNSUMMED = 1 << 22  # elements of gradients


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
            summed = _gradients(launcher, version, [*operands, *seeds.values()], positions)
            found = dict(zip(positions, summed, strict=True))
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


def _gradients(
    launcher: Launcher, version: torch.Tensor | None, operands: Sequence[Any], positions: Ints
) -> list[torch.Tensor]:
    """The gradient of the operand at each position, summed over the elements that share it.

    Each element fills a whole gradient of its own for an array. So if they share one, a large call
    is cut in two along its first axis, again and again.
    """
    loops = list(map(loop_shape, launcher.routine.parameters, operands))
    shape = torch.broadcast_shapes(*loops)
    shared = [
        math.prod(operands[n].shape[len(loops[n]) :])
        for n in positions
        if launcher.routine.parameters[n].has_core and math.prod(loops[n]) < math.prod(shape)
    ]
    if not shared or math.prod(shape) * sum(shared) <= _MOST_UNSUMMED:
        full = apply(launcher, version, operands)
        return [x.sum_to_size(operands[n].shape) for x, n in zip(full, positions, strict=True)]

    axis = next(n for n, size in enumerate(shape) if size > 1)
    axes = [axis - (len(shape) - len(loop)) for loop in loops]
    is_cut = [own >= 0 and loop[own] > 1 for own, loop in zip(axes, loops, strict=True)]
    halves, middle = [], shape[axis] // 2
    for start, length in (0, middle), (middle, shape[axis] - middle):
        half = [
            x.narrow(own, start, length) if cut else x
            for x, own, cut in zip(operands, axes, is_cut, strict=True)
        ]
        halves.append(_gradients(launcher, version, half, positions))
    return [
        torch.cat((first, second), axes[n]) if is_cut[n] else first + second
        for n, first, second in zip(positions, *halves, strict=True)
    ]


def _saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    return [other if tensor is None else tensor for tensor, other in pairs]
