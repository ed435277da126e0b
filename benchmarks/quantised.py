"""Sessions of quantised ONNX files, against ONNX Runtime and OpenVINO on the same file."""

from __future__ import annotations

import itertools
import pickle
import statistics
import subprocess
import sys
import time

import numpy as np

import harness
import model_zoo
import traffic
from quantised_files import FILES, image_feeds

WARM_UPS, REQUESTS, TURN = 20, 40, 5
PEERS, OURS = ("ONNX Runtime", "OpenVINO"), "`InferenceSession`"
_SERVER = """
import importlib, pickle, re, sys
session = importlib.import_module(sys.argv[1]).InferenceSession(sys.argv[2])
for feed in pickle.load(sys.stdin.buffer):
    session.run(None, feed)
print(*re.findall(r"(?:VmHWM|RssAnon):\\s*(\\d+)", open("/proc/self/status").read()))
"""


def memory(module, path, requests):
    """The peak of a process that only serves the requests, and what it holds that is no file's."""
    command = [sys.executable, "-c", _SERVER, module, path]
    kibibytes = subprocess.check_output(command, input=pickle.dumps(requests)).split()
    return "{} ({}) MiB".format(*(int(x) // 1024 for x in kibibytes))


def cosine(a, b):
    return float(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


def race(label):
    """Each engine's mean seconds, how well the peers agree with irloom, and the peaks of memory."""
    file, feeds = FILES[label]
    path, stream = file(), feeds()
    first = list(itertools.islice(stream, WARM_UPS))
    requests = first * 2 if feeds is image_feeds else traffic.unseen(stream, REQUESTS, first)
    engines = model_zoo.engines(path)
    seconds, answers = dict.fromkeys(engines, 0.0), {name: [] for name in engines}
    for run, feed in itertools.product(engines.values(), first):
        run(feed)
    for start, name in itertools.product(range(0, REQUESTS, TURN), engines):
        time.sleep(0.1)
        for feed in requests[start : start + TURN]:
            began = time.perf_counter()
            answer = engines[name](feed)[0]
            seconds[name] += (time.perf_counter() - began) / REQUESTS
            answers[name].append(answer.flatten())
    ours, *others = (np.concatenate(answers[name]) for name in (OURS, *PEERS))
    peaks = [memory(x, path, first) for x in ("onnxruntime", "onnx_analysis.runtime")]
    return seconds, max(cosine(ours, each) for each in others), peaks


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("only", nargs="*", help="run only files whose label holds one of these")
    arguments, rows, ratios = parser.parse_args(), [], []
    for label, (file, _) in FILES.items():
        if arguments.only and not any(word in label for word in arguments.only):
            continue
        file()  # which is kept, unlike the caches of a fresh process
        seconds, agreement, peaks = harness.in_fresh_process(race, label)
        assert agreement > 0.9, f"{label}: neither peer agrees with irloom"
        ratios.append(min(seconds[name] for name in PEERS) / seconds[OURS])
        times = (harness.duration(seconds[name]) for name in (*PEERS, OURS))
        rows.append([label, *times, f"**{ratios[-1]:.2f}x**", f"{agreement:.4f}", *peaks])
    header = ["file", *PEERS, "irloom", "speed", "cosine", "ONNX Runtime's peak", "irloom's"]
    summary = f"geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x"
    text = f"{harness.table(header, rows)}\n\nAgainst the faster engine: {summary}."
    harness.publish("quantised", text, write=arguments.write)


if __name__ == "__main__":
    main()
