"""Generated operands for products, convolutions and attention, placed at guard pages."""

import ctypes
import mmap
from unittest import mock

import torch
from hypothesis import strategies as st
from torch import randn

from gpu_vectorize._internal import Compiler, Cpu, host
from irloom._torch.regions import devices
from processors import WIDE

SIZES = st.sampled_from([5, 1, 2, 4, 7, 16, 17, 33, 70, 130])
SMALL = st.sampled_from([2, 1, 3])
ORDERS = st.sampled_from(["contiguous", "transposed", "gaps"])


PROCESSOR = st.sampled_from([host(), host(), WIDE])
COMPILERS = {}


def guarded(x, order="contiguous", *, at_end=True):
    """A copy whose first or last byte touches a page that cannot be read."""
    if order == "transposed" and x.ndim > 1:
        return guarded(x.mT, at_end=at_end).mT
    if order == "gaps":
        return guarded(torch.stack([x, x], -1), at_end=at_end)[..., int(at_end)]
    pages = -(-x.nbytes // mmap.PAGESIZE) + 2
    memory = mmap.mmap(-1, pages * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for page in (0, pages - 1):
        edge = ctypes.c_void_p(start + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(edge, mmap.PAGESIZE, 0) == 0
    offset = (pages - 1) * mmap.PAGESIZE - x.nbytes if at_end else mmap.PAGESIZE
    return (
        torch.frombuffer(memory, dtype=x.dtype, count=x.numel(), offset=offset)
        .view(x.shape)
        .copy_(x)
    )


def draw_memory(data, tensors):
    """Copies with some strides, each of which ends or starts at a guard page."""
    at_end = data.draw(st.booleans())
    return [guarded(x, data.draw(ORDERS), at_end=at_end) for x in tensors]


def draw_processor(data):
    """A context in which regions compile for the host, or for wider vectors."""
    processor = data.draw(PROCESSOR)
    compiler = COMPILERS.setdefault(processor, Compiler(Cpu(processor, openmp=True)))
    return mock.patch.object(devices, "compiler_for", lambda device: compiler)


def draw_convolution(data):
    """A convolution of any kind as a function, and an input, a weight and a bias for it."""
    rank, groups = (data.draw(st.sampled_from(x)) for x in ([2, 1, 2, 3], [1, 1, 2, 6]))
    transposed, is_last = data.draw(st.booleans()), rank == 2 and data.draw(st.booleans())

    def each(*choices):
        return data.draw(st.tuples(*[st.sampled_from(choices)] * rank))

    kernel, stride, padding, dilation = each(3, 1, 2, 5), each(1, 2, 3), each(1, 0, 2), each(1, 2)
    extra = [data.draw(st.integers(0, step - 1)) * transposed for step in stride]
    inputs, outputs = (data.draw(st.sampled_from([3, 1, 1, 8, 17])) for _ in range(2))
    space = each(9, 10) if rank == 3 else each(9, 12, 21)
    x = randn(data.draw(SMALL), groups * inputs, *space)
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)

    def function(x, weight, bias):
        x = x.contiguous(memory_format=torch.channels_last) if is_last else x
        options = stride, padding, dilation, transposed, extra, groups
        return torch.convolution(x, weight, bias, *options)

    return function, x, randn(*channels, *kernel) / 4, randn(groups * outputs)


MASKS = {
    "none": None,
    "causal": None,
    "boolean": lambda b, h, q, k: randn(b, 1, q, k) > -0.5,
    "padding": lambda b, h, q, k: randn(b, 1, 1, k) > 0,
    "added": lambda b, h, q, k: randn(q, k).masked_fill(randn(q, 1) > 1, -torch.inf),
}
