"""Lower the rate of steps, and keep episodes whole."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, UsageError, log
from offlinekit.base.options import Option
from offlinekit.base.types import Array, FloatArray, IndexArray
from offlinekit.dataset import derived, history, timing
from offlinekit.dataset import reduce as per_episode
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.dataset import Dataset, variables_of
from offlinekit.dataset.manifest import Source
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.weights import with_shares_kept
from offlinekit.edits.edit import Unrecorded
from offlinekit.fields import paths, views
from offlinekit.fields.columns import some_columns, split_columns
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import column_count
from offlinekit.stages.stage import stage

Rule: TypeAlias = Literal["first", "last", "sum", "mean", "min", "max"]

_OPERATIONS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
# Keeps 3 * (10 / 3) from being rounded down to 9.
_SLACK = 1e-9


def _check(given: Mapping[str, Any]) -> None:
    if ("every" in given) == ("fps" in given):
        raise UsageError("Give either --every or --fps.")
    if given.get("fps", 1) <= 0:
        raise UsageError("--fps must be above 0.")


@stage(check=_check)
def resample(
    dataset: Dataset,
    /,
    *,
    every: Annotated[int | None, Option("K", least=1, most=1 << 31)] = None,
    fps: Annotated[float | None, Option("F")] = None,
    rule: Annotated[Mapping[str, Rule], Option("FIELD=RULE")] = {},
) -> Dataset:
    """Merge each few steps into one, and keep episodes whole.

    A new step has the observation and the action of the first step that it covers, the sum of their
    rewards, and a flag if any of them has it. An episode's last one may cover fewer.

    Args:
        dataset: A dataset, a path or an id.
        every: Merge this many steps into one.
        fps: Or go down to this many steps per second, from the rate that each source records.
        rule: How to merge a field, group or glob, or some columns, as in actions[0:6]=sum for
            actions that are deltas. A later one wins.

    Examples:
        offlinekit resample droid.hdf5 -o slow.hdf5 --fps 5
        offlinekit resample arm.hdf5 -o out.hdf5 --every 3 --rule 'actions[0:6]=sum'
    """
    refuse_if_absorbed(dataset, "resample it")
    sources = dataset.manifest.sources
    ratios = np.full(len(sources), float(every or 1))
    if fps is not None:
        used = np.unique(dataset.columns["source"])
        ratios[used] = [_ratio(sources[number], fps, dataset.name) for number in used]
    of_episodes = ratios[dataset.columns["source"]]
    lengths = _steps_of(dataset.lengths, of_episodes)
    # The row at which each new step starts, and then the number of rows.
    places = np.arange(lengths.sum()) - np.repeat(views.offsets_of(lengths)[:-1], lengths)
    starts = (places * np.repeat(of_episodes, lengths) + _SLACK).astype(np.int64)
    edges = np.append(np.repeat(dataset.first_rows, lengths) + starts, dataset.steps)

    rules, slower = _rules(dataset, rule), tuple(map(_slower, sources, ratios.tolist()))
    _warn_of_deltas(dataset, rules)
    result = replace(
        _merged(dataset, rules, edges),
        lengths=lengths,
        columns=_columns(dataset, lengths, of_episodes),
    )
    manifest = replace(result.manifest, sources=slower)
    if rules.get("rewards", ["sum"]) != ["sum"]:
        manifest = manifest.with_edits(Unrecorded("rewards", "`resample`"))
    return with_shares_kept(dataset, _derived_again(replace(result, manifest=manifest), rules))


def _ratio(source: Source, fps: float, where: str) -> float:
    """Return how many of a source's steps make one at the rate `fps`."""
    if source.fps is None:
        raise DataError(
            f"{where}: its source {source.name} does not say how many steps it has per second. "
            "Use --every, or first state the rate with `convert --fps 30`."
        )
    if source.fps < fps:
        raise DataError(
            f"{where}: its source {source.name} has {source.fps:g} steps per second, and no steps "
            f"are made up. Give --fps {source.fps:g} or less."
        )
    ratio = source.fps / fps
    if abs(ratio - round(ratio)) > _SLACK:
        log.info(
            f"{source.name}: from {source.fps:g} to {fps:g} per second, a new step covers "
            f"{int(ratio)} or {int(ratio) + 1} old ones."
        )
    return ratio


