"""Executes PTX on the host: the text that a driver would get, after LLVM's optimiser and back end.

A register is a NumPy array with an entry per thread. The threads that stand at one instruction run
it together, and part at a branch. At a shuffle or a barrier they wait for their warp or block.

libdevice may only run on NVIDIA's GPUs, so its functions stay calls, to the host's C library.
"""

import ctypes
import functools
import re

import numpy as np

import libdevice_lowering
from cuda_memory import READ, EmulatorFault, GlobalMemory, SharedMemory
from ptx_arithmetic import host_math, semantics
from ptx_syntax import DTYPES, literal, parse

WARP = 32
_HOST_PREFIX = "host_"
_WAVE = 32  # the blocks that run at once
_U32, _U64, _I64 = DTYPES["u32"], DTYPES["u64"], DTYPES["s64"]
_literal = functools.cache(literal)


class DeviceAssertion(RuntimeError):
    """On a GPU, the driver would print this and fail the process's later calls."""


def without_libdevice(module):
    """The text of an LLVM module, with its calls to libdevice renamed so that nothing is linked."""
    return str(module).replace('@"__nv_', f'@"{_HOST_PREFIX}')


def compile_for_emulator(module, name, arch="sm_90"):
    return PtxKernel(libdevice_lowering.compile_ptx(without_libdevice(module), arch), name)


class PtxKernel:
    """One entry of a PTX module."""

    def __init__(self, ptx, name):
        assert "__nv_" not in ptx, "libdevice must not run on the host"
        self.module = parse(ptx)
        self.entry = self.module.functions[name]
        self.addresses, self.shared_bytes = {}, 0
        for variable, size in self.module.shared.items():
            self.addresses[variable] = self.shared_bytes + -self.shared_bytes % 16
            self.shared_bytes = self.addresses[variable] + size
        assert self.shared_bytes <= 48 << 10
        self.addresses |= {name: x.ctypes.data for name, x in self.module.tables.items()}

    def run(self, blocks, threads, arguments, areas, only=None):
        """Launch a grid, or `only` some of its blocks, and return the `GlobalMemory` of `areas`."""
        assert 1 <= blocks < 2**31 and WARP <= threads <= 1024 and threads % WARP == 0
        arguments = [np.int64(x) if type(x) is int else x for x in arguments]  # as CuPy has it
        assert all(isinstance(argument, np.generic) for argument in arguments)
        assert [argument.itemsize for argument in arguments] == [*self.entry.parameters.values()]
        tables = [(x.ctypes.data, (), (), x.nbytes, READ) for x in self.module.tables.values()]
        memory = GlobalMemory([*areas, *tables])
        given = [np.array([int.from_bytes(x.tobytes(), "little")], _U64) for x in arguments]
        order = np.array(only or range(blocks))[::-1]  # a GPU promises none
        for start in range(0, len(order), _WAVE):
            wave = _Wave(self, memory, order[start : start + _WAVE], blocks, threads)
            with np.errstate(all="ignore"):
                _Frame(wave, self.entry, given, wave.everyone).run()
            wave.check_defined()
        return memory


class _Wave:
    """Some blocks that run together. Their threads are numbered from 0 across all of them."""

    def __init__(self, kernel, memory, numbers, blocks, threads):
        self.kernel, self.memory, self.block_size = kernel, memory, threads
        self.shared = SharedMemory(len(numbers), kernel.shared_bytes)
        self.everyone = np.arange(len(numbers) * threads)
        self.block = self.everyone // threads
        self.specials = {
            "%tid.x": self.everyone % threads,
            "%ntid.x": threads,
            "%ctaid.x": numbers[self.block],
            "%nctaid.x": blocks,
        }
        self.has_shuffled_with_absent = self.has_failed = False

    def check_defined(self):
        """A thread that fails a check exits, and what its partners then compute is not used."""
        if self.has_shuffled_with_absent and not self.has_failed:
            raise EmulatorFault("shuffle with a thread that takes no part")
        if self.shared.has_read_unset and not self.has_failed:
            raise EmulatorFault("shared memory read before it was written")


