"""What every schedule of a device function shares: its parameters, and the work on one pack.

The function takes an argument per operand, the imaginary part of each complex one that is passed by
value, the address of a zeroed 64-bit status if it reports failures, and then the plan's numbers.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Sequence
from math import inf
from typing import TypeAlias

from llvmlite import ir as ll

import libdevice_lowering
from gpu_vectorize._ir import ArrayType, IndexType, Kernel, Op, PointerType, Value, i64, u64
from gpu_vectorize._passes.sweeps import Sweep, plan_sweeps
from gpu_vectorize._targets.cuda import memory, threads
from gpu_vectorize._targets.cuda.plan import WIDEST_ACCESS, Access, GridPlan
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.emitter import ArrayRef, Emitter
from gpu_vectorize._targets.llvm.values import I32, I64
from graph_protocol import InputError

# For each element of a pack, what the kernel's values are bound to.
Pack: TypeAlias = list[dict[Value, ll.Value | ArrayRef]]

_PARAMETER_BYTES = 4096  # CUDA's limit for one kernel
_CODE_BITS = 16

# libdevice inlines these whole, with their rare paths, at about 10 ms of compile time a copy.
_BULKY = frozenset({"sin", "cos", "tan", "pow", "fmod", "remainder", "lgamma", "tgamma"})
_MOST_BULKY_COPIES = 4


def symbol(kernel: Kernel) -> str:
    """The kernel's name in PTX, and so in a profiler."""
    return "irloom_" + re.sub(r"\W+", "_", kernel.name[:64], flags=re.ASCII).strip("_")


def failure_code(status: int) -> int:
    """The failure that a status other than zero reports."""
    return ~status % (1 << _CODE_BITS)


def _declare(kernel: Kernel, plan: GridPlan, has_status: bool) -> ll.Function:
    parameters: dict[str, ll.Type] = {}
    imaginary: dict[str, ll.Type] = {}
    for position, operand in enumerate(kernel.operands):
        by_value = plan.variant.accesses[position] == Access.VALUE
        type_ = values.memory_type(operand.type.part) if by_value else threads.GLOBAL
        parameters[f"operand{position}"] = type_
        if by_value and operand.type.kind == "complex":
            imaginary[f"imag{position}"] = type_
    parameters |= imaginary
    if has_status:
        parameters["status"] = threads.GLOBAL
    size = 8 * len(parameters) + sum(number.itemsize for number in plan.numbers.values())
    if size > _PARAMETER_BYTES:
        raise InputError(
            f"{kernel.name}: {len(kernel.operands)} operands over {plan.variant.axes} "
            f"axes need more than CUDA's {_PARAMETER_BYTES} bytes of kernel arguments"
        )
    parameters |= {name: ll.IntType(8 * number.itemsize) for name, number in plan.numbers.items()}
    module = ll.Module()
    module.triple = "nvptx64-nvidia-cuda"
    signature = ll.FunctionType(ll.VoidType(), parameters.values())
    function = ll.Function(module, signature, symbol(kernel))
    function.calling_convention = "ptx_kernel"
    # The launch bound, without which a thread may get more registers than its block leaves it.
    module.add_named_metadata("nvvm.annotations", [function, "maxntidx", I32(plan.threads)])
    for argument, name in zip(function.args, parameters, strict=True):
        argument.name = name
    return function


