"""The recipe schema."""

from __future__ import annotations

import ipaddress
import re
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from llmdeploy.errors import suggest
from llmdeploy.spec.values import Size, Strict, Tokens, choice, one_of
from llmdeploy.spec.variables import refuse_secrets, variable_names
from pallas_kernels.formats import FORMATS
from pallas_kernels.heads import CACHE_TYPES

Mode = Literal["server", "chat", "batch"]
Family = Literal["pallas", "gemm", "cpu", "xla"]
Weights = Literal["stored", "random"]
Speculation = Literal["ngram", "draft", "mtp"]
Split = Literal["layer", "tensor", "expert"]
MAX_PARALLEL, MAX_RULES = 256, 256
PENALTY_WINDOW = 1024  # the most tokens that penalties look back on


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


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
    projector: str | None = Field(None, min_length=1, description="A GGUF file, for image input")
    image_tokens: int | None = Field(None, ge=1, le=16384, description="The most for one image")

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
    projector: Annotated[str, one_of(["Q8_0"])] | None = Field(
        None, description="Default: as stored"
    )
    kv_cache: Annotated[str, one_of(CACHE_TYPES)] = "f16"


def _target(value: Any) -> str:
    text = str(value).lower().replace(" ", "")
    if not re.fullmatch(r"gpu(:(0|[1-9]\d{0,3}))?|host|cpu", text):
        raise ValueError(
            f"'{value}' is not valid; {suggest(text, ('gpu', 'gpu:1', 'host', 'cpu'))}"
        )
    return text


def _ranges(value: Any) -> tuple[tuple[int, int], ...]:
    ranges = []
    for part in value if isinstance(value, list | tuple) else str(value).split(","):
        match = re.fullmatch(r"(\d{1,6})(?: *(?:-|\u2013|\.\.) *(\d{1,6}))?", str(part).strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"'{part}' is not a layer or a rising range, such as 20-60")
        ranges.append((int(match[1]), int(match[2] or match[1])))
    return tuple(ranges)


class Rule(Strict):
    match: str | None = Field(None, max_length=1000, description="A glob on the whole tensor name")
    regex: str | None = Field(None, max_length=4000, description="Searched for in the name")
    layers: (
        Annotated[
            tuple[tuple[int, int], ...],
            BeforeValidator(_ranges, json_schema_input_type=str | int | list[str | int]),
        ]
        | None
    ) = Field(None, description="Such as 20-60, with both ends, or 0,3,8-11")
    to: Annotated[str, BeforeValidator(_target)] = Field(
        description="gpu, gpu:N, host (read by the GPU) or cpu (computed by the CPU)"
    )

    @model_validator(mode="after")
    def _selects(self) -> Rule:
        if self.match and self.regex:
            raise ValueError("give match or regex, not both")
        if not (self.match or self.regex or self.layers):
            raise ValueError("a rule needs match, regex or layers")
        return self


class Sampling(Strict):
    temperature: float = Field(0.8, ge=0, le=100, description="0 always takes the likeliest token")
    top_k: int = Field(0, ge=0, lt=2**31, description="0 keeps every token")
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.05, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repeat_penalty: float = Field(1, gt=0, le=10, description="1 changes nothing")
    repeat_last_n: int = Field(64, ge=0, le=PENALTY_WINDOW, description="Tokens that it looks at")


class Speculative(Strict):
    type: Annotated[Speculation, choice(Speculation)]
    max_tokens: int | None = Field(None, ge=1, le=32, description="Guessed for one step, at most")
    source: str | None = Field(None, min_length=1, description="The draft model, as model.source")
    revision: str | None = None
    weights: Annotated[str, AfterValidator(_upper)] | None = Field(
        None, description="As quantization.weights"
    )

    @model_validator(mode="after")
    def _source_suits_type(self) -> Speculative:
        if (self.type == "draft") != bool(self.source):
            raise ValueError("type: draft needs a source, and no other type takes one")
        if (self.weights and not self.source) or (
            self.revision and not str(self.source).startswith("hf://")
        ):
            raise ValueError("weights apply to a source, and revision to an hf:// source")
        return self

    @property
    def most(self) -> int:
        return self.max_tokens or {"ngram": 15, "draft": 7, "mtp": 3}[self.type]


