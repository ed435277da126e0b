"""Random models with nested control flow and calls, against ONNX Runtime."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import graph_protocol as gp
import onnx_analysis as oa
import onnx_samples as samples

CONSTANTS = """<float[3,3] w = {1, 0, -1, 0, 1, 0, 1, 1, 0}, int64 zero = {0}, int64 two = {2},
    float half = {0.5}, bool yes = {1}>"""
TENSOR = "float[N,3]"


class Writer:
    """Writes ONNX text. Every tensor is float[N,3], and sibling scopes reuse each other's names."""

    def __init__(self, draw):
        self.draw = draw
        self.functions = []
        self.top_level = []

    def pick(self, choices):
        return self.draw(st.sampled_from(choices))

    def block(self, tensors, flags, depth):
        """Some statements, and the tensor that the last defines."""
        tensors, lines = list(tensors), []
        for position in range(self.draw(st.integers(1, 3))):
            name = f"v{depth}_{position}"
            kinds = [self.plain] + [self.branch, self.branch, self.loop, self.call] * (depth < 3)
            lines.append(self.pick(kinds)(name, tensors, flags, depth))
            tensors.append(name)
        if depth == 0:
            self.top_level = tensors[1:]
        return "\n".join(lines), tensors[-1]

    def plain(self, name, tensors, flags, depth):
        a, b = self.pick(tensors[::-1]), self.pick(tensors)
        return f"{name} = " + self.pick([f"MatMul({a}, w)", f"Sub({a}, {b})", f"Sin({a})"])

    def branch(self, name, tensors, flags, depth):
        flag, source = f"{name}c", self.pick(tensors)
        condition = self.pick(
            [
                f"{flag} = Not({self.pick(flags)})",
                f"{name}s = Shape({source}) {name}n = Gather({name}s, zero) "
                f"{flag} = Less({name}n, two)",
                f"{name}m = ReduceMax<keepdims=0>({source}) {flag} = Less({name}m, half)",
            ]
        )
        sides = []
        for side in ("then_branch", "else_branch"):
            body, result = self.block(tensors, [*flags, flag], depth + 1)
            sides.append(f"{side} = b () => ({TENSOR} {result}) {{ {body} }}")
        return f"{condition} {name} = If({flag}) <{', '.join(sides)}>"

    def loop(self, name, tensors, flags, depth):
        i, go, state, early = (f"{name}{suffix}" for suffix in "igse")
        body, result = self.block([*tensors, state], [*flags, early], depth + 1)
        stop = self.pick([f"Identity({go})", f"Identity({early})"])
        return (
            f"{name} = Loop({self.pick(['n', 'two', 'zero'])}, yes, {self.pick(tensors)}) "
            f"<body = b (int64 {i}, bool {go}, {TENSOR} {state}) "
            f"=> (bool {go}o, {TENSOR} {result}) "
            f"{{ {early} = Equal({i}, zero) {go}o = {stop} {body} }}>"
        )

    def call(self, name, tensors, flags, depth):
        body, result = self.block(["x"], ["c"], depth + 1)
        function, shared = f"F{len(self.functions)}", "n, w, zero, two, half, yes"
        self.functions.append(f"{function} (x, c, {shared}) => ({result}) {{ {body} }}")
        return f"{name} = l.{function}({self.pick(tensors)}, {self.pick(flags)}, {shared})"


@st.composite
def programs(draw):
    """A model, the tensors of its main graph, and inputs for it."""
    writer = Writer(draw)
    body, result = writer.block(["x"], ["c"], 0)
    main = f"g ({TENSOR} x, bool c, int64 n) => ({TENSOR} {result}) {CONSTANTS} {{ {body} }}"
    proto = samples.parse(samples.FUNCTION.join([main, *writer.functions]))
    x = np.random.default_rng(0).normal(size=(draw(st.integers(1, 2)), 3)).astype(np.float32)
    feeds = {"x": x, "c": np.array(draw(st.booleans())), "n": np.array(draw(st.integers(0, 3)))}
    return proto, writer.top_level, feeds


