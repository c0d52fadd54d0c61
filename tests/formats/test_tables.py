import gzip
import json
from pathlib import Path

import numpy as np
import openpyxl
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
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t").replace(".", ",").replace("1234", "1.234"),
        CSV.replace("1234.5", '"1,234.5"').replace("-", "\N{MINUS SIGN}"),
        CSV.replace(",0,café", ",no,café").replace(",1,b", ",Yes,b"),
        CSV.replace("note\n", "note\nm,m/s,,,,\n"),
        CSV.replace(",0.5,0,", ",50%,0,"),
        CSV + "Total,,,7,,\n# Exported by the logger\n",
        CSV.rstrip(),
        CSV.replace("-2.25", "(2.25)"),
        CSV.replace("note\n", "note\n-,-,-,-,,\n"),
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


@pytest.mark.warns("empty-cells")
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
        ("-2.25", "about 2", "line 3: obs_1 holds 'about 2'"),
        ("-2.25", "#DIV/0!", "line 3: obs_1 holds '#DIV/0!'"),
        (",1,b", ",,b", "line 3: done is empty"),
        ("1234.5", "1,234.5", "line 3 has 7 cells, but line 1 has 6"),
        (",2.5,0,d e\n", ",2.", "line 5, the last, is cut short"),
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
        ("a.csv", "obs,1,2,3\naction,4,5,6\nreward,1,1,1\n", "a row for each field"),
        ("a.json", '{"type": "SampleBatch", "obs": "BCJN"}\n{"obs": "BC"}\n', "RLlib"),
        ("a.csv", "episode,obs\n0,1\n0,2\n,3\n1,4\n", "line 4: episode is empty"),
        ("a.csv", "episode,obs\nn/a,1\n0,2\n", "line 2: episode is empty"),
        ("a.csv", "obs,r\n[1 ... 3],0\n", "line 2: obs .* NumPy cut short"),
        ("a.jsonl", '{"obs": 1}\n\n{"obs": 2', "line 3, the last, is cut short"),
        ("a.jsonl", '{"obs": 1}\n{"obs": "x"}', "line 2: obs holds 'x'"),
        ("a.jsonl", '{"obs": [1, 2]}\n{"obs": [3, "x"]}', "line 2: obs holds 'x'"),
        ("a.jsonl", '# notes\n{"obs": 1}', "line 1, column 1 is not valid JSON"),
        ("a.jsonl", '{"obs": [1]}\n{"obs": [1, 2]}', "line 2: obs .* another length"),
    ],
)
def test_other_cells_that_would_be_misread(name, text, message):
    with pytest.raises(DataError, match=message):
        offlinekit.open(saved(text, name))


@pytest.mark.warns("empty-cells")
def test_an_empty_cell_is_nan_and_is_named_only_where_it_matters(caplog):
    loaded = read(saved("obs,reward,score\n0,1,\n1,n/a,5\n"))
    assert_equal([loaded["rewards"], loaded["infos/score"]], [[1, np.nan], [np.nan, 5]])
    assert "line 3: reward is empty" in caplog.text
    assert "score is empty" not in caplog.text


def test_a_last_row_with_only_the_final_observation(caplog):
    text = "episode,obs,action,reward,done\n0,1,1,0.5,1\n0,2,,,\n1,3,0,1.5,0\n1,4,,,\n"
    loaded = offlinekit.load(saved(text))
    names = ("observations", "next_observations", "actions", "terminals")
    assert [loaded[name].tolist() for name in names] == [[1, 3], [2, 4], [1, 0], [1, 0]]
    assert "is empty" not in caplog.text


@pytest.mark.parametrize("pattern", ["logs/ep_{}.csv", "logs/ep_{}/steps.csv"])
@pytest.mark.warns("skipped-episodes")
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


@pytest.mark.warns("skipped-episodes")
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


@pytest.mark.parametrize(("encoding", "note"), [("cp1252", "café"), ("gbk", "拿起杯子")])
def test_text_is_utf_8_unless_its_encoding_is_named(encoding, note):
    path = saved(f"obs,note\n0.5,{note}\n".encode(encoding))
    with pytest.raises(DataError, match=r"line 2 is not in the encoding utf-8.*encoding="):
        offlinekit.open(path)
    assert read(path, encoding=encoding)["infos/note"] == [note]


@pytest.mark.parametrize(
    ("text", "point", "comma"),
    [
        ("obs;r\n1.200;1\n950;1\n", [1.2, 950], [1200, 950]),
        ("obs;r\n1,200;1\n950;1\n", [1200, 950], [1.2, 950]),
    ],
)
def test_a_mark_that_may_be_of_thousands_is_refused_until_it_is_settled(text, point, comma):
    with pytest.raises(DataError, match=r"line 2: obs holds .*decimal="):
        offlinekit.open(saved(text))
    for mark, other, values in (("point", "0.5", point), ("comma", "0,5", comma)):
        assert read(saved(text), decimal=mark)["observations"] == values
        assert read(saved(text.replace(";1\n", f";{other}\n")))["observations"] == values


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "007", "07", "07"],
        ["1.1", "1.1", "1.10", "1.10"],
        ["0", "", "1", ""],
        ["yes", "yes", "true", "true"],
        ["1e3", "1e3", "1000", "1000"],
        [f"{10**20}"] * 2 + [f"{10**20 + 1}"] * 2,
    ],
)
def test_ids_are_text_and_merged_ones_reach_down(ids):
    rows = "".join(f"{name},{row}.5\n" for row, name in enumerate(ids))
    assert offlinekit.open(saved(f"episode,obs\n{rows}")).lengths.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("name", "values", "lengths"),
    [
        ("note", "aaaa", [2, 2]),
        ("episode", "0000", [2, 2]),
        ("episode", "0111", [1, 3]),
        ("step", "0101", [2, 2]),
        ("step", "0123", [4]),
    ],
)
def test_a_header_that_comes_again_ends_an_episode_unless_that_goes_on(name, values, lengths):
    rows = [f"{row}.5,{value}\n" for row, value in enumerate(values)]
    text = "".join([f"obs,{name}\n", *rows[:2], f"\ufeffobs,{name}\n", *rows[2:]])
    assert offlinekit.open(saved(text)).lengths.tolist() == lengths
    saved(text, "logs/a.csv")
    assert offlinekit.open("logs").lengths.tolist() == lengths


