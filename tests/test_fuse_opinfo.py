"""A quick sample of torch's OpInfo cases. `nox -s opinfo` runs them all."""

import pytest
import torch

pytest.importorskip("expecttest")
from opinfo_runs import OPS, run_op

FUSED = [
    "__getitem__",
    "all",
    "aminmax",
    "argmax",
    "argmin",
    "cat",
    "constant_pad_nd",
    "cumprod",
    "cumsum",
    "diagonal_scatter",
    "flip",
    "gather",
    "index_add",
    "index_fill",
    "index_select",
    "linalg.vector_norm",
    "log_softmax",
    "logsumexp",
    "max.reduction_with_dim",
    "mean",
    "native_batch_norm",
    "native_layer_norm",
    "nn.functional.adaptive_avg_pool2d",
    "nn.functional.avg_pool2d",
    "nn.functional.binary_cross_entropy_with_logits",
    "nn.functional.cross_entropy",
    "nn.functional.glu",
    "nn.functional.group_norm",
    "nn.functional.huber_loss",
    "nn.functional.kl_div",
    "nn.functional.max_pool2d",
    "nn.functional.mish",
    "nn.functional.mse_loss",
    "nn.functional.pad.reflect",
    "nn.functional.pad.replicate",
    "nn.functional.rms_norm",
    "prod",
    "repeat",
    "roll",
    "scatter_add",
    "slice_scatter",
    "stack",
    "std_mean",
    "sum",
    "tril",
    "var",
]
# Their gradients take paths that depend on data, or slices that are empty.
FORWARD_ONLY = {
    "constant_pad_nd", "cumprod", "prod", "index_fill", "aminmax", "all", "argmax", "argmin",
}  # fmt: skip
VARIANTS = [
    (torch.float32, "channels-last"),
    (torch.bfloat16, "given"),
    (torch.float64, "reversed"),
]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", FUSED)
def test_op_fuses_and_is_right(name):
    dtype, order = VARIANTS[FUSED.index(name) % len(VARIANTS)]
    outcome = run_op(OPS[name], dtype, order=order, most_samples=4)
    assert not outcome.errors
    assert outcome.fused_samples
    excuses = ("mask", "strides") if order != "given" else ("mask",)
    assert all(any(word in reason for word in excuses) for reason in outcome.reasons)


# Their gradients are torch's, or are tested with the backend.
OTHERS = [
    "_upsample_bilinear2d_aa", "bucketize", "cummax", "logspace", "masked_scatter",
    "nn.functional.adaptive_max_pool2d", "nn.functional.unfold", "scatter_reduce.mean",
    "frexp", "nn.functional.multi_margin_loss",
]  # fmt: skip


@pytest.mark.parametrize("name", OTHERS)
def test_forward_op_fuses_and_is_right(name):
    outcome = run_op(OPS[name], torch.float32, most_samples=2)
    assert not outcome.errors
    assert outcome.is_wholly_fused, outcome.reasons


@pytest.mark.parametrize("name", ["nn.functional.conv1d", "nn.functional.conv2d"])
def test_a_convolution_takes_its_layout_from_its_weight(name):
    outcome = run_op(OPS[name], torch.float32, order="channels-last", most_samples=4)
    assert not outcome.errors
    assert outcome.is_wholly_fused, outcome.reasons


@pytest.mark.parametrize("name", [name for name in FUSED if name not in FORWARD_ONLY])
def test_gradient_fuses_and_is_right(name):
    outcome = run_op(OPS[name], torch.float32, backward=True, most_samples=3)
    assert not outcome.errors
    assert outcome.is_wholly_fused, outcome.reasons
