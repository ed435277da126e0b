"""The gradient of a ReLU and then a max pool, without the ReLU's result.

That is often the largest activation of a convolutional network. The pool's gradient needs only its
shape, and reaches only the maxima, so the ReLU's can be taken first and on the pooled tensor:

    relu_backward(pool_backward(g, y), y)  =  pool_backward(relu_backward(g, pool(y)), y.shape)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from irloom._torch.regions.examples import call_with_example, example, hint

aten = torch.ops.aten


def forget_pooled_relus(joint: fx.Graph) -> None:
    pooling = aten.max_pool2d_with_indices_backward.default
    for node in joint.find_nodes(op="call_function", target=pooling):
        gradient, activation, *options, indices = node.args
        user: Any = next(iter(node.users), None)
        if len(node.users) != 1 or user.target is not aten.threshold_backward.default:
            continue
        pooled = _pooled_values(indices)
        if not pooled or user.args[0] is not node or _original(user.args[1]) is not activation:
            continue
        with joint.inserting_before(node):
            masked = call_with_example(joint, user.target, gradient, pooled, user.args[2])
            node.args = masked, _stand_in(activation, masked), *options, indices
        user.replace_all_uses_with(node)
        joint.erase_node(user)


def _pooled_values(indices: Any) -> fx.Node | None:
    """The other result of the pool that gave these, if it is used."""
    source = next(iter(indices.all_input_nodes), None)
    if source is None or source.target is not aten.max_pool2d_with_indices.default:
        return None
    return next((x for x in source.users if x.args[1:] == (0,)), None)


def _original(node: Any) -> Any:
    while node.target in (aten.detach.default, aten.alias.default):
        node = node.args[0]
    return node


def _stand_in(image: Any, gradient: fx.Node) -> fx.Node:
    """A tensor of the image's shape and layout, which only the backward pass makes."""
    graph, x = gradient.graph, example(image)
    image = _first_of_its_shape(image)  # to ask the ReLU's result for its sizes would store it
    sizes = [
        size if isinstance(size, int) else call_with_example(graph, aten.sym_size.int, image, axis)
        for axis, size in enumerate(x.shape)
    ]
    order = sorted(range(x.ndim), key=lambda axis: -(hint(x.stride(axis)) or 0))
    empty = call_with_example(graph, aten.new_empty.default, gradient, [sizes[n] for n in order])
    back = [order.index(axis) for axis in range(x.ndim)]
    return call_with_example(graph, aten.permute.default, empty, back)


def _first_of_its_shape(image: fx.Node) -> fx.Node:
    shape, node = str(example(image).shape), image
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
        if isinstance(example(node), torch.Tensor):
            if str(example(node).shape) != shape:
                break
            image = node
    return image
