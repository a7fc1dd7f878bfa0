"""Runs git on a bare repository in the cache, with no credential among its arguments."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from llmdeploy.errors import InputError

_FETCH_SECONDS = 60
_URL = re.compile(
    r"(?P<scheme>[\w+.-]+)://(?:(?P<login>[^/]*)@)?(?P<host>[^/]*)(?P<path>.*)", re.DOTALL
)
# printf is built into the shell, so its arguments appear in no process list.
_HELPER = (
    "!f() { cat >/dev/null; "
    r"""printf 'username=%s\npassword=%s\n' "$LLMDEPLOY_GIT_USER" "$LLMDEPLOY_GIT_PASSWORD"; }; f"""
)
Finished = subprocess.CompletedProcess[bytes]


@dataclass(frozen=True)
class Remote:
    url: str  # without its credentials, so it may be shown and stored
    site: str = ""  # the scheme and host that the credentials are for
    user: str = field(default="", repr=False)  # which may be a token itself
    password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str) -> Remote:
        if not (match := _URL.fullmatch(url)):
            return cls(url)  # a path, or ssh's user@host:path
        scheme, host, path = match["scheme"].lower(), match["host"], match["path"]
        if not re.fullmatch(r"(\[.*\]|[^:]*)(:\d+)?", host) or "?" in path:
            raise InputError("this git address is not valid; in a password, write / as %2F")
        user, colon, password = (match["login"] or "").partition(":")
        if "ssh" in scheme:  # it needs the user's name, and takes no password
            return cls(f"{scheme}://{user}@{host}{path}" if user else f"{scheme}://{host}{path}")
        site = f"{scheme}://{host}"
        return cls(site + path, site, unquote(user), unquote(password) if colon else None)

    def fetch(self, home: Path, refspecs: Sequence[str]) -> Finished:
        command = ("fetch", "-q", "--prune", "--", self.url, *refspecs)
        if not self.user and self.password is None:
            return git(home, *command)
        # The empty value turns off the user's own helpers, which would store the token.
        helper = [("credential.helper", ""), (f"credential.{self.site}.helper", _HELPER)]
        login = {"LLMDEPLOY_GIT_USER": self.user, "LLMDEPLOY_GIT_PASSWORD": self.password or ""}
        fetched = git(home, *command, environment=_configured(helper) | login)
        if fetched.returncode and self.password is None:
            # Not a token, then, but a name whose password those helpers know.
            username = [(f"credential.{self.site}.username", self.user)]
            return git(home, *command, environment=_configured(username))
        return fetched


def _configured(settings: Sequence[tuple[str, str]]) -> dict[str, str]:
    """The variables that add these settings to git's, after any that the user has set so."""
    first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    variables = {"GIT_CONFIG_COUNT": str(first + len(settings))}
    for i, (key, value) in enumerate(settings, first):
        variables[f"GIT_CONFIG_KEY_{i}"] = key
        variables[f"GIT_CONFIG_VALUE_{i}"] = value
    return variables


def git(home: Path, *arguments: str, environment: Mapping[str, str] | None = None) -> Finished:
    home.mkdir(exist_ok=True)
    command = ["git", "--git-dir", str(home / "git"), "-c", "protocol.ext.allow=never", *arguments]
    try:
        return subprocess.run(
            command,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            env={**os.environ, **(environment or {}), "GIT_TERMINAL_PROMPT": "0"},
            timeout=_FETCH_SECONDS,
        )
    except FileNotFoundError:
        raise InputError("a profile in git needs the git program, which is not on PATH") from None
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, b"", b"no answer in %d s" % _FETCH_SECONDS)
