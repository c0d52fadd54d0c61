"""`join`: the one way to lay datasets of different origins end to end.

Values that would mean different things in different parts are refused: see `dataset.agree`.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offlinekit.base.messages import DataError, Setting, log
from offlinekit.base.types import Array
from offlinekit.dataset import agree, derived, history, splits, timing, weights
from offlinekit.dataset.change import real_values
from offlinekit.dataset.columns import join_columns
from offlinekit.dataset.dataset import Dataset, Final, Variable
from offlinekit.dataset.leaks import refuse_leaks
from offlinekit.dataset.manifest import Manifest, Shares
from offlinekit.dataset.pieces import with_repeats_noted
from offlinekit.fields import views
from offlinekit.fields.dtypes import promoted
from offlinekit.fields.field import Field


def join(parts: Sequence[Dataset], *, per_source: bool = False) -> Dataset:
    """Join datasets in order, with sampling weights that compare across all of them.

    Args:
        parts: The datasets. Each brings its own sources.
        per_source: Let each keep its own scales, rate and forms, as different robots do.
    """
    if len(parts) == 1:
        return parts[0]
    mixture = combine([weights.at_unit_scale(part) for part in parts], per_source=per_source)
    return with_joint_sample_weights(mixture, parts)


def combine(
    parts: Sequence[Dataset], *, per_source: bool = False, advice: agree.Advice = agree.OF_MIX
) -> Dataset:
    """As `join`, for a caller that then sets the sampling weights itself."""
    if len(parts) == 1:
        return parts[0]
    parts = splits.with_sides_of_all(timing.aligned(parts))
    parts = agree.made_to_agree(parts, per_source=per_source, advice=advice)
    first_sources = views.offsets_of([len(part.manifest.sources) for part in parts]).tolist()
    renumbered: list[Dataset] = []
    metadata: dict[str, Array] = {}
    for part, first in zip(parts, first_sources, strict=False):
        columns = {**part.columns, "source": part.columns["source"] + first}
        renumbered.append(replace(part, columns=columns))
        for key, value in part.metadata.items():
            metadata[_metadata_key(key, first, part)] = value
    manifest = _joint_manifest(parts, first_sources)
    mixture = replace(concatenate(renumbered), manifest=manifest, metadata=metadata)
    refuse_leaks(mixture, parts)
    return mixture


def concatenate(parts: Sequence[Dataset]) -> Dataset:
    """Join the parts of one dataset, such as its shards, under the first's manifest."""
    name = " + ".join(dict.fromkeys(part.name for part in parts))
    counts, gaps = [part.episodes for part in parts], [part.missing for part in parts]
    columns, missing = join_columns([part.columns for part in parts], counts, name, gaps)
    episode_masks, step_masks = {}, {}
    for mask in dict.fromkeys(mask for part in parts for mask in part.episode_masks):
        flags = [part.episode_masks.get(mask, np.zeros(part.episodes, bool)) for part in parts]
        episode_masks[mask] = np.concatenate(flags)
    for mask in dict.fromkeys(mask for part in parts for mask in part.step_masks):
        fields = [part.step_masks.get(mask, _no_steps(part)) for part in parts]
        step_masks[mask] = views.concatenate(fields)
    return replace(
        parts[0],
        name=name,
        variables={path: _joint_variable(parts, path, name) for path in parts[0].variables},
        lengths=np.concatenate([part.lengths for part in parts]),
        columns=columns,
        missing=missing,
        episode_masks=episode_masks,
        step_masks=step_masks,
        inputs=tuple(source for part in parts for source in part.inputs),
    )


def _joint_variable(parts: Sequence[Dataset], path: str, name: str) -> Variable:
    variables = [part.variables[path] for part in parts]
    final = None
    if any(variable.final for variable in variables):
        values = _joint([part.final(path).values for part in parts], name, path)
        final = Final(values, np.concatenate([part.has_final([path]) for part in parts]))
    rows = _joint([variable.rows for variable in variables], name, path)
    return Variable(rows, final, _joint_real(variables))


def _joint_real(variables: list[Variable]) -> Field | None:
    """All the values of a part that has no mask are real."""
    shapes = {each.real.row_shape for each in variables if each.real is not None}
    if not shapes:
        return None
    masks = []
    for variable in variables:
        mask = variable.real or views.Constant((len(variable.rows),), True, bool)
        masks.append(mask if mask.row_shape == max(shapes) else real_values(variable))
    return views.concatenate(masks)


def _no_steps(part: Dataset) -> Field:
    return views.Constant((part.steps,), False, bool)


def _joint(fields: list[Field], name: str, path: str) -> Field:
    dtype = np.result_type(*{field.dtype for field in fields})
    return views.concatenate([promoted(field, dtype, f"{name}: {path}") for field in fields])


def _joint_manifest(parts: Sequence[Dataset], first_sources: list[int]) -> Manifest:
    manifests = [part.manifest for part in parts]
    groups = []
    for manifest, first in zip(manifests, first_sources, strict=False):
        for group in manifest.shares.groups:
            groups.append(tuple(first + source for source in group))
    entry = {"stage": "concatenate", "options": {}}
    return Manifest(
        sources=with_repeats_noted([source for each in manifests for source in each.sources]),
        shares=Shares(tuple(groups)),
        history=history.joined(entry, [each.history for each in manifests]),
        tags={key: value for each in manifests for key, value in each.tags.items()},
        extra={key: value for each in manifests for key, value in each.extra.items()},
    )


def _metadata_key(key: str, first: int, part: Dataset) -> str:
    """Return where a part's metadata goes in a mixture in which its sources start at `first`."""
    match = re.fullmatch(r"sources/(\d+)/(.*)", key, re.S)
    if match and len(part.manifest.sources) > 1:
        return f"sources/{first + int(match[1])}/{match[2]}"
    return f"sources/{first}/{key}"


def source_metadata(dataset: Dataset, source: int) -> dict[str, Array]:
    """Return the metadata that one source brought, under the keys it had there."""
    if len(dataset.manifest.sources) == 1:
        return dict(dataset.metadata)
    prefix = f"sources/{source}/"
    items = dataset.metadata.items()
    return {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}


def with_joint_sample_weights(mixture: Dataset, parts: Sequence[Dataset]) -> Dataset:
    """Derive `sample_weights` again, over the mixture: each input's add up to 1 by themselves."""
    if "sample_weights" not in mixture or len(parts) == 1:
        return mixture
    origins = {part["sample_weights"].description.origin for part in parts}
    if not any(origin.is_derived for origin in origins):
        return mixture
    origin = origins.pop()
    if origins or "rewards" not in mixture:
        raise DataError(
            "{name}: each input's sample_weights are relative to that input, and they cannot be "
            "derived again by one rule. Leave them out with {drop}, and run `derive` on the "
            "mixture.",
            name=mixture.name,
            drop=Setting("drop", "sample_weights"),
        )
    log.info("Derived sample_weights again, over all the inputs together.")
    result = mixture.with_rows({"sample_weights": derived.derived(mixture, origin)})
    return weights.with_shares_kept(mixture, result)
