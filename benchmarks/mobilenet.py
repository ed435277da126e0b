"""MobileNetV3-Large on timm's published weights, without timm, which needs torchvision."""

from __future__ import annotations

import itertools

import huggingface_hub
import safetensors.torch
from torch import nn
from torch.nn import functional as F

REPOSITORY = "timm/mobilenetv3_large_100.ra_in1k"
# For each stage, the stride of its first block, and its activation.
STAGES = [
    (1, F.relu),
    (2, F.relu),
    (2, F.relu),
    (2, F.hardswish),
    (1, F.hardswish),
    (2, F.hardswish),
]


class MobileNetV3(nn.Module):
    def __init__(self):
        super().__init__()
        path = huggingface_hub.hf_hub_download(REPOSITORY, "model.safetensors")
        for name, tensor in safetensors.torch.load_file(path).items():
            self.register_buffer(name.replace(".", "_"), tensor)

    def convolve(self, x, name, norm=None, stride=1):
        weight, bias = (getattr(self, f"{name}_{part}", None) for part in ("weight", "bias"))
        x = F.conv2d(
            x, weight, bias, stride, weight.shape[-1] // 2, 1, x.shape[1] // weight.shape[1]
        )
        parts = "running_mean", "running_var", "weight", "bias"
        return F.batch_norm(x, *(getattr(self, f"{norm}_{part}") for part in parts)) if norm else x

    def block(self, x, name, stride, activate):
        y, norms, last = x, (f"{name}_bn{n}" for n in itertools.count(1)), "pw"
        if hasattr(self, f"{name}_conv_pwl_weight"):
            y, last = activate(self.convolve(y, f"{name}_conv_pw", next(norms))), "pwl"
        y = activate(self.convolve(y, f"{name}_conv_dw", next(norms), stride))
        if hasattr(self, f"{name}_se_conv_reduce_weight"):
            squeezed = self.convolve(y.mean((2, 3), keepdim=True), f"{name}_se_conv_reduce").relu()
            y = y * F.hardsigmoid(self.convolve(squeezed, f"{name}_se_conv_expand"))
        y = self.convolve(y, f"{name}_conv_{last}", next(norms))
        return x + y if stride == 1 and x.shape[1] == y.shape[1] else y

    def forward(self, pixel_values):
        x = F.hardswish(self.convolve(pixel_values, "conv_stem", "bn1", 2))
        for stage, (stride, activate) in enumerate(STAGES):
            for number in itertools.count():
                if not hasattr(self, f"blocks_{stage}_{number}_conv_dw_weight"):
                    break
                x = self.block(x, f"blocks_{stage}_{number}", 1 if number else stride, activate)
        x = F.hardswish(self.convolve(x, "blocks_6_0_conv", "blocks_6_0_bn1"))
        x = F.hardswish(self.convolve(F.adaptive_avg_pool2d(x, 1), "conv_head"))
        return (F.linear(x.flatten(1), self.classifier_weight, self.classifier_bias),)
