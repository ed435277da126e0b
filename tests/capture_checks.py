"""Checks on how a fused module captures its calls."""

import contextlib
from unittest import mock

import torch
from torch import nn

from fuser_checks import assert_same
from irloom._torch.regions.calling.binding import BoundPlan


@contextlib.contextmanager
def counting_exports():
    with mock.patch("torch.export.export", wraps=torch.export.export) as export:
        yield export


@contextlib.contextmanager
def counting_plans_run():
    """It sees what the profiler sees of kernels, in microseconds."""
    runs, run = [], BoundPlan.__call__
    with mock.patch.object(BoundPlan, "__call__", lambda *call: runs.append(1) or run(*call)):
        yield runs


def run_fused(function, *args, **kwargs):
    """The result of a call, which must have run kernels."""
    with counting_plans_run() as runs:
        result = function(*args, **kwargs)
    assert runs, "no kernel ran"
    return result


def assert_fused_like(fused, eager, *args, **kwargs):
    assert_same(run_fused(fused, *args, **kwargs), eager(*args, **kwargs))


def mlp(**options):
    return nn.Sequential(nn.Linear(8, 8, **options), nn.GELU(), nn.Linear(8, 8, **options)).eval()


def holder(forward, **attributes):
    """A module of a class of its own, with this `forward` and these attributes."""
    module = type("Holder", (nn.Module,), {"forward": forward, "__module__": forward.__module__})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module.eval()
