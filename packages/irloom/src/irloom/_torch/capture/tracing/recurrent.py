"""Recording a recurrent layer as one node, for sequences of any length.

torch would find its results by tracing each step, which takes seconds and fixes the length.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from irloom._torch import private
from irloom._torch.capture.tracing.tape import Tape

_LAYERS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


def is_plain_layer(
    tape: Tape, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """Whether a call is such a layer on a padded batch, on the CPU, without gradients."""
    if function not in _LAYERS or kwargs or not isinstance(args[3], bool):
        return False
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or private.is_transformed():
        return False
    tensors = private.pytree.tree_leaves(args[:3])
    with private.plain_tensors():
        if not all(private.is_plain_fake(x) and private.node_of(x, tape.tracer) for x in tensors):
            return False
        kinds = {(x.dtype, x.device.type) for x in tensors}
        return kinds == {(args[0].dtype, "cpu")} and args[0].ndim == 3


def record(tape: Tape, name: str, args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    x, hx, *_, is_bidirectional, is_batch_first = args
    with private.untraced(), tape.fake_mode:
        states = [h.new_empty(h.shape) for h in ([hx] if isinstance(hx, torch.Tensor) else hx)]
        steps, batch = (x.shape[n] for n in ((1, 0) if is_batch_first else (0, 1)))
        output = x.new_empty(steps, batch, states[0].shape[2] * (1 + is_bidirectional))
        results = (output.transpose(0, 1).detach() if is_batch_first else output, *states)
    operands = private.pytree.tree_map_only(
        torch.Tensor, lambda y: private.node_of(y, tape.tracer), tuple(args)
    )
    node = tape.graph.call_function(getattr(torch.ops.aten, name).input, operands)
    node.meta["val"] = tuple(map(private.copy_fake, results))
    for number, result in enumerate(results):
        item = tape.graph.call_function(operator.getitem, (node, number))
        item.meta["val"] = node.meta["val"][number]
        private.bind_fake(result, item, tape.tracer)
    return results
