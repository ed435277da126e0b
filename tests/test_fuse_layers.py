"""A trace takes shortcuts through what repeats. Layers that differ in any way must stay apart."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn, randn

import irloom
from capture_checks import assert_fused_like, counting_exports, holder
from fuser_checks import Function
from irloom._torch.capture.tracing.replay import Replay

pytestmark = pytest.mark.filterwarnings("error:irloom ran")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(8, 8), torch.tanh
        self.scale, self.axis, self.dtype, self.gain = 1, 0, torch.float32, nn.Buffer(randn(8))

    def forward(self, x):
        y = self.activation(self.linear(x)).to(self.dtype).softmax(dim=self.axis)
        steps = torch.arange(8) * self.scale
        return x + (y * self.gain).float() + steps.is_floating_point() + 1 / (steps - 0.5).sum()


def stack(count):
    return nn.Sequential(*(Layer() for _ in range(count))).eval()


def test_torch_traces_the_ops_of_a_repeated_layer_once():
    counts = []
    for model in stack(2), stack(5):
        with mock.patch.object(Replay, "_record", autospec=True, side_effect=Replay._record) as op:
            fused = irloom.fuse(model, (randn(4, 8),))
        counts.append(op.call_count)
    assert counts[0] == counts[1] > 0
    assert_fused_like(fused, model, randn(4, 8))


def test_layers_that_differ_in_one_thing_each():
    changes = [
        lambda x: setattr(x, "scale", 2),
        lambda x: setattr(x, "scale", 1.0),
        lambda x: setattr(x, "scale", True),
        lambda x: setattr(x, "axis", 1),
        lambda x: setattr(x, "dtype", torch.float64),
        lambda x: setattr(x, "activation", torch.sin),
        lambda x: setattr(x, "activation", torch.Tensor.relu_),
        lambda x: setattr(x, "gain", randn(4, 1)),
        lambda x: setattr(x, "gain", randn(17)[1::2]),
        lambda x: setattr(x.linear, "bias", None),
        lambda x: setattr(x.linear, "weight", nn.Parameter(randn(8, 8).t())),
        lambda x: x.linear.register_forward_hook(lambda *call: -call[-1]),
    ]
    model = stack(len(changes) + 2)
    for change, layer in zip(changes, model[1:], strict=False):
        change(layer)
    assert_fused_like(irloom.fuse(model, (randn(4, 8),)), model, randn(4, 8))


def written_through_views(x, y):
    a, b = x * 2, y * 2
    first, second = a[0], b[0]
    second.add_(1)
    return a + 1, b + 1, first + 1


def values_read_around_a_write(x, y):
    a, b = (x > 0).long(), (y > 0).long()
    first, second = a[0], b[0]
    before = first.nonzero().sum(), second.nonzero().sum()
    b.fill_(1)
    return *before, second.nonzero().sum() * x.tanh()


def reshaped_in_place(x, y):
    a, b = x.tanh(), y.tanh()
    b.t_()
    return a.sum(0), b.sum(0), x.tanh().sum(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: ((x - x).exp(), (x - y).exp(), (y - x).exp(), (y - y).exp()),
        lambda x, y: (1 / (x.abs() * 0.0), 1 / (x.abs() * -0.0)),
        lambda x, y: (x[1:].exp() + 1, x[:3].exp() + 1, y[:3].t().contiguous()),
        lambda x, y: [(torch.rand_like(x) + y).tanh() for _ in range(2)],
        lambda x, y: [x.tanh() * (1 + (z[0]._base is z)) for z in (x * 2, y * 2)],
        written_through_views,
        values_read_around_a_write,
        reshaped_in_place,
    ],
)
def test_calls_that_only_look_alike(function):
    def seeded(run):
        return lambda *inputs: (torch.manual_seed(1), run(*inputs))[1]

    fused = irloom.fuse(Function(function), (randn(4, 8), randn(4, 8)))
    assert_fused_like(seeded(fused), seeded(function), randn(4, 8), randn(4, 8))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: torch.cat([x, x], 1).tanh() + 1,
        lambda self, x: (x.reshape(-1), x.contiguous(), x.tanh() + 1),
        lambda self, x: x.tanh() * (1 + x.is_contiguous()),
    ],
)
@pytest.mark.parametrize("lengths", [(3, 5), (5, 3)])
def test_gaps_in_an_input_count_wherever_they_matter(forward, lengths):
    model, (first, second) = holder(forward), (randn(2, n, 4)[:, :3] for n in lengths)
    fused = irloom.fuse(model, (first,))
    for x in first, second:
        assert_fused_like(fused, model, x)


SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}


def test_the_layers_of_a_cache_may_come_to_differ():
    transformers = pytest.importorskip("transformers")

    def forward(self, cache):
        return [(x.keys.sum(2) + x.values.mean(2)).tanh() / x.keys.shape[2] for x in cache.layers]

    def filled(*lengths):
        return transformers.DynamicCache([(randn(1, 2, n, 4), randn(1, 2, n, 4)) for n in lengths])

    model = holder(forward)
    fused = irloom.fuse(model, (filled(3, 3),))
    for lengths in (5, 5), (5, 4):
        assert_fused_like(fused, model, filled(*lengths))


def test_a_sliding_window_that_fills_up_is_not_exported_again():
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen2Config(
        **SMALL,
        num_hidden_layers=2,
        num_key_value_heads=1,
        use_sliding_window=True,
        sliding_window=6,
        layer_types=["sliding_attention", "full_attention"],
    )
    model, tokens = transformers.Qwen2ForCausalLM(config).eval(), torch.randint(32, (2, 12))
    ours = model(tokens[:, :3]).past_key_values
    theirs = copy.deepcopy(ours)
    fused = irloom.fuse(model, (tokens[:, 3:4].contiguous(),), {"past_key_values": ours})
    with counting_exports() as export:
        for step in tokens[:, 3:].split(1, dim=1):
            assert_fused_like(
                lambda x: fused(x, past_key_values=ours).logits,
                lambda x: model(x, past_key_values=theirs).logits,
                step.contiguous(),
            )
    assert export.call_count == 0
