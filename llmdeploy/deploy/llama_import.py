"""Writes the recipe that means what a llama.cpp command line does. This is `llmdeploy import`.

Each function here gives a part of the recipe, with None for a key that is to be left out. Where the
recipe will behave differently from llama.cpp, the function adds a comment that says so.
"""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from llmdeploy.deploy import llama_devices, llama_model_flags
from llmdeploy.deploy.llama_command import LlamaCommand, parse_command
from llmdeploy.errors import InputError
from llmdeploy.spec.document import Document, Origin
from llmdeploy.spec.recipe import (
    DEFAULT_API_KEY_VARIABLE,
    HUB_PREFIX,
    MAX_DRAFT_TOKENS,
    PENALTY_WINDOW,
    Recipe,
    Sampling,
    is_loopback,
)

Json = dict[str, Any]
_COMMENT_WIDTH = 98
_KV_CACHE_TYPES = ["q4_0", "q8_0", "bf16", "f16", "f32"]  # The least precise comes first.
_NEAREST_KV_CACHE_TYPES = {"iq4_nl": "q4_0", "q4_1": "q8_0", "q5_0": "q8_0", "q5_1": "q8_0"}
# llama.cpp applies these samplers by default, and llmdeploy does not: (field, flag, default).
_DIFFERING_DEFAULTS = (("top_k", "--top-k", 40), ("top_p", "--top-p", 0.95))
# In llama.cpp, a negative value means no top-k, greedy sampling, or penalties on the whole context.
_INSTEAD_OF_NEGATIVE = {"top_k": 0, "temperature": 0, "repeat_last_n": PENALTY_WINDOW}
# This maps values of --spec-type to `speculative.type`. All that start with "ngram" mean ngram.
_SPECULATION_TYPES = {"draft-simple": "draft", "draft": "draft", "draft-mtp": "mtp", "mtp": "mtp"}


def import_command(words: Sequence[str]) -> str:
    """Returns the recipe as YAML, with comments on the flags that it does not follow exactly."""
    command = parse_command(words)
    source, weights = _source_and_weights(command)
    first_alias = (command.value("alias") or "").partition(",")[0]
    recipe = _drop_empty_values(
        {
            "name": first_alias or None,
            "model": {
                "source": source,
                "projector": _projector(command),
                "image_tokens": command.number("image_max_tokens"),
                "adapters": llama_model_flags.adapters(command),
                "rope": llama_model_flags.rope(command),
                "pooling": llama_model_flags.pooling(command),
            },
            "quantization": {"weights": weights, "kv_cache": _kv_cache_type(command)},
            "profile": llama_devices.profile(command),
            "placement": llama_devices.placement_rules(command),
            "gpu_layers": llama_devices.gpu_layers(command),
            **llama_devices.split_and_shares(command),
            "serving": _serving(command),
        }
    )
    Document.from_data(recipe, Origin("the imported recipe", Path.cwd())).validate(Recipe)
    return _render_comments(command) + yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)


def _render_comments(command: LlamaCommand) -> str:
    lines = []
    for comment, flags in command.flags_by_comment.items():
        text = f"{', '.join(dict.fromkeys(flags))}: {comment}."
        lines += textwrap.wrap(text, _COMMENT_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines)


def _drop_empty_values(data: Json) -> Json:
    result = {}
    for key, value in data.items():
        if isinstance(value, dict):
            value = _drop_empty_values(value)
        if value not in (None, {}, []):
            result[key] = value
    return result


def _source_and_weights(command: LlamaCommand) -> tuple[str, str | None]:
    """Returns `model.source` and `quantization.weights`."""
    path = command.value("model")
    if repository := command.value("hf_repo"):
        # Beside -hf, -m names a file of the repository, as -hff does.
        return _hub_source_and_weights(repository, file=command.value("hf_file") or path)
    if not path:
        raise InputError("the command names no model with -m or -hf")
    return path, None


def _hub_source_and_weights(repository: str, file: str | None = None) -> tuple[str, str | None]:
    """Reads llama.cpp's OWNER/NAME[:QUANTIZATION]. A file's name wins over the quantization."""
    name, _, quantization = repository.partition(":")
    if file:
        return f"{HUB_PREFIX}{name}/{file}", None
    return f"{HUB_PREFIX}{name}", quantization.upper() or None


def _projector(command: LlamaCommand) -> str | None:
    if command.has("no_mmproj"):
        return None
    path = command.value("mmproj")
    if command.value("hf_repo"):
        if not path:  # llama.cpp would download the repository's projector by itself.
            command.add_comment(command.flag("hf_repo"), "for images, add model.projector")
        elif not re.search(r"[/\\]", path):
            return f"./{path}"  # In a recipe, a bare name would mean a file of the repository.
    return path


