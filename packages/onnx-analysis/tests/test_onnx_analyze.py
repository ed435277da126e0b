import json

import numpy as np
import onnx
import pytest

import onnx_analysis as oa
import onnx_downloads
import onnx_samples as samples
from graph_protocol import InputError
from onnx_samples import FUNCTION


def analyze(text, opset=18, **pins):
    return oa.analyze(samples.model(text, opset), **pins)


def scope(report, name):
    return next(row for row in report.scopes if row.name.endswith(f"({name})"))


def test_loop_counts_every_iteration():
    report = analyze(samples.LOOP_MATMUL)
    assert report.macs == 2_621_440
    body = scope(report, "b")
    assert (body.kind, body.iterations, body.macs) == ("loop", 10, 64**3)
    assert report.nodes[body.owner].macs == report.macs
    # x and w, the state before and after an iteration, the counter and two conditions.
    assert report.peak_bytes == 4 * 64 * 64 * 4 + 8 + 2
    assert report.parameter_bytes == 9


def test_memory_timeline():
    report = analyze("""g (float[100] x) => (float[100] y) <float[1] w = {1}> {
        a = Relu(x)  b = Concat<axis=0>(a, a)  m = ReduceSum(b)  k = Add(m, w)  y = Mul(x, k) }""")
    assert [row.live_bytes for row in report.nodes] == [800, 1600, 1204, 408, 804]
    assert [row.parameter_bytes for row in report.nodes] == [0, 0, 0, 4, 0]
    assert (report.peak_bytes, report.peak_node) == (1600, 1)
    assert [tensor.name for tensor in report.peak_tensors] == ["x", "a", "b"]


def test_captures_stay_alive_and_are_edges():
    report = analyze(samples.CAPTURES, values={"c": True})
    # c and x, a, and the branch's k and p; p is also the If's result.
    assert report.peak_bytes == 9 + 3 * 8 == max(row.live_bytes or 0 for row in report.nodes)
    ops = [row.op for row in report.nodes]
    assert ops[report.peak_node] == "Add"
    assert [tensor.name for tensor in report.peak_tensors] == ["c", "x", "a", "k", "p"]
    assert [(ops[e.source], ops[e.target], e.value, e.kind) for e in report.edges] == [
        ("Relu", "Mul", "a", "capture"),
        ("Mul", "Add", "k", "data"),
        ("If", "Abs", "y", "data"),
    ]
    assert [row.parameter_bytes for row in report.scopes] == [8, 8, 0]
    assert json.loads(report.to_json())["peak_bytes"] == report.peak_bytes


@pytest.mark.parametrize(("batch", "taken", "macs"), [(3, True, 2 * 3 * 16), (2, False, 2 * 16)])
def test_a_dimension_decides_a_branch(batch, taken, macs):
    report = analyze(samples.BY_BATCH, shapes={"x": (batch, 4)})
    assert (scope(report, "t").taken, scope(report, "e").taken) == (taken, not taken)
    assert scope(report, "t").note == "decided by dimension 0 of input 'x'"
    assert report.macs == macs == analyze(samples.BY_BATCH, shapes={"N": batch}).macs


def test_summary_says_what_decides_a_branch_and_omits_the_other():
    summary = str(analyze(samples.BY_BATCH, shapes={"x": (2, 4)}))
    assert "decided by dimension 0 of input 'x'" in summary
    assert "MatMul(o)" in summary
    assert "MatMul(h)" not in summary


def test_unknown_is_none_with_a_reason():
    report = analyze(samples.BY_BATCH)
    assert (report.macs, report.peak_bytes) == (None, None)
    assert report.unknown["macs"] == "input 'x' is [N, 4]; give its shape"
    assert report.outputs[0].shape == ("N", 4)
    assert scope(report, "t").note == "undecided: depends on dimension 0 of input 'x'"
    assert all(row.unknown for row in report.nodes if None in (row.macs, row.live_bytes))


