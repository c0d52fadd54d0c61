"""Datasets laid end to end."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offlinekit.core import paths, spaces, views
from offlinekit.core.dataset import Dataset, Final
from offlinekit.core.dtypes import common_dtype, promoted
from offlinekit.core.episode_columns import join_columns
from offlinekit.core.errors import DataError, listing
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field, dtype_name
from offlinekit.core.manifest import Manifest
from offlinekit.core.transforms import absorbing_style, from_normalization, of_field
from offlinekit.core.types import Array


def combine(parts: Sequence[Dataset]) -> Dataset:
    """Join datasets of different origins, in order. Each brings its own sources.

    A field that only some have is left out with a warning. Observations and actions must agree in
    shape, and all must have been normalized and absorbed alike.
    """
    if len(parts) == 1:
        return parts[0]
    _require_same_style(parts)
    shared = _shared_fields(parts)
    parts = [part.with_fields(shared) for part in parts]
    for path in shared:
        parts = _with_common_transforms(parts, path)
    first_sources = views.offsets_of([len(part.manifest.sources) for part in parts]).tolist()
    renumbered = [
        replace(part, columns={**part.columns, "source": part.columns["source"] + first})
        for part, first in zip(parts, first_sources, strict=False)
    ]
    metadata = {
        _source_key(key, first, part): value
        for part, first in zip(parts, first_sources, strict=False)
        for key, value in part.metadata.items()
    }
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
            mask: views.concatenate([part.step_masks.get(mask, _none(part)) for part in parts])
            for mask in dict.fromkeys(mask for part in parts for mask in part.step_masks)
        },
        inputs=tuple(source for part in parts for source in part.inputs),
    )


def _none(part: Dataset) -> Field:
    return views.Constant((part.steps,), False, bool)


def _joint(fields: list[Field], name: str, path: str) -> Field:
    dtype = np.result_type(*{field.dtype for field in fields})
    return views.concatenate([promoted(field, dtype, f"{name}: {path}") for field in fields])


def _shared_fields(parts: Sequence[Dataset]) -> list[str]:
    first, shared = parts[0], []
    left_out: dict[str, list[str]] = {}
    for path in dict.fromkeys(path for part in parts for path in part.fields):
        if lacking := next((part for part in parts if path not in part), None):
            left_out.setdefault(f"missing from {lacking.name}", []).append(path)
        elif other := next((part for part in parts if not _fits(first[path], part[path])), None):
            if paths.root_of(path) in ("observations", "actions"):
                raise DataError(
                    f"{path} is {_describe(first[path])} in {first.name} but "
                    f"{_describe(other[path])} in {other.name}. Make them alike with `edit` first."
                )
            left_out.setdefault(f"of another shape or type in {other.name}", []).append(path)
        else:
            shared.append(path)
    for root in ("observations", "actions"):
        if all(part.paths(root) for part in parts) and not paths.under(shared, root):
            other = next(part for part in parts if part.paths(root) != first.paths(root))
            raise DataError(
                f"{first.name} has {listing(first.paths(root))} but {other.name} has "
                f"{listing(other.paths(root))}. Make their {root} alike with `edit` first."
            )
    for reason, fields in left_out.items():
        log.warning(f"Left out {listing(fields)}: {reason}.")
    return shared


def _fits(first: Field, second: Field) -> bool:
    # Pixels of different types are in different units, so promoting them would mislead.
    if "image" in (first.kind, second.kind) and first.dtype != second.dtype:
        return False
    same_shape = first.row_shape == second.row_shape
    return same_shape and common_dtype([first.dtype, second.dtype]) is not None


def _describe(field: Field) -> str:
    return f"{dtype_name(field.dtype)} of shape {field.row_shape}"


def _require_same_style(parts: Sequence[Dataset]) -> None:
    first, *styles = (absorbing_style(part.manifest) or "none" for part in parts)
    for part, style in zip(parts[1:], styles, strict=True):
        if style != first:
            raise DataError(
                f"The absorbing style of observations is {first} in {parts[0].name} but {style} "
                f"in {part.name}. Mix first, and absorb the mixture."
            )


def _with_common_transforms(parts: list[Dataset], path: str) -> list[Dataset]:
    """Refuse different normalizations. Different edits before them made the inputs alike."""
    chains = [of_field(part.manifest, path) for part in parts]
    if all(chain == chains[0] for chain in chains):
        return parts
    kept = [from_normalization(chain) for chain in chains]
    for part, chain in zip(parts, kept, strict=True):
        if chain != kept[0]:
            raise DataError(
                f"{path} is normalized differently in {parts[0].name} and {part.name}. "
                "Mix first and normalize the mixture, or give both the same --stats."
            )
    log.warning(
        f"{path} was changed by `edit` in some inputs only. The mixture takes the values "
        "as they now are, and evaluation will not replay those edits."
    )
    result = []
    for part, chain in zip(parts, chains, strict=True):
        others = (step for step in part.manifest.transforms if step not in chain)
        manifest = part.manifest.with_rewards_changed() if path == "rewards" else part.manifest
        result.append(replace(part, manifest=replace(manifest, transforms=(*kept[0], *others))))
    return result


def _joint_manifest(parts: Sequence[Dataset]) -> Manifest:
    joint = {
        path: spaces.union([part.manifest.spaces.get(path) for part in parts], field.row_shape)
        for path, field in parts[0].fields.items()
    }
    histories = [list(part.manifest.history) for part in parts]
    return Manifest(
        sources=tuple(source for part in parts for source in part.manifest.sources),
        spaces={path: space for path, space in joint.items() if space is not None},
        history=({"stage": "concatenate", "options": {}, "inputs": histories},),
        transforms=parts[0].manifest.transforms,
        tags={key: value for part in parts for key, value in part.manifest.tags.items()},
    )


def _source_key(key: str, first: int, part: Dataset) -> str:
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
