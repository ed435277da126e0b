"""When a fused module exports, and what an export does to the calls and threads around it."""

import builtins
import io
import logging
import signal
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn, randn

import irloom
from capture_checks import assert_fused_like, counting_exports, holder, mlp, run_fused
from fuser_checks import Function, assert_same
from graph_protocol import InputError
from irloom._torch.regions import rewrite


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_one_export_serves_tokens_of_every_size():
    model = nn.Sequential(nn.Embedding(9, 8), mlp())
    fused = irloom.fuse(model, (torch.ones(1, 5, dtype=torch.long),))
    with counting_exports() as export:
        for shape in [(1, 9), (3, 4), (2, 1), (1, 1)]:
            assert_fused_like(fused, model, torch.randint(9, shape))
    assert export.call_count == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (y := x.squeeze() * 2 + 1).softmax(0) * y.ndim,
        lambda x: (y := x.squeeze(0) * 2 + 1).tanh() * y.ndim,
        lambda x: x.tanh() * (2 if len(x) == 1 else 3) + 1,
        lambda x: (y := x[:2].exp()) / len(y),
        lambda x: (x + torch.ones(3, 1, 8)).tanh().flatten(0, 1),
    ],
)
@pytest.mark.parametrize("sizes", [(4, 1, 3, 2), (4, 3, 1, 2)])
def test_a_size_of_one_keeps_its_meaning(function, sizes):
    fused = irloom.fuse(Function(function), (randn(sizes[0], 8),))
    for size in sizes:
        assert_fused_like(fused, function, randn(size, 8))


def test_strides_that_forward_reads_are_checked():
    def function(x):
        return x.exp() * x.stride(0) + x.storage_offset()

    wide = randn(4, 32)
    fused = irloom.fuse(Function(function), (wide[:, :8],))
    for x in wide[:, 1:9], randn(4, 16)[:, :8]:
        assert_fused_like(fused, function, x)


def test_the_order_of_keywords_is_kept():
    model = holder(lambda self, **given: torch.cat(list(given.values())).tanh() + 1)
    a, b = randn(2), randn(2)
    assert_fused_like(irloom.fuse(model, example_kwargs={"a": a, "b": b}), model, b=b, a=a)


@pytest.mark.parametrize("values", [[999, 900, 1, 0, -5], [0.5, 0.25, 1.0, -0.0, 1e-3]])
def test_a_number_that_varies_becomes_an_input(values):
    def function(x, step):
        is_float = isinstance(step + 1, float) and type(step) is float
        return (x * (step / 1000)).sin() + x * (2 if is_float else 3)

    fused = irloom.fuse(Function(function), (randn(4, 8), values[0]))
    with counting_exports() as export:
        for step in values:
            assert_fused_like(fused, function, randn(4, 8), step)
    assert export.call_count == 1


def matched(number):
    match number:
        case int():
            return 2
    return 3


@pytest.mark.parametrize(
    "factor",
    [
        lambda n: len(f"{n}"),
        lambda n: 2 if n.__class__ is int else 3,
        lambda n: 2 if np.isscalar(n) else 3,
        lambda n: max(n, 2.5),
        matched,
    ],
)
def test_a_number_that_is_an_input_acts_as_a_number(factor):
    def function(x, number):
        return (x * factor(number)).abs() + 1

    fused = irloom.fuse(Function(function), (torch.arange(4), 2))
    for number in 3, 1:
        assert_fused_like(fused, function, torch.arange(4), number)


@pytest.mark.parametrize("kind", [int, float])
def test_a_number_that_must_be_built_in_spends_only_its_own_exports(kind):
    def function(x, number):
        return x.tanh() * len(f"{float(number)}") + 1

    x = randn(4, 8)
    fused = irloom.fuse(Function(function), (x, kind(0)))
    with counting_exports() as export:
        for number in map(kind, range(30)):
            assert_same(fused(x, number), function(x, number))
    assert export.call_count <= 9
    assert "a number has changed too often" in fused.explain()
    assert_fused_like(fused, function, x[:2], kind(0))


