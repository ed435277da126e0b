import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_analysis as oa
import onnx_samples as samples
from graph_protocol import InputError
from onnx_samples import FUNCTION, X, operators, run, valid

WITH_FUNCTIONS = f"""
g (bool c, float[2] x) => (float[2] z) {{
  y = l.Pick<alpha = 0.5>(c, x)
  z = l.Twice(y)
}}
{FUNCTION} Pick <alpha> (flag, v) => (r) {{
  leaky = LeakyRelu<alpha: float = @alpha>(v)
  r = If(flag) <then_branch = t () => (p) {{ p = l.Twice(leaky) }},
                else_branch = e () => (o) {{ o = Neg(leaky) }}>
}}
{FUNCTION} Twice (v) => (r) {{ r = Add(v, v) }}
{FUNCTION} Unused (v) => (r) {{ r = Abs(v) }}
"""


def extract(text, inputs, outputs):
    return valid(oa.extract(samples.model(text), inputs, outputs))


def specialize(text, **pins):
    return valid(oa.specialize(samples.model(text), **pins))


def input_names(proto):
    return [value.name for value in proto.graph.input]


def test_extract_keeps_what_branches_capture():
    part = extract(samples.CAPTURES, ["c", "x"], ["z"])
    assert "Relu" in operators(part)
    assert [tensor.name for tensor in part.graph.initializer] == ["w"]
    assert run(part, c=True, x=X)[0].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("inputs", "outputs", "feeds", "expected"),
    [
        (["a"], ["k"], {"a": X}, [[1, 4]]),
        (["x"], ["k"], {"x": X}, [[1, 0]]),
        ([], ["k"], {"a": X}, [[1, 4]]),
        (["k"], ["p"], {"k": X}, [[2, -1]]),
        (["k", "w"], ["p"], {"k": X, "w": X}, [[2, -4]]),
        (["x"], ["k", "o", "a", "x"], {"x": X}, [[1, 0], [-1, 2], [1, 0], [1, -2]]),
        (["c", "k", "o"], ["z"], {"c": True, "k": X, "o": X}, [[2, 1]]),
        (["c", "k", "o"], ["z"], {"c": False, "k": X, "o": 3 * X}, [[3, 6]]),
        (["c", "x"], ["z", "p"], {"c": False, "x": X}, [[1, 2], [2, 1]]),
    ],
)
def test_extract_at_any_depth(inputs, outputs, feeds, expected):
    part = extract(samples.CAPTURES, inputs, outputs)
    assert input_names(part) == list(feeds)
    assert [value.name for value in part.graph.output] == outputs
    assert [output.tolist() for output in run(part, **feeds)] == expected


def test_extract_a_loop_body_makes_typed_inputs_of_its_captures():
    part = extract(samples.LOOP_MATMUL, ["s"], ["so"])
    assert input_names(part) == ["s", "w"]
    assert part.graph.input[1].type == onnx.helper.make_tensor_type_proto(1, [64, 64])


def test_extract_from_a_function():
    part = extract(WITH_FUNCTIONS, ["x"], ["leaky", "p"])
    assert [function.name for function in part.functions] == ["Twice"]
    assert [output.tolist() for output in run(part, x=X)] == [[1, -1], [2, -2]]
    part = extract(WITH_FUNCTIONS, ["c", "leaky"], ["z"])
    assert run(part, c=False, leaky=X)[0].tolist() == [-2, 4]


def test_extract_one_of_several_namesakes():
    text = samples.CAPTURES.replace("(float[2] o) { o =", "(float[2] k) { k =")
    with pytest.raises(InputError, match=r"write k@1 in g/If\(y\)/then_branch\(t\), k@2 in"):
        extract(text, ["x"], ["k"])
    both = run(extract(text, ["x"], ["k@2", "k@1"]), x=X)
    assert [output.tolist() for output in both] == [[-1, 2], [1, 0]]


def test_extract_from_one_result_of_several():
    text = "g (float[4] x) => (float[2] y) { a, b = Split<num_outputs=2>(x)  y = Sub(a, b) }"
    part = extract(text, ["x", "a"], ["y"])
    assert run(part, x=np.ones(4, np.float32), a=X)[0].tolist() == [0, -3]


@pytest.mark.parametrize(
    ("text", "inputs", "outputs", "message"),
    [
        (samples.CAPTURES, ["c"], ["z"], "also need 'x'"),
        (samples.CAPTURES, ["c", "a"], ["z"], "also need 'x'"),
        (samples.CAPTURES, [], ["z"], "also need 'x', 'c'"),
        (samples.LOOP_MATMUL, ["w"], ["so"], "also need 's'"),
        (samples.LOOP_MATMUL, ["s", "w"], ["y"], "changes with each iteration"),
        (samples.LOOP_MATMUL, ["x"], ["soo"], "no value 'soo'; did you mean 'so'"),
        (samples.CAPTURES, ["x"], [], "at least one output"),
        (samples.UNDEFINED_NAME, ["c", "x"], ["y"], "'nope'"),
        (samples.SHADOWED_INITIALIZER, ["c", "x"], ["y"], "shadows"),
        ("g (float x) => (float y) { a = Novel(x)  y = Neg(a) }", ["a"], ["y"], "type of 'a'"),
    ],
)
def test_extract_refusals(text, inputs, outputs, message):
    with pytest.raises(InputError, match=message):
        extract(text, inputs, outputs)


