import json

import pytest

import offlinekit
from offlinekit.base.messages import DataError
from tests.support import droid
from tests.support.rules import assert_canonical, manifest_of


@pytest.mark.warns("droid-no-instruction", "skipped-episodes")
def test_a_batch_with_gaps_finishes_and_lists_them(tmp_path, run):
    folders = [droid.episode_folder(tmp_path / "tree", seed) for seed in range(3)]
    for seed, frames in enumerate([4, 4, None]):
        droid.write_episode(folders[seed], 4, seed=seed, frames=frames)
    annotations = {droid.uuid_of(seed): {"language_instruction1": "Wipe it"} for seed in (0, 2)}
    (tmp_path / "words.json").write_text(json.dumps(annotations))

    said = run("convert", "tree", "-o", "out.hdf5", "--language", tmp_path / "words.json").stderr
    arrays = assert_canonical("out.hdf5")
    assert arrays["episodes/language"].tolist() == [b"Wipe it", b""]
    assert arrays["episodes/missing/language"].tolist() == [False, True]
    frames = offlinekit.open("out.hdf5")["observations/images/wrist"][:]
    assert droid.frame_numbers(frames) == [0, 1, 2, 3] * 2
    assert "no instruction for 1 episode" in said and folders[1].name in said
    assert f"{folders[2].name}: has no pictures" in said
    assert str(tmp_path) not in json.dumps(manifest_of("out.hdf5"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_instruction_is_kept(tmp_path, encoding):
    droid.write_tree(tmp_path / "tree", 3, 2)
    annotations = {
        droid.uuid_of(0): {"language_instruction2": "Zwei", "language_instruction1": "Öffnen"},
        droid.uuid_of(1): "Plain text",
        droid.uuid_of(2): {"language_instruction1": " ", "language_instruction3": "Third"},
    }
    words = tmp_path / "words.json"
    words.write_text(json.dumps(annotations, ensure_ascii=False), encoding)
    dataset = offlinekit.open(tmp_path / "tree", language=words)
    assert dataset.columns["language"].tolist() == ["Öffnen", "Plain text", "Third"]
    assert dataset.columns["attrs/language2"].tolist() == ["Zwei", "", ""]
    assert dataset.missing["attrs/language2"].tolist() == [False, True, True]
    assert "language" not in dataset.missing


@pytest.mark.parametrize(
    ("text", "message"),
    [("[1]", "no instructions"), ('{"a": {"serial": "1"}}', "no instructions"), ("{", "line 1")],
)
def test_another_kind_of_file_is_refused(tmp_path, text, message):
    (tmp_path / "words.json").write_text(text)
    with pytest.raises(DataError, match=f"words.json.*{message}"):
        offlinekit.open(droid.write_episode(tmp_path / "one"), language=tmp_path / "words.json")
