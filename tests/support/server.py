"""A web server on the loopback interface, which can be told to misbehave."""

import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from offlinekit.storage import download


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["Range"]))
        fault = server.faults.pop(0) if server.faults else None
        if callable(fault):
            fault = fault()
        if isinstance(fault, tuple):
            self.send_response(fault[0])
            self.send_header("Retry-After", fault[1])
            self.end_headers()
            return
        if isinstance(fault, int) or self.path not in server.files:
            self.send_error(fault or 404)
            return
        body, start = server.files[self.path], 0
        tag = f'"{zlib.crc32(body)}"'
        if server.resumes and self.headers["If-Range"] == tag:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        if server.resumes:
            self.send_header("ETag", tag)
        if server.tells_size:
            self.send_header("Content-Length", len(body) - start)
        self.end_headers()
        self.wfile.write(body[start : (start + len(body)) // 2 if fault == "cut" else None])

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(monkeypatch):
    """Serve `files`, by path.

    Each request meets the next of `faults`: a status, a status with its Retry-After, or "cut".
    """
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    with HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.faults, server.requests, server.resumes = {}, [], [], True
        server.tells_size = True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
