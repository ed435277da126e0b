"""Real models with their real weights, through both entry points, with no compiler on the PATH.

Run as a script, this file is the process that has none.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys

import pytest
import torch

MODELS = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
}
TEXTS = ["The quick brown fox jumps over the lazy dog, twice.", "A shorter one."]


def load(name):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = getattr(transformers, MODELS[name]).from_pretrained(name, use_cache=False)
    return model.eval(), dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


@pytest.mark.models
def test_real_models_match_eager(tmp_path):
    pytest.importorskip("transformers")
    try:
        for name in MODELS:
            load(name)
    except OSError as error:
        pytest.skip(f"the models cannot be downloaded: {error}")
    environment = {**os.environ, "PATH": str(tmp_path), "CC": "none", "CXX": "none"}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def compare(name):
    import irloom

    backend = "irloom"
    if backend not in importlib.metadata.entry_points(group="torch_dynamo_backends").names:
        from irloom._torch.backend import backend  # a bare checkout has no entry points
    model, inputs = load(name)
    fused = irloom.fuse(torch.export.export(model, (), inputs))
    compiled = torch.compile(model, backend=backend)
    expected = model(**inputs)[0]
    for run in (fused, compiled):
        torch.testing.assert_close(run(**inputs)[0], expected, rtol=1e-4, atol=1e-4)
    assert "ran" not in fused.explain().split()
    return fused


if __name__ == "__main__":
    assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang", "clang++"]))
    with torch.no_grad():
        gpt, _ = map(compare, MODELS)
    assert not gpt.unfused
    (whole,) = gpt.regions
    assert whole.ops.count("tanh") == 6
    assert sum("gelu" in kernel.ops for kernel in whole.kernels) == 1
