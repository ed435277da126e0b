"""Train a compiled model on several processes, with torch's DistributedDataParallel.

    torchrun --nproc-per-node 2 examples/train_distributed.py

On several machines, add torchrun's `--nnodes` and `--rdzv-endpoint`.
"""

import torch
from torch import distributed, nn
from torch.nn import functional as F


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(3, 16, 3), nn.Linear(16, 3)

    def forward(self, images):
        return self.head(self.convolution(images).relu().mean((2, 3)))


def make_model():
    torch.manual_seed(0)
    return Classifier()


def batches(rank, sizes):
    """Noisy images, each labelled with its brightest channel. Every process has its own."""
    generator = torch.Generator().manual_seed(rank)
    for size in sizes:
        labels = torch.randint(3, (size,), generator=generator)
        noise = torch.randn(size, 3, 12, 12, generator=generator)
        yield noise + F.one_hot(labels, 3)[..., None, None], labels


def train(model, sizes):
    """Give each step's loss."""
    parallel = nn.parallel.DistributedDataParallel(model)
    compiled = torch.compile(parallel, backend="irloom", dynamic=True)
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for images, labels in batches(distributed.get_rank(), sizes):
        optimiser.zero_grad()
        loss = F.cross_entropy(compiled(images), labels)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    losses = train(make_model(), [32] * 20 + [5])
    print(f"rank {distributed.get_rank()}: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    distributed.destroy_process_group()
