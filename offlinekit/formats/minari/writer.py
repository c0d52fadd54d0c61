"""Writes a Minari dataset in HDF5 storage, and says what Minari has no place for."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, counted, listing
from offlinekit.core.feedback import log
from offlinekit.core.fields import ArrayField, Field
from offlinekit.core.types import TEXT, Array, Json, PathLike
from offlinekit.formats import exporting
from offlinekit.formats.minari import layout
from offlinekit.formats.minari.description import SPACE_KEYS, carried_values
from offlinekit.formats.minari.groups import Attribute, Member, write_episodes
from offlinekit.formats.minari.spaces import nested_space
from offlinekit.storage.atomic import atomic_folder
from offlinekit.storage.hdf5.writer import hdf5_output

_ID_FORM = "[namespace/]name-v0, in letters, digits, - and _"


def write(dataset: Dataset, target: PathLike, compression: str, dataset_id: str | None) -> None:
    dataset_id = _dataset_id(target, dataset_id)
    absent = [group for group in ("actions", "rewards") if not dataset.paths(group)]
    fields = _fields(dataset, absent)
    members = {_stored_name(path): _member(dataset, path, field) for path, field in fields.items()}
    padded = {p: ~dataset.has_final([p]) for p in paths.under(fields, "observations")}
    attributes, lost_columns = _attributes(dataset)
    values, lost_metadata = carried_values(dataset)

    with atomic_folder(target, dataset.inputs, "a Minari dataset", layout.is_replaceable) as folder:
        main_file = folder / "data" / layout.MAIN_FILE
        main_file.parent.mkdir()
        with hdf5_output(main_file, compression) as out:
            write_episodes(out, dataset.offsets, members, attributes, padded, compression)
        values |= _own_values(dataset, fields, main_file) | {"dataset_id": dataset_id}
        values |= {layout.ABSENT: absent} if absent else {}
        main_file.with_name(layout.METADATA_FILE).write_text(json.dumps(values, sort_keys=True))

    _report(dataset, absent, int(np.any(list(padded.values()), axis=0).sum()))
    exporting.report_lost(
        "minari",
        {
            "the episode columns": lost_columns,
            "the masks": [*dataset.episode_masks, *dataset.step_masks],
            "the last value of": paths.under(dataset.finals, "actions"),
            "the metadata": lost_metadata,
        },
    )


def _dataset_id(target: PathLike, given: str | None) -> str:
    """Under Minari's root a dataset's id is its path. Elsewhere it comes from the folder's name."""
    if given is not None and not layout.DATASET_ID.fullmatch(given):
        raise UsageError(f"--dataset-id cannot be {given!r}. Give it the form {_ID_FORM}.")
    place = Path(os.path.abspath(target))
    place, root = place.parent.resolve() / place.name, layout.root_folder().resolve()
    if place.is_relative_to(root):
        by_path = place.relative_to(root).as_posix()
        if not layout.DATASET_ID.fullmatch(by_path):
            raise UsageError(
                f"{target}: under Minari's root the path is the id, and {by_path!r} is not one. "
                f"Give it the form {_ID_FORM}."
            )
        if given not in (None, by_path):
            log.warning(f"Minari will not list {target}: its id is {given}, not {by_path}.")
        return given or by_path
    name = re.sub(r"[^-\w]", "_", place.name)
    return given or (name if layout.DATASET_ID.fullmatch(name) else f"{name}-v0")


