"""How many threads a kernel may use."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gpu_vectorize._targets.cpu.native.grid import MOST_THREADS
from gpu_vectorize._targets.cpu.native.state import PROCESS
from gpu_vectorize._targets.cpu.native.system import physical_cores


def set_num_threads(count: int) -> None:
    """Set the most threads that a CPU kernel uses. Results do not depend on it.

    The default is the number of usable physical cores, within `OMP_NUM_THREADS` and any cgroup's
    CPU quota. Kernels on torch tensors also keep to `torch.get_num_threads()`.
    """
    if not 1 <= operator.index(count) <= MOST_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MOST_THREADS}, not {count}")
    PROCESS.threads = count


def get_num_threads() -> int:
    """The most threads that a CPU kernel uses."""
    return int(PROCESS.threads)


def default_threads() -> int:
    limits = [physical_cores(), MOST_THREADS, *cgroup_quotas(Path("/"))]
    with suppress(ValueError):  # it may list a count for each level of nesting
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    return min(limit for limit in limits if limit > 0)


def cgroup_quotas(root: Path) -> Iterator[int]:
    """The CPU quota, in whole cores, of each cgroup that holds this process and has one."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controllers. A container may see its own group as the top one.
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = PurePosixPath(path.lstrip("/"))
        for each in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / each
            match " ".join(_read(folder / name) for name in files).split():
                case [quota, period] if quota.isdecimal():
                    yield math.ceil(int(quota) / int(period))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


set_num_threads(default_threads())
