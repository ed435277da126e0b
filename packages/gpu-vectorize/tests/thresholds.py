"""Moving the thresholds between the compiler's strategies, so that small tensors take each."""

import contextlib
from unittest import mock

from gpu_vectorize._targets.cpu.gemm import attention, tiles
from gpu_vectorize._targets.cpu.lowering import convolution, matmul, nodes, winograd
from gpu_vectorize._targets.cpu.native import grid
from gpu_vectorize._targets.cpu.tiling import element_tiling
from gpu_vectorize._tensor.library.layers import pooling
from gpu_vectorize._tensor.passes import splitting
from gpu_vectorize._tensor.schedule import fusion, inlining

SETTINGS = {
    "usual": {},
    # What large tensors take: chunks, several tiles and threads, narrow vectors, Winograd.
    "large": {
        splitting: {
            "_ROW_CHUNK": 8,
            "_GPU_ROW_CHUNK": 4,
            "_COLUMN_CHUNK": 2,
            "_ENOUGH_COLUMNS": 16,
        },
        element_tiling: {"_FEW_ELEMENTS": 64, "_NARROW_WORK": 0, "_BUFFERED_ELEMENTS": 256},
        grid: {"_SMALL_TILE": 2000, "WORK_PER_THREAD": 1000},
        tiles: {"_CACHED": 64},
        attention: {"_SCORES_PER_TILE": 64},
        winograd: {"_FEWEST_CHANNELS": 1, "_FEWEST_PIXELS": 1},
        nodes: {"_FEWEST_TILE_ROWS": 1},
    },
    # What long programs and wide windows take: loops for unrolled code, and more stored tensors.
    "long": {
        pooling: {"_MOST_UNROLLED": 1, "_MOST_UNROLLED_TAPS": 0},
        convolution: {"FEW_ROWS": 1},
        matmul: {"FEW_ROWS": 1},
        inlining: {"MOST_ELEMENTS": 4, "_MOST_PIECES": 2},
        fusion: {"MOST_ELEMENTS": 8, "_MOST_STORES": 2},
    },
}


@contextlib.contextmanager
def thresholds(name):
    with contextlib.ExitStack() as stack:
        for module, values in SETTINGS[name].items():
            stack.enter_context(mock.patch.multiple(module, **values))
        yield
