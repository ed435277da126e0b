"""Runs a device function's own LLVM IR on the host, and checks every access that it makes.

Each GPU thread is an LLVM coroutine that pauses at shuffles and barriers. One warp runs as far as
it can before the next starts, so a missing barrier shows. Calls to libdevice go to the host's C
library, so this proves indexing and synchronisation, and not libdevice's numerics.
"""

import ctypes
import functools
import re
import threading
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

READ, WRITE_ONCE, WRITE_OFTEN = 1, 2, 4

_GO_ON, _AT_BARRIER, _EXITED = 1, 2, 3
_THREAD = np.dtype([("frame", "u8"), ("state", "i4"), ("shuffles", "i4"), ("offers", "u8", 2)])
_FAULTS = {
    1: "misaligned access",
    2: "access out of bounds",
    3: "element written twice",
    4: "element read after it was overwritten",
    5: "shuffle with a thread that takes no part",
}
_LOCK = threading.RLock()


class EmulatorFault(AssertionError):
    """The kernel did what would be an error, or a race, on a GPU."""


def _jit(text):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=0
    )
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    module = llvm.parse_assembly(header + text)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0))
    passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def view(address, dtype, count):
    """The memory at an address, as an array."""
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


class _Runtime:
    """The code and variables of cuda_machine.ll."""

    def __init__(self):
        text = Path(__file__).with_suffix(".ll").read_text()
        self._engine = engine = _jit(text)
        exported = re.findall(r"^define (\w+) @(emulated\.\w+)(\(.*\))", text, re.MULTILINE)
        self.declarations = [f"declare {result} @{name}{rest}" for result, name, rest in exported]
        for _, name, _ in exported:
            llvm.add_symbol(name, engine.get_function_address(name))
        self.address = engine.get_global_value_address
        self.threads = view(self.address("threads"), _THREAD, 1024)
        self.fault = view(self.address("fault"), np.uint64, 3)
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int] * 2)
        self.run_warp = prototype(engine.get_function_address("run_warp"))

    def set(self, name, value):
        view(self.address(name), value.dtype, 1)[0] = value


_runtime = functools.cache(_Runtime)

_NAME = r'[%@]"[^"]*"'
_ACCESS = re.compile(
    rf"(?:(?P<load>{_NAME} = load (?P<loaded>.*))"
    rf"|(?P<store>store (?P<stored>[<{{].*?[>}}]|\w+) .*))"
    rf", ptr addrspace\([13]\) (?P<pointer>{_NAME}), align (?P<align>\d+)"
)
_SPECIAL = re.compile(r'call i32 @"llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x"\(\)')
_SHUFFLE = re.compile(r'(.*) = call .*\.shfl\.sync\.bfly\.i32"\(i32 -1, (.*), (.*), i32 31\)')
_BARRIER = 'call void @"llvm.nvvm.barrier.cta.sync.aligned.all"(i32 0)'
_MULTIPLY_HIGH = """
define internal i{bits} @"mulhi.{name}"(i{bits} %x, i{bits} %y) {{
  %wide.x = zext i{bits} %x to i128
  %wide.y = zext i{bits} %y to i128
  %product = mul i128 %wide.x, %wide.y
  %high = lshr i128 %product, {bits}
  %result = trunc i128 %high to i{bits}
  ret i{bits} %result
}}"""


def _pause(state, number):
    return [
        f"call void @emulated.pause(i32 {state})",
        f"%why{number} = call i8 @llvm.coro.suspend(token none, i1 false)",
        f"switch i8 %why{number}, label %leave [i8 0, label %resumed{number}]",
        f"resumed{number}:",
    ]


def _host_lines(line, number):
    """What one instruction of the device function becomes on the host."""
    if access := _ACCESS.fullmatch(line):
        type_ = access["loaded"] or access["stored"]
        size = f"ptrtoint (ptr getelementptr ({type_}, ptr null, i32 1) to i64)"
        facts = f"i64 {size}, i64 {access['align']}, i1 {int(bool(access['store']))}"
        return [
            f"%checked{number} = call ptr @emulated.access(ptr {access['pointer']}, {facts})",
            f"{access['load'] or access['store']}, ptr %checked{number}, align 1",
        ]
    assert not re.search(r"\b(load|store) .*addrspace", line), f"an unchecked access: {line}"
    if shuffle := _SHUFFLE.fullmatch(line):
        result, word, distance = shuffle.groups()
        accept = f"{result} = call i32 @emulated.accept({distance})"
        return [f"call void @emulated.offer({word})", *_pause(_GO_ON, number), accept]
    if line == _BARRIER:
        return _pause(_AT_BARRIER, number)
    if line == "ret void":
        return [f"call void @emulated.pause(i32 {_EXITED})", "br label %leave"]
    if special := _SPECIAL.search(line):
        source = f"ptr inttoptr (i64 {_runtime().address(special[1])} to ptr)"
        return [line.replace(special[0], f"load i32, {source}")]
    return [line.replace('@"llvm.nvvm.mulhi', '@"mulhi')]


