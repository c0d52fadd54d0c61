"""Reads one DROID trajectory, or a folder tree of them."""

import os
from dataclasses import replace
from pathlib import Path

from offlinekit.base import runner
from offlinekit.base.messages import counted, listing, log
from offlinekit.base.types import Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import views
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.field import Field
from offlinekit.formats.assemble import assemble
from offlinekit.formats.droid import names
from offlinekit.formats.droid.cameras import CameraChoice
from offlinekit.formats.droid.episode import DroidEpisodes
from offlinekit.formats.droid.folders import Folder, episode_folders
from offlinekit.formats.droid.language import read_annotations, with_language
from offlinekit.formats.droid.options import DroidOptions
from offlinekit.formats.droid.survey import Fault, Recording, Surveyor
from offlinekit.formats.format import Probe
from offlinekit.storage.inputs import Untouchable, unreadable

_SURVEY_BATCH = 16
# Above this, a default conversion is large enough to be a surprise.
_LARGE_PICTURE_BYTES = 1 << 20


def read_episodes(probe: Probe[DroidOptions]) -> Dataset:
    options = probe.options
    choice = CameraChoice(options)
    annotations = read_annotations(options.language) if options.language else {}
    allowed = (*options.allow_links, probe.path.absolute())

    found = _episodes(probe, choice)
    episodes = found[: options.limit]
    batches = [episodes[i : i + _SURVEY_BATCH] for i in range(0, len(episodes), _SURVEY_BATCH)]
    surveys = runner.anywhere(Surveyor(choice, allowed), batches, "Finding videos", holds_gil=True)
    recordings = [recording for batch in surveys for recording in batch]
    sound = [recording.pictures for recording in recordings if not recording.fault]
    pictures = choice.choose(sound, probe.name) if sound else []

    if not pictures and not options.cameras and any(len(f.trajectories) > 1 for _, f in episodes):
        log.info(f"{probe.name}: its trajectory_im files have pictures. --cameras all reads those.")

    source = Source(probe.base_name, "droid", fps=names.CONTROL_RATE)
    dataset = assemble(
        DroidEpisodes(probe.name, recordings, pictures, options, allowed), source, options
    )
    fields = {path: _described(path, field) for path, field in dataset.fields.items()}
    kept = [recordings[index] for index in dataset.columns["source_episode"]]
    unread = Untouchable(folder.path for _, folder in found[len(episodes) :])
    dataset = replace(dataset.with_rows(fields), inputs=(*dataset.inputs, unread))
    dataset = _with_notes(dataset, kept, is_default=not choice.insists)
    return with_language(dataset, annotations, options.language) if options.language else dataset


def _described(path: str, field: Field) -> Field:
    if field.encoding:
        return field
    description = names.description_of(path)
    if description.misfit(field.row_shape, field.dtype):  # Another robot's, with other columns.
        return field
    return views.with_description(field, description)


def _episodes(probe: Probe[DroidOptions], choice: CameraChoice) -> list[tuple[Recording, Folder]]:
    root = probe.path.absolute()
    if not root.is_dir():
        probe.require_hdf5()
        folder = Folder.at(root.parent)
        # A file under another name may lie among those of other episodes.
        metadata = folder.metadata if root in folder.trajectories.values() else None
        return [(Recording(probe.base_name, probe.name, root, metadata), folder)]
    episodes = []
    for folder in episode_folders(root):
        trajectory = _trajectory_in(folder, choice)
        where = os.path.join(probe.name, trajectory.relative_to(root))
        name = as_text(folder.path.relative_to(root).as_posix())
        recording = Recording(
            trajectory.name if folder.path == root else name, where, trajectory, folder.metadata
        )
        if folder.error:
            recording = replace(recording, fault=Fault(unreadable(where, folder.error).message))
        elif not folder.trajectories:
            recording = replace(recording, fault=Fault(f"{where} is missing. Copy it again."))
        episodes.append((recording, folder))
    if episodes and episodes[0][1].path != root:
        top = Path(os.path.commonpath([folder.path for _, folder in episodes])).relative_to(root)
        log.info(
            f"{probe.name}: found {counted(len(episodes), 'DROID episode')}"
            f"{f' under {top}' if top.parts else ''}. Nothing else in it is read."
        )
    return episodes


def _trajectory_in(folder: Folder, choice: CameraChoice) -> Path:
    """Return trajectory.h5, unless it is gone or only trajectory_im128.h5 has the pictures."""
    files = folder.trajectories or {0: folder.path / "trajectory.h5"}
    copy = files[max(files)]
    needs_copy = choice.insists and not any(name.endswith(".mp4") for name in folder.recordings())
    return copy if needs_copy else files.get(0, copy)


def _with_notes(dataset: Dataset, kept: list[Recording], *, is_default: bool) -> Dataset:
    """Say what was chosen, and record it in the manifest."""
    details: Json = {"euler_angles": "xyz, about fixed axes", "pose_frame": "the robot's base"}
    if trimmed := int((dataset.lengths < [recording.rows for recording in kept]).sum()):
        details["episodes_trimmed_to_video"] = trimmed
        log.info(
            f"{dataset.name}: a video is one frame short in {counted(trimmed, 'episode')}, whose "
            "last row is therefore no step: its robot state is the final observation."
        )
    if skewed := [path for path in dataset.paths("actions") if path.endswith("_rot_6d")]:
        details["rot_6d_euler_angles"] = "XYZ, about moving axes"
        log.warning(
            f"{dataset.name}: convert_droid.py made {listing(skewed)} with the Euler angles in "
            "the wrong order. They are kept as stored; `edit --rot6d` makes true ones."
        )
    pictures = (picture for recording in kept for picture in recording.pictures.values())
    if dataset.paths(names.IMAGES.rstrip("/")) and any(isinstance(p, str) for p in pictures):
        details["missing_frames"] = "black, where convert_droid.py ran out of video"
    images = [dataset[path] for path in dataset.paths(names.IMAGES.rstrip("/"))]
    if is_default and images and images[0].row_bytes > _LARGE_PICTURE_BYTES:
        size = sum(image.row_bytes for image in images) * dataset.steps
        log.info(
            f"{dataset.name}: its pictures take {size / 1e9:,.1f} GB before compression. "
            "--image-size 128x128 shrinks them, and --cameras none leaves them out."
        )
    (source,) = dataset.manifest.sources
    source = replace(source, details={**source.details, **details})
    return replace(dataset, manifest=replace(dataset.manifest, sources=(source,)))
