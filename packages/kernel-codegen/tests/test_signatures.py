"""PyTorch's own operators, against torchgen and against the headers that the wheel ships."""

import re
from pathlib import Path

import pytest

pytest.importorskip("yaml")
pytest.importorskip("torchgen")

import torchgen

import kernel_codegen as kc
from graph_protocol import InputError

NATIVE = Path(torchgen.__file__).parent / "packaged/ATen/native"
HEADERS = Path(torchgen.__file__).parent.parent / "torch/include/ATen/ops"


@pytest.fixture(scope="module")
def library():
    return kc.load(NATIVE / "native_functions.yaml")


@pytest.fixture(scope="module")
def reference():
    from torchgen.gen import parse_native_yaml

    parsed = parse_native_yaml(str(NATIVE / "native_functions.yaml"), str(NATIVE / "tags.yaml"))
    return parsed.native_functions


def declared(bindings):
    return [binding.decl() for binding in bindings]


def group_taking(tmp_path, arguments, precomputed=""):
    star = "" if "*" in arguments else "*, "
    (tmp_path / "ops.yaml").write_text(f"""
- func: lib::f({arguments}) -> Tensor
  structured_delegate: f.out
- func: lib::f.out({arguments}, {star}Tensor(a!) out) -> Tensor(a!)
  structured: True
  {precomputed}
""")
    return kc.load(tmp_path / "ops.yaml").structured_groups["f.out"]


def test_every_schema_is_read_as_torchgen_reads_it(library, reference):
    expected = {str(f.func.name): f.func for f in reference if "generated" not in f.tags}
    assert [str(entry.name) for entry in library.entries] == list(expected)
    assert not library.warnings
    for entry in library.entries:
        theirs = expected[str(entry.name)]
        mine = [(a.name, str(a.type), a.alias, bool(a.default)) for a in entry.schema.arguments]
        assert mine == [
            (a.name, str(a.type), str(a.annotation or ""), a.default is not None)
            for a in theirs.schema_order_arguments()
        ]
        assert [str(r) for r in entry.schema.returns] == [str(r) for r in theirs.returns]
        assert [a.name for a in entry.schema.outs] == [a.name for a in theirs.arguments.out]
        assert entry.name.is_in_place == theirs.name.name.inplace


def test_every_structured_group_matches_torchgen(library, reference):
    from torchgen.api import structured
    from torchgen.context import native_function_manager
    from torchgen.gen import get_grouped_native_functions
    from torchgen.model import NativeFunctionsGroup

    groups = get_grouped_native_functions(reference)
    expected = {
        str(group.out.func.name): group
        for group in groups
        if isinstance(group, NativeFunctionsGroup) and group.structured
    }
    assert len(expected) > 250
    assert library.structured_groups.keys() == expected.keys()
    for name, theirs in expected.items():
        mine = library.structured_groups[name]
        assert str(mine.functional.name) == str(theirs.functional.func.name)
        in_place = theirs.inplace and str(theirs.inplace.func.name)
        assert (mine.inplace and str(mine.inplace.name)) == in_place
        with native_function_manager(theirs):
            for function in ("meta_arguments", "impl_arguments", "out_arguments"):
                wanted = declared(getattr(structured, function)(theirs))
                assert declared(getattr(kc, function)(mine)) == wanted


def test_every_structured_group_matches_the_shipped_headers(library):
    implemented = 0
    for group in library.structured_groups.values():
        base, name = group.out.name.base, str(group.functional.name).replace(".", "_")
        header = (HEADERS / f"{base}_meta.h").read_text()
        found = re.search(rf"structured_{name} :.*? meta\((.*?)\);", header, re.DOTALL)
        assert found[1] == ", ".join(declared(kc.meta_arguments(group)))
        header = (HEADERS / f"{base}_native.h").read_text()
        impls = re.findall(rf"public at::meta::structured_{name} {{\s*void impl\((.*?)\);", header)
        assert set(impls) <= {", ".join(declared(kc.impl_arguments(group)))}
        implemented += bool(impls)
    assert implemented == len(library.structured_groups)


@pytest.mark.parametrize(
    "argument",
    ["SymInt[2]", "SymInt[]?", "float[]?", "bool[2]?", "str?", "Scalar?[]", "int[][]", "Stream"],
)
def test_rare_types_match_torchgen(tmp_path, argument):
    from torchgen.api.structured import argumenttype_type
    from torchgen.model import Type

    expected = argumenttype_type(Type.parse(argument), mutable=False, binds="x").cpp_type()
    assert kc.meta_arguments(group_taking(tmp_path, f"{argument} x"))[0].decl() == f"{expected} x"


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("Tensor self, Scalar[] x", "unsupported-type"),
        ("Tensor self, Tensor[]? x", "unsupported-type"),
        ("Tensor self, Tensor[][] x", "unsupported-type"),
        ("Tensor self, bool[] x", "unsupported-type"),
        ("Tensor self, __torch__.torch.classes.lib.Thing x", "unsupported-type"),
        (
            "Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
            "bool? pin_memory=None",
            "tensor-options",
        ),
    ],
)
def test_what_has_no_cpp_form_is_refused(tmp_path, arguments, code):
    with pytest.raises(InputError) as caught:
        group_taking(tmp_path, arguments)
    assert [finding.code for finding in caught.value.findings] == [code]


def test_precomputed_values_replace_and_follow_arguments(tmp_path):
    precomputed = "precomputed: ['size->int h ,int w', 'bool dense,float scale']"
    group = group_taking(tmp_path, "Tensor self, int[2] size, int new=0", precomputed)
    assert declared(kc.impl_arguments(group)) == [
        "const at::Tensor & self",
        "int64_t h",
        "int64_t w",
        "int64_t new_",
        "bool dense",
        "double scale",
        "const at::Tensor & out",
    ]
    assert declared(kc.meta_arguments(group))[1] == "at::IntArrayRef size"


def test_a_key_needs_its_namespace_only_if_it_is_shared(tmp_path):
    entries = """
- {{func: "{0}(Tensor self) -> Tensor", structured_delegate: "{1}.out"}}
- {{func: "{0}.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)", structured: True}}
"""
    names = [("a::f", "f"), ("b::f", "b::f"), ("b::g", "g")]
    (tmp_path / "ops.yaml").write_text("".join(entries.format(*n) for n in names))
    groups = kc.load(tmp_path / "ops.yaml").structured_groups
    assert list(groups) == ["a::f.out", "b::f.out", "g.out"]
    assert groups["b::g.out"] is groups["g.out"]
