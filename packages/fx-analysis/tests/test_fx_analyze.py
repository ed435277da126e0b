import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import register_flop_formula

import fx_analysis as fa
import graph_protocol as gp
from fx_programs import TRACERS, Function, dynamo, export, names
from graph_protocol.testing import check_conformance

ones = torch.ones
KB = 1024


def macs_of(module, *shapes):
    return fa.analyze(module, tuple(map(ones, shapes))).macs


ATTENTION = F.scaled_dot_product_attention
FUNCTIONS = [
    (torch.matmul, [(2, 1, 3, 4), (5, 4, 6)], 2 * 5 * 3 * 4 * 6),
    (torch.matmul, [(3, 4), (4,)], 12),
    (torch.matmul, [(4,), (4,)], 4),
    (torch.matmul, [(0, 4), (4, 2)], 0),
    (lambda c, a, b: c.addmm_(a, b), [(2, 4), (2, 3), (3, 4)], 24),
    (torch.addmv, [(2,), (2, 3), (3,)], 6),
    (torch.baddbmm, [(1,), (5, 2, 3), (5, 3, 4)], 120),
    (torch.addbmm, [(1,), (5, 2, 3), (5, 3, 4)], 120),
    (lambda a, b: torch.einsum("bik,bjk->bij", a, b), [(5, 2, 3), (5, 4, 3)], 120),
    (lambda a, b: torch.tensordot(a, b, 2), [(2, 3, 4), (3, 4, 5)], 120),
    (torch.vmap(torch.mm), [(5, 2, 3), (5, 3, 4)], 120),
    (lambda q: flex_attention(q, q, q), [(1, 2, 8, 16)], 2 * 8 * 8 * 32),
    (F.bilinear, [(7, 2), (7, 3), (5, 2, 3)], 7 * 5 * (2 * 3 + 3)),
    (lambda x, w: F.conv1d(x, w, stride=2), [(2, 3, 9), (5, 3, 3)], 2 * 5 * 4 * 3 * 3),
    (lambda x, w: F.conv2d(x, w, groups=2), [(4, 5, 5), (6, 2, 3, 3)], 6 * 9 * 2 * 9),
    (lambda x, w: F.conv_transpose2d(x, w, stride=2), [(1, 4, 5, 5), (4, 6, 3, 3)], 100 * 54),
    (ATTENTION, [(1, 12, 64, 64)] * 3, 6_291_456),
    (ATTENTION, [(2, 3, 4), (2, 5, 4), (2, 5, 6)], 2 * 3 * 5 * (4 + 6)),
    (lambda q, k: ATTENTION(q, k, k, enable_gqa=True), [(1, 4, 3, 8), (1, 2, 5, 8)], 12 * 5 * 16),
    (torch.cdist, [(64, 8), (30, 8)], 64 * 30 * 8),
    (lambda a, b: torch.cdist(a, b, p=1), [(2, 3, 8), (2, 5, 8)], 2 * 3 * 5 * 8),
    (F.pdist, [(5, 8)], 10 * 8),
    (torch.addr, [(1,), (3,), (4,)], 12),
    (torch.linalg.cross, [(5, 3), (1, 3)], 5 * 6),
    (torch.dist, [(5, 3), (3,)], 15),
    (lambda t, w: F.embedding_bag(w.long(), t, None, mode="sum"), [(9, 4), (2, 3)], 0),
    (
        lambda t, w: F.embedding_bag(w.long(), t, None, mode="sum", per_sample_weights=w),
        [(9, 4), (2, 3)],
        2 * 3 * 4,
    ),
    (torch.vmap(torch.outer), [(5, 2), (5, 3)], 30),
    (lambda a, b: torch.linalg.vecdot(a * a, b) * 2, [(6, 7), (7,)], 42),
    (lambda t: F.affine_grid(t, [2, 1, 4, 5], False), [(2, 2, 3)], 2 * 4 * 5 * 2 * 3),
    (lambda x: F.interpolate(x, 8, mode="linear").cummax(0)[0].lgamma(), [(1, 1, 4)], 0),
    (lambda x: (x * x).softmax(0).sum(), [(3, 3)], 0),
]


