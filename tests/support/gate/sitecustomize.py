"""The gate of `processes.shards_held_up`. Python imports this at start-up, from PYTHONPATH."""

import os
import sys
import time
from pathlib import Path

SHARDS_LET_THROUGH = 3


def wait_at_the_gate(event, arguments):
    """A shard has been written under its temporary name, and is about to get its own."""
    if event != "os.rename":
        return
    shard = Path(os.fsdecode(arguments[1]))
    workspace = shard.parent
    gate = workspace.parent / "gate"
    is_shard = (workspace.suffix, shard.suffix) == (".unfinished", ".hdf5")
    if is_shard and gate.exists() and len(list(workspace.glob("*.json"))) >= SHARDS_LET_THROUGH:
        (workspace.parent / f"waiting-{os.getpid()}").touch()
        while gate.exists():
            time.sleep(0.005)


sys.addaudithook(wait_at_the_gate)
