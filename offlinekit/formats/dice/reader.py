"""Reads a dice export back as a dataset, with each self-loop at the end of its episode again."""

import numpy as np

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import BoolArray, IndexArray
from offlinekit.dataset.dataset import Dataset, Final, Variable
from offlinekit.fields import views
from offlinekit.fields.field import Field
from offlinekit.formats import record
from offlinekit.formats.format import Probe
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.numpy.files import open_arrays


def read(probe: Probe) -> Dataset:
    assert probe.record is not None
    notes, lengths = probe.record["notes"], record.lengths_of(probe.record)
    if not notes["is_whole"]:
        raise DataError(
            "{name}: {field} replaced or left out its observations, next observations or "
            "terminals, so its episodes cannot be rebuilt. Use the dataset that was exported.",
            name=probe.name,
            field=Setting("field"),
        )
    file, arrays = open_export(probe)
    loops = record.unpacked(notes["loops"])
    rows = in_episodes(lengths - loops, loops)
    last_rows = lengths.cumsum() - 1
    variables = {
        path: Variable(views.take(arrays[name], rows)) for name, path in notes["paths"].items()
    }
    following = views.take(arrays["next_observations"], rows.at(last_rows))
    final = Final(following, np.ones(len(lengths), bool))
    variables["observations"] = Variable(variables["observations"].rows, final)
    return record.as_stored(probe, variables, inputs=(file,))


def open_export(probe: Probe) -> tuple[InputFile, dict[str, Field]]:
    root = probe.hdf5
    if root is not None:
        leaves = root.leaves(most=record.most_arrays(probe)).items()
        return root.file, {path: field_of(leaf) for path, leaf in leaves if leaf.shape}
    file = InputFile(probe.path, probe.name)
    return file, {name: each for name, each in open_arrays(file).items() if isinstance(each, Field)}


def in_episodes(steps: IndexArray, loops: BoolArray) -> views.Runs:
    """Return each episode's transitions, and then its self-loop, from among those at the end."""
    starts = np.stack([views.offsets_of(steps)[:-1], steps.sum() + loops.cumsum() - 1], axis=1)
    return views.Runs(starts.ravel(), np.stack([steps, loops], axis=1).ravel())
