"""An expression as a lazy field, which works it out block by block.

The `Value`s here hold fields in place of arrays. Their `missing` is a bool field, or False.

What the names in an expression stand for in a dataset: a value per episode, or one per step.

`success` and functions such as `total` cover a whole episode, so all its pieces (see
`core.pieces`) get the same value. `return` and `length` are each piece's own.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, UsageError, counted, log, suggestion
from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.dataset import reduce as per_episode
from offlinekit.dataset import timing
from offlinekit.dataset.dataset import Dataset, End, Final
from offlinekit.dataset.pieces import Wholes
from offlinekit.fields import paths, views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.reduce import reduce_episodes
from offlinekit.measure.operands import Value, narrowed
from offlinekit.measure.syntax import ACROSS_EPISODES, EpisodeCall, Expression

Inputs: TypeAlias = Mapping[str, Value]


def lazy_value(expression: Expression, inputs: Inputs, rows: int) -> Value:
    """Return what an expression gives in each of `rows` rows."""
    sample = expression.evaluate(_without_rows(inputs), 0)
    values = _mapped(partial(_values, expression, sample.values.dtype), inputs, rows)
    if sample.names:
        values = views.described(values, names=sample.names)
    may_be_missing = any(value.missing is not False for value in inputs.values())
    missing = _mapped(partial(_missing, expression), inputs, rows) if may_be_missing else False
    return sample._replace(values=values, missing=missing)


def lazy_truth(expression: Expression, inputs: Inputs, rows: int) -> Field:
    """Return whether an expression holds in each of `rows` rows."""
    return _mapped(partial(_truth, expression), inputs, rows)


def with_fields(value: Value, to_field: Callable[[Array], Field]) -> Value:
    """Turn a `Value` of arrays into one of fields."""
    missing = to_field(value.missing) if np.any(value.missing) else False
    return value._replace(values=to_field(value.values), missing=missing)


def _without_rows(inputs: Inputs) -> Inputs:
    return {
        name: value._replace(values=value.values.empty(0), missing=False)
        for name, value in inputs.items()
    }


def _mapped(function: Callable[[Inputs, int], Array], inputs: Inputs, rows: int) -> Field:
    """Return the field whose blocks are `function(the inputs' blocks, their number of rows)`."""
    none_missing = views.Constant((rows,), False, bool)
    # The row numbers give a block its length, even where the expression is a constant.
    fields: list[Field] = [views.RowNumbers(rows)]
    for value in inputs.values():
        fields += [value.values, none_missing if value.missing is False else value.missing]
    return views.Mapped(partial(_on_blocks, function, _without_rows(inputs)), *fields)


def _on_blocks(
    function: Callable[[Inputs, int], Array], templates: Inputs, rows: IndexArray, *blocks: Array
) -> Array:
    pairs = zip(templates.items(), blocks[::2], blocks[1::2], strict=True)
    inputs = {
        name: template._replace(values=values, missing=missing)
        for (name, template), values, missing in pairs
    }
    return function(inputs, len(rows))


def _values(expression: Expression, dtype: np.dtype[Any], inputs: Inputs, rows: int) -> Array:
    values: Array = expression.evaluate(inputs, rows).values
    if values.dtype == dtype:
        return values
    # Whole numbers outgrew int64 in this block, or were divided by zero.
    with np.errstate(invalid="ignore"):
        result = values.astype(dtype)
    if (is_spoiled := result != values).any():
        raise DataError(
            f"{expression.option} {expression.text} gives whole numbers, but also "
            f"{values[is_spoiled][0]}, which {dtype} cannot hold. Multiply it by 1.0 for floats."
        )
    return result


def _missing(expression: Expression, inputs: Inputs, rows: int) -> Array:
    return np.asarray(expression.evaluate(inputs, rows).missing)


def _truth(expression: Expression, inputs: Inputs, rows: int) -> Array:
    return expression.evaluate(inputs, rows, single=True).truth()


_END_CODES = {end.name.lower(): end.value for end in End}
# The variables that are a function of one piece's rewards.
_OF_REWARDS = {
    "return": "total",
    "discounted_return": "discounted",
    "max_reward": "highest",
    "min_reward": "lowest",
}


class Variables:
    """Works out expressions over one dataset. `option` is always the flag to name in messages.

    Args:
        discount: That of `discounted_return`.
        rounds_sums: Whether a sum of float32 values is float32, so that it meets a threshold as
            its terms would. Ranks are better served by all the digits.
    """

    def __init__(self, dataset: Dataset, discount: float = 0.99, *, rounds_sums: bool = True):
        self.dataset, self.discount, self.rounds_sums = dataset, discount, rounds_sums
        # Whether it has said that some figure misses steps that were cut away.
        self.has_warned = False

    def per_episode(self, text: str, option: str, *, single: bool = True) -> Value:
        """Return a value for each episode. With `single`, it must have no columns."""
        return self._per_episode(self.parse(text, option), single=single)

    def _per_episode(self, expression: Expression, *, single: bool) -> Value:
        if names := self._step_inputs(expression):
            raise DataError(
                f"{self.dataset.name}: {expression.option} uses {names[0]}, which has a value per "
                f"step, where one per episode is needed. Reduce it, as in total({names[0]}), "
                f"last({names[0]}) or ever({names[0]} > 0)."
            )
        inputs = self._episode_inputs(expression)
        return expression.evaluate(inputs, self.dataset.episodes, single=single)

    def episodes_where(self, text: str, option: str) -> BoolArray:
        return self.per_episode(text, option).truth()

    def per_step(self, text: str, option: str) -> Field:
        """Return a lazy field. An episode's variables hold for each of its steps.

        Floats that come of constants and flags alone, as in `1.0 - terminals`, are float32.
        """
        result = self._lazy(self.parse(text, option))
        if result.missing is not False and len(rows := views.true_rows(result.missing)):
            raise DataError(
                f"{self.dataset.name}: {option} {text} has no value in episode "
                f"{self.dataset.episode_of(rows[0])}, which lacks a column that it uses. Give "
                "those episodes one with where(), as in where(success >= 0, success, 0)."
            )
        field: Field = result.values
        return (
            views.cast(field, np.float32)
            if result.is_untyped and field.dtype.kind == "f"
            else field
        )

    def steps_where(self, text: str, option: str) -> Field:
        """Return a lazy bool field."""
        return self._truth(self.parse(text, option))

    def final(self, text: str, option: str) -> Final | None:
        """Return an expression's value after each episode, if all the fields in it have one."""
        expression, dataset = self.parse(text, option), self.dataset
        names = self._step_inputs(expression)
        if not names or not all(name in dataset.finals for name in names):
            return None
        inputs = {
            name: with_fields(value, ArrayField)
            for name, value in self._episode_inputs(expression).items()
        }
        for name in names:
            inputs[name] = Value(dataset.finals[name].values, names=dataset[name].description.names)
        return Final(
            lazy_value(expression, inputs, dataset.episodes).values, dataset.has_final(names)
        )

    def parse(self, text: str, option: str) -> Expression:
        """Parse, and refuse a variable that the dataset does not have."""
        expression = Expression.parse(text, option, {*self._of_steps, *self._of_episodes})
        self._require_known(expression)
        return expression

    def _require_known(self, expression: Expression) -> None:
        for name in expression.variables:
            if name not in self._of_steps and name not in self._of_episodes:
                known = [*self._of_episodes, *self._of_steps]
                same_ending = [each for each in known if each.endswith(f"/{name}")]
                hint = f"Did you mean {same_ending[0]}?" if same_ending else suggestion(name, known)
                raise DataError(
                    f"{self.dataset.name}: {expression.option} uses {name}, which it does not "
                    f"have. {hint}"
                )
        for call in expression.calls.values():
            self._require_known(call.argument)

    @cached_property
    def _of_steps(self) -> dict[str, Callable[[], Field]]:
        dataset = self.dataset
        stored = {
            **dataset.fields,
            **({"reward": dataset["rewards"]} if "rewards" in dataset else {}),
            **{f"masks/{name}": mask for name, mask in dataset.step_masks.items()},
        }
        return {
            **{name: partial(stored.__getitem__, name) for name in stored},
            **{
                f"next_{path}": partial(dataset.successors, path)
                for path in dataset.fields
                if f"next_{path}" not in stored
            },
            **{
                f"after_{path}": partial(timing.after_step, dataset, path)
                for path in dataset.paths("infos")
            },
            "step": lambda: per_episode.steps(dataset),
            "last_step": lambda: views.flags_at(dataset.last_rows, dataset.steps),
            "has_next": lambda: views.Mapped(
                np.logical_not,
                views.flags_at(dataset.last_rows[~dataset.has_final()], dataset.steps),
            ),
        }

    @cached_property
    def _of_episodes(self) -> dict[str, Callable[[], Value]]:
        dataset = self.dataset
        known: dict[str, Callable[[], Value]] = {
            **{name: partial(self._of_rewards, name) for name in _OF_REWARDS},
            "length": lambda: Value(per_episode.real_lengths(dataset)),
            "terminated": lambda: Value(per_episode.terminated(dataset)),
            "episode": lambda: Value(np.arange(dataset.episodes)),
            **{f"masks/{name}": partial(Value, m) for name, m in dataset.episode_masks.items()},
            **{name: partial(self._column, name) for name in dataset.columns},
        }
        if timing.success_path(dataset) and (
            "success" not in known or "success" in dataset.missing
        ):
            known["success"] = self._success
        return known

    def _column(self, name: str) -> Value:
        codes = _END_CODES if name == "end" else None
        return Value(self.dataset.columns[name], self.dataset.missing.get(name, False), codes=codes)

    def _of_rewards(self, name: str) -> Value:
        dataset, function = self.dataset, _OF_REWARDS[name]
        rewards, lacking = dataset.rewards, self._wholes.lack_steps
        if lacking.any() and not self.has_warned:
            self.has_warned = True
            discount = f", {self.discount}" if function == "discounted" else ""
            log.warning(
                f"{dataset.name}: {name} is that of each piece of the "
                f"{counted(lacking.sum(), 'episode')} that steps were cut from, not of the whole. "
                f"Use it before the `select` that cut them, or use {function}(reward{discount}), "
                "which covers all the pieces."
            )
        return self._reduced(function, rewards, per_episode.real_lengths(dataset), self.discount)

    def _success(self) -> Value:
        """Whether the infos ever signal success, for the episodes that have no column to say."""
        dataset, wholes = self.dataset, self._wholes
        signal = timing.success_after_step(dataset)
        assert signal is not None
        reached = reduce_episodes(signal, wholes.offsets, np.logical_or, bool)
        lacks_column = dataset.missing.get("success", np.ones(dataset.episodes, bool))
        in_doubt = wholes.lack_steps & ~reached & lacks_column[wholes.first_pieces]
        self._warn_of_cuts(in_doubt, "success")
        stored = dataset.columns.get("success", False)
        return Value(np.where(lacks_column, reached[wholes.of_episode], stored))

    def _step_inputs(self, expression: Expression) -> list[str]:
        """Return the names in an expression that have a value per step."""
        return [
            *(name for name in expression.variables if name in self._of_steps),
            *(name for name, call in expression.calls.items() if call.function == "steps_until"),
        ]

    def _episode_inputs(self, expression: Expression) -> dict[str, Value]:
        """Return the values of all its other names."""
        per_step = self._step_inputs(expression)
        return {
            name: self._called(call)
            if (call := expression.calls.get(name))
            else self._of_episodes[name]()
            for name in (*expression.variables, *expression.calls)
            if name not in per_step
        }

    def _lazy_inputs(self, expression: Expression, *, after_step: bool) -> dict[str, Value]:
        spread = partial(views.per_step, offsets=self.dataset.offsets)
        inputs = {
            name: with_fields(value, spread)
            for name, value in self._episode_inputs(expression).items()
        }
        for name in self._step_inputs(expression):
            if name in expression.calls:
                field = self._steps_until(expression.calls[name].argument)
            elif after_step:
                field = timing.after_step(self.dataset, name)
            else:
                field = self._of_steps[name]()
            inputs[name] = Value(field, names=field.description.names)
        return inputs

    def _lazy(self, expression: Expression, *, after_step: bool = False) -> Value:
        """Return a Value of fields with a row per step, in place of arrays."""
        inputs = self._lazy_inputs(expression, after_step=after_step)
        return lazy_value(expression, inputs, self.dataset.steps)

    def _truth(self, expression: Expression, *, after_step: bool = False) -> Field:
        inputs = self._lazy_inputs(expression, after_step=after_step)
        return lazy_truth(expression, inputs, self.dataset.steps)

    def _steps_until(self, condition: Expression) -> Field:
        hits = np.append(views.true_rows(self._truth(condition)), self.dataset.steps)
        distances = partial(_distances, hits, self.dataset.offsets)
        return views.Mapped(distances, views.RowNumbers(self.dataset.steps))

    def _called(self, call: EpisodeCall) -> Value:
        """Work out a function over each episode, such as `total(infos/costs)`."""
        argument, function = call.argument, call.function
        if function in ACROSS_EPISODES:
            return self._across_episodes(function, argument)
        self._warn_of_cuts(self._wholes.lack_steps, f"{function}()")
        # Infos with a row for the reset have the last step's cost in their final value.
        names = self._step_inputs(argument)
        only_infos = all(name in self.dataset and paths.is_under(name, "infos") for name in names)
        after_step = only_infos and function != "first"
        if function in ("ever", "always"):
            return self._over_wholes(function, self._truth(argument, after_step=after_step))
        steps = self._lazy(argument, after_step=after_step)
        if not steps.values.is_numeric and function not in ("first", "last"):
            raise UsageError(f"{argument.option}: {function}() in {argument.text!r} needs numbers.")
        result = self._over_wholes(function, steps.values, call.discount)
        missing = result.missing
        if steps.missing is not False:
            missing = missing | self._over_wholes("ever", steps.missing).values
        return steps._replace(values=result.values, missing=missing, codes=None)

    def _across_episodes(self, function: str, argument: Expression) -> Value:
        value = self._per_episode(argument, single=function != "count_equal")
        if function == "count_equal":
            _, classes, counts = np.unique(
                classes_of(value), return_inverse=True, return_counts=True
            )
            return Value(counts[classes], value.missing)
        # NaN is the one value that differs from itself.
        known = np.sort(value.values[~value.missing & (value.values == value.values)])
        if len(known) == 0:
            return Value(value.values, np.ones(self.dataset.episodes, bool))
        extreme = known[:1] if function == "overall_min" else known[-1:]
        return Value(extreme.repeat(self.dataset.episodes), is_untyped=value.is_untyped)

    def _over_wholes(self, function: str, field: Field, discount: float = 1.0) -> Value:
        """Reduce a field over each whole episode, and give every piece of it the result."""
        wholes = self._wholes
        lengths = wholes.totals(per_episode.real_lengths(self.dataset))
        result = self._reduced(function, field, lengths, discount)
        return Value(result.values[wholes.of_episode], result.missing[wholes.of_episode])

    def _reduced(self, function: str, field: Field, lengths: IndexArray, discount: float) -> Value:
        """Reduce a field over runs of real steps that have these lengths."""
        real, offsets = per_episode.real_rows(self.dataset, field), views.offsets_of(lengths)
        values = _reduced(function, real, offsets, discount)
        if self.rounds_sums and field.dtype == np.float32:
            with np.errstate(over="ignore"):
                values = values.astype(np.float32)
        # A self-loop by itself has no steps, and so sums of 0 but no other figures.
        return Value(values, (lengths == 0) & (function not in ("total", "discounted")))

    @cached_property
    def _wholes(self) -> Wholes:
        return Wholes(self.dataset)

    def _warn_of_cuts(self, lacking: BoolArray, figure: str) -> None:
        if not self.has_warned:
            self._wholes.warn_of(lacking, figure)
            self.has_warned = bool(lacking.any())


