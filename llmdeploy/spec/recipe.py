"""The recipe schema."""

from __future__ import annotations

import ipaddress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from llmdeploy.spec.values import Strict, Tokens, choice, one_of
from pallas_kernels.formats import FORMATS
from pallas_kernels.heads import CACHE_TYPES

Mode = Literal["server", "chat", "batch"]
Family = Literal["pallas", "cpu", "xla"]
Weights = Literal["stored", "random"]
MAX_PARALLEL = 256


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _not_built(feature: str, *harmless: Any) -> BeforeValidator:
    def refuse(value: Any) -> None:
        if value is not None and value not in harmless:
            raise ValueError(f"{feature} is not supported in this version")

    return BeforeValidator(refuse)


def _upper(text: str) -> str:
    return text.strip().upper()


class Model(Strict):
    source: str = Field(
        min_length=1, description="A .gguf file, a safetensors folder, or hf://owner/repository"
    )
    revision: str | None = Field(None, description="A branch, tag or commit of an hf:// source")
    weights: Annotated[Weights, choice(Weights)] = Field(
        "stored", description="random: true shapes and types, made in memory, for benchmarks"
    )
    projector: Annotated[SkipJsonSchema[None], _not_built("image input")] = None

    @model_validator(mode="after")
    def _revision_needs_a_hub(self) -> Model:
        if self.revision and not self.source.startswith("hf://"):
            raise ValueError("revision applies only to an hf:// source")
        return self


class Override(Strict):
    match: str = Field(description="A glob on the whole tensor name")
    type: Annotated[str, one_of(FORMATS)]


class Quantization(Strict):
    weights: Annotated[str, AfterValidator(_upper)] | None = Field(
        None, description="Picks the repository's file, or quantizes. Default: as stored"
    )
    overrides: tuple[Override, ...] = ()
    requantize: bool = Field(False, description="Allows quantizing weights that already are")
    kv_cache: Annotated[str, one_of(CACHE_TYPES)] = "f16"


class Sampling(Strict):
    temperature: float = Field(0.8, ge=0, le=100, description="0 always takes the likeliest token")
    top_k: int = Field(0, ge=0, lt=2**31, description="0 keeps every token")
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.05, ge=0, le=1)


class Serving(Strict):
    mode: Annotated[Mode, choice(Mode)] = "server"
    context: Tokens | None = Field(None, description="Tokens for one request; never lowered")
    parallel: int | None = Field(None, ge=1, le=MAX_PARALLEL, description="Requests run at once")
    cache_tokens: Tokens | None = Field(None, description="Default: context x parallel")
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8080, ge=0, le=65535, description="0 takes any free port")
    api_key_env: str | None = Field(None, description="The variable that holds the API key")
    sampling: Sampling = Sampling()
    speculative: Annotated[SkipJsonSchema[None], _not_built("speculative decoding")] = None

    @model_validator(mode="after")
    def _consistent(self) -> Serving:
        if self.context and self.cache_tokens and self.cache_tokens < self.context:
            raise ValueError("cache_tokens must be at least context, so that one request fits")
        if self.api_key_env and not self.api_key_env.isidentifier():
            raise ValueError("api_key_env is the name of a variable, never the key itself")
        if self.mode == "server" and not is_loopback(self.host) and not self.api_key_env:
            raise ValueError(f"host {self.host} opens the server to others, so set api_key_env too")
        return self


class Recipe(Strict):
    name: str = Field("model", min_length=1, max_length=200, description="Default: the file's stem")
    model: Model
    quantization: Quantization = Quantization()
    profile: Any = Field(
        None,
        description="auto (this machine), a built-in name, a .toml path, or a map with `extends`",
        json_schema_extra={"type": ["string", "object"]},
    )
    kernels: Annotated[Family | Literal["auto"], one_of(("auto", "pallas", "cpu", "xla"))] = "auto"
    serving: Serving = Serving()
    placement: Annotated[SkipJsonSchema[None], _not_built("placing tensors by rule", [])] = None
    split: Annotated[SkipJsonSchema[None], _not_built("splitting across devices", "auto")] = None


def json_schema() -> dict[str, Any]:
    """For editors. Nothing is required, since a file may take any key from the one it extends."""
    schema = Recipe.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "A recipe to start from"}
    for name in ("quantization", "serving"):  # their defaults stand with each key
        del schema["properties"][name]["default"]
    del schema["required"], schema["$defs"]["Model"]["required"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
