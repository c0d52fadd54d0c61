"""What a table's other columns say of its episodes: their tasks, and their rate."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from offlinekit.base.messages import log
from offlinekit.base.types import TEXT, Array, FloatArray
from offlinekit.dataset.change import assign_column
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import views
from offlinekit.formats.tables.cells import filled_down

_INSTRUCTIONS = ("language", "instruction", "language_instruction", "task")
_TASKS = ("task", "task_name", "task_id")
_TIME = re.compile(
    r"(time_?stamps?|time|stamp|elapsed|t(?=[ _(\[]))"
    r"[ _(\[]*(?P<unit>s|sec|seconds|ms|us|ns)?[)\]]?",
    re.IGNORECASE,
)
_SECONDS = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}
# The seconds from 1970 until 2001, and until 2096. A clock's readings lie between.
_EARLIEST, _LATEST = 1e9, 4e9


def with_tasks(dataset: Dataset) -> Dataset:
    """A task that is the same in all of an episode's rows, or is in its first alone, is its own."""
    titles = {
        path.removeprefix("infos/").lower().replace(" ", "_"): path for path in dataset.fields
    }
    for title in dict.fromkeys((*_INSTRUCTIONS, *_TASKS)):
        if title not in titles or dataset[titles[title]].row_shape:
            continue
        cells = dataset[titles[title]][:]
        is_text = cells.dtype == TEXT
        is_blank = cells == "" if is_text else np.isnan(cells)
        # A merged cell may span several episodes.
        firsts = filled_down(cells[dataset.first_rows]) if is_text else cells[dataset.first_rows]
        if is_blank.all() or not (is_blank | (cells == firsts.repeat(dataset.lengths))).all():
            continue
        dataset = dataset.with_rows({titles[title]: views.per_step(firsts, dataset.offsets)})
        if title in _TASKS:
            dataset = assign_column(dataset, f"attrs/{title}", firsts)
        if title in _INSTRUCTIONS and is_text and "language" not in dataset.columns:
            dataset = assign_column(dataset, "language", firsts)
    return dataset


def is_time(title: str) -> bool:
    return bool(_TIME.fullmatch(title))


def with_rate(dataset: Dataset) -> Dataset:
    """Record the rate, if a column of times has a known unit and goes on evenly."""
    for path in dataset.paths("infos"):
        match = _TIME.fullmatch(path.rpartition("/")[2])
        if match is None or dataset[path].row_shape:
            continue
        seconds = _in_seconds(dataset[path][:], (match["unit"] or "").lower())
        gaps = np.delete(np.diff(seconds), dataset.last_rows[:-1]) if len(seconds) else seconds
        usual = np.median(gaps) if len(gaps) else 0
        even = gaps[np.abs(gaps - usual) <= usual / 2]
        if not usual > 0 or len(even) < 0.9 * len(gaps):
            continue
        rate = float(1 / even.mean())
        # A clock jitters, and times are rounded. 29.97 is still not 30.
        is_whole = abs(rate - round(rate)) <= rate * max(5e-4, even.std() * rate / len(even) ** 0.5)
        rate = round(rate) if is_whole else float(f"{rate:.4g}")
        log.info(f"{dataset.name}: {path} gives a rate of {rate:g} steps per second.")
        return replace(dataset, manifest=dataset.manifest.with_fps(float(rate), dataset.name))
    return dataset


def _in_seconds(times: Array, unit: str) -> FloatArray:
    """Return times in seconds, or none if neither their name nor their size shows the unit."""
    if times.dtype == TEXT:
        with suppress(ValueError):
            # Only differences count, so the time zone does not.
            local = [re.sub(r"(Z|[+-]\d\d:?\d\d)$", "", text) for text in times]
            moments = np.array(local, "datetime64[ns]")
            return np.asarray((moments - moments[0]) / np.timedelta64(1, "s"))
        return np.empty(0)
    numbers = times.astype(np.float64)
    if unit:
        return numbers * _SECONDS.get(unit, 1.0)
    for factor in (1.0, *_SECONDS.values()):
        if _EARLIEST < numbers[0] * factor < _LATEST:
            return numbers * factor
    # Steps less than 1 apart are in seconds. Any others may be a count, or milliseconds.
    is_short = len(numbers) > 1 and np.median(np.abs(np.diff(numbers))) < 1
    return numbers if is_short else np.empty(0)
