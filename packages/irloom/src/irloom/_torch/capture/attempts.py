"""Exporting a call: as generally as torch allows, or else finding out why it cannot be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from irloom._torch.capture.conditions import UnknownSize
from irloom._torch.capture.export import Export, Refusal
from irloom._torch.capture.shapes import Dynamism
from irloom._torch.capture.state.recorder import Shared, Unfollowed
from irloom._torch.capture.tracing import failures, isolation
from irloom._torch.capture.tracing.shortcuts import Retrace, Shortcuts
from irloom._torch.capture.tracing.signals import Interrupted
from irloom._torch.capture.tracing.trace import Call, Trace


class Failure(NamedTuple):
    """`error` is what torch or the module raised, if that is why there is no graph.

    `refusal` covers only calls with the same sizes, and `wide` all that would be traced alike. The
    second is safe once it is known that the module takes the call, which may be a bad request.
    """

    error: Exception | None
    refusal: Refusal
    wide: Refusal


class Exporter:
    """Exports the calls of one module, and remembers what it learns about how."""

    def __init__(self) -> None:
        self._shortcuts = Shortcuts()
        self.asks_for_grad_mode = False

    def export(self, call: Call, attempts: Sequence[Dynamism]) -> tuple[Export, Dynamism] | Failure:
        """The first of the attempts that succeeds."""
        failed: list[tuple[Trace, BaseException]] = []
        for dynamism in attempts:
            trace, outcome = self._attempt(call, dynamism)
            if isinstance(outcome, Export):
                return outcome, dynamism
            if isinstance(outcome, Interrupted):
                raise outcome.args[0]
            if interruption := failures.interruption(outcome):
                raise interruption
            failed.append((trace, outcome))
            if isinstance(outcome, Unfollowed) and not _has_symbolic_numbers(trace):
                break
        return _failure(failed)

    def _attempt(self, call: Call, dynamism: Dynamism) -> tuple[Trace, Export | BaseException]:
        has_filled_caches = False
        while True:
            with_gradients = self.asks_for_grad_mode and torch.is_grad_enabled()
            trace = Trace(call, dynamism, self._shortcuts, with_gradients)
            try:
                recording = trace.export()
            except (Shared, Retrace):
                continue
            except (Interrupted, Unfollowed, Exception) as error:  # a model may raise anything
                return trace, error
            try:
                export = Export(trace, recording)
            except (Unfollowed, UnknownSize) as error:
                return trace, error
            if torch.is_grad_enabled in export.getters and not self.asks_for_grad_mode:
                self.asks_for_grad_mode = True
                if torch.is_grad_enabled():
                    continue
            differences = export.state.compare(call.module, call.override).differences
            if not differences:
                return trace, export
            # A library may have filled a cache, or another thread have changed the module.
            if has_filled_caches:
                return trace, Unfollowed(f"forward changes {differences[0].name}")
            has_filled_caches = True


def _has_symbolic_numbers(trace: Trace) -> bool:
    leaves = zip(trace.call.flat.leaves, trace.dynamism.leaves, strict=True)
    return bool(trace.dynamism.attributes) or any(type(x) is float and spec for x, spec in leaves)


def _failure(failed: Sequence[tuple[Trace, BaseException]]) -> Failure:
    trace, error = failed[-1]
    leaves = trace.call.flat.leaves
    if isinstance(error, Exception):
        reason = failures.explanation(type(trace.call.module).__name__, error)
    else:
        reason = f"{error}, which only torch.compile can follow"
    # The most general attempt that failed in the same way says which other calls would too.
    widest = next(
        each
        for each, its_error in failed
        if type(its_error) is type(error) and not _has_symbolic_numbers(each)
    )
    try:
        wide = Refusal(widest, widest.inputs.traced[: len(leaves)], reason)
    except UnknownSize:
        wide = Refusal(trace, leaves, reason)
    if not isinstance(error, Exception) or isolation.thread.has_asked:
        return Failure(None, wide, wide)
    is_certain = failures.depends_on_data(error)
    return Failure(error, wide if is_certain else Refusal(trace, leaves, reason), wide)
