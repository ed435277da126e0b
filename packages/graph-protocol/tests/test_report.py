"""A report as text, as JSON and as Graphviz."""

import dataclasses
import json
import re
import shutil
import subprocess
from types import MappingProxyType
from xml.etree import ElementTree

import pytest

from graph_protocol import RegionRow
from report_samples import (
    AWKWARD_NAMES,
    EMPTY,
    Builder,
    flat,
    long_names,
    named,
    profiled,
    transformer,
    whole,
)

CONTROLS = "\x1b[2J\x9b\r\x07\x00\u202e\ud800"


def words(report):
    return [" ".join(line.split()) for line in str(report).splitlines()]


def test_summary():
    lines = words(transformer())
    assert lines[:6] == [
        "model.onnx (ONNX, 50 nodes)",
        "",
        "MACs 411.04 M",
        "Parameters 12.25 MiB",
        "Peak memory 1.50 MiB at Mul_9",
        "Fusible regions 4 would save 1.00 MiB of memory traffic",
    ]
    assert "blocks.3 module 100.66 M 3.00 MiB 1.50 MiB" in lines
    assert "then_branch branch, undecided 8.39 M 256.00 KiB 256.00 KiB" in lines
    assert "Sigmoid_8 float32[1, 128, 1024] 512.00 KiB" in lines
    assert lines[-1] == "1 error, 1 warning"


def test_summary_gives_the_reason_for_what_is_unknown():
    regions = (RegionRow(nodes=(), saved_bytes=8), RegionRow(nodes=()))
    report = dataclasses.replace(EMPTY, unknown={"macs": "batch is symbolic"}, regions=regions)
    assert "MACs unknown batch is symbolic" in words(report)
    assert "would save at least 8 B" in str(report)


def test_summary_of_a_large_model_stays_short():
    report = transformer(layers=100)
    lines = words(dataclasses.replace(report, findings=report.findings * 50))
    assert len(lines) < 80
    assert f"... and {len(report.scopes) - 16} more" in lines
    assert lines[-2:] == ["... and 80 more", "50 errors, 50 warnings"]


def test_summary_keeps_the_part_of_a_name_that_differs():
    names = [line.split()[0] for line in words(long_names(8)) if line.endswith(" MatMul 8")]
    assert [re.findall(r"\d", name) for name in names] == [[str(index)] for index in range(8)]
    assert all(len(name) <= 44 and name.endswith("/MatMul") for name in names)


def test_summary_shows_what_was_given():
    lines = words(whole())
    assert lines[lines.index("Given As") + 2 :][:2] == ["x float32[2, 4]", "batch = 2"]


def test_names_cannot_drive_the_terminal_or_start_a_line():
    report = named(f"{CONTROLS}\nforged")
    for text in (str(report), repr(report), report.to_json(), report.to_dot()):
        assert text.replace("\n", "").isprintable()
        assert "\nforged" not in text
    assert report.to_html().encode()


@pytest.mark.parametrize("report", [transformer(), whole(), named(CONTROLS), EMPTY])
def test_json_holds_every_field(report):
    fields = json.loads(json.dumps(dataclasses.asdict(report)))
    assert json.loads(report.to_json()) == {"schema": "irloom.report", "schema_version": 1} | fields


def test_json_keeps_the_keys_of_version_1():
    document = json.loads(transformer().to_json())
    promised = {
        "findings": "severity code message location remedy",
        "inputs": "name dtype shape nbytes",
        "nodes": "name op scope outputs macs parameter_bytes live_bytes device note unknown",
        "scopes": "name kind parent owner macs parameter_bytes peak_bytes iterations taken note",
        "edges": "source target value kind",
        "regions": "nodes saved_bytes",
    }
    for table, keys in promised.items():
        assert set(keys.split()) <= set(document[table][0])
    totals = "title format macs parameter_bytes peak_bytes unknown outputs peak_node peak_tensors"
    assert set(totals.split()) <= set(document)


def test_json_takes_any_mapping_and_integer():
    np = pytest.importorskip("numpy")
    report = dataclasses.replace(EMPTY, macs=np.int64(7), unknown=MappingProxyType({"a": "b"}))
    document = json.loads(report.to_json())
    assert (document["macs"], document["unknown"]) == (7, {"a": "b"})


