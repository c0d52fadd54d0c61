import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal, assert_equal

import offlinekit
from offlinekit import DataError

CSV = """\
obs_0,obs_1,action,reward,done,note
0.5,1.25,1,0.5,0,café
1234.5,-2.25,0,1.5,1,b
0.125,3.5,1,2.5,0,c
0.25,3.75,1,2.5,0,d e
"""
EXPECTED = {
    "observations": [[0.5, 1.25], [1234.5, -2.25], [0.125, 3.5], [0.25, 3.75]],
    "actions": [1, 0, 1, 1],
    "rewards": [0.5, 1.5, 2.5, 2.5],
    "terminals": [False, True, False, False],
    "timeouts": [False, False, False, True],
    "infos/note": ["café", "b", "c", "d e"],
}
STEPS = [
    {"obs": obs, "action": action, "reward": reward, "done": done, "info": {"note": note}}
    for obs, action, reward, done, _, note in zip(*EXPECTED.values(), strict=True)
]
HEADER, BODY = CSV.split("\n", 1)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="log.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(source, **options):
    dataset = offlinekit.open(source, **options)
    return {path: field[:].tolist() for path, field in dataset.fields.items()}


def with_cell(cell):
    return saved(f'obs,action\n"{cell}",0\n"{cell}",1\n')


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace(",", ";").replace(".", ",").encode("cp1252"),
        CSV.replace(",", ", "),
        CSV.replace("\n", ",\n") + ",,,,,,\n\n",
        "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines()),
        f"Run 7, action log\nExported:,2024\n\n{CSV}",
        f"sep=;\n{CSV.replace(',', ';')}",
        f"# {CSV}",
        CSV.replace("0.125", f"{HEADER}\n0.125"),
        f"Obs 0,Obs 1,ACTION,Reward,Done ,note\n{BODY}",
        f"obs[1],obs[2],action,reward,done,note\n{BODY}",
        CSV.replace(",0,café", ",FALSE,café").replace(",1,b", ",TRUE,b"),
        gzip.compress(CSV.encode()),
    ],
    ids=lambda content: None,
)
def test_a_table_reads_alike_however_it_was_saved(content, caplog):
    assert read(saved(content)) == EXPECTED
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_json_lines_and_parquet_read_as_the_csv_does():
    pq.write_table(pa.Table.from_pylist(STEPS), "log.parquet", row_group_size=3)
    assert read("log.parquet") == EXPECTED
    assert read(saved("\n\n".join(map(json.dumps, STEPS)), "log.jsonl")) == EXPECTED
    assert read(saved(json.dumps(STEPS, indent=2), "log.json")) == EXPECTED


def test_json_numbers_in_quotes_or_missing(caplog):
    text = '{"obs": ["1.5", 2], "r": "1", "id": "07"}\n{"obs": [null, 3], "r": "2", "id": "08"}'
    loaded = read(saved(text, "log.jsonl"))
    assert_equal(loaded["observations"], [[1.5, 2], [np.nan, 3]])
    assert (loaded["rewards"], loaded["infos/id"]) == ([1, 2], ["07", "08"])
    assert "line 2: obs is empty" in caplog.text


def test_a_row_may_be_a_whole_episode():
    episodes = [{"obs": [[0]] * (n + 1), "actions": [1] * n, "rewards": [0.5] * n} for n in (2, 3)]
    pq.write_table(pa.Table.from_pylist(episodes), "log.parquet")
    assert offlinekit.open("log.parquet").lengths.tolist() == [2, 3]


def test_parquet_keeps_types_and_gives_times_as_text():
    grids = np.arange(8, dtype="f4").reshape(2, 2, 2)
    columns = {
        "obs": pa.array(grids.tolist(), pa.list_(pa.list_(pa.float32(), 2))),
        "action": pa.array([1, 2], pa.uint8()),
        "day": pa.array([0, 1], pa.date32()),
        "task": pa.array(["a", "b"]).dictionary_encode(),
        "cost": [None, 2],
    }
    pq.write_table(pa.table(columns), "log.parquet")
    dataset = offlinekit.open("log.parquet")
    assert_array_equal(dataset["observations"][:], grids, strict=True)
    assert dataset["actions"].dtype == np.uint8
    assert dataset["infos/day"][:].tolist() == ["1970-01-01", "1970-01-02"]
    assert dataset["infos/task"][:].tolist() == ["a", "b"]
    assert_equal(dataset["infos/cost"][:], [np.nan, 2])


