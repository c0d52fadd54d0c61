"""What a table's other columns say of its episodes: their tasks, and their rate."""

from dataclasses import replace

import numpy as np

from offlinekit.base.messages import log
from offlinekit.base.types import TEXT
from offlinekit.dataset.change import assign_column
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import views
from offlinekit.formats.rates import even_rate
from offlinekit.formats.tables.cells import filled_down
from offlinekit.formats.tables.times import is_time, nanoseconds

_INSTRUCTIONS = ("language", "instruction", "language_instruction", "task")
_TASKS = ("task", "task_name", "task_id")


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


def with_rate(dataset: Dataset) -> Dataset:
    """Record the rate, if a column of times has a known unit and goes on evenly."""
    for path in dataset.paths("infos"):
        title = path.rpartition("/")[2]
        if not is_time(title) or dataset[path].row_shape:
            continue
        times = nanoseconds(dataset[path][:], title)
        if times is None:
            continue
        rate = even_rate(np.delete(np.diff(times), dataset.last_rows[:-1]) / 1e9)
        if rate is None:
            continue
        log.info(f"{dataset.name}: {path} gives a rate of {rate:g} steps per second.")
        return replace(dataset, manifest=dataset.manifest.with_fps(rate, dataset.name))
    return dataset
