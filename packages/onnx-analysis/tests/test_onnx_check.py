import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_analysis as oa
import onnx_samples as samples
from graph_protocol import InputError
from onnx_samples import FUNCTION, X


def main(body, functions=""):
    return f"g (bool c, float[2] x, int64 n) => (float[2] y) {{ {body} }} {functions}"


def branches(then, otherwise="(o) { o = Neg(x) }", condition="c", results="y"):
    graphs = f"then_branch = t () => {then}, else_branch = e () => {otherwise}"
    return main(f"{results} = If({condition}) <{graphs}>")


def loop(signature, body, operands="n, c, x"):
    return main(f"y = Loop({operands}) <body = b {signature} {{ k = Identity(ci) {body} }}>")


def codes(model):
    return [finding.code for finding in oa.check(model)]


def repaired(text):
    changes = []
    return oa.repair(samples.model(text), changes.append), changes


OLD_SOFTMAX = main(
    "y = l.F(x)", FUNCTION.replace("18", "12") + "F (a) => (b) { b = Softmax<axis=0>(a) }"
)
PROBLEMS = [
    ("undefined-name", "g/If(y)/then_branch(t)/Abs(p)", samples.UNDEFINED_NAME),
    ("undefined-name", "g", "g (float x) => (float x, float y) {}"),
    ("undefined-name", "F", main("y = l.F(x)", FUNCTION + "F (a) => (nope) {}")),
    ("unsorted", "g/If(y)", samples.UNSORTED),
    ("returns-outer-value", "g/If(y)/then_branch(t)", samples.RETURNS_OUTER_VALUE),
    ("shadowed-name", "g/If(y)/then_branch(t)", samples.SHADOWED_INITIALIZER),
    ("shadowed-name", "g/If(y)/then_branch(t)/Relu(x)", branches("(x) { x = Relu(x) }")),
    ("duplicate-name", "g/Neg(a)", main("a = Relu(x)  a = Neg(a)  y = Abs(a)")),
    ("duplicate-name", "g/Neg(x)", main("x = Neg(x)  y = Abs(x)")),
    ("cycle", "g/Add(a)", main("a = Add(x, y)  y = Neg(a)")),
    ("cycle", "g/If(y)", branches("(p) { p = Neg(y) }")),
    ("arity-mismatch", "g/If(y)", branches("(p, q) { p = Neg(x)  q = Abs(x) }")),
    ("arity-mismatch", "g/Loop(y)", loop("(i, ci) => (k, r)", "r = Neg(x)")),
    ("arity-mismatch", "g/Loop(y)", loop("(i, ci, s) => (k)", "")),
    ("arity-mismatch", "g/F(y)", main("y = l.F(x, x)", FUNCTION + "F (a) => (b) { b = Neg(a) }")),
    ("type-mismatch", "g/If(y)", branches("(p) { p = Neg(x) }", "(o) { o = Cast<to=7>(x) }")),
    ("type-mismatch", "g/If(y)", branches("(p) { p = Neg(x) }", condition="n")),
    ("type-mismatch", "g/Loop(y)", loop("(i, ci, s) => (k, r)", "r = Neg(s)", "c, c, x")),
    ("type-mismatch", "g/If(y)/then_branch(t)/Add(p)", branches("(p) { p = Add(x, n) }")),
    ("type-mismatch", "g/Cast(y)", main("y = Cast<to=7>(x)")),
    ("shape-mismatch", "g/Add(y)", main("k = Constant<value_floats=[1., 2., 3.]>() y = Add(x, k)")),
    ("shape-mismatch", "g/Reshape(y)", main("k = Constant<value_ints=[3]>() y = Reshape(x, k)")),
    ("invalid-node", "g/Add(y)", main("y = Add(x)")),
    ("invalid-node", "g/Relu(y)", main("y = Relu<alpha=1>(x)")),
    ("missing-opset", "g/Op(y)", main("y = other.Op(x)")),
    ("recursive-function", "F", main("y = l.F(x)", FUNCTION + "F (a) => (b) { b = l.F(a) }")),
    ("incompatible-opset", "F/Softmax(b)", OLD_SOFTMAX),
    ("untyped-input", "g", "g (x) => (float y) { y = Neg(x) }"),
]
WARNINGS = [
    ("dead-node", "g/If(y)/then_branch(t)/Abs(d)", branches("(p) { d = Abs(x)  p = Neg(x) }")),
    ("unused-weight", "g", "g (float x) => (float y) <float w = {1}> { y = Neg(x) }"),
    ("unknown-operator", "g/Rleu(y)", main("y = Rleu(x)")),
    ("declared-shape", "g/Neg(y)", "g (float[2] x) => (float[3] y) { y = Neg(x) }"),
    ("duplicate-node-name", "g", main("[same] a = Neg(x)  [same] y = Neg(a)")),
    ("shadowed-name", "g/Loop(y)/body(b)", loop("(i, ci, x) => (k, r)", "r = Neg(x)")),
]