class _Frame:
    """One call of a function by some threads. Parameters are held like 64-bit registers."""

    def __init__(self, wave, function, arguments, threads):
        self._wave, self._function, self._registers = wave, function, {}
        self._is_running = np.zeros(len(wave.everyone), bool)
        self._is_running[threads] = True
        # The threads at each instruction: those that can go on, and those that wait for others.
        self._ready, self._waiting = {0: threads}, {}
        self._joins = set(function.labels.values())
        for name, argument in zip(function.parameters, arguments, strict=True):
            self._register(name)[threads] = argument

    def run(self):
        """Run until all threads have returned, and give the result."""
        while self._ready or self._waiting:
            if self._ready:
                place = min(self._ready)  # so that threads that parted tend to meet again
                self._advance(place, self._ready.pop(place))
            elif not sum(map(self._release, list(self._waiting))):
                raise EmulatorFault("deadlock: threads wait at different shuffles or barriers")
        return self._register("func_retval0")

    def _advance(self, place, threads):
        """Run straight-line code from `place`, and leave the threads where it ends."""
        code = self._function.code
        lanes = slice(None) if len(threads) == len(self._is_running) else threads
        while True:
            guard, opcode, modifiers, types, operands = instruction = code[place]
            if opcode == "bra":
                taken = self._read(guard or "1", DTYPES["pred"], threads)
                taken = np.broadcast_to(taken, threads.shape)
                _join(self._ready, self._function.labels[operands[0]], threads[taken])
                return _join(self._ready, place + 1, threads[~taken])
            assert guard is None, "LLVM guards only branches"
            if opcode in ("shfl", "bar", "barrier"):
                return _join(self._waiting, place, threads)
            if opcode in ("ret", "exit"):
                self._is_running[threads] = False
                return None
            if opcode in _EFFECTS:
                _EFFECTS[opcode](self, instruction, threads)
            elif opcode == "mov" and tuple in map(type, operands):
                self._regroup(instruction, lanes)
            else:
                dtypes, function = semantics(opcode, modifiers, types)
                sources = zip(operands[1:], dtypes, strict=True)
                self._write(operands[0], lanes, function(*[self._read(*x, lanes) for x in sources]))
            place += 1
            if place in self._joins:
                return _join(self._ready, place, threads)

    def _release(self, place):
        """Let go each warp or block whose running threads have all come. Say if there was one."""
        instruction, threads = self._function.code[place], self._waiting.pop(place)
        size = WARP if instruction.opcode == "shfl" else self._wave.block_size
        running = self._is_running.reshape(-1, size).sum(1)
        is_complete = (np.bincount(threads // size, minlength=len(running)) == running)[
            threads // size
        ]
        _join(self._waiting, place, threads[~is_complete])
        if len(threads := threads[is_complete]):
            (self._shuffle if instruction.opcode == "shfl" else self._barrier)(instruction, threads)
            _join(self._ready, place + 1, threads)
        return len(threads) > 0

    def _shuffle(self, instruction, threads):
        result, offered, distance, last_lane, members = instruction.operands
        assert (instruction.modifiers, last_lane, members) == (("sync", "bfly"), "31", "-1")
        partners = threads ^ (self._read(distance, _U32, threads) % WARP)
        self._wave.has_shuffled_with_absent |= not self._is_running[partners].all()
        self._write(result, threads, self._read(offered, _U32, partners))

    def _barrier(self, instruction, threads):
        is_aligned = instruction.opcode == "bar" or "aligned" in instruction.modifiers
        if is_aligned and not self._is_running.reshape(-1, WARP)[threads // WARP].all():
            raise EmulatorFault("aligned barrier in a warp that some threads have left")
        self._wave.shared.synchronize(np.unique(self._wave.block[threads]))

    def _load(self, instruction, threads):
        wave, (results, source) = self._wave, instruction.operands
        results, dtype = _listed(results), DTYPES[instruction.types[0]]
        size = len(results) * dtype.itemsize
        if "param" in instruction.modifiers:
            name, offset = _base_and_offset(source)
            content = _bytes([self._register(name)[threads]])[:, offset : offset + size].copy()
        elif "shared" in instruction.modifiers:
            content = wave.shared.load(
                self._at(source, threads), size, wave.block[threads], threads
            )
        else:
            blocks = wave.specials["%ctaid.x"][threads]
            content = wave.memory.load(self._at(source, threads), size, blocks)
        for result, column in zip(results, content.view(dtype).T, strict=True):
            self._write(result, threads, column)

    def _store(self, instruction, threads):
        wave, (place, sources) = self._wave, instruction.operands
        columns = [self._read(x, DTYPES[instruction.types[0]], threads) for x in _listed(sources)]
        if "param" in instruction.modifiers:
            (name, offset), (column,) = _base_and_offset(place), columns
            assert offset == 0
            return self._write(name, threads, column)
        content = _bytes(np.broadcast_arrays(threads, *columns)[1:])
        if "shared" in instruction.modifiers:
            return wave.shared.store(
                self._at(place, threads), content, wave.block[threads], threads
            )
        blocks = wave.specials["%ctaid.x"][threads]
        return wave.memory.store(self._at(place, threads), content, blocks)

    def _report_failure(self, instruction, threads):
        """The one use of an atomic: all threads raise the same status word."""
        wave, (_, place, offered) = self._wave, instruction.operands
        assert (instruction.modifiers[-1], instruction.types) == ("max", ("u64",))
        address, block = np.unique(self._at(place, threads)), wave.block[:1]
        (old,) = wave.memory.load(address, 8, block).view(_U64)
        new = np.maximum(old, self._read(offered, _U64, threads).max())
        wave.memory.store(address, _bytes([new]), block)
        wave.has_failed = True

    def _call(self, instruction, threads):
        if instruction.operands[0] == "__assertfail":
            message = self._register(instruction.operands[1][0])[threads[0]]
            raise DeviceAssertion(ctypes.string_at(int(message)).decode())
        (result,), name, arguments = instruction.operands
        if function := self._wave.kernel.module.functions.get(name):
            given = [self._register(argument)[threads] for argument in arguments]
            value = _Frame(self._wave, function, given, threads).run()[threads]
        else:
            signature = libdevice_lowering.functions[name.replace(_HOST_PREFIX, "__nv_")]
            dtype = np.dtype(signature.results[0])
            function = host_math(name.removeprefix(_HOST_PREFIX), dtype, len(arguments))
            value = function(*[self._read(argument, dtype, threads) for argument in arguments])
        self._write(result, threads, value)

    def _regroup(self, instruction, lanes):
        """`mov`, from several registers to a wider one or the other way."""
        results, sources = map(_listed, instruction.operands)
        size = DTYPES[instruction.types[0]].itemsize
        part, new = (np.dtype(f"u{size // len(each)}") for each in (sources, results))
        content = _bytes(np.broadcast_arrays(*[self._read(x, part, lanes) for x in sources]))
        for result, column in zip(results, content.view(new).T, strict=True):
            self._write(result, lanes, column)

    def _at(self, operand, threads):
        base, offset = _base_and_offset(operand)
        return np.broadcast_to(self._read(base, _I64, threads) + offset, threads.shape)

    def _register(self, name):
        if (register := self._registers.get(name)) is None:
            dtype = self._function.registers.get(name.rstrip("0123456789"), _U64)
            # What no instruction has set is arbitrary.
            register = self._registers[name] = np.empty(len(self._is_running), dtype)
            register[:] = self._wave.specials.get(name, 0xA5)
        return register

    def _read(self, operand, dtype, lanes):
        """An operand as this dtype. A wider register gives its low bits."""
        if operand[0] in "-0123456789":
            return _literal(operand, dtype)
        if operand[0] == "!":
            return ~self._read(operand[1:], dtype, lanes)
        if operand in self._wave.kernel.addresses:
            return np.array([self._wave.kernel.addresses[operand]], dtype)
        bits = self._register(operand)[lanes]
        if bits.itemsize != dtype.itemsize:
            bits = bits.astype(f"u{dtype.itemsize}")
        return bits.view(dtype)

    def _write(self, name, lanes, value):
        """A signed value is extended to the register's width with its sign."""
        is_float = value.dtype.kind == "f"
        self._register(name)[lanes] = value.view(f"u{value.itemsize}") if is_float else value


_EFFECTS = {
    "ld": _Frame._load,
    "st": _Frame._store,
    "atom": _Frame._report_failure,
    "call": _Frame._call,
}


def _join(groups, place, threads):
    if len(threads):
        groups[place] = np.concatenate([groups[place], threads]) if place in groups else threads


def _listed(operand):
    return operand if isinstance(operand, tuple) else (operand,)


def _bytes(columns):
    """A row for each thread, with its entries of the columns side by side."""
    return np.stack(columns, axis=1).view(np.uint8)


@functools.cache
def _base_and_offset(operand):
    base, offset = re.fullmatch(r"\[([^+]+)(?:\+(-?\d+))?\]", operand).groups()
    return base, int(offset or 0)
