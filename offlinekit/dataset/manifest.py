"""What a dataset says of itself: where it came from and what was done to it."""

import json
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import Array, Json, strict_json
from offlinekit.edits import log
from offlinekit.edits.affine import Affine, PerSource
from offlinekit.edits.columns import Absorbing
from offlinekit.edits.edit import Edit, Transform

# The version of the canonical format whose manifest `to_json` gives and `from_json` takes.
FORMAT_VERSION = 3
_KEYS = ("format_version", "sources", "edits", "transforms", "shares", "history", "tags")
# What is stored beside those, of the fields and the arrays, and is made afresh each time.
_WRITERS_KEYS = ("version", "fields", "spaces", "arrays")


@dataclass(frozen=True)
class Source:
    """One input in a foreign format. A folder tree is one source."""

    name: str
    format: str
    size: int = 0
    env_id: str | None = None
    step_limit: int | None = None
    ref_min_score: float | None = None
    ref_max_score: float | None = None
    # Steps per second.
    fps: float | None = None
    # Whether its rows are transitions that do not follow each other, as shuffled ones are.
    independent: bool = False
    # What the reader chose or measured, such as the boundary rule.
    details: Json = field(default_factory=dict)
    # {"episode", "reason"} for each episode that `--on-error skip` left out.
    skipped: tuple[Json, ...] = ()
    # Set when the source's rows are first written to a canonical file.
    digest: str | None = None
    # Keys of a stored source that this release does not know, to be written back.
    extra: Json = field(default_factory=dict)
    # All that was done to its fields, in order: see `edits.log`. The manifest stores them.
    edits: tuple[Edit, ...] = field(default=(), compare=False, repr=False)
    # The last three are not stored. `token` is shared by all that is made of one reading.
    token: object = field(default_factory=object, compare=False, repr=False)
    # Text that changes whenever the files being read do.
    stamp: str | None = field(default=None, compare=False, repr=False)
    # Where episodes have files of their own: the same, as one number per episode.
    stamps: Array | None = field(default=None, compare=False, repr=False)

    def to_json(self) -> Json:
        stored = {key: getattr(self, key) for key in _stored_keys(self)}
        if self.fps is None:
            del stored["fps"]
        if not self.independent:
            del stored["independent"]
        result: Json = strict_json({**self.extra, **stored})
        return result

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        known = {key: stored[key] for key in _stored_keys(cls) if key in stored}
        extra = {key: value for key, value in stored.items() if key not in known}
        return cls(**{**known, "skipped": tuple(stored.get("skipped", ()))}, extra=extra)


class Shares(NamedTuple):
    """Which sources `mix --balance` gave set shares of a batch. See `dataset.weights`.

    Attributes:
        groups: For each balance, inner ones first: the source at which each of its inputs starts,
            and then their end. (0, 2, 3) balances the sources 0 and 1, together, against 2.
        are_fractions: Whether the weights add up to about 1, rather than being about 1 per step.
    """

    groups: tuple[tuple[int, ...], ...] = ()
    are_fractions: bool = False


