"""Reads one DROID trajectory or a folder tree of them, and the file that has their instructions."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Message, Setting, counted, listing, log, warn
from offlinekit.base.types import TEXT, Json, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import views
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.field import Field
from offlinekit.fields.paths import natural_key
from offlinekit.formats import droid_meanings
from offlinekit.formats.assemble import assemble
from offlinekit.formats.droid import names
from offlinekit.formats.droid.episode import DroidEpisodes
from offlinekit.formats.droid.folders import Folder, episode_folders
from offlinekit.formats.droid.options import CameraChoice, DroidOptions
from offlinekit.formats.droid.survey import Fault, Recording, Surveyor
from offlinekit.formats.format import Probe
from offlinekit.storage.inputs import InputFile, Untouchable, read_json, unreadable

_SURVEY_BATCH = 16
# Above this, frames that are stored as pixels take enough room to be a surprise.
_LARGE_PICTURE_BYTES = 1 << 20
_MOST_LISTED = 20


def read(probe: Probe[DroidOptions]) -> Dataset:
    options = probe.options
    choice = CameraChoice(options)
    annotations = _read_annotations(options.language) if options.language else {}
    allowed = (*options.allow_links, probe.path.absolute())

    found = _episodes_in_tree(probe, choice) if probe.path.is_dir() else [_lone_episode(probe)]
    episodes = found[: options.limit]
    recordings = _surveyed(episodes, Surveyor(choice, allowed))
    sound = [recording.pictures for recording in recordings if not recording.fault]
    pictures = choice.choose(sound, probe.name) if sound else []
    has_copies = any(len(folder.trajectories) > 1 for _, folder in episodes)
    if has_copies and not pictures and not options.cameras:
        how = Setting("cameras", "all")
        log.info(f"{probe.name}: its trajectory_im files have pictures. " + how + " reads those.")

    source = Source(probe.base_name, "droid", fps=droid_meanings.CONTROL_RATE)
    dataset = assemble(
        DroidEpisodes(probe.name, recordings, pictures, options, allowed), source, options
    )
    fields = {path: _described(path, field) for path, field in dataset.fields.items()}
    unread = Untouchable(folder.path for _, folder in found[len(episodes) :])
    dataset = replace(dataset.with_rows(fields), inputs=(*dataset.inputs, unread))
    dataset = _with_details(dataset, [recordings[i] for i in dataset.columns["source_episode"]])
    if not choice.insists:
        _note_large_pictures(dataset)
    if options.language:
        dataset = _with_language(dataset, annotations, options.language)
    return dataset


def _lone_episode(probe: Probe[DroidOptions]) -> tuple[Recording, Folder]:
    probe.require_hdf5()
    file = probe.path.absolute()
    folder = Folder.at(file.parent)
    # A file under another name may lie among those of other episodes.
    metadata = folder.metadata if file in folder.trajectories.values() else None
    return Recording(probe.base_name, probe.name, file, metadata), folder


def _episodes_in_tree(
    probe: Probe[DroidOptions], choice: CameraChoice
) -> list[tuple[Recording, Folder]]:
    root, episodes = probe.path.absolute(), []
    for folder in episode_folders(root):
        trajectory = _trajectory_in(folder, choice)
        where = os.path.join(probe.name, trajectory.relative_to(root))
        name = as_text(folder.path.relative_to(root).as_posix())
        if folder.path == root:
            name = trajectory.name
        fault = None
        if folder.error:
            fault = Fault(unreadable(where, folder.error).message)
        elif not folder.trajectories:
            fault = Fault(f"{where} is missing. Copy it again.")
        episodes.append((Recording(name, where, trajectory, folder.metadata, fault), folder))

    folders = [folder.path for _, folder in episodes]
    if folders and folders[0] != root:
        top = Path(os.path.commonpath(folders)).relative_to(root)
        under = f" under {top}" if top.parts else ""
        count = counted(len(episodes), "DROID episode")
        log.info(f"{probe.name}: found {count}{under}. Nothing else in it is read.")
    return episodes


def _trajectory_in(folder: Folder, choice: CameraChoice) -> Path:
    """Return trajectory.h5, unless it is gone or only trajectory_im128.h5 has the pictures."""
    files = folder.trajectories or {0: folder.path / "trajectory.h5"}
    largest_copy = files[max(files)]
    if choice.insists and not any(name.endswith(".mp4") for name in folder.recordings()):
        return largest_copy
    return files.get(0, largest_copy)


def _surveyed(episodes: list[tuple[Recording, Folder]], surveyor: Surveyor) -> list[Recording]:
    batches = [episodes[i : i + _SURVEY_BATCH] for i in range(0, len(episodes), _SURVEY_BATCH)]
    recordings = []
    for batch in runner.anywhere(surveyor, batches, "Finding videos", holds_gil=True):
        recordings += batch
    return recordings


def _described(path: str, field: Field) -> Field:
    if path.startswith(names.IMAGES):
        return field
    meaning = droid_meanings.meaning_of(path, field.row_shape)
    if meaning.misfit(field.row_shape, field.dtype):  # Another robot's, with other columns.
        return field
    return views.with_description(field, meaning)


def _with_details(dataset: Dataset, recordings: list[Recording]) -> Dataset:
    """Say what was found, and record it in the manifest."""
    details: Json = {"euler_angles": "xyz, about fixed axes", "pose_frame": "the robot's base"}
    trimmed = int((dataset.lengths < [recording.rows for recording in recordings]).sum())
    if trimmed:
        details["episodes_trimmed_to_video"] = trimmed
        log.info(
            f"{dataset.name}: a video is one frame short in {counted(trimmed, 'episode')}, whose "
            "last row is therefore no step: its robot state is the final observation."
        )
    skewed = [path for path in dataset.paths("actions") if path.endswith("_rot_6d")]
    if skewed:
        details["rot_6d_euler_angles"] = "XYZ, about moving axes"
        warn(
            "droid-skewed-rotations",
            Message(
                "{name}: convert_droid.py made {skewed} with the Euler angles in the wrong order. "
                "They are kept as stored; {rot6d} makes true ones.",
                name=dataset.name,
                skewed=listing(skewed),
                rot6d=Setting("rot6d", stage="edit"),
            ),
        )
    if _cameras(dataset) and any(recording.holds_pictures for recording in recordings):
        details["missing_frames"] = "black, where convert_droid.py ran out of video"
    (source,) = dataset.manifest.sources
    source = replace(source, details=source.details | details)
    return replace(dataset, manifest=replace(dataset.manifest, sources=(source,)))


def _cameras(dataset: Dataset) -> list[Field]:
    return [field for path, field in dataset.fields.items() if path.startswith(names.IMAGES)]


def _note_large_pictures(dataset: Dataset) -> None:
    """Video stays encoded, but one eye of a stereo video cannot."""
    sizes = [camera.row_bytes for camera in _cameras(dataset) if not camera.encoding]
    if max(sizes, default=0) > _LARGE_PICTURE_BYTES:
        log.info(
            Message(
                "{name}: its pictures take {gigabytes:,.1f} GB before compression. {smaller} "
                "shrinks them, and {none} leaves them out.",
                name=dataset.name,
                gigabytes=sum(sizes) * dataset.steps / 1e9,
                smaller=Setting("image_size", "128x128"),
                none=Setting("cameras", "none"),
            )
        )


def _read_annotations(path: PathLike) -> dict[str, list[str]]:
    """Return the instructions of each uuid. DROID keeps them in one JSON file for all episodes."""
    stored, found = read_json(path), {}
    if isinstance(stored, dict):
        found = {uuid: _instructions(entry) for uuid, entry in stored.items()}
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


def _with_language(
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
    gaps = dataset.columns["name"][counts == 0].tolist()
    if gaps:
        warn(
            "droid-no-instruction",
            f"{os.fspath(path)} has no instruction for {counted(len(gaps), 'episode')}, marked in "
            f"episodes/missing/language: {listing(gaps, _MOST_LISTED)}.",
            at_end=True,
        )
    inputs = (*dataset.inputs, InputFile(path))
    return replace(dataset, columns=columns, missing=missing, inputs=inputs)
