"""What the writers of other tools' formats share."""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Literal, TypeAlias

from offlinekit.core import paths, views
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, counted, listing, suggestion
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.parameters import Option
from offlinekit.core.transforms import side_by_side

# Every dataset has these, and an export has no use for them.
_BOOKKEEPING = ("initial", "end", "source", "source_episode", "first_step", "name")


Compression: TypeAlias = Literal["auto", "none", "gzip", "lzf"]
# The arrays that an export carries beside its own: each one's name, and a field or an expression.
Carried: TypeAlias = Annotated[Mapping[str, str], Option("OUT=FIELD")]


def where_present(dataset: Dataset, carried: Mapping[str, str]) -> dict[str, str]:
    """Resolve each `OUT=FIELD?`, which asks for a field only if the dataset has it."""
    optional = {name: text[:-1] for name, text in carried.items() if text.endswith("?")}
    absent = {name for name, path in optional.items() if not dataset.paths(path)}
    return {name: text for name, text in {**carried, **optional}.items() if name not in absent}


def carried_fields(
    dataset: Dataset, carried: Mapping[str, str], reserved: Collection[str] = ()
) -> dict[str, Field]:
    """Return what `--field OUT=FIELD` names, by OUT. A group brings each of its members."""
    from offlinekit.statistics.variables import Variables

    fields: dict[str, Field] = {}
    for name, text in carried.items():
        for part in name.split("/"):
            paths.require_plain_name(part, "field")
        if name in reserved or paths.is_under(name, "metadata"):
            raise UsageError(
                f"--field cannot name an array {name}, which the format has a use for."
            )
        if members := dataset.paths(text):
            fields |= {name + path.removeprefix(text): dataset[path] for path in members}
            if paths.is_under(text, "infos") and text in dataset.finals:
                log.info(
                    f"{name} holds {text} from before each step. For what the step led to, as a "
                    f"cost is, use --field {name}=after_{text}"
                )
        elif text:
            fields[name] = Variables(dataset).per_step(text, "--field")
    return fields


def with_carried(
    own: Mapping[str, Field], carried: Collection[str], fields: Mapping[str, Field], where: str
) -> dict[str, Field]:
    """Return a format's own arrays, less those that `--field` names, with its `fields` added."""
    for name in carried:
        if not paths.under([*own, *fields], name):
            raise DataError(
                f"{where}: the export has no {name} to leave out. {suggestion(name, own)}"
            )
    kept = {n: each for n, each in own.items() if not any(paths.is_under(n, c) for c in carried)}
    if taken := paths.clash([*kept, *fields]):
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
    return {name: f for name, f in arrays.items() if name in fields or f not in cameras}


def robot_arrays(dataset: Dataset) -> dict[str, Field]:
    """Return `action` as one array, and `reward` and `terminal` if the dataset has any."""
    arrays = {}
    if actions := [dataset[p] for p in dataset.paths("actions") if dataset[p].is_numeric]:
        is_vector = len(actions) == 1 and len(actions[0].row_shape) == 1
        arrays["action"] = actions[0] if is_vector else views.Mapped(side_by_side, *actions)
        if len(actions) > 1:
            log.info(f"action is {listing(dataset.paths('actions'), len(actions))}, side by side.")
    if "rewards" in dataset:
        arrays["reward"] = dataset["rewards"]
    if len(views.true_rows(dataset["terminals"])):
        arrays["terminal"] = dataset["terminals"]
    return arrays


def report_unwritten(
    target: str, dataset: Dataset, fields: Iterable[Field], columns: Collection[str]
) -> None:
    """For a format with no final values or masks: warn of those, and of what else is not written.

    `fields` and `columns` are those that were written, or that the user left out.
    """
    used = {id(part) for field in fields for part in (field, *field.below)}
    unused = (path for path, field in dataset.fields.items() if id(field) not in used)
    report_lost(
        target,
        {
            "the fields (unless --field names them)": (p for p in unused if p not in paths.FLAGS),
            "the last value of": (p for p, final in dataset.finals.items() if final.known.any()),
            "the episode columns": (name for name in own_columns(dataset) if name not in columns),
            "the masks": [*dataset.episode_masks, *dataset.step_masks],
        },
    )


def own_columns(dataset: Dataset) -> list[str]:
    """Return the episode columns that hold data, rather than offlinekit's bookkeeping."""
    return [name for name in dataset.columns if name not in _BOOKKEEPING]


def report_lost(target: str, lost: Mapping[str, Iterable[str]]) -> None:
    """Warn of what a format has no place for, given as names by kind: {"masks": [...], ...}."""
    named = {kind: list(names) for kind, names in lost.items()}
    if parts := [f"{kind} {listing(names, 6)}" for kind, names in named.items() if names]:
        log.warning(f"The {target} format has no place for: {'; '.join(parts)}.")


def report_padded(rows: int, how: str = "repeats the observation") -> None:
    if rows:
        log.warning(f"Padded {counted(rows, 'row')} with no known successor: the next one {how}.")


def closing_timeouts(dataset: Dataset) -> Field:
    """Return `timeouts`, also set on last rows that no other flag ends: `dac` self-loops."""
    last = dataset.last_rows
    unflagged = ~dataset["terminals"].take(last) & ~dataset["timeouts"].take(last)
    return views.filled(dataset["timeouts"], last[unflagged], True)
