"""What one call to an operator, a function, a method or a `torch.nn` layer does."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fx_analysis._nodes import attribute, example, nodes_in, op_name
from fx_analysis._private import OpOverload, OpOverloadPacket
from fx_analysis._schemas import arguments, bind, is_torch_function, overloads


@dataclass(frozen=True, slots=True)
class Effects:
    """What a node may do besides computing its result from its operands.

    `writes` are the operands that it changes in place, and `aliases` those whose memory its result
    may share. `writes_state` is a change to a module's own tensors, such as running statistics.
    `random` draws from a generator. `observable` matters without a result, as an assertion does.
    An `unknown` call may do anything at all.
    """

    writes: tuple[fx.Node, ...] = ()
    aliases: tuple[fx.Node, ...] = ()
    writes_state: bool = False
    random: bool = False
    observable: bool = False
    unknown: bool = False

    @property
    def pure(self) -> bool:
        """Whether the node matters only for its result. A view is pure."""
        return not (
            self.writes or self.writes_state or self.random or self.observable or self.unknown
        )


NOTHING = Effects()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Calls that may return an operand or a view of one, though no schema says so.
_UNDECLARED_VIEWS = _names("""
    _add_batch_dim _cast_Byte _cast_Char _cast_Double _cast_Float _cast_Half _cast_Int _cast_Long
    _cast_Short _remove_batch_dim _sparse_compressed_tensor_unsafe _sparse_coo_tensor_unsafe
    _sparse_coo_tensor_with_dims_and_tensors _to_cpu _unsafe_view align_tensors alpha_dropout
    as_tensor asarray atleast_1d atleast_2d atleast_3d bfloat16 bool broadcast_tensors byte
    cartesian_prod cdouble cfloat chalf char conj_physical cpu cuda data dequantize diff double
    dropout dropout1d dropout2d dropout3d einsum feature_alpha_dropout feature_dropout
    flatten_dense_tensors float half histogramdd int lift local_response_norm long meshgrid new
    numpy set_ set_data short sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor
    sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor sum_to_size to_dense to_sparse
    to_sparse_bsc to_sparse_bsr to_sparse_csc to_sparse_csr type type_as unflatten_dense_tensors
    unsafe_chunk unsafe_split unsafe_split_with_sizes xpu
""")
# Methods written in Python that return a view, though the operator of the same name copies.
_VIEW_METHODS = _names("index resize resize_as")
# Methods and functions of torch without a schema that only compute a new value.
_QUERIES = _names("""
    broadcast_shapes dim element_size get_device is_contiguous is_tensor ndimension nelement
    new_tensor numel storage_offset sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt
    sym_sum tensor tolist unique
""")
PLAIN_ATTRIBUTES = _names("device dtype is_cuda layout ndim requires_grad shape")
_RANDOM_FUNCTIONALS = _names("""
    dropout1d dropout2d dropout3d fractional_max_pool2d fractional_max_pool2d_with_indices
    fractional_max_pool3d fractional_max_pool3d_with_indices gumbel_softmax
    multi_head_attention_forward
""")
_UPDATES_STATISTICS = _names("""
    _batch_norm_impl_index batch_norm batch_norm_gather_stats batch_norm_gather_stats_with_counts
    batch_norm_update_stats cudnn_batch_norm instance_norm miopen_batch_norm native_batch_norm
""")
_IN_PLACE_OPERATORS = _names("""
    delitem iadd iand iconcat ifloordiv ilshift imatmul imod imul ior ipow irshift isub itruediv
    ixor setitem
