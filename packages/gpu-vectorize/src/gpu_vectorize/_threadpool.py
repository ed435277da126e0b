"""Our threads as threadpoolctl sees them. They are known to it before the CPU target is loaded."""

import numpy  # noqa: F401
import threadpoolctl


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """threadpoolctl finds a pool by its shared library. Ours has none, so it goes by NumPy's."""

    user_api = internal_api = "gpu_vectorize"
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        from gpu_vectorize._targets.cpu import get_num_threads

        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        from gpu_vectorize._targets.cpu import set_num_threads
        from gpu_vectorize._targets.cpu.native.grid import MOST_THREADS

        set_num_threads(min(max(num_threads, 1), MOST_THREADS))

    def get_version(self) -> None:
        return None


def register_with_threadpoolctl() -> None:
    threadpoolctl.register(_Controller)
