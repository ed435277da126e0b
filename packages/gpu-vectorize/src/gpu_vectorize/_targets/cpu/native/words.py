"""A small notation for the native code around kernels, in which everything is a 64-bit word.

The loops, the thread pool and the call from Python must be machine code, and there is no C
compiler to ask. This lets them read like C all the same.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from llvmlite import ir as ll

from gpu_vectorize._targets.llvm.values import I8, I32, I64, POINTER, call

Int: TypeAlias = "Word | int"

CACHE_LINE = 64


def _raw(number: Int) -> ll.Value:
    return number.value if isinstance(number, Word) else I64(int(number))


def _arithmetic(name: str) -> Callable[[Word, Int], Word]:
    return lambda x, y: Word(x.builder, getattr(x.builder, name)(x.value, _raw(y)))


def _comparison(symbol: str) -> Callable[[Word, Int], ll.Value]:
    return lambda x, y: x.builder.icmp_signed(symbol, x.value, _raw(y))


class Word:
    """An integer or an address. `word[i]` is the i-th word there, and `word(x)` a call."""

    def __init__(self, builder: ll.IRBuilder, value: ll.Value) -> None:
        self.builder = builder
        self.value = value

    __add__, __sub__, __mul__ = _arithmetic("add"), _arithmetic("sub"), _arithmetic("mul")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")
    eq, ne = _comparison("=="), _comparison("!=")

    @property
    def pointer(self) -> ll.Value:
        return self.builder.inttoptr(self.value, POINTER)

    def at(self, index: Int) -> Word:
        """The address of `self[index]`."""
        return self + index * 8 if index else self

    def __getitem__(self, index: Int) -> Word:
        return Word(self.builder, self.builder.load(self.at(index).pointer, typ=I64))

    def __setitem__(self, index: Int, word: Int) -> None:
        self.builder.store(_raw(word), self.at(index).pointer)

    def __call__(self, *arguments: Int) -> Word:
        signature = ll.FunctionType(I64, [I64] * len(arguments))
        function = self.builder.inttoptr(self.value, signature.as_pointer())
        return Word(self.builder, self.builder.call(function, [_raw(x) for x in arguments]))

    def atomic(self, operation: str, operand: Int) -> Word:
        """Update the word at this address with `add`, `xchg` or `umin`, and return the old one."""
        old = self.builder.atomic_rmw(operation, self.pointer, _raw(operand), "acq_rel")
        return Word(self.builder, old)

    def replace(self, expected: Int, new: Int) -> ll.Value:
        """Atomically change the word here if it is `expected`, and say whether it was."""
        outcome = self.builder.cmpxchg(
            self.pointer, _raw(expected), _raw(new), "acq_rel", "acquire"
        )
        return self.builder.extract_value(outcome, 1)

    def peek(self) -> Word:
        """Read the word at this address, which another thread may be writing."""
        return Word(self.builder, self.builder.load_atomic(self.pointer, "acquire", 8, typ=I64))


class Variable:
    """A local variable of any LLVM type."""

    def __init__(self, routine: NativeFunction, initial: ll.Value) -> None:
        self._builder = routine.builder
        self._slot = routine.slot(initial.type)
        self.set(initial)

    def get(self) -> ll.Value:
        return self._builder.load(self._slot)

    def set(self, value: ll.Value) -> None:
        self._builder.store(value, self._slot)


class WordVariable(Variable):
    """A local word, read and assigned through `now`."""

    @property
    def now(self) -> Word:
        return Word(self._builder, self.get())

    @now.setter
    def now(self, word: Int) -> None:
        self.set(_raw(word))


class NativeFunction:
    """A function being written. Given only an arity, it takes words and gives a word."""

    def __init__(self, module: ll.Module, name: str, type_: int | ll.FunctionType) -> None:
        signature = ll.FunctionType(I64, [I64] * type_) if isinstance(type_, int) else type_
        self.function = ll.Function(module, signature, name)
        self._slots = ll.IRBuilder(self.function.append_basic_block("entry"))
        self.builder = ll.IRBuilder(self.function.append_basic_block("start"))
        self._slots.position_before(self._slots.branch(self.builder.block))
        self.arguments = [Word(self.builder, argument) for argument in self.function.args]

    def word(self, number: int) -> Word:
        return Word(self.builder, I64(number))

    def address(self, pointer: ll.Value) -> Word:
        return Word(self.builder, self.builder.ptrtoint(pointer, I64))

    def extern(self, name: str) -> Word:
        """The address of a symbol outside the module, which is filled in when that is loaded."""
        module = self.function.module
        return self.address(module.globals.get(name) or ll.GlobalVariable(module, I8, name))

    def slot(self, type_: ll.Type) -> ll.Value:
        """Stack memory for the whole call."""
        return self._slots.alloca(type_)

    def array(self, words: Int) -> Word:
        """Stack memory, aligned to a cache line. Do not ask for it inside a loop."""
        memory = self.builder.alloca(I64, _raw(words))
        memory.align = 64
        return self.address(memory)

    def variable(self, initial: Int) -> WordVariable:
        return WordVariable(self, _raw(initial))

    def choose(self, condition: ll.Value, x: Int, y: Int) -> Word:
        return Word(self.builder, self.builder.select(condition, _raw(x), _raw(y)))

    def least(self, x: Word, y: Int) -> Word:
        return self.choose(x < y, x, y)

    def greatest(self, x: Word, y: Int) -> Word:
        return self.choose(x > y, x, y)

    def give(self, result: Int = 0) -> None:
        self.builder.ret(_raw(result))

    @contextmanager
    def seldom(self, condition: ll.Value) -> Iterator[None]:
        """An `if` that hardly ever holds. Registers are allocated as if it never did."""
        start = self.builder.block
        with self.builder.if_then(condition):
            start.terminator.set_weights([1, 1 << 20])
            yield

    @contextmanager
    def while_(self, condition: Callable[[], ll.Value]) -> Iterator[None]:
        b = self.builder
        head, body, end = map(b.append_basic_block, ("head", "body", "end"))
        b.branch(head)
        b.position_at_end(head)
        b.cbranch(condition(), body, end)
        b.position_at_end(body)
        yield
        b.branch(head)
        b.position_at_end(end)

    @contextmanager
    def for_(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Word]:
        counter = self.variable(start)
        with self.while_(lambda: counter.now < stop):
            index = counter.now
            yield index
            counter.now = index + step


def define_words(module: ll.Module, name: str, words: Sequence[int]) -> None:
    """Add a constant array to a module's exports."""
    array = ll.GlobalVariable(module, ll.ArrayType(I64, len(words)), name)
    array.global_constant, array.initializer = True, array.value_type(words)


def prefetch(address: Word, *, level: int = 1) -> None:
    """Start to fetch a line into the cache of this level. The address need not be valid."""
    read, keep, data = I32(0), I32(4 - level), I32(1)
    call(address.builder, "llvm.prefetch.p0", ll.VoidType(), address.pointer, read, keep, data)


def keep_for_ever(thing: object) -> None:
    """Never free something that native code points to, even when the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
