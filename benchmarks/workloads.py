"""Generating and encoding text, against eager torch, and the memory that each takes."""

from __future__ import annotations

import itertools

import torch
import transformers

import harness
import irloom
import model_zoo

NEW_TOKENS = 48
QUESTIONS = [
    "What is a compiler?",
    "Name three rivers in Europe, and say where each of them ends.",
]


def peak_bytes(call):
    """The most that torch's allocator holds during a call, above what it held before."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (x.nbytes() for x in events if x.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0))


def row(label, calls, **options):
    seconds = harness.race(calls, **options)
    memory = [f"{peak_bytes(call) / 2**20:.1f} MiB" for call in calls.values()]
    eager, ours = seconds.values()
    return [label, *map(harness.duration, (eager, ours)), f"{eager / ours:.2f}x", *memory]


def generation():
    """The first row's prompt has a length that the fused model has not seen, nor any after it."""
    model = model_zoo.pretrained(model_zoo.SMOLLM2, "AutoModelForCausalLM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_zoo.SMOLLM2)
    short, longer, prompt = (
        dict(tokenizer(text, return_tensors="pt")) for text in ("Hello there", *QUESTIONS)
    )

    def generate(run, given, count=NEW_TOKENS):
        return run.generate(**given, max_new_tokens=count, min_new_tokens=count, do_sample=False)

    fused = irloom.fuse(model, example_kwargs=short)
    for given in (short, longer):
        generate(fused, given, 3)
    expected = generate(model, prompt)
    first = [harness.once(lambda run=run: generate(run, prompt)) for run in (model, fused)]
    assert torch.equal(generate(fused, prompt), expected)
    assert "unfused" not in fused.explain()
    calls = {"eager": lambda: generate(model, prompt), "ours": lambda: generate(fused, prompt)}
    label = f"SmolLM2, {NEW_TOKENS} tokens"
    return [
        [
            f"{label}, new lengths",
            *map(harness.duration, first),
            f"{first[0] / first[1]:.2f}x",
            "",
            "",
        ],
        row(f"{label}, again", calls, rounds=2, samples=1),
    ]


def inference():
    model, inputs = model_zoo.text(model_zoo.MINILM, 8, 128)
    fused = irloom.fuse(model, example_kwargs=inputs)
    calls = {"eager": lambda: model(**inputs), "ours": lambda: fused(**inputs)}
    with torch.no_grad():
        return [row("MiniLM inference, 8 x 128 tokens", calls)]


def main():
    workloads = {each.__name__: each for each in (generation, inference)}
    parser = harness.parser(__doc__)
    parser.add_argument("only", nargs="*", help=f"any of {', '.join(workloads)}")
    arguments = parser.parse_args()
    rows = [
        x for name in arguments.only or workloads for x in harness.in_fresh_process(workloads[name])
    ]
    header = ["workload", "eager", "irloom", "speed", "eager's peak memory", "irloom's"]
    harness.publish("workloads", harness.table(header, rows), write=arguments.write)


if __name__ == "__main__":
    main()
