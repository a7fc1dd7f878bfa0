"""Records the memory of each `apply` run without `--detach`, so that others plan around it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from llmdeploy.deploy.records import process_holding_file, state_folder
from llmdeploy.spec.values import StrictModel


class MemoryClaim(StrictModel):
    """A running process's memory. The claim counts for as long as the process has its file open."""

    name: str
    pid: int
    memory: dict[str, int]  # It has the bytes in each memory pool, as in a Record.


def live_claims() -> list[MemoryClaim]:
    claims = []
    for path in sorted(_claims_folder().glob("*.json")):
        # The file is missing or empty if its process is just starting or ending.
        with suppress(OSError, ValueError):
            if process_holding_file(int(path.stem), path):
                claims.append(MemoryClaim.model_validate_json(path.read_bytes()))
    return claims


@contextmanager
def claim_memory(name: str, memory: dict[str, int]) -> Iterator[None]:
    """Claims this much memory for this process, until the `with` block ends."""
    claim = MemoryClaim(name=name, pid=os.getpid(), memory=memory)
    path = _claims_folder() / f"{claim.pid}.json"
    with ExitStack() as stack:
        # A container's home may be read-only. It then has no other deployments to tell, either.
        with suppress(OSError):
            _claims_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            file = stack.enter_context(path.open("wb", buffering=0))
            stack.callback(path.unlink, missing_ok=True)
            file.write(claim.model_dump_json().encode())
        yield


def _claims_folder() -> Path:
    return state_folder() / "foreground"
