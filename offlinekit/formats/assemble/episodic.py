"""Makes a dataset of a source's episodes: decides which are bad, and lays the rest end to end."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Message, Setting, counted, listing, log, warn
from offlinekit.base.types import TEXT, Array, BoolArray, IndexArray, Json, Shape
from offlinekit.dataset.columns import join_columns
from offlinekit.dataset.dataset import (
    Dataset,
    End,
    Final,
    Input,
    Variable,
    origin_columns,
    variables_of,
)
from offlinekit.dataset.manifest import Manifest, Source
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.field import Field, dtype_name
from offlinekit.formats.assemble.episodes import Episodes
from offlinekit.formats.assemble.rows import EpisodeRows, EpisodeStore, final_holders
from offlinekit.formats.assemble.scan import Batch, Scan, Scanner
from offlinekit.formats.format import ReadOptions
from offlinekit.storage.inputs import sound_episodes
from offlinekit.storage.scratch import Shelf

# A run that a bad episode will stop still scans this many, to say how many others are bad.
_SCANNED_BEFORE_STOPPING = 500
# The scan keeps small arrays, so that each pass over them need not open every episode again.
# A batch's are in memory until it is done.
_KEPT_BYTES, _KEPT_BATCH_BYTES = 1 << 30, 32 << 20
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
    available = chain.from_iterable(batch.available for batch in batches)
    options.choose(dict.fromkeys(available), where)

    store = EpisodeStore(episodes, scan)
    variables = _variables(batches, store)
    flags, end = _flags(batches, store)
    columns, missing = join_columns(
        [batch.columns for batch in batches],
        [len(batch) for batch in batches],
        where,
        [batch.missing for batch in batches],
    )
    names = np.array([as_text(episodes.names[index]) for index in store.indices.tolist()], TEXT)
    return Dataset(
        where,
        variables | variables_of(flags),
        store.lengths,
        {**origin_columns(end, store.indices), "name": names, **columns},
        Manifest((_completed(source, scan, episodes),)),
        missing,
        inputs=(*inputs, store),
    )


def _scan(episodes: Episodes, options: ReadOptions, inputs: tuple[Input, ...]) -> Scan:
    indices = range(len(episodes.names))[: options.limit]
    size = episodes.batch_size
    allowance = min(_KEPT_BYTES // len(indices), _KEPT_BATCH_BYTES // min(size, len(indices)))
    if runner.current().cluster:
        allowance = 0  # What is kept here would have to be sent to every worker.
    tasks = [indices[first : first + size] for first in indices[::size]]
    shared_stamp = " ".join(each.stamp for each in inputs)
    scan, shelf = Scan(), Shelf()
    if allowance and len(tasks) > 1:
        with suppress(DataError):  # With no temporary file, what fits in memory is kept.
            shelf.open()
    scanner = Scanner(episodes, options, allowance, shelf, shared_stamp, sound_episodes.get())
    for part in runner.anywhere(scanner, tasks, "Scanning episodes", holds_gil=True):
        scan.extend(part, shelf)
        will_stop = options.on_error == "stop" and scan.bad
        if will_stop and scan.batches and scan.count >= _SCANNED_BEFORE_STOPPING:
            break
    return scan


def _reject_misfits(scan: Scan, episodes: Episodes) -> None:
    """Count as bad the episodes that lack, or have in another shape, what most others have."""
    required = _required(scan.batches)
    usual = _usual_forms(scan.batches, required)
    fitting = []
    for batch in scan.batches:
        fault = _misfit(batch, required, usual)
        if fault is None:
            fitting.append(batch)
            continue
        for index in batch.indices.tolist():
            scan.bad[index] = f"{episodes.place(index)} " + fault
    scan.batches = fitting


def _required(batches: list[Batch]) -> list[str]:
    """Return what every episode must have, as at least half do: groups first, then their members.

    What most episodes lack is not their fault.
    """
    total = sum(len(batch) for batch in batches)
    holders: Counter[str] = Counter()
    for batch in batches:
        names = {root for root in _ESSENTIAL if paths.under(batch.specs, root)}
        for path, spec in batch.specs.items():
            if spec.is_image or paths.root_of(path) == "observations":
                names.add(path)
        holders.update(dict.fromkeys(names, len(batch)))

    common = {name for name, count in holders.items() if 2 * count >= total}
    if "observations" in holders:
        common.add("observations")
    roots = [root for root in _ESSENTIAL if root in common]
    members = common.difference(roots)
    complete = sum(len(batch) for batch in batches if members.issubset(batch.specs))
    return [*roots, *sorted(members)] if 2 * complete >= total else roots


def _usual_forms(batches: list[Batch], required: list[str]) -> dict[str, tuple[Shape, bool]]:
    """Return the form that each required field has in most episodes."""
    forms: dict[str, Counter[tuple[Shape, bool]]] = defaultdict(Counter)
    for batch in batches:
        for path, spec in batch.specs.items():
            if path in required or paths.root_of(path) in required:
                forms[path][spec.form] += len(batch)
    return {path: counts.most_common(1)[0][0] for path, counts in forms.items()}


def _misfit(batch: Batch, required: list[str], usual: dict[str, tuple[Shape, bool]]) -> str | None:
    for name in required:
        if name in batch.specs or paths.under(batch.specs, name):
            continue
        fault = f"has no {name}, which other episodes have."
        if name == "observations":
            return fault
        return f"{fault} To do without it, use " + Setting("drop", name) + "."
    for path, spec in batch.specs.items():
        if path in usual and spec.form != usual[path]:
            shape, is_text = usual[path]
            return (
                f"has {path} of shape {spec.row_shape} and type {dtype_name(spec.dtype)}, where "
                f"other episodes have {'text' if is_text else 'numbers'} of shape {shape}."
            )
    return None


def _require_usable(scan: Scan, episodes: Episodes, options: ReadOptions) -> None:
    """Stop at bad episodes. Skipping them is advised only if it would leave some."""
    if not scan.batches:
        faults = scan.bad or scan.incomplete
        lead = f"{episodes.where}: none of its episodes can be read. The first: "
        raise DataError((lead if scan.count > 1 else "") + faults[min(faults)])
    if not scan.bad or options.on_error == "skip":
        return

    first, *others = sorted(scan.bad)
    lines = [scan.bad[first]]
    if others:
        lines.append(f"Also bad: {listing((episodes.names[index] for index in others), 6)}.")
    sound = sum(len(batch) for batch in scan.batches)
    scanned = f"first {scan.count:,}" if scan.count < len(episodes.names) else f"{scan.count:,}"
    advice = "Use {skip} to leave such episodes out. That keeps {sound:,} of the {scanned}."
    if sound < len(scan.bad):
        advice = "Most episodes are bad: {skip} would keep only {sound:,} of the {scanned}."
    lines.append(Message(advice, skip=Setting("on_error", "skip"), sound=sound, scanned=scanned))
    raise DataError(Message("\n").join(lines))


def _completed(source: Source, scan: Scan, episodes: Episodes) -> Source:
    """Return the source with what the scan found out."""
    details = dict(source.details)
    specs = scan.batches[0].specs
    if any(spec.final_in == f"next_{path}" for path, spec in specs.items()):
        details["largest_next_difference"] = max(batch.next_difference for batch in scan.batches)
    faults = sorted((scan.bad | scan.incomplete).items())
    stamps = np.zeros(scan.count, np.uint64)
    for batch in scan.batches:
        stamps[batch.indices] = batch.stamps
    return replace(
        source,
        size=source.size + sum(scan.files.values()),
        details=details,
        skipped=tuple(skipped_entry(episodes, index, message) for index, message in faults),
        stamps=stamps,
    )


def skipped_entry(episodes: Episodes, index: int, message: str) -> Json:
    """Return what the manifest says of an episode that was left out with this message."""
    # The manifest holds no folder paths, so they are cut from the message.
    reason = message.removeprefix(episodes.place(index)).lstrip(":, ")
    for file in map(Path, episodes.files(index)):
        for folder in (file.absolute().parent, file.parent):
            if folder.parts:
                reason = reason.replace(f"{folder}/", "")
    return {"episode": episodes.names[index], "reason": reason}


def _variables(batches: list[Batch], store: EpisodeStore) -> dict[str, Variable]:
    """Return the fields that every episode has in one shape."""
    variables, left_out = {}, []
    for path in dict.fromkeys(chain.from_iterable(batch.specs for batch in batches)):
        forms = [batch.specs[path].form for batch in batches if path in batch.specs]
        if len(forms) == len(batches) and len(set(forms)) == 1:
            variables[path] = _variable(path, batches, store)
        else:
            left_out.append(path)
    if not left_out:
        return variables
    needed = [path for path in left_out if _is_trained_on(path, batches)]
    lacking = needed or left_out
    fact = f"not every episode has {listing(lacking)}, in the same shape. "
    fact += _difference(lacking[0], batches, store.episodes)
    where = store.episodes.where
    if needed:
        drop = Setting("drop", needed)
        raise DataError(f"{where}: {fact}\nTo read the episodes without, use " + drop + ".")
    warn("left-out-extra", f"{where}: left out {listing(left_out)}: {fact}")
    return variables


def _is_trained_on(path: str, batches: list[Batch]) -> bool:
    specs = [batch.specs[path] for batch in batches if path in batch.specs]
    return paths.root_of(path) in _ESSENTIAL or any(spec.is_image for spec in specs)


def _variable(path: str, batches: list[Batch], store: EpisodeStore) -> Variable:
    has_final = _has_final(path, batches)
    if paths.root_of(path) == "infos" and _is_stored_both_ways(path, has_final, batches):
        # As in `dataset.timing.aligned`, only the rows of the resets are lost.
        rows = _of_one_kind(EpisodeRows.of_last_rows(store, path, batches))
        return Variable(views.described(rows, timing="after"))

    rows = _of_one_kind(EpisodeRows.of_steps(store, path, batches))
    if path == "rewards":
        return Variable(views.reshape_rows(rows, ()))
    if not has_final.any():
        return Variable(rows)
    if paths.root_of(path) == "infos":
        rows = views.described(rows, timing="before")
    finals = _of_one_kind(EpisodeRows.of_finals(store, path, batches))
    return Variable(rows, Final(finals, has_final))


def _has_final(path: str, batches: list[Batch]) -> BoolArray:
    return np.array([holder is not None for holder in final_holders(path, batches)])


def _is_stored_both_ways(path: str, has_final: BoolArray, batches: list[Batch]) -> bool:
    """Whether some episodes have an info's T+1 rows, and the others the T from after each step."""
    if has_final.all() or not has_final.any():
        return False
    timings = set()
    is_cut_short = True
    for batch in batches:
        spec = batch.specs[path]
        if spec.final_in is None:
            timings.add(spec.description.timing)
        # A recording that was cut short lacks the last row of its observations too.
        observed = [batch.specs[name] for name in paths.under(batch.specs, "observations")]
        if any(bool(each.final_in) != bool(spec.final_in) for each in observed):
            is_cut_short = False
    if timings == {None}:
        return not is_cut_short
    return "before" not in timings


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