def test_undecided_branch_counts_as_its_costlier_side():
    report = analyze("""g (bool c, float[2,4] x, float[4,8] w) => (y) {
        y = If(c) <then_branch = t () => (p) { p = Relu(x) },
                   else_branch = e () => (o) { o = MatMul(x, w) }> }""")
    assert scope(report, "t").taken is None
    assert "the value of input 'c'" in scope(report, "t").note
    assert (report.macs, report.peak_bytes) == (64, 1 + 32 + 128 + 64)
    assert report.outputs[0].shape == (2, None)


def test_symbols_pass_through_shape_arithmetic():
    report = analyze("""g (float[B,T,8] x) => (y) <int64[2] i = {1, 0}, int64[2] h = {2, 4}> {
        s = Shape(x)  tb = Gather(s, i)  shape = Concat<axis=0>(tb, h)  y = Reshape(x, shape) }""")
    assert report.outputs[0].shape == ("T", "B", 2, 4)


def counted_loop(operands, body, inputs=""):
    return f"""g (float[2,4] x, float[4,4] w {inputs}) => (y)
        <int64 zero = {{0}}, int64 three = {{3}}, int64 many = {{1000000000}}, bool yes = {{1}}> {{
        y = Loop({operands}, x) <body = b (int64 i, bool ci, s) => (co, so) {{ {body} }}> }}"""


KEEP_GOING = "co = Identity(ci)  so = MatMul(s, w)"


@pytest.mark.parametrize(
    ("operands", "body", "iterations"),
    [
        ('three, ""', KEEP_GOING, 3),
        ("zero, yes", KEEP_GOING, 0),
        ("many, yes", KEEP_GOING, 10**9),
        ('"", yes', "co = Less(i, three)  so = MatMul(s, w)", 4),
        ("three, yes", "co = Less(i, many)  so = MatMul(s, w)", 3),
    ],
)
def test_trip_counts(operands, body, iterations):
    report = analyze(counted_loop(operands, body))
    assert (scope(report, "b").iterations, report.macs) == (iterations, iterations * 32)


def test_trip_count_that_depends_on_an_input():
    text = counted_loop("n, yes", KEEP_GOING, ", int64 n")
    report = analyze(text)
    assert (report.macs, scope(report, "b").macs) == (None, 32)
    assert "the value of input 'n'" in report.unknown["macs"]
    assert analyze(text, values={"n": 7}).macs == 7 * 32


def test_loops_that_cannot_be_followed_to_their_end(monkeypatch):
    monkeypatch.setattr("onnx_analysis._propagation.interpreter.UNROLL_BUDGET", 500)
    assert "never ends" in analyze(counted_loop('"", yes', KEEP_GOING)).unknown["macs"]
    report = analyze(counted_loop('"", yes', "co = Less(i, many)  so = MatMul(s, w)"))
    assert "too many iterations" in report.unknown["macs"]


def test_nested_loops_do_not_take_exponential_time(monkeypatch):
    monkeypatch.setattr("onnx_analysis._propagation.interpreter.UNROLL_BUDGET", 500)
    body = "r25 = Concat<axis=0>(s25, s25)"
    for i in reversed(range(25)):
        inner = f"(i{i}, c{i}, s{i + 1}) => (c{i}, r{i + 1}) {{ {body} }}"
        body = f'r{i} = Loop(n, "", x) <body = b {inner}>'
    report = analyze(f"g (float[1] x, int64 n) => (r0) {{ {body} }}")
    assert (len(report.scopes), report.macs, report.peak_bytes) == (26, 0, None)


def test_growing_state_is_summed_iteration_by_iteration():
    body = "co = Identity(ci)  m = MatMul(s, w)  so = Concat<axis=0>(m, x)"
    report = analyze(counted_loop("three, yes", body))
    assert report.macs == (2 + 4 + 6) * 16
    assert report.outputs[0].shape == (8, 4)
    assert "32 to 96 MACs" in scope(report, "b").note


def test_sequence_built_in_a_loop():
    report = analyze("""g (float[2,4] x) => (y) <int64 n = {5}> {
        empty = SequenceEmpty()
        all = Loop(n, "", empty) <body = b (i, c, s) => (c, t) { t = SequenceInsert(s, x) }>
        y = ConcatFromSequence<axis=0>(all) }""")
    assert report.outputs[0].shape == (10, 4)
    assert report.nodes[1].outputs[0].nbytes == 5 * 32


