"""Comparing a compiled session with ONNX Runtime."""

import numpy as np
import onnxruntime

from onnx_analysis.runtime import InferenceSession


def reference(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if hasattr(model, "graph") else model
    return onnxruntime.InferenceSession(source, options)


def assert_same(actual, expected, tolerance=1e-5):
    """Floats may differ by `tolerance` times the largest of their array."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            scale = abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def agreeing(model, *feeds, tolerance=1e-5, fallback=False):
    """A session that has given ONNX Runtime's results for each feed."""
    session, theirs = InferenceSession(model, fallback=fallback), reference(model)
    for feed in feeds:
        assert_same(session.run(None, feed), theirs.run(None, feed), tolerance)
    return session


def kernels(session):
    """The kernels that have been compiled."""
    executors = session._engine.executors.values()
    partitions = (partition for executor in executors for partition in executor.partitions)
    return [kernel.code for partition in partitions for kernel in partition.run.kernels]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
