"""What code outside the `absorb` stage needs to know of absorbing states.

The absorbing state is where an episode goes after a terminal. `absorb` gives such an episode one
more row, the self-loop, which leads from that state to itself. It also gives observations one more
column, the indicator, which is 1 in that state alone.
"""

from offlinekit.base.messages import DataError
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.columns import Absorbing
from offlinekit.fields import views
from offlinekit.fields.field import Field


def real_fields(dataset: Dataset) -> dict[str, Field]:
    """Return the fields without their self-loop rows and the indicator column."""
    style = dataset.manifest.absorbing_style
    if style is None:
        return dict(dataset.fields)
    rows = views.Runs(dataset.first_rows, dataset.lengths - dataset.ends_in_loop)
    fields = {path: views.take(field, rows) for path, field in dataset.fields.items()}
    fields.pop("absorbing", None)
    observations = fields["observations"]
    description = observations.description.of_columns(range(observations.shape[1] - 1))
    real = views.Mapped(Absorbing(style).invert, observations, description=description)
    return fields | {"observations": real}


def refuse_if_absorbed(dataset: Dataset, action: str) -> None:
    style = dataset.manifest.absorbing_style
    if style:
        raise DataError(
            f"{dataset.name}: cannot {action}, as it already has absorbing states ({style} style). "
            "Absorbing comes last: do this before `absorb`."
        )
