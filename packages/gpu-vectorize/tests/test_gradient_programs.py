"""Gradients of generated programs, against torch running them one element at a time."""

import textwrap
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_vectorize import from_source

torch = pytest.importorskip("torch")

NAMES = st.sampled_from("xyz")
# Every form is smooth and bounded, so that rounding cannot grow through a loop.
EXPRESSIONS = st.recursive(
    NAMES,
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "np.sin({0} * {1})",
                "np.tanh({0} - {1} + 0.25)",
                "({0} / (2 + np.cos({1})))",
                "({0} if {1} > 0.1 else -{1})",
                "(np.sqrt({0}) if {0} > 0.1 else {1})",
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=3,
)
CONDITIONS = st.builds("{} > {}".format, NAMES, st.sampled_from([-0.3, 0.2]))
ASSIGNMENTS = st.builds("{} = {}".format, NAMES, EXPRESSIONS) | st.just("x, y, z = y, z, x")


def indented(block):
    return block.map(lambda text: textwrap.indent(text, "    "))


def blocks(depth, exits=("return z * x",)):
    statements = [ASSIGNMENTS, st.builds("if {}: {}".format, CONDITIONS, st.sampled_from(exits))]
    if depth:
        side = indented(blocks(depth - 1, exits))
        body = indented(blocks(depth - 1, ("return y", "break", "continue")))
        statements += [
            st.builds("if {}:\n{}\nelse:\n{}".format, CONDITIONS, side, side),
            st.builds("for _ in range(n):\n{}".format, body),
        ]
    return st.lists(st.one_of(statements), min_size=1, max_size=2).map("\n".join)


PROGRAMS = indented(blocks(2)).map(
    "def f(x, y, n):\n    z = x * y\n{}\n    return x + y * z".format
)


def derivatives(function):
    """The gradient of each element, and a Hessian-vector product."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 12, dtype=torch.float64, generator=generator).requires_grad_()
    first = torch.autograd.grad(
        (function(x, y, torch.arange(12) % 3) * (x + y)).sum(), (x, y), create_graph=True
    )
    return *first, *torch.autograd.grad((first[0] - 2 * first[1]).sum(), (x, y))


@settings(max_examples=settings().max_examples // 2)
@given(PROGRAMS)
def test_first_and_second_derivatives(source):
    scope = {"np": SimpleNamespace(sin=torch.sin, cos=torch.cos, tanh=torch.tanh, sqrt=torch.sqrt)}
    exec(source, scope)
    expected = derivatives(lambda *arrays: torch.stack(list(map(scope["f"], *arrays))))
    torch.testing.assert_close(derivatives(from_source(source)), expected)
