"""The exports of one module: finding the one for a call, and deciding whether to make another."""

from __future__ import annotations

import copy
import itertools
import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from graph_protocol._support import collector_paused, progress
from irloom._torch.aten import Unsupported
from irloom._torch.capture.attempts import Exporter, Failure
from irloom._torch.capture.budget import Budget, Miss
from irloom._torch.capture.export import Export, Refusal, Scope
from irloom._torch.capture.graph import obstacle
from irloom._torch.capture.record import Record
from irloom._torch.capture.shapes import Dynamism, History
from irloom._torch.capture.state.guard import Difference
from irloom._torch.capture.state.patterns import has_value, signature
from irloom._torch.capture.structure import Flattener
from irloom._torch.capture.tracing import isolation
from irloom._torch.capture.tracing.trace import Call, run_forward
from irloom._torch.private import function_modes
from irloom._torch.regions.calling.guards import unwrapped

_log = logging.getLogger("irloom")

# How many exports a cause gets before `Budget` slows it down.
_FOR_INPUTS, _FOR_A_VALUE = 32, 8
# A trace that gives no graph counts as this many exports.
_COST_OF_REFUSAL = 4
_MOST_REFUSALS = 64
_HOOKS = "a hook was added or removed"


class _Unfused(NamedTuple):
    """A call that must run unfused. `failure` is there if its export has just raised an error."""

    reason: str
    miss: Miss | None = None
    failure: Failure | None = None


class Programs(NamedTuple):
    """What a saved model keeps of a cache."""

    exports: list[Export]
    history: History


