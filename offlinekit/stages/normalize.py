"""Compute (x - offset) / scale on fields, and record how."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, Setting, UsageError, listing, log, warn
from offlinekit.base.options import Option
from offlinekit.base.types import Array, BoolArray, FloatArray, PathLike, Shape
from offlinekit.dataset import splits
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import apply, changeable
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.reduce import known_returns
from offlinekit.edits.affine import Affine, PerSource, Undo, from_normalization
from offlinekit.edits.edit import Edit, Transform
from offlinekit.edits.pictures import SwapRedBlue
from offlinekit.fields import paths
from offlinekit.fields.columns import Columns, check_columns, columns_by_field
from offlinekit.fields.meaning import Meaning, column_count, conflicting_column
from offlinekit.measure.columns import (
    METHODS,
    broadcastable,
    edited_differences,
    figures_of,
    is_all_padding,
    offset_and_scale,
    spread,
)
from offlinekit.measure.files import StoredStatistics
from offlinekit.stages import targets
from offlinekit.stages.stage import stage

# A field that is named with no method has "".
Method: TypeAlias = Literal["standard", "min-max", "quantile", "return-range", "none", ""]

_STATS, _FIELD, _LEAVE = Setting("stats"), Setting("field"), Setting("leave")
_INVERSE = Setting("inverse", True)


def _check(given: Mapping[str, Any]) -> None:
    if given.get("clip", 1) <= 0:
        raise UsageError(
            Setting("clip") + " must be above 0: results are clipped to between -C and C."
        )
    for name in ("stats", "inverse"):
        if "mask" in given and name in given:
            raise UsageError(
                "{mask} says where to take figures from, and with {other} none are taken. Leave "
                "out one of the two.",
                mask=Setting("mask"),
                other=Setting(name),
            )
    undoes_record = "inverse" in given and "stats" not in given
    if undoes_record and any(name in given for name in ("eps", "leave", "clip")):
        raise UsageError(_INVERSE + " undoes what the file records, and takes only " + _FIELD + ".")


@stage(check=_check)
def normalize(
    dataset: Dataset,
    /,
    *,
    field: Annotated[Mapping[str, Method], Option("NAME[=METHOD]")] = {},
    stats: Annotated[
        PathLike | Mapping[str, Any] | None, Option("FILE", takes_statistics=True)
    ] = None,
    mask: Annotated[str | None, Option("NAME")] = None,
    eps: Annotated[float, Option("E", least=0)] = 0.0,
    leave: Annotated[Mapping[str, Columns], Option("NAME=COLUMNS", check=check_columns)] = {},
    clip: Annotated[float | None, Option("C")] = None,
    inverse: bool = False,
) -> Dataset:
    """Compute (x - offset) / scale on fields and their final values, and record how.

        standard      offset = mean, scale = std + eps
        min-max       min and max go to -0.999999 and 0.999999
        quantile      q01 and q99 go to -1 and 1
        return-range  offset = 0, scale = (max return - min return) / 1000
        none          exempts a field from an earlier group or glob

    A constant column gets scale 1. A group or glob skips images, bool and text. Discrete actions
    are left as they are. Padding counts in no figure.

    Args:
        dataset: A dataset, a path or an id.
        field: A field, group or glob, and its method; a later one wins. Default:
            observations=standard.
        stats: Use these statistics, not the dataset's own: a file, what `offlinekit.stats`
            returned, or in the shell - for standard input.
        mask: Take the dataset's own figures from this mask, or from all. Default: from the training
            side, if it is split.
        eps: Added to std.
        leave: Leave these columns alone, by number or name, as in actions=-1 or actions=gripper.
        clip: Clip the normalized columns to between -C and C.
        inverse: Undo the normalization that the dataset records.

    Examples:
        offlinekit normalize mixed.hdf5 -o normalized.hdf5 --eps 1e-3
        offlinekit normalize demo.hdf5 -o out.hdf5 --stats stats.json --field actions=min-max
    """
    refuse_if_absorbed(dataset, "undo its normalization" if inverse else "normalize it")
    stored = None if stats is None else StoredStatistics.of(stats)
    if stored:
        dataset = replace(dataset, inputs=dataset.inputs + stored.inputs)
    if inverse:
        edits = _inverses(dataset, field, stored, eps, leave)
    else:
        fitted = dataset if stored else splits.on_side(dataset, mask, "Taking figures from")
        edits = []
        for path, method, left in _plan(dataset, field, leave):
            edits.append(_step(fitted, path, stored, method or "standard", eps, left, clip))
            if stored:
                _require_same_scale(dataset, path, stored)
                _require_same_forms(dataset, path, stored)
    return apply(dataset, *edits)


def _plan(
    dataset: Dataset, field: Mapping[str, str], leave: Mapping[str, Columns]
) -> list[tuple[str, str, BoolArray | None]]:
    """Return each field to normalize, with its method and the columns to leave alone."""
    methods = _methods(dataset, field)
    left_alone = _left_alone(dataset, leave, methods)
    plan = []
    for path, method in methods.items():
        if targets.holds_discrete_actions(dataset, path):
            targets.note_discrete(dataset, path, "normalized")
        else:
            plan.append((path, method, left_alone.get(path)))
    return plan


def _methods(dataset: Dataset, field: Mapping[str, str]) -> dict[str, str]:
    """Return the method of each field to normalize."""
    methods: dict[str, str] = {}
    covered = []
    # The default stands for a group, even if observations are one image.
    for pattern, method in (field or {"observations*": ""}).items():
        methods |= dict.fromkeys(targets.numeric(dataset, pattern), method)
        covered += changeable(dataset, pattern)
    targets.refuse_doubtful_images(dataset, [path for path in covered if path not in methods])
    methods = {path: method for path, method in methods.items() if method != "none"}
    if not methods:
        raise DataError(
            f"{dataset.name}: {listing(field or ['observations'])} holds nothing to normalize. "
            "Text never is, and an image or bool field only if " + _FIELD + " names it exactly."
        )
    return methods


def _left_alone(
    dataset: Dataset, leave: Mapping[str, Columns], methods: Mapping[str, str]
) -> dict[str, BoolArray]:
    """Return, for each field that `--leave` touches, whether each column is left alone."""
    left: dict[str, BoolArray] = {}
    for pattern, chosen in leave.items():
        fields = paths.matching(methods, pattern, f"{dataset.name}: " + _LEAVE)
        by_field = columns_by_field(dataset.fields, pattern, fields, chosen, _LEAVE, dataset.name)
        for path, columns in by_field.items():
            is_left = left.setdefault(path, np.zeros(dataset.fields[path].row_shape[-1:], bool))
            is_left.reshape(-1)[columns] = True
    return left


def _step(
    dataset: Dataset,
    path: str,
    stored: StoredStatistics | None,
    method: str,
    eps: float,
    left: BoolArray | None,
    clip: float | None = None,
) -> Affine:
    """Return the transform that normalizes one field, but for the columns that are `left`."""
    offset, scale = offset_and_scale(method, _figures(dataset, path, method, stored, left), eps)
    bound = np.array(clip or np.inf)
    if left is not None and left.any():
        offset, scale = np.where(left, 0.0, offset), np.where(left, 1.0, scale)
        bound = np.where(left, np.inf, bound)
    if not (np.isfinite(offset).all() and np.isfinite(scale).all()):
        raise DataError(
            f"{stored.name if stored else dataset.name}: a column of {path} has no finite "
            "figures to normalize by. Leave it alone with " + _LEAVE + ", or find the cause with "
            "`check`."
        )
    eps = eps if method == "standard" else 0.0
    return Affine(path, method, offset, scale, eps, (-bound, bound) if clip else None)


def _figures(
    dataset: Dataset,
    path: str,
    method: str,
    stored: StoredStatistics | None,
    left: BoolArray | None,
) -> Callable[[str], FloatArray]:
    """Return a function that gives a figure, such as "mean", shaped to broadcast against a row."""
    field = dataset[path]
    if method == "return-range":
        if stored:
            return stored.of_returns
        dataset.require_episodes("The range of returns")
        wholes = Wholes(dataset)
        wholes.note_cuts(wholes.lack_steps, "the range of returns")
        returns = known_returns(dataset)
        _require_finite(dataset, "rewards", np.asarray((~np.isfinite(returns)).sum()), None)
        of_returns = spread(returns)
        return lambda name: np.array(of_returns[name], np.float64)
    if stored:
        return lambda name: stored.figure(path, name, field)
    figures = figures_of(field, quantiles=method == "quantile", real=dataset.variable(path).real)
    _require_finite(dataset, path, broadcastable(figures["nan"] + figures["inf"], field), left)
    # A column of nothing but padding is a constant 0, and so stays as it is.
    is_padding = is_all_padding(figures)
    return lambda name: broadcastable(np.where(is_padding, 0.0, figures[name]), field)


def _require_finite(dataset: Dataset, path: str, faults: Array, left: BoolArray | None) -> None:
    """`faults` counts the NaN and infinite values in each column."""
    if left is not None:
        faults = np.where(left, 0, faults)
    if faults.any():
        raise DataError(
            "{name}: {path} holds NaN or infinity, which would pass into the result. `check` shows "
            "where. Leave those episodes out with `clean` and then {select}, or leave the columns "
            "alone with {leave}.",
            name=dataset.name,
            path=path,
            select=Setting("mask", "clean", stage="select"),
            leave=_LEAVE,
        )


def _require_same_scale(dataset: Dataset, path: str, stored: StoredStatistics) -> None:
    """Refuse figures that were taken of a field on another scale than it has here."""
    ours = _moves(dataset.manifest.transforms_of(path))
    recorded = stored.transforms(path)
    # The first release's statistics do not say what they describe, and are taken to be raw.
    theirs = _moves(recorded or [])
    if from_normalization(ours) != from_normalization(theirs):
        raise _normalized_otherwise(dataset, path, stored, bool(from_normalization(ours)))
    if recorded is None or ours == theirs:
        return
    meanings = dataset[path].description, stored.meaning(path, dataset[path])
    for step in (*ours, *theirs):
        if step.is_edit and not _is_stated_alike(step, meanings, dataset[path].row_shape):
            raise DataError(
                "{name}: {path} was changed by `edit` otherwise than the values behind {stats}. "
                "Take the statistics of data with the same edits. If the edits made the two "
                "alike, say so in both with {units}, or for colours with {names}.",
                name=dataset.name,
                path=path,
                stats=stored.name,
                units=Setting("units", {path: "UNIT"}, stage="edit"),
                names=Setting("names", stage="edit"),
            )


def _is_stated_alike(step: Transform, meanings: tuple[Meaning, Meaning], row_shape: Shape) -> bool:
    """Whether both sides say what the columns that a step changed now hold.

    That they say the same is checked when the figures are read.
    """
    if not isinstance(step, Affine):
        return all(meaning.names for meaning in meanings)
    if not step.fits(row_shape):
        return False
    ours, theirs = meanings
    columns = np.flatnonzero(step.moved_columns(row_shape)).tolist()
    return all(ours.unit_of(column) and theirs.unit_of(column) for column in columns)


def _require_same_forms(dataset: Dataset, path: str, stored: StoredStatistics) -> None:
    """Refuse figures of targets for differences, or those of one way to write a rotation."""
    field = dataset[path]
    ours, theirs = field.description, stored.meaning(path, field)
    count = column_count(field.row_shape)
    column = conflicting_column(ours, theirs, count)
    differences = stored.differences(path)
    if column is None and differences is not None:
        # What an edit made a difference of must be known as one on the other side too.
        edited = [*differences, *edited_differences(dataset, path)]
        unlike = (i for i in range(count) if ours.form_of(i).motion != theirs.form_of(i).motion)
        column = next((each for each in unlike if each in edited), None)
    if column is None:
        return
    raise DataError(
        "{name}: column {column} of {path} has the form {ours!r}, but {theirs!r} behind {stats}. "
        "Take the statistics of data with the same edits. If the two have one form already, state "
        "it in both with {form}.",
        name=dataset.name,
        column=field.column_label(column),
        path=path,
        ours=str(ours.form_of(column)) or "not stated",
        theirs=str(theirs.form_of(column)) or "not stated",
        stats=stored.name,
        form=Setting("form", stage="edit"),
    )


def _moves(steps: list[Transform]) -> list[Transform]:
    """Return the steps that change what a column's figures mean. A clip or a resize does not."""
    moves = []
    for step in steps:
        is_scaling = isinstance(step, Affine) and step.method != "clip"
        if is_scaling or isinstance(step, SwapRedBlue | PerSource):
            moves.append(step)
    return moves


