"""One range of a file on the Hub over HTTP: checked, and retried where that can help.

The Hub's client gives the address and the credentials. The bytes go through urllib3, which takes a quarter of the CPU.
"""

import io
import re
import ssl
from dataclasses import dataclass, field
from functools import cache
from threading import Event, Lock
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import numpy as np
import truststore
import urllib3
from huggingface_hub import constants, is_offline_mode
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from urllib3 import BaseHTTPResponse as Response

from weightsmith.errors import WeightsmithError
from weightsmith.storage.remote import CONNECTIONS, OPENING, RemoteFile
from weightsmith.storage.retries import TransientError, check_transient, retry
from weightsmith.storage.source import Bytes

MOST_REDIRECTS = 10
CHUNK = 1 << 20


@dataclass
class _Redirect:
    """Where the Hub sends requests for one file. The lock lets one thread ask on behalf of all."""

    target: str | None = None
    lock: Lock = field(default_factory=Lock)


# The Hub redirects to a signed address and limits how often it is asked, so each answer is used until it expires.
_redirects: dict[str, _Redirect] = {}


@dataclass(frozen=True)
class HubFile(RemoteFile):
    """A file on the Hub. Its address names a commit, so its bytes never change."""

    def download(self, offset: int, size: int, cancelled: Event) -> Bytes:
        return _Transfer(self.label, self.url, offset, size, self.size, cancelled).run()


def open_hub_file(label: str, url: str, cancelled: Event) -> HubFile:
    transfer = _Transfer(label, url, 0, OPENING, None, cancelled)
    opening = transfer.run().tobytes()
    return HubFile(label, transfer.total or 0, url, opening)


class _Transfer:
    def __init__(self, label: str, url: str, offset: int, size: int, total: int | None, cancelled: Event) -> None:
        self.label, self.url, self.offset, self.total, self.cancelled = label, url, offset, total, cancelled
        self.data, self.received = np.empty(size, np.uint8), 0

    def run(self) -> Bytes:
        retry(self._attempt, f"streaming {self.label}", self.cancelled)
        return self.data

    def _attempt(self) -> None:
        before = self.received
        try:
            self._fetch_rest()
        except WeightsmithError as error:
            raise WeightsmithError(f"Cannot stream {self.label}: {error}") from None
        except TransientError as error:
            error.made_progress = self.received > before
            raise
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise TransientError(f"the connection failed ({error})", made_progress=self.received > before) from None

    def _fetch_rest(self) -> None:
        if is_offline_mode():
            raise WeightsmithError("it is not in the Hub cache, and offline mode is on (HF_HUB_OFFLINE).")
        redirect, start = _redirects.setdefault(self.url, _Redirect()), self.offset + self.received
        with redirect.lock:
            may_have_expired = redirect.target is not None
            target = redirect.target = redirect.target or self._resolve()
        response = self._get(target, start)
        try:
            if response.status == 416 and self.total is None:  # an empty file has no first byte
                self.data, self.total = self.data[:0], 0
                return
            check_transient(response.status, response.headers)
            if response.status not in (200, 206):
                with redirect.lock:
                    if redirect.target is target:  # or else another thread has renewed it
                        redirect.target = None
                reason = _describe_refusal(response.status)
                raise TransientError(reason) if may_have_expired else WeightsmithError(f"{reason}.")
            self._receive(self._open_body(response, start))
        finally:
            response.close()  # which ends the connection only if some of the answer is unread
            response.release_conn()

    def _resolve(self) -> str:
        """Find where the file is stored. An address that was asked for with a `Range` may hold for that range only."""
        url = self.url
        for _ in range(MOST_REDIRECTS):
            response = self._send("HEAD", url, {})
            response.drain_conn()
            check_transient(response.status, response.headers)
            if not (location := response.get_redirect_location()):
                if response.status != 200 and url == self.url:  # a signed address may be for GET alone
                    raise WeightsmithError(f"{_describe_refusal(response.status)}.")
                return url
            url = urljoin(url, location)
            if "X-Linked-Etag" in response.headers:  # the Hub's last word, unlike a mirror's or a renamed repository's
                return url
        raise WeightsmithError("the server redirects without end.")

    def _get(self, url: str, start: int) -> Response:
        for _ in range(MOST_REDIRECTS):
            response = self._send("GET", url, {"Range": f"bytes={start}-{self.offset + self.data.size - 1}"})
            if not (location := response.get_redirect_location()):
                return response
            response.drain_conn()
            url = urljoin(url, location)
        raise WeightsmithError("the server redirects without end.")

    def _send(self, method: str, url: str, headers: dict[str, str]) -> Response:
        origin = urlsplit(url)[:2]
        usual = build_hf_headers(token=None if origin == urlsplit(self.url)[:2] else False, library_name="weightsmith")
        headers = usual | headers | {"Accept-Encoding": "identity"}
        return _open_pool(*origin).request(
            method, url, headers=headers, redirect=False, preload_content=False, decode_content=False
        )

    def _open_body(self, response: Response, start: int) -> Response | io.BytesIO:
        """Check that the answer holds the file's bytes from `start` on, before any of them is used."""
        stated, length = response.headers.get("Content-Range", ""), response.length_remaining
        if response.status == 200:
            if start or length is None:
                raise WeightsmithError("the server ignores requests for a range. Download it: run without `stream`.")
            stop = total = length
        elif (match := re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", stated)) and int(match[1]) == start:
            stop, total = int(match[2]) + 1, int(match[3])
        else:
            raise TransientError(f"the server sent {stated or 'no range'} when asked for byte {start} onward")
        if response.headers.get("Content-Encoding", "identity") != "identity":
            raise WeightsmithError("the server compresses it, so ranges cannot be trusted. Run without `stream`.")
        if self.total not in (None, total):
            raise TransientError(f"the server gave its size as {self.total:,} bytes, and then as {total:,}")
        body: Response | io.BytesIO = response
        if length is None:  # a chunked answer shows its length only at its end
            data = response.read(self.data.size - self.received + 1)
            body, length = io.BytesIO(data), len(data)
        if length != stop - start:
            raise TransientError(f"the length of the server's answer is not that of its range, {stated}")
        self.data, self.total = self.data[: total - self.offset], total
        return body

    def _receive(self, body: Response | io.BytesIO) -> None:
        while self.received < self.data.size and not self.cancelled.is_set():
            if not (chunk := body.read(min(CHUNK, self.data.size - self.received))):
                break
            self.data.data[self.received : self.received + len(chunk)] = chunk
            self.received += len(chunk)
        if self.received < self.data.size:
            raise TransientError("the server's answer was cut short")


def _describe_refusal(status: int) -> str:
    advice = ". If it is gated or private, accept its terms and run `hf auth login`" if status in (401, 403) else ""
    return f"the server answered with status {status}{advice}"


@cache
def _open_pool(scheme: str, host: str) -> urllib3.PoolManager:
    """Open a connection pool with the system's certificates and proxy, as the Hub's client does."""
    context, timeout = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT), constants.HF_HUB_DOWNLOAD_TIMEOUT
    settings: dict[str, Any] = {
        "ssl_context": context,
        "maxsize": 2 * CONNECTIONS,
        "retries": False,
        "timeout": timeout,
    }
    if not (proxy := getproxies().get(scheme) or getproxies().get("all")) or proxy_bypass(host):
        return urllib3.PoolManager(**settings)
    address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=unquote(address.auth) if address.auth else None)
    return urllib3.ProxyManager(address.url, proxy_headers=login, **settings)
