"""The schema of a recipe, which says what model to run, how to quantize it and how to serve it.

The field names are a stored format. `llmdeploy schema` prints the classes' names and the fields'
descriptions. It would print the classes' docstrings too, so they are explained in comments.
"""

import ipaddress
import re
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from llmdeploy.errors import suggest
from llmdeploy.spec.api_key_variables import parse_variable_names, refuse_secrets
from llmdeploy.spec.values import (
    MemorySize,
    StrictModel,
    TokenCount,
    TokenCountOrZero,
    one_of,
    one_of_literal,
)
from pallas_kernels.formats import FORMATS
from pallas_kernels.heads import CACHE_TYPES

ServingMode = Literal["server", "chat", "batch"]
KernelFamily = Literal["pallas", "gemm", "cpu", "xla"]  # These are the families of kernels.
WeightsMode = Literal["stored", "random"]
SpeculationType = Literal["ngram", "draft", "mtp"]
SplitMode = Literal["layer", "tensor", "expert"]
RopeScalingType = Literal["none", "linear", "yarn"]
Pooling = Literal["mean", "cls", "last", "rank"]
HUB_PREFIX = "hf://"  # A source that starts with this is a repository on the Hugging Face hub.
DEFAULT_PORT = 8080
# `import` and `export` write this as `api_key_env` where a server needs a key and names none.
DEFAULT_API_KEY_VARIABLE = "LLMDEPLOY_API_KEY"
MAX_ADAPTERS = 16
MAX_PARALLEL = 256
MAX_PLACEMENT_RULES = 256
MAX_DRAFT_TOKENS = 32
PENALTY_WINDOW = 1024  # Sampling penalties look back on at most this many tokens.
_DEFAULT_DRAFT_TOKENS = {"ngram": 15, "draft": 7, "mtp": 3}
_LAYER_RANGE = re.compile(r"(?P<first>\d{1,6})(?: *(?:-|\u2013|\.\.) *(?P<last>\d{1,6}))?")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _upper_case(text: str) -> str:
    return text.strip().upper()


# `model.rope` replaces the file's RoPE scaling, most often to reach a longer context.
class RopeScaling(StrictModel):
    scaling: Annotated[RopeScalingType, one_of_literal(RopeScalingType)] | None = Field(
        None, description="Default: the file's"
    )
    factor: float | None = Field(None, ge=1, le=1024, description="Stretches the context")
    original_context: TokenCount | None = Field(
        None, description="Before scaling. Default: the file's"
    )
    base: float | None = Field(None, gt=1, le=1e12, description="Theta. Default: the file's")

    @model_validator(mode="after")
    def _check_factor(self) -> RopeScaling:
        if self.scaling in ("linear", "yarn") and not self.factor:
            raise ValueError(f"scaling: {self.scaling} needs a factor")
        if self.scaling == "none" and self.factor:
            raise ValueError("scaling: none takes no factor")
        return self


# An item of `model.adapters` is a LoRA, which is added to the model's weights as they run.
class Adapter(StrictModel):
    source: str = Field(min_length=1, description="A .gguf file or a PEFT folder, as model.source")
    revision: str | None = Field(None, description="A branch, tag or commit of an hf:// source")
    scale: float = Field(1.0, ge=-100, le=100, description="Multiplies the adapter's own scale")


# The `model` section says where the files are.
class Model(StrictModel):
    source: str = Field(
        min_length=1, description="A .gguf file, a safetensors folder, or hf://owner/repository"
    )
    revision: str | None = Field(None, description="A branch, tag or commit of an hf:// source")
    weights: Annotated[WeightsMode, one_of_literal(WeightsMode)] = Field(
        "stored", description="random: true shapes and types, made in memory, for benchmarks"
    )
    projector: str | None = Field(None, min_length=1, description="A GGUF file, for image input")
    image_tokens: int | None = Field(None, ge=1, le=16384, description="The most for one image")
    adapters: tuple[Adapter, ...] = Field((), max_length=MAX_ADAPTERS)
    rope: RopeScaling | None = None
    pooling: Annotated[Pooling, one_of_literal(Pooling)] | None = Field(
        None, description="Makes it an embedding model or a reranker. Default: the file's"
    )

    @model_validator(mode="after")
    def _check_revision(self) -> Model:
        if self.revision and not self.source.startswith(HUB_PREFIX):
            raise ValueError("revision applies only to an hf:// source")
        return self


