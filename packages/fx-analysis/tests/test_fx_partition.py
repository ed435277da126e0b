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
    with pytest.raises(TypeError, match="expected a GraphModule"):
        fa.outline(module.graph, [])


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
