"""A small stand-in for the Hugging Face Hub, on this machine."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
from safetensors.numpy import save

REPO = "owner/model"
COMMIT = "c0ffee" + "0" * 34
SMALL = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"top_k": 5}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"{}",
    "chat_template.jinja": b"plain",
    "additional_chat_templates/tool_use.jinja": b"tools",
    "model.safetensors.index.json": b'{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}',
}
SHARDS = {f"{name}.safetensors": save({name: np.ones(1000, np.float32)}) for name in "ab"}
UNWANTED = dict.fromkeys(["consolidated.safetensors", "onnx/model.onnx", "pytorch_model.bin", "original/x.json"], b"x")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        place = re.search(r"/(?:resolve|revision)/([^/]*)/?(.*)", self.path)
        revision, filename = map(unquote, place.groups()) if place else ("main", "")
        commit = hub.commit if revision == "main" else hub.branches.get(revision, revision)
        files = hub.files if commit == hub.commit else hub.history.get(commit)
        status, code, body = 200, None, b""
        if REPO not in self.path:
            status, code = 404, "RepoNotFound"
        elif files is None:
            status, code = 404, "RevisionNotFound"
        elif hub.is_rate_limited(self.command, self.path):
            status = 429
        elif "/tree/" in self.path:  # as on some mirrors
            status = 404
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode()
        elif filename in hub.hiccups:
            hub.hiccups.remove(filename)
            status = 503
        elif filename in hub.refusals:
            status, code = hub.refusals[filename]
        else:
            body = files[filename]
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                hub.ranges.append((filename, int(span[1]), int(span[2])))
                if hub.knows_ranges:
                    status, body = 206, body[int(span[1]) : int(span[2]) + 1]
                hub.range_bytes += len(body)
            elif self.command == "GET":
                hub.downloads.append(filename)
        self.send_response(status)
        self.send_header("X-Repo-Commit", commit)
        if status == 429:
            self.send_header("RateLimit", '"api";r=0;t=7')
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-HF-Warning", f"{id(hub)}; You are sending unauthenticated requests.")
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = SMALL | SHARDS | UNWANTED
        self.commit, self.refusals, self.hiccups, self.requests, self.downloads = COMMIT, {}, [], [], []
        self.knows_ranges, self.ranges, self.range_bytes = True, [], 0
        self.history, self.branches = {}, {}  # the files of other commits, and the commits of other branches
        self.is_rate_limited = lambda method, path: False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, files):
        """Moves the main branch to a new commit that changes these files."""
        self.history[self.commit] = self.files
        self.commit, self.files = f"{len(self.history):040x}", self.files | files

    def stop(self):
        self.shutdown()
        self.server_close()


def tensor_names(checkpoint, on_download=None):
    with checkpoint.open_tensors((), on_download) as store:
        return sorted(store.names)
