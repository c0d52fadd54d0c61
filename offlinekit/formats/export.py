"""What the writers of other tools' formats share.

`write_export` chooses the side of a split, runs a writer, adds the record and reports what was
lost. The rest is for the writers: the arrays that `--field` names, and an output in parts.
"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import (
    DataError,
    Message,
    Setting,
    UsageError,
    counted,
    listing,
    log,
    suggestion,
)
from offlinekit.base.options import Option
from offlinekit.base.types import Array, PathLike
from offlinekit.dataset import splits
from offlinekit.dataset.dataset import Dataset, Final, Variable
from offlinekit.dataset.take import part_of, take_episodes
from offlinekit.edits.edit import side_by_side
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats import record, seal
from offlinekit.formats.format import Format, Holds, LeftOut, Written
from offlinekit.storage import outputs

# Every dataset has these, and an export has no use for them.
_BOOKKEEPING = ("initial", "end", "source", "source_episode", "first_step", "name")
_TRAINED_ON = ("observations", "actions", "rewards")
_SPLIT = "{split}"
# The array that marks made-up successors, in the formats that need one after every step.
HAS_NEXT = "has_next"


Compression: TypeAlias = Literal["auto", "none", "gzip", "lzf"]
# The arrays that an export carries beside its own: each one's name, and a field or an expression.
Carried: TypeAlias = Annotated[Mapping[str, str], Option("OUT=FIELD")]


@dataclass(frozen=True)
class SharedOptions:
    """The options that every export has.

    Args:
        mask: Write the episodes of this mask, or all. Default: the training side of a split, or
            every side where the format's trainers honour splits.
        allow_nan: Write observations, actions and rewards even if they hold NaN.
    """

    mask: Annotated[str | None, Option("NAME")] = None
    allow_nan: bool = False


def write_export(
    format: Format, dataset: Dataset, target: PathLike, options: Mapping[str, Any]
) -> None:
    """Write an export; or one for each side of a split, if `target` has `{split}` in it.

    `options` are the writer's own, and the `SharedOptions`.
    """
    record.verify_inputs(dataset)
    name = os.fspath(target)
    with outputs.together():
        if _SPLIT not in name:
            _write_side(format, dataset, target, options)
            return
        if options.get("mask"):
            raise UsageError(f"{name} is written for each side. Leave out " + Setting("mask") + ".")
        for side in _sides(dataset):
            place = name.replace(_SPLIT, side)
            _write_side(format, _noting(dataset, side), place, {**options, "mask": side})


def export_arrays(
    format: Format, dataset: Dataset, options: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Return the arrays that an export would hold, some of them as fields that are still unread."""
    assert format.arrays is not None
    record.verify_inputs(dataset)
    datasets, own = _prepared(format, dataset, options)
    return format.arrays(*datasets, **own)


def _sides(dataset: Dataset) -> list[str]:
    """Return the names of the sides of a split that have any episodes."""
    if not splits.is_split(dataset):
        raise DataError(
            "{name} is not split, so there is nothing to put for {{split}}. Split it with {split}.",
            name=dataset.name,
            split=Setting("split", stage="mask"),
        )
    masks = _with_training_mask(dataset).episode_masks
    names = [name for name in masks if splits.is_training(name) or splits.is_held_out(name)]
    return [name for name in names if masks[name].any()]


def _noting(dataset: Dataset, side: str) -> Dataset:
    """Put a side among the recorded options of this export, so that it can be made again."""
    *earlier, last = dataset.manifest.history
    history = (*earlier, last | {"options": last["options"] | {"mask": side}})
    return replace(dataset, manifest=replace(dataset.manifest, history=history))


def _with_training_mask(dataset: Dataset) -> Dataset:
    """Give the training side a name, if it is only what no held-out mask has."""
    if not splits.is_split(dataset) or any(map(splits.is_training, dataset.episode_masks)):
        return dataset
    if splits.has_folds(dataset):
        return dataset
    masks = {splits.TRAIN: splits.training_side(dataset), **dataset.episode_masks}
    return replace(dataset, episode_masks=masks)


