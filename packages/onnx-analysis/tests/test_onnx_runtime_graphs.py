"""Generated graphs against ONNX Runtime."""

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from graph_protocol import InputError
from onnx_analysis.runtime import InferenceSession
from onnx_runtime_checks import agreeing, normal, reference
from thresholds import SETTINGS, thresholds

sizes = st.sampled_from([1, 2, 3, 4, 5, 8, 17])


class Graph:
    """A model that grows by a node at a time. ONNX Runtime gives the value of each result."""

    def __init__(self, draw, opsets=(11, 13, 18, 21)):
        self.draw, self.opset = draw, draw(st.sampled_from(opsets))
        self.nodes, self.weights, self.feed, self.values, self.results = [], [], {}, {}, []

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def integers(self, low, high, count):
        return [self.draw(st.integers(low, high)) for _ in range(count)]

    def operand(self, array, *, fed=None):
        """An input, a weight, or a constant that depends on the shape of an input.

        A fed shape or axis makes the trace wait for its value.
        """
        name, array = f"v{len(self.values)}", np.asarray(array)
        self.values[name] = array
        kind = "input" if fed else self.pick("weight", "input", "weight", "shaped")
        if kind == "input":
            self.feed[name] = array
        elif kind == "weight":
            self.weights.append(numpy_helper.from_array(array, name))
        else:
            self.feed[f"{name}_like"] = np.zeros(array.shape, "f")
            self.weights.append(numpy_helper.from_array(array.ravel(), f"{name}_flat"))
            self.nodes += [
                helper.make_node("Shape", [f"{name}_like"], [f"{name}_shape"]),
                helper.make_node("Reshape", [f"{name}_flat", f"{name}_shape"], [name]),
            ]
        return name

    def floats(self, *shape, fed=None):
        return self.operand(normal(*shape, seed=len(self.values)), fed=fed)

    def axis(self, x):
        return self.draw(st.integers(-self.values[x].ndim, self.values[x].ndim - 1))

    def add(self, op, *inputs, axes=None, since=13, **attributes):
        """`axes` is an attribute before the opset `since`, and an operand from then on."""
        if axes is not None:
            attributes |= {"axes": axes} if self.opset < since else {}
            inputs += () if self.opset < since else (self.operand(axes),)
        name = f"v{len(self.values)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        try:
            (self.values[name],) = reference(self.model([name])).run(None, self.feed)
        except Exception:  # The attributes do not fit the shapes.
            assume(False)
        assume(self.values[name].size < 50_000)
        self.results.append(name)
        return name

    def model(self, outputs):
        inputs = [
            helper.make_tensor_value_info(
                k, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
            )
            for k, x in self.feed.items()
        ]
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(self.nodes, "g", inputs, results, self.weights)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10
        )

    def check(self):
        outputs = dict.fromkeys([self.results[-1], self.pick(*self.results)])
        for name in SETTINGS:
            with thresholds(name):
                agreeing(self.model(outputs), self.feed, self.feed, tolerance=3e-5)


def unary(g, x, shape):
    return g.add(g.pick("Relu", "Tanh", "Sigmoid", "Neg", "Erf", "Softplus", "Elu", "Abs"), x)


def binary(g, x, shape):
    alike = [
        name for name in g.results if g.values[name].shape == shape and g.values[name].dtype == "f"
    ]
    other = g.floats(*(g.pick(1, size) for size in shape[g.pick(0, 1) :]))
    return g.add(g.pick("Add", "Sub", "Mul", "Max", "Min"), x, g.pick(other, *alike))


def where(g, x, shape):
    return g.add("Where", g.add("Less", g.floats(*shape[1:]), g.floats()), x, g.floats(shape[-1]))


def reduction(g, x, shape):
    op = g.pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2", "ReduceL1")
    keep = len(shape) == 1 or g.pick(0, 1)
    return g.add(op, x, axes=[g.axis(x)], since=13 if op == "ReduceSum" else 18, keepdims=int(keep))


def softmax(g, x, shape):
    return g.add(g.pick("Softmax", "LogSoftmax"), x, axis=g.axis(x))


def cumulative(g, x, shape):
    return g.add("CumSum", x, g.operand(g.axis(x)), exclusive=g.pick(0, 1), reverse=g.pick(0, 1))