def _kv_cache_type(command: LlamaCommand) -> str | None:
    stated = [(command.value(option) or "").lower() for option in ("cache_type_k", "cache_type_v")]
    if not any(stated):
        return None
    types = [_NEAREST_KV_CACHE_TYPES.get(name, name or "f16") for name in stated]
    if not set(types) <= set(_KV_CACHE_TYPES):
        valid_names = ", ".join([*_KV_CACHE_TYPES, *_NEAREST_KV_CACHE_TYPES])
        raise InputError(f"a cache type is one of {valid_names}")
    more_precise = max(types, key=_KV_CACHE_TYPES.index)
    if set(stated) != {more_precise}:
        comment = f"keys and values share one type, and {more_precise} is the nearest"
        command.add_comment("-ctk, -ctv", comment)
    return more_precise


def _serving(command: LlamaCommand) -> Json:
    host = command.value("host")
    if host and (host.endswith(".sock") or "," in host):
        raise InputError("--host cannot be imported: the server listens on one TCP address")
    is_exposed = bool(host and not is_loopback(host))
    needs_api_key = command.has("api_key") or is_exposed
    if needs_api_key:
        flag = command.flag("api_key" if command.has("api_key") else "host")
        command.add_comment(flag, f"put an API key in the variable {DEFAULT_API_KEY_VARIABLE}")
    sampling = _sampling(command)
    return {
        "mode": "chat" if command.program == "llama-cli" else None,
        **_context_sizes(command),
        "prefix_cache": False if command.has("no_cache_prompt") else None,
        "host": host,
        "port": command.number("port"),
        "api_key_env": DEFAULT_API_KEY_VARIABLE if needs_api_key else None,
        "allowed_origins": _allowed_origins(command),
        "sampling": sampling,
        "speculative": _speculative(command),
    }


def _allowed_origins(command: LlamaCommand) -> list[str]:
    origins = (command.value("cors_origins") or "").split(",")
    # The server always allows pages on localhost.
    return [origin for origin in origins if origin not in ("", "localhost")]


def _sampling(command: LlamaCommand) -> Json:
    sampling = {
        name: command.number(name, int if field.annotation is int else float)
        for name, field in Sampling.model_fields.items()
    }
    for name, flag, default in _DIFFERING_DEFAULTS:
        if sampling[name] is None and command.program != "llama-bench":
            comment = f"off unless the model states it; llama.cpp's default is {name}: {default}"
            command.add_comment(flag, comment)
    if (sampling["repeat_last_n"] or 0) < 0:
        comment = f"penalties look back at most {PENALTY_WINDOW} tokens"
        command.add_comment("--repeat-last-n", comment)
    for name, replacement in _INSTEAD_OF_NEGATIVE.items():
        if (sampling[name] or 0) < 0:
            sampling[name] = replacement
    return sampling


def _context_sizes(command: LlamaCommand) -> Json:
    """Returns `context`, `parallel` and `cache_tokens`.

    llama.cpp's -c is the size of the whole KV cache. Its slots divide that evenly, unless the cache
    is unified. llama-server makes it unified if -np is not given.
    """
    cache_tokens = command.number("ctx_size")
    num_slots = max(command.number("parallel") or 0, 0) or None  # A negative -np means automatic.
    if cache_tokens == 0:
        command.add_comment(command.flag("ctx_size"), "the context is the largest that fits")
    if any(map(command.has, ("embeddings", "rerank", "pooling"))):
        if num_slots or cache_tokens:
            comment = "each text has the model's own context, and texts are packed into steps"
            command.add_comment("-c, -np", comment)
        return {}
    if not cache_tokens:
        return {"parallel": num_slots}
    asks_for_unified = False
    for argument in command.arguments:
        if argument.option in ("kv_unified", "no_kv_unified"):
            asks_for_unified = argument.option == "kv_unified"
    if asks_for_unified or (num_slots is None and command.program == "llama-server"):
        return {"context": cache_tokens, "parallel": num_slots, "cache_tokens": cache_tokens}
    return {"context": cache_tokens // (num_slots or 1), "parallel": num_slots}


def _speculative(command: LlamaCommand) -> Json | None:
    source = command.value("model_draft")
    weights = None
    if repository := command.value("hf_repo_draft"):
        source, weights = _hub_source_and_weights(repository)
    types = _stated_speculation_types(command)
    if source:
        types.add("draft")
    if {"draft", "mtp"} <= types:
        raise InputError("mtp uses the drafting layer in the model's own file, and no draft model")
    if command.has("spec_default"):
        types.add("ngram")
    if len(types) > 1:
        command.add_comment("--spec-type", "one kind of speculation runs at a time")
        types.remove("ngram")  # A draft model or an MTP layer is preferred.
    max_draft_tokens = command.number("draft_max")
    if not types or max_draft_tokens == 0:
        return None
    return {
        "type": types.pop(),
        "source": source,
        "weights": weights,
        "max_tokens": min(max_draft_tokens, MAX_DRAFT_TOKENS) if max_draft_tokens else None,
    }


def _stated_speculation_types(command: LlamaCommand) -> set[str]:
    types = set()
    for value in command.values("spec_type"):
        for name in value.split(","):
            if name.startswith("ngram"):
                types.add("ngram")
            elif name in _SPECULATION_TYPES:
                types.add(_SPECULATION_TYPES[name])
            elif name != "none":
                raise InputError(
                    f"--spec-type {name:.30} is not supported; there are ngram, draft and mtp"
                )
    return types
