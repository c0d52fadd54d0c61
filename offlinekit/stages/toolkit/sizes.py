"""How many episodes to take: `25`, `10%`, `0.1`, `5000steps` or `10%steps`."""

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
    in_steps: bool
    option: str

    @classmethod
    def parse(cls, size: str | float, option: str) -> "Size":
        text = text_of(size, option)
        number = text.strip().lower().removesuffix("steps").strip().replace("_", "")
        amount, in_steps = parse_fraction(number), text.strip().lower().endswith("steps")
        is_share = amount is not None and (number.endswith("%") or "." in number or amount < 1)
        if not amount or (is_share and amount > 1) or (not is_share and amount.denominator > 1):
            raise UsageError(
                f"{option} takes a count (25), a share (10%) or a budget of steps (5000steps, "
                f"10%steps), above 0; not {text!r}."
            )
        return cls(amount, is_share, in_steps, option)

    def count(self, lengths: IndexArray, where: str) -> int:
        """Return how many to take from the front of episodes with these lengths: at least 1.

        A share is rounded down. A budget stops at the first episode that does not fit.
        """
        available = int(lengths.sum()) if self.in_steps else len(lengths)
        wanted = int(self.amount * available if self.is_share else self.amount)
        if wanted > available:
            raise DataError(
                f"{where}: {self.option} asks for {wanted:,} "
                f"{'steps' if self.in_steps else 'episodes'}, but there are {available:,} to "
                "choose from. Ask for fewer."
            )
        return max(
            1, int(lengths.cumsum().searchsorted(wanted, "right")) if self.in_steps else wanted
        )
