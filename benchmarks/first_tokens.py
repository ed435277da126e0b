"""From the start of a process to SmolLM2's first answer, and what Python adds to each step."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import transformers

import harness
from gpu_vectorize._internal import BoundPlan
from model_zoo import SMOLLM2

ROUNDS, STEPS = 3, 32
BEGINNING = f"""
import sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({SMOLLM2!r}, local_files_only=True)
prompt = tokenizer("What is a compiler, and what is it for?", return_tensors="pt")
"""
EAGER = f"""
model = transformers.AutoModelForCausalLM.from_pretrained(
    {SMOLLM2!r}, dtype=torch.float32, local_files_only=True
)
"""
FUSE = f"""{EAGER}
import irloom
model = irloom.fuse(model, example_kwargs=dict(prompt))
"""
LOAD = "model = torch.load(sys.argv[1], weights_only=False, mmap=True)"
ANSWER = """
tokens = model.generate(**prompt, min_new_tokens=8, max_new_tokens=8, do_sample=False)
print(tokens.tolist(), flush=True)
"""
SAVE = "torch.save(model, sys.argv[1])"
STARTS = {"eager": EAGER, "`irloom.fuse`": FUSE, "`torch.load` of the fused model": LOAD}


def answer(start, path, ending=""):
    """The seconds until a new process has printed its tokens, and the tokens."""
    command = [sys.executable, "-c", BEGINNING + start + ANSWER + ending, path]
    begun = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        tokens = process.stdout.readline()
        seconds = time.perf_counter() - begun
    if process.returncode:
        raise SystemExit("a process has failed")
    return seconds, tokens


def first_answers(path):
    rounds = [[answer(start, path) for start in STARTS.values()] for _ in range(ROUNDS)]
    assert len({tokens for trials in rounds for _, tokens in trials}) == 1
    best = [min(x for x, _ in trials) for trials in zip(*rounds, strict=True)]
    rows = [
        [label, harness.duration(x), f"{x - best[0]:+.1f} s", f"{x / best[0]:.2f}x"]
        for label, x in zip(STARTS, best, strict=True)
    ]
    return harness.table(["SmolLM2's first 8 tokens", "time", "more than eager", "ratio"], rows)


def timed(function, times):
    def call(*args, **kwargs):
        begun = time.perf_counter()
        result = function(*args, **kwargs)
        times.append(time.perf_counter() - begun)
        return result

    return call


def steps(path):
    """The median time of a call of the model, and of the part that is outside its native call."""
    model, calls, launches = torch.load(path, weights_only=False, mmap=True), [], []
    bind = BoundPlan.__init__

    def bind_timed(plan, *arguments):
        bind(plan, *arguments)
        plan._launch = timed(plan._launch, launches)

    with (
        mock.patch.object(BoundPlan, "__init__", bind_timed),
        mock.patch.object(type(model), "__call__", timed(type(model).__call__, calls)),
    ):
        ids = torch.arange(100, 112)[None]
        options = {"min_new_tokens": STEPS, "max_new_tokens": STEPS, "do_sample": False}
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    assert len(calls) == len(launches) == STEPS
    outside = statistics.median(x - y for x, y in zip(calls, launches, strict=True))
    row = ["SmolLM2", harness.duration(statistics.median(calls)), harness.duration(outside)]
    return harness.table(["a step of decoding", "time", "of which outside the native call"], [row])


def main():
    arguments = harness.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "fused.pt"))
        transformers.AutoTokenizer.from_pretrained(SMOLLM2)  # these two download the files
        transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2)
        answer(FUSE, path, SAVE)  # which also fills the disk cache
        text = f"{first_answers(path)}\n\n{steps(path)}"
    harness.publish("first_tokens", text, write=arguments.write)


if __name__ == "__main__":
    main()
