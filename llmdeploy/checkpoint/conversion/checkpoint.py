"""Reads a checkpoint in safetensors as if it were one GGUF file."""

import re
from typing import Any, NamedTuple

import numpy as np

from llmdeploy.checkpoint.conversion.declaration import Settings, Tensors
from llmdeploy.checkpoint.conversion.registry import choose_conversion
from llmdeploy.checkpoint.conversion.renaming import rearrange, rename
from llmdeploy.checkpoint.conversion.retrieval import read_retrieval_head
from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.header import Header, TensorInfo, without_leading_one
from llmdeploy.checkpoint.hf_config import read_hf_config
from llmdeploy.checkpoint.safetensors_header import read_tensor_infos, weights_files
from llmdeploy.checkpoint.tensor_names import EMBEDDING, LM_HEAD
from llmdeploy.errors import InputError

# The conversion to GGUF reads these files besides the weights.
_METADATA_FILES = re.compile(
    r"(config|tokenizer|tokenizer_config|chat_template)\.json"
    r"|model\.safetensors\.index\.json|merges\.txt|chat_template\.jinja"
    r"|additional_chat_templates/.*\.jinja"
)
_LEFT_OUT = re.compile(
    r"(^|\.)(visual|(vision|audio)_tower|multi_modal_projector|embed_(vision|audio))\."
    r"|\.(rotary_emb\.inv_freq|position_ids)$"  # The config implies these.
    r"|^cls\.(predictions|seq_relationship)\."  # BERT has these heads only for its training.
)


class Checkpoint(NamedTuple):
    header: Header  # It has GGUF's keys, and the names, shapes and types of `tensors`.
    tensors: Tensors


def read_checkpoint(folder: Folder) -> Checkpoint:
    """Reads no weights. Refuses any setting that the conversion to GGUF would lose."""
    config = read_hf_config(folder)
    conversion = choose_conversion(config)
    config = config.with_defaults(conversion.defaults)
    settings = conversion.read_settings(config)
    num_layers = settings["block_count"]

    files = weights_files(folder)
    infos: dict[str, TensorInfo] = {}
    for file_name in files:
        infos |= read_tensor_infos(folder, file_name, ignored=_LEFT_OUT)
    try:
        renamed = rename(conversion, infos, num_layers)
        tensors = rearrange(conversion, renamed, settings)
        conversion.finish(config, tensors)
    except (InputError, ValueError) as error:
        raise InputError(f"{folder.location}: {error}") from None
    if conversion.mtp_layers == "kept":
        settings |= _mtp_settings(settings, 1 + max(name.layer or 0 for name in renamed))
    if EMBEDDING not in tensors:
        raise InputError(f"{folder.location} lacks the embedding of its tokens")

    head = read_retrieval_head(folder, config, conversion.architecture, settings, tensors)
    settings |= head.settings
    is_generative = "pooling_type" not in settings
    if is_generative and config.get("tie_word_embeddings") is False and LM_HEAD not in tensors:
        raise InputError(f"{folder.location} lacks lm_head.weight, and its embeddings are not tied")

    tensors = {
        name: tensor.reshape(*without_leading_one(tensor.shape))
        for name, tensor in sorted(tensors.items())
    }
    architecture = conversion.architecture
    metadata = {f"{architecture}.{key}": _as_metadata(value) for key, value in settings.items()}
    metadata_files = [name for name in folder.list_files() if _METADATA_FILES.fullmatch(name)]
    header = Header(
        name=folder.location,
        metadata={"general.architecture": architecture} | metadata | head.metadata,
        tensors={name: tensor.info for name, tensor in tensors.items()},
        files=(*files, *metadata_files, *head.files),
    )
    return Checkpoint(header, tensors)


def _mtp_settings(settings: Settings, num_stored_layers: int) -> Settings:
    """MTP layers are counted from the tensors, since many checkpoints leave the stated ones out."""
    num_mtp_layers = num_stored_layers - settings["block_count"]
    if num_mtp_layers <= 0:
        return {}
    changes: Settings = {"block_count": num_stored_layers, "nextn_predict_layers": num_mtp_layers}
    if is_recurrent := settings.get("attention.recurrent_layers"):
        changes["attention.recurrent_layers"] = is_recurrent + [False] * num_mtp_layers
    return changes


def _as_metadata(value: Any) -> Any:
    """Gives a list the form that it has when it is read from a GGUF file."""
    if not isinstance(value, list):
        return value
    if isinstance(value[0], str):
        return [text.encode() for text in value]
    return np.array(value, bool if isinstance(value[0], bool) else np.int32)
