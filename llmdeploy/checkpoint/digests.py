"""Hashes a local file's whole content, and caches the hash so that the file is read only once."""

import errno
import hashlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path

from llmdeploy.errors import InputError
from llmdeploy.progress import progress_stage
from llmdeploy.storage import atomic_write, cache_dir

# A digest is the SHA-256 of the SHA-256 of each 8 MiB chunk, so that threads can share the work.
DIGEST_PREFIX = "sha256-8m:"
_CHUNK_BYTES = 8 << 20
_NUM_THREADS = 8
_MIN_BYTES_FOR_PROGRESS = 1 << 30  # A smaller file is read too quickly to be worth a progress bar.
# A file system's timestamps advance in ticks of at most these lengths.
_COARSE_TICK_SECONDS = 2.0
_FINE_TICK_SECONDS = 0.02


def content_digest(path: Path) -> str:
    """Returns the file's digest, and reads the file only if the cache has no valid one."""
    try:
        return cached_digest(path) or _hash_and_cache(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def cached_digest(path: Path) -> str | None:
    """Returns the cached digest, or None if the file has not been hashed since its last write."""
    cache_file = _cache_file(path)
    if not cache_file.exists():
        return None
    signature, _, digest = cache_file.read_text().partition("\n")
    return digest if signature == _stat_signature(path.stat()) else None


def _cache_file(path: Path) -> Path:
    return cache_dir("digests") / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def _stat_signature(stat: os.stat_result) -> str:
    """Returns text that changes with every write. A program can restore mtime, but not ctime."""
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _hash_and_cache(path: Path) -> str:
    stat = path.stat()
    _wait_for_next_timestamp(stat)
    digest = _hash_file(path)
    signature = _stat_signature(stat)
    if _stat_signature(path.stat()) != signature:
        raise InputError(f"{path} changed while it was being read")
    with atomic_write(_cache_file(path)) as temporary_path:
        temporary_path.write_text(f"{signature}\n{digest}")
    return digest


def _wait_for_next_timestamp(stat: os.stat_result) -> None:
    """Waits out the clock tick of the last write. Another write in it would keep the signature."""
    has_whole_seconds = stat.st_ctime_ns % 10**9 == 0
    tick_seconds = _COARSE_TICK_SECONDS if has_whole_seconds else _FINE_TICK_SECONDS
    if abs(time.time() - stat.st_ctime) < tick_seconds:
        time.sleep(tick_seconds)


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file, ThreadPoolExecutor(_NUM_THREADS) as pool:
        file_size = os.fstat(file.fileno()).st_size
        offsets = range(0, file_size, _CHUNK_BYTES)
        progress: AbstractContextManager[Callable[[float], None]]
        if file_size >= _MIN_BYTES_FOR_PROGRESS:
            progress = progress_stage(f"Hashing {path.name}", total=len(offsets))
        else:
            progress = nullcontext(lambda amount: None)
        with progress as advance:
            for chunk_digest in pool.map(partial(_hash_chunk, file.fileno(), file_size), offsets):
                digest.update(chunk_digest)
                advance(1)
    return DIGEST_PREFIX + digest.hexdigest()


def _hash_chunk(descriptor: int, file_size: int, offset: int) -> bytes:
    length = min(_CHUNK_BYTES, file_size - offset)
    # The models of the benchmarks are sparse files: a header, and hundreds of GB of holes.
    if _is_hole(descriptor, offset, length):
        return _hash_of_zeros(length)
    return hashlib.sha256(os.pread(descriptor, length, offset)).digest()


def _is_hole(descriptor: int, offset: int, length: int) -> bool:
    try:
        return os.lseek(descriptor, offset, os.SEEK_DATA) >= offset + length
    except OSError as error:
        return error.errno == errno.ENXIO  # It means that no data follows the offset.


@cache
def _hash_of_zeros(length: int) -> bytes:
    return hashlib.sha256(bytes(length)).digest()
