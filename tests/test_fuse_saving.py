"""A saved fused model keeps its programs, and drops them wherever they could be out of date."""

import contextlib
import copy
import functools
import importlib
import logging
import os
import pickle
import sys
from unittest import mock

import pytest
import torch
from torch import nn, randn

import irloom
from capture_checks import assert_fused_like, counting_exports, mlp, run_fused
from fuser_checks import Function, fuse
from gpu_vectorize._internal import Cpu
from gpu_vectorize._runtime import executable
from irloom._torch.capture import saving

pytestmark = pytest.mark.filterwarnings("error:irloom ran")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@contextlib.contextmanager
def neither_exporting_nor_planning():
    with counting_exports() as export, mock.patch.object(executable, "compile_plan", None):
        yield
    assert not export.called


def reloaded(fused):
    return pickle.loads(pickle.dumps(fused))


def original(fused):
    return fused._irloom[0]


class Mixed(nn.Module):
    """It has a convolution, a constant, a long sum, a branch and an op that stays with torch."""

    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv1d(3, 16, 3), mlp()

    def forward(self, x):
        y = self.convolution(x).sum(-1).sort().values[:, ::2] * torch.tensor([0.5] * 8)
        return torch.cond(y.sum() > 0, lambda z: z.tanh() + 1, torch.cos, (self.head(y),))


@pytest.mark.parametrize("freeze", [False, True])
def test_it_gives_the_same_bits_at_new_sizes_however_often_it_is_saved(freeze):
    sizes = ({2: torch.export.Dim.AUTO},)
    fused = irloom.fuse(Mixed().eval(), (randn(4, 3, 900),), dynamic_shapes=sizes, freeze=freeze)
    x = randn(4, 3, 1000)
    expected = fused(x)
    with neither_exporting_nor_planning():
        loaded = reloaded(reloaded(fused))
        assert torch.equal(run_fused(loaded, x), expected)
        assert torch.equal(run_fused(copy.deepcopy(reloaded(loaded)), x), expected)
    assert [k.inspect() for k in loaded.kernels] == [k.inspect() for k in fused.kernels]
    assert_fused_like(loaded, original(loaded), randn(4, 3, 3))  # a new class of sizes


def test_a_loaded_model_follows_its_own_weights_and_state():
    model = nn.Sequential(mlp(), nn.LeakyReLU())
    fused, x = irloom.fuse(model, (randn(4, 8),), freeze=True), randn(4, 8)
    fused[0](x)
    loaded = reloaded(fused)
    loaded[0][0].weight.neg_()
    with neither_exporting_nor_planning():
        assert_fused_like(loaded, original(loaded), x)
        assert_fused_like(loaded[0], original(loaded)[0], x)
    loaded[1].negative_slope = 0.5
    assert_fused_like(loaded, original(loaded), x)


def test_an_exported_program_keeps_its_plans():
    model, x = mlp(), randn(4, 8)
    saved = pickle.dumps(fuse(model, x))
    with neither_exporting_nor_planning():
        assert_fused_like(pickle.loads(saved), model, x)


SOURCE = """
import torch

GAIN = 2

def activation(x):
    return x.tanh()

class Base(torch.nn.Module):
    def forward(self, x):
        return activation(x) * GAIN + 1

class Other(torch.nn.Module):
    def forward(self, x):
        return activation(x) * GAIN - 1

class Model(Base):
    pass
"""


@pytest.fixture
def written(tmp_path, monkeypatch):
    """A function that writes the module `saved_model`, and imports it afresh."""

    def write(source):
        (tmp_path / "saved_model.py").write_text(source)
        sys.modules.pop("saved_model", None)
        importlib.invalidate_caches()
        return importlib.import_module("saved_model")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    del sys.modules["saved_model"]


@pytest.mark.parametrize(
    ("edit", "patch", "exports"),
    [
        ("", "", 0),
        ("# a comment", "", 1),
        ("", "GAIN = 3", 1),
        ("", "def activation(x): return x.sin()", 1),
        ("", "Base.forward = Other.forward", 1),
        ("", "class Model(Other): pass", 1),
    ],
)
def test_code_that_was_edited_or_patched_is_exported_again(written, edit, patch, exports):
    x = randn(4, 8)
    saved = pickle.dumps(irloom.fuse(written(SOURCE).Model(), (x,)))
    module = written(SOURCE + edit)
    exec(patch, vars(module))
    with counting_exports() as export:
        assert_fused_like(pickle.loads(saved), module.Model(), x)
    assert export.call_count == exports


def test_a_patched_library_is_noticed(monkeypatch):
    x = randn(4, 8)
    saved = pickle.dumps(irloom.fuse(mlp(), (x,)))
    monkeypatch.setattr(nn.GELU, "forward", nn.Tanh.forward)
    loaded = pickle.loads(saved)
    assert_fused_like(loaded, original(loaded), x)


def test_the_programs_of_another_version_are_dropped(monkeypatch, caplog):
    model, x = mlp(), randn(4, 8)
    saved = pickle.dumps(irloom.fuse(model, (x,)))
    monkeypatch.setattr(saving, "_OUR_VERSION", ())
    with caplog.at_level(logging.INFO, logger="irloom"), counting_exports() as export:
        assert_fused_like(pickle.loads(saved), model, x)
    assert export.call_count == 1
    assert "programs are dropped: irloom, torch" in caplog.text


def test_another_processor_keeps_the_graphs_and_plans_again(monkeypatch):
    model, x = mlp(), randn(4, 8)
    saved = pickle.dumps(irloom.fuse(model, (x,)))
    monkeypatch.setattr(Cpu, "__repr__", lambda _: "another")
    monkeypatch.setattr(
        executable, "compile_plan", plan := mock.Mock(wraps=executable.compile_plan)
    )
    with counting_exports() as export:
        assert_fused_like(pickle.loads(saved), model, x)
    assert (export.call_count, plan.call_count) == (0, 1)


@functools.cache
def remembered():
    return 2


def reading_the_environment(x):
    return x.tanh() * len(os.environ.get("SOME_SECRET", "")) + 1


def reading_a_cache(x):
    return x.tanh() * remembered() + 1


@pytest.mark.parametrize("function", [reading_the_environment, reading_a_cache])
def test_what_another_process_cannot_check_is_not_saved(function, monkeypatch):
    monkeypatch.setenv("SOME_SECRET", "abc")
    fused = irloom.fuse(Function(function), (randn(4),))
    assert fused.__reduce_ex__(4)[1][-1] is None
    assert_fused_like(reloaded(fused), function, randn(4))


def test_quantised_weights_keep_their_programs():
    fused, x = irloom.fuse(nn.Linear(64, 32), (randn(4, 64),), quantize="int8"), randn(4, 64)
    expected = fused(x)
    with neither_exporting_nor_planning():
        assert torch.equal(run_fused(reloaded(fused), x), expected)


def test_a_loaded_decoder_generates_without_exporting_or_planning():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=24, num_attention_heads=2,
        num_hidden_layers=1,
    )  # fmt: skip
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 32, (1, 5))
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    fused = irloom.fuse(model, (prompt,))
    fused.generate(prompt.flip(1), **options)
    saved, expected = pickle.dumps(fused), model.generate(prompt, **options)
    # A process that has only unpickled its models has nothing in this registry.
    registry = transformers.modeling_utils._CAN_RECORD_REGISTRY
    entries = dict(registry)
    registry.clear()
    try:
        with neither_exporting_nor_planning():
            assert torch.equal(run_fused(pickle.loads(saved).generate, prompt, **options), expected)
    finally:
        dict.update(registry, entries)
