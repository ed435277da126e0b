"""Building kernels. Each method's docstring gives the meaning of the op that it emits."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gpu_vectorize._ir.nodes import Block, Exact, Failure, Kernel, Op, Subroutine
from gpu_vectorize._ir.opcodes import BRIEF, FAST, MAY_BE_FAST, OPCODES, RARE
from gpu_vectorize._ir.types import Declared, IndexType, Type, boolean, f32, f64, i64, u64
from gpu_vectorize._ir.values import Number, Operand, Value
from gpu_vectorize._ir.verifier import verify

if TYPE_CHECKING:
    from gpu_vectorize._ir.combiners import Combiner

Values = Sequence[Value]


class Builder:
    """Appends ops to one kernel. With `fastmath`, `op` marks float arithmetic as FAST."""

    def __init__(self, name: str = "kernel", *, fastmath: bool = False) -> None:
        self.fastmath = fastmath
        self._kernel = Kernel(name=name)
        self._block: Block = self._kernel

    @property
    def current_block(self) -> Block:
        """Where ops are appended."""
        return self._block

    def parameter(self, declared: Declared, name: str = "") -> Value:
        """Add a parameter to the kernel."""
        self._kernel.arguments.append(Value(self, declared, name))
        return self._kernel.arguments[-1]

    def finish(self, results: Iterable[Value], *, verified: bool = True) -> Kernel:
        """Return the kernel. An index has no memory and a result has, so no value is both."""
        self._kernel.results = tuple(
            x + 0 if isinstance(x.declared, IndexType) else x for x in results
        )
        if verified:
            verify(self._kernel)
        return self._kernel

    def emit(
        self,
        opcode: str,
        operands: Iterable[Value],
        types: Iterable[Declared],
        attribute: Any = None,
        blocks: Iterable[Block] = (),
    ) -> tuple[Value, ...]:
        """Append any op, given the types of its results. Its blocks must be complete."""
        results = tuple([Value(self, type_) for type_ in types])
        if opcode == "const":
            results[0].constant = attribute
        self._block.append(Op(opcode, tuple(operands), results, attribute, tuple(blocks)))
        return results

    def append(self, op: Op) -> None:
        """Add an op whose results exist already."""
        self._block.append(op)

    def op(self, opcode: str, *operands: Operand) -> Value:
        """Append a plain op, such as `add` or `exp`."""
        values = self.alike(*operands)
        type_ = values[0].type
        fast = self.fastmath and type_.kind == "float" and opcode in MAY_BE_FAST
        return self.emit(opcode, values, [OPCODES[opcode].gives(type_)], FAST if fast else None)[0]

    def alike(self, *operands: Operand) -> list[Value]:
        """Turn the numbers among `operands` into constants of the first value's type."""
        type_ = next(operand.type for operand in operands if isinstance(operand, Value))
        return [x if isinstance(x, Value) else self.const(x, type_) for x in operands]

    def const(self, number: Number, type_: Type) -> Value:
        """A real constant. A float is rounded to the type, and an integer wraps."""
        if type_.is_narrow_float:
            return self.const(number, f64).cast(type_)
        return self.emit("const", [], [type_], _representable(number, type_))[0]

    def lookup(self, table: Iterable[Number], index: Value, type_: Type) -> Value:
        """An entry of a constant table. An index out of range gives an unspecified entry."""
        entries = tuple(_representable(number, type_) for number in table)
        return self.emit("lookup", [index], [type_], entries)[0]

    def call(self, subroutine: Subroutine, operands: Values, types: Iterable[Type]) -> Values:
        """The results, of these types, of a subroutine. Only the CPU target has this op."""
        return self.emit("call", operands, types, subroutine)

    def with_slopes(self, value: Value, inputs: Values, slope: Callable[..., Value]) -> Value:
        """`value`, whose derivative along input `i` is what `slope(i, *inputs)` emits.

        Autodiff uses that instead of looking at how `value` was computed. `simplify` drops it.
        """
        return self.emit("slopes", [value, *inputs], [value.type], slope)[0]

    def exact(self, opcode: str, operands: Values, type_: Type, failure: Failure) -> Value:
        """An `add`, `sub`, `mul`, `shl` or `abs` of integers that do not wrap.

        Each operand and the result is an int64 or a uint64. The call fails if the result does not
        fit, unless only its `low_bits` are used. `simplify` turns both ops into plain ones.
        """
        return self.emit("exact", operands, [type_], Exact(opcode, failure))[0]

    def low_bits(self, value: Value, count: int) -> Value:
        """`value`, for a use that ignores all but its lowest `count` bits."""
        return self.emit("low_bits", [value], [value.type], count)[0]

    def random(self, *seed: Value) -> Value:
        """The next uint64 of the element's random stream. With an int64 `seed`, it starts anew.

        `_passes.random_streams` turns this op into plain ones, before any other pass runs.
        """
        return self.emit("random", seed, [u64])[0]

    def new_block(self, types: Iterable[Type] = ()) -> Block:
        """An empty block with arguments of these types, to fill through `inside`."""
        return Block([Value(self, type_) for type_ in types])

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Append to `block` for a while. A block may be entered again until an op holds it."""
        outer, self._block = self._block, block
        try:
            yield block
        finally:
            self._block = outer

    def if_(
        self,
        condition: Value,
        then: Callable[[], Values],
        otherwise: Callable[[], Values] = tuple,
        *,
        rare: bool = False,
    ) -> tuple[Value, ...]:
        """Run one of two blocks, and give its results. `rare` says that `then` seldom runs."""
        blocks = self._filled([], then), self._filled([], otherwise)
        types = [result.type for result in blocks[0].results]
        return self.emit("if", [condition], types, RARE if rare else None, blocks)

    def while_(
        self,
        state: Values,
        test: Callable[..., Value],
        body: Callable[..., Values],
        *,
        brief: bool = False,
    ) -> tuple[Value, ...]:
        """Run `while test(*state): state = body(*state)`, and give the last state.

        `brief` says that it ends so soon that it need not look for Ctrl-C.
        """
        types = [value.type for value in state]
        blocks = self._filled(types, lambda *now: [test(*now)]), self._filled(types, body)
        return self.emit("while", state, types, BRIEF if brief else None, blocks)

    def check(self, condition: Value, exception: type[Exception], message: str) -> None:
        """Unless `condition` holds, go no further, and make the call raise."""
        self.emit("check", [condition], [], Failure(exception, message))

    def failure(self, exception: type[Exception], message: str) -> Failure:
        """An error of the code being built. A front end adds its place in the source."""
        return Failure(exception, message)

    def require(self, flag: Value | bool, exception: type[Exception], message: str) -> None:
        """A `check` that names its place, of a condition that may be known already."""
        if flag is not True:
            condition = self.const(False, boolean) if flag is False else flag
            self.emit("check", [condition], [], self.failure(exception, message))

    def dim(self, array: Value, axis: int) -> Value:
        """The length of an array parameter along an axis, as int64."""
        return self.emit("dim", [array], [i64], axis)[0]

    def load(self, array: Value, indices: Values) -> Value:
        """An element of an array parameter. The int64 indices must be known to be in range."""
        return self.emit("load", [array, *indices], [array.type])[0]

    def store(self, array: Value, indices: Values, value: Value) -> None:
        """Set an element of an array parameter that is not shared. Indices are as for `load`."""
        self.emit("store", [array, *indices, value], [])

    def gather(self, pointer: Value, offset: Value) -> Value:
        """The element that lies `offset` elements from a pointer parameter. It must exist."""
        return self.emit("gather", [pointer, offset], [pointer.type])[0]

    def reduce(self, combiner: Combiner, *values: Value) -> tuple[Value, ...]:
        """Reduce `values` over the element's row, in an order that the target chooses.

        A row is the last axis of the launch, and is never empty. Every element of a row gets the
        same results. Allowed at the top level only.
        """
        return self.emit("reduce", values, combiner.types, combiner)

    def scan(self, combiner: Combiner, *values: Value) -> tuple[Value, ...]:
        """As `reduce`, but over the row up to and including this element."""
        return self.emit("scan", values, combiner.types, combiner)

    def _filled(self, types: Iterable[Type], fill: Callable[..., Values]) -> Block:
        with self.inside(self.new_block(types)) as block:
            block.results = tuple(fill(*block.arguments))
        return block


def _representable(number: Number, type_: Type) -> Number:
    if type_.kind == "bool":
        return bool(number)
    if type_.is_integer:
        lowest = -(1 << type_.bits - 1) if type_.kind == "int" else 0
        return (int(number) - lowest) % (1 << type_.bits) + lowest
    return ctypes.c_float(number).value if type_ == f32 else float(number)
