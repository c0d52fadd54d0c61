"""Compute (x - offset) / scale on fields, and record how."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, UsageError, listing, log
from offlinekit.base.options import Option
from offlinekit.base.types import BoolArray, FloatArray, PathLike
from offlinekit.dataset import reduce as per_episode
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import apply, changeable
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.pieces import Wholes
from offlinekit.edits.affine import Affine, PerSource, Undo, from_normalization
from offlinekit.edits.edit import Edit, Transform
from offlinekit.edits.pictures import SwapRedBlue
from offlinekit.fields import paths
from offlinekit.fields.columns import Columns, check_columns, columns_by_field
from offlinekit.measure import columns as per_column
from offlinekit.measure.columns import METHODS, offset_and_scale
from offlinekit.measure.files import StoredStatistics
from offlinekit.stages import targets
from offlinekit.stages.stage import stage

# A field that is named with no method has "".
Method: TypeAlias = Literal["standard", "min-max", "quantile", "return-range", "none", ""]


def _check(given: Mapping[str, Any]) -> None:
    if given.get("clip", 1) <= 0:
        raise UsageError("--clip must be above 0: results are clipped to between -C and C.")
    if "inverse" in given and "stats" not in given and given.keys() & {"eps", "leave", "clip"}:
        raise UsageError("--inverse undoes what the file records, and takes only --field.")


@stage(check=_check)
def normalize(
    dataset: Dataset,
    /,
    *,
    field: Annotated[Mapping[str, Method], Option("NAME[=METHOD]")] = {},
    stats: Annotated[
        PathLike | Mapping[str, Any] | None, Option("FILE", takes_statistics=True)
    ] = None,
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
    are left as they are.

    Args:
        dataset: A dataset, a path or an id.
        field: A field, group or glob, and its method; a later one wins. Default:
            observations=standard.
        stats: Use these statistics, not the dataset's own: a file, what `offlinekit.stats`
            returned, or in the shell - for standard input.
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
    normalized = {step.field: "" for step in dataset.manifest.affines() if not step.is_edit}
    if inverse:
        _require_one_normalization(dataset, field)
    edits: list[Edit] = []
    if inverse and stored is None:
        edits = _undo_recorded(dataset, _covered(dataset, field) if field else list(normalized))
    else:
        methods = _methods(dataset, field or (normalized if inverse else {}))
        left_alone = _left_alone(dataset, leave, methods)
        for path, method in methods.items():
            left = left_alone.get(path)
            if targets.holds_discrete_actions(dataset, path):
                targets.note_discrete(dataset, path, "normalized")
            elif stored and inverse:
                edits += _undo_with(dataset, path, stored, method, eps, left)
            else:
                edits.append(_step(dataset, path, stored, method or "standard", eps, left, clip))
                if stored:
                    _require_same_values(dataset, path, stored)
    return apply(dataset, *edits).recording("normalize", stats=stored and stored.digest)


def _covered(dataset: Dataset, field: Mapping[str, str]) -> list[str]:
    """Return the fields that `--field` covers, less those whose last method is `none`."""
    methods = {
        path: method
        for pattern, method in field.items()
        for path in paths.matching(dataset.fields, pattern, dataset.name)
    }
    return [path for path, method in methods.items() if method != "none"]


def _methods(dataset: Dataset, field: Mapping[str, str]) -> dict[str, str]:
    """Return the method of each field to normalize."""
    # The default stands for a group, even if observations are one image.
    patterns = field or {"observations*": ""}
    methods = {
        path: method
        for pattern, method in patterns.items()
        for path in targets.numeric(dataset, pattern)
    }
    covered = [path for pattern in patterns for path in changeable(dataset, pattern)]
    targets.refuse_doubtful_images(dataset, [path for path in covered if path not in methods])
    methods = {path: method for path, method in methods.items() if method != "none"}
    if not methods:
        raise DataError(
            f"{dataset.name}: {listing(field or ['observations'])} holds nothing to normalize. "
            "Text never is, and an image or bool field only if --field names it exactly."
        )
    return methods


def _left_alone(
    dataset: Dataset, leave: Mapping[str, Columns], methods: Mapping[str, str]
) -> dict[str, BoolArray]:
    """Return, for each field that `--leave` touches, whether each column is left alone."""
    left: dict[str, BoolArray] = {}
    for pattern, chosen in leave.items():
        fields = paths.matching(methods, pattern, f"{dataset.name}: --leave")
        for path, columns in columns_by_field(
            dataset.fields, pattern, fields, chosen, "--leave", dataset.name
        ).items():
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
    offset, scale = offset_and_scale(method, _figures(dataset, path, method, stored), eps)
    bound = np.array(clip or np.inf)
    if left is not None and left.any():
        offset, scale = np.where(left, 0.0, offset), np.where(left, 1.0, scale)
        bound = np.where(left, np.inf, bound)
    if not (np.isfinite(offset).all() and np.isfinite(scale).all()):
        raise DataError(
            f"{stored.name if stored else dataset.name}: a column of {path} has no finite "
            "figures to normalize by. Leave it alone with --leave, or find the cause with "
            "`check`."
        )
    eps = eps if method == "standard" else 0.0
    return Affine(path, method, offset, scale, eps, (-bound, bound) if clip else None)


def _figures(
    dataset: Dataset, path: str, method: str, stored: StoredStatistics | None
) -> Callable[[str], FloatArray]:
    """Return a function that gives a figure, such as "mean", shaped to broadcast against a row."""
    field = dataset[path]
    if method == "return-range":
        if stored:
            return stored.of_returns
        wholes = Wholes(dataset)
        wholes.warn_of(wholes.lack_steps, "the range of returns")
        spread = per_column.spread(per_episode.whole_returns(wholes))
        return lambda name: np.array(spread[name], np.float64)
    if stored:
        return lambda name: stored.figure(path, name, field)
    if paths.REAL + path in dataset:
        log.warning(
            f"{dataset.name}: the zeros that `mix --pad` put in {path} count in its figures. "
            "Normalize each input first, and mix them with --pad --per-source."
        )
    figures = per_column.figures_of(field, quantiles=method == "quantile")
    per_column.warn_of_bad_values(dataset.name, path, field, figures)
    return lambda name: per_column.broadcastable(figures[name], field)


def _require_same_values(dataset: Dataset, path: str, stored: StoredStatistics) -> None:
    """Refuse figures that were taken of a field on another scale than it has here."""
    done, theirs = _moves(dataset.manifest.transforms_of(path)), stored.transforms(path)
    normalizations = [step for step in done if not step.is_edit]
    if theirs is None:
        # The first release's statistics do not say what they describe.
        if any(_came_from(stored, dataset, step) for step in normalizations):
            raise _already_normalized(dataset, path, f"with {stored.name}")
        if normalizations:
            log.warning(
                f"{dataset.name}: {path} is normalized already, and {stored.name} does not record "
                "whether its figures are of such values. If not, first use `normalize --inverse`."
            )
    elif from_normalization(done) != from_normalization(_moves(theirs)):
        if normalizations:
            raise _already_normalized(dataset, path, f"unlike the values behind {stored.name}")
        raise DataError(
            f"{dataset.name}: {path} is not normalized, but the values behind {stored.name} were. "
            "Give --stats the statistics of data that is not."
        )
    elif done != _moves(theirs):
        log.warning(
            f"{dataset.name}: {path} was changed by `edit` otherwise than the values behind "
            f"{stored.name}. Unless that made the two alike, take the statistics again."
        )


def _moves(steps: list[Transform]) -> list[Transform]:
    """Return the steps that change what a column's figures mean. A clip or a resize does not."""
    return [
        step
        for step in steps
        if isinstance(step, SwapRedBlue | PerSource)
        or (isinstance(step, Affine) and step.method != "clip")
    ]


