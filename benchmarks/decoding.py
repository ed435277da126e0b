"""Greedy decoding through `generate()` and in a session, against llama.cpp and ONNX Runtime."""

from __future__ import annotations

import collections
import functools
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

import decoder_files
import harness
import irloom
import llama_files
import model_zoo
import onnx_analysis.runtime
import traffic

SHORT, LONG, NEW_TOKENS, ROUNDS = 200, 2048, 32, 3
CAPACITY = LONG + 256
# irloom's name for each format, onnxruntime-genai's, and llama.cpp's.
FORMATS = {"float32": (None, "fp32", None), "int8": ("int8", "int8", "Q8_0")}
FORMATS["int4"] = "int4", "int4", "Q4_0"
RUNTIMES = {"ONNX Runtime": onnxruntime, "irloom session": onnx_analysis.runtime}


class Clock(transformers.generation.BaseStreamer):
    """The tokens of one text, and when each came."""

    def __init__(self):
        self.tokens, self.times = [], [time.perf_counter()]

    def note(self, token):
        self.tokens.append(int(token))
        self.times.append(time.perf_counter())
        return self.tokens[-1:]

    def put(self, value):
        if value.ndim == 1:  # and not the prompt
            self.note(value)

    def end(self):
        pass


def with_generate(model, prompt, clock):
    """As for the others, no token ends the text."""
    ids, model.generation_config.eos_token_id = torch.tensor([prompt]), None
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "streamer": clock}
    model.generate(ids, attention_mask=torch.ones_like(ids), **options)


def with_llama(llama, prompt, clock):
    tokens, start = prompt, 0
    for _ in range(NEW_TOKENS):
        tokens, start = clock.note(llama.logits(tokens, start).argmax()), start + len(tokens)


def with_shared_cache(runtime, session, prompt, clock):
    """As onnxruntime-genai runs its files: one buffer is bound as a layer's past and present."""
    binding, tokens, length = session.io_binding(), prompt, 0
    binding.bind_output("logits")
    for past, present in zip(session.get_inputs()[2:], session.get_outputs()[1:], strict=True):
        buffer = runtime.OrtValue.ortvalue_from_numpy(np.zeros((1, 3, CAPACITY, 64), np.float32))
        binding.bind_ortvalue_input(past.name, buffer)
        binding.bind_ortvalue_output(present.name, buffer)
    for _ in range(NEW_TOKENS):
        length += len(tokens)
        binding.bind_cpu_input("input_ids", np.array([tokens]))
        binding.bind_cpu_input("attention_mask", np.ones((1, length), np.int64))
        session.run_with_iobinding(binding)
        tokens = clock.note(binding.get_outputs()[0].numpy().argmax())


def with_run(session, prompt, clock):
    names, tokens, length = [x.name for x in session.get_inputs()], prompt, 0
    cache = [np.zeros((1, 3, 0, 64), np.float32)] * (len(names) - 2)
    for _ in range(NEW_TOKENS):
        length += len(tokens)
        given = np.array([tokens]), np.ones((1, length), np.int64), *cache
        logits, *cache = session.run(None, dict(zip(names, given, strict=True)))
        tokens = clock.note(logits.argmax())


def sessions(path):
    for name, runtime in RUNTIMES.items():
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        yield name, runtime, runtime.InferenceSession(path, options)


def race(runs, text, contexts, *, agreeing=()):
    """For each contender and context, the median tokens a second of the prompt and of what follows.

    Each round has lengths that no contender has seen. The new tokens count by their mean time.
    """
    for run, length in itertools.product(
        runs.values(), [9, *(n - 100 for n in contexts if n > 150)]
    ):
        run(text[:length], Clock())
    speeds = collections.defaultdict(list)
    for number, context in itertools.product(range(ROUNDS), contexts):
        prompt, written = text[number:][: context + (number - 1) * (NEW_TOKENS + 1)], {}
        for name, run in runs.items():
            time.sleep(0.2)
            run(prompt, clock := Clock())
            (start, first, *_, last), written[name] = clock.times, clock.tokens
            speeds[name, context].append(
                (len(prompt) / (first - start), (NEW_TOKENS - 1) / (last - first))
            )
        assert all(written[name] == written[agreeing[0]] for name in agreeing), written
    return {key: [*map(statistics.median, zip(*x, strict=True))] for key, x in speeds.items()}


