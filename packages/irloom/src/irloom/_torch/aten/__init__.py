"""ATen ops as tensor IR. Importing a module of rows enters them in the table."""

from irloom._torch.aten import (
    activations,
    arithmetic,
    convolutions,
    gradients,
    indexing,
    movement,
    normalization,
    polynomials,
    pooling,
    products,
    quantized,
    recurrent,
    reductions,
    resampling,
    searching,
    selection,
    views,
)
from irloom._torch.aten.aliases import Alias, Spec, Storage
from irloom._torch.aten.decompositions import definition_of, is_composite
from irloom._torch.aten.dtypes import DTYPES, TYPES, DynamicFloat, Unsupported
from irloom._torch.aten.table import RULES, Rule, functional, rule_for
from irloom._torch.aten.tracer import Trace, Tracer, aliases_in, op_name, trace

__all__ = [
    "DTYPES", "RULES", "TYPES", "Alias", "DynamicFloat", "Rule", "Spec", "Storage", "Trace",
    "Tracer", "Unsupported", "activations", "aliases_in", "arithmetic", "convolutions",
    "definition_of", "functional", "gradients", "indexing", "is_composite", "movement",
    "normalization", "op_name", "polynomials", "pooling", "products", "quantized", "recurrent",
    "reductions", "resampling", "rule_for", "searching", "selection", "trace", "views",
]  # fmt: skip
