"""One folder, served on the loopback interface as a web site, an S3 bucket and a GCS bucket.

It answers the few requests that reading takes. The clients are the real ones.
"""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

import fsspec.config

from offlinekit.storage import download

SCHEMES = ("http", "s3", "gs")


def _tag(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        route, query = unquote(address.path), dict(parse_qsl(address.query))
        if self.server.is_down:
            return self.reply(503)
        if match := re.fullmatch(r"(/download)?/storage/v1/b/bucket/o/?(.*)", route):
            return self.send_file(match[2]) if match[1] else self.describe_for_gcs(match[2], query)
        name = route.removeprefix("/bucket").strip("/")
        if "list-type" in query:
            return self.list_for_s3(query)
        if "aiohttp" in self.headers["User-Agent"] and (self.server.folder / name).is_dir():
            return self.list_as_page(self.server.folder / name)
        return self.send_file(name)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=(), sent=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def send_file(self, name):
        server, path = self.server, self.server.folder / name
        if not path.is_file():
            return self.reply(404)
        data, status, start = path.read_bytes(), 200, 0
        headers = {"Content-Type": "application/octet-stream"}
        headers |= {"ETag": f'"{_tag(path)}"'} if server.has_tags else {}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if wanted and server.has_ranges:
            start, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
            data, status = data[start : last + 1], 206
        if self.command == "HEAD":
            return self.reply(status, data, headers)
        if server.fails_from is not None and start >= server.fails_from:
            return self.reply(403)
        server.sent.append((name, start))
        return self.reply(status, data, headers, server.cuts.pop() if server.cuts else None)

    def objects(self, query):
        """Return the files under a prefix by key, and the prefixes that a delimiter stops at."""
        prefix, folder = query.get("prefix", ""), self.server.folder
        files = {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}
        files = {key: path for key, path in files.items() if key.startswith(prefix)}
        nested = {key for key in files if "delimiter" in query and "/" in key[len(prefix) :]}
        prefixes = {key[: key.index("/", len(prefix)) + 1] for key in nested}
        return {key: path for key, path in files.items() if key not in nested}, sorted(prefixes)

    def list_for_s3(self, query):
        files, prefixes = self.objects(query)
        entries = [
            f"<Contents><Key>{escape(key)}</Key><Size>{path.stat().st_size}</Size>"
            f'<ETag>"{_tag(path)}"</ETag></Contents>'
            for key, path in files.items()
        ]
        entries += [f"<CommonPrefixes><Prefix>{p}</Prefix></CommonPrefixes>" for p in prefixes]
        body = f"<KeyCount>{len(entries)}</KeyCount>{''.join(entries)}"
        self.reply(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())

    def describe_for_gcs(self, name, query):
        def item(key, path):
            generation, size = str(int(_tag(path)[:12], 16)), str(path.stat().st_size)
            return {"kind": "storage#object", "name": key, "size": size, "generation": generation}

        if not name:
            files, prefixes = self.objects(query)
            items = [item(*file) for file in files.items()]
            found = {"kind": "storage#objects", "items": items, "prefixes": prefixes}
        elif (self.server.folder / name).is_file():
            found = item(name, self.server.folder / name)
        else:
            return self.reply(404)
        return self.reply(200, json.dumps(found).encode(), {"Content-Type": "application/json"})

    def list_as_page(self, folder):
        names = [quote(path.name) + "/" * path.is_dir() for path in folder.iterdir()]
        links = (f'<a href="{name}">' for name in ["../", "?C=M;O=A", "%2E%2E/up", *names])
        self.reply(200, "".join(links).encode(), {"Content-Type": "text/html"})

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_folder(folder, cache, monkeypatch):
    """Serve `folder`, and point every client at it, with no credentials to be found or asked for.

    `sent` lists the name and first byte of each download. `cuts` are lengths after which replies
    break off, and `fails_from` a byte from which they are refused.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        host = f"http://127.0.0.1:{server.server_port}"
        server.folder, server.sent, server.cuts, server.fails_from = folder, [], [], None
        server.has_tags, server.has_ranges, server.is_down = True, True, False
        server.bases = {"http": f"{host}/bucket", "s3": "s3://bucket", "gs": "gs://bucket"}
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        for name, value in {
            "OFFLINEKIT_CACHE": cache,
            "no_proxy": "127.0.0.1",
            "NETRC": os.devnull,
            "AWS_ENDPOINT_URL": host,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
            "STORAGE_EMULATOR_HOST": host,
            "NO_GCE_CHECK": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }.items():
            monkeypatch.setenv(name, str(value))
        for protocol in ("gs", "gcs"):
            monkeypatch.setitem(fsspec.config.conf, protocol, {"token": "anon"})
        monkeypatch.setattr(download, "PAUSES", (0, 0))
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
