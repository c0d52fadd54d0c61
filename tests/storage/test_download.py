from contextlib import contextmanager

import pytest

from offlinekit import DataError, UsageError
from offlinekit.core.feedback import showing_progress
from offlinekit.storage.download import download
from tests.support.server import serving

BODY = bytes(range(256)) * 4


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as server:
        server.files["/a"] = BODY
        yield server


@pytest.fixture
def fetch(server, tmp_path):
    def run(*names, require_valid=lambda path, url: None):
        urls = [f"{server.url}/{name}" for name in names or "a"]
        download(urls, tmp_path / "out", require_valid, "Try a mirror.")
        return (tmp_path / "out").read_bytes()

    return run


def test_progress_is_told_in_bytes(fetch):
    bars, amounts = [], []

    @contextmanager
    def bar(*arguments):
        bars.append(arguments)
        yield amounts.append

    with showing_progress(bar):
        assert fetch() == BODY
    assert (bars, sum(amounts)) == ([("out", 1024, "B")], 1024)


def test_it_goes_on_from_each_drop_for_as_long_as_it_gains(server, fetch):
    server.faults = ["cut", 503, "cut", "cut"]
    assert fetch() == BODY
    ranges = [asked for _, asked in server.requests]
    assert ranges == [None, "bytes=512-", "bytes=512-", "bytes=768-", "bytes=896-"]


def test_it_starts_again_where_the_server_cannot_go_on(server, fetch):
    server.faults, server.resumes = ["cut"], False
    assert fetch() == BODY
    assert server.requests == [("/a", None)] * 2


def test_two_versions_of_a_file_are_never_spliced(server, fetch):
    server.faults = ["cut", lambda: server.files.update({"/a": BODY[::-1]})]
    assert fetch() == BODY[::-1]


@pytest.mark.parametrize(
    ("faults", "cause"),
    [(["cut"] * 3, "closed after 512 of 1,024 bytes"), ([503] * 3, "503"), ([403], "403")],
)
def test_a_failure_leaves_the_old_file_and_nothing_else(server, fetch, tmp_path, faults, cause):
    (tmp_path / "out").write_bytes(b"old")
    server.faults, server.resumes = list(faults), False
    with pytest.raises(DataError, match=f"/a: cannot be downloaded: .*{cause}.* Try a mirror"):
        fetch()
    assert len(server.requests) == len(faults)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("out", b"old")]


def test_the_next_address_is_tried_where_one_has_no_such_file(server, fetch):
    assert fetch("missing", "a") == BODY
    assert [path for path, _ in server.requests] == ["/missing", "/a"]


def test_a_file_that_is_not_valid_is_not_kept(fetch, tmp_path):
    def refuse(path, url):
        raise DataError(f"{len(path.read_bytes())} bytes of nonsense.")

    with pytest.raises(DataError, match=r"1024 bytes of nonsense\. Try a mirror"):
        fetch(require_valid=refuse)
    assert not any(tmp_path.iterdir())


def test_only_web_addresses_are_taken(tmp_path):
    (tmp_path / "a").write_bytes(BODY)
    with pytest.raises(UsageError, match="http"):
        download([(tmp_path / "a").as_uri()], tmp_path / "out", lambda path, url: None, "")
