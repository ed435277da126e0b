"""Deciding how many threads share a row, and how much of it each holds at once.

A load takes hundreds of cycles, so a thread should issue several before it uses one, and there
should be enough threads to fill the GPU. For float32, in packs of 4:

    rows x length    group    batch    resident
    100,000 x 16         4        1    yes
    100,000 x 768       64        3    yes
    8 x 768            256        1    yes         few rows, so more threads to each
    100 x 50,000       512        4    no          each sweep reads the row again
"""

from __future__ import annotations

from typing import NamedTuple

from gpu_vectorize._ir import Kernel

WARP = 32
BLOCK = 256

_LARGEST_BLOCK = 512  # which still leaves each thread 128 registers
_ENOUGH_THREADS = 1 << 16  # to keep a large GPU's memory busy
_SECTOR = 8  # threads that read side by side, to use all 32 bytes of a memory transaction
_PACKS_PER_THREAD = 4
# A batch takes registers for each pack and each element, and repeats the kernel's code.
_MOST_PACKS, _MOST_SCANNED_PACKS = 8, 2
_RESIDENT_ELEMENTS, _LOOPED_ELEMENTS = 32, 16
_BATCH_COST = 4096


class Sharing(NamedTuple):
    """A row goes to a `group` of threads whose numbers are `spacing` apart. Both are powers of two.

    Along a contiguous row they are neighbours: part of a warp, or a whole block. Down a column they
    are spread over the block, so that neighbouring threads read neighbouring columns. Each loads a
    `batch` of packs at a time, and the row `is_resident` if one batch covers it.
    """

    group: int
    spacing: int
    batch: int
    is_resident: bool

    @property
    def block(self) -> int:
        """A block's threads. A barrier is for them all, so a row of many warps has its own."""
        reach = self.group * self.spacing
        return reach if reach > WARP else BLOCK


UNSHARED = Sharing(1, 1, 1, False)


def share_rows(kernel: Kernel, rows: int, packs: int, lanes: int, *, are_columns: bool) -> Sharing:
    """For rows of so many `packs` of `lanes` elements."""
    most = _MOST_SCANNED_PACKS if any(op.opcode == "scan" for op in kernel.ops) else _MOST_PACKS
    most = max(1, min(most, min(_RESIDENT_ELEMENTS, _BATCH_COST // kernel.cost) // lanes))
    if are_columns:
        # One thread if there are enough columns, since a group costs barriers.
        side_by_side = min(_power_of_two(rows), _SECTOR)
        wanted = max(1, min(_ENOUGH_THREADS // rows, packs // _MOST_PACKS))
        group = min(_power_of_two(wanted), _LARGEST_BLOCK // side_by_side)
        spacing = max(BLOCK // group, side_by_side)
    else:
        to_fill_the_gpu = min(max(_ENOUGH_THREADS // rows, _SECTOR), packs, BLOCK)
        wanted = max(to_fill_the_gpu, -(-packs // min(_PACKS_PER_THREAD, most)))
        group, spacing = min(_power_of_two(wanted), _LARGEST_BLOCK), 1
    if (whole := _two_bits(-(-packs // group))) <= most:
        return Sharing(group, spacing, whole, True)
    return Sharing(group, spacing, min(_LOOPED_ELEMENTS // lanes, most), False)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _two_bits(least: int) -> int:
    """Round up to two significant bits, so that rows of about one length share their code."""
    unit = 1 << max(least.bit_length() - 2, 0)
    return -(-least // unit) * unit
