"""One range of a file on the Hub over HTTP: checked, and retried where that can help.

The Hub's client gives the address and the credentials. The bytes go through urllib3, which takes a quarter of the CPU.
"""

import re
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache
from threading import Event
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
from weightsmith.storage.source import Bytes

PAUSES = (0.25, 0.5, 1, 2, 4, 8, 15, 30, 60)  # seconds before each new try; any progress starts them over
LONGEST_PAUSE = 900
PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
MOST_REDIRECTS = 10
CHUNK = 1 << 20

# The Hub redirects to a signed address and limits how often it is asked, so each answer is used until it fails.
_redirects: dict[str, str] = {}


@dataclass(frozen=True)
class HubFile(RemoteFile):
    """A file on the Hub. Its address names a commit, so its bytes never change."""

    def download(self, offset: int, size: int, cancelled: Event) -> Bytes:
        return _Transfer(self.label, self.url, offset, size, self.size, cancelled).run()


def open_hub_file(label: str, url: str, cancelled: Event) -> HubFile:
    transfer = _Transfer(label, url, 0, OPENING, None, cancelled)
    opening = transfer.run().tobytes()
    return HubFile(label, transfer.total or 0, url, opening)


class _TransientError(Exception):
    def __init__(self, reason: str, pause: float = 0) -> None:
        self.reason, self.pause = reason, pause


class _Transfer:
    def __init__(self, label: str, url: str, offset: int, size: int, total: int | None, cancelled: Event) -> None:
        self.label, self.url, self.offset, self.total, self.cancelled = label, url, offset, total, cancelled
        self.data, self.received = np.empty(size, np.uint8), 0

    def run(self) -> Bytes:
        pauses = iter(PAUSES)
        while not self.cancelled.is_set():
            before = self.received
            try:
                self._request()
                return self.data
            except WeightsmithError as error:
                raise WeightsmithError(f"Cannot stream {self.label}: {error}") from None
            except _TransientError as error:
                failure = error
            except (urllib3.exceptions.HTTPError, OSError) as error:
                failure = _TransientError(f"the connection failed ({error})")
            _redirects.pop(self.url, None)
            if self.received > before:
                pauses = iter(PAUSES)
            if (pause := next(pauses, None)) is None or failure.pause > LONGEST_PAUSE:
                raise WeightsmithError(f"Gave up streaming {self.label}: {failure.reason}. Try again later.")
            self.cancelled.wait(max(pause, failure.pause))
        raise WeightsmithError(f"Streaming {self.label} was stopped.")

    def _request(self) -> None:
        if is_offline_mode():
            raise WeightsmithError("it is not in the Hub cache, and offline mode is on (HF_HUB_OFFLINE).")
        url, start = _redirects.get(self.url, self.url), self.offset + self.received
        may_have_expired = url != self.url
        for _ in range(MOST_REDIRECTS):
            response = self._get(url, start)
            if location := response.get_redirect_location():
                response.drain_conn()
                url = _redirects[self.url] = urljoin(url, location)
                continue
            try:
                if response.status == 416 and self.total is None:  # an empty file has no first byte
                    self.data, self.total = self.data[:0], 0
                    return
                _check_status(response, may_have_expired)
                self._check_range(response, start)
                self._receive(response)
                return
            finally:
                response.close()  # which ends the connection only if some of the answer is unread
                response.release_conn()
        raise WeightsmithError("the server redirects without end.")

    def _get(self, url: str, start: int) -> Response:
        origin = urlsplit(url)[:2]
        headers = build_hf_headers(
            token=None if origin == urlsplit(self.url)[:2] else False, library_name="weightsmith"
        )
        headers |= {"Range": f"bytes={start}-{self.offset + self.data.size - 1}", "Accept-Encoding": "identity"}
        return _open_pool(*origin).request(
            "GET", url, headers=headers, redirect=False, preload_content=False, decode_content=False
        )

    def _check_range(self, response: Response, start: int) -> None:
        stated = response.headers.get("Content-Range", "")
        if response.status == 200:
            length = response.headers.get("Content-Length", "")
            if start or not length.isdigit():
                raise WeightsmithError("the server ignores requests for a range. Download it: run without `stream`.")
            total = int(length)
        elif (match := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", stated)) and int(match[1]) == start:
            total = int(match[2])
        else:
            raise _TransientError(f"the server sent {stated or 'no range'} when asked for byte {start} onward")
        if response.headers.get("Content-Encoding", "identity") != "identity":
            raise WeightsmithError("the server compresses it, so ranges cannot be trusted. Run without `stream`.")
        if self.total not in (None, total):
            raise _TransientError(f"the server gave its size as {self.total:,} bytes, and then as {total:,}")
        self.data, self.total = self.data[: total - self.offset], total

    def _receive(self, response: Response) -> None:
        while self.received < self.data.size and not self.cancelled.is_set():
            if not (chunk := response.read(min(CHUNK, self.data.size - self.received))):
                break
            self.data.data[self.received : self.received + len(chunk)] = chunk
            self.received += len(chunk)
        if self.received < self.data.size:
            raise _TransientError("the server's answer was cut short")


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


def _check_status(response: Response, may_have_expired: bool) -> None:
    if (status := response.status) in (200, 206):
        return
    if status in PASSING_STATUSES or may_have_expired:
        raise _TransientError(f"the server answered with status {status}", _read_retry_delay(response))
    advice = " If it is gated or private, accept its terms and run `hf auth login`." if status in (401, 403) else ""
    raise WeightsmithError(f"the server answered with status {status}.{advice}")


def _read_retry_delay(response: Response) -> float:
    """Read the seconds to wait from `Retry-After` (seconds or a date), or from `RateLimit: "api";r=0;t=55`."""
    after = response.headers.get("Retry-After", "").strip()
    if after.isdigit():
        return int(after)
    with suppress(ValueError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    exhausted = re.search(r"r=0\s*;\s*t=(\d+)", response.headers.get("RateLimit", ""))
    return int(exhausted[1]) if exhausted else 0
