"""Quantised ONNX files of real models, written by ONNX Runtime's own tools."""

from __future__ import annotations

import itertools
import logging
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import mobilenet
import model_zoo
import traffic

logging.disable(logging.WARNING)  # importing the quantiser turns on every library's log

FOLDER = Path.home() / ".cache" / "irloom-benchmarks"
CALIBRATION_REQUESTS = 8


def text_feeds(seed=0):
    for request in traffic.texts(model_zoo.MINILM, seed):
        feed = {name: x.numpy() for name, x in request.items()}
        yield feed | {"token_type_ids": np.zeros_like(feed["input_ids"])}


def image_feeds(seed=0):
    """Smooth random pictures, whose statistics are nearer to a photograph's than noise is."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        layers = (torch.randn(1, 3, n, n, generator=generator) for n in (3, 9, 28, 75))
        picture = sum(torch.nn.functional.interpolate(x, 224, mode="bicubic") for x in layers) / 2
        yield {"pixel_values": picture.numpy()}


def published(name):
    return Path(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


def made(name, write):
    if not (path := FOLDER / f"{name}.onnx").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        write(partial := path.with_suffix(".part"))
        partial.rename(path)
    return path


def classifier(name):
    def write(path):
        own = {"mobilenet": mobilenet.MobileNetV3, "efficientnet": mobilenet.EfficientNet}
        model = own[name]() if name in own else model_zoo.image("microsoft/resnet-50")[0]
        example = (torch.randn(1, 3, 224, 224),)
        torch.onnx.export(
            model.eval(), example, path, dynamo=True, verbose=False, external_data=False
        )

    return made(name, write)


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = itertools.islice(feeds(seed=1), CALIBRATION_REQUESTS)

    def get_next(self):
        return next(self._feeds, None)


def static(source, feeds, name, **options):
    return made(
        name, lambda x: quantization.quantize_static(source(), x, _Reader(feeds), **options)
    )


def dynamic(source, name, **options):
    return made(name, lambda path: quantization.quantize_dynamic(source(), path, **options))


def four_bits(source, name, **options):
    def write(path):
        quantizer = MatMulNBitsQuantizer(onnx.load(source()), block_size=32, **options)
        quantizer.process()
        path.write_bytes(quantizer.model.model.SerializeToString())

    return made(name, write)


def _minilm():
    return published("model")


def _static_classifier(name, **options):
    stem = "-".join([name, "qdq", *options])
    return lambda: static(lambda: classifier(name), image_feeds, stem, **options), image_feeds


# Each has a function that gives the file, and one that gives requests. Options that are not named
# are the quantiser's defaults.
FILES = {
    "MiniLM, Xenova's int8": (lambda: published("model_quantized"), text_feeds),
    "MiniLM, dynamic int8": (lambda: dynamic(_minilm, "minilm-dynamic"), text_feeds),
    "MiniLM, static QDQ": (
        lambda: static(
            _minilm, text_feeds, "minilm-qdq", op_types_to_quantize=["MatMul", "Gather"]
        ),
        text_feeds,
    ),
    "MiniLM, 4 bits": (lambda: four_bits(_minilm, "minilm-q4", is_symmetric=True), text_feeds),
    "MiniLM, 4 bits, accuracy level 4": (
        lambda: four_bits(_minilm, "minilm-q4-int8", is_symmetric=True, accuracy_level=4),
        text_feeds,
    ),
    "ResNet-50, static QDQ": _static_classifier("resnet"),
    "ResNet-50, per channel": _static_classifier("resnet", per_channel=True),
    "MobileNetV3, static QDQ": _static_classifier("mobilenet"),
    "MobileNetV3, per channel": _static_classifier("mobilenet", per_channel=True),
}