def classes_of(key: Value) -> IndexArray:
    """Number the distinct values of an expression. Each missing one is a class of its own."""
    classes = np.zeros(len(key.values), np.int64)
    for column in key.values.reshape(len(classes), -1).T:
        distinct, numbers = np.unique(column, return_inverse=True)
        classes = np.unique(classes * len(distinct) + numbers, return_inverse=True)[1]
    return np.where(key.missing, -1 - np.arange(len(classes)), classes)


def _distances(hits: IndexArray, offsets: IndexArray, rows: IndexArray) -> Array:
    """Return how far each row is from the next later hit in its episode, or infinity."""
    following = hits[hits.searchsorted(rows, "right")]
    stops = offsets[offsets.searchsorted(rows, "right")]
    return np.where(following < stops, following - rows, np.inf).astype(np.float32)


def _reduced(function: str, field: Field, offsets: IndexArray, discount: float) -> Array:
    """Apply one of the expressions' functions over an episode, such as `total` or `last`."""
    reduce = partial(reduce_episodes, field, offsets)
    lengths = np.diff(offsets)
    match function:
        case "first" | "last":
            rows = offsets[:-1] if function == "first" else offsets[1:] - 1
            values = np.zeros((len(rows), *field.row_shape), field.dtype)
            values[lengths > 0] = field.take(rows[lengths > 0])
            return values
        case "lowest" | "always":
            return reduce(np.minimum, field.dtype)
        case "highest" | "ever":
            return reduce(np.maximum, field.dtype)
        case "discounted":
            terms = views.Mapped(
                partial(_discounted, discount), field, per_episode.positions_in(offsets)
            )
            return reduce_episodes(terms, offsets, np.add)
        case "average":
            return np.asarray((reduce(np.add).T / lengths.clip(min=1)).T)
    totals = reduce(np.add)
    if field.dtype.kind == "f":
        return totals
    # float64 holds whole numbers exactly only up to 2 ** 53.
    is_exact = np.abs(totals).max() < 2**53
    return totals.astype(np.int64) if is_exact else narrowed(reduce(np.add, object))


def _discounted(discount: float, values: Array, steps: IndexArray) -> Array:
    factors = np.power(discount, steps)
    with np.errstate(invalid="ignore"):
        return np.asarray(values * factors.reshape(-1, *(1,) * (values.ndim - 1)))