def _already_normalized(dataset: Dataset, path: str, how: str) -> DataError:
    return DataError(
        f"{dataset.name}: {path} is normalized already, {how}. Leave it as it is, or first undo "
        f"that with `normalize --inverse --field {path}`."
    )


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
    recorded = {path: steps for path in fields if (steps := dataset.manifest.affines(path))}
    if not recorded:
        raise DataError(
            f"{dataset.name}: it records no normalization to undo. "
            "Give the statistics that were used with --stats."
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
                f"{method or 'standard'}. Leave out --stats, and --inverse undoes what is recorded."
            )
        log.warning(
            f"{dataset.name}: {path} was not normalized with {stored.name}, so its values will not "
            "be the original ones. For those, leave out --stats."
        )
        edits = _undo(dataset, steps[places[-1] + 1 :])
        method, eps, left = last.method, eps or last.eps, _left_by(last) if left is None else left
    step = _step(dataset, path, stored, method or "standard", eps, left)
    return [*edits, Undo(path, step)]


def _undo(dataset: Dataset, last_steps: list[Affine]) -> list[Edit]:
    """Return the edits that undo the last steps of one field."""
    for step in reversed(last_steps):
        if step.clip is not None:
            log.warning(
                f"{dataset.name}: {step.field} was clipped, and what that cut off does not come "
                "back."
            )
    return [Undo(step.field, step) for step in reversed(last_steps)]