def _shared_copy(module: ll.Module, op: Op) -> ll.Function:
    """A function around one of libdevice's, which every lane and every use then calls."""
    name = f"{op.opcode}_{op.result.type}"
    if name not in module.globals:
        type_ = values.register_type(op.result.type)
        function = ll.Function(module, ll.FunctionType(type_, [type_] * len(op.operands)), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder = ll.IRBuilder(function.append_basic_block())
        builder.ret(libdevice_lowering.call(builder, op.opcode, function.args))
    return module.globals[name]


def _shift_64(b: ll.IRBuilder, name: str, x: ll.Value, count: ll.Value) -> ll.Value:
    """A shift that gives 0 for a count past 63.

    Written as a `select`, LLVM 22's NVPTX back end drops the guard and then cuts the count to 32
    bits, so that `5 << 2**32` is 5.
    """
    shift = getattr(b, name)
    nearly = shift(x, values.intrinsic(b, "umin", count, I64(63)))
    return shift(nearly, b.zext(b.icmp_unsigned(">", count, I64(63)), I64))


class DeviceEmitter(Emitter):
    """A subclass is a schedule: the loops that hand packs to threads."""

    def __init__(self, kernel: Kernel, plan: GridPlan, asserts: bool) -> None:
        function = _declare(kernel, plan, has_status=bool(kernel.failures) and not asserts)
        super().__init__(ll.IRBuilder(function.append_basic_block("entry")), kernel)
        self._kernel, self._variant = kernel, plan.variant
        self._accesses = plan.variant.accesses
        self._index = ll.IntType(plan.variant.index_bits)
        self._given = {argument.name: argument for argument in function.args}
        self._positions = {value: position for position, value in enumerate(kernel.arguments)}
        self._results = list(enumerate(kernel.results, len(kernel.arguments)))
        moving = [value for value, position in self._positions.items() if self._moves(position)]
        sharing = plan.variant.sharing
        planned = plan_sweeps(kernel, moving, keep_above=-1 if sharing.is_resident else inf)
        self._sweeps, self._varying = planned.sweeps, planned.varying
        self._starts: dict[int, ll.Value] = {}  # each operand's address where the inner axis starts
        bulky = sum(op.opcode in _BULKY for op in kernel.walk())
        self._shares_bulky = bulky * plan.variant.lanes * sharing.batch > _MOST_BULKY_COPIES
        self._number = self._index(0)  # the number of the pack or row at hand

    @abstractmethod
    def loops(self) -> None:
        """Emit the body of the function."""

    def module(self) -> ll.Module:
        self.loops()
        self.builder.ret_void()
        return self.builder.module

    def op(self, op: Op) -> Sequence[ll.Value]:
        if op.opcode == "shl" and op.result.type in (i64, u64):
            return [_shift_64(self.builder, "shl", *self.operands(op))]
        if op.opcode == "shr" and op.result.type == u64:
            return [_shift_64(self.builder, "lshr", *self.operands(op))]
        return super().op(op)

    def math(self, op: Op, *operands: ll.Value) -> ll.Value:
        if op.opcode in _BULKY and self._shares_bulky:
            return self.builder.call(_shared_copy(self.builder.module, op), operands)
        return libdevice_lowering.call(self.builder, op.opcode, operands)

    def fail(self, code: int) -> None:
        b = self.builder
        if "status" in self._given:
            # Inverted, so that the earliest pack or row wins whichever thread gets there first.
            status = b.not_(b.or_(b.shl(b.zext(self._number, I64), I64(_CODE_BITS)), I64(code)))
            b.atomic_rmw("umax", self._given["status"], status, "monotonic")
        else:
            threads.assert_fail(b, self._kernel.failures[code - 1].message)
        b.ret_void()  # shuffles and barriers do not wait for a thread that has exited

    def _moves(self, position: int) -> bool:
        return self._accesses[position] not in (Access.VALUE, Access.FIXED)

    def _coordinates(self, number: ll.Value, axes: int) -> list[ll.Value]:
        b, given, inner = self.builder, self._given, []
        for axis in range(axes - 1, 0, -1):
            rest = threads.divide(b, number, given[f"multiplier{axis}"], given[f"shift{axis}"])
            inner.append(b.sub(number, b.mul(rest, given[f"size{axis}"])))
            number = rest
        return [number, *reversed(inner)]

    def _offset(self, position: int, coordinates: Sequence[ll.Value]) -> ll.Value:
        b, nbytes = self.builder, self._index(0)
        for axis, coordinate in enumerate(coordinates):
            nbytes = b.add(nbytes, b.mul(coordinate, self._given[f"stride{axis}_{position}"]))
        return nbytes

    def _enter(self, number: ll.Value, coordinates: Sequence[ll.Value]) -> None:
        """Find each operand at these outer coordinates, and bind those that stay there."""
        b, self._number = self.builder, number
        for position, access in enumerate(self._accesses):
            if access != Access.VALUE:
                nbytes = self._offset(position, coordinates)
                self._starts[position] = values.offset(b, self._given[f"operand{position}"], nbytes)
        for value, position in self._positions.items():
            if self._accesses[position] == Access.FIXED:
                self.bound[value] = self._parameter_at(value, self._starts[position])
            elif self._accesses[position] == Access.VALUE:
                given = values.from_memory(b, self._given[f"operand{position}"], value.type)
                imag = self._given.get(f"imag{position}")
                self.bound[value] = given if imag is None else memory.pair(b, given, imag)

    def _parameter_at(self, value: Value, address: ll.Value) -> ll.Value | ArrayRef:
        if isinstance(value.declared, PointerType):
            return address
        if isinstance(value.declared, IndexType):
            number = self.builder.ptrtoint(address, I64)
            return self.builder.trunc(number, values.register_type(value.type))
        if not isinstance(value.declared, ArrayType):
            return self.read(address, value.type)
        axes, position = range(value.declared.ndim), self._positions[value]
        shape = [self._given[f"core_size{axis}_{position}"] for axis in axes]
        strides = [self._given[f"core_stride{axis}_{position}"] for axis in axes]
        return ArrayRef(address, shape, strides)

    def _address(self, position: int, index: ll.Value, lane: int = 0) -> ll.Value:
        b, itemsize = self.builder, self._kernel.operands[position].type.itemsize
        index = b.add(index, self._index(lane))
        if self._accesses[position] == Access.GATHERED:
            nbytes = self._offset(position, self._coordinates(index, self._variant.axes))
        else:
            nbytes = b.mul(index, self._given.get(f"step{position}", self._index(itemsize)))
        return values.offset(b, self._starts[position], nbytes)

    def _fetch(self, value: Value, index: ll.Value, lanes: int) -> list[ll.Value | ArrayRef]:
        position = self._positions[value]
        if self._accesses[position] == Access.PACKED:
            return memory.load_pack(self.builder, self._address(position, index), value.type, lanes)
        return [self._parameter_at(value, self._address(position, index, n)) for n in range(lanes)]

    def _load(self, pack: Pack, sweep: Sweep, index: ll.Value) -> None:
        """All loads come first: they are in flight together, and a result may replace an input."""
        for value in [x for x in sweep.inputs if x not in pack[0]]:
            for lane, element in zip(pack, self._fetch(value, index, len(pack)), strict=True):
                lane[value] = element

    def _compute(self, pack: Pack, ops: Sequence[Op]) -> None:
        """Run ops on each element of a pack, one element after another."""
        outer = self.bound
        wide = [op for op in ops if self._is_wide_gather(op, len(pack))]
        for number, lane in enumerate(pack):
            self.bound = lane
            for op in ops:
                if op not in wide:
                    self.ops([op])
                elif number == 0:
                    self._gather_pack(op, pack)
        self.bound = outer

    def _is_wide_gather(self, op: Op, lanes: int) -> bool:
        """Whether all lanes gather at one offset from evenly spaced pointers, as in a look-up."""
        if op.opcode != "gather" or not 1 < lanes <= WIDEST_ACCESS // op.result.type.itemsize:
            return False
        pointer, offset = op.operands
        is_strided = self._accesses[self._positions[pointer]] == Access.STRIDED
        return is_strided and offset not in self._varying

    def _gather_pack(self, op: Op, pack: Pack) -> None:
        (pointer, offset), b, type_ = op.operands, self.builder, op.result.type
        nbytes = b.mul(self.bound[offset], I64(type_.itemsize))
        addresses = [values.offset(b, lane[pointer], nbytes) for lane in pack]
        step = self._given[f"step{self._positions[pointer]}"]
        for lane, element in zip(pack, memory.gather_pack(b, addresses, step, type_), strict=True):
            lane[op.result] = element

    def _store(self, pack: Pack, index: ll.Value) -> None:
        for position, result in self._results:
            elements = [lane[result] for lane in pack]
            if self._accesses[position] == Access.PACKED:
                memory.store_pack(
                    self.builder, elements, self._address(position, index), result.type
                )
            elif self._moves(position):
                for lane, element in enumerate(elements):
                    self.write(element, self._address(position, index, lane), result.type)
