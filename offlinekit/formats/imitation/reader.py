"""Reads the Arrow files that `state.json` lists. They are mapped, so a row costs only itself."""

import os
from pathlib import Path
from typing import Any

from offlinekit.base.messages import DataError, import_extra, listing
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.formats.arrays.episodes import EpisodeTrees
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.arrays.reader import read_tree
from offlinekit.formats.format import Probe
from offlinekit.formats.imitation.infos import decode_info
from offlinekit.storage.inputs import InputFile, read_json, reading, regular_numbers
from offlinekit.storage.numpy.trees import TIME_LIMIT_KEY

# Wrappers add these to an episode's last info. They only repeat what the arrays hold.
_SUMMARIES = ("terminal_observation", "episode", "rollout")


def read(probe: Probe[FlatOptions]) -> Dataset:
    import_extra("pyarrow", "arrow", f"{probe.name}: reading Arrow files")
    folder = _only_split(probe.path, probe.name)
    state = InputFile(folder / "state.json")
    with reading(state.name):
        names = [entry["filename"] for entry in read_json(state.name)["_data_files"]]
        files = [InputFile(folder / Path(name).name) for name in names]
    inputs = (state, *files)
    source = Source(probe.base_name, "imitation", size=sum(file.size for file in inputs))
    episodes = _Trajectories(probe.name, files)
    return read_tree(episodes, name=probe.name, source=source, options=probe.options, inputs=inputs)


def _only_split(folder: Path, where: str) -> Path:
    """A dataset from the Hub has a folder for each split, usually `train` alone."""
    splits = sorted(path.parent for path in folder.glob("*/state.json"))
    if (folder / "state.json").is_file() or not splits:
        return folder
    if len(splits) > 1:
        raise DataError(
            f"{where} holds the splits {listing(split.name for split in splits)}. "
            f"Name the folder of one, as in {splits[0]}"
        )
    return splits[0]


def _mapped_table(path: Path) -> Any:
    import pyarrow as pa

    table = pa.ipc.open_stream(pa.memory_map(os.fspath(path))).read_all()
    table.validate(full=True)  # Arrow trusts the offsets in a file unless asked not to.
    return table


class _Trajectories(EpisodeTrees):
    def __init__(self, where: str, files: list[InputFile]) -> None:
        self.rows = []
        for file in files:
            table = file.handle(_mapped_table)
            if "obs" not in table.column_names or "acts" not in table.column_names:
                raise DataError(
                    f"{file.name} has the columns {listing(table.column_names)}, and imitation's "
                    "have obs and acts. If it has a row per step, save it with to_parquet and "
                    "read that as a table."
                )
            if not table.num_rows:
                raise DataError(f"{file.name} holds no trajectories. Copy or download it again.")
            self.rows += [(file, row) for row in range(table.num_rows)]
        super().__init__(where, [f"trajectory {index}" for index in range(len(self.rows))])

    def tree(self, index: int) -> Any:
        import pyarrow as pa

        file, row = self.rows[index]
        table, tree = file.handle(_mapped_table), {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            cell = column[row]
            numbers = regular_numbers(cell.values) if isinstance(cell, pa.ListScalar) else None
            tree[name] = cell.as_py() if numbers is None else numbers

        infos = [decode_info(text) for text in tree.pop("infos", None) or ()]
        last = infos[-1] if infos else {}
        # To imitation an episode is `terminal` if it finished, be that at a time limit.
        if last.get(TIME_LIMIT_KEY):
            tree["terminal"] = False
        for key in _SUMMARIES:
            last.pop(key, None)
        for info in infos:
            info.pop(TIME_LIMIT_KEY, None)
        return tree | {"infos": infos} if any(infos) else tree
