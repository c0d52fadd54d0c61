"""Gives a source's arrays our names, and their flags our meaning."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, UsageError, listing, log, suggestion
from offlinekit.base.types import TEXT, Array, IndexArray, Shape
from offlinekit.edits.edit import side_by_side
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_flags, promoted
from offlinekit.fields.field import ArrayField, Field
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.advice import UnknownNamesError, warn_of_unread
from offlinekit.formats.arrays.aliases import FLAT_ROOTS
from offlinekit.formats.arrays.final_infos import dense_infos
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble.breaks import union
from offlinekit.storage.media.pictures import recognised
from offlinekit.storage.numpy.trees import Arrays, flatten, leaves

# Beside `dones_float`, jaxrl and IQL keep this array, which is 0 at a terminal state alone.
_MASKS = "masks"
_MAPPABLE = (*FLAT_ROOTS, *aliases.DONE_ROLES, *aliases.EPISODE_MARKS)


@dataclass(eq=False)
class NamedArrays:
    """Arrays under our names where we have one for them, and under the source's otherwise.

    Each step of reading changes `fields` in place, until they have a row per step.
    """

    # How messages refer to them.
    where: str
    # The source's name for each of ours.
    mapping: dict[str, str]
    fields: dict[str, Field] = field(default_factory=dict)
    # Values that have no rows, such as a seed.
    singles: dict[str, Array] = field(default_factory=dict)
    # What is wrong with each value that is left out.
    faults: dict[str, str] = field(default_factory=dict)

    def under(self, *groups: str) -> dict[str, Field]:
        """Return the fields at or under these names, in the order of the names."""
        return {
            path: values
            for group in groups
            for path, values in self.fields.items()
            if path.startswith(group) and paths.is_under(path, group)  # The first test is quicker.
        }

    @property
    def observations(self) -> Field:
        """The observations, or the first member of a group of them."""
        return next(iter(self.under("observations").values()))

    @property
    def steps(self) -> int:
        """The number of steps. Observations may have more rows: one after each episode."""
        for stepped in self.under("actions", "rewards", "next_observations").values():
            return len(stepped)
        rows = len(self.observations)
        has_shorter_flag = any(len(flag) == rows - 1 for flag in self.under(*paths.FLAGS).values())
        return rows - 1 if has_shorter_flag else rows

    def flags(self, name: str) -> Field:
        """Return a field as booleans. Reading it refuses any value but 0 and 1."""
        where = f"{self.where}: {self.mapping.get(name, name)}"
        return views.Mapped(partial(as_flags, where=where), self.fields[name])

    def flagged_rows(self, *names: str) -> IndexArray:
        """Return the rows at which any of these flags is set, of those with a row per step."""
        present = (name for name in names if len(self.fields.get(name, ())) == self.steps)
        rows = [views.true_rows(self.flags(name)) for name in present if name in self.fields]
        return union(*rows)

    def take(self, runs: views.Runs, count: int) -> None:
        """Keep these rows of each field that has `count` rows."""
        for name, values in self.fields.items():
            if len(values) == count and paths.root_of(name) != "metadata":
                self.fields[name] = views.take(values, runs)

    def report(self, given: Mapping[str, str]) -> None:
        aliases.report_aliases(self.where, self.mapping, given)
        for name, fault in self.faults.items():
            log.warning(f"{self.where}: left out {name}: {fault}.")
        warn_of_unread(self.fields, self.mapping, self.steps, self.where)


def name_arrays(
    tree: Mapping[Any, Any], options: FlatOptions, where: str, source: str | None = None
) -> NamedArrays:
    """Apply `--map` and the usual names to nested dicts of arrays.

    `source` is the path to put in a command, if these are only a part of it.
    """
    is_of_vector_env = options.autoreset or options.axes == "steps,envs"
    values = dense_infos(tree, where) if is_of_vector_env else leaves(tree, where, stacking=True)
    _mend_listed_observations(values, options.map)
    pictures = {name: recognised(value, f"{where}: {name}") for name, value in values.items()}
    values |= {name: field for name, field in pictures.items() if field is not None}
    infos = options.map.get("infos", "")
    if infos in map(str, tree) and not paths.under(values, infos):  # Each step's dict is empty.
        options = replace(options, map={**options.map, "infos": ""})
    return name_flattened(*flatten(values, where), options, where, source)


def _mend_listed_observations(values: dict[str, Any], given: Mapping[str, str]) -> None:
    """Put right the two things that loggers often leave in a list of observations.

    An episode's first may be all that Gymnasium's `reset` returns: the observation and an info.
    And a next observation of None marks a terminal step, as in PyTorch's DQN tutorial.
    """
    if not any(isinstance(value, list) for value in values.values()):
        return
    mapping = aliases.with_aliases(values, given)
    rows = values.get(name := mapping.get("observations", ""))
    if (
        isinstance(rows, list)
        and rows
        and _is_from_reset(rows[0])
        and not all(map(_is_from_reset, rows))
    ):
        values[name] = [row[0] if _is_from_reset(row) else row for row in rows]
    rows = values.get(name := mapping.get("next_observations", ""))
    gaps = np.array([row is None for row in rows] if isinstance(rows, list) else [], bool)
    if rows is not None and gaps.any() and not gaps.all():
        stand_in = rows[gaps.argmin()]
        values[name], values["has_next"] = [stand_in if r is None else r for r in rows], ~gaps
        if "terminals" not in mapping:
            values["terminals"] = gaps


def _is_from_reset(row: Any) -> bool:
    return isinstance(row, tuple | list) and len(row) == 2 and isinstance(row[1], Mapping)


def name_flattened(
    arrays: Arrays,
    faults: Mapping[str, str],
    options: FlatOptions,
    where: str,
    source: str | None = None,
) -> NamedArrays:
    """As `name_arrays`, given the arrays by path and what is wrong with the other values."""
    arrays = with_joined(arrays, options.map, where)
    candidates = [name for name, array in arrays.items() if array.shape or _is_flag(name, array)]
    mapping = aliases.with_aliases([*candidates, *faults], options.map)
    if {_MASKS, "dones_float"} <= {*candidates} and _MASKS not in mapping.values():
        mapping.setdefault("terminals", _MASKS)
    names = renamed({**arrays, **faults}, mapping, where)

    named, unread = NamedArrays(where, mapping), []
    for path, name in names.items():
        if path in faults:
            is_ours = paths.root_of(name) in FLAT_ROOTS
            if not options.wants(name if is_ours else f"infos/{name}"):
                unread.append(name)
            elif is_ours and paths.root_of(name) != "infos":
                fix = "" if ". Save " in faults[path] else " Save it as one array."
                raise DataError(f"{where}: {name} makes no array: {faults[path]}.{fix}")
            else:
                named.faults[path] = faults[path]
            continue
        while name in named.fields or name in named.singles:
            name += "_"
        if isinstance(array := arrays[path], Field) or array.shape:
            named.fields[name] = _as_field(array)
        else:
            named.singles[name] = array
    if not named.under("observations"):
        raise UnknownNamesError.among(arrays, mapping, options, where, source or where, faults)
    _drop_empty(named)
    for name in unread:  # These stand-ins are there for `--drop` to match.
        named.fields[name] = views.Constant((named.steps,), 0, np.uint8)
    return named


def _as_field(array: Field | Array) -> Field:
    return array if isinstance(array, Field) else ArrayField(array)


def _is_flag(name: str, single: Field | Array) -> bool:
    """A single `terminal` says how an episode ends, whereas a single `reward` is only a total."""
    is_named = name in aliases.ALIASES["terminals"] + aliases.ALIASES["timeouts"]
    return is_named and np.asarray(single).item() in (0, 1)


def _drop_empty(named: NamedArrays) -> None:
    """Recorders write an empty array for what they do not have, such as a demo's rewards."""
    if len(named.observations) < 2:
        return  # An episode of no steps has one observation, and is refused as such.
    for name, values in named.under(*set(FLAT_ROOTS) - {"observations"}).items():
        if len(values) == 0 or (name in ("actions", "rewards") and 0 in values.row_shape):
            del named.fields[name]
            named.mapping.pop(name, None)


