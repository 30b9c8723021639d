"""Models on the Hugging Face Hub, through its standard cache or by range."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from weightsmith.errors import WeightsmithError
from weightsmith.notices import notify
from weightsmith.storage.local import LocalFile, LocalFolder, open_local_file
from weightsmith.storage.ranges import HubFile, open_hub_file
from weightsmith.storage.remote import Opener
from weightsmith.storage.source import Folder, Source

# Small, and read again and again, so they go through the cache even when the weights are streamed.
TEXT_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".tiktoken", ".py", ".md")
LISTING_TRIES = 3


@dataclass(frozen=True)
class CachedFile(LocalFile):
    """A file of the Hub in this machine's cache. A machine that lacks the copy streams it instead."""

    url: str

    @property
    def identity(self) -> str:
        return self._streamed.identity

    @property
    def _streamed(self) -> HubFile:
        return HubFile(self.label, self.size, self.url, b"")

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_nearest_copy, (self.path, self._streamed)


def _open_nearest_copy(path: str, remote: HubFile) -> Source:
    return _open_cached(remote.label, path, remote.url) if os.path.exists(path) else remote


def _open_cached(label: str, path: str, url: str) -> CachedFile:
    file = open_local_file(path)
    return CachedFile(label, file.size, file.path, file.modified, url)


class HubFolder(Folder):
    """One commit of a repository. Its files are streamed, or downloaded when they are first asked for."""

    path: Path

    def __init__(self, repository: str, revision: str | None, stream: bool) -> None:
        self.name, self._stream = repository, stream
        self.label = f"{repository}@{revision}" if revision else repository
        with _explain_errors(self.label):
            # This resolves the revision, remembers it for offline use, and falls back on the cache.
            self.path = Path(
                hub.snapshot_download(
                    repository,
                    revision=revision,
                    allow_patterns=["*config.json", "weightsmith.json"],
                    tqdm_class=_NoProgress,
                )
            )
            self.commit = self.path.name
            self.names = self._list_files()
        self._streamed = Opener(self.names, self._open_in_place)

    def _list_files(self) -> list[str]:
        for _ in range(LISTING_TRIES):
            try:
                return sorted(hub.list_repo_files(self.name, revision=self.commit))
            except errors.HfHubHTTPError:
                raise
            except Exception:  # offline; the exception's type depends on the Hub client's HTTP library
                continue
        if not hub.is_offline_mode():
            notify(f"the Hub is out of reach, so only the cached files of {self.label} are used")
        return list(LocalFolder(self.path).names)

    def file(self, name: str) -> Source:
        if self._stream and not name.endswith(TEXT_SUFFIXES):
            return self._streamed(name)
        label = f"{self.label}/{name}"
        with _explain_errors(label):
            return _open_cached(label, hub.hf_hub_download(self.name, name, revision=self.commit), self._make_url(name))

    def _open_in_place(self, name: str, cancelled: Event) -> Source:
        label, cached = f"{self.label}/{name}", hub.try_to_load_from_cache(self.name, name, revision=self.commit)
        if isinstance(cached, str):
            return _open_cached(label, cached, self._make_url(name))
        return open_hub_file(label, self._make_url(name), cancelled)

    def _make_url(self, name: str) -> str:
        return hub.hf_hub_url(self.name, name, revision=self.commit)


def find_in_cache(repository: str, revision: str | None) -> Path | None:
    """Find a repository's folder in this machine's cache, without asking the Hub."""
    config = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


class _NoProgress(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def _explain_errors(label: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise WeightsmithError(
            f"{label} is gated on the Hub. Accept its terms on its page, then log in with `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise WeightsmithError(f"{label}: the Hub repository has no such branch, tag or commit.") from None
    except errors.RepositoryNotFoundError:
        raise WeightsmithError(
            f"{label} is neither a local path nor a repository on the Hub. Check the spelling; "
            "if it is private, log in with `hf auth login`."
        ) from None
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__
        if isinstance(cause, errors.HfHubHTTPError):
            why = f"the Hub answered with status {cause.response.status_code}"
        else:
            why = "offline mode is on (HF_HUB_OFFLINE)" if hub.is_offline_mode() else "the Hub is out of reach"
        raise WeightsmithError(f"{label} is not a local path and is not in the Hub cache, and {why}.") from None
    except Exception as error:
        raise WeightsmithError(f"Cannot fetch {label} from the Hub: {error}") from error
