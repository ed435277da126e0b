"""Fake tensors, and a record of the kernels that a call runs on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import graph_protocol as gp
from fx_analysis._analyze.amounts import (
    DATA_DEPENDENT,
    Amount,
    Unknown,
    amount,
    excess,
    known,
    total,
)
from fx_analysis._analyze.macs import COMPOSITES, kernel_macs
from fx_analysis._analyze.storage import Block, BlockGraph, block_bytes, block_of, blocks_of
from fx_analysis._private import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    disable_current_modes,
    pytree,
)
from fx_analysis._shapes import Sizes, size_at

aten = torch.ops.aten

_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_FILLS = (aten.full.default, aten.ones.default, aten.scalar_tensor.default, aten.zeros.default)
# Fake mode in torch 2.11 cannot run these. Each gives a new tensor like its first operand.
_SHAPE_KEEPING = (aten._transformer_encoder_layer_fwd.default,)


class Fakes:
    """Makes the stand-ins for real tensors, and remembers which of them are weights."""

    def __init__(self) -> None:
        # This brings in SymPy, which takes half a second.
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.mode = FakeTensorMode(
            shape_env=ShapeEnv(), allow_non_fake_inputs=True, allow_fallback_kernels=False
        )
        self._by_identity: dict[Tensor, Tensor] = {}
        self._real: dict[Block, Block] = {}
        self._packed: dict[int, tuple[torch.ScriptObject, list[Tensor]]] = {}
        self.names: dict[Tensor, str] = {}
        self.sizes: Sizes = {}

    def like(self, value: Any) -> Any:
        """`value` with a new fake for each tensor, and each symbol's size or example for it."""
        return pytree.tree_map_only((Tensor, torch.SymInt, torch.SymFloat), self._like, value)

    def weight(self, tensor: Tensor, name: str, *, constant: bool = False) -> Any:
        """The fake of a tensor that the model owns. A `constant` scalar keeps its value.

        `names` has the first name that each fake was given.
        """
        if tensor not in self._by_identity:
            fake: Any = (
                Unknown(f"{name} is quantized") if tensor.is_quantized else self._like(tensor)
            )
            self._by_identity[tensor] = fake
            self._real[block_of(fake)] = block_of(tensor)
            if isinstance(fake, Tensor):
                self.names[fake] = name
            if constant and type(tensor) is Tensor and tensor.numel() == 1 and tensor.is_cpu:
                with disable_current_modes():
                    fake.constant = tensor.detach().clone()
        return self._by_identity[tensor]

    def weights_of(self, module: nn.Module, path: str = "") -> list[Any]:
        named = [*module.named_parameters(path), *module.named_buffers(path)]
        for prefix, part in module.named_modules(prefix=path):
            for key, value in vars(part).items():
                if isinstance(value, torch.ScriptObject):
                    name = f"{prefix}.{key}".lstrip(".")
                    named += ((f"{name}[{n}]", x) for n, x in enumerate(self._unpacked(value)))
        return [self.weight(tensor, name) for name, tensor in named]

    def is_weight(self, block: Block) -> bool:
        return block in self._real

    def weight_bytes(self, blocks: Iterable[Block] | None = None) -> Amount:
        """The size of the weights among `blocks`, or of all. Tied weights count once."""
        among = self._real if blocks is None else filter(self.is_weight, blocks)
        return total(map(block_bytes, dict.fromkeys(self._real[block] for block in among)))

    def _unpacked(self, packed: Any) -> list[Tensor]:
        """A quantized layer keeps its weights in an object, which gives new copies each time."""
        if id(packed) not in self._packed:
            with disable_current_modes():
                state = packed.__getstate__() if packed._has_method("__getstate__") else ()
            leaves = pytree.tree_leaves(state)
            inner = (self._unpacked(x) for x in leaves if isinstance(x, torch.ScriptObject))
            tensors = [x for x in (*leaves, *chain(*inner)) if isinstance(x, Tensor)]
            self._packed[id(packed)] = packed, tensors
        return self._packed[id(packed)][1]

    def _like(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            size = size_at(value, self.sizes)
            return DATA_DEPENDENT if size is None else size
        if value.layout != torch.strided or value.is_quantized:
            return Unknown("a tensor is sparse or quantized")
        shape, strides = self.like((tuple(value.shape), value.stride()))
        if DATA_DEPENDENT in shape or DATA_DEPENDENT in strides:
            return DATA_DEPENDENT
        with disable_current_modes():
            meta = torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
            return FakeTensor(self.mode, meta, value.device)


class CompositeTracker(TorchFunctionMode):
    """Knows which of `COMPOSITES` is running. A dispatch mode sees only its kernels."""

    current: str | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(getattr(func, "overloadpacket", func), "__name__", None)
        self.current = name if name in COMPOSITES else None
        return func(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    """Records the kernels of one call: their MACs, and the memory that they pass to each other."""

    def __init__(self, fakes: Fakes) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kernels: list[OpOverload] = []
        self.macs: Amount = 0
        self.composites = CompositeTracker()
        self._fakes = fakes
        self._memory = BlockGraph()

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():
            # Otherwise autograd has already broken composite operators up into kernels.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func not in _LIFTS:
            # A called module holds real tensors, and fake mode would update a scalar one for real.
            args, kwargs = pytree.tree_map_only(Tensor, self._fake, (args, kwargs))
        result = (
            args[0].new_empty(args[0].shape) if func in _SHAPE_KEEPING else func(*args, **kwargs)
        )
        if func in _FILLS and result.is_cpu and known(amount(result.numel())) == 1:
            with disable_current_modes():
                result.constant = func(*args, **kwargs)
        self.kernels.append(func)
        macs = kernel_macs(func, args, kwargs, result, self.composites.current)
        self.macs = total([self.macs, macs])
        self._memory.append(blocks_of((args, kwargs)), blocks_of(result))
        return result

    def scratch(self, result: Any) -> Amount:
        """The most memory that the call held besides its operands and `result`."""
        self._memory.results = kept = blocks_of(result)
        allocated = [block for _, blocks in self._memory.steps for block in blocks]
        if set(allocated).issubset(kept):
            return 0
        peak = gp.memory_profile(self._memory, lambda b: known(block_bytes(b))).peak_bytes
        returned = total(block_bytes(block) for block in allocated if block in kept)
        return DATA_DEPENDENT if peak is None else excess(peak, returned)

    def _fake(self, tensor: Tensor) -> Any:
        return tensor if isinstance(tensor, FakeTensor) else self._fakes.weight(tensor, "constant")