def test_numbered_columns_go_in_the_order_of_their_numbers():
    order = sorted(range(12), key=str)
    header = ",".join(f"{name}_{i}" for name in ("s", "s2") for i in order)
    row = ",".join(str(i + shift) for shift in (0, 100) for i in order)
    loaded = offlinekit.load(saved(f"{header},a_0\n{row},7\n"))
    assert loaded["observations"].tolist() == [list(range(12))]
    assert loaded["next_observations"].tolist() == [list(range(100, 112))]
    assert loaded["actions"].tolist() == [[7]]


@pytest.mark.parametrize(
    ("cell", "values"),
    [
        ("[1, 2]", [1, 2]),
        ("(1.5, 2)", [1.5, 2]),
        ("(1,)", [1]),
        ("[ 1.  -2.e-01\n  inf]", [1, -0.2, np.inf]),
        ("[[1 2]\n [3 4]]", [[1, 2], [3, 4]]),
        ("array([1., 2.], dtype=float32)", [1, 2]),
        ("[np.float32(0.5), np.float32(1.0)]", [0.5, 1]),
        ("tensor([1., 2.], device='cuda:0')", [1, 2]),
        ("[True, False]", [True, False]),
        ("3_1", "3_1"),
        ("go (left)", "go (left)"),
        (str(2**64 - 1), 2**64 - 1),
    ],
)
def test_what_a_cell_may_hold(cell, values):
    assert read(saved(f'obs,x\n0,"{cell}"\n1,"{cell}"\n'))["infos/x"] == [values, values]


def test_a_logged_info_dict_gives_the_timeouts():
    text = "obs,done,info\n0,0,{}\n1,1,{'TimeLimit.truncated': True}\n2,1,{}\n"
    loaded = read(saved(text))
    assert (loaded["timeouts"], loaded["terminals"]) == ([0, 1, 0], [0, 0, 1])


def test_map_makes_vectors_of_columns_with_or_without_a_header():
    expected = {"observations": [[1, 2, 3, 4]], "actions": [0.5]}
    named = read(
        saved("x,y,q1,q2,u\n1,2,3,4,0.5\n"), map={"observations": "x,y,q*", "actions": "u"}
    )
    assert named.items() >= expected.items()
    for text in ("1 2 3 4 0.5\n", "0,1,2,3,4\n1,2,3,4,0.5\n"):
        mapping = {"observations": "0,1,2,3", "actions": "4"}
        assert read(saved(text, "log.txt"), format="tables", map=mapping) == named


def test_a_gap_in_numbered_columns_gets_advice_that_works(run):
    path = saved("obs_0,obs_2,action\n1,2,3\n")
    message = run("convert", path, "-o", "out", status=1).stderr
    assert "has obs_0 and then obs_2" in message
    run("convert", path, "-o", "out", *message.split()[-2:])
    assert read("out")["observations"] == [[1, 2]]


def test_an_episode_column_gives_the_ends():
    path = saved("Episode ID,obs\nb,0\nb,1\na,2\n")
    assert offlinekit.open(path).lengths.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1234.5", '"1,234.5"', "line 3: obs_0 holds '1,234.5', which is no number"),
        ("-2.25", "(2.25)", r"line 3: obs_1 holds '\(2.25\)'"),
        ("-2.25", "#DIV/0!", "line 3: obs_1 holds '#DIV/0!'"),
        ("note\n", "note\nm,m,,,,\n", "line 2: obs_0 holds 'm'"),
        (",1,b", ",,b", "line 3: done is empty"),
        ("1234.5", "1,234.5", "line 3 has 7 cells, but line 1 has 6"),
        (",2.5,0,d e\n", ",2.", "line 5 has 4 cells"),
        ("note", "reward", "names two columns reward"),
        (BODY, "", "has no rows of data"),
        (",b\n", ',"b\n', "line 3 opens a quote"),
    ],
)
def test_a_bad_cell_is_named_with_its_line(old, new, message):
    with pytest.raises(DataError, match=rf"^log\.csv.*{message}"):
        offlinekit.open(saved(CSV.replace(old, new)))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "obs;reward\n1,5;0\n1.234;0\n", "line 3: obs holds '1.234'"),
        ("a.csv", "obs,r\n[1 2],0\n[1 2 3],0\n", "line 3: obs .* another length"),
        ("a.csv", "obs,r\n[1 ... 3],0\n", "line 2: obs .* NumPy cut short"),
        ("a.jsonl", '{"obs": 1}\n\n{"obs": 2', "line 3, column 10 is not valid JSON"),
        ("a.jsonl", '{"obs": 1}\n{"obs": "x"}', "line 2: obs holds 'x'"),
        ("a.jsonl", '{"obs": [1, 2]}\n{"obs": [3, "x"]}', "line 2: obs holds 'x'"),
        ("a.jsonl", '# notes\n{"obs": 1}', "line 1, column 1 is not valid JSON"),
        ("a.jsonl", '{"obs": [1]}\n{"obs": [1, 2]}', "line 2: obs .* another length"),
    ],
)
def test_other_cells_that_would_be_misread(name, text, message):
    with pytest.raises(DataError, match=message):
        offlinekit.open(saved(text, name))