@pytest.mark.parametrize(("function", "shapes", "expected"), FUNCTIONS)
def test_macs_of_functions(function, shapes, expected):
    assert macs_of(Function(function), *shapes) == expected


# torch computes these with elementwise kernels and reductions.
COMPOSITES = [
    (torch.linalg.vecdot, [(6, 7), (6, 7)], 42),
    (torch.linalg.vecdot, [(7,), (7,)], 7),
    (lambda a, b: a.outer(b), [(3,), (4,)], 12),
    (torch.ger, [(3,), (4,)], 12),
    (torch.inner, [(3,), ()], 3),
    (torch.kron, [(2, 3), (4, 5)], 120),
    (lambda a, b: torch.einsum("i,j->ij", a, b), [(3,), (4,)], 12),
    (lambda a, b: torch.einsum("ik,kj->ij", a, b), [(3, 1), (1, 4)], 12),
    (lambda a, b: torch.tensordot(a.T, b, 2), [(4, 3), (3, 4)], 12),
    (nn.CosineSimilarity(), [(6, 7), (1, 7)], 42),
    (nn.PairwiseDistance(), [(6, 7), (6, 7)], 42),
    (F.triplet_margin_loss, [(6, 7)] * 3, 2 * 42),
]


@pytest.mark.parametrize(("function", "shapes", "expected"), COMPOSITES)
def test_macs_of_products_that_call_no_matmul(function, shapes, expected):
    assert macs_of(Function(function), *shapes) == expected
    layer = nn.Module()
    layer.function = function
    graph = fx.Graph()
    inputs = tuple(graph.placeholder(f"x{n}") for n in range(len(shapes)))
    is_layer = isinstance(function, nn.Module)
    graph.output(
        graph.call_module("function", inputs) if is_layer else graph.call_function(function, inputs)
    )
    assert macs_of(fx.GraphModule(layer, graph), *shapes) == expected


@pytest.mark.parametrize(
    "function",
    [
        torch.linalg.inv,
        torch.linalg.matrix_exp,
        torch.linalg.svdvals,
        torch.linalg.det,
        lambda x: torch.linalg.solve(x, x),
        lambda x: torch.cholesky_solve(x, x),
    ],
)
def test_a_product_without_a_rule_is_unknown(function):
    report = fa.analyze(Function(function), ones(4, 4))
    assert report.macs is None
    assert "has no formula" in report.unknown["macs"]


ENCODER = 10 * (4 * 8 * 8 + 2 * 8 * 16) + 2 * 5 * 5 * 2 * 8
LAYERS = [
    (nn.Linear(8, 3), 10 * 8 * 3),
    (nn.RNN(8, 3), 10 * 3 * (8 + 3)),
    (nn.GRU(8, 3), 10 * 9 * (8 + 3)),
    (nn.LSTM(8, 3, 2, bidirectional=True), 2 * 10 * 12 * (8 + 3 + 6 + 3)),
    (nn.LSTM(8, 3, bias=False), 10 * 12 * (8 + 3)),
    (nn.LSTM(8, 3, proj_size=2), 10 * (12 * (8 + 2) + 6)),
    (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), ENCODER),
]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("trace", [fx.symbolic_trace, lambda module: module], ids=["fx", "export"])
@pytest.mark.parametrize(("layer", "expected"), LAYERS)
def test_macs_of_layers(layer, expected, trace):
    assert macs_of(trace(nn.Sequential(layer)), (2, 5, 8)) == expected


@pytest.mark.parametrize("tracer", TRACERS)
def test_every_tracer_gives_the_same_costs(tracer):
    def program(q, w):
        return ATTENTION(q, q, q).relu() @ w

    inputs = ones(1, 12, 64, 64), ones(64, 2)
    module = TRACERS[tracer](program, *inputs)
    check_conformance(lambda: fa.FxGraph(module))
    report = fa.analyze(module, inputs)
    assert (report.macs, report.peak_bytes) == (6_291_456 + 768 * 64 * 2, 3 * 192 * KB + 512)
    if tracer != "symbolic_trace":
        assert fa.analyze(module).macs == report.macs


