"""Requests of shapes that were never seen, against ONNX Runtime and OpenVINO.

Also what a new size costs, memory over many shapes, and a model of what many cores could do.
"""

from __future__ import annotations

import functools
import itertools
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

import harness
import irloom
import model_zoo
import traffic
from gpu_vectorize._internal import BoundPlan, Cpu, Executable, sizes, template
from onnx_analysis.runtime import InferenceSession

WARM_UPS, REQUESTS, TURN = 20, 60, 10
PEERS, OURS = ("ONNX Runtime", "OpenVINO"), ("`fuse`, frozen", "`InferenceSession`")
CORES = 16, 64


def encoder(name):
    return model_zoo.pretrained(name), traffic.texts(name)


def classifier(name):
    return model_zoo.pretrained(name, "AutoModelForImageClassification"), traffic.images()


MODELS = {
    "MiniLM, text": functools.partial(encoder, model_zoo.MINILM),
    "DistilBERT, text": functools.partial(encoder, "distilbert/distilbert-base-uncased"),
    "ResNet-50, images": functools.partial(classifier, "microsoft/resnet-50"),
}


def contenders(model, example, folder):
    """Each takes a request, and gives the model's first result."""
    path = Path(folder, "model.onnx")
    model_zoo.export(model, example, path, dynamic=True)
    fused = irloom.fuse(model, (), example, freeze=True)
    calls = {name: model_zoo.on_tensors(run) for name, run in model_zoo.engines(path).items()}
    return calls | {OURS[0]: lambda request: fused(**request)[0].numpy()}


def serve(calls, requests):
    """Each contender's seconds in all. They take turns, so that drift falls on all alike."""
    seconds = dict.fromkeys(calls, 0.0)
    for start in range(0, len(requests), TURN):
        answers = []
        for name, call in calls.items():
            time.sleep(0.1)
            began = time.perf_counter()
            answers.append([np.array(call(each)) for each in requests[start : start + TURN]])
            seconds[name] += time.perf_counter() - began
        for first, *others in zip(*answers, strict=True):
            for other in others:
                np.testing.assert_allclose(other, first, rtol=2e-3, atol=2e-3)
    return seconds


def binding_seconds(call, requests):
    """The median time that a request spends on finding its plan, and on filling in its sizes."""
    find, laps = Executable.find, []

    def timed(*arguments):
        start = time.perf_counter()
        bound = find(*arguments)
        laps[-1] += time.perf_counter() - start
        return bound

    with mock.patch.object(Executable, "find", timed):
        for request in requests:
            laps.append(0.0)
            call(request)
    return statistics.median(laps)


def modelled_speedup(call, request, cores):
    """By the plans' estimates of work, if a launch's tiles cost alike and barriers are free."""
    with mock.patch.object(
        BoundPlan, "__call__", autospec=True, side_effect=BoundPlan.__call__
    ) as run:
        call(request)
    alone = together = 0
    for bound in (each.args[0] for each in run.call_args_list):
        plans = [x.plan for x in Cpu().plan_launches(bound.plan.commands, cores)]
        steps = template([(x.work, x.grid.tiles, x.grid.threads) for x in plans])
        for work, tiles, threads in steps(bound.numbers):
            alone += work
            together += work / tiles * sizes.ceildiv(tiles, min(threads, cores))
    return alone / together


def race(label):
    torch.set_grad_enabled(False)
    model, stream = MODELS[label]()
    first = list(itertools.islice(stream, WARM_UPS))
    requests = traffic.unseen(stream, REQUESTS, first)
    with tempfile.TemporaryDirectory() as folder:
        example = max(first, key=lambda request: min(traffic.shape_of(request)[0][:2]))
        calls = contenders(model, example, folder)
    serve(calls, first)
    new, again = serve(calls, requests), serve(calls, requests)
    others = traffic.unseen(stream, 21, first + requests)
    return new, again, [binding_seconds(calls[name], others) for name in OURS]


def scaling(label):
    torch.set_grad_enabled(False)
    model, request = model_zoo.MODELS[label]()
    with tempfile.TemporaryDirectory() as folder:
        model_zoo.export(model, request, path := Path(folder, "model.onnx"), dynamic=True)
        call = model_zoo.on_tensors(functools.partial(InferenceSession(path).run, None))
    return [label, *(f"{modelled_speedup(call, request, cores):.0f}x" for cores in CORES)]


def resident_bytes():
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def growth(name):
    """How resident memory moves over many shapes. The model is small, so that runs are short."""
    torch.set_grad_enabled(False)
    config = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **config)).eval()
    shapes = list(itertools.product(range(1, 41), range(1, 251)))
    random.Random(0).shuffle(shapes)

    def request(shape):
        return {"input_ids": torch.ones(shape).long(), "attention_mask": torch.ones(shape).long()}

    with tempfile.TemporaryDirectory() as folder:
        call = contenders(model, request((4, 20)), folder)[name]
    for shape in itertools.product((1, 2, 40), (1, 2, 3, 250)):  # each class, and the largest size
        call(request(shape))
    readings = []
    for number, shape in enumerate(shapes, 1):
        call(request(shape))
        if number % 1000 == 0:
            readings.append(resident_bytes())
    return f"{(readings[-1] - readings[0]) / 2**20:+.1f} MiB through {name}"


def speed_row(label, seconds):
    best = min(seconds[name] for name in PEERS)
    times = {name: harness.duration(total / REQUESTS) for name, total in seconds.items()}
    ours = (f"{times[name]} ({best / seconds[name]:.2f}x)" for name in OURS)
    return [label, *(times[name] for name in PEERS), *ours]


def speeds():
    rows, bindings = [], []
    for label in MODELS:
        new, again, binding = harness.in_fresh_process(race, label)
        rows += speed_row(f"{label}, new shapes", new), speed_row("the same again", again)
        bindings.append([label, *map(harness.duration, binding)])
    return [
        f"The mean time of {REQUESTS} requests, and irloom's speed against the faster engine:",
        harness.table(["requests", *PEERS, *OURS], rows),
        "What a new size costs, of that time:",
        harness.table(["model", *OURS], bindings),
    ]


def scale():
    changes = " and ".join(harness.in_fresh_process(growth, name) for name in OURS)
    labels = "MiniLM, 16 tokens", "MiniLM, 128 tokens", "BERT-base, 128 tokens", "ResNet-50"
    return [
        f"From a small BERT's 1,000th shape to its 10,000th, memory moves by {changes}.",
        "**A model, not a measurement:** the speed-up that a session's plan allows.",
        harness.table(
            ["request", *(f"{cores} cores" for cores in CORES)],
            [harness.in_fresh_process(scaling, label) for label in labels],
        ),
    ]


def main():
    parts, parser = {"speeds": speeds, "scale": scale}, harness.parser(__doc__)
    parser.add_argument("--part", choices=parts, help="run only this part")
    arguments = parser.parse_args()
    for name in [arguments.part] if arguments.part else parts:
        harness.publish(f"serving-{name}", "\n\n".join(parts[name]()), write=arguments.write)


if __name__ == "__main__":
    main()
