"""Reads the config.json of a Hugging Face checkpoint, and translates it to GGUF's metadata."""

import json
import math
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from llmdeploy.checkpoint.folders import Folder
from llmdeploy.errors import InputError

CONFIG_FILE = "config.json"
# This maps each supported `model_type` to GGUF's `general.architecture`.
_GGUF_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
# Any other value of these keys is refused. None stands for a key that is left out.
_SUPPORTED_VALUES = {
    "model_type": tuple(_GGUF_ARCHITECTURES),
    "hidden_act": ("silu", None),
    "partial_rotary_factor": (1, None),
    "quantization_config": (None,),
}


class RopeConfig(BaseModel):
    """The map under `rope_parameters`, or under its older name `rope_scaling`."""

    rope_type: str | None = None
    type: str | None = None  # This is the older name of rope_type.
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192


class HfConfig(BaseModel):
    """The keys of config.json that matter here, with the defaults of transformers' LlamaConfig."""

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
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None

    @property
    def gguf_architecture(self) -> str:
        return _GGUF_ARCHITECTURES[self.model_type]

    @property
    def resolved_head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> RopeConfig:
        """The RoPE settings, with `rope_type` and `rope_theta` filled in from wherever they are."""
        stated = self.rope_parameters or self.rope_scaling or RopeConfig()
        return stated.model_copy(
            update={
                "rope_type": stated.rope_type or stated.type or "default",
                "rope_theta": stated.rope_theta or self.rope_theta,
            }
        )

    def rope_divisors(self) -> np.ndarray:
        """Returns Llama 3.1's RoPE scaling as GGUF stores it: a divisor for each frequency.

        A frequency that completes few rotations within the original context is divided by `factor`.
        One that completes many is kept, and those between are blended.
        """
        rope = self.rope
        head_dim = self.resolved_head_dim
        assert rope.rope_theta
        frequencies = rope.rope_theta ** (-np.arange(0, head_dim, 2) / head_dim)
        rotations = rope.original_max_position_embeddings * frequencies / math.tau
        unscaled_share = np.interp(rotations, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return (1 / (unscaled_share + (1 - unscaled_share) / rope.factor)).astype(np.float32)

    def gguf_metadata(self) -> dict[str, Any]:
        head_dim = self.resolved_head_dim
        values: dict[str, Any] = {
            "block_count": self.num_hidden_layers,
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.num_key_value_heads or self.num_attention_heads,
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": head_dim,
            "rope.freq_base": self.rope.rope_theta,
        }
        if self.rope.rope_type == "linear":
            values |= {"rope.scaling.type": "linear", "rope.scaling.factor": self.rope.factor}
        architecture = self.gguf_architecture
        prefixed = {f"{architecture}.{key}": value for key, value in values.items()}
        return {"general.architecture": architecture} | prefixed


def read_hf_config(folder: Folder) -> HfConfig:
    """Reads config.json, and refuses any setting that the conversion to GGUF would lose."""
    data = read_json_object(folder, CONFIG_FILE)
    display_name = folder.display_name(CONFIG_FILE)
    for key, supported in _SUPPORTED_VALUES.items():
        if data.get(key) not in supported:
            raise InputError(
                f"{display_name}: {key} {data.get(key)!r:.60} is not supported from safetensors; "
                "use a GGUF file of this model"
            )
    try:
        config = HfConfig.model_validate(data)
    except ValidationError as failure:
        error = failure.errors()[0]
        dotted_key = ".".join(map(str, error["loc"]))
        raise InputError(f"{display_name}: {dotted_key}: {error['msg']}") from None
    window = config.sliding_window or 0
    if config.use_sliding_window and 0 < window < config.max_position_embeddings:
        raise InputError(f"{display_name}: sliding_window is not supported from safetensors")
    rope_type = config.rope.rope_type
    if rope_type not in ("default", "linear", "llama3"):
        raise InputError(f"{display_name}: RoPE scaling of type {rope_type} is not supported")
    return config


def read_json_object(folder: Folder, name: str) -> dict[str, Any]:
    with folder.open(name) as file:
        try:
            return TypeAdapter(dict[str, Any]).validate_python(json.load(file))
        except ValueError as error:
            raise InputError(f"{folder.display_name(name)} is not a JSON object: {error}") from None
