"""ATen ops as tensor IR. Importing a module of rows enters them in the table."""

from irloom._torch.aten import arrays, elementwise, layers
from irloom._torch.aten.aliases import Alias, Spec, Storage
from irloom._torch.aten.decompositions import definition_of, is_composite
from irloom._torch.aten.dtypes import DTYPES, TYPES, DynamicFloat, Unsupported
from irloom._torch.aten.table import LIBRARY_IS_BEST, RULES, Rule, functional, rule_for
from irloom._torch.aten.tracer import Trace, Tracer, aliases_in, op_name, trace

__all__ = [
    "DTYPES", "LIBRARY_IS_BEST", "RULES", "TYPES", "Alias", "DynamicFloat", "Rule", "Spec",
    "Storage", "Trace", "Tracer", "Unsupported", "aliases_in", "arrays", "definition_of",
    "elementwise", "functional", "is_composite", "layers", "op_name", "rule_for", "trace",
]  # fmt: skip
