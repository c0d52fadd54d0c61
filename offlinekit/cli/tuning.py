"""Settings of the whole process, which only the command line may make."""

import gc
import os
import sys

# glibc's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX.
_TRIM, _MMAP, _ARENAS = -1, -3, -8


def tune_process() -> None:
    """Call this before NumPy is imported."""
    # Nothing here multiplies large matrices, and BLAS's idle threads slow NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make many objects that live to the end; searching them for cycles is wasted time.
    gc.set_threshold(20_000)
    if sys.platform == "linux":
        import ctypes

        # Reuse the memory of one block for the next, rather than fault in fresh pages each time.
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_TRIM, 64 << 20)
            mallopt(_MMAP, 16 << 20)
            # With a heap per thread, each keeps its own peak, and memory creeps up.
            mallopt(_ARENAS, 1)
