"""The hub's own client, against a stand-in hub on this machine."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from support import contents, refusal, run_coli

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        self.server.requests.append(f"{self.command} {path}")
        status, body = 200, files.get(path.rpartition("/")[2])
        if "/maker/tiny" not in path:
            status, body = 404, b"{}"
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": n, "size": len(c), "oid": digest(c)} for n, c in files.items()
            ]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "maker/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body),
            "ETag": digest(body),
            "X-Repo-Commit": COMMIT,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(checkpoint, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.requests = {**contents(checkpoint), "pytorch_model.bin": b"unwanted"}, []
        server.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("HF_")},
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "COLI_HOME": str(tmp_path / "home"),
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def ask(model, **options):
    return run_coli("run", "sky", "--max-tokens=8", "-m", model, **options)[0]


def test_a_model_is_fetched_once_and_then_needs_no_hub(hub, container):
    assert ask("maker/tiny", env=hub.env) == ask(container)
    assert not any("pytorch_model" in request for request in hub.requests)
    hub.requests.clear()
    assert ask("maker/tiny", env=hub.env) == ask(container) and not hub.requests


def test_a_container_on_the_hub_runs_where_it_lands(hub, container, tmp_path):
    hub.files = contents(container)
    assert ask("maker/tiny", env=hub.env) == ask(container) and not (tmp_path / "home").exists()


def test_a_dense_model_is_refused_before_its_download(hub):
    hub.files["config.json"] = b'{"model_type": "llama"}'
    assert "dense model" in refusal("run", "sky", "-m", "maker/tiny", env=hub.env)
    assert not any("model.safetensors" in request for request in hub.requests)


def test_a_misspelt_name(hub):
    assert "no such model" in refusal("run", "sky", "-m", "maker/tinny", env=hub.env)


def test_offline(hub):
    environment = {**hub.env, "HF_HUB_OFFLINE": "1"}
    assert "Check the connection" in refusal("run", "sky", "-m", "maker/tiny", env=environment)
