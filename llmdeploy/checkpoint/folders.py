"""Where a model's files are: a folder on this machine, or a repository on the Hugging Face hub.

`huggingface_hub` is slow to import, so it is imported only where a repository is used.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Protocol

lazy from huggingface_hub import HfFileSystem, hf_hub_download, try_to_load_from_cache

from llmdeploy.checkpoint.digests import content_digest
from llmdeploy.checkpoint.hub_cache import is_weights_file
from llmdeploy.checkpoint.hub_listing import (
    hub_access,
    list_commit_files,
    resolve_revision,
)
from llmdeploy.errors import InputError
from llmdeploy.progress import log
from llmdeploy.spec.recipe import HUB_PREFIX


class Folder(Protocol):
    """A set of files. A file's name is its path within the folder, with forward slashes."""

    location: str  # This is a path, or hf://owner/repository.
    commit: str | None  # It is None for a folder on this machine.

    def list_files(self) -> list[str]:
        """Returns the names of all files, sorted."""

    def display_name(self, name: str) -> str:
        """Returns the file's whole path or address, for messages."""

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Opens a file to read its header. Of a weights file, only what is read is downloaded."""

    def fetch(self, name: str) -> Path:
        """Returns the path of the whole file on this machine, and downloads it if it has to."""

    def has_on_disk(self, name: str) -> bool:
        """Tells whether the file can be read without a download."""

    def fingerprint(self, names: Iterable[str]) -> str:
        """Returns text that changes whenever one of these files does."""


class LocalFolder:
    """A folder on this machine."""

    commit: str | None = None

    def __init__(self, path: Path) -> None:
        self._path = path
        self.location = str(path)

    def list_files(self) -> list[str]:
        """Goes one subfolder deep. It skips hidden files, such as the ._X.gguf of macOS."""
        paths = [*self._path.glob("[!.]*"), *self._path.glob("[!.]*/[!.]*")]
        files = (path for path in paths if os.path.isfile(path))
        return sorted(path.relative_to(self._path).as_posix() for path in files)

    def display_name(self, name: str) -> str:
        return str(self._path / name)

    def open(self, name: str) -> IO[bytes]:
        try:
            return self.fetch(name).open("rb")
        except OSError as error:
            raise InputError(f"cannot read {self.display_name(name)}: {error.strerror}") from None

    def fetch(self, name: str) -> Path:
        return self._path / name

    def has_on_disk(self, name: str) -> bool:
        return self.fetch(name).is_file()

    def fingerprint(self, names: Iterable[str]) -> str:
        return repr([(name, content_digest(self.fetch(name))) for name in sorted(names)])


class HubFolder:
    """One commit of a repository on the hub."""

    def __init__(self, repository: str, commit: str) -> None:
        self._repository = repository
        self._commit = commit
        self.location = HUB_PREFIX + repository
        self.commit: str | None = commit

    def list_files(self) -> list[str]:
        return self._file_names

    @cached_property
    def _file_names(self) -> list[str]:
        return list_commit_files(self._repository, self._commit)

    def display_name(self, name: str) -> str:
        return f"{self.location}/{name}"

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        is_on_disk = self.has_on_disk(name)
        if not is_on_disk and name not in self._file_names:
            raise InputError(f"{self.display_name(name)} does not exist")
        if is_on_disk or not is_weights_file(name):
            with self.fetch(name).open("rb") as file:
                yield file
            return
        path = f"{self._repository}/{name}"
        with (
            hub_access(self._repository),
            HfFileSystem().open(path, revision=self.commit, cache_type="none") as remote_file,
        ):
            yield remote_file

    def fetch(self, name: str) -> Path:
        if path := self._downloaded_path(name):
            return path
        if is_weights_file(name):  # The hub's own progress bar shows only on a terminal.
            log.info("Downloading %s ...", self.display_name(name))
        with hub_access(self._repository):
            return Path(hf_hub_download(self._repository, name, revision=self.commit))

    def has_on_disk(self, name: str) -> bool:
        return self._downloaded_path(name) is not None

    def fingerprint(self, names: Iterable[str]) -> str:
        # Offline, only the downloaded files are known. So the commit alone does not say which
        # files were used.
        return repr((self._commit, sorted(names)))

    def _downloaded_path(self, name: str) -> Path | None:
        path = try_to_load_from_cache(self._repository, name, revision=self.commit)
        return Path(path) if isinstance(path, str) else None


def open_folder(location: str, commit: str | None) -> Folder:
    if commit:
        return HubFolder(location.removeprefix(HUB_PREFIX), commit)
    return LocalFolder(Path(location))


def find_folders(location: str, revision: str | None) -> list[Folder]:
    """Returns one folder or, offline, one for each commit that may be meant, likeliest first."""
    if not location.startswith(HUB_PREFIX):
        return [LocalFolder(Path(location))]
    repository = location.removeprefix(HUB_PREFIX)
    commits = resolve_revision(repository, revision or "main")
    return [HubFolder(repository, commit) for commit in commits]
