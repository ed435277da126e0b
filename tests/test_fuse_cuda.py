"""The model fuser with the CUDA target: on a GPU, and on CPU tensors through the emulator."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import fake_cupy
import irloom
import libdevice_lowering as ld
from cuda_emulator import Emulator
from gpu_vectorize._internal import cuda_target
from irloom._torch.backend import backend
from irloom._torch.regions import devices
from irloom._torch.regions.choosing import support
from libdevice_modules import needs_libdevice, needs_ptxas


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cuda":
        yield "cuda"
        return
    emulator = Emulator(asserts=True)
    compiler = devices.CudaCompiler(emulator)
    monkeypatch.setattr(devices, "compiler_for", lambda device: compiler)
    yield "cpu"
    assert emulator.plans
    assert not emulator.waits


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def rotary(x, y):
    low, high = x.chunk(2, -1)
    return low * y[0, :, :48].cos() - high * y[0, :, 48:].sin()


BLOCKS = {
    "gelu": lambda x, y: F.gelu(x + y[0, 0], approximate="tanh"),
    "rotary": rotary,
    "transposed": lambda x, y: x.transpose(0, 1) * 2 + y.transpose(0, 1)[:, :1],
    "layer norm": lambda x, y: (x + y, F.layer_norm(x + y, (96,), y[0, 0], y[0, 1])),
    "masked softmax": lambda x, y: (x * 0.5).masked_fill(y[:1] > 1, -torch.inf).softmax(-1),
    "statistics": lambda x, y: ((x * y).sum(-1), (x - y).amax(-1)),
    "columns": lambda x, y: ((x * y).sum((0, 1)), x.var(1), (x + y).square().mean()),
    "argmax and cumsum": lambda x, y: (x.argmax(-1), (y / 8).cumsum(-1), x.cumsum(0)),
    "look-up": lambda x, y: F.embedding(y.argmin(1)[:, :4], x[0]).tril() * 2,
}


def inputs(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(3, 5, 96, generator=generator).to(device, dtype) for _ in range(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_match_eager(device, name, dtype):
    block, arguments = Block(BLOCKS[name]), inputs(device, dtype)
    fused = irloom.fuse(block, arguments)
    assert fused.kernels
    tolerance = 32 * torch.finfo(dtype).eps
    torch.testing.assert_close(fused(*arguments), block(*arguments), rtol=tolerance, atol=tolerance)


def test_training_through_the_backend(device):
    def loss(x, y):
        return (F.silu(x) * y).softmax(-1).square().sum()

    arguments = [each.requires_grad_() for each in inputs(device)]
    torch.compiler.reset()
    actual = torch.autograd.grad(torch.compile(loss, backend=backend)(*arguments), arguments)
    torch.testing.assert_close(actual, torch.autograd.grad(loss(*arguments), arguments))


@needs_libdevice
@needs_ptxas
@pytest.mark.parametrize("name", BLOCKS)
def test_each_kernel_assembles_without_spills(device, name):
    arguments = inputs(device, torch.bfloat16)
    fused = irloom.fuse(Block(BLOCKS[name]), arguments)
    fused(*arguments)
    for kernel in fused.kernels:
        (used,) = ld.assemble(ld.compile_ptx(kernel.inspect("llvm"))).kernels.values()
        assert used.spill_bytes == 0


def test_cuda_tensors_get_the_target_of_their_device_and_of_torchs_streams():
    with fake_cupy.installed():
        target = devices.target_for.__wrapped__(torch.device("cuda:1"))
        assert target is cuda_target("torch", 1, asserts=True)


def test_integer_division_by_zero_is_not_checked_as_it_is_not_in_torch(device):
    block = Block(lambda x, y: x // y + x % y + x**y)
    x, y = torch.arange(-3, 9, device=device), torch.tensor([-2, 1, 3] * 4, device=device)
    fused = irloom.fuse(block, (x, y))
    torch.testing.assert_close(fused(x, y), block(x, y))
    y[0] = 0
    torch.testing.assert_close(fused(x, y)[1:], block(x[1:], y[1:]))


def test_scatters_stay_with_torch():
    trace = make_fx(lambda x, index: x.scatter_add(0, index, x), tracing_mode="fake")
    *_, node, _ = trace(torch.ones(4), torch.arange(4)).graph.nodes
    on_cpu, on_gpu = (support._lowered(node, torch.device(kind))[0] for kind in ("cpu", "cuda"))
    assert (on_cpu.refusal, on_gpu.refusal) == (None, "torch's tuned library does it best")


@pytest.mark.cuda
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_can_be_captured_in_a_graph(name):
    block, arguments = Block(BLOCKS[name]), inputs("cuda")
    fused, graph = irloom.fuse(block, arguments), torch.cuda.CUDAGraph()
    fused(*arguments)
    with torch.cuda.graph(graph):
        actual = fused(*arguments)
    arguments[0].mul_(0.5)
    graph.replay()
    torch.testing.assert_close(actual, block(*arguments), rtol=1e-4, atol=1e-4)


@pytest.mark.cuda
def test_kernels_follow_torchs_current_stream():
    block, (x, y) = Block(BLOCKS["gelu"]), inputs("cuda")
    fused, expected = irloom.fuse(block, (x, y)), block(x + 1, y)
    fused(x, y)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # on any other stream, the kernel would read x too early
        actual = fused(x.add_(1), y)
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected)


FAILING = """
import torch, irloom
model, words = torch.nn.Sequential(torch.nn.Embedding(5, 8), torch.nn.GELU()), torch.tensor([1, 4])
fused = irloom.fuse(model.cuda(), (words.cuda(),))
fused(words.cuda() + 1)
torch.cuda.synchronize()
"""


@pytest.mark.cuda
def test_an_assertion_fails_its_process_as_torchs_own_do():
    child = subprocess.run([sys.executable, "-c", FAILING], capture_output=True, text=True)
    assert "device-side assert" in child.stderr
    assert "index out of range" in child.stdout + child.stderr
