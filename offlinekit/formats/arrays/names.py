"""Gives a source's arrays our names, and their flags our meaning."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, Setting, UsageError, listing, suggestion, warn
from offlinekit.base.types import TEXT, Array, IndexArray
from offlinekit.edits.edit import side_by_side
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_flags, promoted
from offlinekit.fields.field import ArrayField, Field, joined_description
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.advice import UnknownNamesError
from offlinekit.formats.arrays.aliases import FLAT_ROOTS, STEP_ROOTS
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
        found = {}
        for group in groups:
            for path, values in self.fields.items():
                if path.startswith(group) and paths.is_under(path, group):  # The first is quicker.
                    found[path] = values
        return found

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

    @property
    def has_successors(self) -> bool:
        return bool(self.under("next_observations"))

    def their_name(self, ours: str) -> str:
        return self.mapping.get(ours, ours)

    def flags(self, name: str) -> Field:
        """Return a field as booleans. Reading it refuses any value but 0 and 1."""
        where = f"{self.where}: {self.their_name(name)}"
        return views.Mapped(partial(as_flags, where=where), self.fields[name])

    def flagged_rows(self, *names: str) -> IndexArray:
        """Return the rows at which any of these flags is set, of those with a row per step."""
        rows = []
        for name in names:
            if name in self.fields and len(self.fields[name]) == self.steps:
                rows.append(views.true_rows(self.flags(name)))
        return union(*rows)

    def take(self, runs: views.Runs, count: int) -> None:
        """Keep these rows of each field that has `count` rows."""
        for name, values in self.fields.items():
            if len(values) == count and paths.root_of(name) != "metadata":
                self.fields[name] = views.take(values, runs)

    def report(self, given: Mapping[str, str]) -> None:
        """Say how the names were read, and what was left out."""
        aliases.report_aliases(self.where, self.mapping, given)
        for name, fault in self.faults.items():
            warn("left-out-extra", f"{self.where}: left out {name}: {fault}.")

    def by_path(
        self, constant: Collection[str] = ()
    ) -> tuple[dict[str, Field], dict[str, Field | Array]]:
        """Return the per-step fields by their paths in a dataset, and then all the other values.

        An array of unknown name becomes an info. `metadata/` is told by its path, as a weight
        matrix can have a row per step by chance.

        Args:
            constant: The arrays that have rows, but not one for each step.
        """
        arrays = self.fields | self.singles
        per_step, others = [], []
        for name in arrays:
            root = paths.root_of(name)
            if root == "metadata" or name in constant or name in self.singles:
                others.append((name.removeprefix("metadata/"), name))
            else:
                per_step.append((name if root in FLAT_ROOTS else f"infos/{name}", name))
        return (
            {path: self.fields[name] for path, name in _distinct(per_step).items()},
            {path: arrays[name] for path, name in _distinct(others).items()},
        )


def _distinct(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Give every array a path of its own, where two want one or an array wants a group's.

    Args:
        pairs: The path that each array wants, and its name.
    """
    names: dict[str, str] = {}
    # An array that has had its path all along keeps it.
    for path, name in sorted(pairs, key=lambda pair: pair[0] != pair[1]):
        while path in names:
            path += "_"
        names[path] = name
    for group in iter(lambda: paths.clash(names), None):
        inner = f"{group}/{group.rpartition('/')[2]}"
        while paths.under(names, inner):
            inner += "_"
        names[inner] = names.pop(group)
    path_of = {name: path for path, name in names.items()}
    return {path_of[name]: name for _, name in pairs}


def name_arrays(
    tree: Mapping[Any, Any], options: FlatOptions, where: str, source: str | None = None
) -> NamedArrays:
    """Apply `map` and the usual names to nested dicts of arrays.

    `source` is the path to put in a command, if these are only a part of it.
    """
    if options.is_vector_env:
        values = dense_infos(tree, where)
    else:
        values = leaves(tree, where, stacking=True)
    if any(isinstance(value, list) for value in values.values()):
        mapping = aliases.with_aliases(values, options.map)
        _drop_reset_infos(values, mapping)
        _fill_missing_successors(values, mapping)
    for name, value in values.items():
        frames = recognised(value, f"{where}: {name}")
        if frames is not None:
            values[name] = frames
    infos = options.map.get("infos", "")
    if infos in map(str, tree) and not paths.under(values, infos):  # Each step's dict is empty.
        options = replace(options, map={**options.map, "infos": ""})
    arrays, faults = flatten(values, where)
    return name_flattened(arrays, faults, options, where, source)


def _drop_reset_infos(values: dict[str, Any], mapping: Mapping[str, str]) -> None:
    """An episode's first observation may be all that Gymnasium's `reset` returns: a pair."""
    name = mapping.get("observations", "")
    rows = values.get(name)
    if not (isinstance(rows, list) and rows and _is_from_reset(rows[0])):
        return
    if not all(_is_from_reset(row) for row in rows):
        values[name] = [row[0] if _is_from_reset(row) else row for row in rows]


def _is_from_reset(row: Any) -> bool:
    return isinstance(row, tuple | list) and len(row) == 2 and isinstance(row[1], Mapping)


def _fill_missing_successors(values: dict[str, Any], mapping: Mapping[str, str]) -> None:
    """A next observation of None marks a terminal step, as in PyTorch's DQN tutorial."""
    name = mapping.get("next_observations", "")
    rows = values.get(name)
    if not isinstance(rows, list):
        return
    gaps = np.array([row is None for row in rows], bool)
    if gaps.all() or not gaps.any():
        return
    stand_in = rows[gaps.argmin()]
    values[name] = [stand_in if row is None else row for row in rows]
    values["has_next"] = ~gaps
    if "terminals" not in mapping:
        values["terminals"] = gaps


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
    if _MASKS in candidates and "dones_float" in candidates and _MASKS not in mapping.values():
        mapping.setdefault("terminals", _MASKS)

    named, unwanted = NamedArrays(where, mapping), []
    for path, name in renamed({**arrays, **faults}, mapping, where).items():
        root = paths.root_of(name)
        if path not in faults:
            _add(named, name, arrays[path])
        elif not options.wants(name if root in FLAT_ROOTS else f"infos/{name}"):
            unwanted.append(name)
        elif root in STEP_ROOTS:
            fix = "" if ". Save " in faults[path] else " Save it as one array."
            raise DataError(f"{where}: {name} makes no array: {faults[path]}.{fix}")
        else:
            named.faults[path] = faults[path]
    if not named.under("observations"):
        raise UnknownNamesError.among(arrays, mapping, options, where, source or where, faults)
    _drop_empty(named)
    for name in unwanted:  # These stand-ins are there for `drop` to match.
        named.fields[name] = views.Constant((named.steps,), 0, np.uint8)
    return named


def _add(named: NamedArrays, name: str, array: Field | Array) -> None:
    while name in named.fields or name in named.singles:
        name += "_"
    if isinstance(array, Field) or array.shape:
        named.fields[name] = _as_field(array)
    else:
        named.singles[name] = array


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
    for name, values in list(named.fields.items()):
        root = paths.root_of(name)
        if root == "observations" or root not in FLAT_ROOTS:
            continue
        has_no_columns = name in ("actions", "rewards") and 0 in values.row_shape
        if len(values) == 0 or has_no_columns:
            del named.fields[name]
            named.mapping.pop(name, None)


def with_joined(arrays: Arrays, given: Mapping[str, str], where: str) -> Arrays:
    """Carry out each glob, list and slice of `map`. What it makes is named by that text itself."""
    if not given:
        return arrays
    arrays = _with_sliced(arrays, given, where)
    with_rows = {name: _as_field(array) for name, array in arrays.items() if array.shape}
    result = dict(arrays)

    def join(ours: str, target: str, names: list[str], prefix: str) -> None:
        for name in names:
            if name not in given.values():
                result.pop(name, None)
        parts = {name.removeprefix(prefix): with_rows[name] for name in names}
        result.update(_joined(target, parts, f"{where}: {ours}"))

    for ours, theirs in given.items():
        names = [] if paths.under(arrays, theirs) else aliases.members(theirs, with_rows)
        if not names:
            continue
        for part in aliases.parts_of(theirs):
            if not aliases.members(part, with_rows):
                raise _nothing_to_map(part, with_rows, where)
        join(ours, theirs, names, "next_" if ours == "next_observations" else "")
        if ours == "observations" and "next_observations" not in given:
            successors = [f"next_{name}" for name in names]
            if all(name in with_rows for name in successors):
                join(ours, f"next_{theirs}", successors, "next_")
    return result


