"""Reads a source that keeps each episode apart, as a tree of its own."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.dataset import Dataset, Input
from offlinekit.core.errors import DataError, counted, listing
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.manifest import Source
from offlinekit.core.types import Array
from offlinekit.formats.arrays import layouts, naming
from offlinekit.formats.arrays.loading import Episodes
from offlinekit.formats.common import aliases
from offlinekit.formats.common.episodic import assemble
from offlinekit.formats.common.flat import FLAT_ROOTS
from offlinekit.formats.common.names import sort_arrays
from offlinekit.formats.common.options import ReadOptions
from offlinekit.formats.common.probe import Probe
from offlinekit.storage.files import reading
from offlinekit.storage.trees import Arrays, flatten

# This many episodes are looked at, to tell the arrays that do not have a row per step.
_SAMPLE = 4
_LARGEST_COLUMN_BYTES = 64 << 10
_AS_INPUTS = "name the files themselves as inputs, as in FOLDER/*.npz."


def read_episodes(
    episodes: Episodes, probe: Probe, source: Source, inputs: tuple[Input, ...] = ()
) -> Dataset:
    where, options = probe.name, probe.options
    options.allow_only(["map"], where, "arrays that keep each episode apart")
    reader = _after_a_look(_Reader(episodes, where, options))
    keys = range(len(episodes.labels))
    dataset = assemble(reader, keys, name=where, source=source, options=options, inputs=inputs)

    inner = np.setdiff1d(_falls(dataset["terminals"]), dataset.last_rows)
    if len(inner) and probe.path.is_dir():
        log.warning(
            f"{where}: {counted(len(inner), 'terminal')} inside episodes. "
            f"If a file holds several episodes, {_AS_INPUTS}"
        )
    shared, faults = flatten(episodes.shared, where)
    for name, fault in faults.items():
        log.warning(f"{where}: left out {name}: {fault}.")
    return replace(dataset, metadata={name: np.asarray(array) for name, array in shared.items()})


def _falls(flags: Field) -> Array:
    """Return the rows on which a flag is set, and is not on the next."""
    rows = views.true_rows(flags)
    return np.setdiff1d(rows, rows - 1, assume_unique=True)


def _marks_several(named: naming.Named, where: str) -> bool:
    """Whether a file that should be one episode says that it is more."""
    for name, field in named.fields.items():
        if name in ("timeouts", "episode_terminals"):
            is_several = any(_falls(naming.flags_of(field, f"{where}: {name}")) < len(field) - 1)
        elif name in aliases.EPISODE_STARTS:
            is_several = field[1:].any()
        else:
            lists_episodes = name in ("episodes/length", *aliases.EPISODE_MARKS)
            is_several = lists_episodes and len(field) not in (1, named.steps, named.steps + 1)
        if is_several:
            return True
    return False


@dataclass(frozen=True, eq=False)
class _Episode:
    fields: Mapping[str, Any]
    others: Mapping[str, Field | Array]
    steps: int

    def paths(self) -> Iterable[str]:
        return self.fields

    def array(self, path: str) -> Any:
        return self.fields[path]

    def length(self) -> int:
        return self.steps

    def columns(self) -> dict[str, Array]:
        pairs = (naming.as_column(name, np.asarray(v)[None]) for name, v in self.others.items())
        return {name: values[0] for name, values in pairs}


@dataclass(eq=False)
class _Reader:
    episodes: Episodes
    name: str
    options: ReadOptions
    # The arrays that describe a whole episode, and those too large to keep as such.
    constant: frozenset[str] = frozenset()
    left_out: frozenset[str] = frozenset()
    batch_size: int = 32
    # A pickled episode is in memory whole.
    most_open: int = 4

    def named(self, key: int) -> tuple[naming.Named, bool]:
        """Return an episode's arrays, and whether they started with placeholders."""
        where, given = self.where(key), self.options.map
        tree = self.episodes.tree(key)
        is_listing_file = any(self.files(key)) and not isinstance(tree, Mapping)
        if is_listing_file and (inner := layouts.episodes_in(tree, given, where)):
            if len(inner.labels) > 1:
                raise DataError(f"{where} holds several episodes. Instead, {_AS_INPUTS}")
            tree = inner.tree(0)
        named = naming.name_arrays(layouts.as_dict(tree, where), self.options, where)
        lengths = np.array([named.steps])
        naming.settle_flags(named, lengths, given, where)
        return named, bool(named.steps) and naming.drop_placeholders(named, lengths, given)

    def open(self, key: int) -> _Episode:
        where, (named, _) = self.where(key), self.named(key)
        fields = {name: field for name, field in named.fields.items() if name not in self.left_out}
        if "episode_terminals" in fields:
            name = named.mapping["episode_terminals"]
            fields[f"infos/{name}"] = fields.pop("episode_terminals")
        if any(self.files(key)) and _marks_several(named, where):
            raise DataError(f"{where} holds several episodes. Instead, {_AS_INPUTS}")
        arrays: Arrays = {**fields, **named.singles}
        shapes = {n: (1,) if n in fields and n not in self.constant else () for n in arrays}
        per_step, others = sort_arrays(shapes, {}, where)
        return _Episode(
            {path: arrays[name] for path, name in per_step.items()},
            {path: arrays[name] for path, name in others.items()},
            named.steps,
        )

    def where(self, key: int) -> str:
        files = list(self.files(key))
        is_file = len(files) == 1 and files[0].name == self.label(key)
        return f"{self.name.rstrip('/')}{'/' if is_file else ': '}{self.label(key)}"

    def label(self, key: int) -> str:
        return self.episodes.labels[key]

    def files(self, key: int) -> Iterable[Path]:
        return self.episodes.files(key)


def _after_a_look(reader: _Reader) -> _Reader:
    """Say how the episodes are read, and find the arrays that do not have a row per step.

    One episode cannot tell: a goal of three numbers fits an episode of three steps.
    """
    count, where = len(reader.episodes.labels), reader.name
    sample = []
    for key in np.unique(np.linspace(0, count - 1, min(count, _SAMPLE)).astype(int)).tolist():
        with suppress(DataError), reading(where):  # The scan reports it.
            sample.append(reader.named(key))
    if not sample:
        return reader
    first, had_placeholders = sample[0]
    first.report(where, reader.options)
    if had_placeholders:
        naming.report_placeholders(where)

    misfits: Counter[str] = Counter()
    large = set()
    for named, _ in sample:
        for name, field in named.fields.items():
            is_ours = paths.root_of(name) in set(FLAT_ROOTS) - {"infos"}
            if not is_ours and len(field) - named.steps not in (0, 1):
                misfits[name] += 1
                if len(field) * field.row_bytes > _LARGEST_COLUMN_BYTES:
                    large.add(name)
    constant = frozenset(name for name, times in misfits.items() if 2 * times >= len(sample))
    if left_out := sorted(constant & large):
        log.warning(f"{where}: left out {listing(left_out)}: too large, with no row per step.")
    known = (*FLAT_ROOTS, "metadata")
    if moved := [n for n in first.fields if paths.root_of(n) not in known and n not in constant]:
        log.info(f"{where}: kept {listing(moved)} under infos.")
    if kept := sorted(constant - large):
        log.info(f"{where}: kept {listing(kept)} as episode columns, having no row per step.")
    return replace(reader, constant=constant, left_out=frozenset(left_out))
