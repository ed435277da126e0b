"""A session's reader of model files against protobuf and `onnx`, and what it spares a process."""

import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

import onnx_samples as samples
from graph_protocol import InputError
from onnx_analysis.runtime import InferenceSession
from onnx_analysis.runtime._model import reading, records, types, weights, wire
from onnx_runtime_checks import agreeing, kernels, normal

MESSAGES = {
    records.Attribute: onnx.AttributeProto,
    records.Container: onnx.TypeProto.Sequence,
    records.Dimension: onnx.TensorShapeProto.Dimension,
    records.Dimensions: onnx.TensorShapeProto,
    records.Entry: onnx.StringStringEntryProto,
    records.Function: onnx.FunctionProto,
    records.Graph: onnx.GraphProto,
    records.MapType: onnx.TypeProto.Map,
    records.Model: onnx.ModelProto,
    records.Node: onnx.NodeProto,
    records.Opset: onnx.OperatorSetIdProto,
    records.SparseTensor: onnx.SparseTensorProto,
    records.Tensor: onnx.TensorProto,
    records.TensorType: onnx.TypeProto.Tensor,
    records.Type: onnx.TypeProto,
    records.ValueInfo: onnx.ValueInfoProto,
}


def layer(width):
    model = samples.parse(f"g (float[N,{width}] x) => (y) {{ h = MatMul(x, w)  y = Gelu(h) }}")
    model.opset_import[0].version = 20
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(width, width) / 32, "w"))
    return model


def test_every_field_has_the_number_that_onnx_gives_it():
    assert set(MESSAGES) == set(wire.Message.__subclasses__())
    for ours, theirs in MESSAGES.items():
        for number, (name, *_) in ours._by_number.items():
            assert theirs.DESCRIPTOR.fields_by_name[name].number == number


@pytest.mark.parametrize("name", ["CAPTURES", "GRAPH_BY_REFERENCE", "UNSORTED"])
def test_a_model_survives_the_round_trip_with_the_fields_that_are_not_declared(name):
    proto = samples.parse(getattr(samples, name))
    proto.producer_version, proto.graph.node[0].doc_string, proto.model_version = "1", "é", -1
    encoded = wire.encode(wire.decode(records.Model, proto.SerializeToString()))
    assert onnx.load_from_string(encoded) == proto


def test_damaged_bytes_are_refused_or_read_as_protobuf_reads_them():
    intact, draw = samples.parse(samples.CAPTURES).SerializeToString(), random.Random(0)
    compared = 0
    for _ in range(300):
        data = bytearray(intact)
        data[draw.randrange(len(data))] = draw.randrange(256)
        try:
            ours = wire.decode(records.Model, bytes(data))
            theirs = onnx.load_from_string(bytes(data))
        except (wire.DecodeError, DecodeError):
            continue
        assert onnx.load_from_string(wire.encode(ours)) == theirs
        compared += 1
    assert 100 < compared < 300


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize(
    "code", sorted({*types.ELEMENT_TYPES} & {*onnx.TensorProto.DataType.values()})
)
def test_a_tensor_has_the_elements_that_onnx_reads(code, is_raw):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    is_plain = code < onnx.TensorProto.COMPLEX64 and code != types.STRING
    if onnx.__version__.startswith("1.18.") and not is_plain:
        pytest.skip("onnx 1.18 has its own types for narrow numbers, and cannot write the others")
    if code == types.STRING:
        array = np.array(["a", "é", ""], object)
    else:
        array = np.array([1, -1, 2, 1, -2]).astype(dtype)
    if is_raw:
        tensor = onnx.numpy_helper.from_array(array, "w")
    else:
        tensor = onnx.helper.make_tensor("w", code, array.shape, array)
    proto = onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor]))
    (weight,) = reading.load_model(proto.SerializeToString()).graph.initializer
    ours, theirs = weights.elements(weight), onnx.numpy_helper.to_array(tensor)
    assert (ours.dtype, str(ours.tolist())) == (theirs.dtype, str(theirs.tolist()))


def test_a_weight_that_is_cut_short_is_refused():
    model = layer(8)
    model.graph.initializer[0].raw_data = bytes(12)
    with pytest.raises(InputError, match="'w': it has 12 bytes, but its shape is for 256"):
        InferenceSession(model)


def test_the_file_may_be_written_over_while_its_weights_are_mapped(tmp_path):
    model, feed = layer(1024), {"x": normal(3, 1024)}
    onnx.save(model, path := tmp_path / "m.onnx")
    session = InferenceSession(path)
    path.write_bytes(bytes(8))
    np.testing.assert_array_equal(session.run(None, feed), agreeing(model, feed).run(None, feed))
    assert kernels(session)


def test_with_a_warm_cache_a_model_runs_without_onnx_sympy_or_the_python_front_end(tmp_path):
    onnx.save(layer(8), tmp_path / "m.onnx")
    InferenceSession(tmp_path / "m.onnx").get_outputs()
    code = """if True:
        import sys
        from onnx_analysis.runtime import InferenceSession
        session = InferenceSession("m.onnx")
        session.run([session.get_outputs()[0].name], {"x": [[1] * 8]})
        print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    slow = {"gpu_vectorize._python", "ml_dtypes", "onnx", "onnxruntime", "sympy", "torch"}
    assert not slow.intersection(loaded)
