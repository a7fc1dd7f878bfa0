"""Where a model's files are: a folder on this machine, or a repository on the Hugging Face hub."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Protocol

from llmdeploy.checkpoint.digests import content_digest
from llmdeploy.checkpoint.hub_cache import (
    WEIGHT_SUFFIXES,
    downloaded_commits,
    downloaded_files,
    has_weights,
)
from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.progress import log
from llmdeploy.storage import cache_dir, replacing

HUB = "hf://"
_RECHECK_SECONDS = 24 * 3600
_RETRY_SECONDS = 60
_COMMIT = re.compile("[0-9a-f]{40}")
_failures: dict[str, tuple[float, LlmdeployError]] = {}  # the last time a repository was away


class Folder(Protocol):
    location: str
    commit: str | None

    def names(self) -> list[str]: ...

    def describe(self, name: str) -> str: ...

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """For headers and small files: it downloads only what is read."""

    def fetch(self, name: str) -> Path:
        """The whole file on this machine."""

    def has_on_disk(self, name: str) -> bool: ...

    def fingerprint(self, names: Iterable[str]) -> str:
        """Changes whenever one of these files does."""


class LocalFolder:
    commit: str | None = None

    def __init__(self, path: Path) -> None:
        self._path, self.location = path, str(path)

    def names(self) -> list[str]:
        """With those of its subfolders. Hidden files include the ._X.gguf that macOS leaves."""
        paths = [*self._path.glob("[!.]*"), *self._path.glob("[!.]*/[!.]*")]
        files = (path for path in paths if os.path.isfile(path))
        return sorted(path.relative_to(self._path).as_posix() for path in files)

    def describe(self, name: str) -> str:
        return str(self._path / name)

    def open(self, name: str) -> IO[bytes]:
        try:
            return self.fetch(name).open("rb")
        except OSError as error:
            raise InputError(f"cannot read {self.describe(name)}: {error.strerror}") from None

    def fetch(self, name: str) -> Path:
        return self._path / name

    def has_on_disk(self, name: str) -> bool:
        return self.fetch(name).is_file()

    def fingerprint(self, names: Iterable[str]) -> str:
        return repr([(name, content_digest(self.fetch(name))) for name in sorted(names)])


class HubFolder:
    """One commit of a repository."""

    def __init__(self, repository: str, commit: str) -> None:
        self._repository, self._commit = repository, commit
        self.location = HUB + repository
        self.commit: str | None = commit

    def names(self) -> list[str]:
        return self._names

    @cached_property
    def _names(self) -> list[str]:
        listing = _remembered(self._repository, self._commit)
        try:
            return (listing or _look_up(self._repository, self._commit)).names
        except LlmdeployError:
            if not has_weights(self._repository, self._commit):
                raise
            return downloaded_files(self._repository, self._commit)

    def describe(self, name: str) -> str:
        return f"{self.location}/{name}"

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        if not self._cached(name) and name not in self._names:
            raise InputError(f"{self.describe(name)} does not exist")
        if self._cached(name) or not name.lower().endswith(WEIGHT_SUFFIXES):
            with self.fetch(name).open("rb") as file:
                yield file
            return
        from huggingface_hub import HfFileSystem

        path = f"{self._repository}/{name}"
        with (
            _explained(self._repository),
            HfFileSystem().open(path, revision=self.commit, cache_type="none") as remote,
        ):
            yield remote

    def fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        if cached := self._cached(name):
            return cached
        if name.lower().endswith(WEIGHT_SUFFIXES):  # the hub's own bar shows only on a terminal
            log.info("Downloading %s ...", self.describe(name))
        with _explained(self._repository):
            return Path(hf_hub_download(self._repository, name, revision=self.commit))

    def _cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self._repository, name, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    def has_on_disk(self, name: str) -> bool:
        return self._cached(name) is not None

    def fingerprint(self, names: Iterable[str]) -> str:
        """Offline, only the files that were downloaded are known, so their names count too."""
        return repr((self._commit, sorted(names)))


def open_folder(location: str, commit: str | None) -> Folder:
    if commit:
        return HubFolder(location.removeprefix(HUB), commit)
    return LocalFolder(Path(location))


def find_folders(location: str, revision: str | None) -> list[Folder]:
    """One folder or, offline, each downloaded commit that it may mean, the likeliest first."""
    if not location.startswith(HUB):
        return [open_folder(location, None)]
    commits = _commits(location.removeprefix(HUB), revision or "main")
    return [open_folder(location, commit) for commit in commits]


def _commits(repository: str, revision: str) -> list[str]:
    if _COMMIT.fullmatch(revision):
        return [revision]
    known = _remembered(repository, revision)
    # Without its weights the hub is needed anyway, and if it is away another commit may do.
    if known and known.age < _RECHECK_SECONDS and has_weights(repository, known.commit):
        return [known.commit]
    try:
        return [_look_up(repository, revision).commit]
    except LlmdeployError as failure:
        commits = downloaded_commits(repository, revision)
        if known:
            commits.insert(0, known.commit)
        usable = [commit for commit in dict.fromkeys(commits) if has_weights(repository, commit)]
        if not usable:
            raise
        log.info("Using what is already downloaded (%s)", failure)
        return usable


@dataclass(frozen=True)
class _Listing:
    commit: str
    names: list[str]
    age: float = 0.0  # seconds


def _memo(repository: str, revision: str) -> Path:
    key = hashlib.sha256(f"{repository}@{revision}".encode()).hexdigest()
    return cache_dir("hub") / f"{key[:32]}.json"


def _remembered(repository: str, revision: str) -> _Listing | None:
    memo = _memo(repository, revision)
    if not memo.exists():
        return None
    commit, names = json.loads(memo.read_text())
    return _Listing(commit, names, age=time.time() - memo.stat().st_mtime)


def _look_up(repository: str, revision: str) -> _Listing:
    from huggingface_hub import HfApi

    # One command opens a folder many times, and must not wait for a timeout at each.
    failed_at, failure = _failures.get(repository, (-math.inf, None))
    if failure and time.monotonic() - failed_at < _RETRY_SECONDS:
        raise failure
    try:
        with _explained(repository):
            info = HfApi().model_info(repository, revision=revision, timeout=10)
    except LlmdeployError as error:
        if not isinstance(error, InputError):
            _failures[repository] = (time.monotonic(), error)
        raise
    names = sorted(file.rfilename for file in info.siblings or ())
    listing = _Listing(info.sha or revision, names)
    for name in {revision, listing.commit}:
        with replacing(_memo(repository, name)) as partial:
            partial.write_text(json.dumps([listing.commit, names]))
    return listing


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except LlmdeployError:
        raise
    except Exception as error:  # the hub client lets its HTTP library's errors through
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, ValueError):
            raise InputError(
                f"{HUB}{repository}: no such repository or revision, or it needs a token "
                "(`hf auth login`, or HF_TOKEN)"
            ) from None
        raise LlmdeployError(f"cannot download from {HUB}{repository}: {error}") from None
