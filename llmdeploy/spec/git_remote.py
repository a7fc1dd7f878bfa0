"""Runs git on a bare repository in the cache, with no credential among git's arguments."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from llmdeploy.errors import InputError

_TIMEOUT_SECONDS = 60
_URL = re.compile(
    r"(?P<scheme>[\w+.-]+)://(?:(?P<login>[^/]*)@)?(?P<host>[^/]*)(?P<path>.*)", re.DOTALL
)
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(:\d+)?")
# This git credential helper answers from two environment variables. printf is built into the
# shell, so its arguments appear in no process list.
_CREDENTIAL_HELPER = (
    "!f() { cat >/dev/null; "
    r"""printf 'username=%s\npassword=%s\n' "$LLMDEPLOY_GIT_USER" "$LLMDEPLOY_GIT_PASSWORD"; }; f"""
)
GitResult = subprocess.CompletedProcess[bytes]


@dataclass(frozen=True)
class GitRemote:
    """A repository's address, kept apart from the login that was written into it."""

    url: str  # It has no credentials, so it may be shown and stored.
    site: str = ""  # The credentials are sent only to this scheme and host.
    user: str = field(default="", repr=False)  # It is secret too, since it may be a token.
    password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str) -> GitRemote:
        match = _URL.fullmatch(url)
        if not match:
            return cls(url)  # It is a local path, or ssh's user@host:path.
        scheme = match["scheme"].lower()
        host, path = match["host"], match["path"]
        if not _HOST_AND_PORT.fullmatch(host) or "?" in path:
            raise InputError("this git address is not valid; in a password, write / as %2F")
        user, colon, password = (match["login"] or "").partition(":")
        if "ssh" in scheme:  # ssh needs the user's name in the URL, and takes no password.
            return cls(f"{scheme}://{user}@{host}{path}" if user else f"{scheme}://{host}{path}")
        site = f"{scheme}://{host}"
        return cls(
            url=site + path,
            site=site,
            user=unquote(user),
            password=unquote(password) if colon else None,
        )

    def fetch(self, cache_folder: Path, refspecs: Sequence[str]) -> GitResult:
        arguments = ("fetch", "-q", "--prune", "--", self.url, *refspecs)
        if not self.user and self.password is None:
            return run_git(cache_folder, *arguments)
        helpers = [
            # The empty value turns off the user's own helpers, which would store the token.
            ("credential.helper", ""),
            (f"credential.{self.site}.helper", _CREDENTIAL_HELPER),
        ]
        login = {"LLMDEPLOY_GIT_USER": self.user, "LLMDEPLOY_GIT_PASSWORD": self.password or ""}
        result = run_git(cache_folder, *arguments, environment=_config_variables(helpers) | login)
        if result.returncode and self.password is None:
            # The login did not work as a token. It may be a user name whose password the user's
            # own helpers know.
            username = [(f"credential.{self.site}.username", self.user)]
            return run_git(cache_folder, *arguments, environment=_config_variables(username))
        return result


def _config_variables(settings: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Returns environment variables that add settings to git's configuration.

    They are numbered after any settings that the user has made in the same way.
    """
    first_index = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    variables = {"GIT_CONFIG_COUNT": str(first_index + len(settings))}
    for index, (key, value) in enumerate(settings, start=first_index):
        variables[f"GIT_CONFIG_KEY_{index}"] = key
        variables[f"GIT_CONFIG_VALUE_{index}"] = value
    return variables


def run_git(
    cache_folder: Path, *arguments: str, environment: Mapping[str, str] | None = None
) -> GitResult:
    """Runs git on the repository `cache_folder`/git. A timeout is returned as a failed run."""
    cache_folder.mkdir(exist_ok=True)
    # git's ext:: protocol would let an address run any command.
    command = ["git", "--git-dir", str(cache_folder / "git"), "-c", "protocol.ext.allow=never"]
    command += arguments
    try:
        return subprocess.run(
            command,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            env={**os.environ, **(environment or {}), "GIT_TERMINAL_PROMPT": "0"},
            timeout=_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise InputError("a profile in git needs the git program, which is not on PATH") from None
    except subprocess.TimeoutExpired:
        message = f"no answer in {_TIMEOUT_SECONDS} s".encode()
        return subprocess.CompletedProcess(command, returncode=1, stdout=b"", stderr=message)