def _prepared(
    format: Format, dataset: Dataset, options: Mapping[str, Any]
) -> tuple[list[Dataset], dict[str, Any]]:
    """Return a writer's arguments: the side to write, any to take figures from, and its options."""
    own = dict(options)
    shared = SharedOptions(own.pop("mask", None), own.pop("allow_nan", False))
    holds = format.holds or Holds()
    has_every_side = holds.splits(dataset) if callable(holds.splits) else holds.splits
    dataset = _with_training_mask(dataset)
    mask = shared.mask or (splits.ALL if has_every_side else None)
    side = splits.on_side(dataset, mask, "Exporting")
    if side is not dataset:
        # An empty `train` stays, as it says that these episodes are held out.
        masks = side.episode_masks.items()
        kept = {name: each for name, each in masks if each.any() or not splits.is_held_out(name)}
        side = replace(side, episode_masks=kept)
    written = side if shared.allow_nan else _refusing_nan(side)
    datasets = [written]
    if holds.statistics:
        training = side if mask is None else _training_side(dataset, mask)
        # A writer that gets one dataset twice can take its figures in the pass that writes it.
        datasets.append(written if training is side else training)
    if format.holds and dataset.step_masks:
        own["field"] = _mask_arrays(dataset, own.get("field", {})) | own.get("field", {})
    return datasets, own


def _training_side(dataset: Dataset, served: str) -> Dataset:
    mask = splits.fitting_mask(dataset, served)
    if mask == splits.ALL:
        return dataset
    chosen = dataset.episode_masks[mask] if mask else splits.training_side(dataset)
    # What was read from an export of a held-out side has no other.
    if chosen.all() or not chosen.any():
        return dataset
    return take_episodes(dataset, np.flatnonzero(chosen))


def _mask_arrays(dataset: Dataset, carried: Mapping[str, str]) -> dict[str, str]:
    """No format has masks of steps, so each becomes an array, unless the user has named it."""
    arrays = {}
    for name in dataset.step_masks:
        if f"masks/{name}" not in carried.values():
            arrays[f"mask_{name}"] = f"masks/{name}"
    return arrays


def _refusing_nan(dataset: Dataset) -> Dataset:
    """Return the dataset with what is trained on checked as it is read, in the same pass."""
    variables = {}
    for path, variable in dataset.variables.items():
        if paths.root_of(path) in _TRAINED_ON and variable.rows.kind == "float":
            require = partial(_require_no_nan, f"{dataset.name}: {path}")
            rows = views.Mapped(require, variable.rows, description=variable.meaning)
            variables[path] = replace(variable, rows=rows)
            if variable.final and variable.final.known.any():
                require(variable.final.values.take(np.flatnonzero(variable.final.known)))
    return dataset.with_variables(variables)


def _require_no_nan(where: str, rows: Array) -> Array:
    # The least of any values with a NaN among them is NaN.
    if rows.size and np.isnan(rows.min()):
        raise DataError(
            "{where} holds NaN, which a trainer would learn from. `check` finds the episodes, and "
            "`clean` leaves them out. To write it all the same, use {allow}.",
            where=where,
            allow=Setting("allow_nan", True),
        )
    return rows


def _write_side(
    format: Format, whole: Dataset, target: PathLike, options: Mapping[str, Any]
) -> None:
    assert format.write is not None
    (dataset, *training), own = _prepared(format, whole, options)
    with outputs.together() as batch:
        result = format.write(dataset, target, *training, **own)
        if format.holds is None:
            return
        left_out = result.left_out if isinstance(result, Written) else result or LeftOut()
        _require_nothing_trained_on(format.name, dataset, left_out.fields)
        mask_arrays = _mask_arrays(dataset, options.get("field", {}))
        if isinstance(result, Written):
            dataset = result.dataset or dataset
        lost = _lost(dataset, format.holds, left_out)
        content = {"format": format.name, "dataset": dataset.to_json()}
        if isinstance(result, Written):
            content |= record.of(dataset, result, lost, mask_arrays)
        with outputs.output_errors(target):
            seal.seal(batch.ready[-1].temporary, content)
    _report_lost(format.name, format.holds, dataset, lost)
    if mask_arrays:
        log.info(
            Message(
                "Every step was written, with its masks as the arrays {names}. Trainers do not "
                "look at those: to write only a mask's steps, use {select} first.",
                names=listing(mask_arrays),
                select=Setting("mask", next(iter(dataset.step_masks)), stage="select"),
            )
        )