def transpose(g, x, shape):
    return g.add("Transpose", x, perm=g.draw(st.permutations(range(len(shape)))))


def reshape(g, x, shape):
    last = g.add("Gather", g.add("Shape", x), g.operand([g.axis(x)]))
    return g.add("Reshape", x, g.add("Concat", g.operand([-1]), last, axis=0))


def unsqueeze(g, x, shape):
    spread = g.add("Unsqueeze", x, axes=[g.pick(0, -1)])
    return g.add("Expand", spread, g.operand([2 if g.values[spread].shape[-1] == 1 else 1]))


def slice_(g, x, shape):
    ends = [g.pick(-9, -2, -1, 0, 1, 3, 2**62, -(2**62)) for _ in range(2)]
    return g.add("Slice", x, *(g.operand([n]) for n in (*ends, g.axis(x), g.pick(1, 1, 2, -1, -3))))


def concat(g, x, shape):
    return g.add("Concat", x, g.pick(x, g.floats(*shape)), axis=g.axis(x))


def pad(g, x, shape):
    mode = g.pick("constant", "edge", "reflect", *["wrap"] * (g.opset > 18))
    widths = [g.draw(st.integers(0, min(2, size - 1))) for size in shape * 2]
    return g.add("Pad", x, g.operand(widths), *[g.floats()] * (mode == "constant"), mode=mode)


def tile(g, x, shape):
    return g.add("Tile", x, g.operand(g.integers(1, 2, len(shape))))


def gather(g, x, shape):
    axis = g.axis(x)
    indices = np.reshape(g.integers(-shape[axis], shape[axis] - 1, 4), g.pick((4,), (2, 2)))
    return g.add("Gather", x, g.operand(indices), axis=axis)


def elements(g, x, shape):
    axis = g.axis(x)
    order = g.operand(normal(*shape).argsort(axis))
    if g.pick(True, False):
        return g.add("GatherElements", x, order, axis=axis)
    return g.add("ScatterElements", x, order, g.floats(*shape), axis=axis)


def by_coordinates(g, x, shape):
    places = g.operand([[g.draw(st.integers(-n, n - 1)) for n in shape[: g.pick(1, 2)]]])
    picked = g.add("GatherND", x, places)
    return g.add("ScatterND", x, places, g.add("Neg", picked))


def triangle(g, x, shape):
    if g.opset < 14 or len(shape) < 2:
        return x
    return g.add("Trilu", x, g.operand(g.pick(-20, -1, 0, 2)), upper=g.pick(0, 1))


def product(g, x, shape):
    return g.add("MatMul", x, g.floats(shape[-1], g.draw(sizes)))


def einsum(g, x, shape):
    equation = g.pick("...i,ji->...j", "...i,ij->j...", "...i,ij", "...i,ii->...i")
    return g.add("Einsum", x, g.floats(shape[-1], shape[-1]), equation=equation)


STEPS = [
    *(unary, binary, where, reduction, softmax, cumulative, transpose, reshape, unsqueeze, slice_),
    *(concat, pad, tile, gather, elements, by_coordinates, triangle, product, einsum),
]


@given(st.data())
def test_chains_of_operators(data):
    g = Graph(data.draw)
    x = g.floats(*data.draw(st.lists(sizes, min_size=1, max_size=3)))
    for step in data.draw(st.lists(st.sampled_from(STEPS), min_size=2, max_size=6)):
        if g.values[x].size and g.values[x].ndim < 6:
            x = step(g, x, g.values[x].shape)
    g.check()