def _fields(dataset: Dataset, absent: list[str]) -> dict[str, Field]:
    """Return every array that Minari needs or can hold, by our path."""
    fields = {**dataset.fields, "timeouts": exporting.closing_timeouts(dataset)}
    for path, field in fields.items():
        if paths.root_of(path) in SPACE_KEYS and field.dtype == TEXT and field.row_shape:
            raise DataError(
                f"{dataset.name}: {path} has several texts per step, and Minari has no space for "
                f"that. Leave it out with --drop {path}."
            )
    if "actions" in absent:
        fields["actions"] = ArrayField(np.empty((dataset.steps, 0), np.float32))
    if "rewards" in absent:
        fields["rewards"] = ArrayField(np.broadcast_to(np.nan, dataset.steps))
    names = Counter(map(_stored_name, fields))
    if name := paths.clash(names) or next((n for n in names if names[n] > 1), None):
        raise DataError(
            f"{dataset.name}: two fields would both become {name} in Minari. "
            f"Leave one out with --drop {name}."
        )
    return fields


def _stored_name(path: str) -> str:
    """Minari's `infos` is a group, and the only place for the fields that stages make."""
    root = paths.root_of(path)
    if root not in layout.MEMBERS or path == "infos":
        return f"infos/{path}"
    return layout.MEMBERS[root] + path.removeprefix(root)


def _member(dataset: Dataset, path: str, field: Field) -> Member:
    if paths.root_of(path) == "observations":
        final = dataset.final(path)
        unknown = np.flatnonzero(~final.known)
        repeats = views.take(field, dataset.last_rows[unknown])
        values = views.Patched(final.values, unknown, repeats) if final.known.any() else repeats
        return Member(field, values, np.ones(dataset.episodes, bool))
    if path in dataset.finals and _stored_name(path).startswith("infos/"):
        return Member(field, dataset.finals[path].values, dataset.finals[path].known)
    return Member(field, None, np.zeros(dataset.episodes, bool))


def _attributes(dataset: Dataset) -> tuple[dict[str, Attribute], list[str]]:
    """Return the episode columns by attribute name, and those whose name is taken."""
    attributes: dict[str, Attribute] = {}
    lost = []
    for column in sorted(exporting.own_columns(dataset), key=lambda c: c.startswith("attrs/")):
        name, values = column.removeprefix("attrs/"), dataset.columns[column]
        if name in (*layout.COMPUTED, layout.PADDED, *attributes) or _is_odd_seed(name, values):
            lost.append(column)
        else:
            missing = dataset.missing.get(column, np.zeros(dataset.episodes, bool))
            attributes[name] = Attribute(values, missing)
    return attributes, lost


def _is_odd_seed(name: str, values: Array) -> bool:
    return name == "seed" and (values.dtype.kind not in "iu" or values.ndim > 1)


def _own_values(dataset: Dataset, fields: dict[str, Field], main_file: Path) -> Json:
    """Return the keys of metadata.json that describe what was written."""
    spaces = {
        key: json.dumps(nested_space(group, fields, dataset.manifest.spaces))
        for group, key in SPACE_KEYS.items()
    }
    # Minari refuses a version newer than its own, so this is the oldest that can read the data.
    needs_newer = any('"type": "Multi' in space for space in spaces.values())
    return spaces | {
        "minari_version": "0.5.2" if needs_newer else "0.5.0",
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": dataset.episodes,
        "total_steps": dataset.steps,
        "dataset_size": round(main_file.stat().st_size / 1e6, 1),
    }


def _report(dataset: Dataset, absent: list[str], padded: int) -> None:
    exporting.report_padded(padded)
    if "actions" in absent:
        log.warning("Minari needs actions and there are none: each was written as an empty array.")
    if "rewards" in absent:
        log.warning(
            "Minari needs rewards and there are none: each was written as NaN. "
            "`offlinekit derive` can add rewards."
        )
    if moved := [path for path in dataset.fields if paths.root_of(path) not in layout.MEMBERS]:
        log.info(f"Minari keeps {listing(moved)} under infos.")
    inner = np.setdiff1d(views.true_rows(dataset["terminals"]), dataset.last_rows, True)
    if len(inner):
        log.warning(
            f"Kept {counted(len(inner), 'terminal')} inside episodes. Code that reads Minari data "
            "may expect them only at an episode's end."
        )
