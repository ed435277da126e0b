"""The emulated GPU's memory, which checks every access.

An access is one instruction of many threads: an array of addresses, and a row of bytes for each.
"""

import ctypes

import numpy as np

READ, WRITE_ONCE, WRITE_OFTEN, _WRITTEN = 1, 2, 4, 8
_WIDEST = 16
_NOBODY, _SEVERAL = -1, -2


class EmulatorFault(AssertionError):
    """The kernel did what would be an error, or a race, on a GPU."""


def require(holds, message, addresses):
    """`holds` has an entry, or a row of them, for each address."""
    if not holds.all():
        first = np.argmin(holds.reshape(len(addresses), -1).all(1))
        raise EmulatorFault(f"{message}, at {addresses[first]:#x}")


def view(address, dtype, count):
    """The memory at an address, as an array."""
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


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


class GlobalMemory:
    """The host memory that a launch may touch. An area is `(address, shape, strides, size, may)`.

    Each byte has a shadow byte of permissions. The extents lie end to end in the shadow, each with
    its own alignment and with a forbidden gap after it.
    """

    def __init__(self, areas):
        areas = [area for area in areas if 0 not in area[1]]
        self._lows, self._highs = np.array(merged_extents(areas), np.int64).T
        firsts = self._lows - self._lows % _WIDEST
        lengths = (self._highs - firsts) // _WIDEST * _WIDEST + _WIDEST
        self._shifts = np.cumsum(lengths) - lengths - firsts
        self._shadow = np.zeros(lengths.sum(), np.uint8)
        for address, shape, strides, itemsize, may in areas:
            # Along a broadcast axis the same bytes repeat.
            shape = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
            start = self._in_shadow(np.array([address]))[0]
            marks = np.ndarray((*shape, itemsize), np.uint8, self._shadow, start, (*strides, 1))
            marks |= may
        self._base = int(firsts[0])
        self._bytes = view(self._base, np.uint8, int(firsts[-1] + lengths[-1]) - self._base)
        # Where a result replaces a parameter: the block that last read each byte.
        in_place = (self._shadow == READ | WRITE_ONCE).any()
        self._readers = np.full(len(self._shadow), _NOBODY, np.int32) if in_place else None

    def load(self, addresses, size, blocks):
        rows = self._rows(addresses, size)
        marks = self._shadow.reshape(-1, size)[rows]
        if not (marks & READ).all():
            require(marks != _WRITTEN, "element read after it was overwritten", addresses)
            require(marks & READ, "access out of bounds", addresses)
        if self._readers is not None:
            self._readers.reshape(-1, size)[rows] = blocks[:, None]
        return self._bytes.reshape(-1, size)[(addresses - self._base) // size]

    def store(self, addresses, content, blocks):
        size = content.shape[1]
        rows = self._rows(addresses, size)
        marks = self._shadow.reshape(-1, size)[rows]
        require(marks != _WRITTEN, "element written twice", addresses)
        require(marks & (WRITE_ONCE | WRITE_OFTEN), "access out of bounds", addresses)
        is_once = marks & (WRITE_ONCE | WRITE_OFTEN) == WRITE_ONCE
        in_order = np.sort(addresses[is_once[:, 0]])
        require(in_order[1:] != in_order[:-1], "element written twice", in_order[1:])
        if self._readers is not None:  # blocks run in any order
            readers = self._readers.reshape(-1, size)[rows]
            is_own = (readers == _NOBODY) | (readers == blocks[:, None]) | ~is_once
            require(is_own, "element may be read after it was overwritten", addresses)
        self._shadow.reshape(-1, size)[rows] = np.where(is_once, _WRITTEN, marks | READ)
        self._bytes.reshape(-1, size)[(addresses - self._base) // size] = content

    def check_written(self):
        if left := np.count_nonzero(self._shadow & WRITE_ONCE):
            raise EmulatorFault(f"{left} bytes of the results were never written")

    def _in_shadow(self, addresses):
        extent = np.searchsorted(self._lows, addresses, "right") - 1
        require(
            (extent >= 0) & (addresses < self._highs[extent]), "access out of bounds", addresses
        )
        return addresses + self._shifts[extent]

    def _rows(self, addresses, size):
        require(addresses % size == 0, "misaligned access", addresses)
        return self._in_shadow(addresses) // size


class SharedMemory:
    """Each block's shared memory. Threads that touch one byte need a barrier, unless both read."""

    def __init__(self, blocks, size):
        self._size, shape = size, (blocks, size + -size % _WIDEST)
        self._bytes, self._is_set = np.full(shape, 0xA5, np.uint8), np.zeros(shape, bool)
        self._writers, self._readers = np.full((2, *shape), _NOBODY, np.int32)
        self.has_read_unset = False

    def load(self, addresses, size, blocks, threads):
        at, threads = self._places(addresses, size, blocks), threads[:, None]
        self._require_own(self._writers[at], threads, addresses)
        earlier = self._readers[at]
        self._readers[at] = threads
        is_alone = (self._readers[at] == threads) & ((earlier == _NOBODY) | (earlier == threads))
        self._readers[tuple(np.broadcast_to(x, is_alone.shape)[~is_alone] for x in at)] = _SEVERAL
        self.has_read_unset |= not self._is_set[at].all()
        return self._bytes[at]

    def store(self, addresses, content, blocks, threads):
        at, threads = self._places(addresses, content.shape[1], blocks), threads[:, None]
        for earlier in (self._writers, self._readers):
            self._require_own(earlier[at], threads, addresses)
        self._bytes[at], self._is_set[at], self._writers[at] = content, True, threads
        self._require_own(self._writers[at], threads, addresses)

    def synchronize(self, blocks):
        self._writers[blocks] = self._readers[blocks] = _NOBODY

    def _places(self, addresses, size, blocks):
        require(addresses % size == 0, "misaligned access to shared memory", addresses)
        is_inside = (addresses >= 0) & (addresses + size <= self._size)
        require(is_inside, "access out of bounds of shared memory", addresses)
        return blocks[:, None], addresses[:, None] + np.arange(size)

    def _require_own(self, others, threads, addresses):
        require((others == _NOBODY) | (others == threads), "race in shared memory", addresses)
