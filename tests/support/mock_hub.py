"""A Hub, its storage host and a proxy, all on loopback, with faults on demand."""

import contextlib
import hashlib
import json
import math
import os
import re
import select
import socket
import ssl
import subprocess
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from socketserver import TCPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

TOKEN = "hf_mockTokenForTests"
CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


@dataclass
class Seen:
    method: str
    path: str
    headers: dict


@dataclass
class Fault:
    """Changes the answer to the next `times` requests whose method and path contain `match`."""

    match: str
    times: int = 1
    status: int | None = None
    headers: dict | None = None
    body: bytes | None = None
    cut_after: int | None = None  # Bytes of the body sent before the connection drops,
    stall: bool = False  # or falls silent.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.seen.append(Seen(self.command, self.path, {k.lower(): v for k, v in self.headers.items()}))
        with contextlib.suppress(OSError):  # Tests kill clients.
            self.server.respond(self)

    do_HEAD = do_CONNECT = do_POST = do_PUT = do_GET

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # Parts of an upload connect all at once.

    def __init__(self, respond, certificate=None, host="127.0.0.1"):
        super().__init__((host, 0), Handler)
        self.respond = respond
        self.seen = []
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if certificate else 'http'}://{host}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_bind(self):
        TCPServer.server_bind(self)  # HTTPServer's own asks the name server what the address is called.

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".onnx", ".gguf"))


def git_hash(contents):
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


def tag_of(name, contents):
    return hashlib.sha256(contents).hexdigest() if is_large(name) else git_hash(contents)


def names_in(files):
    """Folders and files."""
    return [*sorted({str(parent) for name in files for parent in PurePosixPath(name).parents} - {".", "/"}), *files]


def entry_of(name, files):
    contents = files.get(name, b"")
    return {
        "type": "file" if name in files else "directory",
        "path": name,
        "size": len(contents),
        "oid": git_hash(contents),
    }


def facts_of(files):
    """What the Hub works out from a model's files."""
    facts = {"siblings": [{"rfilename": name} for name in files]}
    if licence := re.search(rb"^license: (.*)$", files.get("README.md", b""), re.MULTILINE):
        facts["cardData"] = {"license": licence[1].decode()}
    if weights := files.get("model.safetensors"):
        header = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
        facts["safetensors"] = {
            "total": sum(math.prod(entry["shape"]) for entry in header.values() if "shape" in entry)
        }
    return facts


