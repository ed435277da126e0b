"""A stand-in for the part of CuPy 14 that irloom uses, whose two GPUs are the emulator.

    with fake_cupy.installed() as cupy:
        f(cupy.asarray(x)).get()

It is strict where a GPU would fail or misbehave silently: a function runs only on the device that
loaded it, on a stream of that device, with arguments of the sizes that its PTX declares, and may
touch only live memory of that device. While a stream is being captured nothing may wait for it, and
a graph cannot be replayed once one of its modules has been unloaded. `cupy.launches` lists each
launch's device and stream, `cupy.waits` the stream of each wait, and `cupy.contexts` the devices
that have been selected, which since CUDA 12 creates a context.
"""

import contextlib
import sys
import types
import weakref
from unittest import mock

import numpy as np

from cuda_machine import PtxKernel, without_libdevice
from cuda_memory import READ, WRITE_OFTEN, view
from gpu_vectorize._targets.cuda import cuda_target, target

_ALIGNMENT = 256


class _State:
    def __init__(self):
        self.device = 0
        self.streams = {0: Stream.null, 1: Stream.null}
        self.entered = {0: [Stream.null], 1: [Stream.null]}  # by `with`
        self.captures = {}
        self.memory = weakref.WeakSet()
        self.launches, self.waits, self.contexts = [], [], set()

    def select(self, device):
        self.device = device
        self.contexts.add(device)


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = _state.device if device is None else int(device)
        self.attributes = {"MultiProcessorCount": 1}
        self._before = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __enter__(self):
        self._before.append(_state.device)
        _state.select(self.id)
        return self

    def __exit__(self, *_):
        _state.select(self._before.pop())

    def synchronize(self):
        pass


@contextlib.contextmanager
def torch_device(index):
    """`torch.cuda.device`, which does not go back to a device that has no context."""
    before = _state.device
    _state.select(index)
    yield
    if before in _state.contexts:
        _state.select(before)


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.device_id = id(self), _state.device

    @classmethod
    def from_external(cls, other):
        stream = cls.__new__(cls)
        (version, stream.ptr), stream.device_id = other.__cuda_stream__(), -1
        assert version == 0
        return stream

    def use(self):
        assert self.device_id in (-1, _state.device)
        _state.streams[_state.device] = self
        return self

    def __enter__(self):
        _state.entered[_state.device].append(self)
        return self.use()

    def __exit__(self, *_):
        """As in CuPy, this goes back to the enclosing `with`, and forgets any `use`."""
        _state.entered[_state.device].pop()
        _state.entered[_state.device][-1].use()

    def synchronize(self):
        _wait(self.ptr)

    def begin_capture(self):
        _state.captures[self.ptr] = []

    def end_capture(self):
        work = _state.captures.pop(self.ptr)
        return types.SimpleNamespace(launch=lambda: [run() for run in work])


def _wait(stream):
    assert stream not in _state.captures, "a wait for a stream that is being captured"
    _state.waits.append(stream)


Stream.null = Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, 0)))


def get_current_stream():
    return _state.streams[_state.device]


class Memory:
    def __init__(self, size):
        raw = np.full(size + _ALIGNMENT, 0xA5, np.uint8)
        self.bytes = raw[-raw.ctypes.data % _ALIGNMENT :][:size]
        self.device, self.ptr = Device(), self.bytes.ctypes.data
        _state.memory.add(self)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.offset, self.device_id = mem, offset, mem.device.id
        self.ptr = mem.bytes.ctypes.data + offset


def alloc(size):
    return MemoryPointer(Memory(size), 0)


def _view_method(name):
    return lambda self, *args: self._view(getattr(self._host, name)(*args))


class ndarray:
    """Like CuPy's, it is not a NumPy array and refuses to become one implicitly."""

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        self.data = memptr or alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        self._host = np.ndarray(shape, dtype, self.data.mem.bytes, self.data.offset, strides)
        self.device = self.data.mem.device
        for name in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes"):
            setattr(self, name, getattr(self._host, name))

    def _view(self, host):
        offset = host.ctypes.data - self.data.mem.bytes.ctypes.data if host.size else 0
        return ndarray(host.shape, host.dtype, MemoryPointer(self.data.mem, offset), host.strides)

    reshape, transpose, view = map(_view_method, ("reshape", "transpose", "view"))
    T = property(transpose)

    @property
    def __cuda_array_interface__(self):
        return {**self._host.__array_interface__, "stream": get_current_stream().ptr or 1}

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __len__(self):
        return len(self._host)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return self._view(self._host[index if ... in index else (*index, ...)])

    def __setitem__(self, index, value):
        assert self.device == Device()
        self._host[index] = value._host if isinstance(value, ndarray) else value

    def get(self):
        return self._host.copy()

    def set(self, host):
        self._host[...] = host

    def copy(self, order="C"):
        with self.device:
            return asarray(self._host.copy(order))

    def astype(self, dtype):
        return asarray(self._host.astype(dtype))