def test_a_backward_graph():
    def gradients(x, w):
        return torch.autograd.grad(F.conv2d(x, w).sum(), (x, w))

    inputs = ones(1, 2, 4, 4, requires_grad=True), ones(3, 2, 3, 3, requires_grad=True)
    assert fa.analyze(make_fx(gradients)(*inputs)).macs == 3 * (3 * 4 * 18)


def test_views_and_writes_take_no_memory_and_a_copying_reshape_does():
    def program(x):
        a = x.sin()
        corner = a.t()[0]
        a.mul_(2)
        return x.t().reshape(-1).sum() + corner

    report = fa.analyze(fx.symbolic_trace(program), ones(16, 16))
    timeline = [node.live_bytes for node in report.nodes]
    assert timeline == [*[2 * KB] * 5, 3 * KB, 3 * KB + 4, 2 * KB + 68]
    assert (report.peak_bytes, report.nodes[report.peak_node].name) == (3 * KB + 4, "sum_1")
    assert names(report.peak_tensors) == ["x", "sin", "reshape", "sum_1"]
    assert report.inputs == (gp.TensorRow(name="x", dtype="float32", shape=(16, 16), nbytes=KB),)


def test_working_memory_inside_one_call():
    report = fa.analyze(Function(lambda x: torch.einsum("ij,jk,kl", x, x, x)), ones(16, 16))
    assert report.peak_bytes == sum(tensor.nbytes for tensor in report.peak_tensors) == 3 * KB


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 4, bias=False)
        self.head.weight = self.body[0].weight

    def forward(self, x):
        return self.head(self.head(self.body(x)))


@pytest.mark.parametrize("trace", [fx.symbolic_trace, lambda module: module], ids=["fx", "export"])
def test_modules_and_tied_weights(trace):
    model = Blocks()
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    random_state = torch.get_rng_state()
    report = fa.analyze(trace(model), (ones(2, 4),))
    assert [(s.name, s.parent, s.macs, s.parameter_bytes) for s in report.scopes] == [
        ("Blocks", None, 96, 152),
        ("body", 0, 32, 152),
        ("body.0", 1, 32, 80),
        ("body.1", 1, 0, 72),
        ("head", 0, 64, 64),
    ]
    assert (report.macs, report.parameter_bytes, names(report.inputs)) == (96, 152, ["x"])
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_dynamo_passes_weights_as_arguments():
    report = fa.analyze(dynamo(Blocks().eval(), ones(2, 4)))
    assert names(report.scopes)[1:] == ["body", "body.0", "body.1", "head"]
    assert (report.macs, report.parameter_bytes, len(report.inputs)) == (96, 144, 1)


def test_a_model_too_large_to_exist():
    with torch.device("meta"):
        report = fa.analyze(nn.Linear(2**20, 2**20, bias=False), (ones(2**10, 2**20),))
    assert (report.macs, report.parameter_bytes, report.peak_bytes) == (2**50, 2**42, 2**33)


def test_an_accelerator_need_not_be_present():
    module = fx.symbolic_trace(lambda x: torch.ones(x.shape, device="cuda").mm(x).cpu())
    x = FakeTensor(FakeTensorMode(), ones(2, 2, device="meta"), torch.device("cuda:0"))
    report = fa.analyze(module, x)
    assert [node.device for node in report.nodes] == [None, "cuda:0", "cuda:0", "cpu"]
    assert report.macs == 8


def test_inference_mode_changes_nothing():
    program = torch.export.export(nn.Linear(4, 3), (ones(2, 4),))
    with torch.inference_mode():
        assert fa.analyze(program).macs == 24


