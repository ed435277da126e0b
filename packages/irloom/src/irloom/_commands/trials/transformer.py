"""The demo's model: a decoder in the style of Llama, with random weights."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

_VOCABULARY, _WIDTH, _HEADS, _LAYERS, _TOKENS = 256, 128, 4, 4, 128


def exported() -> torch.export.ExportedProgram:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch.export.export(_Decoder().eval(), (torch.randint(_VOCABULARY, (4, _TOKENS)),))


class _Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.feed_forward_norm = _Norm(), _Norm()
        self.project = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.mix = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.widen = nn.Linear(_WIDTH, 4 * _WIDTH, bias=False)
        self.narrow = nn.Linear(2 * _WIDTH, _WIDTH, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self.project(self.attention_norm(x)).unflatten(-1, (3, _HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(
            _rotate(query, cos, sin), _rotate(key, cos, sin), value, is_causal=True
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        gate, up = self.widen(self.feed_forward_norm(x)).chunk(2, -1)
        return torch.add(x, self.narrow(functional.silu(gate) * up))


class _Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(_VOCABULARY, _WIDTH)
        self.layers = nn.ModuleList(_Layer() for _ in range(_LAYERS))
        self.norm = _Norm()
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)
        rates = 10_000 ** -torch.linspace(0, 1, _WIDTH // _HEADS // 2)
        angles = torch.outer(torch.arange(_TOKENS), rates).repeat(1, 2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return functional.log_softmax(self.head(self.norm(x)), -1)
