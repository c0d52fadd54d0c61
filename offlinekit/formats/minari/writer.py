"""Writes a Minari dataset in HDF5 storage."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, Setting, UsageError, counted, listing, log, warn
from offlinekit.base.types import Array, BoolArray, Json, PathLike
from offlinekit.dataset.dataset import Dataset, variables_of
from offlinekit.fields import paths
from offlinekit.fields.field import ArrayField, Field
from offlinekit.formats import export, seal
from offlinekit.formats.format import LeftOut, Written
from offlinekit.formats.groups import Member, write_episodes
from offlinekit.formats.minari import layout
from offlinekit.formats.minari.meta import SPACE_KEYS, carried_values, nested_space
from offlinekit.storage.hdf5.writer import Hdf5Writer, hdf5_output
from offlinekit.storage.outputs import atomic_folder

_ID_FORM = "[namespace/]name-v0, in letters, digits, - and _"


def write(
    given: Dataset,
    target: PathLike,
    compression: str,
    dataset_id: str | None,
    carried: Mapping[str, str],
) -> Written:
    dataset = _with_carried(given, carried)
    dataset_id = _dataset_id(target, dataset_id)
    absent = [group for group in ("actions", "rewards") if not dataset.paths(group)]
    fields = _fields(dataset, absent)
    padded = {path: ~dataset.has_final([path]) for path in paths.under(fields, "observations")}
    attributes, lost_columns = _attributes(dataset)
    values, lost_metadata = carried_values(dataset)
    values |= {"dataset_id": dataset_id}
    if absent:
        values[layout.ABSENT] = absent

    with atomic_folder(target, dataset.inputs, "an earlier export", seal.is_unchanged) as folder:
        main_file = folder / "data" / layout.MAIN_FILE
        main_file.parent.mkdir()
        with hdf5_output(main_file, compression) as out:
            _write_groups(out, dataset, fields, attributes, padded, compression)
        values |= _own_values(dataset, fields, main_file)
        main_file.with_name(layout.METADATA_FILE).write_text(json.dumps(values, sort_keys=True))
        by_path = _path_under_root(target)
        if by_path:
            layout.mark_namespaces(by_path)

    _report(dataset, absent, int(np.any(list(padded.values()), axis=0).sum()))
    read_back = {_read_back(path): field for path, field in dataset.fields.items()}
    left_out = LeftOut(columns=lost_columns, metadata=lost_metadata)
    return Written(export.paths_of(given, read_back), left_out=left_out)


def _read_back(path: str) -> str:
    return _stored_name(path) if _stored_name(path).startswith("infos/") else path


def _with_carried(dataset: Dataset, chosen: Mapping[str, str]) -> Dataset:
    """Apply `--field`, whose names are those in an episode's group. Any other goes under infos."""
    if not chosen:
        return dataset
    carried = {}
    for name, text in chosen.items():
        if name in ("terminations", "truncations"):
            raise UsageError(Setting("field") + f" cannot name {name}: it marks how episodes end.")
        has_place = paths.root_of(name) in (*SPACE_KEYS, "infos") or name == "rewards"
        carried[name if has_place else f"infos/{name}"] = text
    own = {_stored_name(p): field for p, field in dataset.fields.items() if p not in paths.FLAGS}
    more = export.carried_fields(dataset, carried)
    fields = export.with_carried(own, carried, more, dataset.name)
    # A field that is only renamed keeps its final values and its space.
    path_of = {id(field): path for path, field in dataset.fields.items()}
    was = {name: path_of[id(field)] for name, field in fields.items() if id(field) in path_of}
    finals = {name: dataset.finals[path] for name, path in was.items() if path in dataset.finals}
    flags = {flag: dataset[flag] for flag in paths.FLAGS}
    return replace(dataset, variables=variables_of(fields | flags, finals))


def _write_groups(
    out: Hdf5Writer,
    dataset: Dataset,
    fields: dict[str, Field],
    attributes: dict[str, str],
    padded: dict[str, BoolArray],
    compression: str,
) -> None:
    members = [_member(dataset, path, field) for path, field in fields.items()]
    names = [f"episode_{number}" for number in range(dataset.episodes)]
    groups = write_episodes(out, dataset, "/", names, members, compression)
    for episode, (group, rows) in enumerate(groups):
        group.group("infos")  # Minari expects it, even if empty.
        rewards = rows["rewards"].astype(np.float64)
        values: dict[str, Any] = {"id": episode, "total_steps": len(rewards)}
        if np.isfinite(rewards).all():
            values |= {f"rewards_{n}": getattr(rewards, n)() for n in layout.REWARD_STATISTICS}
        repeated = [path for path, is_padded in padded.items() if is_padded[episode]]
        if repeated:
            values[layout.PADDED] = repeated
        for name, column in attributes.items():
            if not (column in dataset.missing and dataset.missing[column][episode]):
                values[name] = dataset.columns[column][episode]
        for name, value in values.items():
            group.set_attribute(name, value)