def with_joined(arrays: Arrays, given: Mapping[str, str], where: str) -> Arrays:
    """Carry out each glob, list and slice of `--map`. What it makes is named by that text itself.

    Numbers and vectors are joined into one vector. Anything else, such as cameras, makes a group.
    """
    arrays = _with_sliced(arrays, given, where)
    result = dict(arrays)
    with_rows = {name: _as_field(array) for name, array in arrays.items() if array.shape}
    for ours, theirs in given.items():
        if paths.under(arrays, theirs) or not (names := aliases.members(theirs, with_rows)):
            continue
        for part in filter(None, map(str.strip, theirs.split(","))):
            if not aliases.members(part, with_rows):
                raise _nothing_to_map(part, with_rows, where)
        joins = {theirs: names}
        successors = [f"next_{name}" for name in names]
        is_followed = ours == "observations" and "next_observations" not in given
        if is_followed and with_rows.keys() >= {*successors}:
            joins[f"next_{theirs}"] = successors
        for target, sources in joins.items():
            prefix = "next_" if sources is successors or ours == "next_observations" else ""
            parts = {name.removeprefix(prefix): with_rows[name] for name in sources}
            for name in {*sources} - {*given.values()}:
                result.pop(name, None)
            is_vector = all(len(p.row_shape) < 2 and p.dtype != TEXT for p in parts.values())
            if is_vector:
                result[target] = _joined(parts, f"{where}: {ours}")
            else:
                result |= {f"{target}/{name}": part for name, part in parts.items()}
    return result


