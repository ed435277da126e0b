"""The ATen ops that can be fused. Importing a module here enters its rows in the table."""

from irloom._torch.aten import activations, arithmetic, movement, rows
from irloom._torch.aten.table import RULES, Call, Rule, bind, functional, rule_for

__all__ = [
    "RULES", "Call", "Rule", "activations", "arithmetic", "bind", "functional", "movement", "rows",
    "rule_for",
]  # fmt: skip
