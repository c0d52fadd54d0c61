"""`mix`: several datasets as one, with labels and weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from offlinekit.core import subsets
from offlinekit.core.combine import combine
from offlinekit.core.dataset import Dataset
from offlinekit.core.dtypes import as_text
from offlinekit.core.errors import DataError, UsageError, counted
from offlinekit.core.feedback import log
from offlinekit.core.options import Options
from offlinekit.core.types import TEXT, Array, IndexArray


@dataclass(frozen=True, kw_only=True)
class Mix(Options):
    """Join plain inputs; or experts and then offline data, marked in the `expert` column."""

    expert_episodes: int | None = None
    offline_episodes: int | None = None
    expert_ratio: float | None = None
    steps: int | None = None
    replace: bool = False
    weight: Sequence[float] = ()
    balance: bool = False
    label: Sequence[str] = ()
    seed: int = 0

    def check(self) -> None:
        self.require_at_least(1, "expert_episodes", "offline_episodes", "steps")
        self.require_at_least(0, "seed")
        self.require_beside("expert_ratio", "steps")
        self.require_beside("steps", "expert_ratio")
        self.require_beside("replace", "expert_ratio")
        if self.expert_ratio is not None and not 0 <= self.expert_ratio <= 1:
            raise UsageError(f"--expert-ratio must lie between 0 and 1, not {self.expert_ratio}.")
        if self.weight and (min(self.weight) < 0 or max(self.weight) == 0):
            raise UsageError("--weight must be at least 0 for each input, and above 0 for one.")

    def check_inputs(self, plain: int, experts: int, offline: int) -> None:
        """Refuse options that do not fit these numbers of inputs."""
        if bool(plain) == bool(experts or offline):
            raise UsageError("Give the inputs either as IN..., or with --expert and --offline.")
        needs = {"--expert": experts, "--offline": offline}
        for option, value, needed in (
            ("--expert-episodes", self.expert_episodes, ["--expert"]),
            ("--offline-episodes", self.offline_episodes, ["--offline"]),
            ("--expert-ratio", self.expert_ratio, list(needs)),
        ):
            if value is not None and not all(needs[each] for each in needed):
                raise UsageError(f"{option} goes with {' and '.join(needed)}.")
        inputs = plain + experts + offline
        for option, values in (("--weight", self.weight), ("--label", self.label)):
            if len(values) not in (0, inputs):
                raise UsageError(
                    f"{option} is given {len(values)} times for {counted(inputs, 'input')}. "
                    "Give one for each, in order, experts first."
                )

    def __call__(
        self, plain: Sequence[Dataset], experts: Sequence[Dataset], offline: Sequence[Dataset]
    ) -> Dataset:
        self.check_inputs(len(plain), len(experts), len(offline))
        parts = [
            *plain,
            *(_first(part, self.expert_episodes, "--expert-episodes") for part in experts),
            *(_first(part, self.offline_episodes, "--offline-episodes") for part in offline),
        ]
        mixture = combine(parts)
        # Per episode, the input it came from.
        inputs = np.repeat(np.arange(len(parts)), [part.episodes for part in parts])
        if self.expert_ratio is not None:
            drawn = self._draw(mixture, inputs < len(experts))
            mixture, inputs = subsets.take_episodes(mixture, drawn), inputs[drawn]

        columns = {} if plain else {"expert": inputs < len(experts)}
        if self.label:
            columns["label"] = np.array([as_text(label) for label in self.label], TEXT)[inputs]
        if self.weight or self.balance or "source_weight" in mixture.columns:
            columns["source_weight"] = self._weights(mixture, inputs, len(parts))
        options = self.given() | ({} if self.expert_ratio is None else {"seed": self.seed})
        entry = mixture.manifest.recording("mix", experts=len(experts) or None, **options).history[
            -1
        ]
        history = ({**entry, "inputs": [list(part.manifest.history) for part in parts]},)
        return replace(
            mixture,
            columns={**mixture.columns, **columns},
            missing={name: flags for name, flags in mixture.missing.items() if name not in columns},
            manifest=replace(mixture.manifest, history=history),
        )

    def _weights(self, mixture: Dataset, inputs: IndexArray, count: int) -> Array:
        """The weight of each step. Weights from an earlier mixture are multiplied in."""
        earlier = mixture.columns.get("source_weight", np.ones(mixture.episodes))
        weights = np.where(mixture.missing.get("source_weight", False), 1.0, earlier)
        if self.balance:
            totals = np.bincount(inputs, weights * mixture.lengths, count)
            weights /= np.where(totals > 0, totals, 1.0)[inputs]
        return weights * np.array(self.weight)[inputs] if self.weight else weights

    def _draw(self, mixture: Dataset, is_expert: Array) -> IndexArray:
        """Draw whole expert episodes up to their share of the steps, then others to the total."""
        rng, total = np.random.default_rng(self.seed), self.steps or 0
        share = round(total * (self.expert_ratio or 0.0))
        experts = self._until(share, np.flatnonzero(is_expert), mixture, "expert", rng)
        expert_steps = int(mixture.lengths[experts].sum())
        others = self._until(
            total - expert_steps, np.flatnonzero(~is_expert), mixture, "offline", rng
        )
        steps = expert_steps + int(mixture.lengths[others].sum())
        log.info(
            f"Drew {steps:,} steps in whole episodes, {expert_steps / steps:.1%} of them expert."
        )
        return np.concatenate([experts, others])

    def _until(
        self, steps: int, pool: IndexArray, mixture: Dataset, kind: str, rng: "np.random.Generator"
    ) -> IndexArray:
        if steps <= 0:
            return pool[:0]
        available = int(mixture.lengths[pool].sum())
        if steps > available and not self.replace:
            raise DataError(
                f"{mixture.name}: the mixture needs {steps:,} {kind} steps, but there are "
                f"{available:,}. Lower --steps, or let episodes repeat with --replace."
            )
        drawn = pool[:0] if self.replace else rng.permutation(pool)
        while mixture.lengths[drawn].sum() < steps:
            drawn = np.append(drawn, rng.choice(pool, steps * len(pool) // available + 1))
        return np.sort(drawn[: mixture.lengths[drawn].cumsum().searchsorted(steps) + 1])


def _first(dataset: Dataset, count: int | None, option: str) -> Dataset:
    if count is None:
        return dataset
    if count > dataset.episodes:
        raise DataError(
            f"{dataset.name}: {option} asks for {counted(count, 'episode')}, but there are "
            f"{dataset.episodes:,}. Ask for fewer, or leave the option out to take all."
        )
    return subsets.take_episodes(dataset, np.arange(count))