def _normalized_otherwise(
    dataset: Dataset, path: str, stored: StoredStatistics, is_normalized: bool
) -> DataError:
    if is_normalized:
        return DataError(
            f"{dataset.name}: {path} is normalized already, unlike the values behind "
            f"{stored.name}. Leave it as it is, or first undo that with "
            + Setting("inverse", True, stage="normalize")
            + "."
        )
    return DataError(
        f"{dataset.name}: {path} is not normalized, but the values behind {stored.name} were. "
        "Give " + _STATS + " the statistics of data that is not."
    )


def _inverses(
    dataset: Dataset,
    field: Mapping[str, str],
    stored: StoredStatistics | None,
    eps: float,
    leave: Mapping[str, Columns],
) -> list[Edit]:
    """Return the edits of `inverse`."""
    _require_one_normalization(dataset, field)
    normalized = {step.field: "" for step in dataset.manifest.affines() if not step.is_edit}
    if stored is None:
        return _undo_recorded(dataset, _covered(dataset, field) if field else list(normalized))
    edits = []
    for path, method, left in _plan(dataset, field or normalized, leave):
        edits += _undo_with(dataset, path, stored, method, eps, left)
    return edits


def _covered(dataset: Dataset, field: Mapping[str, str]) -> list[str]:
    """Return the fields that `field` covers, less those whose last method is `none`."""
    methods: dict[str, str] = {}
    for pattern, method in field.items():
        methods |= dict.fromkeys(paths.matching(dataset.fields, pattern, dataset.name), method)
    return [path for path, method in methods.items() if method != "none"]


