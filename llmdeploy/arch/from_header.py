"""Reads a GGUF header into a model of blocks, and checks that the two agree."""

from dataclasses import replace

from llmdeploy.arch.blocks.embedding import Embedding
from llmdeploy.arch.blocks.lm_head import LmHead
from llmdeploy.arch.blocks.mtp import MtpInput
from llmdeploy.arch.blocks.patch_merger import deepstack_prefix
from llmdeploy.arch.blocks.pooling import read_pooling_head
from llmdeploy.arch.config import BlockModel, ModelConfig
from llmdeploy.arch.lora import lora_ranks
from llmdeploy.arch.registry import MODEL_FAMILIES, VISION_FAMILIES
from llmdeploy.arch.settings import Metadata, Settings
from llmdeploy.arch.vision import VisionConfig, VisionFamily, VisionSettings
from llmdeploy.checkpoint.header import MAX_TEXT_LENGTH, Header
from llmdeploy.checkpoint.tensor_names import EMBEDDING, LM_HEAD
from llmdeploy.errors import InputError, RecipeError

_AUDIO_PREFIXES = ("a.", "mm.a.")  # a projector may hold an audio encoder too, which is not loaded


def read_model_config(
    header: Header, *, with_mtp_layer: bool = False, refuse_unread: bool = True
) -> ModelConfig:
    """A saved plan passes `refuse_unread=False`: its settings were checked when it was made."""
    family = MODEL_FAMILIES.get(header.architecture)
    if family is None:
        raise InputError(
            f"{header.name}: the architecture '{header.architecture}' is not supported; "
            f"llmdeploy runs: {', '.join(MODEL_FAMILIES)}"
        )
    settings = Settings(header)
    vocab_size = header.tensors[EMBEDDING].shape[0] if EMBEDDING in header.tensors else 0
    embedding = Embedding(vocab_size=vocab_size)
    if family.adjust_embedding:
        embedding = family.adjust_embedding(settings, embedding)
    lm_head = LmHead(vocab_size=vocab_size, tied=LM_HEAD not in header.tensors)
    if family.adjust_head:
        lm_head = family.adjust_head(settings, lm_head)
    head = read_pooling_head(settings, is_encoder=family.is_encoder) or lm_head
    read_inputs = family.read_layer_inputs

    layers = [family.read_layer(settings, i) for i in range(settings.num_layers)]
    if with_mtp_layer:
        if not family.supports_mtp or settings.num_stored_layers != settings.num_layers + 1:
            problem = f"{header.name} has no drafting layer of Qwen3.5's or 3.6's kind"
            raise RecipeError(("serving", "speculative", "type"), problem)
        layer = family.read_layer(settings, settings.num_layers)
        mtp_input = MtpInput(hidden_size=settings.hidden_size)
        layers.append(replace(layer, blocks=(mtp_input, *layer.blocks)))

    model = ModelConfig(
        architecture=header.architecture,
        hidden_size=settings.hidden_size,
        norm_eps=settings.number(family.norm_eps_key),
        embedding=embedding,
        layers=tuple(layers),
        head=head,
        names_in_file=frozenset(header.tensors),
        metadata=settings.values_read,
        lora_ranks=lora_ranks(header),
        vocab_size=vocab_size,
        trained_context_length=_trained_context_length(settings),
        suppressed_tokens=_suppressed_tokens(settings, vocab_size),
        has_mtp_layer=with_mtp_layer,
        layer_inputs=read_inputs(settings, vocab_size) if read_inputs else None,
        num_deepstack_layers=settings.integer("n_deepstack_layers", 0),
    )
    if model.pooling_head and any(layer.kv_source is not None for layer in layers):
        raise settings.refusal("layers that share a KV cache cannot be pooled")
    if refuse_unread:
        settings.require("attention.causal", not family.is_encoder)
        settings.refuse_unread()
    unused_layers = range(len(layers), settings.num_stored_layers)
    _check_tensors(settings, model, ignored=tuple(map(model.layer_prefix, unused_layers)))
    return model


def _trained_context_length(settings: Settings) -> int:
    context_length = settings.integer("context_length")
    max_length = settings.any_key(MAX_TEXT_LENGTH, context_length)
    if type(max_length) is not int or max_length < 1:
        raise settings.refusal(f"{MAX_TEXT_LENGTH} must be a positive whole number")
    return min(context_length, max_length)