def _steps_of(old_steps: Array, ratios: FloatArray) -> IndexArray:
    """Return how many new steps it takes to cover some old ones."""
    return np.asarray(np.ceil(old_steps / ratios - _SLACK / ratios), np.int64)


def _slower(source: Source, ratio: float) -> Source:
    limit = source.step_limit and int(_steps_of(np.array(source.step_limit), np.array(ratio)))
    return replace(source, fps=source.fps and round(source.fps / ratio, 9), step_limit=limit)


def _columns(dataset: Dataset, lengths: IndexArray, ratios: FloatArray) -> dict[str, Array]:
    """Count the columns that hold step numbers in the new steps."""
    columns, wholes = dict(dataset.columns), Wholes(dataset)
    # Pieces are laid out again from the gaps between them, so that none overlaps the next.
    gaps = columns["first_step"] - np.roll(columns["first_step"] + dataset.lengths, 1)
    gaps[wholes.first_pieces] = columns["first_step"][wholes.first_pieces]
    ends = np.cumsum(_steps_of(gaps, ratios) + lengths)
    earlier = np.append(0, ends)[wholes.first_pieces][wholes.of_episode]
    columns["first_step"] = ends - earlier - lengths
    if "segments" in columns:
        ends_at_last_step = columns["segments"][:, -1] == dataset.lengths - 1
        last = (lengths - ends_at_last_step)[:, None]
        columns["segments"] = np.minimum(_steps_of(columns["segments"], ratios[:, None]), last)
    return columns


def _rules(dataset: Dataset, given: Mapping[str, str]) -> dict[str, list[str]]:
    """Return each field's rule, or one for each of its columns."""
    rules = {path: [_usual_rule(dataset, path)] for path in dataset.fields}
    for key, rule in given.items():
        pattern, chosen = split_columns(key, dataset.fields)
        for path in paths.matching(dataset.fields, pattern, dataset.name):
            field, where = dataset[path], f"{dataset.name}: {path}"
            is_amount = field.kind in ("float", "integer", "bool")
            if path in paths.FLAGS or (rule in _OPERATIONS and not is_amount):
                if path == pattern:
                    raise DataError(f"{where} cannot be merged by {rule}. Leave out its --rule.")
            elif chosen is None:
                rules[path] = [rule]
            else:
                by_column = np.resize(np.array(rules[path], object), column_count(field.row_shape))
                by_column[some_columns(field, chosen, "--rule", where)] = rule
                rules[path] = by_column.tolist()
    for path, own in rules.items():
        if "sum" in own and not dataset.manifest.keeps_sums(path):
            raise DataError(
                f"{dataset.name}: {path} has been shifted or clipped, so its sums would be on no "
                "known scale. Resample before `edit` and `normalize`, or use "
                f"--rule {path}=mean"
            )
    return rules


def _warn_of_deltas(dataset: Dataset, rules: Mapping[str, list[str]]) -> None:
    edits = history.options_of(dataset.manifest.history, "edit")
    moving = (*dataset.paths("observations"), *dataset.paths("actions"))
    if any("delta" in each for each in edits) and not any("sum" in rules[path] for path in moving):
        log.warning(
            f"{dataset.name}: `edit --delta` made some values changes per step, and a merged step "
            "keeps only one of them. Resample before that edit, or sum those columns with --rule."
        )


def _usual_rule(dataset: Dataset, path: str) -> str:
    if path in paths.FLAGS:
        return "max"
    if path == "rewards" or derived.to_go_path(path) in dataset:
        return "sum"
    if path == timing.success_path(dataset):
        return "max"
    return "last" if dataset[path].description.timing == "after" else "first"


