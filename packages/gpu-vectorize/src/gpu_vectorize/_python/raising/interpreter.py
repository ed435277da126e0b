"""Running a kernel on symbols."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from gpu_vectorize._ir import (
    ANY_ORDER,
    BRIEF,
    FAST,
    LIKE_FLOAT32,
    Block,
    Builder,
    Copier,
    Failure,
    Kernel,
    Op,
    Type,
    Value,
    boolean,
    combiner,
    f32,
    i64,
    u8,
)
from gpu_vectorize._ir.evaluation import evaluate_integers
from gpu_vectorize._passes.extents import counted
from gpu_vectorize._python.raising.arrays import Contents
from gpu_vectorize._python.raising.symbols import (
    Affine,
    Expression,
    Loop,
    NotRaisable,
    Running,
    Symbol,
    apply,
    constant,
    ndim_of,
    tensor_of,
)
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.sizes import Ints
from gpu_vectorize._tensor.ir.tensor import Tensor
from graph_protocol import captures

# The scheduler and LLVM take time for each. Unrolled code that has more is better off in lanes.
_MOST_STORES = 32
_LARGEST_INDEX = 1 << 60
_ON_BOOLS = {"or": "maximum", "and": "minimum"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Raised(NamedTuple):
    """The tensor of each wanted operand, one that makes the checks, and the greatest trip count."""

    tensors: list[Tensor]
    checks: Tensor | None
    longest_loop: int


def raise_kernel(
    kernel: Kernel,
    outer: Ints,
    given: Sequence[Tensor],
    shapes: Mapping[int, Ints],
    undefined: Container[int],
    wanted: Sequence[int],
) -> Raised:
    """Raise a launch over the shape `outer`. `NotRaisable` says why that cannot be done.

    Operands go by their positions. The first are `given`, broadcast to `outer` and with their own
    axes after those. The other parameters are arrays of these `shapes`, which the kernel fills.
    """
    if any(x.type.kind == "complex" for x in kernel.operands):
        raise NotRaisable("it has complex numbers")
    run, count = _Interpreter(kernel, outer), len(outer)
    for position, parameter in enumerate(kernel.arguments):
        x = given[position] if position < len(given) else None
        if x and not parameter.has_core:
            run.symbols[parameter] = x
            continue
        shape = x.shape[count:] if x else shapes[position]
        array = Contents(parameter.type, outer, shape, is_undefined=position in undefined)
        run.arrays[parameter] = array
        if x:
            array.write(array.box, x)
    results = run.block(kernel)
    tensors = []
    for position in wanted:
        if position < len(kernel.arguments):
            array = run.arrays[kernel.arguments[position]]
            tensors.append(array.read(array.box))
        else:
            result = results[position - len(kernel.arguments)]
            tensors.append(tensor_of(result, count).expand(outer))
    checks = tensor_of(_checked(run.checks), count) if run.checks else None
    return Raised(tensors, checks, run.longest_loop)


class _Interpreter:
    def __init__(self, kernel: Kernel, outer: Ints) -> None:
        self.symbols: dict[Value, Symbol] = {}
        self.arrays: dict[Value, Contents] = {}
        self.longest_loop = 0
        self.checks: list[tuple[Failure, Symbol]] = []
        self._outer, self._captures = outer, captures(kernel)
        self._loops: list[Loop] = []
        self._predicate: Symbol = True  # where the branches around the op at hand are taken
        self._accesses: list[tuple[Value, Sequence[Affine], bool]] = []  # and whether it stores

    @property
    def _ndim(self) -> int:
        return len(self._outer) + len(self._loops)

    def block(self, block: Block) -> list[Symbol]:
        for op in block.ops:
            self.symbols.update(zip(op.results, self._op(op), strict=True))
        return [self.symbols[value] for value in block.results]

    def _op(self, op: Op) -> Sequence[Symbol]:
        if op.opcode == "dim":
            return [self.arrays[op.operands[0]].shape[op.attribute]]
        if op.opcode in ("load", "store"):
            return self._access(op)
        operands = [self.symbols[value] for value in op.operands]
        if op.opcode == "check":
            return self._check(op.attribute, operands[0])
        if op.opcode == "if" and isinstance(operands[0], bool):
            return self.block(op.blocks[0 if operands[0] else 1])
        if op.blocks and not self._is_arithmetic(op):
            return self._branch(op, operands[0]) if op.opcode == "if" else self._loop(op, operands)
        if not op.blocks and (decided := _decide(op, operands)) is not None:
            return [decided]
        if op.opcode == "select":
            return [_select(op.result.type, *operands)]
        if any(isinstance(x, Running) for x in operands) and not op.blocks:
            return [_combine(op.opcode, op.attribute, op.result.type, *operands)]
        return self._expressions(op)

    def _check(self, failure: Failure, holds: Symbol) -> list[Symbol]:
        """A check is put off to the end. What it guards can do no harm, as indices are proved."""
        if holds is True:
            return []
        if self._predicate is not True:
            holds = apply("or", boolean, holds, apply("not", boolean, self._predicate))

        if ndim_of(holds) > len(self._outer):
            raise NotRaisable("a check may fail on some iteration of a loop")
        self.checks.append((failure, holds))
        return []

    def _captured(self, op: Op) -> list[Value]:
        inner = (value for block in op.blocks for value in self._captures[block])
        return list(dict.fromkeys([*op.operands, *inner]))

    def _is_arithmetic(self, op: Op) -> bool:
        """Whether a branch or a loop can stand in a map's kernel as it is."""
        inner = [op, *(each for block in op.blocks for each in block.walk())]
        may_hang = any(x.opcode == "while" and x.attribute != BRIEF for x in inner)
        return not (
            (may_hang and (self._predicate is not True or self.checks))
            or any(x.opcode == "check" for x in inner)
            or any(x.has_core or isinstance(self.symbols[x], Running) for x in self._captured(op))
        )

    def _expressions(self, op: Op) -> list[Symbol]:
        sources = self._captured(op) if op.blocks else op.operands

        def emit(number: int, builder: Builder, *values: Value) -> Value:
            copier = Copier(builder)
            copier.copies.update(zip(sources, values, strict=True))
            return copier.op(op, [copier.copies[x] for x in op.operands])[number]

        operands = [
            self.symbols[x] if x.constant is None else constant(x.constant, x.type) for x in sources
        ]
        return [
            Expression(result.type, functools.partial(emit, number), operands, op.opcode)
            for number, result in enumerate(op.results)
        ]

    def _access(self, op: Op) -> list[Symbol]:
        parameter, is_store = op.operands[0], op.opcode == "store"
        array, indices = self.arrays[parameter], []
        for value in op.operands[1 : 1 + len(array.shape)]:
            if not isinstance(index := self.symbols[value], int | Affine):
                raise NotRaisable("an index depends on the data")
            indices.append(_affine(index))
        self._accesses.append((parameter, indices, is_store))
        if not is_store:
            return [array.load(indices)]
        if sum(access[2] for access in self._accesses) > _MOST_STORES:
            raise NotRaisable("there are too many stores")
        x = self.symbols[op.operands[-1]]
        if self._predicate is not True:
            x = apply("select", array.type, self._predicate, x, array.load(indices))
        array.store(indices, self._loops, tensor_of(x, self._ndim))
        return []

    def _branch(self, op: Op, condition: Symbol) -> list[Symbol]:
        """Both sides run. A store keeps the old value where its side is not taken."""
        sides = []
        for block, taken in zip(
            op.blocks, (condition, apply("not", boolean, condition)), strict=True
        ):
            with self._where(taken):
                sides.append(self.block(block))
        return [
            _select(x.type, condition, *pair) for x, *pair in zip(op.results, *sides, strict=True)
        ]

    @contextmanager
    def _where(self, taken: Symbol) -> Iterator[None]:
        outer = self._predicate
        self._predicate = taken if outer is True else apply("and", boolean, outer, taken)
        yield
        self._predicate = outer

    def _loop(self, op: Op, state: list[Symbol]) -> list[Symbol]:
        form, body = counted(op), op.blocks[1]
        if form is None:
            raise NotRaisable("a loop is not counted")
        start, stop = state[form.slot], self.symbols.get(form.bound, form.bound.constant)
        if not (isinstance(start, int) and isinstance(stop, int)) or stop - start > _LARGEST_INDEX:
            raise NotRaisable("the shapes do not decide how long a loop is")
        if stop <= start:
            return state
        loop, first_access = Loop(stop - start, self._ndim), len(self._accesses)
        self.longest_loop = max(self.longest_loop, loop.size)
        self.symbols.update((slot, Running(slot)) for slot in body.arguments)
        self.symbols[body.arguments[form.slot]] = Affine(start, ((loop, 1),))
        self._loops.append(loop)
        ends = self.block(body)
        _require_independent_iterations(loop, self._accesses[first_access:])
        results = [
            stop if number == form.slot else self._reduced(slot, first, end)
            for number, (slot, first, end) in enumerate(
                zip(body.arguments, state, ends, strict=True)
            )
        ]
        self._loops.pop()
        return results

    def _reduced(self, slot: Value, first: Symbol, end: Symbol) -> Symbol:
        """A slot's value after the innermost loop, from its value after one iteration."""
        if not isinstance(end, Running) or end.slot is not slot:
            raise NotRaisable("a value goes from iteration to iteration, and is no reduction")
        if not end.terms:
            return first
        type_, opcode, terms = slot.type, _ON_BOOLS.get(end.opcode, end.opcode), end.terms
        narrowed = [_as_float32(term) for term in terms]
        if end.attribute == LIKE_FLOAT32 and None not in narrowed:
            type_, terms = f32, tuple(term for term in narrowed if term is not None)
        term = functools.reduce(functools.partial(apply, end.opcode, type_), terms)
        if type_ == boolean:
            type_, term = u8, apply("cast", u8, term)
        x, loop = tensor_of(term, self._ndim), self._loops[-1]
        x = x.expand((*x.shape[:-1], loop.size))
        total: Symbol = ops.reduce(combiner(opcode, type_), [x], [loop.axis])[0].squeeze(loop.axis)
        if type_ != slot.type:
            total = apply("cast", slot.type, total)
        if isinstance(first, Running):
            return _combine(end.opcode, end.attribute, slot.type, first, total)
        return apply(end.opcode, slot.type, first, total)


