"""Comparing fused code with eager torch."""

import torch
from torch.utils import _pytree as pytree

import irloom
from tensor_runs import counting_launches

TOLERANCES = {
    torch.float64: 1e-11,
    torch.float32: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def twin(tensor):
    """A copy with the same strides, gaps and offset."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def twins(inputs):
    return pytree.tree_map_only(torch.Tensor, twin, inputs)


def assert_same(actual, expected, slack=1):
    """Equal structures of tensors with equal values, dtypes, strides and shared memory."""
    for got, want in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
        if isinstance(want, torch.Tensor):
            tolerance = slack * TOLERANCES.get(want.dtype, 0)
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
        else:
            assert got == want
    assert_same_layouts(actual, expected)


def assert_same_layouts(actual, expected):
    (actual, structure), (expected, wanted) = map(pytree.tree_flatten, (actual, expected))
    assert structure == wanted
    for got, want in zip(actual, expected, strict=True):
        if isinstance(want, torch.Tensor) and want.numel():
            assert _layout(got) == _layout(want), f"{want.shape}: {_layout(got)} != {_layout(want)}"
    assert _sharing(actual) == _sharing(expected), "the results share other memory"


def _layout(tensor):
    strides = [
        stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
    ]
    return strides, tensor.storage_offset(), tensor.requires_grad


def _sharing(leaves):
    storages = [x.untyped_storage()._cdata for x in leaves if isinstance(x, torch.Tensor)]
    return list(map(storages.index, storages))


def assert_like_eager(compiled, function, *inputs, slack=1, launches=True):
    """Both give the same results, and leave their inputs in the same state.

    A kernel must run, unless `launches` is false, when none may, or None.
    """
    ours, theirs = twins(inputs), twins(inputs)
    with torch.no_grad():
        with counting_launches() as counter:
            actual = compiled(*ours)
        assert_same((actual, ours), (function(*theirs), theirs), slack)
    assert launches in (None, counter.called), f"{counter.call_count} plans ran"


def fuse(function, *inputs, **options):
    """Fuse a function or a module by way of an exported program."""
    module = function if isinstance(function, torch.nn.Module) else Function(function)
    return irloom.fuse(torch.export.export(module, twins(inputs), **options))


def assert_fuses(function, *inputs, kernels=1):
    """The function runs wholly on this many distinct kernels, with eager's results."""
    fused = fuse(function, *inputs)
    assert_like_eager(fused, function, *inputs)
    assert not fused.unfused
    assert "ran" not in fused.explain().split()
    assert len(fused.kernels) == kernels, fused.explain()
    return fused