def reference(proto, feeds):
    return samples.run(proto, **feeds)


def run(model, feeds):
    proto = samples.valid(model)
    return reference(proto, {value.name: feeds[value.name] for value in proto.graph.input})


@given(programs())
def test_captures_and_check(program):
    proto, _, _ = program
    model = oa.load(proto)
    assert samples.capture_names(model) == list(
        map(samples.free_names, samples.subgraphs(proto.graph))
    )
    assert {finding.code for finding in oa.check(model)} <= {"dead-node", "unused-weight"}


@given(programs(), st.sets(st.sampled_from(["shape", "x", "c", "n"])))
def test_specialize_and_analyze(program, pinned):
    proto, _, feeds = program
    shapes = {"x": feeds["x"].shape} if "shape" in pinned else {}
    values = {name: feeds[name] for name in sorted(pinned - {"shape"})}
    result = oa.specialize(oa.load(proto), shapes, values)
    np.testing.assert_allclose(run(result, feeds), reference(proto, feeds), atol=1e-5)

    exact = oa.analyze(result, values={v.name: feeds[v.name] for v in result.graph.inputs})
    bound = oa.analyze(result)
    assert exact.outputs[0].shape == feeds["x"].shape
    assert max(row.live_bytes or 0 for row in exact.nodes) == exact.peak_bytes
    assert sum(tensor.nbytes for tensor in exact.peak_tensors) <= exact.peak_bytes
    assert bound.macs is None or bound.macs >= exact.macs


@given(programs())
def test_formulas_give_the_costs_of_each_size(program):
    proto, _, feeds = program
    model, values = oa.load(proto), {"c": feeds["c"], "n": feeds["n"]}
    formulas = samples.costs(model, values=values)
    for rows in (1, 5):
        report = oa.analyze(model, {"N": rows}, values)
        for formula, cost in zip(formulas, (report.macs, report.peak_bytes), strict=True):
            # A size may decide a branch, of which a formula takes the costlier side.
            assert cost == eval(formula, {"N": rows}) or "Shape" in str(proto)
            assert cost <= eval(formula, {"N": rows})


@given(programs(), st.data())
def test_a_model_cut_in_two_gives_the_same(program, data):
    proto, tensors, feeds = program
    model, cut = oa.load(proto), data.draw(st.sampled_from(tensors))
    (middle,) = run(oa.extract(model, list(feeds), [cut]), feeds)
    rest = oa.extract(model, [*feeds, cut], [tensors[-1]])
    np.testing.assert_allclose(
        run(rest, {**feeds, cut: middle}), reference(proto, feeds), atol=1e-5
    )


@given(programs(), st.data())
def test_any_nested_value_can_be_extracted(program, data):
    proto, _, _ = program
    graphs = [proto.graph, *samples.subgraphs(proto.graph)]
    name = data.draw(st.sampled_from([node.output[0] for graph in graphs for node in graph.node]))
    inputs = []
    for _ in range(2):
        try:
            part = oa.extract(oa.load(proto), inputs, [f"{name}@1"])
            break
        except gp.InputError as error:
            assert "also need" in str(error)
            inputs = str(error).split("'")[1::2]
    samples.session(samples.valid(part))


@given(programs(), st.randoms(use_true_random=False))
def test_repair_of_a_shuffled_model(program, random):
    proto, _, feeds = program
    expected = reference(proto, feeds)
    for graph in reversed([proto.graph, *samples.subgraphs(proto.graph)]):
        nodes = random.sample(list(graph.node), len(graph.node))
        graph.ClearField("node")
        graph.node.extend(nodes)
    result = oa.repair(oa.load(proto), lambda change: None)
    np.testing.assert_allclose(run(result, feeds), expected, atol=1e-5)