@pytest.mark.parametrize(
    ("severity", "code", "location", "text"),
    [("error", *row) for row in PROBLEMS] + [("warning", *row) for row in WARNINGS],
    ids=[row[0] for row in PROBLEMS + WARNINGS],
)
def test_each_problem_gives_one_finding(severity, code, location, text):
    model = samples.model(text)
    (finding,) = oa.check(model)
    assert (finding.severity, finding.code, finding.location) == (severity, code, location)
    assert finding.remedy
    assert set(codes(oa.repair(model, lambda change: None))) <= {code}


@pytest.mark.parametrize(
    "text",
    [
        samples.CAPTURES,
        samples.GRAPH_BY_REFERENCE,
        samples.LOOP_MATMUL,
        # Neg has not changed since opset 13.
        main("y = l.F(x)", FUNCTION.replace("18", "13") + "F (a) => (b) { b = Neg(a) }"),
        # A branch may name its result like the If's own.
        branches("(y) { y = Neg(x) }"),
        # Branches may differ in rank, and one may be meant for other shapes.
        branches("(p) { p = ReduceSum<keepdims=0>(x) }"),
        branches("(p) { k = Constant<value_floats=[1., 2., 3.]>()  p = Add(x, k) }"),
        # Runtimes take a vector of one element as a bound of a Range.
        "g (int64[1] a, int64 b) => (int64[?] y) { y = Range(b, a, b) }",
    ],
)
def test_valid_models_have_no_findings_and_are_left_as_they_are(text):
    assert oa.check(samples.model(text)) == []
    result, changes = repaired(text)
    assert changes == []
    assert ir.to_proto(result) == ir.to_proto(samples.model(text))


def test_every_problem_at_once():
    text = main("y = Sum(a, nope, u)  a = Neg(x)  a2 = Add(x, n)  u = Neg(v)  v = Neg(u)")
    assert sorted(codes(samples.model(text))) == [
        *("cycle", "dead-node", "type-mismatch", "undefined-name", "unsorted", "unsorted")
    ]


def test_loop_carried_type_mismatch():
    text = loop("(i, ci, s) => (k, r)", "r = Cast<to=7>(s)")
    messages = [finding.message for finding in oa.check(samples.model(text))]
    assert "carried value 0 on entry is float32, but after an iteration it is int64" in messages


def test_undefined_name_is_named():
    assert "'nope'" in oa.check(samples.model(samples.UNDEFINED_NAME))[0].message
    (finding,) = oa.check(samples.model(branches("(p) { p = Abs(o) }")))
    assert "local to g/If(y)/else_branch(e)" in finding.message


def test_repair_inserts_an_identity():
    result, changes = repaired(samples.RETURNS_OUTER_VALUE)
    assert [change.code for change in changes] == ["returns-outer-value"]
    proto = samples.valid(result)
    assert samples.operators(proto) == ["Relu", "If", "Identity", "Neg"]
    assert samples.run(proto, c=True, x=X)[0].tolist() == [1, 0]


def test_repair_sorts():
    result, changes = repaired(samples.UNSORTED)
    assert [change.code for change in changes] == ["unsorted"]
    assert [node.op_type for node in samples.valid(result).graph.node] == ["Relu", "If"]


def test_repair_says_which_shadowed_value_it_chose(caplog):
    model = samples.model(samples.SHADOWED_INITIALIZER)
    result = samples.valid(oa.repair(model))
    assert "chose the inner value" in caplog.text
    assert model.graph[0].attributes["then_branch"].value.initializers["w"].const_value.name == "w"
    assert samples.run(result, c=True, x=X)[0].tolist() == [101, 98]
    assert samples.run(result, c=False, x=X)[0].tolist() == [2, -1]


def test_repair_keeps_the_nearest_definition_and_the_interface():
    result, _ = repaired(main("y = Relu(x)  y = Neg(y)"))
    proto = samples.valid(result)
    assert proto.graph.output[0].name == "y"
    assert samples.run(proto, c=True, x=X, n=np.int64(0))[0].tolist() == [-1, 0]


def test_repair_of_a_repeated_initializer():
    text = "g (float[1] x) => (float[1] y) <float[1] w = {1}, float[1] w = {2}> { y = Add(x, w) }"
    assert codes(samples.model(text)) == ["duplicate-initializer"]
    result, (change,) = repaired(text)
    assert "kept the last" in change.message
    assert samples.valid(result).graph.initializer[0].float_data == [2]


