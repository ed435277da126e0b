"""The backend of torch.compile: inference, training and dynamic shapes."""

import copy
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

from fuser_checks import assert_like_eager, assert_same
from gpu_vectorize._internal import twister
from irloom._torch import backend as _backend
from irloom._torch.regions.calling import binding
from irloom._torch.regions.choosing import dropout
from irloom._torch.regions.rewrite import Fusion
from tensor_runs import counting_launches


@pytest.fixture
def fusions(monkeypatch):
    """The record of each graph that the backend is given."""
    made = []
    monkeypatch.setattr(
        _backend, "Fusion", lambda **options: made.append(Fusion(**options)) or made[-1]
    )
    torch._dynamo.reset()
    torch.manual_seed(0)
    return made


def compiled(function, **options):
    return torch.compile(function, backend=_backend.backend, **options)


def kernels(fusion):
    assert not any(region.fallbacks for region in fusion.regions)
    return {kernel for region in fusion.regions for kernel in region.kernels}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rms = nn.LayerNorm(16), nn.RMSNorm(16)
        self.widen, self.narrow = nn.Linear(16, 32), nn.Linear(16, 16)

    def forward(self, x):
        gate, up = self.widen(self.norm(x)).chunk(2, -1)
        turned = torch.cat((-up[..., 8:], up[..., :8]), -1)
        x = x + F.dropout(self.narrow(F.silu(gate) * turned), 0.25, self.training)
        return F.gelu(self.rms(x)).log_softmax(-1)


def test_training_follows_eager(fusions):
    ours, x, steps = Block(), randn(2, 5, 16), []
    theirs = copy.deepcopy(ours)
    for model, run in ((ours, compiled(ours)), (theirs, theirs)):
        torch.manual_seed(1)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            loss = run(x)[..., 0].mean()
            loss.backward()
            optimiser.step()
        steps.append([loss, *(weight.grad for weight in model.parameters())])
    assert_same(*steps)
    forward, backward = fusions
    assert kernels(forward)
    assert any("silu_backward" in k.ops or "sigmoid" in k.ops for k in kernels(backward))


def test_dynamic_shapes_share_kernels(fusions):
    model = Block().eval()
    run = compiled(model, dynamic=True)
    assert_like_eager(run, model, randn(2, 5, 16))
    first = kernels(fusions[0])
    for shape in [(3, 7, 16), (9, 33, 16)]:
        assert_like_eager(run, model, randn(shape))
    (fusion,) = fusions
    assert kernels(fusion) == first


def test_writes_to_inputs_happen_in_the_kernel(fusions):
    def step(weight, grad, momentum):
        momentum.mul_(0.9).add_(grad)
        weight.sub_(momentum, alpha=0.1)

    assert_like_eager(compiled(step), step, randn(50), randn(50), randn(50))
    assert len(kernels(fusions[0])) == 1
    assert not fusions[0].unfused


def test_autocast(fusions):
    model = Block().eval()
    x = randn(2, 5, 16)
    with torch.no_grad():
        exact = model(x)
        with torch.autocast("cpu"):
            ours, theirs = compiled(model)(x), model(x)
    assert ours.dtype == theirs.dtype
    # The products must be in bfloat16, and round as eager's do: far nearer to it than to float32.
    assert (ours - theirs).abs().max() < (exact - theirs).abs().max() / 20
    assert kernels(fusions[0])


def test_a_graph_break_and_a_changing_number(fusions):
    def function(x, scale):
        x = (x * scale).sigmoid()
        return x.exp() - 1 if x.sum() > 0 else x

    run = compiled(function)
    for scale in (2, 3, 4, 0.5, 0.25):
        assert_like_eager(run, function, randn(7), scale)
    assert all(map(kernels, fusions))


def test_a_graph_is_retained_after_one_was_not(fusions):
    model, x, grads = Block().eval(), randn(2, 5, 16, requires_grad=True), []
    for run in (compiled(model, mode="max-autotune"), model):
        run(x).sum().backward()
        loss = run(x)[..., 0].mean()
        grads.append([torch.autograd.grad(loss, x, retain_graph=keep) for keep in (True, False)])
    assert_same(*grads)


def test_a_changing_integer_beyond_int64(fusions):
    def function(x, number):
        return (x + number) * 2

    run = compiled(function)
    for number in (2, 3, 2**53 + 1, 2**63 + 1):
        assert_like_eager(run, function, torch.arange(4), number, launches=number < 2**63)


def test_frozen_weights_are_packed_once(fusions):
    model, x = Block().eval(), randn(2, 5, 16)
    assert_like_eager(compiled(model, options={"freeze": True}), model, x)
    assert len(fusions[0].fuser.prepared) == 2


def test_saved_activations_are_freed_as_the_backward_pass_goes(fusions):
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(8, 8), nn.Tanh())))
    saved, alive = [], []

    def keep(tensor):
        if tensor.shape == (32, 8):
            saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = compiled(model)(randn(32, 8)).sum()
    call = binding.BoundPlan.__call__

    def counting(*arguments):
        alive.append(sum(reference() is not None for reference in saved))
        return call(*arguments)

    with mock.patch.object(binding.BoundPlan, "__call__", counting):
        loss.backward()
    assert alive[0] >= 6
    assert alive[-1] <= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cumprod(1),
        lambda x: x.prod(1),
        lambda x: x.index_fill(1, torch.arange(1, 3), 2.0) * x,
        lambda x: torch.native_group_norm(x, None, None, 3, 4, 5, 2, 1e-5)[0],
    ],
    ids=["cumprod", "prod", "index_fill", "native_group_norm"],
)
def test_gradients_that_torch_writes_with_in_place_ops_fuse_wholly(fusions, function):
    x, gradients = randn(3, 4, 5), []
    x[1, 2] = 0
    for run in compiled(function), function:
        result = run(leaf := x.clone().requires_grad_())
        gradients.append(torch.autograd.grad(result, leaf, result.detach().cos()))
    assert_same(*gradients)
    assert kernels(fusions[1])
    assert not fusions[1].unfused