def _suppressed_tokens(settings: Settings, vocab_size: int) -> tuple[int, ...]:
    tokens = settings.any_key("tokenizer.ggml.suppress_tokens", [])
    if not isinstance(tokens, list) or not all(isinstance(token, int) for token in tokens):
        raise settings.refusal("its suppress_tokens are not a list of ids")
    return tuple(token for token in tokens if 0 <= token < vocab_size)


def read_vision_config(
    header: Header,
    language_model: ModelConfig,
    *,
    max_image_tokens: int | None,
    head_dim_multiple: int,
) -> VisionConfig:
    family = _vision_family(header, language_model.architecture)
    settings = VisionSettings(header, head_dim_multiple)
    for key in ("spatial_merge_size", "projector.scale_factor"):
        merge_size = settings.value(key, family.merge_size)
        if merge_size != family.merge_size:
            problem = f"clip.vision.{key} must be {family.merge_size}, not {merge_size!r:.60}"
            raise InputError(f"{header.name}: {problem}")
    deepstack_layers = tuple(
        i
        for i in range(settings.num_layers)
        if f"{deepstack_prefix(i)}fc1.weight" in header.tensors
    )
    if len(deepstack_layers) != language_model.num_deepstack_layers:
        raise InputError(
            f"{header.name} has {len(deepstack_layers)} DeepStack layers, "
            f"and the model takes {language_model.num_deepstack_layers}"
        )
    head = family.merger(
        merge_size=family.merge_size,
        output_size=language_model.hidden_size,
        deepstack_layers=deepstack_layers,
    )
    last_matrix = header.tensors.get(head.anchor)
    if last_matrix and last_matrix.shape[0] != head.output_size:
        raise InputError(
            f"{header.name} is for a model of width {last_matrix.shape[0]}, "
            f"and this one's is {head.output_size}"
        )
    embedding = family.read_embedding(settings)
    layer = family.read_layer(settings)
    norm_eps = settings.number("attention.layer_norm_epsilon")
    identity = {"general.architecture": "clip", "clip.projector_type": family.projector_type}
    vision = VisionConfig(
        architecture=family.projector_type,
        hidden_size=settings.hidden_size,
        norm_eps=norm_eps,
        embedding=embedding,
        layers=(layer,) * settings.num_layers,
        head=head,
        names_in_file=frozenset(header.tensors),
        metadata=identity | settings.values_read,
        family=family,
        max_image_tokens=max_image_tokens or family.default_max_image_tokens,
        head_dim_multiple=head_dim_multiple,
    )
    _check_tensors(settings, vision, ignored=_AUDIO_PREFIXES)
    return vision


def _vision_family(header: Header, language_model: str) -> VisionFamily:
    if header.architecture != "clip":
        raise InputError(f"{header.name} is a {header.architecture} model, not a projector")
    metadata = header.metadata
    kind = str(metadata.get("clip.vision.projector_type", metadata.get("clip.projector_type")))
    if kind not in VISION_FAMILIES:
        supported = ", ".join(VISION_FAMILIES)
        raise InputError(f"{header.name} is of the type {kind:.60}; llmdeploy runs {supported}")
    family = VISION_FAMILIES[kind]
    if language_model not in family.language_models:
        raise InputError(
            f"{header.name} is for {family.language_models[0]} models, not {language_model}"
        )
    return family


def _check_tensors(settings: Metadata, model: BlockModel, ignored: tuple[str, ...]) -> None:
    """The file must hold just the tensors that the blocks declare, but for `ignored` prefixes."""
    in_file = settings.header.tensors
    for spec in model.declared_tensors:
        if spec.name not in in_file:
            raise settings.refusal(f"the tensor {spec.name} is missing")
        shape = in_file[spec.name].shape
        if spec.shape and shape != spec.shape:
            raise settings.refusal(
                f"{spec.name} has the shape {shape}, but its settings imply {spec.shape}"
            )
    undeclared = in_file.keys() - {spec.name for spec in model.declared_tensors}
    for name in sorted(undeclared):
        if not name.startswith(ignored):
            raise settings.refusal(f"the tensor {name} is not supported")