@pytest.mark.parametrize("tasks", [["sum", "sum", "b", "b"], ["sum", "", "b", ""]])
def test_a_task_for_each_episode_is_an_episode_column(tasks):
    rows = "".join(f"{task},{row // 2},{row}.5\n" for row, task in enumerate(tasks))
    path = saved(f"task,episode,obs\n{rows}")
    assert offlinekit.open(path).columns["attrs/task"].tolist() == ["sum", "b"]
    assert offlinekit.select(path, where="language == 'b'")["observations"][:].tolist() == [
        2.5,
        3.5,
    ]


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
@pytest.mark.warns("skipped-episodes")
def test_a_file_that_was_cut_short_keeps_its_whole_episodes(name):
    text = CSV if name == "log.csv" else "\n".join(map(json.dumps, STEPS))
    dataset = offlinekit.open(saved(text[:-9], name), on_error="skip")
    assert dataset["observations"][:].tolist() == EXPECTED["observations"][:2]
    assert len(dataset.manifest.sources[0].skipped) == 1


def test_rows_with_no_action_that_are_not_every_episodes_last_are_refused():
    path = saved("episode,obs,action\n0,1,1\n0,2,0\n1,3,0\n1,4,\n")
    with pytest.raises(DataError, match=r'last_row="final".*last_row="step"'):
        offlinekit.open(path)
    assert read(path, last_row="final")["observations"] == [1, 3]


def test_first_rows_with_no_action_are_only_observations():
    loaded = offlinekit.load(saved("episode,obs,action,r\n0,1,,\n0,2,7,1\n1,3,,\n1,4,8,2\n"))
    names = ("observations", "next_observations", "actions")
    assert [loaded[name].tolist() for name in names] == [[1, 3], [2, 4], [7, 8]]


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def test_a_workbook_reads_as_its_csv_does():
    rows = [[*obs, *rest[:3], rest[-1]] for obs, *rest in zip(*EXPECTED.values(), strict=True)]
    header, notes = HEADER.split(","), [["Recorded on", "Monday"]]
    book = workbook(notes=notes, log=[["Run 7"], [], header, *rows, ["Total", None, None, 7]])
    book["log"].merge_cells("A1:F1")
    book.save("log.xlsx")
    assert read("log.xlsx") == EXPECTED
    workbook(first=[header, *rows[:2]], second=[header, *rows[2:]]).save("two.xlsx")
    assert read("two.xlsx") == EXPECTED
    workbook(log=[header, *rows], summary=[["episode", "reward"], [0, 2]]).save("both.xlsx")
    with pytest.raises(DataError, match='sheet="log"'):
        offlinekit.open("both.xlsx")
    assert read("both.xlsx", sheet="log") == EXPECTED
    with pytest.raises(DataError, match="cannot be read"):
        offlinekit.open(saved(Path("log.xlsx").read_bytes()[:900], "cut.xlsx"))


@pytest.mark.parametrize("seed", range(5))
def test_plain_and_quoted_numbers_are_the_same_to_the_last_bit(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(20, 2)) * 10.0 ** rng.integers(-20, 20, (20, 2))
    for quote in ("", '"'):
        rows = "".join(f"{quote}{x!r}{quote},{y!r},{seed}\n" for x, y in values.tolist())
        dataset = offlinekit.open(saved(f"obs_0,obs_1,action\n{rows}"))
        assert_array_equal(dataset["observations"][:], values, strict=True)
        assert dataset["actions"].dtype == np.int64


@pytest.mark.parametrize(
    ("title", "time", "rate"),
    [
        ("timestamp", lambda step: f"{step / 30:.3f}", 30),
        ("time", lambda step: step / 29.97, 29.97),
        ("time (ms)", lambda step: 50 * step, 20),
        ("timestamp", lambda step: 1_700_000_000_000_000_000 + step * 10**8, 10),
        ("Timestamp", lambda step: f"2024-05-01T10:00:{step / 5:04.1f}Z", 5),
        ("time", lambda step: 50 * step, None),
        ("time", lambda step: 1.5**step / 1e9, None),
    ],
)
def test_times_give_the_rate_if_they_are_even_and_their_unit_is_known(title, time, rate):
    rows = "".join(f"{row // 40},{time(row % 40)},{row}.5\n" for row in range(80))
    path = saved(f"episode,{title},obs\n{rows}")
    assert offlinekit.open(path).manifest.sources[0].fps == rate
    assert offlinekit.open(path, fps=7).manifest.sources[0].fps == 7


def test_times_in_a_fields_own_file_are_no_part_of_the_field():
    saved("time,x,y\n0.0,1,2\n0.5,3,4\n", "logs/observations.csv")
    saved("u\n5\n6\n", "logs/actions.csv")
    dataset = offlinekit.open("logs")
    assert dataset.paths("observations") == ["observations/x", "observations/y"]
    assert (dataset["actions"][:].tolist(), dataset.manifest.sources[0].fps) == ([5, 6], 2)
