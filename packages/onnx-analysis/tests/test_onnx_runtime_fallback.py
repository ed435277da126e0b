"""Models that are cut between kernels and ONNX Runtime, and the options that reach either side."""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_samples as samples
from graph_protocol import InputError
from onnx_analysis.runtime import InferenceSession
from onnx_runtime_checks import agreeing, assert_same, kernels, normal, reference

pytestmark = pytest.mark.usefixtures("fused_operators_fall_back")
FEED = {"x": normal(256, 512)}


def model(text, **weights):
    proto = samples.parse(text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    return proto


def mixed(seed):
    """The first product is compiled, and the first call finds that ONNX Runtime has the second."""
    text = """g (float[N,512] x) => (double[N,512] y)
        { h = MatMul(x, w)  d = Cast<to=11>(h)  y = MatMul(d, v) }"""
    return model(
        text, w=normal(512, 512, seed=seed), v=normal(512, 512, seed=seed + 9).astype(float)
    )


def alternating(other, count):
    lines = "".join(
        f"h{n} = MatMul(x{n}, w)  x{n + 1} = {other.format(f'h{n}')} " for n in range(count)
    )
    text = f"g (float[N,512] x) => (x{count}) {{ x0 = Identity(x) {lines} }}"
    return model(text, w=normal(512, 512) / 22)


def saved(proto, folder):
    folder.mkdir()
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


def threads():
    return len(list(Path("/proc/self/task").iterdir()))


def options(**attributes):
    made = onnxruntime.SessionOptions()
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def test_a_cut_that_leaves_one_stage_keeps_the_order_of_inputs_and_outputs():
    text = """g (float[1,2048] a, float[1,2048] b) => (y, m)
        { unused = Mul(a, w)  m = com.microsoft.FusedMatMul(b, w)  y = Sub(m, a) }"""
    feed = {"a": normal(1, 2048), "b": normal(1, 2048, seed=1)}
    session = agreeing(model(text, w=np.eye(2048, dtype="f")), feed, fallback=True)
    assert "In ONNX Runtime: 2 nodes" in session.explain()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot replace a mapped file")
def test_every_stage_has_the_weights_that_the_session_was_made_with(tmp_path):
    session = InferenceSession(saved(mixed(0), tmp_path / "live"))
    saved(mixed(1), tmp_path / "next").with_suffix(".data").replace(tmp_path / "live/m.data")
    assert_same(session.run(None, FEED), reference(mixed(0)).run(None, FEED))
    assert kernels(session)
    assert "in ONNX Runtime:" in session.explain()


def test_the_callers_options_are_left_as_they_were(tmp_path):
    shared = options()
    InferenceSession(saved(mixed(0), tmp_path / "a"), shared).run(None, FEED)
    other = onnxruntime.InferenceSession(saved(mixed(1), tmp_path / "b"), shared)
    assert_same(other.run(None, FEED), reference(mixed(1)).run(None, FEED))


def test_an_added_initializer_replaces_the_weight_and_is_pickled():
    weight, settings = np.float32([5, 7]), options(intra_op_num_threads=1)
    settings.add_initializer("w", value := onnxruntime.OrtValue.ortvalue_from_numpy(weight))
    session = InferenceSession(
        model("g (float[2] x) => (y) { y = Mul(x, w) }", w=normal(2)), settings
    )
    for each in session, pickle.loads(pickle.dumps(session)):
        assert_same(each.run(None, {"x": np.ones(2, "f")}), [value.numpy()])
        assert kernels(each)
        assert each.get_session_options().intra_op_num_threads == 1
    with pytest.raises(InputError, match=r"'w' is FLOAT\[2\], and the model's is FLOAT\[3\]"):
        InferenceSession(model("g (float[3] x) => (y) { y = Mul(x, w) }", w=normal(3)), settings)


def test_an_optimized_file_holds_the_whole_model(tmp_path):
    proto = alternating("com.microsoft.FastGelu({})", 2)
    settings = options(optimized_model_filepath=str(tmp_path / "out.onnx"), log_severity_level=3)
    session = InferenceSession(proto, settings)
    assert_same(session.run(None, FEED), reference(proto).run(None, FEED))
    assert [x.name for x in onnx.load(tmp_path / "out.onnx").graph.input] == ["x"]
    assert "optimized_model_filepath" in session.explain()
    with pytest.raises(InputError, match="optimized_model_filepath"):
        InferenceSession(proto, settings, fallback=False)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("other", "stages"),
    [("com.microsoft.FastGelu({})", 6), ("com.microsoft.FusedMatMul({}, w)", 1)],
)
def test_all_the_stages_together_keep_to_the_thread_count(other, stages):
    proto, before = alternating(other, 6), threads()
    session = InferenceSession(proto, options(intra_op_num_threads=2))
    result = session.run(None, FEED)
    assert threads() - before <= 2
    assert session.explain().count(", in ONNX Runtime:") == stages
    assert_same(result, reference(proto).run(None, FEED), 1e-4)


