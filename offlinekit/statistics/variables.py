"""The variables that expressions can use: one value per episode, or one per step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from offlinekit.core import views
from offlinekit.core.dataset import Dataset
from offlinekit.core.expressions import Expression, Value
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, BoolArray
from offlinekit.statistics import per_episode

_SUCCESS_FIELDS = ("infos/success", "infos/is_success")


@dataclass(frozen=True)
class Variables:
    dataset: Dataset
    discount: float = 0.99

    def per_episode(self, text: str, option: str) -> Value:
        known = self._of_episodes()
        expression = Expression.over(text, option, known, self.dataset.name)
        values = {name: known[name]() for name in expression.variables.values()}
        return expression.evaluate(values, self.dataset.episodes)

    def episodes_where(self, text: str, option: str) -> BoolArray:
        return self.per_episode(text, option).truth()

    def steps_where(self, text: str, option: str) -> Field:
        """Return a lazy bool field. An episode's variables hold for each of its steps."""
        of_steps, of_episodes = self._of_steps(), self._of_episodes()
        expression = Expression.over(text, option, [*of_steps, *of_episodes], self.dataset.name)
        names, fields = list(expression.variables.values()), []
        for name in names:
            if name in of_steps:
                fields += [of_steps[name], views.Constant((self.dataset.steps,), False, bool)]
            else:
                values, missing = of_episodes[name]()
                both = (values, np.broadcast_to(missing, len(values)))
                fields += [views.per_step(each, self.dataset.offsets) for each in both]
        rows = views.RowNumbers(self.dataset.steps)
        return views.Mapped(partial(_test, expression, names), rows, *fields)

    def _of_steps(self) -> dict[str, Field]:
        dataset = self.dataset
        masks = {f"masks/{name}": mask for name, mask in dataset.step_masks.items()}
        rewards = {"reward": dataset["rewards"]} if "rewards" in dataset else {}
        following = {f"next_{path}": dataset.successors(path) for path in dataset.finals}
        return {
            **following,
            **dataset.fields,
            **rewards,
            **masks,
            "step": per_episode.steps(dataset),
        }

    def _of_episodes(self) -> dict[str, Callable[[], Value]]:
        dataset = self.dataset
        computed: dict[str, Callable[[], Array]] = {
            "return": lambda: per_episode.returns(dataset),
            "discounted_return": lambda: per_episode.discounted_returns(dataset, self.discount),
            "max_reward": lambda: self._of_rewards(np.maximum, -np.inf),
            "min_reward": lambda: self._of_rewards(np.minimum, np.inf),
            "length": lambda: per_episode.real_lengths(dataset),
            "terminated": lambda: per_episode.terminated(dataset),
            "episode": lambda: np.arange(dataset.episodes),
        }
        if (signal := success_after_step(dataset)) is not None:
            computed["success"] = lambda: per_episode.any_step(signal, dataset)
        stored = {f"masks/{name}": Value(mask) for name, mask in dataset.episode_masks.items()}
        for name, column in dataset.columns.items():
            stored[name] = Value(column, dataset.missing.get(name, False))
        if "success" in computed and "success" in dataset.missing:
            own, signalled = stored.pop("success"), computed["success"]
            computed["success"] = lambda: np.where(own.missing, signalled(), own.values)
        return {
            **{name: partial(_computed, compute) for name, compute in computed.items()},
            **{name: partial(Value, *value) for name, value in stored.items()},
        }

    def _of_rewards(self, operation: np.ufunc, start: float) -> Array:
        return per_episode.reduce_episodes(
            *per_episode.real_rewards(self.dataset), operation, start
        )


def _computed(compute: Callable[[], Array]) -> Value:
    return Value(compute())


def _test(expression: Expression, names: list[str], rows: Array, *blocks: Array) -> BoolArray:
    values = dict(zip(names, map(Value, blocks[::2], blocks[1::2]), strict=True))
    return expression.evaluate(values, len(rows)).truth()


def success_after_step(dataset: Dataset) -> Field | None:
    """Return whether each step reached success, if the infos say."""
    for path in _SUCCESS_FIELDS:
        if (
            path in dataset
            and dataset[path].row_shape in ((), (1,))
            and dataset[path].kind != "text"
        ):
            # Infos with T+1 rows describe the state before each step.
            signal = dataset.successors(path) if path in dataset.finals else dataset[path]
            return views.cast(views.reshape_rows(signal, ()), bool)
    return None