@pytest.mark.parametrize(
    "asks",
    [
        lambda x: torch.compiler.is_compiling(),
        lambda x: torch.compiler.is_exporting(),
        lambda x: torch._dynamo.is_compiling(),
        lambda x: type(x) is torch.Tensor,
        lambda x: isinstance(x.shape[0], int),
        lambda x: torch.is_grad_enabled(),
        lambda x: torch.is_inference_mode_enabled(),
    ],
)
def test_code_that_asks_how_it_is_run_takes_eagers_path(asks):
    def function(x):
        return x.tanh() * (2 if asks(x) else 3) + 1

    fused = irloom.fuse(Function(function), (randn(4, 8),))
    for size, mode in enumerate([torch.no_grad, torch.enable_grad, torch.inference_mode], 4):
        with mode():
            assert_fused_like(fused, function, randn(size, 8))


def test_a_check_that_is_skipped_when_compiling_still_runs():
    def function(x):
        if not torch.compiler.is_compiling() and (x < 0).any():
            raise ValueError("negative")
        return x.sqrt() + 1

    fused = irloom.fuse(Function(function), (torch.ones(4),))
    with pytest.raises(ValueError, match="negative"):
        fused(-torch.ones(4))
    assert "data-dependent" in fused.explain()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("mask_check", [True, False])
def test_a_padded_encoder_gives_what_eager_gives(mask_check):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8), mask_check=mask_check).eval()
    nn.init.normal_(encoder.norm.bias)
    model = encoder if mask_check else holder(lambda self, *a: self.inner(*a), inner=encoder)
    x, right = randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [2]])
    fused = irloom.fuse(model, (x, None, right))
    for mask in right, right ^ torch.tensor([0, 1, 0, 0, 0]).bool() & ~right:
        torch.testing.assert_close(run_fused(fused, x, None, mask), model(x, None, mask))


def test_a_bad_request_raises_eagers_error_and_spoils_no_good_one():
    model = mlp()
    fused = irloom.fuse(model, (randn(4, 8),))
    for _ in range(2):
        with (
            counting_exports() as export,
            pytest.raises(RuntimeError, match="cannot be multiplied"),
        ):
            fused(randn(5, 7))
    assert export.call_count == 0
    assert_fused_like(fused, model, randn(5, 8))


def test_a_branch_that_cannot_be_exported_spoils_no_other_sizes():
    def function(x):
        return x.tanh() * (float(x.numpy().max()) if len(x) > 9 else 2) + 1

    fused = irloom.fuse(Function(function), (randn(4, 8),))
    for size in range(10, 14):
        with counting_exports() as export:
            assert_same(fused(x := randn(size, 8)), function(x))
    assert export.call_count == 0
    assert_fused_like(fused, function, randn(5, 8))


class Deadline(Exception):
    pass


@pytest.mark.parametrize("error", [TimeoutError, Deadline, RuntimeError, KeyboardInterrupt])
def test_an_exception_from_a_signal_reaches_the_caller(error):
    def handler(*_):
        raise error

    def function(x):
        signal.raise_signal(signal.SIGINT)
        return x.tanh() + 1

    max_, call = builtins.max, nn.Module.__call__
    previous = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        fused = irloom.fuse(Function(function), (randn(4),))
        signal.signal(signal.SIGINT, handler)
        with counting_exports() as export, pytest.raises(error):
            fused(randn(5))
        signal.signal(signal.SIGINT, lambda *_: None)
        assert_fused_like(fused, function, randn(5))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert export.call_count == 1
    assert (builtins.max, nn.Module.__call__, torch.compiler.is_compiling()) == (max_, call, False)


def test_a_signal_waits_until_torch_has_finished_an_op():
    events = []

    @pause.register_fake
    def _(x):
        signal.raise_signal(signal.SIGINT)
        events.append("op")
        return torch.empty_like(x)

    def handler(*_):
        events.append(type(torch.ones(1)))

    previous = signal.signal(signal.SIGINT, handler)
    try:
        irloom.fuse(Function(pause), (randn(3),))
        assert signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert events[:2] == ["op", torch.Tensor]


def test_an_error_that_the_state_causes_is_raised_once():
    errors = []

    def function(x):
        if errors:
            raise errors.pop()
        return x.tanh() + 1

    fused = irloom.fuse(Function(function), (randn(4),))
    errors.append(Deadline())
    with pytest.raises(Deadline):
        fused(randn(4))
    assert_fused_like(fused, function, randn(4))


