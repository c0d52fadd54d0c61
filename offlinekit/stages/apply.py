"""Run your own function on each episode, to add or replace fields."""

import inspect
import os
import sys
from collections.abc import Callable, Container, ItemsView, Iterator, Mapping, Sequence, ValuesView
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from importlib import import_module
from typing import Annotated, Any, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, UsageError, listing, log, progress, suggestion, warn
from offlinekit.base.options import Option
from offlinekit.base.types import TEXT, Array, Shape
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import assign
from offlinekit.dataset.columns import join_columns
from offlinekit.dataset.dataset import Dataset, Final, Variable
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import differing_rows, held, promoted
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import UNSTATED, Meaning, possible_kinds
from offlinekit.stages.attach import COLUMN, attached_path, with_attached, with_some_of_column
from offlinekit.stages.stage import stage
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.scratch import Spool

EpisodeFunction: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any]]
# Stands for frames that have not been decoded.
_UNREAD = object()


def _require_function(function: object, option: str) -> None:
    module, _, name = str(function).partition(":")
    is_named = all(part.isidentifier() for part in (*module.split("."), name))
    if not (callable(function) or is_named):
        raise UsageError(
            option + " takes a function, or its name as in my_rewards:relabel for relabel() in "
            f"my_rewards.py; not {function!r}."
        )


@stage
def apply(
    dataset: Dataset,
    /,
    function: Annotated[EpisodeFunction | str, Option("MODULE:NAME", check=_require_function)],
    *,
    fields: Annotated[Sequence[str], Option("GLOB")] = (),
) -> Dataset:
    """Run your own function on each episode, to add or replace fields and episode columns.

    The function gets an episode of T steps as a dict of arrays by path: its fields,
    next_observations and has_next, next_infos/NAME for an info that has T+1 rows, and its episode
    columns as episodes/NAME. It returns a dict:

        "rewards": (T,)             replaces a field; an unknown name goes under infos
        "observations": (T+1, ...)  the last row is the value after the last step
        "score": 0.7                a single value is an episode column, as is "episodes/NAME"

    It is called once for each episode, in order, before the stage returns. A camera is decoded
    only if the function looks at it.

    Args:
        dataset: A dataset, a path or an id.
        function: The function, or its module and name. The module may lie in the working folder.
        fields: Give it only these fields. The others stay as they are.

    Examples:
        offlinekit apply hopper.hdf5 -o relabelled.hdf5 --function my_rewards:relabel
    """
    refuse_if_absorbed(dataset, "apply a function to it")
    call = _imported(function) if isinstance(function, str) else function
    code = getattr(inspect.getmodule(call), "__file__", None)
    if code:
        # As an input, it cannot be named as the output.
        with suppress(DataError):
            dataset = replace(dataset, inputs=(*dataset.inputs, InputFile(code)))
    given = dataset.transitions(fields or None)
    with_reset_row = (path for path in paths.under(dataset.finals, "infos") if path in given)
    given |= {f"next_{path}": dataset.successors(path) for path in with_reset_row}
    results = _Results(dataset, given, getattr(call, "__name__", "the function"))
    with progress("Applying", dataset.episodes, "episode") as advance:
        for index in range(dataset.episodes):
            results.add(index, _called(call, _Given(dataset, given, index), results.place(index)))
            advance(1)
    return results.dataset()


def _imported(text: str) -> EpisodeFunction:
    name_of_module, _, name = text.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with redirect_stdout(sys.stderr):  # Standard output is for results.
            module = import_module(name_of_module)
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"{text}: its module does not import ({type(error).__name__}: {error}). Mend that, or "
            "put the module in the working folder or on PYTHONPATH."
        ) from error
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise UsageError(f"{text}: {module.__name__} has no {name}. {suggestion(name, functions)}")
    function: EpisodeFunction = functions[name]
    return function


