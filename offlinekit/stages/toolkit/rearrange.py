"""The edits that move columns about: slice, rot6d, join and rename."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import numpy as np

from offlinekit.core import paths, spaces, views
from offlinekit.core.dataset import Dataset, Final
from offlinekit.core.dtypes import promoted
from offlinekit.core.errors import DataError, listing, suggestion
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.indices import Indices, indices
from offlinekit.core.transforms import Affine, affines
from offlinekit.core.types import Array, IndexArray, Json, Shape
from offlinekit.stages.toolkit.fields import mapped, with_space, with_transforms
from offlinekit.stages.toolkit.rotations import euler_to_6d


def _columns(dataset: Dataset, path: str, chosen: Indices, option: str) -> IndexArray:
    where, shape = f"{dataset.name}: {path}", dataset[path].row_shape
    if not shape:
        raise DataError(
            f"{where} is one value per step, so {option} finds no columns. Leave it out."
        )
    columns = indices(chosen, option, shape[-1], "columns", where)
    if len(columns) == 0:
        raise DataError(f"{where}: {option} {chosen} names none of its {shape[-1]} columns.")
    return columns


def _pick(columns: IndexArray, values: Array) -> Array:
    return values[..., columns]


def _rearranged(affine: Affine, shape: Shape, move: Callable[[Array], Array]) -> Affine:
    """Move a transform's columns as those of its field move."""
    clip = affine.clip or (np.array(-np.inf), np.array(np.inf))
    offset, scale, low, high = (
        move(np.broadcast_to(each, shape)) for each in (affine.offset, affine.scale, *clip)
    )
    return replace(affine, offset=offset, scale=scale, clip=affine.clip and (low, high))


def slice_columns(dataset: Dataset, path: str, chosen: Indices) -> Dataset:
    pick, shape = (
        partial(_pick, _columns(dataset, path, chosen, "--slice")),
        dataset[path].row_shape,
    )
    space = dataset.manifest.spaces.get(path)
    result = with_space(
        mapped(dataset, path, pick),
        path,
        space and spaces.box(*map(pick, spaces.bounds(space, shape))),
    )
    moved = (_rearranged(affine, shape, pick) for affine in affines(dataset.manifest, path))
    return with_transforms(result, *moved, without=path)


def rot6d(dataset: Dataset, path: str, chosen: Indices, convention: str) -> Dataset:
    """Replace three adjacent columns of Euler angles by the six of their rotation."""
    columns, field = _columns(dataset, path, chosen, "--rot6d"), dataset[path]
    if field.kind != "float" or len(field.row_shape) != 1 or np.diff(columns).tolist() != [1, 1]:
        raise DataError(
            f"{dataset.name}: --rot6d needs three adjacent float columns of {path}, whose rows are "
            f"{field.dtype} {field.row_shape}. Name them, as in --rot6d {path}=3:6"
        )
    if affines(dataset.manifest, path):
        raise DataError(
            f"{dataset.name}: {path} has been scaled, so it no longer holds angles. Use --rot6d "
            "first."
        )
    first, space = int(columns[0]), dataset.manifest.spaces.get(path)
    low, high = (
        np.concatenate([bound[:first], np.full(6, end), bound[first + 3 :]])
        for bound, end in zip(spaces.bounds(space, field.row_shape), (-1.0, 1.0), strict=True)
    )
    result = mapped(dataset, path, partial(_with_6d, first, convention))
    return with_space(result, path, space and spaces.box(low, high))


def _with_6d(first: int, convention: str, values: Array) -> Array:
    rotation = euler_to_6d(values[:, first : first + 3], convention).clip(-1, 1)
    parts = [values[:, :first], rotation, values[:, first + 3 :]]
    return np.concatenate(parts, axis=1, dtype=values.dtype)


