"""`cache=True`."""

import os
import subprocess
import sys

import numpy as np
import pytest

from child_processes import output_of
from gpu_vectorize import from_source, vectorize
from gpu_vectorize._targets import disk_cache as _disk_cache
from gpu_vectorize._targets.disk_cache import disk_cache

K = 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    triple()  # so that this process has the runtime, and only kernels reach the folder
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "gpu-vectorize"


def unreachable():
    raise AssertionError("this entry should have been found")


def inodes(folder):
    return {path.stat().st_ino for path in folder.iterdir()}


def triple(**options):
    return from_source("lambda x: x * 3", **options)(np.arange(3)).tolist()


def test_no_kernel_is_written_unless_asked(folder):
    assert triple() == [0, 3, 6]
    assert not folder.exists()


def test_processes_share_entries(folder):
    script = (
        "import gpu_vectorize as g; print(g.from_source('lambda x: x * 3', cache=True)([0, 1, 2]))"
    )
    racers = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in "ab"
    ]
    assert [racer.communicate()[0].strip() for racer in racers] == [b"[0 3 6]"] * 2
    before = inodes(folder)
    assert len(before) == 2  # the launcher and the kernel
    assert triple(cache=True) == [0, 3, 6]
    assert inodes(folder) == before


USE_THE_RUNTIME = """
from gpu_vectorize._targets.cpu import jit
compiled, compile_ = [], jit._compile
jit._compile = lambda *arguments: compiled.append(1) or compile_(*arguments)
set_num_threads(2)
x = np.geomspace(1, 1e300, 100_000)[::2]
np.testing.assert_allclose(from_source("lambda x: np.{name}(x)")(x), np.{name}(x), rtol=1e-14)
print(len(compiled))
"""


def test_a_later_process_compiles_only_its_kernel(folder):
    # The launcher, the pool, the copy of a strided operand, the reduction of a huge angle.
    assert output_of(USE_THE_RUNTIME.format(name="sin")) == ["5"]
    assert output_of(USE_THE_RUNTIME.format(name="cos")) == ["1"]
    assert len(inodes(folder)) == 4


def test_the_runtime_needs_no_cache(folder):
    folder.write_text("a file")
    assert output_of(USE_THE_RUNTIME.format(name="sin")) == ["5"]


def test_the_runtime_is_rebuilt_when_the_source_changes(tmp_path, monkeypatch):
    source = tmp_path / "package" / "targets" / "disk_cache.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(_disk_cache, "__file__", str(source))
    versions = set()
    for text in ("old", "newer"):
        (source.parents[1] / "launcher.py").write_text(text)
        versions |= {_disk_cache._source_version(), _disk_cache._source_version()}
    assert len(versions) == 2


def test_a_changed_global_is_another_entry(folder, monkeypatch):
    for value in (1, 2, 1):
        monkeypatch.setitem(globals(), "K", value)
        assert vectorize(lambda x: x + K, cache=True)([1]) == 1 + value
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[: len(own) // 2],
        lambda own, other: own[:200] + bytes([own[200] ^ 1]) + own[201:],
        lambda own, other: own + b"\0",
        lambda own, other: other,
    ],
)
def test_a_damaged_or_foreign_entry_is_rebuilt(folder, damage):
    triple(cache=True)
    (entry,) = folder.iterdir()
    from_source("lambda x: x * 4", cache=True)(np.arange(3))
    (other,) = set(folder.iterdir()) - {entry}
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound, other.read_bytes()))
    assert triple(cache=True) == [0, 3, 6]
    assert entry.read_bytes() == sound


def test_the_least_recently_used_entries_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(_disk_cache, "MOST_BYTES", 25_000)
    for key in "ab":
        disk_cache(key, lambda: bytes(10_000))
    (folder / "notes.txt").write_bytes(bytes(50_000))
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    disk_cache("a", unreachable)
    disk_cache("c", lambda: bytes(10_000))
    assert len(list(folder.iterdir())) == 3
    assert disk_cache("a", unreachable) == disk_cache("c", unreachable) == bytes(10_000)
    assert disk_cache("b", lambda: b"rebuilt") == b"rebuilt"


def test_an_unusable_folder_only_warns(folder):
    folder.write_text("a file")
    with pytest.warns(RuntimeWarning, match="not being cached"):
        assert triple(cache=True) == [0, 3, 6]


@pytest.mark.skipif(os.name != "posix", reason="Windows has no permission bits")
def test_a_folder_that_others_can_write_is_not_trusted(folder):
    disk_cache("a", lambda: b"planted")
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert disk_cache("a", lambda: b"built") == b"built"
