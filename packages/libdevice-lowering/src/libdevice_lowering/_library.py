"""libdevice's bitcode, cut into one small module per function so that linking is quick."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import llvmlite.binding as llvm
from llvmlite import ir

from graph_protocol import InputError
from libdevice_lowering._backend import CONTEXT, TRIPLE
from libdevice_lowering._table import functions
from libdevice_lowering._types import function_type

# LLVM's own pass answers calls to `__nvvm_reflect`, and its answers make `sqrtf` approximate.
REFLECT, OUR_REFLECT = "__nvvm_reflect", "__libdevice_reflect"


class Library:
    """One libdevice file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._pieces: dict[str, bytes] = {}
        try:
            self._whole = llvm.parse_bitcode(path.read_bytes(), CONTEXT)
            self._whole.get_function(REFLECT).name = OUR_REFLECT
        except (RuntimeError, NameError):
            raise InputError(f"{path} is damaged, or is not libdevice") from None
        defined = [function for function in self._whole.functions if not function.is_declaration]
        self._names = {function.name for function in defined}
        for function in defined:
            # The linker copies a function of this kind only if something calls it.
            function.linkage = "linkonce_odr"

    def link_into(self, module: llvm.ModuleRef, names: list[str]) -> None:
        """Define `names`, and whatever they need, in `module`."""
        for name in names:
            if name not in self._names:
                raise InputError(f"{self._path} is too old to have {name}; use CUDA 12.9 or later")
        with self._lock:
            if missing := [name for name in names if name not in self._pieces]:
                self._cut(self._extract(self._whole, missing), missing)
        for name in names:
            piece = llvm.parse_bitcode(self._pieces[name], CONTEXT)
            piece.triple, piece.data_layout = module.triple, module.data_layout
            module.link_in(piece)

    def _cut(self, source: llvm.ModuleRef, names: Sequence[str]) -> None:
        """Halve `source` down to single functions. Extracting costs a copy of all of `source`."""
        if len(names) == 1:
            self._pieces[names[0]] = source.as_bitcode()
            return
        for half in (names[: len(names) // 2], names[len(names) // 2 :]):
            self._cut(self._extract(source, half), half)

    def _extract(self, source: llvm.ModuleRef, names: Iterable[str]) -> llvm.ModuleRef:
        wanted = ir.Module()
        wanted.triple, wanted.data_layout = source.triple, source.data_layout
        for name in names:
            ir.Function(wanted, function_type(functions[name]), name)
        result = llvm.parse_assembly(str(wanted), CONTEXT)
        result.link_in(source, preserve=True)
        return result


@functools.cache
def load(path: Path) -> Library:
    """The library in a file, which is read once."""
    return Library(path)


def reflection(capability: int, *, ftz: bool, precise_sqrt: bool) -> str:
    """A module that answers libdevice's questions about how it is being compiled."""
    answers = {"ARCH": capability * 10, "FTZ": ftz, "PREC_SQRT": precise_sqrt, "PREC_DIV": True}
    lines = [
        f'target triple = "{TRIPLE}"',
        f"define linkonce_odr i32 @{OUR_REFLECT}(ptr %key) alwaysinline {{",
        "%rest = getelementptr i8, ptr %key, i32 7",
    ]
    # After `__CUDA_`, the first two letters tell the keys apart, or else the sixth does.
    for number, (key, answer) in enumerate(answers.items()):
        offset = 5 if key.startswith("PREC") else 0
        letters = int.from_bytes(key[offset : offset + 2].encode(), "little")
        lines += [
            f"%at{number} = getelementptr i8, ptr %rest, i32 {offset}",
            f"%letters{number} = load i16, ptr %at{number}, align 1",
            f"%is{number} = icmp eq i16 %letters{number}, {letters}",
            f"br i1 %is{number}, label %yes{number}, label %no{number}",
            f"yes{number}: ret i32 {int(answer)}",
            f"no{number}:",
        ]
    return "\n".join([*lines, "ret i32 0 }"])