def _checked(checks: Sequence[tuple[Failure, Symbol]]) -> Expression:
    """A value that is computed by making the checks, in order."""

    def emit(builder: Builder, *conditions: Value) -> Value:
        for (failure, _), holds in zip(checks, conditions, strict=True):
            builder.check(holds, failure.exception, failure.message)
        return conditions[0]

    return Expression(boolean, emit, [holds for _, holds in checks])


def _affine(x: int | Affine) -> Affine:
    return Affine(x) if isinstance(x, int) else x


def _decide(op: Op, operands: Sequence[Symbol]) -> Symbol | None:
    """The op's result, if the shapes and the ranges of the loops settle it or keep it affine."""
    if op.opcode == "select" and isinstance(operands[0], bool):
        return operands[1 if operands[0] else 2]
    numbers = [x for x in operands if isinstance(x, int)]
    if len(numbers) == len(operands) and op.results[0].type in (i64, boolean):
        number = evaluate_integers(op, numbers)
        return bool(number) if number is not None and op.result.type == boolean else number
    if op.opcode in _ON_BOOLS and op.result.type == boolean and len(numbers) == 1:
        (other,) = (x for x in operands if not isinstance(x, int))
        return other if numbers[0] == (op.opcode == "and") else numbers[0]
    forms = [_affine(x) for x in operands if isinstance(x, int | Affine)]
    if len(forms) < len(operands) or not operands or op.operands[0].type != i64:
        return None
    result = _decide_affine(op, numbers, *forms)
    if isinstance(result, Affine) and max(-result.span.start, result.span.stop) > _LARGEST_INDEX:
        return None
    return result.start if isinstance(result, Affine) and not result.steps else result


