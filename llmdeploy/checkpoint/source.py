"""Turns a recipe's `model.source` into the files to read, and the header of the model to run."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from llmdeploy.checkpoint.conversion.checkpoint import read_checkpoint
from llmdeploy.checkpoint.file_choice import choose_file, has_choice_on_disk
from llmdeploy.checkpoint.folders import Folder, find_folders, open_folder
from llmdeploy.checkpoint.gguf_header import read_gguf
from llmdeploy.checkpoint.header import Header
from llmdeploy.checkpoint.tensor_types import choose_tensor_types, mix_to_apply
from llmdeploy.errors import RecipeError
from llmdeploy.spec.recipe import HUB_PREFIX, Recipe


@dataclass(frozen=True)
class Source:
    """A model's files, pinned to a commit if they are on the hub.

    Its `repr` is part of the cache key of quantized copies. Renaming the class, or renaming, adding
    or reordering a field, would make every user quantize again.
    """

    location: str  # This is a folder, or hf://owner/repository.
    commit: str | None
    file: str | None  # This is a GGUF file in the folder. It is None for safetensors.
    convert: bool = False  # It is true if a new GGUF file has to be made before loading.
    mix: str | None = None  # That new file gets this quantization, such as Q4_K_M.

    def folder(self) -> Folder:
        return open_folder(self.location, self.commit)

    def header(self) -> Header:
        """Reads the header of the files as they are stored, before any conversion."""
        return _read_hub_header(self) if self.commit else _read_header(self)


def _read_header(source: Source) -> Header:
    folder = source.folder()
    return read_gguf(folder, source.file) if source.file else read_checkpoint(folder).header


# A commit never changes, and planning beside other deployments asks for its header again.
_read_hub_header = lru_cache(maxsize=2)(_read_header)


def inspect_source(recipe: Recipe) -> tuple[Source, Header]:
    """Returns the recipe's source, and the header with the types that quantizing will give."""
    quantization = recipe.quantization
    source = locate_source(recipe.model.source, recipe.model.revision, quantization.weights)
    stored = source.header()
    is_safetensors = source.file is None
    weights = quantization.weights
    if is_safetensors and not weights and _is_float32_encoder(stored):
        weights = "F16"  # It is faster, and llama.cpp's converter makes the same.
    mix = mix_to_apply(stored, source.file, weights)
    types = choose_tensor_types(stored, quantization, mix=mix, is_safetensors=is_safetensors)
    tensors = {name: replace(info, type=types[name]) for name, info in stored.tensors.items()}
    convert = is_safetensors or tensors != stored.tensors
    return replace(source, convert=convert, mix=mix), replace(stored, tensors=tensors)


def _is_float32_encoder(header: Header) -> bool:
    """Gemma's is left alone, since its makers warn against float16."""
    is_bert = header.architecture in ("bert", "nomic-bert")
    return is_bert and all(info.type == "F32" for info in header.tensors.values())


def locate_source(address: str, revision: str | None, weights: str | None) -> Source:
    """Finds the model at a path or an hf:// address. `weights` picks among several GGUF files."""
    location, file = split_address(address)
    folders = find_folders(location, revision)
    if len(folders) > 1:
        # The hub is unreachable, and each downloaded commit may hold other files.
        usable = [folder for folder in folders if has_choice_on_disk(folder, file, weights)]
        folders = usable or folders
    folder = folders[0]
    return Source(location, folder.commit, choose_file(folder, file, weights))


def split_address(address: str) -> tuple[str, str | None]:
    """Returns the folder or repository, and the file in it if the address names one."""
    if address.startswith(HUB_PREFIX):
        parts = address.removeprefix(HUB_PREFIX).strip("/").split("/", maxsplit=2)
        if len(parts) < 2:
            raise RecipeError(
                ("model", "source"), f"{address} should look like hf://owner/repository"
            )
        file = parts[2] if len(parts) == 3 else None
        return f"{HUB_PREFIX}{parts[0]}/{parts[1]}", file
    path = Path(address)
    if path.is_dir():
        return address, None
    return str(path.parent), path.name
