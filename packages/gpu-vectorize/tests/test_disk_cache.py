"""`cache=True`."""

import importlib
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
    return {path.stat().st_ino for path in folder.glob("*.code")}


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
from gpu_vectorize._targets.cpu.native import jit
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


@pytest.mark.parametrize("package", ["gpu_vectorize", "graph_protocol", "libdevice_lowering"])
def test_code_is_rebuilt_when_the_compilers_source_changes(package, tmp_path, monkeypatch):
    spec = importlib.import_module(package).__spec__
    monkeypatch.setattr(spec, "submodule_search_locations", [str(tmp_path)])
    (tmp_path / "targets").mkdir()
    versions = set()
    for text in ("old", "newer"):
        (tmp_path / "targets" / "launcher.py").write_text(text)
        versions |= {_disk_cache.source_version(_disk_cache._GENERATORS) for _ in range(2)}
    assert len(versions) == 2


def test_a_changed_global_is_another_entry(folder, monkeypatch):
    for value in (1, 2, 1):
        monkeypatch.setitem(globals(), "K", value)
        assert vectorize(lambda x: x + K, cache=True)([1]) == 1 + value
    assert len(list(folder.glob("*.code"))) == 2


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
    (entry,) = folder.glob("*.code")
    from_source("lambda x: x * 4", cache=True)(np.arange(3))
    (other,) = set(folder.glob("*.code")) - {entry}
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound, other.read_bytes()))
    assert triple(cache=True) == [0, 3, 6]
    assert entry.read_bytes() == sound


def test_the_least_recently_used_entries_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(_disk_cache, "MOST_BYTES", 25_000)
    for key in "ab":
        disk_cache(key, lambda: bytes(10_000))
    (folder / "notes.txt").write_bytes(bytes(50_000))
    for path in folder.glob("*.code"):
        os.utime(path, (0, 0))
    disk_cache("a", unreachable)
    disk_cache("c", lambda: bytes(10_000))
    assert (folder / "notes.txt").exists()
    assert disk_cache("a", unreachable) == disk_cache("c", unreachable) == bytes(10_000)
    assert disk_cache("b", lambda: b"rebuilt") == b"rebuilt"


def test_writes_rarely_list_a_full_cache_and_keep_it_within_its_limit(folder, monkeypatch):
    monkeypatch.setattr(_disk_cache, "MOST_BYTES", 160 * 4096)
    folder.mkdir(mode=0o700)
    for number in range(200):  # entries that no tally has counted
        (folder / f"{number:064}.code").touch()
    listings, evict = [], _disk_cache._evict
    monkeypatch.setattr(_disk_cache, "_evict", lambda *given: listings.append(evict(*given)))
    for number in range(100):
        disk_cache(str(number), lambda: b"code")
        assert 140 <= len(inodes(folder)) <= 160
    assert len(listings) == 5


FILL = """
import sys
from gpu_vectorize._targets import disk_cache
disk_cache.MOST_BYTES = 400 * 4096
for number in range(45):
    disk_cache.disk_cache(f"{sys.argv[1]} {number}", lambda: b"code")
"""


def test_the_limit_holds_for_processes_that_each_write_little(folder, monkeypatch):
    monkeypatch.setattr(_disk_cache, "MOST_BYTES", 400 * 4096)
    for number in range(350):
        disk_cache(str(number), lambda: b"code")
    writers = [subprocess.Popen([sys.executable, "-c", FILL, name]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert 350 <= len(inodes(folder)) <= 400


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
