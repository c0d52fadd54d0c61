"""Datasets laid end to end."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offlinekit.base.messages import DataError, listing, log
from offlinekit.base.types import Array
from offlinekit.dataset import history, timing
from offlinekit.dataset.columns import join_columns
from offlinekit.dataset.dataset import Dataset, Final
from offlinekit.dataset.manifest import Manifest
from offlinekit.dataset.pieces import with_repeats_noted
from offlinekit.edits.edit import absorbing_style, by_field, from_normalization
from offlinekit.fields import paths, spaces, views
from offlinekit.fields.dtypes import common_dtype, promoted
from offlinekit.fields.field import Field, disagreement, dtype_name

# Fields that a mixture cannot do without: any other that the inputs disagree on is left out.
_ESSENTIAL = ("observations", "actions")


def combine(parts: Sequence[Dataset]) -> Dataset:
    """Join datasets of different origins, in order. Each brings its own sources.

    A field that only some have is left out with a warning. Values that would mean different things
    in different parts are refused. Weights are joined as they are: see `statistics.weights.join`.
    """
    if len(parts) == 1:
        return parts[0]
    _require_same_style(parts)
    _require_same_rotations(parts)
    _warn_of_other_conventions(parts)
    parts = timing.aligned(parts)
    shared = _shared_fields(parts)
    parts = _with_common_transforms([part.with_fields(shared) for part in parts])
    for path in shared:
        if path.endswith("_to_go"):
            _require_same_discount(parts, path)
    first_sources = views.offsets_of([len(part.manifest.sources) for part in parts])[:-1].tolist()
    renumbered: list[Dataset] = []
    metadata: dict[str, Array] = {}
    for part, first in zip(parts, first_sources, strict=True):
        columns = {**part.columns, "source": part.columns["source"] + first}
        renumbered.append(replace(part, columns=columns))
        metadata |= {_metadata_key(key, first, part): value for key, value in part.metadata.items()}
    return replace(concatenate(renumbered), manifest=_joint_manifest(parts), metadata=metadata)


def concatenate(parts: Sequence[Dataset]) -> Dataset:
    """Join datasets that have the same fields. The manifest and metadata are the first one's."""
    name = " + ".join(dict.fromkeys(part.name for part in parts))
    counts, gaps = [part.episodes for part in parts], [part.missing for part in parts]
    columns, missing = join_columns([part.columns for part in parts], counts, name, gaps)
    return replace(
        parts[0],
        name=name,
        fields={
            path: _joint([part[path] for part in parts], name, path) for path in parts[0].fields
        },
        lengths=np.concatenate([part.lengths for part in parts]),
        finals={
            path: Final(
                _joint([part.final(path).values for part in parts], name, path),
                np.concatenate([part.has_final([path]) for part in parts]),
            )
            for path in {path for part in parts for path in part.finals}
        },
        columns=columns,
        missing=missing,
        episode_masks={
            mask: np.concatenate(
                [part.episode_masks.get(mask, np.zeros(part.episodes, bool)) for part in parts]
            )
            for mask in dict.fromkeys(mask for part in parts for mask in part.episode_masks)
        },
        step_masks={
            mask: views.concatenate([part.step_masks.get(mask, _no_steps(part)) for part in parts])
            for mask in dict.fromkeys(mask for part in parts for mask in part.step_masks)
        },
        inputs=tuple(source for part in parts for source in part.inputs),
    )


def _no_steps(part: Dataset) -> Field:
    return views.Constant((part.steps,), False, bool)


def _joint(fields: list[Field], name: str, path: str) -> Field:
    dtype = np.result_type(*{field.dtype for field in fields})
    return views.concatenate([promoted(field, dtype, f"{name}: {path}") for field in fields])


def _shared_fields(parts: Sequence[Dataset]) -> list[str]:
    """Return the fields that all the parts have, and have alike."""
    shared = []
    left_out: dict[str, list[str]] = {}
    for path in dict.fromkeys(path for part in parts for path in part.fields):
        if lacking := next((part for part in parts if path not in part), None):
            left_out.setdefault(f"missing from {lacking.name}", []).append(path)
        elif (difference := _difference(parts, path)) is None:
            shared.append(path)
        elif paths.root_of(path) in _ESSENTIAL:
            fix = "Make them alike with `edit` first"
            fields = [part[path] for part in parts]
            shapes = {field.row_shape for field in fields}
            if len(shapes) > 1 and all(len(f.row_shape) <= 1 and f.is_numeric for f in fields):
                fix += ", or widen the narrower with `mix --pad`"
            raise DataError(f"{path} {difference}. {fix}.")
        else:
            left_out.setdefault(f"it {difference}", []).append(path)
    for root in _ESSENTIAL:
        if all(part.paths(root) for part in parts) and not paths.under(shared, root):
            first = parts[0]
            other = next(part for part in parts if part.paths(root) != first.paths(root))
            raise DataError(
                f"{first.name} has {listing(first.paths(root))} but {other.name} has "
                f"{listing(other.paths(root))}. Make their {root} alike with `edit` first."
            )
    for reason, names in left_out.items():
        can_pad = reason.startswith("missing") and any(
            paths.root_of(n) in _ESSENTIAL for n in names
        )
        fix = " `mix --pad` fills in observations and actions." if can_pad else ""
        log.warning(f"Left out {listing(names)}: {reason}.{fix}")
    return shared


