"""Kernels keep to the limits that the system, the environment and other libraries set."""

import subprocess
import sys

import pytest
import threadpoolctl

from child_processes import output_of
from gpu_vectorize import get_num_threads
from gpu_vectorize._targets.cpu.native import thread_limits


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(thread_limits, "physical_cores", lambda: 8)
    monkeypatch.setattr(thread_limits, "cgroup_quotas", lambda root: [])


@pytest.mark.parametrize(
    ("text", "count"),
    [("1", 1), ("3,2", 3), (" 2 ", 2), ("64", 8), ("", 8), ("0", 8), ("-1", 8), ("many", 8)],
)
@pytest.mark.usefixtures("eight_cores")
def test_omp_num_threads(text, count, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert thread_limits.default_threads() == count


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which threads share a core")
def test_the_threads_of_one_core_count_once(tmp_path, monkeypatch):
    for number, siblings in enumerate(["0,2", "1,3", "0,2", "1,3"]):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{number}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings)
    for allowed, cores in ({0, 1, 2, 3}, 2), ({0, 2}, 1), ({0, 3}, 2):
        monkeypatch.setattr("os.sched_getaffinity", lambda _, allowed=allowed: allowed)
        assert thread_limits.physical_cores(tmp_path) == cores


V1 = "cpu,cpuacct/cpu.cfs_quota_us", "cpu,cpuacct/cpu.cfs_period_us"


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "5000 100000"}, [4, 1]),
        ("5:memory:/\n4:cpu,cpuacct:/docker/c", {V1[0]: "300000", V1[1]: "100000"}, [3]),
        ("4:cpu,cpuacct:/", {V1[0]: "-1", V1[1]: "100000"}, []),
        ("", {}, []),
    ],
)
def test_cgroup_quotas(groups, files, quotas, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and f"{text}\n")
    assert list(thread_limits.cgroup_quotas(tmp_path)) == quotas


def test_threadpoolctl_sets_and_restores_the_limit():
    before = get_num_threads()
    with threadpoolctl.threadpool_limits(before + 1):
        assert get_num_threads() == before + 1
        with threadpoolctl.threadpool_limits(1, user_api="gpu_vectorize"):
            assert get_num_threads() == 1
    assert get_num_threads() == before


IN_A_NEW_THREAD = """
import os, threading, torch
set_num_threads(4), torch.set_num_threads(1)
f, x = from_source("lambda x: np.exp(x)"), torch.ones(1 << 20)
def serve():
    before = set(os.listdir("/proc/self/task"))
    f(x)
    print(len(set(os.listdir("/proc/self/task")) - before))
f(x)
threading.Thread(target=serve).start()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_new_thread_keeps_to_the_count_of_torch():
    pytest.importorskip("torch")
    assert output_of(IN_A_NEW_THREAD) == ["0"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, and is about libgomp")
def test_a_lower_limit_than_torchs_does_not_end_torchs_threads():
    pytest.importorskip("torch")
    code = """if True:
        import os, torch, gpu_vectorize
        f, x, seen = gpu_vectorize.from_source("lambda x: x * x + 1"), torch.randn(1 << 18), set()
        torch.set_num_threads(8)
        gpu_vectorize.set_num_threads(2)
        for _ in range(30):
            x.exp()
            seen.update(os.listdir("/proc/self/task"))
            f(x)
        assert len(seen) < 60, len(seen)"""
    subprocess.run([sys.executable, "-c", code], check=True)
