"""A compiled kernel as users see it."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from gpu_vectorize._internal import FusedKernel, ir


@dataclass(frozen=True, repr=False)
class Kernel:
    """One compiled kernel, which every region that computes the same thing shares."""

    _fused: FusedKernel
    device: torch.device

    @property
    def name(self) -> str:
        return self._fused.code.name

    @property
    def ops(self) -> tuple[str, ...]:
        """The ATen ops that it stands for, in order."""
        return self._fused.ops

    def inspect(self, stage: str = "ir") -> str:
        """The kernel as text: `ir`, `llvm`, and `asm` on the CPU or `ptx` on CUDA."""
        stages = ("ir", "llvm", "asm" if self.device.type == "cpu" else "ptx")
        if stage not in stages:
            raise ValueError(f"stage must be one of {', '.join(stages)}, not {stage!r}")
        fused = self._fused
        return ir.format_kernel(fused.code) if stage == "ir" else fused.compiled.inspect(stage)

    def __repr__(self) -> str:
        return f"<Kernel {self.name} on {self.device}>"
