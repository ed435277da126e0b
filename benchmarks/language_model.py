"""SmolLM2 under `irloom.fuse(quantize=...)`, against llama.cpp: its error and its size."""

from __future__ import annotations

import math
import tempfile
from pathlib import Path

import torch
import transformers

import harness
import irloom
import llama_files
import model_zoo
import traffic

PASSAGES, LENGTH = 8, 512
FORMATS = {"F32": None, "Q8_0": "int8", "Q4_0": "int4"}


def passages():
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_zoo.SMOLLM2)
    tokens = tokenizer("\n\n".join(traffic.passages()), verbose=False).input_ids
    step = len(tokens) // PASSAGES
    return torch.tensor([tokens[n * step :][:LENGTH] for n in range(PASSAGES)])


def quality(logits_of, model, texts):
    """The perplexity, and the mean KL divergence of the predictions from eager's in float32."""
    losses, divergences = [], []
    for tokens in texts:
        actual, exact = (
            x.log_softmax(-1) for x in (logits_of(tokens), model(tokens[None]).logits[0])
        )
        losses.append(-actual[:-1].gather(1, tokens[1:, None]).mean())
        divergences.append((exact.exp() * (exact - actual)).sum(-1).mean())
    divergence = max(sum(divergences) / len(texts), 0)
    return f"{math.exp(sum(losses) / len(texts)):.3f}", f"{divergence:.4f}"


def stored_bytes(x):
    return x.codes.nbytes + x.scales.nbytes if hasattr(x, "codes") else x.nbytes


def measure(kind):
    torch.set_grad_enabled(False)
    model, texts = model_zoo.pretrained(model_zoo.SMOLLM2, "AutoModelForCausalLM"), passages()
    fused = irloom.fuse(model, (texts[:1],), quantize=FORMATS[kind])
    with tempfile.TemporaryDirectory() as folder:
        llama_files.write_float32(model, path := Path(folder, "F32"))
        if FORMATS[kind]:
            llama_files.quantise(path, path := Path(folder, kind), kind)
        llama, size = llama_files.Model(path, torch.get_num_threads(), LENGTH), path.stat().st_size

    def row(name, label, nbytes, logits_of):
        return [f"{name}, {label}", f"{nbytes / 1e6:.0f} MB", *quality(logits_of, model, texts)]

    return [
        row("llama.cpp", kind, size, lambda x: torch.tensor(llama.logits(x.tolist(), of_all=True))),
        row(
            "irloom",
            FORMATS[kind] or "float32",
            sum(map(stored_bytes, fused.parameters())),
            lambda x: fused(x[None]).logits[0],
        ),
    ]


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("only", nargs="*", help=f"run only these of {', '.join(FORMATS)}")
    arguments = parser.parse_args()
    rows = [
        x for kind in arguments.only or FORMATS for x in harness.in_fresh_process(measure, kind)
    ]
    header = ["", "weights", "perplexity", "KL divergence"]
    harness.publish("language-model", harness.table(header, rows), write=arguments.write)


if __name__ == "__main__":
    main()
