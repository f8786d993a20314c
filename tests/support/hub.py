"""As much of the Hugging Face hub as a download needs, on loopback, serving folders as repositories."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        owner, name, action, *rest = [
            *path.removeprefix("/api/models").strip("/").split("/"),
            "info",
        ]
        folder = hub.repositories.get(f"{owner}/{name}")
        if folder is None:
            return self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if action == "tree" and rest[0] not in ("main", COMMIT):
            return self.reply(404, b"{}")
        if action == "resolve":
            if rest[1] in hub.failing:
                return self.reply(403, b"{}")
            return self.reply(200, (folder / rest[1]).read_bytes())
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": _oid(data)}
            for name, data in files.items()
        ]
        info = {
            "id": f"{owner}/{name}",
            "sha": hub.newest,
            "siblings": [{"rfilename": name} for name in files],
        }
        self.reply(200, json.dumps(tree if action == "tree" else info).encode())

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        own = {"Content-Length": len(body), "ETag": f'"{_oid(body)}"', "X-Repo-Commit": COMMIT}
        for name, value in (own | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@contextmanager
def serving_hub(repositories):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repositories, hub.requests, hub.failing, hub.newest = repositories, [], set(), COMMIT
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
