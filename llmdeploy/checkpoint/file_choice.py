"""Chooses the model among the files of a folder or a repository."""

import re

from llmdeploy.checkpoint.file_names import (
    DEFAULT_QUANTIZATION,
    files_with_quantization,
    has_quantization,
    model_files,
    quantization_label,
)
from llmdeploy.checkpoint.folders import Folder
from llmdeploy.errors import InputError, RecipeError

_SAFETENSORS_CHECKPOINT = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def choose_file(folder: Folder, named_file: str | None, weights: str | None) -> str | None:
    """Returns the GGUF file to read, or None if the model is the folder's safetensors.

    `named_file` is the file that `model.source` names, if any. `weights` is `quantization.weights`.
    """
    if named_file and named_file.endswith(".safetensors"):
        if not _SAFETENSORS_CHECKPOINT.fullmatch(named_file):
            raise InputError(
                f"{folder.display_name(named_file)}: a checkpoint is read as model.safetensors or "
                "its shards, at the top of a folder or a repository"
            )
        return None
    if named_file:
        return named_file
    safetensors = _top_level_safetensors(folder)
    gguf_models = model_files(folder.list_files())
    # Safetensors of another name may be an adapter or a projector in a GGUF repository.
    has_checkpoint = any(name.startswith("model") for name in safetensors)
    if has_checkpoint or (safetensors and not gguf_models):
        return None
    return _choose_gguf(folder, gguf_models, weights)


def has_choice_on_disk(folder: Folder, named_file: str | None, weights: str | None) -> bool:
    """Tells whether `choose_file` finds what was asked for, and that needs no download."""
    try:
        chosen = choose_file(folder, named_file, weights)
        if chosen is None:
            return any(folder.has_on_disk(name) for name in _top_level_safetensors(folder))
    except InputError:
        return False
    is_requested = named_file is not None or weights is None or has_quantization(chosen, weights)
    return is_requested and folder.has_on_disk(chosen)


def _top_level_safetensors(folder: Folder) -> list[str]:
    names = folder.list_files()
    return [name for name in names if name.endswith(".safetensors") and "/" not in name]


def _choose_gguf(folder: Folder, models: list[str], weights: str | None) -> str:
    if not models:
        raise InputError(f"{folder.location} holds no model in GGUF or safetensors files")
    is_local = folder.commit is None
    if is_local and any("/" not in path for path in models):
        # Beside a model, a local subfolder holds another model unless it is named like Q4_K_M/.
        models = [
            path for path in models if "/" not in path or quantization_label(path.partition("/")[0])
        ]
    if len(models) == 1:
        return models[0]
    matches = files_with_quantization(models, weights or DEFAULT_QUANTIZATION)
    if len(matches) == 1:
        return matches[0]
    raise RecipeError(
        ("quantization", "weights"),
        f"choose one of the models in {folder.location} with this key, or add its name to "
        f"model.source: {', '.join(matches or models)}",
    )
