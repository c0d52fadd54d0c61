"""The sections on per-step values: state coverage, and the distribution of each column.

They set groups of episodes side by side, such as the experts' and the others'. Padding is left out.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice

import numpy as np

from offlinekit.base.types import Array, FloatArray, IndexArray, Shape
from offlinekit.checks.finding import column_name, column_unit, noted
from offlinekit.dataset.absorbing import real_fields
from offlinekit.dataset.change import real_values
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.reduce import real_lengths
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.inspection.report import charts
from offlinekit.inspection.report.charts import Html, joined, section, tag
from offlinekit.measure.columns import CONSTANT_STD

# The page has this many colours.
_MOST_COMPARED = 6


@dataclass(frozen=True, eq=False)
class Group:
    kind: str
    name: str
    episodes: IndexArray

    def rows(self, lengths: IndexArray, most: int) -> IndexArray:
        """Return all its rows, or one from each of `most` equal stretches of them."""
        runs = views.Runs(views.offsets_of(lengths)[self.episodes], lengths[self.episodes])
        count = min(most, len(runs))
        edges = np.arange(count + 1) * len(runs) // max(1, count)
        # At a fixed place in each stretch, the draws could all fall on one step of the episodes.
        return runs.at(np.random.default_rng(0).integers(edges[:-1], edges[1:]))


def groups_of(dataset: Dataset) -> list[Group]:
    """Return all the episodes, then those of each role, label, source and mask."""
    columns, sources = dataset.columns, dataset.manifest.sources
    groups = [Group("", "all", np.arange(dataset.episodes))]
    if "expert" in columns and columns["expert"].ndim == 1:
        expert = columns["expert"].astype(bool)
        groups.append(Group("role", "expert", np.flatnonzero(expert)))
        groups.append(Group("role", "offline", np.flatnonzero(~expert)))
    if "label" in columns and columns["label"].ndim == 1:
        for label in dict.fromkeys(columns["label"].tolist()):
            members = np.flatnonzero(columns["label"] == label)
            groups.append(Group("label", str(label) or "no label", members))
    names = [source.name for source in sources]
    for index, name in enumerate(names):
        shown = name if names.count(name) == 1 else f"{name} ({index})"
        groups.append(Group("source", shown, np.flatnonzero(columns["source"] == index)))
    groups = [group for group in groups if len(group.episodes)]
    return groups + [Group("mask", n, np.flatnonzero(m)) for n, m in dataset.episode_masks.items()]


def compared(groups: list[Group]) -> list[Group]:
    """Return the groups that charts set against each other: roles, else labels, else sources."""
    for kind in ("role", "label", "source"):
        chosen = [group for group in groups if group.kind == kind]
        if 2 <= len(chosen) <= _MOST_COMPARED:
            return chosen
    return groups[:1]


_MOST_ROWS = 20_000
_SAMPLE_VALUES = 4_000_000
_MOST_COLUMNS = 512
_MOST_DOTS = 3_000

# By field, then by group: the rows drawn, as (rows, columns).
Samples = Mapping[str, Sequence[FloatArray]]


def value_sections(dataset: Dataset, groups: Sequence[Group]) -> Html:
    fields = {}
    for path, field in real_fields(dataset).items():
        if paths.root_of(path) in ("observations", "actions", "rewards") and is_plotted(field):
            fields[path] = field
    width = sum(min(math.prod(field.row_shape), _MOST_COLUMNS) for field in fields.values())
    if width == 0 or not real_lengths(dataset).any():
        return Html()
    most = max(2, min(_MOST_ROWS, _SAMPLE_VALUES // width // len(groups)))
    lengths = real_lengths(dataset)
    rows = [group.rows(lengths, most) for group in groups]
    samples = {}
    shown = real_fields(
        dataset.with_rows({path: without_padding(dataset, path) for path in fields})
    )
    for path in fields:
        samples[path] = [_draw(shown[path], each) for each in rows]
    legend = charts.legend([group.name for group in groups])

    drawn, total = sum(map(len, rows)), int(lengths.sum())
    basis = f"all {total:,} steps" if drawn == total else f"{drawn:,} of the {total:,} steps"
    labels = {
        path: column_titles(path, field.row_shape, dataset[path]) for path, field in fields.items()
    }
    grids = (_grid(path, field, labels[path], samples[path]) for path, field in fields.items())
    note = f"From {basis}, each from its least value to its greatest."
    return joined(
        [_coverage(labels, samples, legend), section("Distributions", note, legend, *grids)]
    )


def is_plotted(field: Field) -> bool:
    return field.kind in ("float", "integer", "bool") and 0 not in field.shape


def without_padding(dataset: Dataset, path: str) -> Field:
    """Return a field with NaN, which no chart draws, in place of what `mix --pad` put in."""
    variable = dataset.variable(path)
    if variable.real is None:
        return variable.rows
    return views.Mapped(_real_or_nan, variable.rows, real_values(variable))


def _real_or_nan(values: Array, is_real: Array) -> Array:
    return np.where(is_real, values, np.nan)


def _draw(field: Field, rows: IndexArray) -> FloatArray:
    """Return these rows, flattened and cut to the columns that are shown."""
    width = math.prod(field.row_shape)
    blocks = np.array_split(rows, 1 + len(rows) // field.block_rows)
    drawn = [field.take(each).reshape(-1, width)[:, :_MOST_COLUMNS].copy() for each in blocks]
    return np.concatenate(drawn, dtype=np.float64)


def column_titles(path: str, row_shape: Shape, described: Field) -> list[str]:
    """Return a title for each column: `gripper (m)` where it has a name, else `actions[6]`."""
    labels = []
    for index in islice(np.ndindex(row_shape), _MOST_COLUMNS):
        numbered = path.rpartition("/")[2] + (str(list(index)) if index else "")
        name = column_name(described, index)
        # In rows of several axes, the same names recur.
        title = f"{numbered} {name}" if name and len(index) > 1 else name or numbered
        labels.append(noted(title, column_unit(described, index)))
    return labels


def _grid(path: str, field: Field, labels: Sequence[str], samples: Sequence[FloatArray]) -> Html:
    figures = []
    for column, label in enumerate(labels):
        figures.append(charts.histogram(label, [sample[:, column] for sample in samples]))
    width = math.prod(field.row_shape)
    cut = f": the first {len(figures):,} of {width:,} columns" if width > len(figures) else ""
    return joined([tag("h3", path, cut), tag("div.grid", *figures)])


def _coverage(titles: Mapping[str, list[str]], samples: Samples, legend: Html) -> Html:
    """Plot the states on their principal components, and on their first two columns that vary."""
    observed = paths.under(titles, "observations")
    if not observed:
        return Html()
    labels = list(chain.from_iterable(titles[path] for path in observed))
    by_group = zip(*(samples[path] for path in observed), strict=True)
    states = [np.concatenate(parts, axis=1) for parts in by_group]
    # The groups can be compared only in the columns that all of them have.
    is_shared = np.all([np.isfinite(each).any(axis=0) for each in states if len(each)], axis=0)
    labels = list(compress(labels, is_shared))
    states = [_dots(each[:, is_shared]) for each in states]
    pooled = np.concatenate(states)
    if len(pooled) == 0:
        return Html()
    varying = np.flatnonzero(pooled.std(axis=0) > CONSTANT_STD)[:_MOST_COLUMNS]
    if len(varying) < 2:
        return Html()
    plots = []
    if len(varying) > 2:
        mean, std = pooled[:, varying].mean(axis=0), pooled[:, varying].std(axis=0)
        axes, share = _principal_axes((pooled[:, varying] - mean) / std)
        title = f"First two principal components, with {share:.0%} of the standardized variance"
        plots.append(charts.scatter(title, [(s[:, varying] - mean) / std @ axes for s in states]))
    title = f"{labels[varying[0]]} across, {labels[varying[1]]} upwards"
    plots.append(charts.scatter(title, [each[:, varying[:2]] for each in states]))
    note = f"{len(pooled):,} states, drawn evenly."
    return section("State coverage", note, legend, tag("div.pair", *plots))


def _dots(states: FloatArray) -> FloatArray:
    """Return evenly spaced states, without those so large that their variance would overflow."""
    usable = states[(np.abs(states) < 1e150).all(axis=1)]
    return usable[:: 1 + len(usable) // _MOST_DOTS]


def _principal_axes(standardized: FloatArray) -> tuple[Array, float]:
    """Return the first two principal axes, and the share of the variance that lies along them."""
    variances, vectors = np.linalg.eigh(standardized.T @ standardized)
    axes = vectors[:, :-3:-1]
    # An eigenvector's sign is arbitrary; fixing it makes the picture repeatable.
    signs = np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])
    return axes * signs, float(variances[-2:].sum() / variances.sum())
