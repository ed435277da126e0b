"""From an LLVM module to machine code in this process.

Machine code holds no address of this process. It names what it needs, and the names are resolved
each time that it is loaded. So it can be cached.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from llvmlite import binding
from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.native import system
from gpu_vectorize._targets.cpu.native.words import keep_for_ever
from gpu_vectorize._targets.cpu.processor import Processor, host
from gpu_vectorize._targets.disk_cache import SOURCE_VERSION, quiet_disk_cache
from gpu_vectorize._targets.llvm.signals import off_main_thread
from gpu_vectorize._tensor.ir.launches import CodeCache, no_cache

_T = TypeVar("_T")

# A JIT keeps 9 KB for each library that it has ever linked, and a new one takes 160 KB.
_LIBRARIES_PER_JIT = 32
# LLVM's scheduler, register allocator and strength reduction take quadratic time: about a second
# for this many instructions. A longer module is compiled without them, and runs about half as fast.
_MOST_OPTIMIZED = 12_000
_LOOP_PASSES = "loop.passes"

# A fork waits for other threads to leave LLVM, or the child could never take llvmlite's lock.
_LOCK = binding.ffi.lib._lock
system.at_fork(
    before=_LOCK.__enter__, after_in_parent=_LOCK.__exit__, after_in_child=_LOCK.__exit__
)


class Recipe(NamedTuple):
    """A module that is written only if the cache lacks its code.

    `key` must determine the module, given the processor and this package's source.
    """

    key: str
    write: Callable[[], ll.Module]


class Code:
    """A loaded module. Its functions live as long as this object.

    `resolve` gives the address of an external symbol, or None for one that the process exports.
    """

    def __init__(
        self,
        recipe: Recipe,
        processor: Processor | None = None,
        *,
        optimize: bool = True,
        cache: CodeCache = no_cache,
        resolve: Callable[[str], int | None] = lambda name: None,
    ) -> None:
        processor = processor or host()

        def build() -> bytes:
            module = recipe.write()
            image = _compile(str(module), processor, optimize, binding.TargetMachine.emit_object)
            return b"\n".join([*(" ".join(names).encode() for names in _symbols(module)), image])

        versions = f"{SOURCE_VERSION} {binding.llvm_version_info}"
        entry = cache(f"{versions} {processor} {optimize}\n{recipe.key}", build)
        *lines, image = entry.split(b"\n", 2)
        defined, needed = (line.decode().split() for line in lines)
        needed += system.IMPLICIT_IMPORTS
        addresses = {name: resolve(name) or system.process_symbol(name) for name in needed}
        self._addresses = _LOADER.load(image, addresses, defined, self)

    def __getitem__(self, name: str) -> int:
        """The address of a function or an array."""
        return self._addresses[name]


def runtime_code(
    recipe: Recipe,
    processor: Processor | None = None,
    *,
    optimize: bool = True,
    imports: Mapping[str, int] = {},
) -> Code:
    """Code that all kernels share. It is always cached on disk, and never unloaded."""
    code = Code(recipe, processor, optimize=optimize, cache=quiet_disk_cache, resolve=imports.get)
    keep_for_ever(code)
    return code


def _symbols(module: ll.Module) -> tuple[list[str], list[str]]:
    """The symbols that a module exports, and those that it needs from outside."""
    defined, needed = [], []
    for symbol in module.global_values:
        if not (symbol.blocks if isinstance(symbol, ll.Function) else symbol.initializer):
            needed.append(symbol.name)
        elif not symbol.linkage:
            defined.append(symbol.name)
    return defined, [name for name in needed if not name.startswith("llvm.")]


class _Loader:
    """Owns the loaded libraries. It unloads those of discarded `Code` when it loads another.

    No object of llvmlite's is left to the garbage collector, which runs where signals are handled.
    """

    def __init__(self) -> None:
        self._loaded: dict[weakref.ref[Code], tuple[binding.ResourceTracker, binding.LLJIT]] = {}
        self._discarded: list[weakref.ref[Code]] = []
        self._jit: binding.LLJIT | None = None
        self._count = 0

    @off_main_thread
    def load(
        self, image: bytes, imports: Mapping[str, int], exports: Sequence[str], owner: Code
    ) -> dict[str, int]:
        """Link object code, and give the addresses of its exports."""
        builder = binding.JITLibraryBuilder().add_current_process().add_object_img(image)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with _LOCK:
            while self._discarded:
                library, jit = self._loaded.pop(self._discarded.pop())
                library.close()
                del jit  # which ends with its last library
            if self._count % _LIBRARIES_PER_JIT == 0:
                machine = _machine(host(), True)
                self._jit = binding.create_lljit_compiler(machine, use_jit_link=system.USES_JITLINK)
            self._count += 1
            library = builder.link(self._jit, f"gpu_vectorize{self._count}")
            self._loaded[weakref.ref(owner, self._discarded.append)] = library, self._jit
        return {name: library[name] for name in exports}


_LOADER = _Loader()
keep_for_ever(_LOADER)  # threads may still run its code while the interpreter shuts down


def want_loop_passes(module: ll.Module) -> None:
    """Have a module of scalar loops go through all of LLVM's passes, with its vectorizer."""
    module.add_named_metadata(_LOOP_PASSES, [_LOOP_PASSES])


def optimized_llvm(module: ll.Module, processor: Processor) -> str:
    return _compile(str(module), processor, True, lambda _, parsed: str(parsed))


def assembly(module: ll.Module, processor: Processor) -> str:
    return str(_compile(str(module), processor, True, binding.TargetMachine.emit_assembly))


@off_main_thread
def _compile(
    text: str,
    processor: Processor,
    optimize: bool,
    emit: Callable[[binding.TargetMachine, binding.ModuleRef], _T],
) -> _T:
    """What `emit` makes of the module, once that is ready for instruction selection.

    What we emit is already vectorised, simplified and hoisted. LLVM's middle end would find little
    to do and double the compile time, so it only turns stack slots into registers. The exception
    is a module that asks for more, through `want_loop_passes`.
    """
    optimize = optimize and text.count("\n") <= _MOST_OPTIMIZED
    machine = _machine(processor, optimize)
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if optimize and f"!{_LOOP_PASSES} =" in text:
            tuning = binding.create_pipeline_tuning_options(speed_level=3)
            tuning.loop_vectorization = tuning.slp_vectorization = True
            builder = binding.create_pass_builder(machine, tuning)
            passes = builder.getModulePassManager()
        else:
            tuning = binding.create_pipeline_tuning_options(speed_level=0)
            builder = binding.create_pass_builder(machine, tuning)
            passes = binding.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_aggressive_dce_pass()
        passes.run(module, builder)
        return emit(machine, module)


@functools.cache
def _machine(processor: Processor, optimize: bool) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(system.object_triple(processor.triple)).create_target_machine(
        processor.name,
        processor.features,
        opt=2 if optimize else 0,
        reloc="pic",
        codemodel=system.CODE_MODEL,
    )
