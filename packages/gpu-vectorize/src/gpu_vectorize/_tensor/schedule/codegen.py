"""From a nest to kernel IR, and from there to machine code, once for each distinct kernel.

A kernel depends on the nest's structure and types alone. Shapes and strides reach it as data.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from gpu_vectorize._ir import (
    Builder,
    Combiner,
    Declared,
    IndexType,
    Kernel,
    PointerType,
    Value,
    format_kernel,
    inline,
)
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._tensor.ir.launches import CodeCache, CompiledKernel, Target, no_cache
from gpu_vectorize._tensor.ir.nodes import (
    Address,
    Concat,
    Element,
    Iota,
    Map,
    Node,
    Reduction,
    Scan,
)
from gpu_vectorize._tensor.ir.sizes import Ints
from gpu_vectorize._tensor.schedule.nests import Nest

_MOST_NAMES = 6


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """A compiled kernel. `ops` names the front end's operations that it stands for, in order."""

    code: Kernel
    ops: tuple[str, ...]
    compiled: CompiledKernel


class _Apply(NamedTuple):
    kernel: Kernel
    operands: Ints


class _Reduction(NamedTuple):
    opcode: str
    combiner: Combiner
    part: int
    operands: Ints


# A parameter, or an operation on earlier terms, which are given by their positions.
_Term: TypeAlias = Declared | _Apply | _Reduction


class Compiler:
    """Compiles for one target. Plans share the kernels that they have in common."""

    def __init__(self, target: Target, cache: CodeCache = no_cache) -> None:
        self.target, self._cache = target, cache
        # A kernel is entered under its terms, which are quick to compare, and under its text.
        self._kernels: WeakValueDictionary[Hashable, FusedKernel] = WeakValueDictionary()

    def nest_kernel(self, nest: Nest) -> tuple[FusedKernel, list[Element]]:
        """The kernel whose results are the nest's stores, and the elements that it takes."""
        terms: list[_Term] = []
        loads: list[Element] = []
        positions: dict[Element, int] = {}

        def visit(element: Element) -> int:
            if element not in positions:
                node = element.node
                if element not in nest.body or node is nest.tiled:
                    loads.append(element)
                    terms.append(_parameter(node))
                elif isinstance(node, Concat):
                    return visit(*nest.body[element])
                else:
                    operands = tuple(map(visit, nest.body[element]))
                    terms.append(_operation(node, operands))
                positions[element] = len(terms) - 1
            return positions[element]

        results = tuple(map(visit, nest.stores))
        names = op_names(element.node for element in nest.body)
        key = tuple(terms), results, names
        if (kernel := self._kernels.get(key)) is None:
            code = _lowered(terms, results, "_".join(list(dict.fromkeys(names))[:_MOST_NAMES]))
            kernel = self._kernels[key] = self.kernel(code, names)
        return kernel, loads

    def kernel(self, code: Kernel, names: tuple[str, ...]) -> FusedKernel:
        text = format_kernel(code)
        if (kernel := self._kernels.get(text)) is None:
            compiled = self.target.compile(code, self._cache)
            kernel = self._kernels[text] = FusedKernel(code, names, compiled)
        return kernel


def op_names(nodes: Iterable[Node]) -> tuple[str, ...]:
    origins = {node.origin for node in nodes if node.origin and node.origin.name}
    return tuple(origin.name for origin in sorted(origins, key=attrgetter("serial")))


def _parameter(node: Node) -> Declared:
    if isinstance(node, Iota):
        return IndexType(node.type)
    return PointerType(node.type) if isinstance(node, Address) else node.type


def _operation(node: Node, operands: Ints) -> _Term:
    if isinstance(node, Map):
        return _Apply(node.kernel, operands)
    assert isinstance(node, Reduction)
    return _Reduction(
        "scan" if isinstance(node, Scan) else "reduce", node.combiner, node.part, operands
    )


def _lowered(terms: Sequence[_Term], results: Ints, name: str) -> Kernel:
    builder = Builder(name or "copy")
    values: list[Value] = []
    for term in terms:
        match term:
            case _Apply(kernel, operands):
                values += inline(builder, kernel, [values[n] for n in operands])
            case _Reduction(opcode, combiner, part, operands):
                states = [values[n] for n in operands]
                values.append(builder.emit(opcode, states, combiner.types, combiner)[part])
            case _:
                values.append(builder.parameter(term))
    return simplify(builder.finish(values[n] for n in results))
