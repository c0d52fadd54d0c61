"""What must be read alike in all the episodes of a source, though one alone cannot tell."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from offlinekit.core import paths
from offlinekit.core.errors import DataError, OfflinekitError, listing
from offlinekit.core.feedback import log
from offlinekit.formats.arrays import placeholders
from offlinekit.formats.arrays.naming import Named
from offlinekit.formats.flat.assembly import FLAT_ROOTS
from offlinekit.formats.flat.options import FlatOptions

_LARGEST_COLUMN_BYTES = 64 << 10


class NotPerStepError(OfflinekitError):
    """The arrays named in `args` fitted the sampled episodes by chance. No episode is at fault."""


@dataclass(frozen=True, eq=False)
class Conventions:
    # Our names -> the source's.
    mapping: Mapping[str, str]
    has_placeholders: bool
    # The arrays that describe a whole episode, and those that would be too large to keep as such.
    constant: frozenset[str]
    large: frozenset[str]
    # The rows of an array and of the observations, where neither varied in the sample.
    unproven: Mapping[str, tuple[int, int]]

    @classmethod
    def of(cls, sample: Sequence[Named], options: FlatOptions, where: str) -> Self:
        mapping = {
            ours: Counter(n.mapping[ours] for n in sample if ours in n.mapping).most_common(1)[0][0]
            for ours in dict.fromkeys(ours for named in sample for ours in named.mapping)
        }
        if sample:
            replace(sample[0], mapping=mapping).report(where, options)
        signs = [placeholders.signs_of(n, np.array([n.steps]), options.map) for n in sample]
        has_placeholders = any(signs) and placeholders.are_present(signs, sample[0], where)

        sound = [named for named in sample if _is_sound(named)]
        constant, large, unproven = set(), set(), {}
        for name in {name for named in sound for name in named.fields if _is_extra(name)}:
            having = [(named.fields[name], named) for named in sound if name in named.fields]
            sizes = {(len(field), named.observed) for field, named in having}
            misfits = sum(len(field) - named.steps not in (0, 1) for field, named in having)
            stays_put = len(sizes) > 1 and len({rows for rows, _ in sizes}) == 1
            if stays_put or 2 * misfits >= len(sound):
                constant.add(name)
            elif len(sizes) == 1:
                unproven[name] = sizes.pop()
            if any(len(field) * field.row_bytes > _LARGEST_COLUMN_BYTES for field, _ in having):
                large.add(name)
        return cls(mapping, has_placeholders, frozenset(constant), frozenset(large), unproven)

    def with_constant(self, names: Sequence[str]) -> Self:
        return replace(self, constant=self.constant | {*names})

    def apply(self, named: Named, given: Mapping[str, str], where: str) -> None:
        """Read an episode as the others are read, or refuse it."""
        for ours, theirs in named.mapping.items():
            if ours != "infos" and theirs.lower() != self.mapping.get(ours, theirs).lower():
                raise DataError(
                    f"{where} would take its {ours} from {theirs}, and other episodes from "
                    f"{self.mapping[ours]}. Name an array that all have: --map {ours}=NAME."
                )
        if _is_sound(named) and (fixed := self._not_following(named)):
            raise NotPerStepError(*fixed)
        if self.has_placeholders:
            signs = placeholders.signs_of(named, lengths := np.array([named.steps]), given)
            if not (signs and signs.starts_with_zeros.all()):
                raise DataError(
                    f"{where} does not start with a placeholder action and reward, as other "
                    f"episodes do. {placeholders.KEEP_ADVICE.format(self.mapping['actions'])}"
                )
            placeholders.drop(named, lengths)
        for name in self.constant & self.large:
            named.fields.pop(name, None)

    def _not_following(self, named: Named) -> list[str]:
        """Return the arrays that keep their size in an episode of another length."""
        return [
            name
            for name, (rows, observed) in self.unproven.items()
            if name not in self.constant
            and named.observed != observed
            and len(named.fields.get(name, ())) == rows
        ]

    def report(self, names: Sequence[str], where: str) -> None:
        if left_out := sorted(self.constant & self.large):
            log.warning(f"{where}: left out {listing(left_out)}: too large, with no row per step.")
        known = (*FLAT_ROOTS, "metadata")
        if moved := [n for n in names if paths.root_of(n) not in known and n not in self.constant]:
            log.info(f"{where}: kept {listing(moved)} under infos.")
        if kept := sorted(self.constant - self.large):
            log.info(f"{where}: kept {listing(kept)} as episode columns, having no row per step.")


def _is_extra(name: str) -> bool:
    return paths.root_of(name) not in set(FLAT_ROOTS) - {"infos"}


def _is_sound(named: Named) -> bool:
    return named.steps > 0 and named.observed - named.steps in (0, 1)
