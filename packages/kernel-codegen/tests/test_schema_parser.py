"""The schema parser, fuzzed, and against the parser inside PyTorch."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("yaml")

from kernel_codegen._schema.model import Argument, Default, OperatorName, Schema, Type
from kernel_codegen._schema.parser import parse_schema

names = st.from_regex(r"x[a-z0-9_]{0,4}", fullmatch=True)
integers = st.integers(-(2**63) + 1, 2**63 - 1)
VALUES = {
    "int": integers,
    "float": st.floats(allow_nan=False, allow_infinity=False, allow_subnormal=False),
    "bool": st.booleans(),
    "str": st.text(st.characters(codec="utf-8"), max_size=8) | st.text("\"'\\\n,)*%{"),
    "int[]": st.lists(integers, max_size=3).map(tuple),
    "Tensor?": st.none(),
    "Tensor": st.nothing(),
    "Tensor?[]": st.nothing(),
    "SymInt[2]?": st.none(),
}


@st.composite
def schemas(draw):
    chosen = draw(st.lists(names, unique=True, max_size=6))
    star = draw(st.integers(0, len(chosen)))
    arguments = []
    for at, name in enumerate(chosen):
        text = draw(st.sampled_from(sorted(VALUES)))
        base, *suffixes = re.findall(r"\[\d*\]|\?|\w+", text)
        default = draw(st.none() | VALUES[text].map(Default)) if at >= star else None
        alias = draw(st.sampled_from(["", "a", "b!", "a -> *"])) if text == "Tensor" else ""
        arguments.append(Argument(name, Type(base, tuple(suffixes)), alias, default, at >= star))
    returns = (Argument("", Type("Tensor")),) * draw(st.integers(0, 3))
    name = OperatorName("lib", draw(names), draw(st.just("") | names))
    return Schema(name, tuple(arguments), returns)


def parse(text):
    mistakes = []
    return parse_schema(text, lambda *mistake: mistakes.append(mistake)), mistakes


@given(schemas())
def test_a_printed_schema_parses_to_itself(schema):
    assert parse(f"lib::{schema}") == (schema, [])


@given(schemas(), st.sampled_from(["", " ", "\xa0\t"]), st.sampled_from(["", " ", "\n "]))
def test_spacing_does_not_matter(schema, before, after):
    def spaced(match):
        return match[0] if match[0][0] == '"' else before + match[0].strip() + after

    text = re.sub(r'"(?:[^"\\]|\\.)*"| ?(?:->|[,()=*?\[\]]) ?', spaced, f"lib::{schema}")
    assert parse(text) == (schema, [])


@given(schemas())
def test_pytorch_reads_a_printed_schema_alike(schema):
    torch = pytest.importorskip("torch")
    theirs = torch._C.parse_schema(f"lib::{schema}")
    for mine, other in zip(schema.arguments, theirs.arguments, strict=True):
        assert (mine.name, mine.keyword_only) == (other.name, other.kwarg_only)
        if mine.default:
            value = mine.default.value
            assert other.default_value == (list(value) if isinstance(value, tuple) else value)


@given(schemas(), st.data())
def test_a_damaged_schema_is_reported_or_means_something(schema, data):
    text = f"lib::{schema}"
    start = data.draw(st.integers(0, len(text)))
    insert = data.draw(st.text(max_size=3) | st.text("()[]*,=?!.:->\"'\\ 9e", max_size=3))
    parsed, mistakes = parse(text[:start] + insert + text[start + data.draw(st.integers(0, 4)) :])
    if not mistakes:
        assert parse(f"{parsed.name.namespace}::{parsed}") == (parsed, [])


@given(st.text())
def test_any_text_gives_a_schema_or_a_mistake(text):
    parsed, mistakes = parse(text)
    assert parsed or mistakes


@pytest.mark.parametrize(
    "text",
    [
        "f(" * 3000,
        "f(int" + "[]" * 3000 + " x) -> ()",
        "f(int x=" + "9" * 9000 + ") -> ()",
        "f(float x=1e999) -> ()",
        "f(int[] x=" + "[" * 3000 + ") -> ()",
        "f(int[99999999999] x) -> ()",
        "f(" + "int x, " * 5000 + ") -> ()",
        "f(Tensor self,) -> Tensor",
        "f(Tensor self, *) -> Tensor",
        "f(Tensor sélf) -> Tensor",
        'f(str x="open) -> Tensor',
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_extremes_are_reported(text):
    assert parse(text)[1]
