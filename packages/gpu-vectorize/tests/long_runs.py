"""Marks for the tests that compile too much for every run. `nox -s fuzz` runs them."""

import pytest
from hypothesis import settings

IS_LONG = settings.default.max_examples == settings.get_profile("long").max_examples
LONG = [pytest.mark.hypothesis, pytest.mark.skipif(not IS_LONG, reason="only in a long run")]


def long_only(test):
    for mark in LONG:
        test = mark(test)
    return test


def long_cases(*cases):
    """Parameters of a test, each a value or a tuple of them."""
    return [pytest.param(*(x if type(x) is tuple else [x]), marks=LONG) for x in cases]