def test_dynamic_shapes_follow_the_inputs(tmp_path):
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(nn.Linear(4, 3), (ones(2, 4),), dynamic_shapes=batch)
    torch.export.save(program, tmp_path / "model.pt2")
    program = fa.load(tmp_path / "model.pt2")
    assert (fa.analyze(program).macs, macs_of(program, (10, 4))) == (24, 120)
    with pytest.raises(gp.InputError, match=r"exported with the shape \(\w+, 4\), not \(2, 5\)"):
        macs_of(program, (2, 5))
    with pytest.raises(gp.InputError, match="do not fit"):
        macs_of(program, (2, 4), (2, 4))


def test_bad_arguments():
    module = fx.symbolic_trace(lambda x, y: x @ y)
    assert fa.analyze(module, {"y": ones(3, 4), "x": ones(2, 3)}).macs == 24
    assert macs_of(fx.symbolic_trace(lambda x, *rest: x @ rest[0]), (2, 3), (3, 4)) == 24
    with pytest.raises(gp.InputError, match="y needs an example"):
        macs_of(module, (2, 3))
    with pytest.raises(gp.InputError, match=r"takes \(x, y\)"):
        macs_of(module, 1, 1, 1)
    with pytest.raises(gp.InputError, match="cannot trace Linear"):
        macs_of(nn.Linear(2, 2), (3,))
    with pytest.raises(TypeError, match="needs example inputs"):
        fa.analyze(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="not str"):
        fa.analyze("model.pt2")


def test_a_node_that_cannot_run_is_unknown_and_says_why():
    report = fa.analyze(fx.symbolic_trace(lambda x: (x @ x).sin()), ones(2, 3))
    assert (report.macs, report.peak_bytes, report.parameter_bytes) == (None, None, 0)
    assert "matmul cannot run on fake tensors" in report.unknown["macs"]
    assert [(f.code, f.location) for f in report.findings] == [("unknown-cost", "matmul")]


def test_sizes_that_depend_on_data_are_unknown():
    report = fa.analyze(Function(lambda x: (x @ x)[x[0] > 0].sin()), ones(4, 4))
    assert (report.macs, report.peak_bytes, report.peak_tensors) == (64, None, ())
    assert report.unknown == {"peak_bytes": "a size depends on the data"}
    assert (report.nodes[0].live_bytes, report.outputs[0].nbytes) == (128, None)
    assert macs_of(Function(lambda x: x[x[0] > 0] @ x), (4, 4)) is None