def test_a_negative_thread_count_is_the_default():
    session = InferenceSession(mixed(0), options(intra_op_num_threads=-2))
    assert_same(session.run(None, FEED), reference(mixed(0)).run(None, FEED))


def test_an_operator_that_nobody_can_run_fails_at_load():
    with pytest.raises(InputError, match="NoSuchOp"):
        InferenceSession(model("g (float[4] x) => (y) { y = com.microsoft.NoSuchOp(x) }"))


def test_a_small_first_call_does_not_decide_where_later_ones_run():
    proto = alternating("com.microsoft.FastGelu({})", 2)
    assert kernels(agreeing(proto, {"x": normal(0, 512)}, FEED, fallback=True))


def test_a_call_that_has_no_kernel_does_not_spoil_the_others():
    text = """g (bool flag, uint8[1,1,2,2] x) => (y) <float[4] s = {1, 1, 2, 2}> { y = If(flag) <
        then_branch = a () => (p) { p = Resize<mode="linear">(x, , s) },
        else_branch = b () => (q) { q = Resize(x, , s) }> }"""
    good = {"flag": np.array(False), "x": np.uint8([[[[1, 50], [9, 200]]]])}
    session = agreeing(model(text), good)
    with pytest.raises(InputError, match="it interpolates integers"):
        session.run(None, good | {"flag": np.array(True)})
    assert_same(session.run(None, good), reference(model(text)).run(None, good))


@pytest.mark.parametrize(("state", "is_cut"), [("memory", True), ("past_0", False)])
def test_a_decoder_is_cut_only_where_that_pays_for_one_token(state, is_cut):
    text = f"""g (float[B,N,512] x, float[B,P,512] {state}) => (y)
        {{ h = MatMul(x, w)  a = com.microsoft.FastGelu(h)  y = Concat<axis=1>({state}, a) }}"""
    feed = {"x": normal(1, 1, 512), state: normal(1, 3, 512)}
    session = agreeing(model(text, w=normal(512, 512)), feed, fallback=True)
    assert bool(kernels(session)) == is_cut


def test_work_on_weights_alone_does_not_pay_for_a_cut():
    text = """g (float[1,2048] x) => (y)
        { t = Transpose(w)  h = MatMul(x, t)  y = com.microsoft.FastGelu(h) }"""
    proto = model(text, w=np.eye(2048, dtype="f"))
    session = agreeing(proto, {"x": normal(1, 2048)}, fallback=True)
    assert "MatMul: too little work" in session.explain()


def test_both_sides_of_a_cut_see_the_same_random_numbers():
    text = """g (float[N,512] x) => (y) { r = RandomNormal<shape=[512]>()  h = MatMul(x, w)
        a = Add(h, r)  b = com.microsoft.QuickGelu<alpha=0.0>(r)  c = Sum(b, b, h)
        y = Sub(a, c) }"""
    session = InferenceSession(model(text, w=normal(512, 512)))
    assert abs(session.run(None, FEED)[0]).max() < 1e-4
    assert kernels(session)
