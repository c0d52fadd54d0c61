"""Where each part of a dataset lies in a canonical file."""

from offlinekit.base.messages import DataError
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.field import ArrayField, Field

FORMAT = "offlinekit"

LENGTH = "episodes/length"
COLUMNS, FINAL, HAS_FINAL, MISSING = (
    f"episodes/{part}" for part in ("", "final/", "has_final/", "missing/")
)
EPISODE_MASKS, STEP_MASKS, METADATA = "masks/episodes/", "masks/steps/", "metadata/"


def broken(where: str, fault: str) -> DataError:
    return DataError(
        f"{where}: not a valid canonical file: {fault}. Make it again from its source."
    )


def bulk_arrays(dataset: Dataset) -> dict[str, Field]:
    """Return, by path in the file, the arrays that may be encoded or thin."""
    finals = {FINAL + path: final.values for path, final in dataset.finals.items()}
    return {**dataset.fields, **finals}


def side_arrays(dataset: Dataset) -> dict[str, Field]:
    """Return, by path in the file, every array but the per-step fields and the metadata."""
    in_memory = {
        LENGTH: dataset.lengths,
        **{COLUMNS + name: values for name, values in dataset.columns.items()},
        **{HAS_FINAL + path: final.known for path, final in dataset.finals.items()},
        **{MISSING + name: flags for name, flags in dataset.missing.items() if flags.any()},
        **{EPISODE_MASKS + name: mask for name, mask in dataset.episode_masks.items()},
    }
    arrays = {
        **{path: ArrayField(values) for path, values in in_memory.items()},
        **{FINAL + path: final.values for path, final in dataset.finals.items()},
        **{STEP_MASKS + name: mask for name, mask in dataset.step_masks.items()},
    }
    return dict(sorted(arrays.items()))
