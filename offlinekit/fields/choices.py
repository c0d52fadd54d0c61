"""Positions and sizes, as people write them.

Positions are `0:3,6,-1`, a slice, a list, or an array of booleans. A size is `25`, `10%`, `0.1`,
`all`, `5000steps` or `10%steps`. `option` is always the `Setting` to name in a message.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, UsageError
from offlinekit.base.options import text_of
from offlinekit.base.types import Array, BoolArray, IndexArray

Indices: TypeAlias = str | int | slice | Sequence[int | slice] | Array

_BOUND = r"\s*(-?\d{1,18})?\s*"
_INDEX_OR_SLICE = re.compile(rf"{_BOUND}(:{_BOUND}(?::{_BOUND})?)?")


def parse_indices(chosen: Indices, option: str) -> list[slice | int] | BoolArray:
    """Return the indices and slices, which mean what they do in Python; or the booleans."""
    if not isinstance(chosen, str | int | slice):
        array = np.asarray(chosen)
        if array.dtype == bool and array.ndim == 1:
            return array
        chosen = array
    text = text_of(chosen.tolist() if isinstance(chosen, np.ndarray) else chosen, option)
    parts: list[slice | int] = []
    for part in text.split(","):
        match = _INDEX_OR_SLICE.fullmatch(part)
        if not match or not part.strip() or (match[4] and int(match[4]) < 1):
            raise UsageError(
                option + f": {text[:80]!r} is not a list of indices such as 0:3,6 or -1."
            )
        start, stop, step = (bound and int(bound) for bound in match.group(1, 3, 4))
        parts.append(slice(start, stop, step) if match[2] else int(match[1]))
    return parts


def indices(
    chosen: Indices, option: str, count: int, noun: str, where: str, *, may_pass_end: bool = False
) -> IndexArray:
    """Return the chosen ones of `count` positions. Unlike Python's, no slice may pass the end.

    Args:
        may_pass_end: Leave out the positions that there are not, in place of refusing them.
    """
    parts = parse_indices(chosen, option)
    if isinstance(parts, np.ndarray):
        if len(parts) != count:
            raise DataError(
                f"{where}: " + option + f" has {len(parts):,} booleans, but there are {count:,} "
                f"{noun}. Give one for each."
            )
        return np.flatnonzero(parts)
    positions = np.arange(count)
    found = [positions[:0]]
    for part in parts:
        bounds = (part.start, part.stop) if isinstance(part, slice) else (part, part + 1)
        passes_end = any(bound is not None and abs(bound) > count for bound in bounds)
        if passes_end and may_pass_end:
            found.append(positions[part if isinstance(part, slice) else slice(0)])
            continue
        if passes_end:
            asked = text_of(part, option).removesuffix(":")
            raise DataError(
                f"{where}: " + option + f" asks for {asked}, but there are {count:,} {noun}. "
                "Ask for fewer."
            )
        found.append(np.atleast_1d(positions[part]))
    return np.concatenate(found)


def parse_fraction(text: str) -> Fraction | None:
    """Parse `0.1` or `10%` exactly, so that 29% of 100 is 29 and not 28."""
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e-?\d{1,2})?)\s*(%?)", text.strip())
    if not match:
        return None
    return Fraction(match[1]) / (100 if match[2] else 1)


@dataclass(frozen=True)
class Size:
    amount: Fraction
    is_share: bool
    # Whether episodes are measured by their steps, and not counted.
    in_steps: bool
    option: str
    # Whether there may be less than this, in which case all is taken.
    is_ceiling: bool = False

    @classmethod
    def parse(cls, size: str | float, option: str) -> "Size":
        text = text_of(size, option).strip().lower()
        number = "100%" if text == "all" else text.removesuffix("steps").strip().replace("_", "")
        amount = parse_fraction(number)
        if amount:
            is_share = number.endswith("%") or "." in number or amount < 1
            is_possible = amount <= 1 if is_share else amount.denominator == 1
            if is_possible:
                return cls(amount, is_share, text.endswith("steps"), option)
        raise UsageError(
            option + " takes a count (25), a share (10%), all, or a budget of steps (5000steps, "
            f"10%steps), above 0; not {text!r}."
        )

    def of(self, available: int, noun: str, where: str) -> int:
        """Return how many to take. A share is rounded down, to at least 1 if there is any."""
        wanted = int(self.amount * available if self.is_share else self.amount)
        if wanted > available and not self.is_ceiling:
            raise DataError(
                f"{where}: " + self.option + f" asks for {wanted:,} {noun}, but there are "
                f"{available:,} to choose from. Ask for fewer, or for all."
            )
        return min(max(wanted, 1), available)

    def of_episodes(self, lengths: IndexArray, where: str) -> int:
        """Return how many to take from the front of episodes with these lengths.

        A budget of steps takes the first episode, and then stops at the first that does not fit.
        """
        if not self.in_steps:
            return self.of(len(lengths), "episodes", where)
        budget = self.of(int(lengths.sum()), "steps", where)
        return max(1, int(lengths.cumsum().searchsorted(budget, "right")))
