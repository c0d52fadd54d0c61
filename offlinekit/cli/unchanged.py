"""`--if-changed`: do nothing if a command has run before, and nothing has changed since.

Outputs hold no time or folder, so the times are noted in the cache. Without its note a command
runs, and an output that comes out the same is left as it is.
"""

import json
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from offlinekit.base.messages import log
from offlinekit.base.version import __version__
from offlinekit.formats.provenance import stamp, watch_all, watching
from offlinekit.storage import outputs
from offlinekit.storage.inputs import digest_of_lines
from offlinekit.storage.remote.copies import cache_folder


def run_if_changed(
    work: Callable[[], None], command: str, typed: Mapping[str, Any], output: str
) -> bool:
    """Do a command's work unless it is up to date. Returns whether it was done.

    Args:
        typed: Its inputs and the options that decide its result.
    """
    note = cache_folder() / "made" / f"{digest_of_lines([os.path.realpath(output), command])}.json"
    call = digest_of_lines([__version__, os.getcwd(), json.dumps(typed, sort_keys=True)])
    if _is_up_to_date(note, call):
        log.info(f"{output} is up to date.")
        return False
    with watching() as read, outputs.together() as batch:
        batch.keeps_unchanged = True
        work()
        watch_all(_own_modules())
        written = [os.fspath(each.place) for each in batch.ready]
    # Shards that are resumed are written where they lie.
    if any("resume" in group for group in typed.values() if isinstance(group, dict)):
        written.append(output)
    stamps = read | {path: stamp(path) for path in written}
    # With no note, the next run does the work again.
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with outputs.working_file(note) as path:
            path.write_text(json.dumps({"call": call, "stamps": stamps}))
    return True


def _is_up_to_date(note: Path, call: str) -> bool:
    try:
        noted = json.loads(note.read_text())
    except (OSError, ValueError):
        return False
    if noted["call"] != call:
        return False
    return all(stamp(source) == earlier for source, earlier in noted["stamps"].items())


def _own_modules() -> Iterator[str]:
    """Yield the files of the code that ran and is no installed library: it is being edited."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if isinstance(file, str) and not file.startswith(installed):
            yield file