def _require_nothing_trained_on(name: str, dataset: Dataset, lost: Collection[str]) -> None:
    needed = [path for path in lost if paths.root_of(path) in _TRAINED_ON]
    if needed:
        raise DataError(
            "{dataset}: the {name} format has no place for {needed}. To export it without, use "
            "{drop}.",
            dataset=dataset.name,
            name=name,
            needed=listing(needed),
            drop=Setting("drop", needed),
        )


def _lost(dataset: Dataset, holds: Holds, left_out: LeftOut) -> LeftOut:
    """Return all that an export lacks: what its writer left out, and the kinds that it cannot."""
    finals = []
    for path, final in dataset.finals.items():
        if path in left_out.fields or not final.known.any():
            continue
        is_observation = paths.is_under(path, "observations")
        has_place = holds.final_observations if is_observation else holds.final_infos
        if path in left_out.finals or not has_place:
            finals.append(path)
    # A mask of all the episodes or none, as those of a split are on one side, tells nothing.
    masks = [name for name, mask in dataset.episode_masks.items() if mask.any() and not mask.all()]
    return LeftOut(
        fields=left_out.fields,
        finals=finals,
        columns=left_out.columns if holds.columns else own_columns(dataset),
        episode_masks=left_out.episode_masks if holds.episode_masks else masks,
        metadata=left_out.metadata if holds.metadata else [*dataset.metadata],
    )


def _report_lost(name: str, holds: Holds, dataset: Dataset, lost: LeftOut) -> None:
    """Say what the format's own trainers will not find. The record has all but the fields."""
    by_kind = {
        "the fields": lost.fields,
        "the last value of": lost.finals,
        "the episode columns": lost.columns,
        "the masks": lost.episode_masks,
        "the metadata": lost.metadata,
    }
    last = dataset.last_rows
    both = int((dataset["terminals"].take(last) & dataset["timeouts"].take(last)).sum())
    if both and not holds.timeouts_at_terminals:
        by_kind["the timeout of"] = [f"{counted(both, 'episode')} that also terminated"]
    parts = [f"{kind} {listing(names, 6)}" for kind, names in by_kind.items() if names]
    if parts:
        advice = " " + Setting("field") + " can add a field." if lost.fields else ""
        log.info(f"The {name} format has no place for: {'; '.join(parts)}." + advice)


def paths_of(dataset: Dataset, arrays: Mapping[str, Field]) -> dict[str, str]:
    """Return the path of each array that is one of the dataset's own fields, by its name."""
    path_of = {id(field): path for path, field in dataset.fields.items() if path not in paths.FLAGS}
    found = {}
    for name, field in arrays.items():
        own = field.below[0] if isinstance(field, _Column) else field
        if id(own) in path_of:
            found[name] = path_of[id(own)]
    return found


def with_column(field: Field) -> Field:
    """Give a scalar per step the shape (T, 1), as many trainers need. Others stay as they are."""
    return field if field.row_shape else _Column(field)


class _Column(views.Mapped):
    def __init__(self, scalars: Field) -> None:
        super().__init__(partial(np.expand_dims, axis=1), scalars, description=scalars.description)


def unwritten(dataset: Dataset, written: Iterable[Field]) -> list[str]:
    """Return the paths of the fields that are not among these, nor a part of one."""
    used: set[int] = set()
    for field in written:
        used.update(map(id, (field, *field.below)))
    fields = dataset.fields.items()
    return [path for path, field in fields if id(field) not in used and path not in paths.FLAGS]