def _decide_affine(op: Op, numbers: list[int], a: Affine, *rest: Affine) -> Affine | bool | None:
    if not rest:
        return a * -1 if op.opcode == "neg" else None
    b = rest[0]
    if op.opcode in ("add", "sub"):
        return a + b * (1 if op.opcode == "add" else -1)
    if op.opcode == "mul" and numbers:
        return (a if a.steps else b) * numbers[0]
    gap = (a + b * -1).span
    least, most = gap.start, gap.stop - 1
    if op.opcode in ("minimum", "maximum") and (least >= 0 or most <= 0):
        return a if (most <= 0) == (op.opcode == "minimum") else b
    if op.opcode in _COMPARISONS:
        samples = least, most, min(max(0, least), most)
        answers = {bool(evaluate_integers(op, [difference, 0])) for difference in samples}
        return answers.pop() if len(answers) == 1 else None
    return None


def _combine(opcode: str, attribute: object, type_: Type, *operands: Symbol) -> Running:
    """An op on a running value. It must be the same at each step, and free to be reordered."""
    running = [x for x in operands if isinstance(x, Running)]
    terms = tuple(x for x in operands if not isinstance(x, Running))
    if type_ == boolean:
        is_free = opcode in _ON_BOOLS
    elif opcode in ("add", "mul"):
        is_free = type_.is_integer or attribute in (FAST, ANY_ORDER, LIKE_FLOAT32)
    else:
        is_free = opcode in ("minimum", "maximum")
    if not is_free or len(running) != 1 or running[0].opcode not in ("", opcode):
        raise NotRaisable("a running value cannot be reduced in another order")
    if running[0].terms and running[0].attribute != attribute:
        attribute = ANY_ORDER
    return Running(running[0].slot, opcode, attribute, running[0].terms + terms)


