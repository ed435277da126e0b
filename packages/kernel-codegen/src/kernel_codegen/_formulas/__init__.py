"""Operators by formula. Everything here needs gpu-vectorize, so import it only for a formula."""

from kernel_codegen._formulas.decompositions import decomposable, decomposition_source
from kernel_codegen._formulas.lowering import Formula, Order, lower
from kernel_codegen._formulas.sources import formula_sources

__all__ = ["Formula", "Order", "decomposable", "decomposition_source", "formula_sources", "lower"]
