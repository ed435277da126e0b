"""Running public libraries unchanged on irloom's sessions, against ONNX Runtime's.

Each library runs twice, in processes of its own. The only difference between the two is a call of
`replace_onnxruntime` before the library's import. Arguments pick libraries.
"""

import argparse
import logging
import logging.handlers
import multiprocessing
import shutil
import sys
import tempfile
import wave
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

SPOKEN = "The weather is cold today, so bring a warm coat."
TEXTS = [SPOKEN, "Hello.", "A compiler turns one program into another that means the same."]
MINILM, WHISPER = "Xenova/all-MiniLM-L6-v2", "Xenova/whisper-tiny"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TOKENIZER = "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
TOLERANCE = 2e-3


def snapshot(repository, *names):
    """The folder that has these files of a repository. The first is at its top."""
    first, *_ = (Path(hf_hub_download(repository, name)) for name in names)
    return first.parent


def synthesize():
    """Speech without noise, so that it is the same each time, and its rate."""
    from piper import PiperVoice, SynthesisConfig

    repository, name = VOICE
    voice = PiperVoice.load(*(hf_hub_download(repository, name + x) for x in ("", ".json")))
    chunks = voice.synthesize(SPOKEN, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return np.concatenate([x.audio_float_array for x in chunks]), voice.config.sample_rate


def record(path):
    """Write the speech at 16 kHz, between two seconds of silence."""
    samples, rate = synthesize()
    places = np.arange(0, len(samples), rate / 16_000)
    samples = np.pad(np.interp(places, np.arange(len(samples)), samples), 16_000)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes((samples * 30_000).astype("<i2"))


def fastembed(speech):
    from fastembed import TextEmbedding

    folder = snapshot(MINILM, *TOKENIZER, "onnx/model.onnx")
    for name in (*TOKENIZER, "onnx/model.onnx"):
        shutil.copy(folder / name, speech.parent)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, specific_model_path=str(speech.parent))
    return list(model.embed(TEXTS, batch_size=2))


def piper(speech):
    return [synthesize()[0]]


def silero_vad(speech):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    with wave.open(str(speech)) as file:
        samples = torch.tensor(np.frombuffer(file.readframes(-1), "<i2") / 2**15).float()
    model = load_silero_vad(onnx=True)
    spans = [(x["start"], x["end"]) for x in get_speech_timestamps(samples, model)]
    assert spans
    return [spans, model.audio_forward(samples, 16_000).numpy()]


def onnx_asr(speech):
    """Its Whisper runs only through `io_binding`."""
    import onnx_asr

    files = "config.json", "vocab.json", "added_tokens.json"
    models = "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"
    text = onnx_asr.load_model("whisper", snapshot(WHISPER, *files, *models)).recognize(speech)
    assert "weather" in text, text
    return [text]


def magika(speech):
    from magika import Magika

    results = Magika().identify_paths([speech, Path(__file__), Path(np.__file__)])
    return [*(str(x.output.label) for x in results), [x.score for x in results]]


def sentence_transformers(speech):
    """Through Optimum, with and without its binding of torch's tensors."""
    from sentence_transformers import SentenceTransformer

    folder, results = snapshot(MINILM, *TOKENIZER, "onnx/model.onnx"), []
    for is_bound in False, True:
        settings = {"file_name": "onnx/model.onnx", "use_io_binding": is_bound}
        model = SentenceTransformer(str(folder), backend="onnx", model_kwargs=settings)
        results.append(model.encode(TEXTS, batch_size=2))
    return results


LIBRARIES = {
    x.__name__: x for x in (fastembed, piper, silero_vad, onnx_asr, magika, sentence_transformers)
}


def run(name, speech, is_switched):
    """A library's results, and what irloom logged of the sessions that it made."""
    log = logging.handlers.BufferingHandler(sys.maxsize)
    logging.getLogger("onnx_analysis.sessions").addHandler(log)
    logging.getLogger("onnx_analysis.sessions").setLevel(logging.INFO)
    if is_switched:
        import onnx_analysis.runtime as ort

        ort.replace_onnxruntime()
    return LIBRARIES[name](speech), [entry.getMessage() for entry in log.buffer]


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(name, speech):
    (theirs, _), (ours, sessions) = (in_new_process(run, name, speech, x) for x in (False, True))
    assert sessions, f"{name} made no session of irloom's"
    for actual, expected in zip(ours, theirs, strict=True):
        if isinstance(expected, str):
            assert actual == expected, (actual, expected)
        else:
            np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE)
    print(f"{name} gives ONNX Runtime's results", *sessions, sep="\n    ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", help=f"any of {', '.join(LIBRARIES)}")
    names = parser.parse_args().libraries or LIBRARIES
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(record, speech := Path(folder, "speech.wav"))
        for name in names:
            compare(name, speech)


if __name__ == "__main__":
    main()
