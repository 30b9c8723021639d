"""Models on the Hugging Face Hub, through its standard cache or by range."""

import os
import re
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors

from weightsmith.errors import WeightsmithError
from weightsmith.notices import notify
from weightsmith.storage.hub_ids import HubId
from weightsmith.storage.local import LocalFile, LocalFolder, open_local_file
from weightsmith.storage.locate import WEIGHTS_SUFFIXES
from weightsmith.storage.ranges import HubFile, open_hub_file
from weightsmith.storage.remote import Opener
from weightsmith.storage.retries import UnavailableError, check_transient, retry
from weightsmith.storage.source import Folder, Source

# Small, and read again and again, so they go through the cache even when the weights are streamed.
TEXT_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".tiktoken", ".py", ".md")
LISTING_TRIES = 3
_COMMIT = re.compile(r"[0-9a-f]{40}")

T = TypeVar("T")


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


def locate_on_hub(wanted: HubId, stream: bool) -> tuple[Folder, str | None]:
    """Find the folder that an id names, and the name of the file in it if the id names a file."""
    with _explain_errors(str(wanted)):
        commit, paths = _list_repository(wanted)
    entry = None
    if wanted.path in paths:
        parent, _, entry = wanted.path.rpartition("/")
        wanted = wanted._replace(path=parent)
    names = _list_inside(wanted, paths)
    if wanted.path and not names:
        raise WeightsmithError(f"{wanted} is not a local path, and {wanted.repository} has no {wanted.path}.")
    return HubFolder(wanted, commit, names, stream), entry


class HubFolder(Folder):
    """A folder in one commit of a repository. Its files are streamed, or downloaded when they are first asked for."""

    path: Path

    def __init__(self, hub_id: HubId, commit: str, names: list[str], stream: bool) -> None:
        self.label, self.name = str(hub_id), str(hub_id._replace(revision=None))
        self.commit, self.names, self.path = commit, names, _find_cache(hub_id) / "snapshots" / commit / hub_id.path
        self._id, self._stream, self._streamed = hub_id, stream, Opener(names, self._open_in_place)
        for name in names:
            if re.fullmatch(r"[^/]*config\.json|weightsmith\.json", name):  # these are looked for under `path`
                self.file(name)

    def file(self, name: str) -> Source:
        if self._stream and not name.endswith(TEXT_SUFFIXES):
            return self._streamed(name)
        label, repository, path = f"{self.label}/{name}", self._id.repository, self._id.prefix + name
        with _explain_errors(label):
            cached = _ask_hub(lambda: hub.hf_hub_download(repository, path, revision=self.commit), f"fetching {label}")
            return _open_cached(label, cached, self._make_url(name))

    def open_in_place(self, name: str) -> Source:
        return self._streamed(name)

    def _open_in_place(self, name: str, cancelled: Event) -> Source:
        label = f"{self.label}/{name}"
        if (self.path / name).is_file():
            return _open_cached(label, str(self.path / name), self._make_url(name))
        return open_hub_file(label, self._make_url(name), cancelled)

    def _make_url(self, name: str) -> str:
        return hub.hf_hub_url(self._id.repository, self._id.prefix + name, revision=self.commit)


def find_in_cache(repository: str, revision: str | None) -> Path | None:
    """Find a repository's folder in this machine's cache, without asking the Hub."""
    config = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _list_repository(wanted: HubId) -> tuple[str, list[str]]:
    """Return the commit and its files: from the Hub, or from the cache if the Hub is busy or out of reach."""
    cached_commit, cached = _list_cached(wanted)
    is_whole = _looks_whole(_list_inside(wanted, cached))
    for _ in range(1 if hub.is_offline_mode() else LISTING_TRIES):
        try:
            return _ask_hub(lambda: _list_online(wanted), f"looking up {wanted}", briefly=is_whole)
        except (errors.HfHubHTTPError, errors.HFValidationError):
            raise
        except UnavailableError:
            if not any(name.endswith(WEIGHTS_SUFFIXES) for name in cached):
                raise
            why = "the Hub is busy"
            break
        except Exception:  # its type depends on the Hub client's HTTP library
            why = _explain_silence()
    if not cached:
        raise WeightsmithError(f"{wanted} is not a local path and is not in the Hub cache, and {why}.")
    if not hub.is_offline_mode():
        notify(f"{why}, so only the cached files of {wanted} are used")
    return cached_commit, cached


