"""The settings of a PEFT adapter that say how its matrices apply."""

import math
from typing import Literal

import regex
from pydantic import BaseModel, FiniteFloat, ValidationError

from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError

PEFT_CONFIG_FILE = "adapter_config.json"
PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
_PATTERN_TIMEOUT_SECONDS = 1


class PeftConfig(BaseModel):
    """Most other variants of LoRA bring tensors of their own, and are refused for those."""

    peft_type: Literal["LORA"]
    lora_alpha: FiniteFloat = 8
    alpha_pattern: dict[str, FiniteFloat] | None = None  # by a regex for the end of a module's name
    use_rslora: bool = False
    use_dora: Literal[False] = False
    fan_in_fan_out: Literal[False] = False
    layer_replication: None = None
    alora_invocation_tokens: None = None
    # PiSSA and the like change the model's own weights, which the adapter does not hold.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True

    def scale_of(self, module: str, rank: int) -> float:
        alphas = (
            alpha
            for pattern, alpha in (self.alpha_pattern or {}).items()
            if _matches_end(pattern, module)
        )
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def _matches_end(pattern: str, module: str) -> bool:
    try:
        whole = rf"(.*\.)?({pattern})"
        return bool(regex.fullmatch(whole, module, timeout=_PATTERN_TIMEOUT_SECONDS))
    except regex.error, TimeoutError:
        raise InputError(f"{PEFT_CONFIG_FILE}: cannot match by {pattern!r:.60}") from None


def read_peft_config(header: Header) -> PeftConfig:
    try:
        return PeftConfig.model_validate(header.metadata)
    except ValidationError as failure:
        key = str(failure.errors()[0]["loc"][0])
        value = header.metadata.get(key)
        raise InputError(f"{header.name}: {key} {value!r:.60} is not supported") from None
