import copy
import operator

import pytest
import torch
from torch import fx, nn

import fx_analysis as fa
from fx_programs import TRACERS, calls, export, is_add, names
from graph_protocol import CycleError, InputError

VIEWS = {
    "itself": lambda x: x,
    "view": lambda x: x.view(-1),
    "view of a view": lambda x: x.t()[0].unsqueeze(0),
    "split": lambda x: x.split(1)[0],
    "detach": lambda x: x.detach(),
    "reshape": lambda x: torch.reshape(x, (1,)),
    "to": lambda x: x.to(torch.float32),
    "einsum": lambda x: torch.einsum("ij->ji", x),
    "broadcast": lambda x: torch.broadcast_tensors(x, x)[1],
}


def outlined(module, supported):
    return fa.outline(module, fa.partition(module.graph, supported))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_between_reads(tracer, view):
    def program(x):
        alias = view(x)
        a = x + 1
        alias.mul_(2)
        b = x + 1
        return a + b

    x = torch.ones(1, 1)
    result = outlined(TRACERS[tracer](program, x), is_add)(x)
    assert (result[0].item(), x.item()) == (5, 2)


def test_a_write_to_other_memory_splits_nothing():
    def program(x):
        a = x + 1
        scratch = x.clone().mul_(2)
        return a + x, scratch

    assert len(fa.partition(fx.symbolic_trace(program).graph, is_add)) == 1


@pytest.mark.parametrize("tracer", TRACERS)
def test_random_draws_keep_their_order(tracer):
    def program(x):
        a = x + 1
        noise = torch.randn_like(x)
        return a + torch.rand_like(a), noise

    x = torch.ones(4)
    module = outlined(TRACERS[tracer](program, x), lambda node: "randn" not in str(node.target))
    torch.manual_seed(0)
    expected = program(x)
    torch.manual_seed(0)
    torch.testing.assert_close(tuple(module(x)), expected)


def test_merging_makes_no_cycle():
    def program(x, y):
        a1, b1 = x + 1, y + 2
        return a1 + b1.sin(), b1 + a1.cos()

    module = fx.symbolic_trace(program)
    regions = fa.partition(module.graph, is_add)
    assert sorted(map(len, regions)) == [1, 1, 2]
    inputs = torch.randn(3), torch.randn(3)
    torch.testing.assert_close(fa.outline(module, regions)(*inputs), program(*inputs))
    a1, b1, a2, b2 = filter(is_add, module.graph.nodes)
    with pytest.raises(CycleError, match="region_0 -> cos -> region_1 -> sin -> region_0"):
        fa.outline(module, [[a1, a2], [b1, b2]])


def test_nothing_to_do():
    module = fx.symbolic_trace(lambda x: (x,))
    assert fa.partition(module.graph, lambda node: True) == []
    assert fa.outline(module, [])(7) == (7,)


def test_nothing_crosses_a_change_of_grad_mode():
    def program(x):
        a = x + 1
        with torch.no_grad():
            b = a + 1
        return a + 1, b

    x = torch.ones(2, requires_grad=True)
    results = outlined(TRACERS["dynamo"](program, x), is_add)(x)
    assert [result.requires_grad for result in results] == [True, False]


def test_key_and_max_size():
    graph = fx.symbolic_trace(lambda x: (x + 1 + 2 + 3) * 4 * 5).graph
    by_target = fa.partition(graph, lambda node: True, key=lambda node: node.target)
    assert list(map(names, by_target)) == [["add", "add_1", "add_2"], ["mul", "mul_1"]]
    assert list(map(len, fa.partition(graph, lambda node: True, max_size=2))) == [2, 2, 1]


def test_outline_keeps_metadata_and_signature_and_leaves_its_argument_alone():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.region_0 = nn.Linear(2, 2)

        def forward(self, batch, *, scale):
            return {"y": (self.region_0(batch["x"]) + 1).relu() * scale}

    args, kwargs = ({"x": torch.randn(2)},), {"scale": torch.randn(2)}
    module = torch.export.export(Model(), args, kwargs).module()
    code, children = module.code, dict(module.named_children())
    result = outlined(module, lambda node: node.name in ("add", "relu"))
    torch.testing.assert_close(result(*args, **kwargs), module(*args, **kwargs))
    assert (module.code, dict(module.named_children())) == (code, children)
    assert module.graph.owning_module is module
    assert result.region_0.weight is module.region_0.weight
    assert names(result.region_1.graph.nodes) == ["linear", "add", "relu", "output"]
    original = {node.name: node for node in module.graph.nodes}
    for node in list(result.region_1.graph.nodes)[:-1]:
        assert node.meta == original[node.name].meta
        assert node.meta is not original[node.name].meta


def test_an_outlined_branch_is_still_a_nested_graph():
    x = torch.ones(2)
    module = export(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x).graph_module
    result = outlined(module, lambda node: True)
    torch.testing.assert_close(result(-x), (x.cos(),))
    assert fa.effects(calls(result.graph)[0]).pure


def test_outline_refuses_bad_regions():
    module, other = (fx.symbolic_trace(lambda x: x + 1) for _ in range(2))
    x, add, _ = module.graph.nodes
    with pytest.raises(InputError, match="add is in both region_0 and region_1"):
        fa.outline(module, [[add], [add]])
    for stranger in (x, calls(other.graph)[0]):
        with pytest.raises(InputError, match="is not a call in this module's graph"):
            fa.outline(module, [[stranger]])
    with pytest.raises(TypeError, match="a GraphModule or an ExportedProgram, not Linear"):
        fa.outline(nn.Linear(2, 2), [])


