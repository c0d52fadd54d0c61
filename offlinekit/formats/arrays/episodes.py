"""Reads a source that keeps each episode apart, as a tree of its own."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.core import views
from offlinekit.core.dataset import Dataset, Input
from offlinekit.core.errors import DataError, counted
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.manifest import Source
from offlinekit.core.types import Array
from offlinekit.formats.arrays import layouts, naming
from offlinekit.formats.arrays.conventions import Conventions, NotPerStepError
from offlinekit.formats.arrays.loading import Episodes
from offlinekit.formats.episodic.assembly import assemble
from offlinekit.formats.flat import aliases
from offlinekit.formats.flat.options import FlatOptions
from offlinekit.formats.flat.renaming import sort_arrays
from offlinekit.formats.probe import Probe
from offlinekit.storage.files import reading
from offlinekit.storage.numpy.trees import Arrays, flatten

# The conventions come from this many episodes. The scan holds all the others to them.
_SAMPLE = 4
_AS_INPUTS = "name the files themselves as inputs, as in FOLDER/*.npz."
_AS_FLAT = "save the steps end to end, as one dict of arrays."


def read_episodes(
    episodes: Episodes, probe: Probe[FlatOptions], source: Source, inputs: tuple[Input, ...] = ()
) -> Dataset:
    where, options = probe.name, probe.options
    options.refuse_boundaries(where, "arrays that keep each episode apart")
    reader = _Reader(episodes, where, options)
    sample, keys = reader.sample(), range(len(episodes.labels))
    conventions, dataset = Conventions.of(sample, options, where), None
    while dataset is None:
        reader = replace(reader, conventions=conventions)
        try:
            dataset = assemble(
                reader, keys, name=where, source=source, options=options, inputs=inputs
            )
        except NotPerStepError as found:
            conventions = conventions.with_constant(found.args)
    conventions.report([*sample[0].fields] if sample else [], where)

    if len(inner := np.setdiff1d(_falls(dataset["terminals"]), dataset.last_rows)):
        log.warning(
            f"{where}: {counted(len(inner), 'terminal')} inside episodes. "
            f"If those end episodes too, {reader.advice}"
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
    """Whether what should be one episode says that it is more."""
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
    options: FlatOptions
    # None while the sample is taken.
    conventions: Conventions | None = None
    batch_size: int = 32
    # A pickled episode is in memory whole.
    most_open: int = 4

    @property
    def advice(self) -> str:
        """What to do where one of the episodes is really several."""
        return _AS_INPUTS if any(self.files(0)) else _AS_FLAT

    def sample(self) -> list[naming.Named]:
        count, sample = len(self.episodes.labels), []
        for key in np.unique(np.linspace(0, count - 1, min(count, _SAMPLE)).astype(int)).tolist():
            with suppress(DataError), reading(self.name):  # The scan reports it.
                sample.append(self.named(key))
        return sample

    def named(self, key: int) -> naming.Named:
        where, given = self.where(key), self.options.map
        tree = self.episodes.tree(key)
        is_listing_file = any(self.files(key)) and not isinstance(tree, Mapping)
        if is_listing_file and (inner := layouts.episodes_in(tree, given, where)):
            if len(inner.labels) > 1:
                raise DataError(f"{where} holds several episodes. Instead, {_AS_INPUTS}")
            tree = inner.tree(0)
        named = naming.name_arrays(layouts.as_dict(tree, where), self.options, where)
        naming.settle_flags(named, np.array([named.steps]), given, where)
        if self.conventions:
            self.conventions.apply(named, given, where)
        return named

    def open(self, key: int) -> _Episode:
        where, named = self.where(key), self.named(key)
        fields, singles = dict(named.fields), dict(named.singles)
        constant = self.conventions.constant if self.conventions else frozenset()
        if "rewards" in singles:
            singles["attrs/rewards"] = singles.pop("rewards")
        if "episode_terminals" in fields:
            name = named.mapping["episode_terminals"]
            fields[f"infos/{name}"] = fields.pop("episode_terminals")
        if _marks_several(named, where):
            raise DataError(f"{where} holds several episodes. Instead, {self.advice}")
        arrays: Arrays = {**fields, **singles}
        shapes = {n: (1,) if n in fields and n not in constant else () for n in arrays}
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