def _difference(parts: Sequence[Dataset], path: str) -> str | None:
    """Return why a field of these parts cannot be joined, in words that follow its name."""
    first = parts[0]
    for other in parts[1:]:
        if not _can_join(first[path], other[path]):
            return (
                f"is {_describe(first[path])} in {first.name} but "
                f"{_describe(other[path])} in {other.name}"
            )
    # A part that states nothing agrees with all, so each description meets every other one.
    described: list[Dataset] = []
    for part in parts:
        for earlier in described:
            if conflict := disagreement(earlier[path], part[path]):
                return f"is described differently in {earlier.name} and {part.name}: {conflict}"
        if all(earlier[path].description != part[path].description for earlier in described):
            described.append(part)
    return None


def _can_join(first: Field, second: Field) -> bool:
    # Pixels of different types are in different units, so promoting them would mislead.
    if "image" in (first.kind, second.kind) and first.dtype != second.dtype:
        return False
    same_shape = first.row_shape == second.row_shape
    return same_shape and common_dtype([first.dtype, second.dtype]) is not None


def _describe(field: Field) -> str:
    return f"{dtype_name(field.dtype)} of shape {field.row_shape}"


def _require_same_discount(parts: Sequence[Dataset], path: str) -> None:
    names = {history.discount_of(part.manifest.history, path): part.name for part in parts}
    found = [f"{discount:g} in {name}" for discount, name in names.items() if discount is not None]
    if len(found) > 1:
        raise DataError(
            f"{path} has the discount {found[0]} but {found[1]}. Derive it again in one of them, "
            "with the other's --discount."
        )


def _require_same_rotations(parts: Sequence[Dataset]) -> None:
    names = {history.euler_conventions(part.manifest.history): part.name for part in parts}
    found = [f"{listing(sorted(used))} in {name}" for used, name in names.items() if used]
    if len(found) > 1:
        raise DataError(
            f"The 6D rotations were made with --euler {found[0]} but {found[1]}, so the same "
            "angles have different values. Make them again with one convention."
        )


def _warn_of_other_conventions(parts: Sequence[Dataset]) -> None:
    """Readers note what no array shows, such as the order of a quaternion's components."""
    stated: dict[str, dict[str, str]] = {}
    for part in parts:
        for number in np.flatnonzero(np.bincount(part.columns["source"])):
            conventions = part.manifest.sources[number].details.get("conventions", {})
            for what, value in conventions.items():
                stated.setdefault(what, {}).setdefault(value, part.name)
    for what, names in stated.items():
        if len(names) > 1:
            found = listing(f"{value} in {name}" for value, name in names.items())
            log.warning(
                f"The inputs differ in {what}: {found}. Their values are joined as they are."
            )


def _require_same_style(parts: Sequence[Dataset]) -> None:
    first, *styles = (absorbing_style(part.manifest) or "none" for part in parts)
    for part, style in zip(parts[1:], styles, strict=True):
        if style != first:
            raise DataError(
                f"The absorbing style of observations is {first} in {parts[0].name} but {style} "
                f"in {part.name}. Mix first, and absorb the mixture."
            )


def _with_common_transforms(parts: list[Dataset]) -> list[Dataset]:
    """Refuse different normalizations. Different edits before them made the inputs alike."""
    chains = [by_field(part.manifest) for part in parts]
    first = chains[0]
    unlike = [path for path in parts[0].fields if any(each[path] != first[path] for each in chains)]
    if not unlike:
        return parts
    forgotten = []
    for path in unlike:
        kept = from_normalization(first[path])
        for part, chain in zip(parts, chains, strict=True):
            if from_normalization(chain[path]) != kept:
                raise DataError(
                    f"{path} is normalized differently in {parts[0].name} and {part.name}. "
                    "Mix first and normalize the mixture, give both the same --stats, or let each "
                    "keep its own with `mix --per-source`."
                )
        forgotten += first[path][: len(first[path]) - len(kept)]
    log.warning(
        f"{listing(unlike)} was changed by `edit` in some inputs only. The mixture takes the "
        "values as they now are, and only a Normalizer with raw=True replays those edits."
    )
    # By identity: an equal edit may come again after the normalization, and that one stays.
    gone = set(map(id, forgotten))
    transforms = tuple(step for step in parts[0].manifest.transforms if id(step) not in gone)
    result = []
    for part in parts:
        manifest = part.manifest.with_rewards_changed() if "rewards" in unlike else part.manifest
        result.append(replace(part, manifest=replace(manifest, transforms=transforms)))
    return result


def _joint_manifest(parts: Sequence[Dataset]) -> Manifest:
    joint = {
        path: spaces.union([part.manifest.spaces.get(path) for part in parts], field.row_shape)
        for path, field in parts[0].fields.items()
    }
    histories = [part.manifest.history for part in parts]
    return Manifest(
        sources=with_repeats_noted([source for part in parts for source in part.manifest.sources]),
        spaces={path: space for path, space in joint.items() if space is not None},
        history=history.joined({"stage": "concatenate", "options": {}}, histories),
        transforms=parts[0].manifest.transforms,
        tags={key: value for part in parts for key, value in part.manifest.tags.items()},
        extra={key: value for part in parts for key, value in part.manifest.extra.items()},
    )


def _metadata_key(key: str, first: int, part: Dataset) -> str:
    """Return where a part's metadata goes in a mixture in which its sources start at `first`."""
    if len(part.manifest.sources) > 1 and (match := re.fullmatch(r"sources/(\d+)/(.*)", key, re.S)):
        return f"sources/{first + int(match[1])}/{match[2]}"
    return f"sources/{first}/{key}"


def source_metadata(dataset: Dataset, source: int) -> dict[str, Array]:
    """Return the metadata that one source brought, under the keys it had there."""
    if len(dataset.manifest.sources) == 1:
        return dict(dataset.metadata)
    prefix = f"sources/{source}/"
    items = dataset.metadata.items()
    return {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}
