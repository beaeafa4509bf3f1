"""Loopback servers that answer as the Hugging Face hub does."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from checkpoints import Checkpoint
from support import ggkit, refusal

COMMIT = "c0" * 20
SOURCE = "hf:acme/test"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, headers=(), body=b"", limit=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.hub.sent += len(body[:limit])
            self.wfile.write(body[:limit])

    def send_file(self, name, headers):
        hub = self.server.hub
        data = hub.damaged.get(name, hub.files[name])
        limit = hub.limits.pop(0) if hub.limits and name.endswith(".safetensors") else None
        if not (hub.ranges and "Range" in self.headers):
            return self.reply(200, headers, data, limit)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        place = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        self.reply(206, {**headers, "Content-Range": place}, data[first : last + 1], limit)

    def send_listing(self):
        hub, names = self.server.hub, sorted(self.server.hub.files)
        if not self.path.startswith(f"/api/models/acme/test/{hub.listing}/"):
            return self.reply(404)
        if hub.listing == "revision":
            return self.reply(200, body=json.dumps(dict(siblings=[dict(rfilename=name) for name in names])).encode())
        first = int(self.path.partition("cursor=")[2] or 0)
        page = [dict(type="file", path=name) for name in names[first : first + 3]]
        link = f'<{url(self.server)}{self.path.split("?")[0]}?recursive=true&cursor={first + 3}>; rel="next"'
        self.reply(200, {"Link": link} if first + 3 < len(names) else {}, json.dumps(page).encode())

    def do_GET(self):
        hub, content_network = self.server.hub, self.server is self.server.hub.network
        *_, revision, name = map(unquote, self.path.split("/", 5 if not content_network else 2))
        hub.log.append((content_network, self.command, name, self.headers["Authorization"], self.headers["Range"]))
        if failures := hub.failures.get((self.command, name)):
            status, headers = failures.pop(0)
            if status:
                return self.reply(status, headers)
        if self.path.startswith("/api/") and ("?recursive=true" in self.path or "/revision/" in self.path):
            return self.send_listing()
        if self.path.startswith("/api/models/acme/test/tree/"):
            folder = name.split("/")[-1]
            listing = [dict(type="file", path=file) for file in hub.files if file.startswith(folder + "/")]
            return self.reply(200, body=json.dumps(listing).encode()) if listing else self.reply(404)
        if content_network:  # Its addresses are signed for GET.
            return self.send_file(name, {"ETag": '"not-a-hash"'}) if self.command == "GET" else self.reply(403)
        if self.path.startswith("/acme/old-name/"):
            return self.reply(307, {"Location": self.path.replace("old-name", "test")})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401)
        if not self.path.startswith("/acme/test/resolve/") or revision not in hub.revisions or name not in hub.files:
            return self.reply(404)
        data, headers = hub.files[name], {"X-Repo-Commit": hub.commit}
        if name.endswith((".safetensors", ".gguf")):
            headers |= {"X-Linked-ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
            return self.reply(302, {**headers, "Location": f"{url(hub.network)}/signed/{name}"})
        git_hash = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        self.send_file(name, {**headers, "ETag": hub.etag or f'W/"{git_hash}"'})

    do_HEAD = do_GET


def url(server):
    return f"http://127.0.0.1:{server.server_port}"


def serve():
    pair = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in pair:
        server.handle_error = lambda *_: None  # A client may hang up once it has enough.
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield pair
    for server in pair:
        server.shutdown()


class Hub:
    """One repository. Large files are redirected to a second server, which stands for the content network."""

    def __init__(self, servers, folder):
        self.front, self.network = servers
        self.front.hub = self.network.hub = self
        self.model = Checkpoint(folder / "model")
        self.publish(self.model)
        self.revisions, self.commit, self.token, self.etag, self.ranges = ["main", COMMIT], COMMIT, None, None, True
        self.log, self.sent, self.limits, self.damaged = [], 0, [], {}
        self.failures = {}  # By method and name, the status and headers of the next replies. Status 0 is no failure.
        self.listing = "tree"  # The service that lists a whole repository, if any.
        self.out, self.home = folder / "out.gguf", folder / "home"
        self.cache = self.home / "hub" / "models--acme--test"
        self.snapshot = self.cache / "snapshots" / COMMIT
        self.env = {name: "" for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))}
        self.env |= dict(HF_ENDPOINT=url(self.front), HF_HOME=str(self.home), no_proxy="*", TMPDIR=str(folder))
        self.env |= dict(XDG_CACHE_HOME=str(folder / "cache"))

    def publish(self, model):
        self.files = {path.name: path.read_bytes() for path in model.folder.iterdir()}

    def convert(self, *flags, source=SOURCE, **env):
        self.log.clear()
        return ggkit("convert", source, self.out, "--force", *flags, env=self.env | env)

    def refusal(self, source=SOURCE, status=1, **env):
        self.out.unlink(missing_ok=True)
        return refusal("convert", source, self.out, env=self.env | env, status=status)

    def downloads(self):
        return {name for _, method, name, *_ in self.log if method == "GET" and name in self.files}

    def fail(self, method, name, *statuses):
        self.failures[method, name] = [(status, {"Retry-After": 0}) for status in statuses]

    def new_commit(self):
        self.publish(self.model.edit(rms_norm_eps=0.5))
        self.commit = self.revisions[1] = "d1" * 20

    def ref(self):
        return (self.cache / "refs" / "main").read_text()

    def converted_right(self):
        return self.out.read_bytes() == self.model.bytes()
