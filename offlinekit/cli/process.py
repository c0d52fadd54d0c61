"""Settings of the whole process, which only the command line may make."""

import gc
import os
import signal
import sys
from types import FrameType

# glibc's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX.
_TRIM, _MMAP, _ARENAS = -1, -3, -8


def tune_process() -> None:
    """Call this before NumPy is imported."""
    # Nothing here multiplies large matrices, and BLAS's idle threads slow NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make many objects that live to the end; searching them for cycles is wasted time.
    gc.disable()
    gc.set_threshold(20_000)
    if sys.platform == "linux":
        import ctypes

        # Reuse the memory of one block for the next, rather than fault in fresh pages each time.
        mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
        if mallopt:
            mallopt(_TRIM, 64 << 20)
            mallopt(_MMAP, 16 << 20)
            # With a heap per thread, each keeps its own peak, and memory creeps up.
            mallopt(_ARENAS, 1)


def after_imports() -> None:
    """Let the search for cycles begin, if `tune_process` put it off."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


def exit_cleanly_on_signals() -> None:
    """End at once on Ctrl-C or a kill, leaving no partial output.

    An exception would have to unwind through threads and HDF5 calls, which is slow and noisy.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Leave alone what the caller ignores on purpose, as nohup does.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit)


def _exit(number: int, frame: FrameType | None) -> None:
    try:
        # It is not imported here, for a quick start. Until it is loaded, it has made no file.
        temporary = sys.modules.get("offlinekit.storage.temporary")
        if temporary and hasattr(temporary, "discard_all"):
            temporary.discard_all()
        if number == signal.SIGINT:
            os.write(2, b"\nInterrupted.\n")
    finally:
        # Dying of the signal itself tells make and shell loops to stop too.
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        os._exit(128 + number)
