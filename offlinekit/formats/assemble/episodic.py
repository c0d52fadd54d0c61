"""Makes a dataset of a source's episodes: decides which are bad, and lays the rest end to end."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, counted, listing, log
from offlinekit.base.types import TEXT, Array, IndexArray, Json, Shape
from offlinekit.dataset.columns import join_columns
from offlinekit.dataset.dataset import Dataset, End, Final, Input, origin_columns, variables_of
from offlinekit.dataset.manifest import Manifest, Source
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.field import Field, dtype_name
from offlinekit.formats.assemble.episodes import Episodes
from offlinekit.formats.assemble.rows import EpisodeRows, EpisodeStore
from offlinekit.formats.assemble.scan import Batch, Scan, Scanner
from offlinekit.formats.format import ReadOptions
from offlinekit.storage import cache
from offlinekit.storage.inputs import sound_episodes

# A run that a bad episode will stop still scans this many, to say how many others are bad.
_SCANNED_BEFORE_STOPPING = 500
_ESSENTIAL = ("observations", "actions", "rewards")


def assemble(
    episodes: Episodes, source: Source, options: ReadOptions, inputs: tuple[Input, ...] = ()
) -> Dataset:
    """Check every episode, and return the sound ones as a lazy dataset.

    An episode with no end flag gets a timeout. The `source_episode` column holds each one's index
    in `episodes`, and the `name` column its name.

    Args:
        episodes: The episodes to read.
        source: What the manifest should say of the source. Its size counts the files that all
            episodes share; those of single episodes are added to it.
        options: `keep`, `drop`, `limit` and `on_error` are applied here.
        inputs: The files that all episodes share. No output may replace them.
    """
    where = episodes.where
    if not episodes.names:
        raise DataError(f"{where}: there are no episodes in it. Check the path.")
    scan = _scan(episodes, options, inputs)
    _reject_misfits(scan, episodes)
    _require_usable(scan, episodes, options)
    batches = scan.batches
    options.choose(dict.fromkeys(path for batch in batches for path in batch.available), where)

    store = EpisodeStore(episodes, scan)
    fields, finals = _fields(batches, store)
    flags, end = _flags(batches, store.offsets, where)
    columns, missing = join_columns(
        [batch.columns for batch in batches],
        [len(batch) for batch in batches],
        where,
        [batch.missing for batch in batches],
    )
    names = np.array([as_text(episodes.names[index]) for index in store.indices.tolist()], TEXT)
    return Dataset(
        where,
        variables_of({**fields, **flags}, finals),
        store.lengths,
        {**origin_columns(end, store.indices), "name": names, **columns},
        Manifest((_completed(source, scan, episodes),)),
        missing,
        inputs=(*inputs, store),
    )


def _scan(episodes: Episodes, options: ReadOptions, inputs: tuple[Input, ...]) -> Scan:
    indices, size = range(len(episodes.names))[: options.limit], episodes.batch_size
    # Small arrays are kept from the scan, to spare opening them again. Half the room is left over.
    allowance = 0 if runner.current().cluster else cache.room() // (2 * len(indices))
    tasks = [indices[first : first + size] for first in indices[::size]]
    shared_stamp = " ".join(each.stamp for each in inputs)
    scanner = Scanner(episodes, options, allowance, shared_stamp, sound_episodes.get())
    scan = Scan()
    for part in runner.anywhere(scanner, tasks, "Scanning episodes", holds_gil=True):
        scan.extend(part)
        will_stop = options.on_error == "stop" and scan.bad
        if will_stop and scan.batches and scan.count >= _SCANNED_BEFORE_STOPPING:
            break
    return scan


def _reject_misfits(scan: Scan, episodes: Episodes) -> None:
    """Count as bad the episodes that lack, or have in another shape, what most others have."""
    total = sum(map(len, scan.batches))
    holders: Counter[str] = Counter()
    forms: dict[str, Counter[tuple[Shape, bool]]] = defaultdict(Counter)
    for batch in scan.batches:
        names = {root for root in _ESSENTIAL if paths.under(batch.specs, root)}
        for path, spec in batch.specs.items():
            if spec.is_image or paths.root_of(path) == "observations":
                names.add(path)
            if spec.is_image or paths.root_of(path) in _ESSENTIAL:
                forms[path][spec.form] += len(batch)
        holders.update(dict.fromkeys(names, len(batch)))

    # What most episodes lack is not their fault: the field goes instead, with a warning.
    common = {name for name, count in holders.items() if 2 * count >= total}
    common |= {"observations"} & holders.keys()
    roots = [root for root in _ESSENTIAL if root in common]
    members = sorted(common.difference(roots))
    complete = sum(len(batch) for batch in scan.batches if batch.specs.keys() >= {*members})
    required = [*roots, *members] if 2 * complete >= total else roots
    usual = {
        path: seen.most_common(1)[0][0]
        for path, seen in forms.items()
        if path in required or paths.root_of(path) in required
    }

    faults = [(batch, _misfit(batch, required, usual)) for batch in scan.batches]
    scan.batches = [batch for batch, fault in faults if not fault]
    for batch, fault in faults:
        for index in batch.indices.tolist() if fault else ():
            scan.bad[index] = f"{episodes.place(index)} {fault}"


def _misfit(batch: Batch, required: list[str], usual: dict[str, tuple[Shape, bool]]) -> str | None:
    for name in required:
        if name not in batch.specs and not paths.under(batch.specs, name):
            fix = "" if name == "observations" else f" To do without it, use --drop {name}."
            return f"has no {name}, which other episodes have.{fix}"
    for path, spec in batch.specs.items():
        if path in usual and spec.form != usual[path]:
            shape, is_text = usual[path]
            return (
                f"has {path} of shape {spec.row_shape} and type {dtype_name(spec.dtype)}, where "
                f"other episodes have {'text' if is_text else 'numbers'} of shape {shape}."
            )
    return None


def _require_usable(scan: Scan, episodes: Episodes, options: ReadOptions) -> None:
    """Stop at bad episodes. `--on-error skip` is advised only if it would leave some."""
    faults, scanned = scan.bad or scan.incomplete, scan.count
    if not scan.batches:
        lead = f"{episodes.where}: none of its episodes can be read. The first: "
        raise DataError((lead if scanned > 1 else "") + faults[min(faults)])
    if not scan.bad or options.on_error == "skip":
        return
    first, *others = sorted(scan.bad)
    lines = [scan.bad[first]]
    if others:
        lines.append(f"Also bad: {listing((episodes.names[index] for index in others), 6)}.")
    sound = sum(map(len, scan.batches))
    share = f"{sound:,} of the {'first ' if scanned < len(episodes.names) else ''}{scanned:,}"
    if sound >= len(scan.bad):
        lines.append(f"Use --on-error skip to leave such episodes out. That keeps {share}.")
    else:
        lines.append(f"Most episodes are bad: --on-error skip would keep only {share}.")
    raise DataError("\n".join(lines))


def _completed(source: Source, scan: Scan, episodes: Episodes) -> Source:
    """Return the source with what the scan found out."""
    details = dict(source.details)
    if any(spec.final_in not in (None, path) for path, spec in scan.batches[0].specs.items()):
        details["largest_next_difference"] = max(batch.next_difference for batch in scan.batches)
    faults = sorted((scan.bad | scan.incomplete).items())
    stamps = np.zeros(scan.count, np.uint64)
    for batch in scan.batches:
        stamps[batch.indices] = batch.stamps
    return replace(
        source,
        size=source.size + sum(scan.files.values()),
        details=details,
        skipped=tuple(_skipped(episodes, index, message) for index, message in faults),
        stamps=stamps,
    )


def _skipped(episodes: Episodes, index: int, message: str) -> Json:
    # The manifest holds no folder paths, so they are cut from the message.
    reason = message.removeprefix(episodes.place(index)).lstrip(":, ")
    for file in map(Path, episodes.files(index)):
        for folder in (file.absolute().parent, file.parent):
            if folder.parts:
                reason = reason.replace(f"{folder}/", "")
    return {"episode": episodes.names[index], "reason": reason}


def _fields(batches: list[Batch], store: EpisodeStore) -> tuple[dict[str, Field], dict[str, Final]]:
    """Return the fields that every episode has in one shape, and their final values."""
    where, left_out = store.episodes.where, []
    fields: dict[str, Field] = {}
    finals = {}
    for path in dict.fromkeys(path for batch in batches for path in batch.specs):
        specs = [batch.specs[path] for batch in batches if path in batch.specs]
        if len(specs) < len(batches) or len({spec.form for spec in specs}) > 1:
            left_out.append(path)
            continue
        fields[path] = _of_one_kind(EpisodeRows.of_steps(store, path, batches))
        if any(spec.final_in for spec in specs):
            finals[path] = _final(store, path, batches)
    if "rewards" in fields:
        fields["rewards"] = views.reshape_rows(fields["rewards"], ())
    if left_out:
        log.warning(
            f"{where}: left out {listing(left_out)}: not every episode has it, in the same shape. "
            + _difference(left_out[0], batches, store.episodes)
        )
    return fields, finals


def _of_one_kind(field: Field) -> Field:
    """Bytes that chance to be valid UTF-8 in one episode were taken for text there."""
    return views.as_bytes(field) if field.kind == "bytes" else field


def _difference(path: str, batches: list[Batch], episodes: Episodes) -> str:
    """Name two episodes that disagree about a field."""
    examples: dict[str, str] = {}
    for batch in batches:
        spec = batch.specs.get(path)
        has = f"{dtype_name(spec.dtype)} rows of shape {spec.row_shape}" if spec else "none"
        examples.setdefault(has, episodes.names[batch.indices[0]])
    return f"Of {path}, {listing((f'{name} has {has}' for has, name in examples.items()), 3)}."


def _final(store: EpisodeStore, path: str, batches: list[Batch]) -> Final:
    is_known = [batch.specs[path].final_in is not None for batch in batches]
    if paths.root_of(path) == "infos" and not all(is_known):
        log.warning(
            f"{store.episodes.where}: {path} has T+1 rows in some episodes and T in others, so it "
            "may describe the state before the step in some and after it in others."
        )
    known = np.repeat(is_known, [len(batch) for batch in batches])
    return Final(_of_one_kind(EpisodeRows.of_finals(store, path, batches)), known)


def _flags(batches: list[Batch], offsets: IndexArray, where: str) -> tuple[dict[str, Field], Array]:
    """Return `terminals` and `timeouts`, and the `end` column."""
    starts = views.offsets_of([batch.lengths.sum() for batch in batches])[:-1]

    def rows_of(flag: str) -> IndexArray:
        found = [s + b.flags[flag] for b, s in zip(batches, starts, strict=True) if flag in b.flags]
        return np.concatenate([np.empty(0, np.int64), *found])

    terminals, timeouts = rows_of("terminals"), rows_of("timeouts")
    last_rows, steps = offsets[1:] - 1, int(offsets[-1])
    terminated, truncated = np.isin(last_rows, terminals), np.isin(last_rows, timeouts)
    if inner := len(timeouts) - int(truncated.sum()):
        log.warning(f"{where}: cleared {counted(inner, 'timeout')} set before an episode's end.")
    # An end with no flag is unusual only in a format that stores both flags.
    has_both = np.repeat([len(b.flags) == 2 for b in batches], [len(b) for b in batches])
    end = np.where(has_both & ~terminated & ~truncated, End.UNFLAGGED, End.SOURCE)
    return {
        "terminals": views.flags_at(terminals, steps),
        "timeouts": views.flags_at(last_rows[truncated | ~terminated], steps),
    }, end
