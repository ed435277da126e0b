"""ONNX sessions as they are published: speech, vision and text at new lengths, and starting up."""

from __future__ import annotations

import functools
import importlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx  # noqa: F401  # with an empty cache a session imports it, and imports are not timed
import onnxruntime
import openvino

import harness
from onnx_analysis.runtime import InferenceSession

sys.path.append(str(Path(__file__).parent.parent / "packages" / "onnx-analysis" / "tests"))
import onnx_downloads

RANDOM = np.random.default_rng(0)
STARTS, ROUNDS = 3, 5
ENGINES = "ONNX Runtime", "OpenVINO", "irloom"


def words(batch, length):
    ids = RANDOM.integers(1000, 20_000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


def text(number):
    return words(1, 100 + number)


def chunk(number):
    sound, state = (RANDOM.standard_normal(shape, np.float32) for shape in ((1, 576), (2, 1, 128)))
    return {"input": sound / 10, "state": state / 10, "sr": np.array(16000)}


def recording(number):
    length = 80_000 + 997 * number
    sound = RANDOM.standard_normal((1, length), np.float32) / 10
    return {"waveforms": sound, "waveforms_lens": np.array([length])}


def picture(number):
    return {"pixel_values": RANDOM.standard_normal((1, 3, 224, 224), np.float32)}


def phonemes(number):
    """With both noise scales at zero, so that every engine speaks for the same time."""
    ids = RANDOM.integers(10, 100, (1, 50 + number))
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}


def styled_phonemes(number):
    ids = np.pad(RANDOM.integers(43, 69, (1, 16 + number)), ((0, 0), (1, 1)))
    style = RANDOM.standard_normal((1, 256), np.float32) / 10
    return {"input_ids": ids, "style": style, "speed": np.float32([1])}


def optimised():
    """MiniLM with the fused attention and norms of ONNX Runtime's optimiser for transformers."""
    from onnxruntime.transformers.optimizer import optimize_model

    def write(path):
        model = optimize_model(str(onnx_downloads.minilm()), "bert", num_heads=12, hidden_size=384)
        path.write_bytes(model.model.SerializeToString())

    return importlib.import_module("quantised_files").made("minilm-optimised", write)


def classifier(name):
    return importlib.import_module("quantised_files").classifier(name)


class Model(NamedTuple):
    """`feed` makes the request of a number. A round has so many `requests`."""

    path: Callable[[], Path]
    feed: Callable[[int], dict]
    requests: int = 4


MODELS = {
    "Piper, from 50 phonemes": Model(onnx_downloads.piper, phonemes, 2),
    "Kokoro, from 18 phonemes": Model(onnx_downloads.kokoro, styled_phonemes, 1),
    "Silero VAD, one chunk": Model(onnx_downloads.silero, chunk, 200),
    "Whisper's features, from 5 s": Model(onnx_downloads.speech_features, recording, 1),
    "MobileNetV3": Model(functools.partial(classifier, "mobilenet"), picture, 10),
    "EfficientNet-B0": Model(functools.partial(classifier, "efficientnet"), picture, 10),
    "MiniLM, optimised, from 100 tokens": Model(optimised, text),
}


def openvino_runner(path, feed):
    """None if OpenVINO cannot run the model."""
    try:
        model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        (request := model.create_infer_request()).infer(feed)
    except (RuntimeError, openvino.frontend.OpConversionFailure):
        return None
    return request.infer


def error(actual, expected):
    """The largest root mean square of an output's difference, over that of the output."""
    pairs = zip(actual, expected, strict=True)
    return max(np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs)


def measure(label, path):
    """The median seconds of a request, and the error. No engine has seen a request's length."""
    _, make_feed, count = MODELS[label]
    first = make_feed(0)
    ours, theirs = InferenceSession(path, fallback=False), onnxruntime.InferenceSession(path)
    runners = {
        "ONNX Runtime": functools.partial(theirs.run, None),
        "OpenVINO": openvino_runner(path, first),
        "irloom": functools.partial(ours.run, None),
    }
    difference = error(ours.run(None, first), theirs.run(None, first))
    times = {name: [] for name, run in runners.items() if run}
    for start in range(1, ROUNDS * count + 1, count):
        feeds = [make_feed(number) for number in range(start, start + count)]
        for name in times:
            time.sleep(0.1)  # until the threads of the engine before have stopped spinning
            times[name] += (harness.once(functools.partial(runners[name], x)) for x in feeds)
    return {name: statistics.median(each) for name, each in times.items()}, difference


def steady_table():
    rows, speeds = [], []
    for label, model in MODELS.items():
        times, difference = harness.in_fresh_process(measure, label, model.path())
        speeds.append(min(x for name, x in times.items() if name != "irloom") / times["irloom"])
        cells = (harness.duration(times[name]) if name in times else "fails" for name in ENGINES)
        rows.append([label, *cells, f"{speeds[-1]:.2f}x", f"{difference:.0e}"])
    rows.append(["geometric mean", "", "", "", f"**{statistics.geometric_mean(speeds):.2f}x**", ""])
    return harness.table(["model", *ENGINES, "against the faster", "error"], rows)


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
    steady = steady_table()
    trials = [harness.in_fresh_process(starts) for _ in range(STARTS)]
    load, *ours = map(statistics.median, zip(*trials, strict=True))
    firsts = [f"{harness.duration(each)} ({each / load:.2f}x)" for each in ours]
    parts = [
        steady,
        f"MiniLM from its file, imports aside, as the median of {STARTS} processes:",
        harness.table(
            ["OpenVINO's load", "irloom's first result", "with the disk cache"],
            [[harness.duration(load), *firsts]],
        ),
    ]
    harness.publish("sessions", "\n\n".join(parts), write=arguments.write)


if __name__ == "__main__":
    main()
