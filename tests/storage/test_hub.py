"""The Hub's real client, against a server on 127.0.0.1 that answers as the Hub does."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from urllib.parse import unquote, urlsplit

import pytest

import offlinekit
from offlinekit.storage import download
from offlinekit.storage.remote import is_download, open_remote
from tests.support.data import rollouts, write_hdf5

LOG = "hf://datasets/lab/logs/log.hdf5"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(urlsplit(self.path).path)
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    """`busy` has, by kind of request, the statuses that it gives before it answers."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.commits, self.refs, self.busy = folder, {}, {}, {}

    def push(self, episodes, ref="main"):
        log = write_hdf5(self.folder / "log.hdf5", rollouts([4] * episodes))
        commit = self.refs[ref] = f"{episodes:040x}"
        self.commits[commit] = {".gitattributes": b"\n", "log.hdf5": log.read_bytes()}
        return commit

    def answer(self, path):
        asked = re.fullmatch(r".*/lab/logs/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if not asked:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, name = map(unquote, asked.groups())
        if self.busy.get(kind):
            return self.busy[kind].pop(), {"Retry-After": 0}, b""
        commit = self.refs.get(revision, revision)
        files = self.commits[commit]
        tags = {file: hashlib.sha1(data).hexdigest() for file, data in files.items()}
        if kind == "resolve":
            return 200, {"ETag": f'"{tags[name]}"', "X-Repo-Commit": commit}, files[name]
        tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": tags[f]} for f in files]
        reply = tree if kind == "tree" else {"id": "lab/logs", "sha": commit}
        return 200, {}, json.dumps(reply).encode()

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    # It reads the environment as it is imported, and must stay offline for every other test.
    hf = pytest.importorskip("huggingface_hub", minversion="2.8")
    api = import_module("huggingface_hub.hf_api").api
    server = Hub(tmp_path)
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(hf.constants, name, value)
    monkeypatch.setattr(api, "endpoint", url)
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    yield server
    server.stop()


@pytest.mark.parametrize("kind", ["revision", "tree", "resolve"])
def test_a_busy_hub_is_asked_again(hub, kind):
    hub.push(3)
    assert offlinekit.open(LOG).episodes == 3
    hub.push(5)
    hub.busy[kind] = [429, 503]
    assert offlinekit.open(LOG).episodes == 5


def test_a_hub_that_stays_busy_never_gives_an_old_commit(hub, monkeypatch):
    hub.push(3)
    offlinekit.open(LOG)
    hub.busy["revision"] = [429] * 3
    with pytest.raises(offlinekit.DataError, match=r"429.*HF_HUB_OFFLINE=1"):
        offlinekit.open(LOG)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert offlinekit.open(LOG).episodes == 3


@pytest.mark.warns("earlier-copy")
def test_with_no_network_the_earlier_commit_is_named(hub, caplog):
    commit = hub.push(3)
    offlinekit.open(LOG)
    hub.stop()
    assert offlinekit.open(LOG).episodes == 3 and commit[:12] in caplog.text


@pytest.mark.parametrize("revision", ["refs/pr/1", "refs%2Fpr%2F1", f"{5:040x}"])
def test_a_pull_request(hub, revision):
    hub.push(3)
    commit = hub.push(5, "refs/pr/1")
    address = f"hf://datasets/lab/logs@{revision}/log.hdf5"
    remote = open_remote(address)
    assert remote.commit == commit and is_download(remote.fetch([""]))
    assert offlinekit.open(address).episodes == 5


def test_a_dataset_that_is_absent_or_private(hub):
    with pytest.raises(offlinekit.DataError, match="hf auth login"):
        offlinekit.open("hf://datasets/lab/other")
