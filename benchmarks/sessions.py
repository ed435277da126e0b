"""ONNX sessions as they are published: models that need ONNX Runtime in part, and starting up."""

from __future__ import annotations

import functools
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx  # noqa: F401  # with an empty cache a session imports it, and imports are not timed
import onnxruntime
import openvino

import harness
from onnx_analysis.runtime import InferenceSession

sys.path.append(str(Path(__file__).parent.parent / "packages" / "onnx-analysis" / "tests"))
import onnx_downloads

RANDOM = np.random.default_rng(0)
STARTS = 3


def words(batch, length):
    ids = RANDOM.integers(1000, 20_000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


def audio():
    sound, state = (RANDOM.standard_normal(shape, np.float32) for shape in ((1, 576), (2, 1, 128)))
    return {"input": sound, "state": state, "sr": np.array(16000)}


def phonemes(length):
    """With both noise scales at zero, so that the outputs can be compared."""
    ids = RANDOM.integers(10, 100, (1, length))
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


def optimised():
    """MiniLM with the fused attention and norms of ONNX Runtime's optimiser for transformers."""
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(str(onnx_downloads.minilm()), "bert", num_heads=12, hidden_size=384)
    return model.model.SerializeToString()


MODELS = {
    "MiniLM, 128 tokens": (onnx_downloads.minilm, functools.partial(words, 1, 128)),
    "MiniLM, optimised": (optimised, functools.partial(words, 1, 128)),
    "Silero VAD, one chunk": (onnx_downloads.silero, audio),
    "Piper, 60 phonemes": (onnx_downloads.piper, functools.partial(phonemes, 60)),
}


def steady_row(label):
    path, feed = (make() for make in MODELS[label])
    ours, theirs = InferenceSession(path), onnxruntime.InferenceSession(path)
    for got, want in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-3)
    calls = {"theirs": lambda: theirs.run(None, feed), "ours": lambda: ours.run(None, feed)}
    before, after = harness.race(calls, rounds=6, pause=0.1).values()
    placement = ours.explain().partition("\n")[0]
    return [label, placement, *map(harness.duration, (before, after)), f"{before / after:.2f}x"]


def our_start():
    path, feed = onnx_downloads.minilm(), words(1, 128)
    return harness.once(lambda: InferenceSession(path).run(None, feed))


def openvino_start():
    path = onnx_downloads.minilm()
    start = time.perf_counter()
    _loaded = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return time.perf_counter() - start


def starts():
    """Each in a process of its own. The last one finds the cache that the one before it filled."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return [pool.submit(start).result() for start in (openvino_start, our_start, our_start)]


def main():
    arguments = harness.parser(__doc__).parse_args()
    rows = [harness.in_fresh_process(steady_row, label) for label in MODELS]
    trials = [harness.in_fresh_process(starts) for _ in range(STARTS)]
    load, *ours = map(statistics.median, zip(*trials, strict=True))
    firsts = [f"{harness.duration(each)} ({each / load:.2f}x)" for each in ours]
    parts = [
        harness.table(["model", "where it runs", "ONNX Runtime", "irloom", "speed"], rows),
        f"MiniLM from its file, imports aside, as the median of {STARTS} processes:",
        harness.table(
            ["OpenVINO's load", "irloom's first result", "with the disk cache"],
            [[harness.duration(load), *firsts]],
        ),
    ]
    harness.publish("sessions", "\n\n".join(parts), write=arguments.write)


if __name__ == "__main__":
    main()
