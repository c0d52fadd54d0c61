"""Makes a dataset of a source that stores each episode apart."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.dataset import Dataset, End, Final, Input, origin_columns
from offlinekit.core.dtypes import promote
from offlinekit.core.episode_columns import join_columns
from offlinekit.core.errors import DataError, counted, listing
from offlinekit.core.feedback import log
from offlinekit.core.fields import ArrayField, Field, dtype_name
from offlinekit.core.manifest import Manifest, Source
from offlinekit.core.types import TEXT, Array, IndexArray, Json, Shape
from offlinekit.formats.episodic.fields import EpisodeStore, FinalsField, StepsField
from offlinekit.formats.episodic.protocol import EpisodeReader
from offlinekit.formats.episodic.scan import SKIP_ADVICE, Batch, Scan, Spec, scan_episodes
from offlinekit.formats.options import ReadOptions
from offlinekit.storage import runner

# How much of a source's small arrays is kept from the scan, to spare opening them again.
_KEPT_BYTES = 48 << 20
_ESSENTIAL = ("observations", "actions", "rewards")


@dataclass(frozen=True, eq=False)
class _EpisodeFiles:
    store: EpisodeStore
    names: list[str]
    stamp: str = ""

    @property
    def files(self) -> Iterator[Path]:
        return map(Path, self.names)

    def close(self) -> None:
        self.store.close()


def assemble(
    reader: EpisodeReader[Any],
    keys: Sequence[Any],
    *,
    name: str,
    source: Source,
    options: ReadOptions,
    inputs: tuple[Input, ...] = (),
) -> Dataset:
    """Scan the episodes, apply `--keep`, `--drop` and `--on-error`, and lay them end to end.

    The `source_episode` column indexes `keys`. `inputs` and `source.size` cover the files that all
    the episodes share; those of single episodes are added here. A field that only some episodes
    have is left out with a warning. An episode with no end flag gets a timeout.
    """
    if not keys:
        raise DataError(f"{name}: there are no episodes in it. Check the path.")
    scans = _scan_all(reader, keys[: options.limit], options)
    bad = {index: message for scan in scans for index, message in scan.bad.items()}
    batches = [batch for scan in scans for batch in scan.batches]
    if batches:
        options.choose(dict.fromkeys(path for batch in batches for path in batch.available), name)
        batches = _without_misfits(batches, bad, reader, keys, options)
    if not batches:
        raise DataError(f"{name}: none of its episodes can be read. The first: {bad[min(bad)]}")

    indices = np.concatenate([batch.indices for batch in batches])
    lengths = np.concatenate([batch.lengths for batch in batches])
    store = EpisodeStore(reader, [keys[index] for index in indices], lengths)
    fields, finals = _fields(batches, store, name)
    flags, end = _flags(batches, store.offsets, name)
    counts = [len(batch.indices) for batch in batches]
    columns, missing = join_columns(
        [batch.columns for batch in batches], counts, name, [batch.missing for batch in batches]
    )
    details = dict(source.details)
    if any(spec.final_in not in (None, path) for path, spec in batches[0].schema.items()):
        details["largest_next_difference"] = max(batch.tolerated for batch in batches)
    source = replace(
        source,
        size=source.size + sum(scan.size for scan in scans),
        details=details,
        skipped=tuple(_skipped(reader, keys[index], bad[index]) for index in sorted(bad)),
        stamps=np.array([stamp for scan in scans for stamp in scan.stamps], np.uint64),
    )
    return Dataset(
        name,
        {**fields, **flags},
        lengths,
        {**origin_columns(end, indices), **columns},
        Manifest((source,)),
        finals,
        missing,
        inputs=(*inputs, _EpisodeFiles(store, [file for scan in scans for file in scan.files])),
    )


def _scan_all(reader: EpisodeReader[Any], keys: Sequence[Any], options: ReadOptions) -> list[Scan]:
    allowance = 0 if runner.current().cluster else _KEPT_BYTES // len(keys)
    size = reader.batch_size
    tasks = [(first, keys[first : first + size]) for first in range(0, len(keys), size)]
    work = partial(scan_episodes, reader, options, allowance)
    return list(runner.anywhere(work, tasks, "Scanning episodes", holds_gil=True))


def _skipped(reader: EpisodeReader[Any], key: Any, message: str) -> Json:
    # The manifest holds no folder paths, so the place is cut from the message.
    reason = message.removeprefix(reader.where(key)).lstrip(":, ")
    for file in reader.files(key):
        for folder in (Path(file).absolute().parent, Path(file).parent):
            reason = reason.replace(f"{folder}/", "") if folder.parts else reason
    return {"episode": reader.label(key), "reason": reason}


def _form(spec: Spec) -> tuple[Shape, bool]:
    return spec.row_shape, spec.dtype == TEXT


def _without_misfits(
    batches: list[Batch],
    bad: dict[int, str],
    reader: EpisodeReader[Any],
    keys: Sequence[Any],
    options: ReadOptions,
) -> list[Batch]:
    """Mark as bad the episodes whose observations, actions or rewards are unlike most others'."""
    forms: dict[str, Counter[tuple[Shape, bool]]] = {}
    for batch in batches:
        for path, spec in batch.schema.items():
            if paths.root_of(path) in _ESSENTIAL:
                forms.setdefault(path, Counter())[_form(spec)] += len(batch.indices)
    usual = {path: seen.most_common(1)[0][0] for path, seen in forms.items()}
    # Where most episodes have no actions or rewards, it is the field that goes, with a warning.
    counts = {
        root: sum(len(b.indices) for b in batches if paths.under(b.schema, root))
        for root in _ESSENTIAL
    }
    total = sum(len(batch.indices) for batch in batches)
    usual = {
        path: form
        for path, form in usual.items()
        if (root := paths.root_of(path)) == "observations" or 2 * counts[root] >= total
    }
    fitting = []
    for batch in batches:
        if (fault := _misfit(batch, usual)) is None:
            fitting.append(batch)
            continue
        for index in batch.indices.tolist():
            bad[index] = f"{reader.where(keys[index])} {fault}"
            if options.on_error == "stop":
                raise DataError(f"{bad[index]}\n{SKIP_ADVICE}")
    return fitting


