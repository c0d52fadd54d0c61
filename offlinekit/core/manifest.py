"""What a dataset says of itself: where it came from and what was done to it."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from offlinekit.core.transforms import Transform, parse_transform
from offlinekit.core.types import Array, Json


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
    # What the reader chose or measured, such as the boundary rule.
    details: Json = field(default_factory=dict)
    # {"episode", "reason"} for each episode that `--on-error skip` left out.
    skipped: tuple[Json, ...] = ()
    # Set when the source's rows are first written to a canonical file.
    digest: str | None = None
    # Not stored: text that changes when the files that it is now read from do; and, where its
    # episodes have files of their own, a number for each that does.
    stamp: str | None = field(default=None, compare=False, repr=False)
    stamps: Array | None = field(default=None, compare=False, repr=False)

    def to_json(self) -> Json:
        return {f.name: strict_json(getattr(self, f.name)) for f in fields(self) if f.compare}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        known = {f.name: stored[f.name] for f in fields(cls) if f.compare and f.name in stored}
        return cls(**{**known, "skipped": tuple(stored.get("skipped", ()))})


@dataclass(frozen=True)
class Manifest:
    """Everything but the digests of the arrays, which the writer adds. See docs/format.md."""

    sources: tuple[Source, ...]
    # By field path: see `core.spaces`.
    spaces: Mapping[str, Json] = field(default_factory=dict)
    history: tuple[Json, ...] = ()
    transforms: tuple[Transform, ...] = ()
    tags: Mapping[str, str] = field(default_factory=dict)

    def recording(self, stage: str, **options: Any) -> Self:
        """Return this manifest with one more stage in its history. Unset options are left out."""
        given = {
            name: value
            for name, value in strict_json(options).items()
            if value is not None and value is not False and value != [] and value != {}
        }
        return replace(self, history=(*self.history, {"stage": stage, "options": given}))

    def about(self, fields: Container[str]) -> Self:
        """Return this manifest without the spaces and transforms of any other fields."""
        return replace(
            self,
            spaces={path: space for path, space in self.spaces.items() if path in fields},
            transforms=tuple(step for step in self.transforms if step.field in fields),
        )

    @property
    def rewards_are_original(self) -> bool:
        """Whether returns are still on the scale of the sources' reference scores."""
        scaled = any(transform.field == "rewards" for transform in self.transforms)
        return not scaled and not any(s.details.get("rewards_changed") for s in self.sources)

    def with_rewards_changed(self) -> Self:
        """For a stage that replaces rewards, or changes them in a way that no transform records."""
        changed = (replace(s, details={**s.details, "rewards_changed": True}) for s in self.sources)
        return replace(self, sources=tuple(changed))

    def to_json(self) -> Json:
        sources = [source.to_json() for source in self.sources]
        result: Json = strict_json({**vars(self), "sources": sources})
        return result

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        return cls(
            tuple(Source.from_json(source) for source in stored["sources"]),
            {path: dict(space) for path, space in stored["spaces"].items()},
            tuple(dict(entry) for entry in stored["history"]),
            tuple(map(parse_transform, stored["transforms"])),
            dict(stored["tags"]),
        )


def strict_json(value: Any) -> Any:
    """Return `value` in plain lists, dicts and numbers, with None for NaN and infinity."""
    if isinstance(value, Transform):
        value = value.to_json()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
