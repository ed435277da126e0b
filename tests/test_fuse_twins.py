"""A fused module and its original have one state, and its other methods run fused too."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from torch import nn, randn
from torch.nn.utils import parametrize

import irloom
from capture_checks import assert_fused_like, counting_exports, mlp, run_fused
from fuser_checks import assert_same


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoders, self.scale = mlp(), nn.ModuleList([mlp()]), 1.0
        self.heads = nn.ModuleDict({"a": mlp()})

    def forward(self, x, shift=0):
        return self.decode(self.encoder(x)) * self.scale + shift

    def decode(self, z):
        for decoder in self.decoders:
            z = decoder(z)
        return z

    def classify(self, z):
        return self.heads["a"].forward(z)

    def project(self, z):
        return z @ self.encoder[0].weight

    def set_scale(self, scale):
        self.scale = scale


@pytest.fixture
def pair():
    torch.manual_seed(0)
    model = Autoencoder().eval()
    with torch.no_grad():
        yield irloom.fuse(model, (randn(4, 8),)), model


def test_a_method_runs_its_submodules_fused_and_the_module_keeps_its_own(pair):
    fused, model = pair
    for name in "decode", "classify", "encoder":
        assert_fused_like(getattr(fused, name), getattr(model, name), randn(4, 8))
    fused.encoder = fused.decoders[0]
    assert {type(each) for each in model.modules()} == {type(x) for x in Autoencoder().modules()}
    assert model.encoder is model.decoders[0]
    assert fused.encoder == model.encoder


def test_code_that_goes_through_the_modules_gets_the_originals(pair):
    (fused, model), seen = pair, []
    fused.encoder[0].apply(seen.append).register_load_state_dict_pre_hook(
        lambda x, *_: seen.append(x)
    )
    model.load_state_dict(model.state_dict())
    seen += fused.get_submodule("encoder.0"), next(fused.encoder[0].modules())
    assert [each is model.encoder[0] for each in seen] == [True] * 4


def test_a_method_that_cannot_run_fused_says_so(pair):
    fused, model = pair
    with pytest.warns(RuntimeWarning, match="Autoencoder.project calls neither forward nor"):
        assert_same(fused.project(x := randn(4, 8)), model.project(x))


def test_a_setter_on_either_reaches_both(pair):
    x = randn(4, 8)
    plain = pair[1](x)
    for scale, setter in enumerate(pair, 2):
        setter.set_scale(scale)
        assert [each.scale for each in pair] == [scale] * 2
        assert_same(run_fused(pair[0], x), plain * scale)
        with torch.enable_grad():
            assert_same(pair[0](x).detach(), plain * scale)


def test_a_hook_on_the_whole_model_runs_once_on_real_tensors(pair):
    (fused, model), seen, x = pair, [], randn(4, 8)
    model.register_forward_hook(lambda *call: seen.append(call[-1]))
    result = run_fused(fused, x)
    assert len(seen) == 1
    assert seen[0] is result


def test_a_parametrization_reaches_the_module_through_its_twin(pair):
    fused, model = pair
    layer = fused.encoder[0]
    parametrize.register_parametrization(layer, "weight", nn.Tanhshrink())
    assert parametrize.is_parametrized(model.encoder[0])
    assert_same(layer.weight, model.encoder[0].weight)
    assert_fused_like(fused, model, randn(4, 8))


def test_its_forward_can_be_wrapped(pair):
    (fused, model), x = pair, randn(4, 8)
    assert inspect.signature(fused.forward) == inspect.signature(model.forward)
    expected, inner = model(x) * 2, fused.forward
    fused.forward = functools.wraps(inner)(lambda x: inner(x) * 2)
    assert_same(run_fused(fused, x), expected)
    assert_same(model(x), expected)


def test_a_deep_copy_needs_no_export_and_has_its_own_state(pair):
    (fused, model), x = pair, randn(4, 8)
    clone, expected = copy.deepcopy(fused), model(x)
    model.scale = 2.0
    with counting_exports() as export:
        assert_same(run_fused(clone, x), expected)
    assert export.call_count == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_module_with_a_fused_forward_can_be_copied(pair, clone):
    (fused, model), x = pair, randn(4, 8)
    expected, model.forward = model(x), fused.forward
    copied = clone(model)
    nn.init.zeros_(model.encoder[0].weight)
    assert_same(run_fused(copied, x), expected)


def test_it_can_be_fused_compiled_and_exported_as_part_of_another(pair):
    (fused, model), x = pair, randn(4, 8)
    outer = nn.Sequential(fused, nn.Tanh())
    again = irloom.fuse(outer, (x,))
    compiled = torch.compile(outer, backend="eager", fullgraph=True)
    for model.scale in 1.0, 2.0:
        assert_same(run_fused(again, x), model(x).tanh())
        assert_same(compiled(x), model(x).tanh())
    for whole in fused, lambda x: fused.decode(fused.encoder.forward(x)) * fused.scale:
        assert_same(torch.compile(whole, backend="eager")(x), model(x))
    assert_same(torch.export.export(outer, (x,)).module()(x), model(x).tanh())


def test_a_graph_module_is_fused():
    model, x = torch.fx.symbolic_trace(mlp()), randn(4, 8)
    with torch.no_grad():
        assert_fused_like(irloom.fuse(model, (x,)), model, x)