def test_scan():
    report = analyze("""g (float[3,4] h, float[3,7,4] xs, float[4,4] w) => (last, all) {
        last, all = Scan(h, xs) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],
            body = b (s, x) => (t, u) { m = MatMul(s, w)  t = Add(m, x)  u = Neg(t) }> }""")
    assert (report.macs, scope(report, "b").iterations) == (7 * 48, 7)
    assert [row.shape for row in report.outputs] == [(3, 4), (3, 4, 7)]


def test_each_call_of_a_function_has_its_own_shapes_and_attributes():
    report = analyze(
        "g (float[2,3] a, float[5,3] b) => (y, z) { y = l.F(a)  z = l.F<t=0>(b) }"
        + FUNCTION
        + "F <t: int = 1> (x) => (y) { u = Transpose(x)"
        + "  y = Gemm<transA: int=@t, transB: int=@t>(x, u) }"
    )
    assert [row.shape for row in report.outputs] == [(3, 3), (5, 5)]
    assert [row.macs for row in report.scopes if row.kind == "function"] == [18, 75]


def test_graph_by_reference():
    report = analyze(samples.GRAPH_BY_REFERENCE, values={"c": False})
    assert [row.taken for row in report.scopes] == [None, None, False, True]
    assert (report.macs, report.parameter_bytes, report.findings) == (0, 8, ())


def test_a_result_that_depends_on_data_can_be_assumed():
    text = """g (float[8] x, float[1,4] w) => (y) {
        i = NonZero(x)  t = Transpose(i)  f = Cast<to=1>(t)  y = MatMul(f, w) }"""
    assert "NonZero(i)" in analyze(text).unknown["macs"]
    assert analyze(text, shapes={"i": (1, 5)}).macs == 20
    assert analyze(text, values={"x": [0, 1, 0, 1, 1, 0, 0, 0]}).macs == 12


def test_random_values_decide_nothing():
    report = analyze("""g () => (y) <float[1] half = {0.5}> {
        r = RandomUniformLike(half)  c = Less(r, half)
        y = If(c) <then_branch = t () => (p) { p = Neg(r) },
                   else_branch = e () => (o) { o = Abs(r) }> }""")
    assert scope(report, "t").taken is None


def test_unknown_operator_keeps_its_declared_shape_and_has_no_macs():
    text = "g (float[N,4] x) => (float[N,9] y) { y = com.microsoft.Novel(x) }"
    report = analyze(text, shapes={"x": (2, 4)})
    assert (report.macs, report.peak_bytes) == (None, 32 + 72)
    assert "com.microsoft.Novel" in report.unknown["macs"]


def test_stale_declarations_are_not_believed():
    text = "g (float[N,4] x, float[4,4] w) => (float[1,4] y) { y = MatMul(x, w) }"
    assert analyze(text).macs is None
    filled = "g (float[?] x) => (float[1] y) { s = Shape(x)  y = ConstantOfShape(s) }"
    assert analyze(filled).outputs[0].shape == (None,)
    report = analyze(text, shapes={"x": (3, 4)})
    assert (report.macs, [f.code for f in report.findings]) == (48, ["declared-shape"])


def test_shapes_that_the_model_cannot_take():
    text = "g (float[N,K] x, float[K,4] w) => (y) { y = MatMul(x, w) }"
    report = analyze(text, shapes={"x": (2, 3), "w": (5, 4)})
    assert report.macs is None
    assert [finding.code for finding in report.findings] == ["shape-mismatch", "dimension-conflict"]


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"shapes": {"inptu": (1, 4)}}, "no input 'inptu'; did you mean 'input'"),
        ({"values": {"q": 1}}, "its inputs are 'input', 'n'"),
        ({"shapes": {"input": (4,)}}, r"has the shape \[N, 4\], which \[4\] does not fit"),
        ({"shapes": {"input": (1, 5)}}, "does not fit"),
        ({"shapes": {"input": (-1, 4)}}, "out of range"),
        ({"shapes": {"input": (1.5, 4)}}, "whole numbers"),
        ({"shapes": {"N": (1, 2)}}, "takes one size"),
        ({"values": {"n": 1.5}}, "holds int8"),
        ({"values": {"n": 300}}, "holds int8"),
        ({"values": {"n": "3"}}, "holds int8"),
        ({"values": {"n": np.arange(2)}}, "does not fit"),
    ],
)
def test_bad_pins(pins, message):
    with pytest.raises(InputError, match=message):
        analyze("g (float[N,4] input, int8 n) => (y) { y = Neg(input) }", **pins)


