"""Plans as bytes, for another process that has the same compiler and the same target.

They hold kernel IR and no machine code, which is compiled again or found in the disk cache.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from gpu_vectorize._ir import Combiner, Kernel, combiner
from gpu_vectorize._tensor.ir.launches import Command, LoopLaunch
from gpu_vectorize._tensor.ir.nodes import Node, Origin
from gpu_vectorize._tensor.ir.sizes import SizeClass
from gpu_vectorize._tensor.schedule.codegen import Compiler
from gpu_vectorize._tensor.schedule.plan import Plan
from gpu_vectorize._tensor.schedule.work import Work

_SHARED_COMBINERS = ("add", "mul", "minimum", "maximum")


class SavedPlan(NamedTuple):
    """The plan for a class of sizes. A command of `bare` has the number of its kernel."""

    key: Hashable
    sizes: SizeClass
    interface: Any
    bare: Plan
    kernels: Sequence[tuple[Kernel, tuple[str, ...]]]

    @classmethod
    def of(cls, key: Hashable, sizes: SizeClass, plan: Plan, interface: Any) -> SavedPlan:
        numbers = {x.compiled: n for n, x in enumerate(plan.kernels)}
        bare = plan._replace(commands=_with_kernels(plan.commands, numbers), kernels=[])
        return cls(key, sizes, interface, bare, [(x.code, x.ops) for x in plan.kernels])

    def plan(self, compiler: Compiler) -> Plan:
        kernels = [compiler.kernel(code, ops) for code, ops in self.kernels]
        commands = _with_kernels(self.bare.commands, {n: x.compiled for n, x in enumerate(kernels)})
        return self.bare._replace(commands=commands, kernels=kernels)


def _with_kernels(commands: Sequence[Command], replacements: Mapping[Any, Any]) -> list[Command]:
    result = []
    for kernel, layout, operands in commands:
        if isinstance(layout.operation, LoopLaunch):
            body = _with_kernels(layout.operation.body, replacements)
            layout = layout._replace(operation=LoopLaunch(body))
        result.append(Command(None if kernel is None else replacements[kernel], layout, operands))
    return result


def dump_plans(plans: Sequence[SavedPlan]) -> bytes:
    """`pickle.loads` gives them back."""
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(plans)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """It leaves out what refers to the front end's own graph."""

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, Work):
            return Work, tuple(x._replace(sources=frozenset(), stored=frozenset()))
        if isinstance(x, Origin):
            return Origin, (x.name,)
        if isinstance(x, Node):
            return _node, (type(x), vars(x))
        if isinstance(x, Combiner) and _is_shared(x):
            return combiner, (x.name, x.types[0])
        return NotImplemented


def _node(kind: type[Node], attributes: dict[str, Any]) -> Node:
    """The copy has a serial number of this process, which follows those of its operands."""
    node = object.__new__(kind)
    vars(node).update(attributes)
    return node.with_operands(node.operands)


def _is_shared(x: Combiner) -> bool:
    """Code generators know these by their identity."""
    return x.name in _SHARED_COMBINERS and x is combiner(x.name, x.types[0])
