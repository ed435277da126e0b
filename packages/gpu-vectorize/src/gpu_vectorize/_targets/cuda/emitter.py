"""The device function: the loops and memory accesses around the shared emitter's ops.

It takes one argument per operand (two for a complex value), then the address of a zeroed 64-bit
status if the kernel can fail, and then the plan's numbers.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from llvmlite import ir as ll

import libdevice_lowering
from gpu_vectorize._ir import ROW_OPS, ArrayType, IndexType, Kernel, Op, PointerType, Value
from gpu_vectorize._passes.sweeps import Sweep, plan_sweeps
from gpu_vectorize._targets.cuda import memory, threads
from gpu_vectorize._targets.cuda.plan import Access, GridPlan
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.emitter import ArrayRef, Emitter
from gpu_vectorize._targets.llvm.reductions import combine
from gpu_vectorize._targets.llvm.values import I64
from graph_protocol import InputError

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


def emit(kernel: Kernel, plan: GridPlan) -> ll.Module:
    """The module for every plan with this one's variant."""
    emitter = _DeviceEmitter(kernel, plan)
    emitter.rows() if kernel.has_rows else emitter.elements()
    emitter.builder.ret_void()
    return emitter.builder.module


def _declare(kernel: Kernel, plan: GridPlan) -> ll.Function:
    parameters: dict[str, ll.Type] = {}
    for position, operand in enumerate(kernel.operands):
        by_value = plan.variant.accesses[position] == Access.VALUE
        type_ = values.memory_type(operand.type.part) if by_value else threads.GLOBAL
        parameters[f"operand{position}"] = type_
        if by_value and operand.type.kind == "complex":
            parameters[f"imag{position}"] = type_
    if kernel.failures:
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


