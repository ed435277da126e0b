"""The instruction set that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from llvmlite import binding

from gpu_vectorize._targets.llvm.signals import off_main_thread


@dataclass(frozen=True)
class Processor:
    """An LLVM triple, CPU name and feature string."""

    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in self.features + ","

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bits(self) -> int:
        return 512 if self.has("avx512bw") else 256 if self.has("avx") else 128

    @property
    def float_lanes(self) -> int:
        return self.vector_bits // 32

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 32 if self.is_arm or self.has_mask_registers else 16

    @property
    def has_dot_products(self) -> bool:
        """Whether one instruction adds four products of bytes to each lane of a whole vector."""
        if self.is_arm:
            return self.has("dotprod")
        return self.has("avx512vnni" if self.has_mask_registers else "avxvnni")

    @property
    def has_bf16_products(self) -> bool:
        return self.has("amx-bf16") or self.has("avx512bf16") or self.has("bf16")

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    @property
    def has_f16_casts(self) -> bool:
        return self.is_arm or self.has("f16c")

    @property
    def has_mask_registers(self) -> bool:
        return self.has("avx512bw")

    def has_masked_moves(self, itemsize: int) -> bool:
        return itemsize <= 8 if self.has_mask_registers else itemsize in (4, 8) and self.has("avx")


@functools.cache
@off_main_thread
def host() -> Processor:
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # on some Arm systems LLVM knows only the name, which implies them
        features = ""
    return Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)


# On x86 this system's triple, so that their code has its calling convention and can run here.
_TRIPLE = binding.get_process_triple()
_X86 = _TRIPLE if _TRIPLE.startswith("x86_64") else "x86_64-unknown-linux-gnu"
_AVX2 = "+avx,+avx2,+fma,+f16c"

# Processors to generate code for by name. The first has neither AVX nor FMA.
PROCESSORS = {
    "x86-64-v2": Processor(_X86, "x86-64-v2", ""),
    "x86-64-v3": Processor(_X86, "x86-64-v3", _AVX2),
    "x86-64-v4": Processor(_X86, "x86-64-v4", f"{_AVX2},+avx512f,+avx512bw"),
    "aarch64": Processor("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