def _came_from(stored: StoredStatistics, dataset: Dataset, step: Transform) -> bool:
    """Whether a recorded normalization is what these statistics give."""
    if not isinstance(step, Affine) or step.method not in METHODS:
        return False
    again = _step(dataset, step.field, stored, step.method, step.eps, _left_by(step))
    return replace(again, clip=step.clip) == step


def _left_by(step: Affine) -> BoolArray:
    return np.asarray((step.offset == 0) & (step.scale == 1))


def _require_one_normalization(dataset: Dataset, field: Mapping[str, str]) -> None:
    for path in _covered(dataset, field) if field else dataset.fields:
        if any(isinstance(step, PerSource) for step in dataset.manifest.transforms_of(path)):
            raise DataError(
                f"{dataset.name}: {path} is normalized differently in each source, so there is no "
                "one inverse. Undo it in each input, before `mix`."
            )


def _undo_recorded(dataset: Dataset, fields: list[str]) -> list[Edit]:
    """Undo each field's transforms back to its first normalization; all, if it has none."""
    affines = dataset.manifest.affines
    recorded = {path: affines(path) for path in fields if affines(path)}
    if not recorded:
        raise DataError(
            f"{dataset.name}: it records no normalization to undo. "
            "Give the statistics that were used with " + _STATS + "."
        )
    edits = []
    for steps in recorded.values():
        edits += _undo(dataset, from_normalization(steps) or steps)
    log.info(f"Undid the normalization of {listing(recorded)}.")
    return edits