# An item of `quantization.overrides` gives the matching matrices another type.
class Override(StrictModel):
    match: str = Field(description="A glob on the whole tensor name")
    type: Annotated[str, one_of(FORMATS)]


# The `quantization` section gives the types of the weights and of the KV cache.
class Quantization(StrictModel):
    weights: Annotated[str, AfterValidator(_upper_case)] | None = Field(
        None, description="Picks the repository's file, or quantizes. Default: as stored"
    )
    overrides: tuple[Override, ...] = ()
    requantize: bool = Field(False, description="Allows quantizing weights that already are")
    projector: Annotated[str, one_of(["Q8_0"])] | None = Field(
        None, description="Default: as stored"
    )
    kv_cache: Annotated[str, one_of(CACHE_TYPES)] = "f16"


def _parse_placement_target(value: Any) -> str:
    text = str(value).lower().replace(" ", "")
    if not re.fullmatch(r"gpu(:(0|[1-9]\d{0,3}))?|host|cpu", text):
        raise ValueError(
            f"'{value}' is not valid; {suggest(text, ('gpu', 'gpu:1', 'host', 'cpu'))}"
        )
    return text


def _parse_layer_ranges(value: Any) -> tuple[tuple[int, int], ...]:
    """Turns "0,8-11", or a list of such parts, into ((0, 0), (8, 11)). Both ends are included."""
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    ranges = []
    for part in parts:
        problem = f"'{part}' is not a layer or a rising range, such as 20-60"
        match = _LAYER_RANGE.fullmatch(str(part).strip())
        if not match:
            raise ValueError(problem)
        first = int(match["first"])
        last = int(match["last"] or first)
        if last < first:
            raise ValueError(problem)
        ranges.append((first, last))
    return tuple(ranges)


# An item of `placement` sends the tensors that it selects to a device.
class Rule(StrictModel):
    match: str | None = Field(None, max_length=1000, description="A glob on the whole tensor name")
    regex: str | None = Field(None, max_length=4000, description="Searched for in the name")
    layers: (
        Annotated[
            tuple[tuple[int, int], ...],
            BeforeValidator(
                _parse_layer_ranges, json_schema_input_type=str | int | list[str | int]
            ),
        ]
        | None
    ) = Field(None, description="Such as 20-60, with both ends, or 0,3,8-11")
    to: Annotated[str, BeforeValidator(_parse_placement_target)] = Field(
        description="gpu, gpu:N, host (read by the GPU) or cpu (computed by the CPU)"
    )

    @model_validator(mode="after")
    def _check_selector(self) -> Rule:
        if self.match and self.regex:
            raise ValueError("give match or regex, not both")
        if not (self.match or self.regex or self.layers):
            raise ValueError("a rule needs match, regex or layers")
        return self


# `serving.sampling` holds the defaults for requests that do not state their own.
class Sampling(StrictModel):
    temperature: float = Field(0.8, ge=0, le=100, description="0 always takes the likeliest token")
    top_k: int = Field(0, ge=0, lt=2**31, description="0 keeps every token")
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.05, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repeat_penalty: float = Field(1, gt=0, le=10, description="1 changes nothing")
    repeat_last_n: int = Field(64, ge=0, le=PENALTY_WINDOW, description="Tokens that it looks at")


# `serving.speculative` turns on speculative decoding, and says what proposes the draft tokens.
class Speculative(StrictModel):
    type: Annotated[SpeculationType, one_of_literal(SpeculationType)]
    max_tokens: int | None = Field(
        None, ge=1, le=MAX_DRAFT_TOKENS, description="The most draft tokens for one step"
    )
    source: str | None = Field(None, min_length=1, description="The draft model, as model.source")
    revision: str | None = None
    weights: Annotated[str, AfterValidator(_upper_case)] | None = Field(
        None, description="As quantization.weights"
    )

    @model_validator(mode="after")
    def _check_draft_source(self) -> Speculative:
        if (self.type == "draft") != bool(self.source):
            raise ValueError("type: draft needs a source, and no other type takes one")
        is_on_hub = str(self.source).startswith(HUB_PREFIX)
        if (self.weights and not self.source) or (self.revision and not is_on_hub):
            raise ValueError("weights apply to a source, and revision to an hf:// source")
        return self

    @property
    def max_draft_tokens(self) -> int:
        """The most draft tokens that one step verifies for a request."""
        return self.max_tokens or _DEFAULT_DRAFT_TOKENS[self.type]


