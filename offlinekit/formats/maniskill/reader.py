"""Reads the groups `traj_0`, `traj_1`, ... with what the JSON says of each."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offlinekit.base.messages import DataError, Setting, listing, log
from offlinekit.base.types import Array, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text, held
from offlinekit.fields.field import Field
from offlinekit.formats.arrays.aliases import FLAT_ROOTS
from offlinekit.formats.arrays.names import renamed, with_own_names
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.arrays.recut import recut
from offlinekit.formats.assemble import ArrayEpisode, Episodes, assemble
from offlinekit.formats.format import InapplicableOptionError, Probe
from offlinekit.formats.maniskill.meanings import described, is_panda
from offlinekit.formats.maniskill.recordings import GROUP, recordings_at
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Hdf5File
from offlinekit.storage.inputs import InputFile, read_json

_NAMES = {"observations": "obs", "terminals": "terminated", "timeouts": "truncated"}
# ManiSkill 2 may store only the simulator's first state.
_FIRST_STATE = "env_init_state"


class _Recording(NamedTuple):
    """One HDF5 file, and what its JSON says of the whole and of each group."""

    # Its folder within a tree of recordings, with a slash; "" for a lone one.
    prefix: str
    file: Hdf5File
    json_file: InputFile
    description: Json
    entries: dict[str, Json]


def read(probe: Probe[FlatOptions]) -> Dataset:
    options = probe.options
    options.refuse_rings(probe.name, "a ManiSkill recording")
    for name in ("axes", "autoreset", "first_row", "last_row"):
        if getattr(options, name):
            fact = f"{probe.name}: ManiSkill states its layout, so " + Setting(name)
            raise InapplicableOptionError(fact + " does not apply.", name)
    recordings = _recordings(probe)
    inputs: list[InputFile] = []
    for recording in recordings:
        inputs += [recording.file, recording.json_file]
    env = _shared([recording.description["env_info"] for recording in recordings])
    source = Source(
        probe.base_name,
        "maniskill",
        size=sum(file.size for file in inputs),
        env_id=_of_type(env.get("env_id"), str),
        step_limit=_of_type(env.get("max_episode_steps"), int),
    )
    episodes = _Trajectories(probe.name, recordings, options.map)
    dataset = assemble(episodes, source, options, tuple(inputs))

    description = _shared([recording.description for recording in recordings])
    metadata = {paths.escape(key): _stored(value) for key, value in description.items()}
    return recut(replace(dataset, metadata=metadata), options)


def _recordings(probe: Probe[FlatOptions]) -> list[_Recording]:
    found = list(recordings_at(probe.path)) if probe.path.is_dir() else [probe.path]
    if not found:
        raise DataError(f"{probe.name} holds no ManiSkill recording: an .h5 with its .json.")
    recordings = []
    for path in found:
        beside = [other.name for other in found if other.parent == path.parent]
        if len(beside) > 1:
            # Replaying a recording with other observations saves the same episodes beside it.
            pattern = Path(probe.name, *["*"] * len(path.relative_to(probe.path).parent.parts))
            raise DataError(
                f"{path.parent} holds the recordings {listing(beside)}. Name the file that you "
                f"want, as in: offlinekit convert {pattern / beside[0]} -o converted.hdf5"
            )
        root = (probe if path == probe.path else Probe(path, probe.options)).require_hdf5()
        json_file = InputFile(path.with_suffix(".json"))
        prefix = f"{as_text(path.parent.relative_to(probe.path))}/" if len(found) > 1 else ""
        recordings.append(_Recording(prefix, root.file, json_file, *_read_description(json_file)))
    return recordings


def _shared(descriptions: list[Json]) -> Json:
    """Return what all the recordings say alike."""
    shared = {}
    for key, value in descriptions[0].items():
        if all(other.get(key) == value for other in descriptions):
            shared[key] = value
    return shared


def _read_description(file: InputFile) -> tuple[Json, dict[str, Json]]:
    """Return what the JSON says of the whole recording, and of each episode by its group."""
    try:
        description = dict(read_json(file.name))
        entries = {f"traj_{entry['episode_id']}": entry for entry in description.pop("episodes")}
        description["env_info"] = dict(description["env_info"])
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{file.name}: ManiSkill writes env_info and a list of episodes with ids here, and "
            "this has not. Copy it again, or read the HDF5 file alone with "
            + Setting("format", "arrays")
            + "."
        ) from error
    return description, entries


def _of_type(value: object, kind: type) -> Any:
    return value if type(value) is kind else None


def _stored(value: object) -> Array:
    """Return a number or text as it is, and anything else as JSON text."""
    is_plain = isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 2**63)
    return held(value if is_plain else json.dumps(value))


class _Trajectories(Episodes):
    def __init__(self, where: str, recordings: list[_Recording], given: Mapping[str, str]) -> None:
        self.groups: list[tuple[_Recording, str]] = []
        for recording in recordings:
            names = {*filter(GROUP.fullmatch, recording.file.root.names()), *recording.entries}
            self.groups += [(recording, name) for name in sorted(names, key=paths.natural_key)]
        super().__init__(where, [recording.prefix + name for recording, name in self.groups])
        self.given = dict(given)
        self.has_several_tasks = "env_id" not in _shared(
            [recording.description["env_info"] for recording in recordings]
        )
        if not paths.under(given, "observations") and self._lacks_observations():
            log.info(f"{where}: it was recorded with no observations, so env_states stands in.")
            self.given["observations"] = "env_states"

    def _lacks_observations(self) -> bool:
        for recording, name in self.groups:
            if name in recording.file.root:
                return not paths.under(recording.file.root.group(name).leaves(), "obs")
        return False

    def open(self, index: int) -> ArrayEpisode:
        recording, group = self.groups[index]
        where, root = self.place(index), recording.file.root
        if group not in root:
            raise DataError(f"{where} is listed in the JSON, but the HDF5 file lacks it.")
        leaves, entry = root.group(group).leaves(), recording.entries.get(group, {})
        steps = len(leaves["actions"]) if "actions" in leaves and leaves["actions"].shape else None
        if steps is not None and entry.get("elapsed_steps", steps) != steps:
            raise DataError(
                f"{where} has {steps:,} actions, but {entry['elapsed_steps']} steps in the JSON. "
                "If that belongs to another recording, read the HDF5 file alone with "
                + Setting("format", "arrays")
                + "."
            )
        env = recording.description["env_info"]
        columns = _columns(entry)
        if self.has_several_tasks and "env_id" in env:
            columns["task"] = _stored(env["env_id"])
        for path in list(leaves):
            if not leaves[path].shape or path == _FIRST_STATE:
                columns[path] = leaves.pop(path).load()

        mode = _panda_mode(env, entry)
        mapping = with_own_names(_NAMES, leaves, self.given)
        arrays: dict[str, Field | Array] = {}
        for stored, name in renamed(leaves, mapping, where).items():
            path = name if paths.root_of(name) in FLAT_ROOTS else f"infos/{name}"
            arrays[path] = described(field_of(leaves[stored]), stored, mode)
        if "timeouts" in arrays:
            # Recording goes on past the step limit, and the flag stays set from there.
            arrays["timeouts"] = timeouts = np.array(arrays["timeouts"])
            timeouts[:-1] = 0
        return ArrayEpisode(arrays, columns)


def _panda_mode(env: Json, entry: Json) -> str:
    """Return an episode's control mode, or "" if its robot is no Panda."""
    settings = _of_type(env.get("env_kwargs"), dict) or {}
    if not is_panda(env.get("env_id"), settings.get("robot_uids", settings.get("robot"))):
        return ""
    return str(entry.get("control_mode", settings.get("control_mode")))


def _columns(entry: Json) -> dict[str, Array]:
    values = {name: value for name, value in entry.items() if value is not None}
    values.pop("elapsed_steps", None)
    # ManiSkill 2 keeps `success` in the last step's info.
    info = values.get("info")
    if isinstance(info, dict) and "success" in info:
        values.setdefault("success", info["success"])
    if "episode_seed" in values:
        seed = values.pop("episode_seed")
        # Some versions of ManiSkill 3 list the one seed.
        values["seed"] = seed[0] if isinstance(seed, list) and len(seed) == 1 else seed
    return {paths.escape(name): _stored(value) for name, value in values.items()}