def _list_online(wanted: HubId) -> tuple[str, list[str]]:
    info = hub.HfApi().model_info(wanted.repository, revision=wanted.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if not _COMMIT.fullmatch(commit := info.sha or ""):
        raise ValueError("not an answer of the Hub's")
    if wanted.revision != commit:
        _remember_commit(_find_ref(wanted), commit)
    listed = [file.rfilename for file in info.siblings or ()] or hub.list_repo_files(wanted.repository, revision=commit)
    return commit, listed


def _list_cached(wanted: HubId) -> tuple[str, list[str]]:
    with suppress(OSError, ValueError):
        commit = wanted.revision or ""
        if _COMMIT.fullmatch(commit) or _COMMIT.fullmatch(commit := _find_ref(wanted).read_text().strip()):
            snapshot = _find_cache(wanted) / "snapshots" / commit
            if (snapshot / wanted.path).is_file():
                wanted = wanted._replace(path=wanted.path.rpartition("/")[0])
            return commit, [wanted.prefix + name for name in LocalFolder(snapshot / wanted.path).names]
    return "", []


def _list_inside(folder: HubId, paths: Collection[str]) -> list[str]:
    return sorted(path.removeprefix(folder.prefix) for path in paths if path.startswith(folder.prefix))


def _looks_whole(names: Collection[str]) -> bool:
    """Tell whether cached files hold every shard and a tokenizer or adapter config, unlike a partial download."""
    weights = [name for name in names if name.endswith(WEIGHTS_SUFFIXES) and "/" not in name]
    shards = max((int(count) for name in weights for count in re.findall(r"-of-(\d+)", name)), default=1)
    return len(weights) >= shards and any(name.startswith(("tokenizer", "adapter_config")) for name in names)


def _find_cache(hub_id: HubId) -> Path:
    """Return the repository's folder in the cache, whose layout is documented and shared by many libraries."""
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{hub_id.repository.replace('/', '--')}"


def _find_ref(hub_id: HubId) -> Path:
    return _find_cache(hub_id) / "refs" / (hub_id.revision or "main")


def _remember_commit(ref: Path, commit: str) -> None:
    """Store the commit of a branch or tag for offline use, unless the cache is read-only."""
    with suppress(OSError):
        if not ref.exists() or ref.read_text() != commit:
            ref.parent.mkdir(parents=True, exist_ok=True)
            (draft := ref.with_name(f"{uuid.uuid4().hex}.tmp")).write_text(commit)
            draft.replace(ref)


def _ask_hub(request: Callable[[], T], action: str, *, briefly: bool = False) -> T:
    """Call the Hub's client, and again after a pause while the Hub answers that it is busy."""

    def attempt() -> T:
        try:
            return request()
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            if isinstance(cause := error if hasattr(error, "response") else error.__cause__, errors.HfHubHTTPError):
                check_transient(cause.response.status_code, cause.response.headers)
            raise

    return retry(attempt, action, briefly=briefly)


def _explain_silence() -> str:
    return "offline mode is on (HF_HUB_OFFLINE)" if hub.is_offline_mode() else "the Hub is out of reach"


@contextmanager
def _explain_errors(label: str) -> Iterator[None]:
    try:
        yield
    except WeightsmithError:
        raise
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
            why = _explain_silence()
        raise WeightsmithError(f"{label} is not a local path and is not in the Hub cache, and {why}.") from None
    except Exception as error:
        raise WeightsmithError(f"Cannot fetch {label} from the Hub: {error}") from error
