"""Objects in S3, or in a store that speaks its protocol. Keys, region and endpoint come from the AWS settings."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from threading import Event
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.extras import import_extra
from weightsmith.storage.local import DEEPEST_SUBFOLDER
from weightsmith.storage.locate import BUCKET_SCHEME
from weightsmith.storage.remote import CONNECTIONS, OPENING, Opener, RemoteFile
from weightsmith.storage.retries import TransientError, UnavailableError, check_transient, retry
from weightsmith.storage.source import Bytes, Folder, Source

PART, MOST_PARTS, PARTS_IN_FLIGHT = 16 << 20, 10_000, 4
COPY_PART = 64 << 20

Reply = dict[str, Any]


class RejectedError(WeightsmithError):
    """The store answered that it will not do something."""


class _MissingError(RejectedError):
    pass


class _Store:
    """An s3fs client that waits out a busy spell, which the SDK's own budget of retries is too small for."""

    def __init__(self) -> None:
        settings = {"max_pool_connections": 2 * CONNECTIONS + PARTS_IN_FLIGHT, "retries": {"mode": "standard"}}
        s3fs = import_extra("s3fs", "s3", BUCKET_SCHEME)
        self._client = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=settings)
        self._has_answered = False  # until it has, a failed connection is most likely a wrong endpoint
        self._is_down = False  # once one request has given up, cleaning up must not wait as long again

    def call(self, method: str, url: str, cancelled: Event | None, arguments: dict[str, object]) -> Reply:
        try:
            return retry(
                lambda: self._attempt(method, url, arguments), f"using {url}", cancelled, briefly=self._is_down
            )
        except UnavailableError:
            self._is_down = True
            raise

    def _attempt(self, method: str, url: str, arguments: dict[str, object]) -> Reply:
        from aiohttp import ClientError as BodyError
        from botocore import exceptions
        from fsspec.asyn import sync

        try:
            reply = dict(self._client.call_s3(method, **arguments))
            self._has_answered, self._is_down = True, False
            if "Body" in reply:
                reply["Body"] = sync(self._client.loop, reply["Body"].read)
            return reply
        except Exception as error:
            advice = "Check the bucket's name, and the AWS keys, region and endpoint"
            message = f"Cannot use {url}: {str(error).rstrip('.')}. {advice}."
            if isinstance(cause := error.__cause__, exceptions.ClientError):
                answer = cause.response.get("ResponseMetadata", {})
                check_transient(answer.get("HTTPStatusCode", 0), answer.get("HTTPHeaders", {}))
                raise (_MissingError if isinstance(error, FileNotFoundError) else RejectedError)(message) from error
            dropped = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
            if self._has_answered and isinstance(error, (*dropped, BodyError, TimeoutError)):
                raise TransientError(f"the connection failed ({error})") from None
            raise WeightsmithError(message) from error


@lru_cache(maxsize=1)
def _open_store(_settings: object) -> _Store:
    return _Store()


def call(method: str, url: str, cancelled: Event | None = None, **arguments: object) -> Reply:
    """Call a method of S3's API on the object at `url`, or on its bucket if a `Prefix` is given."""
    store = _open_store(tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))))
    bucket, key = _split(url)
    target = {"Bucket": bucket} if "Prefix" in arguments else {"Bucket": bucket, "Key": key}
    return store.call(method, url, cancelled, {**target, **arguments})


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix(BUCKET_SCHEME).partition("/")
    return bucket, key


def _make_prefix(url: str) -> str:
    return f"{key}/" if (key := _split(url)[1]) else ""


def list_objects(url: str, deep: bool = True) -> dict[str, Reply]:
    """List the objects under a prefix, by relative name."""
    prefix, found = _make_prefix(url), dict[str, Reply]()
    request: dict[str, Any] = {} if deep else {"Delimiter": "/"}
    while True:
        page = call("list_objects_v2", url, Prefix=prefix, **request)
        found |= {entry["Key"].removeprefix(prefix): entry for entry in page.get("Contents", ())}
        if not page.get("IsTruncated"):
            return {name: entry for name, entry in found.items() if name and not name.endswith("/")}
        request["ContinuationToken"] = page["NextContinuationToken"]


def head_object(url: str) -> Reply | None:
    """Return an object's metadata, or None if there is no such object."""
    with suppress(_MissingError):
        return call("head_object", url) if _split(url)[1] else None
    return None


def read_object(url: str) -> bytes | None:
    with suppress(_MissingError):
        return bytes(call("get_object", url)["Body"])
    return None


@dataclass(frozen=True)
class S3File(RemoteFile):
    etag: str

    def download(self, offset: int, size: int, cancelled: Event) -> Bytes:
        if not size:
            return np.empty(0, np.uint8)
        try:
            reply = call("get_object", self.url, cancelled, Range=f"bytes={offset}-{offset + size - 1}")
        except RejectedError:
            self.check_unchanged()  # it may be gone, or shorter
            raise
        if reply.get("ETag", self.etag) != self.etag:
            raise self.make_changed_error()
        if len(data := reply["Body"]) != size:
            raise WeightsmithError(f"The server of {self.url} sent {len(data):,} bytes when asked for {size:,}.")
        return np.frombuffer(data, np.uint8).copy()

    def check_unchanged(self) -> None:
        if (head_object(self.url) or {}).get("ETag") != self.etag:
            raise self.make_changed_error()


def open_object(url: str) -> S3File | None:
    head = head_object(url)
    return S3File(url, head["ContentLength"], url, b"", head["ETag"]) if head else None


