"""Which arrays each exported demo has, and under what names."""

import math
from dataclasses import dataclass

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.dataset import Dataset, Final
from offlinekit.core.errors import listing
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.types import TEXT, Array, Json
from offlinekit.formats.robomimic.layout import FLAT

_RESERVED = ("obs", "next_obs", "actions", "rewards", "dones")


@dataclass(frozen=True, eq=False)
class Member:
    """A field, as the arrays of a demo of T steps. Row T is its final value, or row T-1 again."""

    field: Field
    # The names of rows 0 to T-1, of rows 1 to T, and of rows 0 to T.
    before: str | None = None
    after: str | None = None
    whole: str | None = None
    final: Final | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.before, self.after, self.whole) if name]


def native_details(dataset: Dataset) -> Json | None:
    """Return what the reader noted of the layout, if all the sources are robomimic files.

    Such a dataset goes back as it came, for the sake of the tools that wrote it.
    """
    sources = dataset.manifest.sources
    return sources[0].details if all(source.format == "robomimic" for source in sources) else None


def members_of(dataset: Dataset) -> list[Member]:
    native = native_details(dataset)
    members = _observations(dataset, native) + _actions(dataset)
    if "rewards" in dataset:
        members.append(Member(dataset["rewards"], "rewards"))
    members.append(Member(views.cast(dataset["terminals"], np.int64), "dones"))
    taken = [name for member in members for name in member.names]
    for path, field in dataset.fields.items():
        if paths.root_of(path) not in ("observations", "actions", "rewards", *paths.FLAGS):
            name = path.removeprefix("infos/")
            name = _free(path if paths.root_of(name) in _RESERVED else name, taken)
            if native is not None and path in dataset.finals and dataset.has_final([path]).all():
                members.append(Member(field, whole=name, final=dataset.finals[path]))
            else:
                members.append(Member(field, name))
    return members


def _free(name: str, taken: list[str]) -> str:
    """Return a name that is not taken, nor inside or above one that is; and take it."""
    while name in taken or paths.clash([*taken, name]):
        name = name.replace("/", "_", 1) if "/" in name else f"{name}_"
    taken.append(name)
    return name


def _were_states(native: Json | None) -> bool:
    return native is not None and native.get("observations") == "states"


def observation_keys(dataset: Dataset) -> dict[str, str]:
    """Return each observation's key in `obs`. SequenceDataset cannot cache one with a slash."""
    native = native_details(dataset)
    separator = "_" if native is None or _were_states(native) else "/"
    taken: list[str] = []
    return {
        path: _free(separator.join(path.split("/")[1:]) or FLAT, taken)
        for path in dataset.paths("observations")
    }


def action_keys(dataset: Dataset) -> dict[str, str]:
    return {path: path.replace("actions/", "action_dict/", 1) for path in dataset.paths("actions")}


def _observations(dataset: Dataset, native: Json | None) -> list[Member]:
    keys = observation_keys(dataset)
    has_any_final = any(dataset.has_final([path]).any() for path in keys)
    has_next = native is None or native.get("has_next_obs") or _were_states(native) or has_any_final
    edited = any(entry["stage"] == "edit" for entry in dataset.manifest.history)
    are_states = _were_states(native) and not (edited or dataset.manifest.transforms)
    members = []
    for path, key in keys.items():
        field, final = dataset[path], dataset.finals.get(path)
        column = final and Final(_with_column(final.values), final.known)
        after = f"next_obs/{key}" if has_next else None
        members.append(Member(_with_column(field), f"obs/{key}", after, final=column))
        if native and are_states:
            name = path.replace("observations", "states", 1)
            members.append(_states(field, final, name, native))
    if renamed := [f"obs/{k}" for path, k in keys.items() if path.partition("/")[2] not in ("", k)]:
        log.info(f"robomimic needs flat observation names: they are {listing(renamed, 4)}.")
    return members


def _states(field: Field, final: Final | None, name: str, native: Json) -> Member:
    if native.get("states_after_steps"):
        return Member(field, after=name, final=final)
    if final and final.known.all():
        return Member(field, whole=name, final=final)
    return Member(field, name)


def _actions(dataset: Dataset) -> list[Member]:
    keys = action_keys(dataset)
    members = [Member(_with_column(dataset[path]), key) for path, key in keys.items()]
    numeric = {p.removeprefix("actions/"): dataset[p] for p in keys if dataset[p].dtype != TEXT}
    if numeric and "actions" not in dataset:
        log.info(
            "The actions are in action_dict, and side by side in `actions`: "
            f"{listing(numeric, len(numeric))}. Choose among them with --keep or --drop."
        )
        members.append(Member(views.Mapped(_side_by_side, *numeric.values()), "actions"))
    return members


def _side_by_side(*parts: Array) -> Array:
    return np.hstack([part.reshape(len(part), math.prod(part.shape[1:])) for part in parts])


def _with_column(field: Field) -> Field:
    return field if field.row_shape else views.reshape_rows(field, (1,))
