"""Running torch's OpInfo samples through the fuser, and judging the results against eager.

Run as a script, it takes every op and prints the tally. Arguments pick ops by name.
"""

import argparse
import functools
import sys
import warnings
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
from hypothesis import settings
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from fuser_checks import TOLERANCES, assert_same_layouts, twins
from irloom._torch.regions.choosing import support
from irloom._torch.regions.rewrite import Fusion


def _op_infos():
    """Importing torch's test helpers loads their Hypothesis profile, so ours is loaded again."""
    profile = settings.get_current_profile_name()
    from torch.testing._internal.common_methods_invocations import op_db

    settings.load_profile(profile)
    return op_db


OPS = {op.full_name: op for op in _op_infos()}
WHOLLY_FUSED_TARGET = 410
# Their results are uninitialised memory.
UNDEFINED = ("empty", "new_empty", "resize")
# Its samples have logits in the thousands, whose rounding the softmax magnifies.
SLACK = {"nn.functional.multi_head_attention_forward": 10}


def stored_as(x, order):
    """The same values, with the axes in this order in memory."""
    if x.ndim < 2:
        return x
    return torch.empty_permuted(x.shape, list(order), dtype=x.dtype, device=x.device).copy_(x)


ORDERS = {
    "given": lambda x: x,
    "reversed": lambda x: stored_as(x, range(x.ndim)[::-1]),
    "channels-last": lambda x: stored_as(x, [0, *range(2, x.ndim), 1]),
}


class Outcome(NamedTuple):
    """`reasons` say why some work stayed with torch. `errors` are differences from eager."""

    fused_samples: int
    reasons: set[str]
    errors: list[str]

    @property
    def is_wholly_fused(self):
        return self.fused_samples > 0 and not self.reasons


def with_gradients(function):
    """A function that also gives the gradients of a weighted sum of its results."""

    def both(*tensors):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        with torch.enable_grad():
            results = [y for y in pytree.tree_leaves(function(*leaves)) if y.requires_grad]
            seeds = [
                torch.arange(y.numel(), device=y.device).sin().view(y.shape).to(y.dtype)
                for y in results
            ]
            wanted = [x for x in leaves if x.requires_grad]
            return torch.autograd.grad(results, wanted, seeds, allow_unused=True)

    return both


def run_op(op, dtype, *, backward=False, order="given", most_samples=None, device="cpu"):
    """Fuse each sample's graph, even where a lone op would be left to torch."""
    fused_samples, reasons, errors = 0, set(), []
    torch.manual_seed(0)
    for number, sample in enumerate(op.sample_inputs(device, dtype)):
        if fused_samples == most_samples:
            break
        leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if any(x.layout != torch.strided or not x.numel() for x in tensors):
            continue
        tensors = list(map(ORDERS[order], tensors))

        def function(*given, leaves=leaves, structure=structure):
            remaining = iter(given)
            filled = [next(remaining) if isinstance(x, torch.Tensor) else x for x in leaves]
            first, args, kwargs = pytree.tree_unflatten(filled, structure)
            return op.op(first, *args, **kwargs)

        function = with_gradients(function) if backward else function
        try:
            graph = make_fx(function, tracing_mode="fake", pre_dispatch=not backward)(
                *twins(tensors)
            )
            expected = observe(graph, tensors)
        except Exception:  # torch cannot trace or run this sample
            continue
        fusion = Fusion()
        with mock.patch.object(support, "_COSTLY", 0):
            fused = fusion.fuse(graph)
        actual = observe(fused, tensors)
        reasons.update(f"{x.op}: {x.reason}" for x in fusion.unfused if "alone" not in x.reason)
        reasons.update(reason for region in fusion.regions for reason in region.fallbacks)
        if any(region.kernels for region in fusion.regions):
            fused_samples += 1
            try:
                exact = functools.partial(in_float64, function, tensors)
                assert_right(actual, expected, exact, SLACK.get(op.full_name, 1))
            except AssertionError as error:
                errors.append(f"sample {number}, {sample.summary()}: {error}")
    return Outcome(fused_samples, reasons, errors)


def observe(function, tensors):
    given = twins(tensors)
    torch.manual_seed(0)
    with torch.no_grad():
        results = function(*given)
    # An embedding's gradient may be sparse. A dense tensor is returned as it is.
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.to_dense, results), given


def in_float64(function, tensors):
    return observe(function, [x.double() if x.is_floating_point() else x for x in tensors])


def assert_right(actual, expected, exact, slack):
    """Eager's values up to rounding, or else values as near to float64's as eager's are."""
    assert_same_layouts(actual, expected)
    for number, (got, want) in enumerate(
        zip(*map(pytree.tree_leaves, (actual, expected)), strict=True)
    ):
        if not isinstance(want, torch.Tensor):
            assert got == want
            continue
        tolerance = slack * TOLERANCES.get(want.dtype, 0)
        try:
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError:
            if not want.is_floating_point():
                raise
            truth = pytree.tree_leaves(exact())[number].double()
            worst = (want.double() - truth).abs().nan_to_num(0, 0).max().item()
            torch.testing.assert_close(
                got.double(), truth, rtol=tolerance, atol=tolerance + 2 * worst, equal_nan=True
            )


def supported(op, dtype, *, backward=False, device="cpu"):
    dtypes = op.supported_backward_dtypes(device) if backward else op.supported_dtypes(device)
    return (
        dtype in dtypes
        and not op.name.startswith(UNDEFINED)
        and (op.supports_autograd or not backward)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=OPS)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--backward", action="store_true", help="fuse the gradients too")
    parser.add_argument("--order", choices=ORDERS, default="given", help="of the axes in memory")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--most-samples", type=int, help="to fuse, of each op")
    arguments = parser.parse_args()
    where = {"backward": arguments.backward, "device": arguments.device}
    dtype, tally = getattr(torch, arguments.dtype), Counter()
    warnings.simplefilter("ignore")
    for name in arguments.names:
        if supported(OPS[name], dtype, **where):
            outcome = run_op(
                OPS[name],
                dtype,
                order=arguments.order,
                most_samples=arguments.most_samples,
                **where,
            )
            verdict = "WRONG" if outcome.errors else "fused" if outcome.is_wholly_fused else "other"
            tally[verdict] += 1
            print(
                verdict,
                name,
                *sorted(outcome.reasons)[:3],
                *outcome.errors[:2],
                sep="  ",
                flush=True,
            )
    print(f"{tally['fused']} ops fuse wholly, {tally['WRONG']} are wrong, {tally['other']} others")
    is_census = (
        arguments.names is OPS
        and dtype == torch.float32
        and not arguments.backward
        and arguments.order == "given"
        and arguments.device == "cpu"
    )
    sys.exit(tally["WRONG"] > 0 or (is_census and tally["fused"] < WHOLLY_FUSED_TARGET))


if __name__ == "__main__":
    main()