def asarray(value, dtype=None):
    if isinstance(value, ndarray):
        return value
    host = np.array(value, dtype)
    array = ndarray(host.shape, host.dtype, alloc(host.nbytes), host.strides)
    array.set(host)
    return array


class Module:
    def load(self, ptx):
        assert isinstance(ptx, bytes)
        self.ptx, self.device = ptx.decode(), _state.device

    def get_function(self, name):
        return Function(self, name)


class Function:
    def __init__(self, module, name):
        self._module, self._kernel = module, PtxKernel(module.ptx, name)

    def __call__(self, grid, block, args, *, stream):
        device, kernel, module = self._module.device, self._kernel, weakref.ref(self._module)
        assert type(grid) is type(block) is tuple
        assert _state.device == device and stream.device_id in (-1, device)

        def run():
            assert module() is not None, "a graph launches a module that has been unloaded"
            own = [each for each in _state.memory if each.device.id == device]
            areas = [(x.ptr, x.bytes.shape, (1,), 1, READ | WRITE_OFTEN) for x in own]
            kernel.run(*grid, *block, args, areas)
            _state.launches.append((device, stream.ptr))

        _state.captures[stream.ptr].append(run) if stream.ptr in _state.captures else run()


def _memcpy(target, source, size, kind, stream):
    view(target, np.uint8, size)[:] = view(source, np.uint8, size)


def _module(name, **contents):
    module = types.ModuleType(name)
    vars(module).update(contents)
    return module


def _cupy():
    runtime = _module(
        "cupy.cuda.runtime",
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda index: {"name": b"Emulator", "major": 9, "minor": 0},
        driverGetVersion=lambda: 13000,
        getDevice=lambda: _state.device,
        memsetAsync=lambda address, byte, size, stream: view(address, np.uint8, size).fill(byte),
        memcpyAsync=_memcpy,
        memcpyDeviceToHost=2,
        streamIsCapturing=lambda stream: stream in _state.captures,
        streamSynchronize=_wait,
    )
    members = (Device, Stream, Module, Memory, MemoryPointer, alloc, get_current_stream)
    nvrtc = _module("cupy.cuda.nvrtc", getVersion=lambda: (13, 0))
    return _module(
        "cupy",
        __version__="14.2.0",
        cuda=_module(
            "cupy.cuda", runtime=runtime, nvrtc=nvrtc, **{each.__name__: each for each in members}
        ),
        ndarray=ndarray,
        empty=ndarray,
        zeros=lambda shape, dtype=float: asarray(np.zeros(shape, dtype)),
        asarray=asarray,
        asnumpy=ndarray.get,
        launches=_state.launches,
        waits=_state.waits,
        contexts=_state.contexts,
    )


_state = None


@contextlib.contextmanager
def installed():
    """Make `import cupy` give the stand-in for a while."""
    global _state
    _state, emit, real = _State(), target.emit, sys.modules.get("cupy")

    cuda_target.cache_clear()
    sys.modules["cupy"] = _cupy()
    try:
        with mock.patch.object(target, "emit", lambda *given: without_libdevice(emit(*given))):
            yield sys.modules["cupy"]
    finally:
        cuda_target.cache_clear()
        del sys.modules["cupy"]
        if real is not None:
            sys.modules["cupy"] = real


@contextlib.contextmanager
def idle(array):
    """Launch nothing, and let every new array be on this one's memory, to time the caller alone."""
    with (
        mock.patch.object(Function, "__call__", lambda self, grid, block, args, stream: None),
        mock.patch.object(ndarray, "__init__", lambda self, shape, dtype, memptr, strides: None),
        mock.patch.object(ndarray, "data", array.data, create=True),
    ):
        yield
