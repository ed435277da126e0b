import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_analysis as oa
import onnx_samples as samples
from graph_protocol import InputError
from onnx_samples import X

BINARY = samples.parse(samples.CAPTURES).SerializeToString()
TEXT = samples.source(samples.CAPTURES)
WEIGHTS = np.float32([9, 9, 3, 4]).tobytes()


def external(name, dims, location, offset=0, data_type=onnx.TensorProto.FLOAT):
    tensor = onnx.TensorProto(name=name, dims=dims, data_type=data_type, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="offset", value=str(offset))
    return tensor


def write_external_model(folder, location="weights.bin"):
    """`CAPTURES`, with w = [3, 4] in a file of its own."""
    proto = samples.parse(samples.CAPTURES)
    proto.graph.initializer[0].CopyFrom(external("w", [2], location, offset=8))
    folder.mkdir(exist_ok=True)
    (folder / "weights.bin").write_bytes(WEIGHTS)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.onnx", BINARY),
        ("no_suffix", BINARY),
        ("m.onnxtxt", TEXT.encode()),
        ("m.txt", f"# A comment\n\n{TEXT}".encode()),
        ("m.onnxtxt", f"\n  {TEXT} \n\n".replace("\n", "\r\n").encode("utf-8-sig")),
        ("m.onnxtxt", TEXT.encode("utf-16")),
        ("m.textproto", str(samples.parse(samples.CAPTURES)).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formats_agree(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert ir.to_proto(oa.load(tmp_path / name)) == ir.to_proto(samples.model(samples.CAPTURES))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnxtxt", b"\xef\xbb\xbf\r\n", "is empty"),
        ("m.onnx", BINARY[:100], "truncated"),
        ("m.onnx", BINARY[:2], "has no graph"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("m.onnx", b"PK\x03\x04....", "zip archive"),
        ("m.onnx", b"<!DOCTYPE html><html>404</html>", "not an ONNX model"),
        ("m.onnx", b"\x89PNG\r\n\x1a\n", "not an ONNX model"),
        ("m.onnx", BINARY.replace(b"Relu", b"R\xfflu"), "not UTF-8"),
        ("m.onnxtxt", TEXT.replace("Relu(x)", "Relu(x").encode(), r"not valid ONNX text.*line: 5"),
        ("m.onnxtxt", BINARY, "not valid ONNX text"),
        ("m.onnxtxt", b"g () => () { y = If(c) <a = " * 20_000, "nest more than"),
        ("config.json", b'{"hidden_size": 384}', "not valid ONNX text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_get_one_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        oa.load(tmp_path / name)
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


def test_every_truncation_is_refused_or_found(tmp_path):
    proto = samples.parse(samples.CAPTURES)
    del proto.opset_import[1:]
    data = proto.SerializeToString()
    for length in range(len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        try:
            assert oa.check(oa.load(tmp_path / "m.onnx"))[0].severity == "error"
        except InputError:
            continue


@pytest.mark.usefixtures("symlinks")
def test_weights_outside_the_folder_are_refused(tmp_path):
    (tmp_path / "other.bin").write_bytes(WEIGHTS)
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "link.bin").symlink_to(tmp_path / "other.bin")
    for location in ("../other.bin", str(tmp_path / "other.bin"), "link.bin"):
        with pytest.raises(InputError, match="outside the model's folder"):
            oa.load(write_external_model(folder, location))


@pytest.mark.usefixtures("symlinks")
def test_a_model_and_its_weights_may_be_links_into_one_folder(tmp_path):
    blobs = write_external_model(tmp_path / "blobs").parent
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(blobs / name)
    assert oa.check(oa.load(tmp_path / "snapshot" / "model.onnx")) == []


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_damaged_weights_are_findings(damage, tmp_path):
    path = write_external_model(tmp_path)
    (tmp_path / "weights.bin").write_bytes(WEIGHTS[:-1])
    if damage == "missing":
        (tmp_path / "weights.bin").unlink()
    report = oa.analyze(oa.load(path))
    assert [finding.code for finding in report.findings] == [f"external-data-{damage}"]
    assert (report.parameter_bytes, report.peak_bytes) == (8, 33)
    before = set(tmp_path.iterdir())
    with pytest.raises(InputError, match=f"is {damage}"):
        oa.save(oa.load(path), tmp_path / "out.onnx")
    assert set(tmp_path.iterdir()) == before


def test_external_weights_come_along(tmp_path):
    model = oa.load(write_external_model(tmp_path / "in"))
    files = oa.save(oa.extract(model, ["k"], ["p"]), tmp_path / "part.onnx")
    assert [file.name for file in files] == ["part.onnx", "part.onnx.data"]
    assert files[1].read_bytes() == WEIGHTS[8:]
    onnx.checker.check_model(files[0], full_check=True)
    assert samples.run(files[0], k=X)[0].tolist() == [4, 2]


def test_external_tensors_in_branches_and_functions(tmp_path):
    text = """g (bool c) => (float[2] y, float[2] z) { z = l.F()
        y = If(c) <then_branch = t () => (p) <float[2] w = {0, 0}> { p = Neg(w) },
                   else_branch = e () => (o) { o = l.F() }> }"""
    function = "F () => (k) { k = Constant<value = float[2] {0, 0}>() }"
    proto = samples.parse(text + samples.FUNCTION + function)
    proto.graph.node[1].attribute[0].g.initializer[0].CopyFrom(external("w", [2], "weights.bin"))
    proto.functions[0].node[0].attribute[0].t.CopyFrom(external("k", [2], "weights.bin", 8))
    path = write_external_model(tmp_path / "in")
    path.write_bytes(proto.SerializeToString())
    oa.save(oa.repair(oa.load(path)), tmp_path / "out.onnx")
    outputs = samples.run(onnx.load(tmp_path / "out.onnx"), c=True)
    assert [output.tolist() for output in outputs] == [[-9, -9], [3, 4]]


def test_shapes_that_are_stored_externally_are_read(tmp_path):
    proto = samples.parse("g (float[6] x) => (y) { y = Reshape(x, s) }")
    proto.graph.initializer.append(external("s", [2], "s.bin", data_type=onnx.TensorProto.INT64))
    (tmp_path / "s.bin").write_bytes(np.int64([3, -1]).tobytes())
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    assert oa.analyze(oa.load(tmp_path / "m.onnx")).outputs[0].shape == (3, 2)


def test_an_attribute_that_is_stored_externally_is_no_error(tmp_path):
    text = "g (int64[1] n) => (y) { y = ConstantOfShape<value = float[1] {0}>(n) }"
    proto, path = samples.parse(text), write_external_model(tmp_path)
    proto.graph.node[0].attribute[0].t.CopyFrom(external("fill", [1], "weights.bin"))
    path.write_bytes(proto.SerializeToString())
    assert oa.check(oa.load(path)) == []


@pytest.mark.usefixtures("symlinks")
def test_inputs_are_never_overwritten(tmp_path):
    path = write_external_model(tmp_path, "out.onnx.data")
    (tmp_path / "weights.bin").rename(tmp_path / "out.onnx.data")
    (tmp_path / "alias.onnx").symlink_to(path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for outputs in (["z"], ["a"]):
        part = oa.extract(oa.load(path), ["c", "x"], outputs)
        for name in ["model.onnx", "alias.onnx", "out.onnx.data"] + ["out.onnx"] * ("z" in outputs):
            with pytest.raises(InputError, match="same file as the input"):
                oa.save(part, tmp_path / name, force=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_an_interrupted_save_leaves_the_old_files(tmp_path, monkeypatch):
    model = oa.load(write_external_model(tmp_path / "in"))
    files = oa.save(model, tmp_path / "out.onnx")
    before = [file.read_bytes() for file in files]

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("onnx_analysis._files.save._encode", interrupt)
    with pytest.raises(KeyboardInterrupt):
        oa.save(model, tmp_path / "out.onnx", force=True)
    assert [file.read_bytes() for file in files] == before
    assert set(tmp_path.iterdir()) == {*files, tmp_path / "in"}


@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
def test_text_output(suffix, tmp_path):
    (path,) = oa.save(samples.model(samples.CAPTURES), tmp_path / f"out{suffix}")
    assert samples.run(ir.to_proto(oa.load(path)), c=True, x=X)[0].tolist() == [2, 1]


def test_text_output_that_would_lose_weights_is_refused(tmp_path):
    proto = samples.parse("g () => (float[2] y) { y = Neg(w) }")
    parts = onnx.numpy_helper.from_array(X[:1], "w"), onnx.numpy_helper.from_array(np.int64([1]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2]))
    with pytest.raises(InputError, match="cannot hold the model exactly"):
        oa.save(oa.load(proto), tmp_path / "out.onnxtxt")


def test_map_outputs_of_classifiers_survive(tmp_path):
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 3]>
        g (float[1,2] x) => (seq(map(int64, float)) y) {
            p = Abs(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(p) }""")
    model = oa.load(proto)
    assert oa.check(model) == []
    (path,) = oa.save(oa.extract(model, ["p"], ["y"]), tmp_path / "out.onnx")
    assert onnx.load(path).graph.output == proto.graph.output
    assert samples.run(path, p=X[None]) == [[{4: 1, 5: -2}]]


MEASURE = """
import pathlib, re, sys
import onnx_analysis as oa
model = oa.load(sys.argv[1])
report = oa.analyze(model)
oa.save(oa.extract(model, ["h0"], ["h6"]), sys.argv[2])
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(report.parameter_bytes, report.macs, peak, "torch" in sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_weights_are_never_in_memory(tmp_path):
    size = 10_000
    layers = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(6))
    proto = samples.parse(f"g (float[1,{size}] h0) => (float[1,{size}] h6) {{ {layers} }}")
    for i in range(6):
        proto.graph.initializer.append(external(f"w{i}", [size, size], "w.bin", i * 4 * size**2))
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    with (tmp_path / "w.bin").open("wb") as file:
        file.truncate(2_400_000_000)
    command = [sys.executable, "-c", MEASURE, tmp_path / "m.onnx", tmp_path / "out.onnx"]
    parameters, macs, kibibytes, has_torch = subprocess.check_output(command, text=True).split()
    assert (int(parameters), int(macs), has_torch) == (2_400_000_000, 600_000_000, "False")
    assert int(kibibytes) * 1024 < 300e6
    assert oa.check(oa.load(tmp_path / "out.onnx")) == []