def _path_under_root(target: PathLike) -> str | None:
    place, root = Path(os.path.abspath(target)), layout.root_folder().resolve()
    place = place.parent.resolve() / place.name
    return place.relative_to(root).as_posix() if place.is_relative_to(root) else None


def _dataset_id(target: PathLike, given: str | None) -> str:
    """Under Minari's root a dataset's id is its path. Elsewhere it comes from the folder's name."""
    if given is not None and not layout.DATASET_ID.fullmatch(given):
        fault = f" cannot be {given!r}. Give it the form {_ID_FORM}."
        raise UsageError(Setting("dataset_id") + fault)
    by_path = _path_under_root(target)
    if by_path:
        if not layout.DATASET_ID.fullmatch(by_path):
            raise UsageError(
                f"{target}: under Minari's root the path is the id, and {by_path!r} is not one. "
                f"Give it the form {_ID_FORM}."
            )
        if given not in (None, by_path):
            warn("minari-id", f"Minari will not list {target}: its id is {given}, not {by_path}.")
        return given or by_path
    name = re.sub(r"[^-\w]", "_", os.path.basename(os.path.abspath(target)))
    return given or (name if layout.DATASET_ID.fullmatch(name) else f"{name}-v0")


def _fields(dataset: Dataset, absent: list[str]) -> dict[str, Field]:
    """Return every array that Minari needs or can hold, by our path."""
    fields = {**dataset.fields, "timeouts": export.closing_timeouts(dataset)}
    for path, field in fields.items():
        has_no_space = field.kind == "bytes" or (field.kind == "text" and field.row_shape)
        if paths.root_of(path) in SPACE_KEYS and has_no_space:
            content = "bytes" if field.kind == "bytes" else "several texts per step"
            raise DataError(
                f"{dataset.name}: {path} has {content}, and Minari has no space for that. "
                "Leave it out with " + Setting("drop", path) + "."
            )
    if "actions" in absent:
        fields["actions"] = ArrayField(np.empty((dataset.steps, 0), np.float32))
    if "rewards" in absent:
        fields["rewards"] = ArrayField(np.broadcast_to(np.nan, dataset.steps))
    names = Counter(map(_stored_name, fields))
    repeated = [name for name, count in names.items() if count > 1]
    taken = paths.clash(names) or next(iter(repeated), None)
    if taken:
        raise DataError(
            "{name}: two fields would both become {taken} in Minari. Leave one out with {drop}.",
            name=dataset.name,
            taken=taken,
            drop=Setting("drop", taken),
        )
    return fields


def _stored_name(path: str) -> str:
    """Minari's `infos` is a group, and the only place for the fields that stages make."""
    root = paths.root_of(path)
    if root not in layout.MEMBERS or path == "infos":
        return f"infos/{path}"
    return layout.MEMBERS[root] + path.removeprefix(root)


def _member(dataset: Dataset, path: str, field: Field) -> Member:
    name, final = _stored_name(path), dataset.finals.get(path)
    if paths.root_of(name) == "observations":
        return Member(field, whole=name, final=final)
    if paths.root_of(name) == "infos" and final:
        return Member(field, whole=name, final=final, pads=False)
    return Member(field, name, is_returned=name == "rewards")


def _attributes(dataset: Dataset) -> tuple[dict[str, str], list[str]]:
    """Return the column to write as each attribute, and the columns whose name is taken."""
    attributes: dict[str, str] = {}
    lost = []
    for column in sorted(export.own_columns(dataset), key=lambda c: c.startswith("attrs/")):
        name, values = column.removeprefix("attrs/"), dataset.columns[column]
        if name in (*layout.COMPUTED, layout.PADDED, *attributes) or _is_odd_seed(name, values):
            lost.append(column)
        else:
            attributes[name] = column
    return attributes, lost


def _is_odd_seed(name: str, values: Array) -> bool:
    """Minari takes any attribute called `seed` for one integer."""
    return name == "seed" and (values.dtype.kind not in "iu" or values.ndim > 1)


def _own_values(dataset: Dataset, fields: dict[str, Field], main_file: Path) -> Json:
    """Return the keys of metadata.json that describe what was written."""
    spaces = {
        key: json.dumps(nested_space(group, fields, dataset.spaces))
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
    export.report_padded(padded)
    if "actions" in absent:
        log.info("Minari needs actions and there are none: each was written as an empty array.")
    if "rewards" in absent:
        log.info(
            "Minari needs rewards and there are none: each was written as NaN. "
            "`offlinekit derive` can add rewards."
        )
    moved = [path for path in dataset.fields if paths.root_of(path) not in layout.MEMBERS]
    if moved:
        log.info(f"Minari keeps {listing(moved)} under infos.")
    inner = export.inner_terminals(dataset)
    if inner:
        log.info(
            f"Kept {counted(inner, 'terminal')} inside episodes. Code that reads Minari data "
            "may expect them only at an episode's end."
        )