class _DeviceEmitter(Emitter):
    def __init__(self, kernel: Kernel, plan: GridPlan) -> None:
        function = _declare(kernel, plan)
        super().__init__(ll.IRBuilder(function.append_basic_block("entry")), kernel)
        self._kernel, self._variant = kernel, plan.variant
        self._accesses = plan.variant.accesses
        self._index = ll.IntType(plan.variant.index_bits)
        self._given = {argument.name: argument for argument in function.args}
        self._positions = {value: position for position, value in enumerate(kernel.arguments)}
        self._results = list(enumerate(kernel.results, len(kernel.arguments)))
        moving = [value for value, position in self._positions.items() if self._moves(position)]
        self._sweeps = plan_sweeps(kernel, moving).sweeps
        self._starts: dict[int, ll.Value] = {}  # each operand's address where the inner axis starts
        bulky = sum(op.opcode in _BULKY for op in kernel.walk())
        self._shares_bulky = bulky * plan.variant.lanes > _MOST_BULKY_COPIES
        self._turn = self._index(0)  # the number of the pack or row at hand
        self._states: dict[Op, threads.State] = {}

    def math(self, op: Op, *operands: ll.Value) -> ll.Value:
        if op.opcode in _BULKY and self._shares_bulky:
            return self.builder.call(_shared_copy(self.builder.module, op), operands)
        return libdevice_lowering.call(self.builder, op.opcode, operands)

    def fail(self, code: int) -> None:
        # Inverted, so that the earliest pack or row wins whichever thread gets there first.
        b = self.builder
        status = b.not_(b.or_(b.shl(b.zext(self._turn, I64), I64(_CODE_BITS)), I64(code)))
        b.atomic_rmw("umax", self._given["status"], status, "monotonic")
        b.ret_void()  # shuffles and barriers do not wait for a thread that has exited

    def elements(self) -> None:
        """Each thread takes a pack at a time, and then one of the elements that fill no pack."""
        b, (sweep,) = self.builder, self._sweeps
        lanes, count = self._variant.lanes, self._given["count"]
        thread, everyone = threads.place_in_grid(b, self._index(0))
        axes = 1 if self._variant.is_flat else self._variant.axes
        with threads.loop(b, thread, count, everyone) as number:
            *outer, pack = self._coordinates(number, axes)
            self._enter(number, outer)
            self.ops(sweep.before)
            self._produce(sweep, b.mul(pack, self._index(lanes)), lanes)
        if lanes > 1 and self._variant.is_flat:
            index = b.add(b.mul(count, self._index(lanes)), thread)
            with b.if_then(b.icmp_unsigned("<", index, self._given["length"]), likely=False):
                self._enter(index, [])
                self.ops(sweep.before)
                self._produce(sweep, index, 1)

    def rows(self) -> None:
        """Each group of threads takes a row at a time, and sweeps along it once per level."""
        b, lanes, bits = self.builder, self._variant.lanes, self._given["group_bits"]
        group, groups = threads.place_in_grid(b, bits)
        size = b.shl(self._index(1), bits)
        member = b.and_(threads.special(b, "tid", self._index), b.sub(size, self._index(1)))
        first, step = (b.mul(each, self._index(lanes)) for each in (member, size))
        length = self._given["length"]
        with threads.loop(b, group, self._given["count"], groups) as row:
            self._enter(row, self._coordinates(row, self._variant.axes - 1))
            for sweep in self._sweeps:
                self.ops(sweep.before)
                folds = [op for op in (*sweep.ops, *sweep.reductions) if op.opcode in ROW_OPS]
                self._states = {op: threads.State(b, op.attribute) for op in folds}
                with threads.loop(b, first, length, step) as index:
                    if sweep.reductions:
                        self._accumulate(sweep, index)
                    else:
                        self._produce(sweep, index, lanes)
                for op in sweep.reductions:
                    folded = threads.reduce_group(b, self._states[op], bits)
                    self.bound.update(zip(op.results, folded, strict=True))
            with b.if_then(b.icmp_unsigned("==", member, self._index(0))):
                for position, result in self._results:
                    if not self._moves(position):
                        self.write(self.bound[result], self._starts[position], result.type)

    def emit_scan(self, op: Op) -> Sequence[ll.Value]:
        """A row that is scanned has one thread, which meets its elements in order."""
        return self._states[op].fold(self.operands(op))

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

    def _enter(self, turn: ll.Value, coordinates: Sequence[ll.Value]) -> None:
        """Find each operand at these outer coordinates, and bind those that stay there."""
        b, self._turn = self.builder, turn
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

    def _compute(
        self, sweep: Sweep, index: ll.Value, lanes: int, wanted: Sequence[Value]
    ) -> list[list[ll.Value]]:
        """Run a sweep on the pack at `index`, and return the lanes of each wanted value.

        All loads come first: they are then in flight together, and a result may replace an input.
        """
        inputs = {value: self._fetch(value, index, lanes) for value in sweep.inputs}
        packs: list[list[ll.Value]] = [[] for _ in wanted]
        for lane in range(lanes):
            self.bound.update((value, pack[lane]) for value, pack in inputs.items())
            self.ops(sweep.ops)
            for pack, value in zip(packs, wanted, strict=True):
                pack.append(self.bound[value])
        return packs

    def _produce(self, sweep: Sweep, index: ll.Value, lanes: int) -> None:
        packs = self._compute(sweep, index, lanes, self._kernel.results)
        for (position, result), pack in zip(self._results, packs, strict=True):
            if self._accesses[position] == Access.PACKED:
                memory.store_pack(self.builder, pack, self._address(position, index), result.type)
            elif self._moves(position):
                for lane, element in enumerate(pack):
                    self.write(element, self._address(position, index, lane), result.type)

    def _accumulate(self, sweep: Sweep, index: ll.Value) -> None:
        wanted = [value for op in sweep.reductions for value in op.operands]
        packs = iter(self._compute(sweep, index, self._variant.lanes, wanted))
        for op in sweep.reductions:
            states = list(map(list, zip(*(next(packs) for _ in op.operands), strict=True)))
            while len(states) > 1:  # pairwise, which rounds less than one after another
                pairs = zip(states[::2], states[1::2], strict=True)
                states = [combine(self.builder, op.attribute, *pair) for pair in pairs]
            self._states[op].fold(states[0])