def test_a_custom_operator_is_unknown_until_it_has_a_formula():
    @torch.library.custom_op("fx_tests::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    square.register_fake(torch.empty_like)
    program = export(square, ones(4, 4))
    report = fa.analyze(program)
    assert (report.macs, report.peak_bytes) == (None, 128)
    assert "fx_tests.square has no formula" in report.unknown["macs"]
    register_flop_formula(torch.ops.fx_tests.square)(lambda x, **_: 2 * x[0] ** 3)
    assert fa.analyze(program).macs == 64


def test_regions_and_their_savings():
    def program(x, bias):
        a = (x @ x + bias).view(-1)
        b = a.sigmoid() * a
        return b.view(16, 16) @ x, x.cos(), (x + torch.rand_like(x)).exp_()

    report = fa.analyze(export(program, ones(16, 16), ones(16)))
    regions = {tuple(report.nodes[i].name for i in r.nodes): r.saved_bytes for r in report.regions}
    # `add` is written once and read twice, and `sigmoid` is written and read.
    assert regions == {("add", "view", "sigmoid", "mul"): 5 * KB, ("add_1", "exp_"): 2 * KB}


def edges(report, kind):
    ends = [
        (report.nodes[e.source], report.nodes[e.target]) for e in report.edges if e.kind == kind
    ]
    return [(source.name, target.name) for source, target in ends]


def test_edges():
    report = fa.analyze(fx.symbolic_trace(lambda x: x.sin() + x.mul_(2)), ones(2))
    assert edges(report, "data") == [("sin", "add"), ("mul_", "add")]
    assert edges(report, "order") == [("sin", "mul_")]


def test_an_undecided_branch_counts_as_its_costlier_side():
    def program(x):
        return torch.cond(x.sum() > 0, lambda y: y @ y, lambda y: y @ y @ y, (x.sin(),))

    exported = export(program, ones(16, 16))
    check_conformance(lambda: fa.FxGraph(exported))
    assert len(gp.walk(fa.FxGraph(exported))) == 3
    report = fa.analyze(exported)
    assert (report.macs, report.peak_bytes) == (2 * 16**3, 4 * KB + 1)
    assert max(node.live_bytes for node in report.nodes) == report.peak_bytes
    assert [(s.kind, s.macs, s.taken, report.nodes[s.owner].op) for s in report.scopes[1:]] == [
        ("branch", 16**3, None, "cond"),
        ("branch", 2 * 16**3, None, "cond"),
    ]
    assert ("sin", "matmul_1") in edges(report, "capture")


def test_a_branch_that_the_shapes_decide():
    class Model(nn.Module):
        def forward(self, x):
            return torch.cond(x.shape[0] > 4, lambda x: x @ x.t() @ x, torch.sin, (x,))

    rows = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(Model(), (ones(3, 2),), dynamic_shapes=rows)
    report = fa.analyze(program)
    assert (report.macs, [scope.taken for scope in report.scopes[1:]]) == (0, [False, True])
    assert macs_of(program, (5, 2)) == 100


def counted(start, keep_going):
    def program(x):
        return while_loop(keep_going, lambda i, y: (i + 2, y @ x), (start(), x.clone()))

    return program


LOOPS = {
    "while": (counted(lambda: torch.tensor(1), lambda i, y: i < 10), 5, 64),
    "while from zeros": (counted(lambda: torch.zeros(()), lambda i, y: i < 6), 3, 64),
    "while on data": (counted(lambda: torch.tensor(0), lambda i, y: y.sum() < 9), None, 64),
    "scan": (lambda x: scan(lambda c, r: (c @ x.sin(), c + r), torch.zeros(4), x.cos()), 4, 16),
    "map": (lambda x: map_rows(lambda r, w: r @ w, x.sin(), x), 4, 16),
}


@pytest.mark.parametrize(("program", "iterations", "each"), LOOPS.values(), ids=LOOPS)
def test_loops(program, iterations, each):
    exported = export(program, ones(4, 4))
    check_conformance(lambda: fa.FxGraph(exported))
    report = fa.analyze(exported)
    body = report.scopes[-1]
    assert (body.kind, body.iterations, body.macs) == ("loop", iterations, each)
    assert report.macs == (iterations and iterations * each)
    assert report.peak_bytes >= 3 * 64
    assert iterations or "iterations depend on the data" in report.unknown["macs"]


def test_autocast_and_outlined_graphs_are_functions():
    def program(x):
        with torch.autocast("cpu"):
            return x @ x

    module = export(program, ones(4, 4)).module()
    report = fa.analyze(fa.outline(module, fa.partition(module, lambda node: True)))
    assert (report.macs, report.outputs[0].dtype) == (64, "bfloat16")
    assert {scope.kind for scope in report.scopes} >= {"graph", "function"}


@pytest.mark.parametrize("trace", [fx.symbolic_trace, lambda module: module], ids=["fx", "export"])
def test_a_node_has_its_inputs_and_weights_in_order(trace):
    report = fa.analyze(trace(nn.Sequential(nn.Conv1d(2, 3, 1, stride=2))), ones(1, 2, 4))
    (node,) = report.nodes
    assert [tensor.shape for tensor in node.inputs] == [(1, 2, 4), (3, 2, 1), (3,)]
    assert names(node.inputs)[1:] == names(report.weights) == ["0.weight", "0.bias"]
    assert [t.id for t in node.inputs] == [t.id for t in (*report.inputs, *report.weights)]
    assert node.attributes.get("stride") == "[2]" or "stride=(2,)" in node.attributes["layer"]
    assert (node.outputs[0].id, report.given) == (report.outputs[0].id, report.inputs)


def test_an_item_of_a_tuple_and_a_capture_keep_their_identity():
    def program(x):
        a, b = x.chunk(2)
        return torch.cond(x.sum() > 0, lambda: b * b, lambda: b + 1, ()), a

    report = fa.analyze(export(program, ones(4)))
    nodes = {node.name: node for node in report.nodes}
    assert nodes["chunk"].attributes == {"chunks": "2", "dim": "0"}
    assert [t.id for t in nodes["getitem_1"].inputs] == [nodes["chunk"].outputs[1].id]
    b = nodes["getitem_1"].outputs[0].id
    assert [t.id for t in nodes["mul"].inputs] == [b, b]
    assert [[t.id for t in scope.captures] for scope in report.scopes[1:]] == [[b], [b]]


def test_a_dynamic_dynamo_graph_passes_floats_as_tensors():
    reports = []

    def backend(graph, inputs):
        reports.extend([fa.analyze(graph, tuple(inputs)), fa.analyze(graph)])
        return graph

    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    torch.compile(model, backend=backend, dynamic=True)(torch.randn(4, 8))
    assert [report.macs for report in reports[-2:]] == [256, 256]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_packed_quantized_weights_are_counted():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 32))
    model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    report = fa.analyze(fx.symbolic_trace(model), torch.randn(2, 64))
    sizes = [64 * 64 + 4 * 64, 64 * 32 + 4 * 32]
    assert [node.parameter_bytes for node in report.nodes] == sizes
    assert sum(sizes) <= report.parameter_bytes <= sum(sizes) + 32  # and a few scales
    assert report.macs in (None, 2 * 64 * 96)


