"""What a graph may call: operators that only compute with tensors and numbers."""

from __future__ import annotations

import functools
import importlib
import re

import torch

from fx_analysis._archive.errors import NeedsTrust, quoted
from fx_analysis._private import OpOverload, dispatcher_operators

OPERATOR = re.compile(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)", re.ASCII)

_NAMESPACES = frozenset({"aten", "prims", "quantized_decomposed"})
# The string arguments that choose a variant or are a message. `filename` is not among them.
_OPTIONS = frozenset(
    """
    UPLO activation algorithm api_name approximate assert_msg driver equation indexing interpolation
    mode norm ord p pad_mode padding padding_side reduce rounding_mode side
    """.split()  # noqa: SIM905
)
# Other operators without a tensor print, or change the settings of the process.
_ASSERTIONS = frozenset({"_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size"})

# The names that are not operators, by their module.
_FUNCTIONS = {
    "_operator": """
        abs add and_ eq floordiv ge gt le lshift lt mod mul ne neg not_ or_ pos pow rshift sub
        truediv
        """,
    "math": "ceil floor trunc",
    "torch": "_sym_sqrt sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum",
    # These call only the graphs and operators among their arguments.
    "torch.ops.higher_order": """
        associative_scan cond hints_wrapper invoke_subgraph map_impl out_dtype scan while_loop
        with_effects wrap_with_autocast wrap_with_set_grad_enabled
        """,
    # `torch.vmap`, with which transformers builds attention masks.
    "torch._functorch.predispatch": """
        _add_batch_dim _remove_batch_dim _vmap_decrement_nesting _vmap_increment_nesting
        lazy_load_decompositions
        """,
}


def call_target(text: str) -> str:
    """The target of a node."""
    module, _, name = text.rpartition(".")
    return text if name in _FUNCTIONS.get(module, "").split() else operator(text)


@functools.lru_cache(4096)
def operator(text: str) -> str:
    """An overload, such as `torch.ops.aten.add.Tensor`."""
    parts = OPERATOR.fullmatch(text)
    if parts is None:
        raise NeedsTrust(f"the program calls {quoted(text)}, which is not a tensor operator")
    namespace, name, overload = parts.groups()
    if namespace not in _NAMESPACES:
        raise NeedsTrust(f"the program calls the custom operator {quoted(text)}")
    if namespace == "quantized_decomposed":
        importlib.import_module("torch.ao.quantization.fx._decomposed")  # which defines them
    found = _find_operator(namespace, name, overload)
    if found is None:
        raise NeedsTrust(f"the program calls {quoted(text)}, which is not a tensor operator")
    if not _only_computes(found):
        raise NeedsTrust(f"the program calls {text}, which can reach files or the process")
    return text


def _find_operator(namespace: str, name: str, overload: str) -> OpOverload | None:
    """`torch.ops` also has TorchScript's built-ins, such as `aten.save`. They do not count."""
    if f"{namespace}::{name}.{overload}".removesuffix(".default") not in dispatcher_operators():
        return None
    found: OpOverload = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    return found


def _only_computes(operator: OpOverload) -> bool:
    schema = operator._schema
    if any("str" in str(x.type) and x.name not in _OPTIONS for x in schema.arguments):
        return False
    has_tensor = any("Tensor" in str(x.type) for x in (*schema.arguments, *schema.returns))
    return has_tensor or operator.overloadpacket.__name__ in _ASSERTIONS