def _as_tuple(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    if isinstance(names, str):
        return (names,)
    return names or ()


# These keys of `serving` say how clients reach the model. A plan keeps them as they are.
class ServingInterface(StrictModel):
    mode: Annotated[ServingMode, one_of_literal(ServingMode)] = "server"
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(DEFAULT_PORT, ge=0, le=65535, description="0 takes any free port")
    api_key_env: Annotated[str | tuple[str, ...] | None, BeforeValidator(parse_variable_names)] = (
        Field(None, description="The variable that holds the API key, or a list: one for each key")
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
    def api_key_variables(self) -> tuple[str, ...]:
        """The names of the environment variables that hold the API keys."""
        return _as_tuple(self.api_key_env)

    @model_validator(mode="after")
    def _check_access(self) -> ServingInterface:
        is_exposed = self.mode == "server" and not is_loopback(self.host)
        if is_exposed and not self.api_key_env and not self.allow_unauthenticated:
            raise ValueError(
                f"host {self.host} opens the server to others, so set api_key_env too, "
                "or else allow_unauthenticated: true"
            )
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/]+/?", origin):
                raise ValueError(f"the origin {origin} should look like https://chat.example.com")
        for host in self.allowed_hosts:
            if not re.fullmatch(r"[\w.*-]+", host):
                raise ValueError(f"the allowed host {host} should be a bare name, without a port")
        return self


# The whole `serving` section also has the sizes, which the planner settles if they are left out.
class Serving(ServingInterface):
    context: TokenCount | None = Field(None, description="Tokens for one request; never lowered")
    parallel: int | None = Field(None, ge=1, le=MAX_PARALLEL, description="Requests run at once")
    cache_tokens: TokenCount | None = Field(
        None, description="The shared KV cache. Default: what fits, up to context x parallel"
    )
    host_cache_tokens: TokenCountOrZero | None = Field(
        None, description="Keeps what leaves a GPU's prefix cache in host memory; 0 for none"
    )
    prefix_cache: bool = Field(True, description="Reuses the start that prompts share")
    speculative: Speculative | None = None

    @field_validator("api_key_env")
    @classmethod
    def _check_names_are_no_keys(cls, names: Any) -> Any:
        """This depends on the environment. It is not in Interface, so saved plans open anywhere."""
        refuse_secrets(_as_tuple(names))
        return names

    @model_validator(mode="after")
    def _check_one_request_fits(self) -> Serving:
        if self.context and self.cache_tokens and self.cache_tokens < self.context:
            raise ValueError("cache_tokens must be at least context, so that one request fits")
        return self


class Recipe(StrictModel):
    name: str = Field("model", min_length=1, max_length=200, description="Default: the file's stem")
    model: Model
    quantization: Quantization = Quantization()
    # The loader resolves this key and validates it as a Profile.
    profile: Any = Field(
        None,
        description="auto (this machine), a built-in name, a .toml path, or a map with `extends`",
        json_schema_extra={"type": ["string", "object"]},
    )
    kernels: Annotated[
        KernelFamily | Literal["auto"], one_of(("auto", *get_args(KernelFamily)))
    ] = "auto"
    serving: Serving = Serving()
    gpu_memory: MemorySize | None = Field(
        None, description="The most to use of each GPU, as 24 GiB"
    )
    placement: tuple[Rule, ...] = Field(
        (), max_length=MAX_PLACEMENT_RULES, description="First match wins"
    )
    gpu_layers: int | None = Field(None, ge=0, description="All but the last so many go to the CPU")
    split: Annotated[SplitMode | Literal["auto"], one_of(("auto", *get_args(SplitMode)))] = "auto"
    shares: tuple[Annotated[float, Field(ge=0, le=1e9)], ...] = Field(
        (), description="The ratio in which the GPUs share the layers"
    )

    @model_validator(mode="after")
    def _check_shares(self) -> Recipe:
        if self.shares and self.split not in ("auto", "layer"):
            raise ValueError(f"split: {self.split} is always even, so it takes no shares")
        if self.shares and not any(self.shares):
            raise ValueError("shares cannot all be 0")
        return self


def json_schema() -> dict[str, Any]:
    """Returns the JSON Schema of a recipe's file, for editors."""
    schema = Recipe.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "A recipe to start from"}
    for name in ("quantization", "serving"):  # Each key inside them states its own default.
        del schema["properties"][name]["default"]
    # No key is required, since a file may inherit any of them from the one that it extends.
    del schema["required"]
    del schema["$defs"]["Model"]["required"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
