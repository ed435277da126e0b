"""Recurrent layers against eager."""

import pickle

import pytest
import torch
from torch import nn, randn

import irloom
from fuser_checks import assert_like_eager, assert_same

LAYERS = {
    "lstm": lambda: nn.LSTM(6, 10, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(6, 10, bias=False, proj_size=4),
    "gru": lambda: nn.GRU(6, 10, 2, bidirectional=True),
    "rnn": lambda: nn.RNN(6, 10, nonlinearity="relu", batch_first=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_fused_for_sequences_of_any_length(name, monkeypatch):
    layer = LAYERS[name]().eval()
    fused = irloom.fuse(layer, (randn(5, 7, 6),), freeze=name == "gru")
    assert_like_eager(fused, layer, randn(6, 9, 6), slack=10)
    monkeypatch.setattr(torch.export, "export", None)
    assert_like_eager(fused, layer, randn(11, 40, 6), slack=10)
    assert not fused.unfused


def test_a_state_is_passed_from_step_to_step_and_the_loop_is_pickled():
    layer, x = nn.GRU(6, 10).eval(), randn(8, 3, 6)
    fused = irloom.fuse(layer, (x, state := randn(1, 3, 10)))
    with torch.no_grad():
        expected = layer(x, state)
        assert_same(fused(x, state), expected, slack=10)
        assert_like_eager(pickle.loads(pickle.dumps(fused)), layer, x, state, slack=10)
        for step in x.split(1):
            _, state = fused(step, state)
    torch.testing.assert_close(state, expected[1])


def test_a_layer_still_has_its_gradients():
    layer, x = nn.LSTM(4, 5), randn(3, 2, 4, requires_grad=True)
    gradients = [torch.autograd.grad(f(x)[0].sum(), x) for f in (irloom.fuse(layer, (x,)), layer)]
    torch.testing.assert_close(*gradients)