def _host_module(module, function):
    body, last_labels = [], {}
    for block in function.blocks:
        body.append(f'"{block.name}":')
        for instruction in block.instructions:
            lines = _host_lines(str(instruction).strip(), len(body))
            body += lines
            # A pause splits the block, and phis must name the last part.
            last_labels |= {f'%"{block.name}"]': f"%{x[:-1]}]" for x in lines if x.endswith(":")}
    body[1:1] = [
        "%id = call token @llvm.coro.id(i32 16, ptr null, ptr null, ptr null)",
        "%frame.size = call i64 @llvm.coro.size.i64()",
        "%frame = call ptr @emulated.frame(i64 %frame.size)",
        "%handle = call ptr @llvm.coro.begin(token %id, ptr %frame)",
        *(
            f"%argument{n} = getelementptr i64, ptr %arguments, i32 {n}\n"
            f"{argument.get_reference()} = load {argument.type}, ptr %argument{n}"
            for n, argument in enumerate(function.args)
        ),
    ]
    text = "\n".join(
        [
            *_runtime().declarations,
            *(str(x) for x in module.global_values if x is not function and "nvvm" not in x.name),
            _MULTIPLY_HIGH.format(bits=32, name="ui"),
            _MULTIPLY_HIGH.format(bits=64, name="ull"),
            "define ptr @kernel(ptr %arguments) presplitcoroutine {",
            *body,
            "leave: call void @llvm.coro.end(ptr %handle, i1 false, token none)",
            "ret ptr %handle }",
            *map(str, module.metadata),
        ]
    )
    text = re.sub(r'%"[^"]*"\]', lambda label: last_labels.get(label[0], label[0]), text)
    text = text.replace("internal addrspace(3)", "").replace('@"__nv_', '@"')
    return re.sub(r" addrspace\(\d\)", "", text)


def merged_extents(areas):
    """The disjoint ranges of addresses that hold these areas."""
    extents, merged = [], []
    for address, shape, strides, itemsize, _ in areas:
        if 0 not in shape:
            spans = [stride * (size - 1) for size, stride in zip(shape, strides, strict=True)]
            low = address + sum(min(span, 0) for span in spans)
            extents.append((low, low + sum(map(abs, spans)) + itemsize))
    for low, high in sorted(extents):
        if merged and low < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], high)
        else:
            merged.append([low, high])
    return merged


class Memory:
    """The bytes that a launch may touch. An area is `(address, shape, strides, itemsize, may)`."""

    def __init__(self, areas):
        areas = [area for area in areas if 0 not in area[1]]
        self._shadows = {low: np.zeros(high - low, np.uint8) for low, high in merged_extents(areas)}
        for address, shape, strides, itemsize, may in areas:
            low = max(low for low in self._shadows if low <= address)
            # Along a broadcast axis the same bytes repeat.
            shape = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
            marks = np.ndarray(
                (*shape, itemsize), np.uint8, self._shadows[low], address - low, (*strides, 1)
            )
            marks |= may

    def table(self):
        return [
            (low, low + len(shadow), shadow.ctypes.data) for low, shadow in self._shadows.items()
        ]

    def check_written(self):
        for low, shadow in self._shadows.items():
            if len(left := np.flatnonzero(shadow & WRITE_ONCE)):
                raise EmulatorFault(f"element never written, at {low + left[0]:#x}")


class HostFunction:
    """A device function, compiled for the host."""

    def __init__(self, module, name):
        function = module.get_global(name)
        with _LOCK:
            self._engine = _jit(_host_module(module, function))
        self._entry = self._engine.get_function_address("kernel")
        self._sizes = [_size(argument.type) for argument in function.args]
        self._shared = [
            (self._engine.get_global_value_address(variable.name), _size(variable.value_type))
            for variable in module.global_values
            if getattr(variable, "addrspace", 0) == 3
        ]

    def run(self, blocks, threads, arguments, memory, only=None):
        """Launch a grid, or `only` some of its blocks. `arguments` are NumPy scalars."""
        assert 1 <= blocks < 2**31 and 1 <= threads <= 1024
        assert [argument.itemsize for argument in arguments] == self._sizes
        packed = b"".join(argument.tobytes().ljust(8, b"\0") for argument in arguments)
        with _LOCK:
            runtime = _runtime()
            runtime.fault[:] = 0
            runtime.set("ntid", np.uint32(threads))
            runtime.set("nctaid", np.uint32(blocks))
            # Last to first, since a GPU promises no order.
            for block in only or reversed(range(blocks)):
                self._run_block(runtime, block, threads, packed, memory)
                kind, address, thread = map(int, runtime.fault)
                if kind:
                    place = f"at {address:#x} in thread {thread} of block {block}"
                    raise EmulatorFault(f"{_FAULTS[kind]} {place}")

    def _run_block(self, runtime, block, count, packed, memory):
        shared = Memory((address, (), (), size, WRITE_OFTEN) for address, size in self._shared)
        regions = np.array([*memory.table(), *shared.table(), (0, 0, 0)], np.uint64)
        runtime.set("regions", np.uint64(regions.ctypes.data))
        runtime.set("ctaid", np.uint32(block))
        threads = runtime.threads[:count]
        threads["state"] = threads["shuffles"] = threads["offers"] = 0
        states = threads["state"]
        while (states != _EXITED).any():
            for first in range(0, count, 32):
                runtime.run_warp(self._entry, packed, first, min(first + 32, count))
            states[states == _AT_BARRIER] = _GO_ON


def _size(type_):
    if hasattr(type_, "count"):
        return type_.count * _size(type_.element)
    return getattr(type_, "width", 32 if str(type_) == "float" else 64) // 8
