"""Profiles in git: `git+URL@REV#path.toml`, fetched into the cache and read without a checkout.

Each repository has a folder in the cache. It holds the bare repository as `git/`, and beside that
a folder for each commit, with just those files that have been asked for.
"""

import hashlib
import os
import re
from pathlib import Path

from filelock import FileLock

from llmdeploy.credentials import redact_credentials
from llmdeploy.errors import InputError
from llmdeploy.spec.git_remote import GitRemote, run_git
from llmdeploy.storage import atomic_write, cache_dir

_ADDRESS = re.compile(
    # The atomic group keeps the @ after a login from being taken for the one before a revision.
    r"git\+(?P<url>(?>[\w+.-]+://[^/]*|[^/@:]+@[^/@:]+:|)[^@#]*)"
    r"(?:@(?P<revision>[^#]+))?#(?P<path>.+\.toml)",
    re.IGNORECASE,
)
_REMOTE_HEAD_REF = "refs/fetched"  # The cached repository keeps the remote's HEAD under this name.
_MIN_COMMIT_DIGITS = 7
_OUTSIDE_REPOSITORY = "a profile in git can only use files of its own repository"


class GitProfiles:
    """Fetches the files in git that one profile leads to, and records their commits."""

    def __init__(self, notices: list[str]) -> None:
        """Messages for the user are appended to `notices`."""
        self.commits: dict[str, str] = {}  # The keys are addresses, without their credentials.
        self._notices = notices
        self._commit_folders: set[Path] = set()

    def locate(self, address: str, folder: Path) -> Path:
        """Returns the cached file for a `git+` address that a file in `folder` names."""
        if self._commit_folder_around(folder):
            raise InputError(_OUTSIDE_REPOSITORY)
        match = _ADDRESS.fullmatch(address.strip())
        if not match or not match["url"]:
            raise InputError("a profile in git is written git+URL@REVISION#path/to/profile.toml")
        url = match["url"]
        if ":" not in url:  # It is a repository on this machine.
            url = os.path.normpath(folder / os.path.expanduser(url))
        remote = GitRemote.parse(url)
        revision = match["revision"] or "HEAD"
        cache_folder = cache_dir("profiles") / hashlib.sha256(remote.url.encode()).hexdigest()[:24]
        with FileLock(f"{cache_folder}.lock"):
            commit = self._fetch_commit(cache_folder, remote, revision)
        self.commits[f"git+{remote.url}@{revision}#{match['path']}"] = commit
        commit_folder = cache_folder.resolve() / commit
        self._commit_folders.add(commit_folder)
        return _extract_file(commit_folder, commit_folder / match["path"].lstrip("/"))

    def locate_in_same_commit(self, name: str, folder: Path) -> Path | None:
        """Returns the file that a profile from git extends, or None if `folder` is not from git."""
        commit_folder = self._commit_folder_around(folder)
        return _extract_file(commit_folder, folder / name) if commit_folder else None

    def _commit_folder_around(self, folder: Path) -> Path | None:
        for commit_folder in self._commit_folders:
            if folder.is_relative_to(commit_folder):
                return commit_folder
        return None

    def _fetch_commit(self, cache_folder: Path, remote: GitRemote, revision: str) -> str:
        """Returns the commit that `revision` means, or last meant if the remote is unreachable."""
        run_git(cache_folder, "init", "--bare")
        cached_commit = _resolve_revision(cache_folder, revision)
        if len(revision) >= _MIN_COMMIT_DIGITS and cached_commit.startswith(revision.lower()):
            return cached_commit  # The revision is itself a commit, which never changes.
        if revision == "HEAD":
            refspecs = [f"+HEAD:{_REMOTE_HEAD_REF}"]
        else:
            refspecs = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"]
        result = remote.fetch(cache_folder, refspecs)
        if result.returncode == 0:
            commit = _resolve_revision(cache_folder, revision)
            if not commit:
                raise InputError(f"{remote.url} has no branch, tag or commit '{revision}'")
            return commit
        if not cached_commit:
            reason = redact_credentials(result.stderr.decode(errors="replace").strip())
            raise InputError(f"cannot fetch {remote.url}: {reason:.300}")
        self._notices.append(
            f"{remote.url} cannot be reached, so {revision} is still {cached_commit:.12}."
        )
        return cached_commit


def _resolve_revision(cache_folder: Path, revision: str) -> str:
    """Returns the revision's commit in the cached repository, or "" if that lacks it."""
    ref = _REMOTE_HEAD_REF if revision == "HEAD" else revision
    arguments = ("rev-parse", "-q", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    return run_git(cache_folder, *arguments).stdout.decode().strip()


def _extract_file(commit_folder: Path, path: Path) -> Path:
    """Writes a commit's file to `path` in its folder, unless it is there, and returns the path."""
    path = Path(os.path.normpath(path))
    if not path.is_relative_to(commit_folder):
        raise InputError(_OUTSIDE_REPOSITORY)
    if not path.exists():
        commit = commit_folder.name
        name = path.relative_to(commit_folder).as_posix()
        blob = run_git(commit_folder.parent, "cat-file", "blob", f"{commit}:{name}")
        if blob.returncode:
            raise InputError(f"commit {commit:.12} has no file {name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(blob.stdout)
    return path