def _undo_with(
    dataset: Dataset,
    path: str,
    stored: StoredStatistics,
    method: str,
    eps: float,
    left: BoolArray | None,
) -> list[Edit]:
    """Compute `x * scale + offset` from statistics, by the method that the file records if any."""
    steps, edits = dataset.manifest.affines(path), []
    places = [i for i, step in enumerate(steps) if not step.is_edit and step.method != "inverse"]
    for place in reversed(places):
        if method in ("", steps[place].method) and _came_from(stored, dataset, steps[place]):
            return _undo(dataset, steps[place:])
    if places:
        last = steps[places[-1]]
        if last.method not in METHODS or method not in ("", last.method):
            raise DataError(
                f"{dataset.name}: the normalization that {path} records is {last.method}, not "
                f"{method or 'standard'}. To undo what is recorded, leave out " + _STATS + "."
            )
        warn(
            "inverse-of-other-statistics",
            f"{dataset.name}: {path} was not normalized with {stored.name}, so its values will not "
            "be the original ones. For those, leave out " + _STATS + ".",
        )
        edits = _undo(dataset, steps[places[-1] + 1 :])
        method, eps = last.method, eps or last.eps
        if left is None:
            left = _left_by(last)
    step = _step(dataset, path, stored, method or "standard", eps, left)
    return [*edits, Undo(path, step)]


def _undo(dataset: Dataset, last_steps: list[Affine]) -> list[Edit]:
    """Return the edits that undo the last steps of one field."""
    for step in reversed(last_steps):
        if step.clip is not None:
            warn(
                "clip-not-undone",
                f"{dataset.name}: {step.field} was clipped, and what that cut off does not come "
                "back. For the original values, use the data from before that.",
            )
    return [Undo(step.field, step) for step in reversed(last_steps)]
