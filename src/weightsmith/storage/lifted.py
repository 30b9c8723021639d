"""A folder whose subfolders' files appear at its top."""

from collections.abc import Sequence
from pathlib import Path

from weightsmith.storage.source import Folder, Source


class LiftedFolder(Folder):
    """Of files that would get the same name, the earliest prefix's has it, and the others keep their paths."""

    def __init__(self, folder: Folder, prefixes: Sequence[str]) -> None:
        self.label, self.name, self.commit, self.path = folder.label, folder.name, folder.commit, folder.path
        self._folder, self._paths = folder, {name: name for name in folder.names}
        for prefix in filter(None, prefixes):
            for path in folder.names:
                name = path.removeprefix(prefix)
                if name and "/" not in name and name not in self._paths:
                    self._paths[name] = self._paths.pop(path)
        self.names = sorted(self._paths)

    def file(self, name: str) -> Source:
        return self._folder.file(self._paths[name])

    def open_in_place(self, name: str) -> Source:
        return self._folder.open_in_place(self._paths[name])

    def is_special(self, name: str) -> bool:
        return self._folder.is_special(self._paths[name])

    def find_outside_target(self, name: str) -> Path | None:
        return self._folder.find_outside_target(self._paths[name])