def test_an_empty_cell_is_nan_and_is_named_only_where_it_matters(caplog):
    loaded = read(saved("obs,reward,score\n0,1,\n1,n/a,5\n"))
    assert_equal([loaded["rewards"], loaded["infos/score"]], [[1, np.nan], [np.nan, 5]])
    assert "line 3: reward is empty" in caplog.text
    assert "score is empty" not in caplog.text


def test_a_last_row_with_only_the_final_observation(caplog):
    text = "episode,obs,action,reward,done\n0,1,1,0.5,1\n0,2,,,\n1,3,0,1.5,0\n1,4,,,\n"
    loaded = offlinekit.load(saved(text), last_row="final")
    names = ("observations", "next_observations", "actions", "terminals")
    assert [loaded[name].tolist() for name in names] == [[1, 3], [2, 4], [1, 0], [1, 0]]
    assert "is empty" not in caplog.text


@pytest.mark.parametrize("pattern", ["logs/ep_{}.csv", "logs/ep_{}/steps.csv"])
def test_a_file_per_episode_keeps_its_name_and_a_bad_one_can_be_skipped(pattern):
    for number in (10, 2, 3):
        saved(f"episode,obs,action\n0,{number},0\n0,{number}.5,1\n", pattern.format(number))
    saved("episode,obs,action\n0,1,0\n0,oops,1\n", pattern.format(3))
    with pytest.raises(DataError, match=r"ep_3.*line 3: obs holds 'oops'"):
        offlinekit.open("logs")
    dataset = offlinekit.open("logs", on_error="skip")
    assert dataset["observations"][:].tolist() == [2, 2.5, 10, 10.5]
    assert [f"logs/{name}" for name in dataset.columns["name"]] == [*map(pattern.format, (2, 10))]


@pytest.mark.parametrize(
    ("header", "files", "lengths"),
    [
        ("episode", [[0, 0, 1], [1, 2]], [2, 2, 1]),
        ("episode", [[0, 0], [0, 1], [0, 1]], [2, 1, 1, 1, 1]),
        ("episode", [[0, 0], [0], [1]], [3, 1]),
        ("done", [[0, 1, 0], [0, 1]], [2, 1, 2]),
    ],
)
def test_files_that_are_not_one_episode_each_are_joined(header, files, lengths):
    for number, values in enumerate(files):
        rows = "".join(f"{number},{value}\n" for value in values)
        saved(f"obs,{header}\n{rows}", f"logs/part-{number}.csv")
    assert offlinekit.open("logs").lengths.tolist() == lengths


def test_joined_files_need_the_same_columns():
    for name in "ac":
        saved(CSV, f"logs/{name}.csv")
    saved(CSV.replace("reward", "cost"), "logs/b.csv")
    with pytest.raises(DataError, match=r"b\.csv has other columns"):
        offlinekit.open("logs")
    dataset = offlinekit.open("logs", on_error="skip")
    assert dataset.lengths.tolist() == [2] * 4
    assert [entry["episode"] for entry in dataset.manifest.sources[0].skipped] == ["b.csv"]


def test_a_table_beside_arrays_does_not_take_over_their_folder():
    saved(CSV, "logs/progress.csv")
    np.savez("logs/0.npz", obs=np.zeros((7, 2)), action=np.zeros(7))
    assert offlinekit.open("logs").steps == 7
    assert offlinekit.open("logs", format="tables").steps == 4


def test_a_robot_log_that_someone_else_wrote(real):
    folder = real / "lerobot/v20-groot-picknplace/data/chunk-000"
    dataset = offlinekit.open(folder, map={"observations": "observation.state"})
    assert dataset.lengths.tolist() == [416, 470, 470, 412, 328]
    first = pq.read_table(folder / "episode_000000.parquet")
    assert dataset["actions"][:416].tolist() == first["action"].to_pylist()


def test_a_log_past_the_limit_is_not_written_over(run):
    for number in range(3):
        saved("obs,action\n1,2\n3,4\n", f"logs/e{number}.csv")
    run("convert", "logs", "--limit", "1", "-o", "logs/e2.csv", status=1)
    assert Path("logs/e2.csv").read_text() == "obs,action\n1,2\n3,4\n"
    assert offlinekit.open("logs").manifest.sources[0].size == 3 * 19
