"""What a file with mistakes is told, and what a file saved in any usual way still means."""

import json
import re

import pytest

pytest.importorskip("yaml")

from hypothesis import given
from hypothesis import strategies as st

import kernel_codegen as kc
from graph_protocol import InputError
from kernel_codegen._cli import main
from kernel_codegen._schema import document as _document

GROUP = """\
- func: lib::f(Tensor self, int dim=0) -> Tensor
  structured_delegate: f.out
- func: lib::f_(Tensor(a!) self, int dim=0) -> Tensor(a!)
  structured_delegate: f.out
- func: lib::f.out(Tensor self, int dim=0, *, Tensor(a!) out) -> Tensor(a!)
  structured: True
  precomputed:
    - dim -> int dim, int size
  dispatch:
    CPU, CUDA: f_out
"""
FORMULA = """\
- func: lib::g(Tensor self, Tensor gate, float beta=1.0) -> Tensor
  formula: self * gate / (1 + exp(-beta * gate))
"""


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "ops.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def places(findings):
    return [(int(finding.location.rpartition(":")[2]), finding.code) for finding in findings]


@pytest.mark.parametrize(
    ("text", "old", "new", "line", "code", "advice"),
    [
        (GROUP, "dispatch", "dispach", 9, "unknown-key", "'dispatch'"),
        (GROUP, "True", "True\n  tags: [[core]]", 7, "bad-value", "`tags: pointwise`"),
        (GROUP, "CPU,", "cpu,", 10, "unknown-dispatch-key", "'CPU'"),
        (GROUP, "CUDA:", "CPU:", 10, "duplicate-key", "Keep one"),
        (GROUP, "f_out", "f();", 10, "bad-value", "Name it"),
        (GROUP, "int size", "long size", 8, "unknown-type", "`int`"),
        (GROUP, "0, *, T", "0, T", 5, "missing-star", "`*, ` before `Tensor(a!) out`"),
        (GROUP, "- dim ->", "- dims ->", 8, "unknown-name", "'dim'"),
        (GROUP, "int size", "int self", 7, "duplicate-name", "Rename"),
        (GROUP, "True", "maybe", 6, "bad-value", "True or False"),
        (GROUP, "dim=0) -> Tensor\n", "dim=1) -> Tensor\n", 1, "variants-disagree", "line 5"),
        (GROUP, "!) self, int dim", "!) self, int axis", 3, "variants-disagree", "line 5"),
        (GROUP, "f_(Tensor(a!)", "f_(Tensor", 3, "variants-disagree", "line 5"),
        (GROUP, "0) -> Tensor\n", "0) -> (Tensor, Tensor)\n", 1, "variants-disagree", "line 5"),
        (GROUP, "lib::f_(", "lib::h_(", 3, "variants-disagree", "line 5"),
        (GROUP, "out) -> Tensor(a!)", "out) -> Tensor", 5, "bad-variant", "Tensor(a!)"),
        (GROUP, "delegate: f.out", "delegate: f.ot", 2, "unknown-delegate", "'f.out'"),
        (GROUP, "delegate: f.out", "delegate: f out", 2, "bad-schema", "reads"),
        (GROUP, "delegate: f.out", "delegate: f", 2, "delegate-cycle", "structured: True"),
        (GROUP, "(Tensor self, int dim=0) ", "(Tensor self int dim=0) ", 1, "bad-schema", "reads"),
        (GROUP, GROUP[: GROUP.index("- func: lib::f_")], "", 3, "missing-variant", "f.out"),
        (FORMULA, "Tensor gate", "Tensr gate", 1, "unknown-type", "'Tensor'"),
        (FORMULA, "1.0", "None", 1, "bad-default", "`float?`"),
        (FORMULA, "1.0", "1.0, Tensor last", 1, "missing-star", "`*, `"),
        (FORMULA, "lib::g", "g", 1, "reserved-name", "mylib::g"),
        (FORMULA, "lib::g", "lib::lambda", 1, "reserved-name", "lambda_op"),
        (FORMULA, "lib::g", "lib::_decompositions", 1, "reserved-name", "decompositions_op"),
        (FORMULA, "lib::g", "lib::g_", 1, "bad-variant", "functional"),
        (FORMULA, "-> Tensor", "-> (Tensor, int)", 1, "bad-variant", "-> Tensor"),
        (FORMULA, "-> Tensor", "-> (Tensor, Tensor)", 2, "bad-formula", "for each result"),
        (FORMULA, "self, Tensor gate", "self, Tensor[] gate", 2, "unsupported-type", "`Tensor?`"),
        (FORMULA, "float beta=1.0", "float? beta=None", 2, "unsupported-type", "Tensor, Scalar"),
        (FORMULA, "-beta", "-betta * beta", 2, "unknown-name", "'beta'"),
        (FORMULA, "exp(", "expp(", 2, "unknown-name", "'exp'"),
        (FORMULA, "gate))", "gate)", 2, "bad-formula", "expression"),
        (FORMULA, "self * gate", "self.sum() * gate", 2, "bad-formula", "one element"),
        (FORMULA, "self * gate", "self * 1j * gate", 2, "bad-formula", "real"),
        (FORMULA, "self * gate", "self, gate", 2, "bad-formula", "one real number"),
        (FORMULA, "gate))\n", "gate))\n  formula: self * gate\n", 3, "duplicate-key", "Keep one"),
        (FORMULA, FORMULA, FORMULA * 2, 3, "duplicate-operator", "overload"),
        (
            FORMULA,
            FORMULA,
            FORMULA + FORMULA.replace("::g", "::g_out"),
            3,
            "duplicate-operator",
            "",
        ),
        (FORMULA, FORMULA, "# nothing yet\n", 1, "empty-file", "- func:"),
        (FORMULA, FORMULA, "func: lib::g(Tensor self) -> Tensor", 1, "not-a-list", "- func:"),
        (FORMULA, FORMULA, "- formula: self", 1, "missing-func", "- func:"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_mistake_gets_one_error_with_its_line_and_advice(
    file, text, old, new, line, code, advice
):
    assert old in text
    path = file(text.replace(old, new, 1))
    errors = [finding for finding in kc.check(path) if finding.severity == "error"]
    assert places(errors) == [(line, code)]
    assert errors[0].location == f"{path}:{line}"
    assert errors[0].remedy and advice in errors[0].remedy


def test_all_mistakes_come_at_once(file):
    path = file("""\
- func: lib::a(Tensr self, double x) -> Tensor
  formula: self * x * y
- func: lib::b(Tensor self) -> Tensor
  formula: slef + sinn(self)
  varaints: function
- func: lib::c(Tensor self) -> Tensor
  structured_delegate: d
- func: lib::d(Tensor self) -> Tensor
  structured_delegate: c
""")
    with pytest.raises(InputError) as caught:
        kc.load(path)
    assert places(caught.value.findings) == [
        *[(1, "unknown-type")] * 2,
        (2, "unknown-name"),
        *[(4, "unknown-name")] * 2,
        (5, "unknown-key"),
        (7, "delegate-cycle"),
    ]
    assert "c -> d -> c" in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("- func: a: b\n", ":1: .*bad-yaml"),
        ("- func: a\n\t- b\n", ":2: .*bad-yaml"),
        ("- !!python/object/apply:os.getcwd []\n", "tag"),
        ("- &a [*a]\n", "alias"),
        ("- a\n---\n- b\n", "second document"),
        (b"- a\n- caf\xe9\n", ":2: "),
        ("[" * 100_000, "nesting"),
        ("- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "aliases"),
        (f"- &a {'x' * 100_000}\n" + "- *a\n" * 100, "aliases"),
        ("#" * (_document.MAX_BYTES + 1), "8 MiB"),
        ("- x\n" * 1000, "stopped after 200 errors"),
    ],
    ids=lambda value: ascii(value[:16]),
)
def test_what_cannot_be_read_is_refused(file, content, message):
    with pytest.raises(InputError, match=message):
        kc.load(file(content))


@pytest.mark.parametrize(
    "saved",
    [
        GROUP.replace("\n", "\r\n").encode("utf-8-sig"),
        GROUP.encode("utf-16"),
        GROUP.replace(", ", ",").replace(" -> ", "->"),
        GROUP.replace(",", "  , ").replace("\n", "  \n\n"),
        f"---\n{GROUP}---\n",
        GROUP.replace(
            "structured_delegate: f.out", "<<: &d {structured_delegate: f.out}", 1
        ).replace("  structured_delegate: f.out", "  <<: *d"),
    ],
    ids=["Windows", "UTF-16", "tight", "loose", "markers", "anchors"],
)
def test_how_a_file_was_saved_does_not_matter(file, capsys, saved):
    for content in (GROUP, saved):
        assert main(["signatures", str(file(content))]) == 0
    printed = capsys.readouterr().out
    assert "impl(const at::Tensor & self, int64_t dim, int64_t size, " in printed
    assert printed[: len(printed) // 2] * 2 == printed


@given(st.data())
def test_a_damaged_file_generates_or_is_refused(tmp_path_factory, data):
    words = re.findall(r"\w+|\s+|.", GROUP + FORMULA)
    for _ in range(data.draw(st.integers(1, 3))):
        word = data.draw(st.sampled_from([*words, "", "", "_", "?", "[]", "if", "'", "&a", "{"]))
        words[data.draw(st.integers(0, len(words) - 1))] = word
    folder = tmp_path_factory.mktemp("damaged")
    (folder / "ops.yaml").write_text("".join(words))
    try:
        kc.generate(folder / "ops.yaml", folder / "project")
    except InputError as error:
        assert str(folder / "ops.yaml") in str(error)
    else:
        for file in folder.rglob("__init__.py*"):
            compile(file.read_text(), file.name, "exec")


def test_a_long_chain_of_delegates_is_no_trouble(file):
    entry = "- {{func: 'lib::f{}(Tensor self) -> Tensor', structured_delegate: f{}}}\n"
    path = file("".join(entry.format(n, (n + 1) % 3000) for n in range(3000)))
    assert places(kc.check(path)) == [(1, "delegate-cycle")]


def test_exit_statuses(file, capsys, tmp_path):
    assert main(["check", str(file(GROUP + FORMULA))]) == 0
    assert main(["signatures", str(file(GROUP + FORMULA)), "h"]) == 2
    assert main(["check", str(tmp_path / "missing.yaml")]) == 2
    broken = str(file(GROUP.replace("dispatch", "dispach")))
    assert main(["generate", broken, str(tmp_path / "project")]) == 2
    assert not (tmp_path / "project").exists()
    capsys.readouterr()
    assert main(["check", broken, "--json"]) == 1
    assert "unknown-key" in json.dumps(json.loads(capsys.readouterr().out))


def test_signatures_as_json(file, capsys):
    assert main(["signatures", str(file(GROUP + FORMULA)), "f_", "g", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["f.out"]["meta"] == ["const at::Tensor & self", "int64_t dim"]
    assert found["lib::g"]["schemas"][1].startswith("g_(Tensor(a!) self, ")


def test_a_misspelt_tag_is_pointed_out(file):
    (finding,) = kc.check(file(f"{GROUP}  tags: [core, nondeterministic_seed]\n"))
    assert (finding.severity, finding.remedy) == (
        "warning",
        "Did you mean 'nondeterministic_seeded'?",
    )
