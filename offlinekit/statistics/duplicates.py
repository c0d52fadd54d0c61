"""Finds episodes with the same observations and actions, with no loop over episodes."""

from functools import partial

import numpy as np
import xxhash

from offlinekit.core import views
from offlinekit.core.dataset import Dataset
from offlinekit.core.fields import Field
from offlinekit.core.types import TEXT, Array, IndexArray
from offlinekit.statistics import per_episode
from offlinekit.storage import runner


def first_copies(dataset: Dataset) -> IndexArray:
    """Return, for each episode, the first one that equals it: itself, unless it is a duplicate."""
    _, firsts, groups = np.unique(episode_hashes(dataset), return_index=True, return_inverse=True)
    return firsts[groups]


def episode_hashes(dataset: Dataset, *, as_float32: bool = False) -> Array:
    """Return a 64-bit hash of each episode's observations and actions.

    Images count only where nothing else is observed, which spares decoding them. With `as_float32`
    an episode keeps its hash when a mixture promotes its numbers to a wider type. Stable splits
    rest on those hashes, so they must never change.
    """
    observed = [dataset[path] for path in dataset.paths("observations")]
    fields = [field for field in observed if field.kind != "image"] or observed
    hashes, steps = dataset.lengths.astype(np.uint64), per_episode.steps(dataset)
    for field in (*fields, *(dataset[path] for path in dataset.paths("actions"))):
        if as_float32 and field.is_numeric and field.kind != "image":
            field = views.cast(field, np.float32)
        hashes = scrambled(hashes)
        work = partial(_sums_in_block, field, steps, dataset.offsets)
        for first, sums in runner.anywhere(work, field.spans(), "Comparing episodes"):
            hashes[first : first + len(sums)] += sums
    return hashes


def _sums_in_block(
    field: Field, steps: Field, offsets: IndexArray, span: tuple[int, int]
) -> tuple[int, Array]:
    """Sum a hash of each row and its step, so that blocks may split an episode anywhere."""
    positions = scrambled(steps.read(*span).view(np.uint64))
    rows = scrambled(row_hashes(field.read(*span)) + positions)
    first, last = views.part_range(offsets, *span)
    return first, np.add.reduceat(rows, offsets[first:last].clip(min=span[0]) - span[0])


def row_hashes(block: Array) -> Array:
    """Return a sum of each row's words, each times an odd number of its own."""
    if block.dtype == TEXT:
        block = np.vectorize(_text_hash, [np.uint64])(block)
    words = np.ascontiguousarray(block).reshape(len(block), -1)
    words = words.view(f"u{min(4, words.itemsize)}")
    factors = scrambled(np.arange(words.shape[1], dtype=np.uint64)) | np.uint64(1)
    hashes: Array = np.einsum("ij,j->i", words, factors, dtype=np.uint64)
    return hashes


def _text_hash(text: str | bytes) -> int:
    return xxhash.xxh3_64_intdigest(text.encode() if isinstance(text, str) else text)


def scrambled(values: Array) -> Array:
    """Make each bit of a uint64 depend on all the others, as the generator SplitMix64 does."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    result: Array = values ^ (values >> np.uint64(31))
    return result
