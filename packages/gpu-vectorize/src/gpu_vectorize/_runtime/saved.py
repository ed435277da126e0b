"""Plans as bytes, for another process that has the same compiler and the same target.

They hold kernel IR and no machine code, which is compiled again or found in the disk cache.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from gpu_vectorize._ir import Combiner, Kernel, combiner
from gpu_vectorize._tensor.ir.nodes import Node, Origin
from gpu_vectorize._tensor.ir.sizes import SizeClass
from gpu_vectorize._tensor.schedule.codegen import Compiler
from gpu_vectorize._tensor.schedule.plan import Plan
from gpu_vectorize._tensor.schedule.work import Work

_SHARED_COMBINERS = ("add", "mul", "minimum", "maximum")


class SavedPlan(NamedTuple):
    """The plan for a class of sizes. `choices` has the number of each command's kernel."""

    key: Hashable
    sizes: SizeClass
    interface: Any
    bare: Plan
    kernels: Sequence[tuple[Kernel, tuple[str, ...]]]
    choices: Sequence[int | None]

    @classmethod
    def of(cls, key: Hashable, sizes: SizeClass, plan: Plan, interface: Any) -> SavedPlan:
        numbers: dict[object, int] = {x.compiled: n for n, x in enumerate(plan.kernels)}
        choices = [None if x.kernel is None else numbers[x.kernel] for x in plan.commands]
        bare = plan._replace(commands=[x._replace(kernel=None) for x in plan.commands], kernels=[])
        return cls(key, sizes, interface, bare, [(x.code, x.ops) for x in plan.kernels], choices)

    def plan(self, compiler: Compiler) -> Plan:
        kernels = [compiler.kernel(code, ops) for code, ops in self.kernels]
        commands = [
            command if number is None else command._replace(kernel=kernels[number].compiled)
            for command, number in zip(self.bare.commands, self.choices, strict=True)
        ]
        return self.bare._replace(commands=commands, kernels=kernels)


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