def where_present(dataset: Dataset, carried: Mapping[str, str]) -> dict[str, str]:
    """Resolve each `OUT=FIELD?`, which asks for a field only if the dataset has it."""
    present = {}
    for name, text in carried.items():
        if not text.endswith("?"):
            present[name] = text
        elif dataset.paths(text[:-1]):
            present[name] = text[:-1]
    return present


def carried_fields(
    dataset: Dataset, carried: Mapping[str, str], reserved: Collection[str] = ()
) -> dict[str, Field]:
    """Return what `--field OUT=FIELD` names, by OUT. A group brings each of its members."""
    from offlinekit.measure.variables import Variables

    fields: dict[str, Field] = {}
    for name, text in carried.items():
        for part in name.split("/"):
            paths.require_plain_name(part, "field")
        if name in reserved or paths.is_under(name, "metadata"):
            raise UsageError(
                "{field} cannot name an array {name}, which the format has a use for.",
                field=Setting("field"),
                name=name,
            )
        members = dataset.paths(text)
        for path in members:
            fields[name + path.removeprefix(text)] = dataset[path]
        if text and not members:
            fields[name] = Variables(dataset).per_step(text, Setting("field"))
        if paths.is_under(text, "infos") and text in dataset.finals:
            log.info(
                Message(
                    "{name} holds {path} from before each step. For what the step led to, as a "
                    "cost is, use {after}",
                    name=name,
                    path=text,
                    after=Setting("field", {name: f"after_{text}"}),
                )
            )
    return fields


def with_carried(
    own: Mapping[str, Field], carried: Collection[str], fields: Mapping[str, Field], where: str
) -> dict[str, Field]:
    """Return a format's own arrays, less those that `--field` names, with its `fields` added."""
    kept = dict(own)
    for name in carried:
        if not paths.under([*own, *fields], name):
            raise DataError(
                f"{where}: the export has no {name} to leave out. {suggestion(name, own)}"
            )
        for replaced in paths.under(kept, name):
            del kept[replaced]
    taken = paths.clash([*kept, *fields])
    if taken:
        raise DataError(
            f"{where}: {taken} would be both an array and a group. Choose another name."
        )
    return {**kept, **fields}


def with_moved(
    own: Mapping[str, Field],
    dataset: Dataset,
    carried: Mapping[str, str],
    reserved: Collection[str] = (),
) -> dict[str, Field]:
    """As `with_carried`, but a camera that `--field` names is renamed, and not stored twice."""
    fields = carried_fields(dataset, carried, reserved)
    cameras = [field for field in fields.values() if field.kind == "image"]
    arrays = with_carried(own, carried, fields, dataset.name)
    return {name: each for name, each in arrays.items() if name in fields or each not in cameras}


def require_one(dataset: Dataset, name: str, candidates: Sequence[str]) -> None:
    """Refuse to guess which of several fields a policy is to get as the array `name`.

    They may be parts of one whole, as an arm and a gripper are, or several forms of the same thing.
    """
    if len(candidates) < 2:
        return
    raise DataError(
        "{dataset}: {name} could be made of any of {candidates}. Choose one, as in {field}, or "
        "first join those that belong together, as in {join}.",
        dataset=dataset.name,
        name=name,
        candidates=listing(candidates, len(candidates)),
        field=Setting("field", {name: candidates[0]}),
        join=Setting(
            "join", {paths.root_of(candidates[0]): ",".join(candidates[:2])}, stage="edit"
        ),
    )


def robot_arrays(dataset: Dataset, carried: Collection[str]) -> dict[str, Field]:
    """Return `action` as one array, and `reward` and `terminal` if the dataset has any.

    Of several actions, `carried` must choose one. That then takes the place of all.
    """
    arrays = {}
    parts = [path for path in dataset.paths("actions") if dataset[path].is_numeric]
    if "action" not in carried:
        require_one(dataset, "action", parts)
    if len(parts) == 1 and len(dataset[parts[0]].row_shape) <= 1:
        arrays["action"] = with_column(dataset[parts[0]])
    elif parts:
        arrays["action"] = views.Mapped(side_by_side, *(dataset[path] for path in parts))
    if "rewards" in dataset:
        arrays["reward"] = dataset["rewards"]
    if len(views.true_rows(dataset["terminals"])):
        arrays["terminal"] = dataset["terminals"]
    return arrays