def _with_sliced(arrays: Arrays, given: Mapping[str, str], where: str) -> Arrays:
    """Replace each array of which `--map` names some columns by those: `data[0:3]`."""
    sliced, wholes = {}, set()
    for part in (part.strip() for theirs in given.values() for part in theirs.split(",")):
        match = aliases.COLUMNS.fullmatch(part)
        if not match or part in arrays or (whole := arrays.get(match["name"])) is None:
            continue
        columns = slice(*(int(end) if end else None for end in (match["start"], match["stop"])))
        width = whole.shape[-1] if len(whole.shape) > 1 else 0
        if not range(width)[columns] or (columns.stop or 0) > width:
            raise DataError(
                f"{where}: --map names {part}, but {match['name']} has shape {whole.shape}. "
                "Give columns that it has, counting from 0."
            )
        sliced[part] = views.Mapped(itemgetter((..., columns)), _as_field(whole))
        wholes.add(match["name"])
    wholes -= {*given.values()}
    return {name: array for name, array in arrays.items() if name not in wholes} | sliced


def _joined(parts: Mapping[str, Field], where: str) -> Field:
    """Return fields of numbers or vectors side by side, with a name for each column."""
    if len({len(part) for part in parts.values()}) > 1:
        sizes = (f"{name} has {len(part):,}" for name, part in parts.items())
        raise DataError(f"{where} would join arrays whose rows differ in number: {listing(sizes)}.")
    dtype = np.result_type(*{part.dtype for part in parts.values()})
    joined = views.Mapped(side_by_side, *(promoted(p, dtype, where) for p in parts.values()))
    columns = []
    for name, part in parts.items():
        columns += [f"{name}_{i}" for i in range(part.row_shape[0])] if part.row_shape else [name]
    return views.described(joined, names=tuple(columns))


def _nothing_to_map(theirs: str, names: Mapping[str, object], where: str) -> DataError:
    return DataError(f"{where}: there is no {theirs!r} to map. {suggestion(theirs, names)}")


