"""The sections that show per-step values: state coverage, and each dimension's distribution."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np

from offlinekit.base.types import Array, FloatArray, IndexArray, Shape
from offlinekit.checks.finding import column_name, column_unit, noted
from offlinekit.dataset.absorbing import real_fields
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.reduce import real_lengths
from offlinekit.fields import paths
from offlinekit.fields.field import Field
from offlinekit.inspection.report import charts
from offlinekit.inspection.report.groups import Group
from offlinekit.inspection.report.markup import Html, joined, section, tag
from offlinekit.measure.columns import CONSTANT_STD

_MOST_ROWS = 20_000
_SAMPLE_VALUES = 4_000_000
_MOST_COLUMNS = 512
_MOST_DOTS = 3_000

# By field, then by group: the rows drawn, as (rows, columns).
Samples = Mapping[str, Sequence[FloatArray]]


def value_sections(dataset: Dataset, groups: Sequence[Group]) -> Html:
    fields = {
        path: field
        for path, field in real_fields(dataset).items()
        if paths.root_of(path) in ("observations", "actions", "rewards")
        and field.kind in ("float", "integer", "bool")
        and 0 not in field.shape
    }
    width = sum(min(math.prod(field.row_shape), _MOST_COLUMNS) for field in fields.values())
    if width == 0:
        return Html()
    most = max(2, min(_MOST_ROWS, _SAMPLE_VALUES // width // len(groups)))
    lengths = real_lengths(dataset)
    rows = [group.rows(lengths, most) for group in groups]
    samples = {path: [_draw(field, each) for each in rows] for path, field in fields.items()}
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
    figures = [
        charts.histogram(label, [sample[:, column] for sample in samples])
        for column, label in enumerate(labels)
    ]
    width = math.prod(field.row_shape)
    cut = f": the first {len(figures):,} of {width:,} columns" if width > len(figures) else ""
    return joined([tag("h3", path, cut), tag("div.grid", *figures)])


def _coverage(titles: Mapping[str, list[str]], samples: Samples, legend: Html) -> Html:
    """Plot the states on their principal components, and on their first two columns that vary."""
    if not (observed := paths.under(titles, "observations")):
        return Html()
    labels = [label for path in observed for label in titles[path]]
    by_group = zip(*(samples[path] for path in observed), strict=True)
    states = [_dots(np.concatenate(parts, axis=1)) for parts in by_group]
    pooled = np.concatenate(states)
    if len(pooled) == 0 or len(varying := np.flatnonzero(pooled.std(axis=0) > CONSTANT_STD)) < 2:
        return Html()
    varying, plots = varying[:_MOST_COLUMNS], []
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