def test_nesting_deeper_than_the_recursion_limit():
    builder = Builder()
    for depth in range(3000):
        builder.scope(f"level{depth}", parent=depth)
    builder.node("Relu", scope=3000)
    report = builder.report()
    assert report.to_dot().count("subgraph") == 3000
    assert "... and 2,985 more" in str(report)


def graphviz(report, output_format):
    if shutil.which("dot") is None:
        pytest.skip("needs Graphviz's dot on PATH")
    command = ["dot", f"-T{output_format}"]
    result = subprocess.run(
        command, input=report.to_dot().encode(), capture_output=True, check=True
    )
    assert b"syntax" not in result.stderr
    return result.stdout


def test_graphviz_sees_the_scopes_edges_and_regions():
    report = transformer()
    drawing = json.loads(graphviz(report, "json0"))
    objects = {item["name"]: item for item in drawing["objects"]}
    names = [item["name"] for item in drawing["objects"]]
    for index, node in enumerate(report.nodes):
        if node.scope:
            assert names.index(f"n{index}") in objects[f"cluster_{node.scope}"]["nodes"]
    for index, scope in enumerate(report.scopes):
        if scope.parent:
            assert (
                names.index(f"cluster_{index}") in objects[f"cluster_{scope.parent}"]["subgraphs"]
            )
    edges = {(names[e["tail"]], names[e["head"]]): e.get("style") for e in drawing["edges"]}
    for edge in report.edges:
        style = edges.pop((f"n{edge.source}", f"n{edge.target}"))
        assert (style == "dashed") == (edge.kind == "capture")
    assert set(edges) == {("n47", "n49"), ("n48", "n49")}  # From each branch to the If.
    assert all("fusible region 1" in objects[f"n{n}"]["label"] for n in report.regions[1].nodes)


def test_graphviz_draws_inputs_outputs_and_weights():
    drawing = json.loads(graphviz(whole(), "json0"))
    labels = [item["label"].split("\\n") for item in drawing["objects"]]
    edges = {(labels[edge["tail"]][0], labels[edge["head"]][0]) for edge in drawing["edges"]}
    assert edges >= {("x", "Gemm"), ("x", "Conv"), ("flag", "If"), ("Loop", "y")}
    assert sum("dense.weight: float32[2, 4]" in label for label in labels) == 3


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_graphviz_draws_names_as_they_are(name):
    drawing = ElementTree.fromstring(graphviz(named(name), "svg"))
    texts = [element.text for element in drawing.findall(".//{*}text")]
    assert texts.count(name) == 8  # The title, a capture, and three nodes' names and operators.
    assert f"{name} (loop)" in texts


@pytest.mark.parametrize("report", [EMPTY, named(CONTROLS), named("x" * 40_000), flat(3, range)])
def test_graphviz_accepts_odd_reports(report):
    assert graphviz(report, "plain").count(b"\nnode ") == len(report.nodes)


def test_a_profile_gives_views_macs_and_times_their_places():
    report = profiled()
    kernels = [(kernel.nodes, kernel.macs) for kernel in report.compilation.kernels]
    assert kernels == [((0,), 0), ((0, 1, 2), 2**20), ((3,), 0)]
    assert [region.saved_bytes for region in report.regions] == [2 * 1024]
    assert [node.seconds for node in report.nodes] == pytest.approx([2.1e-3, None, None, 4e-4])
    assert [scope.seconds for scope in report.scopes] == pytest.approx([2.5e-3, 2.1e-3])
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert "Time 2.40 ms for a call; 2.50 ms a step at a time" in lines
    assert "layer/dense MatMul_Relu 1.05 M 2.00 KiB 2.00 ms 80.0% 1.20 ms" in lines
    assert "Eager 1.60 ms for a call; 0.67x irloom's time" in lines
    assert "layer/dense 2.10 ms 1.20 ms 900.0 us" in lines
    assert "Sort 1 no kernel" in lines
    assert "compiled region 0\\n2.10 ms" in report.to_dot()