def _as_tuple(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names or ()


class Interface(Strict):
    """How a model is reached."""

    mode: Annotated[Mode, choice(Mode)] = "server"
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8080, ge=0, le=65535, description="0 takes any free port")
    api_key_env: Annotated[str | tuple[str, ...] | None, BeforeValidator(variable_names)] = Field(
        None, description="The variable that holds the API key, or a list: one for each key"
    )
    allow_unauthenticated: bool = Field(False, description="Serves beyond loopback without a key")
    allowed_hosts: tuple[str, ...] = Field((), description="Further names of this server, or *")
    allowed_origins: tuple[str, ...] = Field((), description="Sites whose pages may call it, or *")
    image_sources: tuple[Annotated[str, Field(pattern=r"^(https?://[^/]|file:///)")], ...] = Field(
        (), description="Addresses under which the server may fetch images"
    )
    queue: int = Field(128, ge=0, le=100_000, description="Requests that may wait; more get a 429")
    sampling: Sampling = Sampling()

    @property
    def key_variables(self) -> tuple[str, ...]:
        return _as_tuple(self.api_key_env)

    @model_validator(mode="after")
    def _safe(self) -> Interface:
        guarded = is_loopback(self.host) or self.api_key_env or self.allow_unauthenticated
        if self.mode == "server" and not guarded:
            raise ValueError(
                f"host {self.host} opens the server to others, so set api_key_env too, "
                "or else allow_unauthenticated: true"
            )
        if wrong := [
            o for o in self.allowed_origins if not re.fullmatch(r"\*|[\w+.-]+://[^/]+/?", o)
        ]:
            raise ValueError(f"the origin {wrong[0]} should look like https://chat.example.com")
        if wrong := [h for h in self.allowed_hosts if not re.fullmatch(r"[\w.*-]+", h)]:
            raise ValueError(f"the allowed host {wrong[0]} should be a bare name, without a port")
        return self


class Serving(Interface):
    context: Tokens | None = Field(None, description="Tokens for one request; never lowered")
    parallel: int | None = Field(None, ge=1, le=MAX_PARALLEL, description="Requests run at once")
    cache_tokens: Tokens | None = Field(None, description="Default: context x parallel")
    prefix_cache: bool = Field(True, description="Reuses the start that prompts share")
    speculative: Speculative | None = None

    @field_validator("api_key_env")
    @classmethod
    def _holds_no_key(cls, names: Any) -> Any:
        """Only a recipe is checked, so that a saved plan opens in any environment."""
        refuse_secrets(_as_tuple(names))
        return names

    @model_validator(mode="after")
    def _one_request_fits(self) -> Serving:
        if self.context and self.cache_tokens and self.cache_tokens < self.context:
            raise ValueError("cache_tokens must be at least context, so that one request fits")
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
    kernels: Annotated[
        Family | Literal["auto"], one_of(("auto", "pallas", "gemm", "cpu", "xla"))
    ] = "auto"
    serving: Serving = Serving()
    gpu_memory: Size | None = Field(None, description="The most to use of each GPU, as 24 GiB")
    placement: tuple[Rule, ...] = Field((), max_length=MAX_RULES, description="First match wins")
    gpu_layers: int | None = Field(None, ge=0, description="All but the last so many go to the CPU")
    split: Annotated[Split | Literal["auto"], one_of(("auto", *get_args(Split)))] = "auto"
    shares: tuple[Annotated[float, Field(ge=0, le=1e9)], ...] = Field(
        (), description="The ratio in which the GPUs share the layers"
    )

    @model_validator(mode="after")
    def _shares_are_of_layers(self) -> Recipe:
        if self.shares and self.split not in ("auto", "layer"):
            raise ValueError(f"split: {self.split} is always even, so it takes no shares")
        if self.shares and not any(self.shares):
            raise ValueError("shares cannot all be 0")
        return self


def json_schema() -> dict[str, Any]:
    """For editors. Nothing is required, since a file may take any key from the one it extends."""
    schema = Recipe.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "A recipe to start from"}
    for name in ("quantization", "serving"):  # their defaults stand with each key
        del schema["properties"][name]["default"]
    del schema["required"], schema["$defs"]["Model"]["required"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
