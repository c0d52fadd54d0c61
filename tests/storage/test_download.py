import time
from contextlib import contextmanager
from email.utils import formatdate

import pytest

from offlinekit import DataError, UsageError
from offlinekit.base.messages import showing_progress
from offlinekit.storage.download import download
from tests.support.server import serving

BODY = bytes(range(256)) * 4


def only_the_body(path, url):
    return None if sorted(path.read_bytes()) == sorted(BODY) else "it is something else"


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as server:
        server.files["/a"] = BODY
        yield server


@pytest.fixture
def fetch(server, tmp_path):
    def run(*names):
        urls = [f"{server.url}/{name}" for name in names or "a"]
        download(urls, tmp_path / "out", only_the_body, "Try a mirror.")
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


@pytest.mark.parametrize(
    ("first", "faults"), [("missing", []), ("page", []), ("down", [503] * 3), ("a", [(429, 9000)])]
)
def test_the_next_address_is_tried_whatever_is_wrong_with_one(server, fetch, first, faults):
    server.files["/page"], server.faults = b"<html>Sign in</html>", list(faults)
    assert fetch(first, "a") == BODY
    assert [path for path, _ in server.requests] == [f"/{first}"] * max(1, len(faults)) + ["/a"]


def test_a_file_that_is_not_valid_is_not_kept_and_each_cause_is_told(server, fetch, tmp_path):
    server.files["/page"] = b"<html>Sign in</html>"
    with pytest.raises(DataError, match=r"/page: .*something else\.\n.*/b: .*404.* Try a mirror"):
        fetch("page", "b")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("resumes", "asked"), [(True, "bytes=512-"), (False, None)])
def test_a_drop_is_noticed_where_no_size_was_told(server, fetch, resumes, asked):
    server.faults, server.tells_size, server.resumes = ["cut"], False, resumes
    assert fetch() == BODY
    assert server.requests == [("/a", None), ("/a", asked)]


@pytest.mark.parametrize("as_date", [False, True])
def test_it_waits_for_as_long_as_the_server_asks(server, fetch, monkeypatch, as_date):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    server.faults = [(429, formatdate(time.time() + 200, usegmt=True) if as_date else 200)]
    assert fetch() == BODY
    assert pauses == [pytest.approx(200, abs=60)]


def test_only_web_addresses_are_taken(tmp_path):
    (tmp_path / "a").write_bytes(BODY)
    with pytest.raises(UsageError, match="http"):
        download([(tmp_path / "a").as_uri()], tmp_path / "out", lambda path, url: None, "")
