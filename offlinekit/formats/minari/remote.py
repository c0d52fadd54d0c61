"""Minari's server, reached through Minari itself.

Minari prints, takes its folder from the environment, and trusts a half-finished download. So it
runs in a process of its own, with a temporary root from which only a whole dataset is moved.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from offlinekit.core.errors import DataError
from offlinekit.core.feedback import log, progress
from offlinekit.formats.minari import layout
from offlinekit.storage.atomic import atomic_folder

_INSTALL = 'Install it with: pip install "minari[hf]"'
_POLL_SECONDS = 0.2
# Prints one last line of JSON: the result, or else why there is none.
_PROGRAM = """
import json, os, sys, threading

def follow_parent():
    os.read(0, 1)
    os._exit(1)

threading.Thread(target=follow_parent, daemon=True).start()
try:
    import minari
    reply = {"result": list(getattr(minari, sys.argv[1])(*sys.argv[2:]) or ())}
except Exception as error:
    reply = {"error": str(error) or type(error).__name__}
print("\\n" + json.dumps(reply))
"""


def remote_ids() -> list[str]:
    _require_minari()
    return [id for id in _call(["list_remote_datasets"], {}) if layout.DATASET_ID.fullmatch(id)]


def download(dataset_id: str) -> None:
    """Put a dataset under Minari's root. An earlier copy is replaced once the new one is whole."""
    _require_minari()
    root = layout.root_folder()
    namespaces = Path(dataset_id).parents[:-1]
    log.info(f"{dataset_id}: asking Minari to download it to {root / dataset_id}.")
    try:
        with atomic_folder(root / dataset_id, (), "a Minari dataset", _has_data) as folder:
            fetched = folder / ".root"
            _fetch(dataset_id, fetched)
            for entry in (fetched / dataset_id).iterdir():
                entry.rename(folder / entry.name)
            for file in (namespace / layout.NAMESPACE_FILE for namespace in namespaces):
                if (fetched / file).exists() and not (root / file).exists():
                    shutil.copyfile(fetched / file, root / file)
            shutil.rmtree(fetched)
    finally:
        for namespace in namespaces:
            with suppress(OSError):  # Only one that a failed download left empty.
                (root / namespace).rmdir()


def _has_data(folder: Path) -> bool:
    return (folder / "data").is_dir()


def _fetch(dataset_id: str, root: Path) -> None:
    shown = 0

    def show() -> None:
        nonlocal shown
        with suppress(OSError):  # Files are renamed as they are finished.
            size = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
            advance(max(0, size - shown))
            shown = max(shown, size)

    with progress("Downloading", None, "B") as advance:
        _call(["download_dataset", dataset_id], {"MINARI_DATASETS_PATH": str(root)}, show)
    if layout.data_folder(root / dataset_id) is None:
        raise DataError("Minari fetched no data for it. Check the id: `offlinekit list --remote`.")


def _require_minari() -> None:
    if find_spec("minari") is None:
        raise DataError(f"that needs minari. {_INSTALL}")


def _call(
    arguments: list[str], environment: dict[str, str], meanwhile: Callable[[], None] = lambda: None
) -> list[str]:
    """Call a function of Minari's, and return its result as a list."""
    import subprocess
    import tempfile

    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, *arguments],
            stdin=subprocess.PIPE,  # It closes when this process ends, however that happens.
            stdout=output,
            stderr=subprocess.DEVNULL,
            env=os.environ | environment,
        ) as process,
    ):
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            meanwhile()
        if process.returncode:
            raise DataError(f"Minari stopped with status {process.returncode}. Try again.")
        output.seek(0)
        reply: dict[str, Any] = json.loads(output.read().splitlines()[-1])
    if "error" in reply:
        raise DataError(
            f'Minari says "{" ".join(reply["error"].split())[:300]}" '
            "Check the connection, and the id with `offlinekit list --remote`."
        )
    return list(reply["result"])
