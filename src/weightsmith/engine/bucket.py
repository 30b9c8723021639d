"""Staging and publishing in object storage, which has neither renames nor locks.

Files gather under a hidden prefix. To publish, a manifest is written, the old model is removed, and the store
copies the files into place, with the index and config last. A later run that finds the manifest carries it out,
unless something else has been put there since.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

from weightsmith.engine import guards
from weightsmith.engine.destination import rank_for_publishing
from weightsmith.engine.guards import WORKSPACE
from weightsmith.engine.plan import Plan
from weightsmith.errors import WeightsmithError
from weightsmith.formats.output import OutputFile
from weightsmith.formats.record import RECORD
from weightsmith.history import Origin
from weightsmith.storage import s3
from weightsmith.storage.remote import CONNECTIONS
from weightsmith.storage.source import parse_json

MANIFEST = "manifest.json"
MARK = "weightsmith-run"  # in an object's metadata; it tells our copies from what somebody else put there


class Bucket:
    def __init__(self, output: str, plan: Plan) -> None:
        self.url, self.is_single_file, self.overwrite = output.rstrip("/"), plan.is_single_file, plan.options.overwrite
        parent, _, self.name = self.url.rpartition("/")
        self.folder = parent if self.is_single_file else self.url
        self.workspace = f"{parent}/.{self.name}{WORKSPACE}" if self.is_single_file else f"{self.url}/{WORKSPACE}"

    def check_apart(self, inputs: Collection[Origin]) -> None:
        for origin in inputs:
            urls = [file.url for file in (*origin.weights, *origin.side_files) if isinstance(file, s3.S3File)]
            for url in urls:
                claimed = url.rpartition("/")[0] if origin.side_files else url
                if f"{url}/".startswith(f"{self.url}/") or self.url.startswith(f"{claimed}/"):
                    raise WeightsmithError(f"The output {self.url} overlaps the input {claimed}. Choose another.")

    def list_etags(self) -> dict[str, str]:
        """Return the ETag of each object at the output, by name."""
        found = {self.name: s3.head_object(self.url)} if self.is_single_file else s3.list_objects(self.url)
        return {name: it["ETag"] for name, it in found.items() if it and name.split("/")[0] not in guards.NOT_CONTENT}

    def check_replaceable(self, planned: Collection[str]) -> None:
        names = self.list_etags()
        if s3.list_objects(self.url) if self.is_single_file else s3.head_object(self.url):
            raise guards.make_kind_error(self.url, self.is_single_file)
        if names and not self.overwrite:
            raise guards.make_occupied_error(self.url, self.is_single_file)
        if names and not self.is_single_file:
            record = parse_json(_read(f"{self.url}/{RECORD}") or "{}", f"{self.url}/{RECORD}")
            guards.check_only_a_model(self.url, names, planned, record)

    def check_space(self, needed: int) -> None:
        pass

    @contextmanager
    def open_stage(self, key: str) -> Iterator["BucketStage"]:
        yield BucketStage(self, key)


class BucketStage:
    scratch = None

    def __init__(self, bucket: Bucket, key: str) -> None:
        self.bucket, self.key, self.workspace = bucket, key, bucket.workspace
        self.new = f"{self.workspace}/{key}"  # two runs at once then cannot mix their files

    def open_sink(self, file: OutputFile, on_written: Callable[[int], None]) -> s3.Upload:
        return s3.Upload(f"{self.new}/{file.name}", file.size, {MARK: self.key}, on_written)

    def read_size(self, name: str) -> int | None:
        return (s3.head_object(f"{self.new}/{name}") or {}).get("ContentLength")

    def read_entry(self, name: str) -> bytes | None:
        return _read(f"{self.workspace}/{name}")

    def write_entry(self, name: str, data: bytes) -> None:
        with s3.connect(self.bucket.url) as store:
            store.pipe_file(f"{self.workspace}/{name}", data)

    def clear(self) -> None:
        if self.read_entry(MANIFEST):  # the staged files may be the only whole model there is
            return
        s3.abort_uploads(self.workspace)
        with s3.connect(self.bucket.url) as store:
            names = s3.list_objects(self.workspace)
            _run_in_waves(lambda name: store.rm_file(f"{self.workspace}/{name}"), names, lambda name: "/" in name)

    def publish(self) -> None:
        manifest = {"key": self.key, "new": list(s3.list_objects(self.new)), "old": self.bucket.list_etags()}
        self.write_entry(MANIFEST, json.dumps(manifest).encode())
        if not self.recover():
            raise WeightsmithError(f"Something else is writing to {self.bucket.url}, so this run published nothing.")

    def recover(self) -> bool:
        if not (text := self.read_entry(MANIFEST)):
            return False
        manifest = json.loads(text)
        if can_go_on := self._can_carry_out(**manifest):
            self._carry_out(**manifest)
        with s3.connect(self.bucket.url) as store:
            store.rm_file(f"{self.workspace}/{MANIFEST}")
        return can_go_on

    def _can_carry_out(self, key: str, new: list[str], old: dict[str, str]) -> bool:
        others = (name for name, etag in self.bucket.list_etags().items() if old.get(name) != etag)
        marks = ((s3.head_object(f"{self.bucket.folder}/{name}") or {}).get("Metadata", {}) for name in others)
        is_whole = bool(new) and s3.list_objects(f"{self.workspace}/{key}").keys() == set(new)
        return is_whole and all(key in mark.values() for mark in marks)

    def _carry_out(self, key: str, new: list[str], old: dict[str, str]) -> None:
        staged, folder = f"{self.workspace}/{key}", self.bucket.folder
        with s3.connect(self.bucket.url) as store:
            if not self.bucket.is_single_file:
                _run_in_waves(lambda name: store.rm_file(f"{folder}/{name}"), old, rank_for_publishing, reverse=True)
            _run_in_waves(
                lambda n: store.cp_file(f"{staged}/{n}", f"{folder}/{n}", Metadata={MARK: key}),
                new,
                rank_for_publishing,
            )


def _read(url: str) -> bytes | None:
    with s3.connect(url) as store, suppress(FileNotFoundError):
        return bytes(store.cat_file(url))
    return None


def _run_in_waves(
    action: Callable[[str], object], names: Iterable[str], wave: Callable[[str], Any], reverse: bool = False
) -> None:
    """Call `action` on each name, in parallel among names of the same wave, and one wave after another."""
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for _, members in groupby(sorted(names, key=wave, reverse=reverse), wave):
            list(pool.map(action, members))