def _misfit(batch: Batch, usual: dict[str, tuple[Shape, bool]]) -> str | None:
    for root in _ESSENTIAL:
        if paths.under(usual, root) and not paths.under(batch.schema, root):
            return f"has no {root}, which other episodes have."
    for path, spec in batch.schema.items():
        if path in usual and _form(spec) != usual[path]:
            shape, is_text = usual[path]
            return (
                f"has {path} of shape {spec.row_shape} and type {dtype_name(spec.dtype)}, where "
                f"other episodes have {'text' if is_text else 'numbers'} of shape {shape}."
            )
    return None


def _fields(
    batches: list[Batch], store: EpisodeStore, name: str
) -> tuple[dict[str, Field], dict[str, Final]]:
    fields: dict[str, Field] = {}
    finals, left_out = {}, []
    for path in dict.fromkeys(path for batch in batches for path in batch.schema):
        specs = [batch.schema[path] for batch in batches if path in batch.schema]
        if len(specs) < len(batches) or len({_form(spec) for spec in specs}) > 1:
            left_out.append(path)
            continue
        dtype = np.result_type(*{spec.dtype for spec in specs})
        steps = StepsField(store, path, specs[0].row_shape, dtype)
        fields[path] = _kept_or(steps, [batch.rows.get(path) for batch in batches], name, path)
        if any(spec.final_in for spec in specs):
            arrays = [batch.schema[path].final_in for batch in batches for _ in batch.indices]
            if paths.root_of(path) == "infos" and None in arrays:
                log.warning(
                    f"{name}: {path} has T+1 rows in some episodes and T in others, so it may "
                    f"describe the state before the step in some and after it in others."
                )
            kept = [batch.finals.get(path) for batch in batches]
            values = _kept_or(FinalsField(steps, arrays), kept, name, path)
            finals[path] = Final(values, np.array([array is not None for array in arrays]))
    if "rewards" in fields:
        fields["rewards"] = views.reshape_rows(fields["rewards"], ())
    if left_out:
        log.warning(
            f"{name}: left out {listing(left_out)}: not every episode has it, in the same shape."
        )
    return fields, finals


def _kept_or(lazy: Field, kept: list[Array | None], name: str, path: str) -> Field:
    present = [promote(part, lazy.dtype, f"{name}: {path}") for part in kept if part is not None]
    if len(present) < len(kept):
        return lazy
    return views.concatenate([ArrayField(part) for part in present])


def _flags(batches: list[Batch], offsets: IndexArray, name: str) -> tuple[dict[str, Field], Array]:
    starts = views.offsets_of([batch.lengths.sum() for batch in batches])
    terminals, timeouts = (
        np.concatenate(
            [
                start + b.flags.get(flag, offsets[:0])
                for b, start in zip(batches, starts, strict=False)
            ]
        )
        for flag in paths.FLAGS
    )
    last_rows, steps = offsets[1:] - 1, int(offsets[-1])
    terminated, truncated = np.isin(last_rows, terminals), np.isin(last_rows, timeouts)
    if inner := len(timeouts) - int(truncated.sum()):
        log.warning(f"{name}: cleared {counted(inner, 'timeout')} set before an episode's end.")
    # Where the format has no timeouts, an episode's end is all that it says.
    has_both = np.repeat([len(b.flags) == 2 for b in batches], [len(b.indices) for b in batches])
    end = np.where(has_both & ~terminated & ~truncated, End.UNFLAGGED, End.SOURCE)
    return {
        "terminals": views.flags_at(terminals, steps),
        "timeouts": views.flags_at(last_rows[truncated | ~terminated], steps),
    }, end
