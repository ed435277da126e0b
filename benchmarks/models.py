"""Whole models with their real weights: speed and cold start against eager torch and Inductor.

A cold start is the time from a loaded model to its first result, in a fresh process with empty
caches. For `irloom.fuse` it includes `torch.export`.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import harness

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "ResNet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
}
TOKENS = 128


def load(label):
    """A model and its keyword inputs: one sequence, or one image."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    name, kind = MODELS[label]
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()
    model.config.use_cache = False
    if "Image" in kind:
        return model, {"pixel_values": torch.randn(1, 3, 224, 224)}
    return model, {"input_ids": torch.randint(1000, 20_000, (1, TOKENS))}


def start(contender, model, inputs):
    """A compiled model that has run once, and the seconds that took."""
    import torch

    import irloom

    began = time.perf_counter()
    if contender == "fuse":
        compiled = irloom.fuse(model, (), inputs)
    else:
        compiled = torch.compile(model, backend=contender, dynamic=False)
    compiled(**inputs)
    return compiled, time.perf_counter() - began


def cold_start(label, contender):
    return start(contender, *load(label))[1]


def race(label):
    """Inductor's cold start, and then the time of a call for all four."""
    import torch

    model, inputs = load(label)
    inductor, cold = start("inductor", model, inputs)
    contenders = {"eager": model, "inductor": inductor}
    contenders |= {name: start(name, model, inputs)[0] for name in ("fuse", "irloom")}
    expected = model(**inputs)[0]
    for run in contenders.values():
        torch.testing.assert_close(run(**inputs)[0], expected, rtol=1e-3, atol=1e-3)
    calls = {name: lambda run=run: run(**inputs) for name, run in contenders.items()}
    return cold, harness.race(calls, rounds=4, samples=2)


def in_fresh_process(function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers under the temporary folder.
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TMPDIR=folder)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    speeds, starts = [], []
    for label in arguments.models or MODELS:
        cold, seconds = in_fresh_process(race, label)
        eager, inductor = seconds["eager"], seconds["inductor"]
        speeds.append([label, harness.duration(eager), harness.duration(inductor)])
        starts.append([label, harness.duration(cold)])
        for name in ("fuse", "irloom"):
            ours = seconds[name]
            ratios = f"{eager / ours:.2f}x, {inductor / ours:.2f}x"
            speeds[-1].append(f"{harness.duration(ours)} ({ratios})")
            ours = in_fresh_process(cold_start, label, name)
            starts[-1].append(f"{harness.duration(ours)} ({cold / ours:.1f}x)")
    entry_points = ["`irloom.fuse`", "irloom backend"]
    parts = [
        f"One call on {TOKENS} tokens or one image, with the speed against eager and Inductor:",
        harness.table(["model", "eager", "Inductor", *entry_points], speeds),
        "Cold start, tracing included, with the speed against Inductor:",
        harness.table(["model", "Inductor", *entry_points], starts),
    ]
    harness.publish("models", "\n\n".join(parts), write=arguments.write)


if __name__ == "__main__":
    main()
