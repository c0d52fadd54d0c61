"""Instructions, which DROID keeps in one JSON file for all episodes."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, counted, listing, log
from offlinekit.base.types import TEXT, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.paths import natural_key
from offlinekit.storage.inputs import InputFile, read_json

_MOST_LISTED = 20


def read_annotations(path: PathLike) -> dict[str, list[str]]:
    """Return the instructions of each uuid."""
    stored = read_json(path)
    found = {u: _instructions(e) for u, e in stored.items()} if isinstance(stored, dict) else {}
    if not any(found.values()):
        raise DataError(
            f"{os.fspath(path)}: there are no instructions in it. It should look like "
            '{"<uuid>": {"language_instruction1": "Open the drawer"}}.'
        )
    return found


def _instructions(entry: Any) -> list[str]:
    if isinstance(entry, dict):
        keys = sorted(entry, key=natural_key)
        entry = [entry[key] for key in keys if key.startswith("language_instruction")]
    texts = entry if isinstance(entry, list) else [entry]
    return [as_text(text) for text in texts if isinstance(text, str) and text.strip()]


def with_language(
    dataset: Dataset, annotations: Mapping[str, list[str]], path: PathLike
) -> Dataset:
    """Add `language`, and `attrs/language2` and so on."""
    uuids = dataset.columns.get("attrs/uuid", np.full(dataset.episodes, ""))
    found = [annotations.get(uuid, []) if uuid else [] for uuid in uuids.tolist()]
    counts = np.array([len(texts) for texts in found])
    columns, missing = dict(dataset.columns), dict(dataset.missing)
    for n in range(max(1, counts.max())):
        name = f"attrs/language{n + 1}" if n else "language"
        columns[name] = np.array([texts[n] if n < len(texts) else "" for texts in found], TEXT)
        if (counts <= n).any():
            missing[name] = counts <= n
    if gaps := dataset.columns["name"][counts == 0].tolist():
        log.warning(
            f"{os.fspath(path)} has no instruction for {counted(len(gaps), 'episode')}, marked in "
            f"episodes/missing/language: {listing(gaps, _MOST_LISTED)}.",
            extra={"at_end": True},
        )
    inputs = (*dataset.inputs, InputFile(path))
    return replace(dataset, columns=columns, missing=missing, inputs=inputs)
