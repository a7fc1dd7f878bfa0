"""Identifies a local file by its whole content, and reads it only once for that."""

from __future__ import annotations

import errno
import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

from llmdeploy.errors import InputError
from llmdeploy.progress import stage
from llmdeploy.storage import cache_dir, replacing

DIGEST_PREFIX = "sha256-8m:"  # the SHA-256 of the SHA-256 of each 8 MiB, so threads can share it
_CHUNK_BYTES = 8 << 20
_THREADS = 8
_SILENT_BYTES = 1 << 30  # a smaller file is read too quickly to be worth a progress bar


def content_digest(path: Path) -> str:
    try:
        return remembered_digest(path) or _read_and_remember(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def remembered_digest(path: Path) -> str | None:
    """None if the file has not been read since it was last written."""
    memo = _memo(path)
    if not memo.exists():
        return None
    stamp, _, digest = memo.read_text().partition("\n")
    return digest if stamp == _stamp(path.stat()) else None


def _memo(path: Path) -> Path:
    return cache_dir("digests") / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def _stamp(stat: os.stat_result) -> str:
    """A program can restore a file's mtime, but every write moves its ctime."""
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _read_and_remember(path: Path) -> str:
    before = path.stat()
    _wait_for_next_timestamp(before)
    digest = _read(path)
    if _stamp(path.stat()) != _stamp(before):
        raise InputError(f"{path} changed while it was being read")
    with replacing(_memo(path)) as unfinished:
        unfinished.write_text(f"{_stamp(before)}\n{digest}")
    return digest


def _wait_for_next_timestamp(stat: os.stat_result) -> None:
    """A second write within the same tick of the file system's clock would keep the stamp."""
    has_whole_seconds = stat.st_ctime_ns % 10**9 == 0
    tick = 2.0 if has_whole_seconds else 0.02
    if abs(time.time() - stat.st_ctime) < tick:
        time.sleep(tick)


def _read(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file, ThreadPoolExecutor(_THREADS) as pool:
        size = os.fstat(file.fileno()).st_size
        starts = range(0, size, _CHUNK_BYTES)
        progress = (
            stage(f"Hashing {path.name}", len(starts))
            if size >= _SILENT_BYTES
            else nullcontext(lambda amount: None)
        )
        with progress as advance:
            for chunk_digest in pool.map(partial(_hash_chunk, file.fileno(), size), starts):
                digest.update(chunk_digest)
                advance(1)
    return DIGEST_PREFIX + digest.hexdigest()


def _hash_chunk(descriptor: int, size: int, start: int) -> bytes:
    length = min(_CHUNK_BYTES, size - start)
    if _is_hole(descriptor, start, length):
        return _hash_of_zeros(length)
    return hashlib.sha256(os.pread(descriptor, length, start)).digest()


def _is_hole(descriptor: int, start: int, length: int) -> bool:
    """Headers for benchmarks lie over hundreds of GB of holes, which need no reading."""
    try:
        return os.lseek(descriptor, start, os.SEEK_DATA) >= start + length
    except OSError as error:
        return error.errno == errno.ENXIO  # no data from here to the end


@cache
def _hash_of_zeros(length: int) -> bytes:
    return hashlib.sha256(bytes(length)).digest()
