"""Reports to render, built without a front end."""

import dataclasses
import math

from graph_protocol import (
    EdgeRow,
    Finding,
    KernelRow,
    NodeRow,
    RegionRow,
    Report,
    ScopeRow,
    TensorRow,
)
from graph_protocol._report.compilation import Launch, Reference, compiled

AWKWARD_NAMES = [
    "</script><script>document.title = 'ran'</script>",
    "<img src=x onerror=\"document.title = 'ran'\">",
    "<!--<script>",
    "say \"hi\" & 'bye' &lt;",
    "back\\slash\\N\\",
    "$title ${script} {value}",
    "a -> b; } digraph {",
    "__proto__",
    "层.权重 é",
]


class Builder:
    """Adds rows one at a time, and sums the costs of scopes."""

    def __init__(self, main="main"):
        self.nodes, self.edges, self.regions = [], [], []
        self.scopes = [ScopeRow(name=main, kind="graph")]

    def scope(self, name, parent=0, kind="module", **fields):
        self.scopes.append(ScopeRow(name=name, kind=kind, parent=parent, **fields))
        return len(self.scopes) - 1

    def node(self, op, *sources, name=None, scope=0, shape=(1, 128, 256), macs=0, captures=()):
        index = len(self.nodes)
        name = name or f"{op}_{index}"
        output = TensorRow(name=name, dtype="float32", shape=shape, nbytes=4 * math.prod(shape))
        live = output.nbytes + sum(self.nodes[source].outputs[0].nbytes for source in sources)
        costs = {"macs": macs, "parameter_bytes": macs // 32, "live_bytes": live}
        self.nodes.append(NodeRow(name=name, op=op, scope=scope, outputs=(output,), **costs))
        for kind, group in (("data", sources), ("capture", captures)):
            for source in group:
                value = self.nodes[source].name
                self.edges.append(EdgeRow(source=source, target=index, value=value, kind=kind))
        return index

    def fuse(self, *nodes):
        self.regions.append(RegionRow(nodes=nodes, saved_bytes=2**18 * (len(nodes) - 1)))

    def own(self, owner, *scopes):
        for scope in scopes:
            self.scopes[scope] = dataclasses.replace(self.scopes[scope], owner=owner)

    def report(self, title="model.onnx", findings=()):
        inside = [[] for _ in self.scopes]
        for node in self.nodes:
            index = node.scope
            while index is not None:
                inside[index].append(node)
                scope = self.scopes[index]
                index = scope.parent if scope.owner is None else None
        scopes = tuple(
            dataclasses.replace(
                scope,
                macs=sum(node.macs for node in nodes),
                parameter_bytes=sum(node.parameter_bytes for node in nodes),
                peak_bytes=max((node.live_bytes for node in nodes), default=0),
            )
            for scope, nodes in zip(self.scopes, inside, strict=True)
        )
        peak = max(range(len(self.nodes)), key=lambda index: self.nodes[index].live_bytes)
        alive = [edge.source for edge in self.edges if edge.target == peak] + [peak]
        return Report(
            title=title,
            format="onnx",
            macs=scopes[0].macs,
            parameter_bytes=scopes[0].parameter_bytes,
            peak_bytes=self.nodes[peak].live_bytes,
            findings=tuple(findings),
            inputs=self.nodes[0].outputs,
            outputs=self.nodes[-1].outputs,
            nodes=tuple(self.nodes),
            scopes=scopes,
            edges=tuple(self.edges),
            regions=tuple(self.regions),
            peak_node=peak,
            peak_tensors=tuple(self.nodes[index].outputs[0] for index in alive),
        )


def transformer(layers=4):
    """Blocks of modules, then an If whose branches capture values."""
    b = Builder()
    x = b.node("Gather", name="embed")
    wide = (1, 128, 1024)
    for layer in range(layers):
        block = b.scope(f"blocks.{layer}")
        attention, mlp = (b.scope(f"blocks.{layer}.{part}", block) for part in ("attn", "mlp"))
        norm = b.node("LayerNorm", x, scope=block)
        q, k, v = (b.node("MatMul", norm, scope=attention, macs=2**23) for _ in "qkv")
        mixed = b.node("Attention", q, k, v, scope=attention, macs=2**23)
        x = b.node("Add", x, mixed, scope=block)
        up_module = b.scope(f"blocks.{layer}.mlp.up", mlp)
        up = b.node("MatMul", x, scope=up_module, shape=wide, macs=2**25)
        gate = b.node("Sigmoid", up, scope=mlp, shape=wide)
        gated = b.node("Mul", up, gate, scope=mlp, shape=wide)
        b.fuse(gate, gated)
        x = b.node("Add", x, b.node("MatMul", gated, scope=mlp, macs=2**25), scope=block)
    flag = b.node("Greater", x, name="flag", shape=())
    yes, no = (b.scope(name, kind="branch") for name in ("then_branch", "else_branch"))
    b.node("Tanh", b.node("MatMul", scope=yes, macs=2**23, captures=[x]), name="result", scope=yes)
    b.node("Identity", name="result", scope=no, captures=[x])
    b.own(b.node("If", flag, name="choose", macs=2**23), yes, no)
    findings = [
        Finding("warning", "dead-node", "nothing reads this value", "main/flag", "Remove it."),
        Finding("error", "type-mismatch", "the branches differ", "main/choose/else_branch/result"),
    ]
    return b.report(findings=findings)


def flat(size, sources):
    """One scope, in which node `i` reads the nodes `sources(i)`."""
    b = Builder()
    b.node("Input")
    for index in range(1, size):
        b.node("Add", *sources(index), name=f"add_{index}", shape=(1 + index % 97, 64))
    return b.report()


def named(name):
    """A report in which every piece of text is `name`."""
    b = Builder(main=name)
    first = b.node(name, name=name)
    body = b.scope(name, kind="loop", note=name, unknown=name)
    b.node(name, name=name, scope=body, captures=[first])
    b.own(b.node(name, first, name=name, macs=8), body)
    report = b.report(title=name, findings=[Finding("error", name, name, name, name)])
    tensor = TensorRow(name=name, dtype=name, shape=(name, None))
    return dataclasses.replace(report, macs=None, unknown={"macs": name}, inputs=(tensor,))


EMPTY = Report(title="empty", format="fx", macs=None, parameter_bytes=None, peak_bytes=None)


def whole(taken=True, iterations=3, loop_macs=None):
    """A report with inputs, weights, attributes and captures: a dense layer, an If and a Loop."""
    names = [
        "x",
        "flag",
        "dense.weight",
        "spare",
        "axes",
        "hidden",
        "p",
        "q",
        "chosen",
        "state",
        "next",
        "y",
    ]
    t = {
        name: TensorRow(name=name, dtype="float32", shape=(2, 4), nbytes=32, id=index)
        for index, name in enumerate(names)
    }
    t["axes"] = dataclasses.replace(t["axes"], dtype="int64", shape=(1,), contents="[1]")
    t[""] = TensorRow(name="")

    def tensors(text):
        return tuple(t[name] for name in text.split(",") if text)

    def node(name, op, scope, inputs, outputs, macs=0, **attributes):
        sides = {"inputs": tensors(inputs), "outputs": tensors(outputs)}
        return NodeRow(name=name, op=op, scope=scope, macs=macs, attributes=attributes, **sides)

    def graph(name, kind, owner, macs, sides, **fields):
        rows = dict(zip(("inputs", "outputs", "captures"), map(tensors, sides), strict=True))
        return ScopeRow(name=name, kind=kind, parent=0, owner=owner, macs=macs, **rows, **fields)

    branch_macs = 5 if taken is False else 100
    loop_macs = loop_macs or (None if iterations is None else iterations * 1000)
    nodes = (
        node("list", "Constant", 0, "", "axes"),
        node("dense", "Gemm", 0, "x,dense.weight,,axes", "hidden", 32, transB="1"),
        node("choose", "If", 0, "flag", "chosen", branch_macs),
        node("big", "Conv", 1, "hidden,hidden,x", "p", 100),
        node("small", "Gemm", 2, "hidden,dense.weight", "q", 5),
        node("repeat", "Loop", 0, "chosen", "y", loop_macs),
        node("step", "Gemm", 3, "state,dense.weight", "next", 1000),
    )
    otherwise = None if taken is None else not taken
    macs = loop_macs and 32 + branch_macs + loop_macs
    scopes = (
        ScopeRow(name="main", kind="graph", macs=macs),
        graph("then", "branch", 2, 100, ("", "p", "hidden,x"), taken=taken),
        graph("else", "branch", 2, 5, ("", "q", "hidden,dense.weight"), taken=otherwise),
        graph("body", "loop", 5, 1000, ("state", "next", "dense.weight"), iterations=iterations),
    )
    pairs = [(0, 1, "data"), (1, 3, "capture"), (1, 4, "capture"), (2, 5, "data")]
    return dataclasses.replace(
        EMPTY,
        macs=macs,
        nodes=nodes,
        scopes=scopes,
        edges=tuple(EdgeRow(source=s, target=t, kind=kind) for s, t, kind in pairs),
        inputs=tensors("x,flag"),
        outputs=tensors("y"),
        weights=tensors("dense.weight,spare"),
        given=(t["x"], TensorRow(name="batch", contents="2")),
    )


def long_names(count=12):
    """Nodes whose names differ only in the middle."""
    b = Builder()
    for index in range(count):
        name = f"/model/text_encoder/blocks/layer.{index}/self_attention/output_projection/MatMul"
        b.node("MatMul", *range(index)[-1:], name=name, macs=8)
    return b.report()


def profiled():
    """`dense -> view -> act` as a packing and a kernel, and then a `sort` that torch runs."""
    b = Builder()
    layer = b.scope("layer")
    dense = b.node("MatMul", name="dense", scope=layer, macs=2**20)
    view = b.node("Reshape", dense, name="view", scope=layer)
    act = b.node("Relu", view, name="act", scope=layer)
    sort = b.node("Sort", act, name="sort")
    report = b.report()
    x, *results = (TensorRow(name=f"t{n}", nbytes=1024, id=n) for n in range(5))
    pairs = zip(report.nodes, [x, *results], results, strict=False)
    nodes = tuple(dataclasses.replace(row, inputs=(a,), outputs=(z,)) for row, a, z in pairs)

    def row(name, nodes, seconds, **fields):
        return KernelRow(name=name, nodes=nodes, nbytes=2048, launches=1, seconds=seconds, **fields)

    launches = [
        Launch(row("pack", (dense,), 1e-4), role="copy"),
        Launch(row("MatMul_Relu", (dense, act), 2e-3), [act], "product"),
        Launch(row("Sort", (sort,), 4e-4, runner="torch"), [sort]),
    ]
    report = dataclasses.replace(report, nodes=nodes, inputs=(x,), outputs=(results[-1],))
    reference = Reference("eager", 1.6e-3, {dense: 1e-3, act: 2e-4, sort: 4e-4})
    placement = [[dense, view, act]], {sort: "no kernel"}
    return compiled(report, *placement, launches, seconds=2.4e-3, reference=reference)