class _Given:
    """One episode as the function is given it, with a copy of each array that it has had."""

    def __init__(self, dataset: Dataset, fields: Mapping[str, Field], index: int) -> None:
        self._fields, self._span = fields, dataset.offsets[index : index + 2].tolist()
        self.objects: dict[str, Any] = {}
        # It may write into its arrays and return them, so they are compared with copies.
        self.before: dict[str, Array] = {}
        values = {
            path: _UNREAD if field.kind == "image" else self.read(path)
            for path, field in fields.items()
        }
        for name, column in dataset.columns.items():
            is_missing = name in dataset.missing and dataset.missing[name][index]
            if not is_missing:
                value = np.array(column[index : index + 1])[0]
                values[COLUMN + name] = self.objects[COLUMN + name] = value
                self.before[COLUMN + name] = _copy_of(value)
        has_frames = len(self.objects) < len(values)
        self.episode = _LazyEpisode(values, self.read) if has_frames else values

    def read(self, path: str) -> Array:
        if path not in self.objects:
            self.before[path] = self._fields[path].read(*self._span)
            self.objects[path] = np.array(self.before[path])
        rows: Array = self.objects[path]
        return rows


class _LazyEpisode(dict[str, Any]):
    """A dict whose frames are decoded when they are first looked at."""

    def __init__(self, values: dict[str, Any], read: Callable[[str], Array]) -> None:
        super().__init__(values)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return self._read(name) if value is _UNREAD else value

    def __iter__(self) -> Iterator[str]:
        # Defining this keeps `dict(episode)` and `**episode` from copying the stand-ins.
        return super().__iter__()

    def __or__(self, other: Any) -> Any:
        return _LazyEpisode(dict(super().items()) | other, self._read)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def copy(self) -> Any:
        return self | {}

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return ItemsView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def pop(self, name: str, *default: Any) -> Any:
        value = super().pop(name, *default)
        return self._read(name) if value is _UNREAD else value

    def setdefault(self, name: str, default: Any = None) -> Any:
        super().setdefault(name, default)
        return self[name]

    def changeable(self, seen: Container[str]) -> dict[str, Any]:
        """Return all but the frames that were never looked at, and so cannot have changed."""
        names = [name for name, value in super().items() if value is not _UNREAD or name in seen]
        return {name: self[name] for name in names}