def renamed(names: Mapping[str, object], mapping: Mapping[str, str], where: str) -> dict[str, str]:
    """Return each source path's name after `--map OURS=THEIRS`, which may name arrays or groups.

    What had one of the mapped names before moves under `infos`, or goes if THEIRS is empty.
    """
    result = {}
    for ours, theirs in mapping.items():
        is_known = paths.root_of(ours) in FLAT_ROOTS or ours in aliases.EPISODE_MARKS
        if not is_known or {"", ".", ".."} & {*ours.split("/")}:
            raise UsageError(f"--map cannot make {ours!r}. {suggestion(ours, _MAPPABLE)}")
        if theirs and not paths.under(names, theirs):
            raise _nothing_to_map(theirs, names, where)
        for path in paths.under(names, theirs) if theirs else ():
            result[path] = ours + path.removeprefix(theirs)
    for path in names:
        if path not in result:
            taken = next((ours for ours in mapping if paths.is_under(path, ours)), None)
            if taken is None or mapping[taken]:
                result[path] = path if taken is None else f"infos/{path}"
    return {path: result[path] for path in names if path in result}


def with_own_names(
    own: Mapping[str, str], names: Collection[str], given: Mapping[str, str]
) -> dict[str, str]:
    """Add to `--map` a format's own name for each of ours, where it mentions neither of the two."""
    mapped = {*map(paths.root_of, given), *given.values()}
    usual = {
        ours: theirs
        for ours, theirs in own.items()
        if paths.under(names, theirs) and mapped.isdisjoint((ours, theirs))
    }
    return {**usual, **given}


def spread_episode_flags(named: NamedArrays, lengths: IndexArray | None = None) -> None:
    """Move flags that are given once per episode to the episodes' last rows."""
    steps = named.steps
    for flag in paths.FLAGS:
        if flag in named.singles:
            values, last_rows = named.singles.pop(flag)[None], np.array([steps - 1])
        elif lengths is not None and len(named.fields.get(flag, ())) == len(lengths) != steps:
            values, last_rows = named.fields[flag][:], lengths.cumsum() - 1
        else:
            continue
        ended = as_flags(values, f"{named.where}: {flag}")
        named.fields[flag] = views.flags_at(last_rows[ended], steps)


def settle_terminals(named: NamedArrays, given: Mapping[str, str]) -> None:
    """Make `terminals` mean a terminal state, where it was read from `done` or its like."""
    fields = named.fields
    if "terminals" not in fields or "terminals" in given:
        return
    theirs = aliases.flag_name(named.mapping.get("terminals", ""), given)
    if theirs in (_MASKS, *aliases.NOT_DONE):
        fields["terminals"] = views.Mapped(np.logical_not, named.flags("terminals"))
    has_timeouts = "timeouts" in fields and len(fields["timeouts"]) == len(fields["terminals"])
    if theirs in aliases.DONE + aliases.NOT_DONE and has_timeouts:
        done, timeouts = named.flags("terminals"), named.flags("timeouts")
        fields["terminals"] = views.Mapped(np.greater, done, timeouts)  # Done, and no timeout.


def sort_arrays(shapes: Mapping[str, Shape], steps: int) -> tuple[dict[str, str], dict[str, str]]:
    """Return the name of the array for each per-step field, and for each piece of metadata.

    An array of unknown name is an info if it has a row per step. `metadata/` is told by its path,
    as a weight matrix can have that many rows by chance.
    """
    fields, metadata = [], []
    for name, shape in shapes.items():
        root = paths.root_of(name)
        if root in FLAT_ROOTS and (shape or root != "infos"):
            fields.append((name, name))
        elif root != "metadata" and shape[:1] == (steps,):
            fields.append((f"infos/{name}", name))
        else:
            metadata.append((name.removeprefix("metadata/"), name))
    return _distinct(fields), _distinct(metadata)


def _distinct(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Give every array a path of its own, where two want one or an array wants a group's."""
    result: dict[str, str] = {}
    # An array that has had its path all along keeps it.
    for path, name in sorted(pairs, key=lambda pair: pair[0] != pair[1]):
        while path in result:
            path += "_"
        result[path] = name
    while group := paths.clash(result):
        inner = f"{group}/{group.rpartition('/')[2]}"
        while paths.under(result, inner):
            inner += "_"
        result[inner] = result.pop(group)
    order = {name: index for index, (_, name) in enumerate(pairs)}
    return dict(sorted(result.items(), key=lambda item: order[item[1]]))