def test_a_cycle_is_refused_and_other_errors_are_findings():
    with pytest.raises(InputError, match="cycle"):
        analyze("g (float x) => (y) { y = Add(x, y) }")
    assert [f.code for f in analyze(samples.UNSORTED).findings] == ["unsorted"]
    assert [f.code for f in analyze(samples.UNDEFINED_NAME).findings] == ["undefined-name"]


def names(rows):
    return [row.name for row in rows]


def test_a_node_has_its_inputs_in_order_and_its_attributes():
    text = """g (float[N,4] x, float top) => (y) <float[4,1] w = {1, 2, 3, 4}> {
        h = Gemm<alpha=0.1, transA=0>(x, w)  c = Clip(h, "", top)
        pads = Constant<value = int64[4] {0, 1, 0, 1}>()  y = Pad<mode="edge">(c, pads) }"""
    report = analyze(text, shapes={"N": 2}, values={"top": 6})
    gemm, clip, constant, pad = report.nodes
    assert [(t.name, t.shape) for t in clip.inputs] == [("h", (2, 1)), ("", None), ("top", ())]
    assert [t.id for t in gemm.inputs] == [report.inputs[0].id, report.weights[0].id]
    assert (clip.inputs[0].id, pad.outputs[0].id) == (gemm.outputs[0].id, report.outputs[0].id)
    assert (gemm.attributes, pad.attributes) == ({"alpha": "0.1", "transA": "0"}, {"mode": "edge"})
    assert constant.attributes == {"value": "int64[4] = [0, 1, 0, 1]"}
    assert [(t.name, t.contents) for t in report.given] == [("N", "2"), ("top", "6.0")]


def test_a_function_reads_the_values_of_each_call():
    report = analyze(
        "g (float[2] a, float[3] b) => (y, z) { y = l.F(a)  z = l.F<k=2.0>(b) }"
        + FUNCTION
        + "F <k: float = 1.0> (x) => (y) { y = Elu<alpha: float=@k>(x) }"
    )
    calls = [row for row in report.nodes if row.op == "Elu"]
    assert [row.inputs[0].id for row in calls] == [tensor.id for tensor in report.inputs]
    assert [row.attributes["alpha"] for row in calls] == ["1", "2"]
    assert calls[0].outputs[0].id != calls[1].outputs[0].id


def layered(paths, label):
    model = samples.model("""g (float[2,2] x) => (y) <float[2,2] w = {1, 2, 3, 4}> {
        a = MatMul(x, w)  t = Transpose(w)  b = MatMul(a, t)  c = MatMul(b, w)  y = Relu(c) }""")
    for node, path in zip(model.graph, paths, strict=True):
        if path is not None:
            label(node, path)
    report = oa.analyze(model)
    scopes = [(s.name, s.parent, s.macs, s.parameter_bytes, s.note) for s in report.scopes[1:]]
    return scopes, [row.scope for row in report.nodes]


def test_layers_from_name_paths():
    paths = ["/net/l.0/MatMul", None, "/net/l.1/MatMul", "net/l.0/Mul;other/Add", "/Relu"]
    assert layered(paths, lambda node, path: setattr(node, "name", path)) == (
        [("net", 0, 24, 16, None), ("net/l.0", 1, 16, 16, None), ("net/l.1", 1, 8, 16, None)],
        [2, 3, 3, 2, 0],
    )


