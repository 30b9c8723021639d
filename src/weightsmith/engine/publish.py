"""Staging the output in a hidden workspace on disk, and making it appear whole or not at all.

The files' folder is renamed at each stage (`new`, `ready`, `moving`), so a later run can tell
an unfinished result from a finished one that was killed while it was being moved.
"""

import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from weightsmith.engine import guards
from weightsmith.engine.destination import rank_for_publishing
from weightsmith.engine.guards import LOST_AND_FOUND, WORKSPACE, list_contents
from weightsmith.engine.plan import Plan
from weightsmith.errors import WeightsmithError
from weightsmith.formats.output import OutputFile
from weightsmith.history import Origin
from weightsmith.storage.local import open_local_file
from weightsmith.storage.sink import FileSink, Sink, sync_folder
from weightsmith.storage.source import Source


class Disk:
    def __init__(self, output: str, plan: Plan) -> None:
        self.output = Path(os.path.realpath(os.path.expanduser(output)))
        self.is_single_file, self.options = plan.is_single_file, plan.options
        first, *later = (file.name for file in plan.files)
        # Where each file goes, if they are no folder. GGUF's later splits lie beside the first.
        self.targets = {first: self.output} | {n: self.output.parent / n for n in later} if self.is_single_file else {}

    def check_apart(self, inputs: Collection[Origin]) -> None:
        guards.check_apart(self.output, inputs)

    def open_file(self, name: str) -> Source | None:
        return _open_if_present(self.targets.get(name, self.output / name))

    def check_replaceable(self, planned: Collection[OutputFile]) -> None:
        for path in self.targets.values() or [self.output]:
            self._check_replaceable(path, planned)

    def _check_replaceable(self, output: Path, planned: Collection[OutputFile]) -> None:
        if not output.exists():
            return
        if output.is_dir() == self.is_single_file:
            raise guards.make_kind_error(output, self.is_single_file)
        if not self.is_single_file and not list_contents(output):
            return
        if not self.options.overwrite:
            raise guards.make_occupied_error(output, self.is_single_file)
        if not self.is_single_file:
            guards.check_only_a_model(output, guards.list_files(output), self.open_file, planned)

    def check_space(self, needed: int) -> None:
        guards.check_space(self.output, needed)

    @contextmanager
    def open_stage(self, key: str) -> Iterator["DiskStage"]:
        """Lock the output, and open its stage."""
        output = self.output
        created = [parent for parent in output.parents if not parent.exists()]
        workspace = _choose_workspace(output)
        workspace.mkdir(parents=True, exist_ok=True)
        lock = FileLock(workspace / "lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise guards.make_locked_error(output) from None
        stage = DiskStage(output, workspace, self.targets, self.options.sync)
        try:
            shutil.rmtree(stage.scratch.parent, ignore_errors=True)
            stage.scratch.mkdir(parents=True)
            yield stage
        finally:
            shutil.rmtree(stage.scratch.parent, ignore_errors=True)
            # POSIX must unlink the file while it is locked, or two runs could each hold one; Windows cannot.
            with suppress(OSError):
                os.unlink(lock.lock_file)
            lock.release()
            with suppress(OSError):
                for folder in (workspace, *created):
                    folder.rmdir()


class DiskStage:
    def __init__(self, output: Path, workspace: Path, targets: Mapping[str, Path], sync: bool) -> None:
        self.output, self.targets, self.is_single_file, self.sync = output, targets, bool(targets), sync
        self.new, self.ready, self.moving, self.old = (workspace / n for n in ("new", "ready", "moving", "old"))
        self.journal = workspace / "journal"
        # The next run removes it, so a worker that outlived this one has nothing to commit.
        self.scratch = workspace / "attempts" / uuid.uuid4().hex[:12]
        # A mount point cannot be renamed, and renaming the working folder would strand the user's shell.
        self.file_by_file = workspace.parent == output or Path.cwd() == output or (output / LOST_AND_FOUND).exists()

    @property
    def location(self) -> str:
        return str(next((folder for folder in (self.new, self.ready, self.moving) if folder.exists()), self.output))

    @contextmanager
    def open_sink(self, file: OutputFile, on_written: Callable[[int], None]) -> Iterator[Sink]:
        attempt, path = self.scratch / uuid.uuid4().hex[:12], self.new / file.name
        if not self.scratch.is_dir():
            raise WeightsmithError(f"{self.output} is not on storage that all the machines share.")
        with FileSink(attempt, file.size, self.sync, on_written) as sink:
            yield sink
        path.parent.mkdir(parents=True, exist_ok=True)
        attempt.replace(path)
        if self.sync:
            sync_folder(path.parent)

    def open_file(self, name: str) -> Source | None:
        with suppress(FileNotFoundError), (self.new / name).open("rb"):  # NFS looks afresh only on opening
            return _open_if_present(self.new / name)
        return None

    def read_entry(self, name: str) -> bytes | None:
        return (self.journal / name).read_bytes() if (self.journal / name).exists() else None

    def write_entry(self, name: str, data: bytes) -> None:
        self.journal.mkdir(exist_ok=True)
        (self.journal / name).write_bytes(data)

    def clear(self) -> None:
        for folder in (self.journal, self.new):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)

    def publish(self) -> None:
        if self.sync:
            for folder, _, _ in os.walk(self.new):
                sync_folder(Path(folder))
        self.new.rename(self.ready)
        try:
            self._swap()
        except BaseException:
            if self.ready.exists():
                self._take_back()
            raise
        self._finish()

    def recover(self) -> bool:
        """Finish or undo a killed run's publishing, without replacing what has been put at the output since."""
        if self.ready.exists():
            if self.output.exists():
                self._take_back()
                return False
            self._swap()
        elif not (self.moving.exists() or self.old.exists()):
            return False
        self._finish()
        return self.output.exists()

    def _swap(self) -> None:
        if self.is_single_file:
            waiting = {name: path for name, path in self.targets.items() if (self.ready / name).exists()}
            if len(self.targets) > 1:  # the first goes first and comes last, so no mixture of splits can be loaded
                self.old.mkdir(exist_ok=True)
                for name in (name for name, path in waiting.items() if path.exists()):
                    waiting[name].replace(self.old / name)
            for name, path in reversed(waiting.items()):
                (self.ready / name).replace(path)
            self.ready.rename(self.moving)
        elif self.file_by_file:
            self._move(self.output, self.old, entry_points_first=True)
            self.ready.rename(self.moving)
        else:
            if self.output.exists():
                shutil.copymode(self.output, self.ready)
                self.output.rename(self.old)
            self.ready.rename(self.output)

    def _take_back(self) -> None:
        """Undo a swap that was not completed."""
        if self.old.exists():
            if self.is_single_file:
                self._take_back_splits()
            elif self.file_by_file:
                self._move(self.old, self.output, entry_points_first=False)
                shutil.rmtree(self.old)
            elif self.output.exists():
                raise self._make_conflict_error()
            else:
                self.old.rename(self.output)
        self.ready.rename(self.new)

    def _take_back_splits(self) -> None:
        for name, path in self.targets.items():
            if path.exists() and not (self.ready / name).exists():
                path.replace(self.ready / name)
        for name, path in reversed([*self.targets.items()]):
            if (self.old / name).exists():
                if path.exists():
                    raise self._make_conflict_error()
                (self.old / name).replace(path)
        self.old.rmdir()

    def _finish(self) -> None:
        if self.moving.exists() and not self.is_single_file:
            self._move(self.moving, self.output, entry_points_first=False)
        if self.sync:
            sync_folder(self.output if self.file_by_file else self.output.parent)
        for folder in (self.old, self.moving):
            shutil.rmtree(folder, ignore_errors=True)

    def _move(self, source: Path, target: Path, entry_points_first: bool) -> None:
        paths = sorted(
            list_contents(source), key=lambda path: rank_for_publishing(path.name), reverse=entry_points_first
        )
        if any(os.path.lexists(target / path.name) for path in paths):
            raise self._make_conflict_error()
        target.mkdir(exist_ok=True)
        for path in paths:
            path.replace(target / path.name)

    def _make_conflict_error(self) -> WeightsmithError:
        return WeightsmithError(
            f"An earlier run was stopped while it replaced {self.output}, and other files have been put there since. "
            f"Move them away, or take what you need from {self.old.parent} and delete it."
        )


def _open_if_present(path: Path) -> Source | None:
    return open_local_file(path) if os.path.isfile(path) else None


def _choose_workspace(output: Path) -> Path:
    """Put the workspace beside the output, or inside it if that is a mount point or has a read-only parent."""
    beside = output.parent / f".{output.name}{WORKSPACE}"
    if not output.is_dir():
        return beside
    inside = output / WORKSPACE
    inside.mkdir(exist_ok=True)
    probe = inside / f"{WORKSPACE}-{os.getpid()}"
    probe.mkdir(exist_ok=True)
    try:
        probe.rename(output.parent / probe.name).rmdir()
    except OSError:
        probe.rmdir()
        return inside
    with suppress(OSError):
        inside.rmdir()
    return beside
