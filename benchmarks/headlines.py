"""The README's picture, drawn from the tables that the other benchmarks have written."""

from __future__ import annotations

import re

import matplotlib.pyplot as plt

import harness

PICTURE = harness.PAGE.with_name("speed.png")
COLOURS = {"fuse": "tab:blue", "session": "tab:orange"}


def rows(section):
    """The cells of the first table in a section of the page, without its header."""
    text = harness.PAGE.read_text(encoding="utf-8").split(f"<!-- {section} -->")[1]
    lines = re.search(r"(^\|.*\n)+", text, re.MULTILINE)[0].splitlines()[2:]
    return [line.strip("| ").split(" | ") for line in lines]


def ratio(cell):
    return float(re.search(r"([\d.]+)x", cell)[1])


def mixed_traffic():
    for label, *_, fused, session in rows("serving-speeds"):
        if "new shapes" in label:
            yield label.partition(",")[0], {"fuse": ratio(fused), "session": ratio(session)}


def quantised_files():
    for label, _, _, _, speed, *_ in rows("quantised"):
        yield label, {"session": ratio(speed)}


def new_tokens():
    speeds = {}
    for weights, name, _, _, short, *_ in rows("decoding"):
        speeds.setdefault(weights, {})[name] = float(short)
    for weights, by_name in speeds.items():
        best = max(speed for name, speed in by_name.items() if not name.startswith("irloom"))
        ours = {"fuse": "irloom `generate()`", "session": "irloom session, shared cache"}
        yield f"SmolLM2, {weights}", {key: by_name[name] / best for key, name in ours.items()}


PANELS = {
    "Requests of new shapes, against ONNX Runtime or OpenVINO": mixed_traffic,
    "Quantised files, against ONNX Runtime or OpenVINO": quantised_files,
    "New tokens, against ONNX Runtime or llama.cpp": new_tokens,
}


def draw():
    panels = {title: dict(read()) for title, read in PANELS.items()}
    heights = [sum(map(len, bars.values())) for bars in panels.values()]
    figure, stack = plt.subplots(
        len(panels), sharex=True, height_ratios=heights, figsize=(8, 7), layout="constrained"
    )
    for axes, (title, bars) in zip(stack, panels.items(), strict=True):
        for row, ratios in enumerate(bars.values()):
            height = 0.8 / len(ratios)
            for n, (name, speed) in enumerate(ratios.items()):
                place = row + (n + 0.5) * height - 0.4
                bar = axes.barh(place, speed - 1, height, left=1, color=COLOURS[name])
                axes.bar_label(bar, [f"{speed:.2f}x"], padding=3, fontsize=8)
        axes.set_yticks(range(len(bars)), list(bars))
        axes.set_title(title, loc="left", fontsize=10)
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
        axes.use_sticky_edges = False
        axes.margins(x=0.1)
    stack[-1].set_xlabel("irloom's speed over that of the faster engine, on two AVX2 cores")
    stack[0].legend(stack[0].containers[:2], ["irloom.fuse", "InferenceSession"], loc="lower right")
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    if harness.parser(__doc__).parse_args().write:
        draw()
