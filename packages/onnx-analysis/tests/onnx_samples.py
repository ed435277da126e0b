"""Small models that ONNX tools get wrong, and ways to build, validate and run others."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_analysis as oa
from onnx_analysis._costs import Costs
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation.interpreter import propagate
from onnx_analysis._propagation.pins import Pins

DOMAINS = '"l": 1, "com.microsoft": 1, "ai.onnx.ml": 3'
HEADER = '<ir_version: 10, opset_import: ["": {opset}, ' + DOMAINS + "]>\n"
FUNCTION = '<domain: "l", opset_import: ["": 18, "l": 1]>\n'

CAPTURES = """
g (bool c, float[2] x) => (float[2] z) <float[2] w = {1, 1}> {
  a = Relu(x)
  y = If(c) <then_branch = t () => (float[2] p) { k = Mul(a, a)  p = Add(k, w) },
             else_branch = e () => (float[2] o) { o = Neg(x) }>
  z = Abs(y)
}"""

GRAPH_BY_REFERENCE = (
    """
g (bool c, float[2] x) => (float[2] y) {
  y = l.F(c) <b = t () => (float[2] p) { p = Constant <value = float[2] {1, 2}> () }>
}"""
    + FUNCTION
    + "F <b> (c) => (y) { y = If(c) <then_branch: graph = @b, else_branch: graph = @b> }"
)

LOOP_MATMUL = """
g (float[64,64] x, float[64,64] w) => (float[64,64] y) <int64 n = {10}, bool c = {1}> {
  y = Loop(n, c, x) <body = b (int64 i, bool ci, float[64,64] s) => (bool co, float[64,64] so) {
    co = Identity(ci)
    so = MatMul(s, w)
  }>
}"""

RETURNS_OUTER_VALUE = """
g (bool c, float[2] x) => (float[2] y) {
  a = Relu(x)
  y = If(c) <then_branch = t () => (float[2] a) {},
             else_branch = e () => (float[2] o) { o = Neg(x) }>
}"""

SHADOWED_INITIALIZER = """
g (bool c, float[2] x) => (float[2] y) <float[2] w = {1, 1}> {
  y = If(c) <then_branch = t () => (float[2] p) <float[2] w = {100, 100}> { p = Add(x, w) },
             else_branch = e () => (float[2] o) { o = Add(x, w) }>
}"""

UNDEFINED_NAME = """
g (bool c, float[2] x) => (float[2] y) {
  y = If(c) <then_branch = t () => (float[2] p) { p = Abs(nope) },
             else_branch = e () => (float[2] o) { o = Neg(x) }>
}"""

UNSORTED = """
g (bool c, float[2] x) => (float[2] y) {
  y = If(c) <then_branch = t () => (float[2] p) { p = Abs(a) },
             else_branch = e () => (float[2] o) { o = Neg(x) }>
  a = Relu(x)
}"""

BY_BATCH = """
g (float[N,4] x, float[4,4] w) => (float[N,4] y) {
  s = Shape(x)
  zero = Constant <value_int = 0> ()
  n = Gather(s, zero)
  two = Constant <value_int = 2> ()
  big = Greater(n, two)
  y = If(big) <then_branch = t () => (float[N,4] p) { h = MatMul(x, w)  p = MatMul(h, w) },
               else_branch = e () => (float[N,4] o) { o = MatMul(x, w) }>
}"""

X = np.array([1, -2], np.float32)


def source(text, opset=18):
    return HEADER.format(opset=opset) + text


def parse(text, opset=18):
    return onnx.parser.parse_model(source(text, opset))


def model(text, opset=18):
    return oa.load(parse(text, opset))


def valid(result):
    """The model as a proto, once it has passed ONNX's checker and ours."""
    proto = ir.to_proto(result)
    onnx.checker.check_model(proto, full_check=True)
    assert oa.check(result) == []
    return proto


def session(model_or_path, optimise=False):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimise:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # A weight that is packed ahead of time is summed in another order.
        options.add_session_config_entry("session.disable_prepacking", "1")
    is_proto = isinstance(model_or_path, onnx.ModelProto)
    given = model_or_path.SerializeToString() if is_proto else str(model_or_path)
    return runtime.InferenceSession(given, options, providers=["CPUExecutionProvider"])


def run(model_or_path, **feeds):
    """ONNX Runtime's outputs."""
    return session(model_or_path).run(None, {k: np.asarray(v) for k, v in feeds.items()})


def refusals():
    """What ONNX Runtime raises for a model that it cannot load or run."""
    errors = pytest.importorskip("onnxruntime.capi.onnxruntime_pybind11_state")
    return errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.RuntimeException


def ones_for(proto):
    """Inputs for a model whose shapes are static."""
    types = {info.name: info.type.tensor_type for info in proto.graph.input}
    return {
        name: np.ones(
            [dim.dim_value for dim in type_.shape.dim],
            onnx.helper.tensor_dtype_to_np_dtype(type_.elem_type),
        )
        for name, type_ in types.items()
    }


def with_weights(proto, **arrays):
    for name, array in arrays.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return proto


def subgraphs(graph):
    """Every graph proto below `graph`, each before those that it holds."""
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield inner
                yield from subgraphs(inner)


def operators(proto):
    return [n.op_type for graph in (proto.graph, *subgraphs(proto.graph)) for n in graph.node]


def free_names(graph):
    """The names that a graph proto takes from outside, found without onnx-ir or the core."""
    defined = {"", *(v.name for v in graph.input), *(t.name for t in graph.initializer)}
    used = {value.name for value in graph.output}
    for node in graph.node:
        defined.update(node.output)
        used.update(node.input)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                used |= free_names(attribute.g)
    return used - defined


def capture_names(loaded):
    usage = oa.analyze_implicit_usage(loaded.graph)
    return [{value.name for value in values} for values in usage.values()]


def costs(loaded, values=None):
    """A model's MACs and peak bytes, each as a Python expression or None."""
    program = ModelIndex(loaded)
    run, found = propagate(program, Pins(program, values=values, assume=True)), Costs(program)
    amounts = found.macs(run), found.peak(run)
    return [each.formula if each.value is None else str(each.value) for each in amounts]
