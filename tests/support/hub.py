"""A stand-in for the Hub on loopback: each folder under a root is the repository `org/<folder>`.

As strict as the Hub may be: it redirects weights to a signed address, which holds only for GET, only until it
expires, and only for the `Range` that it was asked with, if there was one.

As a program (`hub.py ROOT DELAY RATE`) it prints its address and serves until its input closes.
"""

import hashlib
import json
import re
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

COMMIT = "c0ffee" + "0" * 34
CHUNK = 1 << 18


class Hub(ThreadingHTTPServer):
    """`faults` yields what goes wrong with each request for weights: a status, a word, or None.

    `statuses` yields a status or None for each request to the API ("api") and for each one to resolve a file.
    """

    request_queue_size = 64

    def __init__(self, root, delay=0.0, rate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.delay, self.rate = Path(root).resolve(), delay, rate
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.fault_headers = iter(()), {}
        self.ranges = []  # (file, start, stop) of weights that were sent
        self.requests = []  # (path, Authorization header)
        self.statuses = {"api": iter(()), "resolve": iter(())}
        self.revisions = {"main", "v1", "refs/pr/1", COMMIT}
        self.epoch = 0  # adding 1 expires every signed address
        self.clients = set()
        self.store = self  # where weights are redirected to
        self.lock, self.link_is_free_at = threading.Lock(), 0.0

    def count_resolves(self, suffix=".safetensors"):
        return sum(path.startswith("/org/") and path.endswith(suffix) for path, _ in self.requests)

    def pace(self, size):
        """All connections share one link of `rate` bytes a second, with a short buffer."""
        if self.rate:
            with self.lock:
                self.link_is_free_at = max(self.link_is_free_at, time.monotonic() - 0.02) + size / self.rate
                pause = self.link_is_free_at - time.monotonic()
            time.sleep(max(pause, 0))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((path, self.headers["Authorization"]))
        hub.clients.add(self.client_address)
        time.sleep(hub.delay)
        api = re.fullmatch(r"/api/models/org/([\w-]+)(?:/(revision|tree)/(.+))?", path)
        with hub.lock:
            status = None if path.startswith("/store/") else next(hub.statuses["api" if api else "resolve"], None)
        if status:
            return self.answer(status, hub.fault_headers)
        if api:
            return self.describe(hub.root / api[1], api[2] == "tree", api[3] or "main")
        match = re.fullmatch(rf"/(org|store)/([\w-]+)/resolve/{COMMIT}/((?:\w[\w. -]*/)*[\w.-]+)", path)
        if not match or not (file := hub.root / match[2] / match[3]).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        etag = hashlib.sha1(path.encode()).hexdigest()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{etag}"'}
        if match[1] == "org" and is_weights(file):
            linked = {"X-Linked-Size": file.stat().st_size, "X-Linked-Etag": f'"{etag}"'}
            signature = urlencode({"epoch": hub.store.epoch, "range": self.headers.get("Range", "any")})
            location = f"{hub.store.url}{quote(path.replace('org', 'store', 1))}?{signature}"
            return self.answer(302, headers | linked | {"Location": location})
        if match[1] == "store" and not self.is_signed():
            return self.answer(403, {})
        return self.send_file(file, headers)

    do_HEAD = do_GET

    def is_signed(self):
        signed = {name: value for name, (value,) in parse_qs(urlsplit(self.path).query).items()}
        is_fresh = signed["epoch"] == str(self.server.epoch)
        return self.command == "GET" and is_fresh and signed["range"] in ("any", self.headers["Range"])

    def describe(self, folder, as_tree, revision):
        if not folder.is_dir():
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in self.server.revisions:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
        tree = [{"type": "file", "path": name, "size": size, "oid": "0" * 40} for name, size in sizes.items()]
        info = {"id": f"org/{folder.name}", "sha": COMMIT, "siblings": [{"rfilename": name} for name in sizes]}
        return self.answer(200, {}, json.dumps(tree if as_tree else info).encode())

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def send_chunked(self, headers, body):
        self.send_response(206)
        for name, value in (headers | {"Transfer-Encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in (body[:1], body[1:], b"") if len(body) > 1 else (body, b""):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def send_file(self, file, headers):
        hub, size = self.server, file.stat().st_size
        with hub.lock:
            fault = next(hub.faults, None) if is_weights(file) else None
        if isinstance(fault, int):
            return self.answer(fault, hub.fault_headers)
        self.close_connection = fault in ("hang up", "drop")
        if fault == "hang up":
            return None
        asked = fault != "ignore range" and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(asked[1]), min(int(asked[2] or size) + 1, size)) if asked else (0, size)
        if asked and start >= size:
            return self.answer(416, {})
        start += 1 if fault == "wrong range" else 0
        stop -= (stop - start) // 2 if fault == "short range" else 0
        headers |= {"Content-Range": f"bytes {start}-{stop - 1}/{size + (fault == 'wrong size')}"} if asked else {}
        if fault == "whole file":
            return self.answer(206, headers, file.read_bytes())
        if fault in ("chunked", "whole file, chunked"):
            return self.send_chunked(
                headers, file.read_bytes()[start:stop] if fault == "chunked" else file.read_bytes()
            )
        headers |= {"Content-Encoding": "gzip"} if fault == "compress" else {}
        self.answer(206 if asked else 200, headers | {"Content-Length": stop - start})
        stop -= (stop - start + 1) // 2 if fault == "drop" else 0
        if self.command == "HEAD":
            return None
        if is_weights(file):
            hub.ranges.append((file, start, stop))
        with file.open("rb") as opened:
            for offset in range(start, stop, CHUNK):
                hub.pace(count := min(CHUNK, stop - offset))
                self.connection.sendfile(opened, offset, count)
        return None


def is_weights(file):
    return file.suffix in (".safetensors", ".bin", ".pt")


@contextmanager
def serving(root, delay=0.0, rate=None):
    with Hub(root, delay, rate) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


if __name__ == "__main__":
    with serving(sys.argv[1], float(sys.argv[2]), float(sys.argv[3])) as served:
        print(served.url, flush=True)
        sys.stdin.read()