def own_columns(dataset: Dataset) -> list[str]:
    """Return the episode columns that hold data, rather than offlinekit's bookkeeping."""
    return [name for name in dataset.columns if name not in _BOOKKEEPING]


def used_sources(dataset: Dataset) -> list[int]:
    """Return the numbers of the sources that still have an episode in the dataset."""
    used: list[int] = np.unique(dataset.columns["source"]).tolist()
    return used


def with_unknown_successors(dataset: Dataset) -> Dataset:
    """Obey the array that `has_next` made, in an export that is read without its record."""
    path = f"infos/{HAS_NEXT}"
    if path not in dataset or dataset[path].dtype != bool or dataset[path].row_shape:
        return dataset
    known = dataset[path].take(dataset.last_rows)
    variables = {}
    for observed in paths.under(dataset.finals, "observations"):
        final = dataset.finals[observed]
        variables[observed] = Variable(dataset[observed], Final(final.values, final.known & known))
    result = dataset.with_variables(variables)
    return result.with_fields(each for each in result.variables if each != path)


def report_padded(rows: int, mark: str = "") -> None:
    """Say how many rows have a stand-in as their successor, and which array marks them."""
    if rows:
        marked = f" They are those where {mark} is false." if mark else ""
        log.info(
            f"After {counted(rows, 'row')} with no known successor, the row is repeated.{marked}"
        )


def has_next(dataset: Dataset, followed: Iterable[str]) -> Field | None:
    """Return which steps have a known successor in these fields, unless all do.

    It is true at a terminal too, since no trainer looks beyond one.
    """
    unknown = dataset.last_rows[~dataset.has_final(followed)]
    unknown = unknown[~dataset["terminals"].take(unknown)]
    if len(unknown) == 0:
        return None
    report_padded(len(unknown), HAS_NEXT)
    return views.filled(views.Constant((dataset.steps,), True, bool), unknown, False)


def closing_timeouts(dataset: Dataset) -> Field:
    """Return `timeouts`, also set on last rows that no other flag ends: `dac` self-loops."""
    last = dataset.last_rows
    unflagged = ~dataset["terminals"].take(last) & ~dataset["timeouts"].take(last)
    return views.filled(dataset["timeouts"], last[unflagged], True)


def inner_terminals(dataset: Dataset) -> int:
    """Return how many terminals end no episode, as in antmaze."""
    terminals = views.true_rows(dataset["terminals"])
    return len(np.setdiff1d(terminals, dataset.last_rows, assume_unique=True))


Result = TypeVar("Result")


@dataclass(frozen=True)
class Part:
    """Consecutive whole episodes of a dataset, and where they come in it.

    Attributes:
        dataset: Those episodes alone.
        number: This part's number, from 0.
        count: How many parts there are.
        first_episode: The number of its first episode in the whole.
        first_row: The number of its first step in the whole.
    """

    dataset: Dataset
    number: int
    count: int
    first_episode: int
    first_row: int


def write_parts(dataset: Dataset, write: Callable[[Part], Result], steps: int) -> list[Result]:
    """Call `write` on each part of about `steps` steps, and return its results in order.

    The parts do not depend on the number of workers. `write` and its results must be picklable. It
    must name its files by absolute paths, and may be called again for a part whose worker died.
    """
    spans = views.blocks_of_parts(dataset.offsets, steps)
    tasks = [(number, *span) for number, span in enumerate(spans)]
    work = partial(_write_part, dataset, write, len(tasks))
    return list(runner.anywhere(work, tasks, "Writing", holds_gil=True))


def _write_part(
    dataset: Dataset, write: Callable[[Part], Result], count: int, task: tuple[int, int, int]
) -> Result:
    number, start, stop = task
    episodes = part_of(dataset, np.arange(start, stop))
    return write(Part(episodes, number, count, start, int(dataset.offsets[start])))
