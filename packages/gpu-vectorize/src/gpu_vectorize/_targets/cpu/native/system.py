"""All that differs between Linux, macOS and Windows."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from gpu_vectorize._targets.cpu.native.words import NativeFunction, Word

_WINDOWS = sys.platform == "win32"

# JITLink keeps a module's code and constants together, as the small code model needs. llvmlite has
# no JITLink on Windows, and the older linker may put them any distance apart.
USES_JITLINK = not _WINDOWS
CODE_MODEL = "large" if _WINDOWS else "small"
# The bits of C's `unsigned long`, in which Python gives a thread's identity.
THREAD_ID_MASK = 0xFFFF_FFFF if _WINDOWS else -1
# What LLVM calls of its own accord, and its linker does not find: to probe a large frame, and in
# the place of a loop that fills or copies.
IMPLICIT_IMPORTS = ("__chkstk", "memcpy", "memmove", "memset") if _WINDOWS else ()

_LIBRARIES = [ctypes.pythonapi, *map(ctypes.CDLL, ("ucrtbase", "kernel32", "ntdll") * _WINDOWS)]


def object_triple(triple: str) -> str:
    """The triple to emit objects for. LLVM's JIT relocates ELF far better than Windows's COFF."""
    return f"{triple}-elf" if "windows" in triple else triple


def process_symbol(name: str) -> int:
    """The address of a function of Python's C API, of the C library or of the system."""
    for library in _LIBRARIES:
        if address := _address(library, name):
            return address
    raise OSError(f"kernels need the function {name}, which this process does not have")


def torch_symbols() -> tuple[int, int]:
    """The addresses of `at::get_num_threads` and of torch's `GOMP_parallel`, or 0 for either."""
    if _WINDOWS:
        return _address(ctypes.CDLL("torch_cpu.dll"), "?get_num_threads@at@@YAHXZ"), 0
    torch = ctypes.CDLL(sys.modules["torch._C"].__file__)  # and all the libraries that it needs
    return _address(torch, "_ZN2at15get_num_threadsEv"), _address(torch, "GOMP_parallel")


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0


def yield_core(f: NativeFunction) -> None:
    f.extern("SwitchToThread" if _WINDOWS else "sched_yield")()


def nap(f: NativeFunction) -> None:
    """Sleep for about the shortest time that the system can."""
    f.extern("Sleep")(1) if _WINDOWS else f.extern("usleep")(50)


def milliseconds(f: NativeFunction, space: Word) -> Word:
    """Read a monotonic clock. It may use two words of `space`."""
    if sys.platform == "win32":
        return f.extern("GetTickCount64")()
    f.extern("clock_gettime")(time.CLOCK_MONOTONIC, space)
    return space[0] * 1000 + space[1] // 10**6


def physical_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use. Two threads of one core share its vector units.

    Only Linux says which threads share a core. Elsewhere each counts.
    """
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores = set()
    for number in os.sched_getaffinity(0):
        siblings = root / f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list"
        try:
            cores.add(siblings.read_text())
        except OSError:
            cores.add(str(number))
    return len(cores)


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where processes can fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def advise_huge_pages(address: int, nbytes: int) -> None:
    """Let fresh memory fault in by huge pages, where the system gives those only on request."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        skipped = -address % mmap.PAGESIZE
        _madvise()(address + skipped, nbytes - skipped, advice)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))
