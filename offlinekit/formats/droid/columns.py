"""An episode's columns, from its trajectory's attributes and its metadata file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offlinekit.core import paths
from offlinekit.core.errors import DataError
from offlinekit.core.types import Array
from offlinekit.formats.droid.survey import Recording
from offlinekit.storage.files import read_json

# The collector, who is a real person; and copies of the controller's last row.
_LEFT_OUT = ("user", "user_id", "failure", "controller_on", "movement_enabled")
_FROM_METADATA = ("uuid", "lab", "timestamp", "building", "scene_id", "success", "current_task")


def columns_of(recording: Recording, attrs: Mapping[str, Array]) -> dict[str, Any]:
    values = {
        **(_metadata(recording.metadata) if recording.metadata else {}),
        **{name: _single(value) for name, value in attrs.items() if name not in _LEFT_OUT},
        **{f"{role}_serial": serial for serial, role in recording.roles.items()},
    }
    columns: dict[str, Any] = {}
    success = values.pop("success", None)
    if success in (True, False):
        columns["success"] = bool(success)
    elif outcome := _outcome(recording.trajectory):
        columns["success"] = outcome == "success"
    if "current_task" in values:
        columns["task"] = str(values.pop("current_task"))
    if "version_number" in values:
        values["version_number"] = str(values["version_number"])
    return columns | {f"attrs/{paths.escape(name)}": value for name, value in values.items()}


def _single(value: Array) -> Any:
    # Lists, such as those of tasks, differ in length and even in type from episode to episode.
    return json.dumps(value.tolist(), ensure_ascii=False) if value.ndim else value.item()


def _metadata(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    if not isinstance(stored, dict):
        raise DataError(f"{path}: this is not a JSON object. Correct it, or remove it.")
    known = {n: stored[n] for n in _FROM_METADATA if isinstance(stored.get(n), str | int | float)}
    return {"uuid": path.stem[len("metadata_") :], **known}


def _outcome(trajectory: Path) -> str | None:
    """Where an aborted recording has no attribute, its place says: <outcome>/<date>/<time>/."""
    folders = (folder.name.lower() for folder in trajectory.absolute().parents[1:3])
    return next((name for name in folders if name in ("success", "failure")), None)