def placement(g, rank, *, dilates):
    options = {
        "strides": g.integers(1, 3, rank),
        "auto_pad": g.pick("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    }
    kernel = g.integers(1, 4, rank)
    if options["auto_pad"] == "NOTSET":
        options["pads"] = [g.draw(st.integers(0, size - 1)) for size in kernel * 2]
        options |= {"dilations": g.integers(1, 2, rank)} if dilates else {}
    elif options["auto_pad"] != "VALID":
        options["strides"] = list(map(min, options["strides"], kernel))
    return kernel, options


def image(g, channels, rank):
    lengths = [g.pick(7, 8, 1, 2, *[11, 12] * (rank < 3)) for _ in range(rank)]
    return g.floats(g.pick(1, 2), channels, *lengths, fed=g.pick(True, True, None))


@given(st.data())
def test_convolutions(data):
    g = Graph(data.draw)
    rank, groups, inner, outer = (
        g.pick(1, 2, 2, 3),
        g.pick(1, 1, 3),
        g.pick(1, 2, 5),
        g.pick(1, 2, 4, 9),
    )
    kernel, options = placement(g, rank, dilates=True)
    if rank == 2 and g.pick(False, False, True):  # what Winograd's algorithm takes
        kernel, options = [3, 3], {"strides": [1, 1], "pads": g.integers(0, 2, 4)}
    x, bias = image(g, groups * inner, rank), [g.floats(groups * outer)] * g.pick(0, 1)
    if g.pick(True, False):
        y = g.add(
            "Conv", x, g.floats(groups * outer, inner, *kernel), *bias, group=groups, **options
        )
    else:
        options["output_padding"] = [g.draw(st.integers(0, n - 1)) for n in options["strides"]]
        weight = g.floats(groups * inner, outer, *kernel)
        y = g.add("ConvTranspose", x, weight, *bias, group=groups, **options)
    g.add("Relu", y)
    g.check()


@given(st.data())
def test_pooling(data):
    g = Graph(data.draw)
    op, rank = g.pick("MaxPool", "AveragePool"), g.pick(1, 2, 2, 3)
    kernel, options = placement(g, rank, dilates=op == "MaxPool")
    options |= {"count_include_pad": g.pick(0, 1)} if op == "AveragePool" else {}
    options |= {"ceil_mode": g.pick(0, 1)} if options["auto_pad"] == "NOTSET" else {}
    y = g.add(op, image(g, g.pick(1, 3), rank), kernel_shape=kernel, **options)
    # For a window that sees only padding, the standard gives no value.
    assume((abs(g.values[y]) < 1e30).all())
    g.check()


@given(st.data())
def test_resize(data):
    g = Graph(data.draw, opsets=(13, 18, 19))
    options = {
        "mode": g.pick("nearest", "linear", "cubic"),
        "nearest_mode": g.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        "coordinate_transformation_mode": g.pick(
            "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
        ),
    }
    x = image(g, 3, 2)
    if g.pick(True, False):
        target = [g.operand(np.float32([1, 1, g.pick(0.5, 0.7, 1, 2, 3), g.pick(0.3, 1.5, 2)]))]
    else:
        target = ["", g.operand([*g.values[x].shape[:2], *g.integers(1, 20, 2)])]
    g.add("Resize", x, "", *target, **options)
    g.check()


@given(st.data())
def test_attention(data):
    g = Graph(data.draw, opsets=(23,))
    batch, groups, share, queries, keys, depth = (
        g.pick(*x) for x in [(1, 2), (1, 2), (1, 3), (1, 5, 20), (2, 9, 33), (4, 12)]
    )
    operands = [
        g.floats(batch, heads, length, depth, fed=True)
        for heads, length in ((groups * share, queries), (groups, keys), (groups, keys))
    ]
    mask = normal(*g.pick((), (batch, 1)), queries, keys)
    mask[..., 0] = 1
    operands += g.pick([], [g.operand(mask)], [g.operand(mask > 0)])
    g.add("Attention", *operands, is_causal=g.pick(0, 1), softcap=g.pick(0.0, 2.0))
    g.check()


@given(st.data())
def test_bad_attributes_are_refused_or_harmless(data):
    op = data.draw(st.sampled_from(["Conv", "ConvTranspose", "MaxPool"]))
    numbers = st.lists(st.integers(-2, 7), min_size=1, max_size=4)
    names = st.sampled_from(["strides", "dilations", "pads"])
    attributes = data.draw(st.dictionaries(names, numbers, min_size=1))
    g = Graph(data.draw, opsets=(18,))
    operands = g.floats(1, 2, 5, 5, fed=True), g.floats(2, 2, 3, 3)
    node = helper.make_node(
        op, operands[: 1 + (op != "MaxPool")], ["y"], kernel_shape=[3, 3], **attributes
    )
    g.nodes.append(node)
    try:
        (result,) = InferenceSession(g.model(["y"]), fallback=False).run(None, g.feed)
    except InputError as error:
        assert f"g/{op}(y): {op} cannot take" in str(error)
    else:
        assert min(min(each) for each in attributes.values()) >= 0
        assert not np.isnan(result).any()
