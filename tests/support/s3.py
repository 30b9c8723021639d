"""An S3 server on loopback: moto, behind a filter through which a test can refuse or drop requests."""

import logging
import threading
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import parse_qs

CODES = {403: "AccessDenied", 500: "InternalError", 501: "NotImplemented", 503: "ServiceUnavailable"}


class Request(NamedTuple):
    method: str
    key: str
    query: dict
    is_copy: bool

    @property
    def is_staging(self):
        return ".weightsmith/" in self.key

    @property
    def completes_upload(self):
        return self.method == "POST" and "uploadId" in self.query


class Store:
    """`rule(request)` gives a status to answer with, "ignore copy", "cut" for half an answer, or None."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self._moto, self._lock = DomainDispatcherApplication(create_backend_app), threading.RLock()
        self.rule = self.url = None

    def __call__(self, environ, respond):
        query = parse_qs(environ["QUERY_STRING"], keep_blank_values=True)
        key = environ["PATH_INFO"].lstrip("/").partition("/")[2]
        request = Request(environ["REQUEST_METHOD"], key, query, "HTTP_X_AMZ_COPY_SOURCE" in environ)
        is_the_tests = environ.get("HTTP_USER_AGENT", "").startswith("Boto3")
        with self._lock:
            verdict = self.rule(request) if self.rule and not is_the_tests else None
        if isinstance(verdict, int):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            body = f"<Error><Code>{CODES[verdict]}</Code><Message>{CODES[verdict]}</Message></Error>".encode()
            respond(f"{verdict} Error", [("Content-Length", str(len(body)))])
            return [] if request.method == "HEAD" else [body]
        if verdict == "ignore copy":
            del environ["HTTP_X_AMZ_COPY_SOURCE"]
        body = b"".join(self._moto(environ, respond))
        return [body[: len(body) // 2] if verdict == "cut" else body]


@contextmanager
def serving_s3():
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = Store()
    server = make_server("127.0.0.1", 0, store, threaded=True)
    store.url = f"http://127.0.0.1:{server.port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield store
    finally:
        server.shutdown()
