"""What the names in an expression stand for in a dataset: a value per episode, or one per step.

`return`, `success` and functions such as `total` cover a whole episode, so all its pieces (see
`dataset.pieces`) get the same value. `length` and `step` are each piece's own.

A value per step is lazy: its `Value` holds fields in place of arrays, and is worked out block by
block. Its `missing` is a bool field, or False.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, Setting, UsageError, suggestion
from offlinekit.base.types import TEXT, Array, BoolArray, IndexArray
from offlinekit.dataset import reduce as per_episode
from offlinekit.dataset import timing
from offlinekit.dataset.dataset import Dataset, End, Final
from offlinekit.dataset.pieces import Wholes
from offlinekit.fields import paths, views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.reduce import reduce_episodes
from offlinekit.measure.columns import broadcastable, figures_of
from offlinekit.measure.operands import Value, narrowed
from offlinekit.measure.resets import row_hashes, scrambled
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
    inputs = {}
    for name, values, missing in zip(templates, blocks[::2], blocks[1::2], strict=True):
        inputs[name] = templates[name]._replace(values=values, missing=missing)
    return function(inputs, len(rows))


def _values(expression: Expression, dtype: np.dtype[Any], inputs: Inputs, rows: int) -> Array:
    values: Array = expression.evaluate(inputs, rows).values
    if values.dtype == dtype:
        return values
    # Whole numbers outgrew int64 in this block, or were divided by zero.
    with np.errstate(invalid="ignore"):
        result = values.astype(dtype)
    spoiled = values[result != values]
    if len(spoiled):
        raise DataError(
            expression.option + f" {expression.text} gives whole numbers, but also {spoiled[0]}, "
            f"which {dtype} cannot hold. Multiply it by 1.0 for floats."
        )
    return result


def _missing(expression: Expression, inputs: Inputs, rows: int) -> Array:
    return np.asarray(expression.evaluate(inputs, rows).missing)


def _truth(expression: Expression, inputs: Inputs, rows: int) -> Array:
    return expression.evaluate(inputs, rows, single=True).truth()


_END_CODES = {end.name.lower(): end.value for end in End}
# The variables that are a function of the rewards.
OF_REWARDS = {
    "return": "total",
    "discounted_return": "discounted",
    "max_reward": "highest",
    "min_reward": "lowest",
}


class Variables:
    """Works out expressions over one dataset. `option` is the `Setting` to name in messages.

    Args:
        discount: That of `discounted_return`.
        rounds_sums: Whether a sum of float32 values is float32, so that it meets a threshold as
            its terms would. Ranks are better served by all the digits.
        seed: What decides the random draws, such as a user's seed and the field that is made.
            Without one they are refused.
    """

    def __init__(
        self,
        dataset: Dataset,
        discount: float = 0.99,
        *,
        rounds_sums: bool = True,
        seed: object = None,
    ):
        self.dataset, self.discount, self.rounds_sums = dataset, discount, rounds_sums
        self.seed = seed
        self._has_noted_cuts = False

    def per_episode(self, text: str, option: str, *, single: bool = True) -> Value:
        """Return a value for each episode. With `single`, it must have no columns."""
        return self._per_episode(self.parse(text, option), single=single)

    def _per_episode(self, expression: Expression, *, single: bool) -> Value:
        names = self._step_inputs(expression)
        if names:
            raise DataError(
                "{name}: {option} uses {x}, which has a value per step, where one per episode is "
                "needed. Reduce it, as in total({x}), last({x}) or ever({x} > 0).",
                name=self.dataset.name,
                option=expression.option,
                x=names[0],
            )
        inputs = self._episode_inputs(expression)
        for name in expression.draws:
            keys = self._keys(name, "episodes", self.dataset.episodes)
            inputs[name] = Value(keys[:])
        return expression.evaluate(inputs, self.dataset.episodes, single=single)

    def episodes_where(self, text: str, option: str) -> BoolArray:
        return self.per_episode(text, option).truth()

    def per_step(self, text: str, option: str, *, of_outcome: bool = False) -> Field:
        """Return a lazy field. An episode's variables hold for each of its steps.

        Floats that come of constants and flags alone, as in `1.0 - terminals`, are float32.

        Args:
            of_outcome: Whether it tells what each step led to, as a reward or a flag does. It then
                reads infos from after the step: see `_read_after_step`.
        """
        result = self._lazy(self.parse(text, option), of_outcome=of_outcome)
        lacking = (
            np.empty(0, np.int64) if result.missing is False else views.true_rows(result.missing)
        )
        if len(lacking):
            raise DataError(
                "{name}: {option} {text} has no value in episode {episode}, which lacks a column "
                "that it uses. Give those episodes one with where(), as in "
                "where(success >= 0, success, 0).",
                name=self.dataset.name,
                option=option,
                text=text,
                episode=self.dataset.episode_of(lacking[0]),
            )
        field: Field = result.values
        if result.is_untyped and field.dtype.kind == "f":
            return views.cast(field, np.float32)
        return field

    def steps_where(self, text: str, option: str, *, of_outcome: bool = False) -> Field:
        """As `per_step`, for a condition. It is false where a value is missing."""
        return self._truth(self.parse(text, option), of_outcome=of_outcome)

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
        for name in expression.draws:
            inputs[name] = Value(self._keys(name, "final values", dataset.episodes))
        values = lazy_value(expression, inputs, dataset.episodes).values
        return Final(values, dataset.has_final(names))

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
                    "{where}: {option} uses {name}, which it does not have. {hint}",
                    where=self.dataset.name,
                    option=expression.option,
                    name=name,
                    hint=hint,
                )
        for call in expression.calls.values():
            self._require_known(call.argument)

    @cached_property
    def _of_steps(self) -> dict[str, Callable[[], Field]]:
        dataset = self.dataset
        stored = dict(dataset.fields)
        if "rewards" in dataset:
            stored["reward"] = dataset["rewards"]
        for name, mask in dataset.step_masks.items():
            stored[f"masks/{name}"] = mask
        known: dict[str, Callable[[], Field]] = {
            name: partial(stored.__getitem__, name) for name in stored
        }
        for path in dataset.fields:
            known.setdefault(f"next_{path}", partial(self._successors, path))
        for path in dataset.paths("infos"):
            known[f"after_{path}"] = partial(timing.after_step, dataset, path)
            if path in dataset.finals:
                known[f"before_{path}"] = known[path]
        known["step"] = lambda: per_episode.steps(dataset)
        known["last_step"] = lambda: views.flags_at(dataset.last_rows, dataset.steps)
        known["has_next"] = self._has_next
        return known

    def _successors(self, path: str) -> Field:
        if path not in self.dataset.finals:
            self.dataset.require_episodes(f"next_{path}")
        return self.dataset.successors(path)

    def _has_next(self) -> Field:
        unknown = self.dataset.last_rows[~self.dataset.has_final()]
        return views.Mapped(np.logical_not, views.flags_at(unknown, self.dataset.steps))

    @cached_property
    def _of_episodes(self) -> dict[str, Callable[[], Value]]:
        dataset = self.dataset
        known: dict[str, Callable[[], Value]] = {
            name: partial(self._of_rewards, name) for name in OF_REWARDS
        }
        known["length"] = lambda: Value(per_episode.real_lengths(dataset))
        known["terminated"] = lambda: Value(per_episode.terminated(dataset))
        known["episode"] = lambda: Value(np.arange(dataset.episodes))
        for name, mask in dataset.episode_masks.items():
            known[f"masks/{name}"] = partial(Value, mask)
        for name in dataset.columns:
            known[name] = partial(self._column, name)
        lacks_success = "success" not in known or "success" in dataset.missing
        if lacks_success and timing.success_path(dataset):
            known["success"] = self._success
        known.setdefault("failed", self._failed)
        return known

    def _column(self, name: str) -> Value:
        codes = _END_CODES if name == "end" else None
        return Value(self.dataset.columns[name], self.dataset.missing.get(name, False), codes=codes)

    def _of_rewards(self, name: str) -> Value:
        self.dataset.require_episodes(f"The variable {name}")
        result = self._over_wholes(OF_REWARDS[name], self.dataset.rewards, self.discount)
        self._note_cuts(self._wholes.lack_steps, name)
        return result._replace(missing=result.missing | ~per_episode.has_rewards(self.dataset))

    def _success(self) -> Value:
        """Whether the infos ever signal success, for the episodes that have no column to say."""
        dataset, wholes = self.dataset, self._wholes
        signal = timing.success_after_step(dataset)
        assert signal is not None
        reached = reduce_episodes(signal, wholes.offsets, np.logical_or, bool)
        lacks_column = dataset.missing.get("success", np.ones(dataset.episodes, bool))
        in_doubt = wholes.lack_steps & ~reached & lacks_column[wholes.first_pieces]
        self._note_cuts(in_doubt, "success")
        stored = dataset.columns.get("success", False)
        return Value(np.where(lacks_column, reached[wholes.of_episode], stored))

    def _failed(self) -> Value:
        """Unlike `not success`, this is false where nothing says how an episode went."""
        if "success" not in self._of_episodes:
            return Value(np.zeros(self.dataset.episodes, bool))
        success = self._of_episodes["success"]()
        return Value(~success.truth() & np.logical_not(success.missing))

    def _step_inputs(self, expression: Expression) -> list[str]:
        """Return the names in an expression that have a value per step."""
        names = [name for name in expression.variables if name in self._of_steps]
        calls = [name for name, call in expression.calls.items() if call.function == "steps_until"]
        return names + calls

    def _episode_inputs(self, expression: Expression) -> dict[str, Value]:
        """Return the values of all its other names."""
        per_step = self._step_inputs(expression)
        inputs = {}
        for name in expression.variables:
            if name not in per_step:
                inputs[name] = self._of_episodes[name]()
        for name, call in expression.calls.items():
            if name not in per_step:
                inputs[name] = self._called(call)
        return inputs

    def _lazy_inputs(self, expression: Expression, *, of_outcome: bool) -> dict[str, Value]:
        spread = partial(views.per_step, offsets=self.dataset.offsets)
        inputs = {
            name: with_fields(value, spread)
            for name, value in self._episode_inputs(expression).items()
        }
        for name in self._step_inputs(expression):
            if name in expression.calls:
                field = self._steps_until(expression.calls[name].argument)
            elif of_outcome and self._read_after_step(name, expression.variables):
                field = timing.after_step(self.dataset, name)
            else:
                field = self._of_steps[name]()
            inputs[name] = Value(field, names=field.description.names)
        for name in expression.draws:
            inputs[name] = Value(self._keys(name, "steps", self.dataset.steps))
        return inputs

    def _keys(self, draw: str, of: str, rows: int) -> Field:
        """Return a key for each row. It depends on nothing but the seed, the draw and the row."""
        if self.seed is None:
            raise UsageError(
                "normal() and uniform() are for {compute}. Make a field of them there, or choose "
                "at random with {sample}.",
                compute=Setting("compute", stage="derive"),
                sample=Setting("sample_steps", stage="select"),
            )
        salt = row_hashes(np.array([repr((self.seed, draw, of))], TEXT))
        return views.Mapped(partial(_salted, salt), views.RowNumbers(rows))

    def _read_after_step(self, name: str, beside: Collection[str]) -> bool:
        """Whether a name stands for what its step led to, in a reward, a flag or a total.

        An info with T+1 rows starts with the reset's, so the cost of step t is in row t + 1.
        """
        if not paths.is_under(name, "infos") or name not in self.dataset.finals:
            return False
        # In `infos/distance - next_infos/distance`, the first is from before the step.
        if f"next_{name}" in beside or f"after_{name}" in beside:
            return False
        # In `norm(observations - infos/goal)`, the two are of the same moment.
        is_vector = self.dataset[name].row_shape not in ((), (1,))
        return not (is_vector and paths.under(beside, "observations"))

    def _lazy(self, expression: Expression, *, of_outcome: bool = False) -> Value:
        inputs = self._lazy_inputs(expression, of_outcome=of_outcome)
        return lazy_value(expression, inputs, self.dataset.steps)

    def _truth(self, expression: Expression, *, of_outcome: bool = False) -> Field:
        inputs = self._lazy_inputs(expression, of_outcome=of_outcome)
        return lazy_truth(expression, inputs, self.dataset.steps)

    def _steps_until(self, condition: Expression) -> Field:
        self.dataset.require_episodes("steps_until()")
        hits = np.append(views.true_rows(self._truth(condition)), self.dataset.steps)
        distances = partial(_distances, hits, self.dataset.offsets)
        return views.Mapped(distances, views.RowNumbers(self.dataset.steps))

    def _called(self, call: EpisodeCall) -> Value:
        """Work out a function over each episode, such as `total(infos/costs)`."""
        argument, function = call.argument, call.function
        if function == "overall_std":
            return self._overall_std(argument)
        if function in ACROSS_EPISODES:
            return self._across_episodes(function, argument)
        if function not in ("first", "last"):
            self.dataset.require_episodes(f"{function}()")
        self._note_cuts(self._wholes.lack_steps, f"{function}()")
        if function in ("ever", "always"):
            return self._over_wholes(function, self._truth(argument, of_outcome=True))
        steps = self._lazy(argument, of_outcome=function != "first")
        if not steps.values.is_numeric and function not in ("first", "last"):
            raise UsageError(
                argument.option + f": {function}() in {argument.text!r} needs numbers."
            )
        result = self._over_wholes(function, steps.values, call.discount)
        missing = result.missing
        if steps.missing is not False:
            missing = missing | self._over_wholes("ever", steps.missing).values
        return steps._replace(values=result.values, missing=missing, codes=None)

    def _across_episodes(self, function: str, argument: Expression) -> Value:
        value = self._per_episode(argument, single=function != "count_equal")
        counts = per_episode.counts_in_figures(self.dataset)
        if function == "count_equal":
            classes = np.unique(classes_of(value), return_inverse=True)[1]
            return Value(
                np.bincount(classes[counts], minlength=len(classes))[classes], value.missing
            )
        # NaN is the one value that differs from itself.
        known = np.sort(value.values[counts & ~value.missing & (value.values == value.values)])
        if len(known) == 0:
            return Value(value.values, np.ones(self.dataset.episodes, bool))
        extreme = known[:1] if function == "overall_min" else known[-1:]
        return Value(extreme.repeat(self.dataset.episodes), is_untyped=value.is_untyped)

    def _overall_std(self, argument: Expression) -> Value:
        """Return the std of each column over the training side's steps, as every episode's."""
        dataset, steps = self.dataset, self._lazy(argument)
        if not steps.values.is_numeric:
            raise UsageError(
                argument.option + f": overall_std() in {argument.text!r} needs numbers."
            )
        counts = per_episode.counts_in_figures(dataset)
        runs = views.Runs(dataset.first_rows[counts], per_episode.real_lengths(dataset)[counts])
        real = None
        if steps.missing is not False:
            real = views.take(views.Mapped(np.logical_not, steps.missing), runs)
        field = views.take(steps.values, runs)
        std = broadcastable(figures_of(field, quantiles=False, real=real)["std"], field)
        std = std.astype(np.result_type(field.dtype, np.float32))
        return Value(np.broadcast_to(std, (dataset.episodes, *field.row_shape)), names=steps.names)

    def _over_wholes(self, function: str, field: Field, discount: float = 1.0) -> Value:
        """Reduce a field over each whole episode, and give every piece of it the result."""
        wholes = self._wholes
        lengths = wholes.totals(per_episode.real_lengths(self.dataset))
        real, offsets = per_episode.real_rows(self.dataset, field), views.offsets_of(lengths)
        values = _reduced(function, real, offsets, discount)
        if self.rounds_sums and field.dtype == np.float32:
            with np.errstate(over="ignore"):
                values = values.astype(np.float32)
        # A self-loop by itself has no steps, and so sums of 0 but no other figures.
        missing = (lengths == 0) & (function not in ("total", "discounted"))
        return Value(values[wholes.of_episode], missing[wholes.of_episode])

    @cached_property
    def _wholes(self) -> Wholes:
        return Wholes(self.dataset)

    def _note_cuts(self, lacking: BoolArray, figure: str) -> None:
        if not self._has_noted_cuts:
            self._wholes.note_cuts(lacking, figure)
            self._has_noted_cuts = bool(lacking.any())


def _salted(salt: Array, rows: IndexArray) -> Array:
    return scrambled(scrambled(rows.astype(np.uint64)) ^ salt)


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
            steps = per_episode.positions_in(offsets)
            terms = views.Mapped(partial(_discounted, discount), field, steps)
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
