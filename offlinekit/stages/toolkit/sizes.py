"""How much to take: `25`, `10%`, `0.1`, `all`, `5000steps` or `10%steps`."""

import re
from dataclasses import dataclass
from fractions import Fraction

from offlinekit.core.errors import DataError, UsageError
from offlinekit.core.parameters import text_of
from offlinekit.core.types import IndexArray


def parse_fraction(text: str) -> Fraction | None:
    """Parse `0.1` or `10%` exactly, so that 29% of 100 is 29 and not 28."""
    if not (match := re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e-?\d{1,2})?)\s*(%?)", text.strip())):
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
        if amount := parse_fraction(number):
            is_share = number.endswith("%") or "." in number or amount < 1
            if amount <= 1 if is_share else amount.denominator == 1:
                return cls(amount, is_share, text.endswith("steps"), option)
        raise UsageError(
            f"{option} takes a count (25), a share (10%), all, or a budget of steps (5000steps, "
            f"10%steps), above 0; not {text!r}."
        )

    def of(self, available: int, noun: str, where: str) -> int:
        """Return how many to take. A share is rounded down, to at least 1 if there is any."""
        wanted = int(self.amount * available if self.is_share else self.amount)
        if wanted > available and not self.is_ceiling:
            raise DataError(
                f"{where}: {self.option} asks for {wanted:,} {noun}, but there are {available:,} "
                f"to choose from. Ask for fewer, or for all."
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
