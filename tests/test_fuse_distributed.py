"""Training under DistributedDataParallel, on two processes of this machine.

Run as a script, this file is one of those processes.
"""

import os
import runpy
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.nn import functional as F

from tensor_runs import counting_launches

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "train_distributed.py"))
RANKS, SIZES = 2, [8, 8, 5]


def work(rank, folder):
    store, patience = (folder / "store").as_uri(), timedelta(minutes=5)
    distributed.init_process_group("gloo", store, patience, RANKS, rank)
    model = EXAMPLE["make_model"]()
    with counting_launches() as counter:
        EXAMPLE["train"](model, SIZES)
    torch.save((model.state_dict(), counter.call_count), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.skipif(
    sys.platform == "win32" or not distributed.is_gloo_available(), reason="needs gloo on loopback"
)
def test_two_processes_learn_what_one_does_from_all_their_batches(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    commands = ([sys.executable, __file__, str(rank), tmp_path] for rank in range(RANKS))
    processes = list(map(subprocess.Popen, commands))
    assert [process.wait() for process in processes] == [0] * RANKS

    model = EXAMPLE["make_model"]()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in zip(*(EXAMPLE["batches"](rank, SIZES) for rank in range(RANKS)), strict=True):
        images, labels = map(torch.cat, zip(*step, strict=True))
        optimiser.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimiser.step()
    for rank in range(RANKS):
        weights, launches = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(weights, model.state_dict())
        assert launches >= 2 * len(SIZES)


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
