"""Staging and publishing in object storage, which has no renames.

Files gather under a hidden prefix. To publish, each is copied into a multipart upload at its final address, which
stays invisible while the old model stays whole. Then a manifest is written, the old index and config are removed, and
the uploads are completed, with the new index and config last. A later run that finds the manifest carries it out,
unless something else has been put there since.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import groupby
from typing import Any

from weightsmith.engine import guards
from weightsmith.engine.destination import is_entry_point, rank_for_publishing
from weightsmith.engine.guards import WORKSPACE
from weightsmith.engine.plan import Plan
from weightsmith.errors import WeightsmithError
from weightsmith.formats.output import OutputFile
from weightsmith.history import Origin
from weightsmith.storage import s3
from weightsmith.storage.remote import CONNECTIONS
from weightsmith.storage.s3_lock import BucketLock
from weightsmith.storage.source import Source

MANIFEST, LOCKS = "manifest.json", "locks"
MARK = "weightsmith-run"  # in an object's metadata; it tells our copies from what somebody else put there
FILES_AT_ONCE = 4  # each has several parts in flight


class Bucket:
    def __init__(self, output: str, plan: Plan) -> None:
        self.url, self.is_single_file, self.overwrite = output.rstrip("/"), plan.is_single_file, plan.options.overwrite
        parent, _, self.name = self.url.rpartition("/")
        self.single_files = [file.name for file in plan.files] if self.is_single_file else []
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
        found = {name: s3.head_object(f"{self.folder}/{name}") for name in self.single_files}
        found = found or dict(s3.list_objects(self.url))
        return {name: it["ETag"] for name, it in found.items() if it and guards.is_content(name)}

    def open_file(self, name: str) -> Source | None:
        return s3.open_object(f"{self.folder}/{name}")

    def check_replaceable(self, planned: Collection[OutputFile]) -> None:
        names = self.list_etags()
        if s3.list_objects(self.url) if self.is_single_file else s3.head_object(self.url):
            raise guards.make_kind_error(self.url, self.is_single_file)
        if names and not self.overwrite:
            raise guards.make_occupied_error(self.url, self.is_single_file)
        if names and not self.is_single_file:
            guards.check_only_a_model(self.url, names, self.open_file, planned)

    def check_space(self, needed: int) -> None:
        pass

    @contextmanager
    def open_stage(self, key: str) -> Iterator["BucketStage"]:
        """Lock the output, and open its stage."""
        stage = BucketStage(self, key)
        with stage.lock.hold(guards.make_locked_error(self.url)):
            stage.abort_uploads()
            try:
                yield stage
            except BaseException:
                with suppress(WeightsmithError):  # the first failure is the one to tell
                    if stage.lock.is_held():
                        stage.abort_uploads()
                raise


class BucketStage:
    scratch = None

    def __init__(self, bucket: Bucket, key: str) -> None:
        self.bucket, self.key, self.workspace = bucket, key, bucket.workspace
        self.location = f"{self.workspace}/{key}"  # a run that has lost the lock then cannot spoil another's files
        self.lock = BucketLock(f"{self.workspace}/{LOCKS}")

    def open_sink(self, file: OutputFile, on_written: Callable[[int], None]) -> s3.Upload:
        return s3.Upload(f"{self.location}/{file.name}", file.size, {MARK: self.key}, on_written)

    def open_file(self, name: str) -> Source | None:
        return s3.open_object(f"{self.location}/{name}")

    def read_entry(self, name: str) -> bytes | None:
        return s3.read_object(f"{self.workspace}/{name}")

    def write_entry(self, name: str, data: bytes) -> None:
        s3.call("put_object", f"{self.workspace}/{name}", Body=data)

    def abort_uploads(self) -> None:
        """Abort what a killed run or worker was uploading to the workspace, or copying from it into place."""
        folder = self.bucket.folder
        targets = {f"{folder}/{name.partition('/')[2]}" for name in self._list_workspace()}
        s3.abort_uploads(folder, lambda url: url in targets or url.startswith(f"{self.workspace}/"))

    def clear(self) -> None:
        # With a manifest, the staged files may be the only whole model there is.
        if self.read_entry(MANIFEST) or self.lock.is_held_by_another():
            return
        self.abort_uploads()
        _run_in_waves(
            lambda name: _delete(f"{self.workspace}/{name}"), self._list_workspace(), lambda name: "/" in name
        )

    def _list_workspace(self) -> list[str]:
        return [name for name in s3.list_objects(self.workspace) if not name.startswith(f"{LOCKS}/")]

    def publish(self) -> None:
        if not self._carry_out(self.key, list(s3.list_objects(self.location)), self.bucket.list_etags()):
            raise WeightsmithError(f"Something else is writing to {self.bucket.url}, so this run published nothing.")

    def recover(self) -> bool:
        if not (text := self.read_entry(MANIFEST)):
            return False
        manifest = json.loads(text)
        if self._can_carry_out(**manifest) and self._carry_out(**manifest):
            return True
        _delete(f"{self.workspace}/{MANIFEST}")
        return False

    def _can_carry_out(self, key: str, new: list[str], old: dict[str, str]) -> bool:
        others = (name for name, etag in self.bucket.list_etags().items() if old.get(name) != etag)
        marks = ((s3.head_object(f"{self.bucket.folder}/{name}") or {}).get("Metadata", {}) for name in others)
        is_whole = bool(new) and s3.list_objects(f"{self.workspace}/{key}").keys() == set(new)
        return is_whole and all(key in mark.values() for mark in marks) and self.lock.is_held()

    def _carry_out(self, key: str, new: list[str], old: dict[str, str]) -> bool:
        """Replace the `old` objects with the `new` ones, and return False if the output changed while copying."""
        folder = self.bucket.folder
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool, ExitStack() as stack:  # closing the uploads stops the pool
            uploads, copies = {}, []
            for name, listed in s3.list_objects(staged := f"{self.workspace}/{key}").items():
                source = s3.S3File(f"{staged}/{name}", listed["Size"], f"{staged}/{name}", b"", listed["ETag"])
                uploads[name] = s3.Upload(f"{folder}/{name}", source.size, {MARK: key}, lambda _: None)
                copies.append(pool.submit(stack.enter_context(closing(uploads[name])).copy, source))
            for copy in copies:
                copy.result()
            if not self._can_carry_out(key, new, old):
                return False
            self.write_entry(MANIFEST, json.dumps({"key": key, "new": new, "old": old}).encode())
            # Without its index and config, a mixture of old and new shards cannot be loaded by mistake.
            outdated = [name for name in old if name not in new or is_entry_point(name)]
            _run_in_waves(lambda name: _delete(f"{folder}/{name}"), outdated, rank_for_publishing, reverse=True)
            _run_in_waves(lambda name: uploads[name].complete(), new, rank_for_publishing)
        _delete(f"{self.workspace}/{MANIFEST}")
        return True


def _delete(url: str) -> None:
    s3.call("delete_object", url)


def _run_in_waves(
    action: Callable[[str], object], names: Iterable[str], wave: Callable[[str], Any], reverse: bool = False
) -> None:
    """Call `action` on each name, in parallel among names of the same wave, and one wave after another."""
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for _, members in groupby(sorted(names, key=wave, reverse=reverse), wave):
            list(pool.map(action, members))
