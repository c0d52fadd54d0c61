"""Ends the process at once on Ctrl-C or a kill, leaving no partial output.

An exception would have to unwind through threads and HDF5 calls, which is slow and can be noisy.
"""

import os
import signal
import sys
from types import FrameType


def exit_cleanly_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Leave alone what the caller ignores on purpose, as nohup does.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit)


def _exit(number: int, frame: FrameType | None) -> None:
    try:
        # If it is not loaded yet, nothing has been written.
        if discard := getattr(
            sys.modules.get("offlinekit.storage.atomic"), "discard_unfinished", None
        ):
            discard()
        if number == signal.SIGINT:
            os.write(2, b"\nInterrupted.\n")
    finally:
        # Dying of the signal itself tells make and shell loops to stop too.
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        os._exit(128 + number)