def join(dataset: Dataset, target: str, patterns: Sequence[str]) -> Dataset:
    """Put fields side by side, flattened, as the field `target`, which replaces them.

    A group or glob stands for its members in order, less images and text.
    """
    parts = [
        path
        for pattern in patterns
        for path in paths.matching(dataset.fields, pattern, dataset.name)
        if path == pattern or dataset[path].kind not in ("image", "text")
    ]
    if not parts or any(dataset[path].kind == "text" or path in paths.END_MARKS for path in parts):
        raise DataError(
            f"{dataset.name}: --join takes numeric fields other than the flags, and "
            f"{listing(patterns)} is not that. Name the fields one by one."
        )
    dtype = np.result_type(*(dataset[path].dtype for path in parts))
    shapes = [dataset[path].row_shape for path in parts]

    def side_by_side(fields: list[Field]) -> Field:
        named = zip(fields, parts, strict=True)
        return views.Mapped(_flat, *(promoted(f, dtype, f"{dataset.name}: {p}") for f, p in named))

    finals, known = {}, dataset.has_final(parts)
    if any(path in dataset.finals for path in parts):
        finals[target] = Final(side_by_side([dataset.final(path).values for path in parts]), known)
        if lacking := [path for path in parts if path not in dataset.finals]:
            log.warning(
                f"{dataset.name}: {listing(lacking)} has no value after an episode's last step, so "
                f"the final values of {target} are marked as stand-ins."
            )
    replaced = [p for p in dataset.fields if paths.is_under(p, target) or paths.is_under(target, p)]
    if lost := [path for path in replaced if path not in parts]:
        log.warning(f"{dataset.name}: the joined {target} takes the place of {listing(lost)}.")
    log.info(f"Joined {listing(parts, 40)} as {target}, in that order.")

    result = _replacing(
        dataset, {*parts, *replaced}, {target: side_by_side([dataset[p] for p in parts])}, finals
    )
    result = with_space(
        result, target, _joint_space([dataset.manifest.spaces.get(p) for p in parts], shapes)
    )
    chains = zip_longest(*(affines(dataset.manifest, path) for path in parts))
    return with_transforms(result, *(_joint_affine(target, steps, shapes) for steps in chains))


def _flat(*blocks: Array) -> Array:
    return np.concatenate([b.reshape(len(b), math.prod(b.shape[1:])) for b in blocks], axis=1)


def _joint_space(parts: list[Json | None], shapes: list[Shape]) -> Json | None:
    bounds = zip(*map(spaces.bounds, parts, shapes), strict=True)
    return spaces.box(*(np.concatenate(end, axis=None) for end in bounds)) if any(parts) else None


def _joint_affine(target: str, steps: Sequence[Affine | None], shapes: list[Shape]) -> Affine:
    real = [step for step in steps if step]
    unclipped = np.array(-np.inf), np.array(np.inf)
    whole = [step or Affine(target, "", np.zeros(()), np.ones(())) for step in steps]
    numbers = [(step.offset, step.scale, *(step.clip or unclipped)) for step in whole]
    offset, scale, low, high = (
        np.concatenate(list(map(np.broadcast_to, each, shapes)), axis=None)
        for each in zip(*numbers, strict=True)
    )
    method, eps = real[0].method, real[0].eps
    if any((step.method, step.eps) != (method, eps) for step in real):
        method, eps = "scale" if all(step.is_edit for step in real) else "joined", 0.0
    clip = (low, high) if any(step.clip for step in real) else None
    return Affine(target, method, offset, scale, eps, clip)


def _replacing(
    dataset: Dataset, gone: set[str], fields: dict[str, Field], finals: dict[str, Final]
) -> Dataset:
    kept = {path: field for path, field in dataset.fields.items() if path not in gone}
    return replace(
        dataset,
        fields=kept | fields,
        finals={path: final for path, final in dataset.finals.items() if path in kept} | finals,
        manifest=dataset.manifest.about(kept),
    )


def rename(dataset: Dataset, names: dict[str, str]) -> Dataset:
    """Rename fields or groups, all at once, so that two can swap."""
    new: dict[str, str] = {}
    for old, name in names.items():
        if not dataset.paths(old):
            raise DataError(
                f"{dataset.name}: there is no {old!r} to rename. {suggestion(old, dataset.fields)}"
            )
        new |= {path: name + path.removeprefix(old) for path in dataset.paths(old)}
    result = [new.get(path, path) for path in dataset.fields]
    if taken := paths.clash(result) or next((p for p in result if result.count(p) > 1), None):
        raise DataError(
            f"{dataset.name}: --rename would make {taken} stand for two things. "
            "Drop or rename what has that name now."
        )
    manifest = replace(
        dataset.manifest,
        spaces={new.get(path, path): space for path, space in dataset.manifest.spaces.items()},
        transforms=tuple(
            replace(step, field=new[step.field]) if step.field in new else step
            for step in dataset.manifest.transforms
        ),
    )
    return replace(
        dataset,
        fields=dict(zip(result, dataset.fields.values(), strict=True)),
        finals={new.get(path, path): final for path, final in dataset.finals.items()},
        manifest=manifest,
    )
