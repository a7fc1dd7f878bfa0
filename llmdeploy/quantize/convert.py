"""Gives the GGUF file that a plan runs. If it has to be made, it is kept in the cache."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from llmdeploy.checkpoint.folders import Folder, LocalFolder
from llmdeploy.checkpoint.gguf_header import read_gguf
from llmdeploy.checkpoint.header import Header
from llmdeploy.checkpoint.source import Source
from llmdeploy.errors import InputError
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.quantize.gguf_writer import write_gguf
from llmdeploy.storage import atomic_write, cache_dir

GgufToLoad = tuple[Folder, Header] | None  # None for random weights.
_CONVERTER_VERSION = 1  # Raise this whenever the same inputs should give another file.


def prepare_gguf(model_plan: ModelPlan) -> GgufToLoad:
    """Returns the GGUF file to load, and first converts or quantizes if the plan says so."""
    source = model_plan.source
    if model_plan.weights == "random":
        if not source.file:
            raise InputError("model.weights: random needs a GGUF source, for its tokenizer")
        return None
    header = source.header()
    if not source.convert:
        return source.folder(), header
    types = {name: tensor.type for name, tensor in model_plan.model_tensors.items()}
    if types.keys() != header.tensors.keys():
        raise InputError(f"{header.name} has changed since it was planned")
    path = _convert_once(source, header, types, num_threads=model_plan.kernels.threads)
    cache_folder = LocalFolder(path.parent)
    return cache_folder, read_gguf(cache_folder, path.name)


def _convert_once(
    source: Source, header: Header, types: Mapping[str, str], num_threads: int
) -> Path:
    """Returns the converted file in the cache, and writes it if it is not there yet."""
    folder = source.folder()
    fingerprint = folder.fingerprint(header.files)
    cache_key = repr((_CONVERTER_VERSION, source, fingerprint, sorted(types.items())))
    digest = hashlib.sha256(cache_key.encode()).hexdigest()[:16]
    stem = Path(source.file).stem if source.file else Path(source.location).name
    path = cache_dir("models") / f"{stem}-{source.mix or 'converted'}-{digest}.gguf"
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            return path
        # A conversion that was killed may have left its temporary file.
        for abandoned in path.parent.glob(f"*{digest}*.partial"):
            abandoned.unlink()
        for name in header.files:
            folder.fetch(name)
        with atomic_write(path) as temporary_path:
            write_gguf(temporary_path, source, header, types=types, num_threads=num_threads)
            if folder.fingerprint(header.files) != fingerprint:
                raise InputError(f"{header.name} changed while it was being converted")
    return path