@torch.library.custom_op("capture_tests::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def during_an_export(action, model):
    """What `action` gives in another thread, while an export is stopped inside the model."""
    results = []

    @pause.register_fake
    def _(x):
        if not results:
            thread = threading.Thread(target=torch.no_grad()(lambda: results.append(action())))
            thread.start()
            thread.join()
        return torch.empty_like(x)

    irloom.fuse(nn.Sequential(Function(pause), model), (randn(4, 8),))
    return results[0]


def test_other_threads_run_as_usual_during_an_export():
    model, x = mlp(), randn(4, 8)
    fused, compiled = irloom.fuse(model, (x,)), torch.compile(torch.sin, backend="eager")
    fused(x[:3]), compiled(x)

    def look():
        kinds = [type(each).__name__ for each in model.state_dict().values()]
        asked = torch.compiler.is_compiling(), torch.compiler.is_exporting()
        return (
            model(x),
            run_fused(fused, x[:2]),
            compiled(x),
            kinds,
            asked,
            max(x[0, 0], 9),
            max(x[0]),
        )

    assert_same(during_an_export(look, model), look())


FORK = """
import os, signal, threading, time, torch, irloom
from irloom._torch.capture.tracing import isolation

torch.set_num_threads(1)
inside, go = threading.Event(), threading.Event()

@torch.library.custom_op("tests::slow", mutates_args=())
def slow(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

@slow.register_fake
def _(x):
    if threading.current_thread().name == "request":
        inside.set(), go.wait()
    return torch.empty_like(x)

class Net(torch.nn.Module):
    def forward(self, x):
        return slow(x).sin() + 1

fused = irloom.fuse(Net(), (torch.ones(4),))
for rank, wait in (2, 60), (3, 0.1):
    inside.clear(), go.clear()
    isolation._FORK_WAIT_SECONDS = wait
    request = threading.Thread(target=fused, args=(torch.ones([2] * rank),), name="request")
    request.start(), inside.wait()
    if wait > 1:
        threading.Timer(0.1, go.set).start()
    if not (pid := os.fork()):
        signal.alarm(60)
        torch.testing.assert_close(fused(torch.zeros(5)), torch.ones(5))
        print("forked" in fused.explain(), flush=True)
        os._exit(0)
    go.set(), request.join(), os.waitpid(pid, 0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fork_waits_for_an_export_or_else_its_worker_runs_unfused():
    assert subprocess.check_output([sys.executable, "-c", FORK]).split() == [b"False", b"True"]


def test_a_model_that_does_not_export_gets_the_place_and_a_pointer():
    def branch(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(InputError, match=r"data-dependent.*branch, .*\.py:\d+.*torch\.compile"):
        irloom.fuse(Function(branch), (randn(3),))


def test_exports_are_logged_with_their_causes(caplog):
    model = nn.Sequential(nn.LeakyReLU(), nn.Tanh())
    with caplog.at_level(logging.INFO, logger="irloom"):
        fused = irloom.fuse(model, (randn(4),))
        model[0].negative_slope = 0.5
        assert_fused_like(fused, model, randn(4))
    assert "Exporting Sequential: self.0.negative_slope has changed" in caplog.messages


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def write(self, text):
        if "Exporting Function" in text:
            self.has_shown.set()
        return super().write(text)


def test_an_export_shows_its_progress_on_a_terminal(monkeypatch):
    terminal, export = Terminal(), torch.export.export
    terminal.has_shown = threading.Event()

    def slow_export(*args, **kwargs):
        terminal.has_shown.wait(60)
        return export(*args, **kwargs)

    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(torch.export, "export", slow_export)
    irloom.fuse(Function(lambda x: x.tanh() + 1), (randn(4),))
    assert terminal.has_shown.is_set()


def test_a_timeout_while_a_graph_is_fused_spoils_no_later_call(monkeypatch):
    model = mlp()
    fused = irloom.fuse(model, (randn(4, 8),))
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(rewrite, "dead_arguments", mock.Mock(side_effect=TimeoutError))
        fused(randn(5, 8))
    assert_fused_like(fused, model, randn(5, 8))
    assert [region.copies for region in fused.regions] == [1]
