"""Fused CPU and CUDA kernels for PyTorch models, with no C++ compiler."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from irloom._torch.capture.module import FusedModule, fuse

__all__ = ["FusedModule", "fuse"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and most commands have no use for it.
    if name in __all__:
        from irloom._torch.capture import module

        return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
