"""ONNX files of decoders: onnxruntime-genai's of SmolLM2, and one step of Whisper's from torch."""

from __future__ import annotations

import subprocess
import sys

import torch
import transformers

import model_zoo
from quantised_files import FOLDER, made

WHISPER = "openai/whisper-tiny"


def smollm2(precision):
    """It computes logits only for the last token, as `generate()` and llama.cpp do."""
    if not (path := FOLDER / f"smollm2-{precision}" / "model.onnx").exists():
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        command += ["-m", model_zoo.SMOLLM2, "-p", precision, "-o", path.parent]
        command += ["-c", FOLDER / "downloads"]
        command += ["--extra_options", "hf_token=false", "prune_lm_head=true"]
        subprocess.run(command, check=True, capture_output=True)
    return path


class _WhisperStep(torch.nn.Module):
    """It takes a token, its own keys and values, and the encoder's, as Optimum's decoders do."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, token, own, encoded):
        caches = (transformers.DynamicCache() for _ in range(2))
        cache = transformers.EncoderDecoderCache(*caches)
        for part, tensors in (
            (cache.self_attention_cache, own),
            (cache.cross_attention_cache, encoded),
        ):
            for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
                part.update(keys[:, :, :0], values[:, :, :0], layer)
                part.layers[layer].keys, part.layers[layer].values = keys, values
                cache.is_updated[layer] = True
        unread = torch.zeros(1, 1, self.model.config.d_model)
        hidden = self.model.model.decoder(
            token, encoder_hidden_states=unread, past_key_values=cache
        )
        return self.model.proj_out(hidden[0]), *flattened(cache.self_attention_cache)


def flattened(cache):
    return [x.contiguous() for layer in cache.layers for x in (layer.keys, layer.values)]


def whisper_step(model, own, encoded):
    """Its inputs are `token`, `past.0` and on, and `encoded.0` and on."""

    def write(path):
        numbers, past = range(len(own)), torch.export.Dim("past", max=440)
        torch.onnx.export(
            _WhisperStep(model).eval(),
            (torch.tensor([[1]]), own, encoded),
            path,
            input_names=["token", *(f"{x}.{n}" for x in ("past", "encoded") for n in numbers)],
            output_names=["logits", *(f"present.{n}" for n in numbers)],
            dynamic_shapes=(None, [{2: past}] * len(own), [None] * len(own)),
            external_data=False,
            verbose=False,
        )

    return made("whisper-step", write)