@pytest.mark.parametrize("text", [samples.UNSORTED, samples.RETURNS_OUTER_VALUE])
def test_rewrites_mend_what_has_one_meaning(text):
    assert run(extract(text, ["c", "x"], ["y"]), c=True, x=X)[0].tolist() == [1, 0]
    assert run(specialize(text, values={"c": True}), x=X)[0].tolist() == [1, 0]


def test_specialize_inlines_and_drops_what_is_dead():
    result = specialize(samples.CAPTURES, values={"c": False})
    assert (operators(result), input_names(result)) == (["Neg", "Abs"], ["x"])
    assert not result.graph.initializer


def test_specialize_on_a_shape():
    result = specialize(samples.BY_BATCH, shapes={"x": (3, 4)})
    assert operators(result) == ["MatMul", "MatMul"]
    pinned = onnx.helper.make_tensor_type_proto(1, [3, 4])
    assert result.graph.input[0].type == result.graph.output[0].type == pinned
    assert "If" in operators(specialize(samples.BY_BATCH))


@pytest.mark.parametrize("c", [True, False])
@pytest.mark.parametrize("text", [WITH_FUNCTIONS, samples.GRAPH_BY_REFERENCE])
def test_specialize_inlines_a_function_whose_branch_is_decided(text, c):
    result = specialize(text, values={"c": c})
    assert "If" not in operators(result) + [n.op_type for f in result.functions for n in f.node]
    np.testing.assert_array_equal(run(result, x=X), run(samples.parse(text), c=c, x=X))


def test_specialize_keeps_a_branch_that_changes_between_iterations():
    text = """g (float[2] x, bool c) => (float[2] y) <int64 n = {3}> {
      y, last = Loop(n, "", x, c) <body = b (int64 i, bool go, float[2] s, bool flag)
                                         => (bool go, float[2] r, bool next) {
        next = Not(flag)
        m = If(c) <then_branch = t () => (float[2] p) { p = Add(s, s) },
                   else_branch = e () => (float[2] o) { o = Neg(s) }>
        r = If(flag) <then_branch = t () => (float[2] p) { p = Add(m, x) },
                      else_branch = e () => (float[2] o) { o = Neg(m) }> }> }"""
    result = specialize(text, values={"c": True})
    assert operators(result).count("If") == 1
    np.testing.assert_array_equal(run(result, x=X), run(samples.parse(text), c=True, x=X))


def test_an_input_with_a_default_stays_free_unless_it_is_pinned():
    proto = samples.parse(samples.CAPTURES)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "c"))
    assert "If" in operators(valid(oa.specialize(oa.load(proto))))
    assert operators(valid(oa.specialize(oa.load(proto), values={"c": False}))) == ["Neg", "Abs"]


def test_specialize_refuses_shapes_that_cannot_run():
    with pytest.raises(InputError, match=r"MatMul cannot take \[2, 3\], \[4, 4\]"):
        text = "g (float[N,K] x, float[4,4] w) => (y) { y = MatMul(x, w) }"
        specialize(text, shapes={"x": (2, 3)})


REWRITES = [
    oa.repair,
    lambda model: oa.extract(model, ["c", "x"], ["z"]),
    lambda model: oa.specialize(model, values={"c": True}),
]


@pytest.mark.parametrize("rewrite", REWRITES)
def test_rewrites_keep_metadata_and_leave_their_argument_alone(rewrite):
    proto = samples.parse(WITH_FUNCTIONS)
    proto.producer_name, proto.doc_string, proto.model_version = "maker", "about", 3
    for holder in (proto, proto.graph, proto.graph.node[1], proto.graph.output[0]):
        holder.metadata_props.add(key="key", value="value")
    model = oa.load(proto)
    before = ir.to_proto(model)
    result = valid(rewrite(model))
    assert ir.to_proto(model) == before
    assert all(use.node.graph is model.graph for v in model.graph.inputs for use in v.uses())
    assert (result.producer_name, result.doc_string, result.model_version) == ("maker", "about", 3)
    assert result.opset_import == proto.opset_import
    for holder in (result, result.graph, result.graph.node[-1], result.graph.output[0]):
        assert holder.metadata_props == proto.metadata_props


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("as_constant", [False, True])
def test_sparse_weights_survive(rewrite, as_constant, tmp_path):
    proto = samples.parse(samples.CAPTURES)
    values = onnx.numpy_helper.from_array(np.float32([7]), "w")
    sparse = onnx.helper.make_sparse_tensor(
        values, onnx.numpy_helper.from_array(np.int64([1])), [2]
    )
    del proto.graph.initializer[:], proto.graph.value_info[:]
    if as_constant:
        proto.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], ["w"], sparse_value=sparse)
        )
    else:
        proto.graph.sparse_initializer.append(sparse)
    result = rewrite(oa.load(proto))
    (path,) = oa.save(result, tmp_path / "out.onnx")
    graph = onnx.load(path).graph
    kept = graph.node[0].attribute[0].sparse_tensor if as_constant else graph.sparse_initializer[0]
    assert kept == sparse
    feeds = {"c": True, "x": X} if len(graph.input) == 2 else {"x": X}
    assert run(path, **feeds)[0].tolist() == run(valid(result), **feeds)[0].tolist() == [1, 7]


@pytest.mark.parametrize("rewrite", REWRITES)
def test_training_information_is_not_dropped_silently(rewrite):
    proto = samples.parse(samples.CAPTURES)
    proto.training_info.add()
    with pytest.raises(InputError, match="would lose"):
        rewrite(oa.load(proto))
