"""A fused module does what the module would do now, whatever has changed since it was fused."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import itertools
import os
import random
import sys
import threading
import types
import weakref
from operator import call

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.utils import parametrize, prune

import irloom
from capture_checks import assert_fused_like, counting_exports, holder, mlp, run_fused
from fuser_checks import assert_same

SCALE = 2.0
SETTINGS = {"scale": 2.0}
TABLE = torch.ones(8)
LOG = []
CALLS = 0


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@dataclasses.dataclass
class Config:
    scale: float = 2.0

    @property
    def doubled(self):
        return 2 * self.scale


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class AttributeDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


def scaled_by(read, **attributes):
    return holder(lambda self, x: (x * read(self) + 1).tanh(), **attributes)


def assert_follows(model, change):
    x = randn(4, 8)
    fused = irloom.fuse(model, (x,))
    before = run_fused(fused, x)
    change()
    assert not torch.allclose(model(x), before), "the change has no effect"
    assert_fused_like(fused, model, x)


def set_scale(state):
    state.scale = 3.0


def set_item(key, value=3.0):
    return lambda state: state.__setitem__(key, value)


def first_value(state):
    return next(iter(state.values()))


STATES = {
    "object": (Config, lambda s: s.scale, set_scale),
    "property": (Config, lambda s: s.doubled, set_scale),
    "slots": (Slotted, lambda s: s.scale, set_scale),
    "namespace": (lambda: types.SimpleNamespace(scale=2.0), lambda s: s.scale, set_scale),
    "missing": (argparse.Namespace, lambda s: getattr(s, "sca" + str.lower("LE"), 1), set_scale),
    "vars": (Config, lambda s: sum(vars(s).values()), lambda s: setattr(s, "other", 1)),
    "copied": (Config, lambda s: copy.deepcopy(s).scale, set_scale),
    "nested": (lambda: [([2.0],)], lambda s: s[0][0][0], lambda s: set_item(0)(s[0][0])),
    "list": (lambda: [1.0], sum, lambda s: s.append(2.0)),
    "empty list": (list, lambda s: 1 + len(s), lambda s: s.append(None)),
    "set": (lambda: {"a"}, lambda s: 1 + ("b" in s), lambda s: s.add("b")),
    "deque": (lambda: collections.deque([1.0, 2.0], 2), lambda s: s[0], lambda s: s.rotate()),
    "order": (lambda: collections.OrderedDict(a=1, b=2), first_value, lambda s: s.move_to_end("a")),
    "attribute dict": (lambda: AttributeDict(scale=2.0), lambda s: s.scale, set_item("scale")),
    "user dict": (lambda: collections.UserDict(a=2.0), lambda s: s["a"], set_item("a")),
    "type of a number": (lambda: [1], lambda s: 1 + (s[0] is True), set_item(0, True)),
    "array": (lambda: np.ones(8, np.float32), torch.from_numpy, set_item(0)),
    "tensor": (lambda: [torch.ones(8)], lambda s: s[0], set_item(0, torch.zeros(8))),
    "tensor's shape": (lambda: [torch.ones(2)], lambda s: len(s[0]), set_item(0, torch.ones(3))),
    "partial": (lambda: functools.partial(int, "11", base=2), call, lambda s: s.keywords.clear()),
    "thread's own": (threading.local, lambda s: getattr(s, "scale", 1), set_scale),
    "event": (threading.Event, lambda s: 1 + s.is_set(), lambda s: s.set()),
    "context": (lambda: contextvars.ContextVar("scale"), lambda s: s.get(1), lambda s: s.set(3)),
}  # fmt: skip


@pytest.mark.parametrize("place", ["attribute", "closure"])
@pytest.mark.parametrize("kind", STATES)
def test_a_change_at_any_depth_is_followed(kind, place):
    make, read, change = STATES[kind]
    state = make()
    if place == "attribute":
        model = scaled_by(lambda self: read(self.state), state=state)
    else:
        model = scaled_by(lambda self: read(state))
    assert_follows(model, lambda: change(state))


def imported_scale(self):
    from some_settings import scale

    return scale


def test_globals_and_modules_are_followed(monkeypatch):
    here, settings = sys.modules[__name__], types.ModuleType("some_settings")
    settings.scale = 2.0
    monkeypatch.setitem(sys.modules, "some_settings", settings)
    for read, change in [
        (lambda _: SCALE, lambda: monkeypatch.setattr(here, "SCALE", 3.0)),
        (lambda _: SETTINGS["scale"], lambda: monkeypatch.setitem(SETTINGS, "scale", 3.0)),
        (lambda _: TABLE, lambda: monkeypatch.setattr(here, "TABLE", torch.zeros(8))),
        (lambda _: abs(-2), lambda: monkeypatch.setattr(here, "abs", float, raising=False)),
        (
            lambda _: float(os.getenv("SOME_SCALE", "1")),
            lambda: monkeypatch.setenv("SOME_SCALE", "2"),
        ),
        (imported_scale, lambda: set_scale(settings)),
    ]:
        assert_follows(scaled_by(read), change)
    assert_follows(mlp(), lambda: monkeypatch.setattr(F, "gelu", lambda x, **_: x.relu()))


def test_a_free_variable_that_is_assigned_is_followed():
    scale = 2.0

    def change():
        nonlocal scale
        scale += 1

    assert_follows(scaled_by(lambda _: scale), change)
    assert_follows(scaled_by(lambda self: self.get(), get=lambda: scale), change)


def test_classes_and_methods_are_followed():
    class Base(nn.Module):
        scale = 2.0

        def activation(self, x):
            return x.tanh()

        def forward(self, x):
            return self.activation(x * self.scale) + 1

    class Derived(Base):
        pass

    class Other(Base):
        scale = 7.0

    for change in [
        lambda inner: setattr(Base, "scale", 3.0),
        lambda inner: setattr(Derived, "scale", 4.0),
        lambda inner: setattr(inner, "scale", 5.0),
        lambda inner: setattr(inner, "__class__", Other),
        lambda inner: setattr(inner, "activation", torch.sin),
        lambda inner: setattr(inner, "forward", lambda x: x.exp() + 1),
        lambda inner: setattr(Base.activation, "__code__", (lambda self, x: x.cos()).__code__),
        lambda inner: setattr(Derived, "forward", lambda self, x: x.sin() + 1),
    ]:
        inner = Derived()
        assert_follows(nn.Sequential(inner), functools.partial(change, inner))


def tied():
    model = mlp()
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (tied, lambda m: setattr(m[2], "weight", nn.Parameter(randn(8, 8)))),
        (mlp, lambda m: setattr(m[2], "weight", m[0].weight)),
        (lambda: mlp(bias=False), lambda m: setattr(m[2], "bias", nn.Parameter(randn(8)))),
        (mlp, lambda m: setattr(m[2], "bias", None)),
        (mlp, lambda m: setattr(m[2].weight, "data", randn(8, 8).t())),
        (mlp, lambda m: m.append(nn.Tanh())),
        (mlp, lambda m: m.__setitem__(2, m[0])),
        (mlp, lambda m: m[1].register_forward_hook(lambda *call: call[-1] * 2)),
        (mlp, lambda m: m.register_forward_pre_hook(lambda _, args: args[0] * 2)),
        (mlp, lambda m: parametrize.register_parametrization(m[0], "weight", nn.Tanhshrink())),
        (mlp, lambda m: prune.l1_unstructured(m[0], "weight", 0.5)),
    ],
)
def test_changes_of_weights_layers_and_hooks_are_followed(make, change):
    model = make()
    assert_follows(model, lambda: change(model))


def test_a_hook_for_all_modules_is_followed(request):
    def change():
        hook = nn.modules.module.register_module_forward_hook(lambda *call: call[-1] * 2)
        request.addfinalizer(hook.remove)

    assert_follows(mlp(), change)


def test_an_attribute_of_a_weight_is_followed():
    model = scaled_by(lambda self: self.weight * self.weight.gain, weight=nn.Parameter(randn(8)))
    model.weight.gain = 2.0
    assert_follows(model, lambda: setattr(model.weight, "gain", 3.0))


def test_whether_a_weight_requires_a_gradient_is_followed():
    model = scaled_by(lambda self: 1 + self.weight.requires_grad, weight=nn.Parameter(randn(8)))
    assert_follows(model, lambda: model.requires_grad_(False))


def test_an_object_keeps_its_identity():
    marker, skipped = Config(), set()
    inner = scaled_by(lambda self: 1 + (self.mode is marker) + 2 * (self in skipped), mode=marker)
    assert_follows(nn.Sequential(inner), lambda: skipped.add(inner))
    assert_follows(nn.Sequential(inner), lambda: setattr(inner, "mode", Config()))


def test_a_closure_over_the_module_sees_its_weights():
    model = holder(lambda self, x: self.run(x), net=mlp())
    model.run = lambda x: model.net(x) + 1
    assert_follows(
        model,
        lambda: model.load_state_dict(
            {f"net.{k}": x for k, x in mlp().state_dict().items()}, assign=True
        ),
    )


def test_what_a_branch_of_cond_reads_is_followed(monkeypatch):
    def forward(self, x):
        def taken(x):
            return (self.net(x) * SCALE * self.gain).tanh()

        return torch.cond(x.abs().sum() > 0, taken, lambda x: x.sin() + 1, (x,))

    model, x = holder(forward, net=mlp(), gain=torch.ones(8)), randn(4, 8)
    fused = irloom.fuse(model, (x,))
    for scale in 2.0, 3.0:
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        model.gain = randn(8)
        assert_same(run_fused(fused, x), (model.net(x) * scale * model.gain).tanh())


def test_switching_back_finds_the_old_export():
    model, x = scaled_by(lambda self: len(self.active[0]), active=["a"]), randn(4, 8)
    outer = nn.Sequential(model)
    fused = irloom.fuse(outer, (x,))
    with counting_exports() as export:
        for name in ["bb", "a", "bb", "a"]:
            model.active = [name]
            assert_fused_like(fused, outer, x)
        for _ in range(3):
            with model.register_forward_hook(lambda *call: call[-1] + 1):
                assert_fused_like(fused, outer, x)
    assert export.call_count == 2


def test_changes_are_still_seen_once_python_has_specialized_the_code_that_makes_them():
    kept = Config()
    model = scaled_by(lambda self: self.config.scale + kept.scale, config=Config())
    fused = irloom.fuse(model, (x := randn(8),))
    for n in range(100):
        (kept if n % 2 else model.config).scale = 2.0 + n // 2 % 2
        assert_fused_like(fused, model, x)


def test_what_forward_does_not_read_costs_no_export():
    model, x = mlp(), randn(4, 8)
    model.requests, model.ids, model.seen = 0, itertools.count(), []
    fused = irloom.fuse(model, (x,))
    with counting_exports() as export:
        for n in range(3):
            model.requests += 1
            model.seen.append(next(model.ids))
            setattr(model[0], f"note_{n}", n)
            model[2] = nn.Linear(8, 8)
            assert_fused_like(fused, model, x)
    assert export.call_count == 0


@pytest.mark.parametrize("values", [[0.5, 0.25, -3.0, 0.5], [3, 0, 1, -7]])
def test_an_attribute_that_varies_becomes_an_input(values):
    model = scaled_by(lambda self: self.config.scale, config=Config(values[0] * 9))
    fused = irloom.fuse(model, (randn(4, 8),))
    with counting_exports() as export:
        for model.config.scale in values:
            assert_fused_like(fused, model, randn(4, 8))
    assert export.call_count == 1


def test_a_value_that_never_settles_stops_costing_exports_and_spoils_no_other():
    model, x = scaled_by(lambda self: len(self.text), text="a"), randn(4, 8)
    fused = irloom.fuse(model, (x,))
    with counting_exports() as export:
        for n in range(40):
            model.text = str(n)
            assert_same(fused(x), model(x))
    assert export.call_count == 8
    assert "self.text has changed too often" in fused.explain()
    assert_fused_like(fused, model, x)  # the last value has now come twice
    model.text = "a"
    assert_fused_like(fused, model, x[:3])


def assign_buffer(self, x):
    old = self.total
    self.total = self.total * 0.5 + x.sum(0)
    return x.tanh() * self.total, old


def assign_in_object(self, x):
    self.state.hidden = (x + self.state.hidden).tanh()
    return self.state.hidden


def assign_in_dict(self, x):
    self.state["hidden"] += x.exp()
    self.state["last"] = x.sin() * 2
    return self.state["hidden"] + 1


def write_data(self, x):
    self.total.data.add_(x.sum(0))
    return x.tanh() * self.total


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    ("forward", "make"),
    [
        (assign_buffer, lambda: {"total": nn.Buffer(torch.ones(8))}),
        (write_data, lambda: {"total": torch.ones(8)}),
        (assign_in_object, lambda: {"state": types.SimpleNamespace(hidden=torch.ones(4, 8))}),
        (assign_in_dict, lambda: {"state": {"hidden": torch.ones(4, 8), "last": torch.ones(1)}}),
    ],
)
def test_a_tensor_that_forward_assigns_is_followed(forward, make, freeze):
    model, eager = (nn.Sequential(holder(forward, **make())) for _ in range(2))
    fused = irloom.fuse(model, (randn(4, 8),), freeze=freeze)
    with counting_exports() as export:
        for _ in range(3):
            assert_fused_like(fused, eager, randn(4, 8))
    assert export.call_count == 0
    assert_same(model(x := randn(4, 8)), eager(x))


def log_call(self):
    LOG.append(torch.ones(1))
    return len(LOG)


def count_call(self):
    global CALLS
    CALLS += 1
    return CALLS


def count_in_settings(self):
    SETTINGS["scale"] += 1
    return SETTINGS["scale"]


def count_in_class(self):
    type(self).calls = getattr(self, "calls", 0) + 1
    return self.calls


@pytest.mark.parametrize(
    ("read", "expected", "reason"),
    [
        (log_call, [1, 2], "forward changes LOG"),
        (count_call, [1, 2], "forward changes the global CALLS"),
        (count_in_settings, [3, 4], "forward changes SETTINGS"),
        (count_in_class, [1, 2], "forward changes Holder.calls"),
        (lambda self: next(self.counter), [0, 1], "forward uses self.counter"),
        (lambda self: random.choice([5]), [5, 5], "forward calls random.choice"),
        (lambda self: np.random.randint(5, 6), [5, 5], "forward calls np.random.randint"),
        (lambda self: torch.manual_seed(0) and 1, [1, 1], "forward calls manual_seed"),
        (lambda self: print("called") or 1, [1, 1], "forward calls print"),
    ],
)
def test_other_effects_happen_once_for_each_call(read, expected, reason, monkeypatch, capsys):
    for name, value in {"LOG": [], "CALLS": 0, "SETTINGS": {"scale": 2}}.items():
        monkeypatch.setattr(sys.modules[__name__], name, value)
    x = randn(4, 8)
    fused = irloom.fuse(scaled_by(read, counter=itertools.count()), (x,))
    for scale in expected:
        assert_same(fused(x), (x * scale + 1).tanh())
    assert reason in fused.explain()
    assert capsys.readouterr().out == ("called\n" * 2 if "print" in reason else "")


def test_a_cache_that_the_first_call_fills_is_fused_from_the_second():
    def read(self):
        if self.table is None:
            self.table = torch.arange(8.0)
        return self.table

    model, x = scaled_by(read, table=None), randn(4, 8)
    fused = irloom.fuse(model, (x,))
    assert model.table is None
    fused(x)
    assert_fused_like(fused, model, x)


def test_a_memoized_function_keeps_no_fake_tensor():
    ramp = functools.cache(lambda n: torch.arange(n))
    model, x = scaled_by(lambda _: ramp(8)), randn(4, 8)
    assert_fused_like(irloom.fuse(model, (x,)), model, x)
    assert type(ramp(8)) is torch.Tensor


@pytest.mark.parametrize(
    "read", [torch.Tensor.item, torch.Tensor.tolist, lambda x: float(x.numpy())]
)
def test_the_value_of_a_plain_tensor_is_followed(read):
    model = scaled_by(lambda self: read(self.gain), gain=torch.ones(()))
    assert_follows(model, lambda: model.gain.add_(1))


def test_an_export_leaves_the_module_and_its_containers_as_they_were():
    class Finalized:
        scale, deaths = 2.0, 0

        def __del__(self):
            Finalized.deaths += 1

    def forward(self, x):
        return self.net(x) * self.options["scales"][0] * self.resource.scale

    options = {"scales": (scales := [2.0])}
    model = holder(forward, net=mlp(), options=options, resource=Finalized())
    before = [dict(vars(each)) for each in model.modules()]
    assert_fused_like(irloom.fuse(model, (randn(4, 8),)), model, randn(4, 8))
    gc.collect()
    for each, old in zip(model.modules(), before, strict=True):
        assert vars(each).keys() == old.keys()
        assert all(vars(each)[name] is value for name, value in old.items())
    assert options["scales"] is scales
    assert not Finalized.deaths


def test_replaced_weights_and_layers_are_freed_at_once():
    model, x = mlp().append(scaled_by(lambda self: self.gain, gain=randn(8))), randn(4, 8)
    fused = irloom.fuse(model, (x,))
    program = irloom.fuse(torch.export.export(mlp(), (x,)))
    fused(x[:3]), program(x)
    weights = model[0].weight, model[2].weight, model[3].gain, next(program.parameters())
    storages = [weakref.ref(each.untyped_storage()) for each in weights]
    del weights
    model[0].weight, model[2] = nn.Parameter(randn(8, 8)), nn.Linear(8, 8)
    model[3].gain = randn(8)
    program.load_state_dict(mlp().state_dict(), assign=True)
    gc.collect()
    assert [each() for each in storages] == [None] * 4
    assert_fused_like(fused, model, x)


@pytest.mark.parametrize("kind", ["module", "program"])
def test_a_weight_whose_memory_was_freed_raises_as_in_eager(kind):
    model, x = mlp(), randn(4, 8)
    fused = (
        irloom.fuse(model, (x,))
        if kind == "module"
        else irloom.fuse(torch.export.export(model, (x,)))
    )
    expected, weight = fused(x), model[0].weight.clone()
    model[0].weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        fused(x)
    model[0].weight.untyped_storage().resize_(weight.nbytes)
    model[0].weight.copy_(weight)
    assert_same(run_fused(fused, x), expected)


def remember(self, x):
    y = x @ self.memory
    self.memory.view(-1).mul_(0.5)
    return y


@pytest.mark.parametrize("kind", ["module", "program", "backend"])
def test_a_weight_that_the_graph_writes_is_not_frozen(kind):
    model, x = holder(remember, memory=nn.Buffer(randn(16, 16))), randn(8, 16)
    eager = copy.deepcopy(model)
    if kind == "backend":
        fused = torch.compile(model, backend="irloom", options={"freeze": True})
    elif kind == "program":
        fused = irloom.fuse(torch.export.export(model, (x,)), freeze=True)
    else:
        fused = irloom.fuse(model, (x,), freeze=True)
    for _ in range(3):
        assert_fused_like(fused, eager, x)


def test_frozen_weights_that_were_replaced_are_freed():
    model, x = mlp(), randn(8, 8)
    fused = irloom.fuse(model, (x,), freeze=True)
    for _ in range(2):
        fused(x)
        old = weakref.ref(model[0].weight.untyped_storage())
        fused.load_state_dict(mlp().state_dict(), assign=True)
        assert_fused_like(fused, model, x)
        gc.collect()
        assert old() is None


def test_a_frozen_weight_may_take_the_address_of_one_that_has_moved():
    memory, model, x = randn(2, 32, 32).numpy(), nn.Linear(32, 32, bias=False), randn(8, 32)
    model.weight = nn.Parameter(torch.from_numpy(memory[0]))
    fused = irloom.fuse(model, (x,), freeze=True)
    assert_fused_like(fused, model, x)
    fused.share_memory()
    memory[0] = memory[1]
    assert_fused_like(fused, model, x)
    model.weight = nn.Parameter(torch.from_numpy(memory[0]))
    assert_fused_like(fused, model, x)
