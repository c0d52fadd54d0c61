"""Reads the groups `traj_0`, `traj_1`, ... with what the JSON says of each."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, Setting, listing, log
from offlinekit.base.types import Array, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths
from offlinekit.fields.dtypes import held
from offlinekit.fields.field import Field
from offlinekit.formats.arrays.aliases import FLAT_ROOTS
from offlinekit.formats.arrays.names import renamed, with_own_names
from offlinekit.formats.arrays.options import FlatOptions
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


def read(probe: Probe[FlatOptions]) -> Dataset:
    if probe.path.is_dir():
        probe = _only_recording(probe)
    root, options = probe.require_hdf5(), probe.options
    options.refuse_boundaries(probe.name, "a ManiSkill recording")
    for name in ("axes", "autoreset", "first_row", "last_row"):
        if getattr(options, name):
            fact = f"{probe.name}: ManiSkill states its layout, so " + Setting(name)
            raise InapplicableOptionError(fact + " does not apply.", name)
    json_file = InputFile(probe.path.with_suffix(".json"))
    description, entries = _read_description(json_file)
    groups = sorted(filter(GROUP.fullmatch, root.names()), key=paths.natural_key)
    absent = [name for name in entries if name not in root]
    if absent:
        log.warning(f"{probe.name} lacks {listing(absent)}, which {json_file.name} lists.")

    mapping = dict(options.map)
    is_observed = any(paths.root_of(ours) == "observations" for ours in mapping)
    if groups and not is_observed and not paths.under(root.group(groups[0]).leaves(), "obs"):
        log.info(f"{probe.name}: it was recorded with no observations, so env_states stands in.")
        mapping["observations"] = "env_states"
    env = description["env_info"]
    source = Source(
        probe.base_name,
        "maniskill",
        size=root.file.size + json_file.size,
        env_id=_of_type(env.get("env_id"), str),
        step_limit=_of_type(env.get("max_episode_steps"), int),
    )
    episodes = _Trajectories(root.file, groups, entries, mapping, env)
    dataset = assemble(episodes, source, options, (root.file, json_file))

    miscounted = []
    for name, length in zip(dataset.columns["name"], dataset.lengths, strict=True):
        if entries.get(name, {}).get("elapsed_steps", length) != length:
            miscounted.append(name)
    if miscounted:
        log.warning(
            f"{json_file.name}: elapsed_steps is not the number of actions in "
            f"{listing(miscounted)}. Check that it belongs to {probe.name}."
        )
    metadata = {paths.escape(key): _stored(value) for key, value in description.items()}
    return replace(dataset, metadata=metadata)


def _only_recording(folder: Probe[FlatOptions]) -> Probe[FlatOptions]:
    found = recordings_at(folder.path)
    if len(found) != 1:
        # Replaying a recording with other observations saves the same episodes beside it.
        raise DataError(
            f"{folder.name} holds {len(found)} ManiSkill recordings, each an .h5 with its .json: "
            f"{listing(path.name for path in found)}. Name the file that you want."
        )
    return Probe(found[0], folder.options)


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
    def __init__(
        self,
        file: Hdf5File,
        groups: list[str],
        entries: dict[str, Json],
        given: Mapping[str, str],
        env: Json,
    ) -> None:
        super().__init__(file.name, groups)
        self.file, self.entries, self.given = file, entries, given
        settings = _of_type(env.get("env_kwargs"), dict) or {}
        self.is_panda = is_panda(
            env.get("env_id"), settings.get("robot_uids", settings.get("robot"))
        )
        self.control_mode = settings.get("control_mode")

    def open(self, index: int) -> ArrayEpisode:
        leaves = self.file.root.group(self.names[index]).leaves()
        entry = self.entries.get(self.names[index], {})
        columns = _columns(entry)
        for path in list(leaves):
            if not leaves[path].shape or path == _FIRST_STATE:
                columns[path] = leaves.pop(path).load()

        mode = str(entry.get("control_mode", self.control_mode)) if self.is_panda else ""
        mapping = with_own_names(_NAMES, leaves, self.given)
        arrays: dict[str, Field | Array] = {}
        for stored, name in renamed(leaves, mapping, self.place(index)).items():
            path = name if paths.root_of(name) in FLAT_ROOTS else f"infos/{name}"
            arrays[path] = described(field_of(leaves[stored]), stored, mode)
        if "timeouts" in arrays:
            # Recording goes on past the step limit, and the flag stays set from there.
            arrays["timeouts"] = timeouts = np.array(arrays["timeouts"])
            timeouts[:-1] = 0
        return ArrayEpisode(arrays, columns)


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
