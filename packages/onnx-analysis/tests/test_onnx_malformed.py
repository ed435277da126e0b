"""Whose fault an exception is: a malformed node gives findings, and a faulty rule raises."""

import collections
import random

import numpy as np
import onnx
import pytest
from hypothesis import settings
from onnx import helper

import onnx_analysis as oa
import onnx_samples as samples
from onnx_analysis import _macs
from onnx_analysis._propagation import contrib, operators, requirements, rules, symbolic

TABLES = {
    "Conv": operators._OWN_SHAPES,
    "Flatten": symbolic.SHAPES,
    "Add": symbolic.ELEMENTS,
    "Gather": requirements._RULES,
    "Shape": rules.RULES,
    "com.microsoft.Gelu": contrib.RULES,
    "MatMul": _macs.RULES,
}
EVERY_KIND_OF_RULE = """
g (float[N,1,3,3] x, float[1,1,3,3] w, float[1,2] m) => (y, z) <int64 first = {0}> {
  c = Conv(x, w)  f = Flatten(c)  g = com.microsoft.Gelu(f)  y = MatMul(g, m)
  s = Shape(x)  a = Add(s, s)  z = Gather(a, first)
}"""


@pytest.mark.parametrize("error", [TypeError, AttributeError])
@pytest.mark.parametrize("op", TABLES)
def test_a_fault_in_a_rule_is_raised(op, error, monkeypatch):
    def faulty(*_):
        raise error("ours")

    monkeypatch.setitem(TABLES[op], op, faulty)
    with pytest.raises(error, match="ours"):
        oa.analyze(oa.load(samples.parse(EVERY_KIND_OF_RULE)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("com.microsoft.Attention(x, w)", "'num_heads' is missing"),
        ('com.microsoft.FusedConv<group = "two">(x, w)', "'group' must be INT, not STRING"),
        ("Conv<group = b () => (r) { r = Neg(x) }>(x, w)", "group"),
        ("Conv<strides = 2>(x, w)", "strides"),
    ],
)
def test_a_bad_attribute_is_a_finding(text, cause):
    proto = samples.parse(f"g (float[1,2,6] x, float[2,2,3] w) => (y) {{ y = {text} }}")
    report = oa.analyze(oa.load(proto))
    (finding,) = (each for each in report.findings if each.severity == "error")
    assert (finding.code, cause in finding.message, report.macs) == ("invalid-node", True, None)


Type = onnx.AttributeProto
NUMBERS = [0, 1, 1, 1, 2, 2, 3, 4, -1, -2, 2**63 - 1]
WORDS = ["NOTSET", "SAME_UPPER", "ij,jk", "...i->i", "bidirectional", "not_larger", "", b"\xff"]
VALUES = {
    Type.INT: lambda r: r.choice(NUMBERS),
    Type.INTS: lambda r: r.choices(NUMBERS, k=r.choice([0, 1, 2, 2, 4])),
    Type.FLOAT: lambda r: 0.5,
    Type.FLOATS: lambda r: [2.0] * r.randrange(5),
    Type.STRING: lambda r: r.choice(WORDS),
    Type.STRINGS: lambda r: ["a", "b", "c"][: r.randrange(4)],
    Type.TENSOR: lambda r: onnx.numpy_helper.from_array(np.float32([1])),
    Type.GRAPH: lambda r: helper.make_graph([], "body", [], []),
}
DTYPES = {"float": np.float32, "int64": np.int64, "uint8": np.uint8, "int32": np.int32}
OPERATORS = sorted({op for table in TABLES.values() for op in table})
SCHEMAS = collections.defaultdict(list)
for each in onnx.defs.get_all_schemas_with_history():
    SCHEMAS[f"{each.domain}.{each.name}".lstrip(".")].append(each)


def signature(r, op):
    """An opset, the dtype of each operand, the number of results, and some attributes' types."""
    if op not in SCHEMAS:
        types = {name: int(x) for name, x in contrib._ATTRIBUTE_TYPES.items() if r.random() < 0.3}
        for name in contrib._REQUIRED_ATTRIBUTES.get(op.rpartition(".")[2], ()):
            types[name] = int(contrib._ATTRIBUTE_TYPES[name])
        return 1, r.choices(["float", "float", "int64"], k=r.randint(0, 9)), 3, types
    schema = r.choice(sorted(SCHEMAS[op], key=lambda x: x.since_version))
    dtypes = []
    for index in range(r.randint(schema.min_input, min(schema.max_input, 9))):
        allowed = schema.inputs[min(index, len(schema.inputs) - 1)].types
        dtypes.append(next((x for x in DTYPES if f"tensor({x})" in allowed), "float"))
    if op in symbolic.ELEMENTS and r.random() < 0.7:
        dtypes = ["int64"] * len(dtypes)
    attributes = sorted(schema.attributes.items())
    types = {name: int(x.type) for name, x in attributes if x.required or r.random() < 0.4}
    return schema.since_version, dtypes, max(schema.min_output, 1), types


def add_operand(r, graph, name, dtype, rank):
    """A constant, an input with named or unknown sizes, or the shape of such an input."""
    rank = rank if r.random() < 0.6 else r.randrange(6)
    shape = r.choices([0, 1, 2, 2, 4, 4, "N", "M", None], k=rank)
    if r.random() < 0.3:
        shape = r.choice([[], [1], [2], [4], [0], [2, 2]])
        data = np.reshape(r.choices(NUMBERS, k=int(np.prod(shape))), shape).astype(DTYPES[dtype])
        graph.initializer.append(onnx.numpy_helper.from_array(data, name))
        return
    if dtype == "int64" and r.random() < 0.7:
        graph.node.append(helper.make_node("Shape", [f"{name}_source"], [name]))
        name += "_source"
    code = helper.np_dtype_to_tensor_dtype(np.dtype(DTYPES[dtype]))
    graph.input.append(
        helper.make_tensor_value_info(name, code, shape if r.random() < 0.9 else None)
    )


def random_node(r, op):
    """A model of one node, which is roughly what its schema asks for, and often invalid."""
    domain, _, name = op.rpartition(".")
    version, dtypes, results, types = signature(r, op)
    graph, rank = onnx.GraphProto(name="g"), r.randint(1, 4)
    for index, dtype in enumerate(dtypes):
        add_operand(r, graph, f"x{index}", dtype, rank)
    inputs = [f"x{index}" if r.random() < 0.95 else "" for index in range(len(dtypes))]
    node = helper.make_node(name, inputs, [f"y{n}" for n in range(results)], domain=domain)
    for attribute, kind in types.items():
        kind = kind if kind in VALUES and r.random() < 0.97 else r.choice(list(VALUES))
        if r.random() < 0.97:
            node.attribute.append(helper.make_attribute(attribute, VALUES[kind](r), attr_type=kind))
    graph.node.append(node)
    graph.output.add(name="y0")
    opsets = {"": 18, domain: version if r.random() < 0.97 else 1}
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(*x) for x in opsets.items()])


def test_no_node_makes_a_rule_raise():
    r, outcomes = random.Random(0), collections.Counter()
    for op in OPERATORS * max(settings().max_examples // 10, 3):
        report = oa.analyze(oa.load(random_node(r, op)))
        outcomes[any(finding.severity == "error" for finding in report.findings)] += 1
    assert min(outcomes[True], outcomes[False]) > outcomes.total() / 5
