"""Finds the files that a recipe's `model.source` means, and the type that each tensor will have."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from gguf import LlamaFileType

from llmdeploy.checkpoint.file_names import (
    DEFAULT_QUANTIZATION,
    files_named,
    is_named,
    model_files,
    quantization_of,
)
from llmdeploy.checkpoint.folders import HUB, Folder, find_folders, open_folder
from llmdeploy.checkpoint.gguf_header import read_gguf
from llmdeploy.checkpoint.header import Header
from llmdeploy.checkpoint.mixes import FALLBACKS, FLOATS, MIXES, fitting, mix_types
from llmdeploy.checkpoint.safetensors_header import read_safetensors
from llmdeploy.checkpoint.tensor_names import is_quantizable
from llmdeploy.errors import InputError, RecipeError, suggest
from llmdeploy.spec.recipe import Quantization, Recipe
from pallas_kernels.format_limits import unmet_need
from pallas_kernels.formats import FORMATS

_WEIGHTS = ("quantization", "weights")


@dataclass(frozen=True)
class Source:
    location: str  # a folder, or hf://owner/repository
    commit: str | None
    file: str | None  # a GGUF file in it; None for safetensors
    convert: bool = False  # whether a GGUF file has to be made first
    mix: str | None = None  # the name of its quantization

    def folder(self) -> Folder:
        return open_folder(self.location, self.commit)

    def header(self) -> Header:
        folder = self.folder()
        return read_gguf(folder, self.file) if self.file else read_safetensors(folder)


def inspect(recipe: Recipe) -> tuple[Source, Header]:
    """The source, and the header that the model will have once it is quantized."""
    source = locate(recipe.model.source, recipe.model.revision, recipe.quantization.weights)
    stored = source.header()
    wanted, file = recipe.quantization, source.file
    named_so = file and wanted.weights and is_named(file, wanted.weights)
    as_stored = named_so or wanted.weights == _file_type(stored)
    mix = None if as_stored else wanted.weights
    types = _types(stored, wanted, mix)
    if file is None:  # llama.cpp wants vectors in F32
        types |= {
            n: "F32" for n, info in stored.tensors.items() if not is_quantizable(n, info.shape)
        }
    tensors = {name: replace(info, type=types[name]) for name, info in stored.tensors.items()}
    convert = not file or tensors != stored.tensors
    return replace(source, convert=convert, mix=mix), replace(stored, tensors=tensors)


def locate(named: str, revision: str | None, weights: str | None) -> Source:
    file = None
    if named.startswith(HUB):
        parts = named.removeprefix(HUB).strip("/").split("/", 2)
        if len(parts) < 2:
            raise RecipeError(
                ("model", "source"), f"{named} should look like hf://owner/repository"
            )
        location, file = HUB + "/".join(parts[:2]), "".join(parts[2:]) or None
    elif (path := Path(named)).is_dir():
        location = named
    else:
        location, file = str(path.parent), path.name
    folders = find_folders(location, revision)
    if len(folders) > 1:  # offline, and the commits may each hold other files
        folders.sort(key=lambda folder: not _holds(folder, file, weights))
    return Source(location, folders[0].commit, _choose_file(folders[0], file, weights))


def _holds(folder: Folder, file: str | None, weights: str | None) -> bool:
    with suppress(InputError):
        if (chosen := _choose_file(folder, file, weights)) is None:
            return any(map(folder.has_on_disk, _safetensors_in(folder)))
        is_wanted = file is not None or weights is None or is_named(chosen, weights)
        return is_wanted and folder.has_on_disk(chosen)
    return False


def _choose_file(folder: Folder, file: str | None, weights: str | None) -> str | None:
    """None for safetensors."""
    if file and file.endswith(".safetensors"):
        if not re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", file):
            raise InputError(
                f"{folder.describe(file)}: a checkpoint is read as model.safetensors or its "
                "shards, at the top of a folder or a repository"
            )
        return None
    if file:
        return file
    safetensors = _safetensors_in(folder)
    models = model_files(folder.names())
    # A GGUF repository may also hold an adapter or a projector in safetensors.
    if any(name.startswith("model") for name in safetensors) or safetensors and not models:
        return None
    return _pick_gguf(folder, models, weights)


def _safetensors_in(folder: Folder) -> list[str]:
    return [name for name in folder.names() if name.endswith(".safetensors") and "/" not in name]


def _pick_gguf(folder: Folder, models: list[str], wanted: str | None) -> str:
    if not models:
        raise InputError(f"{folder.location} holds no model in GGUF or safetensors files")
    if not folder.commit and any("/" not in name for name in models):
        # Beside a model, a local subfolder that is not named for a quantization is another model.
        models = [m for m in models if "/" not in m or quantization_of(m.partition("/")[0])]
    matching = files_named(models, wanted or DEFAULT_QUANTIZATION)
    if len(matching) == 1 or len(models) == 1:
        return (matching or models)[0]
    raise RecipeError(
        _WEIGHTS,
        f"choose one of the models in {folder.location} with this key, or add its name to "
        f"model.source: {', '.join(matching or models)}",
    )


def _types(stored: Header, wanted: Quantization, mix: str | None) -> dict[str, str]:
    matrices = {
        name: info.shape
        for name, info in stored.tensors.items()
        if is_quantizable(name, info.shape)
    }
    if mix and mix not in MIXES:
        raise RecipeError(_WEIGHTS, f"{mix} is neither stored nor made here; {suggest(mix, MIXES)}")
    asked = mix_types(mix, matrices) if mix and matrices else {}
    for i, override in reversed(list(enumerate(wanted.overrides))):
        key = ("quantization", "overrides", i)
        if not (caught := [name for name in matrices if fnmatchcase(name, override.match)]):
            raise RecipeError((*key, "match"), f"'{override.match}' matches no matrix")
        if override.type not in FALLBACKS:
            problem = f"{override.type} is not made here; expected one of: {', '.join(FALLBACKS)}"
            raise RecipeError((*key, "type"), problem)
        if need := unmet_need(FORMATS[override.type], "quantizer"):
            problem = f"{override.type} is not made here: the quantizer needs {need}"
            raise RecipeError((*key, "type"), problem)
        asked |= dict.fromkeys(caught, override.type)
    types = {name: info.type for name, info in stored.tensors.items()}
    for name, kind in asked.items():
        kind = fitting(kind, matrices[name][-1])
        if types[name] not in (kind, *FLOATS) and not wanted.requantize:
            raise RecipeError(
                _WEIGHTS if mix else ("quantization", "overrides"),
                f"{stored.name} is already quantized ({_file_type(stored) or types[name]}), and "
                "quantizing it again loses accuracy. Start from a 16-bit model, or set "
                "quantization.requantize: true",
            )
        types[name] = kind
    return types


def _file_type(header: Header) -> str | None:
    names = {kind.value: kind.name.split("_", 1)[-1] for kind in LlamaFileType}
    number = header.metadata.get("general.file_type")
    return names.get(number) if type(number) is int else None