def test_repair_imports_an_opset_only_if_its_version_is_known():
    proto = samples.parse(main("y = l.F(x)", FUNCTION + "F (a) => (b) { b = Neg(a) }"))
    del proto.opset_import[1:]
    del proto.functions[0].opset_import[:]
    assert codes(oa.load(proto)) == ["missing-opset"] * 2
    samples.valid(oa.repair(oa.load(proto)))
    del proto.opset_import[:]
    assert codes(oa.repair(oa.load(proto))) == ["missing-opset"]


def test_a_function_of_another_opset_is_not_inlined():
    with pytest.raises(InputError, match="Softmax is not the same operator"):
        oa.specialize(samples.model(OLD_SOFTMAX))


def sparse(indices, values=(7,)):
    parts = np.float32(values), np.int64(indices)
    return onnx.helper.make_sparse_tensor(
        *(onnx.numpy_helper.from_array(x, "w") for x in parts), [2]
    )


def dense(data_type=onnx.TensorProto.FLOAT, **data):
    return onnx.TensorProto(name="w", dims=[2], data_type=data_type, **data)


@pytest.mark.parametrize("as_constant", [False, True])
@pytest.mark.parametrize(
    ("code", "weight"),
    [
        ("truncated-tensor", dense()),
        ("truncated-tensor", dense(raw_data=bytes(5))),
        ("truncated-tensor", dense(float_data=[1])),
        ("truncated-tensor", dense(int64_data=[1, 2])),
        ("truncated-tensor", dense(onnx.TensorProto.STRING, string_data=[b"1"])),
        ("malformed-tensor", dense(raw_data=bytes(12))),
        ("malformed-tensor", dense(float_data=[1, 2, 3])),
        ("malformed-tensor", dense(onnx.TensorProto.FLOAT16, int32_data=[1, 2, 3])),
        ("malformed-tensor", sparse([2])),
        ("malformed-tensor", sparse([-1])),
        ("malformed-tensor", sparse([[2]])),
        ("malformed-tensor", sparse([0, 1])),
    ],
)
def test_weights_that_the_runtime_refuses(code, weight, as_constant):
    proto = samples.parse("g () => (float[2] y) { y = Cast<to=1>(w) }")
    is_dense = isinstance(weight, onnx.TensorProto)
    if as_constant:
        attributes = {"value" if is_dense else "sparse_value": weight}
        proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], **attributes))
    else:
        (proto.graph.initializer if is_dense else proto.graph.sparse_initializer).append(weight)
    with pytest.raises(samples.refusals()):
        samples.run(proto)
    assert codes(oa.load(proto)) == [code]


@pytest.mark.parametrize("as_default", [False, True])
def test_a_sparse_attribute_of_a_call(as_default, tmp_path):
    function = (
        "F <k> (a) => (b) { w = Constant<sparse_value: sparse_tensor = @k>()  b = Add(a, w) }"
    )
    proto = samples.parse("g (float[2] x) => (float[2] y) { y = l.F(x) }" + FUNCTION + function)
    attribute = onnx.helper.make_attribute("k", sparse([1]))
    if as_default:
        del proto.functions[0].attribute[:]
        proto.functions[0].attribute_proto.append(attribute)
    else:
        proto.graph.node[0].attribute.append(attribute)
    model = oa.load(proto)
    assert (oa.check(model), oa.analyze(model).outputs[0].shape) == ([], (2,))
    for number, rewritten in enumerate([model, oa.extract(model, ["x"], ["b"])]):
        (path,) = oa.save(rewritten, tmp_path / f"{number}.onnx")
        assert samples.run(path, x=X)[0].tolist() == [1, 5]


def doubling_calls(depth, last="b = Neg(a)"):
    calls = [f"F{i} (a) => (b) {{ m = l.F{i + 1}(a)  b = l.F{i + 1}(m) }}" for i in range(depth)]
    functions = FUNCTION.join(["", *calls, f"F{depth} (a) => (b) {{ {last} }}"])
    return samples.model("g (float[2,2] x) => (float[2,2] y) { y = l.F0(x) }" + functions)


def test_calls_that_repeat_share_their_rows():
    report = oa.analyze(doubling_calls(19, "b = MatMul(a, a)"))
    assert (report.macs, report.findings) == (8 * 2**19, ())
    assert len(report.nodes) < 25_000


def test_calls_that_multiply_are_refused():
    with pytest.raises(InputError, match="over 2,000,000 nodes"):
        oa.check(doubling_calls(40))
