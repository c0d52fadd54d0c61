"""What a dataset says of itself: where it came from and what was done to it."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array, Json
from offlinekit.edits import columns as edits
from offlinekit.edits.edit import Step, Transform

# What the writer of a canonical file adds to a manifest, and makes afresh each time.
_WRITERS_KEYS = ("version", "fields", "arrays")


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
    # What the reader chose or measured, such as the boundary rule.
    details: Json = field(default_factory=dict)
    # {"episode", "reason"} for each episode that `--on-error skip` left out.
    skipped: tuple[Json, ...] = ()
    # Set when the source's rows are first written to a canonical file.
    digest: str | None = None
    # Keys of a stored source that this release does not know, to be written back.
    extra: Json = field(default_factory=dict)
    # All that was done to its fields, in order: see `core.edits`. The manifest stores them.
    edits: tuple[Step, ...] = field(default=(), compare=False, repr=False)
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
        result: Json = strict_json({**self.extra, **stored})
        return result

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        known = {key: stored[key] for key in _stored_keys(cls) if key in stored}
        extra = {key: value for key, value in stored.items() if key not in known}
        return cls(**{**known, "skipped": tuple(stored.get("skipped", ()))}, extra=extra)


@dataclass(frozen=True)
class Manifest:
    """Everything but the digests of the arrays, which the writer adds. See docs/format.md."""

    sources: tuple[Source, ...]
    # By field path: see `core.spaces`.
    spaces: Mapping[str, Json] = field(default_factory=dict)
    history: tuple[Json, ...] = ()
    transforms: tuple[Transform, ...] = ()
    tags: Mapping[str, str] = field(default_factory=dict)
    # Keys of a stored manifest that this release does not know, to be written back.
    extra: Json = field(default_factory=dict)

    def recording(self, stage: str, **options: Any) -> Self:
        """Return this manifest with one more stage in its history. Unset options are left out."""
        given = {
            name: value
            for name, value in strict_json(options).items()
            if value is not None and value is not False and value != [] and value != {}
        }
        return replace(self, history=(*self.history, {"stage": stage, "options": given}))

    def with_fps(self, fps: float, where: str) -> Self:
        """Return this manifest with a rate for each source that states none."""
        unstated = [source for source in self.sources if source.fps is None]
        other = next((s.fps for s in self.sources if s.fps and not math.isclose(s.fps, fps)), None)
        if other and not unstated:
            raise DataError(
                f"{where} states {other:g} steps per second, not {fps:g}. Leave out --fps; "
                f"to lower the rate, use `resample --fps {fps:g}`."
            )
        return replace(self, sources=tuple(replace(s, fps=s.fps or fps) for s in self.sources))

    def with_edits(self, *steps: Step) -> Self:
        """Return this manifest with more steps done to the fields of every source."""
        edited = (replace(source, edits=(*source.edits, *steps)) for source in self.sources)
        return replace(self, sources=tuple(edited))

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
        stored = {key: getattr(self, key) for key in _stored_keys(self)}
        if steps := edits.to_json([s.edits for s in self.sources], self.history, self.transforms):
            stored["edits"] = steps
        result: Json = strict_json({**self.extra, **stored, "sources": sources})
        return result

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        known = (*_stored_keys(cls), *_WRITERS_KEYS, "edits")
        sources = [Source.from_json(source) for source in stored["sources"]]
        history = tuple(dict(entry) for entry in stored["history"])
        transforms = tuple(map(edits.parse_transform, stored["transforms"]))
        steps = edits.from_json(stored.get("edits"), len(sources), history, transforms)
        return cls(
            tuple(replace(source, edits=own) for source, own in zip(sources, steps, strict=True)),
            {path: dict(space) for path, space in stored["spaces"].items()},
            history,
            transforms,
            dict(stored["tags"]),
            {key: value for key, value in stored.items() if key not in known},
        )


def _stored_keys(record: Any) -> list[str]:
    return [each.name for each in fields(record) if each.compare and each.name != "extra"]


def strict_json(value: Any) -> Any:
    """Return `value` in plain lists, dicts and numbers, with None for NaN and infinity."""
    if isinstance(value, Step):
        value = value.to_json()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
