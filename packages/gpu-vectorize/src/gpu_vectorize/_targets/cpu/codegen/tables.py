"""Reading a different element in each lane: by permuting registers, or else by a gather."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.native.words import NativeFunction
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.emitter import ArrayRef
from gpu_vectorize._targets.llvm.values import I1, I8, I32, I64, POINTER, lanes_of, like
from gpu_vectorize._tensor.ir.layout import CoreDims
from gpu_vectorize._tensor.ir.sizes import is_static

_PERMUTES = {1: "qi", 2: "hi", 4: "d", 8: "q"}  # by the bytes in an entry


class IndexRange(IntEnum):
    """How far apart the elements of an array are, which decides how a look-up is done."""

    ANY = 0
    NEAR = 1  # offsets fit 32 bits, so a gather takes twice as many at once
    LINE = 2  # near, and one contiguous axis
    REGISTERS = 3  # a line within `capacity`


def index_range_of(core: CoreDims, itemsize: int, processor: Processor) -> IndexRange:
    is_line = is_static(*core.shape, *core.strides) and core.strides == (itemsize,)
    if is_line and core.shape[0] <= capacity(itemsize, processor):
        return IndexRange.REGISTERS
    span = sum(size * abs(stride) for size, stride in zip(*core, strict=True))
    if span >= 2**31 - 8:
        return IndexRange.ANY
    return IndexRange.LINE if is_line else IndexRange.NEAR


def has_fast_gathers(processor: Processor) -> bool:
    """AMD's gathers are microcoded, and slower than a load for each lane."""
    return processor.has("avx2") and not processor.name.startswith(("znver", "bdver"))


def capacity(itemsize: int, processor: Processor) -> int:
    """The most entries of a table that is faster to permute than to gather from."""
    if _has_wide_permutes(itemsize, processor):
        return 256 // itemsize
    return {1: 256, 4: 8, 8: 4}.get(itemsize, 0) if processor.has("avx2") else 0


def _has_wide_permutes(itemsize: int, processor: Processor) -> bool:
    return itemsize in _PERMUTES and processor.has("avx512vbmi" if itemsize == 1 else "avx512bw")


def hold(f: NativeFunction, table: ArrayRef, itemsize: int, processor: Processor) -> ll.Value:
    """Load a table whose reach is `REGISTERS`."""
    b, kind = f.builder, ll.VectorType(ll.IntType(8 * itemsize), capacity(itemsize, processor))
    if processor.has("avx512bw") or itemsize > 1:
        return values.masked_load(
            b, table.base, kind, values.first_lanes(b, table.shape[0], kind.count)
        )
    padded = f.slot(kind)  # AVX2 has no masked load of bytes
    values.call(b, "memcpy", I64, *(b.ptrtoint(x, I64) for x in (padded, table.base)), *table.shape)
    return b.load(padded)


