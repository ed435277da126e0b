"""The `irloom` backend of `torch.compile`, which torch finds through an entry point."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from irloom._torch.regions.explain import explain
from irloom._torch.regions.rewrite import Fusion

_log = logging.getLogger("irloom")


def backend(module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Any:
    """Lower a captured graph to ATen, split off its backward pass, and fuse both."""
    return aot_autograd(
        fw_compiler=_fuse,
        # Saves fewer tensors for the backward pass, by recomputing what is cheap once fused.
        partition_fn=min_cut_rematerialization_partition,
        # Writes to inputs stay in the graph, where a kernel makes them in place.
        keep_inference_input_mutations=True,
    )(module, example_inputs, **options)


def _fuse(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
    _decline_donations()
    fusion = Fusion()
    forward = fusion.fuse(module).forward
    if _log.isEnabledFor(logging.INFO):
        _log.info("%s", explain(fusion.regions, fusion.unfused, ()))

    def run(arguments: list[Any]) -> Any:
        return forward(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _decline_donations() -> None:
    """Say that the backward pass overwrites no saved tensor, or torch refuses `retain_graph`."""
    context = TracingContext.try_get()
    if context and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []
