"""Gives a tree's arrays our names, and their flags our meaning."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.dtypes import as_flags
from offlinekit.core.errors import DataError, listing
from offlinekit.core.feedback import log
from offlinekit.core.fields import ArrayField, Field
from offlinekit.core.types import TEXT, Array, IndexArray
from offlinekit.formats.flat import aliases
from offlinekit.formats.flat.assembly import FLAT_ROOTS
from offlinekit.formats.flat.options import FlatOptions
from offlinekit.formats.flat.renaming import renamed
from offlinekit.storage.numpy.trees import Arrays, flatten

# Beside `dones_float`, jaxrl and IQL keep this array, which is 0 at a terminal state alone.
_MASKS = "masks"


@dataclass(frozen=True, eq=False)
class Named:
    """Arrays under our names where we have one for them, and under the source's otherwise."""

    fields: dict[str, Field]
    singles: dict[str, Array]
    # Ours -> the source's.
    mapping: dict[str, str]
    # What is wrong with each value that is left out.
    faults: dict[str, str]

    @property
    def arrays(self) -> Arrays:
        return {**self.fields, **self.singles}

    @property
    def observed(self) -> int:
        return len(self.fields[paths.under(self.fields, "observations")[0]])

    @property
    def steps(self) -> int:
        """The rows of an array that has none for the state after the last step."""
        names = (
            *(path for root in ("actions", "rewards") for path in paths.under(self.fields, root)),
            *paths.under(self.fields, "next_observations"),
        )
        observed = self.observed
        flags = (len(self.fields[flag]) for flag in paths.FLAGS if flag in self.fields)
        one_fewer = next((rows for rows in flags if rows == observed - 1), observed)
        return len(self.fields[names[0]]) if names else one_fewer

    def report(self, where: str, options: FlatOptions) -> None:
        aliases.report_aliases(where, self.mapping, options.map)
        for name, fault in self.faults.items():
            log.warning(f"{where}: left out {name}: {fault}.")


def has_observations(names: Iterable[str], given: Mapping[str, str]) -> bool:
    """Whether these top-level names include that of the observations."""
    present = set(names)
    return any(
        paths.root_of(ours) == "observations" and paths.root_of(theirs) in present
        for ours, theirs in aliases.with_aliases(present, given).items()
    )


def name_arrays(tree: Mapping[Any, Any], options: FlatOptions, where: str) -> Named:
    arrays, faults = flatten(tree, where)
    # A single `reward` is a total, but a single `terminal` says how the episode ends.
    flag_names = aliases.ALIASES["terminals"] + aliases.ALIASES["timeouts"]
    candidates = [name for name, array in arrays.items() if array.shape or name in flag_names]
    mapping = aliases.with_aliases([*candidates, *faults], options.map)
    if {_MASKS, "dones_float"} <= {*candidates} and _MASKS not in mapping.values():
        mapping.setdefault("terminals", _MASKS)
    names = renamed({**arrays, **faults}, mapping, where)
    for name in (names[path] for path in faults if path in names):
        if paths.root_of(name) in set(FLAT_ROOTS) - {"infos"} and options.wants(name):
            fault = next(fault for path, fault in faults.items() if names.get(path) == name)
            raise DataError(f"{where}: {name} makes no array: {fault}. Save it as one array.")

    named = Named({}, {}, mapping, {})
    for path, name in names.items():
        if (array := arrays.get(path)) is None:
            continue
        while name in named.fields or name in named.singles:
            name += "_"
        if isinstance(array, Field) or array.shape:
            named.fields[name] = array if isinstance(array, Field) else ArrayField(array)
        else:
            named.singles[name] = array
    if not paths.under(named.fields, "observations"):
        raise DataError(
            f"{where}: there are no observations among {listing(names)}. "
            "Name them with --map observations=NAME."
        )
    for path in (path for path in faults if path in names):
        name = names[path] if paths.root_of(names[path]) in FLAT_ROOTS else f"infos/{names[path]}"
        if options.wants(name):
            named.faults[path] = faults[path]
        else:  # Never read: it is there for `--drop` to match.
            named.fields[name] = views.Constant((named.steps,), 0, np.uint8)
    return named


def settle_flags(
    named: Named, lengths: IndexArray | None, given: Mapping[str, str], where: str
) -> None:
    """Make `terminals` mean a terminal state, and move flags given per episode to last rows."""
    fields, steps = named.fields, named.steps
    for flag in paths.FLAGS:
        values: Array | None = None
        if flag in named.singles:
            values, lengths = named.singles.pop(flag)[None], np.array([steps])
        elif flag in fields and lengths is not None and len(fields[flag]) == len(lengths) != steps:
            values = fields[flag][:]
        if values is not None and lengths is not None:
            ended = as_flags(values, f"{where}: {flag}")
            fields[flag] = views.flags_at((lengths.cumsum() - 1)[ended], steps)

    theirs = "" if "terminals" in given else named.mapping.get("terminals", "").lower()
    if theirs == _MASKS:
        alive = flags_of(fields["terminals"], f"{where}: {theirs}")
        fields["terminals"] = views.Mapped(np.logical_not, alive)
    if "terminals" not in fields or theirs not in aliases.DONE + aliases.NOT_DONE:
        return
    done = flags_of(fields["terminals"], f"{where}: {theirs}")
    if theirs in aliases.NOT_DONE:
        done = views.Mapped(np.logical_not, done)
    if "timeouts" in fields and len(fields["timeouts"]) == len(done):
        done = views.Mapped(np.greater, done, flags_of(fields["timeouts"], f"{where}: timeouts"))
    fields["terminals"] = done


def flags_of(field: Field, where: str) -> Field:
    return views.Mapped(partial(as_flags, where=where), field)


def as_column(name: str, values: Array) -> tuple[str, Array]:
    """Return the episode column for values that have a row per episode."""
    if values.ndim == 1:
        if name == "success" and values.dtype != TEXT and np.isin(values, (0, 1)).all():
            return name, values.astype(bool)
        if name == "seed" and values.dtype.kind in "iu" and (values >= 0).all():
            return name, values.astype(np.uint64)
        if name in ("task", "language") and values.dtype == TEXT:
            return name, values
    return f"attrs/{name.removeprefix('attrs/')}", values