def _called(function: EpisodeFunction, given: _Given, place: str) -> dict[str, Array]:
    """Return the function's results by name. Those that it hands back unchanged are left out."""
    before, objects = given.before, given.objects
    try:
        returned = function(given.episode)
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise DataError(
            "{place} raised {kind}: {text}. In the shell, --debug shows where.",
            place=place,
            kind=type(error).__name__,
            text=str(error),
        ) from error
    if not isinstance(returned, Mapping):
        raise DataError(
            f"{place} returned {type(returned).__name__}. "
            'Return a dict, such as {"rewards": rewards}.'
        )
    if isinstance(returned, _LazyEpisode):
        returned = returned.changeable(objects)
    values, results = _flattened(returned), {}
    for name, value in values.items():
        try:
            results[name] = np.fromiter(value, TEXT) if _are_bytes(value) else held(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise DataError(
                f"{place} returned {name}, which makes no array: {error}. "
                "Return numbers or text, or leave it out."
            ) from error
    kept = set()
    for name, array in results.items():
        if _is_same(array, before.get(name)):
            continue
        kept.add(name)
        following = f"next_{name}"
        if _is_next_rows(name):
            # New next rows mean nothing without their field.
            kept.add(name.removeprefix("next_"))
        elif _is_next_rows(following) and values.get(following) is not objects.get(following):
            # The function computed the next rows too.
            kept.add(following)
    return {name: array for name, array in results.items() if name in kept}


def _are_bytes(rows: Any) -> bool:
    is_list = isinstance(rows, list | tuple) or getattr(rows, "dtype", None) == TEXT
    return is_list and len(np.shape(rows[:1])) == 1 and all(type(row) is bytes for row in rows)


def _is_next_rows(name: str) -> bool:
    return paths.root_of(name) in ("next_observations", "next_infos")


def _copy_of(value: Any) -> Array:
    return np.array(value, TEXT if isinstance(value, str) else None)


def _flattened(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        is_group = isinstance(value, Mapping)
        flat |= _flattened(value, f"{prefix}{key}/") if is_group else {f"{prefix}{key}": value}
    return flat


def _is_same(first: Array, second: Array | None) -> bool:
    if second is None or first.dtype != second.dtype:
        return False
    return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")


def _follows(following: Array, values: Array) -> bool:
    """Whether each row of `following` but the last is the next row of `values`."""
    if following.shape != values.shape:
        return False
    rows, _ = differing_rows(following[:-1], values[1:])
    return len(rows) == 0


class _NewField:
    """What the function made of one field, in the episodes where it changed it."""

    def __init__(self, where: str, row_shape: Shape, is_text: bool) -> None:
        self.form = row_shape, is_text
        self.rows, self.finals = Spool(where), Spool(where)
        self.episodes: list[int] = []
        # Per episode in that list: whether the function gave the value after the last step.
        self.has_final: list[bool] = []
        self.has_bytes = False


class _Results:
    """Collects what the function returns, episode by episode, and puts it into the dataset."""

    def __init__(self, dataset: Dataset, given: Mapping[str, Field], function: str) -> None:
        self.before, self.given, self.function = dataset, given, function
        self.fields: dict[str, _NewField] = {}
        self.columns: list[dict[str, Array]] = []

    def place(self, index: int) -> str:
        return f"{self.before.name}: episode {index}: {self.function}"

    def add(self, index: int, results: dict[str, Array]) -> None:
        self.columns.append({})
        for name, values in results.items():
            is_single = not values.shape and paths.root_of(name) not in paths.ROOTS
            if _is_next_rows(name):
                own = name.removeprefix("next_")
                if own not in results:
                    raise DataError(
                        f"{self.place(index)} returned {name}, which is the next row of {own} "
                        f"and cannot change alone. Return {own} with it."
                    )
            elif name.startswith(COLUMN) or is_single:
                self.columns[-1][attached_path(COLUMN + name.removeprefix(COLUMN))] = values[None]
            else:
                self._add_rows(index, name, values, results.get(f"next_{name}"))

    def _add_rows(self, index: int, name: str, values: Array, following: Array | None) -> None:
        path, steps, place = attached_path(name), int(self.before.lengths[index]), self.place(index)
        may_have_final = paths.root_of(path) in ("observations", "infos")
        if values.shape[:1] not in ((steps,), (steps + may_have_final,)):
            raise DataError(
                f"{place} returned {name} of shape {values.shape} for {steps:,} steps. Return a "
                f"row per step, or name it {COLUMN}{name} if it describes the whole episode."
            )
        is_known = len(values) > steps
        if following is not None and may_have_final and not is_known:
            if not _follows(following, values):
                raise DataError(
                    f"{place} returned a next_{name} that is not {name} a step later. "
                    "Compute both in the same way."
                )
            values, is_known = np.concatenate([values, following[-1:]]), True
        form = values.shape[1:], values.dtype == TEXT
        new = self.fields.setdefault(path, _NewField(f"{self.before.name}: {path}", *form))
        if form != new.form:
            raise DataError(
                f"{place} returned {name} as {values.dtype} {values.shape}, but in episode "
                f"{new.episodes[0]} its rows had another shape or type. Return the same for all."
            )
        new.rows.append(values[:steps])
        new.finals.append(values[-1:])
        new.episodes.append(index)
        new.has_final.append(is_known)
        new.has_bytes |= _are_bytes(values)

    def dataset(self) -> Dataset:
        result = self.before
        for path, new in self.fields.items():
            result = self._with_field(result, path, new)
        counts = [1] * result.episodes
        columns, missing = join_columns(self.columns, counts, result.name)
        for path, values in columns.items():
            name, origin = path.removeprefix(COLUMN), f"The array for {path}"
            result = with_some_of_column(result, name, values, origin, missing.get(path))
        if not self.fields and not columns:
            warn(
                "nothing-changed", f"{result.name}: {self.function} changed nothing in any episode."
            )
        return result

    def _with_field(self, dataset: Dataset, path: str, new: _NewField) -> Dataset:
        rows, finals = new.rows.field(), new.finals.field()
        known = np.zeros(dataset.episodes, bool)
        known[new.episodes] = new.has_final
        if path in self.given and path in dataset.finals:
            # The function cannot know more of the value after the last step than it was given.
            known &= dataset.finals[path].known
        elif paths.root_of(path) == "observations":
            known &= self.given["has_next"].take(dataset.last_rows)
        changed = np.isin(np.arange(dataset.episodes), new.episodes)
        is_new_observation = paths.root_of(path) == "observations" and path not in self.before
        had = self.before.has_final(None if is_new_observation else [path])
        if (had & changed & ~known).any():
            warn(
                "final-values-lost",
                f"{dataset.name}: the new {path} has no value after an episode's last step, so "
                "that step's successor is now unknown. To keep it, return T+1 rows, or "
                f"next_{path} too.",
            )
        if not changed.all():
            old = self._unchanged(path, rows, int(np.argmin(changed)))
            steps = np.flatnonzero(np.repeat(changed, dataset.lengths))
            where = f"{dataset.name}: {path}"
            rows = _patched(old, steps, rows, where)
            finals = _patched(dataset.final(path).values, np.flatnonzero(changed), finals, where)
            known |= dataset.has_final([path]) & ~changed
        description = _description(path, self.before.fields.get(path), rows, bool(known.any()))
        rows, finals = (views.with_description(each, description) for each in (rows, finals))
        if new.has_bytes or rows.kind == "bytes":
            rows, finals = views.as_bytes(rows), views.as_bytes(finals)
        displaced = [p for p in dataset.fields if paths.clash([p, path])]
        if displaced and not any(each in self.fields for each in displaced):
            dataset = _displacing(dataset, path, rows, displaced)
        if known.any():
            return assign(dataset, path, Variable(rows, Final(finals, known)))
        return with_attached(dataset, path, rows)

    def _unchanged(self, path: str, new: Field, episode: int) -> Field:
        """Return the field that episodes keep if the function gives them none."""
        old = self.before.fields.get(path)
        if old is None or (old.row_shape, old.dtype == TEXT) != (new.row_shape, new.dtype == TEXT):
            raise DataError(
                f"{self.place(episode)} returned no new {path}, which it did for other episodes. "
                "Return it for all."
            )
        return old


def _displacing(dataset: Dataset, path: str, rows: Field, displaced: list[str]) -> Dataset:
    """Put an array in the place of a group, or a group's member in that of an array."""
    log.info(f"{dataset.name}: the new {path} takes the place of {listing(displaced)}.")
    both = dataset.with_rows({path: rows})
    return both.with_fields(each for each in both.fields if each not in displaced)


def _description(path: str, old: Field | None, new: Field, has_finals: bool) -> Meaning:
    """Rows of the same form keep their kind and column names. Their units may no longer hold."""
    kept = UNSTATED
    if old is not None and old.row_shape == new.row_shape and old.is_numeric == new.is_numeric:
        kept = Meaning(old.description.kind, old.description.names, timing=old.description.timing)
    if kept.misfit(new.row_shape, new.dtype):
        kept = replace(kept, kind=possible_kinds(new.row_shape, new.dtype)[0])
    is_info = paths.is_under(path, "infos")
    return replace(kept, timing="before") if is_info and has_finals else kept


def _patched(old: Field, rows: Array, new: Field, where: str) -> Field:
    dtype = np.result_type(old.dtype, new.dtype)
    return views.Patched(promoted(old, dtype, where), rows, promoted(new, dtype, where))
