"""Profiles in git: `git+URL@REV#path.toml`, fetched into the cache and read without a checkout."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from llmdeploy.credentials import redacted
from llmdeploy.errors import InputError
from llmdeploy.spec.git_remote import Remote, git
from llmdeploy.storage import cache_dir, replacing

_ADDRESS = re.compile(
    # The atomic group keeps the @ after a login from being taken for the one before a revision.
    r"git\+(?P<url>(?>[\w+.-]+://[^/]*|[^/@:]+@[^/@:]+:|)[^@#]*)"
    r"(?:@(?P<revision>[^#]+))?#(?P<path>.+\.toml)",
    re.IGNORECASE,
)


@dataclass
class SharedProfiles:
    commits: dict[str, str] = field(default_factory=dict)  # by address, without any password
    notices: list[str] = field(default_factory=list)
    _roots: set[Path] = field(default_factory=set)  # each is a commit's folder in a repository's

    def locate(self, address: str, folder: Path) -> Path:
        if self._root_of(folder):
            raise InputError("a profile in git can only use files of its own repository")
        if not (match := _ADDRESS.fullmatch(address.strip())) or not match["url"]:
            raise InputError("a profile in git is written git+URL@REVISION#path/to/profile.toml")
        url, revision = match["url"], match["revision"] or "HEAD"
        url = url if ":" in url else os.path.normpath(folder / os.path.expanduser(url))
        remote = Remote.parse(url)
        home = cache_dir("profiles") / hashlib.sha256(remote.url.encode()).hexdigest()[:24]
        with FileLock(f"{home}.lock"):
            commit = self._commit(home, remote, revision)
        self.commits[f"git+{remote.url}@{revision}#{match['path']}"] = commit
        self._roots.add(root := home.resolve() / commit)
        return _extracted(root, root / match["path"].lstrip("/"))

    def beside(self, folder: Path, name: str) -> Path | None:
        """The file that a shared profile extends, which must be in the same commit."""
        root = self._root_of(folder)
        return _extracted(root, folder / name) if root else None

    def _root_of(self, folder: Path) -> Path | None:
        return next((root for root in self._roots if folder.is_relative_to(root)), None)

    def _commit(self, home: Path, remote: Remote, revision: str) -> str:
        def known() -> str:
            name = "refs/fetched" if revision == "HEAD" else revision
            found = git(
                home, "rev-parse", "-q", "--verify", "--end-of-options", f"{name}^{{commit}}"
            )
            return found.stdout.decode().strip()

        git(home, "init", "--bare")
        if (commit := known()) and len(revision) >= 7 and commit.startswith(revision.lower()):
            return commit  # a commit never changes
        refs = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"]
        fetched = remote.fetch(home, ["+HEAD:refs/fetched"] if revision == "HEAD" else refs)
        shown = remote.url
        if not fetched.returncode:
            if not (commit := known()):
                raise InputError(f"{shown} has no branch, tag or commit '{revision}'")
        elif commit:
            self.notices.append(f"{shown} cannot be reached, so {revision} is still {commit:.12}.")
        else:
            reason = redacted(fetched.stderr.decode(errors="replace").strip())
            raise InputError(f"cannot fetch {shown}: {reason:.300}")
        return commit


def _extracted(root: Path, path: Path) -> Path:
    if not (path := Path(os.path.normpath(path))).is_relative_to(root):
        raise InputError("a profile in git can only use files of its own repository")
    if not path.exists():
        name = path.relative_to(root).as_posix()
        if (blob := git(root.parent, "cat-file", "blob", f"{root.name}:{name}")).returncode:
            raise InputError(f"commit {root.name:.12} has no file {name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(blob.stdout)
    return path
