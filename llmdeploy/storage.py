"""Where llmdeploy keeps files, and writing them so that none is ever seen half done."""

from __future__ import annotations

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
    root = os.environ.get("LLMDEPLOY_CACHE") or platformdirs.user_cache_dir("llmdeploy")
    folder = Path(root).expanduser() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def builtin_dir(kind: str) -> Path:
    """`recipes` or `profiles`: inside the package in a wheel, beside it in a checkout."""
    installed = _PACKAGE / "builtin" / kind
    return installed if installed.is_dir() else _PACKAGE.parent / kind


@cache
def source_digest() -> str:
    """Of the code and the tile tables of both packages, for the keys of what they generate."""
    folders = (_PACKAGE, _PACKAGE.with_name("pallas_kernels"))
    files = (path for folder in folders for path in sorted(folder.rglob("*")))
    sources = (path.read_bytes() for path in files if path.suffix in (".py", ".toml"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path that becomes `path` if the block succeeds."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
