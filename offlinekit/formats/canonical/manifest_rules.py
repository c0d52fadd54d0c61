"""What a stored manifest must satisfy to describe its file."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from offlinekit.base.types import Json
from offlinekit.edits.log import misfits, parse_transform
from offlinekit.fields import spaces
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import Meaning
from offlinekit.formats.canonical.groups import FieldGroup


def manifest_faults(
    manifest: Json, forms: Mapping[str, Field | FieldGroup]
) -> Iterator[tuple[str, str]]:
    """Yield what is at fault and how, such as ("manifest", "holds NaN")."""
    try:
        json.dumps(manifest, allow_nan=False)
    except ValueError:
        yield "manifest", "holds NaN or Infinity, which strict JSON does not have"
    for entry in manifest["fields"]:
        form = forms.get(entry["path"])
        if form is None:
            continue
        if cause := replace(Meaning.from_json(entry), kind=entry["kind"]).misfit(
            form.shape[1:], form.dtype
        ):
            yield entry["path"], f"does not fit the manifest: it {cause}"
    for path, space in manifest["spaces"].items():
        try:
            if space["type"] != "Text":
                spaces.bounds(space, forms[path].shape[1:])
        except (KeyError, TypeError, ValueError):
            yield "manifest", f"has a space for {path} that fits no such field"
    steps = [parse_transform(stored) for stored in manifest["transforms"]]
    for number in misfits(steps, {path: form.shape[1:] for path, form in forms.items()}):
        yield "manifest", f"has a transform, number {number}, that does not fit the file"
    if not _is_history(manifest["history"]):
        yield "manifest", "has a history entry with no stage or no options"


def _is_history(entries: Any) -> bool:
    return isinstance(entries, list) and all(
        isinstance(entry, dict)
        and isinstance(entry.get("stage"), str)
        and isinstance(entry.get("options"), dict)
        and all(map(_is_history, entry.get("inputs", ())))
        for entry in entries
    )
