"""Blocks of memory, and a run of steps over them as a `Graph`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

import graph_protocol as gp
from fx_analysis._analyze.amounts import Amount, Unknown, amount
from fx_analysis._private import pytree

# Views of one tensor share one storage object.
Block: TypeAlias = torch.UntypedStorage | Unknown

_NOT_DENSE = Unknown("a tensor is sparse, so its size depends on the data")


def blocks_of(value: Any) -> list[Block]:
    """The memory behind a value, which may be a tuple of tensors or no tensor at all."""
    leaves = [value] if isinstance(value, torch.Tensor) else pytree.tree_leaves(value)
    return [block_of(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor | Unknown)]


def block_of(value: torch.Tensor | Unknown) -> Block:
    if isinstance(value, Unknown):
        return value
    # Inside `vmap`, a tensor wraps the one that has the memory.
    tensor = torch.func.debug_unwrap(value)
    return tensor.untyped_storage() if tensor.layout == torch.strided else _NOT_DENSE


def block_bytes(block: Block) -> Amount:
    return block if isinstance(block, Unknown) else amount(block.nbytes())


def tensor_bytes(tensor: torch.Tensor) -> Amount:
    return amount(tensor.numel() * tensor.element_size())


@dataclass(eq=False)
class BlockGraph:
    """Numbered steps that read blocks and allocate others.

    Working on blocks settles every alias: a step allocates those that no earlier one has seen.
    """

    held: Sequence[Block] = ()
    results: Sequence[Block] = ()
    steps: list[tuple[Sequence[Block], Sequence[Block]]] = field(default_factory=list)
    seen: set[Hashable] = field(default_factory=set)

    def append(self, read: Sequence[Block], returned: Sequence[Block]) -> list[Block]:
        """Add a step, and return the blocks that it allocates."""
        self.seen.update(read)
        allocated = [block for block in dict.fromkeys(returned) if block not in self.seen]
        self.seen.update(allocated)
        self.steps.append((read, allocated))
        return allocated

    def nodes(self) -> Iterable[int]:
        return range(len(self.steps))

    def inputs(self) -> Iterable[Block]:
        return self.held

    def outputs(self) -> Iterable[Block]:
        return self.results

    def reads(self, node: int, /) -> Iterable[Block]:
        return self.steps[node][0]

    def defines(self, node: int, /) -> Iterable[Block]:
        return self.steps[node][1]

    def subgraphs(self, node: int, /) -> Iterable[gp.Graph[int, Block]]:
        return ()

    def after(self, node: int, /) -> Iterable[int]:
        return ()
