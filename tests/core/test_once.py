"""Rows are read, and episodes opened, once and in blocks. These tests count, and time nothing."""

import json
import os
import pickle
import tempfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import offlinekit
from offlinekit.dataset.manifest import Source
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.formats.arrays.files import FileEpisodes
from offlinekit.formats.assemble import ArrayEpisode, Episodes, assemble
from offlinekit.formats.format import ReadOptions
from offlinekit.formats.lerobot.episodes import Table
from offlinekit.storage import blocks, cache, scratch
from tests.support.data import rollouts


class Watched(Field):
    """Notes how many rows each read asks for."""

    def __init__(self, base):
        self.base, self.shape, self.dtype, self.reads = base, base.shape, base.dtype, []

    def read(self, start, stop):
        self.reads.append(stop - start)
        return self.base.read(start, stop)


def watching(path, lengths):
    dataset = offlinekit.from_arrays(rollouts(lengths), fps=10)
    field = Watched(dataset[path])
    return dataset.with_rows({path: field}), field


@pytest.fixture
def folder(tmp_path):
    """70 files of 200 steps. Observations count up, and the last of each file is its final one."""
    (tmp_path / "logs").mkdir()
    for number in range(70):
        observations = np.arange(201 * 20.0).reshape(201, 20) + number / 100
        np.savez(tmp_path / f"logs/ep_{number}", observations=observations, actions=np.ones(200))
    return tmp_path / "logs"


def assert_is_folder(dataset):
    episodes = np.arange(200 * 20.0).reshape(200, 20) + np.arange(70)[:, None, None] / 100
    assert_array_equal(dataset["observations"][:], episodes.reshape(-1, 20))
    assert_array_equal(dataset.finals["observations"].values[:, 0], 4000 + np.arange(70) / 100)


def test_a_folder_is_not_opened_again_for_each_pass(folder, tmp_path, monkeypatch):
    dataset, opened = offlinekit.open(folder), []
    monkeypatch.setattr(FileEpisodes, "tree", lambda episodes, index: opened.append(index))
    with offlinekit.workers(1):
        assert offlinekit.check(dataset)["ok"]
        offlinekit.save(offlinekit.normalize(dataset), tmp_path / "out.hdf5")
    assert opened == []


@pytest.mark.parametrize("jobs", [1, 3])
@pytest.mark.parametrize("has_memory", [True, False])
@pytest.mark.parametrize("has_disk", [True, False])
def test_kept_rows_are_right_wherever_they_lie(folder, monkeypatch, jobs, has_memory, has_disk):
    monkeypatch.setattr(scratch.Shelf, "_latest", {})
    if not has_memory:
        monkeypatch.setattr(cache, "BUDGET_BYTES", 0)
    if not has_disk:
        monkeypatch.setattr(tempfile, "tempdir", str(folder / "missing"))
    with offlinekit.workers(jobs):
        first, second = offlinekit.open(folder), offlinekit.open(folder)
    for dataset in (first, second, pickle.loads(pickle.dumps(first))):
        assert_is_folder(dataset)


def test_opening_episodes_decodes_no_final_frame():
    frames = Watched(ArrayField(np.zeros((4, 8, 8, 3), np.uint8)))

    class Filmed(Episodes):
        def open(self, index):
            return ArrayEpisode({"observations/camera": frames, "actions": np.ones(3)})

    dataset = assemble(Filmed("log", ["run"]), Source("log", "mine"), ReadOptions())
    assert dataset.has_final().all()
    assert frames.reads == []


def test_many_shelves_hold_few_files_open(monkeypatch):
    monkeypatch.setattr(cache, "BUDGET_BYTES", 0)
    before = len(os.listdir("/dev/fd"))
    kept = [scratch.Shelf().put(np.full(5, number)) for number in range(50)]
    assert len(os.listdir("/dev/fd")) <= before + 1
    assert [rows[:].tolist() for rows in kept] == [[number] * 5 for number in range(50)]


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=120), st.integers(500, 50_000))
def test_pieces_cover_each_array_once_and_in_order(lengths, piece_bytes):
    arrays = {str(name): views.RowNumbers(rows) for name, rows in enumerate(lengths)}
    reached = dict.fromkeys(arrays, 0)
    for piece in blocks.pieces_of(arrays, most_bytes=piece_bytes):
        for name, start, stop in piece:
            assert reached[name] == start < stop
            reached[name] = stop
    assert list(reached.values()) == lengths