def test_layers_from_the_exporters_metadata():
    def label(node, path):
        kinds = ["Model", *["torch.nn.Linear"] * len(path), "aten.linear.default"]
        node.metadata_props["pkg.torch.onnx.name_scopes"] = repr(["", *path, "linear"])
        node.metadata_props["pkg.torch.onnx.class_hierarchy"] = repr(kinds)

    assert layered([["a"], None, ["a", "a.b"], [], []], label) == (
        [("a", 0, 16, 16, "Linear"), ("a.b", 1, 8, 16, "Linear")],
        [1, 2, 2, 0, 0],
    )


@pytest.mark.models
def test_silero_has_every_capture_once():
    try:
        model = oa.load(onnx_downloads.silero())
    except onnx_downloads.Offline as reason:
        pytest.skip(str(reason))
    report = oa.analyze(model)
    found = [sorted(names(row.captures)) for row in report.scopes if row.owner is not None]
    usage = oa.analyze_implicit_usage(model.graph).values()
    assert sorted(found) == sorted(sorted(names(values)) for values in usage)
    assert sum(map(len, found)) == 88
    defined = [*report.inputs, *(tensor for row in report.nodes for tensor in row.outputs)]
    by_id = {tensor.id: tensor.name for tensor in defined}
    assert len(by_id) == len(defined)
    assert all(by_id[t.id] == t.name for row in report.nodes for t in row.inputs if t.name)
    assert sum(weight.nbytes for weight in report.weights) == report.parameter_bytes


def test_costs_in_named_dimensions_are_formulas_in_every_form_of_the_report():
    text = """<ir_version: 10, opset_import: ["": 18]>
    g (float[B, S, 8] x, float[8, 8] w) => (float[B, S, S] y) {
        ["/layer/project"] q = MatMul(x, w)
        ["/layer/turn"] k = Transpose<perm=[0, 2, 1]>(q)
        ["/layer/score"] y = MatMul(q, k)
    }"""
    model = oa.load(onnx.parser.parse_model(text))
    report, sized = oa.analyze(model), oa.analyze(model, {"B": 3, "S": 50})
    rows = zip(
        (report, *report.scopes, *report.nodes), (sized, *sized.scopes, *sized.nodes), strict=True
    )
    for symbolic, known in rows:
        assert eval(symbolic.formulas.get("macs", "0"), {"B": 3, "S": 50}) == known.macs
        assert not known.formulas
    assert eval(report.formulas["peak_bytes"], {"B": 3, "S": 50}) == sized.peak_bytes
    assert report.macs is None
    assert str(report).count("8*B*S**2 + 64*B*S") == 3
    assert "64*B*S MACs" in report.to_dot()


def test_a_scan_over_a_named_dimension_says_how_often_it_runs():
    text = """<ir_version: 10, opset_import: ["": 18]>
    g (float[T, 4] x, float[4, 4] w) => (float[T, 4] y) {
        y = Scan(x) <num_scan_inputs = 1, body = step (float[4] row) => (float[4] out) {
            out = MatMul(row, w) }>
    }"""
    report = oa.analyze(oa.load(onnx.parser.parse_model(text)))
    assert (report.formulas["macs"], report.scopes[1].formulas) == ("16*T", {"iterations": "T"})
    assert "loop, T iterations" in str(report)


def test_a_layer_in_a_branch_has_no_higher_peak_than_the_branch():
    report = analyze("""g (float[64] x, bool c) => (y) {
        r = If(c) <then_branch = t () => (p) { ["/body/Sin"] s = Sin(x)  ["/head/Exp"] p = Exp(s) },
                   else_branch = e () => (q) { q = Neg(x) }>
        y = Add(r, x) }""")
    (head,) = (scope for scope in report.scopes if scope.name == "head")
    assert head.peak_bytes == report.scopes[head.parent].peak_bytes == 2 * 64 * 4


def test_long_lists_of_indices_are_reported_whole_and_weights_are_not():
    items = ", ".join(map(str, range(12)))
    report = analyze(f"""g (float[12] x) => (y)
        <int64[12] i = {{{items}}}, float[12] w = {{{items}}}>
        {{ a = Gather(x, i)  y = Add(a, w) }}""")
    assert {row.name: row.contents for row in report.weights} == {"i": f"[{items}]", "w": None}