@pytest.mark.parametrize("dynamic", [False, True])
def test_dropout_draws_eagers_masks_and_leaves_its_generator_alike(fusions, dynamic, monkeypatch):
    # The test runner has threads.
    monkeypatch.setattr(sys, "_current_frames", lambda: {threading.get_ident(): None})

    def function(x):
        return F.dropout(F.dropout(x.exp(), 0.1) + 1, 0.75)

    run = compiled(function, dynamic=dynamic)
    for spent, shape in enumerate([(3, 5), (312, 32), (301, 433)][not dynamic :]):
        x, outcomes = randn(shape, requires_grad=True), []
        for each in run, function:
            torch.manual_seed(spent)
            torch.rand(spent)
            y = each(x)
            outcomes.append([y, *torch.autograd.grad(y.sum(), x), torch.get_rng_state()])
        assert_same(*outcomes)
    assert "mul" in {op for kernel in kernels(fusions[0]) for op in kernel.ops}
    assert {each.op for each in fusions[0].unfused} == {"irloom::dropout_mask"}


def test_dropout_takes_no_numbers_that_another_thread_draws():
    def draw(mask):
        size = [1 << 16]
        if mask:
            return torch.ops.irloom.dropout_mask(size, 0.5)
        return torch.empty(size, dtype=torch.bool).bernoulli_(0.5)

    def contents(masks):
        return sorted(x.numpy().tobytes() for x in masks)

    torch.manual_seed(0)
    expected = contents(draw(False) for _ in range(100))
    torch.manual_seed(0)
    with ThreadPoolExecutor(2) as pool:
        assert contents(pool.map(draw, [True, False] * 50)) == expected


@pytest.mark.parametrize("fill", ["masked_fill", "index_fill"])
def test_a_fill_value_that_overflows_raises_on_a_later_call(fusions, fill):
    def function(x, value):
        where = (x == 0,) if fill == "masked_fill" else (0, torch.arange(1))
        return getattr(x + 1, fill)(*where, value) * 2 + 1

    compiled, x = torch.compile(function, backend="irloom"), torch.zeros(2, 5, dtype=torch.int8)
    assert compiled(x, torch.tensor(3)).equal(function(x, torch.tensor(3)))
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(x, torch.tensor(1000))


@pytest.mark.parametrize("shape", [(2, 3, 6, 1), (2, 3, 1, 6), (1, 2, 7, 7)])
@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
@pytest.mark.parametrize("window", [2, 1280])
def test_the_gradient_of_a_window_that_overhangs_the_image(fusions, shape, pool, window):
    def function(x):
        return pool(x * 2, window, ceil_mode=True).square().sum()

    x = torch.randn(shape, requires_grad=True)
    results = [run(x) for run in (torch.compile(function, backend="irloom"), function)]
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x)) for y in results))
    assert all(fusion.regions for fusion in fusions)


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimisers_step_is_one_call_in_place(fusions, foreach):
    ours = [nn.Parameter(randn(shape)) for shape in [(70, 9), (9,), ()]]
    theirs, addresses = copy.deepcopy(ours), [x.data_ptr() for x in ours]
    rate = 0.1 if foreach else torch.tensor(0.1)  # a tensor may change without a new graph
    optimisers = [torch.optim.AdamW(x, rate, foreach=foreach) for x in (ours, theirs)]
    step = compiled(optimisers[0].step)
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        with counting_launches() as counter:
            step()
        optimisers[1].step()
        assert counter.call_count == 1
        rate /= 2
    assert_same(ours, theirs)
    assert [x.data_ptr() for x in ours] == addresses
    (fusion,) = fusions
    assert not fusion.unfused


def test_dropout_is_drawn_by_a_kernel_while_other_threads_only_wait():
    done, thread_id = threading.Event(), threading.get_ident()
    thread = threading.Thread(target=done.wait)
    thread.start()
    while (frame := sys._current_frames()[thread.ident]).f_code.co_name != "wait":
        time.sleep(0.001)
    frames = {thread_id: None, thread.ident: frame}
    with (
        mock.patch.object(sys, "_current_frames", frames.copy),
        mock.patch.object(twister, "draw_trials", wraps=twister.draw_trials) as draw,
    ):
        torch.manual_seed(0)
        mask = torch.ops.irloom.dropout_mask([1 << 16], 0.5)
    done.set()
    thread.join()
    torch.manual_seed(0)
    assert mask.equal(torch.empty_like(mask).bernoulli_(0.5))
    assert draw.call_args.args[-1].size == 1 << 16 or not dropout._draws_as_torch_does()


def test_a_short_last_batch_needs_no_graph_and_no_plan(fusions):
    model = nn.Sequential(nn.Embedding(50, 16), Block(), nn.AdaptiveAvgPool2d((1, 16)))
    model.extend([nn.Flatten(), nn.Linear(16, 5)])
    run, plans = compiled(model, dynamic=True), []
    for shape in (12, 40), (3, 7), (2, 300):
        words, outcomes = torch.randint(50, shape), []
        for each in run, model:
            torch.manual_seed(0)
            loss = F.cross_entropy(each(words), words[:, 0] % 5)
            outcomes.append(torch.autograd.grad(loss, list(model.parameters())))
        assert_same(*outcomes)
        executables = (x for f in fusions for each in f.planners for x in each.executables.values())
        plans.append([size_class for x in executables for size_class in x.classes])
    assert len(fusions) == 2
    assert plans[0] == plans[1] == plans[2]
