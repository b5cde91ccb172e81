"""A hub on this machine that serves one folder. Like the real one, it sends weights from a second host."""

import hashlib
import json
import os
import re
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

from huggingface_hub import constants, hf_api

from coli.checkpoint import download

MODEL = "maker/tiny"


class Transfer(NamedTuple):
    """A request for weights."""

    file: str
    start: int
    size: int
    token: str | None


class Hub:
    """`fault(transfer)` may answer with cut, stall, slow, drop, whole, expire, or (status, headers)."""

    def __init__(self, folder):
        self.folder, self.model, self.commit, self.signature = folder, MODEL, "c" * 40, 0
        self.fault, self.api_fault = lambda _transfer: None, lambda: None
        self.requests, self.transfers, self.sent = [], [], 0
        self.lock, self.closing = threading.Lock(), threading.Event()

    def environment(self, scratch):
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith("HF_")},
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(scratch / "hub"),
            "COLI_HOME": str(scratch / "home"),
            "no_proxy": "127.0.0.1",
        }

    def stand_in(self, scratch, monkeypatch):
        """For this process too."""
        self.env = self.environment(scratch)
        for owner, name, value in [
            (constants, "ENDPOINT", self.url),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", self.url + "/{repo_id}/resolve/{revision}/{filename}"),
            (constants, "HF_HUB_CACHE", str(scratch / "hub" / "hub")),
            (constants, "HF_HUB_OFFLINE", False),
            (hf_api.api, "endpoint", self.url),
            (download, "FIRST_WAIT", 1e-5),
            (download, "BATCH_BYTES", 100_000),
        ]:
            monkeypatch.setattr(owner, name, value)
        for name in ("no_proxy", "COLI_HOME"):
            monkeypatch.setenv(name, self.env[name])
        monkeypatch.setenv("HF_TOKEN", "made-up")


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with suppress(ConnectionError):  # the client was killed
            super().handle()

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


class _Api(_Handler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(f"{self.command} {path}")
        files = (file for file in hub.folder.rglob("*") if file.is_file())
        sizes = {file.relative_to(hub.folder).as_posix(): file.stat().st_size for file in files}
        name = path.partition("/resolve/")[2].partition("/")[2]
        commit = (re.findall("[0-9a-f]{40}", path) or [hub.commit])[0]
        if fault := hub.api_fault():
            return self.answer(*fault)
        if f"/{hub.model}" not in path:
            return self.answer(404, body=b"{}")
        if "/tree/" in path:
            entries = [{"type": "file", "path": n, "size": s, "oid": _tag(n)} for n, s in sizes.items()]
            return self.answer(200, body=json.dumps(entries).encode())
        if path.startswith("/api/"):
            return self.answer(200, body=json.dumps({"id": hub.model, "sha": commit}).encode())
        if name not in sizes:
            return self.answer(404)
        headers = {"ETag": _tag(name), "X-Repo-Commit": commit}
        if not name.endswith(".safetensors"):
            return self.answer(200, headers, (hub.folder / name).read_bytes())
        location = f"{hub.storage_url}/{name}?{hub.signature}"
        return self.answer(302, headers | {"X-Linked-Size": sizes[name], "Location": location})


class _Storage(_Handler):
    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        path = hub.folder / url.path[1:]
        size, wanted = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, stop = (int(wanted[1]), int(wanted[2] or size - 1) + 1) if wanted else (0, size)
        if self.command == "HEAD":
            return self.answer(200, {"Content-Length": size})
        with hub.lock:
            hub.transfers.append(Transfer(path.name, start, stop - start, self.headers["Authorization"]))
            fault = hub.fault(hub.transfers[-1])
            hub.signature += fault == "expire"
        if url.query != str(hub.signature):
            return self.answer(403)
        if isinstance(fault, tuple):
            return self.answer(*fault)
        self.close_connection = fault in ("cut", "stall", "drop")
        if fault == "drop":
            return None
        if fault == "whole" or not wanted:
            start, stop = 0, size
            self.answer(200, {"Content-Length": size})
        else:
            extent = f"bytes {start}-{stop - 1}/{size}"
            self.answer(206, {"Content-Length": stop - start, "Content-Range": extent})
        stop = (start + stop + 1) // 2 if fault in ("cut", "stall") else stop
        step = (stop - start) // 8 + 1 if fault == "slow" else 1 << 20
        with path.open("rb") as file:
            for at in range(start, stop, step):
                with hub.lock:
                    hub.sent += min(step, stop - at)
                self.connection.sendfile(file, at, min(step, stop - at))
                time.sleep(0.01 * (fault == "slow"))
        return fault == "stall" and hub.closing.wait()


def _tag(name):
    return hashlib.sha1(name.encode()).hexdigest()


@contextmanager
def serving(folder):
    hub = Hub(folder)
    with ExitStack() as cleanup:
        for attribute, handler in (("url", _Api), ("storage_url", _Storage)):
            server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
            server.hub = hub
            setattr(hub, attribute, f"http://127.0.0.1:{server.server_port}")
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            cleanup.callback(server.shutdown)
        cleanup.callback(hub.closing.set)
        yield hub