class S3Folder(Folder):
    def __init__(self, url: str, deep: bool = True) -> None:
        self.label, self.name = url, url.rpartition("/")[2]
        self._objects = list_objects(url, deep)
        self.names = sorted(filter(_is_listed, self._objects))
        self._opener = Opener(self.names, self._open)

    def file(self, name: str) -> Source:
        if name not in self._objects:
            raise WeightsmithError(f"{self.label}/{name} does not exist.")
        return self._opener(name)

    def _open(self, name: str, cancelled: Event) -> Source:
        url, size, etag = f"{self.label}/{name}", self._objects[name]["Size"], self._objects[name]["ETag"]
        opening = S3File(url, size, url, b"", etag).download(0, min(size, OPENING), cancelled)
        return S3File(url, size, url, opening.tobytes(), etag)


def _is_listed(name: str) -> bool:
    """Tell whether a folder on disk would list this key: not hidden, too deep, or leading out of the folder."""
    *folders, _ = parts = name.split("/")
    hidden = any(folder.startswith(".") for folder in folders)
    return len(folders) <= DEEPEST_SUBFOLDER and not hidden and all(parts) and "\\" not in name


def locate_in_bucket(url: str) -> tuple[Folder, str | None]:
    url = url.rstrip("/")
    if (folder := S3Folder(url)).names:
        return folder, None
    if not head_object(url):
        raise WeightsmithError(f"There is nothing at {url}.")
    parent, _, name = url.rpartition("/")
    return S3Folder(parent, deep=False), name


class Upload:
    """A sink whose object appears only if the block ends well. Unlike an s3fs file, it sends parts side by side."""

    def __init__(self, url: str, most_bytes: int, metadata: dict[str, str], on_written: Callable[[int], None]) -> None:
        self._url, self._metadata, self._on_written = url, metadata, on_written
        self._part_size = max(PART, most_bytes // MOST_PARTS + 1)
        self._buffer, self._parts, self._in_flight = bytearray(), list[Future[str]](), deque[Future[str]]()
        self._pool, self._cancelled = ThreadPoolExecutor(PARTS_IN_FLIGHT), Event()
        self._upload: dict[str, str] = {}

    def write(self, data: bytes | memoryview, /) -> int:
        before = len(self._buffer)
        self._buffer += data
        size = len(self._buffer) - before
        while len(self._buffer) >= self._part_size:
            self._send_buffer()
        self._on_written(size)
        return size

    def copy(self, source: S3File) -> None:
        """Send all parts of another object, without making this one appear yet."""
        step = max(COPY_PART, self._part_size)
        for offset in range(0, max(source.size, 1), step):
            self._start_part(self._copy_part, source, offset, min(step, source.size - offset))
        for part in self._parts:
            part.result()

    def _send_buffer(self) -> None:
        body, self._buffer = self._buffer, self._buffer[self._part_size :]
        del body[self._part_size :]  # some stores want parts of equal size
        self._start_part(self._send_part, body)

    def _start_part(self, send: Callable[..., str], *arguments: object) -> None:
        if not self._upload:
            self._upload = {"UploadId": self._call("create_multipart_upload", Metadata=self._metadata)["UploadId"]}
        if len(self._in_flight) == PARTS_IN_FLIGHT:
            self._in_flight.popleft().result()
        self._parts.append(self._pool.submit(send, len(self._parts) + 1, *arguments))
        self._in_flight.append(self._parts[-1])

    def _send_part(self, number: int, body: bytes | bytearray) -> str:
        return str(self._call("upload_part", PartNumber=number, Body=body)["ETag"])

    def _copy_part(self, number: int, source: S3File, offset: int, size: int) -> str:
        if source.size > PART:  # S3 copies no range of a small object
            bucket, key = _split(source.url)
            origin = {
                "CopySource": {"Bucket": bucket, "Key": key},
                "CopySourceRange": f"bytes={offset}-{offset + size - 1}",
            }
            with suppress(RejectedError, KeyError):  # some stores refuse this call, and some take it for an empty part
                return str(self._call("upload_part_copy", PartNumber=number, **origin)["CopyPartResult"]["ETag"])
        return self._send_part(number, source.download(offset, size, self._cancelled).tobytes())

    def _call(self, method: str, **arguments: object) -> Reply:
        return call(method, self._url, self._cancelled, **self._upload, **arguments)

    def complete(self) -> None:
        """Make the object appear, in one step."""
        if not self._upload:
            self._call("put_object", Body=self._buffer, Metadata=self._metadata)
            return
        if self._buffer:
            self._send_buffer()
        parts = [{"PartNumber": number, "ETag": part.result()} for number, part in enumerate(self._parts, 1)]
        self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        self._upload = {}

    def close(self) -> None:
        """Stop sending, and abort the upload unless it is complete: its parts would be invisible, and billed."""
        self._cancelled.set()
        self._pool.shutdown()
        if self._upload:
            with suppress(WeightsmithError):  # the first failure is the one to tell
                call("abort_multipart_upload", self._url, None, **self._upload)

    def __enter__(self) -> "Upload":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if not failure:
                self.complete()
        finally:
            self.close()


def abort_uploads(url: str, is_ours: Callable[[str], bool]) -> None:
    """Abort the unfinished uploads under a prefix whose addresses are ours, such as those of a killed run."""
    bucket, request = f"{BUCKET_SCHEME}{_split(url)[0]}", dict[str, Any]()
    with suppress(RejectedError):  # it takes a permission of its own
        while True:
            page = call("list_multipart_uploads", url, Prefix=_make_prefix(url), **request)
            for upload in page.get("Uploads", ()):
                if is_ours(address := f"{bucket}/{upload['Key']}"):
                    call("abort_multipart_upload", address, UploadId=upload["UploadId"])
            if not page.get("IsTruncated"):
                return
            request = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}
