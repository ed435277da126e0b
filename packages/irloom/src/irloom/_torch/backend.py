"""The `irloom` backend of `torch.compile`, which torch finds through an entry point."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch import fx

from irloom._torch.private import aot_backend, forward_metadata
from irloom._torch.regions.explain import explain
from irloom._torch.regions.rewrite import FROZEN, Fuser, Fusion
from irloom._torch.training import foreach
from irloom._torch.training.partition import partition

_log = logging.getLogger("irloom")
# Dynamo often traces a model again, and finds the same regions.
_TRAINING = Fuser(planners=WeakValueDictionary())


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    **others: Any,
) -> Any:
    """Lower a captured graph to ATen, split off its backward pass, and fuse both."""
    unknown = dict(options or {})
    freeze = bool(unknown.pop("freeze", False))
    return aot_backend(
        fw_compiler=partial(_fuse, is_training=True),
        bw_compiler=partial(_fuse, is_training=True),
        inference_compiler=partial(_fuse, freeze=freeze),
        partition_fn=partition,
        decompositions=foreach.decompositions(),
    )(module, example_inputs, **others, **{"options": unknown} if unknown else {})


def _fuse(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    freeze: bool = False,
    is_training: bool = False,
) -> Callable[[list[Any]], Any]:
    if metadata := forward_metadata():
        # Unless told that no saved tensor is overwritten, torch refuses `retain_graph`.
        metadata.bw_donated_idxs = []
    if freeze and metadata:
        inputs = module.graph.find_nodes(op="placeholder")
        for number in metadata.static_input_indices:
            inputs[number].meta[FROZEN] = not metadata.input_info[number].mutates_data
    fusion = Fusion(fuser=_TRAINING if is_training else Fuser(), is_training=is_training)
    fused = fusion.fuse(module)
    if _log.isEnabledFor(logging.INFO):
        _log.info("%s", explain(fusion.regions, fusion.unfused, ()))
    return _boxed(fused)


def _boxed(module: fx.GraphModule) -> Callable[[list[Any]], Any]:
    """The graph as a function of a list. It empties that, so each input dies at its last use."""
    graph, inputs = module.graph, module.graph.find_nodes(op="placeholder")
    with graph.inserting_before():
        box = graph.placeholder("arguments")
    for node in inputs:
        with graph.inserting_after(box):
            node.replace_all_uses_with(graph.call_method("pop", (box,)))
        graph.erase_node(node)
    module.recompile()
    run = partial(module.forward)
    run._boxed_call = True  # type: ignore[attr-defined]
    return run
