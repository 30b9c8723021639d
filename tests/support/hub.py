"""A stand-in for the Hub on loopback: each folder under a root is the repository `org/<folder>`.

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
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
CHUNK = 1 << 18


class Hub(ThreadingHTTPServer):
    """`faults` yields what goes wrong with each request for weights: a status, a word, or None."""

    request_queue_size = 64

    def __init__(self, root, delay=0.0, rate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.delay, self.rate = Path(root).resolve(), delay, rate
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.fault_headers = iter(()), {}
        self.ranges = []  # (file, start, stop) of weights that were sent
        self.requests = []  # (path, Authorization header)
        self.clients = set()
        self.store = self  # where weights are redirected to
        self.lock, self.link_is_free_at = threading.Lock(), 0.0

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
        if match := re.fullmatch(r"/api/models/org/([\w-]+)(/revision/\w+|/tree/\w+)?", path):
            return self.describe(hub.root / match[1], "tree" in (match[2] or ""))
        match = re.fullmatch(rf"/(org|store)/([\w-]+)/resolve/{COMMIT}/([\w.-]+)", path)
        if not match or not (file := hub.root / match[2] / match[3]).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        etag = hashlib.sha1(path.encode()).hexdigest()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{etag}"'}
        if match[1] == "org" and is_weights(file):
            linked = {"X-Linked-Size": file.stat().st_size, "X-Linked-Etag": f'"{etag}"'}
            return self.answer(302, headers | linked | {"Location": hub.store.url + path.replace("org", "store", 1)})
        return self.send_file(file, headers)

    do_HEAD = do_GET

    def describe(self, folder, as_tree):
        if not folder.is_dir():
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        files = sorted(folder.iterdir())
        tree = [{"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0" * 40} for file in files]
        info = {"id": f"org/{folder.name}", "sha": COMMIT, "siblings": [{"rfilename": file.name} for file in files]}
        return self.answer(200, {}, json.dumps(tree if as_tree else info).encode())

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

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
