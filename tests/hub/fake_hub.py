"""A Hugging Face hub and its file host on loopback, with faults to order."""

import hashlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

LARGE = (".safetensors", ".parquet", ".gguf")  # kept on the file host, under their SHA-256


def etag_of(name, content):
    if name.endswith(LARGE):
        return hashlib.sha256(content).hexdigest()
    return git_hash(content)


def git_hash(content):
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


@dataclass
class Request:
    host: str  # "hub" or "files"
    method: str
    path: str
    headers: object
    query: dict  # or the form


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    cut_at: int | None = None  # bytes of the body that are sent
    hold: threading.Event | None = None  # keeps the connection open until it is set


def refusal(status, code="", message=""):
    return Reply(status, {"X-Error-Code": code, "X-Error-Message": message, "Retry-After": 0})


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        url = urlsplit(self.path)
        request = Request(self.server.role, self.command, unquote(url.path), self.headers, parse_qs(url.query))
        if self.command == "POST":
            request.query = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        reply = self.server.hub.answer(request, url.path)
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: reply.cut_at])
        if reply.hold:
            reply.hold.wait(30)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


class FakeHub:
    def __init__(self):
        self.revisions = {}  # (repo, revision or commit) to commit
        self.commits = {}  # commit to {name: bytes}
        self.tokens = {}  # gated repo to its token
        self.grants = {}  # refresh token, which works once, to its answer
        self.requests = []
        self.faults = []
        self.page_size = 1000  # of the tree, and the most siblings
        self.servers = []
        self.url, self.files_url = self.serve("hub"), self.serve("files", "127.0.0.2")

    def serve(self, role, address="127.0.0.1", tls=None):
        server = ThreadingHTTPServer((address, 0), Handler)
        server.role, server.hub = role, self
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.002], daemon=True).start()
        self.servers.append(server)
        return f"{'https' if tls else 'http'}://{address}:{server.server_port}"

    def stop(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def publish(self, repo, files, revision="main"):
        commit = git_hash(repr((repo, files)).encode())
        self.commits[commit] = files
        self.revisions[repo, revision] = self.revisions[repo, commit] = commit
        return commit

    def fault(self, method, suffix, change, times=1000):
        """`change` is a reply to send instead, or a function that alters the right one."""
        self.faults.append({"method": method, "suffix": suffix, "change": change, "times": times})

    def seen(self, method, suffix, host=None):
        return [r for r in self.requests if r.method == method and r.path.endswith(suffix) and host in (None, r.host)]

    def downloads(self):
        return self.seen("GET", "", "files")

    def answer(self, request, raw_path):
        self.requests.append(request)
        reply = self.from_files(request) if request.host == "files" else self.from_hub(request, raw_path)
        for fault in self.faults:
            if fault["times"] > 0 and request.method == fault["method"] and request.path.endswith(fault["suffix"]):
                fault["times"] -= 1
                if not callable(fault["change"]):
                    return fault["change"]
                fault["change"](reply)
        return reply

    def from_files(self, request):
        _, commit, name = request.path.removesuffix(".blob").split("/", 2)
        return self.content(request, self.commits[commit][name], {})

    def from_hub(self, request, raw_path):
        if raw_path == "/oauth/token":
            grant = self.grants.pop(request.query["refresh_token"][0], None)
            return Reply(200 if grant else 400, body=json.dumps(grant or {"error": "invalid_grant"}).encode())
        parts = [unquote(part) for part in raw_path.removeprefix("/api").removeprefix("/models").split("/")[1:]]
        at = next(i for i, part in enumerate(parts) if part in ("resolve", "revision", "tree"))
        repo, action, revision, name = "/".join(parts[:at]), parts[at], parts[at + 1], "/".join(parts[at + 2 :])
        if not any(known == repo for known, _ in self.revisions):
            if request.headers["Authorization"]:
                return refusal(404, "RepoNotFound")
            return refusal(401, message="Invalid username or password.")
        if repo in self.tokens and request.headers["Authorization"] != f"Bearer {self.tokens[repo]}":
            return refusal(403 if request.headers["Authorization"] else 401, "GatedRepo")
        if (repo, revision) not in self.revisions:
            return refusal(404, "RevisionNotFound")
        commit = self.revisions[repo, revision]
        files = self.commits[commit]
        if action == "resolve":
            return self.resolve(request, commit, name)
        info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files][: self.page_size]}
        tree = [{"type": "file", "path": n, "size": len(c), "oid": git_hash(c)} for n, c in files.items()]
        if action == "revision":
            return Reply(200, body=json.dumps(info).encode())
        first = int(request.query.get("cursor", [0])[0])
        end = first + self.page_size
        link = {"Link": f'<{self.url}{raw_path}?recursive=true&cursor={end}>; rel="next"'} if end < len(tree) else {}
        return Reply(200, link, json.dumps(tree[first:end]).encode())

    def resolve(self, request, commit, name):
        headers = {"X-Repo-Commit": commit}
        if name not in self.commits[commit]:
            return Reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        content = self.commits[commit][name]
        etag = f'"{etag_of(name, content)}"'
        if not name.endswith(LARGE):
            return self.content(request, content, headers | {"ETag": f"W/{etag}"})
        location = f"{self.files_url}/{commit}/{name}.blob"
        return Reply(302, headers | {"X-Linked-Etag": etag, "X-Linked-Size": len(content), "Location": location})

    def content(self, request, content, headers):
        if not request.headers["Range"]:
            return Reply(200, headers, content)
        start, end = request.headers["Range"].removeprefix("bytes=").split("-")
        first, last = int(start), min(int(end or len(content)), len(content) - 1)
        return Reply(
            206, headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"}, content[first : last + 1]
        )
