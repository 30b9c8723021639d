"""Objects in S3, or in a store that speaks its protocol. Keys, region and endpoint come from the AWS settings."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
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
from weightsmith.storage.source import Bytes, Folder, Source

PART, MOST_PARTS, PARTS_IN_FLIGHT = 16 << 20, 10_000, 4


@contextmanager
def connect(url: str) -> Iterator[Any]:
    """Yield the fsspec file system, and turn its failures into errors that say what to check."""
    store = _open_store(tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))))
    try:
        yield store
    except WeightsmithError:
        raise
    except Exception as error:
        advice = "Check the bucket's name, and the AWS keys, region and endpoint"
        raise WeightsmithError(f"Cannot use {url}: {str(error).rstrip('.')}. {advice}.") from error


@lru_cache(maxsize=1)
def _open_store(_settings: object) -> Any:
    settings = {"max_pool_connections": 2 * CONNECTIONS + PARTS_IN_FLIGHT}
    s3fs = import_extra("s3fs", "s3", BUCKET_SCHEME)
    return s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=settings)


def list_objects(url: str, deep: bool = True) -> dict[str, dict[str, Any]]:
    """List the objects under a prefix, by relative name."""
    bucket, _, key = url.removeprefix(BUCKET_SCHEME).partition("/")
    prefix, found = f"{key}/" if key else "", dict[str, Any]()
    request = {"Bucket": bucket, "Prefix": prefix} | ({} if deep else {"Delimiter": "/"})
    with connect(url) as store:  # `find` would take a missing bucket for an empty one
        while True:
            page = store.call_s3("list_objects_v2", **request)
            found |= {entry["Key"].removeprefix(prefix): entry for entry in page.get("Contents", ())}
            if not page.get("IsTruncated"):
                return {name: entry for name, entry in found.items() if name and not name.endswith("/")}
            request["ContinuationToken"] = page["NextContinuationToken"]


def head_object(url: str) -> dict[str, Any] | None:
    """Return an object's metadata, or None if there is no such object."""
    with connect(url) as store, suppress(FileNotFoundError):
        bucket, key, _ = store.split_path(url)
        return dict(store.call_s3("head_object", Bucket=bucket, Key=key)) if key else None
    return None


@dataclass(frozen=True)
class S3File(RemoteFile):
    etag: str

    def download(self, offset: int, size: int, cancelled: Event) -> Bytes:
        with connect(self.url) as store:
            data = store.cat_file(self.url, start=offset, end=offset + size) if size else b""
        if len(data) != size:
            self.check_unchanged()
            raise WeightsmithError(f"The server of {self.url} sent {len(data):,} bytes when asked for {size:,}.")
        return np.frombuffer(data, np.uint8).copy()

    def check_unchanged(self) -> None:
        if (head_object(self.url) or {}).get("ETag") != self.etag:
            raise self.make_changed_error()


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
        self._buffer, self._parts = bytearray(), list[Future[dict[str, Any]]]()
        self._in_flight = deque[Future[dict[str, Any]]]()
        self._pool = ThreadPoolExecutor(PARTS_IN_FLIGHT)
        self._upload: dict[str, str] = {}

    def write(self, data: bytes | memoryview, /) -> int:
        before = len(self._buffer)
        self._buffer += data
        size = len(self._buffer) - before
        while len(self._buffer) >= self._part_size:
            self._send()
        self._on_written(size)
        return size

    def _send(self) -> None:
        if not self._upload:
            self._upload = {"UploadId": self._call("create_multipart_upload", Metadata=self._metadata)["UploadId"]}
        if len(self._in_flight) == PARTS_IN_FLIGHT:
            self._in_flight.popleft().result()
        body, self._buffer = self._buffer, self._buffer[self._part_size :]
        del body[self._part_size :]  # some stores want parts of equal size
        self._parts.append(self._pool.submit(self._call, "upload_part", PartNumber=len(self._parts) + 1, Body=body))
        self._in_flight.append(self._parts[-1])

    def _call(self, method: str, **arguments: object) -> dict[str, Any]:
        with connect(self._url) as store:
            bucket, key, _ = store.split_path(self._url)
            return dict(store.call_s3(method, Bucket=bucket, Key=key, **self._upload, **arguments))

    def __enter__(self) -> "Upload":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Complete the upload. The parts of a failed one are left for `abort_uploads`, like those of a killed run."""
        with self._pool:
            if failure:
                return
            if not self._upload:
                self._call("put_object", Body=self._buffer, Metadata=self._metadata)
                return
            if self._buffer:
                self._send()
            parts = [{"PartNumber": n, "ETag": part.result()["ETag"]} for n, part in enumerate(self._parts, 1)]
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})


def abort_uploads(url: str) -> None:
    """Abort the unfinished uploads under a prefix, which are invisible but are billed."""
    with connect(url) as store, suppress(OSError):  # it takes a permission of its own
        bucket, key, _ = store.split_path(url)
        for upload in store.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/").get("Uploads", ()):
            store.call_s3("abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])
