"""Dropout on the CPU, as a draw of the mask and arithmetic that can be fused.

torch draws a mask one element at a time, which is a quarter of a small transformer's training step.
The draw here gives the same mask from the same generator, and leaves that in the same state.
Only torch can lock its generator, so torch draws the mask while any other thread is running.
"""

from __future__ import annotations

import functools
import operator
import sys
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import fx

from fx_analysis._internal import bind
from gpu_vectorize._internal import twister
from irloom._torch.private import OpOverload
from irloom._torch.regions.examples import example

aten = torch.ops.aten

# The start of what `Generator.get_state` gives. `left` is one more than the words that are unspent.
_STATE = np.dtype(
    [("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", 624)]
)
_FEWEST_ELEMENTS = 1 << 12
# The functions in which a thread of the standard library's making sleeps.
_WAITS = {
    ("threading", "wait"),
    ("threading", "_wait_for_tstate_lock"),
    ("selectors", "select"),
    ("concurrent.futures.thread", "_worker"),
}


def split_dropouts(graph: fx.Graph) -> None:
    """Replace each `native_dropout` that draws a mask on the CPU."""
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, p, train = bind(node.target, node.args, node.kwargs).values()
        is_usual = isinstance(p, float) and 0 < p < 1 and train is not False
        if is_usual and example(node) and example(x).is_cpu and _is_unpacked(node):
            with graph.inserting_before(node):
                results = _masked(graph, x, 1 - p, *example(node))
            for user in list(node.users):
                user.replace_all_uses_with(results[user.args[1]])
                graph.erase_node(user)
            graph.erase_node(node)


def _is_unpacked(node: fx.Node) -> bool:
    """Whether only a node's items are used, and its mask is laid out as a draw is."""
    mask = example(node)[1]
    strides = zip(mask.stride(), mask.new_empty(mask.shape).stride(), strict=True)
    return all(user.target is operator.getitem for user in node.users) and all(
        str(stride) == str(dense) for stride, dense in strides
    )


def _masked(
    graph: fx.Graph, x: fx.Node, kept: float, result: torch.Tensor, flags: torch.Tensor
) -> tuple[fx.Node, fx.Node]:
    def call(target: OpOverload, value: object, *args: object) -> fx.Node:
        node = graph.call_function(target, args)  # type: ignore[arg-type]
        node.meta["val"] = value
        return node

    sizes = [
        size if isinstance(size, int) else call(aten.sym_size.int, size, x, axis)
        for axis, size in enumerate(flags.shape)
    ]
    mask = call(torch.ops.irloom.dropout_mask.default, flags, sizes, kept)
    product = call(aten.mul.Tensor, torch.empty_like(result), x, mask)
    return call(aten.mul.Tensor, result, product, 1 / kept), mask


@torch.library.custom_op(
    "irloom::dropout_mask", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
def _dropout_mask(size: Sequence[int], kept: float) -> torch.Tensor:
    mask = torch.empty(size, dtype=torch.bool, device="cpu")
    if mask.numel() >= _FEWEST_ELEMENTS and _others_wait() and _draws_as_torch_does():
        generator = torch.default_generator
        before = generator.get_state()
        after = _draw(mask, kept, before.clone())
        # A thread may have woken meanwhile.
        if generator.get_state().equal(before) and _others_wait():
            generator.set_state(after)
            return mask
    return mask.bernoulli_(kept)


@_dropout_mask.register_fake
def _(size: Sequence[int], kept: float) -> torch.Tensor:
    return torch.empty(size, dtype=torch.bool, device="cpu")


def _others_wait() -> bool:
    """Whether every other thread is blocked, as those of a progress bar or a data loader are."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return all((x.f_globals.get("__name__"), x.f_code.co_name) in _WAITS for x in frames.values())


def _draw(mask: torch.Tensor, kept: float, saved: torch.Tensor) -> torch.Tensor:
    """Fill the mask, and advance the `saved` state of a generator."""
    (state,) = np.frombuffer(saved.numpy(), _STATE, 1)
    words, full = state["words"].astype(np.uint32), twister.STATE_WORDS + 1
    used = twister.draw_trials(words, full - int(state["left"]), kept, mask.numpy().reshape(-1))
    state["words"], state["left"], state["next"] = words, full - used, used
    return saved


@functools.cache
def _draws_as_torch_does() -> bool:
    """Some builds of torch draw through MKL, whose stream is another, and which is fast already."""
    generator = torch.Generator().manual_seed(0)
    mask = torch.empty(_FEWEST_ELEMENTS, dtype=torch.bool, device="cpu")
    state = _draw(mask, 0.5, generator.get_state())
    expected = torch.empty_like(mask).bernoulli_(0.5, generator=generator)
    return mask.equal(expected) and state.equal(generator.get_state())
