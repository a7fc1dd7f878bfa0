"""The memory of each `apply` that is running without `--detach`, so that others plan around it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from llmdeploy.deploy.records import holder, state_folder
from llmdeploy.spec.values import Strict


class Claim(Strict):
    """It counts for as long as its process holds its file open."""

    name: str
    pid: int
    memory: dict[str, int]  # as in a Record


def live_claims() -> list[Claim]:
    claims = []
    for path in sorted(_folder().glob("*.json")):
        with suppress(OSError, ValueError):  # its process is just starting or ending
            if holder(int(path.stem), path):
                claims.append(Claim.model_validate_json(path.read_bytes()))
    return claims


@contextmanager
def claiming(name: str, memory: dict[str, int]) -> Iterator[None]:
    claim = Claim(name=name, pid=os.getpid(), memory=memory)
    path = _folder() / f"{claim.pid}.json"
    with ExitStack() as stack:
        with suppress(OSError):  # a container's home may be read-only, and has no neighbours
            _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            file = stack.enter_context(path.open("wb", buffering=0))
            stack.callback(path.unlink, missing_ok=True)
            file.write(claim.model_dump_json().encode())
        yield


def _folder() -> Path:
    return state_folder() / "foreground"