def text_for(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer("\n\n".join(traffic.passages()), verbose=False).input_ids


def bandwidth():
    """The most bytes a second that torch's threads read from memory."""
    x = torch.from_numpy(np.ones(1 << 28, np.float32))  # which NumPy puts on huge pages
    return x.nbytes / min(harness.once(x.sum) for _ in range(10))


def smollm2(label):
    torch.set_grad_enabled(False)
    (quantize, precision, kind), text = FORMATS[label], text_for(model_zoo.SMOLLM2)
    model = model_zoo.pretrained(model_zoo.SMOLLM2, "AutoModelForCausalLM")
    with tempfile.TemporaryDirectory() as folder:
        llama_files.write_float32(model, path := Path(folder, "F32"))
        if kind:
            llama_files.quantise(path, path := Path(folder, kind), kind)
        llama, nbytes = (
            llama_files.Model(path, torch.get_num_threads(), CAPACITY),
            path.stat().st_size,
        )
    runs = {"llama.cpp": functools.partial(with_llama, llama)}
    for name, runtime, session in sessions(decoder_files.smollm2(precision)):
        runs[f"{name}, shared cache"] = functools.partial(with_shared_cache, runtime, session)
        runs[f"{name}, `run()`"] = functools.partial(with_run, session)
    fused = irloom.fuse(model, (torch.tensor([text[:9]]),), quantize=quantize)
    runs["irloom `generate()`"] = functools.partial(with_generate, fused)
    exact = [] if kind else [name for name in runs if name != "llama.cpp"]
    speeds, peak = race(runs, text, [SHORT, LONG], agreeing=exact), bandwidth()

    rows = []
    for name in sorted(runs, key=lambda name: name.startswith("irloom")):
        (prompt, short), (long_prompt, long) = speeds[name, SHORT], speeds[name, LONG]
        figures = (f"{x:.0f}" for x in (prompt, long_prompt, short, long))
        rows.append([label, name, *figures, f"{short * nbytes / peak:.0%}"])
    return rows


def gpt2():
    torch.set_grad_enabled(False)
    name = "openai-community/gpt2"
    model, text = model_zoo.pretrained(name, "AutoModelForCausalLM"), text_for(name)
    fused = irloom.fuse(model, (torch.tensor([text[:9]]),))
    models = {"eager `generate()`": model, "irloom `generate()`": fused}
    runs = {label: functools.partial(with_generate, x) for label, x in models.items()}
    speeds = race(runs, text, [SHORT], agreeing=list(runs))
    return [["GPT-2", label, f"{speeds[label, SHORT][1]:.0f}"] for label in runs]


def whisper():
    """Each contender goes on from the same state after a prompt, which eager has computed."""
    torch.set_grad_enabled(False)
    model = model_zoo.pretrained(decoder_files.WHISPER, "WhisperForConditionalGeneration")
    text, sound = text_for(decoder_files.WHISPER), torch.randn(1, 80, 3000)
    heard = (model.model.encoder(sound)[0],)

    def after(prompt):
        cache = model(encoder_outputs=heard, decoder_input_ids=torch.tensor([prompt[:-1]]))
        return cache.past_key_values, prompt[-1:]

    def halves(cache):
        return map(
            decoder_files.flattened, (cache.self_attention_cache, cache.cross_attention_cache)
        )

    def with_module(module, prompt, clock):
        cache, tokens = after(prompt)
        for _ in range(NEW_TOKENS):
            given = {"decoder_input_ids": torch.tensor([tokens]), "past_key_values": cache}
            tokens = clock.note(module(encoder_outputs=heard, **given).logits.argmax())

    def with_values(runtime, session, prompt, clock):
        (cache, tokens), wrap = after(prompt), runtime.OrtValue.ortvalue_from_numpy
        own, encoded = ([wrap(x.numpy()) for x in half] for half in halves(cache))
        names = [x.name for x in session.get_inputs()]
        for _ in range(NEW_TOKENS):
            feed = dict(zip(names, [wrap(np.array([tokens])), *own, *encoded], strict=True))
            logits, *own = session.run_with_ort_values(None, feed)
            tokens = clock.note(logits.numpy().argmax())

    fused = irloom.fuse(
        model, (), {"input_features": sound, "decoder_input_ids": torch.tensor([text[:3]])}
    )
    runs = {"eager": functools.partial(with_module, model)}
    for name, runtime, session in sessions(
        decoder_files.whisper_step(model, *halves(after(text[:9])[0]))
    ):
        runs[name] = functools.partial(with_values, runtime, session)
    runs["irloom `fuse`"] = functools.partial(with_module, fused)
    speeds = race(runs, text, [100], agreeing=list(runs))
    return [["Whisper tiny", label, f"{speeds[label, 100][1]:.0f}"] for label in runs]


def main():
    parser, others = harness.parser(__doc__), {"gpt2": gpt2, "whisper": whisper}
    parser.add_argument(
        "only", nargs="*", help=f"run only these of {', '.join([*FORMATS, *others])}"
    )
    arguments = parser.parse_args()
    chosen = arguments.only or [*FORMATS, *others]
    if rows := [
        x for label in chosen if label in FORMATS for x in harness.in_fresh_process(smollm2, label)
    ]:
        header = [
            "weights",
            "",
            *(f"{x}, at {n:,}" for x in ("prompt", "new tokens") for n in (SHORT, LONG)),
        ]
        harness.publish(
            "decoding", harness.table([*header, "bandwidth"], rows), write=arguments.write
        )
    if rows := [
        x for label in chosen if label in others for x in harness.in_fresh_process(others[label])
    ]:
        table = harness.table(["model", "", "new tokens"], rows)
        harness.publish("other-decoders", table, write=arguments.write)


if __name__ == "__main__":
    main()
