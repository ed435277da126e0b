"""`irloom.fuse` as users call it, with inputs that it was not made for as well."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn
from torch.autograd import forward_ad
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import irloom
from fuser_checks import Function, assert_like_eager, assert_same, fuse
from gpu_vectorize._targets.cpu import target
from graph_protocol import InputError
from irloom._torch.regions.calling import guards


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.5)

    def forward(self, x):
        return self.norm(x + self.dropout(self.linear(x).tanh()))


@pytest.fixture
def block():
    torch.manual_seed(0)
    return Block().eval()


@pytest.fixture(params=["program", "module"])
def fused(request, block):
    x = randn(4, 8)
    return fuse(block, x) if request.param == "program" else irloom.fuse(block, (x,))


def chain(x):
    return (x * 2 + 1).tanh()


def ops_run(call):
    with torch.no_grad(), torch.profiler.profile(acc_events=True) as profile:
        call()
    return {event.name for event in profile.events()}


def test_kernels_are_ready_before_the_first_call_and_replace_the_ops(block, fused):
    product, kernel = fused.kernels
    assert (product.ops, kernel.ops) == (("linear", "tanh", "add"), ("layer_norm",))
    assert "reduce add" in kernel.inspect()
    assert "define" in kernel.inspect("llvm")
    x = randn(4, 8)
    assert ops_run(lambda: fused(x)).isdisjoint({"aten::tanh", "aten::layer_norm", "aten::addmm"})
    assert_like_eager(fused, block, x)
    assert fused.kernels == [product, kernel]


def test_layers_that_are_alike_share_a_kernel():
    fused = irloom.fuse(nn.Sequential(*(Block() for _ in range(4))).eval(), randn(4, 8))
    assert len(fused.kernels) == 2
    assert [region.ops.count("linear") for region in fused.regions] == [4]


def test_the_program_is_left_as_it_was(block):
    program = torch.export.export(block, (randn(4, 8),))
    before = str(program)
    irloom.fuse(program)
    assert str(program) == before


def test_weights_are_shared_under_their_own_names(block, fused):
    assert fused.state_dict().keys() == block.state_dict().keys()
    other = Block().eval()
    fused.load_state_dict(other.state_dict(), assign=True)
    assert_like_eager(fused, other, randn(4, 8))


def test_a_deep_copy_has_weights_of_its_own(block, fused):
    assert_like_eager(fused, block, randn(4, 8))
    clone, original = copy.deepcopy(fused), copy.deepcopy(block)
    nn.init.zeros_(block.norm.weight)
    assert_like_eager(clone, original, randn(4, 8))


def test_gradients_are_those_of_eager(block, fused):
    x = randn(4, 8, requires_grad=True)
    assert_like_eager(fused, block, x.detach())
    wanted = [x, *block.parameters()]
    assert_same(*(torch.autograd.grad(run(x).sin().sum(), wanted) for run in (fused, block)))
    assert "gradients are being recorded" in fused.explain()


@pytest.mark.parametrize(
    "make", [lambda: randn(8, 4).t(), lambda: randn(4, 17)[:, 1::2], lambda: randn(8).expand(4, 8)]
)
def test_other_strides(block, fused, make):
    assert_like_eager(fused, block, make())


def test_a_detached_input_stays_detached():
    def function(x):
        plain = x.detach()[1:]
        return plain, plain.exp() + 1, x[1:]

    fused, x = fuse(function, randn(4)), randn(4, requires_grad=True)
    with torch.no_grad():
        assert_same(fused(x), function(x))


def test_another_dtype(block, fused):
    assert_like_eager(fused, block, randn(4, 8))
    assert_like_eager(fused.double(), block.double(), randn(4, 8).double(), launches=None)


def test_autocast_and_inference_mode(block, fused):
    assert_like_eager(fused, block, randn(4, 8))
    with torch.autocast("cpu"):
        assert_like_eager(fused, block, randn(4, 8), launches=False)
    x = randn(4, 8)
    with torch.inference_mode():
        assert_same(fused(x), block(x))


def test_subclasses_transforms_and_tracers_see_the_ops():
    class Tagged(torch.Tensor):
        pass

    x = randn(5)
    fused = fuse(chain, x)
    fused(x)
    assert type(fused(x.as_subclass(Tagged))) is Tagged
    assert_same(fused(x._neg_view()), chain(-x))
    assert_same(torch.vmap(fused)(x.expand(2, 5)), torch.vmap(chain)(x.expand(2, 5)))
    for pre_dispatch in (False, True):
        fused(x)
        assert_same(make_fx(fused, pre_dispatch=pre_dispatch)(x)(x + 1), chain(x + 1))
    assert_same(torch.compile(fused, backend="eager")(x), chain(x))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x + 1)
        assert_same(*(forward_ad.unpack_dual(run(dual)).tangent for run in (fused, chain)))


@pytest.mark.parametrize("kind", ["program", "module"])
def test_a_sparse_csr_input_is_left_to_torch(kind):
    model = Function(lambda a, b: torch.sparse.mm(a, b, "sum").sin() + 1)
    inputs = randn(5, 5).relu().to_sparse_csr(), randn(5, 3)
    given = (torch.export.export(model, inputs),) if kind == "program" else (model, inputs)
    fused = irloom.fuse(*given)
    with torch.no_grad():
        assert_same(fused(*inputs), model(*inputs))
    assert "not a plain strided tensor" in fused.explain()


def test_a_static_program_refuses_other_shapes_as_it_did():
    fused = fuse(lambda x: chain(x) / len(x), randn(5))
    with pytest.raises((AssertionError, RuntimeError), match="5"):
        fused(randn(6))


def test_dynamic_shapes_compile_nothing_new(monkeypatch):
    def function(x, y):
        return ((x + y).view(x.shape[0], -1) / x.shape[1]).softmax(-1)

    shapes = [({0: Dim("batch"), 1: Dim("length")}, None)]
    fused = fuse(function, randn(3, 5, 8), randn(3, 5, 8)[:1, :1, :1], dynamic_shapes=shapes)
    kernels = fused.kernels
    monkeypatch.setattr(target.CpuKernel, "_build_tile", None)
    for batch, length in [(3, 5), (2, 7), (9, 130), (3, 5)]:
        assert_like_eager(fused, function, randn(batch, length, 8), randn(3, 5, 8)[:1, :1, :1])
    assert fused.kernels == kernels
    assert len(kernels) == 1


def test_a_module_follows_new_shapes_and_modes(block):
    fused = irloom.fuse(block, (randn(4, 8),))
    for shape in [(5, 8), (6, 8), (1, 8), (2, 3, 8), (4, 8)]:
        assert_like_eager(fused, block, randn(shape))
    assert len(fused.kernels) == 3  # one row is multiplied by a reduction
    assert "unfused" not in fused.explain()
    fused.train()
    x, results = randn(4, 8), []
    for run in (fused, block):
        torch.manual_seed(1)
        with torch.no_grad():
            results.append(run(x))
    assert block.training
    assert_same(*results)


def test_keywords_containers_and_plain_arguments():
    class Model(nn.Module):
        def forward(self, pair, *, scale, shift):
            return {"sum": (pair[0] * scale + pair[1]).relu() + shift, "none": None}

    model, pair, shift = Model(), [randn(4), randn(4)], randn(4)
    fused = irloom.fuse(model, (pair,), {"scale": 2, "shift": shift})
    for scale in (2, 3.5):
        assert_same(fused(pair, shift=shift, scale=scale), model(pair, scale=scale, shift=shift))


def test_an_example_that_passes_one_tensor_twice():
    x, model = randn(4), Function(lambda a, b: chain(a) - b)
    assert_like_eager(irloom.fuse(model, (x, x)), model, randn(4), randn(4))


@pytest.mark.parametrize("functional", [False, True])
def test_buffers_are_updated(functional):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(4))

        def forward(self, x):
            return self.total.mul_(0.5).add_(x) * 2

    program, eager = torch.export.export(Average(), (randn(4),)), Average()
    fused = irloom.fuse(program.run_decompositions() if functional else program)
    for _ in range(3):
        assert_like_eager(fused, eager, randn(4))
    assert_same(fused.total, eager.total)


def test_threads_share_a_fused_module():
    fused = fuse(chain, randn(5), dynamic_shapes=[({0: Dim("size")},)])
    inputs = [randn(size) for size in (5, 100_000, 17) * 10]
    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(fused, inputs)), list(map(chain, inputs)))


def test_bad_arguments(block):
    with pytest.raises(TypeError, match="needs example inputs"):
        irloom.fuse(block)
    with pytest.raises(TypeError, match="not str"):
        irloom.fuse("model.pt2")
    with pytest.raises(InputError, match="cannot trace Function"):
        irloom.fuse(Function(lambda x: x if x.sum() > 0 else -x), (randn(3),))


def test_importing_the_package_does_not_import_torch():
    script = "import sys, irloom, irloom._cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_replaced_submodule_is_noticed(block):
    fused = irloom.fuse(block, (randn(4, 8),))
    block.linear = nn.Linear(8, 8).eval()
    assert_like_eager(fused, block, randn(4, 8))
    nn.utils.parametrizations.weight_norm(block.linear)
    assert_like_eager(fused, block, randn(4, 8))
    assert "unfused" not in fused.explain()


def test_a_hook_added_later_sees_real_tensors(block):
    fused, x, seen = irloom.fuse(block, (randn(4, 8),)), randn(4, 8), []
    with block.linear.register_forward_hook(lambda *call: seen.append(call[-1])):
        assert_like_eager(fused, block, x, launches=False)
    assert_same(seen[0], seen[1])
    assert "a hook was added" in fused.explain()
    assert "aten::tanh" not in ops_run(lambda: fused(x))


def test_another_default_dtype():
    model, x = Function(lambda x: chain((x / 3).float())), torch.arange(4)
    fused = irloom.fuse(model, (x,))
    assert_like_eager(fused, model, x)
    torch.set_default_dtype(torch.float64)
    try:
        assert_like_eager(fused, model, x)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode", [torch.autocast("cpu"), torch.inference_mode(), torch.enable_grad()]
)
def test_the_mode_that_a_module_is_fused_in_leaves_no_trace(mode):
    def function(x):
        return chain((x @ x).bfloat16()) * (2 if torch.is_grad_enabled() else 3)

    with mode:
        fused = irloom.fuse(Function(function), (randn(4, 4),))
    assert_like_eager(fused, function, randn(4, 4))


def test_an_inference_tensor_is_written_only_in_inference_mode():
    fused = fuse(lambda x: x.mul_(2).add_(1), randn(4))
    with torch.inference_mode():
        x = fused(torch.ones(4))
    assert x.tolist() == [3] * 4
    with pytest.raises(RuntimeError, match="inference tensor"):
        fused(x)


class Stateful(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.count, self.last, self.history = change, 1, None, []

    def forward(self, items):
        self.change(self, items)
        last = 0 if self.last is None else self.last
        return chain(items[0] * self.count + last + len(self.history))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda self, items: setattr(self, "count", self.count + 1), "self.count"),
        (lambda self, items: setattr(self, "last", items[0] * 2), "self.last"),
        (lambda self, items: setattr(self, "added", 1 + getattr(self, "added", 0)), "self.added"),
        (lambda self, items: self.history.append(1), "self.history"),
        (lambda self, items: items.append(items[0] + 1), "a container"),
    ],
)
def test_a_forward_that_changes_python_objects_runs_unfused(change, name):
    fused, eager = irloom.fuse(Stateful(change), ([randn(4)],)), Stateful(change)
    for _ in range(3):
        assert_like_eager(fused, eager, [randn(4)], launches=None)
    assert f"forward changes {name}" in fused.explain()


def test_a_layer_that_caches_its_weights_still_fuses(block):
    model = nn.Sequential(block, nn.LSTM(8, 8))
    assert irloom.fuse(model, (randn(4, 8),)).kernels


def test_a_tensor_that_is_given_twice_keeps_the_quick_check(monkeypatch):
    x, y = torch.randn(4, 4), torch.randn(4, 4)
    fused = irloom.fuse(Function(lambda a, b: (a - 2 * b).tanh()), (x, y))
    fused(x, x)
    with monkeypatch.context() as patch:
        patch.setattr(guards, "obstacle", None)
        assert_same(fused(y, y), (-y).tanh())
    assert_same(fused(x, y.T), (x - 2 * y.T).tanh())