def test_a_result_may_be_any_object_that_holds_tensors():
    class Cache:
        def __init__(self, *layers):
            self.layers, self.itself = list(layers), self

    class Decoder(nn.Linear):
        def forward(self, x):
            return {"y": x + 1, "cache": Cache(Cache(super().forward(x)))}

    model = Decoder(4, 8)
    report = fa.analyze(model, torch.ones(2, 4))
    assert (report.macs, [t.shape for t in report.outputs]) == (64, [(2, 4), (2, 8)])
    assert not model._forward_hooks


@pytest.fixture(scope="module")
def dynamic():
    class Model(nn.Module):
        def forward(self, x, y, pairs):
            return x @ y, pairs.view(-1, 2)

    rows, depth = torch.export.Dim("rows", min=4, max=64), torch.export.Dim("depth")
    shapes = {0: rows, 1: depth}, {0: depth}, {0: 2 * torch.export.Dim("half")}
    inputs = torch.ones(5, 6), torch.ones(6, 3), torch.ones(8)
    return torch.export.export(Model(), inputs, dynamic_shapes=shapes)


def test_shapes_set_the_dynamic_sizes_and_all_that_share_them(dynamic):
    report = fa.analyze(dynamic, shapes={"x": (None, 1), "pairs": [20]})
    assert [t.shape for t in report.given] == [(5, 1), (1, 3), (20,)]
    assert (report.macs, report.outputs[1].shape) == (15, (10, 2))


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"z": (1,)}, "no input or dimension 'z'; the program takes x"),
        ({"x": (8,)}, r"which cannot be \[8\]"),
        ({"x": (8, -1)}, r"which cannot be \[8, -1\]"),
        ({"x": (65, 2)}, "axis 0 of x cannot be 65: .* at most 64"),
        ({"x": (3, 2)}, "at least 4"),
        ({"y": (6, 4)}, "axis 1 of y was exported with the fixed size 3"),
        ({"x": (8, 2), "y": (7, 3)}, "axis 0 of y cannot be 7, since axis 1 of x makes it 2"),
        ({"pairs": (7,)}, "which cannot be 7"),
        ({"x": (8, 10**30)}, "elements"),
    ],
)
def test_shapes_that_were_not_exported_are_refused(dynamic, shapes, cause):
    with pytest.raises(gp.InputError, match=cause):
        fa.analyze(dynamic, shapes=shapes)
