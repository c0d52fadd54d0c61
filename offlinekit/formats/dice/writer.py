"""Writes a dice export: float32 transitions, with the self-loops of absorbing states last."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError, Setting, UsageError, counted, listing, log, warn
from offlinekit.base.types import Array, PathLike
from offlinekit.dataset.absorbing import real_fields
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.take import take
from offlinekit.edits.affine import composed
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import cast_checked
from offlinekit.fields.field import Field
from offlinekit.formats import export, record, seal
from offlinekit.formats.format import LeftOut, Written
from offlinekit.measure.columns import figures_of
from offlinekit.storage.hdf5.writer import hdf5_output
from offlinekit.storage.numpy.files import write_npz
from offlinekit.storage.outputs import atomic_file

# Without these as they are, the episodes cannot be read back.
_ESSENTIAL = ("observations", "next_observations", "terminals")
_OWN_FIELDS = ("observations", "actions", "rewards")


def write(
    dataset: Dataset,
    target: PathLike,
    training: Dataset,
    compression: str,
    carried: Mapping[str, str],
) -> Written:
    as_npz = Path(target).suffix.lower() == ".npz"
    if as_npz and compression == "lzf":
        raise UsageError(
            "An .npz file cannot have {lzf}. Use {gzip}.",
            lzf=Setting("compression", "lzf"),
            gzip=Setting("compression", "gzip"),
        )
    with atomic_file(target, dataset.inputs, is_ours=seal.is_unchanged) as path:
        content = Export(dataset, training, carried)
        if as_npz:
            write_npz(path, content.arrays, compress=compression == "gzip")
        else:
            with hdf5_output(path, compression) as out:
                out.write_fields(content.fields)
                for name, value in content.figures.items():
                    out.write_array(name, value)
    content.report()
    return content.written()


class Export:
    """The arrays of an export. None is read until it is written."""

    def __init__(self, dataset: Dataset, training: Dataset, carried: Mapping[str, str]) -> None:
        _require_plain_arrays(dataset)
        self.dataset, self.carried = dataset, carried
        self.loops = dataset.ends_in_loop
        self.is_terminal = dataset["terminals"].take(dataset.last_rows)
        # A last row is no transition if its successor is unknown, unless that does not matter.
        self.dropped = ~dataset.has_final() & ~self.is_terminal & ~self.loops
        # Per episode, the rows that are written before the self-loops.
        self.steps = dataset.lengths - self.loops - self.dropped
        if self.steps.sum() == 0:
            raise DataError(
                f"{dataset.name}: no step has a known next observation, so there are no "
                "transitions. Check the episode boundaries with `info`."
            )
        self.figures = self._figures(training)
        self.fields = self._fields()
        self.arrays: dict[str, Field | Array] = {**self.fields, **self.figures}

    def _fields(self) -> dict[str, Field]:
        dataset = self.dataset
        experts = dataset.columns.get("expert", np.zeros(dataset.episodes, bool))
        per_step = {
            "observations": dataset["observations"],
            "actions": dataset.fields.get("actions"),
            "next_observations": dataset.successors("observations", stand_ins=True),
            "rewards": dataset.fields.get("rewards"),
            "terminals": dataset["terminals"],
            "experts": views.per_step(experts, dataset.offsets),
        }
        rows = self._rows(dataset)
        fields = {
            name: views.take(each, rows) for name, each in per_step.items() if each is not None
        }
        starts = dataset.first_rows[dataset.columns["initial"]]
        fields["initial_observations"] = views.take(dataset["observations"], starts)

        if self.carried:
            # Without the dropped rows, so that `last_step` marks the last that is written.
            written = self._without_dropped_rows()
            rows = self._rows(written)
            more = export.carried_fields(written, self.carried, reserved=self.figures)
            more = {name: views.take(each, rows) for name, each in more.items()}
            fields = export.with_carried(fields, self.carried, more, dataset.name)
        for name, each in fields.items():
            if not each.is_numeric:
                raise DataError(
                    f"{dataset.name}: the dice format holds only numbers, and {name} is "
                    f"{each.kind}. Leave it out."
                )
        return {name: _single(each, f"{dataset.name}: {name}") for name, each in fields.items()}

    def _without_dropped_rows(self) -> Dataset:
        if not self.dropped.any():
            return self.dataset
        stops = self.dataset.offsets[1:] - self.dropped
        kept = stops > self.dataset.first_rows
        return take(self.dataset, self.dataset.first_rows[kept], stops[kept])

    def _rows(self, dataset: Dataset) -> views.Runs:
        """Return the rows to write, of the dataset with or without its dropped rows."""
        loops = dataset.ends_in_loop
        steps = self.steps if dataset is self.dataset else dataset.lengths - loops
        loop_rows = dataset.last_rows[loops]
        starts = np.concatenate([dataset.first_rows, loop_rows])
        return views.Runs(starts, np.concatenate([steps, np.ones_like(loop_rows)]))

    def _figures(self, training: Dataset) -> dict[str, Array]:
        real, initial = real_fields(training), self.dataset.columns["initial"]
        figures = {
            "N": np.array(self.steps.sum()),
            "N_initial_observations": np.array(initial.sum()),
        }
        for path, name in (("observations", "observation_dim"), ("actions", "action_dim")):
            if path in real:
                figures[name] = np.array(math.prod(real[path].row_shape))
        for path, name in (("observations", "observation"), ("rewards", "reward")):
            if path in real:
                mean, std = _mean_and_std(training, real[path], path)
                figures |= {f"{name}_mean": mean, f"{name}_std": std}
        return figures

    def written(self) -> Written:
        dataset = self._without_dropped_rows()
        # For each array with a row per step: the path under which it is read back.
        read_back, own_paths = {}, {}
        for name in self.fields:
            chosen = [each for each in self.carried if paths.is_under(name, each)]
            if not chosen and name not in _OWN_FIELDS:
                continue
            read_back[name] = name if name in _OWN_FIELDS else f"infos/{name}"
            path = self.carried[chosen[0]] + name.removeprefix(chosen[0]) if chosen else name
            if path in dataset and path not in paths.END_MARKS:
                own_paths[read_back[name]] = path
        notes = {
            "paths": read_back,
            "loops": record.packed(dataset.ends_in_loop),
            "is_whole": not any(name in self.carried for name in _ESSENTIAL),
        }
        accounted_for = (*own_paths.values(), *self.carried, *paths.END_MARKS)
        left_out = LeftOut(
            fields=[path for path in dataset.fields if path not in accounted_for],
            columns=[name for name in export.own_columns(dataset) if name != "expert"],
        )
        return Written(own_paths, left_out=left_out, dataset=dataset, notes=notes)

    def report(self) -> None:
        """Say what was written and what was not."""
        dataset = self.dataset
        loops = f" and {counted(self.loops.sum(), 'self-loop')}" if self.loops.any() else ""
        log.info(f"The export holds {counted(self.steps.sum(), 'transition')}{loops}.")
        if self.dropped.any():
            log.info(f"Left out {counted(self.dropped.sum(), 'last row')} with no known successor.")
        padded = int((~dataset.has_final() & self.is_terminal).sum())
        if padded:
            log.info(f"After {counted(padded, 'terminal')}, the next observation is a stand-in.")
        late = int((dataset.columns["initial"] & (dataset.columns["first_step"] > 0)).sum())
        if not dataset.columns["initial"].any() and "initial_observations" in self.fields:
            log.info(
                "No episode starts at a reset, so initial_observations, which DICE needs, is empty."
            )
        if late and "initial_observations" in self.fields:
            log.info(
                f"{late:,} of the initial_observations are no resets, only the first steps kept."
            )


def _require_plain_arrays(dataset: Dataset) -> None:
    for root in ("observations", "actions"):
        members = dataset.paths(root)
        if members and (members != [root] or dataset[root].kind == "text"):
            raise DataError(
                f"{dataset.name}: the dice format needs {root} as one numeric array, not "
                f"{listing(members, 4)}. Join the ones you need with "
                + Setting("join", stage="edit")
                + " first."
            )


def _single(field: Field, where: str) -> Field:
    if np.can_cast(field.dtype, np.float32):
        return views.cast(field, np.float32)
    return views.Mapped(partial(cast_checked, dtype=np.dtype(np.float32), where=where), field)


def _real_values(dataset: Dataset, path: str) -> Field | None:
    """The mask of what is no padding does not fit the rows once self-loops are left out."""
    return None if dataset.manifest.absorbing_style else dataset.variable(path).real


def _mean_and_std(dataset: Dataset, field: Field, path: str) -> tuple[Array, Array]:
    """With these, `(x - mean) / (std + eps)` repeats the normalization, if there was one."""
    if dataset.manifest.is_per_source(path):
        warn(
            "per-source-figures",
            f"{dataset.name}: {path} is normalized differently in each source, so no one mean and "
            "std in the export repeats that. For live values, use Normalizer with source=.",
        )
    steps = [step for step in dataset.manifest.affines(path) if step.method != "clip"]
    if steps:
        mean, scale = composed(steps)
        std = scale - next((step.eps for step in reversed(steps) if step.eps), 0.0)
    else:
        figures = figures_of(field, quantiles=False, real=_real_values(dataset, path))
        mean, std = figures["mean"], figures["std"]
    if field.kind != "image":
        shape = field.row_shape or (1,)
        mean, std = (np.broadcast_to(x, shape).reshape(field.row_shape) for x in (mean, std))
    return np.array(mean, np.float32), np.array(std, np.float32)
