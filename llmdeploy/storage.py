"""Where llmdeploy keeps its files, and how it writes them atomically."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).parent


def cache_dir(kind: str) -> Path:
    """Returns the cache's subfolder of this name, and creates it if it is missing."""
    root = os.environ.get("LLMDEPLOY_CACHE") or platformdirs.user_cache_dir("llmdeploy")
    folder = Path(root).expanduser() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def builtin_dir(kind: str) -> Path:
    """Returns the folder of the built-in "recipes" or "profiles".

    A wheel has them inside the package, and a checkout has them beside it.
    """
    installed = _PACKAGE / "builtin" / kind
    return installed if installed.is_dir() else _PACKAGE.parent / kind


@cache
def source_digest() -> str:
    """Returns a hash of the code and the tile tables of llmdeploy and pallas_kernels.

    It is part of the cache key of generated code, so that any edit makes that code stale.
    """
    digest = hashlib.sha256()
    for package in (_PACKAGE, _PACKAGE.with_name("pallas_kernels")):
        for path in sorted(package.rglob("*")):
            if path.suffix in (".py", ".toml"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Writes a file atomically, so that no reader ever sees half of it.

    It yields a temporary path, which is renamed to `path` if the `with` block succeeds.
    """
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