""")
_PURE_BUILTINS = (abs, bool, divmod, float, int, len, pow, round, torch.Size)
_VIEW_LAYERS = (nn.Identity, nn.Flatten, nn.Unflatten, nn.modules.dropout._DropoutNd, nn.Sequential)


def call_effects(node: fx.Node) -> Effects:
    """The effects of a call that holds no graph."""
    if node.op == "call_module":
        return _layer_effects(node)
    if isinstance(node.target, OpOverload) and _is_plain(node.target):
        return NOTHING
    module = getattr(node.target, "__module__", None)
    if module in ("_operator", "builtins", math.__name__) and node.op == "call_function":
        return _python_effects(node)
    return _torch_effects(node)


def unknown_effects(node: fx.Node) -> Effects:
    operands = tuple(node.all_input_nodes)
    return Effects(operands, operands, True, True, True, unknown=True)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@functools.cache
def _is_plain(target: OpOverload) -> bool:
    """Whether an operator is pure and returns new memory whatever its arguments, as most are."""
    name = target.overloadpacket.__name__
    return (
        target.namespace == "aten"
        and bool(target._schema.returns)
        and torch.Tag.nondeterministic_seeded not in target.tags
        and name not in _UNDECLARED_VIEWS | _UPDATES_STATISTICS
        and not any(parameter.alias_info for parameter in target._schema.arguments)
    )


def _python_effects(node: fx.Node) -> Effects:
    name, target, first = op_name(node), node.target, nodes_in(node.args[:1])
    if target is getattr:
        return NOTHING if node.args[1] in PLAIN_ATTRIBUTES else Effects(aliases=first)
    if target in (max, min):
        return Effects(aliases=tuple(node.all_input_nodes))
    if target in _PURE_BUILTINS or target is getattr(math, name, None):
        return NOTHING
    if target is not getattr(operator, name, None) or name == "call":
        return unknown_effects(node)
    # Arithmetic on a tuple or a list gives one that holds the same tensors.
    held = nodes_in([operand for operand in node.args if _is_sequence(operand)])
    if name in _IN_PLACE_OPERATORS:
        # A list, unlike a tensor, keeps the very item that it is assigned.
        stored = nodes_in(node.args[2:]) if _is_sequence(node.args[0]) else ()
        return Effects(writes=first, aliases=tuple(dict.fromkeys(first + held + stored)))
    if name in ("getitem", "pos"):
        return Effects(aliases=first)
    return Effects(aliases=held)


def _is_sequence(value: Any) -> bool:
    """Whether an operand is a tuple or list of tensors, such as a slice of what `split` returns."""
    if not isinstance(value, fx.Node):
        return isinstance(value, tuple | list)
    if (recorded := example(value)) is not None:
        return isinstance(recorded, tuple | list)
    while value.target is operator.getitem and isinstance(value.args[1], slice):
        value = value.all_input_nodes[0]
    if value.target in (operator.add, operator.mul):
        return any(map(_returns_several, value.args))
    return _returns_several(value)


def _returns_several(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return isinstance(value, tuple | list)
    return any(str(r.type) == "List[Tensor]" for op in overloads(value) for r in op._schema.returns)


def _torch_effects(node: fx.Node) -> Effects:
    name, candidates = op_name(node), overloads(node)
    if not candidates and not _is_known_without_schema(node, name):
        return unknown_effects(node)
    named = arguments(node, candidates[0] if candidates else None)
    writes, aliases = _declared(node, candidates)
    first = nodes_in(node.args[:1]) or nodes_in([named.get("input"), named.get("self")])
    if named.get("inplace") or (not candidates and name.endswith("_")):
        writes += first
    is_aten = isinstance(node.target, OpOverload | OpOverloadPacket)
    if name in _UNDECLARED_VIEWS or (name in _VIEW_METHODS and not is_aten):
        aliases += node.all_input_nodes
    aliases += writes
    writes += _undeclared_writes(name, named)

    tagged = any(torch.Tag.nondeterministic_seeded in op.tags for op in candidates)
    silent = any(not op._schema.returns for op in candidates)
    foreign = any(op.namespace != "aten" for op in candidates)
    return Effects(
        writes=tuple(dict.fromkeys(writes)),
        aliases=tuple(dict.fromkeys(aliases)),
        random=(tagged or name in _RANDOM_FUNCTIONALS) and _draws(named),
        observable=not writes and (silent or (foreign and node.is_impure())),
    )


def _is_known_without_schema(node: fx.Node, name: str) -> bool:
    listed = name in _QUERIES or name in _UNDECLARED_VIEWS
    if node.op == "call_method":
        return listed
    functional = getattr(nn.functional, name, None) is node.target
    return functional or (listed and is_torch_function(node.target))


def _declared(
    node: fx.Node, candidates: Iterable[OpOverload]
) -> tuple[list[fx.Node], list[fx.Node]]:
    """The operands that the schemas mark as written, and as aliased."""
    writes = list(nodes_in(node.kwargs.get("out")))
    aliases: list[fx.Node] = []
    for candidate in candidates:
        marked = [parameter for parameter in candidate._schema.arguments if parameter.alias_info]
        bound = bind(candidate, node.args, node.kwargs) if marked else {}
        for parameter in marked:
            # A Python wrapper may have its own name for the first parameter.
            operands = nodes_in(bound[parameter.name] if node.args else node.kwargs)
            aliases += operands
            if parameter.is_write:
                writes += operands
    if isinstance(node.target, OpOverloadPacket):
        # A packet's `out` arguments go by many names, such as `values` and `indices`.
        inputs = {parameter.name for op in candidates for parameter in op._schema.arguments}
        writes += nodes_in([value for key, value in node.kwargs.items() if key not in inputs])
    return writes, aliases


def _undeclared_writes(name: str, named: dict[str, Any]) -> tuple[fx.Node, ...]:
    if name in _UPDATES_STATISTICS and named.get("training", named.get("use_input_stats", True)):
        return nodes_in([named.get("running_mean"), named.get("running_var")])
    if name in ("embedding", "embedding_bag") and named.get("max_norm") is not None:
        return nodes_in(named["weight"])
    return ()


def _draws(named: dict[str, Any]) -> bool:
    """Dropout, and the operators that include it, draw nothing when it is switched off."""
    switches = ("train", "training", "dropout", "dropout_p")
    return not any(named.get(switch) == 0 for switch in switches)


def _layer_effects(node: fx.Node) -> Effects:
    module = attribute(node)
    layers = list(module.modules()) if isinstance(module, nn.Module) else []
    if not layers or not all(map(_is_stock_layer, layers)):
        return unknown_effects(node)
    operands = tuple(node.all_input_nodes)
    in_place = any(getattr(layer, "inplace", False) for layer in layers)
    return Effects(
        writes=operands if in_place else (),
        aliases=operands if in_place or isinstance(module, _VIEW_LAYERS) else (),
        writes_state=any(map(_updates_itself, layers)),
        random=any(map(_is_random_layer, layers)),
    )


def _is_stock_layer(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.nn.modules.") and not has_hooks(layer)


def _updates_itself(layer: nn.Module) -> bool:
    tracks = layer.training and getattr(layer, "track_running_stats", False)
    return bool(tracks) or getattr(layer, "max_norm", None) is not None


def _is_random_layer(layer: nn.Module) -> bool:
    if isinstance(layer, nn.FractionalMaxPool2d | nn.FractionalMaxPool3d):
        return True
    drops = isinstance(layer, nn.modules.dropout._DropoutNd | nn.RReLU)
    return layer.training and (drops or getattr(layer, "dropout", 0) != 0)
