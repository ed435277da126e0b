"""One live session meets a sequence of requests, good and bad, and ONNX Runtime judges each."""

import pickle

import numpy as np
import onnx
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import onnx_samples as samples
from graph_protocol import InputError
from onnx_analysis.runtime import InferenceSession
from onnx_runtime_checks import assert_same, normal, reference
from tensor_runs import counting_launches

pytestmark = pytest.mark.usefixtures("fused_operators_fall_back")

# An embedding, causal attention with a mask that the shapes decide, a branch on the data that picks
# a weight, a default that may be overridden, and a mean over the sequence.
ENCODER = """g (int64[B,N] words, bool flag, float[16] gain) => (y, pooled)
    <int64[1] one = {1}, float minus = {-1e9}> {
    x = Gather(table, words)  q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)
    scores = MatMul(q, k)  s = Shape<start=1>(scores)  ones = ConstantOfShape<value=float[1] {1}>(s)
    seen = Trilu<upper=0>(ones)  keep = Cast<to=9>(seen)  logits = Where(keep, scores, minus)
    weights = Softmax(logits)  a = MatMul(weights, x)
    v = If(flag) <then_branch = t () => (p) { p = Neg(w) },
        else_branch = e () => (r) { r = Abs(w) }>
    h = MatMul(a, v)  g = Mul(h, gain)  MIDDLE  y = Add(m, x)  pooled = ReduceMean(y, one) }"""
MIDDLES = ["m = Tanh(g)", "m = com.microsoft.QuickGelu(g)"]
lengths = st.sampled_from([1, 2, 3, 4, 7, 16, 17, 40, 150])


def encoder(middle):
    proto = samples.parse(ENCODER.replace("MIDDLE", middle))
    weights = {"table": normal(50, 16), "w": normal(16, 16) / 4, "gain": normal(16)}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    return proto


class Serving(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.answered = []  # each feed, its results, and a copy of those

    @initialize(middle=st.sampled_from(MIDDLES))
    def start(self, middle):
        proto, self.is_compiled = encoder(middle), "Tanh" in middle
        self.session, self.reference = InferenceSession(proto), reference(proto)

    @rule(batch=st.integers(1, 4), length=lengths, flag=st.booleans(), overrides=st.booleans())
    def request(self, batch, length, flag, overrides):
        words = np.random.default_rng(len(self.answered)).integers(0, 50, (batch, length))
        feed = {"words": words, "flag": np.array(flag)}
        feed |= {"gain": normal(16, seed=length)} if overrides else {}
        with counting_launches() as launches:
            results = self.session.run(None, feed)
        assert launches.call_count or not self.is_compiled
        assert_same(results, self.reference.run(None, feed), 1e-4)
        self.answered.append((feed, results, [x.copy() for x in results]))

    @precondition(lambda self: self.answered)
    @rule(data=st.data())
    def repeat(self, data):
        feed, _, first = data.draw(st.sampled_from(self.answered))
        assert_same(self.session.run(None, feed), first, 0)

    @rule(length=lengths, fault=st.sampled_from(["index", "dtype", "rank", "missing"]))
    def bad_request(self, length, fault):
        words = {"dtype": np.ones((2, length), "f"), "rank": np.ones(length, int)}.get(fault)
        feed = {"words": np.full((2, length), 50) if words is None else words}
        feed |= {} if fault == "missing" else {"flag": np.array(True)}
        with pytest.raises((InputError, IndexError) if self.is_compiled else Exception):
            self.session.run(None, feed)

    @rule()
    def pickled(self):
        self.session = pickle.loads(pickle.dumps(self.session))

    def teardown(self):
        for _, results, first in self.answered:
            assert_same(results, first, 0)


TestServing = Serving.TestCase
TestServing.settings = settings(max_examples=settings().max_examples // 5, stateful_step_count=15)
