"""Ordinary exports, each with something that a `.pt2` file stores in a way of its own."""

import collections

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.while_loop import while_loop
from torch.export import Dim, export
from torch.utils import _pytree as pytree

from fx_programs import Function

Pair = collections.namedtuple("Pair", "low high")
pytree._register_namedtuple(Pair, serialized_type_name="fx_exports.Pair")


class Weights(nn.Module):
    """Views of one storage, odd names, a constant and a buffer that the call writes."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"it's-1": nn.Sequential(nn.Linear(4, 4)), "größe": nn.Tanh()})
        self.register_buffer("table", torch.rand(3, 4))
        self.register_buffer("columns", self.table.T[1:])
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=False)
        self.register_buffer("nothing", torch.empty(0, 3))
        self.scale = torch.rand(4).bfloat16()

    def forward(self, input):
        self.calls.add_(1)
        y = self.layers["größe"](self.layers["it's-1"](input)) * self.scale
        return y @ self.table.T + self.columns.sum() + self.calls + torch.tensor([1.0, 2, 3])


class Everything(nn.Module):
    """Keywords, constants, dynamic sizes, guards, a weight and a branch."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, batch, count, *, mode, scale, mask=None):
        x = F.gelu(self.layer(batch["x"]), approximate=mode) * scale + count
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        if x.shape[0] > 3:
            y = y.reshape(x.shape[0] * 2, 2)
        return {'the model\'s "y"': y.masked_fill(y > 9, -torch.inf), "none": mask}


def _everything():
    arguments = {"x": torch.randn(6, 4)}, 2
    keywords = {"mode": "tanh", "scale": 0.5, "mask": None}
    shapes = dict.fromkeys(["count", *keywords]) | {"batch": {"x": {0: Dim.AUTO}}}
    return export(Everything(), arguments, keywords, dynamic_shapes=shapes)


def _dynamic(function, *inputs, **options):
    shapes = pytree.tree_map(lambda x: [Dim.AUTO] * x.ndim, inputs)
    return export(Function(function), inputs, dynamic_shapes=(shapes,), **options)


def _guarded(batch):
    x = batch["a b"]
    assert x.shape[0] % 2 == 0 and x.shape[0] ** 2 > 2 * x.shape[1] + 1 and 2 ** x.shape[1] > 9
    return x.reshape(x.shape[0] // 2, -1)


def _resized(x):
    y = F.interpolate(F.max_pool2d(x, 3, 2, ceil_mode=True), scale_factor=1.5, mode="bilinear")
    return y[..., : torch.sym_min(x.shape[2], 5)] / x.shape[3] ** 0.5, x.shape[2] * x.shape[3]


def _data_dependent(x):
    count = (x > 0).sum().item()
    torch._check(count < 100)
    return x[x > 0] * count, x.max().item()


def _modes(x):
    with torch.no_grad(), torch.autocast("cpu"):
        y = x @ x.T
    return Pair(*y.aminmax(dim=0))


def _loop(x):
    return while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (torch.tensor(0), x))


def _derived():
    n = Dim("n", max=50)
    inputs, shapes = (torch.ones(4), torch.ones(9)), ({0: n}, {0: 2 * n + 1})
    return export(Function(lambda x, y: x + y[1::2]), inputs, dynamic_shapes=(shapes,))


def _without_examples():
    program = export(nn.ReLU(), (torch.ones(2),))
    program.example_inputs = None
    return program


ORDINARY = {
    "everything": _everything,
    "weights": lambda: export(Weights(), (torch.randn(2, 4),)),
    "functional": lambda: export(Weights(), (torch.randn(2, 4),)).run_decompositions({}),
    "strict": lambda: _dynamic(lambda x: F.relu(x.flatten()[3:]), torch.ones(5, 6), strict=True),
    "guards": lambda: _dynamic(_guarded, {"a b": torch.randn(8, 6)}),
    "derived sizes": _derived,
    "sizes through floats": lambda: _dynamic(_resized, torch.randn(2, 3, 16, 18)),
    "a power": lambda: _dynamic(lambda x: x.new_ones(2 ** x.shape[0]), torch.ones(3)),
    "sizes from data": lambda: export(Function(_data_dependent), (torch.randn(9),)),
    "modes": lambda: export(Function(_modes), (torch.randn(3, 4),)),
    "loop": lambda: export(Function(_loop), (torch.randn(3),)),
    "no examples": _without_examples,
}
if torch.__version__ >= "2.13":  # which is the first to save it
    ORDINARY["vmap"] = lambda: export(Function(torch.vmap(torch.sum)), (torch.randn(3, 4),))


def assert_same_program(actual, expected):
    assert str(actual) == str(expected)
    assert actual.call_spec == expected.call_spec
    for name in ("state_dict", "constants"):
        ours, theirs = getattr(actual, name), getattr(expected, name)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)
        kinds = [[(type(x), x.requires_grad) for x in each.values()] for each in (ours, theirs)]
        assert kinds[0] == kinds[1]
    if expected.example_inputs is None:
        assert actual.example_inputs is None
        return
    ours, theirs = (
        x.module()(*x.example_inputs[0], **x.example_inputs[1]) for x in (actual, expected)
    )
    assert pytree.tree_structure(ours) == pytree.tree_structure(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
