"""The models that the benchmarks race, with their real weights, and the engines that run them."""

from __future__ import annotations

import ctypes
import functools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime
import openvino
import torch
import transformers
from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.native.jit import Code, Recipe
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Variable
from gpu_vectorize._targets.cpu.processor import host
from gpu_vectorize._targets.llvm import values
from onnx_analysis.runtime import InferenceSession

MINILM, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def pretrained(name, kind="AutoModel"):
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


def text(name, batch, length):
    words = torch.randint(1000, 20_000, (batch, length))
    return pretrained(name), {"input_ids": words, "attention_mask": torch.ones_like(words)}


def image(name):
    model = pretrained(name, "AutoModelForImageClassification")
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def speech(name):
    return pretrained(name).encoder, {"input_features": torch.randn(1, 80, 3000)}


# Each gives a model and its keyword inputs.
MODELS = {
    "MiniLM, 16 tokens": functools.partial(text, MINILM, 1, 16),
    "MiniLM, 128 tokens": functools.partial(text, MINILM, 1, 128),
    "MiniLM, 8 x 64 tokens": functools.partial(text, MINILM, 8, 64),
    "BERT-base, 128 tokens": functools.partial(text, "google-bert/bert-base-uncased", 1, 128),
    "ViT-base": functools.partial(image, "google/vit-base-patch16-224"),
    "Whisper-tiny's encoder": functools.partial(speech, "openai/whisper-tiny"),
    "ResNet-50": functools.partial(image, "microsoft/resnet-50"),
}


def export(model, inputs, path: Path, *, dynamic=False):
    """With `dynamic`, any axis may vary but an image's channels. All inputs have one shape."""
    axes = {0: "batch", 1: "length"}
    if "pixel_values" in inputs:
        axes = {2: "height", 3: "width"}
    elif dynamic:  # a size of 1 would be fixed
        inputs = {name: x.repeat(2, 1) for name, x in inputs.items()}
    shapes = dict.fromkeys(inputs, axes) if dynamic else None
    torch.onnx.export(
        model, (), path, kwargs=inputs, dynamic_shapes=shapes, dynamo=True, verbose=False
    )


def engines(path: Path):
    """Each engine on an ONNX file, with torch's threads. They take a dictionary of arrays."""
    options, threads = onnxruntime.SessionOptions(), torch.get_num_threads()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return {
        "ONNX Runtime": functools.partial(session.run, None),
        "OpenVINO": functools.partial(request.infer, share_inputs=True, share_outputs=True),
        "`InferenceSession`": functools.partial(
            InferenceSession(path, options, fallback=False).run, None
        ),
    }


def on_tensors(engine):
    """From a dictionary of tensors to the engine's first result."""
    return lambda inputs: engine({name: x.numpy() for name, x in inputs.items()})[0]


def peak_macs_per_second():
    """What torch's threads could do together, each with nothing but independent FMAs."""
    chains, steps, lanes = 12, 20_000_000, host().float_lanes
    f, vector = NativeFunction(ll.Module(), "peak", 1), ll.VectorType(ll.FloatType(), lanes)
    (memory,) = f.arguments
    factor, *starts = (
        f.builder.load((memory + 4 * n).pointer, typ=vector, align=4) for n in range(chains + 1)
    )
    sums = [Variable(f, start) for start in starts]
    with f.for_(0, steps):
        for total in sums:
            total.set(values.intrinsic(f.builder, "fmuladd", factor, factor, total.get()))
    for number, total in enumerate(sums):
        f.builder.store(total.get(), (memory + 64 * number).pointer, align=4)
    f.give()
    code, threads, best = (
        Code(Recipe("peak", lambda: f.function.module)),
        torch.get_num_threads(),
        math.inf,
    )
    run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(code["peak"])
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(lambda _: run(ctypes.create_string_buffer(1024)), range(threads)))
            best = min(best, time.perf_counter() - start)
    return threads * chains * steps * lanes / best
