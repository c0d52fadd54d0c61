"""Reads the groups `traj_0`, `traj_1`, ... with what the JSON says of each."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, listing, log
from offlinekit.base.types import Array, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import held
from offlinekit.fields.field import Field
from offlinekit.formats.arrays.aliases import FLAT_ROOTS
from offlinekit.formats.arrays.names import renamed, with_own_names
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble import ArrayEpisode, Episodes, assemble
from offlinekit.formats.format import Probe
from offlinekit.formats.maniskill import GROUP, recordings_at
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
    if options.axes or options.autoreset or options.first_row or options.last_row:
        raise DataError(
            f"{probe.name}: ManiSkill states how its arrays are laid out. Leave out --axes, "
            "--autoreset, --first-row and --last-row."
        )
    json_file = InputFile(probe.path.with_suffix(".json"))
    description, entries = _read_description(json_file)
    groups = sorted(filter(GROUP.fullmatch, root.names()), key=paths.natural_key)
    if absent := [name for name in entries if name not in root]:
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
    episodes = _Trajectories(root.file, groups, entries, mapping)
    dataset = assemble(episodes, source, options, (root.file, json_file))

    read_groups = (groups[index] for index in dataset.columns["source_episode"])
    if miscounted := [
        name
        for name, length in zip(read_groups, dataset.lengths, strict=True)
        if entries.get(name, {}).get("elapsed_steps", length) != length
    ]:
        log.warning(
            f"{json_file.name}: elapsed_steps is not the number of actions in "
            f"{listing(miscounted)}. Check that it belongs to {probe.name}."
        )
    return replace(dataset, metadata={paths.escape(k): _stored(v) for k, v in description.items()})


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
            "this has not. Copy it again, or read the HDF5 file alone with --from arrays."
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
        self, file: Hdf5File, groups: list[str], entries: dict[str, Json], given: Mapping[str, str]
    ) -> None:
        super().__init__(file.name, groups)
        self.file, self.entries, self.given = file, entries, given

    def open(self, index: int) -> ArrayEpisode:
        leaves = self.file.root.group(self.names[index]).leaves()
        columns = _columns(self.entries.get(self.names[index], {}))
        for path in [p for p, leaf in leaves.items() if not leaf.shape or p == _FIRST_STATE]:
            columns[path] = leaves.pop(path).load()

        mapping = with_own_names(_NAMES, leaves, self.given)
        arrays: dict[str, Field | Array] = {}
        for path, name in renamed(leaves, mapping, self.place(index)).items():
            field: Field = field_of(leaves[path])
            if name in ("success", "fail"):
                field = views.described(field, timing="after")
            arrays[name if paths.root_of(name) in FLAT_ROOTS else f"infos/{name}"] = field
        if "timeouts" in arrays:
            # Recording goes on past the step limit, and the flag stays set from there.
            arrays["timeouts"] = timeouts = np.array(arrays["timeouts"])
            timeouts[:-1] = 0
        return ArrayEpisode(arrays, columns)


def _columns(entry: Json) -> dict[str, Array]:
    values = {k: v for k, v in entry.items() if k != "elapsed_steps" and v is not None}
    # ManiSkill 2 keeps `success` in the last step's info. Some versions of 3 list the one seed.
    if isinstance(info := values.get("info"), dict) and "success" in info:
        values.setdefault("success", info["success"])
    if (seed := values.pop("episode_seed", None)) is not None:
        values["seed"] = seed[0] if isinstance(seed, list) and len(seed) == 1 else seed
    return {paths.escape(name): _stored(value) for name, value in values.items()}
