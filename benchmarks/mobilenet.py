"""MobileNetV3 and EfficientNet-B0 on timm's weights, without timm, which needs torchvision."""

from __future__ import annotations

import itertools

import huggingface_hub
import safetensors.torch
from torch import nn
from torch.nn import functional as F


class _InvertedResiduals(nn.Module):
    """`stages` has the stride of each one's first block, and its activation."""

    def __init__(self, repository, stages, squeeze, excite):
        super().__init__()
        self.stages, self.squeeze, self.excite = stages, squeeze, excite
        path = huggingface_hub.hf_hub_download(repository, "model.safetensors")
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
            squeezed = self.convolve(y.mean((2, 3), keepdim=True), f"{name}_se_conv_reduce")
            y = y * self.excite(self.convolve(self.squeeze(squeezed), f"{name}_se_conv_expand"))
        y = self.convolve(y, f"{name}_conv_{last}", next(norms))
        return x + y if stride == 1 and x.shape[1] == y.shape[1] else y

    def blocks(self, x):
        for stage, (stride, activate) in enumerate(self.stages):
            for number in itertools.count():
                if not hasattr(self, f"blocks_{stage}_{number}_conv_dw_weight"):
                    break
                x = self.block(x, f"blocks_{stage}_{number}", 1 if number else stride, activate)
        return x

    def classify(self, x):
        return (F.linear(x.flatten(1), self.classifier_weight, self.classifier_bias),)


class MobileNetV3(_InvertedResiduals):
    def __init__(self):
        stages = [*((n, F.relu) for n in (1, 2, 2)), *((n, F.hardswish) for n in (2, 1, 2))]
        super().__init__("timm/mobilenetv3_large_100.ra_in1k", stages, F.relu, F.hardsigmoid)

    def forward(self, pixel_values):
        x = self.blocks(F.hardswish(self.convolve(pixel_values, "conv_stem", "bn1", 2)))
        x = F.hardswish(self.convolve(x, "blocks_6_0_conv", "blocks_6_0_bn1"))
        return self.classify(F.hardswish(self.convolve(F.adaptive_avg_pool2d(x, 1), "conv_head")))


class EfficientNet(_InvertedResiduals):
    def __init__(self):
        stages = [(stride, F.silu) for stride in (1, 2, 2, 2, 1, 2, 1)]
        super().__init__("timm/efficientnet_b0.ra_in1k", stages, F.silu, F.sigmoid)

    def forward(self, pixel_values):
        x = self.blocks(F.silu(self.convolve(pixel_values, "conv_stem", "bn1", 2)))
        return self.classify(F.adaptive_avg_pool2d(F.silu(self.convolve(x, "conv_head", "bn2")), 1))
