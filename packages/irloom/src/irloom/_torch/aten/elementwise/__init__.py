"""Elementwise ops. `pointwise` enters a formula in the table."""

from irloom._torch.aten.elementwise import activations, arithmetic, pointwise, polynomials

__all__ = ["activations", "arithmetic", "pointwise", "polynomials"]
