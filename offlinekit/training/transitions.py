"""Steps with what follows them, one step on or several."""

from typing import Annotated, Unpack

import numpy as np

from offlinekit.base.messages import DataError, counted, log
from offlinekit.base.options import Option, with_options_of
from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import paths, views
from offlinekit.training.batches import Batch
from offlinekit.training.items import ItemIndex, Items, Target
from offlinekit.training.reader import RowReader
from offlinekit.training.selection import Selection, SelectionOptions, Sources

_DEFAULT_DISCOUNT = 0.99
# These describe what a step leads to, so a transition of several steps has those of its last.
_OF_LAST_STEP = (*paths.FLAGS, "next_actions")


class TransitionOptions(SelectionOptions, total=False):
    """The options of `Transitions`, for type checkers."""

    n_step: int | None
    discount: float | None
    action_chunks: bool
    frame_stack: int


@with_options_of(Selection)
class Transitions(Items):
    """Every step that can be bootstrapped from: it is terminal, or its successor is known.

    A terminal step with no known successor repeats its observation, and `has_next` is false.

    With `n_step` or `discount`, the transition at step t covers k steps: `n_step` of them, or fewer
    if a terminal or the episode's end comes first. Its target is then
    `rewards + discounts * value(next_observations)`, where

        rewards           = r[t] + discount * r[t+1] + ... + discount**(k-1) * r[t+k-1]
        next_observations = the observation after step t+k-1
        discounts         = discount**k, or 0 if step t+k-1 is terminal

    Args:
        source: A path, a dataset id, a `Dataset`, or a list of them.
        n_step: The most steps that a transition covers. Default: 1.
        discount: The discount per step. Default: 0.99.
        action_chunks: Give the `actions` of all the steps, as (n_step, A), and `valid`, (n_step,),
            which is false past the steps that it covers. There the last action is repeated.
        frame_stack: Join each observation to those before it, oldest first: images on their
            channels, all else on the last axis. An episode's first observation is repeated.
    """

    def __init__(
        self,
        source: Sources,
        *,
        n_step: Annotated[int | None, Option(least=1)] = None,
        discount: Annotated[float | None, Option(least=0, most=1)] = None,
        action_chunks: Annotated[bool, Option(needs=("n_step",))] = False,
        frame_stack: Annotated[int, Option(least=1)] = 1,
        **options: Unpack[SelectionOptions],
    ) -> None:
        self._n_step, self._action_chunks = n_step or 1, action_chunks
        self._is_discounted = n_step is not None or discount is not None
        rate = _DEFAULT_DISCOUNT if discount is None else discount
        self.is_plain = self._n_step == 1 and frame_stack == 1 and not action_chunks
        self.discount = rate if self._is_discounted else None
        self._powers = rate ** np.arange(self._n_step + 1)

        selection = Selection(**options)
        super().__init__(selection, selection.apply(source))
        self._index_steps()
        self._prepare()
        if self._n_step > 1 or frame_stack > 1:
            self.require_episodes("`n_step`" if self._n_step > 1 else "`frame_stack`")
        self.reader = RowReader(self.dataset, self.selection, finals=True, frame_stack=frame_stack)
        # Terminals before an episode's last step, as antmaze has, also end the sum.
        self._inner_terminals = np.empty(0, np.int64)
        if self._n_step > 1:
            terminals = views.true_rows(self.dataset["terminals"])
            self._inner_terminals = np.setdiff1d(terminals, self.stops - 1)

    def _index_steps(self) -> None:
        dataset = self.dataset
        is_terminal = dataset["terminals"].take(dataset.last_rows)
        skipped = ~(dataset.has_final() | self.loops | is_terminal)
        self.stops = dataset.offsets[1:] - skipped
        if not self.selection.self_loops:
            self.stops -= self.loops
        self.index = ItemIndex(dataset, dataset.first_rows, self.stops, self.selected.step_mask)
        if len(self) == 0:
            rule = self.selection.step_rule
            steps = f"no step that {rule} leaves" if rule else "no step"
            raise DataError(
                f"{dataset.name}: {steps} is terminal or has a known next observation. Check the "
                "episode boundaries and masks with `info`."
            )
        if skipped.any():
            log.info(f"Skipping {counted(skipped.sum(), 'last row')} with no known successor.")

    def fetch(self, rows: IndexArray, episodes: IndexArray, target: Target | None = None) -> Batch:
        reader, last_rows = self.reader, self._last_rows(rows, episodes, target)
        arrays = reader.observe_before_and_after(rows, last_rows, episodes)
        for path in reader.actions:
            arrays[path] = reader.take(path, rows)
        for path in reader.others:
            is_of_last = paths.root_of(path) in _OF_LAST_STEP
            arrays[path] = reader.take(path, last_rows if is_of_last else rows)
        if self._is_discounted or target:
            arrays |= self._over_steps(rows, last_rows, target)
        return reader.as_batch(arrays) | self._of_episodes(rows, episodes)

    def _last_rows(
        self, rows: IndexArray, episodes: IndexArray, target: Target | None
    ) -> IndexArray:
        """Return the last step that each transition covers. A goal ends it as a terminal does."""
        if self._n_step == 1:
            return rows
        last: IndexArray = np.minimum(rows + self._n_step, self.stops[episodes]) - 1
        if len(self._inner_terminals):
            following = self._inner_terminals.searchsorted(rows)
            last = _stopped_at(self._inner_terminals.take(following, mode="clip"), rows, last)
        return _stopped_at(target.rows, rows, last) if target else last

    def _over_steps(
        self, rows: IndexArray, last_rows: IndexArray, target: Target | None
    ) -> dict[str, Array]:
        """Return the arrays that depend on all the steps from `rows` to `last_rows`."""
        reader, arrays = self.reader, {}
        wanted = rows[..., None] + np.arange(self._n_step)
        steps = np.minimum(wanted, last_rows[..., None])
        valid = steps == wanted
        if self._action_chunks:
            arrays = {path: reader.take(path, steps) for path in reader.actions} | {"valid": valid}
        if target:
            reached = target.rewards_and_masks(steps)
            arrays["rewards"] = self._summed(reached["rewards"], valid, np.float32)
            arrays["masks"] = reached["masks"][..., -1]
        elif "rewards" in reader.others:
            rewards = reader.take("rewards", steps)
            dtype = np.float64 if rewards.dtype == np.float64 else np.float32
            arrays["rewards"] = self._summed(rewards, valid, dtype)
        if self._is_discounted:
            goes_on = ~reader.take("terminals", last_rows) * arrays.get("masks", 1.0)
            arrays["discounts"] = (self._powers[last_rows - rows + 1] * goes_on).astype(np.float32)
        return arrays

    def _summed(self, rewards: Array, valid: Array, dtype: type[np.floating]) -> Array:
        return np.asarray(np.where(valid, rewards, 0) @ self._powers[:-1], dtype)


def _stopped_at(stops: IndexArray, rows: IndexArray, last_rows: IndexArray) -> IndexArray:
    """Return `stops` where they lie from `rows` to `last_rows`, and `last_rows` elsewhere."""
    return np.where((rows <= stops) & (stops < last_rows), stops, last_rows)
