"""One live fused module meets a random sequence of calls and changes, beside an eager copy."""

import copy
import pickle
import types
import warnings

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from torch import nn

import irloom
from capture_checks import counting_plans_run
from fuser_checks import assert_same

SETTINGS = {"offset": 0.0}
seeds = st.integers(0, 99)
sizes = st.integers(1, 4)


class Layer(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(8, 8), nn.Dropout(0.5)
        self.deltas = nn.ParameterDict({name: torch.randn(8, 8) / 4 for name in "ab"})
        self.active = ["a"]

    def forward(self, x):
        y = self.linear(x)
        for name in self.active:
            y = y + x @ self.deltas[name]
        return self.dropout(y).tanh() * self.gain


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(5, 8), nn.Sequential(Layer(), Layer())
        self.config = types.SimpleNamespace(scale=1.0, keep=3, options={})
        self.average, self.count = nn.Buffer(torch.zeros(8)), nn.Buffer(torch.zeros(()))

    def forward(self, x, step=1):
        x = x if x.is_floating_point() else self.embedding(x)
        y = self.layers(x[:, : self.config.keep]) * self.config.scale + step / 4
        if self.config.options.get("pool"):
            y = y.mean(1, keepdim=True).squeeze()
        self.average = self.average * 0.5 + y.reshape(-1, 8).mean(0)
        self.count.add_(1)
        return (y + self.average + SETTINGS["offset"]).sin(), self.count * 2

    def encode(self, x):
        return self.layers[0](x)


def doubled(module, args, output):
    return output * 2


def seeded(seed, function, *args):
    torch.manual_seed(seed)
    return function(*args)


CHANGES = [
    lambda m, n: setattr(m.config, "scale", n / 7),
    lambda m, n: setattr(m.config, "keep", 1 + n % 4),
    lambda m, n: m.config.options.update(pool=n % 2),
    lambda m, n: m.config.options.clear(),
    lambda m, n: setattr(m.layers[n % 2], "active", list("ab"[: n % 3])),
    lambda m, n: m.layers[n % 2].active.reverse(),
    lambda m, n: setattr(m.layers[n % 2], "gain", n % 3),
    lambda m, n: setattr(m.layers[n % 2].linear, "bias", nn.Parameter(torch.randn(8))),
    lambda m, n: setattr(m.layers[n % 2].linear, "bias", None),
    lambda m, n: setattr(m.layers[n % 2].linear, "weight", nn.Parameter(torch.randn(8, 8) / 4)),
    lambda m, n: setattr(m.layers[0].linear, "weight", m.layers[1].linear.weight),
    lambda m, n: setattr(m.layers[0].linear.weight, "data", torch.randn(8, 8).t() / 4),
    lambda m, n: m.layers[1].deltas["a"].mul_(-1),
    lambda m, n: m.layers.__setitem__(n % 2, Layer().train(m.training)),
    lambda m, n: m.layers.__setitem__(0, m.layers._modules["1"]),
    lambda m, n: m.layers[0].linear.register_forward_hook(doubled),
    lambda m, n: m.layers[0].linear._forward_hooks.clear(),
    lambda m, n: m.train(n % 2 == 0),
    lambda m, n: m.load_state_dict({k: -x for k, x in m.state_dict().items()}, assign=True),
    lambda m, n: setattr(m, "unread", n),
]  # fmt: skip


class Serving(RuleBasedStateMachine):
    @initialize(seed=seeds, has_tokens=st.booleans())
    def fuse(self, seed, has_tokens):
        SETTINGS["offset"] = 0.0
        self.model, self.eager = (seeded(seed, Model).eval() for _ in range(2))
        example = torch.ones(2, 3, dtype=torch.long) if has_tokens else torch.ones(2, 3, 8)
        self.fused = irloom.fuse(self.model, (example,))

    def compare(self, name, seed, *args):
        """Kernels must run, unless the fused module has said that it is saving exports."""
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            with counting_plans_run() as runs:
                result = seeded(seed, getattr(self.fused, name), *args)
            assert_same(result, seeded(seed, getattr(self.eager, name), *args), slack=20)
        reasons = [line for line in self.fused.explain().splitlines() if "ran unfused" in line]
        assert all("too often" in each or "gradients" in each for each in reasons)
        assert runs or any("too often" in each for each in reasons)
        assert_same(dict(self.model.state_dict()), dict(self.eager.state_dict()), slack=20)

    @rule(
        seed=seeds,
        batch=sizes,
        length=sizes,
        step=st.sampled_from([(), (2,), (-3,), (0.5,), (1.5,)]),
    )
    def call(self, seed, batch, length, step):
        self.compare("__call__", seed, seeded(seed, torch.randn, batch, length, 8), *step)

    @rule(seed=seeds, batch=sizes, length=sizes)
    def call_with_tokens(self, seed, batch, length):
        self.compare("__call__", seed, seeded(seed, torch.randint, 5, (batch, length)))

    @rule(seed=seeds, batch=sizes)
    def call_a_method(self, seed, batch):
        self.compare("encode", seed, seeded(seed, torch.randn, 8, batch).t())

    @rule(bad=st.sampled_from([torch.ones(2, 3, 7), torch.ones(8), torch.full((2, 3), 5), None]))
    def make_a_bad_request(self, bad):
        with torch.no_grad():
            with pytest.raises((AttributeError, IndexError, RuntimeError)) as expected:
                self.eager(bad)
            with pytest.raises(expected.type):
                self.fused(bad)

    @rule(seed=seeds)
    def call_with_gradients(self, seed):
        with warnings.catch_warnings(action="ignore"):
            assert_same(
                *(seeded(seed, run.encode, torch.ones(2, 8)) for run in (self.fused, self.eager)),
                slack=20,
            )

    @rule(
        number=st.integers(0, len(CHANGES) - 1), seed=seeds, is_on_fused=st.booleans(), batch=sizes
    )
    def change_and_call(self, number, seed, is_on_fused, batch):
        with torch.no_grad():
            for model in self.fused if is_on_fused else self.model, self.eager:
                seeded(seed, CHANGES[number], model, seed)
        self.call(seed, batch, 3, ())

    @rule(offset=st.sampled_from([0.0, 0.5, 1]))
    def change_a_global(self, offset):
        SETTINGS["offset"] = offset

    @rule(clone=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]))
    def go_on_with_a_copy(self, clone):
        self.fused, self.model = clone((self.fused, self.model))
        self.eager = clone(self.eager)


TestServing = Serving.TestCase
TestServing.settings = settings(
    max_examples=settings().max_examples // 16,
    stateful_step_count=12 if settings().derandomize else 40,
)
