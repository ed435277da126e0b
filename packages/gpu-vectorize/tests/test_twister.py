"""Bernoulli trials against NumPy's Mersenne Twister."""

import numpy as np
import pytest

from gpu_vectorize._targets.cpu.twister import draw_trials


@pytest.mark.parametrize("spent", [0, 1, 623, 624])
@pytest.mark.parametrize("count", [1, 311, 312, 59_904, 150_001])
def test_trials_and_the_state_after_them(spent, count):
    generator = np.random.MT19937(count)
    generator.random_raw(spent)
    state = generator.state["state"]
    trials, words = np.empty(count, bool), state["key"].copy()
    used = draw_trials(words, state["pos"], 0.3, trials)

    high, low = generator.random_raw(2 * count).reshape(-1, 2).T
    np.testing.assert_array_equal(trials, ((high << 32 | low) % 2**53) / 2**53 < 0.3)
    np.testing.assert_array_equal(words, generator.state["state"]["key"])
    assert used == generator.state["state"]["pos"]
