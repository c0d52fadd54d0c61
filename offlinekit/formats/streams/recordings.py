"""Makes a dataset of recordings, each of which has streams and becomes an episode."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, counted, listing, log
from offlinekit.base.types import Json
from offlinekit.dataset.dataset import Dataset, Variable
from offlinekit.dataset.manifest import Source
from offlinekit.dataset.take import take
from offlinekit.fields import paths, views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.formats.assemble import assemble
from offlinekit.formats.assemble.episodes import ArrayEpisode, Episode, Episodes
from offlinekit.formats.streams.align import RATE_TOLERANCE, Aligned, Use, align
from offlinekit.formats.streams.options import StreamOptions
from offlinekit.formats.streams.stream import SECOND, Streams
from offlinekit.formats.streams.survey import UnchosenError
from offlinekit.storage.inputs import reading

# An action that is held for this many of its stream's periods may be one of a dead publisher.
_LONG_HELD = 10
# What is not wanted is never asked for, but `keep` and `drop` must find its name.
_UNREAD: Field = ArrayField(np.empty(0))


class Recording(ABC):
    """One run of a recorder. It is pickled, so it holds paths and no open files.

    Args:
        name: Its name within the source.
        where: How messages refer to it.
        files: All the files that it is made of.
    """

    def __init__(self, name: str, where: str, files: Sequence[Path]) -> None:
        self.name, self.where, self.files = name, where, files

    @abstractmethod
    def streams(self) -> Streams:
        """Return the chosen streams, or raise `DataError` if the recording is bad."""


@dataclass(frozen=True)
class _Steps:
    aligned: Aligned
    # Its fields are emptied: the messages that no step uses are not kept.
    streams: Streams


def read_recordings(
    recordings: Sequence[Recording], source: Source, options: StreamOptions, where: str
) -> Dataset:
    chosen = recordings[: options.limit]
    results = list(
        runner.in_processes(partial(_steps_or_fault, options), chosen, "Reading streams")
    )
    _fill_in_events(results)
    _match_columns(results, recordings)
    rate = _common_rate(results, recordings)
    dataset = assemble(_Episodes(where, recordings, results), replace(source, fps=rate), options)

    kept = [results[index] for index in dataset.columns["source_episode"]]
    sound = [each for each in kept if isinstance(each, _Steps)]
    details = _details(sound)
    (source,) = dataset.manifest.sources
    sources = (replace(source, details=source.details | details),)
    dataset = replace(dataset, manifest=replace(dataset.manifest, sources=sources))
    _note_timing(dataset.name, sound, details, rate)
    return _without_stale_steps(dataset, sound, details)


def _steps_or_fault(options: StreamOptions, recording: Recording) -> _Steps | str:
    try:
        with reading(recording.where):
            streams = recording.streams()
            aligned = _ended(align(streams, options, recording.where), recording.where)
        return _Steps(aligned, replace(streams, fields={}, clock=None))
    except UnchosenError:
        raise
    except DataError as error:
        return error.message


def _ended(aligned: Aligned, where: str) -> Aligned:
    """A flag that is raised and stays so ends the episode, though the recorder ran on."""
    fields, steps = dict(aligned.fields), len(aligned.times)
    for path in paths.FLAGS:
        if path in fields:
            flags = fields[path][:].reshape(len(aligned.times), -1).any(axis=1)
            fields[path], rows = ArrayField(flags), np.flatnonzero(flags)
            if len(rows) and aligned.is_fresh[rows[0] : rows[-1] + 1].sum() > len(rows):
                raise DataError(
                    f"{where}: {path} is set at steps {listing(rows, 3)}, but a recording is one "
                    "episode. Record each on its own, or read the flag as an info."
                )
            steps = min(steps, rows[0] + 1) if len(rows) else steps
    fields = {path: views.first_rows(field, steps) for path, field in fields.items()}
    times, is_fresh, stalls = aligned.times[:steps], aligned.is_fresh[:steps], aligned.stalls
    return Aligned(times, fields, is_fresh, stalls[stalls < steps], aligned.rate, aligned.uses)


def _fill_in_events(results: list[_Steps | str]) -> None:
    """An event that some recordings have, and others not, did not happen in those."""
    sound = [each for each in results if isinstance(each, _Steps)]
    examples: dict[str, Field] = {}
    for each in sound:
        examples |= each.aligned.fields
    for each in sound:
        for path, fault in each.streams.silent.items():
            if path not in examples:
                raise DataError(fault)
            like = examples[path]
            zeros = np.zeros((len(each.aligned.times), *like.row_shape), like.dtype)
            each.aligned.fields[path] = views.with_description(ArrayField(zeros), like.description)


def _match_columns(results: list[_Steps | str], recordings: Sequence[Recording]) -> None:
    """Put columns of the same names in one order, in all recordings and all fields.

    A recording whose columns have other names than those of most is bad.
    """
    orders: dict[frozenset[str], tuple[str, ...]] = {}
    counts: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    sound = {i: each.aligned.fields for i, each in enumerate(results) if isinstance(each, _Steps)}
    for fields in sound.values():
        for path, field in fields.items():
            names = field.description.names
            if names and all(names) and len(set(names)) == len(names):
                order = orders.setdefault(frozenset(names), names)
                fields[path] = _in_order(field, names, order)
                counts[path][order] += 1

    for index, fields in sound.items():
        for path in counts.keys() & fields.keys():
            ((usual, _),) = counts[path].most_common(1)
            differing = set(usual).symmetric_difference(fields[path].description.names or usual)
            if differing:
                results[index] = (
                    f"{recordings[index].where} has other columns of {path} than most recordings: "
                    f"it differs in {listing(sorted(differing))}."
                )


def _in_order(field: Field, names: tuple[str, ...], order: tuple[str, ...]) -> Field:
    if names == order:
        return field
    columns = [names.index(name) for name in order]
    meaning = field.description.of_columns(columns)
    return views.with_description(ArrayField(field[:][..., columns]), meaning)


def _common_rate(results: list[_Steps | str], recordings: Sequence[Recording]) -> float | None:
    """Return the rate of most recordings. Any that has another is bad."""
    rates = {}
    for index, each in enumerate(results):
        if isinstance(each, _Steps) and each.aligned.rate:
            rates[index] = each.aligned.rate
    if not rates:
        return None
    usual = sorted(rates.values())[len(rates) // 2]
    for index, rate in rates.items():
        if abs(rate - usual) > RATE_TOLERANCE * usual:
            results[index] = (
                f"{recordings[index].where} has {rate:.3g} steps a second, where most have "
                f"{usual:.3g}. Bring all to one rate with " + Setting("fps", round(usual, 1)) + "."
            )
    # A measured 29.98 is a camera of 30, and trainers want the whole number.
    return float(round(usual)) if abs(usual - round(usual)) < usual / 100 else float(f"{usual:.4g}")


class _Episodes(Episodes):
    batch_size = 4096  # The work is done already.

    def __init__(
        self, where: str, recordings: Sequence[Recording], results: list[_Steps | str]
    ) -> None:
        super().__init__(where, [recording.name for recording in recordings])
        self.recordings, self.results = recordings, results

    def open(self, index: int) -> Episode:
        result = self.results[index]
        if isinstance(result, str):
            raise DataError(result)
        aligned, streams = result.aligned, result.streams
        start = {"start_time": aligned.times[0] / SECOND} if streams.times else {}
        arrays = dict.fromkeys(streams.unread, _UNREAD) | aligned.fields
        return ArrayEpisode(arrays, {**start, **streams.columns}, len(aligned.times))

    def place(self, index: int) -> str:
        return self.recordings[index].where

    def files(self, index: int) -> Iterable[Path]:
        return self.recordings[index].files


def _details(sound: list[_Steps]) -> Json:
    """Return what the manifest says of each stream, over all recordings."""
    times = sorted({each.streams.times for each in sound if each.streams.times})
    if not times:
        return {}
    uses: dict[tuple[str, str], list[Use]] = defaultdict(list)
    for each in sound:
        for use in each.aligned.uses:
            uses[use.field, use.stream].append(use)
    streams = []
    for (path, name), group in uses.items():
        entry: Json = {"stream": name, "field": path}
        entry["rate"] = round(float(np.median([use.rate for use in group])), 2)
        entry["mean_age"] = round(float(np.mean([use.mean_age for use in group])), 6)
        entry["largest_age"] = round(max(use.largest_age for use in group), 6)
        for count in ("messages", "dropped", "repeated", "too_old"):
            entry[count] = sum(getattr(use, count) for use in group)
        streams.append(entry)
    return {"times": " and ".join(times), "streams": streams}


def _note_timing(name: str, sound: list[_Steps], details: Json, rate: float | None) -> None:
    if not details:
        return
    log.info(f"{name}: lined the streams up by their {details['times']}.")
    delays = defaultdict(list)
    for each in sound:
        for stream, delay in each.streams.delays.items():
            delays[stream].append(delay)
    for stream, of_recordings in delays.items():
        delay = float(np.median(of_recordings))
        if rate and delay * rate > 1:
            log.info(
                f"{name}: {stream} was logged {delay:.3g} s after its stamps, so its messages are "
                "that much older than their steps. Stamps count only if every stream has them."
            )
    for entry in details["streams"]:
        is_action = paths.root_of(entry["field"]) == "actions"
        if is_action and entry["largest_age"] * entry["rate"] > _LONG_HELD:
            log.info(
                f"{name}: {entry['stream']} falls silent for up to {entry['largest_age']:.3g} s, "
                "and its last command is the action meanwhile."
            )


def _without_stale_steps(dataset: Dataset, sound: list[_Steps], details: Json) -> Dataset:
    late = [each for each in details.get("streams", ()) if each["too_old"]]
    if late:
        counts = (f"{counted(each['too_old'], 'step')} for {each['stream']}" for each in late)
        log.info(
            f"{dataset.name}: left out the steps at which an observation is too old: "
            f"{listing(counts)}. " + Setting("max_age") + " allows more."
        )
    is_fresh = np.concatenate([each.aligned.is_fresh for each in sound])
    is_last = ~np.append(is_fresh[1:], False)
    is_last[dataset.last_rows] = True
    for each, first in zip(sound, dataset.first_rows, strict=True):
        is_last[first + each.aligned.stalls] = True
    stops = np.flatnonzero(is_fresh & is_last) + 1
    if len(stops) == dataset.episodes and is_fresh.all():
        return dataset
    is_first = np.append(True, (is_last | ~is_fresh)[:-1])
    starts = np.flatnonzero(is_fresh & is_first)
    pieces = counted(len(starts), "piece")
    log.info(f"{dataset.name}: gaps cut {counted(dataset.episodes, 'episode')} into {pieces}.")
    cut = take(dataset, starts, stops)
    # The row after a piece is the stale one, so it is no final observation.
    variables = {path: Variable(each.rows) for path, each in cut.variables.items()}
    return replace(cut, variables=variables)
