"""What makes two plans run the same model, wherever its files are and whatever computes it."""

from typing import Any

from llmdeploy.checkpoint.digests import content_digest
from llmdeploy.checkpoint.header import Header
from llmdeploy.checkpoint.source import Source
from llmdeploy.plans.model_plan import PlacedModel

# The GGUF keys that `model.rope` and `model.pooling` can change.
_SETTINGS_OF_RECIPES = (
    ".rope.freq_base",
    ".rope.scaling.type",
    ".rope.scaling.factor",
    ".rope.scaling.original_context_length",
    ".pooling_type",
)


def model_identity(plan: PlacedModel) -> dict[str, Any]:
    types = {name: tensor.type for name, tensor in plan.tensors.items()}
    header = plan.source.header()
    identity: dict[str, Any] = {"files": _files(plan.source, header), "types": types}
    if plan.adapters:
        identity["adapters"] = [
            (_files(lora.source, lora.source.header()), lora.scale) for lora in plan.adapters
        ]
    stated = {
        key: value
        for key, value in plan.model.metadata.items()
        if key.endswith(_SETTINGS_OF_RECIPES) and value != header.metadata.get(key)
    }
    if stated:
        identity["settings"] = stated
    return identity


def _files(source: Source, header: Header) -> list[str]:
    if source.commit:
        return [source.location, source.commit, source.file or ""]
    folder = source.folder()
    return sorted(content_digest(folder.fetch(name)) for name in header.files)