def permute(b: ll.IRBuilder, table: ll.Value, index: ll.Value, processor: Processor) -> ll.Value:
    """The entries of a vector of integers that fills a power of two of registers."""
    entry, lanes = table.type.element, lanes_of(index)
    index = values.resize(b, index, ll.VectorType(entry, lanes))
    look_up, bits = _shuffle_bytes if entry == I8 else _permute_256, 256
    if _has_wide_permutes(entry.width // 8, processor):
        look_up, bits = _permute_512, 512
    registers, picks = (_cut(b, vector, bits // entry.width) for vector in (table, index))
    parts = [look_up(b, registers, pick) for pick in picks]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [values.shuffle(b, x, y, range(2 * lanes_of(x))) for x, y in pairs]
    return values.shuffle(b, parts[0], parts[0], range(lanes))


def _cut(b: ll.IRBuilder, vector: ll.Value, width: int) -> list[ll.Value]:
    """A vector as registers of `width` lanes. A short one is repeated to fill one."""
    lanes = lanes_of(vector)
    return [
        values.shuffle(b, vector, vector, (lane % lanes for lane in range(first, first + width)))
        for first in range(0, lanes, width)
    ]


def _permute_512(b: ll.IRBuilder, registers: Sequence[ll.Value], pick: ll.Value) -> ll.Value:
    """One instruction picks from two registers. The next bit of the index picks the pair."""
    name = f"llvm.x86.avx512.vpermi2var.{_PERMUTES[pick.type.element.width // 8]}.512"
    first, *second = (
        values.call(b, name, pick.type, pair[0], pick, pair[-1])
        for pair in (registers[:2], registers[2:])
        if pair
    )
    if not second:
        return first
    upper = b.and_(pick, like(pick, 2 * lanes_of(pick)))
    return b.select(b.icmp_unsigned("!=", upper, like(pick, 0)), *second, first)


def _permute_256(b: ll.IRBuilder, registers: Sequence[ll.Value], pick: ll.Value) -> ll.Value:
    words, kind = ll.VectorType(I32, 8), pick.type
    if kind.element == I64:  # entry i is the words 2i and 2i + 1
        low = b.shl(b.and_(pick, like(pick, 3)), like(pick, 1))
        pick = b.or_(b.or_(low, b.shl(low, like(low, 32))), like(low, 1 << 32))
    operands = b.bitcast(registers[0], words), b.bitcast(pick, words)
    return b.bitcast(values.call(b, "llvm.x86.avx2.permd", words, *operands), kind)


def _shuffle_bytes(b: ll.IRBuilder, registers: Sequence[ll.Value], pick: ll.Value) -> ll.Value:
    """One instruction picks from 16 bytes, or gives 0 if the index has its top bit set."""
    found = like(pick, 0)
    for number, register in enumerate(registers):
        for half in (0, 16):
            piece = values.shuffle(b, register, register, [*range(half, half + 16)] * 2)
            within = b.xor(pick, like(pick, 32 * number + half))
            within = values.intrinsic(b, "uadd.sat", within, like(pick, 128 - 16))
            found = b.or_(found, values.call(b, "llvm.x86.avx2.pshuf.b", pick.type, piece, within))
    return found


def load_each(b: ll.IRBuilder, base: ll.Value, index: ll.Value, itemsize: int) -> ll.Value:
    """The entries of a line at these unsigned indices, by a load for each lane.

    Moving a lane to an integer register costs more than its load, so they go a word at a time.
    """
    bits, entry = index.type.element.width, ll.IntType(8 * itemsize)
    words = b.bitcast(index, ll.VectorType(I64, lanes_of(index) * bits // 64))
    entries = []
    for number in range(words.type.count):
        word = values.freeze(b, b.extract_element(words, I32(number)))
        for shift in range(0, 64, bits):
            position = b.and_(b.lshr(word, I64(shift)), I64((1 << bits) - 1))
            entries.append(b.load(b.gep(base, [position], source_etype=entry), typ=entry, align=1))
    return values.gathered(b, entries)


def gather(b: ll.IRBuilder, base: ll.Value, offsets: ll.Value, itemsize: int) -> ll.Value:
    """The integers of `itemsize` bytes at these byte offsets from the address `base`.

    LLVM uses the processor's gather where that is fast, and otherwise loads lane by lane. Nothing
    gathers bytes, so each is cut out of its aligned word, which lies in the same page.
    """
    lanes = lanes_of(offsets)
    kind = ll.VectorType(ll.IntType(8 * itemsize), lanes)
    if itemsize < 4:
        excess = b.and_(b.ptrtoint(base, I64), I64(3))
        offsets = b.add(offsets, values.splat(b, b.trunc(excess, offsets.type.element), lanes))
        aligned = values.offset(b, base, b.neg(excess))
        words = gather(b, aligned, b.and_(offsets, like(offsets, -4)), 4)
        within = b.and_(b.trunc(offsets, words.type), like(words, 3))
        return b.trunc(b.lshr(words, b.shl(within, like(words, 3))), kind)
    addresses = b.gep(base, [offsets], source_etype=I8)
    addresses.type = ll.VectorType(POINTER, lanes)  # llvmlite knows no vector indices
    every, name = values.constant(ll.VectorType(I1, lanes), 1), values.suffix(kind)
    arguments = addresses, I32(4), every, ll.Constant(kind, ll.Undefined)
    return values.call(b, f"llvm.masked.gather.{name}.v{lanes}p0", kind, *arguments)
