"""The regions that one elementwise kernel could compute, and the memory traffic that saves."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import fx

import graph_protocol as gp
from fx_analysis._analyze.amounts import Amount, total
from fx_analysis._analyze.run import NodeRun, Run
from fx_analysis._analyze.storage import Block, block_bytes, block_of, blocks_of, tensor_bytes
from fx_analysis._effects import effects
from fx_analysis._nodes import tensors_in

_ALSO_ELEMENTWISE = frozenset({"_to_copy", "hardswish", "log_sigmoid_forward", "scalar_tensor"})


def is_fusible(step: NodeRun, run: Run) -> bool:
    """A node is fusible if it computes elementwise on one device, and is not random."""
    work = [k for k in step.kernels if not k.is_view]
    tensors = tensors_in([run.values[n] for n in (step.node, *step.node.all_input_nodes)])
    return (
        bool(work)
        and all(
            torch.Tag.pointwise in k.tags or k.overloadpacket.__name__ in _ALSO_ELEMENTWISE
            for k in work
        )
        and len({tensor.device for tensor in tensors if tensor.dim()}) <= 1
        and not effects(step.node).random
    )


def regions(run: Run) -> Iterator[tuple[list[fx.Node], Amount]]:
    """Each region of two or more fusible nodes, with the views between them, and its saving."""
    fusible = {step.node for step in run.steps if is_fusible(step, run)}
    members = fusible | _views_between(run, fusible)
    for region in gp.partition(run.adapter, members.__contains__):
        working = [node for node in region if node in fusible]
        if len(working) > 1:
            yield region, total(_savings(run, working, set(region)))


def _views_between(run: Run, fusible: set[fx.Node]) -> set[fx.Node]:
    views: dict[fx.Node, None] = {}
    for step in run.steps:
        node = step.node
        is_view = blocks_of(run.values[node]) and not step.allocated and not step.bodies
        follows = any(n in fusible or n in views for n in node.all_input_nodes)
        if is_view and follows and node not in fusible and effects(node).pure:
            views[node] = None
    kept = set()
    for node in reversed(views):
        if any(user in fusible or user in kept for user in node.users):
            kept.add(node)
    return kept


def _savings(run: Run, working: list[fx.Node], region: set[fx.Node]) -> Iterator[Amount]:
    """The reads and writes that fusion removes.

    Unfused, each node reads its operands and writes its result. Fused, the region reads each input
    once and writes only what is needed outside.
    """
    needed = {b for n in region if not region >= n.users.keys() for b in blocks_of(run.values[n])}
    outside: set[Block] = set()
    at_hand: set[fx.Node | Block] = set()
    writes: list[torch.Tensor] = []
    for node in working:
        for operand in node.all_input_nodes:
            for tensor in tensors_in(run.values[operand]):
                if operand in at_hand or block_of(tensor) in at_hand:
                    yield _traffic(tensor)
                else:
                    outside.add(block_of(tensor))
            at_hand.add(operand)
        writes += tensors_in(run.values[node])
        at_hand.update(blocks_of(run.values[node]))
    # Of several writes to memory that others can see, the last one stays.
    visible = needed | outside
    for tensor in reversed(writes):
        if block_of(tensor) in visible:
            visible.remove(block_of(tensor))
        else:
            yield _traffic(tensor)


def _traffic(tensor: torch.Tensor) -> Amount:
    """A broadcast view has more elements than memory, and a slice has fewer."""
    seen, held = tensor_bytes(tensor), block_bytes(block_of(tensor))
    return min(seen, held) if isinstance(seen, int) and isinstance(held, int) else seen
