"""Asks the hub for a revision's commit and file names, and caches the answers for offline use."""

import hashlib
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

lazy from huggingface_hub import HfApi, constants

from llmdeploy.checkpoint.hub_cache import (
    downloaded_commits,
    downloaded_files,
    has_downloaded_weights,
)
from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.progress import log
from llmdeploy.spec.recipe import HUB_PREFIX
from llmdeploy.storage import atomic_write, cache_dir

_RECHECK_SECONDS = 24 * 3600  # For this long, a branch or a tag is assumed not to have moved.
_RETRY_SECONDS = 60
_REQUEST_TIMEOUT_SECONDS = 10
_COMMIT_HASH = re.compile("[0-9a-f]{40}")
# This has the time and the error of the last failure to reach each repository.
_last_failures: dict[str, tuple[float, LlmdeployError]] = {}


@dataclass(frozen=True)
class _Listing:
    commit: str
    file_names: list[str]
    age_seconds: float = 0.0


def resolve_revision(repository: str, revision: str) -> list[str]:
    """Returns the revision's commit or, offline, each downloaded commit that it may mean.

    The likeliest commit comes first.
    """
    if _COMMIT_HASH.fullmatch(revision):
        return [revision]
    cached = _cached_listing(repository, revision)
    # If the cached commit has no weights here, the hub is needed anyway. And should the hub be
    # unreachable, another commit may have them.
    if (
        cached
        and cached.age_seconds < _RECHECK_SECONDS
        and has_downloaded_weights(repository, cached.commit)
    ):
        return [cached.commit]
    try:
        return [_request_listing(repository, revision).commit]
    except LlmdeployError as failure:
        candidates = downloaded_commits(repository, revision)
        if cached:
            candidates.insert(0, cached.commit)
        usable = [
            commit
            for commit in dict.fromkeys(candidates)
            if has_downloaded_weights(repository, commit)
        ]
        if not usable:
            raise
        log.info("Using what is already downloaded (%s)", failure)
        return usable


def list_commit_files(repository: str, commit: str) -> list[str]:
    """Lists a commit's files or, offline and with no cached listing, the downloaded ones."""
    if cached := _cached_listing(repository, commit):
        return cached.file_names
    try:
        return _request_listing(repository, commit).file_names
    except LlmdeployError:
        if not has_downloaded_weights(repository, commit):
            raise
        return downloaded_files(repository, commit)


@contextmanager
def hub_access(repository: str) -> Iterator[None]:
    """Wraps each use of the hub's client, and turns its errors into ones that a user can act on."""
    # A huge HF_HUB_ETAG_TIMEOUT, meant as none, overflows the HTTP client's wait for a socket.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
    try:
        yield
    except LlmdeployError:
        raise
    except Exception as error:  # The client lets the errors of its HTTP library through.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, ValueError):
            raise InputError(
                f"{HUB_PREFIX}{repository}: no such repository or revision, or it needs a token "
                "(`hf auth login`, or HF_TOKEN)"
            ) from None
        raise LlmdeployError(f"cannot download from {HUB_PREFIX}{repository}: {error}") from None


def _cache_file(repository: str, revision: str) -> Path:
    digest = hashlib.sha256(f"{repository}@{revision}".encode()).hexdigest()
    return cache_dir("hub") / f"{digest[:32]}.json"


def _cached_listing(repository: str, revision: str) -> _Listing | None:
    path = _cache_file(repository, revision)
    if not path.exists():
        return None
    commit, file_names = json.loads(path.read_text())
    return _Listing(commit, file_names, age_seconds=time.time() - path.stat().st_mtime)


def _request_listing(repository: str, revision: str) -> _Listing:
    # One command opens a folder many times, and must not wait for a timeout at each.
    if repository in _last_failures:
        failure_time, failure = _last_failures[repository]
        if time.monotonic() - failure_time < _RETRY_SECONDS:
            raise failure
    try:
        with hub_access(repository):
            info = HfApi().model_info(
                repository, revision=revision, timeout=_REQUEST_TIMEOUT_SECONDS
            )
    except LlmdeployError as error:
        if not isinstance(error, InputError):
            _last_failures[repository] = (time.monotonic(), error)
        raise
    file_names = sorted(file.rfilename for file in info.siblings or ())
    commit = info.sha or revision
    for name in {revision, commit}:
        with atomic_write(_cache_file(repository, name)) as temporary_path:
            temporary_path.write_text(json.dumps([commit, file_names]))
    return _Listing(commit, file_names)
