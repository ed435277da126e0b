"""From an LLVM module to machine code in this process."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import binding
from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.processor import Processor, host
from gpu_vectorize._targets.protocol import CodeCache, no_cache

_serial = itertools.count()

# A fork waits for other threads to leave LLVM, or the child could never take llvmlite's lock.
_LOCK = binding.ffi.lib._lock
os.register_at_fork(
    before=_LOCK.__enter__, after_in_parent=_LOCK.__exit__, after_in_child=_LOCK.__exit__
)


class Code:
    """A loaded module. Its functions live as long as this object."""

    def __init__(
        self,
        module: ll.Module,
        processor: Processor | None = None,
        *,
        optimize: bool = True,
        cache: CodeCache = no_cache,
    ) -> None:
        processor, text = processor or host(), str(module)

        def build() -> bytes:
            with _prepared(text, processor, optimize) as (parsed, machine):
                return bytes(machine.emit_object(parsed))

        library = binding.JITLibraryBuilder().add_current_process()
        library.add_object_img(cache(f"{binding.llvm_version_info}{processor}\n{text}", build))
        for function in module.functions:
            if not function.is_declaration:
                library.export_symbol(function.name)
        self._jit = _jit()
        self._library = library.link(self._jit, f"gpu_vectorize{next(_serial)}")

    def __getitem__(self, name: str) -> int:
        """The address of a function."""
        return int(self._library[name])


def optimized_llvm(module: ll.Module, processor: Processor) -> str:
    with _prepared(str(module), processor, True) as (parsed, _):
        return str(parsed)


def assembly(module: ll.Module, processor: Processor) -> str:
    with _prepared(str(module), processor, True) as (parsed, machine):
        return str(machine.emit_assembly(parsed))


@contextmanager
def _prepared(
    text: str, processor: Processor, optimize: bool
) -> Iterator[tuple[binding.ModuleRef, binding.TargetMachine]]:
    """The module, ready for instruction selection.

    What we emit is already vectorised, simplified and hoisted. LLVM's middle end would find little
    to do and double the compile time, so it only turns stack slots into registers.
    """
    machine = _machine(processor, optimize)
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        tuning = binding.create_pipeline_tuning_options(speed_level=0)
        passes.run(module, binding.create_pass_builder(machine, tuning))
        yield module, machine


@functools.cache
def _machine(processor: Processor, optimize: bool) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(processor.triple).create_target_machine(
        processor.name, processor.features, opt=2 if optimize else 0, reloc="pic", codemodel="small"
    )


@functools.cache
def _jit() -> binding.LLJIT:
    # JITLink keeps a module's code and constants together, which the small code model needs.
    return binding.create_lljit_compiler(_machine(host(), True), use_jit_link=True)
