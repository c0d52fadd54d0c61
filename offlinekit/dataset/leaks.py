"""Refuses a mixture in which one input trains on an episode that another holds out."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from offlinekit.base.messages import DataError, Setting, counted
from offlinekit.base.types import BoolArray, IndexArray
from offlinekit.dataset import pieces, splits
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.field import Field


def refuse_leaks(mixture: Dataset, parts: Sequence[Dataset]) -> None:
    """`mixture` is the `parts` end to end. A leak inside one of them is for `check` to find."""
    if not splits.is_split(mixture) or splits.has_folds(mixture):
        return
    is_trained = splits.training_side(mixture)
    is_held = splits.held_out(mixture) & ~is_trained
    if not is_held.any():
        return
    inputs = np.repeat(np.arange(len(parts)), [part.episodes for part in parts])
    leaks = _pairs(pieces.origins(mixture).tolist(), is_held, is_trained, inputs)
    if not leaks:
        fields = _telling_fields(mixture)
        alike = _pairs(_fingerprints(mixture, fields), is_held, is_trained, inputs)
        leaks = [pair for pair in alike if _are_equal(mixture, fields, *pair)]
    if not leaks:
        return
    held, trained = leaks[0]
    raise DataError(
        "{holder} holds out {count} that {trainer} would have trained on: its episode {held} is "
        "that one's episode {trained}. Join them without their splits, by {drop}, and split the "
        "mixture with {split}, which keeps copies on one side.",
        holder=parts[inputs[held]].name,
        count=counted(len({held for held, _ in leaks}), "episode"),
        trainer=parts[inputs[trained]].name,
        held=held - inputs.searchsorted(inputs[held]),
        trained=trained - inputs.searchsorted(inputs[trained]),
        drop=Setting("drop", "masks", stage="mix"),
        split=Setting("split", stage="mask"),
    )


def _pairs(
    keys: Sequence[object], is_held: BoolArray, is_trained: BoolArray, inputs: IndexArray
) -> list[tuple[int, int]]:
    """Return each held-out episode with each trained one of another input that has its key."""
    trained = defaultdict(list)
    for episode in np.flatnonzero(is_trained).tolist():
        trained[keys[episode]].append(episode)
    pairs = []
    for held in np.flatnonzero(is_held).tolist():
        for other in trained.get(keys[held], ()):
            if inputs[other] != inputs[held]:
                pairs.append((held, other))
    return pairs


def _telling_fields(mixture: Dataset) -> list[Field]:
    """Return the fields that tell episodes apart. Pictures count only if there is nothing else."""
    observations = [mixture[path] for path in mixture.paths("observations")]
    actions = [mixture[path] for path in mixture.paths("actions")]
    numbers = [field for field in (*observations, *actions) if field.is_numeric]
    return [field for field in numbers if field.kind != "image"] or numbers


def _fingerprints(mixture: Dataset, fields: list[Field]) -> list[int]:
    """Return a number per episode, of its length and three of its rows, that its copies share."""
    keys: list[int] = mixture.lengths.tolist()
    middle_rows = mixture.first_rows + mixture.lengths // 2
    for field in fields:
        for rows in (mixture.first_rows, middle_rows, mixture.last_rows):
            for start in range(0, len(rows), field.block_rows):
                block = field.take(rows[start : start + field.block_rows])
                for episode, row in enumerate(block, start):
                    keys[episode] = hash((keys[episode], row.tobytes()))
    return keys


def _are_equal(mixture: Dataset, fields: list[Field], one: int, other: int) -> bool:
    spans = [mixture.offsets[episode : episode + 2].tolist() for episode in (one, other)]
    for field in fields:
        ours, theirs = (field.read(*span) for span in spans)
        if ours.tobytes() != theirs.tobytes():
            return False
    return bool(fields)
