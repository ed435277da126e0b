"""Requests as a server gets them: real text of every length, and images of every size."""

from __future__ import annotations

import random
import re
from pydoc_data.topics import topics

import torch
import transformers

BATCH_SIZES = 1, 1, 1, 1, 2, 2, 3, 4, 6, 8


def passages():
    """The paragraphs of the Python language reference, which every Python has."""
    found = (" ".join(x.split()) for text in topics.values() for x in re.split(r"\n\s*\n", text))
    return list(dict.fromkeys(x for x in found if len(re.findall("[a-z]+", x)) > 3))


def texts(name, seed=0):
    """Endless batches of passages, each padded to its longest."""
    tokenizer, choices = transformers.AutoTokenizer.from_pretrained(name), passages()
    generator = random.Random(seed)
    while True:
        batch = generator.sample(choices, generator.choice(BATCH_SIZES))
        tokens = tokenizer(batch, padding=True, truncation=True, max_length=256)
        yield {key: torch.tensor(tokens[key]) for key in ("input_ids", "attention_mask")}


def images(seed=0):
    generator = random.Random(seed)
    while True:
        height, width = (generator.randrange(128, 320) for _ in range(2))
        yield {"pixel_values": torch.randn(1, 3, height, width)}


def shape_of(request):
    return tuple(x.shape for x in request.values())


def unseen(requests, count, seen):
    """Requests of which none has the shape of another, or of one that is in `seen`."""
    shapes, found = set(map(shape_of, seen)), []
    while len(found) < count:
        if (shape := shape_of(request := next(requests))) not in shapes:
            shapes.add(shape)
            found.append(request)
    return found