def _select(type_: Type, condition: Symbol, *sides: Symbol) -> Symbol:
    """Between running values, the terms that only one side has are guarded."""
    then, otherwise = sides
    if not (isinstance(then, Running) and isinstance(otherwise, Running)):
        return apply("select", type_, condition, then, otherwise)
    ahead = then if then.terms else otherwise
    kinds = {(side.opcode, side.attribute) for side in (then, otherwise) if side.terms}
    if then.slot is not otherwise.slot or len(kinds) > 1:
        raise NotRaisable("a branch chooses between two reductions")
    if not kinds:
        return then
    if type_ == boolean:
        nothing = constant(ahead.opcode == "and", boolean)
    else:
        nothing = constant(combiner(ahead.opcode, type_).identity[0], type_)
    shared = 0
    while (
        shared < min(map(len, (then.terms, otherwise.terms)))
        and then.terms[shared] is otherwise.terms[shared]
    ):
        shared += 1
    guarded = [apply("select", type_, condition, x, nothing) for x in then.terms[shared:]]
    guarded += [apply("select", type_, condition, nothing, x) for x in otherwise.terms[shared:]]
    return replace(ahead, terms=(*then.terms[:shared], *guarded))


def _as_float32(term: Symbol) -> Symbol | None:
    """A term without its conversion to float64, if it is a float32."""
    if isinstance(term, Expression) and term.opcode == "cast":
        (x,) = term.operands
        return x if isinstance(x, Tensor | Expression) and x.type == f32 else None
    return None


def _require_independent_iterations(
    loop: Loop, accesses: Sequence[tuple[Value, Sequence[Affine], bool]]
) -> None:
    """Each iteration must touch only its own slice, along some axis, of an array that changes."""
    touched: defaultdict[Value, list[Sequence[Affine]]] = defaultdict(list)
    for array, indices, _ in accesses:
        touched[array].append(indices)
    for array in {array for array, _, is_store in accesses if is_store}:
        axes = (set(indices) for indices in zip(*touched[array], strict=True))
        if not any(len(axis) == 1 and [*dict(axis.pop().steps)] == [loop] for axis in axes):
            raise NotRaisable("an iteration of a loop may read what another wrote")
