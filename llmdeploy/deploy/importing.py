"""The recipe that means what a llama.cpp command line does."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from llmdeploy.deploy.llama_command import Command, read_command
from llmdeploy.errors import InputError
from llmdeploy.spec.document import Document, Origin
from llmdeploy.spec.recipe import PENALTY_WINDOW, Recipe, Sampling, is_loopback

Json = dict[str, Any]
_EXPERTS, _DENSE = r"\.ffn_(up|down|gate|gate_up)_exps", r"\.ffn_(up|down|gate)\."
_CACHE_TYPES = ["q4_0", "q8_0", "bf16", "f16", "f32"]  # from the coarsest up
_NEAREST_TYPES = {"iq4_nl": "q4_0", "q4_1": "q8_0", "q5_0": "q8_0", "q5_1": "q8_0"}
_EVERY_LAYER = 99  # what people type for "all"


def import_command(words: Sequence[str]) -> str:
    command = read_command(words)
    model, weights = _model(command)
    recipe = _pruned(
        {
            "name": (command.text("alias") or "").partition(",")[0] or None,
            "model": model,
            "quantization": {"weights": weights, "kv_cache": _cache_type(command)},
            "profile": _profile(command),
            "placement": list(_rules(command)),
            "gpu_layers": _gpu_layers(command),
            **_split(command),
            "serving": _serving(command),
        }
    )
    Document.at(Origin("the imported recipe", Path.cwd()), recipe).validated(Recipe)
    notes = [
        f"{', '.join(dict.fromkeys(flags))}: {why}." for why, flags in command.comments.items()
    ]
    wrapped = (
        textwrap.wrap(note, 98, subsequent_indent="  ", break_on_hyphens=False) for note in notes
    )
    comments = "".join(f"# {line}\n" for lines in wrapped for line in lines)
    return comments + yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)


def _pruned(data: Json) -> Json:
    data = {
        key: _pruned(value) if isinstance(value, dict) else value for key, value in data.items()
    }
    return {key: value for key, value in data.items() if value not in (None, {}, [])}


def _hub(repository: str, file: str | None = None) -> tuple[str, str | None]:
    name, _, weights = repository.partition(":")
    return "/".join(filter(None, (f"hf://{name}", file))), None if file else weights.upper() or None


def _model(command: Command) -> tuple[Json, str | None]:
    source, weights = command.text("model"), None
    if repository := command.text("repository"):
        source, weights = _hub(repository, command.text("file") or source)  # -m does for -hff
    if not source:
        raise InputError("the command names no model with -m or -hf")
    projector = _projector(command)
    if repository and not projector and command.text("no_projector") is None:
        command.comment(command.spelling("repository"), "for images, add model.projector")
    if projector and repository and not re.search(r"[/\\]", projector):
        projector = f"./{projector}"  # a bare name would mean the repository's file
    return {
        "source": source,
        "projector": projector,
        "image_tokens": command.number("image_tokens"),
    }, weights


def _projector(command: Command) -> str | None:
    return command.text("projector") if command.text("no_projector") is None else None


def _cache_type(command: Command) -> str | None:
    given = [(command.text(key) or "").lower() for key in ("key_type", "value_type")]
    if not any(given):
        return None
    kinds = [_NEAREST_TYPES.get(kind, kind or "f16") for kind in given]
    if not set(kinds) <= set(_CACHE_TYPES):
        raise InputError(f"a cache type is one of {', '.join([*_CACHE_TYPES, *_NEAREST_TYPES])}")
    if set(given) != {finer := max(kinds, key=_CACHE_TYPES.index)}:
        command.comment("-ctk, -ctv", f"keys and values share one type, and {finer} is the nearest")
    return finer


def _on_cpu(command: Command) -> bool:
    return command.text("gpu_layers") == "0" or (command.text("devices") or "").lower() == "none"


def _profile(command: Command) -> Any:
    decode, prefill = (max(command.number(key) or 0, 0) for key in ("threads", "batch_threads"))
    host = {
        "cores": max(prefill, decode) or None,
        "decode_threads": decode if prefill > decode > 0 else None,
    }
    name = "cpu" if _on_cpu(command) else "auto"
    return {"extends": name, "host": host} if host["cores"] else name if name == "cpu" else None


def _gpu_layers(command: Command) -> int | None:
    """llama.cpp counts the output as a layer, and fills the GPU from the last layer back."""
    if command.text("gpu_layers") is None or _on_cpu(command):
        return None
    count = None if command.text("gpu_layers") in ("all", "auto") else command.number("gpu_layers")
    if count is not None and 0 < count < _EVERY_LAYER:
        return count - 1
    command.comment(command.spelling("gpu_layers"), "the planner puts all that fits on the GPU")
    return None


def _device_number(name: str) -> int:
    if not (match := re.fullmatch(r"[A-Za-z]+(\d{1,3})", name.strip())):
        raise InputError(f"the device {name:.20} is not known; expected one such as CUDA0")
    return int(match[1])


def _rules(command: Command) -> Iterator[Json]:
    """In the order given, since the first match wins in llama.cpp too."""
    rules: list[Json] = []
    for key, flag, value in command.flags:
        if key == "override":
            for override in filter(None, re.split(r"[;,](?![\d,]*\})", value)):
                pattern, equals, device = override.rpartition("=")
                if not equals:
                    raise InputError(f"{flag} needs PATTERN=DEVICE")
                on_cpu = re.fullmatch(r"cpu\w*|\w+_host", device.strip(), re.IGNORECASE)
                rules.append(
                    {"regex": pattern, "to": "cpu" if on_cpu else f"gpu:{_device_number(device)}"}
                )
        elif key == "cpu_moe":
            rules.append({"regex": _EXPERTS, "to": "cpu"})
        elif key in ("n_cpu_moe", "n_cpu_ffn") and (count := command.number(key)):
            pattern = _EXPERTS if key == "n_cpu_moe" else _DENSE
            rules.append({"regex": pattern, "layers": f"0-{count - 1}", "to": "cpu"})
        elif key == "projector_on_cpu" and _projector(command):
            rules.insert(0, {"regex": r"^(v|mm)\.", "to": "cpu"})
        elif key == "projector_on_cpu":
            command.comment(flag, "a projector is used only if model.projector names it")
    return (rule for i, rule in enumerate(rules) if rule not in rules[:i] and not _on_cpu(command))


def _split(command: Command) -> Json:
    mode, listed, ratio = (command.text(key) for key in ("split", "devices", "shares"))
    if mode not in (None, "none", "layer", "row", "tensor"):
        raise InputError(f"{command.spelling('split')} is none, layer, row or tensor")
    if _on_cpu(command):
        return {}
    try:
        shares = [float(part) for part in re.split(r"[,/;]+", ratio or "") if part]
    except ValueError:
        raise InputError(f"{command.spelling('shares')} needs numbers") from None
    names = re.split(r"[,/]", listed) if listed and listed != "auto" else []
    devices = list(map(_device_number, names)) or list(range(len(shares)))
    if mode in ("row", "tensor"):
        if devices:
            command.comment("-ts, -dev", "a tensor split is even, over all the profile's GPUs")
        return {"split": "tensor"}
    if mode == "none":
        main = command.number("main_gpu") or 0
        devices, shares = devices[main : main + 1] or [main], []
    by_device = dict(zip(devices, shares or [1.0] * len(devices), strict=False))
    ordered = [by_device.get(n, 0.0) for n in range(max(by_device, default=-1) + 1)]
    if mode == "layer" and not ordered:
        command.comment(command.spelling("split"), "the planner splits where that helps")
    several = sum(share > 0 for share in ordered) > 1
    return {
        "split": "layer" if several else None,
        "shares": [int(s) if s.is_integer() else s for s in ordered],
    }


def _serving(command: Command) -> Json:
    host, key, origins = command.text("host"), command.text("api_key"), command.text("origins")
    if host and (host.endswith(".sock") or "," in host):
        raise InputError("--host cannot be imported: the server listens on one TCP address")
    if guarded := key is not None or host and not is_loopback(host):
        flag = command.spelling("host" if key is None else "api_key")
        command.comment(flag, "put an API key in the variable LLMDEPLOY_API_KEY")
    sampling = {
        name: command.number(name, int if spec.annotation is int else float)
        for name, spec in Sampling.model_fields.items()
    }
    for name, flag, default in (("top_k", "--top-k", 40), ("top_p", "--top-p", 0.95)):
        if sampling[name] is None and command.program != "llama-bench":
            reason = f"off unless the model states it; llama.cpp's default is {name}: {default}"
            command.comment(flag, reason)
    if (sampling["repeat_last_n"] or 0) < 0:
        command.comment("--repeat-last-n", f"penalties look back at most {PENALTY_WINDOW} tokens")
    for name, instead in (("top_k", 0), ("temperature", 0), ("repeat_last_n", PENALTY_WINDOW)):
        sampling[name] = instead if (sampling[name] or 0) < 0 else sampling[name]
    return {
        "mode": "chat" if command.program == "llama-cli" else None,
        **_sizes(command),
        "prefix_cache": None if command.text("no_prefix_cache") is None else False,
        "host": host,
        "port": command.number("port"),
        "api_key_env": "LLMDEPLOY_API_KEY" if guarded else None,
        "allowed_origins": origins and [o for o in origins.split(",") if o != "localhost"],
        "sampling": sampling,
        "speculative": _speculative(command),
    }


def _sizes(command: Command) -> Json:
    """-c is the whole cache. Slots divide it, unless it is unified, as it is without -np."""
    total, parallel = command.number("context"), max(command.number("parallel") or 0, 0)
    if total == 0:
        command.comment(command.spelling("context"), "the context is the largest that fits")
    if not total:
        return {"parallel": parallel or None}
    stated = [key for key, _, _ in command.flags if key in ("unified", "not_unified")]
    if stated[-1:] == ["unified"] or not parallel and command.program == "llama-server":
        return {"context": total, "parallel": parallel or None, "cache_tokens": total}
    return {"context": total // (parallel or 1), "parallel": parallel or None}


def _speculative(command: Command) -> Json | None:
    source, weights = command.text("draft"), None
    if repository := command.text("draft_repository"):
        source, weights = _hub(repository)
    names = (value.split(",") for key, _, value in command.flags if key == "speculation")
    kinds = {"draft"} if source else set()
    for name in (name for each in names for name in each if name != "none"):
        known = {"draft-simple": "draft", "draft": "draft", "draft-mtp": "mtp", "mtp": "mtp"}
        if not (kind := "ngram" if name.startswith("ngram") else known.get(name)):
            raise InputError(
                f"--spec-type {name:.30} is not supported; there are ngram, draft and mtp"
            )
        kinds.add(kind)
    if {"draft", "mtp"} <= kinds:
        raise InputError("mtp uses the drafting layer in the model's own file, and no draft model")
    kinds |= set() if command.text("default_speculation") is None else {"ngram"}
    if len(kinds) > 1:
        command.comment("--spec-type", "one kind of speculation runs at a time")
    most = command.number("draft_tokens")
    if not kinds or most == 0:
        return None
    return {
        "type": min(kinds),
        "source": source,
        "weights": weights,
        "max_tokens": most and min(most, 32),
    }
