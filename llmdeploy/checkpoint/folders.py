"""Where a model's files are: a folder on this machine, or a repository on the Hugging Face hub."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Protocol

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.progress import log
from llmdeploy.storage import cache_dir, replacing

HUB = "hf://"
_RECHECK_SECONDS = 24 * 3600
_WEIGHTS = (".gguf", ".safetensors")


class Folder(Protocol):
    location: str
    commit: str | None

    def names(self) -> list[str]: ...

    def describe(self, name: str) -> str: ...

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """For headers and small files: it downloads only what is read."""

    def fetch(self, name: str) -> Path:
        """The whole file on this machine."""

    def fingerprint(self, names: Iterable[str]) -> str:
        """Changes whenever one of these files does."""


class LocalFolder:
    commit: str | None = None

    def __init__(self, path: Path) -> None:
        self._path, self.location = path, str(path)

    def names(self) -> list[str]:
        return sorted(path.name for path in self._path.iterdir() if path.is_file())

    def describe(self, name: str) -> str:
        return str(self._path / name)

    def open(self, name: str) -> IO[bytes]:
        try:
            return self.fetch(name).open("rb")
        except OSError as error:
            raise InputError(f"cannot read {self.describe(name)}: {error.strerror}") from None

    def fetch(self, name: str) -> Path:
        return self._path / name

    def fingerprint(self, names: Iterable[str]) -> str:
        stats = {name: self.fetch(name).stat() for name in sorted(names)}
        return repr([(name, s.st_size, s.st_mtime_ns) for name, s in stats.items()])


class HubFolder:
    """A revision's commit and file list are remembered for a day, and for longer when offline."""

    def __init__(self, repository: str, revision: str) -> None:
        self._repository, self.location = repository, HUB + repository
        memo = self._memo(revision)
        fresh = memo.exists() and time.time() - memo.stat().st_mtime < _RECHECK_SECONDS
        if not fresh:
            try:
                self._remember(revision)
            except LlmdeployError:
                if not memo.exists():
                    raise
        commit, self._names = json.loads(memo.read_text())
        self.commit: str | None = commit

    def _memo(self, revision: str) -> Path:
        key = hashlib.sha256(f"{self._repository}@{revision}".encode()).hexdigest()
        return cache_dir("hub") / f"{key[:32]}.json"

    def _remember(self, revision: str) -> None:
        from huggingface_hub import HfApi

        with self._explained():
            info = HfApi().model_info(self._repository, revision=revision, timeout=10)
        listing = json.dumps([info.sha, sorted(file.rfilename for file in info.siblings or ())])
        for name in {revision, info.sha or revision}:
            with replacing(self._memo(name)) as partial:
                partial.write_text(listing)

    def names(self) -> list[str]:
        return self._names

    def describe(self, name: str) -> str:
        return f"{self.location}/{name}"

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        if name not in self._names:
            raise InputError(f"{self.describe(name)} does not exist")
        if self._cached(name) or not name.lower().endswith(_WEIGHTS):
            with self.fetch(name).open("rb") as file:
                yield file
            return
        from huggingface_hub import HfFileSystem

        path = f"{self._repository}/{name}"
        with (
            self._explained(),
            HfFileSystem().open(path, revision=self.commit, cache_type="none") as remote,
        ):
            yield remote

    def fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        if cached := self._cached(name):
            return cached
        if name.lower().endswith(_WEIGHTS):  # the hub's own bar shows only on a terminal
            log.info("Downloading %s ...", self.describe(name))
        with self._explained():
            return Path(hf_hub_download(self._repository, name, revision=self.commit))

    def _cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self._repository, name, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    def fingerprint(self, names: Iterable[str]) -> str:
        return str(self.commit)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except LlmdeployError:
            raise
        except Exception as error:  # the hub client lets its HTTP library's errors through
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, ValueError):
                raise InputError(
                    f"{self.location}: no such repository or revision, or it needs a token "
                    "(`hf auth login`, or HF_TOKEN)"
                ) from None
            raise LlmdeployError(f"cannot download from {self.location}: {error}") from None


def open_folder(location: str, revision: str | None) -> Folder:
    if location.startswith(HUB):
        return HubFolder(location.removeprefix(HUB), revision or "main")
    return LocalFolder(Path(location))