def _merged(dataset: Dataset, rules: Mapping[str, list[str]], edges: IndexArray) -> Dataset:
    """Return the dataset with merged fields. The caller puts the episodes' lengths right."""
    firsts, lasts = views.Runs.of_rows(edges[:-1]), views.Runs.of_rows(edges[1:] - 1)
    fields, finals = {}, dict(dataset.finals)
    for path, own in rules.items():
        field = dataset[path]
        if set(own) == {"first"}:
            fields[path] = views.take(field, firsts)
            continue
        if paths.is_under(path, "infos") and path in finals:
            # Merge what the steps led to, which leaves out the row of the reset.
            field = views.described(timing.after_step(dataset, path), timing="after")
        if not paths.is_under(path, "observations"):
            finals.pop(path, None)
        if {"sum", "mean"} & {*own}:
            field = views.described(field, space=None)
        fields[path] = views.take(field, lasts) if own == ["last"] else _Merged(field, edges, own)
        if path in finals:
            values = views.cast(finals[path].values, fields[path].dtype)
            finals[path] = replace(finals[path], values=values)
    return replace(
        dataset,
        variables=variables_of(fields, finals),
        step_masks={name: views.take(mask, firsts) for name, mask in dataset.step_masks.items()},
    )


class _Merged(Field):
    """Row i is made of the rows `edges[i]:edges[i + 1]` of a field, by a rule for each column."""

    def __init__(self, base: Field, edges: IndexArray, rules: list[str]) -> None:
        self.below, self.edges, self.rules = (base,), edges, rules
        self.shape, self.dtype = (len(edges) - 1, *base.row_shape), base.dtype
        if base.dtype.kind != "f" and {"sum", "mean"} & {*rules}:
            self.dtype = np.dtype(np.float64 if "mean" in rules else np.int64)
        self.description = base.description
        if self.dtype != base.dtype:
            self.description = replace(base.description, kind=None)
        # So many rows are made of about one block of the field.
        self._rows_at_once = max(1, base.block_rows // int(np.diff(edges).max()))

    def read(self, start: int, stop: int) -> Array:
        result = self.empty(stop - start)
        for low, high in pairwise([*range(start, stop, self._rows_at_once), stop]):
            edges = self.edges[low : high + 1]
            rows = self.below[0].read(int(edges[0]), int(edges[-1]))
            for rule in set(self.rules):
                is_chosen = np.array([each == rule for each in self.rules])
                merged = _merge(rule, rows, edges - edges[0])
                np.copyto(result[low - start : high - start], merged, "unsafe", where=is_chosen)
        return result


def _merge(rule: str, rows: Array, edges: IndexArray) -> Array:
    if rule in ("first", "last"):
        return rows[edges[:-1] if rule == "first" else edges[1:] - 1]
    if rule in ("sum", "mean"):
        rows = rows.astype(np.float64 if rows.dtype.kind == "f" or rule == "mean" else np.int64)
    merged: Array = _OPERATIONS[rule].reduceat(rows, edges[:-1])
    return (merged.T / np.diff(edges)).T if rule == "mean" else merged


def _derived_again(dataset: Dataset, rules: Mapping[str, list[str]]) -> Dataset:
    """Put right the fields that `derive` made of the old steps, or leave them out."""
    fields = dict(dataset.fields)
    if "timesteps" in fields:
        fields["timesteps"] = per_episode.source_steps(dataset)
    for path in dataset.paths("next_actions"):
        if path.removeprefix("next_") in dataset:
            fields[path] = dataset.successors(path.removeprefix("next_"))
    terms = derived.sums_to_go(dataset)
    for path in [path for path in fields if path.endswith("_to_go")]:
        if dataset[path].description.origin.setting not in (None, 1.0):
            fault = "was discounted by the old steps"
        elif set(rules.get(terms.get(path, ""), ["sum"])) != {"sum"}:
            fault = f"is the sum of the {terms[path]} as they were"
        else:
            continue
        del fields[path]
        log.warning(f"{dataset.name}: left out {path}, which {fault}. Derive it after `resample`.")
    return dataset.with_rows(fields).with_fields(fields)