def test_hundreds_of_fields_are_read_in_long_stretches_and_small_pieces():
    arrays = {str(name): views.RowNumbers(1_000_000) for name in range(200)}
    pieces = blocks.pieces_of(arrays)
    sizes = [[8 * (stop - start) for _, start, stop in piece] for piece in pieces]
    assert np.median(np.concatenate(sizes)) > 200_000
    assert max(map(sum, sizes)) < 2 * blocks.PIECE_BYTES


def test_check_reads_the_state_once():
    dataset, state = watching("observations", [40] * 30)
    offlinekit.check(dataset)
    assert state.reads == [1200]


def test_short_episodes_are_read_together_and_given_apart():
    dataset, actions = watching("actions", [3, 1, 2] * 100)
    episodes = list(dataset.iter_episodes())
    assert actions.reads == [600]
    assert all(rows.base is None for rows in episodes[0].values())
    for number in (0, 1, 299):
        np.testing.assert_equal(episodes[number], dataset.episode(number))


@pytest.mark.parametrize("to", ["lerobot", "rlds"])
def test_an_export_reads_short_episodes_together_and_once(tmp_path, to):
    dataset, actions = watching("actions", [3, 1, 2] * 100)
    offlinekit.export(dataset, tmp_path / "out", to=to)
    assert [rows for rows in actions.reads if rows] == [600]


@pytest.mark.parametrize("final_row", [True, False])
def test_rlds_records_do_not_depend_on_the_blocks(tmp_path, monkeypatch, final_row):
    arrays = rollouts([3, 1, 7, 2] * 5, [True, False, False, True] * 5)
    dataset = offlinekit.from_arrays(arrays | {"count": np.arange(65) ** 3 - 50})
    stored = []
    for size in (1, 500, 1 << 20):
        monkeypatch.setattr("offlinekit.formats.rlds.writer.BLOCK_BYTES", size)
        offlinekit.export(dataset, tmp_path / f"{size}/out", to="rlds", final_row=final_row)
        stored.append(next((tmp_path / str(size)).rglob("*.tfrecord*")).read_bytes())
    assert stored[0] == stored[1] == stored[2]
    assert_array_equal(offlinekit.open(tmp_path / "500/out")["infos/count"], dataset["infos/count"])


def test_lerobot_figures_of_episodes_of_several_lengths_leave_out_what_is_not_finite(tmp_path):
    lengths = [5, 9, 5, 2, 9, 5]
    values = np.random.default_rng(0).normal(1e6, 1, (35, 2))
    values[[0, 7, 19, 20], [0, 1, 1, 1]] = np.inf, -np.inf, np.nan, np.nan
    dataset = offlinekit.from_arrays(rollouts(lengths), fps=10)
    dataset = dataset.with_rows({"infos/force": ArrayField(values)})
    offlinekit.export(dataset, tmp_path / "out", to="lerobot")

    finite = np.where(np.isfinite(values), values, np.nan)
    stats = json.loads((tmp_path / "out/meta/stats.json").read_text())
    (key,) = (key for key in stats if key.endswith("force"))
    assert_allclose(stats[key]["mean"], np.nanmean(finite, axis=0), 1e-14)
    assert_allclose(stats[key]["std"], np.nanstd(finite, axis=0), 1e-9)
    assert_allclose(stats[key]["q10"], np.nanquantile(finite, 0.1, axis=0), 1e-14)
    listed = pq.read_table(next((tmp_path / "out/meta/episodes").rglob("*.parquet")))
    medians = listed[f"stats/{key}/q50"].to_pylist()
    for episode in (0, 1, 2, 4, 5):
        rows = finite[dataset.offsets[episode] : dataset.offsets[episode + 1]]
        assert_allclose(medians[episode], np.nanmedian(rows, axis=0), 1e-14)


def test_readers_far_apart_in_a_table_decode_each_row_group_once(tmp_path, monkeypatch):
    pq.write_table(pa.table({"x": np.arange(400)}), tmp_path / "rows", row_group_size=100)
    decoded, decode = Counter(), pq.ParquetFile.read_row_group

    def counting(file, group, *others, **options):
        decoded[group] += 1
        return decode(file, group, *others, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", counting)
    table = Table(tmp_path / "rows", "rows")
    for start in range(0, 200, 8):
        for first in (start, 200 + start):
            assert table.read("x", first, first + 8).tolist() == list(range(first, first + 8))
    assert decoded == dict.fromkeys(range(4), 1)
