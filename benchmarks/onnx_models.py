"""onnx-analysis: time against model size, real models, and memory with large external weights."""

from __future__ import annotations

import multiprocessing
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx

import harness
import onnx_analysis as oa

sys.path.append(str(Path(__file__).parent.parent / "packages" / "onnx-analysis" / "tests"))
import onnx_downloads

HEADER = '<ir_version: 10, opset_import: ["": 18]>'
SIZES = (1_000, 10_000, 100_000)
WIDTH, LAYERS = 10_000, 6


def chain(nodes: int) -> onnx.ModelProto:
    """Blocks of ten nodes, each with a shape computation and an If whose branches capture."""
    blocks = [
        f"""m{i} = MatMul(x{i}, w)  a{i} = Add(m{i}, x{i})  r{i} = Relu(a{i})
        s{i} = Shape(r{i})  n{i} = Gather(s{i}, zero)  c{i} = Greater(n{i}, zero)
        x{i + 1} = If(c{i}) <
            then_branch = t () => (p{i}) {{ k{i} = MatMul(r{i}, w)  p{i} = Add(k{i}, m{i}) }},
            else_branch = e () => (o{i}) {{ o{i} = Neg(r{i}) }}>"""
        for i in range(nodes // 10)
    ]
    signature = f"(float[N,8] x0, float[8,8] w) => (float[N,8] x{len(blocks)})"
    body = "\n".join(blocks)
    return onnx.parser.parse_model(f"{HEADER} g {signature} <int64 zero = {{0}}> {{ {body} }}")


def scaling_row(nodes: int) -> list[str]:
    proto, shapes = chain(nodes), {"x0": (4, 8)}
    seconds, results = {}, {}

    def step(name: str, call: Callable[[], object]) -> None:
        seconds[name] = harness.once(lambda: results.update({name: call()}))

    step("load", lambda: oa.load(proto))
    model = results["load"]
    step("captures", lambda: oa.analyze_implicit_usage(model.graph))
    step("check", lambda: oa.check(model))
    step("analyze", lambda: oa.analyze(model, shapes).macs)
    step("extract", lambda: len(oa.extract(model, ["x0", "w"], [f"k{nodes // 10 - 1}"]).graph))
    step("specialize", lambda: len(oa.specialize(model, shapes).graph))
    assert results["check"] == []
    assert results["analyze"] == nodes // 10 * 2 * 4 * 8 * 8
    assert results["specialize"] == nodes // 2
    return [f"{nodes:,}", *(harness.duration(time / nodes) for time in seconds.values())]


def real_row(name: str, path: Path, shapes: dict, values: dict) -> list[str]:
    reports = []
    seconds = harness.once(lambda: reports.append(oa.analyze(oa.load(path), shapes, values)))
    (report,) = reports
    idle = set()
    for index, scope in enumerate(report.scopes):
        if scope.taken is False or scope.parent in idle:
            idle.add(index)
    rows = [row for row in report.nodes if row.scope not in idle]
    ours = {t.name: t.shape for row in rows for t in row.outputs if t.nbytes is not None}
    wanted = {tensor.name for row in rows for tensor in row.outputs}
    inferred = {}
    peer_seconds = harness.once(lambda: inferred.update(onnx_shapes(path, report, values)))
    theirs = {name: shape for name, shape in inferred.items() if name in wanted}
    assert all(ours[name] == shape for name, shape in theirs.items())
    return [
        name,
        f"{len(report.nodes):,}",
        harness.duration(seconds),
        f"{len(ours) / len(wanted):.0%}",
        harness.duration(peer_seconds),
        f"{len(theirs) / len(wanted):.0%}",
    ]


def onnx_shapes(path: Path, report, values: dict) -> dict[str, tuple[int, ...]]:
    """The shapes that ONNX's own inference resolves, with the same inputs pinned."""
    proto = onnx.load(path)
    for info, row in zip(proto.graph.input, report.inputs, strict=True):
        element = info.type.tensor_type.elem_type
        info.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, row.shape))
        if info.name in values:
            tensor = onnx.helper.make_tensor(info.name, element, row.shape, [values[info.name]])
            proto.graph.initializer.append(tensor)
    found, graphs = {}, [onnx.shape_inference.infer_shapes(proto, data_prop=True).graph]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        for info in (*graph.value_info, *graph.output):
            tensor = info.type.tensor_type
            if tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim):
                found[info.name] = tuple(dim.dim_value for dim in tensor.shape.dim)
    return found


def write_large_model(folder: Path) -> Path:
    """A chain of matmuls over 2.4 GB of external weights, in a sparse file."""
    layers = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(LAYERS))
    signature = f"(float[1,{WIDTH}] h0) => (float[1,{WIDTH}] h{LAYERS})"
    proto = onnx.parser.parse_model(f"{HEADER} g {signature} {{ {layers} }}")
    size = 4 * WIDTH**2
    for i in range(LAYERS):
        tensor = proto.graph.initializer.add(name=f"w{i}", dims=[WIDTH, WIDTH])
        tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
        for key, value in ("location", "weights.bin"), ("offset", i * size), ("length", size):
            tensor.external_data.add(key=key, value=str(value))
    with (folder / "weights.bin").open("wb") as file:
        file.truncate(LAYERS * size)
    (folder / "large.onnx").write_bytes(proto.SerializeToString())
    return folder / "large.onnx"


def analyze_and_extract(path: Path) -> tuple[float, int]:
    """Runs in a process of its own, and gives the seconds and that process's peak bytes."""

    def work() -> None:
        model = oa.load(path)
        assert oa.analyze(model).macs == LAYERS * WIDTH**2
        oa.save(oa.extract(model, ["h0"], [f"h{LAYERS}"]), path.with_name("part.onnx"))

    seconds = harness.once(work)
    # Unlike getrusage, this does not include the parent's peak.
    status = Path("/proc/self/status").read_text()
    return seconds, 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def large_model() -> str:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        seconds, peak = pool.apply(analyze_and_extract, [write_large_model(Path(folder))])
    return (
        "A model with 2.4 GB of external weights (a sparse file) is analysed, extracted whole and "
        f"saved in {harness.duration(seconds)}, with a peak of {peak / 1e6:.0f} MB resident."
    )


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    silero = {"input": (1, 576), "state": (2, 1, 128)}
    scaling_row(100)  # Pays for the imports.
    real = harness.table(
        ["model", "nodes", "load and analyze", "shapes resolved", "onnx infer_shapes", "resolved"],
        [
            real_row("Silero VAD", onnx_downloads.silero(), silero, {"sr": 16000}),
            real_row("MiniLM", onnx_downloads.minilm(), {"input_ids": (1, 128)}, {}),
            real_row("Piper", onnx_downloads.piper(), {"input": (1, 64)}, {}),
        ],
    )
    scaling = harness.table(
        ["nodes", "load", "captures", "check", "analyze", "extract", "specialize"],
        map(scaling_row, SIZES),
    )
    sections = [
        "Real models with their inputs pinned. Shapes are counted over the nodes that run; the "
        "rest of Piper's depend on data. ONNX's inference gives shapes only, and no costs.",
        real,
        "Time per node, for a model with one If in every ten nodes:",
        scaling,
        large_model(),
    ]
    harness.publish("onnx", "\n\n".join(sections), write=arguments.write)


if __name__ == "__main__":
    main()
