"""Reads a dense checkpoint in safetensors as if it were a GGUF file."""

from __future__ import annotations

import json
import math
import re
from typing import Any

import gguf
import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.checkpoint.tensor_names import LM_HEAD, ROPE_DIVISORS
from llmdeploy.errors import InputError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
# The files beside the weights that a conversion reads.
_SETTINGS = re.compile(
    r"(config|tokenizer|tokenizer_config|chat_template)\.json"
    r"|model\.safetensors\.index\.json|merges\.txt|chat_template\.jinja"
    r"|additional_chat_templates/.*\.jinja"
)
_SUPPORTED = {
    "model_type": tuple(_ARCHITECTURES),
    "hidden_act": ("silu", None),
    "partial_rotary_factor": (1, None),
    "quantization_config": (None,),
}


class _Rope(BaseModel):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192


class Config(BaseModel):
    """config.json, with the defaults that transformers gives a llama."""

    model_type: str
    sliding_window: int | None = None
    use_sliding_window: bool = True
    tie_word_embeddings: bool | None = None
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=1024)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 1e4
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> _Rope:
        given = self.rope_parameters or self.rope_scaling or _Rope()
        kind, base = given.rope_type or given.type or "default", given.rope_theta or self.rope_theta
        return given.model_copy(update={"rope_type": kind, "rope_theta": base})

    def rope_divisors(self) -> np.ndarray:
        """Llama 3.1 slows the pairs that turn few times in the original context."""
        rope, size = self.rope, self.head_size
        frequencies = (rope.rope_theta or 0) ** (-np.arange(0, size, 2) / size)
        turns = rope.original_max_position_embeddings * frequencies / math.tau
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return (1 / (kept + (1 - kept) / rope.factor)).astype(np.float32)


class _Entry(BaseModel):
    dtype: str
    shape: tuple[PositiveInt, ...] = Field(min_length=1)
    data_offsets: tuple[int, int]


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    with folder.open(name) as file:
        try:
            return TypeAdapter(dict[str, Any]).validate_python(json.load(file))
        except ValueError as error:
            raise InputError(f"{folder.describe(name)} is not a JSON object: {error}") from None


def read_config(folder: Folder) -> Config:
    raw, name = read_json(folder, "config.json"), folder.describe("config.json")
    for key, values in _SUPPORTED.items():
        if raw.get(key) not in values:
            raise InputError(
                f"{name}: {key} {raw.get(key)!r:.60} is not supported from safetensors; "
                "use a GGUF file of this model"
            )
    try:
        config = Config.model_validate(raw)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{name}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        ) from None
    if (
        config.use_sliding_window
        and 0 < (config.sliding_window or 0) < config.max_position_embeddings
    ):
        raise InputError(f"{name}: sliding_window is not supported from safetensors")
    if config.rope.rope_type not in ("default", "linear", "llama3"):
        raise InputError(f"{name}: RoPE scaling of type {config.rope.rope_type} is not supported")
    return config


def read_safetensors(folder: Folder) -> Header:
    config, files = read_config(folder), ["model.safetensors"]
    # As for transformers, a single file wins over an index, which may be left from an older save.
    if files[0] not in folder.names() and "model.safetensors.index.json" in folder.names():
        files = sorted(
            set(read_json(folder, "model.safetensors.index.json").get("weight_map", {}).values())
        )
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[_ARCHITECTURES[config.model_type].upper()], config.num_hidden_layers
    )
    tensors = {}
    for file in files:
        if file not in folder.names():
            raise InputError(f"{folder.describe(file)} does not exist")
        for name, info in _entries(folder, file).items():
            if not name.endswith("rotary_emb.inv_freq"):
                tensors[names.get_name(name, try_suffixes=(".weight", ".bias")) or name] = info
    if config.tie_word_embeddings is False and LM_HEAD not in tensors:
        raise InputError(f"{folder.location} lacks lm_head.weight, and its embeddings are not tied")
    if config.rope.rope_type == "llama3":
        tensors[ROPE_DIVISORS] = TensorInfo((config.head_size // 2,), "F32", "config.json", 0)
    files += [name for name in folder.names() if _SETTINGS.fullmatch(name)]
    tensors = dict(sorted(tensors.items()))
    return Header(folder.location, _metadata(config), tensors, files=tuple(files))


def _metadata(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.key_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": config.head_size,
        "rope.freq_base": config.rope.rope_theta,
    }
    if config.rope.rope_type == "linear":
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": config.rope.factor}
    name = _ARCHITECTURES[config.model_type]
    return {"general.architecture": name} | {f"{name}.{k}": v for k, v in settings.items()}


def _entries(folder: Folder, name: str) -> dict[str, TensorInfo]:
    def damaged(reason: str) -> InputError:
        return InputError(f"{folder.describe(name)} is not a usable safetensors file: {reason}")

    with folder.open(name) as file:
        start = file.read(8)
        if start == b"version ":
            raise damaged("it is a Git LFS pointer; run `git lfs pull` to get the model")
        if (length := int.from_bytes(start, "little")) > MAX_HEADER_BYTES:
            raise damaged("the length of its header is wrong")
        text, size = file.read(length), file.seek(0, 2)
    try:
        raw = TypeAdapter(dict[str, Any]).validate_json(text)
        entries = {k: _Entry.model_validate(v) for k, v in raw.items() if k != "__metadata__"}
    except ValidationError:
        raise damaged("its header is cut short or malformed") from None
    tensors = {}
    for key, entry in entries.items():
        if entry.dtype not in ("F32", "F16", "BF16"):
            raise damaged(f"{key} is {entry.dtype}, and only F32, F16 and BF16 are read")
        first, end = entry.data_offsets
        tensors[key] = info = TensorInfo(entry.shape, entry.dtype, name, 8 + length + first)
        if first < 0 or end - first != info.nbytes or info.offset + info.nbytes > size:
            raise damaged(f"it is truncated, or the place of {key} is wrong")
    return tensors