class MockHub(contextlib.ExitStack):
    """Redirects as huggingface.co does: small files within the Hub, and large ones to another host."""

    def __init__(self, home, certificate=None):
        super().__init__()
        self.home = home
        self.cache = home / "hub"
        self.api = self.enter_context(Server(self.respond, certificate))
        self.storage = self.enter_context(Server(self.respond, certificate, host="127.0.0.2"))
        self.closing = threading.Event()
        self.callback(self.closing.set)
        self.url = self.api.url
        self.commits = {}
        self.refs = {}
        self.access = {}
        self.faults = []
        self.honours_ranges = True
        self.page_size = 1000  # Of a tree, and the most `siblings` that come with a revision.

    def publish(self, repo, files, revision="main", access="public"):
        """Adds a commit of `files`, a folder or a dict of names and bytes, and returns its hash."""
        if isinstance(files, Path):
            files = {str(file.relative_to(files)): file.read_bytes() for file in files.rglob("*") if file.is_file()}
        commit = git_hash(repr([(name, tag_of(name, files[name])) for name in files]).encode())
        self.commits[commit] = files
        self.refs[repo, revision] = self.refs[repo, commit] = commit
        self.access[repo] = access
        return commit

    def environment(self, **changes):
        """Variables for harness.run that point a client here, and nowhere else, with an empty home."""
        inherited = [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]
        proxies = [name for name in os.environ if name.lower().endswith("_proxy")]
        cleared = dict.fromkeys([*inherited, *proxies, *CA_VARIABLES])
        return cleared | {"HF_ENDPOINT": self.url, "HF_HOME": self.home} | changes

    def requests(self):
        return self.api.seen + self.storage.seen

    def forget_requests(self):
        self.api.seen.clear()
        self.storage.seen.clear()

    def files_requested(self):
        return {
            unquote(seen.path.partition("/resolve/")[2].partition("/")[2])
            for seen in self.api.seen
            if "/resolve/" in seen.path
        }

    def ranges_requested(self):
        return [seen.headers.get("range") for seen in self.storage.seen]

    def respond(self, request):
        status, headers, body = self.answer(request)
        matches = [fault for fault in self.faults if fault.times and fault.match in f"{request.command} {request.path}"]
        fault = matches[0] if matches else Fault("")
        fault.times -= 1
        body = body if fault.body is None else fault.body
        if fault.status:
            status, headers, body = fault.status, {}, fault.body or b""
        request.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers | (fault.headers or {})).items():
            request.send_header(name, value)
        request.end_headers()
        if request.command != "HEAD":
            request.wfile.write(body[: fault.cut_after])
        if fault.stall:
            self.closing.wait(60)
        request.close_connection = fault.cut_after is not None

    def answer(self, request):
        match [unquote(part) for part in urlsplit(request.path).path.split("/")[1:]]:
            case ["storage" | "small" as place, commit, *path]:
                return self.serve_file(request, place, commit, "/".join(path))
            case ["api", "models"]:
                return self.search(request)
            case ["api", "models", _, "revision", _]:  # An id without an owner.
                return 401, {"X-Error-Code": "RepoNotFound"}, b""
            case ["api", "models" | "datasets" as kind, owner, name, *rest]:
                action, revision, *path = rest or ["revision", "main"]
                owner = owner if kind == "models" else f"datasets/{owner}"
            case ["datasets", owner, name, "resolve" as action, revision, *path]:
                owner = f"datasets/{owner}"
            case [owner, name, "resolve" as action, revision, *path]:
                pass
            case _:
                return 404, {}, b""

        repo, authorization = f"{owner}/{name}", request.headers["Authorization"]
        if authorization not in (None, f"Bearer {TOKEN}"):
            return 401, {"X-Error-Message": f"Invalid credentials in Authorization header: {authorization}"}, b""
        if repo not in self.access or (self.access[repo] == "private" and not authorization):
            return (404, {"X-Error-Code": "RepoNotFound"}, b"") if authorization else (401, {}, b"")
        if (repo, revision) not in self.refs:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit = self.refs[repo, revision]
        files = self.commits[commit]
        if action == "revision":
            siblings = [{"rfilename": name} for name in files][: self.page_size]
            info = {"id": repo, "sha": commit, "private": self.access[repo] == "private", "siblings": siblings}
            return 200, {}, json.dumps(info).encode()
        if action == "tree":
            return self.tree(request, files, "/".join(path))
        if action == "paths-info":
            asked = parse_qs(request.rfile.read(int(request.headers["Content-Length"])).decode())["paths"]
            return 200, {}, json.dumps([entry_of(name, files) for name in names_in(files) if name in asked]).encode()
        if self.access[repo] == "gated" and not authorization:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        return self.resolve(commit, "/".join(path))

    def search(self, request):
        """As the Hub does, it gives only the facts that `expand` asks for."""
        query, authorization = parse_qs(urlsplit(request.path).query), request.headers["Authorization"]
        if authorization not in (None, f"Bearer {TOKEN}"):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        found = []
        for repo, access in self.access.items():
            is_hidden = repo.startswith("datasets/") or (access == "private" and not authorization)
            if is_hidden or query["search"][0].lower() not in repo.lower():
                continue
            facts = facts_of(self.commits[self.refs[repo, "main"]]) | {"gated": access == "gated" and "manual"}
            found.append({"id": repo} | {name: facts[name] for name in query.get("expand", []) if name in facts})
        return 200, {}, json.dumps(found[: int(query["limit"][0])]).encode()

    def tree(self, request, files, folder):
        address = urlsplit(request.path)
        query = {key: values[0] for key, values in parse_qs(address.query).items()}
        recursive = query.get("recursive", "").lower() in ("true", "1")
        if folder and not any(name.startswith(f"{folder}/") for name in files):
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        start, prefix = int(query.get("cursor", 0)), f"{folder}/" if folder else ""
        names = [name for name in names_in(files) if name.startswith(prefix)]
        names = [name for name in names if recursive or "/" not in name.removeprefix(prefix)]
        page = [entry_of(name, files) for name in names[start : start + self.page_size]]
        following = f"{self.url}{address.path}?recursive={recursive}&cursor={start + self.page_size}"
        headers = {"Link": f'<{following}>; rel="next"'} if start + self.page_size < len(names) else {}
        return 200, headers, json.dumps(page).encode()

    def resolve(self, commit, name):
        headers = {"X-Repo-Commit": commit}
        if name not in self.commits[commit]:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        contents = self.commits[commit][name]
        headers["X-Linked-Etag"] = f'"{tag_of(name, contents)}"'
        if not is_large(name):
            return 307, headers | {"Location": f"/small/{commit}/{quote(name)}"}, b"Temporary Redirect"
        location = f"{self.storage.url}/storage/{commit}/{quote(name)}?signature=secret"
        return 302, headers | {"Location": location, "X-Linked-Size": len(contents)}, b"Found"

    def serve_file(self, request, place, commit, name):
        contents = self.commits[commit][name]
        headers = {"X-Repo-Commit": commit, "ETag": f'W/"{git_hash(contents)}"'} if place == "small" else {}
        if not (self.honours_ranges and request.headers["Range"]):
            return 200, headers, contents
        start = int(request.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        return 206, headers | {"Content-Range": f"bytes {start}-{len(contents) - 1}/{len(contents)}"}, contents[start:]


def mock_proxy(hub):
    """An HTTP proxy, with tunnels, that leads to `hub` and nowhere else."""
    targets = {urlsplit(server.url).netloc: server.server_address for server in (hub.api, hub.storage)}

    def respond(request):
        if request.command != "CONNECT":
            return hub.respond(request)
        request.close_connection = True
        with socket.create_connection(targets[request.path]) as upstream:
            request.send_response(200)
            request.end_headers()
            other_end = {upstream: request.connection, request.connection: upstream}
            while ready := select.select(list(other_end), [], [], 60)[0]:
                if not (data := ready[0].recv(65536)):
                    break
                other_end[ready[0]].sendall(data)

    return Server(respond)


@contextlib.contextmanager
def dead_endpoint(listening=False):
    """The address of a port of ours that refuses connections or, if `listening`, takes them and never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listening:
            held.listen()
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def make_certificates(folder):
    """Returns a new CA's certificate, alone in a hashed folder, and a key and certificate for the mocks by it."""

    def openssl(arguments):
        subprocess.run(
            [Path(sys.prefix) / "bin/openssl", *arguments.split()], cwd=folder, check=True, capture_output=True
        )

    (folder / "trusted").mkdir()
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2"
    openssl(f"{new} -subj /CN=test-ca -keyout ca.key -out trusted/ca.pem")
    signed = "-CA trusted/ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1,IP:127.0.0.2"
    openssl(f"{new} {signed} -subj /CN=hub -keyout server.pem -out server.pem")
    openssl("rehash trusted")
    return folder / "trusted/ca.pem", folder / "server.pem"