class ExportCache:
    """It holds no reference to its module, which each call passes in."""

    def __init__(self, record: Record) -> None:
        self.record = record
        # Lists are replaced and never changed, since other threads may be going through them.
        self._exports: list[Export] = []  # the newest first
        self._recent: list[Export] = []  # the last that were used, which are tried first
        self._refusals: list[Refusal] = []
        self._exporter, self._history, self._budget = Exporter(), History(), Budget()
        self._failed_before: set[str] = set()
        self._last_refusal: dict[str, str] = {}  # the reason, by the cause of the miss

    def __deepcopy__(self, memo: dict[int, Any]) -> ExportCache:
        clone = ExportCache(copy.deepcopy(self.record, memo))
        clone._exports, clone._history = copy.deepcopy((self._exports, self._history), memo)
        return clone

    def programs(self) -> Programs:
        """Each graph is fused first, which leaves it no fake tensors that matter."""
        exports = self._exports
        for export in exports:
            export.graph.fuse()
        return Programs(exports, self._history)

    def restore(self, programs: Programs) -> None:
        self._exports, self._history = programs

    def call(
        self, module: Any, override: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            found = self._find(module, override, (args, kwargs))
            outcome = found or self._miss(module, override, (args, kwargs))
        except Unsupported as reason:
            outcome = _Unfused(str(reason))
        if not isinstance(outcome, _Unfused):
            return outcome[0].run(*outcome[1:])
        # A bad request ends here, with the module's own error.
        result = run_forward(module, override, args, kwargs)
        if outcome.miss and outcome.failure:
            self._confirm(outcome.miss, outcome.failure)
        self.record.note(outcome.reason)
        return result

    def prepare(self, call: Call, given: Dynamism | None) -> Failure | None:
        """Export the example call."""
        miss = Miss("it is being fused", None, _FOR_INPUTS)
        attempts = [given] if given else self._history.attempts(call.flat, {})
        with isolation.turn_to_export(), torch.no_grad():
            return self._export(call, miss, attempts)

    def _find(self, module: Any, override: Any, arguments: Any) -> tuple[Any, ...] | None:
        """An export, and the arguments of its `run`."""
        recent = self._recent
        for export in itertools.chain(recent, (x for x in self._exports if x not in recent)):
            flat = export.match(arguments)
            if flat and (admitted := export.admit(module, override, flat[0])):
                if not recent or export is not recent[0]:
                    self._recent = [export, *(x for x in recent if x is not export)]
                return export, *admitted, flat[1]
        return None

    def _miss(self, module: Any, override: Any, arguments: Any) -> tuple[Any, ...] | _Unfused:
        flat = Flattener()
        call = Call(module, override, flat.flatten(arguments), flat)
        weights = unwrapped([*module.parameters(), *module.buffers()])
        if reason := obstacle([*flat.leaves, *weights]) or self._refusal(call):
            return _Unfused(reason)
        if not all(hasattr(mode, "device") for mode in function_modes()):
            return _Unfused("a torch function mode is active")
        miss, attributes = self._diagnose(call)
        if not self._budget.allows(miss):
            default = f"{miss.cause} too often to export the module each time"
            return _Unfused(self._last_refusal.get(miss.cause, default))
        with isolation.turn_to_export():
            # Another thread may have dealt with such a call while this one waited.
            if found := self._find(module, override, arguments):
                return found
            if reason := self._refusal(call):
                return _Unfused(reason)
            if failure := self._export(call, miss, self._history.attempts(flat, attributes)):
                return _Unfused(failure.refusal.reason, miss, failure)
        found = self._find(module, override, arguments)
        return found or _Unfused("the module changed while it was exported")

    def _refusal(self, call: Call) -> str | None:
        reasons = (each.reason for each in self._refusals if each.covers(call))
        return isolation.refusal() or next(reasons, None)

    def _export(self, call: Call, miss: Miss, attempts: Sequence[Dynamism]) -> Failure | None:
        name, start = type(call.module).__name__, time.perf_counter()
        _log.info("Exporting %s: %s", name, miss.cause)
        with progress(f"Exporting {name}"), collector_paused():
            outcome = self._exporter.export(call, attempts)
        if isinstance(outcome, Failure):
            if miss.cause == _HOOKS:
                outcome.refusal.reason = outcome.wide.reason = (
                    f"{_HOOKS}, and {outcome.wide.reason}"
                )
            _log.info("%s was not exported: %s", name, outcome.refusal.reason)
            self._refuse(outcome.refusal)
            return outcome
        export, dynamism = outcome
        export.capture(self.record.fuser, self.record.freeze)
        self.record.latest = export.graph
        self._exports = [export, *self._exports]
        self._recent = [export, *self._recent]
        self._history.note(call.flat)
        self._history.fix(call.flat, attempts[0], dynamism)
        self._budget.spend(miss)
        self._last_refusal.pop(miss.cause, None)
        _log.info("Exported %s in %.1f s", name, time.perf_counter() - start)
        return None

    def _refuse(self, refusal: Refusal | None, replaced: Refusal | None = None) -> None:
        others = [each for each in self._refusals if each is not replaced]
        self._refusals = ([refusal, *others] if refusal else others)[:_MOST_REFUSALS]

    def _confirm(self, miss: Miss, failure: Failure) -> None:
        """The module has taken a call that could not be exported, so it was no bad request."""
        reason = failure.refusal.reason
        # An error that may have been an accident gets a second try.
        is_certain = failure.refusal is failure.wide or reason in self._failed_before
        self._refuse(failure.wide if is_certain else None, failure.refusal)
        self._failed_before.add(reason)
        self._budget.spend(miss, _COST_OF_REFUSAL if is_certain else 0)
        self._last_refusal[miss.cause] = reason

    def _diagnose(self, call: Call) -> tuple[Miss, dict[str, int | float]]:
        """Why no export fits a call, and the values of the attributes that should be inputs."""
        known: list[Scope] = [*self._recent, *self._exports, *self._refusals]
        alike = [each for each in dict.fromkeys(known) if each.skeleton == call.skeleton]
        current = [each for each in alike if each.state.check(call.module, call.override)]
        attributes: dict[str, int | float] = {}
        differences: list[Difference] = []
        if nearest := (current or alike or known)[:1]:
            binding = nearest[0].state.compare(call.module, call.override)
            differences = binding.differences
            attributes = binding.varying_numbers()

        leaves = call.flat.leaves
        if not alike:
            return Miss("the arguments have changed", call.skeleton, _FOR_INPUTS), attributes
        if differences:
            novelty = tuple(_fingerprint(each) for each in differences)
            name = differences[0].name
            cause = _HOOKS if name.endswith("_hooks") else f"{name} has changed"
            return Miss(cause, novelty, _FOR_A_VALUE), attributes
        fit = (
            x.conditions for x in current if x.has_settings() and x.conditions.have_kinds(leaves)
        )
        numbers = [x for x in leaves if not isinstance(x, torch.Tensor)] + [*attributes.values()]
        if numbers and any(each.hold_for_tensors(leaves) for each in fit):
            return Miss("a number has changed", repr(numbers), _FOR_A_VALUE), attributes
        tensors = tuple(signature(x) for x in leaves if isinstance(x, torch.Tensor))
        return Miss("the sizes or types have changed", tensors, _FOR_INPUTS), attributes


def _fingerprint(difference: Difference) -> Any:
    value = difference.value
    if isinstance(value, torch.Tensor):
        return signature(value)
    return repr(value) if has_value(value) else id(value)
