"""The state of one translation: a builder that has limits, and what it has learnt so far."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from gpu_vectorize._ir import OPCODES, Block, Builder, Failure, Op, Value, boolean
from gpu_vectorize._ir.types import Declared
from gpu_vectorize._python.control.facts import Facts
from gpu_vectorize._python.control.guards import Guards
from gpu_vectorize._python.control.hazards import Hazards
from gpu_vectorize._python.errors import LayoutNeeded
from gpu_vectorize._python.source import FLATTEN, TOO_DEEP
from gpu_vectorize._python.ufuncs import NUMPY_RULES, TypeRules, Unsupported

if TYPE_CHECKING:
    from gpu_vectorize._python.control.buffers import Buffer

# Passes recurse over blocks, and add a few levels of their own.
MAX_DEPTH = 64
# In syntax nodes visited and simple instructions emitted, with calls inlined.
MAX_WORK = 100_000

# A condition, which may be known already.
Flag: TypeAlias = bool | Value


class Unreachable(Exception):
    """The code being translated always raises at run time, so nothing follows it."""


class Context(Builder):
    """One attempt at a translation. `facts` outlive it."""

    def __init__(self, name: str, facts: Facts, *, fastmath: bool = False) -> None:
        super().__init__(name, fastmath=fastmath)
        self.facts = facts
        self.rules = NUMPY_RULES  # those of the function in progress
        self.hazards = Hazards()
        self.guards = Guards()
        self.buffers: list[Buffer] = []
        self.definitions: dict[Value, Op] = {}
        self.ceilings: dict[Value, Sequence[Value]] = {}  # a key is at most the greatest of these
        self.adopted: dict[int, tuple[Any, Any]] = {}
        self.loop_forms: dict[Hashable, dict[str, Any]] = {}
        self.active: list[tuple[Hashable, int]] = []  # the calls in progress, with their depths
        self.site: tuple[Hashable, ...] = ()
        self.line = ""  # the file and line of the statement in progress
        self.narrowings = 0  # how often a Python int has taken a type that it may not fit
        self.draws = 0  # how many random draws have been translated
        self.knows_layouts = True  # of all the arguments
        self.has_chosen_order = False  # whether only the run knows the order of some array's axes
        self.depth = 0  # of the blocks around the code in progress
        self._work = 0

    @property
    def arguments(self) -> list[Value]:
        """The parameters of the kernel."""
        return self._kernel.arguments

    @property
    def counter_name(self) -> str:
        """The name for a loop's counter, by which `inspect` tells the user of its line."""
        return f"line{self.line.rpartition(':')[2]}"

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            reason = f"this function is too large: over {MAX_WORK:,} steps with its calls inlined"
            raise Unsupported(reason, "Use loops for repeated code, or split the function.")

    def require_layouts(self) -> None:
        """Call this before a layout decides anything but another layout."""
        if not self.knows_layouts:
            raise LayoutNeeded

    def emit(
        self,
        opcode: str,
        operands: Iterable[Value],
        types: Iterable[Declared],
        attribute: Any = None,
        blocks: Iterable[Block] = (),
    ) -> tuple[Value, ...]:
        self.spend(OPCODES[opcode].cost)
        results = super().emit(opcode, operands, types, attribute, blocks)
        if len(results) == 1:
            self.definitions[results[0]] = self._block.ops[-1]
        return results

    def append(self, op: Op) -> None:
        self.spend(len(op.results))
        super().append(op)

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        if self.depth == MAX_DEPTH:
            raise Unsupported(TOO_DEEP, FLATTEN)
        self.depth += 1
        try:
            with super().inside(block):
                yield block
        finally:
            self.depth -= 1

    @contextmanager
    def probe(self) -> Iterator[Block]:
        """Translate some code only to learn its types."""
        try:
            with self.inside(Block()) as block:
                yield block
        except Unreachable:
            raise Unsupported("this reads from an array that is always empty") from None

    @contextmanager
    def within(self, step: Hashable) -> Iterator[None]:
        """Extend the site by a call, or by one iteration of an unrolled loop."""
        outer, self.site = self.site, (*self.site, step)
        try:
            yield
        finally:
            self.site = outer

    @contextmanager
    def using(self, rules: TypeRules, *, fastmath: bool = False) -> Iterator[None]:
        """Translate a function that has type rules of its own, and may allow `fastmath`."""
        outer = self.rules, self.fastmath
        self.rules, self.fastmath = rules, self.fastmath or fastmath
        try:
            yield
        finally:
            self.rules, self.fastmath = outer

    def fail(self, exception: type[Exception], message: str) -> NoReturn:
        """Make the call raise if it gets here."""
        self.check(self.const(False, boolean), exception, message)
        raise Unreachable

    def failure(self, exception: type[Exception], message: str) -> Failure:
        return Failure(exception, f"{message} ({self.line})")

    def require(self, flag: Flag, exception: type[Exception], message: str) -> None:
        """Make the call raise, and name the line, if it gets here and the flag is false."""
        super().require(flag, exception, message)
        if flag is False:
            raise Unreachable

    def value(self, flag: Flag) -> Value:
        return flag if isinstance(flag, Value) else self.const(flag, boolean)

    def negate(self, flag: Flag) -> Flag:
        if not isinstance(flag, Value):
            return not flag
        op = self.definitions.get(flag)
        return op.operands[0] if op and op.opcode == "not" else ~flag

    def both(self, a: Flag, b: Flag) -> Flag:
        if not isinstance(a, Value):
            return b if a else False
        return a & b if isinstance(b, Value) else a if b else False

    def either(self, *flags: Flag) -> Flag:
        if any(flag is True for flag in flags):
            return True
        result: Flag = False
        for flag in flags:
            if isinstance(flag, Value):
                result = result | flag if isinstance(result, Value) else flag
        return result
