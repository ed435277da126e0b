"""Fine-tuning through `torch.compile`, against eager torch: the time of a step, and its memory."""

from __future__ import annotations

import copy
import random
import tempfile

import peft
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import harness
import model_zoo
import traffic
from workloads import peak_bytes

ROUNDS = 3


def row(label, steps, eager, ours):
    """Each contender is a function of a round's number, and takes so many steps on its data.

    Round 0 compiles. Each later one has sizes of its own, which the contenders take in turns.
    """
    for run in eager, ours:
        run(0)
    eager_seconds, our_seconds = (total / ROUNDS / steps for total in take_turns(eager, ours))
    memory = [f"{peak_bytes(lambda run=run: run(1)) / 2**20:.0f} MiB" for run in (eager, ours)]
    times = map(harness.duration, (eager_seconds, our_seconds))
    return [label, *times, f"{eager_seconds / our_seconds:.2f}x", *memory]


def take_turns(*contenders):
    rounds = [
        [harness.once(lambda run=run, n=n: run(n)) for run in contenders]
        for n in range(1, ROUNDS + 1)
    ]
    return [sum(times) for times in zip(*rounds, strict=True)]


def twins(model):
    """The model, and a copy that is compiled."""
    twin = copy.deepcopy(model.train())
    twin.compile(backend="irloom", dynamic=True)
    return model, twin


def loop_row(label, model, rounds, loss_of):
    """Forward, backward and AdamW. Each round is a list of batches, and the losses must agree."""
    losses = []

    def contender(model):
        weights = [x for x in model.parameters() if x.requires_grad]
        optimiser = torch.optim.AdamW(weights, 1e-5, fused=True)

        def run(number):
            torch.manual_seed(number)
            for batch in rounds[number]:
                loss = loss_of(model, batch)
                loss.backward()
                optimiser.step()
                optimiser.zero_grad()
            losses.append(loss.item())

        return run

    result = row(label, len(rounds[1]), *map(contender, twins(model)))
    torch.testing.assert_close(losses[1::2], losses[::2], rtol=1e-2, atol=0)
    return result


def passages(count):
    texts = random.Random(0).sample(traffic.passages(), count * (ROUNDS + 1))
    return [texts[start : start + count] for start in range(0, len(texts), count)]


def trainer():
    """An epoch has four full batches and a short one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_zoo.MINILM)
    model = model_zoo.pretrained(model_zoo.MINILM, "AutoModelForSequenceClassification")
    rounds = [
        [{**tokenizer(x, truncation=True, max_length=128), "label": len(x) % 2} for x in texts]
        for texts in passages(4 * 16 + 7)
    ]

    def contender(model):
        def run(number):
            with tempfile.TemporaryDirectory() as folder:
                options = {"per_device_train_batch_size": 16, "num_train_epochs": 1}
                arguments = transformers.TrainingArguments(
                    folder, use_cpu=True, save_strategy="no", **options
                )
                transformers.Trainer(
                    model, arguments, train_dataset=rounds[number], processing_class=tokenizer
                ).train()

        return run

    return row("MiniLM under `Trainer`, 16 texts", 5, *map(contender, twins(model)))


def lora():
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_zoo.SMOLLM2)
    model = model_zoo.pretrained(model_zoo.SMOLLM2, "AutoModelForCausalLM")
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))

    def batch(texts):
        tokens = tokenizer(
            texts, padding=True, truncation=True, max_length=128, return_tensors="pt"
        )
        labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)
        return {**tokens, "labels": labels, "use_cache": False}

    rounds = [[batch(texts[:4]), batch(texts[4:])] for texts in passages(8)]
    return loop_row("LoRA on SmolLM2-135M, 4 texts", model, rounds, lambda run, x: run(**x).loss)


def resnet():
    shape = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**shape))
    rounds = [[(torch.randn(32, 3, 224, 224), torch.randint(2, (32,)))] for _ in range(ROUNDS + 1)]
    return loop_row(
        "ResNet-18, 32 images", model, rounds, lambda run, x: F.cross_entropy(run(x[0])[0], x[1])
    )


class GraphAttention(nn.Module):
    def __init__(self, heads=4, size=16):
        super().__init__()
        self.linear = nn.Linear(heads * size, heads * size, bias=False)
        self.scores = nn.Parameter(torch.randn(2, heads, size) / size)

    def forward(self, x, edges):
        (source, target), x = edges, self.linear(x).unflatten(1, self.scores.shape[1:])
        outgoing, incoming = ((x * each).sum(-1) for each in self.scores)
        logits = F.leaky_relu(outgoing[source] + incoming[target], 0.2)
        index, zeros = target[:, None].expand_as(logits), torch.zeros_like(outgoing)
        peaks = zeros.scatter_reduce(0, index, logits.detach(), "amax", include_self=False)
        weights = (logits - peaks[target]).exp()
        weights = weights / zeros.index_add(0, target, weights)[target]
        messages = x.index_select(0, source) * weights[..., None]
        return torch.zeros_like(x).index_add(0, target, messages).flatten(1)


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList(GraphAttention() for _ in range(2)), nn.Linear(64, 7)

    def forward(self, x, edges, labels):
        for layer in self.layers:
            x = F.elu(layer(x, edges))
        return F.cross_entropy(self.head(x), labels)


def graph():
    def sample():
        nodes = random.randrange(9000, 11_000)
        edges = torch.randint(nodes, (2, random.randrange(90_000, 110_000)))
        return torch.randn(nodes, 64), edges, torch.randint(7, (nodes,))

    rounds = [[sample() for _ in range(5)] for _ in range(ROUNDS + 1)]
    return loop_row(
        "graph attention, 100,000 edges", GraphNetwork(), rounds, lambda run, x: run(*x)
    )


def adamw():
    def contender(wrap, **options):
        weights = list(model_zoo.pretrained(model_zoo.MINILM).parameters())
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        step = wrap(torch.optim.AdamW(weights, **options).step)
        return lambda _: [step() for _ in range(20)]

    ours = contender(torch.compile(backend="irloom"))
    return row(
        "AdamW on MiniLM, against `fused=True`", 20, contender(lambda f: f, fused=True), ours
    )


WORKLOADS = {each.__name__: each for each in (trainer, lora, resnet, graph, adamw)}
HEADER = ["a step of", "eager", "irloom", "speed", "eager's peak memory", "irloom's"]


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("only", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    arguments = parser.parse_args()
    rows = [harness.in_fresh_process(WORKLOADS[name]) for name in arguments.only or WORKLOADS]
    harness.publish("training", harness.table(HEADER, rows), write=arguments.write)


if __name__ == "__main__":
    main()
