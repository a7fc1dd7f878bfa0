"""Finds the files that a recipe's `model.source` means, and the type that each tensor will have."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from gguf import LlamaFileType

from llmdeploy.checkpoint.folders import HUB, Folder, open_folder
from llmdeploy.checkpoint.gguf_header import SHARD, read_gguf
from llmdeploy.checkpoint.header import Header, block_size
from llmdeploy.checkpoint.safetensors_header import read_safetensors
from llmdeploy.errors import InputError
from llmdeploy.models.description import EMBEDDING, HEAD, is_matrix
from llmdeploy.spec.recipe import Quantization, Recipe

FLOATS = ("F32", "F16", "BF16")
MADE_HERE = ("Q8_0", "Q4_0", *FLOATS)


@dataclass(frozen=True)
class Source:
    location: str  # a folder, or hf://owner/repository
    commit: str | None
    file: str | None  # a GGUF file in it; None for safetensors
    convert: bool = False  # whether a GGUF file has to be made first

    def folder(self) -> Folder:
        return open_folder(self.location, self.commit)

    def header(self) -> Header:
        folder = self.folder()
        return read_gguf(folder, self.file) if self.file else read_safetensors(folder)


def inspect(recipe: Recipe) -> tuple[Source, Header]:
    """The source, and the header that the model will have once it is quantized."""
    source = _locate(recipe)
    stored = source.header()
    types = _types(stored, recipe.quantization, source.file)
    changed = any(types[name] != info.type for name, info in stored.tensors.items())
    tensors = {name: replace(info, type=types[name]) for name, info in stored.tensors.items()}
    return replace(source, convert=changed or not source.file), replace(stored, tensors=tensors)


def _locate(recipe: Recipe) -> Source:
    named, file = recipe.model.source, None
    if named.startswith(HUB):
        parts = named.removeprefix(HUB).strip("/").split("/", 2)
        if len(parts) < 2:
            raise InputError(f"{named} should look like hf://owner/repository")
        location, file = HUB + "/".join(parts[:2]), "".join(parts[2:]) or None
    elif not (path := Path(named)).exists():
        raise InputError(f"model.source: {named} does not exist")
    elif path.is_dir():
        location = named
    else:
        location, file = str(path.parent), path.name
    folder = open_folder(location, recipe.model.revision)
    if file is None and not any(name.endswith(".safetensors") for name in folder.names()):
        file = _pick_gguf(folder, recipe.quantization.weights)
    return Source(
        location, folder.commit, None if not file or file.endswith(".safetensors") else file
    )


def _pick_gguf(folder: Folder, wanted: str | None) -> str:
    ggufs = [n for n in folder.names() if n.lower().endswith(".gguf") and "mmproj" not in n.lower()]
    models = [name for name in ggufs if not (shard := SHARD.search(name)) or int(shard[1]) == 1]
    if not models:
        raise InputError(f"{folder.location} holds neither GGUF nor safetensors files")
    matching = [name for name in models if not wanted or _is_named(name, wanted)]
    if len(matching) == 1 or len(models) == 1:
        return (matching or models)[0]
    raise InputError(
        f"{folder.location} holds several models; choose one with quantization.weights, or add its "
        f"name to model.source: {', '.join(matching or models)}"
    )


def _is_named(file: str, label: str) -> bool:
    stem = SHARD.sub(".gguf", file)[: -len(".gguf")]
    return bool(re.search(rf"(^|[-./_])(?<!UD-){re.escape(label)}$", stem, re.IGNORECASE))


def _types(stored: Header, wanted: Quantization, file: str | None) -> dict[str, str]:
    matrices = [name for name, info in stored.tensors.items() if is_matrix(name, info.shape)]
    types = {
        name: info.type if file or name in matrices else "F32"
        for name, info in stored.tensors.items()
    }
    label = _file_type(stored)
    if (
        wanted.weights
        and wanted.weights != label
        and not (file and _is_named(file, wanted.weights))
    ):
        head = HEAD if HEAD in types else EMBEDDING
        for name in matrices:
            if "ffn_gate_inp" not in name:  # routers are tiny, and their errors flip experts
                # The output head loses far more to 4 bits than its size is worth.
                types[name] = (
                    "Q8_0" if name == head and wanted.weights == "Q4_0" else wanted.weights
                )
    for override in reversed(wanted.overrides):
        if not (caught := [name for name in matrices if fnmatchcase(name, override.match)]):
            raise InputError(f"quantization.overrides: '{override.match}' matches no matrix")
        types |= dict.fromkeys(caught, override.type)
    for name in matrices:
        info = stored.tensors[name]
        if types[name] != info.type:
            if info.type not in FLOATS:
                raise InputError(
                    f"{stored.name} is already quantized ({label or info.type}), and quantizing it "
                    f"again to {types[name]} would lose accuracy; start from a 16-bit model"
                )
            if types[name] not in MADE_HERE:
                raise InputError(
                    f"cannot quantize to {types[name]}: llmdeploy makes {', '.join(MADE_HERE)}, "
                    "and runs other types from GGUF files that hold them"
                )
            if info.shape[-1] % block_size(types[name])[0]:
                types[name] = info.type
    return types


def _file_type(header: Header) -> str | None:
    names = {kind.value: kind.name.split("_", 1)[-1] for kind in LlamaFileType}
    number = header.metadata.get("general.file_type")
    return names.get(number) if type(number) is int else None
