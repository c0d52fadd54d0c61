"""Fields that a rule derives from another field.

The rule is in the derived field's `Origin`, so it is run again when that other field changes.

    rule       setting      gives
    to-go      discount     the sum of the field from each step to its episode's end
    return     temperature  weights that favour episodes of a high return
    advantage  temperature  the same, of the part of the return that the start does not explain

`next_actions` needs no rule, as its name says what it is.
"""

import numpy as np

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import BoolArray, FloatArray
from offlinekit.dataset import timing
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.pieces import Wholes
from offlinekit.edits.edit import side_by_side
from offlinekit.fields import views
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import Meaning, Origin
from offlinekit.fields.sums import ReturnsToGo

TO_GO = "to-go"
TEMPERATURE = 0.1


def to_go_path(path: str) -> str:
    """Return the field that holds the sums to go of the field `path`."""
    return "returns_to_go" if path == "rewards" else f"{path}_to_go"


def derived(dataset: Dataset, origin: Origin) -> Field:
    """Run a rule, on whole episodes. The result has `origin` in its meaning."""
    dataset.require_episodes("A sum to go" if origin.rule == TO_GO else "A weight by return")
    wholes, setting = Wholes(dataset), origin.setting
    assert setting is not None
    if origin.rule == TO_GO:
        terms = views.reshape_rows(timing.after_step(dataset, origin.source), ())
        rows: Field = ReturnsToGo(terms, wholes.offsets, setting)
    else:
        rows = views.per_step(_chances(wholes, origin), dataset.offsets)
    rows.description = Meaning(origin=origin)
    return rows


def lacks_steps(dataset: Dataset, origin: Origin) -> bool:
    """Whether steps that a rule should count have been cut away."""
    wholes = Wholes(dataset)
    return bool((wholes.lack_later_steps if origin.rule == TO_GO else wholes.lack_steps).any())


def sums_to_go(dataset: Dataset) -> dict[str, str]:
    """Return the fields of sums to go, each with the field that it adds up.

    Those that a user gave are known by their names.
    """
    sums = {to_go_path(path): path for path in ("rewards", *dataset.paths("infos"))}
    for path, variable in dataset.variables.items():
        if variable.meaning.origin.rule == TO_GO:
            sums[path] = variable.meaning.origin.source
    return {path: summed for path, summed in sums.items() if path in dataset}


def twin_of(dataset: Dataset, path: str) -> str | None:
    """Return the field that holds the next rows of `path`, as `next_actions` does, if any."""
    twin = f"next_{path}"
    if twin in dataset and path in dataset and dataset[twin].shape == dataset[path].shape:
        return twin
    return None


def _chances(wholes: Wholes, origin: Origin) -> FloatArray:
    """Return the chance of each of an episode's steps: exp(score scaled to 0-1 / temperature).

    The score is the return, or for `advantage` the residual of a linear fit of the return on the
    first observation. The fit and the scale are those of the training side, whose steps' chances
    add up to 1.
    """
    dataset, is_advantage = wholes.dataset, origin.rule == "advantage"
    fitted = np.logical_or.reduceat(dataset.counted, wholes.first_pieces)
    scores = wholes.totals(dataset.returns)
    states = _first_states(wholes) if is_advantage else np.empty((len(wholes), 0))
    is_finite = np.isfinite(scores) & np.isfinite(states).all(axis=1)
    if not is_finite.all():
        raise DataError(
            f"{dataset.name}: episode {wholes.first_pieces[is_finite.argmin()]} holds NaN or "
            "infinity, so it cannot be weighed. Find such values with `check`, and leave the "
            "episodes out with `select`."
        )
    if is_advantage:
        scores = _residuals(scores, states, fitted)
    scaled = (scores - scores[fitted].max()) / (np.ptp(scores[fitted]) or 1.0)
    weights: FloatArray = np.exp(scaled.clip(-1, 0) / origin.setting)[wholes.of_episode]
    return weights / float((weights * dataset.lengths)[dataset.counted].sum())


def _first_states(wholes: Wholes) -> FloatArray:
    dataset = wholes.dataset
    observations = [dataset[path] for path in dataset.paths("observations")]
    numbers = [field for field in observations if field.kind in ("float", "integer")]
    if not numbers:
        raise DataError(
            "{name}: advantage weights need observations that are not images or text. Use {other}.",
            name=dataset.name,
            other=Setting("sample_weights", "return"),
        )
    rows = dataset.first_rows[wholes.first_pieces]
    return side_by_side(*(field.take(rows) for field in numbers)).astype(np.float64)


def _residuals(returns: FloatArray, states: FloatArray, fitted: BoolArray) -> FloatArray:
    inputs = np.column_stack([states, np.ones(len(states))])
    slopes = np.linalg.lstsq(inputs[fitted], returns[fitted])[0]
    residuals: FloatArray = returns - inputs @ slopes
    # A perfect fit leaves only rounding error, which must not be blown up into weights.
    is_noise = np.ptp(residuals[fitted]) <= 1e-9 * np.abs(returns[fitted]).max()
    return np.zeros_like(residuals) if is_noise else residuals