def test_many_residual_blocks():
    graph = fx.Graph()
    x = graph.placeholder("x")
    for _ in range(2000):
        y = graph.call_function(torch.matmul, (graph.call_function(torch.sin, (x,)), x))
        y = graph.call_function(torch.relu, (graph.call_function(torch.neg, (y,)),))
        x = graph.call_function(operator.add, (x, y))
    graph.output(x)
    regions = fa.partition(graph, lambda node: node.target is not torch.matmul)
    assert list(map(len, regions)) == [1, *[4] * 1999, 3]


class Block(nn.Module):
    def __init__(self, scale=2.0):
        super().__init__()
        self.norm, self.dense, self.scale = nn.LayerNorm(4), nn.Linear(4, 8), scale
        self.register_buffer("bias", torch.randn(4), persistent=False)

    def forward(self, x):
        value, gate = self.dense(self.norm(x)).chunk(2, -1)
        return x + value * gate.sigmoid() * self.scale + self.bias


def test_outline_takes_what_partition_takes():
    model, x = Block(), torch.randn(3, 4)
    for graph in (torch.export.export(model, (x,)), fx.symbolic_trace(model).graph):
        result = fa.outline(graph, fa.partition(graph, lambda node: True))
        assert [node.target for node in calls(result.graph)].count("region_0") == 1
        torch.testing.assert_close(result(x), model(x))


@pytest.mark.parametrize("exported", [False, True])
def test_outline_keeps_the_state_dict(exported):
    model, x = nn.Sequential(Block()), torch.randn(3, 4)
    model.register_buffer("unsaved", torch.ones(1), persistent=False)
    model.spare = nn.Parameter(torch.ones(1))
    module = torch.export.export(model, (x,)).module() if exported else fx.symbolic_trace(model)
    result = outlined(module, lambda node: True)
    assert result.state_dict().keys() == module.state_dict().keys()
    state = {name: torch.randn_like(value) for name, value in module.state_dict().items()}
    result.load_state_dict(state)
    assert torch.equal(model[0].dense.weight, state["0.dense.weight"])
    torch.testing.assert_close(result(x), model(x))
    torch.testing.assert_close(copy.deepcopy(result)(x), model(x))


def test_items_stay_with_their_tuple_even_across_a_write():
    def program(x):
        halves = torch.ops.aten.split.Tensor(x, 1)
        x.mul_(2)
        return halves[0] + halves[1]

    module = fx.symbolic_trace(program)
    split = calls(module.graph)[0]
    split.meta["val"] = [torch.ones(1)] * 2
    regions = fa.partition(module, lambda node: node is split, max_size=1)
    assert list(map(names, regions)) == [[split.name, "getitem", "getitem_1"]]
    assert fa.outline(module, regions)(torch.ones(2)).item() == 4
    assert fa.partition(module, lambda node: node.target is operator.getitem) == []


def shared(graph):
    regions = [region for group in fa.repeated_regions(graph) for region in group]
    result = fa.outline(graph, regions, share=True)
    return result, [n.target for n in calls(result.graph) if str(n.target).startswith("region")]


class Stack(nn.Sequential):
    def forward(self, x):
        hidden = [x]
        for block in self:
            hidden.append(block(hidden[-1]))
        return hidden[-1].exp(), hidden[2]


@pytest.mark.parametrize("exported", [False, True])
def test_equal_layers_share_one_submodule_and_keep_their_own_weights(exported):
    model, x = Stack(*(Block() for _ in range(4))), torch.randn(3, 4)
    graph = torch.export.export(model, (x,)) if exported else fx.symbolic_trace(model)
    result, targets = shared(graph)
    assert targets == ["region_0"] * 4
    assert len(calls(result.region_0.graph)) == 10
    torch.testing.assert_close(result(x), model(x))


@pytest.mark.parametrize(("one", "other"), [(2.0, 3.0), (0.0, -0.0), (1, 1.0), (1, True)])
def test_regions_that_differ_in_a_literal_are_not_shared(one, other):
    module = fx.symbolic_trace(lambda x: (-(x * one), -(x * other), -(x * one)))
    nodes = calls(module.graph)
    result = fa.outline(module, [nodes[:2], nodes[2:4], nodes[4:]], share=True)
    assert list(dict(result.named_children())) == ["region_0", "region_1"]
    assert repr(result(torch.tensor(3))) == repr(module(torch.tensor(3)))


def test_a_shared_submodule_returns_what_any_copy_needs():
    def program(x):
        first = x.sin()
        return (first + 1).sin() + 1, first

    x = torch.randn(3)
    result, targets = shared(fx.symbolic_trace(program))
    assert targets == ["region_0"] * 2
    torch.testing.assert_close(result(x), program(x))


def test_branches_are_shared_only_if_their_bodies_match():
    def program(x):
        for step in (torch.sin, torch.sin, torch.exp):
            x = torch.cond(x.sum() > 0, step, torch.cos, (x,))
        return x

    x = torch.ones(2)
    module = export(program, x).graph_module
    conds = [node for node in calls(module.graph) if node.name.startswith("cond")]
    result = fa.outline(module, [[node] for node in conds], share=True)
    called = [node.target for node in result.graph.nodes if node.op == "call_module"]
    assert called == ["region_0", "region_0", "region_2"]
    torch.testing.assert_close(result(x), (program(x),))
