"""Ids, local and remote. The remote is a small Hugging Face hub on this machine."""

import hashlib
import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

import offlinekit
from offlinekit import DataError
from offlinekit.formats.minari.ids import listed_ids
from tests.support import processes

REPOSITORY, COMMIT = "local/lab", "c" * 40
DATA, METADATA = "counter-v0/data/main_data.hdf5", "counter-v0/data/metadata.json"
NAMESPACE = "namespace_metadata.json"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.do_HEAD()
        self.wfile.write(body)

    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        body = self.content(path)
        self.send_response(404 if body is None else 200)
        body = body or b""
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def content(self, path):
        files = self.server.files
        if "/resolve/" in path:
            return files.get(path.split("/resolve/")[1].partition("/")[2])
        if path == "/api/datasets":
            reply = [{"id": REPOSITORY}]
        elif "/tree/" in path:
            reply = [
                {"type": "file", "path": name, "size": len(body or b""), "oid": COMMIT}
                for name, body in files.items()
            ]
        else:
            reply = {"id": REPOSITORY, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
        return json.dumps(reply).encode()

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(recorded, tmp_path, monkeypatch):
    """Serves lab/counter-v0."""
    data = recorded("0.5.3/hdf5-v0", tmp_path / "served") / "data"
    metadata = json.loads((data / "metadata.json").read_text()) | {"dataset_id": "lab/counter-v0"}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        server.files = {
            NAMESPACE: b'{"datasets": ["lab/counter-v0"]}',
            METADATA: json.dumps(metadata).encode(),
            DATA: (data / "main_data.hdf5").read_bytes(),
        }
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("MINARI_REMOTE", "hf://local")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def command(*arguments):
    """Run offlinekit with the Hub switched on, and only with this test's own server as the Hub.

    Hugging Face's client reads its settings when it is imported, so each run is a new process, and
    the process of the tests stays offline.
    """
    endpoint = os.environ["HF_ENDPOINT"]
    assert urlsplit(endpoint).hostname == "127.0.0.1"
    online = {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0"}
    return processes.command(*arguments, env=os.environ | online)


def test_local_ids_need_no_network(recorded, root, hub):
    for id in ("lab/deep/counter-v1", "flat-v0"):
        recorded("0.4.3/toy-counter-v0", root / id)
        assert offlinekit.open(id).steps == 5
    (root / "lab/loop").symlink_to(root)
    (root / "lab/empty-v0").mkdir()
    assert listed_ids() == {id: root / id for id in ("flat-v0", "lab/deep/counter-v1")}
    with pytest.raises(DataError, match="Did you mean flat-v0"):
        offlinekit.open("flatt-v0")
    with pytest.raises(DataError, match="no such file"):
        offlinekit.open("../flat-v0")
    assert not hub.requests


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_download_and_refresh(root, hub, tmp_path):
    done = command("convert", "lab/counter-v0", "-o", tmp_path / "out.hdf5")
    assert (done.returncode, done.stdout) == (0, "")
    assert offlinekit.open(tmp_path / "out.hdf5").lengths.tolist() == [3, 2]
    assert files_under(root / "lab") == sorted(hub.files)
    assert (root / "lab/namespace_metadata.json").read_bytes() == hub.files[NAMESPACE]
    hub.requests.clear()
    (root / "lab" / DATA).write_bytes(b"damaged")
    with pytest.raises(DataError, match="not an HDF5 file"):
        offlinekit.open("lab/counter-v0")
    assert not hub.requests
    assert command("info", "lab/counter-v0", "--refresh").returncode == 0
    assert offlinekit.open("lab/counter-v0").steps == 5


def test_an_address_finds_the_local_copy(recorded, root, hub):
    recorded("0.5.3/hdf5-v0", root / "lab/counter-v0")
    assert offlinekit.open("hf://local/lab/counter-v0").steps == 5 and not hub.requests


def test_a_failed_download_leaves_things_as_they_were(recorded, root, hub):
    hub.files[DATA] = None
    earlier = recorded("0.4.3/toy-counter-v0", root / "lab/counter-v0")
    before = sorted(root.rglob("*"))
    done = command("info", "lab/counter-v0", "--refresh")
    assert done.returncode == 1 and "lab/counter-v0: it cannot be downloaded" in done.stderr
    assert sorted(root.rglob("*")) == before
    assert offlinekit.open(earlier).steps == 5


def test_a_mistyped_id(recorded, root):
    recorded("0.4.3/toy-counter-v0", root / "lab/counter-v0")
    said = command("info", "lob/countr-v0").stderr
    assert "no data for it" in said and "Did you mean lab/counter-v0" in said
    assert [path.name for path in root.iterdir()] == ["lab"]


def test_remote_ids(recorded, root):
    recorded("0.4.3/toy-counter-v0", root / "mine-v0")
    listed = command("list", "--remote").stdout
    assert "lab/counter-v0" in listed and "mine-v0" in listed


def test_without_minari(monkeypatch, recorded, root):
    monkeypatch.setitem(sys.modules, "minari", None)
    recorded("0.5.3/hdf5-v0", root / "lab/counter-v0")
    assert offlinekit.open("lab/counter-v0").steps == 5
    shutil.rmtree(root / "lab")
    with pytest.raises(DataError, match=r"needs minari.*pip install"):
        offlinekit.open("lab/counter-v0")
