"""What only a GPU has: thread numbers, grid-stride loops, shuffles, shared memory, assertions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir as ll

from gpu_vectorize._ir import Type
from gpu_vectorize._targets.cuda.sharing import WARP
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.values import I8, I32, I64

GLOBAL = ll.PointerType(addrspace=1)
_SHARED = ll.PointerType(addrspace=3)


def special(b: ll.IRBuilder, name: str, type_: ll.IntType = I32) -> ll.Value:
    """`tid` or `ntid`, a thread's number and a block's size; `ctaid` or `nctaid`, the grid's."""
    return b.zext(values.call(b, f"llvm.nvvm.read.ptx.sreg.{name}.x", I32), type_)


def place_in_grid(b: ll.IRBuilder, type_: ll.IntType) -> tuple[ll.Value, ll.Value]:
    """The number of this thread, and how many the grid has."""
    thread, threads, block, blocks = (
        special(b, name, type_) for name in ("tid", "ntid", "ctaid", "nctaid")
    )
    return b.add(b.mul(block, threads), thread), b.mul(blocks, threads)


@contextmanager
def loop(b: ll.IRBuilder, start: ll.Value, stop: ll.Value, step: ll.Value) -> Iterator[ll.Value]:
    """`for index in range(start, stop, step)`, unsigned so that the last step cannot overflow."""
    head, body, end = map(b.append_basic_block, ("for", "for.body", "for.end"))
    source = b.block
    b.branch(head)
    b.position_at_end(head)
    index = b.phi(start.type)
    index.add_incoming(start, source)
    b.cbranch(b.icmp_unsigned("<", index, stop), body, end)
    b.position_at_end(body)
    yield index
    index.add_incoming(b.add(index, step), b.block)
    b.branch(head)
    b.position_at_end(end)


def divide(b: ll.IRBuilder, number: ll.Value, multiplier: ll.Value, shift: ll.Value) -> ll.Value:
    """Divide by the number that `plan.reciprocal` was given. A GPU has no integer divider."""
    name = "llvm.nvvm.mulhi.ui" if number.type == I32 else "llvm.nvvm.mulhi.ull"
    return b.lshr(b.add(values.call(b, name, number.type, number, multiplier), number), shift)


def barrier(b: ll.IRBuilder) -> None:
    """Wait for every thread of the block that has not exited.

    A thread exits when it fails a check or runs out of rows. PTX allows that only before a barrier
    that is not `aligned`.
    """
    values.call(b, "llvm.nvvm.barrier.cta.sync.all", ll.VoidType(), I32(0))


def exchange(b: ll.IRBuilder, value: ll.Value, distance: ll.Value) -> ll.Value:
    """The value of the thread whose number is this one's xor `distance`, 32 bits at a time."""

    def shuffle(word: ll.Value) -> ll.Value:
        everyone, last = I32(-1), I32(WARP - 1)
        return values.call(b, "llvm.nvvm.shfl.sync.bfly.i32", I32, everyone, word, distance, last)

    raw = b.bitcast(value, {ll.FloatType(): I32, ll.DoubleType(): I64}.get(value.type, value.type))
    if raw.type == I64:
        low, high = (b.zext(shuffle(b.trunc(x, I32)), I64) for x in (raw, b.lshr(raw, I64(32))))
        return b.bitcast(b.or_(low, b.shl(high, I64(32))), value.type)
    return b.bitcast(b.trunc(shuffle(b.zext(raw, I32)), raw.type), value.type)


def shared_slot(b: ll.IRBuilder, name: str, count: int, type_: Type, index: ll.Value) -> ll.Value:
    """The address of an element of an array in shared memory, which is declared on first use."""
    if name not in b.module.globals:
        content = ll.ArrayType(I8, count * type_.itemsize)
        array = ll.GlobalVariable(b.module, content, name, addrspace=3)
        array.linkage, array.initializer, array.align = "internal", content(ll.Undefined), 16
        array.type = _SHARED  # opaque
    return values.offset(b, b.module.globals[name], b.mul(index, index.type(type_.itemsize)))


def assert_fail(b: ll.IRBuilder, message: str) -> None:
    """What CUDA's `assert` calls. The driver prints the message, and fails every later call."""
    text, file, function = (_string(b.module, x) for x in (message, "irloom", b.function.name))
    line, character_size = I32(0), I64(1)
    values.call(b, "__assertfail", ll.VoidType(), text, file, line, function, character_size)


def _string(module: ll.Module, text: str) -> ll.Value:
    content = bytearray(text.encode() + b"\0")
    type_ = ll.ArrayType(I8, len(content))
    string = ll.GlobalVariable(module, type_, module.get_unique_name("string").replace(".", "_"))
    string.linkage, string.global_constant, string.initializer = "internal", True, type_(content)
    string.type = ll.PointerType()  # opaque
    return string