def _with_sliced(arrays: Arrays, given: Mapping[str, str], where: str) -> Arrays:
    """Replace each array of which `map` names some columns by those: `data[0:3]`."""
    result = dict(arrays)
    for part in aliases.parts_of(",".join(given.values())):
        match = aliases.COLUMNS.fullmatch(part)
        if not match or part in arrays or match["name"] not in arrays:
            continue
        name, whole = match["name"], arrays[match["name"]]
        start = int(match["start"]) if match["start"] else None
        stop = int(match["stop"]) if match["stop"] else None
        width = whole.shape[-1] if len(whole.shape) > 1 else 0
        columns = range(width)[start:stop]
        if not columns or (stop or 0) > width:
            raise DataError(
                f"{where}: " + Setting("map") + f" names {part}, but {name} has shape "
                f"{whole.shape}. Give columns that it has, counting from 0."
            )
        rows = _as_field(whole)
        meaning = rows.description.of_columns(columns)
        result[part] = views.Mapped(
            itemgetter((..., slice(start, stop))), rows, description=meaning
        )
        if name not in given.values():
            result.pop(name, None)
    return result


def _joined(target: str, parts: Mapping[str, Field], where: str) -> dict[str, Field]:
    """Join numbers and vectors into one vector. Anything else, such as cameras, makes a group."""
    if any(len(part.row_shape) > 1 or part.dtype == TEXT for part in parts.values()):
        return {f"{target}/{name}": part for name, part in parts.items()}
    if len({len(part) for part in parts.values()}) > 1:
        sizes = (f"{name} has {len(part):,}" for name, part in parts.items())
        raise DataError(f"{where} would join arrays whose rows differ in number: {listing(sizes)}.")

    names = []
    for name, part in parts.items():
        if not part.row_shape:
            names.append(part.description.name_of(0) or name)
            continue
        for column in range(part.row_shape[0]):
            names.append(part.description.name_of(column) or f"{name}_{column}")
    meaning = replace(joined_description(list(parts.values())), names=tuple(names))
    dtype = np.result_type(*{part.dtype for part in parts.values()})
    columns = [promoted(part, dtype, where) for part in parts.values()]
    return {target: views.Mapped(side_by_side, *columns, description=meaning)}


def _nothing_to_map(theirs: str, names: Mapping[str, object], where: str) -> DataError:
    return DataError(f"{where}: there is no {theirs!r} to map. {suggestion(theirs, names)}")


def renamed(names: Mapping[str, object], mapping: Mapping[str, str], where: str) -> dict[str, str]:
    """Return each source path's name after a mapping, which may name arrays or groups.

    What had one of the mapped names before moves under `infos`, or goes if it is mapped to "".
    """
    mapped = {}
    for ours, theirs in mapping.items():
        _require_mappable(ours)
        if not theirs:
            continue
        members = paths.under(names, theirs)
        if not members:
            raise _nothing_to_map(theirs, names, where)
        for path in members:
            mapped[path] = ours + path.removeprefix(theirs)

    result = {}
    for path in names:
        if path in mapped:
            result[path] = mapped[path]
            continue
        taken = [ours for ours in mapping if paths.is_under(path, ours)]
        if not taken:
            result[path] = path
        elif mapping[taken[0]]:
            result[path] = f"infos/{path}"
    return result


def _require_mappable(ours: str) -> None:
    is_known = paths.root_of(ours) in FLAT_ROOTS or ours in aliases.EPISODE_MARKS
    if not is_known or any(part in ("", ".", "..") for part in ours.split("/")):
        raise UsageError(Setting("map") + f" cannot make {ours!r}. {suggestion(ours, _MAPPABLE)}")


def with_own_names(
    own: Mapping[str, str], names: Collection[str], given: Mapping[str, str]
) -> dict[str, str]:
    """Add to `map` a format's own name for each of ours, where it mentions neither of the two."""
    mentioned = {*map(paths.root_of, given), *given.values()}
    usual = {}
    for ours, theirs in own.items():
        if paths.under(names, theirs) and ours not in mentioned and theirs not in mentioned:
            usual[ours] = theirs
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
    if aliases.undecorated(named.mapping.get("episode_terminals", "")) in aliases.NOT_DONE:
        fields["episode_terminals"] = views.Mapped(np.logical_not, named.flags("episode_terminals"))
    if "terminals" not in fields or "terminals" in given:
        return
    theirs = aliases.flag_name(named.mapping.get("terminals", ""), given)
    if theirs in (_MASKS, *aliases.NOT_DONE):
        fields["terminals"] = views.Mapped(np.logical_not, named.flags("terminals"))
    has_timeouts = "timeouts" in fields and len(fields["timeouts"]) == len(fields["terminals"])
    if theirs in aliases.DONE + aliases.NOT_DONE and has_timeouts:
        done, timeouts = named.flags("terminals"), named.flags("timeouts")
        fields["terminals"] = views.Mapped(np.greater, done, timeouts)  # Done, and no timeout.
