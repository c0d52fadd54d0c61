"""Makes the datasets of different robots alike enough to be joined."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from offlinekit.base.messages import DataError, listing, log
from offlinekit.base.types import TEXT, Array, BoolArray, Shape
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import Draft
from offlinekit.dataset.dataset import Dataset, Final
from offlinekit.edits.edit import Absorbing, PerSource, Transform, by_field, from_normalization
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field, disagreement
from offlinekit.fields.meaning import column_count
from offlinekit.fields.paths import REAL
from offlinekit.stages import rearrange
from offlinekit.storage.media import pictures


def made_alike(
    parts: Sequence[Dataset], *, pad: bool = False, per_source: bool = False
) -> list[Dataset]:
    """Prepare datasets for `combine`. What cannot be made alike is left for that to refuse.

    Args:
        parts: The datasets.
        pad: Give each the observations and actions that any has, as wide as any has them.
        per_source: Let each keep a normalization of its own.
    """
    parts = _padded(parts) if pad else list(parts)
    return _normalized_per_source(parts) if per_source else parts


def _padded(parts: Sequence[Dataset]) -> list[Dataset]:
    drafts = [Draft(part) for part in parts]
    roots = ("observations", "actions")
    everything = dict.fromkeys(p for part in parts for root in roots for p in part.paths(root))
    for path in () if paths.clash(everything) else everything:
        _pad(drafts, path)
    return [draft.finished() for draft in drafts]


def _pad(drafts: list[Draft], path: str) -> None:
    """Give every input the field `path` in one shape, with a mask, if they differ in it."""
    owners = [draft for draft in drafts if path in draft.fields]
    fields = [draft.fields[path] for draft in owners]
    widest = max(fields, key=lambda field: (column_count(field.row_shape), field.row_shape))
    is_uneven = any(field.row_shape != widest.row_shape for field in fields)
    masks = [draft.fields[REAL + path] for draft in drafts if REAL + path in draft.fields]
    if not (is_uneven or len(owners) < len(drafts) or masks) or not widest.is_numeric:
        return
    if is_uneven and any(len(field.row_shape) > 1 for field in fields):
        return
    names, units = widest.description.names, widest.description.units
    if is_uneven and any(disagreement(field, widest) for field in fields):
        log.info(f"The inputs describe the columns of {path} differently, so it has no names.")
        names = units = None
    by_column = is_uneven or any(mask.row_shape for mask in masks)
    transforms = owners[fields.index(widest)].steps[path]
    for draft in drafts:
        refuse_if_absorbed(draft.original, "pad it")
        mask = _real_mask(draft, path, widest.row_shape if by_column else ())
        if draft not in owners:
            _fill(draft, path, widest)
            # Its zeros stand for values as the others hold them, normalized or not.
            draft.steps[path] = list(transforms)
        elif is_uneven:
            rearrange.pad(draft, path, column_count(widest.row_shape))
            draft.describe(path, names=names, units=units)
        if isinstance(mask, Field):
            draft.fields[REAL + path] = mask
        else:
            draft.fill(REAL + path, mask)
    log.info(f"Padded {path} with zeros; {REAL}{path} says what is real.")


def _real_mask(draft: Draft, path: str, shape: Shape) -> Field | BoolArray:
    """Return the mask of a field that is yet to be padded, or its one row, of this shape."""
    field, earlier = draft.fields.get(path), draft.fields.get(REAL + path)
    columns = 0 if field is None else column_count(field.row_shape)
    is_real = np.arange(shape[0]) < columns if shape else np.array(columns > 0)
    if earlier is None or field is None:
        return is_real
    if earlier.dtype != bool or earlier.row_shape not in ((), field.row_shape):
        raise DataError(
            f"{draft.name}: {REAL}{path} is no longer a mask of {path}. Mix the datasets that it "
            f"was made from, or take all its values for real with `edit --drop {REAL}{path}`."
        )
    if earlier.row_shape == shape:
        return earlier
    return views.Mapped(partial(_widened_mask, is_real), earlier)


def _widened_mask(is_real: BoolArray, earlier: Array) -> Array:
    """Widen the mask of an earlier mixture, which has one flag per step or one per column."""
    result = np.zeros((len(earlier), len(is_real)), bool)
    result[:, is_real] = earlier if earlier.ndim > 1 else earlier[:, None]
    return result


def _fill(draft: Draft, path: str, model: Field) -> None:
    dataset, description = draft.original, replace(model.description, names=None, units=None)
    draft.fill(path, np.zeros(model.row_shape, model.dtype), description)
    draft.fields[path] = views.with_description(_zeros_like(model, dataset.steps), description)
    if paths.root_of(path) == "observations" and dataset.has_final().any():
        draft.finals[path] = Final(_zeros_like(model, dataset.episodes), dataset.has_final())


def _zeros_like(model: Field, rows: int) -> Field:
    """Beside JPEG or PNG frames, black ones are encoded too, or all would be stored as pixels."""
    if model.encoding not in pictures.PICTURE_ENCODINGS:
        return views.Constant((rows, *model.row_shape), 0, model.dtype)
    black = np.zeros(model.row_shape, model.dtype)
    is_png = model.encoding == "png"
    file = pictures.encode_png(black) if is_png else pictures.encode_jpeg(black, quality=100)
    files = views.Constant((rows,), file, TEXT)
    return pictures.PictureFrames(files, model.encoding, model.row_shape, model.dtype, "padding")


def _normalized_per_source(parts: list[Dataset]) -> list[Dataset]:
    """Where normalizations differ, record only that: each source's own edits have its numbers."""
    chains = [by_field(part.manifest) for part in parts]
    unlike = []
    for path in dict.fromkeys(path for each in chains for path in each):
        pairs = zip(parts, chains, strict=True)
        first, *others = (from_normalization(each[path]) for part, each in pairs if path in part)
        if any(other != first for other in others):
            unlike.append(path)
    if unlike:
        log.info(f"Each source keeps its own normalization of {listing(unlike)}.")
    result = []
    for part in parts:
        marks: list[Transform] = [PerSource(path) for path in unlike if path in part]
        steps = part.manifest.transforms
        kept = [step for step in steps if step.field not in unlike or isinstance(step, Absorbing)]
        result.append(replace(part, manifest=replace(part.manifest, transforms=(*marks, *kept))))
    return result