@dataclass(frozen=True)
class Manifest:
    """The facts of a dataset that belong to no one field. See docs/format.md.

    The history is a record for people to read. Nothing acts on it.
    """

    sources: tuple[Source, ...]
    shares: Shares = field(default_factory=Shares)
    history: tuple[Json, ...] = ()
    tags: Mapping[str, str] = field(default_factory=dict)
    # Keys of a stored manifest that this release does not know, to be written back.
    extra: Json = field(default_factory=dict)

    def with_fps(self, fps: float, where: str) -> Self:
        """Return this manifest with a rate for each source that states none."""
        rates = [source.fps for source in self.sources]
        others = [rate for rate in rates if rate and not math.isclose(rate, fps)]
        if others and all(rates):
            raise DataError(
                "{where} states {stated:g} steps per second, not {fps:g}. Leave out {option}; to "
                "lower the rate, use {resample}.",
                where=where,
                stated=others[0],
                fps=fps,
                option=Setting("fps"),
                resample=Setting("fps", int(fps) if fps == int(fps) else fps, stage="resample"),
            )
        sources = tuple(replace(source, fps=source.fps or fps) for source in self.sources)
        return replace(self, sources=sources)

    def with_edits(self, *edits: Edit) -> Self:
        """Return this manifest with more edits in the log of every source."""
        if not edits:
            return self
        edited = (replace(source, edits=(*source.edits, *edits)) for source in self.sources)
        return replace(self, sources=tuple(edited))

    def about(self, kept: Container[str]) -> Self:
        """Return this manifest without the transforms of any other fields."""
        gone = [path for path, chain in self._standing.items() if chain and path not in kept]
        return self.with_edits(*(log.Restated(path, ()) for path in gone))

    @cached_property
    def _standing(self) -> Mapping[str, Sequence[Transform]]:
        # `join` has made the logs of all the sources agree in this.
        return dict(log.standing(self.sources[0].edits))

    @cached_property
    def _absorbing(self) -> list[Absorbing]:
        return [edit for edit in self.sources[0].edits if isinstance(edit, Absorbing)]

    @cached_property
    def logs(self) -> list[tuple[Edit, ...]]:
        """The distinct logs. Sources that went through the same stages hold the same objects."""
        by_objects = {tuple(map(id, source.edits)): source.edits for source in self.sources}
        return list(by_objects.values())

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """What evaluation must do to values that have the file's names and columns, in order."""
        steps = [step for chain in self._standing.values() for step in chain]
        return (*steps, *self._absorbing)

    @property
    def absorbing_style(self) -> str | None:
        return self._absorbing[0].style if self._absorbing else None

    def transforms_of(self, path: str) -> list[Transform]:
        """Return all that stands between a field's real values and its source's, in order."""
        return list(self._standing.get(path, ()))

    def affines(self, path: str | None = None) -> list[Affine]:
        """Return the normalizations, scales and clips, in order: all, or those of one field."""
        steps = self.transforms if path is None else self.transforms_of(path)
        return [step for step in steps if isinstance(step, Affine)]

    def is_per_source(self, path: str) -> bool:
        return any(isinstance(step, PerSource) for step in self.transforms_of(path))

    def affines_by_source(self, path: str) -> list[list[Affine]]:
        """Return, for each source, the normalizations, scales and clips of its rows of a field."""
        if not self.is_per_source(path):
            return [self.affines(path)] * len(self.sources)
        chains = (log.own_standing(source.edits)[path] for source in self.sources)
        return [[step for step in chain if isinstance(step, Affine)] for chain in chains]

    def keeps_sums(self, path: str) -> bool:
        """Whether a field's transforms hold for sums of rows too: not if they shift or clip."""
        steps = (step for chain in self.affines_by_source(path) for step in chain)
        return not any(step.offset.any() or step.clip for step in steps)

    @property
    def rewards_are_original(self) -> bool:
        """Whether returns are still on the scale of the sources' reference scores."""
        return all(log.leaves_as_recorded(edits, "rewards") for edits in self.logs)

    def to_json(self) -> Json:
        stored = {
            "format_version": FORMAT_VERSION,
            "sources": self.sources,
            "edits": self._stored_logs(),
            "transforms": self.transforms,
            "history": self.history,
            "tags": self.tags,
        }
        if self.shares.groups:
            stored["shares"] = self.shares._asdict()
        result: Json = strict_json({**self.extra, **stored})
        return result

    def _stored_logs(self) -> list[Json]:
        """Return each log once, with the numbers of the sources that have it."""
        texts = {tuple(map(id, edits)): json.dumps(strict_json(edits)) for edits in self.logs}
        groups: dict[str, Json] = {}
        for number, source in enumerate(self.sources):
            if source.edits:
                text = texts[tuple(map(id, source.edits))]
                group = groups.setdefault(text, {"sources": [], "steps": source.edits})
                group["sources"].append(number)
        return list(groups.values())

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """Read a manifest of the newest version. `formats.canonical.upgrade` makes others so."""
        sources = [Source.from_json(source) for source in stored["sources"]]
        for group in stored["edits"]:
            edits = tuple(log.parse_edit(edit) for edit in group["steps"])
            for number in group["sources"]:
                sources[number] = replace(sources[number], edits=edits)
        shares = Shares()
        if "shares" in stored:
            groups = tuple(tuple(group) for group in stored["shares"]["groups"])
            shares = Shares(groups, stored["shares"]["are_fractions"])
        known = (*_KEYS, *_WRITERS_KEYS)
        return cls(
            sources=tuple(sources),
            shares=shares,
            history=tuple(dict(entry) for entry in stored["history"]),
            tags=dict(stored["tags"]),
            extra={key: value for key, value in stored.items() if key not in known},
        )


def _stored_keys(record: Any) -> list[str]:
    return [each.name for each in fields(record) if each.compare and each.name != "extra"]
