"""`nn.TransformerEncoder` with a padding mask, which takes a path in eager that cannot be traced.

In inference, torch packs the unpadded positions into a nested tensor, and so gives zeros at the
padded ones. Whether it does depends on the mask's values. Here the same is done with dense tensors.
"""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import nn

from irloom._torch.capture.state.recorder import Unfollowed

_FORWARD: Any = nn.TransformerEncoder.forward
CODE: types.CodeType = _FORWARD.__code__


def forward_for(encoder: Any) -> Any:
    """What stands in for `forward` in the copy of a module, or None if nothing does."""
    is_torchs = getattr(type(encoder), "forward", None) is _FORWARD
    return types.MethodType(_forward, encoder) if is_torchs else None


def refuse_nesting(frame: types.FrameType) -> None:
    """For a call of torch's own `forward`, which a subclass can make."""
    given = frame.f_locals
    if _may_nest(given["self"], given["src"], given["mask"], given["src_key_padding_mask"]):
        raise Unfollowed("nn.TransformerEncoder would use nested tensors for the padding mask")


def _may_nest(self: Any, src: torch.Tensor, mask: Any, padding: Any) -> bool:
    return bool(
        padding is not None
        and mask is None
        and src.dim() == 3
        and getattr(self, "use_nested_tensor", False)
        and not self.layers[0].training
        and torch.backends.mha.get_fastpath_enabled()
    )


def _forward(
    self: Any,
    src: torch.Tensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool | None = None,
) -> Any:
    padding = src_key_padding_mask
    if is_causal or not _may_nest(self, src, mask, padding) or not _is_mask(padding):
        return _FORWARD(self, src, mask, padding, is_causal)
    # A nested tensor has as many leading positions of each sequence as are not padded.
    is_padded = padding != 0
    positions = torch.arange(padding.shape[1], device=padding.device)
    is_dropped = positions >= (~is_padded).sum(1, keepdim=True)
    if getattr(self, "mask_check", True):
        nests = (is_dropped == is_padded).all()
    else:
        nests = is_padded.new_ones(())
    bias = padding if padding.is_floating_point() else _bias(padding, src)
    bias = torch.where(nests, _bias(is_dropped, bias), bias)
    is_dropped = (is_dropped & nests).unsqueeze(-1)
    output = src.masked_fill(is_dropped, 0)
    for layer in self.layers:
        output = layer(output, src_mask=None, is_causal=False, src_key_padding_mask=bias)
    output = output.masked_fill(is_dropped, 0)
    return output if self.norm is None else self.norm(output)


def _is_mask(padding: torch.Tensor) -> bool:
    return padding.dtype == torch.bool or padding.is_floating_point()


def _bias(is_masked: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(is_masked, dtype=like.dtype).masked_fill(is_masked, -torch.inf)
