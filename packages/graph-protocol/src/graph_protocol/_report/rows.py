"""The result of analysing a model, the same for every format.

Rows refer to each other by their positions in `Report.nodes` and `Report.scopes`. A quantity that
is not known is None, never zero, and the `unknown` field beside it gives the reason. If it follows
from named dimensions, `formulas` has it under the field's name, as Python text such as `64*B*S**2`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from graph_protocol._report.dot import render_dot
from graph_protocol._report.page import render_frame, render_page
from graph_protocol._report.schema import report_to_json
from graph_protocol._report.summary import render_summary
from graph_protocol._support.findings import Finding


@dataclass(frozen=True, kw_only=True, slots=True)
class TensorRow:
    """A value of the model. A dimension is a size, the name of a symbol, or None.

    Names repeat from graph to graph, so `id` is what the rows of one value have in common: its
    definition and each use. `contents` is the text of a small value that is known.
    """

    name: str
    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None
    nbytes: int | None = None
    id: int | None = field(default=None, compare=False)
    contents: str | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True, slots=True)
class NodeRow:
    """One run of one node.

    A node that holds nested graphs includes their cost: every iteration of a loop, and the branch
    taken or else the costlier one. `live_bytes` is the memory in use while the node runs. `inputs`
    are in the operator's order, and an omitted one has an empty name. `kernel` is the step of the
    compilation that does most of its work, and `fallback` says why that is another library's.
    `seconds` is the time of the kernels whose main node it is, and of its nested graphs.
    `reference_seconds` is its own time in the compilation's `reference`.
    """

    name: str
    op: str
    scope: int
    outputs: tuple[TensorRow, ...] = ()
    macs: int | None = None
    parameter_bytes: int | None = None
    live_bytes: int | None = None
    device: str | None = None
    note: str | None = None
    unknown: str | None = None
    inputs: tuple[TensorRow, ...] = ()
    attributes: Mapping[str, str] = field(default_factory=dict, hash=False)
    kernel: int | None = None
    fallback: str | None = None
    seconds: float | None = None
    formulas: Mapping[str, str] = field(default_factory=dict, hash=False)
    reference_seconds: float | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class ScopeRow:
    """The main graph, a module or a nested graph, with the cost of one pass and all it contains.

    The main graph comes first, and a scope follows its `parent`. `owner` is the node that holds a
    nested graph. `taken` is None for a branch that the inputs do not decide. A nested graph also
    has `inputs`, `outputs` and `captures`: the outer values that it or those in it use, once each.
    `seconds` is the time of all passes in one call of the model, and `reference_seconds` the same
    in the compilation's `reference`.
    """

    name: str
    kind: Literal["graph", "module", "branch", "loop", "function"]
    parent: int | None = None
    owner: int | None = None
    macs: int | None = None
    parameter_bytes: int | None = None
    peak_bytes: int | None = None
    iterations: int | None = None
    taken: bool | None = None
    note: str | None = None
    unknown: str | None = None
    inputs: tuple[TensorRow, ...] = ()
    outputs: tuple[TensorRow, ...] = ()
    captures: tuple[TensorRow, ...] = ()
    seconds: float | None = None
    formulas: Mapping[str, str] = field(default_factory=dict, hash=False)
    reference_seconds: float | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class EdgeRow:
    """A dependency between two nodes. A capture crosses into a nested graph."""

    source: int
    target: int
    value: str | None = None
    kind: Literal["data", "capture", "order"] = "data"


@dataclass(frozen=True, kw_only=True, slots=True)
class RegionRow:
    """Nodes that can be compiled together, and the memory traffic that this saves."""

    nodes: tuple[int, ...]
    saved_bytes: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class KernelRow:
    """One step of the compiled model: a kernel of ours, or an operator of the library `runner`.

    `macs` and `nbytes`, which it reads and writes, are for one launch. A profile adds the number of
    `launches` in one call of the model, and the `seconds` that they take together, which are
    counted at `main_node`. `reference_seconds` is the reference's time for the nodes whose work
    this step does.
    """

    name: str
    nodes: tuple[int, ...]
    main_node: int | None = None
    runner: str = "irloom"
    macs: int | None = None
    nbytes: int | None = None
    launches: int | None = None
    seconds: float | None = None
    reference_seconds: float | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Compilation:
    """The steps that the compiler makes of a model, in running order.

    `unknown` says why some or all are missing. A profile adds the `seconds` of a whole call, and
    the same for a `reference`: eager torch or ONNX Runtime.
    """

    kernels: tuple[KernelRow, ...] = ()
    seconds: float | None = None
    unknown: str | None = None
    reference: str | None = None
    reference_seconds: float | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The costs and problems of one model for one set of inputs.

    `macs` counts the multiply-accumulates of matmul, convolution, attention and recurrent operators
    only. `peak_bytes` is the most memory that inputs and intermediate values hold at once, without
    the parameters; `peak_tensors` are the values alive then, at the node `peak_node`. `unknown`
    maps the name of each total that is None to the reason. `nodes` is in running order, so its
    `live_bytes` form the memory timeline. `given` has the shapes, values and sizes of named
    dimensions that the caller chose. With a `compilation`, the `regions` are the compiler's own.
    """

    title: str
    format: Literal["fx", "onnx"]
    macs: int | None
    parameter_bytes: int | None
    peak_bytes: int | None
    unknown: Mapping[str, str] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    inputs: tuple[TensorRow, ...] = ()
    outputs: tuple[TensorRow, ...] = ()
    nodes: tuple[NodeRow, ...] = ()
    scopes: tuple[ScopeRow, ...] = ()
    edges: tuple[EdgeRow, ...] = ()
    regions: tuple[RegionRow, ...] = ()
    peak_node: int | None = None
    peak_tensors: tuple[TensorRow, ...] = ()
    weights: tuple[TensorRow, ...] = ()
    given: tuple[TensorRow, ...] = ()
    compilation: Compilation | None = None
    formulas: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        """A summary for a terminal: the totals, where the cost lies, and the findings."""
        return render_summary(self)

    def __repr__(self) -> str:
        return (
            f"<Report {self.title!r}: macs={self.macs}, parameter_bytes={self.parameter_bytes}, "
            f"peak_bytes={self.peak_bytes}, nodes={len(self.nodes)}, findings={len(self.findings)}>"
        )

    def to_json(self, *, indent: int | None = 2) -> str:
        """Every field as JSON text, after the keys `schema` and `schema_version`."""
        return report_to_json(self, indent)

    def to_dot(self) -> str:
        """The graph in Graphviz's language, with a cluster for each scope."""
        return render_dot(self)

    def to_html(self) -> str:
        """An interactive page that needs no other file and no network."""
        return render_page(self)

    def _repr_html_(self) -> str:
        return render_frame(self)