def _flags(batches: list[Batch], store: EpisodeStore) -> tuple[dict[str, Field], Array]:
    """Return `terminals` and `timeouts`, and the `end` column."""
    terminals = _flagged_rows("terminals", batches)
    timeouts = _flagged_rows("timeouts", batches)
    last_rows, steps = store.offsets[1:] - 1, int(store.offsets[-1])
    terminated, truncated = (views.positions(rows, last_rows)[1] for rows in (terminals, timeouts))
    if len(timeouts) > truncated.sum():
        _check_inner_timeouts(timeouts, batches, store)

    # An end with no flag is unusual only in a format that stores both flags.
    counts = [len(batch) for batch in batches]
    has_both = np.repeat([len(batch.flags) == 2 for batch in batches], counts)
    end = np.where(has_both & ~terminated & ~truncated, End.UNFLAGGED, End.SOURCE)
    flags = {
        "terminals": views.flags_at(terminals, steps),
        "timeouts": views.flags_at(last_rows[truncated | ~terminated], steps),
    }
    return flags, end


def _check_inner_timeouts(timeouts: IndexArray, batches: list[Batch], store: EpisodeStore) -> None:
    """Only an episode's last row keeps its timeout, so no other may be where a reset came.

    None is if the flag simply stays set to the end, or if the episode has its final observation.
    """
    last_rows = store.offsets[1:] - 1
    run_ends = timeouts[~np.isin(timeouts + 1, timeouts)]
    rows = run_ends[~np.isin(run_ends, last_rows)]
    episodes = last_rows.searchsorted(rows)
    observed = paths.under(batches[0].specs, "observations")
    is_doubtful = ~_has_final(observed[0], batches)[episodes] if observed else episodes < 0
    if is_doubtful.any():
        episode, row = episodes[is_doubtful][0], rows[is_doubtful][0]
        raise DataError(
            "{place} has a timeout at step {step:,}, before its end. If it is one episode, ignore "
            "those flags with {ignore}. If it is several, save each of them apart.",
            place=store.place(episode),
            step=row - store.offsets[episode],
            ignore=Setting("map", {"timeouts": ""}),
        )
    count = int((~np.isin(timeouts, last_rows)).sum())
    if count:
        where = store.episodes.where
        log.info(
            f"{where}: its episodes go on after {counted(count, 'timeout')}, which are cleared."
        )


def _flagged_rows(flag: str, batches: list[Batch]) -> IndexArray:
    rows, start = [np.empty(0, np.int64)], 0
    for batch in batches:
        if flag in batch.flags:
            rows.append(start + batch.flags[flag])
        start += int(batch.lengths.sum())
    return np.concatenate(rows)
